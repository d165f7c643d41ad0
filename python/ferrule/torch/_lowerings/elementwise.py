"""Elementwise ops, with PyTorch's broadcasting and type promotion."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ferrule._dtypes import DType, bool_, f32, i32, i64, is_float
from ferrule.ir import Op
from ferrule.torch._devices import DTYPES, TORCH_DTYPES
from ferrule.torch._graph.expressions import (
    ZERO,
    Expr,
    Scalar,
    apply,
    carrier,
    cast,
    checked,
    constant,
    number,
    rounded_to,
    select,
)
from ferrule.torch._graph.layouts import Layout, dense
from ferrule.torch._graph.nodes import Unsupported, View, following, loop, views_in
from ferrule.torch._lowerings import functions as fn
from ferrule.torch._lowerings.table import lowers

Argument = View | Scalar | None


def promoted(*arguments: View | Scalar) -> DType:
    """The type in which PyTorch compares the arguments."""
    stand_ins = [
        torch.empty([1] * len(x.shape), dtype=TORCH_DTYPES[x.dtype], device="meta")
        if isinstance(x, View)
        else x
        for x in arguments
    ]
    return DTYPES.get(torch.result_type(*stand_ins), f32)


def element(argument: View | Scalar, at: Sequence[Expr], dtype: DType) -> Expr:
    """An element of a tensor, or a number, converted to `dtype`. A bool comes as an i32."""
    if not isinstance(argument, View):
        value = number(argument, dtype)
    elif argument.dtype is dtype:
        value = argument(*at)
    else:
        value = rounded_to(argument(*at), dtype)
    return cast(value, i32) if dtype is bool_ else value


def pointwise(
    name: str,
    formula: Callable[..., Expr],
    out: Layout,
    *arguments: Argument,
    dtype: DType | None = None,
) -> View:
    """`formula` of the arguments, which are first converted to `dtype` or to the result's type."""

    def convert(argument: Argument, at: Sequence[Expr]) -> Expr | None:
        if argument is None:
            return None
        # In arithmetic on 16-bit floats, PyTorch keeps a lone number in 32 bits.
        is_lone = not isinstance(argument, View) or not argument.shape
        keeps_bits = dtype is None and is_lone and is_float(out.dtype)
        return element(argument, at, f32 if keeps_bits else dtype or out.dtype)

    broadcast = [x.broadcast(out.shape) if isinstance(x, View) else x for x in arguments]
    return loop(
        following(out, views_in(arguments)),
        lambda *at: formula(*(convert(argument, at) for argument in arguments)),
        name,
        broadcast,
    )


def _on_floats(function: Callable[[Expr], Expr], otherwise: Scalar | None = None) -> Any:
    """A function that leaves an integer as it is, or gives the constant `otherwise` for one."""
    return lambda x: (
        function(x) if x.dtype is f32 else x if otherwise is None else constant(otherwise, bool_)
    )


def _sign(x: Expr) -> Expr:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _nonzero(divisor: Expr) -> Expr:
    if divisor.dtype is f32:
        return divisor
    return checked(~divisor.equals(0), divisor, "ZeroDivisionError: an integer was divided by 0")


def _fmod(x: Expr, y: Expr) -> Expr:
    if x.dtype is f32:
        return fn.copysign(abs(x) % abs(y), x)
    floored = x % _nonzero(y)
    return select(~floored.equals(0) & apply(Op.XOR, x < 0, y < 0), floored - y, floored)


def _divide_truncating(x: Expr, y: Expr) -> Expr:
    return fn.trunc(x / y) if x.dtype is f32 else (x - _fmod(x, y)) // y


def _power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype is f32:
        return apply(Op.POW, base, exponent)
    # A negative power of an integer is 0, unless the base is 1 or -1, where only its parity counts.
    power = apply(Op.POW, base, select(exponent < 0, exponent & 1, exponent))
    return select((exponent < 0) & ~abs(base).equals(1), 0, power)


def _ignoring_nan(op: Op, x: Expr, y: Expr) -> Expr:
    return select(x.equals(x), select(y.equals(y), apply(op, x, y), x), y)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    return select(
        abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight)
    )


