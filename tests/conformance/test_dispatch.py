"""Arguments, grids, copies and fills, and the life of a command buffer."""

import struct

import numpy as np
import pytest

import ferrule as fr
from common import affine, bump, reverse_tile, run, saxpy, store, u32, values, visit


@pytest.fixture(params=["direct", "tape"])
def finish(request):
    return lambda cb: (cb.commit() if request.param == "direct" else cb.capture().replay()).wait()


@pytest.mark.parametrize("threads", [1, 31, 33, 257, 70_001])
def test_each_thread_runs_exactly_once(dev, finish, threads):
    x, cb = dev.zeros(threads + 300, fr.u32), dev.command_buffer()
    cb.dispatch(bump, [x], threads=threads)
    finish(cb)
    assert values(x) == [1] * threads + [0] * 300


@pytest.mark.parametrize(
    ("form", "grid", "group", "covered"),
    [
        ("dispatch_threads", (7, 5, 3), (4, 2, 2), (7, 5, 3)),
        ("dispatch_threads", (33, 2), None, (33, 2, 1)),
        ("dispatch_threads", 9, 100, (9, 1, 1)),
        ("dispatch_groups", (2, 3, 2), (3, 2, 2), (6, 6, 4)),
        ("dispatch_groups", [np.int64(5)], [7], (35, 1, 1)),
    ],
)
def test_grids_in_three_dimensions(dev, finish, form, grid, group, covered):
    counts, cb = dev.zeros((5, 7, 40), fr.u32), dev.command_buffer()
    getattr(cb, form)(visit, [counts], grid, group)
    finish(cb)
    expected = np.zeros(counts.shape, np.uint32)
    expected[: covered[2], : covered[1], : covered[0]] = 1
    np.testing.assert_array_equal(counts.numpy(), expected)


def test_scalars_take_the_parameters_type(dev):
    x = dev.tensor([1.0])
    for a in (
        2.5,
        np.float32(2.5),
        np.float64(2.5),
        fr.bf16(2.5),
        np.array(2.5),
        struct.pack("f", 2.5),
    ):
        y = dev.zeros(1, fr.f32)
        run(dev, saxpy, (x, y, a), 1)
        assert values(y) == [2.5]
    out = dev.zeros(1, fr.u32)
    for value in 2**32 - 1, True, np.uint8(200), np.bool_(True), 7.0:
        run(dev, store, [out, value], 1)
        assert values(out) == [int(value)]


def test_read_write_same_and_inline_bytes(dev, finish):
    x, cb = u32(dev, range(8)), dev.command_buffer()
    cb.dispatch(affine, [fr.Write(x, 24), fr.Same(0, 4), 1], 2)
    cb.dispatch(affine, [x.buffer, fr.Read(x, offset=24), 0], 1)
    data = bytearray(struct.pack("2I", 100, 200))
    cb.dispatch(affine, [x[3:], data, 0], 2)
    data[:] = bytes(8)
    cb.dispatch(affine, [x[2:3], x[2:3], 1], 1)
    cb.dispatch(bump, [fr.Write(x, x.nbytes)], 0)
    finish(cb)
    assert values(x) == [12, 1, 7, 300, 600, 5, 4, 7]


def test_same_may_name_a_later_argument(dev):
    x = dev.tensor([1.0, 10.0])
    run(dev, saxpy, [fr.Same(1, 4), x, 2], 1)
    assert values(x) == [21, 10]


def test_dynamic_threadgroup_memory(dev, finish):
    x, cb = u32(dev, range(64)), dev.command_buffer()
    cb.dispatch(reverse_tile, [x], 64, threadgroup_memory=[128])
    limit = dev.limits.max_threadgroup_memory
    cb.dispatch_groups(reverse_tile, [x], 1, threadgroup_memory=[limit])
    finish(cb)
    assert values(x) == [*range(32), *range(63, 31, -1)]


