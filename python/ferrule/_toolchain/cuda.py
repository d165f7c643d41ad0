"""NVRTC, loaded at run time. It needs no GPU and no driver."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from ferrule._resources import kernel_source
from ferrule._toolchain import Toolchain
from ferrule.errors import CompileError, UnavailableError
from ferrule.ir._descriptor import KernelDescriptor

_MAJORS = (13, 12)
_HEADERS = ("abi.h", "prelude.h")  # a native kernel may include them as "ferrule/abi.h"


def _candidates() -> Iterator[Path]:
    """NVIDIA's wheels, the toolkit, and then whatever the dynamic loader knows."""
    wheels = [Path(entry, "nvidia") for entry in sys.path]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")
    for major in _MAJORS:
        name = f"libnvrtc.so.{major}"
        folders = [
            wheel / part / "lib" for wheel in wheels for part in (f"cu{major}", "cuda_nvrtc")
        ]
        yield from (folder / name for folder in (*folders, toolkit) if (folder / name).exists())
    yield from (Path(f"libnvrtc.so.{major}") for major in _MAJORS)


@cache
def _nvrtc() -> ctypes.CDLL:
    for path in _candidates():
        try:
            # NVRTC opens its builtins by name, and a wheel's folder is on no search path.
            if path.parent.name:
                for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
        except OSError:
            continue
    raise UnavailableError(
        "the CUDA backend needs NVRTC 12 or 13, which was not found; "
        "pip install 'ferrule[cuda]', or install the CUDA toolkit and set CUDA_HOME"
    )


def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_nvrtc(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), f"nvrtcGet{what}")(program, data)
    return data.raw


class CudaToolchain(Toolchain):
    def __init__(self, target: str) -> None:
        self._target = target

    def identity(self) -> tuple[str, ...]:
        # Its size tells apart patch releases, which report one version.
        library = Path(_nvrtc()._name)
        size = library.stat().st_size if library.is_absolute() else 0
        return self._target, f"nvrtc {_version()}", str(size)

    def emit(self, kernel: KernelDescriptor) -> str:
        from ferrule._emit import cuda

        return cuda.emit(kernel)

    def compile(self, source: str, entry: str, *, fast_math: bool) -> bytes:
        from ferrule._emit.cuda import IS_CUT

        nvrtc, program = _nvrtc(), ctypes.c_void_p()
        options = [
            f"--gpu-architecture={self._target}",
            "--std=c++17",
            "--diag-suppress=177,550",  # unused names, which would bury an error in the log
            "--use_fast_math" if fast_math else "--fmad=false",
        ]
        if source.startswith(IS_CUT) and _version() >= (13, 0):
            options.append("--Ofast-compile=min")  # or ptxas works on all the pieces at once
        nvrtc.nvrtcCreateProgram(
            ctypes.byref(program),
            source.encode(),
            f"{entry}.cu".encode(),
            len(_HEADERS),
            _strings([f"#pragma once\n{kernel_source(f'cuda/{name}')}" for name in _HEADERS]),
            _strings([f"ferrule/{name}" for name in _HEADERS]),
        )
        try:
            if status := nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
                log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CompileError(f"NVRTC could not compile {entry} (status {status}):\n{log}")
            image = _fetch(program, "CUBIN")
        finally:
            nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        if f".text.{entry}\0".encode() not in image:
            raise CompileError(
                f'the source has no kernel {entry}; declare it extern "C" __global__'
            )
        return image
