"""Products with few rows against float64 NumPy, through the tuned kernels and the portable ones."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import assert_close, exact, normal, result

pytestmark = pytest.mark.slow


@pytest.fixture(params=["tuned", "portable", "transposed"])
def weights(request, dev, monkeypatch):
    """Makes bf16 weights that go to this kernel."""
    monkeypatch.setenv("FERRULE_TUNED", str(int(request.param == "tuned")))
    if request.param == "transposed":
        return lambda shape, seed: normal(dev, shape[::-1], "bf16", seed).T
    return lambda shape, seed: normal(dev, shape, "bf16", seed)


def product(dev, x, w, **options):
    return result(dev, lambda cb, out: ops.matmul(cb, x, w, out, **options), (len(x), w.shape[0]))


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
def test_the_bias_then_the_activation_then_the_residual(dev, weights, activation):
    x, w = dev.tensor(exact(normal(dev, (1, 32))) / 4, "f32"), weights((203, 32), 1)
    bias, added = normal(dev, (203,), "f16"), normal(dev, (1, 203))
    got = product(dev, x, w, bias=bias, activation=activation, residual=added)
    want = ref.activate(exact(x) @ exact(w).T + exact(bias), activation) + exact(added)
    assert_close(got, want, tolerance=1e-6)

    bias = dev.tensor(np.resize([-6e4, -20, -3, 0, 20, 6e4, np.nan], 203), fr.f16)
    x, added = dev.zeros(x.shape), dev.zeros(added.shape)
    got = product(dev, x, w, bias=bias, activation=activation, residual=added)
    np.testing.assert_allclose(got[0], ref.activate(exact(bias), activation), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("count", [1, 3])
def test_rows_past_the_limit_are_not_written(dev, weights, count):
    x, w = normal(dev, (count, 32)), weights((9, 32), 1)
    out, cb = dev.empty((count, 9)), dev.command_buffer()
    cb.fill(out, 7.0)
    ops.matmul(cb, x, w, out, rows=fr.Param("rows"))
    tape, want = cb.capture(), exact(x) @ exact(w).T
    for rows in range(count + 1):
        tape.replay(rows=rows)
        assert_close(exact(out), np.where(np.arange(count)[:, None] < rows, want, 7))
    out.write(7.0)
    for rows in -1, count + 1:
        with pytest.raises(fr.BindError, match=r"rows is -?[0-9]+; it must be 0 to"):
            tape.replay(rows=rows).wait()
        assert (exact(out) == 7).all()


def test_a_bias_with_no_depth_or_many_rows(dev):
    bias = normal(dev, (10,))[::2]
    for rows, depth in (3, 0), (70, 8):
        x, w = normal(dev, (rows, depth)), normal(dev, (5, depth))
        got = product(dev, x, w, bias=bias, activation="relu")
        assert_close(got, np.maximum(exact(x) @ exact(w).T + exact(bias), 0))


@pytest.mark.parametrize(("rows", "format"), [(1, "bf16"), (3, "int8")])
def test_a_rebind_to_any_offset_is_right_or_refused(dev, monkeypatch, rows, format):
    """A GPU's tuned kernels load 16 bytes at once, and a misaligned load would lose the device."""
    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    x, w = dev.ones((rows, 64), fr.bf16), ref.encode(dev, np.ones((8, 64), np.float32), format)
    out, data = dev.empty((rows, 8)), w if format == "bf16" else w.data
    with dev.profile() as profile, dev.command_buffer() as cb:
        ops.matmul(cb, x, w, out, precision="fast")
    is_tuned = profile.timings[-1].name in ("matvec_streamed", "matvec_codes", "matvec_simd")
    for old in x, data, out:
        cb = dev.command_buffer()
        ops.matmul(cb, x, w, out, precision="fast")
        tape, new = cb.capture(), ref.shifted(old)
        if is_tuned and old is not out:
            with pytest.raises(fr.BindError, match=r"units of 16 bytes.*record the tape again"):
                tape.rebind(old, new)
            continue
        tape.rebind(old, new)
        written = new if old is out else out
        written.write(0)
        tape.replay()
        np.testing.assert_allclose(exact(written), exact(x) @ exact(w).T, rtol=2**-7)
