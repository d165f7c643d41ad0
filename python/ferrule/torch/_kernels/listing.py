"""Orders a fused kernel's loops, and separates its code from its sizes.

Every extent, stride and offset becomes an argument, so one `Listing` serves all sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ferrule._compile.traits import Traits
from ferrule._dtypes import DType, f32, i32
from ferrule.ir import Op
from ferrule.torch._graph.expressions import Expr, Kind, Scalar, walk
from ferrule.torch._graph.nodes import Node
from ferrule.torch._kernels.fusion import Fused

SIMD_WIDTH = 32
_SHORTEST_SHARED_RUN = 8  # threads share a contiguous reduction from this length on


class Instruction(NamedTuple):
    """An expression whose operands are earlier instructions. There is no INDEX.

    The `detail` of a NUMBER or a LOAD is its place among the numbers or the arrays. An AXIS has
    its extent as its operand.
    """

    kind: Kind | Op
    dtype: DType
    operands: tuple[int, ...]
    detail: Any


class Listing(NamedTuple):
    instructions: tuple[Instruction, ...]
    arrays: tuple[DType, ...]  # the first is written
    outer: tuple[int, ...]  # the axes of the grid, slowest first
    inner: tuple[int, ...]  # the axes that a thread, or a row's threads, loop over
    address: int
    value: int
    combine: Op | None
    scan: bool
    atomic: bool
    row_threads: int  # how many threads share each point of the grid
    # The fastest axis keeps a loop or a dimension to itself, so that a CPU's lanes stay contiguous.
    nested: bool


class Launch(NamedTuple):
    listing: Listing
    arrays: list[Node]
    numbers: list[Scalar]
    extents: list[int]  # of the outer axes


def launch_for(kernel: Fused, target: Node, traits: Traits) -> Launch:
    values = list(walk(kernel.address, kernel.value))
    reductions = [value for value in values if value.kind is Kind.REDUCE]
    lister = _Lister(values, target)
    by_address = sorted(kernel.axes, key=lambda axis: -_factor(kernel.address, axis))
    atomic = kernel.combine is Op.ADD and not kernel.scan and target.layout.dtype in (f32, i32)
    atomic = atomic and not traits.serial_workgroups
    serial = set() if atomic else set(kernel.colliding)
    if reductions and not serial:
        serial = set(kernel.axes).difference(*(kernel.axes_under[r] for r in reductions))
    outer = lister.merged([axis for axis in by_address if axis not in serial])
    in_order = kernel.axes if kernel.colliding else by_address  # as PyTorch adds up a scatter
    inner = lister.merged([axis for axis in in_order if axis in serial])
    runs = [lister.order_loops(reduction) for reduction in reductions]
    extents = [lister.extents[axis] for axis in outer]
    if kernel.scan:
        is_contiguous = inner and _factor(kernel.address, inner[0]) == 1
        threads = SIMD_WIDTH if is_contiguous else 1
    else:
        threads = 1 if kernel.combine else _row_threads(runs, math.prod(extents), traits)
    places = (tuple(map(lister.place, axes)) for axes in (outer, inner))
    ends = *places, lister.place(kernel.address), lister.place(kernel.value)
    listing = Listing(
        tuple(lister.instructions),
        tuple(node.layout.dtype for node in lister.arrays),
        *ends,
        kernel.combine,
        kernel.scan,
        atomic,
        threads,
        not traits.has_wide_lane_loads,
    )
    return Launch(listing, lister.arrays, lister.numbers, extents)


def _factor(index: Expr, axis: Expr) -> int:
    return int(index.detail[1][index.operands.index(axis)]) if axis in index.operands else 0


def _row_threads(runs: Sequence[tuple[int, int]], rows: int, traits: Traits) -> int:
    """`runs` has each reduction's length, and how much of that is contiguous."""
    length, contiguous = max(runs, default=(0, 0))
    rows_are_few = rows < (_SHORTEST_SHARED_RUN if traits.serial_workgroups else 8192)
    if contiguous < _SHORTEST_SHARED_RUN and not (rows_are_few and length >= 64):
        return 1
    return (
        SIMD_WIDTH if traits.serial_workgroups or length <= 256 else 128 if length <= 4096 else 512
    )


