"""A lowering of tiles is used if it passes its trial, and only then."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule as fr
from ferrule._runtime import tile_trial
from programs.tile_methods import device_with

pytestmark = pytest.mark.usefixtures("known")


@fr.kernel(workgroup_size=32)
def square(x: fr.In[fr.f16, 2], out: fr.Out[fr.f32, 2]):
    t = fr.tile_load(x, (0, 0), (16, 16))
    fr.tile_store(out, (0, 0), fr.dot(t, t))


X = np.arange(256).reshape(16, 16) % 23


def squares_rightly(dev):
    out = dev.empty(X.shape)
    square[32](dev.tensor(X, fr.f16), out)
    return np.array_equal(out.numpy(), X @ X)


def test_tensor_ops_are_used_where_they_work(known):
    with fr.Device() as dev:
        assert squares_rightly(dev)
        assert "#define FR_TENSOR_OPS 1" in dev.pipeline(square).source
    assert known() == {"tensor_ops": ""}


@pytest.mark.parametrize(
    ("setting", "why"), [(0, "no TensorOps"), (2, "in f16 is wrong"), (3, "in f16 is wrong")]
)
def test_simdgroup_matrices_take_over(sim, known, setting, why):
    sim.set(tensor_ops=setting)
    with fr.Device() as dev, pytest.warns(RuntimeWarning, match="slower 'simdgroup'"):
        assert squares_rightly(dev)
        assert dev._compiled.compiler.tile_method == "simdgroup"
    assert why in known()["tensor_ops"] and known()["simdgroup"] == ""


@pytest.mark.filterwarnings("ignore:.*'tensor_ops' failed")
def test_another_lane_layout_leaves_the_scalar_lowering(path, sim):
    sim.set(matrix_layout=1)
    with fr.Device() as dev, pytest.warns(RuntimeWarning, match="'scalar'.*a product in f32"):
        assert squares_rightly(dev)
        assert dev._compiled.compiler.tile_method == "scalar"


def test_a_forced_method_has_no_trial(sim, known):
    sim.set(matrix_layout=1)
    with device_with("metal", "simdgroup") as dev:
        assert not squares_rightly(dev)
    assert known() == {}


def test_a_fault_in_the_trial_spares_the_users_device(sim, known):
    with fr.Device() as dev:
        sim.set(fail_commit=1)
        with pytest.warns(RuntimeWarning, match="injected fault"):
            dev.pipeline(square)
        assert squares_rightly(dev)
    assert known()["tensor_ops"] and known()["simdgroup"] == ""


def test_a_kernel_without_tiles_has_no_trial(known):
    @fr.kernel
    def clear(x: fr.Out[fr.f32]):
        x[fr.global_id()] = 0

    with fr.Device() as dev:
        clear[1](dev.empty(1)).wait()
    assert known() == {}


def test_threads_and_devices_share_one_trial(monkeypatch):
    tried, verdict = [], tile_trial._verdict
    monkeypatch.setattr(tile_trial, "_verdict", lambda m, o: tried.append(m) or verdict(m, o))
    with fr.Device() as first, fr.Device() as second, ThreadPoolExecutor(4) as threads:
        assert all(threads.map(squares_rightly, [first, second] * 2))
    assert tried == ["tensor_ops"]


def test_a_trial_leaves_no_trace_in_a_profile_or_the_stats(known):
    with fr.Device() as dev:
        x, out = dev.tensor(X, fr.f16), dev.empty(X.shape)
        with dev.profile() as profile, dev.command_buffer() as cb:
            cb.fill(out, 1.0)
            cb.dispatch_groups(square, [x, out], 1)
        stats = dev.stats()
    assert [timing.name for timing in profile.timings] == ["fill", "square"]
    assert (stats.submissions, stats.compiles + stats.cache_hits) == (1, 1)
    assert known() == {"tensor_ops": ""}


def test_a_trial_neither_waits_behind_held_work_nor_minds_a_callback(known):
    with fr.Device() as dev:
        x, out, event = dev.tensor(X, fr.f16), dev.empty(X.shape), dev.event()
        first, held = dev.command_buffer(), dev.command_buffer()
        pending, deferred = first.enqueue_then(lambda _: square[32](x, out))
        held.wait_event(event, 1)
        held.commit()
        deferred.commit()
        pending.wait(60)
        event.signal(1)
        np.testing.assert_array_equal(out, X @ X)
    assert known() == {"tensor_ops": ""}
