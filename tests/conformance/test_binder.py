import struct

import numpy as np
import pytest

import ferrule as fr
from common import affine, bump, reverse_tile, saxpy, slow_sum, store, u32, values, visit


def test_slots_keep_their_values_between_dispatches_and_pipelines(dev):
    x, y = u32(dev, range(32)), dev.zeros(32, fr.u32)
    with dev.binder() as b:
        b.set_pipeline(dev.pipeline(affine))
        b.bind_tensor(y, 0)
        b.bind_tensor(x, 1)
        b.bind_u32(1, 2)
        b.bind_tensor(x, 30)
        b.dispatch_1d(32)
        b.bind_buffer(x.buffer, 1, offset=120)
        b.dispatch(1, 2)
        b.set_pipeline(bump)
        b.dispatch_1d(1)
        b.dispatch_1d(0)
    b.submitted.wait()
    assert values(y) == [92, 94, *range(7, 95, 3)]
    assert (dev.stats().dispatches, dev.stats().barriers, dev.stats().submissions) == (3, 2, 1)


def test_each_scalar_bind_and_bytes_in_both_roles(dev):
    y, total = dev.zeros(2, fr.f32), dev.zeros(1, fr.u32)
    with dev.binder() as b:
        b.set_pipeline(saxpy)
        b.bind_bytes(np.array([1, 2], np.float32), 0)
        b.bind_tensor(y, 1)
        b.bind_f32(0.5, 2)
        b.dispatch_1d(2)
        b.bind_f32(10, 0)
        b.bind_bytes(struct.pack("f", 3), 2)
        b.dispatch_1d(1)
        b.set_pipeline(slow_sum)
        b.bind_tensor(total, 0)
        b.bind_u32(77, 1)
        b.bind_i32(-5, 2)
        b.dispatch_1d(1)
    assert (values(y), values(total)) == ([30.5, 1], [77])


