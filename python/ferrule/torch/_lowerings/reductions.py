"""Reductions, softmax, norms and cumulative sums."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from ferrule._dtypes import DType, bool_, f32, i32
from ferrule.ir import Op
from ferrule.torch._graph.expressions import (
    Expr,
    carrier,
    choose,
    coordinates,
    identity,
    index,
    number,
    reduce,
    select,
)
from ferrule.torch._graph.layouts import Layout, dense
from ferrule.torch._graph.nodes import Node, Update, View, following, loop, update
from ferrule.torch._lowerings import functions as fn
from ferrule.torch._lowerings.elementwise import element, zeros
from ferrule.torch._lowerings.table import lowers

Dims: TypeAlias = Sequence[int] | int | None
# A longer reduction takes two kernels, so that many workgroups share it and sums stay accurate.
_LONGEST_IN_ONE_KERNEL = 2**14


class _Rows:
    """A tensor as rows along some axes. `at` has the coordinates of the other axes."""

    def __init__(self, x: View, dims: Dims, dtype: DType | None = None) -> None:
        rank = len(x.shape)
        listed = [dims] if isinstance(dims, int) else dims or range(rank)
        self.x, self.dtype = x, dtype or x.dtype
        self.axes = sorted({dim % rank for dim in listed}) if rank else []
        self.extents = [x.shape[axis] for axis in self.axes]
        self.length = math.prod(self.extents)
        self.kept = [n for axis, n in enumerate(x.shape) if axis not in self.axes]

    def others(self, at: Sequence[Expr]) -> Sequence[Expr]:
        """Drops the reduced axes from a result's coordinates, if it has them."""
        if len(at) < len(self.x.shape):
            return at
        return [coordinate for axis, coordinate in enumerate(at) if axis not in self.axes]

    def element(self, at: Sequence[Expr], along: Sequence[Expr]) -> Expr:
        kept, reduced = iter(at), iter(along)
        axes = range(len(self.x.shape))
        merged = [next(reduced if axis in self.axes else kept) for axis in axes]
        return element(self.x, merged, self.dtype)

    def fold(self, op: Op, at: Sequence[Expr], term: Callable[[Expr], Expr] | None = None) -> Expr:
        along = coordinates(self.extents)
        value = self.element(at, along)
        return reduce(op, along, term(value) if term else value)

    def mean(self, at: Sequence[Expr], term: Callable[[Expr], Expr] | None = None) -> Expr:
        return self.fold(Op.ADD, at, term) / number(self.length, f32)

    def folded(self, op: Op, term: Callable[..., Expr] | None = None) -> Callable[..., Expr]:
        """A function from the other axes' coordinates to the fold of `term(element, *those)`."""
        if self.length <= _LONGEST_IN_ONE_KERNEL:
            return lambda *at: self.fold(op, at, term and (lambda value: term(value, *at)))
        longest = self.extents.index(max(self.extents))
        extent = self.extents[longest]
        run = -(-extent // min(extent, math.isqrt(self.length)))

        def partial_fold(*coordinates_and_part: Expr) -> Expr:
            *at, part = coordinates_and_part
            over = coordinates(run if i == longest else n for i, n in enumerate(self.extents))
            along = list(over)
            along[longest] = index(0, [(part, run), (over[longest], 1)])
            value = self.element(at, along)
            value = term(value, *at) if term else value
            inside = along[longest] < number(extent, i32)
            return reduce(op, over, choose([inside], value, identity(op, value.dtype)))

        wide = i32 if self.dtype is bool_ else carrier(self.dtype)
        partials = loop(dense([*self.kept, -(-extent // run)], wide), partial_fold)
        return _Rows(partials, -1).folded(op)


def _reduction(op: Op, out: Layout, x: View, dims: Dims = None, *_: Any) -> View:
    rows = _Rows(x, dims, out.dtype)
    folded = rows.folded(op)
    return loop(out, lambda *at: folded(*rows.others(at)))


lowers("sum")(partial(_reduction, Op.ADD))
lowers("prod")(partial(_reduction, Op.MUL))
lowers("amax", "max.default")(partial(_reduction, Op.MAX))
lowers("amin", "min.default")(partial(_reduction, Op.MIN))


def _truth(op: Op, out: Layout, x: View, dims: Dims = None, *_: Any) -> View:
    if dims == []:  # unlike the other reductions, this then reduces nothing
        return loop(out, lambda *at: element(x, at, bool_))
    rows = _Rows(x, dims, bool_)
    folded = rows.folded(op)
    return loop(out, lambda *at: folded(*rows.others(at)) > 0)


lowers("any")(partial(_truth, Op.MAX))
lowers("all")(partial(_truth, Op.MIN))


@lowers("mean")
def mean(out: Layout, x: View, dims: Dims = None, *_: Any) -> View:
    rows = _Rows(x, dims, out.dtype)
    total = rows.folded(Op.ADD)
    name = "row_mean" if rows.axes == [len(x.shape) - 1] else ""
    return loop(out, lambda *at: total(*rows.others(at)) / number(rows.length, f32), name, [x])


def _per_row(rows: _Rows, dtype: DType, body: Callable[..., Expr]) -> View:
    return loop(dense(rows.kept, dtype), body)


def _moments(rows: _Rows, correction: float = 0) -> tuple[View, View]:
    """The mean and the variance of each row, in f32."""
    total = rows.folded(Op.ADD)
    means = _per_row(rows, f32, lambda *at: total(*at) / number(rows.length, f32))

    def squared_deviation(value: Expr, *at: Expr) -> Expr:
        deviation = value - means(*at)
        return deviation * deviation

    squares, count = rows.folded(Op.ADD, squared_deviation), max(rows.length - correction, 0)
    return means, _per_row(rows, f32, lambda *at: squares(*at) / number(count, f32))


@lowers("var_mean.correction")
def var_mean(
    out: Sequence[Layout], x: View, dims: Dims, correction: float | None, **_: Any
) -> list[View]:
    rows = _Rows(x, dims)
    means, variances = _moments(rows, 1 if correction is None else correction)
    return [
        loop(out[0], lambda *at: variances(*rows.others(at))),
        loop(out[1], lambda *at: means(*rows.others(at))),
    ]


@lowers("var.correction")
def var(out: Layout, x: View, dims: Dims, correction: float | None, **_: Any) -> View:
    return var_mean([out, out], x, dims, correction)[0]


def first_position(extreme: Expr, value: Expr, position: Expr) -> Expr:
    """`position` if `value` is the extreme, which NaN always is. MIN of these is the first."""
    is_it = value.equals(extreme) | fn.isnan(value) if value.dtype is f32 else value.equals(extreme)
    return select(is_it, position, identity(Op.MIN, i32))


def _extreme(op: Op, out: Sequence[Layout], x: View, dim: int | None = None, *_: Any) -> list[View]:
    rows = _Rows(x, dim)
    extremes = _per_row(rows, x.dtype, rows.folded(op))

    def position(*all_coordinates: Expr) -> Expr:
        at, along = rows.others(all_coordinates), coordinates(rows.extents)
        flat = index(0, zip(along, dense(rows.extents, i32).strides, strict=True))
        extreme = element(extremes, at, x.dtype)
        return reduce(Op.MIN, along, first_position(extreme, rows.element(at, along), flat))

    return [loop(out[0], lambda *at: extremes(*rows.others(at))), loop(out[1], position)]


lowers("max.dim")(partial(_extreme, Op.MAX))
lowers("min.dim")(partial(_extreme, Op.MIN))
lowers("argmax")(lambda out, *arguments: _extreme(Op.MAX, [out, out], *arguments)[1])
lowers("argmin")(lambda out, *arguments: _extreme(Op.MIN, [out, out], *arguments)[1])


def _softmax(logarithm: bool, out: Layout, x: View, dim: int, *_: Any) -> View:
    rows = _Rows(x, dim)

    def body(*at: Expr) -> Expr:
        peak = rows.fold(Op.MAX, rows.others(at))
        total = rows.fold(Op.ADD, rows.others(at), lambda value: fn.exp(value - peak))
        return x(*at) - peak - fn.log(total) if logarithm else fn.exp(x(*at) - peak) / total

    return loop(out, body)


lowers("_softmax")(partial(_softmax, False))
lowers("_log_softmax")(partial(_softmax, True))


def _scaled(value: Expr, at: Sequence[Expr], weight: View | None, bias: View | None) -> Expr:
    value = value if weight is None else value * weight(*at)
    return value if bias is None else value + bias(*at)


@lowers("layer_norm")
def layer_norm(
    out: Layout,
    x: View,
    shape: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
    *_: Any,
) -> View:
    rows = _Rows(x, range(-len(shape), 0))

    def body(*at: Expr) -> Expr:
        centre = rows.mean(rows.others(at))
        variance = rows.mean(rows.others(at), lambda value: (value - centre) * (value - centre))
        normal = (x(*at) - centre) * fn.rsqrt(variance + number(eps, f32))
        return _scaled(normal, at, weight, bias)

    return loop(out, body)


@lowers("rms_norm", when=lambda x, shape, weight, eps: eps is not None)
def rms_norm(out: Layout, x: View, shape: Sequence[int], weight: View | None, eps: float) -> View:
    rows = _Rows(x, range(-len(shape), 0))

    def body(*at: Expr) -> Expr:
        mean_square = rows.mean(rows.others(at), lambda value: value * value)
        return _scaled(x(*at) * fn.rsqrt(mean_square + number(eps, f32)), at, weight, None)

    if weight is None or len(shape) > 1:
        return loop(out, body)
    return loop(out, body, "rms_norm", [x, weight.broadcast(x.shape), eps])


@lowers("batch_norm", when=lambda x, *others: not others[4] or x.numel() == 0)  # not training
def batch_norm(
    out: Layout,
    x: View,
    weight: View | None,
    bias: View | None,
    mean: View,
    variance: View,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> View:
    if 0 in out.shape:
        return zeros(out)

    def body(*at: Expr) -> Expr:
        normal = (x(*at) - mean(at[1])) * fn.rsqrt(variance(at[1]) + number(eps, f32))
        return _scaled(normal, at[1:2], weight, bias)

    return loop(following(out, [x]), body, "batch_norm", [x, (mean, variance, weight, bias), eps])


def _scan(op: Op, out: Layout, x: View, dim: int) -> View:
    at, target = coordinates(out.shape), Node(out, None).whole
    along = [at[dim]] if at else []
    return update(Update(target, at, at, element(x, at, out.dtype), op, along, scan=True)).whole


lowers("cumsum")(partial(_scan, Op.ADD))
lowers("cumprod")(partial(_scan, Op.MUL))
