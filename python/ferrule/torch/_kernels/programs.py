"""Writes a `Listing` as a `Program`."""

from __future__ import annotations

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ferrule import ir
from ferrule._dtypes import DType, bool_, f32, i32, i64, u32
from ferrule.ir import Op
from ferrule.ir._descriptor import SIMD_WIDTH
from ferrule.torch._graph.expressions import Kind, carrier, identity
from ferrule.torch._kernels.listing import Listing

_MAX_PARAMETERS = 30
_WORKGROUP = 256
_SIMD_FOLDS = {Op.ADD: Op.SIMD_SUM, Op.MAX: Op.SIMD_MAX, Op.MIN: Op.SIMD_MIN}
_LOCAL_ID, _GLOBAL_ID = ir.Id(ir.IdKind.LOCAL_ID), ir.Id(ir.IdKind.GLOBAL_ID)


class Written(NamedTuple):
    """The program takes the arrays, and then the numbers, which are packed into i64 words."""

    program: ir.Program
    packing: list[tuple[int, DType]]  # each number's first byte and type
    has_table: bool  # the words are too many for a parameter each, and come as one array


@functools.lru_cache(maxsize=4096)
def program_for(listing: Listing) -> Written:
    return _Writer(listing).written()


def _pack(dtypes: Sequence[DType]) -> tuple[list[tuple[int, DType]], int]:
    """As `Written.packing`, and the count of words. The i64s come first, so that none is split."""
    wide = dtypes.count(i64)
    wide_places, narrow_places = itertools.count(0, 8), itertools.count(8 * wide, 4)
    packing = [(next(wide_places if dtype is i64 else narrow_places), dtype) for dtype in dtypes]
    return packing, wide + (len(dtypes) - wide + 1) // 2


def _apply(op: Op, *operands: ir.Expr) -> ir.Expr:
    return ir.Apply(op, operands)


def _int(value: int) -> ir.Expr:
    return ir.Const.of(value, i32)


