"""Nodes: the values of one call, each with the work that makes it.

A node's value never changes. Writing in place makes a new node, an `Update`, which takes over the
old node's memory. So the old node *expires* there, and no later kernel may load it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule._dtypes import DType
from ferrule.ir import Op
from ferrule.ops._checks import MAX_ELEMENTS
from ferrule.torch._graph import layouts
from ferrule.torch._graph.expressions import (
    ZERO,
    Expr,
    Kind,
    carrier,
    coordinates,
    rounded_to,
    walk,
)
from ferrule.torch._graph.layouts import Layout, Shape

_positions = itertools.count()


class Unsupported(Exception):
    """Work that PyTorch must do. The text names it, for the warning."""


@dataclass(eq=False)
class Argument:
    """The caller's tensor, as flat memory from its first element to its last."""

    number: int
    address: int  # in the call that is recorded; later ones have the same alignment


@dataclass(eq=False)
class Loop:
    """`value` at each of the `coordinates`. A reader may compute it in place of loading it."""

    coordinates: Sequence[Expr]
    value: Expr
    # For patterns: the function that this is, and its arguments, broadcast to the node's shape.
    function: str = ""
    arguments: Sequence[Any] = ()


@dataclass(eq=False)
class Update:
    """Writes `value` at the coordinates `at` of `target`, for each of the `coordinates`."""

    target: View
    coordinates: Sequence[Expr]
    at: Sequence[Expr]
    value: Expr
    combine: Op | None = None  # with the old element
    colliding: Sequence[Expr] = ()  # the coordinates along which `at` may repeat
    scan: bool = False  # `combine` is with the values so far along `colliding`


@dataclass(eq=False)
class Call:
    """One of `ferrule.ops`. Its arguments are keywords, with views in place of tensors."""

    op: Callable[..., None]
    arguments: dict[str, Any]
    out: Layout  # of the node's memory, as the op sees it


class Node:
    """A dense tensor. With no `work`, it is memory that updates will fill."""

    def __init__(self, layout: Layout, work: Argument | Loop | Update | Call | None) -> None:
        self.layout, self.size = layout, math.prod(layout.shape)
        if self.size > MAX_ELEMENTS:
            raise Unsupported(f"a tensor of {self.size} elements, above {MAX_ELEMENTS}")
        self.position = next(_positions)
        self.expires: float = math.inf
        self.home: Node = self  # the node whose memory this one has
        self.names: list[str] = []  # PyTorch's ops, for labels
        self.redefine(work)

    def redefine(self, work: Argument | Loop | Update | Call | None) -> None:
        self.work, self.reads = work, _reads_of(work)

    @property
    def whole(self) -> View:
        return View(self, self.layout.shape, self.layout.strides, 0)

    def axes(self) -> list[int]:
        """The axes that have several elements, slowest first."""
        shape, strides, _ = self.layout
        return [axis for axis in layouts.axis_order(strides) if shape[axis] > 1]


class View(NamedTuple):
    """Some elements of a node's memory."""

    node: Node
    shape: Shape
    strides: Shape
    offset: int

    @property
    def dtype(self) -> DType:
        return self.node.layout.dtype

    @property
    def is_whole(self) -> bool:
        """Whether the view has each of the node's elements once."""
        is_all = math.prod(self.shape) == self.node.size
        return is_all and layouts.is_dense(self.shape, self.strides)

    def __call__(self, *at: Expr) -> Expr:
        """The element at these coordinates, by the rules of broadcasting."""
        if 0 in self.shape:  # it is reached only under a false guard, or after a failed check
            return Expr(Kind.CONSTANT, carrier(self.dtype), detail=0)
        last = zip(self.shape, at[len(at) - len(self.shape) :], strict=True)
        own = tuple(ZERO if extent == 1 else coordinate for extent, coordinate in last)
        return Expr(Kind.LOAD, carrier(self.dtype), own, self)

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        kept = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        strides = (*[0] * (len(shape) - len(self.shape)), *kept)
        return View(self.node, shape, strides, self.offset)

    def permuted(self, *axes: int) -> View:
        shape, strides = (tuple(each[a] for a in axes) for each in (self.shape, self.strides))
        return View(self.node, shape, strides, self.offset)

    def resolved(self) -> View:
        """The same values with as few copies as possible between them and their first source."""
        view = self
        while (source := _copied_by(view.node)) and (mapped := _through(view, source)):
            view = mapped
        return view


