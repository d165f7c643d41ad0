"""Lowers a trace for one call's sizes, and follows what each storage holds meanwhile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ferrule._dtypes import u8
from ferrule.torch._calls import copy_bytes
from ferrule.torch._graph import layouts
from ferrule.torch._graph.layouts import Layout
from ferrule.torch._graph.nodes import Argument, Call, Node, Unsupported, View, copy
from ferrule.torch._sizes import Sizes
from ferrule.torch._tracing import Operation, Storage, Traced, map_leaves


class Values:
    """If the arguments are `aliased`, a write to one of them may change any other."""

    def __init__(self, sizes: Sizes, aliased: bool) -> None:
        self._sizes, self._aliased = sizes, aliased
        self.nodes: dict[Storage, Node] = {}
        self.written: set[int] = set()  # the arguments' numbers
        self.effects: list[Node] = []  # the arguments' updates, and assertions
        self._arguments: list[Storage] = []
        self._misaligned: set[Storage] = set()

    def add_argument(self, number: int, traced: Traced, tensor: torch.Tensor) -> None:
        shape, strides, _ = self._sizes.of(traced)
        if tensor.shape != shape or not layouts.same_strides(shape, strides, tensor.stride()):
            raise Unsupported("a tensor whose strides are not those that PyTorch predicted")
        layout = layouts.dense([layouts.span(shape, strides)], traced.dtype)
        argument = Argument(number, tensor.data_ptr())
        if argument.address % traced.dtype.itemsize == 0 or not tensor.numel():
            self.nodes[traced.storage] = Node(layout, argument)
            self._arguments.append(traced.storage)
            return
        # Weights that are mapped from a file may start at any byte.
        raw = Node(layouts.dense([layout.shape[0] * traced.dtype.itemsize], u8), argument)
        aligned = Node(layout, Call(copy_bytes, {"source": raw.whole}, layout))
        self.nodes[traced.storage] = _named(aligned, "align")
        self._misaligned.add(traced.storage)

    def view(self, traced: Traced) -> View:
        view = View(self.nodes[traced.storage], *self._sizes.of(traced))
        extent = layouts.span(view.shape, view.strides)
        if extent and not 0 <= view.offset <= view.node.size - extent:
            raise Unsupported("aten.as_strided outside its tensor")
        return view

    def layout(self, traced: Traced) -> Layout:
        shape, strides, _ = self._sizes.of(traced)
        if not layouts.is_dense(shape, strides):
            raise Unsupported("a new tensor with gaps between its elements")
        return Layout(shape, strides, traced.dtype)

    def _operand(self, value: Any) -> Any:
        return self.view(value).resolved() if isinstance(value, Traced) else self._sizes(value)

    def lower(self, operation: Operation) -> None:
        try:
            self._lower(operation)
        except Unsupported as cause:
            raise Unsupported(f"{operation.name or 'a copy'} ({cause})") from None

    def _lower(self, operation: Operation) -> None:
        name, lower, args, kwargs, result, in_place = operation
        operands = map_leaves(self._operand, args)
        keywords = {key: self._operand(value) for key, value in kwargs.items()}
        if in_place:
            target = self.view(args[0])
            node = lower(target.node.layout, target, *operands[1:], **keywords)
            return self._overwrite(args[0].storage, _named(node, name))
        if result is None:  # an assertion
            return self.effects.append(_named(lower(None, *operands).node, name))
        views = lower(map_leaves(self.layout, result), *operands, **keywords)
        pairs = [(result, views)] if isinstance(result, Traced) else zip(result, views, strict=True)
        for traced, view in pairs:
            _named(view.node, name)
            layout = self.layout(traced)
            is_as_traced = view.is_whole and view.shape == layout.shape
            is_as_traced = is_as_traced and layouts.same_strides(
                view.shape, view.strides, layout.strides
            )
            self.nodes[traced.storage] = view.node if is_as_traced else copy(view, layout).node

    def _overwrite(self, storage: Storage, node: Node) -> None:
        if storage in self._misaligned or (self._aliased and self._misaligned):
            raise Unsupported("a write to a tensor whose address is no multiple of its item size")
        self.nodes[storage] = node
        if not isinstance(node.home.work, Argument) or node is node.home:
            return
        self.written.add(node.home.work.number)
        self.effects.append(node)
        for other in self._arguments if self._aliased else ():
            if other is not storage:
                old = self.nodes[other]
                old.expires = node.position
                self.nodes[other] = Node(old.layout, old.home.work)

    def results(self, traced_results: Sequence[Traced]) -> list[Node]:
        """A result that only copies another node takes that node's place, if no other has."""
        nodes = [self.nodes[traced.storage] for traced in traced_results]
        for number, node in enumerate(nodes):
            source = node.whole.resolved()
            is_same = source.is_whole and layouts.same_strides(
                source.shape, source.strides, node.layout.strides
            )
            if (
                is_same
                and source.node not in nodes
                and not isinstance(source.node.home.work, Argument)
            ):
                nodes[number] = source.node
        return nodes


def _named(node: Node, name: str) -> Node:
    if name and not node.names:
        node.names.append(name)
    return node
