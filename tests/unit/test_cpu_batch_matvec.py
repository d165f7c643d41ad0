"""The CPU's matvec for several rows, on this processor. test_cpu_ops.py runs it on the others."""

import itertools

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import assert_close, exact, normal

pytestmark = pytest.mark.slow

KINDS = [("f32", "exact"), ("int4", "exact"), ("int8", "fast"), ("int4", "fast")]


@pytest.fixture
def dev(monkeypatch):
    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    with fr.Device("cpu", debug=False) as device:
        yield device


def product(dev, x, w, **options):
    shape = len(x), w.shape[0]
    return ref.result(dev, lambda cb, out: ops.matmul(cb, x, w, out, **options), shape)


@pytest.mark.parametrize(("format", "precision"), KINDS)
def test_a_row_does_not_depend_on_the_others(dev, format, precision):
    count = 32 if precision == "exact" else 71
    values = exact(normal(dev, (count, 4640))) * np.logspace(-6, 6, count)[:, None]
    x, w = dev.tensor(values, fr.f32), normal(dev, (300, 4640), format)
    whole = product(dev, x, w, precision=precision)
    (ref.assert_within_bound if precision == "exact" else ref.assert_within_fast_bound)(whole, x, w)
    for rows in *range(2 if precision == "exact" else 1, 10), count - 1:
        assert (product(dev, x[-rows:], w, precision=precision) == whole[-rows:]).all()
    for rows in 0, 1, 3, count - 2:
        got = product(dev, x, w, precision=precision, rows=rows)
        assert (got[:rows] == whole[:rows]).all() and (got[rows:] == ref.SENTINEL).all()


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_lone_row_has_the_bits_of_a_row_in_a_batch(dev, format):
    """A lone row reads blocks past a row's end. Row 32 of 64 is alone in the second batch."""
    for depth, columns in itertools.product((32, 96, 256, 288, 576), (1, 37, 64)):
        x, w = normal(dev, (64, depth)), normal(dev, (columns, depth), format)
        whole = product(dev, x, w, precision="fast")
        assert (product(dev, x[5:6], w, precision="fast") == whole[5]).all()
        assert (product(dev, x, w, precision="fast", rows=33)[:33] == whole[:33]).all()


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_the_fast_bound_is_nearly_reached_and_never_passed(dev, format):
    """Every element lies just short of halfway between two codes, and no errors cancel."""
    w = ref.one_sign(dev, 4, 14336, format)
    values = np.full((2, 14336), 0.499, np.float32)
    values[:, ::32] = 127
    for scale in 1e-30, 1, 1e30:
        x = dev.tensor(values * np.float32(scale))
        got = product(dev, x, w, precision="fast")
        ref.assert_within_fast_bound(got, x, w)
        assert (np.abs(got - exact(x) @ exact(w).T) > 0.45 * scale * exact(w).sum(1)).all()


def test_fast_gives_zero_for_zeros_and_nan_for_a_row_that_is_not_finite(dev):
    x, w = np.ones((5, 64), np.float32), normal(dev, (9, 64), "int8")
    x[0], x[1:4, 40] = 0, (np.nan, np.inf, -np.inf)
    got = product(dev, dev.tensor(x), w, precision="fast")
    assert not got[0].any() and np.isnan(got[1:4]).all()
    assert_close(got[4], exact(w).sum(1))
    alone = [product(dev, dev.tensor(row[None]), w, precision="fast")[0] for row in x]
    np.testing.assert_array_equal(alone, got)


@pytest.mark.parametrize(("format", "precision"), [("bf16", "exact"), ("int8", "fast")])
def test_a_norm_and_gating(dev, format, precision):
    """x times the norm's weights is 127 or -127 everywhere, so "fast" does not round it."""
    signs = np.sign(exact(normal(dev, (11, 96))))
    norm = dev.tensor(2.0 ** (np.arange(96) % 3), fr.bf16)
    x = dev.tensor(signs / exact(norm) * np.logspace(-30, 37, 11)[:, None], fr.f32)
    gate, up = (normal(dev, (45, 96), format, seed) for seed in (1, 2))
    options = {"norm": norm, "eps": 0.0, "activation": "gelu", "precision": precision}
    got = ref.result(
        dev, lambda cb, out: ops.gated_matmul(cb, x, gate, up, out, **options), (11, 45)
    )
    normed = ref.rms_norm(exact(x), exact(norm), 0)
    assert_close(got, ref.activate(normed @ exact(gate).T, "gelu") * (normed @ exact(up).T))


def test_a_bias_and_a_residual_in_place(dev):
    x, w = normal(dev, (5, 77), "f16"), normal(dev, (45, 77))
    bias, total = normal(dev, (45,), "bf16"), normal(dev, (5, 45))
    want = np.maximum(exact(x) @ exact(w).T + exact(bias), 0) + exact(total)
    with dev.command_buffer() as cb:
        ops.matmul(cb, x, w, total, bias=bias, activation="relu", residual=total)
    assert_close(exact(total), want)


on_amx = pytest.mark.parametrize("multiplier", ["amx", "amx model"], indirect=True)


@on_amx
@pytest.mark.parametrize(("count", "columns", "depth"), [(2, 16, 32), (49, 112, 96), (128, 48, 64)])
def test_amx_rounds_only_x(multiplier, count, columns, depth):
    dev = multiplier
    x, w = normal(dev, (count, depth)), normal(dev, (columns, depth), "bf16", seed=1)
    with dev.profile() as profile:
        whole = product(dev, x, w, precision="fast")
    assert "matvec_amx" in [timing.name for timing in profile.timings]
    assert_close(whole, exact(x.astype(fr.bf16)) @ exact(w).T)
    assert (product(dev, x[-2:], w, precision="fast") == whole[-2:]).all()
    for rows in 0, 1, count - 1:
        got = product(dev, x, w, precision="fast", rows=rows)
        assert (got[:rows] == whole[:rows]).all() and (got[rows:] == ref.SENTINEL).all()


@on_amx
@pytest.mark.parametrize(("columns", "depth"), [(48, 64), (47, 64), (48, 63)])
def test_gating_on_amx_and_the_sizes_that_it_leaves(multiplier, columns, depth):
    dev, shape = multiplier, (columns, depth)
    x, (gate, up) = (
        normal(dev, (19, depth), "bf16"),
        (normal(dev, shape, "bf16", n) for n in (1, 2)),
    )

    def op(cb, out):
        ops.gated_matmul(cb, x, gate, up, out, precision="fast")

    want = ref.activate(exact(x) @ exact(gate).T, "silu") * (exact(x) @ exact(up).T)
    assert_close(ref.result(dev, op, want.shape), want)
