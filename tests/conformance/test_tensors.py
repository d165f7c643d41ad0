import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import ferrule as fr
from common import bump, capture, hold, run, slow_sum, store, u32, values

DTYPES = ["f32", "f16", "bf16", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "bool_"]
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_round_trips_under_each_of_its_names(dev, name):
    dtype = getattr(fr, name)
    data = np.array([[0, 1, 1], [1, 0, 1]]).astype(dtype.dtype)
    for spelling in dtype, name, dtype.dtype, dtype.dtype.type, None:
        t = dev.tensor(data, spelling)
        assert (t.dtype, t.shape, t.nbytes) == (dtype, (2, 3), data.nbytes)
        np.testing.assert_array_equal(t.numpy(), data, strict=True)


@pytest.mark.parametrize(
    "array",
    [
        GRID.T,
        GRID[::2, 1::3],
        GRID[::-1, ::-1],
        np.broadcast_to(GRID[0], (3, 6)),
        GRID.astype(">f4"),
        GRID.astype(">f8").T,
        np.asfortranarray(GRID),
        np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1),
        GRID.tolist(),
        np.float64(2.5),
    ],
    ids=lambda array: f"{type(array).__name__}{np.shape(array)}",
)
def test_any_layout_gives_numpys_values(dev, array):
    t, other = dev.tensor(array), dev.empty(np.shape(array), fr.f32)
    other.write(array)
    assert t.dtype is fr.f32
    assert values(t) == values(other) == np.asarray(array).tolist()


@pytest.mark.parametrize(
    ("data", "dtype", "culprit"),
    [
        ([1, 256], fr.u8, "256"),
        (np.array([3, -1]), fr.u32, "-1"),
        ([0.0, 1.5, 2.0], fr.i32, "1.5"),
        ([np.nan], fr.i64, "nan"),
        (np.array([2.0**63]), fr.i64, "9.2"),
        (np.array([np.inf], ml_dtypes.bfloat16), fr.i8, "inf"),
        ([2**64], fr.u64, str(2**64)),
        ([2], fr.bool_, "2"),
    ],
)
def test_a_value_that_an_integer_type_cannot_hold_is_refused(dev, data, dtype, culprit):
    with pytest.raises(fr.BindError, match=f"value {culprit}.* does not fit {dtype}"):
        dev.tensor(data, dtype)


def test_a_lone_integer_past_64_bits_is_refused(dev):
    with pytest.raises(fr.BindError, match=f"value {2**64} .* does not fit u64"):
        dev.tensor(2**64, fr.u64)


def test_large_integers_in_a_list_stay_exact(dev):
    assert values(dev.tensor([2**64 - 1, 1], fr.u64)) == [2**64 - 1, 1]


@pytest.mark.parametrize("data", ["text", [1j], [None], np.zeros(2, "datetime64[s]"), {1: 2}])
def test_data_that_is_not_real_numbers_is_a_type_error(dev, data):
    for dtype in None, fr.f32, fr.i32:
        with pytest.raises(TypeError, match="real numbers"):
            dev.tensor(data, dtype)


@pytest.mark.parametrize("shape", [(0,), (3, 0), ()])
def test_empty_and_zero_rank_tensors_work_everywhere(dev, shape):
    t, other, seen, event = dev.zeros(shape, fr.u32), dev.empty(shape, fr.u32), [], dev.event()
    t.write(np.full(shape, 4))
    capture(dev, bump, [t], t.size).replay()
    cb = dev.command_buffer()
    cb.dispatch(bump, [t], t.size)
    cb.fill(other, 1)
    cb.copy(t, other)
    cb.signal_event(event, 1)
    cb.commit_then(seen.append).wait()
    assert (seen, event.value) == ([None], 1)
    np.testing.assert_array_equal(other.numpy(), np.full(shape, 6, np.uint32), strict=True)


@pytest.mark.parametrize(
    "key",
    [1, -1, slice(1, 3), slice(-1, None), slice(3, 1), slice(9, 99), (1, 2), (2, slice(1, 4)),
     (slice(1, 2), slice(2, 4)), (slice(1, 3), slice(None)), np.int64(2), slice(0, 1, 5)],
    ids=str,
)  # fmt: skip
def test_indexing_follows_numpy(dev, key):
    np.testing.assert_array_equal(dev.tensor(GRID)[key].numpy(), GRID[key], strict=True)


