"""DLPack with NumPy and a producer of our own. test_frameworks.py has PyTorch, MLX and CuPy."""

import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import ferrule as fr
from common import (
    affine,
    bump,
    capture,
    hold,
    out_of_bounds,
    passes,
    rounds_for,
    run,
    slow_sum,
    u32,
    values,
)


class Managed(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32), ("minor", ctypes.c_uint32), ("context", ctypes.c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)), ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2), ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )  # fmt: skip


NAME = b"dltensor_versioned"
new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
look_inside = ctypes.PYFUNCTYPE(ctypes.POINTER(Managed), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer:
    """Lends elements 5 on of a tensor of another device object, and counts its deleter's calls."""

    def __init__(self, backend, major=1):
        self.memory, self.deleted, self.streams = u32(fr.Device(backend), range(8)), 0, []
        self.source = self.memory.__dlpack__(max_version=(1, 0))
        self.managed = Managed.from_buffer_copy(look_inside(self.source, NAME).contents)
        self.managed.deleter = self.deleter = type(self.managed.deleter)(self.delete)
        self.managed.shape, self.managed.strides = ctypes.pointer(ctypes.c_int64(3)), None
        self.managed.major, self.managed.byte_offset = major, self.managed.byte_offset + 20

    def delete(self, _):
        self.deleted += 1

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return new_capsule(ctypes.addressof(self.managed), NAME, None)


@pytest.fixture
def host(dev):
    """A device that shares the host's memory."""
    if dev.backend != "cuda":
        return dev
    with pytest.raises(BufferError, match=r"on cpu:0.* dev.tensor"):
        dev.from_dlpack(np.zeros(1, np.float32))
    return fr.Device("cpu")


def as_numpy(tensor):
    return np.from_dlpack(tensor, device="cpu")


def test_the_deleter_runs_once_after_the_last_use(dev, backend):
    producer, out, release = Producer(backend), dev.zeros(3, fr.u32), hold(dev)
    tape = capture(dev, affine, [out, dev.from_dlpack(producer), 0], 3)
    tape.replay()
    del tape
    gc.collect()
    assert producer.deleted == 0
    release()
    dev.synchronize()
    assert (values(out), producer.deleted) == ([15, 18, 21], 1)
    assert producer.streams == [dev._info.stream or None]


def test_a_refused_import_is_released_too(dev, backend):
    producer = Producer(backend, major=2)
    with pytest.raises(BufferError, match="DLPack 2"):
        dev.from_dlpack(producer)
    dev.synchronize()
    assert producer.deleted == 1


def test_two_imports_of_one_memory_are_tracked_as_one(dev, backend):
    owner, cb = fr.Device(backend).zeros(8, fr.u32), dev.command_buffer()
    for part in owner[:4], owner[4:], owner[3:5]:
        cb.dispatch(bump, [dev.from_dlpack(part)], part.size)
    assert cb.barriers() == 1
    cb.commit().wait()
    assert values(owner) == [1, 1, 1, 2, 2, 1, 1, 1]


@pytest.mark.parametrize("key", [slice(None), slice(5, None), 7, slice(3, 3)], ids=str)
def test_numpy_shares_both_ways_at_any_offset(host, key):
    array = np.arange(12, dtype=np.uint32)
    view = array[key, ...]
    t = host.from_dlpack(view)
    run(host, bump, [t], t.size)
    back = as_numpy(t)  # waits for the kernel
    assert back.shape == view.shape and np.shares_memory(back, array) == bool(view.size)
    np.testing.assert_array_equal(array[key], np.arange(12)[key] + 1)
    own = u32(host, range(12))
    as_numpy(own[key])[...] = 99
    np.testing.assert_array_equal(own.numpy()[key], 99)


def test_bf16_and_bool_cross(host):
    for dtype in ml_dtypes.bfloat16, np.bool_:
        array = np.zeros(3, dtype)
        t = host.from_dlpack(array)
        np.asarray(t, copy=False)[1] = 1
        assert t.dtype.dtype == dtype and array.tolist() == values(t) == [0, 1, 0]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.arange(6, dtype=np.int32)[::-1], "backwards"),
        (np.ones(2), "no ferrule dtype"),
        (np.ones(2, ">f4"), "byte order"),
        (np.frombuffer(bytes(9), np.float32, offset=1), "multiple of 4"),
    ],
)
def test_what_cannot_be_shared_is_refused_unless_a_copy_is_asked_for(host, array, message):
    with pytest.raises(BufferError, match=message):
        host.from_dlpack(array)
    assert values(host.from_dlpack(array, copy=True)) == array.tolist()


