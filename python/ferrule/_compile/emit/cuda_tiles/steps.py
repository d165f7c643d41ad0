"""The steps that replace a kernel's tile steps on CUDA.

`Map`, `Reduce`, and any `Load`, `Dequantize` or `Store` that goes straight to or from registers,
stay as they are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ferrule._dtypes import DType, QuantDType
from ferrule.ir import _descriptor as d
from ferrule.ir._frozen import internal
from ferrule.ir._tiles.steps import Window

ALIGNMENT = 1024  # of a staged tile: the period of its swizzle


@dataclass(slots=True, eq=False, kw_only=True)
class Staged(d.Tile):
    """A tile in shared memory. Any other tile is in fragments."""

    @property
    def nbytes(self) -> int:
        return -(-math.prod(self.shape) * self.element.itemsize // ALIGNMENT) * ALIGNMENT


@internal
class _Step(d.TileStep):
    result: d.Tile

    @property
    def written(self) -> tuple[d.Tile, ...]:
        return (self.result,)


@internal
class CopyIn(_Step):
    """Starts to copy a window of a global array to a staged tile, with zeros outside."""

    window: Window
    # For a quantized plane: each of its elements stands for 2**shift of the window's columns.
    shift: int = 0

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        return self.window.operands


@internal
class CopyOut(d.TileStep):
    """Stores a staged tile to a window of a global array."""

    window: Window
    source: Staged

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        return *self.window.operands, self.source


@internal
class Move(_Step):
    """Copies a tile from fragments to shared memory, or the other way."""

    source: d.Tile
    transposes: bool

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        return (self.source,)


@internal
class Decode(_Step):
    """Dequantizes staged planes into fragments."""

    format: QuantDType
    codes: Staged
    scales: Staged

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        return self.codes, self.scales


@internal
class Term(_Step):
    """One of the three bf16 that add up to each element of `source`, from the largest down."""

    source: d.Tile
    number: int

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        return (self.source,)


@internal
class Factor:
    """An operand of a product. B is always staged. This is not a step itself."""

    tile: d.Tile
    k_major: bool  # whether the tile's rows run along K


@internal
class Product(_Step):
    """`result = sums + a @ b`, summed over the pairs. `sums` may be `result`, and None is 0."""

    element: DType  # of the operands: f16, bf16 or i8
    pairs: tuple[tuple[Factor, Factor], ...]
    sums: d.Tile | None
    is_wgmma: bool

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        factors = (factor.tile for pair in self.pairs for factor in pair)
        return (*factors, self.sums) if self.sums else tuple(factors)


@internal
class Fence(d.TileStep):
    """A barrier between accesses of staged tiles."""

    awaits_copies: bool
    publishes: bool  # whether staged tiles were written since the last barrier

    @property
    def operands(self) -> tuple[d.Operand, ...]:
        return ()


@internal
class Pipelined(d.Repeat):
    """A counted loop that copies the tiles of later iterations while it works on this one's.

    Each of those tiles has a ring of slots in shared memory, one for each *stage*.
    """

    # The `CopyIn` steps, which `body` no longer has, after the steps that find their windows.
    ahead: d.Block
    # The copies whose windows move by a fixed step, after the `Compute` steps that those need.
    regular: d.Block
    # The checks that are the same in every iteration, after the `Compute` steps that those need.
    invariant: d.Block
    # Whether each product may still be running when the next iteration starts. The ring then has
    # a stage for that too.
    overlaps_products: bool

    @property
    def rings(self) -> list[Staged]:
        return [x for step in self.ahead if isinstance(step, CopyIn) for x in staged(step.written)]


def staged(tiles: tuple[d.Tile, ...]) -> list[Staged]:
    return [tile for tile in tiles if isinstance(tile, Staged)]
