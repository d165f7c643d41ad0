"""Cuts Dynamo's graph, in its own order, into segments and the calls that stay with PyTorch."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from ferrule.torch._graph.nodes import Unsupported
from ferrule.torch._options import Options
from ferrule.torch._segment import Output, Segment
from ferrule.torch._sizes import SYMBOLIC, Sizes
from ferrule.torch._tracing import Tracer, tracing

_log = logging.getLogger("ferrule.torch")
# They change how later calls are traced, and leave nothing for a segment to do.
_MODE_SWITCHES = {
    torch._C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
}


def example(node: fx.Node) -> Any:
    """The fake value that Dynamo found."""
    return node.meta.get("example_value")


def tensors_of(nodes: Iterable[fx.Node]) -> list[torch.Tensor]:
    leaves = tree_leaves([example(node) for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_python_float(node: fx.Node) -> bool:
    """Dynamo passes a float that may change as a tensor, and takes it out again with `item`."""
    value, is_item = example(node), node.op == "call_method" and node.target == "item"
    is_known = isinstance(value, torch.SymFloat) and not free_unbacked_symbols(value)
    return bool(is_item and is_known and node.args[0].op == "placeholder")


def _output(tracer: Tracer, value: Any, dynamos: Any) -> Any:
    """`value` as a `Segment` returns it. Only Dynamo's own example of it has met autograd."""
    if isinstance(value, torch.Tensor):
        return Output(tracer.traced(value), value.device, dynamos.requires_grad)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [_output(tracer, *pair) for pair in zip(value, dynamos, strict=True)]
        return items if isinstance(value, list) else tuple(items)
    return value


