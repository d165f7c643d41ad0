"""Helpers for the selftest's checks. They raise `Mismatch`, since `python -O` drops an `assert`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import ferrule as fr

# A check raises if the device gives a wrong result. It may return a note for the report.
Check = Callable[[fr.Device], str | None]


class Mismatch(Exception):
    """The device gave a wrong result."""


def expect(got: Any, wanted: ArrayLike, tolerance: float = 0.0) -> None:
    """Raises `Mismatch` unless `got` equals `wanted`. NaN equals NaN.

    `tolerance` is the error allowed, as a fraction of the largest finite magnitude in `wanted`.
    """
    seen, right = np.asarray(got), np.asarray(wanted)
    if tolerance:
        seen, right = seen.astype(np.float64), right.astype(np.float64)
    right = np.broadcast_to(right, seen.shape)
    same = (seen == right) | ((seen != seen) & (right != right))
    if tolerance:
        with np.errstate(invalid="ignore"):
            same |= np.abs(seen - right) <= tolerance * np.abs(right[np.isfinite(right)]).max()
    if not same.all():
        at = tuple(map(int, np.unravel_index(same.argmin(), same.shape)))
        raise Mismatch(
            f"{same.size - same.sum()} of {same.size} values are wrong; "
            f"the one at {at} is {seen[at]}, not {right[at]}"
        )


def expect_error(kind: type[Exception], call: Callable[[], object]) -> None:
    try:
        call()
    except kind:
        return
    raise Mismatch(f"{kind.__name__} was not raised")


def normal(*shape: int) -> NDArray[np.float32]:
    """Normally distributed values. The shape is the seed, so every run gets the same values."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
