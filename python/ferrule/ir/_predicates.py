"""Shape predicates: conditions on how many elements a buffer has.

Users write a predicate as a tree. `flatten` turns the tree into a list of range tests with jumps,
which the core can run at each dispatch without recursion.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ferrule.ir._frozen import frozen

_MAX_COUNT = 2**64 - 1


@frozen
class AtLeast:
    """A shape predicate: the buffer has `count` elements or more.

    Attributes:
        count: The smallest size that is accepted.
    """

    count: int


@frozen
class AtMost:
    """A shape predicate: the buffer has `count` elements or fewer.

    Attributes:
        count: The largest size that is accepted.
    """

    count: int


@frozen
class Exactly:
    """A shape predicate: the buffer has exactly `count` elements.

    Attributes:
        count: The only size that is accepted.
    """

    count: int


@frozen
class MultipleOf:
    """A shape predicate: the number of elements is a multiple of `divisor`.

    Attributes:
        divisor: If this is 0, no size is accepted.
    """

    divisor: int


@frozen
class ModEquals:
    """A shape predicate: `n % divisor == remainder`, for a buffer of `n` elements.

    Attributes:
        divisor: If this is 0, no size is accepted.
        remainder: What the division must leave.
    """

    divisor: int
    remainder: int


@frozen
class AffineRange:
    """A shape predicate: `low <= scale * n + offset <= high`, for a buffer of `n` elements.

    The arithmetic is exact, and never overflows. Any of the four fields may be negative.

    Attributes:
        scale: The factor of `n`.
        offset: What is added to the product.
        low: The smallest result that is accepted.
        high: The largest result that is accepted.
    """

    scale: int
    offset: int
    low: int
    high: int


@frozen
class And:
    """A shape predicate that holds if both of two others do.

    Attributes:
        left, right: The two predicates.
    """

    left: ShapePredicate
    right: ShapePredicate


@frozen
class Or:
    """A shape predicate that holds if at least one of two others does.

    Attributes:
        left, right: The two predicates.
    """

    left: ShapePredicate
    right: ShapePredicate


@frozen
class Not:
    """A shape predicate that holds if another does not.

    Attributes:
        operand: The predicate to negate.
    """

    operand: ShapePredicate


ShapePredicate: TypeAlias = (
    AtLeast | AtMost | Exactly | MultipleOf | ModEquals | AffineRange | And | Or | Not
)


class Test(NamedTuple):
    """One step of a flattened predicate: `low <= count % modulus <= high`.

    A modulus of 0 tests `count` itself. `if_true` and `if_false` are the positions in the list of
    the test to run next. A jump to `len(tests)` accepts the count, and a jump past that rejects it.
    """

    modulus: int
    low: int
    high: int
    if_true: int
    if_false: int


def flatten(predicate: ShapePredicate | None) -> tuple[Test, ...]:
    """The predicate as a list of tests. None gives an empty list, which accepts every count."""
    # The list is built from its end, so that a test's jump targets exist before the test does.
    # Meanwhile a target is a distance back from the end: 0 accepts, and -1 rejects.
    backwards: list[Test] = []

    def place(part: ShapePredicate, if_true: int, if_false: int) -> int:
        """Adds the tests of `part`, and returns the target that starts them."""
        match part:
            case And(left, right):
                return place(left, place(right, if_true, if_false), if_false)
            case Or(left, right):
                return place(left, if_true, place(right, if_true, if_false))
            case Not(operand):
                return place(operand, if_false, if_true)
        modulus, low, high = _range(part)
        low, high = max(low, 0), min(high, _MAX_COUNT)
        if low > high:
            low, high = 1, 0  # an empty range whose bounds fit the core's unsigned fields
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
    """The (modulus, low, high) of the test for a predicate other than `And`, `Or` and `Not`."""
    match leaf:
        case AtLeast(count):
            return 0, count, _MAX_COUNT
        case AtMost(count):
            return 0, 0, count
        case Exactly(count):
            return 0, count, count
        case MultipleOf(divisor) if divisor:
            return divisor, 0, 0
        case ModEquals(divisor, remainder) if divisor:
            return divisor, remainder, remainder
        case AffineRange(0, offset, low, high) if low <= offset <= high:
            return 0, 0, _MAX_COUNT
        case AffineRange(scale, offset, low, high) if scale:
            first, last = (low, high) if scale > 0 else (high, low)
            return 0, -((offset - first) // scale), (last - offset) // scale
    return 0, 1, 0
