"""Memory that nothing uses goes back: from the pool, the constant arena and abandoned waits."""

import asyncio
import gc
import sys
import time

import numpy as np
import pytest

import ferrule as fr
from common import affine, hold, passes, run, slow_sum, u32, values

pytestmark = pytest.mark.slow

MIB = 1 << 20


def test_empty_cache_releases_what_is_pooled_and_nothing_else(dev):
    live, release = u32(dev, [1]), hold(dev)
    run(dev, affine, [live, u32(dev, [5]), 1], 1)  # only the held work has its input
    freed = [dev.empty(size, fr.u8) for size in (100, 3 * MIB, 3 * MIB)]
    before = dev.stats()
    freed.clear()
    assert dev.stats().bytes_pooled - before.bytes_pooled == 6 * MIB + 256
    dev.empty_cache()
    assert (dev.stats().bytes_pooled, dev.stats().bytes_in_use) == (0, 8)
    release()
    assert values(live) == [16]


def test_the_system_gets_back_what_empty_cache_releases(backend):
    if backend.startswith("cuda"):
        pytest.skip("a GPU's own memory is not in the process's resident size")
    passes(
        backend,
        """
        data, large = np.ones(100_000, np.uint8), np.ones(40 << 20, np.uint8)
        dev, before = fr.Device(), resident_bytes()
        tensors = [dev.tensor(data) for _ in range(400)] + [dev.tensor(large)]
        last = dev.tensor(data)  # so that the heap cannot shrink from its end
        tensors.clear()
        assert dev.stats().bytes_pooled > 76 << 20
        dev.empty_cache()
        assert resident_bytes() - before < 16 << 20
        """,
    )


def test_an_idle_device_empties_its_pool_and_then_sleeps(backend):
    passes(
        backend,
        """
        def wakes():
            counts = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
            ours = [text for text in counts if "ferrule-queue" in text]
            return [re.search(r"\\nvoluntary_ctxt_switches:.*", text)[0] for text in ours]

        dev = fr.Device()
        run(dev, bump, [dev.zeros(1 << 22, fr.u32)], 1).wait()
        assert dev.stats().bytes_pooled >= 16 << 20
        deadline = time.monotonic() + 30
        while dev.stats().bytes_pooled:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        for _ in range(3):
            before = wakes()
            assert before or sys.platform != "linux"
            time.sleep(1.2)
            if wakes() == before:
                sys.exit()
        raise AssertionError("the device keeps waking")
        """,
    )


