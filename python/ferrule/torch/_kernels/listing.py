"""Orders a fused kernel's loops, divides them among threads, and separates code from sizes.

Every extent, stride and offset becomes an argument, so one `Listing` serves all sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from ferrule._compile.traits import Traits
from ferrule._dtypes import DType, f32, i32
from ferrule.ir import Op
from ferrule.ir._descriptor import SIMD_WIDTH
from ferrule.torch._graph.expressions import Expr, Kind, Scalar, walk
from ferrule.torch._graph.nodes import Node
from ferrule.torch._kernels.fusion import Fused

_SHORTEST_SHARED_RUN = 8  # threads share a contiguous reduction from this length on
_LONG = 64  # and from this length on any reduction, if its rows are few
_MOST_HELD, _MOST_THREADS = 8, 1024  # elements of a row in a thread's registers, and its threads
# A GPU's thread needs several loads in flight to use the memory's bandwidth. A kernel with few
# loads gets them by taking several elements.
_ELEMENTS_OF_A_LIGHT_THREAD, _FEW_LOADS = 4, 3


class Instruction(NamedTuple):
    """An expression whose operands are earlier instructions. There is no INDEX.

    The `detail` of a NUMBER or a LOAD is its place among the numbers or the arrays. An AXIS has
    its extent as its operand.
    """

    kind: Kind | Op
    dtype: DType
    operands: tuple[int, ...]
    detail: Any


class Threads(NamedTuple):
    """How a kernel's threads divide its work."""

    per_row: int  # how many share each point of the grid
    # How many elements each takes with no loop, or 0: of a row if it is shared, else of the grid.
    slots: int
    # The fastest axis keeps a loop or a dimension to itself, so that a CPU's lanes stay contiguous.
    nested: bool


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
    threads: Threads


class Launch(NamedTuple):
    listing: Listing
    arrays: list[Node]
    numbers: list[Scalar]
    extents: list[int]  # of the outer axes


def launch_for(kernel: Fused, target: Node, traits: Traits, varying: Container[int]) -> Launch:
    """No code is fitted to an extent that is among the `varying` ones."""
    values = list(walk(kernel.address, kernel.value))
    reductions = [value for value in values if value.kind is Kind.REDUCE]
    lister, on_gpu = _Lister(values, target), not traits.serial_workgroups
    by_address = sorted(kernel.axes, key=lambda axis: -_factor(kernel.address, axis))
    atomic = kernel.combine is Op.ADD and not kernel.scan and target.layout.dtype in (f32, i32)
    atomic = atomic and on_gpu
    serial = set() if atomic else set(kernel.colliding)
    if reductions and not serial:
        serial = set(kernel.axes).difference(*(kernel.axes_under[r] for r in reductions))
    outer = lister.merged([axis for axis in by_address if axis not in serial])
    in_order = kernel.axes if kernel.colliding else by_address  # as PyTorch adds up a scatter
    inner = lister.merged([axis for axis in in_order if axis in serial])
    length, contiguous = max(map(lister.order_loops, reductions), default=(0, 0))
    extents = [lister.extents[axis] for axis in outer]
    rows_are_few = math.prod(extents) < (8192 if on_gpu else _SHORTEST_SHARED_RUN)

    if varies := length in varying:  # a short one gets the kernel that a longer one will need
        length, contiguous = max(length, _LONG), contiguous and max(contiguous, _LONG)

    per_row, slots = 1, 0
    if kernel.combine:
        if kernel.scan and inner and _factor(kernel.address, inner[0]) == 1:
            per_row = SIMD_WIDTH
    elif contiguous >= _SHORTEST_SHARED_RUN or (rows_are_few and length >= _LONG):
        per_row = SIMD_WIDTH if not on_gpu else 128 if length <= 4096 else 512
        fits = on_gpu and length <= _MOST_HELD * _MOST_THREADS and not varies
        are_side_by_side = all(kernel.axes_under[r].issubset(kernel.axes) for r in reductions)
        if fits and are_side_by_side and lister.unite([inner] if inner else []):
            per_row = SIMD_WIDTH << ((length - 1) // (SIMD_WIDTH * _MOST_HELD)).bit_length()
            slots = -(-length // per_row)
    elif on_gpu and outer and _is_light(values):
        slots = _ELEMENTS_OF_A_LIGHT_THREAD

    outer_places, inner_places = (tuple(map(lister.place, axes)) for axes in (outer, inner))
    address, value = lister.place(kernel.address), lister.place(kernel.value)
    listing = Listing(
        tuple(lister.instructions),
        tuple(node.layout.dtype for node in lister.arrays),
        outer_places,
        inner_places,
        address,
        value,
        kernel.combine,
        kernel.scan,
        atomic,
        Threads(per_row, slots, nested=not traits.has_wide_lane_loads),
    )
    return Launch(listing, lister.arrays, lister.numbers, extents)


def _factor(index: Expr, axis: Expr) -> int:
    return int(index.detail[1][index.operands.index(axis)]) if axis in index.operands else 0


def _is_light(values: Sequence[Expr]) -> bool:
    kinds = [value.kind for value in values]
    branches = not {Kind.REDUCE, Kind.CHOOSE, Kind.CHECK}.isdisjoint(kinds)
    return not branches and kinds.count(Kind.LOAD) <= _FEW_LOADS and len(kinds) <= 64


class _Lister:
    def __init__(self, values: Sequence[Expr], target: Node) -> None:
        self.instructions: dict[Instruction, int] = {}  # with their places
        self.arrays, self.numbers = [target.home], list[Scalar]()
        self.extents: dict[Expr, int] = {}  # of the axes that merging has left
        self._indices = [value for value in values if value.kind is Kind.INDEX]
        self._loops: dict[Expr, list[Expr]] = {}  # each reduction's axes, slowest first
        self._places: dict[Expr, int] = {}
        self._sums: dict[tuple[int, tuple[tuple[int, int], ...]], int] = {}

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

    def unite(self, others: Sequence[Sequence[Expr]]) -> bool:
        """Makes one axis of the reductions' loops and the `others`, if they are all alike.

        A value that several of those loops compute is then one instruction.
        """
        loops = [*self._loops.values(), *others]
        if any(
            len(axes) > 1 or self.extents[axes[0]] != self.extents[loops[0][0]] for axes in loops
        ):
            return False
        self._places |= dict.fromkeys((axes[0] for axes in loops), self.place(loops[0][0]))
        return True

    def _add(self, kind: Kind | Op, dtype: DType, *operands: int, detail: Any = None) -> int:
        instruction = Instruction(kind, dtype, operands, detail)
        return self.instructions.setdefault(instruction, len(self.instructions))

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
        pairs = zip(index.operands, factors, strict=True)
        live = [
            (self.place(t), n) for t, n in pairs if t.kind is not Kind.AXIS or t in self.extents
        ]
        key = offset, tuple(sorted(live, key=lambda pair: (pair[1] == 1, pair[0])))
        if key not in self._sums:
            terms = [self._number(offset)] if offset else []
            for place, factor in key[1]:
                is_scaled = factor != 1
                terms.append(
                    self._add(Op.MUL, i32, place, self._number(factor)) if is_scaled else place
                )
            terms = terms or [self._add(Kind.CONSTANT, i32, detail="0")]
            self._sums[key] = functools.reduce(functools.partial(self._add, Op.ADD, i32), terms)
        return self._sums[key]
