"""Translates f-strings and `print`.

A kernel has no strings. Whatever is constant is formatted here, by Python. Each run-time number
becomes a field of an `ir.Print`, which the host formats after the kernel has run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule import ir
from ferrule._dtypes import is_float, u64
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule.errors import ProgramError
from ferrule.ir._formats import as_printed, check_format, check_specification, chooses_digits
from ferrule.ir._tiles.shapes import ONE_BY_ONE

_MAX_OPTIONAL = 4  # values in one `print` that may be None: each doubles the number of `Print`s

Conversion = Callable[[Any], str]  # `str`, `repr` or `ascii`


def joined(pieces: Iterable[str | v.Text], separator: str = "") -> str | v.Text:
    """`separator.join(pieces)`. It is a plain `str` unless a piece has a run-time value."""
    parts: list[str | v.Field] = []
    for piece in pieces:
        parts += (separator, *(piece.parts if isinstance(piece, v.Text) else (piece,)))
    strings = [part for part in parts[1:] if isinstance(part, str)]
    return v.Text(tuple(parts[1:])) if len(strings) < len(parts[1:]) else "".join(strings)


def formatted(
    value: Any, specification: str | v.Text = "", conversion: Conversion | None = None
) -> str | v.Text:
    """One replacement field of an f-string: `{value!conversion:specification}`."""
    if not isinstance(specification, str):
        raise ProgramError("a format specification must be constant; write its numbers out")
    if conversion or not specification or isinstance(value, v.Tile):
        value = _converted(value, conversion or str)
    if not specification:
        return joined([value])
    match v.known(value):
        case v.Vector(items):
            return _bracketed([formatted(item, specification) for item in items])
        case v.Scalar() as number:
            check_specification(specification, number.dtype)
            return _field(replace(number, present=None), specification)
        case v.Text():
            raise ProgramError(
                f"{specification!r} cannot format text that has run-time values; put it directly "
                f"after the number, with no !r or !s, as in f'{{x:{specification}}}'"
            )
        case constant if v.is_constant(constant):
            is_typed_float = isinstance(value, v.Scalar) and is_float(value.dtype)
            if is_typed_float and not chooses_digits(specification):
                constant = as_printed(constant, value.dtype)
            try:
                return format(constant, specification)
            except (TypeError, ValueError, OverflowError) as error:
                raise ProgramError(
                    f"{v.describe(constant)} cannot be formatted as {specification!r} ({error}); "
                    "use a specification that Python has for it"
                ) from None
    raise ProgramError(
        f"{v.describe(value)} cannot be formatted as {specification!r}; format each element"
    )


def _converted(value: Any, conversion: Conversion) -> str | v.Text:
    """`str(value)`, `repr(value)` or `ascii(value)`. A vector reads as a tuple."""
    match value:
        case v.Scalar(ir.Const() as constant, dtype, present=None) if not value.from_u64:
            if is_float(dtype):
                return str(as_printed(constant.value, dtype))
            return str(np.array(constant.value, dtype)[()])
        case v.Scalar():
            return _field(value, "")
        case v.Array(decl):
            raise ProgramError(
                f"the array {decl.name!r} cannot be printed whole; print its elements, or print "
                "the tensor after the dispatch"
            )
        case v.Tile():
            raise ProgramError(f"{v.describe(value)} cannot be printed whole; {ONE_BY_ONE}")
        case v.Text() if conversion is str:
            return value
        case v.Text():
            raise ProgramError("text that has run-time values cannot be quoted; print it by itself")
        case v.Vector(items):
            return _converted(items, conversion)
        case tuple() if type(value) in (tuple, v.Listed):
            inner = repr if conversion is str else conversion
            pieces = [_converted(item, inner) for item in value]
            return _bracketed(pieces, is_list=isinstance(value, v.Listed))
    return conversion(value)


def _field(number: v.Scalar, specification: str) -> v.Text:
    if number.from_u64:
        number = replace(v.cast(number, u64), present=number.present)
    return v.Text((v.Field(number, specification),))


def _bracketed(pieces: Sequence[str | v.Text], *, is_list: bool = False) -> str | v.Text:
    opening, closing = "[]" if is_list else ("(", ",)" if len(pieces) == 1 else ")")
    return joined([opening, joined(pieces, ", "), closing])


def translate_print(
    body: Body, *values: Any, sep: Any = " ", end: Any = "\n", file: Any = None, flush: Any = False
) -> None:
    """The handler of `print`. `flush` changes nothing: the text arrives when the work has ended."""
    if file is not None:
        raise ProgramError(
            "a kernel prints only to sys.stdout; drop file=, and wait for the work inside "
            "contextlib.redirect_stdout"
        )
    sep, end = " " if sep is None else sep, "\n" if end is None else end
    for name, given in ("sep", sep), ("end", end):
        if not isinstance(given, str):
            raise ProgramError(f"print's {name} must be a constant str, not {v.describe(given)}")
    text = joined([joined(map(formatted, values), sep), end])
    parts = [part for part in (text.parts if isinstance(text, v.Text) else (text,)) if part]
    if not parts:
        return
    if not (isinstance(parts[-1], str) and parts[-1].endswith("\n")):
        raise ProgramError(
            f"a kernel prints whole lines, since its threads print at once, and end={end!r} leaves "
            "this one open; drop end=, and give one print all of the line's values"
        )
    optional = sum(map(_may_be_none, parts))
    if optional > _MAX_OPTIONAL:
        raise ProgramError(
            f"print is given {optional} values that may be None, and the limit is "
            f"{_MAX_OPTIONAL}; use several prints"
        )
    _add_print(body, parts)


def _may_be_none(part: str | v.Field) -> bool:
    return isinstance(part, v.Field) and v.may_be_none(part.value)


def _add_print(body: Body, parts: Sequence[str | v.Field]) -> None:
    """Adds an `ir.Print`. If a value may be None, it adds a branch with one for each case."""
    for at, part in enumerate(parts):
        if isinstance(part, v.Field) and part.value.present:
            sides = []
            for case in v.Field(replace(part.value, present=None), ""), "None":
                with body.block() as side:
                    _add_print(body, [*parts[:at], case, *parts[at + 1 :]])
                sides.append(tuple(side))
            body.add(ir.If, part.value.present, *sides)
            return
    numbers = [part.value for part in parts if isinstance(part, v.Field)]
    text = "".join(map(_as_format, parts))
    check_format(text, [number.dtype for number in numbers])
    body.add(ir.Print, text, tuple(number.expr for number in numbers))


def _as_format(part: str | v.Field) -> str:
    if isinstance(part, str):
        return part.replace("{", "{{").replace("}", "}}")
    return f"{{:{part.specification}}}" if part.specification else "{}"