Bind, Dispatch = fr.BindError, fr.DispatchError
REFUSALS = [
    (Bind, "takes 3 arguments .* 2 were", lambda cb, x: cb.dispatch(affine, [x, x], 1)),
    (Bind, "32 arguments .* 31", lambda cb, x: cb.dispatch(affine, [x] * 32, 1)),
    (Bind, "takes f32, but the tensor is u32", lambda cb, x: cb.dispatch(saxpy, [x, x, 1], 1)),
    (Bind, "-1 does not fit u32", lambda cb, x: cb.dispatch(store, [x, -1], 1)),
    (Bind, "4294967296 does not fit", lambda cb, x: cb.dispatch(store, [x, 2**32], 1)),
    (Bind, "1.5 does not fit", lambda cb, x: cb.dispatch(store, [x, 1.5], 1)),
    (Bind, "does not fit", lambda cb, x: cb.dispatch(store, [x, 10**400], 1)),
    (Bind, "not fit f32", lambda cb, x: cb.dispatch(saxpy, [x.buffer, x.buffer, 1e39], 1)),
    (Bind, "but a scalar was given", lambda cb, x: cb.dispatch(store, [1, 1], 1)),
    (Bind, "but a tensor or buffer", lambda cb, x: cb.dispatch(store, [x, x], 1)),
    (Bind, "as fr.Read", lambda cb, x: cb.dispatch(bump, [fr.Read(x)], 1)),
    (Bind, "constant bytes", lambda cb, x: cb.dispatch(bump, [bytes(4)], 1)),
    (Bind, "4100 bytes.* 4096", lambda cb, x: cb.dispatch(affine, [x, bytes(4100), 1], 1)),
    (Bind, "0 bytes", lambda cb, x: cb.dispatch(affine, [x, b"", 1], 1)),
    (Bind, "6 bytes are not", lambda cb, x: cb.dispatch(affine, [x, bytes(6), 1], 1)),
    (Bind, "8 bytes were given", lambda cb, x: cb.dispatch(store, [x, bytes(8)], 1)),
    (Bind, "offset 260 .* 256", lambda cb, x: cb.dispatch(bump, [fr.Write(x, 260)], 0)),
    (Bind, "not aligned", lambda cb, x: cb.dispatch(bump, [fr.Write(x, 2)], 1)),
    (Bind, "offset is -4", lambda cb, x: fr.Read(x, -4)),
    (Bind, r"Same\(1\)", lambda cb, x: cb.dispatch(affine, [fr.Same(1, 0), x, 1], 1)),
    (Bind, r"Same\(2\)", lambda cb, x: cb.dispatch(affine, [x, fr.Same(2, 0), 1], 1)),
    (Bind, r"Same\(9\)", lambda cb, x: cb.dispatch(affine, [x, fr.Same(9, 0), 1], 1)),
    (Bind, "rank 3, but was given rank 1", lambda cb, x: cb.dispatch(visit, [x], 1)),
    (Bind, "256 bytes and .* 4", lambda cb, x: cb.copy(x, x[:1])),
    (Bind, "does not convert", lambda cb, x: cb.copy(x, x.view(fr.f32))),
    (Bind, "-1 does not fit", lambda cb, x: cb.fill(x, -1)),
    (Dispatch, "4294967296.* 4294967295", lambda cb, x: cb.dispatch(bump, [x], 2**32)),
    (Dispatch, "is -1", lambda cb, x: cb.dispatch(bump, [x], -1)),
    (Dispatch, "index=fr.i64", lambda cb, x: cb.dispatch(bump, [x], 2**31)),
    (Dispatch, "4 dimensions", lambda cb, x: cb.dispatch_groups(bump, [x], (1, 1, 1, 1))),
    (Dispatch, "at least 1", lambda cb, x: cb.dispatch_threads(bump, [x], 4, 0)),
    (Dispatch, "has no size", lambda cb, x: cb.dispatch(reverse_tile, [x], 32)),
    (Dispatch, "whole groups", lambda cb, x: cb.dispatch(reverse_tile, [x], 33, [128])),
    (Dispatch, "workgroup_size", lambda cb, x: cb.dispatch_groups(reverse_tile, [x], 1, 16, [128])),
    (Dispatch, "1073741824 bytes", lambda cb, x: cb.dispatch(reverse_tile, [x], 32, [2**30])),
    (TypeError, "dev.tensor", lambda cb, x: cb.dispatch(bump, [np.zeros(4, np.uint32)], 1)),
    (TypeError, "slot 1 .* str", lambda cb, x: cb.dispatch(store, [x, "1"], 1)),
    (TypeError, "list or tuple", lambda cb, x: cb.dispatch(bump, x, 1)),
    (TypeError, "integer, not float", lambda cb, x: cb.dispatch(bump, [x], 1.0)),
    (TypeError, "@fr.kernel", lambda cb, x: cb.dispatch(print, [x], 1)),
]


def test_a_refused_call_changes_nothing(dev):
    x, cb = dev.zeros(64, fr.u32), dev.command_buffer()
    for error, message, call in REFUSALS:
        cb.dispatch(bump, [x], 64)
        with pytest.raises(error, match=message):
            call(cb, x)
    assert cb.barriers() == len(REFUSALS) - 1
    cb.commit()
    assert values(x) == [len(REFUSALS)] * 64


def test_a_group_above_the_pipelines_limit_names_the_kernel_and_the_limit(dev):
    pipeline, cb = dev.pipeline(bump), dev.command_buffer()
    x = dev.zeros(pipeline.max_threads, fr.u32)
    with pytest.raises(fr.DispatchError, match=f"'bump'.* limit is {pipeline.max_threads}"):
        cb.dispatch_groups(pipeline, [x], 1, pipeline.max_threads + 1)
    cb.dispatch_groups(pipeline, [x], 1, pipeline.max_threads)
    cb.commit()
    assert x.numpy().all() and pipeline.simd_width == 32


