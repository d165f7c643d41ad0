"""A tuned kernel is used if it passes its trial, and only then."""

import numpy as np
import pytest

import ferrule as fr
from ferrule.ops import _trial


@pytest.fixture
def verdicts(monkeypatch):
    monkeypatch.setattr(_trial, "verdicts", {})
    return _trial.verdicts


def products(dev):
    """Checks each kind of product, and returns the names of the kernels that ran."""
    random = np.random.default_rng(0)
    x, codes = random.standard_normal((9, 64)), random.integers(-128, 128, (9, 64))
    w, a = (
        dev.quantize(random.standard_normal((9, 64)), fr.QuantDType.INT8),
        dev.tensor(codes, fr.i8),
    )
    one, many, exact = dev.empty(9), dev.empty((9, 9)), dev.empty((9, 9))
    with dev.profile() as profile, dev.command_buffer(barriers="always") as cb:
        fr.ops.matmul(cb, dev.tensor(x[0]), w, one)
        fr.ops.matmul(cb, dev.tensor(x), w, many)
        fr.ops.gemm_i8_dequant(cb, a, a, exact, *[dev.tensor([1.0])] * 2, transpose_b=True)
    np.testing.assert_allclose(one, w.dequantize() @ x[0], atol=1e-4)
    np.testing.assert_allclose(many, x @ w.dequantize().T, atol=1e-4)
    np.testing.assert_array_equal(exact, codes @ codes.T)
    return [timing.name for timing in profile.timings]


def test_tuned_kernels_are_used_where_they_work(dev, verdicts):
    assert products(dev) == ["matvec_simd", "matmul_tensor_ops", "gemm_i8_tensor_ops"]
    assert list(verdicts.values()) == [""] * 3


@pytest.mark.parametrize(("setting", "why"), [(0, "no TensorOps"), (2, "away from the portable")])
def test_the_portable_kernels_take_over(dev, sim, verdicts, setting, why):
    sim.set(tensor_ops=setting)
    assert products(dev) == ["matvec_simd", "matmul", "gemm_i8"]
    assert [why in verdict for verdict in verdicts.values()] == [False, True, True]
    assert dev.quant_readiness()[fr.QuantDType.INT8].prefill_kernel == "matmul"


def test_a_trial_neither_waits_behind_held_work_nor_minds_a_callback(dev, verdicts):
    x, out, event = dev.tensor(np.ones((1, 32))), dev.empty((1, 1)), dev.event()

    def multiply(_):
        with dev.command_buffer() as cb:
            fr.ops.matmul(cb, x, x, out)

    first, held = dev.command_buffer(), dev.command_buffer()
    pending, deferred = first.enqueue_then(multiply)
    held.wait_event(event, 1)
    held.commit()
    deferred.commit()
    pending.wait(60)
    event.signal(1)
    assert (out.numpy(), list(verdicts.values())) == (32, [""])
