"""A tuned kernel is used if it passes its trial, and only then."""

import numpy as np
import pytest

import ferrule as fr
from ferrule._runtime import verdicts
from ferrule.ops import _metal


def matvec(dev):
    """Checks a product of one row, and returns the names of the kernels that ran."""
    random = np.random.default_rng(0)
    x, out = random.standard_normal(64), dev.empty(9)
    w = dev.quantize(random.standard_normal((9, 64)), fr.QuantDType.INT8)
    with dev.profile() as profile, dev.command_buffer(barriers="always") as cb:
        fr.ops.matmul(cb, dev.tensor(x), w, out)
    np.testing.assert_allclose(out, w.dequantize() @ x, atol=1e-4)
    return [timing.name for timing in profile.timings]


def test_a_tuned_kernel_is_used_where_it_works(path, dev, known):
    assert matvec(dev) == ["matvec_simd"]
    assert list(known().values()) == [""]


@pytest.mark.parametrize(
    ("defines", "why"),
    [({"W_FORMAT": "kMissing"}, "kMissing"), ({"W_FORMAT": "kInt4"}, "away from the portable")],
)
def test_the_portable_kernel_takes_over(dev, known, monkeypatch, defines, why):
    own = _metal.fusion_defines
    monkeypatch.setattr(_metal, "fusion_defines", lambda p: own(p) | defines)
    with pytest.warns(RuntimeWarning, match="'matvec_simd' failed its trial") as heard:
        assert matvec(dev) == ["matvec"]
        assert dev.quant_readiness()[fr.QuantDType.INT8].decode_kernel == "matvec"
    assert len(heard) == 1
    assert any(why in verdict for verdict in verdicts.known.values())


def test_a_trial_neither_waits_behind_held_work_nor_minds_a_callback(dev, known):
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
    assert (out.numpy(), list(known().values())) == (32, [""])
