"""When each tile is in use, so that tiles which never are at once can share memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TypeVar

from ferrule.ir import _descriptor as d

_Key = TypeVar("_Key", bound=Hashable)


def lifetimes(body: d.Block) -> dict[d.Tile, range]:
    """For each tile, the positions in `walk(body)` from its first step to its last.

    A tile that a loop uses, and that was first written outside it, lives to the end of that loop.
    """
    spans: dict[d.Tile, range] = {}
    loops: list[range] = []  # those around the step, outermost first
    for position, step in enumerate(d.walk(body)):
        loops = [loop for loop in loops if position in loop]
        if isinstance(step, d.Repeat | d.Forever):
            loops.append(range(position, position + sum(1 for _ in d.walk([step]))))
        for tile in (*step.read, *step.written) if isinstance(step, d.TileStep) else ():
            start = spans[tile].start if tile in spans else position
            stop = next((loop.stop for loop in loops if loop.start > start), position + 1)
            spans[tile] = range(start, stop)
    return spans


def pack(needs: Mapping[_Key, tuple[range, int]], alignment: int) -> tuple[dict[_Key, int], int]:
    """Gives each (lifetime, size) an offset, by first fit. Also returns the total size."""
    offsets: dict[_Key, int] = {}
    placed: list[tuple[int, int, range]] = []  # start, end and lifetime
    for key, (span, size) in sorted(needs.items(), key=lambda item: -item[1][1]):
        offset, size = 0, -(-size // alignment) * alignment
        for start, end, other in sorted(placed, key=lambda item: item[0]):
            at_once = other.start < span.stop and span.start < other.stop
            if at_once and start < offset + size:
                offset = max(offset, end)
        offsets[key] = offset
        placed.append((offset, offset + size, span))
    return offsets, max((end for _, end, _ in placed), default=0)
