"""The Metal Shading Language emitter.

source   the entry point, and the dialect of one thread's code
plan     where a kernel's tiles lie
tiles    the steps on tiles, as calls of kernels/metal/fragments.h and slabs.h
"""

from ferrule._compile.emit.metal.source import MetalPrinter
from ferrule.ir._descriptor import KernelDescriptor


def emit(kernel: KernelDescriptor) -> str:
    if not kernel.tiles:
        return MetalPrinter(kernel).source()
    from ferrule._compile.emit.metal.tiles import TilePrinter  # here, since few processes need it

    return TilePrinter(kernel).source()
