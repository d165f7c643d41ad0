"""Cuts a huge kernel into pieces: no compiler's time is linear in the size of one function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ferrule.ir import _descriptor as d

_MIN_PIECE = 8
_CONTROL = (d.Check, d.Branch, d.Repeat, d.Forever)


def weight(steps: Sequence[d.Step]) -> int:
    """Roughly what the steps cost to compile."""
    return sum(
        1
        if isinstance(step, d.Compute | d.Declare | d.Set)
        else 6
        if isinstance(step, _CONTROL)
        else 3
        for step in d.walk(steps)
    )


def cut(
    block: d.Block, most: int, must_stay: Callable[[d.Step], bool]
) -> Iterator[tuple[d.Block, bool]]:
    """Runs of steps, and whether each should be a function, which then weighs at most `most`."""
    start = size = 0
    for end, step in enumerate(block):
        own = weight([step])
        stays = own > most or must_stay(step)
        if stays or size + own > most:
            yield block[start:end], size >= _MIN_PIECE
            start, size = end, 0
        size += own
        if stays:
            yield (step,), False
            start, size = end + 1, 0
    yield block[start:], size >= _MIN_PIECE
