"""Writes a tree as bytes and reads it back, without recursion and within the IR's limits.

A schema, made of `Integer`, `Text`, `Choice` and `Many`, gives the kind of each field. Integers are
little-endian, text and sequences start with a u32 length, and a choice starts with a one-byte tag.
So each value has one encoding, and two different trees never have the same bytes.
"""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ferrule.errors import ProgramError

MAX_NODES = 1 << 20
MAX_DEPTH = 200
MAX_BYTES = 64 << 20
_NO_TEXT = b"\xff" * 4


@dataclass(frozen=True)
class Integer:
    signed: bool = False  # 64 bits either way


@dataclass(frozen=True)
class Text:
    """UTF-8, with lone surrogates let through, since a Python string may hold them."""

    optional: bool = False  # whether None is allowed; it is written as the length 2**32 - 1


class Choice:
    """A tagged union of constants and records. A record is an instance of a class, with fields.

    Records are added after construction, so that a record's field can be the choice itself. `what`
    describes the choice in errors. With `nests`, each of its records counts towards `MAX_DEPTH`.
    `versions` has the version of the format that added a tag, unless that was the first.
    """

    def __init__(
        self, what: str, constants: Mapping[int, object] | None = None, *, nests: bool = False
    ) -> None:
        self.what, self.nests = what, nests
        self.constants = constants or {}
        self.records: dict[int, Record] = {}
        self.versions: dict[int, int] = {}
        self._constant_tags = {id(constant): tag for tag, constant in self.constants.items()}
        self._record_tags: dict[type, int] = {}

    def add(self, tag: int, cls: type, /, **fields: Kind) -> None:
        self.records[tag], self._record_tags[cls] = Record(cls, fields), tag

    def or_none(self) -> Choice:
        """The same records, and None as tag 0."""
        optional = Choice(f"None or {self.what}", {0: None}, nests=self.nests)
        optional.records, optional.versions = self.records, self.versions
        optional._record_tags = self._record_tags
        return optional

    def tag_of(self, value: object) -> int | None:
        return self._record_tags.get(type(value), self._constant_tags.get(id(value)))


class Record(NamedTuple):
    cls: type
    fields: Mapping[str, Kind]


@dataclass(frozen=True)
class Many:
    """A tuple of items of one kind."""

    item: Kind
    length: int | None = None  # None allows any length


Kind: TypeAlias = Integer | Text | Choice | Many


class _Budget:
    """Enforces `MAX_NODES` and `MAX_DEPTH` during one read or write."""

    def __init__(self) -> None:
        self._nodes = 0

    def expect(self, count: int, item: Kind) -> None:
        """Refuses a sequence that would pass the limit, before any of its items is read."""
        self.spend(count)
        if not isinstance(item, Text):  # strings count now; records count as each one is reached
            self._nodes -= count

    def spend(self, nodes: int, depth: int = 0) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise ProgramError(
                f"the program has more than {MAX_NODES} nodes, which is the limit; split it"
            )
        if depth > MAX_DEPTH + 1:  # a top-level statement has depth 1, and is not nested
            raise ProgramError(
                f"the program nests more than {MAX_DEPTH} deep, which is the limit; flatten it"
            )


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise ProgramError(
            f"the program takes {nbytes} bytes or more on the wire; the limit is {MAX_BYTES}"
        )


