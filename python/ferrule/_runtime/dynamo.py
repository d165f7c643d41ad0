"""Makes `torch.compile` break its graph at ferrule's calls, and run them as they are.

Nothing here imports torch. It takes effect once the program has imported torch's tracer, Dynamo.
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
from ferrule._runtime.device import Availability, Device
from ferrule._runtime.quant import QuantTensor

_DYNAMO = "torch._dynamo"
_PLAIN_ACCESSORS = {
    Availability: ("available",),
    Device: ("backend", "limits", "name"),
    DType: ("name",),
    QuantDType: ("bytes_per_element",),
    QuantTensor: ("shape",),
    Tensor: ("__len__", "buffer", "device", "dtype", "ndim", "offset", "shape", "size"),
}


def _bind(method: Any, instance: object, owner: type | None = None) -> Any:
    return method if instance is None else functools.partial(method, instance)


def _keep_out(dynamo: Any) -> None:
    # Dynamo takes a nanobind method for a plain attribute and calls it without `self`, unless the
    # method's type has a `__get__` that is written in Python.
    _core.describe_binding(type(_core.Device._check), _bind)
    # Inside our Python, it would put torch's calls in place of NumPy's.
    with contextlib.suppress(AttributeError):  # a torch without this must still import
        dynamo.trace_rules.add("ferrule")
    # Dynamo cannot resume after an attribute that it may not trace, and leaves the rest of the
    # caller uncompiled. The rule above goes by file name, so these trivial functions get another.
    members = [getattr(cls, name) for cls, names in _PLAIN_ACCESSORS.items() for name in names]
    for function in _bind, *(getattr(member, "fget", member) for member in members):
        function.__code__ = function.__code__.replace(co_filename="<ferrule>")


class _Finder:
    """Finds Dynamo as the other finders do, with a loader that calls `_keep_out` at the end."""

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
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        _keep_out(module)


if sys.modules.get(_DYNAMO):
    _keep_out(importlib.import_module(_DYNAMO))  # which waits, if another thread is importing it
else:
    sys.meta_path.insert(0, _Finder())
