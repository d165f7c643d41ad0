"""Products of a few rows and quantized weights with precision="fast".

Most operands here are exact in 8 bits and in 16, so every kernel must give nearly float64's result.
"""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import SENTINEL, assert_close, exact, normal, result, shifted

pytestmark = pytest.mark.slow
each_format = pytest.mark.parametrize("format", ref.QUANTIZED)


def whole_numbers(dev, rows, depth, dtype="bf16"):
    values = np.random.default_rng([rows, depth]).integers(-127, 128, (rows, depth))
    values[:, 5::32] = 127  # so each block's step is 1 when it is rounded to 8 bits
    return ref.encode(dev, values, dtype)


def any_codes(dev, columns, depth, format, seed=0):
    """Every code but FP8's NaN, with scales that are powers of two."""
    rng = np.random.default_rng([seed, columns, depth])
    codes = rng.integers(0, 256, (columns, depth // 2 if format == "int4" else depth), np.uint8)
    exponents = rng.integers(-4, 0, (columns, depth // 32))
    if format == "fp8":
        planes = np.where(codes % 128 == 127, 0, codes), (exponents + 127).astype(np.uint8)
    else:
        planes = codes.view(np.int8 if format == "int8" else np.uint8), np.float16(2.0**exponents)
    return fr.QuantTensor(ref.QUANTIZED[format], *map(dev.tensor, planes))


def product(dev, x, w, **options):
    def op(cb, out):
        ops.matmul(cb, x, w, out, precision="fast", **options)

    return result(dev, op, (len(x), w.shape[0]))


@each_format
@pytest.mark.parametrize(
    ("rows", "columns", "depth", "dtype"),
    [
        (2, 1, 32, "f32"),
        (9, 45, 4064, "bf16"),
        (7, 4001, 2400, "f16"),
        (31, 7707, 1120, "bf16"),
        (12, 9001, 608, "bf16"),
    ],
)
def test_ragged_sizes(dev, format, rows, columns, depth, dtype):
    if ref.is_slow(dev):
        columns, depth = min(columns, 45), min(depth, 160)
    x, w = whole_numbers(dev, rows, depth, dtype), any_codes(dev, columns, depth, format)
    assert_close(product(dev, x, w), exact(x) @ exact(w).T)


@each_format
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_each_weight_alone(dev, format, dtype):
    x, w = ref.encode(dev, 127 * np.eye(32)[::2], dtype), any_codes(dev, 200, 32, format)
    assert (product(dev, x, w) == exact(x) @ exact(w).T).all()


@each_format
@pytest.mark.parametrize("columns", [37, 3850, 4301])
def test_gating(dev, format, columns):
    columns = 37 if ref.is_slow(dev) else columns
    x, (gate, up) = (
        whole_numbers(dev, 11, 96),
        (any_codes(dev, columns, 96, format, n) for n in (1, 2)),
    )

    def op(cb, out):
        ops.gated_matmul(cb, x, gate, up, out, activation="relu", precision="fast")

    want = np.maximum(exact(x) @ exact(gate).T, 0) * (exact(x) @ exact(up).T)
    assert_close(result(dev, op, want.shape), want)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_the_epilogue_and_the_row_limit(dev, dtype):
    x, w = whole_numbers(dev, 13, 64, dtype), any_codes(dev, 21, 64, "int4")
    bias, added = normal(dev, (21,), "f16"), normal(dev, (13, 21))
    want = np.maximum(exact(x) @ exact(w).T + exact(bias), 0) + exact(added)
    out, cb = dev.empty((13, 21), fr.bf16), dev.command_buffer()
    cb.fill(out, SENTINEL)
    options = {"bias": bias, "activation": "relu", "residual": added, "rows": fr.Param("rows")}
    ops.matmul(cb, x, w, out, precision="fast", **options)
    tape = cb.capture()
    for rows in 0, 1, 9, 13:
        tape.replay(rows=rows)
        assert_close(exact(out)[:rows], want[:rows], fr.bf16)
        assert (exact(out)[rows:] == SENTINEL).all()
    out.write(SENTINEL)
    for rows in -1, 14:
        with pytest.raises(fr.BindError, match=r"rows is -?[0-9]+; it must be 0 to"):
            tape.replay(rows=rows).wait()
        assert (exact(out) == SENTINEL).all()


def test_operands_at_any_offset(dev):
    x, w = whole_numbers(dev, 3, 64), any_codes(dev, 5, 64, "int8")
    planes = (w.data, shifted(w.scales)), (shifted(w.data), w.scales)
    for data, scales in planes:
        got = product(dev, shifted(x), fr.QuantTensor(w.qdtype, data, scales))
        assert_close(got, exact(x) @ exact(w).T)


@each_format
def test_a_norm_and_any_scales_are_within_the_bounds(dev, format):
    x, w, norm = normal(dev, (5, 160)), normal(dev, (19, 160), format), normal(dev, (160,))
    xs = ref.rms_norm(exact(x), exact(norm), 1e-5)
    largest = abs(xs).reshape(5, -1, 32).max(-1).repeat(32, axis=1)
    bound = np.maximum(abs(xs) * 2.0**-7, largest / 250) @ abs(exact(w)).T
    assert (abs(product(dev, x, w, norm=norm) - xs @ exact(w).T) <= bound).all()


def test_nan_stays_in_its_own_row(dev):
    values, w = exact(whole_numbers(dev, 3, 96)), any_codes(dev, 17, 96, "int4")
    values[2, 95] = np.nan
    got = product(dev, ref.encode(dev, values, "bf16"), w)
    assert_close(got[:2], values[:2] @ exact(w).T)
    assert np.isnan(got[2]).all()
