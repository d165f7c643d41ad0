"""Each stated limit, just under and just over. tests/unit has the IR's."""

import os
import textwrap

import numpy as np
import pytest

from common import passes

pytestmark = pytest.mark.slow


def within(backend, gibibytes, source):
    """Runs `source` in a process of its own, for at most two minutes and that much more memory."""
    opening = "dev = fr.Device(); run(dev, bump, [u32(dev, [0])], 1).wait(); base = peak_bytes()\n"
    ending = f"\ndev.synchronize(); assert peak_bytes() - base < {gibibytes} * 2**30, peak_bytes()"
    return passes(backend, opening + textwrap.dedent(source) + ending)


def test_a_memory_bound_holds_for_the_child_alone():
    ballast = np.ones(192 << 20, np.uint8)  # raises this process's peak above the child's
    with pytest.raises(AssertionError, match="AssertionError"):
        within("cpu", 1 / 32, "np.ones(64 << 20, np.uint8)")
    del ballast


def test_commands(backend):
    within(
        backend,
        2,
        """
        x, limit = u32(dev, [0]), dev.limits.max_commands
        assert limit == 4_194_304
        cb, args = dev.command_buffer(), [x]
        for _ in range(limit):
            cb.dispatch(bump, args, 1)
        for more in lambda: cb.dispatch(bump, args, 1), lambda: cb.fill(x, 0):
            with pytest.raises(fr.DispatchError, match=str(limit)):
                more()
        tape = cb.capture()
        assert (len(tape), tape.barriers()) == (limit, limit - 1)
        if "stand-in" not in dev.name:  # it would take an hour
            tape.replay()
            assert values(x) == [limit]

        cb = dev.command_buffer()
        cb.dispatch(bump, args, 1)
        with pytest.raises(fr.DispatchError, match=str(limit)):
            cb.execute(tape)
        assert len(cb.capture()) == 1

        icb = dev.indirect_command_buffer(limit)
        icb.set(limit - 1, store, [x, 7], 1, 1)
        with dev.binder() as b:
            b.execute_icb(icb, limit - 1, 1)
        assert values(x) == [7]
        with pytest.raises(fr.DispatchError, match=f"{limit + 1}.* {limit}"):
            dev.indirect_command_buffer(limit + 1)
        """,
    )


def test_constants_slots_and_params(backend):
    within(
        backend,
        0.25,
        """
        out = u32(dev, [0])
        ones = lambda nbytes: np.ones(nbytes // 4, np.uint32).tobytes()
        run(dev, slow_sum, [out, ones(4096), 0], 1)
        assert values(out) == [1024]
        with pytest.raises(fr.BindError, match="4100.* 4096"):
            run(dev, slow_sum, [out, ones(4100), 0], 1)

        with dev.binder() as b:
            b.set_pipeline(slow_sum)
            b.bind_tensor(out, 0)
            b.bind_bytes(ones(1 << 20), 1)
            b.bind_i32(0, 2)
            b.bind_u32(0, 30)
            b.dispatch_1d(1)
        assert values(out) == [1 << 18]
        with pytest.raises(fr.BindError, match="1048577.* 1048576"), dev.binder() as b:
            b.materialize_bytes(bytes(1 + (1 << 20)))
        with pytest.raises(fr.BindError, match="31.* 30"), dev.binder() as b:
            b.bind_u32(0, 31)

        total = fr.Param("n")
        for _ in range(255):
            total += 1
        capture(dev, store, [out, total], 1).replay(n=3)
        assert values(out) == [258]
        with pytest.raises(fr.BindError, match="257.* 256"):
            total + 1
        """,
    )


def test_grids_groups_and_buffers(backend):
    within(
        backend,
        0.25,
        """
        x, cb, limits = u32(dev, range(1024)), dev.command_buffer(), dev.limits
        most = limits.max_threadgroup_memory
        cb.dispatch_groups(reverse_tile, [x], 1, threadgroup_memory=[most])
        with pytest.raises(fr.DispatchError, match=f"{most + 16}.* {most}"):
            cb.dispatch_groups(reverse_tile, [x], 1, threadgroup_memory=[most + 16])
        most = dev.pipeline(bump).max_threads
        cb.dispatch_groups(bump, [x], 1, most)
        with pytest.raises(fr.DispatchError, match=f"{most + 1}.* {most}"):
            cb.dispatch_groups(bump, [x], 1, most + 1)
        cb.commit()
        assert values(x)[:33] == [*range(32, 0, -1), 33] and values(x)[most - 1] == most

        cb = dev.command_buffer()
        cb.dispatch(bump, [x], 2**31 - 1)
        with pytest.raises(fr.DispatchError, match="index=fr.i64"):
            cb.dispatch(bump, [x], 2**31 + 1)
        cb.dispatch(mark_thread, [x, 0], 2**32 - 1)
        with pytest.raises(fr.DispatchError, match="4294967296.* 4294967295"):
            cb.dispatch(mark_thread, [x, 0], 2**32)
        for axis in 1, 2:
            grid, most = [1, 1, 1], limits.max_groups[axis]
            grid[axis] = most
            cb.dispatch_groups(mark_thread, [x, 0], grid, 1)
            grid[axis] += 1
            with pytest.raises(fr.DispatchError, match=f"{most + 1}.* {most}"):
                cb.dispatch_groups(mark_thread, [x, 0], grid, 1)
        cb.abandon()

        with pytest.raises(fr.OutOfMemoryError, match=str(limits.max_buffer_bytes)):
            dev.buffer(limits.max_buffer_bytes + 1)
        """,
    )


