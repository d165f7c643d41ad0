"""Replaces each tile step with scalar steps, which any emitter can print.

The result is slow and plain. It serves a device with no matrix instructions and the debug device,
and is the oracle of the fast lowerings.

A tile with a side of 1 lies in shared memory, where every thread can broadcast it. The elements of
any other tile are dealt to the threads in turn, and lie in local arrays. Products, reductions and
transposes pass those elements through shared memory, a slab at a time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from ferrule._dtypes import BLOCK, DType, QuantDType, bool_, f16, f32, i32, u32, u64
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import Arithmetic, carrier, unsigned
from ferrule.ir._builder import Builder
from ferrule.ir._nodes import Const, error_at
from ferrule.ir._tiles import steps as t
from ferrule.ir._tiles.lifetimes import lifetimes, pack
from ferrule.ir._tiles.shapes import Shape
from ferrule.ir._uniformity import analysed

MAX_THREAD_BYTES = 64 << 10  # of tiles, in one thread's local arrays
# The most elements of a slab, by its word. Each word has an array of its own, and the two must
# leave room in Metal's 32 KiB.
_SLAB_WORDS: dict[DType, int] = {u32: 4096, u64: 512}

_Pool: TypeAlias = tuple[d.Space, DType]  # tiles of one pool share an array


class _Element(NamedTuple):
    """One of the elements that a thread works on. All three are i32."""

    slot: d.Operand  # its position among the thread's own
    row: d.Operand
    column: d.Operand


def expand(kernel: d.KernelDescriptor) -> d.KernelDescriptor:
    """The same kernel with no tiles. Raises `ProgramError` if a thread's share is too large."""
    return _Expansion(kernel).kernel() if kernel.tiles else kernel


def _word(dtype: DType) -> DType:
    """The type in which the arrays hold a value of a carrier type."""
    return u64 if dtype.itemsize == 8 else u32


def _pool(tile: d.Tile) -> _Pool:
    return d.Space.SHARED if 1 in tile.shape else d.Space.LOCAL, _word(tile.dtype)


def _slab_width(length: int, lines: int, dtype: DType) -> int:
    """How much of an axis of `length` goes through shared memory at once, for so many lines."""
    most = _SLAB_WORDS[_word(dtype)] // lines
    return max(width for width in range(1, most + 1) if length % width == 0)


def _exchange(step: d.Step) -> tuple[DType, int, int] | None:
    """The type that a step passes through shared memory, the lines of its slabs and their width."""
    match step:
        case t.Dot(result):
            lines, length, dtype = sum(result.shape), step.depth, result.dtype
        case t.Reduce(source=source) | t.Transpose(source=source) if 1 not in source.shape:
            (lines, length), dtype = source.shape, source.dtype
        case _:
            return None
    return dtype, lines, _slab_width(length, lines, dtype)