def _copied_by(node: Node) -> View | None:
    if isinstance(node.work, Loop) and node.work.function == "copy" and node.size:
        source: View = node.work.arguments[0]
        return source if source.node.expires == math.inf else None
    return None


def _through(view: View, source: View) -> View | None:
    """`view` of a copy of `source`, as a view of the source's own node."""
    shape, strides, _ = view.node.layout
    axes: list[tuple[int, int]] = []
    steps: list[int] = []
    for axis in view.node.axes():
        extent = shape[axis]
        if steps and steps[-1] == source.strides[axis] * extent:  # the two are one in the source
            steps.pop()
            extent *= axes.pop()[1]
        axes.append((strides[axis], extent))
        steps.append(source.strides[axis])
    rows = layouts.in_coordinates(view.shape, view.strides, view.offset, axes)
    if rows is None:
        return None
    offset, *mapped = (
        sum(row[column] * step for row, step in zip(rows, steps, strict=True))
        for column in range(len(view.shape) + 1)
    )
    return View(source.node, view.shape, tuple(mapped), source.offset + offset)


def _reads_of(work: Argument | Loop | Update | Call | None) -> list[View]:
    if isinstance(work, Call):
        return list(views_in(work.arguments.values()))
    if isinstance(work, Loop | Update):
        roots = (work.value, *work.at) if isinstance(work, Update) else (work.value,)
        loads = [e.detail for e in walk(*roots) if e.kind is Kind.LOAD]
        return list(dict.fromkeys([work.target, *loads] if isinstance(work, Update) else loads))
    return []


def views_in(arguments: Iterable[Any]) -> Iterable[View]:
    for argument in arguments:
        if isinstance(argument, View):
            yield argument
        elif isinstance(argument, tuple):
            yield from views_in(argument)


def loop(
    layout: Layout, body: Callable[..., Expr], function: str = "", arguments: Sequence[Any] = ()
) -> View:
    """The tensor whose elements are `body(*coordinates)`."""
    at = coordinates(layout.shape)
    value = body(*at)
    if value.kind is not Kind.LOAD or value.detail.dtype is not layout.dtype:
        value = rounded_to(value, layout.dtype)
    return Node(layout, Loop(at, value, function, arguments)).whole


def copy(source: View, layout: Layout) -> View:
    """`source` in another layout or type."""
    source = source.broadcast(layout.shape)
    return loop(
        layout, source.__call__, "copy" if source.dtype is layout.dtype else "cast", [source]
    )


def update(work: Update) -> Node:
    old = work.target.node
    node = Node(old.layout, work)
    node.home, old.expires = old.home, node.position
    return node


def following(out: Layout, views: Iterable[View]) -> Layout:
    """`out`, with its axes in the order of the first operand that is like it, if that is dense.

    So the layout that a convolution chose reaches the next convolution.
    """
    for view in views:
        if len(view.shape) == len(out.shape) and view.shape[:2] == out.shape[:2]:
            if view.is_whole:
                return layouts.dense(out.shape, out.dtype, layouts.axis_order(view.strides))
            break
    return out


def needed_by(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they read, in the order of the program."""
    stack = list(roots)
    seen = set(stack)
    while stack:
        for view in stack.pop().reads:
            if view.node not in seen:
                seen.add(view.node)
                stack.append(view.node)
    return sorted(seen, key=lambda node: node.position)
