"""Servers as they are: each works, or raises an fr.Error that names the cause."""

import compileall
import errno
import os
import select
import shutil
import subprocess
import sys
import tempfile
import textwrap
import threading
from types import SimpleNamespace

import pytest

import ferrule as fr
from common import passes, values
from ferrule import _hooks
from ferrule.__main__ import _cache_report
from ferrule._compile import cache, sources
from ferrule._compile.toolchain import cpu

SEVEN = """
import ferrule as fr

@fr.kernel
def seven(out: fr.Out[fr.i32]):
    out[0] = 7

try:
    with fr.Device("cpu") as dev:
        out = dev.zeros(1, fr.i32)
        with dev.command_buffer() as cb:
            cb.dispatch(seven, [out], 1)
        print(out.numpy()[0], dev._compiled.compiler._toolchain._isa.width)
except fr.Error as error:
    print(type(error).__name__, error)
"""


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", None)


def compile_and_run():
    @fr.kernel
    def seven(out: fr.Out[fr.i32]):
        out[0] = 7

    with fr.Device("cpu") as dev:
        out = dev.zeros(1, fr.i32)
        with dev.command_buffer() as cb:
            cb.dispatch(seven, [out], 1)
        assert values(out) == [7]
        return dev.stats().compiles


def script(path, body):
    path.write_text(f"#!/bin/sh\n{textwrap.dedent(body)}")
    path.chmod(0o755)
    return str(path)


def printed(*prefix):
    """By SEVEN in a new process, which looks for packages in the current folder first."""
    command = [*prefix, sys.executable, "-c", SEVEN]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def after_mounting(mounts):
    """The mounts are private to the new process."""
    if sys.platform != "linux" or subprocess.call("unshare -Urm mount -t tmpfs x temp", shell=True):
        pytest.skip("this user cannot make a mount namespace")
    return printed("unshare", "-Urm", "sh", "-c", f'{mounts} && exec "$@"', "sh")


# Folders


@pytest.mark.parametrize("chosen", ["", "~/kernels"])
def test_a_user_with_no_home_runs_uncached(tmp_path, monkeypatch, chosen):
    def no_entry(uid):
        raise KeyError(uid)

    monkeypatch.setattr("pwd.getpwuid", no_entry)
    monkeypatch.setenv("FERRULE_CACHE_DIR", chosen)
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    assert [compile_and_run(), compile_and_run()] == [1, 1]
    assert os.listdir(tmp_path) == ["temp"] and "FERRULE_CACHE_DIR" in _cache_report(clear=True)


def test_a_temp_folder_that_is_missing_or_goes_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "never made"))
    assert compile_and_run() == 1
    cache.trim(0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "removed"))
    with pytest.raises(fr.UnavailableError, match=r"No such file.*removed.*TMPDIR"):
        compile_and_run()


def test_a_temp_folder_with_no_room_for_the_source(tmp_path):
    answer = printed("sh", "-c", 'ulimit -f 2 && exec "$@"', "sh")
    assert answer.startswith("UnavailableError") and "File too large" in answer
    assert str(tmp_path / "temp") in answer and not os.listdir(tmp_path / "temp")


def test_a_disk_that_fills_while_the_compiler_runs(tmp_path, monkeypatch):
    filler = 'case "$*" in *-shared*) cat /dev/zero >"$TMPDIR/filler" 2>&-; esac; exec cc "$@"'
    monkeypatch.setenv("CC", script(tmp_path / "filling", filler))
    answer = after_mounting("mount -t tmpfs -o size=1m x temp")
    assert answer.startswith("UnavailableError") and "No space left" in answer
    assert str(tmp_path / "temp") in answer


def test_a_noexec_temp_folder_and_a_read_only_cache():
    mounts = "mount -t tmpfs -o noexec x temp && mkdir cache && mount -t tmpfs -o ro x cache"
    assert after_mounting(mounts).startswith("7 ")


def test_a_noexec_cache_where_kernels_are_loaded_from_it(monkeypatch):
    as_on_macos = "from ferrule._compile.toolchain import cpu; cpu._SYSTEM_SCANS_NEW_CODE = True"
    count = "import glob; print(len(glob.glob('cache/*.library')))"
    # The namespace shows root's folders as a stranger's, which alone would rule the cache out.
    trusting = "from ferrule._compile import cache; cache._private = lambda folder: folder"
    monkeypatch.setitem(globals(), "SEVEN", "\n".join([as_on_macos, trusting, SEVEN, count]))
    seven, _, libraries = after_mounting("mkdir cache && mount -t tmpfs -o noexec x cache").split()
    assert (seven, libraries) == ("7", "1")


def test_without_proc_kernels_run_with_the_same_vectors():
    assert after_mounting("mount -t tmpfs x /proc") == printed()
    assert not os.listdir("temp")
    answer = after_mounting("mount -t tmpfs x /proc && mount -t tmpfs -o noexec x temp")
    assert answer.startswith("CompileError") and "noexec" in answer


def test_paths_with_spaces_quotes_and_accents(tmp_path, monkeypatch):
    (folder := tmp_path / "l'été à 100%").mkdir()
    compiler = script(folder / "my cc", 'exec cc "$@"')
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(folder / "mon cache"))
    for spelling in compiler, f'"{compiler}" -g':
        monkeypatch.setenv("CC", spelling)
        assert [compile_and_run(), compile_and_run()] == [1, 0]
    monkeypatch.setenv("CC", f"{compiler} -g")
    with pytest.raises(fr.UnavailableError, match="quote a path with spaces"):
        compile_and_run()


