"""The functions that a huge kernel is cut into, and the variables that they share."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from ferrule._compile.emit import cutting
from ferrule.ir import _descriptor as d

# In vector statements, counting each part of the gang.
MAX_WHOLE = 4000
MAX_PIECE = 1200  # long enough that the call and the frame cost little beside the work
MAX_DOUBLED = (
    32_000  # of all pieces together: a full copy makes a piece five times slower to compile
)
_VARIABLE = re.compile(r"(?<![.\w])[a-z]\w*")


def cut(block: d.Block, parts: int) -> Iterator[tuple[d.Block, bool]]:
    """A barrier must stay in the entry."""
    return cutting.cut(
        block, MAX_PIECE // parts, lambda step: any(isinstance(s, d.Sync) for s in d.walk([step]))
    )


def masked_only(body: d.Block, parts: int) -> set[d.Step]:
    """The first step of each piece that gets no full copy. The deepest loops have first claim."""
    found: list[tuple[int, d.Block]] = []

    def visit(block: d.Block, loops: int) -> None:
        for run, is_piece in cut(block, parts):
            if is_piece:
                found.append((loops + _loop_depth(run), run))
                continue
            for step in run:
                for inner in d.blocks_of(step):
                    visit(inner, loops + isinstance(step, d.Repeat | d.Forever))

    visit(body, 0)
    runs = [run for _, run in sorted(found, key=lambda piece: -piece[0])]
    totals = accumulate(cutting.weight(run) * parts for run in runs)
    return {run[0] for run, total in zip(runs, totals, strict=True) if total > MAX_DOUBLED}


def _loop_depth(block: d.Block) -> int:
    depths = (
        _loop_depth(inner) + isinstance(step, d.Repeat | d.Forever)
        for step in block
        for inner in d.blocks_of(step)
    )
    return max(depths, default=0)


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