class _Writer:
    def __init__(self, listing: Listing) -> None:
        self._listing, self._instructions = listing, listing.instructions
        self._block: list[ir.Stmt] = []
        self._known: ChainMap[int, ir.Expr] = ChainMap()  # a map for each open block
        self._names = (f"v{n}" for n in itertools.count())
        self._buffers: list[ir.BufferDecl] = []
        self._loop_depth = 0
        # For each slot: whether it has an element, and the values that are known there.
        self._slots: list[tuple[ir.Expr, dict[int, ir.Expr]]] = []
        self._axes_under: list[frozenset[int]] = []
        for place, (kind, _, operands, _) in enumerate(self._instructions):
            under = frozenset[int]().union(*(self._axes_under[operand] for operand in operands))
            if kind is Kind.REDUCE:
                under = under.difference(operands[1:])
            self._axes_under.append(frozenset([place]) if kind is Kind.AXIS else under)

    def written(self) -> Written:
        listing = self._listing
        packing, has_table = self._declare_parameters()
        per_row, slots, nested = listing.threads
        if per_row > 1:
            self._spread(listing.outer, ir.Id(ir.IdKind.GROUP_ID))
        elif nested and len(listing.outer) > 1:
            self._spread(listing.outer[-1:], _GLOBAL_ID)
            self._spread(listing.outer[:-1], ir.Id(ir.IdKind.GLOBAL_ID, 1))
        elif not slots:
            self._spread(listing.outer, _GLOBAL_ID)
        self._hoist(listing.address)
        self._hoist(listing.value)
        if listing.scan and listing.combine and listing.inner:
            self._scan(listing.combine)
        elif slots and (listing.inner or per_row == 1):
            self._store_slots(listing.inner or listing.outer)
        else:
            with self._loops(listing.inner, per_row):
                self._store()
        kinds = {instruction.kind for instruction in self._instructions}
        name = "scan" if listing.scan else "reduce" if Kind.REDUCE in kinds else "elementwise"
        size = per_row if per_row > 1 else _WORKGROUP
        # Indices are in bounds by construction, so only a kernel with an assert pays for checks.
        checked = Kind.CHECK in kinds
        buffers, entry = tuple(self._buffers), tuple(self._block)
        program = ir.Program(buffers, (size, 1, 1), entry, name, checked=checked)
        return Written(program, packing, has_table)

    def _declare(
        self, name: str, access: ir.Access, kind: ir.MemoryKind, dtype: DType, count: int = 0
    ) -> None:
        self._buffers.append(ir.BufferDecl(name, len(self._buffers), access, kind, dtype, count))

    def _declare_parameters(self) -> tuple[list[tuple[int, DType]], bool]:
        written, *read = self._listing.arrays
        reads_too = any(i.kind is Kind.LOAD and i.detail == 0 for i in self._instructions)
        reads_too |= self._listing.combine is not None and not self._listing.scan
        access = ir.Access.READ_WRITE if reads_too else ir.Access.WRITE_ONLY
        self._declare("a0", access, ir.MemoryKind.GLOBAL, written)
        for slot, dtype in enumerate(read, 1):
            self._declare(f"a{slot}", ir.Access.READ_ONLY, ir.MemoryKind.READONLY, dtype)
        numbers = {p: i.dtype for p, i in enumerate(self._instructions) if i.kind is Kind.NUMBER}
        packing, count = _pack(list(numbers.values()))
        if has_table := len(self._buffers) + count > _MAX_PARAMETERS:
            self._declare("words", ir.Access.READ_ONLY, ir.MemoryKind.READONLY, i64)
            words = [ir.Load("words", (_int(n),)) for n in range(count)]
        else:
            words = [ir.Load(f"w{n}") for n in range(count)]
            for word in words:
                self._declare(word.buffer, ir.Access.READ_ONLY, ir.MemoryKind.PUSH, i64)
        for place, (at, dtype) in zip(numbers, packing, strict=True):
            bits: ir.Expr = words[at // 8]
            bits = _apply(Op.SHR, bits, ir.Const.of(32, i64)) if at % 8 else bits
            bits = bits if dtype is i64 else ir.Cast(i32, bits)
            self._known[place] = self._let((ir.Bitcast if dtype is f32 else ir.Cast)(dtype, bits))
        return packing, has_table

    def _let(self, value: ir.Expr) -> ir.Var:
        self._block.append(ir.Let(name := next(self._names), value))
        return ir.Var(name)

    def _assign(self, variable: ir.Var, value: ir.Expr) -> None:
        self._block.append(ir.Assign(variable.name, value))

    @contextmanager
    def _nested(self) -> Iterator[list[ir.Stmt]]:
        outer = self._block, self._known
        self._block, self._known = [], self._known.new_child()
        yield self._block
        self._block, self._known = outer

    @contextmanager
    def _if(self, condition: ir.Expr) -> Iterator[None]:
        with self._nested() as block:
            yield
        self._block.append(ir.If(condition, tuple(block)))

    @contextmanager
    def _for(self, start: ir.Expr, stop: ir.Expr, step: int) -> Iterator[ir.Expr]:
        name = next(self._names)
        self._loop_depth += 1
        with self._nested() as block:
            yield ir.Var(name)
        self._loop_depth -= 1
        self._block.append(ir.For(name, start, stop, _int(step), tuple(block)))

    def _extent(self, axis: int) -> ir.Expr:
        return self._known[self._instructions[axis].operands[0]]

    def _spread(self, axes: Sequence[int], count: ir.Expr) -> None:
        """Sets the axes to the digits of `count`."""
        for axis in reversed(axes[1:]):
            extent = self._extent(axis)
            unsigned = _apply(Op.FLOOR_DIV, ir.Cast(u32, count), ir.Cast(u32, extent))
            quotient = self._let(ir.Cast(i32, unsigned))
            self._known[axis] = self._let(_apply(Op.SUB, count, _apply(Op.MUL, quotient, extent)))
            count = quotient
        if axes:
            self._known[axes[0]] = count

    @contextmanager
    def _loops(self, axes: Sequence[int], threads: int) -> Iterator[None]:
        """Runs the block once for each value of the axes, among `threads` threads."""
        shared = () if threads == 1 else axes[-1:] if self._listing.threads.nested else axes
        with ExitStack() as stack:
            for axis in axes[: len(axes) - len(shared)]:
                self._known[axis] = stack.enter_context(self._for(_int(0), self._extent(axis), 1))
            if threads > 1:
                loop = self._for(_LOCAL_ID, self._count(shared), threads)
                self._spread(shared, stack.enter_context(loop))
            yield

    def _count(self, axes: Sequence[int]) -> ir.Expr:
        extents = [self._extent(axis) for axis in axes] or [_int(1)]
        return functools.reduce(functools.partial(_apply, Op.MUL), extents)

    def _each_slot(self, axes: Sequence[int]) -> Iterator[ir.Expr]:
        """Sets the axes for each slot in turn, and yields whether that slot has an element.

        A slot past the end repeats the last element, so that no branch stands between the loads.
        """
        outside, (per_row, slots, _) = self._known, self._listing.threads
        if not self._slots:
            count = self._let(self._count(axes))
            last = _apply(Op.SUB, count, _int(1))
            threads = _apply(Op.ADD, _apply(Op.FLOOR_DIV, last, _int(slots)), _int(1))
            first, step = (_LOCAL_ID, _int(per_row)) if per_row > 1 else (_GLOBAL_ID, threads)
            for slot in range(slots):
                wanted = self._let(_apply(Op.ADD, first, _apply(Op.MUL, step, _int(slot))))
                self._slots.append((_apply(Op.LT, wanted, count), {}))
                self._known = outside.new_child(self._slots[-1][1])
                self._spread(axes, self._let(_apply(Op.MIN, wanted, last)))
        for is_inside, known in self._slots:
            self._known = outside.new_child(known)
            yield is_inside
        self._known = outside

    def _hoist(self, place: int) -> None:
        """Computes the parts of an expression that depend only on the axes that are set."""
        seen, stack = set(), [place]
        while stack:
            if (place := stack.pop()) in seen or place in self._known:
                continue
            seen.add(place)
            kind, _, operands, _ = self._instructions[place]
            if all(axis in self._known for axis in self._axes_under[place]):
                self._value(place)
            else:
                stack += operands[:1] if kind is Kind.CHOOSE else operands

    def _value(self, place: int) -> ir.Expr:
        if place not in self._known:
            self._known[place] = self._compute(place)
        return self._known[place]

    def _compute(self, place: int) -> ir.Expr:
        kind, dtype, operands, detail = self._instructions[place]
        if kind is Kind.CONSTANT:
            return ir.Const.of(float(detail) if dtype is f32 else int(detail), dtype)
        if kind is Kind.CHOOSE:
            return self._choose(dtype, *operands)
        if kind is Kind.REDUCE:
            return self._reduce(detail, dtype, operands[0], operands[1:])
        values = tuple(map(self._value, operands))
        if isinstance(kind, Op):
            return self._let(ir.Apply(kind, values))
        if kind is Kind.LOAD:
            return self._let(ir.Cast(dtype, ir.Load(f"a{detail}", values)))
        if kind is Kind.CHECK:
            self._block.append(ir.Assert(values[0], detail))
            return self._let(_apply(Op.SELECT, *values, ir.Const.of(0, dtype)))
        return self._let((ir.Cast if kind is Kind.CAST else ir.Bitcast)(dtype, values[0]))

    def _choose(self, dtype: DType, condition: int, *sides: int) -> ir.Expr:
        test, result = self._value(condition), self._let(ir.Const.of(0, dtype))
        blocks = []
        for side in sides:
            with self._nested() as block:
                self._assign(result, self._value(side))
            blocks.append(tuple(block))
        self._block.append(ir.If(test, *blocks))
        return result

    def _reduce(self, op: Op, dtype: DType, body: int, axes: Sequence[int]) -> ir.Expr:
        threads = 1 if self._loop_depth else self._listing.threads.per_row
        self._hoist(body)
        total = self._let(start := ir.Const.of(identity(op, dtype), dtype))
        if self._listing.threads.slots:
            for is_inside in self._each_slot(axes):
                term = _apply(Op.SELECT, is_inside, self._value(body), start)
                self._assign(total, _apply(op, total, term))
        else:
            with self._loops(axes, threads):
                self._assign(total, _apply(op, total, self._value(body)))
        return total if threads == 1 else self._across_threads(op, dtype, total)

    def _across_threads(self, op: Op, dtype: DType, total: ir.Expr) -> ir.Expr:
        if op in _SIMD_FOLDS:
            total = self._let(_apply(_SIMD_FOLDS[op], total))
        else:
            last = _int(SIMD_WIDTH - 1)
            total = self._let(_apply(Op.SIMD_SHUFFLE, self._across_lanes(op, total), last))
        groups = self._listing.threads.per_row // SIMD_WIDTH
        if groups == 1:
            return total
        parts = next(self._names)
        self._declare(parts, ir.Access.READ_WRITE, ir.MemoryKind.SHARED, dtype, groups)
        with self._if(_apply(Op.EQ, ir.Id(ir.IdKind.LANE_ID), _int(0))):
            group = _apply(Op.FLOOR_DIV, _LOCAL_ID, _int(SIMD_WIDTH))
            self._block.append(ir.Store(parts, (group,), total))
        self._block.append(ir.Barrier())
        loads: list[ir.Expr] = [ir.Load(parts, (_int(group),)) for group in range(groups)]
        return self._let(functools.reduce(functools.partial(_apply, op), loads))

    def _across_lanes(self, op: Op, value: ir.Expr) -> ir.Expr:
        """For each lane of a SIMD group, the fold of its value and those of the lanes before."""
        lane = ir.Id(ir.IdKind.LANE_ID)
        for distance in (_int(2**n) for n in range(5)):
            earlier = self._let(_apply(Op.SIMD_SHUFFLE, value, _apply(Op.SUB, lane, distance)))
            has_one = _apply(Op.GE, lane, distance)
            value = self._let(_apply(Op.SELECT, has_one, _apply(op, earlier, value), value))
        return value

    def _scan(self, op: Op) -> None:
        listing, dtype = self._listing, self._instructions[self._listing.value].dtype
        (axis,), start = listing.inner, ir.Const.of(identity(op, dtype), dtype)
        # A sum of floats carries its rounding error on (Kahan), since PyTorch's is in float64.
        total, error = self._let(start), self._let(start)
        with self._for(_int(0), self._extent(axis), listing.threads.per_row) as first:
            if listing.threads.per_row == 1:
                self._known[axis] = first
                step = self._let(_apply(op, error, self._value(listing.value)))
                self._write(_apply(op, total, step))
            else:
                self._known[axis] = self._let(_apply(Op.ADD, first, _LOCAL_ID))
                inside, term = (
                    _apply(Op.LT, self._known[axis], self._extent(axis)),
                    self._let(start),
                )
                with self._if(inside):
                    self._assign(term, self._value(listing.value))
                so_far = self._let(_apply(op, error, self._across_lanes(op, term)))
                with self._if(inside):
                    self._write(_apply(op, total, so_far))
                step = self._let(_apply(Op.SIMD_SHUFFLE, so_far, _int(SIMD_WIDTH - 1)))
            grown = self._let(_apply(op, total, step))
            if op is Op.ADD and dtype is f32:
                lost = _apply(Op.SUB, step, _apply(Op.SUB, grown, total))
                is_finite = _apply(Op.LT, _apply(Op.ABS, grown), ir.Const.of(math.inf, f32))
                self._assign(error, _apply(Op.SELECT, is_finite, lost, start))
            self._assign(total, grown)

    def _write(self, value: ir.Expr) -> None:
        self._block.append(ir.Store("a0", (self._value(self._listing.address),), value))

    def _store_slots(self, axes: Sequence[int]) -> None:
        for _ in self._each_slot(axes):  # all the loads come before the first store
            self._value(self._listing.value)
        for is_inside in self._each_slot(axes):
            with self._if(is_inside):
                self._store()

    def _store(self) -> None:
        listing = self._listing
        address, value = self._value(listing.address), self._value(listing.value)
        with ExitStack() as stack:
            kind, _, operands, _ = self._instructions[listing.value]
            if kind is Kind.CHECK:  # a bad index must write nothing
                stack.enter_context(self._if(self._value(operands[0])))
            if listing.atomic:
                name = next(self._names)
                self._block.append(ir.Atomic(name, ir.AtomicOp.ADD, "a0", (address,), (value,)))
            elif listing.combine and not listing.scan:
                dtype = listing.arrays[0]
                wide = i32 if dtype is bool_ else carrier(dtype)
                old = ir.Cast(wide, ir.Load("a0", (address,)))
                self._write(_apply(listing.combine, old, ir.Cast(wide, value)))
            else:
                self._write(value)
