"""DLPack: which memory can be shared with other libraries, and how work on it is ordered."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ferrule import _core
from ferrule._dtypes import ALL, DType, bf16, from_numpy, integer_type
from ferrule._runtime.host import (
    HOST,
    MAX_EXTENT,
    METAL,
    Shape,
    as_shape,
    ask_for_capsule,
    is_mps,
    wait_for_mps,
)
from ferrule._runtime.strides import Layout, bounding_bytes
from ferrule.errors import UnavailableError

if TYPE_CHECKING:
    from ferrule._runtime.arrays import Tensor
    from ferrule._runtime.device import Device

_CUDA, _CUDA_HOST, _CUDA_MANAGED = 2, 3, 13  # values of DLDeviceType
_DEVICE_NAMES = {1: "cpu", _CUDA: "cuda", _CUDA_HOST: "cpu", METAL: "metal", _CUDA_MANAGED: "cuda"}
# Stream numbers with a special meaning.
_NO_SYNC = -1  # from a consumer: do not order the export after any work
HOST_WAIT = 0  # to the core: block the calling thread instead of ordering a stream
LEGACY_STREAM = 1  # CUDA's legacy default stream
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}  # DLDataTypeCode by `DType._kind`; bfloat is 4


def _type_of(dtype: DType) -> tuple[int, int]:
    """DLPack's (type code, bits) for a dtype."""
    return 4 if dtype is bf16 else _CODES[dtype._kind], 8 * dtype.itemsize


_DTYPES = {(*_type_of(dtype), 1): dtype for dtype in ALL}  # by DLPack's (code, bits, lanes)


def stream_handle(stream: Any) -> int:
    """The driver's handle for a PyTorch, CuPy or cuda.core stream, or for an integer handle."""
    torch = sys.modules.get("torch")
    if torch and type(stream) is torch.Stream and stream.device.type == "cuda":
        # torch.compile and torch.accelerator give a generic torch.Stream, which hides its handle.
        stream = torch.cuda.Stream(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        )
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not hasattr(handle, "__index__") or not 0 <= operator.index(handle) < 2**64:
        raise TypeError(f"a CUDA stream or its handle is needed, not {stream!r}")
    return operator.index(handle) or LEGACY_STREAM


# Export


def export(
    tensor: Tensor,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """Makes the capsule for `Tensor.__dlpack__`, which describes the arguments."""
    device = tensor.device
    own = device._dlpack_device
    wanted = own if dl_device is None else (int(dl_device[0]), dl_device[1])
    if wanted != own and (wanted != HOST or (own[0] == _CUDA and copy is False)):
        raise BufferError(
            f"the tensor is on {_name(own)}, and cannot be shared with {_name(wanted)}; "
            "copy it with numpy()"
        )
    code, bits = _type_of(tensor.dtype)
    versioned = max_version is not None and max_version[0] >= 1
    if wanted != own and own[0] == _CUDA:
        return _core.export_host_copy(device, tensor, code, bits, versioned)
    order = _ordering(stream, on_cuda=own[0] == _CUDA)
    if copy:
        tensor = tensor.astype(tensor.dtype)
        order = HOST_WAIT if order is None else order
    if tensor.read_only and not versioned:
        raise BufferError(
            "the tensor is read-only, which a legacy DLPack capsule cannot say; "
            "ask for max_version=(1, 0), or for copy=True"
        )
    return _core.export_view(
        device, tensor, code, bits, order, wanted != own, versioned, copied=bool(copy)
    )


def _ordering(stream: int | None, *, on_cuda: bool) -> int | None:
    """What an export syncs: the consumer's stream, the host (HOST_WAIT), or nothing (None)."""
    if stream is None:
        return LEGACY_STREAM if on_cuda else HOST_WAIT
    if stream == _NO_SYNC:
        return None
    if on_cuda and operator.index(stream) > 0:
        return operator.index(stream)
    allowed = "None, -1, 1, 2 or a stream's handle" if on_cuda else "None or -1 on this device"
    raise BufferError(f"stream is {stream}; it must be {allowed}")


def shared_array(tensor: Tensor) -> NDArray[Any]:
    """A NumPy array over the tensor's memory, exported as integers, since NumPy has no bf16."""
    if tensor.device._dlpack_device[0] == _CUDA:
        raise ValueError("a CUDA tensor cannot become a NumPy array without a copy; use numpy()")
    bits = tensor.view(integer_type(tensor.dtype.itemsize, signed=False))
    return np.from_dlpack(bits, device="cpu").view(tensor.dtype.dtype)


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    if tensor.device._dlpack_device[0] != _CUDA:
        raise AttributeError(f"a {tensor.device.backend} tensor has no __cuda_array_interface__")
    _core.share(tensor.device, tensor, LEGACY_STREAM)
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": tensor.dtype.dtype.str,
        "strides": None if tensor.is_contiguous else tensor.strides,
        "data": (tensor.gpu_address if tensor.nbytes else 0, tensor.read_only),
        "stream": LEGACY_STREAM,
    }


# Import


