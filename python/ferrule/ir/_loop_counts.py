"""How a thread's cost follows from a dispatch's arguments, for a backend that must bound its work.

A loop's count is known if integer arithmetic gives it from scalars, extents, thread ids and outer
loops' counters. csrc/core/seam/loop_counts.h runs that arithmetic on the host.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ferrule._dtypes import DType, bool_, is_float, is_signed, u64
from ferrule.ir import _descriptor as d
from ferrule.ir._cost import UNKNOWN_TRIPS, cost_of_step
from ferrule.ir._nodes import Const

_INPUTS = ("word", "global_id", "local_id", "group_id", "group_count", "group_size", "lane_id")
_ARITHMETIC = (
    *("add", "sub", "mul", "neg", "div", "rem", "and", "or", "xor", "not", "shl", "shr"),
    *(*d.COMPARISONS, "select", "copy", "convert"),
)
_MOST_INSTRUCTIONS = 192  # the host runs them for each dispatch
_MOST_DEPTH = 48


class Instruction(NamedTuple):
    """`op` is one of `Compute`'s, "constant", or "counter", whose operand is its loop's count."""

    op: str
    bits: int
    is_signed: bool
    # The positions of earlier instructions. A constant or an input has its own number instead.
    operands: tuple[int, ...]


class Loop(NamedTuple):
    parent: int  # the position of the enclosing loop; the first loop is the kernel itself
    trips: int  # the position of the instruction that counts them, or -1 for `most_trips`
    most_trips: float
    cost: int  # of one trip, without the loops inside


class LoopCounts(NamedTuple):
    instructions: tuple[Instruction, ...]
    loops: tuple[Loop, ...]


def loop_counts(kernel: d.KernelDescriptor) -> LoopCounts:
    counter = _Counter(kernel)
    counter.add_loop(0, -1, 1, kernel.body)
    return LoopCounts(tuple(counter.instructions), tuple(counter.loops))


class _Counter:
    def __init__(self, kernel: d.KernelDescriptor) -> None:
        self.instructions: list[Instruction] = []
        self.loops: list[Loop] = []
        self._threads = math.prod(kernel.workgroup_size)
        self._positions: dict[d.Operand, int] = {}
        steps = list(d.walk((*kernel.prologue, *kernel.body)))
        self._sources = {value: step for step in steps for value in d.results_of(step)}
        for step in steps:
            if isinstance(step, d.Set):
                self._sources.pop(step.variable, None)

    def add_loop(self, parent: int, trips: int, most_trips: float, body: d.Block) -> None:
        """Counts both sides of a branch, and so gives an upper bound."""
        position, cost, pending = len(self.loops), 0, list(body)
        self.loops.append(Loop(parent, trips, most_trips, cost))
        while pending:
            match step := pending.pop():
                case d.Branch(_, then, otherwise):
                    pending += (*then, *otherwise)
                case d.Repeat(_, count, inner):
                    known = self._position_of(count, _MOST_DEPTH)
                    is_open = known < 0 or _may_end_early(inner)
                    self.add_loop(position, known, UNKNOWN_TRIPS if is_open else math.inf, inner)
                case d.Forever(inner):
                    self.add_loop(position, -1, UNKNOWN_TRIPS if d.can_repeat(inner) else 1, inner)
                case d.TileStep():
                    cost += step.operations // self._threads
                case _:
                    cost += cost_of_step(step, self._threads)
        self.loops[position] = Loop(parent, trips, most_trips, max(cost, 1))

    def _position_of(self, x: d.Operand, depth: int) -> int:
        """The instruction that gives `x`, or -1 if the host cannot know `x`."""
        if x not in self._positions:
            self._positions[x] = self._translate(x, depth) if depth else -1
        return self._positions[x]

    def _translate(self, x: d.Operand, depth: int) -> int:
        if is_float(x.dtype):
            return -1
        if isinstance(x, Const):
            return self._add("constant", x.dtype, [x.bits])
        match self._sources.get(x):
            case d.Compute(_, op, operands) if op in _INPUTS:
                return self._add(op, x.dtype, [n.bits for n in operands if isinstance(n, Const)])
            case d.Compute(_, op, operands) if op in _ARITHMETIC:
                return self._add(op, x.dtype, [self._position_of(n, depth - 1) for n in operands])
            case d.Declare(_, value):
                return self._position_of(value, depth - 1)
            case d.Repeat(_, count):
                return self._add("counter", u64, [self._position_of(count, depth - 1)])
        return -1

    def _add(self, op: str, dtype: DType, operands: list[int]) -> int:
        if -1 in operands or len(self.instructions) == _MOST_INSTRUCTIONS:
            return -1
        bits = 1 if dtype is bool_ else 8 * dtype.itemsize
        self.instructions.append(Instruction(op, bits, is_signed(dtype), tuple(operands)))
        return len(self.instructions) - 1


def _may_end_early(body: d.Block) -> bool:
    """Whether a `break` or a `return` can leave the loop, whose count is then only a limit."""
    pending = [(step, True) for step in body]
    while pending:
        step, is_own = pending.pop()
        if isinstance(step, d.Jump) and step.keyword in ("return", "break" if is_own else None):
            return True
        is_own = is_own and isinstance(step, d.Branch)
        pending += ((inner, is_own) for block in d.blocks_of(step) for inner in block)
    return False
