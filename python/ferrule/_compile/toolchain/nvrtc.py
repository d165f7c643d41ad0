"""Finds the NVRTC library that can compile for a given GPU and driver."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ferrule.errors import UnavailableError

_MAJORS = (13, 12)  # in the order of preference
_OLDEST_IN_13 = 75  # sm_75; NVRTC 12 goes back further
_FIRST_DRIVER_FOR_13 = 580


@dataclass(frozen=True)
class Nvrtc:
    """One loaded library."""

    library: ctypes.CDLL
    nbytes: int  # tells apart patch releases, which report one version
    version: tuple[int, int]
    architectures: tuple[int, ...]  # 90 is sm_90

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"


def installed() -> Iterator[Nvrtc]:
    """Best first. Each is loaded only when the iteration reaches it."""
    for path in _candidates():
        with suppress(OSError):
            yield _load(path)


def choose(target: str, driver_version: int) -> Nvrtc:
    """The best one that serves, or `UnavailableError` with the reason and the fix.

    `driver_version` counts as CUDA does, where 12040 is 12.4. With 0, any driver will do.
    """
    architecture, objections = int(target.strip("sm_af")), []
    for path in _candidates():
        try:
            nvrtc = _load(path)
        except OSError as error:
            if path.parent.name:  # a bare name is only a guess
                objections.append(f"{path} could not be loaded ({error})")
            continue
        if architecture not in nvrtc.architectures:
            known = f"sm_{min(nvrtc.architectures)} to sm_{max(nvrtc.architectures)}"
            objections.append(f"{nvrtc} cannot compile for sm_{architecture} (it has {known})")
        elif 0 < driver_version < 1000 * nvrtc.version[0]:  # any minor version's cubins load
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
    """NVIDIA's wheels, the toolkit, and then whatever the dynamic loader knows."""
    wheels = [Path(entry, "nvidia") for entry in sys.path]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")
    for major in _MAJORS:
        name = f"libnvrtc.so.{major}"
        folders = [
            wheel / part / "lib" for wheel in wheels for part in (f"cu{major}", "cuda_nvrtc")
        ]
        yield from filter(os.path.exists, (folder / name for folder in (*folders, toolkit)))
    yield from (Path(f"libnvrtc.so.{major}") for major in _MAJORS)


@cache
def _load(path: Path) -> Nvrtc:
    # NVRTC opens its builtins by name, and a wheel's folder is on no search path.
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
    """Its path, even if the dynamic loader found it by name."""
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the path
    ctypes.CDLL(None).dladdr(library.nvrtcVersion, info)
    return info[0] or b""
