"""Replaces each `Dot` with the packing of its operands, and a `Multiply`.

An operand is packed once for all the dots that share it, and before any loop that leaves it alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ferrule._compile.emit.cpu.tiles.casts import casts_in, writing_only
from ferrule._compile.emit.cpu.tiles.steps import Engine, Multiply, Pack, Packing
from ferrule._dtypes import BLOCK, DType, f32
from ferrule.ir import _descriptor as d
from ferrule.ir._builder import Builder
from ferrule.ir._tiles import steps as t


class Machine(NamedTuple):
    width: int  # 32-bit lanes in a vector
    registers: int  # vector registers
    engines: Mapping[DType, Engine]  # for the operand types that plain vectors do not multiply

    def panel_width(self, columns: int) -> int:
        """The columns of a register tile, which must divide the product's."""
        choices = (4, 3, 5, 2, 1) if self.registers == 32 else (2,)
        return next(n * self.width for n in choices if columns % (n * self.width) == 0)

    def tile_height(self, wide: int) -> int:
        """The rows of a register tile, which leaves registers for a row of the panel."""
        if self.registers == 16:
            return 6 if self.width > 4 else 4  # SSE2 needs a register for each product too
        return {5: 4, 4: 6}.get(wide // self.width, 8)


class _Operand(NamedTuple):
    tile: d.Tile
    packing: Packing


_Packed = dict[_Operand, d.Tile]


def with_packing(body: d.Block, builder: Builder, machine: Machine) -> d.Block:
    return _Packer(body, builder, machine).block(body, {})


def _is_in_words(left: Packing) -> bool:
    """Whether a left operand's rows are already words, with no padding to add."""
    if left.engine is Engine.VECTORS:
        return left.element is f32
    return 4 * left.most_words == left.depth * left.element.itemsize


def _written_in(step: d.Step) -> set[d.Tile]:
    return {tile for s in d.walk([step]) if isinstance(s, d.TileStep) for tile in s.written}


class _Packer:
    def __init__(self, body: d.Block, builder: Builder, machine: Machine) -> None:
        self._builder, self._machine = builder, machine
        # Packing widens 16-bit floats, so a dot reads such a tile in place of its cast to f32.
        casts = (cast for step in d.walk(body) for cast in casts_in(step))
        self._narrow = {tile: source for tile, source in casts if tile.element is f32}
        # How each tile is read: in which packings, and with None for any other use.
        self._uses: dict[d.Tile, set[Packing | None]] = defaultdict(set)
        for step in d.walk(body):
            if isinstance(step, t.Dot):
                for tile, packing in self._operands(step):
                    self._uses[tile].add(packing)
                if step.sums:
                    self._uses[step.sums].add(None)
            elif isinstance(step, d.TileStep):
                for tile in step.read:
                    self._uses[tile].add(None)

    def _operands(self, dot: t.Dot) -> tuple[_Operand, _Operand]:
        engine = self._machine.engines.get(dot.a.element, Engine.VECTORS)
        a, b = (self._narrow.get(tile, tile) for tile in (dot.a, dot.b))
        wide = 16 if engine is Engine.AMX else self._machine.panel_width(dot.result.shape[1])
        return (
            _Operand(a, Packing(a.element, dot.depth, engine, 0, dot.a_transposed)),
            _Operand(b, Packing(b.element, dot.depth, engine, wide, dot.b_transposed)),
        )

    def block(self, block: d.Block, outer: _Packed) -> d.Block:
        packed = dict(outer)
        return tuple(new for step in block for new in self._step(step, packed))

    def _step(self, step: d.Step, packed: _Packed) -> Iterator[d.Step]:
        builder, written = self._builder, _written_in(step)
        if isinstance(step, t.Dot):
            a, b = self._operands(step)
            yield from self._pack(a, packed, step)
            yield from self._pack(b, packed, step)
            dot = replace(step, a=a.tile, b=b.tile)
            yield builder.like(step, Multiply(dot, packed[a], packed[b], b.packing))
        for stale in [operand for operand in packed if operand.tile in written]:
            del packed[stale]
        if isinstance(step, d.Repeat | d.Forever):
            for dot in (s for s in d.walk(step.body) if isinstance(s, t.Dot)):
                for operand in self._operands(dot):
                    if operand.tile not in written:
                        yield from self._pack(operand, packed, dot)
        if isinstance(step, t.Dequantize) and (packing := self._only_packing(step.result)):
            result = packed[_Operand(step.result, packing)] = self._like(step.result)
            yield builder.like(step, Pack(result, step, packing))
        elif isinstance(step, t.Map):
            if used := {tile for tile in written if self._uses[tile]}:
                yield builder.like(step, writing_only(step, used))
        elif not isinstance(step, t.Dot):
            yield builder.rebuilt(step, lambda inner: self.block(inner, packed))

    def _only_packing(self, tile: d.Tile) -> Packing | None:
        """The packing into which a quantized tile can be decoded, if nothing else reads it."""
        if tile.mutable or len(self._uses[tile]) != 1 or tile.shape[1] % BLOCK:
            return None
        (packing,) = self._uses[tile]
        return packing if packing and packing.wide and packing.transposed else None

    def _like(self, tile: d.Tile) -> d.Tile:
        return self._builder.tile(tile.element, tile.shape)

    def _pack(self, operand: _Operand, packed: _Packed, dot: t.Dot) -> Iterator[d.Step]:
        if operand in packed:
            return
        builder, (tile, packing) = self._builder, operand
        if packing.transposed and not packing.wide:
            source, tile = tile, builder.tile(tile.element, tile.shape[::-1])
            yield builder.like(dot, t.Transpose(tile, source))
        if packing.wide or not _is_in_words(packing):
            source, tile = tile, self._like(tile)
            yield builder.like(dot, Pack(tile, source, packing))
        packed[operand] = tile
