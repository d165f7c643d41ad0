"""Matrix products against float64 NumPy, through the tuned kernels and the portable ones."""

import itertools

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import FORMATS, assert_close, exact, normal, result

pytestmark = pytest.mark.slow

SIZES = (1, 31, 33, 577, 4097)


@pytest.fixture(params=["tuned", "portable"])
def sizes(request, dev, monkeypatch):
    monkeypatch.setenv("FERRULE_TUNED", str(int(request.param == "tuned")))
    if ref.is_slow(dev):
        return SIZES[:3]
    return SIZES[:4] if request.param == "portable" and dev.backend == "cpu" else SIZES


def product(dev, x, w, dtype=fr.f32, **options):
    shape = (*x.shape[:-1], w.shape[0])
    return result(dev, lambda cb, out: ops.matmul(cb, x, w, out, **options), shape, dtype)


def assert_within_rounding(got, want, bound):
    """`bound` is |x| |w|, the product of the rows' lengths."""
    assert (np.abs(got - want) <= 2.0**-20 * bound).all(), np.abs((got - want) / bound).max()


@pytest.mark.parametrize("format", FORMATS)
def test_every_shape(dev, sizes, format):
    ragged = (1, 77) if format in ref.DENSE else ()
    for depth in (*ragged, 32, 96, 160 if ref.is_slow(dev) else 4128):
        x, w = (normal(dev, (sizes[-1], depth)), normal(dev, (sizes[-1], depth), format, seed=1))
        xs, ws = exact(x), exact(w)
        want, bound = (xs @ ws.T, np.outer(*(np.linalg.norm(t, axis=1) for t in (xs, ws))))
        for m, n in itertools.product(sizes, repeat=2):
            got = product(dev, x[:m], ref.first_rows(w, n))
            assert_within_rounding(got, want[:m, :n], bound[:m, :n])


@pytest.mark.parametrize(
    ("activations", "format", "out"),
    [("bf16", "bf16", "f32"), ("f16", "f16", "f16"), ("bf16", "int4", "bf16")],
)
def test_narrow_activations(dev, sizes, activations, format, out):
    depths = (96, 1056) if format == "int4" else (77, 1064)
    for depth, rows in itertools.product(
        depths[: 1 if ref.is_slow(dev) else 2], (1, sizes[:4][-1])
    ):
        x = normal(dev, (rows, depth), activations)
        for columns in (34, sizes[:4][-1]):
            w = normal(dev, (columns, depth), format, seed=1)
            assert_close(product(dev, x, w, ref.DENSE[out]), exact(x) @ exact(w).T, ref.DENSE[out])


@pytest.mark.parametrize("format", ["bf16", "int4"])
@pytest.mark.parametrize("rows", [1, 3, 37])
def test_fused_norm_residual_and_gating(dev, sizes, format, rows):
    x, norm = normal(dev, (rows, 160)), normal(dev, (160,), "bf16")
    w, up = (normal(dev, (45, 160), format, seed) for seed in (1, 2))
    normed = ref.rms_norm(exact(x), exact(norm), 0.25)

    total = normal(dev, (rows, 45))
    want = exact(total) + normed @ exact(w).T
    with dev.command_buffer() as cb:
        ops.matmul(cb, x, w, total, norm=norm, eps=0.25, residual=total)
    assert_close(exact(total), want)

    for activation in ("silu", "gelu") if format == "bf16" else ("silu",):
        options = {"activation": activation, "norm": norm, "eps": 0.25}
        got = result(
            dev, lambda cb, out, o=options: ops.gated_matmul(cb, x, w, up, out, **o), (rows, 45)
        )
        assert_close(got, ref.activate(normed @ exact(w).T, activation) * (normed @ exact(up).T))


@pytest.mark.parametrize("depth", [8192, 14336, 40000])
def test_long_rows(dev, depth):
    x, w = (normal(dev, (1, depth)), normal(dev, (5 if ref.is_slow(dev) else 300, depth), "int8"))
    assert_close(product(dev, x, w), exact(x) @ exact(w).T)


@pytest.mark.parametrize("rows", [1, 9])
def test_views_at_any_offset(dev, rows):
    x = normal(dev, (1 + rows * 64,))[1:].reshape((rows, 64))
    w = normal(dev, (1 + 10 * 64,), "bf16")[1:].reshape((10, 64))
    assert_close(product(dev, x, w), exact(x) @ exact(w).T)


@pytest.mark.parametrize("rows", [2, 9])
def test_nan_and_infinity_stay_in_their_own_row_and_column(dev, sizes, rows):
    x, w = np.ones((rows, 40), np.float32), np.ones((7, 40), np.float32)
    x[1, 0], w[3, 0] = np.inf, np.nan
    got = product(dev, dev.tensor(x), dev.tensor(w, fr.bf16))
    np.testing.assert_array_equal(got, (x[:, None] * w).sum(-1))


def test_leading_axes_and_empty_operands(dev):
    w = normal(dev, (5, 32))
    for shape in (32,), (2, 3, 32), (0, 32):
        x = normal(dev, shape)
        assert_close(product(dev, x, w), exact(x) @ exact(w).T)
    assert not product(dev, normal(dev, (9, 0)), normal(dev, (5, 0))).any()


with_one_kernel = pytest.mark.parametrize("sizes", ["tuned"], indirect=True)


