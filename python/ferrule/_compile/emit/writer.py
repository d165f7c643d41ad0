"""Indented lines of C-family source."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Writer:
    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self._depth = depth

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def label(self, name: str) -> None:
        self.line(f"{name}:;")

    @contextmanager
    def braces(self, head: str = "", tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"
