"""The handlers of the mathematical functions, both `fr`'s and those of Python's `math`.

A function is either an operator of the IR, or is built here from other operators. A handler takes
the `Body` and the call's arguments, as in `calls`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ferrule import ir
from ferrule._dtypes import bool_, f32, i32, is_float, u32
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule._lang.operators import apply, select
from ferrule.ir import Op
from ferrule.ir._typing import FLOAT_FUNCTIONS

_INFINITY_BITS = 0x7F80_0000


def _operator(op: Op, body: Body, x: Any) -> Any:
    return apply(op, x)


def _float(x: Any) -> Any:
    return v.elementwise(lambda item: v.cast(item, f32), x)


def _ceil(body: Body, x: Any) -> Any:
    return apply(Op.NEG, apply(Op.FLOOR, apply(Op.NEG, _float(x))))


def _sigmoid(body: Body, x: Any) -> Any:
    """Takes the exponential of -|x|, which cannot overflow, so that both tails stay accurate."""

    def one(item: v.Scalar) -> Any:
        small = body.let(apply(Op.EXP, apply(Op.NEG, apply(Op.ABS, item))))
        numerator = select(apply(Op.LT, item, 0.0), small, 1.0)
        return apply(Op.DIV, numerator, apply(Op.ADD, small, 1.0))

    return v.elementwise(one, body.materialise(_float(x)))


def _against_infinity(comparison: Op, body: Body, x: Any) -> Any:
    """Compares |x| with infinity by their bits, since `fast_math` may assume finite floats."""

    def one(item: v.Scalar) -> Any:
        magnitude = apply(Op.AND, v.Scalar(ir.Bitcast(u32, item.expr), u32), 0x7FFF_FFFF)
        return apply(comparison, magnitude, _INFINITY_BITS)

    return v.elementwise(one, _float(x))


def _to_integer(exact: Callable[[float], int], body: Body, x: Any) -> Any:
    """`math.floor`, `math.ceil` or `math.trunc`. A float gives an i32, as with `int`."""

    def one(item: v.Scalar) -> v.Scalar:
        if not is_float(item.dtype):
            return v.cast(item, i32) if item.dtype is bool_ else item
        if item.choice and all(map(math.isfinite, item.choice.items)):
            return v.chosen(item, [exact(number) for number in item.choice.items])
        rounding = BY_NAME.get(exact.__name__)  # the cast itself truncates
        return v.cast(rounding(body, item) if rounding else item, i32)

    return v.elementwise(lambda item: one(v.scalar(item)), x)


def _logarithm(body: Body, x: Any, base: Any = None) -> Any:
    if base is None:
        return apply(Op.LOG, x)
    is_literal = isinstance(base, int | float) and base > 0
    return apply(Op.DIV, apply(Op.LOG2, x), math.log2(base) if is_literal else apply(Op.LOG2, base))


def _power(body: Body, x: Any, y: Any) -> Any:
    return apply(Op.POW, *body.materialise((_float(x), _float(y))))


# The handler of each of `fr`'s functions. Error messages list these names.
BY_NAME: dict[str, Callable[..., Any]] = {
    **{op.name.lower(): partial(_operator, op) for op in (*FLOAT_FUNCTIONS, Op.ISNAN)},
    "ceil": _ceil,
    "fma": lambda body, a, b, c: apply(Op.FMA, a, b, c),
    "isinf": partial(_against_infinity, Op.EQ),
    "sigmoid": _sigmoid,
}

# By the function of `math`. Which of them exist depends on the version of Python.
FROM_MATH: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): handler for name, handler in BY_NAME.items() if hasattr(math, name)},
    **{exact: partial(_to_integer, exact) for exact in (math.floor, math.ceil, math.trunc)},
    math.fabs: lambda body, x: apply(Op.ABS, _float(x)),
    math.isfinite: partial(_against_infinity, Op.LT),
    math.log: _logarithm,
    math.pow: _power,
}
