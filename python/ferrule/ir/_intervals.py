"""Interval analysis: the least and the greatest number that each integer value can hold.

Lowering gives the bounds of local ids and loop variables, and each arithmetic step derives its
result's bounds from its operands'. A bounds check is dropped if the greatest index is below the
least limit. That covers most accesses to shared and local arrays.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ferrule._dtypes import integer_range, is_integer
from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const


class Interval(NamedTuple):
    low: int
    high: int  # inclusive


# These are monotonic in each operand, so the result's extremes come from the operands' extremes.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


class Intervals:
    """The interval of each value. An unknown value, such as a variable, has its type's range.

    An interval holds only in the threads that execute the step that defines the value.
    """

    def __init__(self) -> None:
        self._known: dict[d.Operand, Interval] = {}

    def __getitem__(self, x: d.Operand) -> Interval:
        if isinstance(x, Const):
            return Interval(int(x.value), int(x.value))
        whole = integer_range(x.dtype)
        return self._known.get(x, Interval(whole.start, whole.stop - 1))

    def assume(self, value: d.Operand, low: int, high: int) -> None:
        """Records bounds, unless they overflow the type: the value may then have wrapped."""
        whole = integer_range(value.dtype)
        if whole.start <= low <= high < whole.stop:
            self._known[value] = Interval(low, high)

    def derive(self, step: d.Compute) -> None:
        """Records the interval of a step's result, if its operands' intervals give one."""
        operands = step.operands[1:] if step.op == "select" else step.operands
        if not all(is_integer(x.dtype) for x in (step.result, *operands)):
            return
        if interval := _result(step.op, [self[x] for x in operands]):
            self.assume(step.result, *interval)


def _result(op: str, operands: Sequence[Interval]) -> Interval | None:
    """Bounds on the result before any wrapping, or None if there is no rule."""
    a, b = operands[0], operands[-1]
    if op in ("copy", "convert", "select"):
        return Interval(min(a.low, b.low), max(a.high, b.high))
    if op in ("shl", "shr") and not 0 <= b.low <= b.high < 64:
        return None
    if op in _MONOTONIC:
        corners = list(itertools.starmap(_MONOTONIC[op], itertools.product(a, b)))
        return Interval(min(corners), max(corners))
    if op == "and" and (masks := [x.high for x in operands if x.low >= 0]):
        return Interval(0, min(masks))
    if a.low < 0 or b.low < 0:
        return None
    if op in ("or", "xor"):
        return Interval(0, (1 << max(a.high, b.high).bit_length()) - 1)
    if op in ("div", "rem") and b.low > 0:
        return Interval(0, a.high // b.low if op == "div" else min(a.high, b.high - 1))
    return None
