"""Lowers an array access to a flat, row-major index, with a bounds check for each axis."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule._dtypes import DType, is_integer, is_signed, u32, u64
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir import _nodes as n
from ferrule.ir._arithmetic import Arithmetic, Typed
from ferrule.ir._builder import Builder
from ferrule.ir._layout import Memory


class Addressing:
    """In the argument block, an array parameter has its address, its length, then its extents."""

    def __init__(self, builder: Builder, index: DType, *, checked: bool) -> None:
        self._builder, self._index, self._checked = builder, index, checked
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
        return self.word(memory.word + 2 + axis, self._index)

    def place(
        self, memory: Memory, indices: Sequence[Typed], width: int = 1, *, checked: bool = True
    ) -> d.Place:
        """Where `width` consecutive elements start. `checked=False` adds no bounds checks."""
        name, length = memory.decl.name, self.length(memory)
        if len(indices) != memory.rank:
            raise ProgramError(f"{name!r} takes {memory.rank} indices, not {len(indices)}")
        flat: d.Operand = n.Const(self._index, 0)
        checks: tuple[d.Check, ...] = ()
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
            row = self._math("mul", flat, extent)
            flat = self._math("add", row, self._math.convert(index, self._index))
        assert memory.array
        return d.Place(memory.array, flat, length, checks)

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
