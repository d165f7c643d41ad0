"""Writes a `Listing` as a `Program`, and dispatches it."""

from __future__ import annotations

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ferrule import ir
from ferrule._core import CommandBuffer
from ferrule._dtypes import DType, bool_, f32, i32, i64, u32
from ferrule._runtime.arrays import Tensor
from ferrule.ir import Op
from ferrule.torch._graph.expressions import Kind, carrier, identity
from ferrule.torch._kernels.listing import SIMD_WIDTH, Launch, Listing

_MAX_PARAMETERS = 30
_WORKGROUP = 256
_SIMD_FOLDS = {Op.ADD: Op.SIMD_SUM, Op.MAX: Op.SIMD_MAX, Op.MIN: Op.SIMD_MIN}
_LOCAL_ID = ir.Id(ir.IdKind.LOCAL_ID)


def dispatch(cb: CommandBuffer, launch: Launch, arrays: Sequence[Tensor]) -> None:
    """`arrays` has the flat memory of each of the launch's nodes."""
    listing, _, numbers, extents = launch
    arguments: list[object] = [*arrays, *numbers]
    if _needs_table(listing):
        words = [np.float32(n).view(np.int32) if isinstance(n, float) else n for n in numbers]
        arguments[len(arrays) :] = [np.array(words, np.int64).tobytes()]
    program, points = program_for(listing), math.prod(extents)
    if listing.row_threads > 1:
        cb.dispatch_groups(program, arguments, points)
    elif _has_two_dimensions(listing):
        cb.dispatch_threads(program, arguments, (extents[-1], math.prod(extents[:-1])))
    else:
        cb.dispatch(program, arguments, points)


def _needs_table(listing: Listing) -> bool:
    """Whether the numbers are too many for a parameter each, and so come in one array."""
    numbers = sum(instruction.kind is Kind.NUMBER for instruction in listing.instructions)
    return len(listing.arrays) + numbers > _MAX_PARAMETERS


def _has_two_dimensions(listing: Listing) -> bool:
    return listing.nested and listing.row_threads == 1 and len(listing.outer) > 1