def write(fields: Mapping[str, Kind], owner: object) -> tuple[int, bytes]:
    """Encodes these fields of `owner`. A value of the wrong kind raises `ProgramError`.

    Returns the oldest version of the format that has every tag used, and the bytes.
    """
    out, budget, version = bytearray(), _Budget(), 1
    stack: list[tuple[Kind, Any, int, object, str]] = []

    def push(fields: Mapping[str, Kind], owner: object, depth: int) -> None:
        for name, kind in reversed(fields.items()):  # type: ignore[call-overload]
            stack.append((kind, getattr(owner, name), depth, owner, name))

    push(fields, owner, 0)
    while stack:
        kind, value, depth, owner, name = stack.pop()
        if isinstance(kind, Choice) and (tag := kind.tag_of(value)) is not None:
            out.append(tag)
            if tag in kind.versions:
                version = max(version, kind.versions[tag])
            if record := kind.records.get(tag):
                budget.spend(1, depth + kind.nests)
                push(record.fields, value, depth + kind.nests)
        elif isinstance(kind, Text) and isinstance(value, str):
            text = value.encode("utf-8", "surrogatepass")
            check_size(len(out) + len(text))
            out += len(text).to_bytes(4, "little") + text
        elif isinstance(kind, Text) and kind.optional and value is None:
            out += _NO_TEXT
        elif (
            isinstance(kind, Integer)
            and type(value) is int
            and 0 <= value + (kind.signed << 63) < 1 << 64
        ):
            out += value.to_bytes(8, "little", signed=kind.signed)
        elif (
            isinstance(kind, Many)
            and isinstance(value, tuple)
            and kind.length in (None, len(value))
        ):
            budget.expect(len(value), kind.item)
            out += len(value).to_bytes(4, "little")
            stack += [(kind.item, item, depth, owner, name) for item in reversed(value)]
        else:
            field = f"{type(owner).__name__}.{name}"
            raise ProgramError(
                f"{field} holds {reprlib.repr(value)} where it needs {_describe(kind)}"
            )
    return version, bytes(out)


def _describe(kind: Kind) -> str:
    match kind:
        case Choice():
            return kind.what
        case Many(_, length):
            return f"a tuple of {length}" if length else "a tuple"
        case Integer(signed):
            return "an int from -2**63 to 2**63 - 1" if signed else "an int from 0 to 2**64 - 1"
    return "a str"


class _Open(NamedTuple):
    """A record or a sequence that `read` has begun and not finished."""

    build: Callable[..., Any] | None  # the record's class, or None for a sequence
    rest: Iterator[Kind]  # the kinds of the parts that are still to be read
    parts: list[Any]  # the values read so far
    depth: int


def read(fields: Mapping[str, Kind], data: bytes, at: int, version: int) -> tuple[Any, ...]:
    """Decodes the values of `fields`, which must take up exactly `data[at:]`."""

    def take(count: int) -> bytes:
        nonlocal at
        if (at := at + count) > len(data):
            raise ProgramError(
                f"the wire data ends early, after {len(data)} bytes; it is cut short or damaged"
            )
        return data[at - count : at]

    def damaged(problem: str) -> ProgramError:
        return ProgramError(f"the wire data is damaged before byte {at}: {problem}")

    stack, budget = [_Open(None, iter(fields.values()), [], 0)], _Budget()
    while True:
        build, rest, parts, depth = stack[-1]
        match kind := next(rest, None):
            case None:
                stack.pop()
                if not stack:
                    break
                stack[-1].parts.append(build(*parts) if build else tuple(parts))
            case Choice():
                if kind.versions.get(tag := take(1)[0], 1) > version:
                    raise damaged(f"tag {tag} is not {kind.what} in version {version}")
                if record := kind.records.get(tag):
                    budget.spend(1, depth + kind.nests)
                    stack.append(
                        _Open(record.cls, iter(record.fields.values()), [], depth + kind.nests)
                    )
                elif tag in kind.constants:
                    parts.append(kind.constants[tag])
                else:
                    raise damaged(f"tag {tag} is not {kind.what}")
            case Integer(signed):
                parts.append(int.from_bytes(take(8), "little", signed=signed))
            case Many(item, fixed):
                if fixed not in (None, length := int.from_bytes(take(4), "little")):
                    raise damaged(f"{length} items stand where {fixed} belong")
                budget.expect(length, item)
                stack.append(_Open(None, itertools.repeat(item, length), [], depth))
            case Text(optional):
                if (prefix := take(4)) == _NO_TEXT and optional:
                    parts.append(None)
                    continue
                try:
                    parts.append(
                        take(int.from_bytes(prefix, "little")).decode("utf-8", "surrogatepass")
                    )
                except UnicodeDecodeError:
                    raise damaged("a name is not UTF-8") from None
    if at < len(data):
        raise damaged(f"{len(data) - at} more bytes follow the program")
    return tuple(parts)
