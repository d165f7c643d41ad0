"""Counts the Metal calls that the backend makes."""

import contextlib
import mmap

import numpy as np
import pytest

import ferrule as fr

CALLS = ("commits", "residency_commits", "queue_barriers", "encoder_barriers", "dispatches")
CALLS += ("pipeline_sets", "table_sets", "address_binds")


@fr.kernel
def mix(x: fr.In[fr.u32], y: fr.InOut[fr.u32], salt: fr.u32):
    i = fr.global_id()
    y[i] = y[i] * 31 + x[i] + salt


@fr.kernel(workgroup_size=32)
def reverse(y: fr.InOut[fr.u32]):
    staged = fr.shared(fr.u32)
    staged[fr.local_id()] = y[fr.local_id()]
    fr.barrier()
    y[fr.local_id()] = staged[31 - fr.local_id()]


NATIVE_MIX = fr.NativeKernel(
    "mix",
    [fr.In[fr.u32], fr.InOut[fr.u32], fr.u32],
    workgroup_size=32,
    metal="""kernel void mix(device const uint* x [[buffer(0)]], device uint* y [[buffer(1)]],
                             constant uint& salt [[buffer(2)]],
                             uint i [[thread_position_in_grid]]) {
               y[i] = y[i] * 31 + x[i] + salt;
             }""",
)


def mixed(salts, x=0):
    y = 0
    for salt in salts:
        y = (y * 31 + x + salt) % 2**32
    return y


@pytest.fixture
def x(dev):
    return dev.zeros(32, fr.u32)


@pytest.fixture
def y(dev):
    return dev.zeros(32, fr.u32)


def chain(dev, x, y, salts):
    cb = dev.command_buffer()
    for salt in salts:
        cb.dispatch(mix, [x, y, salt], 32)
    return cb


def icb_of(dev, x, y, count, threads=32, kernel=mix):
    icb = dev.indirect_command_buffer(count)
    for salt in range(count):
        icb.set(salt, kernel, [x, y, salt], 1, threads)
    return icb


def execute(dev, icb, count):
    with dev.binder() as b:
        b.execute_icb(icb, 0, count)
    dev.synchronize()


def test_a_dispatch_costs_one_address_and_one_call(dev, sim, x, y):
    cb = chain(dev, x, y, range(100))
    sim.restart(*CALLS)
    cb.commit().wait()
    assert {name: sim[name] for name in CALLS} == {
        "commits": 1,
        "residency_commits": 1,
        "queue_barriers": 1,
        "encoder_barriers": 99,
        "dispatches": 100,
        "pipeline_sets": 1,
        "table_sets": 1,
        "address_binds": 100,  # each argument block
    }
    assert (y.numpy() == mixed(range(100))).all()


def test_on_classic_metal_too(monkeypatch, sim):
    monkeypatch.setenv("FERRULE_METAL", "classic")
    with fr.Device() as dev:
        x, y = dev.zeros(32, fr.u32), dev.zeros(32, fr.u32)
        tape = chain(dev, x, y, range(100)).capture()
        tape.replay().wait()
        sim.restart(*CALLS, "fence_waits")
        tape.replay().wait()
        assert (y.numpy() == mixed([*range(100)] * 2)).all()
    counts = {"commits": 1, "encoder_barriers": 99, "dispatches": 100, "pipeline_sets": 1}
    counts |= {"address_binds": 100, "fence_waits": 1}
    assert {name: sim[name] for name in (*CALLS, "fence_waits") if sim[name]} == counts


def test_a_replay_of_native_kernels_binds_only_what_varies(dev, sim, x, y):
    cb = dev.command_buffer()
    for salt in *range(99), fr.Param("salt"):
        cb.dispatch(NATIVE_MIX, [x, y, salt], 32)
    tape = cb.capture()
    tape.replay(salt=0).wait()
    sim.restart(*CALLS)
    tape.replay(salt=1).wait()
    assert sim["dispatches"] == sim["encoder_barriers"] + 1 == 100
    assert (sim["table_sets"], sim["pipeline_sets"], sim["residency_commits"]) == (100, 1, 0)
    assert sim["address_binds"] <= 3
    assert (y.numpy() == mixed([*range(99), 0, *range(99), 1])).all()


def test_residency_is_committed_once_however_much_changed(dev, sim, x):
    sim.restart(*CALLS)
    for _ in range(3):
        with dev.command_buffer() as cb:
            for _ in range(50):
                y = dev.zeros(32, fr.u32)
                cb.dispatch(mix, [x, y, 0], 32)
                y.__dlpack__()  # so that it goes back to Metal, and not to the pool
        del cb, y
        dev.synchronize()
    assert (sim["commits"], sim["residency_commits"], sim["encoder_barriers"]) == (3, 3, 0)


def test_work_that_piles_up_keeps_its_order_and_its_constants(path, dev, sim, x, y):
    dev.pipeline(mix)
    sim.set(hold=1)
    sim.restart("allocators")
    for salt in range(1000):
        chain(dev, x, y, [salt]).commit()
    sim.set(hold=0)
    assert (y.numpy() == mixed(range(1000))).all()
    assert sim["allocators"] <= 16


def test_what_joins_the_residency_set_is_requested(dev, sim, x):
    sim.restart("cold_commits", "residency_commits")
    for size in 1 << 16, 1 << 20:
        chain(dev, x, dev.zeros(size, fr.u32), [1]).commit().wait()
    assert (sim["residency_commits"], sim["cold_commits"]) == (2, 0)


