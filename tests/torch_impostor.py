"""Just enough of torch for the native `TorchDevice`, with tensors on any DLPack device.

It lets the paths for CUDA and MPS tensors run on the mock driver and on the Metal stand-in.
"""

import ctypes
from ctypes import POINTER, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace

import ferrule as fr
from ferrule import _core

CUDA, METAL = 2, 8


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


@ctypes.PYFUNCTYPE(c_int, ctypes.py_object, POINTER(DLTensor))
def _describe(tensor, out):
    out[0] = tensor.described
    return 0


@ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))
def _current_stream(device_type, index, out):
    out[0] = torch.stream
    return 0


def _capsule(table):
    new = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)
    return new(("PyCapsule_New", ctypes.pythonapi))(table, _NAME, None)


_NAME = b"dlpack_exchange_api"
_FUNCTIONS = (ctypes.cast(function, c_void_p) for function in (_describe, _current_stream))
_TABLE = (c_void_p * 7)(1, None, None, None, None, *_FUNCTIONS)  # it starts with the version, 1.0


class Tensor:
    """`count` u32, which start `skipped` elements after `data`."""

    __dlpack_c_exchange_api__ = _capsule(_TABLE)

    def __init__(self, device_type, data, count, skipped=0, *, folds_offset=True):
        self._skipped, self._layout = skipped, ((c_int64 * 1)(count), (c_int64 * 1)(1))
        data, offset = (data + 4 * skipped, 0) if folds_offset else (data, 4 * skipped)
        self.described = DLTensor(data, (device_type, 0), 1, 1, 32, 1, *self._layout, offset)

    def storage_offset(self):
        return self._skipped

    def is_neg(self):
        return False


torch = SimpleNamespace(Tensor=Tensor, nn=SimpleNamespace(Parameter=object), stream=0)


def reader(dev):
    return _core.TorchDevice(dev, torch, repr, dev._dlpack_device[0], 0)


def replays(dev, record, writes):
    """Returns a function of tensors that replays what `record(cb, *tensors)` records."""

    def record_on(args, memories):
        cb, flat = dev.command_buffer(), memories[:-1]
        record(cb, *(fr.Buffer(dev, memory).view(fr.u32, memory.nbytes // 4) for memory in flat))
        return cb

    work = SimpleNamespace(
        writes=writes, arena_bytes=0, allocate=list, record=record_on, mark_written=len
    )
    native = _core.TorchReplays(reader(dev), lambda args, aliased: work)
    return lambda *args: native.run(args)