def test_views_share_memory(dev):
    buffer = dev.buffer(64)
    t = buffer.view(fr.u32, (2, 4), offset=16)
    assert (t.buffer, t.offset, t.gpu_address) == (buffer, 16, buffer.gpu_address + 16)
    t[1].write([1, 2, 3, 0x01020304])
    assert values(t.reshape(-1, 2)[3]) == [3, 0x01020304]
    assert values(t.view(fr.u8)[1, 12:]) == [4, 3, 2, 1]
    assert buffer.numpy()[32:36].tolist() == [1, 0, 0, 0]
    assert t.overlaps(buffer) and not t[0].overlaps(t[1])


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (fr.BindError, "step -2", lambda t: t[::-2]),
        (IndexError, "index 4", lambda t: t[4]),
        (IndexError, "3 indices", lambda t: t[0, 0, 0]),
        (TypeError, "integer or a slice", lambda t: t[1.0]),
        (fr.BindError, "24 elements", lambda t: t.reshape(5, -1)),
        (fr.BindError, "-4", lambda t: t.reshape(-4, -6)),
        (fr.BindError, "multiple of 8", lambda t: t.reshape(8, 3).view(fr.i64)),
        (fr.BindError, "not aligned", lambda t: t.buffer.view(fr.f32, 1, 2)),
        (fr.BindError, "96", lambda t: t.buffer.view(fr.f32, 24, 4)),
        (fr.BindError, "offset -4", lambda t: t.buffer.view(fr.f32, 1, -4)),
        (fr.BindError, r"shape \(6, 4\)", lambda t: t.write(GRID.T)),
        (fr.BindError, "3 bytes", lambda t: t.buffer.write(b"abc")),
        (fr.BindError, "-1", lambda t: t.device.empty(-1, fr.f32)),
        (fr.BindError, "not supported", lambda t: t.device.empty(1, np.float64)),
        (TypeError, "shape", lambda t: t.device.empty(1.5, fr.f32)),
        (fr.OutOfMemoryError, "limit", lambda t: t.device.zeros((2**40, 2**40), fr.f32)),
        (TypeError, "numpy", pickle.dumps),
        (TypeError, "numpy", copy.deepcopy),
    ],
)
def test_bad_views_and_shapes_are_refused(dev, error, message, call):
    t = dev.tensor(GRID)
    with pytest.raises(error, match=message):
        call(t)
    assert values(t) == GRID.tolist()


def test_freed_memory_is_reused_and_zeroed(dev):
    for size in 1000, 1 << 20:
        dirty = u32(dev, np.full(size, 7))
        address = dirty.gpu_address
        assert dev.stats().bytes_in_use == 4 * size
        del dirty
        assert dev.stats().bytes_in_use == 0
        clean = dev.zeros(size, fr.u32)
        assert clean.gpu_address == address and not clean.numpy().any()
        del clean


def test_a_write_joins_the_queue_and_copies_its_data(dev):
    x, sums = u32(dev, [1, 2]), dev.zeros(2, fr.u32)
    release, data = hold(dev), np.array([10, 20], np.uint32)
    run(dev, slow_sum, [sums[:1], x, 1000], 1)
    x.write(data)
    data[:] = 0
    run(dev, slow_sum, [sums[1:], x, 0], 1)
    release()
    assert values(sums) == [3, 30]


def test_a_write_may_not_overtake_an_open_command_buffer(dev):
    x = dev.zeros(4, fr.u32)
    with dev.command_buffer() as cb:
        cb.dispatch(bump, [x[:2]], 2)
        cb.signal_event(dev.event(), 1)
        x[2:].write([5, 5])
        with pytest.raises(fr.StateError, match="overtake"):
            x[1:3].write([9, 9])
    x[:1].write([8])
    assert values(x) == [8, 1, 5, 5]


def test_a_read_waits_only_for_the_writers_of_its_bytes(dev):
    x = u32(dev, [1, 2])
    release = hold(dev)
    run(dev, store, [x[:1], 9], 1)
    assert values(x[1:]) == [2]
    assert x.numpy(ordered=False).tolist() == [1, 2]
    x[1:].write([5], ordered=False)
    assert values(x[1:]) == [5]
    release()
    assert values(x) == [9, 5]


def test_a_closed_device_refuses_everything(dev):
    x, cb, tape = dev.zeros(1, fr.u32), dev.command_buffer(), dev.command_buffer().capture()
    dev.close()
    dev.close()
    calls = [
        x.numpy, x.__dlpack__, cb.commit, tape.replay, dev.synchronize, dev.command_buffer,
        dev.binder, dev.event, lambda: x.write([1]), lambda: dev.empty(1, fr.f32),
        lambda: cb.dispatch(bump, [x], 1), lambda: dev.pipeline(bump),
    ]  # fmt: skip
    for call in calls:
        with pytest.raises(fr.StateError, match="closed"):
            call()


def test_a_backend_asked_for_by_name_never_falls_back(backend, monkeypatch):
    for name in "gpu", f"{backend}:99", "":
        with pytest.raises(fr.UnavailableError):
            fr.Device(name)
    for entry in fr.devices():
        if not entry.available and entry.backend != "cpu":
            with pytest.raises(fr.UnavailableError):
                fr.Device(entry.backend)
    monkeypatch.setenv("FERRULE_DEVICE", backend)
    assert fr.Device().backend == backend.split(":")[0]


def test_bytes_are_not_taken_for_wider_values(dev):
    for call in lambda: dev.tensor(bytes(8), fr.f32), lambda: dev.zeros(8).write(bytes(8)):
        with pytest.raises(TypeError, match="frombuffer"):
            call()
