"""What is decided about a kernel before any C is printed."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

from ferrule._compile.emit.cpu import names, pieces
from ferrule._compile.emit.cpu.liveness import live_at_barriers
from ferrule._compile.emit.cpu.values import Values
from ferrule._dtypes import u32
from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const

if TYPE_CHECKING:
    from ferrule._compile.emit.cpu.tiles.plan import TilePlan


class Vectors:
    """How a kernel's values lie in vectors, which is all that lane-wise code needs to know."""

    def __init__(self, kernel: d.KernelDescriptor, gang: int, native_width: int) -> None:
        self.kernel = kernel
        self.gang = gang  # lanes in a gang: FR_GANG
        self.width = min(native_width, gang)  # lanes in a vector: FR_V
        self.parts = range(gang // self.width)  # the vectors of a gang
        self.values = Values(kernel, self.parts)


class Plan(Vectors):
    """Printing reads a plan, and never changes it."""

    def __init__(self, kernel: d.KernelDescriptor, native_width: int) -> None:
        super().__init__(kernel, _gang_size(kernel, native_width), native_width)
        self.numbers = {step: number for number, step in enumerate(d.walk(kernel.body))}
        self.tiles = cast("TilePlan | None", kernel.tile_plan)

        self.is_cut = pieces.must_cut(kernel.body, len(self.parts))
        self.pieces = pieces.cut(kernel.body, len(self.parts)) if self.is_cut else []
        self.piece_of = {step: piece for piece in self.pieces for step in piece.steps}

        # The threads that run. One gang stands for all, if they would only repeat its work.
        is_redundant = self.tiles and _threads_are_alike(kernel)
        self.threads = self.gang if is_redundant else math.prod(kernel.workgroup_size)
        # How many gangs are in progress at once. Without barriers, each gang runs to its end.
        self.gangs = math.ceil(self.threads / self.gang) if kernel.has_barriers else 1
        # The variables that a gang saves at each barrier, by the barrier's step number.
        self.saved = self._saved_at_barriers() if self.gangs > 1 else {}

    def _saved_at_barriers(self) -> dict[int, list[names.Variable]]:
        def variables(held: d.Value | d.Check) -> list[names.Variable]:
            return [names.ok(held)] if isinstance(held, d.Check) else self.values.variables(held)

        return {
            self.numbers[barrier]: [variable for held in live for variable in variables(held)]
            for barrier, live in live_at_barriers(self.kernel.body).items()
        }


def ids_along_x(kernel: d.KernelDescriptor, *ops: str) -> list[d.Value]:
    """The values in which the kernel reads one of these ids for axis 0."""
    return [
        step.result
        for step in kernel.prologue
        if isinstance(step, d.Compute) and step.op in ops and step.operands[0] == Const(u32, 0)
    ]


def sees_group_edges(kernel: d.KernelDescriptor) -> bool:
    """Whether the kernel can tell where a workgroup ends along x. If not, a gang may span two."""
    return bool(ids_along_x(kernel, "local_id", "group_id"))


def _threads_are_alike(kernel: d.KernelDescriptor) -> bool:
    prints = any(isinstance(step, d.Print) for step in d.walk(kernel.body))
    return not prints and set(kernel.uniformities.values()) <= {d.Uniformity.GROUP}


def _gang_size(kernel: d.KernelDescriptor, width: int) -> int:
    if kernel.cooperative:
        return kernel.lockstep
    size = max(2 * width, 16)  # enough parts to hide latency, and few enough to stay in registers
    if pieces.must_cut(kernel.body, size // width):
        # Halving a huge kernel's gang halves the C to compile. That leaves one part with 8- or
        # 16-lane vectors, and two with 4-lane vectors, where one would be latency-bound.
        size //= 2
    if sees_group_edges(kernel):
        covers_group = 1 << (kernel.workgroup_size[0] - 1).bit_length()  # a power of two
        size = min(size, max(covers_group, width))
    return size
