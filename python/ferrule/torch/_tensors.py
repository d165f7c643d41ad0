"""How the native module reads torch's tensors, and the errors of work on them."""

from __future__ import annotations

import functools

import torch

from ferrule import _core
from ferrule._runtime.device import Device
from ferrule._runtime.host import HOST, METAL
from ferrule.errors import KernelError
from ferrule.torch._devices import DTYPES, index_of

_DLPACK_TYPES = {"cpu": HOST[0], "cuda": 2, "mps": METAL}


class BadIndexError(KernelError, IndexError, RuntimeError):
    """A `KernelError` from work on torch's tensors.

    PyTorch reports a bad index with one of the other two classes, by the operator and the device.
    """


def reader_for(device: Device, where: torch.device) -> _core.TorchDevice:
    """Returns the native object that runs `device`'s work on the tensors of `where`.

    A CUDA `where` must have its index.
    """
    explain = functools.partial(_explain, where)
    return _core.TorchDevice(device, torch, explain, _DLPACK_TYPES[where.type], index_of(where))


def _explain(where: torch.device, tensor: torch.Tensor) -> str:
    return obstacle(tensor, where) or (
        f"is a {type(tensor).__name__} with no memory that DLPack can share; pass a plain tensor"
    )


def obstacle(tensor: torch.Tensor, where: torch.device) -> str | None:
    """Why work on `where` cannot use `tensor`, as the rest of a sentence about it, or else None."""
    if tensor.device.type != where.type or index_of(tensor.device) != index_of(where):
        return f"is on {tensor.device}, and the work runs on {where}; move it there"
    if tensor.dtype not in DTYPES:
        return f"is {tensor.dtype}, which has no ferrule dtype; convert it first"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is sparse, nested or opaque; make it a dense tensor first"
    if tensor.is_neg():
        return "has its negative bit set; call resolve_neg() on it first"
    return None
