"""Turns the records of a submission's print log into text, and writes the text to `sys.stdout`.

csrc/core/base/abi.h describes the log, and csrc/core/queue/printouts.h says when it is written.
"""

from __future__ import annotations

import contextlib
import string
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, TextIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ferrule._dtypes import ALL, DType, bf16, bool_, is_float
from ferrule.ir._formats import as_printed, chooses_digits

_Words: TypeAlias = NDArray[np.uint64]


class Printout(NamedTuple):
    """What one submission printed. csrc/bindings/printing.cpp gives the fields in this order."""

    records: bytes  # each is a header word, and then a word for each value
    formats: dict[int, tuple[bytes, bytes]]  # by header: the text in UTF-8, and the dtypes' tags
    dropped: int  # how many records found the log full
    capacity: int  # of the log, in bytes
    overwritten: bool  # whether the records end early, because a stray store damaged the log

    def text(self) -> str:
        words = np.frombuffer(self.records, np.uint64)
        headers, starts = self._find_records(words)
        # The records of one format are converted together, a column of values at a time.
        lines = {
            header: iter(_lines(text.decode(), tags, words, np.array(starts[header], np.intp)))
            for header, (text, tags) in self.formats.items()
        }
        text = "".join([next(lines[header]) for header in headers])
        if notice := self._notice():
            text += notice if text.endswith("\n") or not text else f"\n{notice}"
        return text

    def _find_records(self, words: _Words) -> tuple[list[int], dict[int, list[int]]]:
        """Each record's header, in order, and by header the positions at which records start."""
        sizes = {header: 1 + len(tags) for header, (_, tags) in self.formats.items()}
        starts: dict[int, list[int]] = {header: [] for header in sizes}
        headers, at, plain = [], 0, words.tolist()
        while at < len(plain):
            headers.append(header := plain[at])
            starts[header].append(at)
            at += sizes[header]
        return headers, starts

    def _notice(self) -> str:
        if self.overwritten:
            return (
                "ferrule: a kernel overwrote the print log; check the unchecked and native ones\n"
            )
        if not self.dropped:
            return ""
        return (
            f"ferrule: dropped {self.dropped} more {'prints' if self.dropped > 1 else 'print'}, "
            f"past the limit of {self.capacity} bytes of log for one submission; "
            "print from fewer threads\n"
        )


def _lines(text: str, tags: bytes, words: _Words, starts: NDArray[np.intp]) -> Iterable[str]:
    """The text of each record that starts at one of `starts`."""
    if not tags:
        return [text.format()] * len(starts)
    fields = (part[2] or "" for part in string.Formatter().parse(text) if part[1] is not None)
    columns = [
        _values(words[starts + position], ALL[tag], specification)
        for position, (tag, specification) in enumerate(zip(tags, fields, strict=True), 1)
    ]
    return map(text.format, *columns)


def _values(words: _Words, dtype: DType, specification: str) -> Iterable[Any]:
    """The objects that `str.format` should get for these bits, in a field with `specification`."""
    bits = words.astype(f"u{dtype.itemsize}")
    values: NDArray[Any]
    if dtype is bool_:
        values = bits != 0
    elif dtype is bf16:  # NumPy itself lacks the type
        values = (bits.astype(np.uint32) << 16).view(np.float32)
    else:
        values = bits.view(dtype.dtype)
    if not is_float(dtype) or chooses_digits(specification):
        plain: list[Any] = values.tolist()
        return plain
    return (as_printed(value, dtype) for value in values.tolist())


def write(text: str) -> None:
    """Writes to the current `sys.stdout`, and flushes it.

    The caller is some wait for work, whose own result or error matters more than the text. So no
    `Exception` of the stream's gets out.
    """
    stream = sys.stdout
    if stream is None:
        return
    try:
        _write_escaped(stream, text)
        if hasattr(stream, "flush"):  # `print` itself needs only `write`
            stream.flush()
    except (OSError, ValueError):  # the stream is closed, or its reader has gone
        pass
    except Exception as error:
        with contextlib.suppress(Exception):
            sys.stderr.write(f"ferrule: sys.stdout refused what a kernel printed: {error!a}\n")


def _write_escaped(stream: TextIO, text: str) -> None:
    """Writes the text in one call, with an escape for each character that the stream lacks."""
    try:
        stream.write(text)
    except UnicodeEncodeError:
        encoding = getattr(stream, "encoding", None) or "ascii"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
