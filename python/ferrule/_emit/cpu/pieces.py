"""Cuts a huge kernel into small functions: C compilers are not linear in a function's size."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ferrule.ir import _descriptor as d

# In vector statements, counting each part of the gang.
MAX_WHOLE = 4000
_MAX_PIECE = 200
_MIN_PIECE = 8
_CONTROL = (d.Check, d.Branch, d.Repeat, d.Forever)
_VARIABLE = re.compile(r"(?<![.\w])[a-z]\w*")


def weight(steps: Sequence[d.Step]) -> int:
    """Roughly what the steps cost to compile, for one part."""
    return sum(
        1
        if isinstance(step, d.Compute | d.Declare | d.Set)
        else 6
        if isinstance(step, _CONTROL)
        else 3
        for step in d.walk(steps)
    )


def cut(block: d.Block, parts: int) -> Iterator[tuple[d.Block, bool]]:
    """Runs of steps, and whether each should be a function. A barrier must stay in the entry."""
    start = size = 0
    for end, step in enumerate(block):
        own = weight([step])
        stays = own * parts > _MAX_PIECE or any(
            isinstance(inner, d.Sync) for inner in d.walk([step])
        )
        if stays or (size + own) * parts > _MAX_PIECE:
            yield block[start:end], size >= _MIN_PIECE
            start, size = end, 0
        size += own
        if stays:
            yield (step,), False
            start, size = end + 1, 0
    yield block[start:], size >= _MIN_PIECE


class Frame:
    """A variable that several functions name lives in a struct, `frame`. The rest are local."""

    def __init__(self, functions: Sequence[list[str]], variables: Mapping[str, str]) -> None:
        self._variables = variables
        users = Counter(name for lines in functions for name in self._named(lines))
        self.shared = {name: variables[name] for name, count in users.items() if count > 1}

    def _named(self, lines: list[str]) -> dict[str, str]:
        names = _VARIABLE.findall("\n".join(lines))
        return {name: self._variables[name] for name in names if name in self._variables}

    def locals_of(self, lines: list[str]) -> dict[str, str]:
        return {name: kind for name, kind in self._named(lines).items() if name not in self.shared}

    def rewrite(self, lines: list[str]) -> list[str]:
        def qualified(match: re.Match[str]) -> str:
            return f"frame->{match[0]}" if match[0] in self.shared else match[0]

        return [_VARIABLE.sub(qualified, line) for line in lines] if self.shared else lines
