"""The function that `torch.compile` calls with each graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ferrule.torch._options import checked_options
from ferrule.torch._partition import Partition, tensors_of


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph for inference. This is what `torch.compile(backend="ferrule")` calls.

    Args:
        graph: A graph from Dynamo.
        example_inputs: Not used, since the graph's nodes carry their own fake values.
        options: `"device"` names the backend of ferrule's that runs the work, by default the
            tensors' own. `"precision"` is that of the products: by default "exact" for f32, and
            "fast" for 16 bits. `"fallback": False` forbids running any part in PyTorch.
        mode: Has no effect. Every graph is replayed from a tape.

    Raises:
        BindError: An option is unknown, or has a bad value.
        UnavailableError: The device cannot use these tensors, or `"fallback"` is False and some
            part cannot be compiled.
    """
    chosen, tensors = checked_options(options or {}), tensors_of(graph.graph.nodes)
    causes = _reasons_to_refuse(graph)
    if causes:
        chosen.report(causes)
    if causes or not tensors:
        return graph.forward  # type: ignore[no-any-return]
    # A segment can swallow switches of mode only if no call of PyTorch's needs them, and they leave
    # the mode as it was. That shows once the graph is traced, so such a graph is traced twice.
    grad_mode = torch.is_grad_enabled()
    with torch.set_grad_enabled(grad_mode):
        partition = Partition(graph, chosen, cuts_at_switches=False)
        keeps_mode = torch.is_grad_enabled() == grad_mode
    if partition.has_switches_inside and not (keeps_mode and partition.is_one_segment):
        with torch.set_grad_enabled(grad_mode):
            partition = Partition(graph, chosen, cuts_at_switches=True)
    if partition.left:
        chosen.report(partition.left)
    return partition.function()


def _reasons_to_refuse(graph: fx.GraphModule) -> list[str]:
    """Why PyTorch must run the whole graph."""
    given = {id(t) for t in tensors_of(graph.graph.find_nodes(op="placeholder"))}
    names = [getattr(node.target, "__name__", "") for node in graph.graph.nodes]
    causes = [f"a graph that calls {name}" for name in names if name.startswith("set_autocast")]
    for tensor in tensors_of(graph.graph.nodes):
        if type(tensor) is not torch._subclasses.FakeTensor:
            causes.append(f"a graph with a tensor that is a {type(tensor).__name__} or in vmap")
        elif tensor.device.type not in ("cpu", "cuda", "mps"):
            causes.append(f"a graph with tensors on {tensor.device.type}")
        elif id(tensor) not in given and _needs_gradient(tensor):
            causes.append("a graph that needs gradients (use torch.no_grad() for inference)")
    return causes


def _needs_gradient(tensor: torch.Tensor) -> bool:
    # Under no_grad, a view of a parameter still says that it requires a gradient.
    return bool(tensor.requires_grad and (tensor.grad_fn is not None or not tensor._is_view()))
