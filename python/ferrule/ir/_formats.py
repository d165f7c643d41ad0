"""The text of a `Print`: checks its format, and chooses the digits of a float."""

import functools
import math
import re
import string
from collections.abc import Sequence

import numpy as np

from ferrule._dtypes import DType, bf16, bool_, is_float
from ferrule.errors import ProgramError

MAX_VALUES = 64
MAX_WIDTH = 999  # of a field's width or precision, so that a few values cannot make endless text
_EXPONENT_FROM = 1e16  # Python shows a float of this size with an exponent
_BF16_INFINITY = 0x7F80


def check_format(text: str, dtypes: Sequence[DType]) -> None:
    """Raises `ProgramError` unless `text` can format any values of these types."""
    if len(dtypes) > MAX_VALUES:
        raise ProgramError(
            f"print is given {len(dtypes)} values, and the limit is {MAX_VALUES}; print fewer"
        )
    try:
        fields = [part[1:] for part in string.Formatter().parse(text) if part[1] is not None]
    except ValueError as error:
        raise ProgramError(f"the format {text!r} is not valid: {error}; double a brace") from None
    if len(fields) != len(dtypes) or any(name or conversion for name, _, conversion in fields):
        raise ProgramError(
            f"the format {text!r} must have {len(dtypes)} fields, one for each value, "
            "and each like {} or {:.3f}"
        )
    for (_, specification, _), dtype in zip(fields, dtypes, strict=True):
        check_specification(specification or "", dtype)


def check_specification(specification: str, dtype: DType) -> None:
    """Raises `ProgramError` unless `format(value, specification)` works for any `dtype` value."""
    sample = 0.0 if is_float(dtype) else False if dtype is bool_ else 0
    fix = "one such as .3f, e or g" if is_float(dtype) else "one such as 5d, x or b"
    try:
        if any(int(number) > MAX_WIDTH for number in re.findall(r"\d+", specification)):
            raise ValueError(f"the limit of a width or a precision is {MAX_WIDTH}")
        if "{" in specification or specification.endswith("c"):  # "c" fails for some integers
            raise ValueError("kernels lack it")
        format(sample, specification)
    except ValueError as error:
        raise ProgramError(
            f"print cannot format {dtype} as {specification!r} ({error}); use {fix}"
        ) from None


def chooses_digits(specification: str) -> bool:
    """Whether a float's format specification has a precision or a presentation type."""
    return bool(re.search(r"(\.\d+[_,]?|[eEfFgGn%])\Z", specification))


def as_printed(value: float, dtype: DType) -> float:
    """The Python float whose `str` shows a value of `dtype`.

    Widened as it is, an f32 such as 0.1 would show digits that it does not have. So a value gets
    the fewest digits that identify it in its own type, except that a whole number stays exact.
    """
    if not math.isfinite(value) or (value % 1 == 0 and abs(value) < _EXPONENT_FROM):
        return value
    if dtype is bf16:  # NumPy itself lacks the type
        return math.copysign(_shortest_bf16(abs(value)), value)
    return float(str(dtype(value)))


@functools.lru_cache(maxsize=4096)
def _shortest_bf16(value: float) -> float:
    """The shortest decimal that rounds to this positive bf16."""

    def value_of(bits: int) -> float:
        return float(np.uint32(bits << 16).view(np.float32))

    bits = int(np.float32(value).view(np.uint32)) >> 16
    above = value_of(bits + 1) if bits + 1 < _BF16_INFINITY else 2.0**128
    low, high = (value_of(bits - 1) + value) / 2, (value + above) / 2
    # At a power of two the interval is lopsided, and its middle may round to a shorter decimal.
    decimals = (float(f"{x:.{n}e}") for n in range(4) for x in (value, (low + high) / 2))
    wins_ties = bits % 2 == 0
    return next(x for x in decimals if low < x < high or (wins_ties and x in (low, high)))
