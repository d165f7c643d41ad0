"""Conditions on how many elements a buffer has, and the flat form in which they are evaluated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ferrule.ir._frozen import frozen

_MOST = 2**64 - 1


@frozen
class AtLeast:
    count: int


@frozen
class AtMost:
    count: int


@frozen
class Exactly:
    count: int


@frozen
class MultipleOf:
    """False if `divisor` is 0."""

    divisor: int


@frozen
class ModEquals:
    """False if `divisor` is 0."""

    divisor: int
    remainder: int


@frozen
class AffineRange:
    """`low <= scale * count + offset <= high`, without overflow."""

    scale: int
    offset: int
    low: int
    high: int


@frozen
class And:
    left: ShapePredicate
    right: ShapePredicate


@frozen
class Or:
    left: ShapePredicate
    right: ShapePredicate


@frozen
class Not:
    operand: ShapePredicate


ShapePredicate: TypeAlias = (
    AtLeast | AtMost | Exactly | MultipleOf | ModEquals | AffineRange | And | Or | Not
)


class Test(NamedTuple):
    """Goes to test `if_true` if `low <= count % modulus <= high`; modulus 0 leaves `count` whole.

    A list of tests accepts by going to its own length, and rejects by going past it. The core runs
    this form at each dispatch.
    """

    modulus: int
    low: int
    high: int
    if_true: int
    if_false: int


def flatten(predicate: ShapePredicate | None) -> tuple[Test, ...]:
    # Built last test first, so that both targets are known. They count from the end until then.
    backwards: list[Test] = []

    def place(part: ShapePredicate, if_true: int, if_false: int) -> int:
        match part:
            case And(left, right):
                return place(left, place(right, if_true, if_false), if_false)
            case Or(left, right):
                return place(left, if_true, place(right, if_true, if_false))
            case Not(operand):
                return place(operand, if_false, if_true)
        modulus, low, high = _range(part)
        low, high = (max(low, 0), min(high, _MOST)) if max(low, 0) <= min(high, _MOST) else (1, 0)
        backwards.append(Test(modulus, low, high, if_true, if_false))
        return len(backwards)

    if predicate is not None:
        place(predicate, 0, -1)
    end = len(backwards)
    return tuple(
        t._replace(if_true=end - t.if_true, if_false=end - t.if_false) for t in reversed(backwards)
    )


def accepts(tests: Sequence[Test], count: int) -> bool:
    at = 0
    while at < len(tests):
        modulus, low, high, if_true, if_false = tests[at]
        at = if_true if low <= (count % modulus if modulus else count) <= high else if_false
    return at == len(tests)


def _range(leaf: ShapePredicate) -> tuple[int, int, int]:
    match leaf:
        case AtLeast(count):
            return 0, count, _MOST
        case AtMost(count):
            return 0, 0, count
        case Exactly(count):
            return 0, count, count
        case MultipleOf(divisor) if divisor:
            return divisor, 0, 0
        case ModEquals(divisor, remainder) if divisor:
            return divisor, remainder, remainder
        case AffineRange(0, offset, low, high) if low <= offset <= high:
            return 0, 0, _MOST
        case AffineRange(scale, offset, low, high) if scale:
            first, last = (low, high) if scale > 0 else (high, low)
            return 0, -((offset - first) // scale), (last - offset) // scale
    return 0, 1, 0
