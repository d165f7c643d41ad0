"""Cuts a huge kernel into functions, or pieces: compile time is superlinear in function size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ferrule.ir import _descriptor as d

_MIN_PIECE = 8  # a run of steps that weighs less is not worth a call
_WEIGHTS: dict[type[d.Step], int] = {
    **dict.fromkeys((d.Compute, d.Declare, d.Set), 1),
    **dict.fromkeys((d.Check, d.Branch, d.Repeat, d.Forever), 6),
}
_OTHER_WEIGHT = 3  # a memory access, a jump or a barrier


def weight(steps: Sequence[d.Step]) -> int:
    """Roughly what the steps cost to compile."""
    return sum(_WEIGHTS.get(type(step), _OTHER_WEIGHT) for step in d.walk(steps))


def jumps_out(step: d.Step) -> bool:
    """Whether the step has a jump to somewhere outside itself."""
    if isinstance(step, d.Repeat | d.Forever):
        return any(isinstance(s, d.Jump) and s.keyword == "return" for s in d.walk(step.body))
    inner = (s for block in d.blocks_of(step) for s in block)
    return isinstance(step, d.Jump) or any(map(jumps_out, inner))


def cut(
    block: d.Block, most: int, must_stay: Callable[[d.Step], bool]
) -> Iterator[tuple[d.Block, bool]]:
    """Splits a block into runs of steps, and yields each with whether it should be a piece.

    A piece weighs at most `most`. A step that is heavier, or that `must_stay` in the calling
    function, is a run by itself and no piece. The caller may cut that step's own blocks in turn.
    """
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