def int_product(dev, a, b, *scales, transpose_b=False, dtype=fr.f32):
    def op(cb, out):
        ops.gemm_i8_dequant(cb, a, b, out, *scales, transpose_b=transpose_b)

    return result(dev, op, (a.shape[0], b.shape[0 if transpose_b else 1]), dtype)


@with_one_kernel
def test_gemm_i8_is_exact(dev, sizes):
    rng = np.random.default_rng(0)
    for depth in (1, 77, 96, 160 if ref.is_slow(dev) else 4128):
        a, b = rng.integers(-128, 128, (2, sizes[-1], depth), np.int8)
        want = (a.astype(np.float64) @ b.astype(np.float64).T).astype(np.float32)
        for m, n in itertools.product(sizes, repeat=2):
            flip = m > n
            operands = dev.tensor(a[:m]), dev.tensor(b[:n] if flip else b[:n].T)
            assert (int_product(dev, *operands, 1.0, transpose_b=flip) == want[:m, :n]).all()


@pytest.mark.parametrize("depth", [131_056, 131_071])
def test_gemm_i8_at_the_longest_sum(dev, depth):
    if ref.is_slow(dev) and depth % 2 == 0:
        depth = 4096  # the even length is for kernels that need aligned rows
    a = dev.tensor(np.full((2, depth), -128, np.int8))
    assert (int_product(dev, a, a, 1.0, transpose_b=True) == depth * 128 * 128).all()


@with_one_kernel
def test_gemm_i8_scales(dev, sizes):
    rng = np.random.default_rng(1)
    a, b = (dev.tensor(rng.integers(-128, 128, shape, np.int8)) for shape in ((33, 48), (48, 38)))
    sums, per_row, per_column = (exact(a) @ exact(b), normal(dev, (33,)), normal(dev, (38,)))
    assert_close(int_product(dev, a, b, 0.5, per_column), sums * 0.5 * exact(per_column))
    got = int_product(dev, a, b, per_row, per_column, dtype=fr.bf16)
    assert_close(got, sums * np.outer(exact(per_row), exact(per_column)), fr.bf16)

    out, cb = dev.empty((33, 38), fr.f32), dev.command_buffer()
    ops.gemm_i8_dequant(cb, a, b, out, fr.Param("scale"), 2.0)
    tape = cb.capture()
    for scale in 0.25, -8.0:
        tape.replay(scale=scale)
        assert (exact(out) == sums * scale * 2).all()


def test_refusals_record_nothing(dev):
    x, w, out = normal(dev, (8, 32)), normal(dev, (32, 32)), dev.zeros((8, 32), fr.f32)
    q, bytes_ = normal(dev, (32, 32), "int8"), dev.zeros((32, 32), fr.i8)
    long = dev.zeros((1, 131_072), fr.i8)
    cb = dev.command_buffer()
    for message, call in {
        "last axes must be equal": lambda: ops.matmul(cb, x, normal(dev, (32, 31)), out),
        r"out has shape \(8, 32\); it must be \(8, 5\)": lambda: ops.matmul(cb, x, w[:5], out),
        "out overlaps x": lambda: ops.matmul(cb, x, w, x),
        "partly overlaps residual": lambda: ops.matmul(cb, x[:4], w, out[:4], residual=out[1:5]),
        "w is i8": lambda: ops.matmul(cb, x, bytes_, out),
        "eps is -1": lambda: ops.matmul(cb, x, w, out, norm=w[0], eps=-1),
        "up is int8": lambda: ops.gated_matmul(cb, x, w, q, out, norm=w[0]),
        "activation is 'tanh'": lambda: ops.gated_matmul(cb, x, w, w, out, activation="tanh"),
        "activation is 'elu'": lambda: ops.matmul(cb, x, w, out, activation="elu"),
        "precision is 'low'": lambda: ops.matmul(cb, x, w, out, precision="low"),
        r"bias has shape \(8,\); it must be \(32,\)": lambda: ops.matmul(
            cb, x, w, out, bias=w[0][:8]
        ),
        "limit is 131071": lambda: ops.gemm_i8_dequant(cb, long, long, out, 1.0, transpose_b=True),
        "b_scale has shape": lambda: ops.gemm_i8_dequant(
            cb, bytes_[:8], bytes_, out, 1.0, w[0][:3]
        ),
    }.items():
        with pytest.raises(fr.BindError, match=message):
            call()
    assert len(cb.capture()) == 0


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_an_outlier_does_not_swamp_the_other_activations(dev, format, scale):
    x = np.full((1, 4096), 1e-3 * scale, np.float32)
    x[0, 0] = 1e4 * scale
    ones = np.ones((1, 4096), np.float32)
    ones[0, 0] = 0
    w = (
        dev.tensor(ones, format)
        if format in ref.DENSE
        else dev.quantize(ones, fr.QuantDType(format))
    )
    want = x.astype(float) @ exact(w).T
    np.testing.assert_allclose(product(dev, dev.tensor(x), w), want, rtol=2e-3)  # 7 lie beside it


def test_a_read_only_output_is_refused_before_anything_is_recorded():
    frozen = np.zeros((8, 2), np.float32)
    frozen.flags.writeable = False
    with fr.Device("cpu") as dev:
        cb, out = dev.command_buffer(), dev.from_dlpack(frozen)
        with pytest.raises(fr.BindError, match=r"ops\.matmul: out is read-only"):
            ops.matmul(cb, dev.zeros((8, 4)), dev.zeros((2, 4)), out, norm=dev.zeros(4))
        assert len(cb.capture()) == 0
