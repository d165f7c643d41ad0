"""Moves the work around a product or a convolution into that op's own dispatch."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ferrule import ops
from ferrule._dtypes import DType, f32, is_float
from ferrule.ops._helpers import ACTIVATIONS
from ferrule.torch._graph import layouts
from ferrule.torch._graph.nodes import Call, Loop, Node, View, needed_by

# The options of each op, in the order in which it applies them.
_EPILOGUES = {
    ops.matmul: ("activation", "residual"),
    ops.conv: ("batch_norm", "shortcut", "activation"),
}
# With more rows a product normalises in a dispatch of its own, which its neighbours cannot share.
_MAX_NORMED_ROWS = 16


def absorb_into_calls(roots: Sequence[Node]) -> None:
    """Redefines nodes as calls that also do their work. The earlier calls are then unused."""
    nodes = needed_by(roots)
    readers = Counter([*roots, *(view.node for node in nodes for view in node.reads)])
    for node in nodes:
        if isinstance(node.work, Loop):
            for first, *rest in _orders(node.work):
                if readers[first.node] == 1 and _absorb(node, node.work, first, rest, readers):
                    break
        elif isinstance(node.work, Call) and node.work.op is ops.matmul:
            _absorb_norm(node, node.work)


def _orders(work: Loop) -> Iterable[Sequence[Any]]:
    """The arguments, in each order that starts with a tensor and gives the same value."""
    commutes = work.function in ("add", "mul")
    orders = [work.arguments, work.arguments[::-1]] if commutes else [work.arguments]
    return [order for order in orders if order and isinstance(order[0], View)]


def _lies_like(view: View, node: Node) -> bool:
    shape, strides, _ = node.layout
    return view.shape == shape and layouts.same_strides(shape, view.strides, strides)


def _movable_call(view: View, to: Node) -> Call | None:
    """The call whose whole result is `view`, if it can run in the place of `to`."""
    call = view.node.work
    if isinstance(call, Call) and view.is_whole and _lies_like(view, to):
        is_current = all(read.node.expires > to.position for read in view.node.reads)
        return call if is_current and view.dtype is to.layout.dtype else None
    return None


def _absorb(
    node: Node, work: Loop, view: View, rest: Sequence[Any], readers: Counter[Node]
) -> bool:
    call = _movable_call(view, node)
    if call is None:
        return False
    op, options = call.op, _epilogue(node, work, call, rest)
    sources = [view.node]
    if work.function == "mul" and isinstance(up := rest[0], View) and readers[up.node] == 1:
        op, options = ops.gated_matmul, _gating(call, _movable_call(up, node))
        sources.append(up.node)
    if not options:
        return False
    if op is ops.gated_matmul:
        node.redefine(Call(op, options, call.out))
    else:
        node.redefine(Call(op, call.arguments | options, call.out))
    node.names[:0] = [name for source in sources for name in source.names]
    return True


def _epilogue(node: Node, work: Loop, call: Call, rest: Sequence[Any]) -> dict[str, Any]:
    """The options with which `call` would also do `work`."""
    order = _EPILOGUES.get(call.op, ())
    is_as_called = node.layout.shape == call.out.shape and node.layout.strides == call.out.strides
    options: dict[str, Any] = {}
    if work.function in ACTIVATIONS:
        options = {"activation": work.function}
    elif work.function == "batch_norm" and is_as_called and rest[1] >= 0:
        options = {"batch_norm": rest[0], "eps": rest[1]}
    elif work.function == "add" and isinstance(term := rest[0], View) and _lies_like(term, node):
        name = "residual" if "residual" in order else "shortcut"
        as_called = View(term.node, call.out.shape, call.out.strides, term.offset)
        options = {name: as_called} if is_float(term.dtype) else {}
    step = next(iter(options), None)
    is_next = step in order and not any(
        later in call.arguments for later in order[order.index(step) :]
    )
    return options if is_next else {}


def _gating(gate: Call, up: Call | None) -> dict[str, Any]:
    """The arguments of the `gated_matmul` that is the product of the two, if there is one."""
    if up is None or gate.op is not ops.matmul or up.op is not ops.matmul:
        return {}
    shared = {name: value for name, value in gate.arguments.items() if value is not None}
    others = {name: value for name, value in up.arguments.items() if value is not None}
    weights, activation = (shared.pop("w"), others.pop("w")), shared.pop("activation", None)
    is_pair = shared == others and shared.keys() <= {"x", "norm", "eps"} and gate.out == up.out
    if not (activation and is_pair and weights[0].dtype is weights[1].dtype):
        return {}
    return shared | {"gate": weights[0], "up": weights[1], "activation": activation}


def _applied(view: object, function: str, dtype: DType) -> Sequence[Any]:
    """The arguments of `function`, if `view` is its whole result as it lies, but for broadcasting.

    Conversions are looked through. No type on the way may round more than `dtype` does.
    """
    while isinstance(view, View) and isinstance(work := view.node.work, Loop):
        own = view.node.whole
        if len(own.shape) != len(view.shape) or view.offset or view.dtype not in (f32, dtype):
            break
        pairs = zip(own.shape, view.shape, strict=True)
        if any(n not in (1, wanted) for n, wanted in pairs):
            break
        if not layouts.same_strides(view.shape, own.broadcast(view.shape).strides, view.strides):
            break
        if work.function == function:
            return work.arguments
        if work.function != "cast":
            break
        view = work.arguments[0].broadcast(view.shape)
    return ()


def _widened_from(view: View) -> View:
    (source,) = _applied(view, "cast", f32) or [view]
    return source if is_float(source.dtype) and source.shape == view.shape else view


def _rms_norm(view: View) -> Sequence[Any]:
    """The input, weight and eps of `x * rsqrt(mean(x ** 2) + eps) * weight`, if `view` is that."""
    applied = functools.partial(_applied, dtype=view.dtype)
    if found := applied(view, "rms_norm"):
        return found
    product = applied(view, "mul")
    for weight, normal in (product, product[::-1]) if product else ():
        factors = applied(normal, "mul")
        for x, scale in (factors, factors[::-1]) if factors else ():
            (total,) = applied(scale, "rsqrt") or [None]
            mean, eps = applied(total, "add") or [None, None]
            (squares,) = applied(mean, "row_mean") or [None]
            is_per_row = squares and mean.shape == (*squares.shape[:-1], 1)
            if is_per_row and applied(squares, "square") == [x] and isinstance(eps, float):
                return _widened_from(x), weight, eps
    return ()


def _absorb_norm(node: Node, call: Call) -> None:
    normed = call.arguments["x"]
    if math.prod(normed.shape[:-1]) > _MAX_NORMED_ROWS or not (found := _rms_norm(normed)):
        return
    x, weight, eps = found
    if not isinstance(weight, View) or not x.shape == weight.shape == normed.shape:
        return
    is_vector = all(
        n == 1 or not s for n, s in zip(weight.shape[:-1], weight.strides, strict=False)
    )
    is_current = all(v.node.expires > node.position and is_float(v.dtype) for v in (x, weight))
    if is_vector and is_current and 0 <= eps < 1:
        vector = weight.permuted(len(weight.shape) - 1)
        arguments = call.arguments | {"x": x, "norm": vector, "eps": eps}
        node.redefine(Call(call.op, arguments, call.out))
        node.names.insert(0, "rms_norm")
