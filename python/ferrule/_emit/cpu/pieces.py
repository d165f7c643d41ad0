"""The functions that a huge kernel is cut into, and the variables that they share."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ferrule._emit import cutting
from ferrule.ir import _descriptor as d

# In vector statements, counting each part of the gang.
MAX_WHOLE = 4000
_MAX_PIECE = 200
_VARIABLE = re.compile(r"(?<![.\w])[a-z]\w*")


def cut(block: d.Block, parts: int) -> Iterator[tuple[d.Block, bool]]:
    """A barrier must stay in the entry."""
    return cutting.cut(
        block, _MAX_PIECE // parts, lambda step: any(isinstance(s, d.Sync) for s in d.walk([step]))
    )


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
