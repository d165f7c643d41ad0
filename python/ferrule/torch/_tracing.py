"""Runs PyTorch's calls on fake tensors, and lists the ops of ATen that they come to.

Sizes stay symbolic, so one trace serves all the shapes that Dynamo's guards let through.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ferrule._dtypes import DType, u16, u32, u64
from ferrule.torch._decompositions import decomposes_wrongly, decomposition, own_decomposition
from ferrule.torch._devices import DTYPES
from ferrule.torch._graph.nodes import Unsupported
from ferrule.torch._lowerings import LOWERINGS
from ferrule.torch._lowerings.table import Lowering

aten = torch.ops.aten
# A result's `Layout` already tells these.
_DESCRIBING_THE_RESULT = {
    "dtype",
    "layout",
    "device",
    "pin_memory",
    "memory_format",
    "non_blocking",
}
# Besides those of the namespace `prim`, these ops only ask about a tensor's metadata.
_QUESTIONS = ("sym_", "_assert_tensor_metadata", "is_same_size")
_MAX_RECURSION = 8  # some decompositions call their own op, such as `roll` for each axis
_VIEWS_BY_ANOTHER_NAME = {
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
}


class Storage:
    """The memory that some tensors share."""

    first: Traced  # the tensor that brought it


class Traced(NamedTuple):
    """A tensor at one moment of a trace. Each number may be a `SymInt`."""

    storage: Storage
    dtype: DType
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any  # from the first element of the tensor that brought the storage


class Operation(NamedTuple):
    name: str
    lower: Callable[..., Any]
    args: list[Any]  # with a `Traced` for each tensor
    kwargs: dict[str, Any]
    result: Any
    in_place: bool


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    # The tensors that came from outside: fake ones, and real ones that are constants.
    inputs: list[tuple[torch.Tensor, Traced]] = field(default_factory=list)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Tuples become lists, as a `Traced` is the one tuple that is a leaf."""
    if isinstance(value, list | tuple) and not isinstance(value, Traced):
        return [map_leaves(function, item) for item in value]
    return function(value)


@functools.cache
def _lowering(op: Any) -> Lowering | None:
    if op.namespace != "aten" or any(argument.is_out for argument in op._schema.arguments):
        return None
    return LOWERINGS.get(op.__name__) or LOWERINGS.get(op.overloadpacket.__name__)


