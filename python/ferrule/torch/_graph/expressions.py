"""Expressions: what one element of a tensor is, as a function of its coordinates.

An expression's type is one in which kernels compute: bool_, i32, i64 or f32. A narrower value is
carried in 32 bits, and `rounded_to` gives it the value that the narrower type would hold.
Expressions compare by identity, so the comparison for equal values is `equals`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

import torch

from ferrule._dtypes import DType, bool_, f32, i32, i64, integer_range, is_float
from ferrule.ir import Op
from ferrule.torch._devices import TORCH_DTYPES

Scalar: TypeAlias = bool | int | float


class Kind(Enum):
    """What an expression is, if it is not one of the IR's operators."""

    CONSTANT = auto()  # `detail` is compiled into the kernel
    NUMBER = auto()  # `detail` is an argument of the kernel, so another value compiles nothing
    AXIS = auto()  # counts from 0 up to `detail`; only an INDEX or a REDUCE refers to one
    INDEX = auto()  # `detail` is an offset, and a factor for each operand
    LOAD = auto()  # the element of the view `detail` whose coordinates are the operands
    CAST = auto()
    BITCAST = auto()
    CHOOSE = auto()  # as Op.SELECT, but evaluates only the chosen side, so it can guard a load
    CHECK = auto()  # the second operand if the first is true; otherwise the error `detail`
    REDUCE = auto()  # combines the first operand over the other operands, with the Op `detail`


class Expr:
    __slots__ = ("detail", "dtype", "kind", "operands")

    def __init__(
        self, kind: Kind | Op, dtype: DType, operands: tuple[Expr, ...] = (), detail: Any = None
    ) -> None:
        self.kind, self.dtype, self.operands, self.detail = kind, dtype, operands, detail

    def __add__(self, other: Operand) -> Expr:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply(Op.MUL, self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return apply(Op.FLOOR_DIV, self, other)

    def __mod__(self, other: Operand) -> Expr:
        return apply(Op.MOD, self, other)

    def __and__(self, other: Operand) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply(Op.OR, self, other)

    def __lt__(self, other: Operand) -> Expr:
        return apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply(Op.GT, self, other)

    def __ge__(self, other: Operand) -> Expr:
        return apply(Op.GE, self, other)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)

    def __invert__(self) -> Expr:
        return apply(Op.NOT, self)

    def __abs__(self) -> Expr:
        return apply(Op.ABS, self)

    def equals(self, other: Operand) -> Expr:
        return apply(Op.EQ, self, other)


Operand: TypeAlias = Expr | Scalar
_PREDICATES = frozenset({Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE, Op.ISNAN})


def carrier(dtype: DType) -> DType:
    """The type in which a value of `dtype` is computed."""
    return f32 if is_float(dtype) else dtype if dtype is i64 or dtype is bool_ else i32


def constant(value: Scalar, dtype: DType) -> Expr:
    return Expr(Kind.CONSTANT, dtype, detail=value)


def number(value: Scalar, dtype: DType) -> Expr:
    """A Python number as PyTorch converts it to `dtype`: a float rounds, and an integer wraps."""
    if is_float(dtype):
        value = torch.tensor(float(value), dtype=TORCH_DTYPES[dtype], device="cpu").item()
    elif dtype is bool_:
        value = bool(value)
    else:
        values = integer_range(dtype)
        value = (int(value) - values.start) % (values.stop - values.start) + values.start
    return Expr(Kind.NUMBER, carrier(dtype), detail=value)


def _alike(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtype = next((x.dtype for x in operands if isinstance(x, Expr)), f32)
    return tuple(x if isinstance(x, Expr) else constant(x, dtype) for x in operands)


def apply(op: Op, *operands: Operand) -> Expr:
    """A Python number among the operands is a constant of the others' type."""
    alike = _alike(operands)
    return Expr(op, bool_ if op in _PREDICATES else alike[0].dtype, alike)


def select(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    sides = _alike((then, otherwise))
    return Expr(Op.SELECT, sides[0].dtype, (condition, *sides))


def choose(conditions: Iterable[Expr], then: Expr, otherwise: Operand) -> Expr:
    """`then` where all the conditions hold. It is not evaluated elsewhere."""
    condition = all_of(conditions)
    if condition is None:
        return then
    return Expr(Kind.CHOOSE, then.dtype, (condition, *_alike((then, otherwise))))


def all_of(conditions: Iterable[Expr]) -> Expr | None:
    result = None
    for condition in conditions:
        result = condition if result is None else result & condition
    return result


def checked(condition: Expr, value: Expr, message: str) -> Expr:
    return Expr(Kind.CHECK, value.dtype, (condition, value), message)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Expr(Kind.CAST, dtype, (value,))


def bitcast(value: Expr, dtype: DType) -> Expr:
    return Expr(Kind.BITCAST, dtype, (value,))


def rounded_to(value: Expr, dtype: DType) -> Expr:
    """What a tensor of `dtype` would hold for `value`, in the carrier of that type."""
    wide = carrier(dtype)
    if wide is i32:  # a narrow integer wraps, where a direct cast of a float would saturate
        value = cast(value, i32)
    return cast(cast(value, dtype), wide)


ZERO = Expr(Kind.INDEX, i32, (), (0, ()))


def index(offset: int, terms: Iterable[tuple[Expr, int]] = ()) -> Expr:
    """`offset` plus each i32 term times its factor. Sums of sums stay flat."""
    factors: dict[Expr, int] = {}
    for term, factor in terms:
        if term.kind is Kind.INDEX:
            offset += factor * term.detail[0]
            for inner, inner_factor in zip(term.operands, term.detail[1], strict=True):
                factors[inner] = factors.get(inner, 0) + factor * inner_factor
        else:
            factors[term] = factors.get(term, 0) + factor
    if 0 in factors.values():
        factors = {term: factor for term, factor in factors.items() if factor}
    return Expr(Kind.INDEX, i32, tuple(factors), (offset, tuple(factors.values())))


def shifted(coordinate: Expr, by: int) -> Expr:
    return index(by, [(coordinate, 1)])


def coordinates(shape: Iterable[int]) -> list[Expr]:
    """A new axis for each extent. An extent of 1 needs none, and its coordinate is 0."""
    return [
        ZERO if n == 1 else Expr(Kind.INDEX, i32, (Expr(Kind.AXIS, i32, (), n),), (0, (1,)))
        for n in shape
    ]


def axes_of(new_coordinates: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(axis for coordinate in new_coordinates for axis in coordinate.operands)


def identity(op: Op, dtype: DType) -> Scalar:
    """The value with which a reduction by `op` starts."""
    if op in (Op.ADD, Op.MUL):
        return int(op is Op.MUL)
    largest = math.inf if dtype is f32 else 2 ** (8 * dtype.itemsize - 1) - 1
    return largest if op is Op.MIN else -largest - 1


def reduce(op: Op, over: Iterable[Expr], value: Expr) -> Expr:
    """Combines `value` by ADD, MUL, MIN or MAX over some coordinates that `coordinates` made."""
    axes = axes_of(over)
    if any(axis.detail == 0 for axis in axes):
        return constant(identity(op, value.dtype), value.dtype)
    return Expr(Kind.REDUCE, value.dtype, (value, *axes), op) if axes else value


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each expression under the roots, once."""
    seen, stack = set(roots), list(dict.fromkeys(roots))
    while stack:
        yield (expression := stack.pop())
        for operand in expression.operands:
            if operand not in seen:
                seen.add(operand)
                stack.append(operand)
