"""Finds the NVRTC library that can compile for a given GPU and driver."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from glob import escape, glob
from pathlib import Path

from ferrule.errors import UnavailableError

_MAJORS = (13, 12)  # in the order of preference
_OLDEST_IN_13 = 75  # NVRTC 13 needs sm_75 or later; NVRTC 12 also compiles for sm_70
_FIRST_DRIVER_FOR_13 = 580


@dataclass(frozen=True)
class Nvrtc:
    """One loaded library."""

    library: ctypes.CDLL
    nbytes: int  # the file's size, which tells apart patch releases that report the same version
    version: tuple[int, int]
    architectures: tuple[int, ...]  # 90 is sm_90

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"


def installed() -> Iterator[Nvrtc]:
    """The libraries in the order of preference. Each is loaded when the iteration reaches it."""
    for path in _candidates():
        with suppress(OSError):
            yield _load(path)


def choose(target: str, driver_version: int) -> Nvrtc:
    """The first library that suits the GPU and the driver, or `UnavailableError` with the fix.

    `driver_version` counts as CUDA does, where 12040 is 12.4. With 0, any driver will do.
    """
    architecture, objections = int(target.strip("sm_af")), []
    for path in _candidates():
        try:
            nvrtc = _load(path)
        except OSError as error:
            if path.parent.name:  # a bare name was only a guess
                objections.append(f"{path} could not be loaded ({error})")
            continue
        if architecture not in nvrtc.architectures:
            known = f"sm_{min(nvrtc.architectures)} to sm_{max(nvrtc.architectures)}"
            objections.append(f"{nvrtc} cannot compile for sm_{architecture} (it has {known})")
        elif 0 < driver_version < 1000 * nvrtc.version[0]:  # only the major version matters
            objections.append(
                f"{nvrtc} needs a driver for CUDA {nvrtc.version[0]}, and this one is for CUDA "
                f"{driver_version // 1000}.{driver_version % 1000 // 10}"
            )
        else:
            return nvrtc
    reason = ", and ".join(dict.fromkeys(objections))
    reason = reason or "the CUDA backend needs NVRTC 12 or 13, which was not found"
    raise UnavailableError(f"{reason}; {_fix(architecture, driver_version)}")


def _fix(architecture: int, driver_version: int) -> str:
    if architecture < _OLDEST_IN_13:
        return "pip install 'ferrule[cuda12]', or set CUDA_HOME to a CUDA 12 toolkit"
    if 0 < driver_version < 13000:
        return (
            "pip install --upgrade 'ferrule[cuda12]' nvidia-cuda-nvrtc-cu12, or update the driver "
            f"to release {_FIRST_DRIVER_FOR_13} or later and use 'ferrule[cuda]'"
        )
    return (
        "pip install --upgrade 'ferrule[cuda]' nvidia-cuda-nvrtc, "
        "or set CUDA_HOME to a current CUDA toolkit"
    )


def _candidates() -> Iterator[Path]:
    """The newest major version first, and within a version, cuda-pathfinder's choice first.

    cuda-pathfinder gives one library for the whole process, whatever the GPU and the driver need.
    So the other version is looked for in NVIDIA's wheels, the toolkit and the loader's path.
    """
    found = _pathfinder_choice()
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    for major in _MAJORS:
        name = f"libnvrtc.so.{major}"
        if found and found.name.startswith(name):
            yield found
        for entry in sys.path:
            yield from map(Path, glob(f"{escape(entry) or '.'}/nvidia/*/lib/{name}"))
        yield from filter(os.path.exists, [toolkit / "lib64" / name])
    yield from (Path(f"libnvrtc.so.{major}") for major in _MAJORS)


def _pathfinder_choice() -> Path | None:
    try:
        from cuda import pathfinder  # a user's own cuda.py may hide the package

        return Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError):  # RuntimeError: not found, or not loadable
        return None


@cache
def _load(path: Path) -> Nvrtc:
    # NVRTC opens its builtins library by name, and a wheel's folder is on no search path.
    if path.parent.name:
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
    library = ctypes.CDLL(str(path))
    major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    architectures = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(architectures)
    nbytes = os.path.getsize(_file_of(library))
    return Nvrtc(library, nbytes, (major.value, minor.value), tuple(architectures))


def _file_of(library: ctypes.CDLL) -> bytes:
    """The library's path, even if the dynamic loader found it by name."""
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the path
    ctypes.CDLL(None).dladdr(library.nvrtcVersion, info)
    return info[0] or b""
