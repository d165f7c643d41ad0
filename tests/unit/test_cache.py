"""The compile cache: its key, and a disk that may be damaged, foreign, full or shared."""

import os
import re
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule as fr
from ferrule.__main__ import _cache_report
from ferrule._compile import cache, compiler, sources
from ferrule._compile.compiler import Compiler
from ferrule._compile.toolchain.cpu import CpuToolchain, usable_isas

KEY, OTHER = b"k" * 32, b"o" * 32


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(root, key):
    return root / f"{key.hex()}.kernel"


def constant(value, **options):
    @fr.kernel(**options)
    def k(out: fr.Out[fr.f32]):
        out[0] = value

    return k.program


def test_entries_are_private(root):
    cache.store(KEY, b"code")
    assert cache.load(KEY) == b"code" and cache.load(OTHER) is None
    assert [stat.S_IMODE(path.stat().st_mode) for path in (root, *root.iterdir())] == [0o700, 0o600]


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "emptied": lambda path: path.write_bytes(b""),
    "another key's": lambda path: shutil.copyfile(entry(path.parent, OTHER), path),
    "writable by others": lambda path: path.chmod(0o666),
    "a pipe": replace_with(os.mkfifo),
    "a dangling link": replace_with(lambda path: path.symlink_to("nowhere")),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_bad_entry_is_a_miss_and_is_replaced(root, how):
    cache.store(KEY, b"right")
    cache.store(OTHER, b"wrong")
    DAMAGE[how](entry(root, KEY))
    assert cache.load(KEY) is None
    cache.store(KEY, b"right")
    assert cache.load(KEY) == b"right"


def test_another_user_s_entry_is_a_miss(monkeypatch):
    cache.store(KEY, b"code")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.load(KEY) is None


@pytest.mark.parametrize("where", ["file", "file/below", "~no-such-user/cache", "long" * 100])
def test_an_unusable_directory_costs_only_a_recompile(tmp_path, monkeypatch, where):
    (tmp_path / "file").write_text("mine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FERRULE_CACHE_DIR", where)
    compiler = Compiler("metal", "")
    assert [compiler.build(constant(1)).compiled for _ in range(2)] == [True, False]
    assert "kernel" in _cache_report(clear=True) and (tmp_path / "file").read_text() == "mine"


def test_a_failed_write_leaves_nothing_behind(root):
    entry(root, KEY).mkdir(parents=True)
    cache.store(KEY, b"code")
    assert cache.load(KEY) is None and len(list(root.iterdir())) == 1


