import itertools

import numpy as np
import pytest

import ferrule as fr
from common import affine, bump, slow_sum, store, u32, values


def test_writes_to_disjoint_slices_need_no_barrier(dev):
    for order in range(8), reversed(range(8)):
        x, cb = dev.zeros((8, 4), fr.u32), dev.command_buffer()
        for row in order:
            cb.dispatch(store, [x[row], row], 4)
        assert cb.barriers() == 0
        cb.commit()
        assert values(x) == [[row] * 4 for row in range(8)]


def test_two_chains_share_their_barriers(dev):
    x, cb = dev.zeros((2, 4), fr.u32), dev.command_buffer()
    for row in x:
        for _ in range(100):
            cb.dispatch(bump, [row], 4)
    assert cb.barriers() == 99
    cb.commit()
    assert (x.numpy() == 100).all() and dev.stats().barriers == 99


def test_readers_need_no_barrier_unless_one_is_declared_written(dev):
    x, out, cb = dev.zeros(1, fr.u32), dev.zeros((3, 1), fr.u32), dev.command_buffer()
    cb.dispatch(affine, [out[0], x, 0], 1)
    cb.dispatch(affine, [out[1], fr.Read(x), 0], 1)
    assert cb.barriers() == 0
    cb.dispatch(affine, [out[2], fr.Write(x), 0], 1)
    assert cb.barriers() == 1


@pytest.mark.parametrize("taped", [False, True])
def test_a_quick_write_waits_for_a_slow_read(dev, taped):
    x, sums = dev.zeros(64, fr.u32), dev.zeros(1000, fr.u32)
    cb = dev.command_buffer()
    for run in range(1000):
        cb.fill(x, run)
        cb.dispatch(slow_sum, [sums[run : run + 1], x, 2000], 1)
        cb.dispatch(store, [x, 0], 64)
    assert cb.barriers() == 2999
    cb.capture().replay() if taped else cb.commit()
    assert values(sums) == [64 * run for run in range(1000)]


def test_always_puts_a_barrier_between_all_commands(backend, monkeypatch):
    def count(dev, **mode):
        x, cb = dev.zeros((5, 1), fr.u32), dev.command_buffer(**mode)
        for row in x:
            cb.dispatch(bump, [row], 1)
        return cb.barriers()

    assert count(fr.Device(backend), barriers="always") == 4
    assert count(fr.Device(backend, barriers="always")) == 4
    monkeypatch.setenv("FERRULE_BARRIERS", "always")
    assert count(fr.Device(backend)) == 4
    assert count(fr.Device(backend), barriers="auto") == 0
    for mode in "explicit", "never":
        with pytest.raises(fr.DispatchError, match=mode):
            count(fr.Device(backend), barriers=mode)
        with pytest.raises(fr.DispatchError, match=mode):
            fr.Device(backend, barriers=mode)


@pytest.mark.parametrize("seed", range(20))
def test_levels_match_brute_force(dev, seed):
    rng = np.random.default_rng(seed)
    x, cb, commands = u32(dev, np.zeros(rng.choice([8, 64, 400]))), dev.command_buffer(), []
    for _ in range(80):
        n = int(rng.integers(0, x.size // rng.choice([1, 8]) + 1))
        out, source = (range(start, start + n) for start in rng.integers(0, x.size - n + 1, 2))
        cb.dispatch(affine, [x[out.start : out.stop], x[source.start : source.stop], 0], 1)
        commands.append((set(out), set(source)))

    longest = [1] * len(commands)
    explained = cb.explain().levels
    level = {index: at for at, members in enumerate(explained) for index in members}
    for (i, (wrote, read)), (j, (writes, reads)) in itertools.combinations(enumerate(commands), 2):
        if wrote & (writes | reads) or read & writes:
            assert level[i] < level[j]
            longest[j] = max(longest[j], longest[i] + 1)
    assert cb.barriers() == max(longest) - 1