@functools.lru_cache(maxsize=4096)
def program_for(listing: Listing) -> ir.Program:
    return _Writer(listing).program()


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
        self._axes_under: list[frozenset[int]] = []
        for place, (kind, _, operands, _) in enumerate(self._instructions):
            under = frozenset[int]().union(*(self._axes_under[operand] for operand in operands))
            if kind is Kind.REDUCE:
                under = under.difference(operands[1:])
            self._axes_under.append(frozenset([place]) if kind is Kind.AXIS else under)

    def program(self) -> ir.Program:
        listing = self._listing
        self._declare_parameters()
        if listing.row_threads > 1:
            self._spread(listing.outer, ir.Id(ir.IdKind.GROUP_ID))
        elif _has_two_dimensions(listing):
            self._spread(listing.outer[-1:], ir.Id(ir.IdKind.GLOBAL_ID))
            self._spread(listing.outer[:-1], ir.Id(ir.IdKind.GLOBAL_ID, 1))
        else:
            self._spread(listing.outer, ir.Id(ir.IdKind.GLOBAL_ID))
        self._hoist(listing.address)
        self._hoist(listing.value)
        if listing.scan and listing.combine and listing.inner:
            self._scan(listing.combine)
        else:
            with self._loops(listing.inner, listing.row_threads):
                self._store()
        kinds = {instruction.kind for instruction in self._instructions}
        name = "scan" if listing.scan else "reduce" if Kind.REDUCE in kinds else "elementwise"
        size = listing.row_threads if listing.row_threads > 1 else _WORKGROUP
        # Indices are in bounds by construction, so only a kernel with an assert pays for checks.
        checked = Kind.CHECK in kinds
        return ir.Program(self._buffers, (size, 1, 1), self._block, name, checked=checked)

    def _declare(
        self, name: str, access: ir.Access, kind: ir.MemoryKind, dtype: DType, count: int = 0
    ) -> None:
        self._buffers.append(ir.BufferDecl(name, len(self._buffers), access, kind, dtype, count))

    def _declare_parameters(self) -> None:
        written, *read = self._listing.arrays
        reads_too = any(i.kind is Kind.LOAD and i.detail == 0 for i in self._instructions)
        reads_too |= self._listing.combine is not None and not self._listing.scan
        access = ir.Access.READ_WRITE if reads_too else ir.Access.WRITE_ONLY
        self._declare("a0", access, ir.MemoryKind.GLOBAL, written)
        for slot, dtype in enumerate(read, 1):
            self._declare(f"a{slot}", ir.Access.READ_ONLY, ir.MemoryKind.READONLY, dtype)
        if in_table := _needs_table(self._listing):
            self._declare("numbers", ir.Access.READ_ONLY, ir.MemoryKind.READONLY, i64)
        for place, (kind, dtype, _, slot) in enumerate(self._instructions):
            if kind is Kind.NUMBER and in_table:
                word = ir.Load("numbers", (_int(slot),))
                is_bits = dtype is f32
                value = ir.Bitcast(f32, ir.Cast(i32, word)) if is_bits else ir.Cast(dtype, word)
                self._known[place] = self._let(value)
            elif kind is Kind.NUMBER:
                self._declare(f"n{slot}", ir.Access.READ_ONLY, ir.MemoryKind.PUSH, dtype)
                self._known[place] = ir.Load(f"n{slot}")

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
        shared = () if threads == 1 else axes[-1:] if self._listing.nested else axes
        with ExitStack() as stack:
            for axis in axes[: len(axes) - len(shared)]:
                self._known[axis] = stack.enter_context(self._for(_int(0), self._extent(axis), 1))
            if threads > 1:
                extents = [self._extent(axis) for axis in shared] or [_int(1)]
                count = functools.reduce(functools.partial(_apply, Op.MUL), extents)
                self._spread(shared, stack.enter_context(self._for(_LOCAL_ID, count, threads)))
            yield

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
        threads = 1 if self._loop_depth else self._listing.row_threads
        self._hoist(body)
        total = self._let(ir.Const.of(identity(op, dtype), dtype))
        with self._loops(axes, threads):
            self._assign(total, _apply(op, total, self._value(body)))
        return total if threads == 1 else self._across_threads(op, dtype, total)

    def _across_threads(self, op: Op, dtype: DType, total: ir.Expr) -> ir.Expr:
        if op in _SIMD_FOLDS:
            total = self._let(_apply(_SIMD_FOLDS[op], total))
        else:
            last = _int(SIMD_WIDTH - 1)
            total = self._let(_apply(Op.SIMD_SHUFFLE, self._across_lanes(op, total), last))
        groups = self._listing.row_threads // SIMD_WIDTH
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
        total = self._let(start)
        with self._for(_int(0), self._extent(axis), listing.row_threads) as first:
            if listing.row_threads == 1:
                self._known[axis] = first
                self._assign(total, _apply(op, total, self._value(listing.value)))
                return self._write(total)
            self._known[axis] = self._let(_apply(Op.ADD, first, _LOCAL_ID))
            inside, term = _apply(Op.LT, self._known[axis], self._extent(axis)), self._let(start)
            with self._if(inside):
                self._assign(term, self._value(listing.value))
            running = self._let(_apply(op, total, self._across_lanes(op, term)))
            with self._if(inside):
                self._write(running)
            self._assign(total, _apply(Op.SIMD_SHUFFLE, running, _int(SIMD_WIDTH - 1)))

    def _write(self, value: ir.Expr) -> None:
        self._block.append(ir.Store("a0", (self._value(self._listing.address),), value))

    def _store(self) -> None:
        listing = self._listing
        address, value = self._value(listing.address), self._value(listing.value)
        with ExitStack() as stack:
            for condition in self._checks_of(listing.address):  # a bad index must write nothing
                stack.enter_context(self._if(self._value(condition)))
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

    def _checks_of(self, place: int) -> Iterator[int]:
        kind, _, operands, _ = self._instructions[place]
        if kind is Kind.CHECK:
            yield operands[0]
        elif kind in (Op.ADD, Op.MUL):
            for operand in operands:
                yield from self._checks_of(operand)