# Each computes in the type of its result.
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{
        op.name.lower(): partial(apply, op)
        for op in (
            *(Op.ABS, Op.NEG, Op.MUL, Op.EXP, Op.EXP2, Op.LOG, Op.LOG2, Op.SQRT, Op.RSQRT),
            *(Op.SIN, Op.COS, Op.TANH, Op.ERF),
        )
    },
    **{
        function.__name__: function
        for function in (
            *(fn.acos, fn.acosh, fn.asin, fn.asinh, fn.atan, fn.atanh, fn.cosh, fn.sinh),
            *(fn.expm1, fn.log1p, fn.sigmoid, fn.atan2, fn.copysign, fn.clamp),
        )
    },
    "bitwise_and": partial(apply, Op.AND),
    "bitwise_or": partial(apply, Op.OR),
    "bitwise_xor": partial(apply, Op.XOR),
    "bitwise_left_shift": partial(apply, Op.SHL),
    "bitwise_right_shift": partial(apply, Op.SHR),
    **dict.fromkeys(["maximum", "clamp_min"], fn.maximum),
    **dict.fromkeys(["minimum", "clamp_max"], fn.minimum),
    "ceil": _on_floats(fn.ceil),
    "floor": _on_floats(fn.floor),
    "round.default": _on_floats(partial(apply, Op.RINT)),
    "trunc": _on_floats(fn.trunc),
    "elu": lambda x, alpha, scale, rate: scale * select(x > 0, x, alpha * fn.expm1(x * rate)),
    "floor_divide": lambda x, y: x // _nonzero(y),
    "fmax": partial(_ignoring_nan, Op.MAX),
    "fmin": partial(_ignoring_nan, Op.MIN),
    "fmod": _fmod,
    "hardtanh": fn.clamp,
    "leaky_relu": lambda x, slope: select(x > 0, x, x * slope),
    "lerp": _lerp,
    "log10": lambda x: fn.log(x) * math.log10(math.e),
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: select(x < 0, 0, x),
    "remainder": lambda x, y: x % _nonzero(y),
    "sign": _sign,
    "silu": lambda x: x / (1 + fn.exp(-x)),
    "tan": lambda x: apply(Op.SIN, x) / apply(Op.COS, x),
}
# Each gives a bool, and computes in the type to which its arguments promote.
_PREDICATES: dict[str, Callable[..., Expr]] = {
    **{op.name.lower(): partial(apply, op) for op in (Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE)},
    "isinf": _on_floats(fn.isinf, False),
    "isnan": _on_floats(fn.isnan, False),
    "signbit": lambda x: fn.signbit(x) if x.dtype is f32 else x < 0,
}
_LOGICAL: dict[str, Callable[..., Expr]] = {
    "logical_and": partial(apply, Op.AND),
    "logical_or": partial(apply, Op.OR),
    "logical_xor": partial(apply, Op.XOR),
    "logical_not": lambda x: x.equals(0),
}


def _predicate(name: str, out: Layout, x: View, *others: View | Scalar) -> View:
    is_alike = all(isinstance(other, View) and other.dtype is x.dtype for other in others)
    dtype = x.dtype if is_alike else promoted(x, *others)
    return pointwise(name, _PREDICATES[name], out, x, *others, dtype=dtype)


for _name, _formula in _FORMULAS.items():
    lowers(_name)(partial(pointwise, _name, _formula))
for _name in _PREDICATES:
    lowers(_name)(partial(_predicate, _name))
for _name, _formula in _LOGICAL.items():
    lowers(_name)(partial(pointwise, _name, _formula, dtype=bool_))


@lowers("add")
def add(out: Layout, x: Argument, y: Argument, alpha: Scalar = 1) -> View:
    if alpha == 1:
        return pointwise("add", Expr.__add__, out, x, y)
    return pointwise("", lambda x, y, alpha: x + alpha * y, out, x, y, alpha)


@lowers("sub")
def sub(out: Layout, x: Argument, y: Argument, alpha: Scalar = 1) -> View:
    if alpha == 1:
        return pointwise("sub", Expr.__sub__, out, x, y)
    return add(out, x, y, -alpha)


