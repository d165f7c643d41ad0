"""How a GPU's threads hold a tile in registers, and the elementwise work on those registers.

One rule serves every GPU: a SIMD group owns whole rows. The rows are cut into bands, which go to
the SIMD groups in turn. In a band, four lanes share a row, and each has a quarter of its columns.
So elementwise work and broadcasts stay within a thread, and a row reduction within four lanes.

A thread's part of a tile is its *fragment*, an array of [row slots][column slots]. Which row and
column a slot is, only the prelude knows. A side of 1 has one slot, which every thread fills. A SIMD
group with no band of its own repeats another's, and must store nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from ferrule._compile.emit.printer import ThreadPrinter, value_name
from ferrule.ir import _descriptor as d
from ferrule.ir._tiles import steps as t
from ferrule.ir._tiles.shapes import Shape

_LANES_PER_ROW = 4
_ROWS_PER_SLOT = d.SIMD_WIDTH // _LANES_PER_ROW


class Layout(NamedTuple):
    band: int  # the rows of a matrix instruction
    simd_groups: int

    @staticmethod
    def of(kernel: d.KernelDescriptor, band: int) -> Layout:
        return Layout(band, math.prod(kernel.workgroup_size) // d.SIMD_WIDTH)

    def slots(self, shape: Shape) -> tuple[int, int]:
        """The shape of a fragment."""
        rows, columns = shape
        bands = -(-rows // (self.band * self.simd_groups))
        row_slots = 1 if rows == 1 else bands * self.band // _ROWS_PER_SLOT
        return row_slots, -(-columns // _LANES_PER_ROW)


def readers(kernel: d.KernelDescriptor) -> dict[d.Tile, list[d.TileStep]]:
    """The steps that read each tile, in source order."""
    found = defaultdict(list)
    for step in d.walk(kernel.body):
        if isinstance(step, d.TileStep):
            for tile in dict.fromkeys(step.read):
                found[tile].append(step)
    return found


def tile_name(tile: d.Tile) -> str:
    return "t" + value_name(tile)[1:]


class FragmentPrinter(ThreadPrinter):
    """Prints a `Map`. The dialect declares the fragments, and its prelude supplies:

    FR_UNROLL                  a pragma that unrolls the next loop fully
    fr_tile_row<M>(slot)       the row of a row slot, in a tile of M rows
    fr_tile_column<N>(slot)    the column of a column slot
    """

    layout: Layout

    def _element(self, tile: d.Tile, row: str, column: str) -> str:
        """An expression for one slot of a fragment, in the tile's carrier type."""
        return f"{tile_name(tile)}[{row}][{column}]"

    def _set_element(self, step: t.Map, tile: d.Tile, operand: d.Operand) -> None:
        """Assigns to the slot [i][j]."""
        self.out.line(f"{self._element(tile, 'i', 'j')} = {self.operand(operand)};")

    def _map(self, step: t.Map) -> None:
        rows, columns = self.layout.slots(step.shape)
        with (
            self.out.braces(f"FR_UNROLL for (int i = 0; i < {rows}; ++i)"),
            self.out.braces(f"FR_UNROLL for (int j = 0; j < {columns}; ++j)"),
        ):
            for value, tile in step.reads:
                at = ("0" if side == 1 else x for side, x in zip(tile.shape, "ij", strict=True))
                self._define(value, self._element(tile, *at))
            if step.row:
                self._define(step.row, f"fr_tile_row<{step.shape[0]}>(i)")
            if step.column:
                self._define(step.column, f"fr_tile_column<{step.shape[1]}>(j)")
            for compute in step.body:
                self._step(compute)
            for tile, operand in step.writes:
                self._set_element(step, tile, operand)
