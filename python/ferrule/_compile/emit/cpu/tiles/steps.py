"""The steps that take the place of a `Dot`, and the layouts in which they leave its operands."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from ferrule._dtypes import DType
from ferrule.ir import _descriptor as d
from ferrule.ir._frozen import internal
from ferrule.ir._tiles import steps as t


class Engine(Enum):
    """The instructions that multiply."""

    VECTORS = auto()  # on f32, to which other floats are widened, or on i8
    PAIRS = auto()  # AVX-512's on pairs of bf16
    AMX = auto()


class Packing(NamedTuple):
    """How an operand is laid out, as kernels/cpu/packing.h describes."""

    element: DType
    depth: int
    engine: Engine
    wide: int  # the columns of a panel; 0 for a left operand
    transposed: bool  # the operand is the transpose of the tile that is packed

    @property
    def most_words(self) -> int:
        """The words along the depth. In vectors i8 may need fewer, as the C compiler decides."""
        if self.engine is Engine.VECTORS:
            return self.depth
        words = self.depth * self.element.itemsize // 4
        return -(-words // 16) * 16 if self.engine is Engine.AMX else words


@internal
class Pack(d.TileStep):
    """Lays out an operand. `result` has the source's shape, but is not in C order."""

    result: d.Tile
    source: d.Tile | t.Dequantize
    packing: Packing

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        return (self.source,) if isinstance(self.source, d.Tile) else self.source.operands

    @property
    def written(self) -> tuple[d.Tile, ...]:
        return (self.result,)

    @property
    def work(self) -> int:
        return self.result.shape[0] * self.result.shape[1]


@internal
class Multiply(d.TileStep):
    """Computes `dot` from packed operands. `a` is the tile itself if it needs no packing."""

    dot: t.Dot
    a: d.Tile
    b: d.Tile
    packing: Packing  # of `b`

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        return (self.a, self.b, self.dot.sums) if self.dot.sums else (self.a, self.b)

    @property
    def written(self) -> tuple[d.Tile, ...]:
        return self.dot.written

    @property
    def work(self) -> int:
        return self.dot.work