def receive(device: Device, source: Any) -> tuple[_core.View | None, DType, Shape, Shape | None]:
    """Imports `source` without a copy.

    Returns its memory (None if it is empty), dtype, shape, and strides (None if it is contiguous).
    """
    if (
        isinstance(source, np.ndarray)
        and from_numpy(source.dtype) is bf16
        and source.dtype.isnative
    ):
        # NumPy cannot export bf16.
        memory, _, shape, strides = receive(device, source.view(np.uint16))
        return memory, bf16, shape, strides
    if is_mps(source):
        _prepare_mps(device, source)
    foreign = _exchanged(source) or _core.Foreign(_capsule(device, source))
    on_host = _is_on_host(device, foreign.device)
    if (dtype := _DTYPES.get(foreign.dtype)) is None:
        raise BufferError(
            f"the array is {getattr(source, 'dtype', f'of DLPack type {foreign.dtype}')}, which "
            "has no ferrule dtype; convert it first, as dev.tensor() does for float64"
        )
    shape = as_shape(foreign.shape or ())
    if 0 in shape:
        return None, dtype, shape, None
    if foreign.is_contiguous:
        strides, nbytes = None, math.prod(shape) * dtype.itemsize
    else:
        strides = _byte_strides(shape, foreign.strides or (), dtype)
        nbytes = bounding_bytes(Layout(shape, strides), dtype.itemsize)
    try:
        memory = foreign.attach(device, nbytes, on_host)
    except UnavailableError as error:
        raise BufferError(f"{error}; copy it with dev.tensor()") from None
    if memory.gpu_address % dtype.itemsize:
        raise BufferError(
            f"the data's address is not a multiple of {dtype.itemsize}, as {dtype} needs; "
            "copy it with dev.tensor()"
        )
    return memory, dtype, shape, strides


def _byte_strides(shape: Shape, strides: Sequence[int], dtype: DType) -> Shape:
    if any(stride < 0 and extent > 1 for extent, stride in zip(shape, strides, strict=True)):
        raise BufferError(
            f"shape {shape} has strides {tuple(strides)}, and a view cannot run backwards; "
            "use np.ascontiguousarray first, pass copy=True, or copy it with dev.tensor()"
        )
    in_bytes = tuple(min(max(stride, 0) * dtype.itemsize, MAX_EXTENT) for stride in strides)
    if bounding_bytes(Layout(shape, in_bytes), dtype.itemsize) > MAX_EXTENT:
        raise BufferError(
            f"shape {shape} with strides {tuple(strides)} spans more than {MAX_EXTENT} bytes, "
            "which no memory does; correct the strides"
        )
    return in_bytes


def _prepare_mps(device: Device, tensor: Any) -> None:
    """Raises `BufferError` if `device` cannot share an MPS tensor, or else waits for its values."""
    _is_on_host(device, (METAL, 0))  # PyTorch gives the host only a copy
    # An older PyTorch adds the offset to the MTLBuffer's pointer, and using that would crash.
    if tensor.storage_offset() and (version := sys.modules["torch"].__version__) < (2, 10):
        raise BufferError(
            f"PyTorch {version} cannot export an MPS tensor that starts inside its storage, "
            "which needs 2.10; upgrade PyTorch, or copy the tensor with dev.tensor()"
        )
    wait_for_mps()


def _exchanged(source: Any) -> _core.Foreign | None:
    """Imports through DLPack's table of C functions, which PyTorch has, or else returns None."""
    # PyTorch keeps a pending negation beside the data, and would export the data without it.
    if hasattr(source, "is_neg") and source.is_neg():
        raise BufferError("the tensor has its negative bit set; call resolve_neg() on it first")
    # A subclass may mean something else by its data, and the table, unlike `__dlpack__`, does not
    # refuse a tensor that requires a gradient.
    table = vars(type(source)).get("__dlpack_c_exchange_api__")
    if table is None or getattr(source, "requires_grad", False):
        return None
    return _core.exchange(source, table)


def _capsule(device: Device, source: Any) -> Any:
    """Asks `source` for a DLPack capsule. On CUDA the producer orders our stream after its work."""
    if type(source).__name__ == "PyCapsule":
        return source
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"{type(source).__name__} has no __dlpack__; copy it with dev.tensor()")
    requests: dict[str, Any] = {"max_version": (1, 0), "copy": False}
    if hasattr(source, "__dlpack_device__"):
        place = source.__dlpack_device__()
        if place[0] == METAL and device._dlpack_device == HOST:
            requests["dl_device"] = HOST  # a Metal buffer in shared storage is host memory too
        else:
            _is_on_host(device, place)
    ordering = {"stream": device._info.stream} if device._info.stream else {}
    return ask_for_capsule(source, ordering, **requests)


def _is_on_host(device: Device, place: tuple[int, int]) -> bool:
    """Whether memory on the DLPack device `place` is host memory, as opposed to `device`'s own.

    Raises `BufferError` if kernels on `device` cannot address that memory.
    """
    own, kind = device._dlpack_device, int(place[0])
    if kind in (HOST[0], _CUDA_HOST) and own[0] != _CUDA:
        return True
    if (_CUDA if kind == _CUDA_MANAGED else kind, place[1]) == own:
        return False
    raise BufferError(
        f"the memory is on {_name(place)}, and this device is {_name(own)}; "
        "move it there first, or copy it with dev.tensor()"
    )


def _name(place: tuple[int, int]) -> str:
    return f"{_DEVICE_NAMES.get(place[0], f'DLPack device {int(place[0])}')}:{place[1]}"
