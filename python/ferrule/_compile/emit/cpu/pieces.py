"""Chooses the pieces of a huge kernel: the runs of steps that become C functions of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ferrule._compile.emit import cutting
from ferrule.ir import _descriptor as d

# The limits count vector statements: `cutting.weight` times the number of parts in the gang.
MAX_WHOLE = 4000  # a larger kernel is cut
MAX_PIECE = 1200  # long enough that the call and the frame cost little beside the work
# The total size of the pieces with an unmasked copy. That copy makes compiling five times slower.
MAX_DOUBLED = 32_000


@dataclass(frozen=True, eq=False)
class Piece:
    steps: d.Block
    has_unmasked_copy: bool


def must_cut(body: d.Block, parts: int) -> bool:
    return cutting.weight(body) * parts > MAX_WHOLE


def cut(body: d.Block, parts: int) -> list[Piece]:
    """Pieces in the most deeply nested loops are the first to get an unmasked copy."""
    pieces, total = [], 0
    for _, run in sorted(_runs(body, parts, loops=0), key=lambda found: -found[0]):
        total += cutting.weight(run) * parts
        pieces.append(Piece(run, has_unmasked_copy=total <= MAX_DOUBLED))
    return pieces


def _runs(block: d.Block, parts: int, loops: int) -> Iterator[tuple[int, d.Block]]:
    """Each piece's deepest loop nesting, counting the `loops` around the block, and its steps."""
    for run, is_piece in cutting.cut(block, MAX_PIECE // parts, must_stay=_has_barrier):
        if is_piece:
            yield loops + _loop_depth(run), run
            continue
        for step in run:
            for inner in d.blocks_of(step):
                yield from _runs(inner, parts, loops + isinstance(step, d.Repeat | d.Forever))


def _has_barrier(step: d.Step) -> bool:
    """A gang resumes after a barrier by a goto from the entry, which cannot enter a piece."""
    return any(isinstance(inner, d.Sync) for inner in d.walk([step]))


def _loop_depth(block: d.Block) -> int:
    depths = (
        _loop_depth(inner) + isinstance(step, d.Repeat | d.Forever)
        for step in block
        for inner in d.blocks_of(step)
    )
    return max(depths, default=0)