def test_read_only_memory_stays_read_only(host, tmp_path):
    np.save(tmp_path / "weights.npy", np.arange(4, dtype=np.uint32))
    t, out = (
        host.from_dlpack(np.load(tmp_path / "weights.npy", mmap_mode="r")),
        host.zeros(4, fr.u32),
    )
    tape, cb = capture(host, affine, [out, t, 0], 4), host.command_buffer()
    tape.replay()
    assert values(out) == [0, 3, 6, 9]
    writes = [
        lambda: cb.dispatch(bump, [t], 4), lambda: cb.fill(t, 0), lambda: cb.copy(out, t),
        lambda: t.write(0), lambda: t.write(0, ordered=False), lambda: tape.rebind(out, t),
    ]  # fmt: skip
    for write in writes:
        with pytest.raises(fr.BindError, match="read-only"):
            write()
    assert not as_numpy(t).flags.writeable and as_numpy(out).flags.writeable
    with pytest.raises(BufferError, match="legacy"):
        t.__dlpack__()


def test_an_import_keeps_its_producer_alive_and_no_longer(host):
    array = np.zeros(4, np.uint32)
    alive, t = weakref.ref(array), host.from_dlpack(array)
    del array
    assert alive() is not None
    del t
    assert alive() is None


def test_exported_memory_outlives_its_tensor_and_device(backend):
    with fr.Device(backend) as dev:
        capsule = u32(dev, [1, 2, 3]).__dlpack__()
        litter = [u32(dev, [9, 9, 9]) for _ in range(4)]
    del dev, litter
    other = fr.Device(backend)
    assert values(other.from_dlpack(capsule)) == [1, 2, 3]
    with pytest.raises(BufferError, match="consumed"):
        other.from_dlpack(capsule)


def test_the_fields_of_an_export(dev):
    t, release = dev.zeros((4, 3), fr.bf16), hold(dev)
    with dev.command_buffer() as cb:
        cb.fill(t, 1)
    capsule = t[1:].__dlpack__(stream=-1, max_version=(1, 3))  # with -1, nothing waits
    release()
    fields = look_inside(capsule, NAME).contents
    assert (fields.major, fields.code, fields.bits, fields.flags) == (1, 4, 16, 0)
    assert (fields.shape[:2], fields.strides[:2]) == ([3, 3], [3, 1])
    assert tuple(fields.device) == t.__dlpack_device__()
    if dev.backend == "metal":
        assert fields.byte_offset >= 6  # `data` is the MTLBuffer itself
    else:
        assert (fields.data, fields.byte_offset) == (t.gpu_address + 6, 0)
    copied = t.__dlpack__(max_version=(1, 0), copy=True)
    assert look_inside(copied, NAME).contents.flags == 2
    assert not dev.from_dlpack(copied).overlaps(t)
    for bad in {"stream": 0}, {"dl_device": (10, 0)}:
        with pytest.raises(BufferError):
            t.__dlpack__(**bad)


def test_an_export_to_the_host(dev):
    """From CUDA it is a copy, and says so."""
    is_copy, on_host = dev.backend == "cuda", {"dl_device": (1, 0), "max_version": (1, 0)}
    for dtype, code in (fr.bf16, 4), (fr.f16, 2), (fr.bool_, 6), (fr.u64, 1):
        array = (np.arange(6).reshape(3, 2) % 5).astype(dtype.dtype)
        t = dev.tensor(array)
        capsule = t[1:].__dlpack__(**on_host)
        fields = look_inside(capsule, NAME).contents
        assert (fields.code, fields.bits, fields.flags) == (code, 8 * dtype.itemsize, 2 * is_copy)
        assert (fields.device[:], fields.shape[:2]) == ([1, 0], [2, 2])
        assert ctypes.string_at(fields.data, array[1:].nbytes) == array[1:].tobytes()
    assert as_numpy(t[1, 1]).tolist() == 3 and as_numpy(t[:0]).shape == (0, 2)
    assert values(fr.Device("cpu").from_dlpack(t.__dlpack__(dl_device=(1, 0)))) == array.tolist()
    if is_copy:
        assert dev.empty(1, fr.bf16).__cuda_array_interface__["typestr"] == "<V2"
        with pytest.raises(BufferError, match="numpy"):
            t.__dlpack__(**on_host, copy=False)


