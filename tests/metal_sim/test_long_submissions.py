"""Long submissions are cut into command buffers that the watchdog would leave alone.

The stand-in counts the multiply-adds of matrix instructions as they run, and knows nothing of the
backend's estimates.
"""

import contextlib

import numpy as np
import pytest

import ferrule as fr
import llama
import llm_models
from common import affine, bump, out_of_bounds, u32, values, visit
from ferrule import llm

WORK_PER_CORE = 2**34  # as docs/metal.md states


@pytest.fixture
def limited(path, monkeypatch):
    @contextlib.contextmanager
    def device(max_work):
        monkeypatch.setenv("FERRULE_METAL_MAX_WORK", str(max_work))
        with fr.Device() as dev:
            yield dev

    return device


def commits(sim, work):
    sim.restart("commits", "encoder_barriers", "dispatches", "products")
    sim.set(most_products=0)
    work().wait()
    return sim["commits"]


def test_a_prefill_of_8192_tokens_is_many_command_buffers_and_a_decode_step_is_one(path, sim):
    """One layer of Llama 3.2 1B, with all of the prompt's rows in each dispatch."""
    config = llama.Config(256, 2048, 8192, 1, 32, 8, 64, 1e-5, True, np.ones(32, np.float32))
    with fr.Device() as dev:
        assert dev._tile_method != "scalar" and dev.quant_readiness()  # the trials come first
        model = llama.Llama(dev, config, lambda _, shape: np.zeros(shape, fr.bf16.dtype), 8193)
        cb = dev.command_buffer()
        model.forward(cb, 0, rows=8192)
        limit = WORK_PER_CORE * dev.limits.compute_units
        sim.set(sample_groups=1, watchdog=limit)
        count = commits(sim, cb.commit)
        print(f"{count} command buffers; the longest has {sim['most_products'] / limit:.0%}")
        assert sim["products"] > 8192 * 60e6 and 6 <= count <= 3 * sim["products"] / limit
        assert limit / 3 < sim["most_products"] <= limit
        assert commits(sim, lambda: model.step.replay(position=8191)) == 1


def test_a_decode_step_of_a_model_of_8_billion_weights_is_one(path, sim):
    config = llama.Config(1024, 4096, 14336, 1, 32, 8, 128, 1e-5, True, np.ones(64, np.float32))
    with fr.Device() as dev:
        model = llama.Llama(dev, config, lambda _, shape: np.zeros(shape, np.float16), 8193, "int8")
        model.layers *= 32  # which share their weights, and so fit in memory
        cb = dev.command_buffer()
        model.predict(cb, model.forward(cb, 8191, rows=1)[0], 8192)
        sim.set(broken_metal4=1, broken_classic=1)  # only the commits are counted
        assert commits(sim, cb.commit) == 1 and sim["dispatches"] > 32 * 5


def test_a_model_gives_the_same_tokens_and_escapes_the_watchdog(limited, sim, tmp_path):
    def generate(max_work):
        with limited(max_work) as dev, llm.load(llm_models.save(tmp_path), device=dev) as model:
            sim.set(watchdog=watchdog)
            return model.generate(llm_models.prompt(200), max_tokens=4).ids

    watchdog = 0
    wanted = generate(1e18)
    watchdog = 10**7
    assert generate(watchdog) == wanted
    with pytest.raises(fr.DeviceLostError, match=r"watchdog.*FERRULE_METAL_MAX_WORK"):
        generate(1e18)


@fr.kernel
def naive_product(a: fr.In[fr.f32, 2], b: fr.In[fr.f32, 2], out: fr.Out[fr.f32, 2]):
    total = 0.0
    for k in range(a.shape[1]):
        total += a[fr.global_id(1), k] * b[k, fr.global_id(0)]
    out[fr.global_id(1), fr.global_id(0)] = total


@fr.kernel
def strided(x: fr.InOut[fr.u32], n: fr.i64, step: fr.i32):
    """Each trip of the inner loop is one to a few operations."""
    value, turns = x[0], n // 1000
    for i in range(fr.global_id(), fr.i32(turns), step):
        for _ in range(i % 1 + 1000):
            value *= 3
    x[0] = value


@fr.kernel
def triangle(x: fr.InOut[fr.u32], n: fr.i32):
    value = x[0]
    for i in range(fr.global_id()):
        for _ in range(min(i, n)):
            value *= 3
    x[0] = value


@fr.kernel
def searches(x: fr.InOut[fr.u32], n: fr.i32):
    for k in range(n):
        if x[k] == 0:
            break
    x[0] = 1


@fr.kernel
def nested(x: fr.InOut[fr.u32], n: fr.i32):
    for a in range(n):
        for b in range(n):
            for c in range(n):
                for d in range(n):
                    x[0] += fr.u32(a + b + c + d)


@pytest.mark.parametrize(
    ("kernel", "numbers", "least", "most"),
    [
        (strided, (2**20 * 1000, 2**20), 1, 1),
        (strided, (2**30 * 1000, 2**20), 8, 16),  # 2^40 trips
        (strided, (-5000, 1), 1, 1),
        (strided, (2**30 * 1000, 0), 1, 1),
        (triangle, (0,), 8, 128),
        (triangle, (64,), 512, 2048),
        (searches, (10**9,), 1, 1),
        (nested, (3,), 1, 1),
        (nested, (32,), 32, 128),
    ],
)
def test_a_loops_count_comes_from_the_arguments(dev, sim, kernel, numbers, least, most):
    sim.set(broken_metal4=1)  # only the commits are counted
    cb = dev.command_buffer()
    cb.dispatch(kernel, [dev.zeros(1, fr.u32), *numbers], 2**20)
    assert least <= commits(sim, cb.commit) <= most