def test_another_devices_things_are_refused(dev, backend):
    with fr.Device(backend) as other:
        x, foreign, cb = dev.zeros(1, fr.u32), other.zeros(1, fr.u32), dev.command_buffer()
        calls = [
            lambda: cb.dispatch(bump, [foreign], 1),
            lambda: cb.dispatch(other.pipeline(bump), [x], 1),
            lambda: cb.copy(foreign, x),
            lambda: cb.fill(foreign, 1),
            lambda: cb.execute(other.command_buffer().capture()),
            lambda: dev.argument_table([foreign]),
            lambda: dev.pipeline(other.pipeline(bump)),
        ]
        for call in calls:
            with pytest.raises(ValueError, match="another device"):
                call()
    with pytest.raises(fr.BindError, match="another device"):
        cb.dispatch(bump, [foreign], 1)


def test_copies_match_memmove_at_any_alignment(dev, finish):
    rng = np.random.default_rng(0)
    expected = rng.integers(0, 256, 300_000, dtype=np.uint8)
    x, cb = dev.tensor(expected), dev.command_buffer()
    cases = [(0, 160_000, 100_003), (4, 150_008, 70_002), (1, 0, 200_000), (16, 32, 99), (5, 5, 9)]
    cases += rng.integers(0, 100, (30, 3)).tolist()
    for source, destination, size in cases:
        cb.copy(x[source : source + size], x[destination : destination + size])
        expected[destination : destination + size] = expected[source : source + size].copy()
    finish(cb)
    np.testing.assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(fr.u8, 7), (fr.i16, -2), (fr.bf16, 1.5), (fr.f16, 0.1), (fr.f32, -0.0), (fr.i32, -1),
     (fr.u32, 0x12341234), (fr.i64, -(2**40) - 3), (fr.u64, 2**32 + 1), (fr.bool_, True)],
)  # fmt: skip
def test_a_fill_sets_exactly_its_elements(dev, finish, dtype, value):
    x, cb = dev.zeros(50_000, dtype), dev.command_buffer()
    expected = np.zeros(x.shape, dtype.dtype)
    for part in slice(0, 21), slice(23, 24), slice(25, 49_990):
        cb.fill(x[part], value)
        expected[part] = value
    finish(cb)
    assert x.numpy().tobytes() == expected.tobytes()


def test_only_a_commit_or_a_clean_exit_runs_the_work(dev):
    x = dev.zeros(1, fr.u32)

    def recorded():
        cb = dev.command_buffer()
        cb.dispatch(bump, [x], 1)
        return cb

    recorded()
    recorded().abandon()
    recorded().capture()
    with pytest.raises(KeyError), recorded():
        raise KeyError
    x.write([10])  # none of them is open any more
    with recorded():
        pass
    with recorded() as cb:
        cb.commit()
    assert values(x) == [12]
    assert (dev.stats().dispatches, dev.stats().submissions) == (2, 2)


@pytest.mark.parametrize("ending", ["commit", "capture", "abandon"])
def test_a_closed_command_buffer_refuses(dev, ending):
    x, cb = dev.zeros(1, fr.u32), dev.command_buffer()
    getattr(cb, ending)()
    for call in cb.commit, cb.capture, cb.abandon, cb.binder, lambda: cb.fill(x, 1):
        with pytest.raises(fr.StateError, match=f"already {ending}"):
            call()


def test_open_command_buffers_run_in_commit_order(dev):
    x, first, second = u32(dev, [1]), dev.command_buffer(), dev.command_buffer()
    first.dispatch(affine, [x, x, 1], 1)
    second.dispatch(affine, [x, x, 2], 1)
    second.commit()
    first.commit()
    assert values(x) == [16]


def test_long_chains_of_mixed_kernels_and_grids(dev, finish):
    """Every length takes another path through CUDA's reused graphs."""
    rng = np.random.default_rng(1)
    expected = np.zeros(700, np.uint32)
    x = u32(dev, expected)
    for length in 7, 8, 9, 64, 127, 127, 300:
        cb = dev.command_buffer()
        for which, n, k in rng.integers((0, 1, 0), (5, 700, 1000), (length, 3)).tolist():
            if which == 0:
                cb.dispatch(bump, [x], n)
                expected[:n] += 1
            elif which == 1:
                cb.fill(x[n : n + 1], k)
                expected[n] = k
            else:
                cb.dispatch(affine, [x, x, k], n)
                expected[:n] = expected[:n] * 3 + k
        finish(cb)
    np.testing.assert_array_equal(x.numpy(), expected)
