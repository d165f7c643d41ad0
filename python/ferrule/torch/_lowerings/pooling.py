"""Pooling over the last one to three axes, as a reduction over each window."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from ferrule._dtypes import f32, i32
from ferrule.ir import Op
from ferrule.torch._graph.expressions import (
    Expr,
    cast,
    choose,
    coordinates,
    identity,
    index,
    number,
    reduce,
)
from ferrule.torch._graph.layouts import Layout, dense
from ferrule.torch._graph.nodes import View, following, loop
from ferrule.torch._lowerings import functions as fn
from ferrule.torch._lowerings.reductions import first_position
from ferrule.torch._lowerings.table import lowers

Sizes: TypeAlias = Sequence[int]


class _Side(NamedTuple):
    """A window along one axis."""

    start: Expr
    steps: int
    dilation: int = 1
    end: Expr | None = None  # None if every step lies inside the input


def _each(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _sliding(rank: int, x: View, out: Layout, at: Sequence[Expr], *settings: Sizes) -> list[_Side]:
    """The settings are the kernel's size, the stride, the padding and the dilation."""
    sizes, strides, paddings, dilations = (_each(given or settings[0], rank) for given in settings)
    sides = []
    for axis in range(-rank, 0):
        start = index(-paddings[axis], [(at[axis], strides[axis])])
        reach = (out.shape[axis] - 1) * strides[axis] + (sizes[axis] - 1) * dilations[axis]
        may_leave = paddings[axis] or reach >= x.shape[axis]
        end = number(x.shape[axis], i32) if may_leave else None
        sides.append(_Side(start, sizes[axis], dilations[axis], end))
    return sides


def _adaptive(rank: int, x: View, out: Layout, at: Sequence[Expr]) -> list[_Side]:
    sides = []
    for i, extent, count in zip(at[-rank:], x.shape[-rank:], out.shape[-rank:], strict=True):
        count = max(count, 1)
        if extent % count == 0:
            sides.append(_Side(index(0, [(i, extent // count)]), extent // count))
        else:
            start, end = (
                index(rounding, [(i, extent)]) // number(count, i32)
                for rounding in (0, extent + count - 1)
            )
            sides.append(_Side(start, extent // count + 2, 1, end))
    return sides


def _fold(
    op: Op,
    x: View,
    at: Sequence[Expr],
    sides: Sequence[_Side],
    term: Callable[[Expr, Sequence[Expr]], Expr] = lambda value, place: value,
) -> Expr:
    steps = coordinates(side.steps for side in sides)
    pairs = list(zip(sides, steps, strict=True))
    place = [index(0, [(side.start, 1), (step, side.dilation)]) for side, step in pairs]
    inside = [
        (i >= 0) & (i < s.end) for i, s in zip(place, sides, strict=True) if s.end is not None
    ]
    value = term(x(*at[: -len(sides)], *place), place)
    return reduce(op, steps, choose(inside, value, identity(op, value.dtype)))


def _maxima(
    rank: int, out: Sequence[Layout], x: View, window: Callable[[Sequence[Expr]], list[_Side]]
) -> list[View]:
    values = loop(following(out[0], [x]), lambda *at: _fold(Op.MAX, x, at, window(at)))

    def position(*at: Expr) -> Expr:
        def term(value: Expr, place: Sequence[Expr]) -> Expr:
            flat = index(0, zip(place, dense(x.shape[-rank:], i32).strides, strict=True))
            return first_position(values(*at), value, flat)

        return _fold(Op.MIN, x, at, window(at), term)

    return [values, loop(out[1], position)]


def _max_pool(rank: int, out: Sequence[Layout], x: View, *settings: Sizes) -> list[View]:
    return _maxima(rank, out, x, lambda at: _sliding(rank, x, out[0], at, *settings[:4]))


def _adaptive_max_pool(rank: int, out: Sequence[Layout], x: View, sizes: Sizes) -> list[View]:
    return _maxima(rank, out, x, lambda at: _adaptive(rank, x, out[0], at))


def _average_pool(
    rank: int,
    out: Layout,
    x: View,
    sizes: Sizes,
    strides: Sizes,
    paddings: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> View:
    def body(*at: Expr) -> Expr:
        sides = _sliding(rank, x, out, at, sizes, strides, paddings, [1])
        count = number(divisor or 1, i32)
        margins = _each(paddings if counts_padding else [0], rank)
        for side, extent, margin in zip(sides, x.shape[-rank:], margins, strict=True):
            if divisor is None:
                end = fn.minimum(side.start + number(side.steps, i32), number(extent + margin, i32))
                count *= end - fn.maximum(side.start, number(-margin, i32))
        return _fold(Op.ADD, x, at, sides) / cast(count, f32)

    return loop(following(out, [x]), body)


def _adaptive_average_pool(rank: int, out: Layout, x: View, sizes: Sizes) -> View:
    def body(*at: Expr) -> Expr:
        sides = _adaptive(rank, x, out, at)
        count = number(math.prod(side.steps for side in sides if side.end is None), i32)
        for side in sides:
            count = count if side.end is None else count * (side.end - side.start)
        return _fold(Op.ADD, x, at, sides) / cast(count, f32)

    return loop(following(out, [x]), body)


def _is_float(x: object, *_: object) -> bool:
    return bool(x.is_floating_point())  # type: ignore[attr-defined]


for _rank in 2, 3:  # PyTorch pools one axis as two
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    lowers(f"avg_pool{_rank}d", when=_is_float)(partial(_average_pool, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
