"""Chooses the nodes to store, and computes every other node inside the kernels that read it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ferrule.ir import Op
from ferrule.torch._graph import layouts
from ferrule.torch._graph.expressions import Expr, Kind, axes_of, index, walk
from ferrule.torch._graph.nodes import Argument, Call, Loop, Node, Update, View

_COSTLY = frozenset({Op.EXP, Op.EXP2, Op.LOG, Op.LOG2, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.POW})
_MAX_LOADS = 24  # a kernel has 30 parameters
# A node that is computed late keeps its operands alive. These bound how many large ones.
_MAX_PINNED, _LARGE = 2, 2**18
_MAX_DEPTH = 24  # nodes inside nodes
_MAX_VALUES = 600  # which bounds a kernel's compile time


class Fused(NamedTuple):
    """One kernel. Here a LOAD has one operand, its index in the memory of the node `detail`."""

    axes: tuple[Expr, ...]
    address: Expr  # the index at which to store
    value: Expr
    combine: Op | None  # as in an `Update`, like the next two
    colliding: tuple[Expr, ...]
    scan: bool
    axes_under: dict[Expr, frozenset[Expr]]  # the axes on which each expression depends
    inlined: list[Node]

    def loaded(self) -> list[Node]:
        return [e.detail for e in walk(self.address, self.value) if e.kind is Kind.LOAD]


def fuse(nodes: Sequence[Node], kept: Iterable[Node]) -> dict[Node, Fused | Call]:
    """The work for each stored node, in the order of the program."""
    stored, needed = _worth_storing(nodes, kept), set(kept)
    steps: dict[Node, Fused | Call] = {}
    for node in reversed(nodes):  # a reader may yet find that it cannot compute an earlier node
        if node not in needed:
            continue
        if isinstance(node.work, Update):
            needed.add(node.work.target.node)
        if isinstance(node.work, Call):
            steps[node] = node.work
            needed.update(view.node for view in node.reads)
        elif isinstance(node.work, Loop | Update) and node.size:
            steps[node] = kernel = _Inliner(node, stored).kernel(node.work)
            needed.update(kernel.loaded())
    return dict(reversed(steps.items()))


def _worth_storing(nodes: Sequence[Node], kept: Iterable[Node]) -> set[Node]:
    stored = set(kept)
    reducing, costly = set[Node](), set[Node]()
    pinned: dict[Node, set[Node]] = {}  # the large temporaries that computing a node would load
    for node in nodes:
        if isinstance(node.work, Loop):
            kinds = {expression.kind for expression in walk(node.work.value)}
            alike = (view.node for view in node.reads if view.node.size == node.size)
            if Kind.REDUCE in kinds or (not reducing.isdisjoint(alike) and len(node.reads) == 1):
                reducing.add(node)
            elif not kinds.isdisjoint(_COSTLY):
                costly.add(node)
            pinned[node] = set[Node]().union(*(pinned[view.node] for view in node.reads))
            if len(pinned[node]) <= _MAX_PINNED:
                continue
        is_large = node.size >= _LARGE and not isinstance(node.home.work, Argument)
        pinned[node] = {node} if is_large else set()
        stored.add(node)
        if isinstance(node.work, Call):
            stored.update(view.node for view in node.reads)
        elif isinstance(node.work, Update):
            stored.add(node.work.target.node)
    kernels: defaultdict[Node, set[Node]] = defaultdict(set)  # those that would compute the node
    repeated = set()  # the nodes that some kernel would compute more than once
    for node in reversed(nodes):
        is_cheap = len(node.reads) <= 1 and node not in costly and node not in reducing
        if (len(kernels[node]) > 1 and not is_cheap) or (node in costly and node in repeated):
            stored.add(node)
        for view in node.reads:
            kernels[view.node] |= {node} if node in stored else kernels[node]
            if node.size > view.node.size or (node in repeated and node not in stored):
                repeated.add(view.node)
    return stored


class _MustStore(Exception):
    """The innermost node that is being inlined cannot be."""


class _Context(NamedTuple):
    bindings: dict[Expr, Expr]  # from a node's expressions, its axes at first, to the kernel's
    depth: int = 0
    guarded: bool = False  # an enclosing CHOOSE may skip this node
    partial: bool = False  # some of this node's elements may go unread


class _Inliner:
    """Builds one kernel. Equal expressions become one, so each is computed once."""

    def __init__(self, root: Node, stored: set[Node]) -> None:
        self._root, self._stored = root, stored
        self._unique: dict[Hashable, Expr] = {}
        self._serials: dict[Expr, int] = {}
        self._axes_under: dict[Expr, frozenset[Expr]] = {}
        self._inlined: dict[tuple[Node, tuple[Expr, ...]], Expr] = {}
        self._loads = len(root.reads)
        self._axes: tuple[Expr, ...] = ()
        self._row_axes: frozenset[Expr] | None = None  # those on which the reductions depend
        self._overwritten: tuple[Node, Expr] | None = None  # what a thread may load, then store

    def kernel(self, work: Loop | Update) -> Fused:
        self._axes = axes_of(work.coordinates)
        context = _Context({axis: self._new_axis(axis) for axis in self._axes})
        if isinstance(work, Loop):
            work = Update(self._root.whole, work.coordinates, work.coordinates, work.value)
        address = self._address(work.target, [self._value(i, context) for i in work.at])
        if work.at is work.coordinates:
            self._overwritten = work.target.node, address
        value = self._value(work.value, context)
        inlined = sorted({node for node, _ in self._inlined}, key=lambda node: node.position)
        colliding = axes_of(work.colliding) if work.combine else ()
        return Fused(
            self._axes,
            address,
            value,
            work.combine,
            colliding,
            work.scan,
            self._axes_under,
            inlined,
        )

    def _new_axis(self, axis: Expr) -> Expr:
        self._serials[axis], self._axes_under[axis] = len(self._serials), frozenset([axis])
        return axis

    def _intern(self, new: Expr, key: Hashable) -> Expr:
        known = self._unique.setdefault((new.kind, new.dtype, new.operands, key), new)
        if known is new:
            self._serials[new] = len(self._serials)
            under = frozenset[Expr]().union(*map(self._axes_under.__getitem__, new.operands))
            is_reduction = new.kind is Kind.REDUCE
            self._axes_under[new] = under.difference(new.operands[1:]) if is_reduction else under
        return known

    def _index(self, offset: int, terms: Iterable[tuple[Expr, int]]) -> Expr:
        new = index(offset, terms)
        if len(new.operands) > 1:
            pairs = zip(new.operands, new.detail[1], strict=True)
            new = index(new.detail[0], sorted(pairs, key=lambda pair: self._serials[pair[0]]))
        return self._intern(new, new.detail)

    def _address(self, view: View, at: Sequence[Expr]) -> Expr:
        return self._index(view.offset, zip(at, view.strides, strict=True))

    def _value(self, source: Expr, context: _Context) -> Expr:
        value = context.bindings.get(source)
        if value is None:
            value = context.bindings[source] = self._translate(source, context)
        return value

    def _translate(self, source: Expr, context: _Context) -> Expr:
        kind, key = source.kind, source.detail
        if kind is Kind.REDUCE:
            return self._reduction(source, context)
        if kind is Kind.CHOOSE:
            context = context._replace(guarded=True)
        elif kind is Kind.CHECK and context.partial:  # PyTorch would check every element
            raise _MustStore
        operands = tuple(self._value(operand, context) for operand in source.operands)
        if kind is Kind.INDEX:
            return self._index(key[0], zip(operands, key[1], strict=True))
        if kind is Kind.LOAD:
            return self._load(source, operands, context)
        if kind is Kind.CONSTANT:
            key = repr(key)
        elif kind is Kind.NUMBER:  # numbers that happen to be equal must not change the kernel
            key = source
        return self._intern(Expr(kind, source.dtype, operands, source.detail), key)

    def _reduction(self, source: Expr, context: _Context) -> Expr:
        body, *own_axes = source.operands
        axes = [self._new_axis(Expr(Kind.AXIS, a.dtype, (), a.detail)) for a in own_axes]
        context.bindings.update(zip(own_axes, axes, strict=True))
        operands = self._value(body, context), *axes
        value = self._intern(
            Expr(Kind.REDUCE, source.dtype, operands, source.detail), source.detail
        )
        rows = self._axes_under[value]
        if context.depth:
            # A row's threads reduce once, and then store all the elements that need the result.
            sharing = math.prod(axis.detail for axis in self._axes if axis not in rows)
            is_balanced = sharing <= 4 * math.prod(axis.detail for axis in axes)
            has_same_rows = rows.issubset(self._axes) and self._row_axes in (None, rows)
            if context.guarded or not is_balanced or not has_same_rows:
                raise _MustStore
        self._row_axes = rows
        return value

    def _load(self, source: Expr, at: Sequence[Expr], context: _Context) -> Expr:
        view: View = source.detail
        node = view.node
        if node not in self._stored:
            try:
                return self._inline(view, at, context)
            except _MustStore:
                self._stored.add(node)
        address = self._address(view, at)
        is_gone = node.expires <= self._root.position and (node, address) != self._overwritten
        if is_gone:
            raise _MustStore
        return self._intern(Expr(Kind.LOAD, source.dtype, (address,), node), node)

    def _inline(self, view: View, at: Sequence[Expr], context: _Context) -> Expr:
        node = view.node
        assert isinstance(node.work, Loop)
        (shape, strides, _), axes = node.layout, node.axes()
        if view.shape == shape and view.strides == strides:
            own = tuple(self._index(0, [(at[axis], 1)]) for axis in axes)
        else:
            sides = [(strides[axis], shape[axis]) for axis in axes]
            rows = layouts.in_coordinates(view.shape, view.strides, view.offset, sides)
            if rows is None:
                raise _MustStore
            own = tuple(self._index(row[0], zip(at, row[1:], strict=True)) for row in rows)
        if (node, own) not in self._inlined:
            loads = self._loads + len(node.reads) - 1
            if loads > _MAX_LOADS or context.depth > _MAX_DEPTH or len(self._unique) > _MAX_VALUES:
                raise _MustStore
            self._loads = max(loads, self._loads)
            bound = axes_of(node.work.coordinates[axis] for axis in axes)
            partial = context.partial or context.guarded or not _reaches_all(own, bound)
            inner = _Context(
                dict(zip(bound, own, strict=True)), context.depth + 1, context.guarded, partial
            )
            self._inlined[node, own] = self._value(node.work.value, inner)
        return self._inlined[node, own]


def _reaches_all(at: Sequence[Expr], axes: Sequence[Expr]) -> bool:
    """Whether the coordinates `at` certainly take every value of `axes`."""
    terms = [term for coordinate in at for term in coordinate.operands]
    return len(set(terms)) == len(terms) and all(
        all(term.kind is Kind.AXIS for term in coordinate.operands)
        and layouts.is_dense(
            extents := tuple(t.detail for t in coordinate.operands), coordinate.detail[1]
        )
        and math.prod(extents) == axis.detail
        for coordinate, axis in zip(at, axes, strict=True)
    )
