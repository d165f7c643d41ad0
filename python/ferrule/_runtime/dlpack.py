"""DLPack: which memory can be shared with other libraries, and how work on it is ordered."""

from __future__ import annotations

import math
import operator
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ferrule import _core
from ferrule._dtypes import ALL, DType, bf16, from_numpy, u8
from ferrule._runtime.host import HOST, Shape, as_shape
from ferrule.errors import UnavailableError

if TYPE_CHECKING:
    from ferrule._runtime.arrays import Tensor

_CUDA, _CUDA_HOST, _CUDA_MANAGED = 2, 3, 13  # values of DLDeviceType
_DEVICE_NAMES = {1: "cpu", _CUDA: "cuda", _CUDA_HOST: "cpu", 8: "metal", _CUDA_MANAGED: "cuda"}
# Stream numbers with a special meaning.
_NO_SYNC = -1  # from a consumer: do not order the export after any work
HOST_WAIT = 0  # to the core: block the calling thread instead of ordering a stream
LEGACY_STREAM = 1  # CUDA's legacy default stream
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}  # DLDataTypeCode by `DType._kind`; bfloat is 4


def _type_of(dtype: DType) -> tuple[int, int]:
    """DLPack's (type code, bits) for a dtype."""
    return 4 if dtype is bf16 else _CODES[dtype._kind], 8 * dtype.itemsize


_DTYPES = {(*_type_of(dtype), 1): dtype for dtype in ALL}  # by DLPack's (code, bits, lanes)


def device_of(device: _core.Device) -> tuple[int, int]:
    """DLPack's (device type, device index) for a device."""
    return device._info.dlpack_type, device._info.ordinal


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
    own = device_of(device)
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
        tensor = duplicate(tensor)
        order = HOST_WAIT if order is None else order
    if tensor.read_only and not versioned:
        raise BufferError(
            "the tensor is read-only, which a legacy DLPack capsule cannot say; "
            "ask for max_version=(1, 0), or for copy=True"
        )
    return _core.export_view(
        device, tensor, code, bits, order, wanted != own, versioned, copied=bool(copy)
    )


def duplicate(tensor: Tensor) -> Tensor:
    """Returns a new tensor, and submits a copy of `tensor` into it without waiting."""
    copy = tensor.device.empty(tensor.shape, tensor.dtype)
    with tensor.device.command_buffer() as cb:
        cb.copy(tensor, copy)
    return copy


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
    """A NumPy array over the tensor's memory, exported as u8 since NumPy cannot import bf16."""
    if device_of(tensor.device)[0] == _CUDA:
        raise ValueError("a CUDA tensor cannot become a NumPy array without a copy; use numpy()")
    memory = np.from_dlpack(tensor.reshape(tensor.size).view(u8), device="cpu")
    return memory.view(tensor.dtype.dtype).reshape(tensor.shape)


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    if device_of(tensor.device)[0] != _CUDA:
        raise AttributeError(f"a {tensor.device.backend} tensor has no __cuda_array_interface__")
    _core.share(tensor.device, tensor, LEGACY_STREAM)
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": tensor.dtype.dtype.str,
        "strides": None,
        "data": (tensor.gpu_address if tensor.nbytes else 0, tensor.read_only),
        "stream": LEGACY_STREAM,
    }


# Import


def receive(device: _core.Device, source: Any) -> tuple[_core.View | None, DType, Shape]:
    """Imports `source` without a copy. Returns its memory (None if empty), dtype and shape."""
    if (
        isinstance(source, np.ndarray)
        and from_numpy(source.dtype) is bf16
        and source.dtype.isnative
    ):
        memory, _, shape = receive(device, source.view(np.uint16))  # NumPy cannot export bf16
        return memory, bf16, shape
    foreign = _core.Foreign(_capsule(device, source))
    on_host = _is_on_host(device, foreign.device)
    if foreign.dtype not in _DTYPES:
        raise BufferError(
            f"the array is {getattr(source, 'dtype', f'of DLPack type {foreign.dtype}')}, which "
            "has no ferrule dtype; convert it first, as dev.tensor() does for float64"
        )
    dtype, shape = _DTYPES[foreign.dtype], as_shape(foreign.shape or ())
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes == 0:
        return None, dtype, shape
    for axis, stride in enumerate(foreign.strides or ()):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]):
            raise BufferError(
                f"shape {shape} with strides {tuple(foreign.strides or ())} is not contiguous; "
                "use np.ascontiguousarray or .contiguous() first, or copy it with dev.tensor()"
            )
    try:
        memory = foreign.attach(device, nbytes, on_host)
    except UnavailableError as error:
        raise BufferError(f"{error}; copy it with dev.tensor()") from None
    if memory.gpu_address % dtype.itemsize:
        raise BufferError(
            f"the data's address is not a multiple of {dtype.itemsize}, as {dtype} needs; "
            "copy it with dev.tensor()"
        )
    return memory, dtype, shape


def _capsule(device: _core.Device, source: Any) -> Any:
    """Asks `source` for a DLPack capsule. On CUDA the producer orders our stream after its work."""
    if type(source).__name__ == "PyCapsule":
        return source
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"{type(source).__name__} has no __dlpack__; copy it with dev.tensor()")
    if hasattr(source, "__dlpack_device__"):
        _is_on_host(device, source.__dlpack_device__())
    ordering = {"stream": device._info.stream} if device._info.stream else {}
    try:
        return source.__dlpack__(**ordering, max_version=(1, 0), copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        return source.__dlpack__(**ordering)


def _is_on_host(device: _core.Device, place: tuple[int, int]) -> bool:
    """Whether memory on the DLPack device `place` is host memory, as opposed to `device`'s own.

    Raises `BufferError` if kernels on `device` cannot address that memory.
    """
    own, kind = device_of(device), int(place[0])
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
