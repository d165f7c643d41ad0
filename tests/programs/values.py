"""Random test data with many edge cases: limits, zeros, infinities and NaN."""

import numpy as np

import ferrule as fr

INTEGERS = (fr.i32, fr.u32, fr.i64, fr.u64)
NUMBERS = (fr.f32, *INTEGERS)
FLOATS = (fr.f32, fr.f16, fr.bf16)
DTYPES = (*NUMBERS, fr.f16, fr.bf16, fr.i8, fr.u8, fr.i16, fr.u16, fr.bool_)


def edges(dtype):
    if dtype is fr.bool_:
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [
            0.0,
            0.5,
            1.0,
            1.5,
            2.5,
            3.0,
            127.5,
            255.9,
            65504.0,
            65520.0,
            2.0**31,
            2.0**32,
            2.0**63,
            2.0**64,
        ]
        with np.errstate(over="ignore"):
            return np.array(
                [*sizes, *np.negative(sizes), np.inf, -np.inf, np.nan], np.float32
            ).astype(dtype)
    low, high = np.iinfo(dtype.dtype).min, np.iinfo(dtype.dtype).max
    numbers = {
        low,
        low + 1,
        high - 20,
        high - 1,
        high,
        high // 2 + 1,
        -33,
        -7,
        -2,
        -1,
        0,
        1,
        2,
        3,
        7,
        31,
        32,
        33,
        64,
    }
    return np.array(sorted(n for n in numbers if low <= n <= high), dtype)


def sample(rng, dtype, shape):
    """An array in which a quarter are edge cases, a quarter are large, and the rest are small."""
    if dtype in FLOATS:
        small, wide = (
            rng.normal(0, 4, shape).astype(dtype),
            rng.normal(0, 9000, shape).astype(dtype),
        )
    else:
        small = rng.integers(
            -4 * (dtype.dtype.kind == "i"), 2 if dtype is fr.bool_ else 40, shape
        ).astype(dtype)
        wide = (
            small if dtype is fr.bool_ else rng.integers(0, 2**64, shape, np.uint64).astype(dtype)
        )
    return np.choose(
        rng.integers(0, 4, shape), [rng.choice(edges(dtype), shape), wide, small, small]
    ).astype(dtype)


def assert_same_bits(got, want, what=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    bits = f"u{want.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = np.flatnonzero(
            (got.view(bits) != want.view(bits)) & ~((got != got) & (want != want))
        )[:8]
    assert not len(wrong), (
        f"{what} at {wrong}: got {got.ravel()[wrong]}, want {want.ravel()[wrong]}"
    )