def test_a_steady_loop_keeps_its_block_while_the_others_age(dev):
    surplus = [dev.empty(MIB, fr.u8) for _ in range(4)]
    surplus.clear()
    addresses, deadline = set(), time.monotonic() + 30
    while dev.stats().bytes_pooled > MIB and time.monotonic() < deadline:
        addresses.add(dev.empty(MIB, fr.u8).gpu_address)
        time.sleep(0.02)
    assert (len(addresses), dev.stats().bytes_pooled) == (1, MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_the_pool_leaves_address_space_to_the_process(backend):
    passes(
        backend,
        """
        dev = fr.Device()
        run(dev, bump, [u32(dev, [0])], 1).wait()
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (600 << 20),) * 2)
        for mebibytes in range(20, 90, 4):  # no two of a size, and 1 GB in all
            dev.empty(mebibytes << 20, fr.u8)
            np.empty(200 << 20, np.uint8)
        together = [dev.empty(20 << 20, fr.u8) for _ in range(10)]
        together.clear()
        np.empty(240 << 20, np.uint8)
        with pytest.raises(fr.OutOfMemoryError, match="RLIMIT_AS"):
            dev.empty(700 << 20, fr.u8)
        """,
        MALLOC_ARENA_MAX="1",
    )


@pytest.mark.parametrize("keeper", ["tape", "icb", "inheriting icb"])
def test_kept_constants_pin_no_more_than_their_own_bytes(backend, keeper):
    passes(
        backend,
        f"""
        dev, kept = fr.Device(), []
        out, filler = u32(dev, [0]), bytes(64 << 10)
        constant = lambda number: number.to_bytes(4, "little")

        def keep(number):
            args = [out, constant(number), 0]
            if {keeper == "tape"}:
                return capture(dev, affine, args, 1).replay
            icb, inherits = dev.indirect_command_buffer(1), {keeper == "inheriting icb"}
            icb.set(0, affine, None if inherits else args, 1, 1)
            def execute():
                with dev.binder() as b:
                    b.adopt_argument_table(dev.argument_table(args))
                    b.execute_icb(icb, 0, 1)
            return execute

        for number in range(120):
            before = resident_bytes() if number == 20 else number > 20 and before
            kept.append(keep(number))
            kept[-1]()
            with dev.binder() as b:  # fills the rest of the chunk
                for _ in range(4):
                    b.materialize_bytes(filler)
            dev.synchronize()
        assert resident_bytes() - before < 8 << 20  # a chunk for each is 25 MiB
        for number in 0, 57, 119:
            kept[number]()
            assert values(out) == [3 * number]
        """,
    )


def test_a_tapes_constants_keep_their_values_offsets_and_sharing(dev):
    out, cb = dev.zeros(4, fr.u32), dev.command_buffer()
    large = np.arange(50_000, dtype=np.uint32)
    with cb.binder() as b:
        b.set_pipeline(slow_sum)
        b.materialize_bytes(b"unused")
        small = b.materialize_bytes(np.arange(9, dtype=np.uint32).tobytes())
        b.bind_i32(fr.Param("rounds"), 2)
        for index, address in enumerate([small + 20, small, b.materialize_bytes(large.tobytes())]):
            b.bind_tensor(out[index:], 0)
            b.bind_addr(address, 1)
            b.dispatch_1d(1)
    cb.dispatch(affine, [out[3:], (7).to_bytes(4, "little"), 0], 1)
    outer = dev.command_buffer()
    outer.execute(cb.capture(), rounds=fr.Param("n"))
    tape, moved = outer.capture(), dev.zeros(4, fr.u32)
    for _ in range(9):  # reuses the chunks that held them
        with dev.binder() as b:
            b.materialize_bytes(b"\xff" * (64 << 10))
    tape.replay(n=0)
    tape.rebind(out, moved)
    tape.replay(n=0)
    assert values(out) == values(moved) == [5 + 6 + 7 + 8, 36, large.sum(), 21]


def test_a_small_tape_does_not_keep_a_large_command_buffers_storage():
    passes(
        "cpu",
        """
        dev, tapes = fr.Device(), []
        x, cb = u32(dev, [0]), dev.command_buffer()
        for _ in range(10_000):
            cb.dispatch(bump, [x], 1)
        large = cb.capture()
        for round in range(30):
            before = resident_bytes() if round == 5 else round > 5 and before
            cb = dev.command_buffer()
            cb.execute(large)
            cb.abandon()
            tapes.append(capture(dev, bump, [x], 1))
        assert resident_bytes() - before < 8 << 20
        """,
    )


@pytest.mark.parametrize("with_callback", [False, True])
def test_a_cancelled_await_keeps_nothing(dev, with_callback):
    release, cb = hold(dev), dev.command_buffer()
    work = cb.commit_then(id) if with_callback else cb.commit()

    def waiters():
        gc.collect()
        return sum(type(thing) is asyncio.Event for thing in gc.get_objects())

    async def main():
        patient = asyncio.ensure_future(work)
        await asyncio.sleep(0.01)
        before = waiters()
        for _ in range(20):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(work, 0.001)
        assert waiters() <= before + 1  # the last error's traceback has one
        release()
        await asyncio.wait_for(patient, 60)

    asyncio.run(main())


def test_waits_that_time_out_keep_nothing():
    passes(
        "cpu",
        """
        dev = fr.Device()
        release, event = hold(dev), dev.event()
        pending = dev.command_buffer().commit_then(id)

        def poll():
            for _ in range(20_000):
                assert not event.wait(1, timeout=0)
                for wait in pending.wait, dev.synchronize:
                    try:
                        wait(timeout=0)
                    except TimeoutError:
                        continue
                    raise AssertionError("held work ended")

        before = resident_bytes()
        poll()
        assert resident_bytes() - before < 1 << 20
        release()
        """,
    )
