"""Imitations of MLX and PyTorch on a Mac, whose arrays are the stand-in's MTLBuffers.

tests/conformance/test_frameworks.py has the real libraries.
"""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import ferrule as fr
from common import run, saxpy, values

HOST, METAL = (1, 0), (8, 0)
NUMBERS = np.arange(64).reshape(32, 2)
WANT = NUMBERS.T[1:]  # with an offset and strides

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class MlxArray:
    """Says Metal, and exports its MTLBuffer unless it is asked for the host."""

    def __init__(self, memory):
        self.memory, self.dtype = memory, f"mlx.core.{memory.dtype.dtype.name}"

    def __dlpack_device__(self):
        return METAL

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self.memory.__dlpack__(dl_device=dl_device, copy=copy)

    def __array__(self, dtype=None, copy=None):
        if self.memory.dtype is fr.bf16:
            raise TypeError("NumPy has no bf16")
        return np.asarray(self.memory, copy=False)


class OldMlxArray(MlxArray):
    """Before 0.32, MLX says Metal too, but takes no arguments and exports host memory."""

    def __dlpack__(self):
        return self.memory.__dlpack__(dl_device=HOST)


class MpsTensor:
    """Holds zeros until `torch.mps.synchronize` is called, and gives the host only copies."""

    is_mps = True

    def __init__(self, torch, memory):
        self.memory, self.dtype = memory, f"torch.{memory.dtype.dtype.name}"
        final = memory.numpy()
        memory.write(0)
        torch.queued.append(lambda: memory.write(final))

    def storage_offset(self):
        return self.memory.offset // self.memory.dtype.itemsize

    def cpu(self):
        return self.memory.numpy()

    def __dlpack_device__(self):
        return METAL

    def __dlpack__(self, *, stream=-1, max_version=None, dl_device=None, copy=None):
        if dl_device == HOST and copy is False:
            raise ValueError("the CPU would need a copy")
        return self.memory.__dlpack__(max_version=max_version, dl_device=dl_device)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("NumPy cannot read the GPU's memory")


class PrivateMpsTensor(MpsTensor):
    def __dlpack__(self, **requests):
        """The stand-in's buffer answers `storageMode` from its `options`."""
        capsule = self.memory.__dlpack__()
        buffer = ctypes.c_void_p.from_address(capsule_pointer(capsule, b"dltensor")).value
        objc = ctypes.CDLL("libobjc.so.4")
        objc.class_getInstanceVariable.restype = ctypes.c_void_p
        options = objc.class_getInstanceVariable(ctypes.c_void_p.from_address(buffer), b"options")
        offset = objc.ivar_getOffset(ctypes.c_void_p(options))
        ctypes.c_ulong.from_address(buffer + offset).value |= 2 << 4
        return capsule


@pytest.fixture
def gpu():
    """The other library's device."""
    with fr.Device("metal") as device:
        yield device


@pytest.fixture(params=["metal", "cpu"])
def ours(request):
    with fr.Device(request.param) as device:
        yield device


@pytest.fixture
def torch(monkeypatch):
    def synchronize():
        while module.queued:
            module.queued.pop(0)()

    mps = SimpleNamespace(synchronize=synchronize)
    module = SimpleNamespace(__version__=(2, 13), mps=mps, queued=[])
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


def view(gpu, dtype=fr.f32):
    return gpu.tensor(NUMBERS, dtype).T[1:]


def check_copies(dev, make):
    """Each way to copy an array in gets a new one from `make`."""
    written = dev.zeros(WANT.shape)
    written.write(make())
    for copied in dev.tensor(make()), dev.from_dlpack(make(), copy=True), written:
        assert values(copied) == WANT.tolist()
    quantized, want = (dev.quantize(array, fr.QuantDType.INT8) for array in (make(), WANT))
    np.testing.assert_array_equal(quantized.dequantize(), want.dequantize())


def check_sharing(dev, theirs, memory):
    x = dev.from_dlpack(theirs)
    assert values(x) == WANT.tolist()
    run(dev, saxpy, [x, x, 1], x.size).wait()
    assert values(memory) == (2 * WANT).tolist()


@pytest.mark.parametrize("dtype", [fr.bf16, fr.f32], ids=str)
@pytest.mark.parametrize("kind", [MlxArray, OldMlxArray])
def test_an_mlx_array_is_copied(ours, gpu, kind, dtype):
    check_copies(ours, lambda: kind(view(gpu, dtype)))


@pytest.mark.parametrize("kind", [MlxArray, OldMlxArray])
def test_an_mlx_array_is_shared(ours, gpu, kind):
    memory = view(gpu)
    check_sharing(ours, kind(memory), memory)


def test_the_cpu_shares_a_metal_tensor_after_its_work(gpu):
    memory = gpu.tensor(NUMBERS / 2).T[1:]
    run(gpu, saxpy, [memory, memory, 1], memory.size)
    with fr.Device("cpu") as cpu:
        check_sharing(cpu, memory, memory)
        with pytest.raises(BufferError, match="on metal:0"):  # a capsule cannot be asked again
            cpu.from_dlpack(memory.__dlpack__())


@pytest.mark.parametrize("dtype", [fr.bf16, fr.f32], ids=str)
def test_an_mps_tensor_is_copied_with_its_final_values(ours, gpu, torch, dtype):
    check_copies(ours, lambda: MpsTensor(torch, view(gpu, dtype)))


def test_metal_shares_an_mps_tensor_with_its_final_values(dev, gpu, torch):
    memory = view(gpu)
    check_sharing(dev, MpsTensor(torch, memory), memory)


def test_the_wait_comes_before_the_c_route_which_orders_nothing(dev, gpu, torch, monkeypatch):
    class WithTable(MpsTensor):
        __dlpack_c_exchange_api__ = "a table"

    seen = []
    monkeypatch.setattr(fr._core, "exchange", lambda x, table: seen.append(values(x.memory)))
    dev.from_dlpack(WithTable(torch, view(gpu)))
    assert seen == [WANT.tolist()]


def test_the_cpu_refuses_to_share_an_mps_tensor(gpu, torch):
    with fr.Device("cpu") as cpu, pytest.raises(BufferError, match=r"on metal:0.*dev\.tensor"):
        cpu.from_dlpack(MpsTensor(torch, view(gpu)))


def test_private_storage_is_refused_unless_a_copy_is_asked_for(dev, gpu, torch):
    with pytest.raises(BufferError, match=r"not in shared storage.*dev\.tensor"):
        dev.from_dlpack(PrivateMpsTensor(torch, view(gpu)))
    check_copies(dev, lambda: PrivateMpsTensor(torch, view(gpu)))


def test_an_old_pytorch_is_not_asked_to_export_a_slice(dev, gpu, torch):
    torch.__version__ = (2, 9)
    with pytest.raises(BufferError, match=r"needs 2\.10.*dev\.tensor"):
        dev.from_dlpack(MpsTensor(torch, view(gpu)))
    check_copies(dev, lambda: MpsTensor(torch, view(gpu)))
    assert values(dev.from_dlpack(MpsTensor(torch, gpu.ones(2)))) == [1, 1]
