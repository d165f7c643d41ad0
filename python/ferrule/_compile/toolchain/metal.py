"""The Metal backend compiles MSL when it loads a kernel, so the image is the source text."""

from __future__ import annotations

from ferrule._compile.toolchain import Toolchain
from ferrule.ir._descriptor import KernelDescriptor


class MetalToolchain(Toolchain):
    def identity(self) -> tuple[str, ...]:
        return ()

    def emit(self, kernel: KernelDescriptor) -> str:
        from ferrule._compile.emit import metal

        return metal.emit(kernel)

    def compile(self, source: str, entry: str, *, fast_math: bool) -> bytes:
        return source.encode()
