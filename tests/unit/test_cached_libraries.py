"""CPU kernels that are loaded from a file in the cache, as on macOS."""

import ctypes
import os
import shutil

import pytest

import ferrule as fr
from common import bump, passes, run, u32, values
from ferrule.__main__ import _cache_report
from ferrule._compile import cache
from ferrule._compile.toolchain import cpu


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu, "_SYSTEM_SCANS_NEW_CODE", True)
    return tmp_path / "cache"


def is_loaded(path):
    try:
        library = ctypes.CDLL(str(path), os.RTLD_NOLOAD)
    except OSError:
        return False
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
    return True


def bumps(dev):
    x = u32(dev, [1])
    run(dev, bump, [x], 1)
    return values(x) == [2]


def in_a_new_process():
    """Runs a kernel. Gives the count of compiles, and the inode and time of the loaded file."""
    source = """
        import ctypes
        from ferrule._compile import cache
        from ferrule._compile.toolchain import cpu

        cpu._SYSTEM_SCANS_NEW_CODE = True
        dev = fr.Device()
        x = u32(dev, [1])
        run(dev, bump, [x], 1)
        assert values(x) == [2]
        (path,) = cache.directory().resolve().glob("*.library")
        ctypes.CDLL(str(path), os.RTLD_NOLOAD)  # raises unless that file is loaded
        print(dev.stats().compiles, path.stat().st_ino, path.stat().st_mtime_ns)
        """
    compiles, *identity = map(int, passes("cpu", source).split())
    return compiles, identity


def test_two_processes_load_the_same_untouched_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FERRULE_CACHE_DIR", "l'été/cache")
    compiles, identity = in_a_new_process()
    assert compiles == 1 and in_a_new_process() == (0, identity)


DAMAGE = {
    "flipped": lambda path: path.write_bytes(b"!" + path.read_bytes()[1:]),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "writable by others": lambda path: path.chmod(0o666),
    "a link": lambda path: path.symlink_to(path.rename(path.with_name("elsewhere"))),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_bad_library_is_replaced_and_never_rewritten(root, how):
    root.mkdir(0o700)
    path = cache.library(b"k" * 32, b"code")
    DAMAGE[how](path)
    bad = path.lstat()
    assert cache.library(b"k" * 32, b"code") == path and path.is_file()
    assert path.read_bytes() == b"code"
    assert path.lstat().st_ino != bad.st_ino and path.lstat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("mode", "parent_mode", "is_used"),
    [(0o755, 0o1777, True), (0o770, 0o700, False), (0o1777, 0o700, False), (0o700, 0o777, False)],
)
def test_no_file_is_loaded_from_where_others_could_swap_it(root, mode, parent_mode, is_used):
    root.mkdir()
    root.chmod(mode)
    root.parent.chmod(parent_mode)
    with fr.Device("cpu") as dev:
        assert bumps(dev)
        assert [is_loaded(path) for path in root.glob("*.library")] == [True] * is_used


def test_a_cache_that_cannot_be_made_is_no_error(root):
    root.write_text("a file")
    with fr.Device("cpu") as dev:
        assert bumps(dev)


def test_a_library_that_goes_just_before_it_is_loaded_is_no_error(root, monkeypatch):
    def and_clear(key, image, real=cache.library):
        path = real(key, image)
        shutil.rmtree(root)
        return path

    monkeypatch.setattr(cache, "library", and_clear)
    with fr.Device("cpu") as dev:
        assert bumps(dev) and not root.exists()


def test_clearing_counts_kernels_once_and_spares_a_running_device(root):
    with fr.Device("cpu") as dev:
        assert bumps(dev)
        sizes = [path.stat().st_size for path in root.iterdir()]
        assert len(sizes) == 2 and cache.usage() == cache.Usage(1, sum(sizes))
        assert "removed 1 kernel " in _cache_report(clear=True) and not list(root.iterdir())
        assert bumps(dev)


def test_a_library_is_as_recent_as_its_kernel(root):
    old, new = b"o" * 32, b"n" * 32
    for age, key in enumerate([old, new]):
        cache.store(key, bytes(1000))
        for path in cache.library(key, bytes(1000)), root / f"{key.hex()}.kernel":
            os.utime(path, (age, age))
    assert cache.load(old)
    cache.trim(2500)
    assert sorted(os.listdir(root)) == [f"{old.hex()}.kernel", f"{old.hex()}.library"]


def test_each_device_has_its_own_static_variables():
    source = "void count(unsigned* out, const FrGroup* group) { static int n; *out = ++n; }"
    kernel = fr.NativeKernel("count", [fr.Out[fr.u32]], cpu=source, workgroup_size=1)

    def calls(dev):
        out = u32(dev, [0])
        run(dev, kernel, [out], 1)
        return values(out)[0]

    with fr.Device("cpu") as first, fr.Device("cpu") as second:
        assert [calls(dev) for dev in (first, first, second, first)] == [1, 2, 1, 3]
