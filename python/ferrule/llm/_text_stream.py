"""Turns tokens into text as they arrive, and ends the text at a stop string."""

import codecs
from collections.abc import Sequence
from typing import Protocol


class Vocabulary(Protocol):
    """The part of a `Tokenizer` that a stream needs."""

    def token_bytes(self, token: int, first: bool) -> bytes | None: ...


class TextStream:
    """The text of one answer, piece by piece. A token's cost does not grow with the text.

    Attributes:
        stopped: Whether a string of `stop` was met. The text ends before that string.
    """

    def __init__(self, tokenizer: Vocabulary, stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = tuple(stop)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._first = True
        self._held = ""

    def add(self, token: int) -> str:
        """The new text, in whole characters, without an ending that may begin a stop string."""
        if self.stopped or (data := self._tokenizer.token_bytes(token, self._first)) is None:
            return ""
        self._first = False
        text = self._held + self._utf8.decode(data)
        if not self._stop:
            return text
        if found := [start for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stop):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that was held back. The bytes of a last, unfinished character are left out."""
        rest, self._held = self._held, ""
        return rest