@lowers("rsub")
def rsub(out: Layout, x: Argument, y: Argument, alpha: Scalar = 1) -> View:
    return sub(out, y, x, alpha)


@lowers("div")
def div(out: Layout, x: Argument, y: Argument, rounding_mode: str | None = None) -> View:
    formulas: dict[str | None, Callable[..., Expr]] = {
        None: Expr.__truediv__,
        "floor": _FORMULAS["floor_divide"],
        "trunc": lambda x, y: (
            fn.trunc(rounded_to(x / y, out.dtype)) if x.dtype is f32 else _divide_truncating(x, y)
        ),
    }
    return pointwise("div", formulas[rounding_mode], out, x, y)


_EASY_POWERS: dict[Scalar, Callable[[Expr], Expr]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: fn.sqrt,
    -0.5: fn.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers("pow")
def power(out: Layout, base: Argument, exponent: View | Scalar) -> View:
    if not isinstance(exponent, View) and exponent in _EASY_POWERS and is_float(out.dtype):
        return pointwise("square" if exponent == 2 else "", _EASY_POWERS[exponent], out, base)
    return pointwise("pow", _power, out, base, exponent, dtype=out.dtype)


@lowers("gelu")
def gelu(out: Layout, x: View, approximate: str = "none") -> View:
    formula = fn.gelu_tanh if approximate == "tanh" else fn.gelu
    return pointwise(formula.__name__, formula, out, x)


@lowers("bitwise_not")
def bitwise_not(out: Layout, x: View) -> View:
    formula = _LOGICAL["logical_not"] if out.dtype is bool_ else Expr.__invert__
    return pointwise("", formula, out, x)


@lowers("where.self")
def where(out: Layout, condition: View, then: View | Scalar, otherwise: View | Scalar) -> View:
    def body(*at: Expr) -> Expr:
        sides = (element(side, at, out.dtype) for side in (then, otherwise))
        return select(cast(condition(*at), bool_), *sides)

    return loop(out, body)


@lowers("masked_fill")
def masked_fill(out: Layout, x: View, mask: View, value: View | Scalar) -> View:
    return where(out, mask, value, x)


@lowers("_assert_async")
def assertion(out: None, condition: View, message: str = "an assertion failed") -> View:
    holds = cast(condition(*[ZERO] * len(condition.shape)), bool_)
    return loop(dense((), bool_), lambda: checked(holds, holds, message))


@lowers("full", "full_like", "fill", "new_full", "scalar_tensor")
def full(out: Layout, *arguments: Any) -> View:
    return loop(out, lambda *at: element(arguments[-1], at, out.dtype))


@lowers("zeros", "zeros_like", "zero", "new_zeros")
@lowers("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
def zeros(out: Layout, *_: Any) -> View:
    return loop(out, lambda *at: constant(0, carrier(out.dtype)))


@lowers("ones", "ones_like", "new_ones")
def ones(out: Layout, *_: Any) -> View:
    return loop(out, lambda *at: constant(1, carrier(out.dtype)))


@lowers("arange")
def arange(out: Layout, *bounds: Scalar) -> View:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not is_float(out.dtype) or start == int(start) and step == int(step):  # noqa: RUF021
        return loop(out, lambda i: number(start, i64) + number(step, i64) * cast(i, i64))
    return _line(out, start, step)


@lowers("linspace.default")
def linspace(out: Layout, start: Scalar, end: Scalar, steps: int) -> View:
    if not is_float(out.dtype):
        raise Unsupported("linspace of integers, which depends on how float64 rounds")
    return _line(out, start, (end - start) / max(steps - 1, 1))


def _line(out: Layout, start: float, step: float) -> View:
    """`start + i * step`, which PyTorch computes in float64. Here each number is two f32."""

    def halves(value: float) -> tuple[Expr, Expr]:
        high = number(value, f32)
        return high, number(value - high.detail, f32)

    def body(i: Expr) -> Expr:
        high, low = (
            apply(Op.FMA, cast(i, f32), *pair)
            for pair in zip(halves(step), halves(start), strict=True)
        )
        return high + low

    return loop(out, body)
