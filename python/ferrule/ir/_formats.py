"""Checks the text of a `Print`, which the host later gives to `str.format`."""

import re
import string
from collections.abc import Sequence

from ferrule._dtypes import DType, bool_, is_float
from ferrule.errors import ProgramError

MAX_VALUES = 64
MAX_WIDTH = 999  # of a field's width or precision, so that a few values cannot make endless text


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
