"""The steps on tiles that an emitter sees.

Every thread of the workgroup reaches each step, and each scalar operand is uniform in the whole
workgroup. A step's tiles are `KernelDescriptor.tiles`; no step declares one. A mutable tile is a
variable, which several steps may write, and any other tile is written by one step. Unless a step
says otherwise, the tile that it writes is none of those that it reads.

`ordering` has put a `Sync` wherever a load or a store must be ordered with another access of its
array. Any other barrier that a step needs is the emitter's to add.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from ferrule._dtypes import QuantDType
from ferrule.ir import _descriptor as d
from ferrule.ir._descriptor import Operand, Tile, Value
from ferrule.ir._frozen import internal
from ferrule.ir._nodes import Op
from ferrule.ir._tiles.shapes import Shape


@internal
class Window:
    """Where a tile lies in a matrix of a global or shared array. This is not a step itself.

    The tile's element (r, c) has `row = top + r`, or `top[r, 0]` if `top` is a tile, and
    `column = left + c`. It is inside if `0 <= row < rows` and `0 <= column < columns`, and is then
    `array[offset + row * row_stride + column * column_stride]`. The first two sums may wrap, so
    compare them as unsigned numbers. For an element outside, the last sum may overflow.
    """

    array: d.Array
    # These three have the type `KernelDescriptor.offset`. `column_stride` is the constant 1 unless
    # the array is a view whose rows are not contiguous.
    offset: Operand
    row_stride: Operand
    column_stride: Operand
    # These have the type `KernelDescriptor.index`. `rows` and `columns` are never negative, and
    # `rows` is 0 if a leading index has failed its check.
    top: Operand
    left: Operand
    rows: Operand
    columns: Operand
    length: Operand  # as in `Place`
    leading: tuple[Operand, ...]  # the indices before the last two, for messages

    @property
    def operands(self) -> tuple[Operand, ...]:
        strides = self.offset, self.row_stride, self.column_stride
        return *strides, self.top, self.left, self.rows, self.columns


@internal
class Map(d.TileStep):
    """Runs the scalar steps of `body` for each element of `shape`.

    First each value of `reads` takes the element of its tile, which broadcasts to `shape`. At the
    end each tile of `writes`, which has that very shape, takes its operand. A tile may be in both.
    The values that a map defines are visible only inside it, and it may use any scalar from
    outside.
    """

    shape: Shape
    reads: tuple[tuple[Value, Tile], ...]
    row: Value | None  # an i32 that takes the element's row, if the map needs it
    column: Value | None
    body: tuple[d.Compute, ...]
    writes: tuple[tuple[Tile, Operand], ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        own = {self.row, self.column, *(v for v, _ in self.reads), *(s.result for s in self.body)}
        used = (*(x for step in self.body for x in step.operands), *(x for _, x in self.writes))
        return *(tile for _, tile in self.reads), *(x for x in used if x not in own)

    @property
    def written(self) -> tuple[Tile, ...]:
        return tuple(tile for tile, _ in self.writes)

    @property
    def work(self) -> int:
        return math.prod(self.shape) * (len(self.body) + 1)


@internal
class _Defining(d.TileStep):
    """A step that writes one tile."""

    result: Tile

    @property
    def written(self) -> tuple[Tile, ...]:
        return (self.result,)

    @property
    def work(self) -> int:
        return math.prod(self.result.shape)


@internal
class Load(_Defining):
    """Copies a window, whose array has the tile's storage type. The elements outside are `fill`."""

    window: Window
    fill: Operand  # in the tile's carrier type

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *self.window.operands, self.fill


@internal
class Dequantize(_Defining):
    """Loads `code * scale`, computed in f32 and rounded to the tile's type; 0 outside the window.

    The two windows have the same `top`, `left`, `rows` and `columns`, which count values. So in the
    formula for an address, `column` is divided by 32 for a scale, and by 2 for an INT4 code.
    docs/quantization.md gives the formats.
    """

    format: QuantDType
    codes: Window
    scales: Window

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *self.codes.operands, *self.scales.operands


@internal
class Store(d.TileStep):
    """Writes the elements that are inside a window, whose array has the tile's storage type."""

    window: Window
    source: Tile

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *self.window.operands, self.source

    @property
    def work(self) -> int:
        return math.prod(self.source.shape)


@internal
class Dot(_Defining):
    """`result = a @ b + sums`, where no side is 1. `sums` may be `result`, and None is 0.

    `a` and `b` are both f32, f16, bf16 or i8, and `result` and `sums` are f32, or i32 for i8.
    """

    a: Tile
    b: Tile
    sums: Tile | None
    a_transposed: bool  # the operand is `a.T`, so `a` is (K, M)
    b_transposed: bool  # the operand is `b.T`, so `b` is (N, K)

    @property
    def depth(self) -> int:
        """K."""
        return self.a.shape[0 if self.a_transposed else 1]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a, self.b, self.sums) if self.sums else (self.a, self.b)

    @property
    def work(self) -> int:
        return self.operations // 4  # multiply-adds are cheap in bulk

    @property
    def operations(self) -> int:
        return math.prod(self.result.shape) * self.depth


@internal
class Transpose(_Defining):
    """`result = source.T`, for any type. One side may be 1."""

    source: Tile

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.source,)


@internal
class Reduce(_Defining):
    """Combines each row of `source`, which has 16 columns or more, and a type of 32 or 64 bits.

    Integer sums wrap. The largest or smallest of floats is NaN if any is, and may be either zero.
    """

    op: Op  # ADD, MAX or MIN
    source: Tile

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.source,)

    @property
    def work(self) -> int:
        return math.prod(self.source.shape)


Defining: TypeAlias = Load | Dequantize | Dot | Transpose | Reduce


def windows_of(step: d.Step) -> tuple[Window, ...]:
    if isinstance(step, Dequantize):
        return step.codes, step.scales
    return (step.window,) if isinstance(step, Load | Store) else ()
