"""Lowers an array access to an offset in elements, with a bounds check for each axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule._dtypes import DType, i32, is_integer, is_signed, u32, u64
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir import _nodes as n
from ferrule.ir._arithmetic import Arithmetic, Typed
from ferrule.ir._builder import Builder
from ferrule.ir._layout import Memory


class Matrix(NamedTuple):
    """The last two axes of an array, at some leading indices."""

    offset: d.Operand  # of its first element
    strides: tuple[d.Operand, d.Operand]
    rows: d.Operand
    columns: d.Operand
    checks: tuple[d.Check, ...]  # of the leading indices


class Addressing:
    """csrc/core/base/abi.h gives the words that an array parameter has in the argument block."""

    def __init__(self, builder: Builder, index: DType, offset: DType, *, checked: bool) -> None:
        """`index` and `offset` are as in `KernelDescriptor`."""
        self._builder, self._index, self._offset, self._checked = builder, index, offset, checked
        self._math = Arithmetic(builder.compute)

    def word(self, position: int, dtype: DType) -> d.Value:
        """Reads one word of the argument block."""
        return self._builder.input("word", dtype, n.Const(u32, position))

    def length(self, memory: Memory) -> d.Operand:
        if memory.array is None:
            raise ProgramError(f"{memory.decl.name!r} is a scalar, not an array")
        if memory.array.space is d.Space.GLOBAL:
            return self.word(memory.word + 1, self._index)
        if not memory.array.is_dynamic:
            return n.Const(self._index, memory.array.count)
        # The dispatch gives a dynamic array's size in bytes.
        shift = n.Const(self._index, memory.array.storage.itemsize.bit_length() - 1)
        return self._builder.input("shr", self._index, self.word(memory.word, self._index), shift)

    def extent(self, memory: Memory, axis: int) -> d.Operand:
        if not 0 <= axis < memory.rank:
            raise ProgramError(f"{memory.decl.name!r} has {memory.rank} axes, so no axis {axis}")
        if memory.rank == 1:
            return self.length(memory)
        if memory.extents:
            return n.Const(self._index, memory.extents[axis])
        return self.word(memory.word + 2 + axis, self._index)

    def places(
        self, memory: Memory, indices: Sequence[Typed], width: int = 1, *, checked: bool = True
    ) -> list[d.Place]:
        """Where `width` successive elements of the last axis lie.

        The result is one place for them all if they adjoin in memory, and otherwise one for each.
        `checked=False` adds no bounds checks.
        """
        name, length = memory.decl.name, self.length(memory)
        if len(indices) != memory.rank:
            raise ProgramError(f"{name!r} takes {memory.rank} indices, not {len(indices)}")
        flat, checks = self._flatten(memory, indices, width, checked)
        assert memory.array
        subscripts = tuple(index.operand for index in indices)
        if not memory.strides:
            return [d.Place(memory.array, flat, length, checks, subscripts)]

        # A flat array's elements may pass from one row of its view to the next.
        adjoin = memory.strides.contiguous_rows and memory.strides.axes == memory.rank
        places = []
        for step in range(1 if adjoin else width):
            at = (*subscripts[:-1], self._math("add", subscripts[-1], step))
            offset, in_rows = self._strided(memory, at), self._in_rows(memory, at)
            places.append(d.Place(memory.array, offset, length, checks, at, in_rows))
        return places

    def matrix(self, memory: Memory, leading: Sequence[Typed]) -> Matrix:
        math, last = self._math, memory.rank - 1
        number, checks = self._flatten(memory, leading, 1, checked=True)
        rows, columns = self.extent(memory, last - 1), self.extent(memory, last)
        if memory.strides:
            offset = self._strided(memory, [index.operand for index in leading])
            strides = self._stride(memory, last - 1), self._stride(memory, last)
        else:
            strides = math.convert(columns, self._offset), n.Const(self._offset, 1)
            offset = math("mul", math("mul", number, math.convert(rows, self._offset)), strides[0])
        return Matrix(offset, strides, rows, columns, checks)

    def _flatten(
        self, memory: Memory, indices: Sequence[Typed], width: int, checked: bool
    ) -> tuple[d.Operand, tuple[d.Check, ...]]:
        """Checks indices for the first axes. Unless the array has strides, also combines them."""
        flat: d.Operand = n.Const(self._offset, 0)
        checks: tuple[d.Check, ...] = ()
        name = memory.decl.name
        for axis, (index, dtype) in enumerate(indices):
            if not is_integer(dtype):
                raise ProgramError(f"an index must be an integer, not {dtype}; cast it with fr.i32")
            extent = self.extent(memory, axis)
            if checked and self._checked:
                site = d.Site(
                    name if memory.rank == 1 else f"{name} (axis {axis})",
                    self._builder.location,
                    is_signed(dtype),
                    8 * max(index.dtype.itemsize, self._index.itemsize),
                    width if axis == memory.rank - 1 else 1,
                )
                checks += self._check(index, extent, site)
            if not memory.strides:
                row = self._math("mul", flat, self._math.convert(extent, self._offset))
                flat = self._math("add", row, self._math.convert(index, self._offset))
        return flat, checks

    def hinted(self, memory: Memory, indices: Sequence[Typed]) -> d.Place:
        """The place of a prefetch. It has no checks, so a GPU compares it with `Place.length`."""
        (place,) = self.places(memory, indices, checked=False)
        if not memory.strides:
            return place
        last = [self._math("sub", self.extent(memory, axis), 1) for axis in range(memory.rank)]
        reach = self._math("add", self._strided(memory, last), 1)
        length = self._math("select", self._math("eq", place.length, 0), 0, reach)
        return d.Place(place.array, place.index, length, ())

    def _in_rows(self, memory: Memory, subscripts: Sequence[d.Operand]) -> d.InRows | None:
        strides = memory.strides
        assert strides
        is_flat_in_rows = memory.rank == 1 < strides.axes and strides.contiguous_rows
        if not is_flat_in_rows or self._offset is not i32:
            return None
        return d.InRows(self._math.convert(subscripts[0], u32), strides.axes, memory.word + 2)

    def _strided(self, memory: Memory, subscripts: Sequence[d.Operand]) -> d.Operand:
        """The offset of an element of a view."""
        offset: d.Operand = n.Const(self._offset, 0)
        if memory.rank == 1:
            terms = self._flat_terms(memory, subscripts[0])
        else:
            terms = [(at, self._stride(memory, axis)) for axis, at in enumerate(subscripts)]
        for count, stride in terms:
            term = self._math("mul", self._math.convert(count, self._offset), stride)
            offset = self._math("add", offset, term)
        return offset

    def _stride(self, memory: Memory, axis: int) -> d.Operand:
        assert memory.strides
        if memory.strides.contiguous_rows and axis == memory.strides.axes - 1:
            return n.Const(self._offset, 1)
        extents = memory.rank if memory.rank > 1 else 0
        return self.word(memory.word + 2 + extents + axis, self._offset)

    def _flat_terms(self, memory: Memory, number: d.Operand) -> list[tuple[d.Operand, d.Operand]]:
        """Pairs whose products add up to the offset of the element `number` in C order.

        Each element before it moves the offset by the last stride. Each whole row before it adds
        the gap after a row, and so on outwards. That needs quotients, but no remainders.
        """
        assert memory.strides
        axes, once = memory.strides.axes, self._builder.input
        count = self._math.convert(number, u32 if self._index is i32 else u64)
        terms = [(count, self._stride(memory, axes - 1))]
        for axis in range(axes - 1, 0, -1):
            word = memory.word + 2 + axes + 2 * (axis - 1)
            count = self._quotient(count, word)
            run = once(
                "mul", self._offset, self.word(word, self._offset), self._stride(memory, axis)
            )
            terms.append((count, once("sub", self._offset, self._stride(memory, axis - 1), run)))
        return terms

    def _quotient(self, dividend: d.Operand, word: int) -> d.Operand:
        """Divides by the extent in `word`: for a u32, with the reciprocal that follows it."""
        math, once, half = self._math, self._builder.input, n.Const(u64, 32)
        if dividend.dtype is u64:
            return math("div", dividend, self.word(word, u64))
        multiplier = once("convert", u64, self.word(word + 1, u32))
        shift = once("convert", u32, once("shr", u64, self.word(word + 1, u64), half))
        high = math("shr", math("mul", math.convert(dividend, u64), multiplier), half)
        return math("shr", math.convert(high, u32), shift)

    def _check(self, index: d.Operand, limit: d.Operand, site: d.Site) -> tuple[d.Check, ...]:
        """Checks one axis. A vector must start early enough for all its elements to fit."""
        if site.width > 1 and isinstance(limit, n.Const):
            limit = n.Const(self._index, max(limit.bits - site.width + 1, 0))
        elif site.width > 1:
            starts = self._math("sub", limit, site.width - 1)
            limit = self._math.apply(n.Op.MAX, [starts, n.Const(self._index, 0)])
        wide = u64 if site.index_bits == 64 else u32
        convert = self._math.convert
        return self._builder.check(convert(index, wide), convert(limit, wide), site)