class Partition:
    """Traces each call once. `left` then names what PyTorch must run.

    With `cuts_at_switches`, no segment holds a switch of autocast or of the gradient mode, so that
    PyTorch's calls see each switch in its place.
    """

    def __init__(self, module: fx.GraphModule, options: Options, cuts_at_switches: bool) -> None:
        tensors = tensors_of(module.graph.nodes)
        where = next((t.device for t in tensors if t.device.type != "cpu"), tensors[0].device)
        self._module, self._options, self._where = module, options, where
        self._fake_mode = tensors[0].fake_mode
        self.left: list[str] = []
        self.has_switches_inside, self.is_one_segment = False, True
        self._outer = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}  # in the outer graph
        self._values: dict[fx.Node, Any] = {}
        self._sources: dict[int, fx.Node] = {}  # by the id of a tensor that the outer graph has
        self._symbols: list[fx.Node] = []
        self._segments: list[Segment] = []
        self._run: list[fx.Node] = []
        self._tracer = Tracer(where)
        for node in module.graph.nodes:
            is_picked = node.target is operator.getitem and node.args[0] in self._copies
            is_picked = is_picked and isinstance(example(node.args[0]), tuple | list)
            if node.op in ("placeholder", "get_attr") or _is_python_float(node) or is_picked:
                self._keep(node)
            elif node.target is torch._C._log_api_usage_once:
                continue
            elif node.target in _MODE_SWITCHES:
                self._switch(node, cuts_at_switches)
            elif node.op == "output" or not self._trace(node):
                self.is_one_segment &= node.op == "output"
                self._cut()
                self._keep(node)

    def function(self) -> Callable[..., Any]:
        calls = [node for node in self._outer.nodes if node.op not in ("placeholder", "output")]
        if len(self._segments) == 1 and calls[0].target == self._segments[0].__call__:
            arguments = tuple(self._outer.find_nodes(op="placeholder"))
            (returned,) = self._outer.output_node().args
            if calls[0].args == arguments and list(returned) == calls[1:]:
                return self._segments[0]
        return fx.GraphModule(self._module, self._outer).forward  # type: ignore[no-any-return]

    def _keep(self, node: fx.Node) -> None:
        self._copies[node] = self._outer.node_copy(node, self._copies.__getitem__)
        value = self._values.setdefault(node, example(node))
        if isinstance(value, torch.Tensor):
            self._sources.setdefault(id(value), node)
        elif isinstance(value, SYMBOLIC) and (node.op == "placeholder" or _is_python_float(node)):
            self._symbols.append(node)

    def _evaluate(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def _switch(self, node: fx.Node, cuts: bool) -> None:
        self._values[node] = self._evaluate(node)
        if cuts:
            self._cut()
            self._keep(node)
        else:
            self._run.append(node)
            self.has_switches_inside = True

    def _trace(self, node: fx.Node) -> bool:
        """Adds the call to the open segment, if it can be compiled."""
        involved = [node, *node.all_input_nodes]
        has_tensors = bool(tensors_of(involved))
        if not has_tensors and example(node) is None:
            return False  # it has some effect, but is no work
        operations, inputs = self._tracer.trace.operations, self._tracer.trace.inputs
        counts = len(operations), len(inputs)
        try:
            if node.op == "call_module" or isinstance(node.target, torch._ops.HigherOrderOperator):
                raise Unsupported(_name(node))
            leaves = tree_leaves([example(other) for other in involved])
            sized = [x for x in leaves if isinstance(x, (torch.Tensor, *SYMBOLIC))]
            if free_unbacked_symbols(sized):
                raise Unsupported(f"{_name(node)}, with a size that depends on data")
            with tracing(self._tracer, self._fake_mode):
                value = self._evaluate(node)
            for leaf in tree_leaves([value, [self._values[n] for n in node.all_input_nodes]]):
                self._tracer.traced(leaf)
            fakes = (
                t for t, _ in inputs[counts[1] :] if isinstance(t, torch._subclasses.FakeTensor)
            )
            if any(id(tensor) not in self._sources for tensor in fakes):  # made out of our sight
                raise Unsupported(_name(node))
            writes = any(operation.in_place for operation in operations[counts[0] :])
            is_tracked = any(tensor.requires_grad for tensor in tensors_of(involved))
            if writes and is_tracked and torch.is_grad_enabled():
                raise Unsupported("a write that needs gradients")
        except Exception as cause:  # whatever cannot be traced, PyTorch can still run
            _log.debug("PyTorch runs %s", node.format_node(), exc_info=True)
            del operations[counts[0] :], inputs[counts[1] :]
            if has_tensors:
                reason = str(cause) if isinstance(cause, Unsupported) else _name(node)
                is_named = _name(node) in reason
                self.left.append(reason if is_named else f"{_name(node)} ({reason})")
            return False
        self._values[node] = value
        self._run.append(node)
        return True

    def _cut(self) -> None:
        """Ends the open segment."""
        run, tracer = self._run, self._tracer
        self._run, self._tracer = [], Tracer(self._where)
        inside = set(run)
        leaving = [node for node in run if not inside.issuperset(node.users)]
        if not tracer.trace.operations:  # PyTorch makes views as well as we could
            for node in run:
                self._keep(node)
            return
        given = {
            self._sources[id(t)]: traced
            for t, traced in tracer.trace.inputs
            if id(t) in self._sources
        }
        given |= {node: self._values[node] for node in self._symbols}
        arguments = [node for node in self._copies if node in given]
        constants = [(t, traced) for t, traced in tracer.trace.inputs if id(t) not in self._sources]
        values = [self._values[node] for node in leaving]
        segment = Segment(
            self._options,
            self._where,
            [*(given[node] for node in arguments), *(traced for _, traced in constants)],
            [tensor.to(self._where) for tensor, _ in constants],
            tracer.trace.operations,
            [_output(tracer, self._values[node], example(node)) for node in leaving],
            self._in_pytorch(arguments, run, leaving),
        )
        self._segments.append(segment)
        call = self._outer.call_function(segment.__call__, tuple(map(self._on_device, arguments)))
        for place, (node, value) in enumerate(zip(leaving, values, strict=True)):
            self._copies[node] = self._outer.call_function(operator.getitem, (call, place))
            if isinstance(value, torch.Tensor):
                self._sources.setdefault(id(value), node)

    def _on_device(self, node: fx.Node) -> fx.Node:
        """PyTorch lets a tensor of no axes stay on the CPU."""
        if getattr(self._values[node], "device", self._where) == self._where:
            return self._copies[node]
        return self._outer.call_method("to", (self._copies[node], self._where))

    def _in_pytorch(
        self, arguments: Sequence[fx.Node], run: Sequence[fx.Node], leaving: Sequence[fx.Node]
    ) -> Callable[..., Sequence[Any]]:
        # An argument stands for every node that has its value.
        places = {id(self._values[node]): place for place, node in enumerate(arguments)}
        outside = {other for node in run for other in node.all_input_nodes}.difference(run)
        known = {node: (places.get(id(self._values[node])), self._values[node]) for node in outside}
        module, symbols = self._module, [self._values[node] for node in arguments]

        def function(*args: Any) -> Sequence[Any]:
            sizes, interpreter = Sizes(symbols, args), fx.Interpreter(module)
            for node, (place, value) in known.items():
                interpreter.env[node] = sizes(value) if place is None else args[place]
            for node in run:
                interpreter.env[node] = interpreter.run_node(node)
            return [interpreter.env[node] for node in leaving]

        return function