def test_array_protocol_waits_copies_and_reports_errors(dev):
    t = u32(dev, [1, 2])
    run(dev, bump, [t], 2)
    array = np.asarray(t, np.float64)
    assert (array.tolist(), array.dtype) == ([2, 3], np.float64)
    assert hasattr(t, "__cuda_array_interface__") == (dev.backend == "cuda")
    cb = out_of_bounds(dev)
    cb.dispatch(bump, [t], 2)
    failed = cb.commit()
    for call in lambda: np.asarray(t), t.__dlpack__, failed.wait:
        with pytest.raises(fr.KernelError):
            call()


def test_imports_released_by_completion_never_deadlock_on_the_gil(backend):
    passes(
        "cpu" if backend.startswith("cuda") else backend,
        """
        import weakref
        dev, alive = fr.Device(), []
        for step in range(1000):
            array, cb = np.zeros(64, np.uint32), dev.command_buffer()
            alive.append(weakref.ref(array))
            cb.dispatch(bump, [dev.from_dlpack(array)], 64)
            pending = cb.commit_then(lambda _: None)
            del array, cb
            [pending.wait, dev.synchronize, dev.stats][step % 3]()
        dev.close()
        assert not any(reference() is not None for reference in alive)
        """,
    )


def test_an_address_in_several_imports_binds_the_furthest_reaching(dev):
    if dev.backend != "cpu":
        pytest.skip("only on the CPU do two imports have one address")
    array = np.ones(16, np.uint32)
    frozen = array.view()
    frozen.flags.writeable = False
    imports = [dev.from_dlpack(part) for part in (array, array[:4], frozen)]
    with dev.binder() as b:
        b.set_pipeline(bump)
        b.bind_addr(imports[0].gpu_address, 0)
        b.dispatch_1d(16)
    dev.synchronize()
    assert array.tolist() == [2] * 16


def test_an_export_to_the_host_waits_for_readers_that_are_not_held(dev):
    if dev.backend == "cuda":
        pytest.skip("an export on CUDA is ordered on the consumer's stream")
    x, totals = u32(dev, [1, 2, 3]), dev.zeros((2, 1), fr.u32)
    rounds = rounds_for(dev, 0.2)
    run(dev, slow_sum, [totals[0], x, rounds], 1)
    np.from_dlpack(x[1:], device="cpu")[:] = 10
    assert values(totals[0]) == [6]

    # Waiting for a held reader would be a deadlock. It reads what is there when it starts.
    run(dev, slow_sum, [totals[0], x, rounds], 1)
    release = hold(dev)
    run(dev, slow_sum, [totals[1], x, 0], 1)
    np.from_dlpack(x, device="cpu")[:] = 100
    release()
    assert values(totals) == [[21], [300]]

    cb = dev.command_buffer()
    cb.dispatch(slow_sum, [totals[0], x, 0], 1)
    pending, deferred = cb.enqueue_then(id)
    np.asarray(x, copy=False)[:] = 7
    deferred.commit()
    pending.wait()
    assert values(totals[0]) == [21]


def test_a_callback_may_export_what_running_work_reads(dev):
    if dev.backend == "cuda":
        pytest.skip("an export on CUDA is ordered on the consumer's stream")
    x, total, release, seen = u32(dev, [4]), u32(dev, [0]), hold(dev), []
    pending = dev.command_buffer().commit_then(lambda _: seen.append(np.asarray(x, copy=False)))
    run(dev, slow_sum, [total, x, 30_000_000], 1)
    release()
    pending.wait()
    assert seen == [4] and total.numpy(ordered=False) == 4
