"""A run of a graph's calls that ferrule compiles. It is recorded once for each set of sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ferrule._runtime.device import Device
from ferrule.torch._devices import TORCH_DTYPES, device_for
from ferrule.torch._graph.nodes import Unsupported
from ferrule.torch._options import Options
from ferrule.torch._recording import Recording
from ferrule.torch._replays import Recipe, Replays, Result
from ferrule.torch._sizes import Sizes
from ferrule.torch._tracing import Operation, Storage, Traced
from ferrule.torch._values import Values


@dataclass(frozen=True)
class Output:
    """A tensor that leaves a segment."""

    traced: Traced
    device: torch.device
    requires_grad: bool  # as a view of a parameter does, unless it is detached


class Segment:
    """A function from `inputs` to `outputs`.

    Args:
        options: The user's.
        where: The tensors' device.
        inputs: A `Traced` or a symbolic number for each argument, and then for each constant.
        constants: Tensors that follow the arguments at every call.
        operations: The trace.
        outputs: The values to return, with an `Output` for each tensor. Numbers may be symbolic.
        in_pytorch: The same function, for sizes at which it cannot be recorded.
    """

    def __init__(
        self,
        options: Options,
        where: torch.device,
        inputs: Sequence[Any],
        constants: Sequence[torch.Tensor],
        operations: Sequence[Operation],
        outputs: Sequence[Any],
        in_pytorch: Callable[..., Sequence[Any]],
    ) -> None:
        self._options, self._where, self._in_pytorch = options, where, in_pytorch
        self._inputs, self._constants, self._outputs = inputs, tuple(constants), outputs
        given = [traced.storage if isinstance(traced, Traced) else None for traced in inputs]
        leaving = (
            output.traced.storage for output in tree_leaves(outputs) if isinstance(output, Output)
        )
        new = [storage for storage in dict.fromkeys(leaving) if storage not in given]
        self._places = {storage: place for place, storage in enumerate([*given, *new])}
        self._symbols = [place for place, storage in enumerate(given) if storage is None]
        self._sizes = functools.lru_cache(maxsize=64)(
            functools.partial(Sizes, [inputs[place] for place in self._symbols])
        )
        self._returns_results = len(outputs) == len(new) and all(
            isinstance(output, Output) and output.traced is storage.first and output.device == where
            for output, storage in zip(outputs, new, strict=True)
        )
        device = device_for(where, options.device)
        # Not a method, since a cycle would keep the tapes until the collector runs.
        recipe = functools.partial(_recipe, device, options, inputs, operations, new)
        self._replays = Replays(device, where, recipe)
        self._has_warned = False

    def __call__(self, *args: Any) -> Sequence[Any]:
        try:
            results = self._replays(*args, *self._constants)
            if self._returns_results:
                return results
            sizes = self._sizes(tuple(args[place] for place in self._symbols))
            tensors = [*args, *self._constants, *results]
            return [self._returned(output, sizes, tensors) for output in self._outputs]
        except Unsupported as cause:
            if not self._has_warned:
                self._options.report([str(cause)])
                self._has_warned = True
        return self._in_pytorch(*args)

    def _returned(self, output: Any, sizes: Sizes, tensors: Sequence[Any]) -> Any:
        if isinstance(output, tuple | list):
            return type(output)([self._returned(item, sizes, tensors) for item in output])
        if not isinstance(output, Output):
            return sizes(output)
        tensor = tensors[self._places[output.traced.storage]]
        if output.traced is not output.traced.storage.first:
            shape, strides, offset = sizes.of(output.traced)
            tensor = tensor if output.requires_grad else tensor.detach()
            tensor = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
        return tensor if output.device == self._where else tensor.to(output.device)


def _recipe(
    device: Device,
    options: Options,
    inputs: Sequence[Any],
    operations: Sequence[Operation],
    new: Sequence[Storage],
    args: Sequence[Any],
    aliased: bool,
) -> Recipe:
    values = Values(sizes := Sizes(inputs, args), aliased)
    for number, (traced, argument) in enumerate(zip(inputs, args, strict=True)):
        if isinstance(traced, Traced):
            values.add_argument(number, traced, argument)
    for operation in operations:
        values.lower(operation)
    filling = [storage.first for storage in new]
    recording = Recording(
        device, values.results(filling), values.effects, options.precision, aliased, sizes.varying()
    )
    layouts = map(values.layout, filling)
    results = [Result(shape, strides, TORCH_DTYPES[dtype]) for shape, strides, dtype in layouts]
    return Recipe(results, frozenset(values.written), recording.arena_bytes, recording.record)
