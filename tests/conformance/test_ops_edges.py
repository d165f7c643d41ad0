"""The ops at the edges of f32: extreme values, long sums of one sign, and rare draws."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import assert_close, exact, normal, result

LOWEST, HIGHEST = np.finfo(np.float32).min, np.finfo(np.float32).max


@pytest.fixture(params=["tuned", "portable"])
def either_kernel(request, monkeypatch):
    monkeypatch.setenv("FERRULE_TUNED", str(int(request.param == "tuned")))


def apply(dev, op, *arrays, shape=None, **options):
    tensors = [dev.tensor(a) if isinstance(a, np.ndarray) else a for a in arrays]
    return result(dev, lambda cb, out: op(cb, *tensors, out, **options), shape or arrays[0].shape)


def test_softmax_of_extreme_rows(dev):
    inf, nan = np.inf, np.nan
    x = np.float32(
        [[LOWEST] * 2, [LOWEST, -inf], [LOWEST, HIGHEST], [HIGHEST] * 2, [-inf] * 2, [0, nan]]
    )
    want = [[0.5, 0.5], [1, 0], [0, 1], [0.5, 0.5], [nan, nan], [nan, nan]]
    np.testing.assert_array_equal(apply(dev, ops.softmax, x), want)


def test_long_rows_of_softmax_and_rms_norm(dev):
    x = np.full((2, 1 << 17), 0.3, np.float32)
    x[:, 0] = 1, 0.7
    got = apply(dev, ops.softmax, x)
    np.testing.assert_allclose(got, ref.softmax(np.float64(x)), rtol=2**-20)
    got = apply(dev, ops.rms_norm, x, np.ones_like(x[0]))
    np.testing.assert_allclose(got, ref.rms_norm(np.float64(x), 1, 1e-5), rtol=2**-20)


@pytest.mark.parametrize("rows", [3, 9])
def test_a_norm_of_values_whose_squares_leave_the_range(dev, either_kernel, rows):
    x = normal(dev, (rows, 64)).numpy()
    x[:3] *= np.float32([[1e19], [1e30], [1e-25]])
    norm, w = normal(dev, (64,)), normal(dev, (5, 64))
    got = apply(dev, ops.matmul, x, w, shape=(rows, 5), norm=norm, eps=0)
    assert_close(got, ref.rms_norm(np.float64(x), exact(norm), 0) @ exact(w).T)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_of_extreme_values(dev, either_kernel, activation):
    gates = np.float32([LOWEST, -1e20, -200, 200, 1e20, HIGHEST, np.inf, np.nan])
    gate, up, x = np.zeros((8, 8), np.float32), np.eye(8, dtype=np.float32)[[0] * 8], np.eye(8)[:1]
    gate[:, 0] = gates
    got = apply(dev, ops.gated_matmul, x, gate, up, shape=(1, 8), activation=activation)
    np.testing.assert_allclose(got[0], np.maximum(gates, 0), rtol=2**-20, atol=1e-30)


@pytest.mark.parametrize("rows", [4, 6])
@pytest.mark.parametrize(
    ("activations", "format"),
    [*(("f32", format) for format in ref.FORMATS), ("bf16", "bf16"), ("f16", "f16")],
)
def test_long_products_of_one_sign(dev, either_kernel, rows, activations, format):
    for depth in (4128,) if ref.is_slow(dev) else (992, 14336, 70_016):
        x, w = ref.one_sign(dev, rows, depth, activations), ref.one_sign(dev, 9, depth, format)
        ref.assert_within_bound(apply(dev, ops.matmul, x, w, shape=(rows, 9)), x, w)


@pytest.mark.parametrize("rows", [1, 3])
def test_attention_to_the_lowest_scores(dev, either_kernel, rows):
    q, keys = np.zeros((rows, 1, 8), np.float32), np.zeros((1, 600, 8), np.float32)
    q[..., 0], keys[..., 0], keys[0, 1, 0] = 1, LOWEST, -np.inf
    values = normal(dev, keys.shape).numpy()
    got = apply(dev, ops.attention, q, keys, values, position=40, scale=1.0)
    seen = [np.delete(values[0, : 41 + row], 1, axis=0) for row in range(rows)]
    assert_close(got[:, 0], [np.float64(v).mean(axis=0) for v in seen])


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_a_later_position_does_not_reach_an_earlier_row(dev, either_kernel, special):
    q, keys, values = (normal(dev, s).numpy() for s in ((70, 2, 8), (1, 80, 8), (1, 80, 8)))
    want = ref.attention(*map(np.float64, (q, keys, values)), 10)
    values[0, 69, 0], keys[0, 75] = special, special
    got = apply(dev, ops.attention, q, keys, values, position=10)
    assert_close(got[:59], want[:59])
    assert_close(got[59:65, :, 1:], want[59:65, :, 1:])
    assert not np.isfinite(got[59:, :, 0]).any()


@pytest.mark.parametrize("rows", [1, 3])
def test_attention_over_a_long_context(dev, either_kernel, rows):
    length = 4096 if ref.is_slow(dev) else 1 << 17
    q, keys, values = ref.long_context(rows, length)
    got = apply(dev, ops.attention, q, keys, values, position=length - rows)
    want = ref.attention(*map(np.float64, (q, keys, values)), length - rows)
    np.testing.assert_allclose(got, want, rtol=2**-19)


def draws(dev, row, count, **options):
    out, logits = dev.zeros(count, fr.i32), dev.tensor(np.tile(np.float32(row), (count, 1)))
    with dev.command_buffer() as cb:
        ops.sample(cb, logits, out, seed=5, **options)
    return out.numpy()


@pytest.mark.parametrize(
    ("row", "temperature", "shares"),
    [
        ([LOWEST] * 3, 1.0, [1, 1, 1]),
        ([2**24, 2**24 - 1, 2**24 - 2], 1.0, np.exp([0, -1, -2])),
        ([5, 4, 5], 1e-9, [1, 0, 1]),
        ([0, -np.inf, 1], HIGHEST, [1, 0, 1]),
        ([1, 5, 5], 0.0, [0, 1, 0]),
        ([1, np.inf, 5], 1.0, [0, 1, 0]),
        ([np.inf, 1, np.nan], 1.0, [0, 0, 1]),
    ],
)
def test_sampling_extreme_logits(dev, row, temperature, shares):
    count, shares = 100 if ref.is_slow(dev) else 4000, np.divide(shares, np.sum(shares))
    counts = np.bincount(draws(dev, row, count, temperature=temperature), minlength=3)
    assert (np.abs(counts - count * shares) <= 4 * np.sqrt(count * shares * (1 - shares))).all()


def test_sampling_weighs_the_parts_of_a_long_row(dev):
    count, row = 40 if ref.is_slow(dev) else 400, np.full(17_000, -np.inf)
    row[0], row[-1] = 1000, 1001
    tokens, share = draws(dev, row, count), 1 / (1 + np.e)
    assert set(tokens) == {0, len(row) - 1}
    assert abs((tokens == 0).sum() - count * share) <= 4 * np.sqrt(count * share * (1 - share))


def test_sampling_reaches_a_tail_that_24_bits_of_noise_cannot(dev):
    if ref.is_slow(dev):
        pytest.skip("a rare event needs more draws than the stand-in has time for")
    width, rows, count, gap = 1 << 18, 8, 4000, 18.0
    logits, out = np.zeros((rows, width), np.float32), dev.zeros(count, fr.i32)
    logits[:, 0] = gap
    with dev.command_buffer() as cb:
        tensor = dev.tensor(logits)
        for start in range(0, count, rows):
            ops.sample(cb, tensor, out, start, seed=2)
    expected = count * width / (width + np.exp(gap))
    assert abs(np.count_nonzero(out.numpy()) - expected) <= 2.5 * np.sqrt(expected)