def test_a_frozen_app_runs_uncached_and_needs_the_kernels_folder(tmp_path):
    package = tmp_path / "ferrule"
    unused = shutil.ignore_patterns("__pycache__", "kernels", "ops", "_selftest")
    shutil.copytree(sources.PACKAGE, package, ignore=unused)
    shutil.copy(fr._core.__file__, package)
    compileall.compile_dir(package, legacy=True, quiet=1)
    for source in package.rglob("*.py"):
        source.unlink()
    # An editable install's own finder would take the checkout's sources over this copy.
    own_finders = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if type(f) is type]\n"
    command = [sys.executable, "-c", own_finders + SEVEN]
    answer = subprocess.check_output(command, text=True)
    assert answer.startswith("UnavailableError") and f"{package}/kernels/cpu/" in answer
    shutil.copytree(sources.KERNELS, package / "kernels")
    assert subprocess.check_output(command, text=True).startswith("7 ")
    assert not (tmp_path / "cache").exists()


# Limits


def test_too_many_open_files_at_any_step():
    passes(
        "cpu",
        """
        import contextlib, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken, refusals = [], []
        bump.program
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(2))
        while True:
            try:
                fr.Device().pipeline(bump)
                break
            except fr.Error as error:
                refusals.append(str(error))
            os.close(taken.pop())
        assert len(refusals) > 2 and all("Too many open files" in r for r in refusals), refusals
        """,
    )


def test_too_many_processes(monkeypatch):
    """Root is above RLIMIT_NPROC, so these fail as they do under it."""

    def no_process(*args, **options):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    def no_thread(self):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as limited:
        limited.setattr(subprocess, "Popen", no_process)
        limited.setattr(threading.Thread, "start", no_thread)
        with pytest.raises(fr.UnavailableError, match="temporarily unavailable"):
            compile_and_run()
        with pytest.raises(fr.OutOfMemoryError, match="could not start thread"):
            _hooks.start_thread("ferrule-callbacks", print)
    assert compile_and_run() == 1


def test_a_compiler_that_is_killed_or_is_no_program(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", script(tmp_path / "killed", "kill -9 $$"))
    with pytest.raises(fr.CompileError, match="signal 9"):
        compile_and_run()
    (tmp_path / "killed").write_bytes(b"\0" * 64)
    with pytest.raises(fr.UnavailableError, match="Exec format error"):
        compile_and_run()


def test_a_launcher_with_no_compiler_behind_it(tmp_path, monkeypatch):
    """As /usr/bin/cc is on a Mac without developer tools."""
    monkeypatch.setenv("CC", script(tmp_path / "shim", "echo no tools here >&2; exit 1"))
    found = fr.devices()[-1]
    assert (found.backend, found.available) == ("cpu", False)
    assert "status 1 (no tools here)" in found.reason and "xcode-select --install" in found.reason
    with pytest.raises(fr.UnavailableError, match="no tools here"):
        compile_and_run()


@pytest.mark.parametrize(
    ("machine", "extensions", "isas"),
    [
        ("arm64", "", ["neon"]),
        ("x86_64", "", ["sse2"]),
        ("x86_64", "BMI1 AVX2", ["avx2", "sse2"]),
        ("x86_64", "AVX2 AVX512F AVX512DQ AVX512BW AVX512VL", ["avx512", "avx2", "sse2"]),
    ],
)
def test_the_instruction_sets_of_a_mac(monkeypatch, machine, extensions, isas):
    def sysctl(program, option, *names):
        known = {
            "brand_string": "A chip",
            "features": "SSE2 FMA F16C",
            "leaf7_features": extensions,
        }
        return "\n".join(known[name.removeprefix("machdep.cpu.")] for name in names)

    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine=machine))
    monkeypatch.setattr(cpu, "_output", sysctl)
    monkeypatch.setattr(cpu, "_processor", cpu._processor.__wrapped__)
    assert list(cpu.usable_isas()) == isas
    monkeypatch.setenv("FERRULE_CPU_ISA", isas[0])
    assert cpu.CpuToolchain("native")._isa == cpu.ISAS[isas[0]]


@pytest.mark.parametrize("thread", ["main", "daemon"])
def test_ctrl_c_ends_every_process_of_the_compiler(tmp_path, thread):
    """The compiler and its child hold a FIFO open, which ends when both are gone."""
    os.mkfifo("alive")
    slow = '[ "$1" = --version ] && exit; exec >alive; (echo started; exec sleep 100) & wait'
    source = f"""
        def interrupt():
            os.read(0, 1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        dev = fr.Device("cpu")
        def compile():
            with contextlib.suppress(fr.CompileError):
                dev.pipeline(fr.NativeKernel("k", [], cpu=""))
        try:
            if "{thread}" == "main":
                compile()
            else:
                threading.Thread(target=compile, daemon=True).start()
                time.sleep(100)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            if "{thread}" == "main":
                os.read(0, 1)  # it is not our exit that ends them
    """
    source = "import contextlib, os, signal, threading, time, ferrule as fr" + textwrap.dedent(
        source
    )
    with subprocess.Popen(
        [sys.executable, "-c", source],
        env=os.environ | {"CC": script(tmp_path / "slow", slow)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as python:
        with open("alive", "rb", buffering=0) as alive:
            assert alive.readline() == b"started\n"
            python.stdin.write(b"!")
            assert python.stdout.readline() == b"interrupted\n"
            assert select.select([alive], [], [], 30)[0] and alive.read() == b""
        assert thread == "daemon" or not os.listdir("temp")