def test_a_long_product_of_a_users_own_is_sliced(dev, sim):
    a, cb = dev.empty((8192, 8192)), dev.command_buffer()
    sim.set(broken_metal4=1)
    cb.dispatch_threads(naive_product, [a, a, a], a.shape)
    limit = WORK_PER_CORE * dev.limits.compute_units
    assert 8192**3 / limit < commits(sim, cb.commit) <= 16 * 8192**3 / limit


def levels(dev, count, width):
    """Each dispatch of `bump` is 1,000 threads and 4,000 bytes, and so over 32,000 of work."""
    rows, cb = dev.zeros((width, 1000), fr.u32), dev.command_buffer()
    for row in list(rows) * count:
        cb.dispatch(bump, [row], 1000)
    return rows, cb


def test_cuts_fall_between_levels(limited, sim):
    with limited(2.9e5) as dev:
        rows, cb = levels(dev, 6, 3)  # two levels fit, and part of a third would
        assert (commits(sim, cb.commit), sim["encoder_barriers"]) == (3, 3)
        assert (rows.numpy() == 6).all()


def test_a_level_that_is_too_long_is_cut_too(limited, sim):
    with limited(1e5) as dev:
        rows, cb = levels(dev, 2, 10)
        assert commits(sim, cb.commit) == 10 and (rows.numpy() == 2).all()


def test_a_command_buffer_has_at_most_65536_commands(path, dev, sim):
    x, cb = u32(dev, [0]), dev.command_buffer()
    for _ in range(65537):
        cb.dispatch(bump, [x], 1)
    assert commits(sim, cb.commit) == 2 and values(x) == [65537]


@pytest.mark.parametrize("threads", [(3001, 3, 2), (5, 1501, 3), (33, 31, 29)])
def test_slices_cover_a_grid_exactly(limited, sim, threads):
    with limited(1e5) as dev:
        counts, cb = dev.zeros(threads[::-1], fr.u32), dev.command_buffer()
        cb.dispatch_threads(visit, [counts], threads, (8, 4, 2))
        assert commits(sim, cb.commit) >= 8 and (counts.numpy() == 1).all()


@fr.kernel(index=fr.i64, workgroup_size=(4, 2, 2))
def identify(out: fr.Out[fr.i64, 4]):
    x, y, z = fr.global_id(0), fr.global_id(1), fr.global_id(2)
    for axis in range(3):
        out[z, y, x, axis] = fr.group_count(axis) * 1000 + fr.group_id(axis)


def test_a_slice_has_the_ids_of_the_whole_grid(limited, sim):
    with limited(1e5) as dev:
        out, groups = dev.empty((18, 14, 40, 3), fr.i64), (10, 7, 9)
        cb = dev.command_buffer()
        cb.dispatch_groups(identify, [out], groups)
        assert commits(sim, cb.commit) >= 16
        ids = np.stack(np.indices(out.shape[:3])[::-1], -1) // (4, 2, 2)
        np.testing.assert_array_equal(out, np.multiply(groups, 1000) + ids)


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_copies_and_fills_are_cut(limited, sim, offset):
    with limited(1e5) as dev:
        wanted = np.random.default_rng(0).integers(256, size=300_000, dtype=np.uint8)
        t, cb = dev.tensor(wanted), dev.command_buffer()
        cb.copy(t[offset : offset + 99_999], t[100_000:199_999])
        cb.fill(t[200_000 + 2 * offset : 299_998].view(fr.u16), 0x0102)
        wanted[100_000:199_999] = wanted[offset : offset + 99_999]
        wanted[200_000 + 2 * offset : 299_998].view(np.uint16)[:] = 0x0102
        assert commits(sim, cb.commit) >= 24
        np.testing.assert_array_equal(t, wanted)


def test_a_long_icb_is_dispatched_directly_and_short_ones_are_counted(limited, sim):
    with limited(1e5) as dev:
        x, icb = dev.zeros(1000, fr.u32), dev.indirect_command_buffer(8)
        for index in range(8):
            icb.set(index, bump, [x], 4, 250)
        for ranges in [(0, 8)], [(0, 2), (2, 2), (4, 2), (6, 2)]:
            cb = dev.command_buffer()
            with cb.binder() as b:
                for start, count in ranges:
                    b.execute_icb(icb, start, count)
            assert commits(sim, cb.commit) == 4
        assert (x.numpy() == 16).all()


@fr.kernel
def announce(x: fr.In[fr.u32]):
    if fr.global_id() % 4000 == 0:
        print(fr.global_id(), x[fr.global_id()])


def test_prints_faults_and_timings_survive_cuts(limited, sim, capsys):
    with limited(1e5) as dev:
        x, cb = dev.ones(12000, fr.u32), out_of_bounds(dev)
        cb.dispatch(affine, [x, x, 2], x.size)
        cb.dispatch(announce, [x], x.size)
        with dev.profile() as profile, pytest.raises(fr.KernelError, match="bump"):
            commits(sim, cb.commit)
    assert sorted(capsys.readouterr().out.splitlines()) == ["0 5", "4000 5", "8000 5"]
    assert sim["commits"] > 16 and len(profile.timings) == 3


def test_a_refusal_after_the_first_cut_loses_the_device(limited, path, sim):
    with limited(1e5) as dev:
        levels(dev, 6, 1)[1].commit().wait()
        _, cb = levels(dev, 6, 1)
        sim.set(refuse_object=2 if path == "4" else 3)
        with pytest.raises(fr.DeviceLostError, match=r"stopped part of the way.*could not create"):
            cb.commit().wait()
