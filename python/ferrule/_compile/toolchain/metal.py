"""The Metal backend compiles MSL when it loads a kernel, so the image is the source text."""

from __future__ import annotations

from ferrule._compile.toolchain import Toolchain
from ferrule.ir._descriptor import KernelDescriptor

CLASSIC = "metal3.1"  # the target of classic Metal, whose language has no tensors


class MetalToolchain(Toolchain):
    def __init__(self, target: str) -> None:
        self._has_tensor_ops = target != CLASSIC

    def identity(self) -> tuple[str, ...]:
        return ()

    def tile_methods(self) -> tuple[str, ...]:
        return *["tensor_ops"] * self._has_tensor_ops, "simdgroup"

    def plan_tiles(self, kernel: KernelDescriptor, method: str) -> KernelDescriptor:
        from ferrule._compile.emit.metal.plan import planned

        return planned(kernel, has_tensor_ops=method == "tensor_ops")

    def expand_tiles(self, kernel: KernelDescriptor) -> KernelDescriptor:
        from ferrule._compile.emit.metal.plan import expanded

        return expanded(kernel)

    def emit(self, kernel: KernelDescriptor) -> str:
        from ferrule._compile.emit import metal

        return metal.emit(kernel)

    def compile(self, source: str, entry: str, *, fast_math: bool) -> bytes:
        return source.encode()
