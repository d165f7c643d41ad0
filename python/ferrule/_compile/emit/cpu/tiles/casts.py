"""Finds the tiles that a map only casts from one float type to another."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import replace

from ferrule._dtypes import DType, bf16, f16, f32, u32
from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const
from ferrule.ir._tiles import steps as t

# The primitives of each cast, in order, with their constants.
_CASTS: dict[tuple[DType, DType], list[tuple[object, ...]]] = {
    (f16, f32): [("half_to_float",)],
    (bf16, f32): [("shl", Const(u32, 16)), ("bitcast",)],
    (f32, f16): [("float_to_half",)],
    (f32, bf16): [("float_to_bfloat",)],
}
_CASTS[f16, bf16] = _CASTS[f16, f32] + _CASTS[f32, bf16]
_CASTS[bf16, f16] = _CASTS[bf16, f32] + _CASTS[f32, f16]


def casts_in(step: d.Step) -> Iterator[tuple[d.Tile, d.Tile]]:
    """Each result with its source. Neither is a variable, and they have one shape."""
    if not isinstance(step, t.Map):
        return
    computes: dict[d.Operand, d.Compute] = {compute.result: compute for compute in step.body}
    sources: dict[d.Operand, d.Tile] = dict(step.reads)
    for tile, value in step.writes:
        primitives: list[tuple[object, ...]] = []
        while value in computes:
            compute = computes[value]
            value, *others = compute.operands
            primitives.insert(0, (compute.op, *others))
        source = sources.get(value)
        if not source or source.mutable or tile.mutable or source.shape != tile.shape:
            continue
        if primitives == _CASTS.get((source.element, tile.element)):
            yield tile, source


def writing_only(step: t.Map, tiles: Set[d.Tile]) -> t.Map:
    """The map without its other writes, and without what only those needed."""
    writes = tuple((tile, value) for tile, value in step.writes if tile in tiles)
    needed, body = {value for _, value in writes}, []
    for compute in reversed(step.body):
        if compute.result in needed:
            needed.update(compute.operands)
            body.append(compute)
    reads = tuple((value, tile) for value, tile in step.reads if value in needed)
    return replace(step, reads=reads, body=tuple(reversed(body)), writes=writes)
