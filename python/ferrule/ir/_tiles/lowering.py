"""Checks the statements on tiles, and lowers them to steps.

Elementwise work is not here: lowering treats it as scalar work, with `Compute` steps whose results
are tiles, until `fusion` makes maps of those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ferrule._dtypes import (
    BLOCK,
    DType,
    QuantDType,
    bf16,
    bool_,
    f16,
    f32,
    i8,
    i32,
    integer_range,
    is_integer,
    u8,
)
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir._addressing import Addressing
from ferrule.ir._arithmetic import Arithmetic, Typed, carrier
from ferrule.ir._buffers import BufferDecl, MemoryKind
from ferrule.ir._builder import Builder
from ferrule.ir._layout import Memory
from ferrule.ir._nodes import Const, Expr, Op, Stmt
from ferrule.ir._tiles import nodes as n
from ferrule.ir._tiles import steps as t
from ferrule.ir._tiles.shapes import Shape, check_stages, checked_shape, product_shape
from ferrule.ir._typing import result_type

# By the types of the data plane and of the scales.
_FORMATS: dict[tuple[DType, DType], QuantDType] = {
    (i8, f16): QuantDType.INT8,
    (u8, f16): QuantDType.INT4,
    (u8, u8): QuantDType.FP8_E8M0,
}


def sum_type(a: DType, b: DType) -> DType:
    """The type of a `dot` of tiles of these types."""
    if a is not b or a not in (f32, f16, bf16, i8):
        raise ProgramError(
            f"dot takes two tiles of one type among f32, f16, bf16 and i8, not {a} and {b}; "
            "cast them, as in fr.bf16(a)"
        )
    return i32 if a is i8 else f32


def check_access(array: BufferDecl, rank: int, indices: int) -> None:
    """Refuses a load or a store of a tile, at an index of so many integers, that cannot be."""
    name = array.name
    if array.kind in (MemoryKind.LOCAL, MemoryKind.PUSH):
        raise ProgramError(
            f"{name!r} belongs to one thread, and a tile to the workgroup; "
            "use a tensor or an fr.shared array"
        )
    if rank < 2:
        fix = f"a rank, as in fr.In[{array.element}, 2], and pass a vector as v[None] or v[:, None]"
        if array.kind is MemoryKind.SHARED:
            fix = f"a shape, as in fr.shared({array.element}, (16, 16))"
        raise ProgramError(f"{name!r} is flat, and a tile needs two axes; declare it with {fix}")
    if indices != rank:
        raise ProgramError(
            f"{name!r} takes {rank} indices, not {indices}; give `at` an integer for each axis"
        )


class TileLowering:
    def __init__(
        self,
        builder: Builder,
        addressing: Addressing,
        index: DType,
        expression: Callable[[Expr], Typed],
        memory: Callable[..., Memory],
    ) -> None:
        """`expression` lowers an expression, and `memory` looks up a buffer."""
        self.stages: int | None = None
        self._builder, self._addressing, self._index = builder, addressing, index
        self._expression, self._memory = expression, memory
        self._math = Arithmetic(builder.compute)
        self._sources: dict[d.Tile, d.Tile] = {}  # by the result of each `Transpose`

    def statement(self, statement: Stmt) -> Typed | None:
        """Returns the value of the variable that the statement declares, if it declares one."""
        match statement:
            case n.TileIndex(_, shape, axis):
                result = self._numbers(checked_shape(shape), axis)
            case n.TileLoad():
                result = self._load(statement)
            case n.TileDequantize():
                result = self._dequantize(statement)
            case n.TileDot(_, a, b, sums):
                operands = self._tile(a, "dot"), self._tile(b, "dot")
                result = self._dot(*operands, self._expression(sums) if sums else None)
            case n.TileTranspose(_, value):
                result = self._transpose(self._tile(value, "a transpose"))
            case n.TileReduce(_, op, value):
                result = self._reduce(op, self._tile(value, "a row reduction"))
            case n.TileStore():
                self._store(statement)
                return None
            case n.DeclareStages(count):
                check_stages(count)
                self.stages = count
                return None
        return Typed(result, result.element)

    def _tile(self, expression: Expr, user: str) -> d.Tile:
        tile, dtype = self._expression(expression)
        if not isinstance(tile, d.Tile):
            raise ProgramError(f"{user} takes a tile, not one {dtype}; make one with fr.tile")
        return tile

    def _cast(self, tile: d.Tile, dtype: DType) -> d.Tile:
        return self._builder.filled(self._math.cast(tile, tile.element, dtype), dtype, tile.shape)

    def _numbers(self, shape: Shape, axis: int) -> d.Tile:
        if axis not in (0, 1):
            raise ProgramError(f"a tile's axis is {axis}; it must be 0 for rows or 1 for columns")
        numbers = self._builder.tile(i32, (1, shape[1]) if axis else (shape[0], 1))
        self._builder.add(d.Compute(numbers, "tile_column" if axis else "tile_row", ()))
        return self._builder.filled(numbers, i32, shape)

    # Memory

    def _load(self, load: n.TileLoad) -> d.Tile:
        memory, shape = self._memory(load.buffer), checked_shape(load.shape)
        window = self._window(memory, load.indices, shape, load.rows)
        element = memory.decl.element
        stored = u8 if element is bool_ else element
        fill = self._math.cast(*self._number(load.fill, "fill"), element)
        result = self._builder.tile(stored, shape)
        self._builder.add(t.Load(result, window, self._math.cast(fill, element, stored)))
        return self._cast(result, element)

    def _dequantize(self, load: n.TileDequantize) -> d.Tile:
        planes = self._memory(load.buffer), self._memory(load.scales)
        data_type, scale_type = (plane.decl.element for plane in planes)
        if (format := _FORMATS.get((data_type, scale_type))) is None:
            raise ProgramError(
                f"planes of {data_type} and {scale_type} are no quantized format; pass a "
                "QuantTensor's data and scales: i8 and f16, u8 and f16, or u8 and u8"
            )
        if load.dtype not in (f32, f16, bf16):
            raise ProgramError(f"a quantized tile's dtype is {load.dtype}; use f32, f16 or bf16")
        shape, math = checked_shape(load.shape), self._math
        codes, scales = (self._window(plane, load.indices, shape, load.rows) for plane in planes)

        def values_in(columns: d.Operand, each: int) -> d.Operand:
            most = Const.of((integer_range(self._index).stop - 1) // each, self._index)
            return math("mul", math.apply(Op.MIN, [columns, most]), each)

        # Planes that do not match are clipped to the values that both have.
        per_byte = 2 if format is QuantDType.INT4 else 1
        widths = values_in(codes.columns, per_byte), values_in(scales.columns, BLOCK)
        rows, columns = math.apply(Op.MIN, [codes.rows, scales.rows]), math.apply(Op.MIN, widths)
        codes = replace(codes, rows=rows, columns=columns)
        scales = replace(scales, top=codes.top, left=codes.left, rows=rows, columns=columns)
        result = self._builder.tile(load.dtype, shape)
        self._builder.add(t.Dequantize(result, format, codes, scales))
        return result

    def _store(self, store: n.TileStore) -> None:
        memory = self._memory(store.buffer, writing=True)
        source = self._cast(self._tile(store.value, "tile_store"), memory.decl.element)
        window = self._window(memory, store.indices, source.shape, store.rows)
        if source.element is bool_:
            source = self._cast(source, u8)
        self._builder.add(t.Store(window, source))

    def _window(
        self, memory: Memory, indices: Sequence[Expr], shape: Shape, limit: Expr | None
    ) -> t.Window:
        check_access(memory.decl, memory.rank, len(indices))
        assert memory.array
        math = self._math
        leading = [self._number(index, "a leading index") for index in indices[:-2]]
        top = self._position(self._expression(indices[-2]))
        if isinstance(top, d.Tile) and top.shape != (shape[0], 1):
            raise ProgramError(
                f"the row numbers are a tile of {top.shape}; a tile of {shape} needs "
                f"{(shape[0], 1)}, or one number"
            )
        left = self._position(self._number(indices[-1], "the column"))
        matrix = self._addressing.matrix(memory, leading)
        rows, zero = matrix.rows, Const(self._index, 0)
        if limit is not None:
            given = math.apply(Op.MAX, [self._position(self._number(limit, "rows")), zero])
            rows = math.apply(Op.MIN, [rows, given])
        for check in matrix.checks:
            rows = math("select", math("lt", check.index, check.limit), rows, zero)
        return t.Window(
            memory.array,
            matrix.offset,
            *matrix.strides,
            top,
            left,
            rows,
            matrix.columns,
            self._addressing.length(memory),
            tuple(index.operand for index in leading),
        )

    def _number(self, expression: Expr, what: str) -> Typed:
        value = self._expression(expression)
        if isinstance(value.operand, d.Tile):
            raise ProgramError(
                f"{what} is a tile of {value.operand.shape}; it must be one number, as only the "
                "row of an index may be a tile"
            )
        return value

    def _position(self, value: Typed) -> d.Operand:
        """An integer in the index type. One that does not fit saturates, and so stays outside."""
        operand, dtype = value
        if not is_integer(dtype):
            raise ProgramError(f"an index must be an integer, not {dtype}; cast it with fr.i32")
        own, wanted = integer_range(operand.dtype), integer_range(self._index)
        if own.stop > wanted.stop:
            operand = self._math.apply(Op.MIN, [operand, Const.of(wanted.stop - 1, operand.dtype)])
        if own.start < wanted.start:
            operand = self._math.apply(Op.MAX, [operand, Const.of(wanted.start, operand.dtype)])
        operand = self._math.convert(operand, self._index)
        if isinstance(operand, d.Tile):
            return self._builder.filled(operand, self._index, operand.shape)
        return operand

    # Products and reductions

    def _transpose(self, tile: d.Tile) -> d.Tile:
        if tile.shape == (1, 1) or tile in self._sources:
            return self._sources.get(tile, tile)
        source = self._builder.snapshot(tile)
        assert isinstance(source, d.Tile)
        result = self._builder.tile(tile.element, tile.shape[::-1])
        self._builder.add(t.Transpose(result, source))
        self._sources[result] = source
        return result

    def _reduce(self, op: Op, tile: d.Tile) -> d.Tile:
        if op not in (Op.ADD, Op.MAX, Op.MIN):
            raise ProgramError(f"a row reduction's op is {op.name}; it must be ADD, MAX or MIN")
        result_type(op, [tile.element] * 2)
        if tile.shape[1] == 1:
            return tile
        result = self._builder.tile(tile.element, (tile.shape[0], 1))
        self._builder.add(t.Reduce(result, op, tile))
        return result

    def _dot(self, a: d.Tile, b: d.Tile, sums: Typed | None) -> d.Tile:
        dtype, shape = sum_type(a.element, b.element), product_shape(a.shape, b.shape)
        if sums and sums.dtype is not dtype:
            raise ProgramError(
                f"the sums of a dot of {a.element} are {dtype}, not {sums.dtype}; cast them"
            )
        initial = sums and self._builder.filled(sums.operand, dtype, shape)
        if 1 in (*a.shape, *b.shape):
            product = self._thin_product(a, b, dtype)
            total = self._math("add", product, initial) if initial else product
            return self._builder.filled(total, dtype, shape)
        # A product reads a transposed operand where it lies, and `fusion` drops the unused step.
        sources = self._sources.get(a, a), self._sources.get(b, b)
        result = self._builder.tile(dtype, shape)
        self._builder.add(t.Dot(result, *sources, initial, a in self._sources, b in self._sources))
        return result

    def _thin_product(self, a: d.Tile, b: d.Tile, dtype: DType) -> d.Tile:
        """A product with a side of 1, which no matrix instruction has."""

        def times(x: d.Tile, y: d.Tile) -> d.Tile:
            product = self._math("mul", self._cast(x, dtype), self._cast(y, dtype))
            assert isinstance(product, d.Tile) and product.dtype is carrier(dtype)
            return product

        if a.shape[1] == 1:
            return times(a, b)
        sums = self._reduce(Op.ADD, times(a, self._transpose(b)))
        return sums if b.shape[1] == 1 else self._transpose(sums)