def test_the_least_recently_used_go_first(root, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    keys = [bytes([n]) * 32 for n in range(5)]
    for age, key in enumerate(keys[:3]):
        cache.store(key, bytes(1000))
        os.utime(entry(root, key), (age, age))
    assert cache.load(keys[0])
    for key in keys[3:]:
        cache.store(key, bytes(1000))
    assert [entry(root, key).exists() for key in keys] == [True, False, False, True, True]


def test_the_command_reports_and_clears_only_its_own_files(root):
    assert _cache_report() == f"{root}: 0 kernels (0.0 MiB), of at most 4 GiB"
    cache.store(KEY, bytes(3 << 19))
    (root / "notes.kernel").write_text("mine")
    assert _cache_report() == f"{root}: 1 kernel (1.5 MiB), of at most 4 GiB"
    assert _cache_report(clear=True) == f"{root}: removed 1 kernel (1.5 MiB)"
    assert [path.name for path in root.iterdir()] == ["notes.kernel"]


def test_the_default_directory_is_the_user_s(monkeypatch, tmp_path):
    monkeypatch.delenv("FERRULE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.directory().is_relative_to(tmp_path) and cache.directory().name == "ferrule"


def test_compiler_target_and_math_mode_are_each_in_the_key(tmp_path, monkeypatch):
    def compiles(target="native", **options):
        return Compiler("cpu", target).build(constant(1, **options)).compiled

    version, launcher = tmp_path / "version", tmp_path / "compiler"
    version.write_text("1.0")
    launcher.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec cat "{version}"\nexec cc "$@"\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("CC", str(launcher))
    assert compiles() and not compiles()
    assert compiles(target=list(usable_isas())[-1])
    assert compiles(fast_math=True)
    version.write_text("1.1")
    assert compiles() and not compiles()
    monkeypatch.setenv("CC", f"{launcher} -g")
    assert compiles()


def test_the_compiler_s_search_paths_are_in_the_key(monkeypatch):
    before = Compiler("cpu", "native").describe(constant(1)).key
    monkeypatch.setenv("CPATH", "/opt/other/include")
    assert Compiler("cpu", "native").describe(constant(1)).key != before


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """A copy of the package's files, from which keys are made."""
    package, only_sources = tmp_path / "ferrule", shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(sources.PACKAGE, package, ignore=only_sources)
    shutil.copytree(sources.KERNELS, package / "kernels", dirs_exist_ok=True)
    monkeypatch.setattr(sources, "PACKAGE", package)
    monkeypatch.setattr(sources, "KERNELS", package / "kernels")
    monkeypatch.setattr(compiler, "generator_digest", sources.generator_digest.__wrapped__)
    return package


def test_an_edit_to_any_file_that_shapes_a_binary_changes_the_key(copied):
    """Those are two packages, the modules of ferrule that they import, and the preludes."""
    files = {path for name in ("ir", "_compile") for path in (copied / name).rglob("*.py")}
    text = "".join(path.read_text() for path in files)
    imported = set(re.findall(r"^ *from ferrule\.([\w.]+) import", text, re.MULTILINE)) - {"errors"}
    modules = {copied / f"{name.replace('.', '/')}.py" for name in imported}
    files |= set(filter(os.path.exists, modules))  # the rest are packages
    assert {copied / "_dtypes.py", copied / "_compile/emit/cpu/control.py"} <= files
    files |= {copied / "kernels/metal/abi.h", copied / "kernels/metal/prelude.h"}
    program = constant(1)
    key = Compiler("metal", "").describe(program).key
    for path in sorted(files):
        path.write_text(path.read_text() + "\n")
        before, key = key, Compiler("metal", "").describe(program).key
        assert key != before, path


@pytest.mark.parametrize("folder", ["ir", "_compile/emit", "_compile/toolchain", "kernels/metal"])
def test_a_key_is_refused_if_a_folder_of_sources_is_missing_or_empty(copied, folder):
    for damage in shutil.rmtree, os.mkdir:
        damage(copied / folder)
        with pytest.raises(fr.UnavailableError, match=f"{folder}/.* is missing; reinstall"):
            Compiler("metal", "").describe(constant(1))


def test_a_native_kernel_s_key_has_all_that_shapes_its_binary():
    def key(entry="k", signature=(fr.In[fr.f32],), cpu="text", **options):
        kernel = fr.NativeKernel(entry, signature, cpu=cpu, **options)
        return Compiler("cpu", "native").describe(kernel).key

    changed = [
        key("j"),
        key(signature=[fr.f32]),
        key(signature=[fr.In[fr.f32, 2]]),
        key(cpu="other"),
    ]
    changed += [key(fast_math=True), key(dynamic_shared=1), key(workgroup_size=8)]
    assert len({key(), *changed}) == 1 + len(changed) and key(cuda="unused here") == key()


def test_different_kernels_compile_together_and_each_once(monkeypatch):
    together, sources = threading.Barrier(4, timeout=60), []

    def compile(self, source, entry, fast_math):
        sources.append(source)
        together.wait()
        return source.encode()

    monkeypatch.setattr(CpuToolchain, "compile", compile)
    compiler, programs = Compiler("cpu", "native"), [constant(n % 4) for n in range(12)]
    with ThreadPoolExecutor(12) as pool:
        binaries = list(pool.map(compiler.build, programs))
    assert len(sources) == sum(binary.compiled for binary in binaries) == 4
    assert [binary.image.decode() for binary in binaries] == list(map(compiler.source, programs))


def test_a_missing_compiler_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(fr.UnavailableError, match="apt install gcc"):
        Compiler("cpu", "native").build(constant(1))
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(fr.UnavailableError, match="CC is 'no-such-cc'"):
        Compiler("cpu", "native").build(constant(1))
