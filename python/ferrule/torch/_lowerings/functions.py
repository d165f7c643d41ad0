"""Functions of f32 that the kernel language lacks, in terms of those that it has."""

import math
from collections.abc import Sequence
from functools import partial

from ferrule._dtypes import f32, i32
from ferrule.ir import Op
from ferrule.torch._graph.expressions import Expr, Operand, apply, bitcast, constant, select

exp, log, sqrt, rsqrt = (partial(apply, op) for op in (Op.EXP, Op.LOG, Op.SQRT, Op.RSQRT))
floor, isnan = partial(apply, Op.FLOOR), partial(apply, Op.ISNAN)
minimum, maximum = partial(apply, Op.MIN), partial(apply, Op.MAX)
_SIGN = -(2**31)
_HUGE = 2.0**28  # from here on, x * x + 1 rounds to x * x


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients start with the constant term."""
    total = constant(coefficients[-1], f32)
    for coefficient in reversed(coefficients[:-1]):
        total = apply(Op.FMA, total, x, coefficient)
    return total


def signbit(x: Expr) -> Expr:
    return bitcast(x, i32) < 0


def copysign(magnitude: Expr, sign: Expr) -> Expr:
    return bitcast((bitcast(magnitude, i32) & ~_SIGN) | (bitcast(sign, i32) & _SIGN), f32)


def isinf(x: Expr) -> Expr:
    return abs(x).equals(math.inf)


def ceil(x: Expr) -> Expr:
    return -floor(-x)


def trunc(x: Expr) -> Expr:
    return copysign(floor(abs(x)), x)


def expm1(x: Expr) -> Expr:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 10)])
    return select(abs(x) < 0.5, series, exp(x) - 1)


def log1p(x: Expr) -> Expr:
    # The quotient undoes the rounding of 1 + x.
    rounded = 1 + x
    corrected = log(rounded) * (x / (rounded - 1))
    return select(rounded.equals(1) | rounded.equals(math.inf), x, corrected)


def sinh(x: Expr) -> Expr:
    grown = expm1(abs(x))
    return copysign(select(abs(x) < 20, (grown + grown / (grown + 1)) * 0.5, cosh(x)), x)


def cosh(x: Expr) -> Expr:
    root = exp(abs(x) * 0.5)  # exp(x) itself overflows before half of it does
    return (0.5 * root) * root + 0.5 / (root * root)


def asinh(x: Expr) -> Expr:
    size = abs(x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(select(size > _HUGE, log(size) + math.log(2), moderate), x)


def acosh(x: Expr) -> Expr:
    above = x - 1
    moderate = log1p(above + sqrt(above) * sqrt(x + 1))
    return select(x > _HUGE, log(x) + math.log(2), moderate)


def atanh(x: Expr) -> Expr:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def atan(x: Expr) -> Expr:
    # Turning by a multiple of pi / 4 leaves an angle within pi / 8, where the series is short.
    size = abs(x)
    is_steep, is_diagonal = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    turned = select(is_steep, -1 / size, select(is_diagonal, (size - 1) / (size + 1), size))
    turn = select(is_steep, math.pi / 2, select(is_diagonal, math.pi / 4, 0.0))
    series = _polynomial(turned * turned, [(-1) ** n / (2 * n + 1) for n in range(9)])
    return copysign(turn + turned * series, x)


def atan2(y: Expr, x: Expr) -> Expr:
    slope = select(y.equals(0) & x.equals(0), 0.0, select(isinf(y) & isinf(x), 1.0, abs(y / x)))
    angle = atan(slope)
    return copysign(select(signbit(x), math.pi - angle, angle), y)


def asin(x: Expr) -> Expr:
    return atan(x / sqrt((1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def gelu(x: Expr) -> Expr:
    return 0.5 * x * (1 + apply(Op.ERF, x * math.sqrt(0.5)))


def gelu_tanh(x: Expr) -> Expr:
    return 0.5 * x * (1 + apply(Op.TANH, math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


def clamp(x: Expr, least: Operand | None = None, most: Operand | None = None) -> Expr:
    x = x if least is None else maximum(x, least)
    return x if most is None else minimum(x, most)