@functools.cache
def _is_composite(op: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(op._can_decompose()) and (
        op.namespace == "aten" or op.has_kernel_for_dispatch_key(key)
    )


def _by_schema(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with every default filled in."""
    positional, keywords = list(args), {}
    for argument in op._schema.arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name not in _DESCRIBING_THE_RESULT:
            keywords[argument.name] = value
    return positional, keywords


def ferrule_dtype(tensor: torch.Tensor) -> DType:
    dtype = DTYPES.get(tensor.dtype)
    if dtype is None or dtype in (u16, u32, u64):
        raise Unsupported(str(tensor.dtype).removeprefix("torch."))
    if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_nested:
        raise Unsupported("a tensor that is not plain strided memory")
    return dtype


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """Fills `trace` with what is called under `tracing`."""

    def __init__(self, where: torch.device) -> None:
        super().__init__()
        self.trace, self._where = Trace(), where
        # By the tensor's id. Each entry keeps its tensor alive, so no other gets that id.
        self._known: dict[int, tuple[torch.Tensor, Traced]] = {}
        self._decomposing: list[Any] = []

    def traced(self, tensor: Any) -> Any:
        """A tensor that no traced op has made becomes an input. Other values stay as they are."""
        if not isinstance(tensor, torch.Tensor):
            if isinstance(tensor, complex):
                raise Unsupported("a complex number")
            return tensor
        if id(tensor) not in self._known:
            is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
            if is_fake and tensor.device != self._where and tensor.ndim:
                raise Unsupported(f"a tensor on {tensor.device}, among others on {self._where}")
            self.trace.inputs.append((tensor, self._note(tensor, Storage(), 0)))
        return self._known[id(tensor)][1]

    def _note(self, tensor: torch.Tensor, storage: Storage, offset: Any) -> Traced:
        traced = Traced(
            storage, ferrule_dtype(tensor), tuple(tensor.shape), tensor.stride(), offset
        )
        self._known[id(tensor)] = tensor, traced
        if not hasattr(storage, "first"):
            storage.first = traced
        return traced

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.__name__.startswith(_QUESTIONS):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # of `torch.tensor(...)`, which gives a new one each time
            return self._lower(op, LOWERINGS["clone"], args, kwargs)
        lowering = _lowering(op)
        if lowering:
            positional, keywords = _by_schema(op, args, kwargs)
            if not lowering.accepts or lowering.accepts(*positional, **keywords):
                return self._lower(op, lowering, args, kwargs)
        if args and decomposes_wrongly(op, args[0]):
            raise Unsupported(str(op))
        if rewrite := own_decomposition(op):
            return self._decompose(op, rewrite, args, kwargs)
        if _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or op in _VIEWS_BY_ANOTHER_NAME or torch.Tag.inplace_view in op.tags:
            return self._view(op, args, kwargs)
        return self._decompose(op, decomposition(op), args, kwargs)

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result as eager PyTorch lays it out, which for a composite op its parts decide."""
        return op.decompose(*args, **kwargs) if _is_composite(op) else op(*args, **kwargs)

    def _lower(
        self, op: Any, lowering: Lowering, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        positional, keywords = _by_schema(op, args, kwargs)
        positional = map_leaves(self.traced, positional)
        keywords = {name: self.traced(value) for name, value in keywords.items()}
        result, in_place = self._run(op, args, kwargs), op._schema.is_mutable
        if in_place and args[0].device != self._where:
            raise Unsupported(f"a write to a tensor on {args[0].device}")
        is_new = not in_place and result is not None
        traced = map_leaves(lambda t: self._note(t, Storage(), 0), result) if is_new else None
        name = op.overloadpacket.__name__
        operation = Operation(name, lowering.lower, positional, keywords, traced, in_place)
        self.trace.operations.append(operation)
        return result

    def _view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        base, traced = args[0], self.traced(args[0])
        start = base.storage_offset() - traced.offset
        memory = StorageWeakRef(base.untyped_storage())
        if torch.Tag.inplace_view in op.tags and any(base is t for t, _ in self.trace.inputs):
            raise Unsupported(f"{op} of an input")
        if op.__name__.startswith("as_strided") and not self._decomposing:
            # An input may start elsewhere in its storage at the next call.
            is_given = any(traced.storage is given.storage for _, given in self.trace.inputs)
            if is_given and _by_schema(op, args, kwargs)[0][3] is not None:
                raise Unsupported(f"{op} of an input, with an offset")
        result = op(*args, **kwargs)
        for view in tree_leaves(result):
            is_alias = StorageWeakRef(view.untyped_storage()) == memory or view.numel() == 0
            if not is_alias or view.dtype != base.dtype or "resize" in op.__name__:
                raise Unsupported(str(op))
            self._note(view, traced.storage, view.storage_offset() - start)
        return result

    def _decompose(
        self,
        op: Any,
        rewrite: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in op.tags and not _is_composite(op)
        if rewrite is None or is_random or self._decomposing.count(op) > _MAX_RECURSION:
            raise Unsupported(str(op))
        self._decomposing.append(op)
        try:
            with self:
                result = rewrite(*args, **kwargs)
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise Unsupported(str(op))
        if op._schema.is_mutable:
            return result
        # A decomposition keeps the values, but may change strides or give back an argument.
        expected = self._run(op, args, kwargs)
        for wanted, got in zip(tree_leaves(expected), tree_leaves(result), strict=True):
            if not isinstance(wanted, torch.Tensor):
                continue
            if wanted.ndim != got.ndim:
                raise Unsupported(str(op))
            source, copied = self.traced(got), self._note(wanted, Storage(), 0)
            copy = Operation("", LOWERINGS["clone"].lower, [source], {}, copied, False)
            self.trace.operations.append(copy)
        return expected


@contextmanager
def tracing(tracer: Tracer, fake_mode: Any) -> Iterator[None]:
    # Autocast's cache holds casts that Dynamo has made, and that the tracer would not see again.
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        # Below autograd, a composite op such as `linear` reaches the tracer whole.
        with fake_mode, enable_python_dispatcher(), torch._C._AutoDispatchBelowAutograd(), tracer:
            yield
    finally:
        torch.set_autocast_cache_enabled(had_cache)
