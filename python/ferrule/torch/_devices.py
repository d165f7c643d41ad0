"""Which ferrule device runs the work on a torch device's tensors, and which dtypes both have."""

from __future__ import annotations

import threading

import torch

from ferrule._dtypes import ALL, DType
from ferrule._runtime.device import Device
from ferrule.errors import UnavailableError

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype._numpy): dtype for dtype in ALL}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}

# The backends that can address each type of torch device's memory. The first is its own.
_BACKENDS = {"cpu": ("cpu", "metal"), "cuda": ("cuda",), "mps": ("metal",)}
# For each type of torch device of which there can be several: the one that no index means.
_CURRENT_INDEX = {"cuda": torch.cuda.current_device}

_lock = threading.Lock()
_opened: dict[str, Device] = {}


def indexed(where: torch.device) -> torch.device:
    """`where`, with the index that it means now if its type has several devices."""
    if where.index is None and where.type in _CURRENT_INDEX:
        return torch.device(where.type, _CURRENT_INDEX[where.type]())
    return where


def index_of(where: torch.device) -> int:
    """The number of the GPU that `where` means now, or 0 if its type has only one device."""
    return int(indexed(where).index) if where.type in _CURRENT_INDEX else 0


def device_for(where: torch.device | str, name: str | None = None) -> Device:
    """Returns the process's one `Device` that runs work on the tensors of `where`.

    Compiled models and ops keep using it, so do not close it.

    Args:
        where: The tensors' device.
        name: A backend, as for `Device`. By default it is the tensors' own.

    Raises:
        UnavailableError: That backend cannot address the tensors' memory, or cannot be opened.
    """
    where = torch.device(where)
    if where.type not in _BACKENDS:
        raise UnavailableError(
            f"ferrule cannot run on {where.type} tensors; move them to the CPU, CUDA or MPS"
        )
    backends, index = _BACKENDS[where.type], index_of(where)
    backend, _, ordinal = (backends[0] if name is None else name).partition(":")
    if backend not in backends or ordinal not in ("", str(index)):
        raise UnavailableError(
            f"the device {name!r} cannot use tensors that are on {where}; "
            f"move the tensors, or choose {' or '.join(map(repr, backends))}"
        )
    key = f"{backend}:{index}" if where.type in _CURRENT_INDEX else backend
    with _lock:
        if key not in _opened:
            _opened[key] = Device(key)
        return _opened[key]
