"""Makes `torch.compile` break its graph at each call into ferrule, and run that call eagerly.

Nothing here imports torch. An import hook waits until the program imports torch's tracer, Dynamo.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ferrule import _core
from ferrule._dtypes import DType, QuantDType
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.device import Device
from ferrule._runtime.quant import QuantTensor
from ferrule._runtime.records import Availability

_DYNAMO = "torch._dynamo"
# Members that only read Python attributes, so Dynamo may trace them without a graph break.
_PLAIN_ACCESSORS = {
    Availability: ("available",),
    Device: ("backend", "limits", "name"),
    DType: ("name",),
    QuantDType: ("bytes_per_element",),
    QuantTensor: ("shape",),
    Tensor: ("__len__", "buffer", "device", "dtype", "ndim", "offset", "shape", "size"),
}


def _bind(method: Any, instance: object, owner: type | None = None) -> Any:
    """A `__get__` in Python for nanobind's methods, which binds `self` as a function's does."""
    return method if instance is None else functools.partial(method, instance)


def _exclude_from_tracing(dynamo: Any) -> None:
    # Dynamo takes a nanobind method for a plain attribute and calls it without `self`, unless the
    # method's type has a `__get__` that is written in Python.
    _core.describe_binding(type(_core.Device._check), _bind)
    # Dynamo must skip ferrule's Python files, or it would replace their NumPy calls with torch's.
    with contextlib.suppress(AttributeError):  # a torch without this private API must still import
        dynamo.trace_rules.add("ferrule")
    # After a property that it must skip, Dynamo leaves the rest of the caller uncompiled. It skips
    # by file name, so a made-up file name makes these trivial functions traceable again.
    members = [getattr(cls, name) for cls, names in _PLAIN_ACCESSORS.items() for name in names]
    for function in _bind, *(getattr(member, "fget", member) for member in members):
        function.__code__ = function.__code__.replace(co_filename="<ferrule>")


class _Finder:
    """An import hook that lets the other finders locate Dynamo, then wraps its loader."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _DYNAMO:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Loads Dynamo with its real loader, then calls `_exclude_from_tracing`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        _exclude_from_tracing(module)


if sys.modules.get(_DYNAMO):
    # `import_module` blocks if another thread is still in the middle of importing Dynamo.
    _exclude_from_tracing(importlib.import_module(_DYNAMO))
else:
    sys.meta_path.insert(0, _Finder())