def test_aliases_are_flushed_only_while_two_buffers_share_a_page(dev, sim, x):
    def flushes(*pair):
        sim.restart("alias_barriers")
        chain(dev, *pair, [1, 2]).commit().wait()
        return sim["alias_barriers"] > 0

    pages = np.frombuffer(mmap.mmap(-1, 4 * mmap.PAGESIZE), np.uint32).reshape(4, -1)
    first, apart = dev.from_dlpack(pages[0, :32]), dev.from_dlpack(pages[1])
    assert not flushes(first, apart)
    neighbour = dev.from_dlpack(pages[0, 32:64])
    assert flushes(first, neighbour)
    del neighbour
    dev.synchronize()
    assert not flushes(first, apart)
    assert flushes(x, dev.from_dlpack(np.from_dlpack(x, device="cpu")))


def test_an_icb_is_a_real_one_and_is_built_once(dev, sim, x, y):
    icb = icb_of(dev, x, y, 8)
    execute(dev, icb, 8)
    sim.restart(*CALLS, "icb_commands", "icb_optimizes")
    execute(dev, icb, 8)
    assert (sim["icb_commands"], sim["residency_commits"], sim["icb_optimizes"]) == (8, 0, 0)
    assert sim["dispatches"] == 1  # move_fault, which copies out the replay fault record

    with dev.binder() as b:
        b.optimize_icb(icb, 0, 8)
        b.execute_icb(icb, 0, 8)
        b.execute_icb(icb, 0, 8)
        b.execute_icb(icb, 0, 3)  # part of the optimized range
    assert (y.numpy() == mixed([*range(8)] * 4 + [0, 1, 2])).all()
    assert (sim["icb_commands"], sim["icb_optimizes"]) == (27, 1)


def test_an_icb_sizes_threadgroup_memory_and_follows_a_table(dev, sim, x):
    y, icb = dev.tensor(np.arange(32, dtype=np.uint32)), dev.indirect_command_buffer(1)
    icb.set(0, reverse, [y], 1, 32, threadgroup_memory=[128])
    execute(dev, icb, 1)
    cb = chain(dev, x, y, [5])
    with cb.binder() as b:
        b.execute_icb(icb, 0, 1)
    sim.restart("icb_commands", "queue_barriers")
    cb.commit().wait()
    np.testing.assert_array_equal(y, np.arange(32) * 31 + 5)
    assert (sim["icb_commands"], sim["queue_barriers"]) == (1, 2)  # it needs a fresh encoder


def test_a_long_icb_is_split(dev, sim, x, y):
    execute(dev, icb_of(dev, x, x, 1), 1)
    sim.restart("icb_commands")
    execute(dev, icb_of(dev, x, y, 16385, threads=1), 16385)
    assert (y.numpy()[0], sim["icb_commands"]) == (mixed(range(16385)), 16385)


@pytest.mark.parametrize(
    "trouble", [{"broken_icbs": 1}, {"broken_icbs": 2}, {"fail_commit": 1}, {"icb_max_threads": 16}]
)
def test_commands_are_dispatched_directly_where_icbs_will_not_do(dev, known, sim, x, y, trouble):
    sim.set(**trouble)
    warns = pytest.warns(RuntimeWarning, match="indirect command buffer failed its trial")
    with contextlib.nullcontext() if "icb_max_threads" in trouble else warns:
        dev.indirect_command_buffer(1)
    icb = icb_of(dev, x, y, 8)
    execute(dev, icb, 8)
    sim.restart("icb_commands")
    execute(dev, icb, 8)
    assert (y.numpy() == mixed([*range(8)] * 2)).all() and sim["icb_commands"] == 0


def test_an_offset_of_4_gib_stays_out_of_an_icb(dev, sim, x, y):
    execute(dev, icb_of(dev, x, x, 1), 1)
    buffer = dev.buffer(2**32 + 4096)
    near, far = (buffer.view(fr.u32, 32, offset) for offset in (256, 2**32 + 256))
    near.write(1)
    far.write(2)
    sim.restart("icb_commands")
    execute(dev, icb_of(dev, far, y, 1, kernel=NATIVE_MIX), 1)
    assert (y.numpy() == 2).all() and sim["icb_commands"] == 0
    execute(dev, icb_of(dev, far, y, 1), 1)  # a generated kernel has addresses, and no offsets
    assert (y.numpy() == 64).all() and sim["icb_commands"] == 1


def test_timings_of_more_commands_than_a_queue_has_command_buffers(path, dev, x, y):
    with dev.profile() as profile:
        chain(dev, x, y, range(4200)).commit()
    starts = [timing.start for timing in profile.timings]
    assert len(starts) == 4200 and (np.diff(starts) > 0).all()
    assert (y.numpy() == mixed(range(4200))).all()


def test_only_whole_words_are_blitted(dev, sim):
    wanted = np.arange(256).astype(np.uint8)
    t = dev.tensor(wanted)
    sim.restart("blits", "dispatches")
    with dev.command_buffer() as cb:
        cb.copy(t[0:16], t[64:80])  # a blit
        cb.copy(t[16:18], t[80:82])  # a kernel
        cb.copy(t[1:9], t[96:104])  # a kernel
        cb.fill(t[128:136], 7)  # a blit
        cb.fill(t[141:170], 9)  # a kernel
    wanted[64:82], wanted[96:104], wanted[128:136], wanted[141:170] = range(18), range(1, 9), 7, 9
    np.testing.assert_array_equal(t, wanted)
    assert (sim["blits"], sim["dispatches"]) == (2, 3)
