"""DLPack of Metal memory, where `data` is the MTLBuffer and the position is `byte_offset`."""

import ctypes

import numpy as np
import pytest

import ferrule as fr


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


def inside(capsule):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return DLTensor.from_address(
        pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    )


@fr.kernel
def double(x: fr.InOut[fr.i32]):
    x[fr.global_id()] *= 2


def test_a_slice_is_its_buffer_and_an_offset(dev):
    t = dev.tensor(np.arange(16, dtype=np.int32))
    whole, part = t.__dlpack__(), t[5:].__dlpack__()
    assert t.__dlpack_device__() == tuple(inside(part).device) == (8, 0)
    assert inside(part).data == inside(whole).data != t.gpu_address
    assert (inside(whole).byte_offset, inside(part).byte_offset) == (0, 20)


def test_another_runtime_shares_it_and_outlives_the_producer(dev):
    with fr.Device() as producer:
        t = producer.tensor(np.arange(16, dtype=np.int32))
        first, second = dev.from_dlpack(t[4:12]), dev.from_dlpack(t[8:])
        host = np.from_dlpack(t, device="cpu")
    del t, producer
    with dev.command_buffer() as cb:
        cb.dispatch(double, [first], 8)
        cb.dispatch(double, [second], 8)
        assert cb.barriers() == 1
    del first  # the buffer must stay resident for the other import
    dev.synchronize()
    with dev.command_buffer() as cb:
        cb.dispatch(double, [second], 8)
    dev.synchronize()
    np.testing.assert_array_equal(host, np.arange(16) * np.repeat([1, 2, 8, 4], 4))


def test_imported_host_memory_is_exported_at_its_place_in_the_page(dev):
    host = np.arange(100, dtype=np.int32)[3:]
    with fr.Device() as other:
        np.testing.assert_array_equal(other.from_dlpack(dev.from_dlpack(host)[2:]), host[2:])


def test_a_capsule_that_passes_the_end_of_its_buffer_is_refused(dev):
    capsule = dev.zeros(16, fr.i32).__dlpack__()
    inside(capsule).shape[0] = 1 << 20
    with pytest.raises(BufferError, match="do not fit a Metal buffer"):
        dev.from_dlpack(capsule)


def test_a_refusal_of_read_only_pages_names_the_fix(dev, sim, tmp_path):
    sim.set(read_only_pages=0)
    (tmp_path / "weights").write_bytes(bytes(4096))
    mapped = np.memmap(tmp_path / "weights", np.int32, "r")
    with pytest.raises(BufferError, match=r"writable pages.*copy"):
        dev.from_dlpack(mapped)