def test_constants_are_aligned_distinct_and_bindable_by_address(dev):
    out = dev.zeros((3, 1), fr.u32)
    with dev.binder() as b:
        addresses = [b.materialize_bytes(bytes(size)) for size in (1, 3, 17, 70_000, 2)]
        assert len(set(addresses)) == 5 and not any(address % 16 for address in addresses)
        pair = b.materialize_bytes(struct.pack("2I", 5, 6))
        ones = np.ones(dev.limits.max_constant_bytes // 4, np.uint32)
        b.set_pipeline(slow_sum)
        b.bind_i32(0, 2)
        for row, address in zip(out, (pair, pair + 4, b.bind_bytes(ones, 9)), strict=True):
            b.bind_addr(row.gpu_address, 0)
            b.bind_addr(address, 1)
            b.dispatch_1d(1)
    assert values(out) == [[11], [6], [ones.size]]


def test_an_address_is_tracked_and_kept_alive_like_its_owner(dev):
    x, out, cb = u32(dev, [1, 2]), dev.zeros(1, fr.u32), dev.command_buffer()
    cb.dispatch(bump, [x], 2)
    with cb.binder() as b:
        b.set_pipeline(affine)
        b.bind_tensor(out, 0)
        b.bind_addr(x.gpu_address + 4, 1)
        b.bind_u32(fr.Param("k"), 2)
        b.dispatch_1d(1)
    tape = cb.capture()
    del x
    litter = u32(dev, [50, 50])
    tape.replay(k=100)
    assert (tape.barriers(), values(out), values(litter)) == (1, [109], [50, 50])


def test_the_grid_helpers(dev):
    counts = dev.zeros((3, 4, 40), fr.u32)
    with dev.binder() as b:
        b.set_pipeline(visit)
        b.bind_tensor(counts, 0)
        b.dispatch_2d(33, 2)
        b.dispatch_3d(5, 4, 3)
        b.dispatch_2d_tg(2, 3, 7)
        b.dispatch((1, 2, 1), (2, 2, 2))
        b.dispatch_2d(0, 9)
        b.dispatch_3d(9, 9, 0)
        b.dispatch_2d_tg(9, 9, 0)
    expected = np.zeros(counts.shape)
    for x, y, z in (33, 2, 1), (5, 4, 3), (14, 3, 1), (2, 4, 2):
        expected[:z, :y, :x] += 1
    np.testing.assert_array_equal(counts.numpy(), expected)


def test_threadgroup_memory(dev):
    x = u32(dev, range(32))
    with dev.binder() as b:
        b.set_threadgroup_memory(0, 128)
        b.set_pipeline(reverse_tile)
        b.bind_tensor(x, 0)
        b.dispatch(1, 32)
    assert values(x) == list(reversed(range(32)))


def test_argument_tables_stick_and_never_change(dev):
    x, y = dev.zeros(1, fr.u32), dev.zeros(1, fr.u32)
    first, second = dev.argument_table([x, x, 1]), dev.argument_table([y, x, 2])
    with dev.binder() as b:
        b.set_pipeline(affine)
        assert [b.adopt_argument_table(t) for t in (second, first, first)] == [True, True, False]
        b.latch_argument_table()
        b.dispatch_1d(1)
        assert not b.adopt_argument_table(first)
        b.bind_u32(10, 2)
        b.dispatch_1d(1)
        assert b.adopt_argument_table(first)
        b.dispatch_1d(1)
        b.adopt_argument_table(second)
        b.dispatch_1d(1)
    assert (values(x), values(y)) == ([40], [122])


@pytest.mark.parametrize(("mode", "barriers"), [("auto", 1), ("always", 3), ("explicit", 1)])
def test_barrier_modes_are_latched_per_scope(dev, mode, barriers):
    x, cb = dev.zeros((2, 1), fr.u32), dev.command_buffer()
    with cb.binder(barriers=mode) as b:
        assert b.needs_explicit_barriers == (mode == "explicit")
        b.set_pipeline(bump)
        for _ in range(2):
            for row in x:
                b.bind_tensor(row, 0)
                b.dispatch_1d(1)
            if b.needs_explicit_barriers:
                b.barrier()
        assert cb.barriers() == barriers
    assert cb.barriers() == barriers
    cb.commit()
    assert values(x) == [[2], [2]]


def test_explicit_scopes_are_ordered_as_wholes(dev):
    x, cb = u32(dev, [1]), dev.command_buffer()
    cb.dispatch(affine, [x, x, 1], 1)
    for k in 2, 3:
        with cb.binder("explicit") as b:
            b.set_pipeline(affine)
            b.adopt_argument_table(dev.argument_table([x, x, k]))
            b.dispatch_1d(1)
    cb.dispatch(affine, [x, x, 4], 1)
    assert cb.barriers() == 3
    cb.commit()
    assert values(x) == [139]


def test_a_barrier_is_honoured_where_none_is_needed(dev):
    x, cb = dev.zeros((2, 1), fr.u32), dev.command_buffer()
    with cb.binder() as b:
        b.set_pipeline(bump)
        for row in x:
            b.bind_tensor(row, 0)
            b.dispatch_1d(1)
            b.barrier()
    assert cb.barriers() == 1


def dispatching(kernel, *setup):
    def call(b, x):
        b.set_pipeline(kernel)
        for step in setup:
            step(b)
        b.dispatch(1, 32)

    return call


def stale_address(b, x):
    b.bind_addr(x.device.empty(1 << 20, fr.u8).gpu_address + 4096, 0)


Bind, Dispatch = fr.BindError, fr.DispatchError


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (Bind, "slot 31 .* 0 to 30", lambda b, x: b.bind_tensor(x, 31)),
        (Bind, "slot -1", lambda b, x: b.bind_u32(1, -1)),
        (Bind, f"slot {2**64}", lambda b, x: b.bind_bytes(b"1", 2**64)),
        (Bind, "index 31", lambda b, x: b.set_threadgroup_memory(31, 16)),
        (Bind, "offset 128 .* 128", lambda b, x: b.bind_buffer(x.buffer, 0, 128)),
        (Bind, f"offset {2**64 - 1}", lambda b, x: b.bind_buffer(x.buffer, 0, 2**64 - 1)),
        (Bind, "another device", lambda b, x: b.bind_tensor(fr.Device("cpu").zeros(1), 0)),
        (Bind, "-1 .* does not fit u32", lambda b, x: b.bind_u32(-1, 0)),
        (Bind, "does not fit i32", lambda b, x: b.bind_i32(2**31, 0)),
        (Bind, "0 bytes", lambda b, x: b.materialize_bytes(b"")),
        (Bind, "1048577 bytes.* 1048576", lambda b, x: b.bind_bytes(bytes(2**20 + 1), 0)),
        (Bind, "address 0", lambda b, x: b.bind_addr(0, 0)),
        (Bind, "no live buffer", stale_address),
        (Bind, "slot 1 .* nothing is bound", dispatching(store)),
        (Bind, "bound as f32", dispatching(store, lambda b: b.bind_f32(1, 1))),
        (Dispatch, "has no size", dispatching(reverse_tile)),
        (Dispatch, "1073741824 bytes", lambda b, x: b.set_threadgroup_memory(0, 2**30)),
        (Dispatch, "axis 1 .* is 0", lambda b, x: b.dispatch((1, 0), 1)),
        (Dispatch, "axis 0 .* is 0", lambda b, x: b.dispatch(1, 0)),
        (Dispatch, "2048 threads", lambda b, x: b.dispatch(1, (64, 32))),
        (Dispatch, "4294967296.* 4294967295", lambda b, x: b.dispatch_1d(2**32)),
        (Dispatch, "4294967295", lambda b, x: b.dispatch_2d(2**64 - 1, 1)),
        (Dispatch, "4294967295", lambda b, x: b.dispatch_3d(1, 1, 2**64 - 1)),
        (TypeError, "Tensor or a Buffer", lambda b, x: b.bind_tensor(None, 0)),
        (TypeError, "bytes-like", lambda b, x: b.bind_bytes("text", 0)),
    ],
)
def test_the_first_failure_sticks_and_nothing_of_the_scope_runs(dev, error, message, call):
    x, cb = dev.zeros(32, fr.u32), dev.command_buffer()
    cb.dispatch(bump, [x], 32)
    with pytest.raises(error) as at_exit, cb.binder() as b:
        b.set_pipeline(bump)
        b.bind_tensor(x, 0)
        b.dispatch_1d(32)
        with pytest.raises(error, match=message) as first:
            call(b, x)
        with pytest.raises(error) as later:
            b.dispatch_1d(32)
    assert first.value is later.value is at_exit.value
    cb.dispatch(bump, [x], 32)
    cb.commit()
    assert values(x) == [2] * 32 and dev.stats().dispatches == 2


def test_a_dispatch_needs_a_pipeline(dev):
    with pytest.raises(fr.DispatchError, match="no pipeline"), dev.binder() as b:
        b.dispatch(1, 1)
    assert dev.stats().submissions == 0


def test_any_exception_discards_the_scope_and_what_it_bound(dev):
    x, cb = dev.zeros(1, fr.u32), dev.command_buffer()
    for opened in dev.binder(), cb.binder():
        with pytest.raises(KeyError), opened as b:
            b.set_pipeline(store)
            b.bind_tensor(x, 0)
            b.bind_u32(fr.Param("p"), 1)
            b.dispatch_1d(1)
            raise KeyError
    x.write([3])
    cb.commit()
    assert values(x) == [3]


def test_a_binder_works_only_inside_its_block(dev):
    cb = dev.command_buffer()
    b = cb.binder()
    with pytest.raises(fr.StateError, match="with"):
        b.barrier()
    with b:
        for call in cb.commit, cb.capture, cb.binder:
            with pytest.raises(fr.StateError, match="scope is open"):
                call()
    for call in b.barrier, b.__enter__:
        with pytest.raises(fr.StateError):
            call()
    cb.commit().wait()