class _Lister:
    def __init__(self, values: Sequence[Expr], target: Node) -> None:
        self.instructions: list[Instruction] = []
        self.arrays, self.numbers = [target.home], list[Scalar]()
        self.extents: dict[Expr, int] = {}  # of the axes that merging has left
        self._indices = [value for value in values if value.kind is Kind.INDEX]
        self._loops: dict[Expr, list[Expr]] = {}  # each reduction's axes, slowest first
        self._places: dict[Expr, int] = {}

    def merged(self, axes: Iterable[Expr]) -> list[Expr]:
        """Folds each axis into the next, if every index steps through the two as through one."""
        kept: list[Expr] = []
        for axis in axes:
            self.extents[axis] = axis.detail
            if kept and all(
                _factor(index, kept[-1]) == _factor(index, axis) * axis.detail
                for index in self._indices
            ):
                self.extents[axis] *= self.extents.pop(kept.pop())
            kept.append(axis)
        return kept

    def order_loops(self, reduction: Expr) -> tuple[int, int]:
        """Follows the order of memory. Returns the length, and how much of it is contiguous."""
        body, *axes = reduction.operands
        addresses = (value.operands[0] for value in walk(body) if value.kind is Kind.LOAD)
        strides = max(
            ([abs(_factor(address, axis)) for axis in axes] for address in addresses),
            key=lambda strides: (sum(map(bool, strides)), 1 in strides),
            default=[0] * len(axes),
        )
        slowest_first = sorted(axes, key=lambda axis: -strides[axes.index(axis)])
        loops = self._loops[reduction] = self.merged(slowest_first)
        extents = [self.extents[axis] for axis in loops]
        return math.prod(extents), extents[-1] if min(strides) <= 1 else 0

    def _add(self, kind: Kind | Op, dtype: DType, *operands: int, detail: Any = None) -> int:
        self.instructions.append(Instruction(kind, dtype, operands, detail))
        return len(self.instructions) - 1

    def _number(self, value: Scalar, dtype: DType = i32) -> int:
        self.numbers.append(value)
        return self._add(Kind.NUMBER, dtype, detail=len(self.numbers) - 1)

    def place(self, value: Expr) -> int:
        if value not in self._places:
            self._places[value] = self._list(value)
        return self._places[value]

    def _list(self, value: Expr) -> int:
        kind, operands, detail = value.kind, value.operands, value.detail
        if kind is Kind.NUMBER:
            return self._number(detail, value.dtype)
        if kind is Kind.AXIS:
            return self._add(kind, i32, self._number(self.extents[value]))
        if kind is Kind.INDEX:
            return self._sum(value)
        if kind is Kind.CONSTANT:
            detail = repr(float(detail) if value.dtype is f32 else int(detail))  # -0.0 is not 0.0
        elif kind is Kind.REDUCE:
            operands = operands[0], *self._loops[value]
        elif kind is Kind.LOAD:
            if detail.home not in self.arrays:
                self.arrays.append(detail.home)
            detail = self.arrays.index(detail.home)
        return self._add(kind, value.dtype, *map(self.place, operands), detail=detail)

    def _sum(self, index: Expr) -> int:
        offset, factors = index.detail
        terms = [self._number(offset)] if offset else []
        pairs = sorted(zip(index.operands, factors, strict=True), key=lambda pair: pair[1] == 1)
        for term, factor in pairs:
            if term.kind is not Kind.AXIS or term in self.extents:
                place = self.place(term)
                scaled = factor != 1
                terms.append(
                    self._add(Op.MUL, i32, place, self._number(factor)) if scaled else place
                )
        if not terms:
            return self._add(Kind.CONSTANT, i32, detail="0")
        *_, total = itertools.accumulate(terms, lambda a, b: self._add(Op.ADD, i32, a, b))
        return total
