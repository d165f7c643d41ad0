"""What the checks share. They raise for themselves, since `python -O` drops an `assert`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import ferrule as fr

# It raises if the device is wrong, and may return a note for the report.
Check = Callable[[fr.Device], str | None]


class Mismatch(Exception):
    pass


def expect(got: Any, wanted: ArrayLike, tolerance: float = 0.0) -> None:
    """`tolerance` is a share of the largest wanted value. NaN equals NaN."""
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
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
