"""Copies, concatenation and padding."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ferrule._dtypes import i32
from ferrule.torch._graph.expressions import (
    Expr,
    Scalar,
    choose,
    coordinates,
    index,
    number,
    rounded_to,
    shifted,
)
from ferrule.torch._graph.layouts import Layout, dense
from ferrule.torch._graph.nodes import Argument, Node, Update, View, copy, following, loop, update
from ferrule.torch._lowerings import functions as fn
from ferrule.torch._lowerings.table import lowers

_MAX_BRANCHES = 4  # a concatenation of more tensors has a kernel for each


def replaced(at: Sequence[Expr], axis: int, coordinate: Expr) -> list[Expr]:
    return [*at[:axis], coordinate, *at[axis + 1 :]]


def within(coordinate: Expr, extent: int) -> Expr:
    return (coordinate >= 0) & (coordinate < number(extent, i32))


@lowers("clone", "_to_copy", "lift_fresh_copy")
def clone(out: Layout, x: View) -> View:
    return copy(x, out if x.dtype is out.dtype else following(out, [x]))


@lowers("copy_")
def copy_(out: Layout, target: View, source: View, *_: Any) -> Node:
    if target.is_whole and not isinstance(target.node.home.work, Argument):
        return copy(source, Layout(target.shape, target.strides, target.dtype)).node
    return _write(target, source)


def _write(target: View, source: View) -> Node:
    at = coordinates(target.shape)
    value = staged(source.broadcast(target.shape), target)
    return update(Update(target, at, at, value(*at)))


def staged(source: View, target: View) -> View:
    """A copy of an update's operand. It is stored only if the update overwrites what it reads."""
    return copy(source, dense(source.shape, target.dtype))


@lowers("cat")
def cat(out: Layout, tensors: Sequence[View], dim: int = 0) -> View:
    axis = dim % len(out.shape)
    parts = [part for part in tensors if math.prod(part.shape)]
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    if len(parts) == 1:
        return copy(parts[0], out)
    if not 0 < len(parts) <= _MAX_BRANCHES:
        node = Node(out, None)
        for part, start in zip(parts, starts, strict=False):
            node = _write(View(node, part.shape, out.strides, start * out.strides[axis]), part)
        return node.whole

    def body(*at: Expr) -> Expr:
        *earlier, value = (
            rounded_to(part(*replaced(at, axis, shifted(at[axis], -start))), out.dtype)
            for part, start in zip(parts, starts, strict=False)
        )
        for part, end in reversed(list(zip(earlier, starts[1:], strict=False))):
            value = choose([at[axis] < number(end, i32)], part, value)
        return value

    return loop(following(out, parts), body)


def _unpadded(at: Sequence[Expr], pad: Sequence[int]) -> dict[int, Expr]:
    """For each padded axis, the coordinate in the input. `pad` starts with the last axis."""
    axes = range(len(at) - 1, -1, -1)
    pairs = zip(axes, pad[::2], pad[1::2], strict=False)
    return {axis: shifted(at[axis], -before) for axis, before, after in pairs if before or after}


@lowers("constant_pad_nd")
def constant_pad(out: Layout, x: View, pad: Sequence[int], value: Scalar = 0) -> View:
    def body(*at: Expr) -> Expr:
        moved = _unpadded(at, pad)
        inside = (within(coordinate, x.shape[axis]) for axis, coordinate in moved.items())
        inner = x(*(moved.get(axis, coordinate) for axis, coordinate in enumerate(at)))
        return choose(inside, inner, number(value, out.dtype))

    return loop(following(out, [x]), body)


def _pad_from_inside(
    fold: Callable[[Expr, Expr], Expr], out: Layout, x: View, pad: Sequence[int]
) -> View:
    def body(*at: Expr) -> Expr:
        moved = _unpadded(at, pad)
        folded = {a: fold(moved[a], number(x.shape[a] - 1, i32)) for a in moved}
        return x(*(folded.get(axis, coordinate) for axis, coordinate in enumerate(at)))

    return loop(following(out, [x]), body)


lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(
    partial(_pad_from_inside, lambda i, last: last - abs(last - abs(i)))
)
lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")(
    partial(_pad_from_inside, lambda i, last: fn.clamp(i, 0, last))
)


@lowers("flip")
def flip(out: Layout, x: View, dims: Sequence[int]) -> View:
    axes = {dim % max(len(x.shape), 1) for dim in dims}

    def body(*at: Expr) -> Expr:
        pairs = enumerate(zip(x.shape, at, strict=True))
        return x(*(index(n - 1, [(i, -1)]) if axis in axes else i for axis, (n, i) in pairs))

    return loop(out, body)
