"""Gathers and scatters. Every index is checked."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ferrule._dtypes import i32, i64
from ferrule.ir import Op
from ferrule.torch._graph.expressions import (
    ZERO,
    Expr,
    Scalar,
    cast,
    checked,
    coordinates,
    number,
    select,
)
from ferrule.torch._graph.layouts import Layout, Shape, dense
from ferrule.torch._graph.nodes import Node, Update, View, copy, loop, update
from ferrule.torch._lowerings.elementwise import full
from ferrule.torch._lowerings.movement import replaced, staged
from ferrule.torch._lowerings.table import lowers

_COMBINERS: dict[Any, Op | None] = {
    None: None,
    **dict.fromkeys(["add", "sum"], Op.ADD),
    **dict.fromkeys(["multiply", "prod"], Op.MUL),
    "amax": Op.MAX,
    "amin": Op.MIN,
}


class _Checks:
    """The indices of one element. Their check goes on its value, which a kernel cannot drop as it
    does a coordinate that makes no difference."""

    def __init__(self, op: str, *, wraps: bool = False) -> None:
        """If it `wraps`, a negative index counts from the end."""
        self._message, self._wraps = f"{op}: index out of range", wraps
        self._conditions: list[Expr] = []

    def coordinate(self, index: Expr, extent: int) -> Expr:
        index, limit = cast(index, i64), number(extent, i64)
        if self._wraps:
            index = select(index < 0, index + limit, index)
        self._conditions.append(is_inside := (index >= 0) & (index < limit))
        return select(is_inside, cast(index, i32), 0)

    def on(self, value: Expr) -> Expr:
        return checked(functools.reduce(operator.and_, self._conditions), value, self._message)


def _at_least_1d(view: View) -> View:
    return view if view.shape else view.broadcast((1,))


def _take(x: View, at: Sequence[Expr], dim: int, index: Expr, op: str) -> Expr:
    x, checks = _at_least_1d(x), _Checks(op)
    axis = dim % len(x.shape)
    return checks.on(x(*replaced(at, axis, checks.coordinate(index, x.shape[axis]))))


@lowers("embedding")
def embedding(out: Layout, table: View, ids: View, *_: Any) -> View:
    return loop(out, lambda *at: _take(table, [ZERO, at[-1]], 0, ids(*at[:-1]), "embedding"))


@lowers("index_select")
def index_select(out: Layout, x: View, dim: int, indices: View) -> View:
    return loop(
        out, lambda *at: _take(x, at, dim, indices(at[dim] if at else ZERO), "index_select")
    )


@lowers("gather")
def gather(out: Layout, x: View, dim: int, indices: View, **_: Any) -> View:
    return loop(out, lambda *at: _take(x, at, dim, indices(*at), "gather"))


class _Indexing:
    """`x[indices]` by NumPy's rules, where None stands for a whole axis."""

    def __init__(self, shape: Shape, indices: Sequence[View | None]) -> None:
        self._indices = {axis: view for axis, view in enumerate(indices) if view is not None}
        self._extents = shape
        axes = list(self._indices)
        picked = np.broadcast_shapes(*(view.shape for view in self._indices.values()))
        # The picked axes take the place of the indexed ones if those are adjacent, or else lead.
        first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        kept = [extent for axis, extent in enumerate(shape) if axis not in self._indices]
        self.shape = (*kept[:first], *picked, *kept[first:])
        self.picked = slice(first, first + len(picked))

    def source(self, at: Sequence[Expr], checks: _Checks) -> list[Expr]:
        """The coordinates in `x` of the result's element."""
        kept = iter([*at[: self.picked.start], *at[self.picked.stop :]])
        return [
            checks.coordinate(self._indices[axis](*at[self.picked]), extent)
            if axis in self._indices
            else next(kept)
            for axis, extent in enumerate(self._extents)
        ]


def _has_no_mask(x: Any, indices: Sequence[Any], *_: Any) -> bool:
    return all(i is None or i.dtype in (torch.int32, torch.int64) for i in indices)


@lowers("index.Tensor", "_unsafe_index.Tensor", when=_has_no_mask)
def index(out: Layout, x: View, indices: Sequence[View | None]) -> View:
    indexing, checks = _Indexing(x.shape, indices), _Checks("index", wraps=True)
    return loop(out, lambda *at: checks.on(x(*indexing.source(at, checks))))


def _staged_indices(indices: View) -> View:
    return copy(indices, dense(indices.shape, indices.dtype))


def _put(
    target: View, indices: Sequence[View | None], values: View, combine: Op | None, checks: _Checks
) -> Node:
    indexing = _Indexing(target.shape, [view and _staged_indices(view) for view in indices])
    at = coordinates(indexing.shape)
    place = indexing.source(at, checks)
    value = checks.on(staged(values, target)(*[ZERO] * len(values.shape), *at))
    return update(Update(target, at, place, value, combine, at[indexing.picked]))


@lowers("index_put_", "_index_put_impl_", when=_has_no_mask)
def index_put_(
    out: Layout, x: View, indices: Sequence[View | None], values: View, accumulate: bool, *_: Any
) -> Node:
    return _put(
        x, indices, values, Op.ADD if accumulate else None, _Checks("index_put", wraps=True)
    )


def _put_along(x: View, dim: int, indices: View, values: View, combine: Op | None, op: str) -> Node:
    x = _at_least_1d(x)
    return _put(
        x, [*[None] * (dim % len(x.shape)), _at_least_1d(indices)], values, combine, _Checks(op)
    )


@lowers("index_copy_")
def index_copy_(out: Layout, x: View, dim: int, indices: View, source: View) -> Node:
    return _put_along(x, dim, indices, source, None, "index_copy")


@lowers("index_add_", when=lambda *_, alpha: alpha == 1)
def index_add_(out: Layout, x: View, dim: int, indices: View, source: View, **_: Any) -> Node:
    return _put_along(x, dim, indices, source, Op.ADD, "index_add")


@lowers("scatter_")
def scatter_(
    out: Layout, x: View, dim: int, indices: View, source: View | Scalar, reduce: str | None = None
) -> Node:
    if not isinstance(source, View):
        source = full(dense((), x.dtype), source)
    x, indices = _at_least_1d(x), _at_least_1d(indices)
    if 0 in indices.shape:  # an empty index may be of any rank
        return x.node
    axis, at = dim % len(x.shape), coordinates(indices.shape)
    checks = _Checks("scatter")
    place = replaced(at, axis, checks.coordinate(_staged_indices(indices)(*at), x.shape[axis]))
    value = staged(source._replace(shape=indices.shape) if source.shape else source, x)(*at)
    return update(Update(x, at, place, checks.on(value), _COMBINERS[reduce], [at[axis]]))


@lowers("scatter_add_")
def scatter_add_(out: Layout, x: View, dim: int, indices: View, source: View) -> Node:
    return scatter_(out, x, dim, indices, source, "add")


@lowers("scatter_reduce_", when=lambda *args, include_self: include_self and args[4] in _COMBINERS)
def scatter_reduce_(
    out: Layout, x: View, dim: int, indices: View, source: View, reduce: str, **_: Any
) -> Node:
    return scatter_(out, x, dim, indices, source, reduce)
