"""NVRTC, loaded at run time. It needs no GPU and no driver."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cached_property

from ferrule._compile.sources import kernel_source
from ferrule._compile.toolchain import Toolchain
from ferrule._compile.toolchain.nvrtc import Nvrtc, choose, installed
from ferrule.errors import CompileError
from ferrule.ir._descriptor import KernelDescriptor

_HEADERS = ("abi.h", "prelude.h")  # a native kernel may include them as "ferrule/abi.h"
_uselocale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, data)
    return data.raw


class CudaToolchain(Toolchain):
    def __init__(self, target: str, driver_version: int) -> None:
        self._target, self._driver_version = target, driver_version

    @cached_property
    def _nvrtc(self) -> Nvrtc:
        return choose(self._target, self._driver_version)

    def identity(self) -> tuple[str, ...]:
        return self._target, str(self._nvrtc), str(self._nvrtc.nbytes)

    def check_device(self) -> None:
        if any(installed()):
            self.identity()

    @cached_property
    def _capability(self) -> int:
        """90 for the target "sm_90a"."""
        return int(self._target.strip("sm_af"))

    def tile_methods(self) -> tuple[str, ...]:
        if self._target == "sm_90a":
            return "wgmma", "mma"
        return ("mma",) if self._capability >= 80 else ()

    def plan_tiles(self, kernel: KernelDescriptor, method: str) -> KernelDescriptor:
        from ferrule._compile.emit.cuda_tiles.planning import plan_tiles

        return plan_tiles(kernel, self._capability, wgmma=method == "wgmma")

    def emit(self, kernel: KernelDescriptor) -> str:
        if kernel.tile_plan:
            from ferrule._compile.emit.cuda_tiles import printer

            return printer.emit(kernel)
        from ferrule._compile.emit import cuda

        return cuda.emit(kernel)

    def compile(self, source: str, entry: str, *, fast_math: bool) -> bytes:
        from ferrule._compile.emit.cuda import IS_CUT

        nvrtc, program = self._nvrtc.library, ctypes.c_void_p()
        options = [
            f"--gpu-architecture={self._target}",
            "--std=c++17",
            "--diag-suppress=177,550",  # unused names, which would bury an error in the log
            "--use_fast_math" if fast_math else "--fmad=false",
        ]
        if source.startswith(IS_CUT) and self._nvrtc.version >= (13, 0):
            # Otherwise ptxas optimises across all the pieces, and cutting saves no compile time.
            options.append("--Ofast-compile=min")
        nvrtc.nvrtcCreateProgram(
            ctypes.byref(program),
            source.encode(),
            f"{entry}.cu".encode(),
            len(_HEADERS),
            _strings([f"#pragma once\n{kernel_source(f'cuda/{name}')}" for name in _HEADERS]),
            _strings([f"ferrule/{name}" for name in _HEADERS]),
        )
        # NVRTC 12.4 switches the calling thread to the C locale, which would make ASCII the default
        # encoding of Python's open(). The locale is restored below.
        thread_locale = _uselocale(None)
        try:
            if status := nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
                log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CompileError(f"NVRTC could not compile {entry} (status {status}):\n{log}")
            image = _fetch(nvrtc, program, "CUBIN")
        finally:
            _uselocale(thread_locale)
            nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        if f".text.{entry}\0".encode() not in image:
            raise CompileError(
                f'the source has no kernel {entry}; declare it extern "C" __global__'
            )
        return image