class _Expansion:
    def __init__(self, kernel: d.KernelDescriptor) -> None:
        self._source, self._threads = kernel, math.prod(kernel.workgroup_size)
        self._builder = builder = Builder.continuing(kernel)
        self._math = Arithmetic(builder.compute)
        self._arrays: dict[_Pool, d.Array] = {}
        self._offsets: dict[d.Tile | d.Step, int] = {}  # of each tile, and of each step's slabs
        self._allocate()

    def kernel(self) -> d.KernelDescriptor:
        source, builder = self._source, self._builder
        with builder.block() as start:
            self._thread: d.Operand = Const(i32, 0)
            for axis in 2, 1, 0:
                local_id = builder.input("local_id", source.index, Const(u32, axis))
                outer = self._math("mul", self._thread, source.workgroup_size[axis])
                self._thread = self._math("add", outer, self._math.convert(local_id, i32))
            body = self._block(source.body)
        expanded = replace(
            source,
            arrays=(*source.arrays, *self._arrays.values()),
            tiles=(),
            prologue=tuple(builder.prologue),
            body=(*start, *body),
            locations=builder.locations,
            value_count=builder.value_count,
        )
        return analysed(expanded)

    def _allocate(self) -> None:
        kernel = self._source
        needs: dict[_Pool, dict[d.Tile | d.Step, tuple[range, int]]] = defaultdict(dict)
        for tile, span in lifetimes(kernel.body).items():
            count = math.prod(tile.shape)
            share = count if 1 in tile.shape else -(-count // self._threads)
            needs[_pool(tile)][tile] = span, share
        for position, step in enumerate(d.walk(kernel.body)):
            if slabs := _exchange(step):
                dtype, lines, width = slabs
                span = range(position, position + 1)
                needs[d.Space.SHARED, _word(dtype)][step] = span, lines * width
        first_id = 1 + max((array.id for array in kernel.arrays), default=0)
        for number, ((space, word), pool) in enumerate(needs.items(), first_id):
            offsets, count = pack(pool, 1)
            self._offsets |= offsets
            self._arrays[space, word] = d.Array(number, space, word, True, count, name="tiles")
        local = (array for array in self._arrays.values() if array.space is d.Space.LOCAL)
        if (nbytes := sum(a.count * a.storage.itemsize for a in local)) > MAX_THREAD_BYTES:
            raise error_at(
                kernel.location_of(max(kernel.tiles, key=lambda tile: math.prod(tile.shape))),
                f"the tiles take {nbytes} bytes in each of {self._threads} threads, and the limit "
                f"is {MAX_THREAD_BYTES}; use smaller tiles, or a larger workgroup_size",
            )

    def _block(self, block: d.Block) -> d.Block:
        builder = self._builder
        with builder.block() as steps:
            for step in block:
                builder.location = builder.locations.get(step)
                if not isinstance(step, d.TileStep):
                    builder.add(builder.rebuilt(step, self._block))
                    continue
                # Other threads may still be reading the shared memory that the step will write.
                shares = any(1 in tile.shape for tile in step.written)
                if shares:
                    builder.add(d.Sync())
                self._step(step)
                if shares:
                    builder.add(d.Sync())
        return tuple(steps)

    def _step(self, step: d.TileStep) -> None:
        match step:
            case t.Map():
                self._map(step)
            case t.Load(result, window, fill):
                self._fetch(result, window, fill, partial(self._read, window, dtype=result.dtype))
            case t.Dequantize(result, _, codes):
                zero = Const(result.dtype, 0)
                self._fetch(result, codes, zero, partial(self._dequantized, step))
            case t.Store(window, source):
                with self._each(source.shape) as element, self._inside(window, element) as at:
                    value = self._get(source, element)
                    self._builder.add(d.Write(self._place(window, *at), (value,)))
            case t.Dot():
                self._dot(step)
            case t.Reduce():
                self._reduce(step)
            case t.Transpose():
                self._transpose(step)

    # Control flow

    @contextmanager
    def _loop(self, count: int) -> Iterator[d.Operand]:
        """Repeats the steps that are added inside, and yields the counter as an i32."""
        counter = self._builder.value(u32)
        with self._builder.block() as steps:
            yield self._math.convert(counter, i32)
        self._builder.add(d.Repeat(counter, Const(u32, count), tuple(steps)))

    @contextmanager
    def _when(self, condition: d.Operand) -> Iterator[None]:
        with self._builder.block() as steps:
            yield
        self._builder.add(d.Branch(condition, tuple(steps), ()))

    @contextmanager
    def _each(self, shape: Shape) -> Iterator[_Element]:
        """Repeats the steps that are added inside for each of this thread's elements."""
        count, math_ = math.prod(shape), self._math
        with self._loop(-(-count // self._threads)) as slot:
            number = math_("add", math_("mul", slot, self._threads), self._thread)
            with self._when(math_("lt", number, count)):
                yield _Element(slot, math_("div", number, shape[1]), math_("rem", number, shape[1]))

    def _variable(self, value: d.Operand) -> d.Value:
        variable = self._builder.value(value.dtype, mutable=True)
        self._builder.add(d.Declare(variable, value))
        return variable

    def _below(self, index: d.Operand, limit: d.Operand) -> d.Operand:
        """Whether `0 <= index < limit`."""
        wide = unsigned(index.dtype)
        return self._math("lt", self._math.convert(index, wide), self._math.convert(limit, wide))

    # The tiles' own memory

    def _cell(self, pool: _Pool, owner: d.Tile | d.Step, index: d.Operand) -> d.Place:
        array, index = self._arrays[pool], self._math("add", index, self._offsets[owner])
        offset = self._math.convert(index, self._source.offset)
        return d.Place(array, offset, Const(self._source.index, array.count), (), (index,))

    def _cell_of(self, tile: d.Tile, element: _Element) -> d.Place:
        index = element.slot
        if 1 in tile.shape:
            sides = zip(tile.shape, (element.row, element.column), strict=True)
            index = next((at for side, at in sides if side > 1), Const(i32, 0))
        return self._cell(_pool(tile), tile, index)

    def _take(self, cell: d.Place, dtype: DType) -> d.Operand:
        word = self._builder.value(_word(dtype))
        self._builder.add(d.Read((word,), cell))
        if dtype is bool_:
            return self._math("ne", word, 0)
        return self._math.bitcast(word, word.dtype, dtype)

    def _put(self, cell: d.Place, value: d.Operand) -> None:
        convert = self._math.cast if value.dtype is bool_ else self._math.bitcast
        self._builder.add(d.Write(cell, (convert(value, value.dtype, _word(value.dtype)),)))

    def _get(self, tile: d.Tile, element: _Element) -> d.Operand:
        return self._take(self._cell_of(tile, element), tile.dtype)

    def _set(self, tile: d.Tile, element: _Element, value: d.Operand) -> None:
        self._put(self._cell_of(tile, element), value)

    def _map(self, step: t.Map) -> None:
        with self._each(step.shape) as element:
            inputs = [(value, self._get(tile, element)) for value, tile in step.reads]
            for value, source in *inputs, (step.row, element.row), (step.column, element.column):
                if value:
                    self._builder.add(d.Compute(value, "copy", (source,)))
            for compute in step.body:
                self._builder.add(compute)
            for tile, operand in step.writes:
                self._set(tile, element, operand)

    # Windows

    @contextmanager
    def _inside(self, window: t.Window, element: _Element) -> Iterator[tuple[d.Operand, d.Operand]]:
        """Runs the steps if the element is inside the window. Yields its row and column there."""
        math_, index = self._math, self._source.index
        if isinstance(window.top, d.Tile):
            row = self._get(window.top, element)
        else:
            row = math_("add", window.top, math_.convert(element.row, index))
        column = math_("add", window.left, math_.convert(element.column, index))
        inside = math_("and", self._below(row, window.rows), self._below(column, window.columns))
        with self._when(inside):
            yield row, column

    def _place(self, window: t.Window, row: d.Operand, column: d.Operand) -> d.Place:
        math_, offset = self._math, window.offset
        for index, stride in (row, window.row_stride), (column, window.column_stride):
            offset = math_("add", offset, math_("mul", math_.convert(index, offset.dtype), stride))
        return d.Place(window.array, offset, window.length, (), (*window.leading, row, column))

    def _read(self, window: t.Window, row: d.Operand, column: d.Operand, dtype: DType) -> d.Operand:
        value = self._builder.value(dtype)
        self._builder.add(d.Read((value,), self._place(window, row, column)))
        return value

    def _fetch(
        self,
        result: d.Tile,
        window: t.Window,
        fill: d.Operand,
        read: Callable[[d.Operand, d.Operand], d.Operand],
    ) -> None:
        with self._each(result.shape) as element:
            value = self._variable(fill)
            with self._inside(window, element) as at:
                self._builder.add(d.Set(value, read(*at)))
            self._set(result, element, value)

    def _dequantized(self, step: t.Dequantize, row: d.Operand, column: d.Operand) -> d.Operand:
        math_, stored = self._math, carrier(step.codes.array.storage)
        block = math_("shr", column, BLOCK.bit_length() - 1)
        scale = self._read(step.scales, row, block, u32)
        is_packed = step.format is QuantDType.INT4
        code = self._read(step.codes, row, math_("shr", column, int(is_packed)), stored)
        if step.format is QuantDType.FP8_E8M0:
            # The fields move into an f16's, whose exponent bias is 8 more than FP8's.
            sign, rest = math_("and", code, 0x80), math_("and", code, 0x7F)
            half = math_("or", math_("shl", sign, 8), math_("shl", rest, 7))
            code = math_("mul", math_.cast(half, f16, f32), 256.0)
            # The scale is an f32's exponent field. A field of 0 means the subnormal 2^-127.
            bits = math_("select", math_("eq", scale, 0), 1 << 22, math_("shl", scale, 23))
            scale = math_.bitcast(bits, u32, f32)
        else:
            if is_packed:
                shift = math_(
                    "sub", 28, math_("shl", math_("and", math_.convert(column, i32), 1), 2)
                )
                code = math_("shr", math_("shl", math_.convert(code, i32), shift), 28)
            code, scale = math_.convert(code, f32), math_.cast(scale, f16, f32)
        return math_.cast(math_("mul", code, scale), f32, step.result.element)

    # Steps that pass elements between threads

    def _slab_cell(self, step: d.Step, line: d.Operand, along: d.Operand) -> d.Place:
        slabs = _exchange(step)
        assert slabs
        index = self._math("add", self._math("mul", along, slabs[1]), line)
        return self._cell((d.Space.SHARED, _word(slabs[0])), step, index)

    @contextmanager
    def _slabs(self, step: d.Step, *parts: tuple[d.Tile, int]) -> Iterator[tuple[d.Operand, int]]:
        """Cuts each (tile, axis) along that axis, and repeats the steps added inside for each cut.

        The slab in shared memory has a line for each position on the other axis of each tile in
        turn. This yields where the slab starts along the axis, and its width.
        """
        math_, slabs = self._math, _exchange(step)
        assert slabs
        dtype, _, width = slabs
        with self._loop(parts[0][0].shape[parts[0][1]] // width) as number:
            start, first_line = math_("mul", number, width), 0
            self._builder.add(d.Sync())
            for tile, axis in parts:
                with self._each(tile.shape) as element:
                    at = element.row, element.column
                    along = math_("sub", at[axis], start)
                    with self._when(self._below(along, Const(i32, width))):
                        value = self._get(tile, element)
                        if isinstance(step, t.Dot):
                            value = math_.cast(value, tile.element, dtype)
                        line = math_("add", at[1 - axis], first_line)
                        self._put(self._slab_cell(step, line, along), value)
                first_line += tile.shape[1 - axis]
            self._builder.add(d.Sync())
            yield start, width

    def _dot(self, step: t.Dot) -> None:
        math_, result, zero = self._math, step.result, Const(step.result.dtype, 0)
        with self._each(result.shape) as element:
            self._set(result, element, self._get(step.sums, element) if step.sums else zero)
        parts = (step.a, int(not step.a_transposed)), (step.b, int(step.b_transposed))
        with self._slabs(step, *parts) as (_, width), self._each(result.shape) as element:
            total = self._variable(zero)
            with self._loop(width) as k:
                lines = element.row, math_("add", element.column, result.shape[0])
                a, b = (self._take(self._slab_cell(step, x, k), result.dtype) for x in lines)
                if result.dtype is f32:
                    self._builder.add(d.Set(total, math_("fma", a, b, total)))
                else:
                    self._builder.add(d.Set(total, math_("add", math_("mul", a, b), total)))
            self._set(result, element, math_("add", self._get(result, element), total))

    def _reduce(self, step: t.Reduce) -> None:
        math_, result, source = self._math, step.result, step.source

        def fold(count: int, term: Callable[[d.Operand], d.Operand]) -> d.Value:
            total = self._variable(term(Const(i32, 0)))
            with self._loop(count - 1) as k:
                combined = math_.apply(step.op, [total, term(math_("add", k, 1))])
                self._builder.add(d.Set(total, combined))
            return total

        if source.shape[0] == 1:
            with self._each(result.shape) as element:
                total = fold(source.shape[1], lambda k: self._get(source, _Element(k, k, k)))
                self._set(result, element, total)
            return
        with self._slabs(step, (source, 1)) as (start, width), self._each(result.shape) as element:
            row = element.row
            total = fold(width, lambda k: self._take(self._slab_cell(step, row, k), result.dtype))
            with self._when(math_("ne", start, 0)):
                earlier = self._get(result, element)
                self._builder.add(d.Set(total, math_.apply(step.op, [earlier, total])))
            self._set(result, element, total)

    def _transpose(self, step: t.Transpose) -> None:
        result, source = step.result, step.source
        if 1 in source.shape:
            with self._each(result.shape) as element:
                mirrored = _Element(element.slot, element.column, element.row)
                self._set(result, element, self._get(source, mirrored))
            return
        with self._slabs(step, (source, 1)) as (start, width), self._each(result.shape) as element:
            along = self._math("sub", element.row, start)
            with self._when(self._below(along, Const(i32, width))):
                cell = self._slab_cell(step, element.column, along)
                self._set(result, element, self._take(cell, result.dtype))