def test_the_widest_grid_runs_to_its_last_thread(dev, backend):
    if "stand-in" in dev.name:
        pytest.skip("the stand-in runs threads one at a time")
    within(
        backend,
        0.25,
        """
        x = u32(dev, [0])
        for thread in 2**32 - 2, 2**32 - 1:
            run(dev, mark_thread, [x, thread], 2**32 - 1)
        assert values(x) == [1]
        """,
    )


def test_writes_in_flight(backend):
    within(
        backend,
        0.5,
        """
        x, data = dev.zeros(1 << 22, fr.u32), np.empty(1 << 22, np.uint32)
        head = run(dev, slow_sum, [x[:1], x[1:2], rounds_for(dev, 1.5)], 1)
        for step in range(64):  # 16 MiB each
            data.fill(step)
            x.write(data)
            assert step < 17 or head.done
        assert (x.numpy() == 63).all()
        """,
    )


@pytest.fixture
def large_buffers(dev):
    if dev.limits.max_buffer_bytes < (4 << 30) + 512:
        pytest.skip("this device's buffers end before 4 GiB")


def test_offsets_past_4_gib(backend, large_buffers):
    within(
        backend,
        4.5,
        """
        far = (4 << 30) + 256
        big = dev.empty(far + 256, fr.u8)
        near, there = (big[at : at + 16].view(fr.u32) for at in (256, far))
        near.write(1), there.write(2)
        out, icb = dev.zeros((3, 4), fr.u32), dev.indirect_command_buffer(1)
        run(dev, affine, [out[0], there, 0], 4)
        capture(dev, affine, [out[1], fr.Read(big.buffer, far), 1], 4).replay()
        icb.set(0, affine, [out[2], there, 2], 1, 4)
        with dev.binder() as b:
            b.execute_icb(icb, 0, 1)
        assert values(out) == [[6] * 4, [7] * 4, [8] * 4]

        with pytest.raises(fr.Error, match="index=fr.i64"):
            run(dev, last_column, [big.reshape((2, -1)), out[0]], 2)
        big[len(big) // 2 - 1].write(5), big[-1].write(6)
        run(dev, last_column_wide, [big.reshape((2, -1)), out[0]], 2)
        assert values(out[0]) == [5, 6, 6, 6]

        end = 1 + 2**31 + 17
        big[0].write(9), big[end].write(9)
        with dev.command_buffer() as cb:
            cb.fill(big[1:end], 3)
        assert values(big[:2]) + values(big[end - 1 : end + 1]) == [9, 3, 3, 9]
        """,
    )


def test_a_copy_of_4_gib(backend, large_buffers):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 9 << 30:
        pytest.skip("this machine cannot hold two buffers of 4 GiB")
    within(
        backend,
        9,
        """
        big, end = dev.empty((4 << 30) + 512, fr.u8), 1 + 2**31 + 17
        big[:2].write([9, 3]), big[end - 1 : end + 1].write([3, 9])
        copy = dev.empty((4 << 30) + 1, fr.u8)
        big[(4 << 30) - 1].write(4), copy[-2:].write(8)
        with dev.command_buffer() as cb:
            cb.copy(big[: 4 << 30], copy[:-1])
        assert values(copy[:2]) + values(copy[end - 1 : end + 1]) == [9, 3, 3, 9]
        assert values(copy[-2:]) == [4, 8]
        """,
    )


@pytest.mark.parametrize("pattern", ["chain", "disjoint", "sliding"])
def test_ten_times_the_commands(backend, pattern):
    """By the least of three rounds, since other work on the machine only adds processor time."""
    measure = """
        x, count = dev.zeros(2 * {count}, fr.u32), {count}
        view = {{"chain": lambda i: x[:1], "disjoint": lambda i: x[i : i + 1],
                "sliding": lambda i: x[i * 7919 % count :][:count]}}[{pattern!r}]
        started, before = time.process_time(), resident_bytes()
        cb = dev.command_buffer()
        for i in range(count):
            cb.dispatch(bump, [view(i)], 1)
        tape = cb.capture()
        tape.rebind(x, dev.empty(x.shape, x.dtype))
        assert tape.barriers() == (0 if {pattern!r} == "disjoint" else count - 1)
        print(time.process_time() - started, resident_bytes() - before)
        """
    sources = [measure.format(count=count, pattern=pattern) for count in (20_000, 200_000)]
    rounds = [[within(backend, 1, source).split() for source in sources] for _ in range(3)]
    usual, tenfold = np.array(rounds, float).min(axis=0)
    seconds, nbytes = tenfold / usual
    assert seconds < 25 and nbytes < 15  # either would be 100 if it were quadratic
