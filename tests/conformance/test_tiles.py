"""Tiles as users write them, against NumPy. test_tile_programs.py covers the lowerings widely."""

import math
from typing import Any

import numpy as np
import pytest

import ferrule as fr
import tiles as example
from programs import assert_same_bits
from programs.running import run
from programs.tile_methods import device_with, tile_methods


def whole(*shape, dtype=np.float32):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(dtype)


@fr.func
def store_each(out, results):
    for n in range(len(results)):
        fr.tile_store(out, (n, 0, 0), results[n])


def check(dev, kernel, args, wanted):
    """The kernel stores each of `wanted` from the corner of a matrix of its last parameter."""
    got = run(dev, kernel, *args, np.full((len(wanted), 33, 33), 77, np.float32), groups=1)
    for number, (matrix, want) in enumerate(zip(got, wanted, strict=True)):
        padded = np.full_like(matrix, 77)
        padded[: want.shape[0], : want.shape[1]] = want
        np.testing.assert_array_equal(matrix, padded, f"result {number}")


# The operations


def test_making_and_loading(dev):
    @fr.kernel(workgroup_size=64)
    def make(x: fr.In[fr.f32, 3], ids: fr.In[fr.i32, 2], n: fr.i32, out: fr.Out[fr.f32, 3]):
        rows = fr.tile_load(ids, (0, 0), (16, 1))
        results = (
            fr.tile((16, 32), n),
            fr.tile((16, 16), fr.tile_index((1, 16), 1)),
            fr.tile_index((32, 16), 0),
            fr.tile_load(x, (0, -2, 15), (32, 16), fill=-math.inf),
            fr.tile_load(x, at=(0, 0, 0), shape=(32, 16), fill=n, rows=n),
            fr.tile_load(x, (1, rows, 1), (16, 16), 9),
        )
        store_each(out, results)

    x, ids = whole(2, 20, 20), np.int32([3, 3, 19, -1, 20, 2**31 - 1, *range(10)])[:, None]
    clipped, limited = np.full((32, 16), -np.inf), np.full((32, 16), 5.0)
    clipped[2:22, :5], limited[:5] = x[0, :, 15:], x[0, :5, :16]
    gathered = np.where((ids >= 0) & (ids < 20), x[1, ids.ravel() % 20, 1:17], 9)
    made = np.full((16, 32), 5), np.indices((16, 16))[1], np.indices((32, 16))[0]
    check(dev, make, [x, ids, 5], [*made, clipped, limited, gathered])


def test_a_store_converts_clips_and_scatters(dev):
    @fr.kernel(workgroup_size=32)
    def put(x: fr.In[fr.f32, 2], out: fr.Out[fr.i8, 3]):
        t = fr.tile_load(x, (0, 0), (16, 16))
        fr.tile_store(out, (0, -3, 10), t)
        fr.tile_store(out, (1, 0, 0), t, rows=2)
        fr.tile_store(out, (2, 18 - 2 * fr.tile_index((16, 1), 0), 0), t)

    x, want = whole(16, 16) * 20.5, np.ones((3, 18, 18), np.int8)
    converted = np.clip(x, -128, 127).astype(np.int8)
    want[0, :13, 10:], want[1, :2, :16] = converted[3:, :8], converted[:2]
    want[2, 16::-2, :16] = converted[1:10]
    np.testing.assert_array_equal(run(dev, put, x, np.ones_like(want), groups=1), want)


def test_products_and_reductions(dev):
    @fr.kernel(workgroup_size=64)
    def combine(x: fr.In[fr.f32, 2], y: fr.In[fr.i8, 2], out: fr.Out[fr.f32, 3]):
        t, u = fr.tile_load(x, (0, 0), (32, 16)), fr.tile_load(y, (0, 0), (16, 16))
        results = (
            fr.dot(t, t.T, sums=0.5),
            t.T @ t,
            fr.dot(u, u, fr.row_max(u)),
            fr.dot(t, fr.f32(fr.row_min(u))),
            fr.row_sum(t.T).T,
            fr.row_sum(t > 0) + fr.row_min(t > -8),
        )
        store_each(out, results)

    t, y = whole(32, 16), whole(16, 16, dtype=np.int8) * 15
    u, by_row = y.astype(int), {"axis": 1, "keepdims": True}
    products = t @ t.T + 0.5, t.T @ t, u @ u + u.max(**by_row), t @ u.min(**by_row)
    counts = (t > 0).sum(**by_row) + (t > -8).all(**by_row)
    check(dev, combine, [t, y], [*products, t.sum(0, keepdims=True), counts])


@pytest.mark.parametrize("qdtype", fr.QuantDType)
def test_a_quantized_tensor_gives_its_values(dev, qdtype):
    @fr.kernel(workgroup_size=32)
    def decode(data: fr.In[Any, 2], scales: fr.In[Any, 2], out: fr.Out[fr.f32, 3]):
        exact = fr.tile_load_quantized(data, scales, (0, 32), (16, 32))
        store_each(out, (exact, fr.tile_load_quantized(data, scales, (1, 55), (16, 16), fr.bf16)))

    q = dev.quantize(np.random.default_rng(0).standard_normal((16, 64)), qdtype)
    values = np.pad(q.dequantize(), 16)[16:, 16:]
    check(
        dev, decode, [q.data, q.scales], [values[:16, 32:64], values[1:17, 55:71].astype(fr.bf16)]
    )


def test_a_bad_leading_index_is_a_kernel_error(dev):
    @fr.kernel(workgroup_size=32)
    def copy(x: fr.In[fr.f32, 3], source: fr.i32, target: fr.i32, out: fr.Out[fr.f32, 3]):
        t = fr.tile_load(x, (source, 0, 0), (16, 16), fill=5)
        fr.tile_store(out, (target, 0, 0), t)

    x, out = dev.tensor(whole(2, 16, 16)), dev.zeros((3, 16, 16))
    with pytest.raises(fr.KernelError, match=r"(?s)index -1 .* out.*tile_store\(out, \(target"):
        run(dev, copy, x, 0, -1, out, groups=1)
    assert not out.numpy().any()
    with pytest.raises(fr.KernelError, match=r"(?s)index 2 .* x.*t = fr.tile_load\(x, \(source"):
        run(dev, copy, x, 2, 1, out, groups=1)
    assert out.numpy().sum((1, 2)).tolist() == [0, 5 * 256, 0]
    np.testing.assert_array_equal(run(dev, copy, x, 1, 2, out, groups=1)[2], x.numpy()[1])


def test_a_fault_of_one_thread_does_not_hang_a_loop_of_tiles(dev):
    @fr.kernel(workgroup_size=128)
    def stray(x: fr.In[fr.f16, 2], seen: fr.Out[fr.i32], out: fr.Out[fr.f32, 2]):
        sums, k = fr.tile((64, 16), 0.0), 0
        while k < 6:
            t = fr.tile_load(x, (k, 0), (64, 16))
            sums = fr.dot(t, fr.tile_load(x, (0, 0), (16, 16)), sums)
            seen[fr.local_id() + (k == 2 and fr.local_id() == 127)] = k
            k += 1
        fr.tile_store(out, (0, 0), sums)

    @fr.kernel(workgroup_size=128)
    def endless(x: fr.In[fr.f16, 2], seen: fr.Out[fr.i32], out: fr.Out[fr.f32, 2]):
        sums = fr.tile((64, 16), 0.0)
        while x[0, 0] < 99:
            sums += 1.0
            seen[fr.local_id() + 1] = 1
        fr.tile_store(out, (0, 0), sums)

    for kernel in stray, endless:
        arrays = whole(64, 16, dtype="f2"), np.zeros(128, "i4"), whole(64, 16)
        with pytest.raises(fr.KernelError, match="index 128 is out of bounds for seen"):
            run(dev, kernel, *arrays, groups=1)


@pytest.mark.parametrize("stages", [2, 3, 4, 6])
def test_a_loop_of_any_length_with_any_number_of_stages(dev, stages):
    @fr.kernel(workgroup_size=128)
    def gemm(a: fr.In[fr.bf16, 2], b: fr.In[fr.bf16, 2], out: fr.Out[fr.f32, 2], depth: fr.i32):
        fr.tile_stages(stages)
        sums = fr.tile((64, 16), 1.0)
        for k in range(0, depth, 16):
            left, right = fr.tile_load(a, (0, k), (64, 16)), fr.tile_load(b, (k, 0), (16, 16))
            sums = fr.dot(left, right, sums)
        fr.tile_store(out, (0, 0), sums)

    a, b, out = whole(64, 128), whole(128, 16), dev.empty((64, 16))
    for depth in range(0, 129, 16):
        gemm[128](dev.tensor(a, fr.bf16), dev.tensor(b, fr.bf16), out, depth)
        np.testing.assert_array_equal(out.numpy(), 1 + a[:, :depth] @ b[:depth])


def test_an_array_with_no_elements(dev):
    @fr.kernel(workgroup_size=32)
    def empty(x: fr.InOut[fr.f32, 2], out: fr.Out[fr.f32, 3]):
        t = fr.tile_load(x, (0, 0), (16, 16), fill=2)
        fr.tile_store(x, (0, 0), t)
        fr.tile_store(out, (0, 0, 0), t @ t)

    for shape in (0, 16), (16, 0):
        check(dev, empty, [dev.empty(shape)], [np.full((16, 16), 64)])


# Elementwise work: the same helper on tiles and on numbers


@fr.func
def operators(x, i, s):
    return (
        -x * 2 + i - s,
        x / i + +i,
        i // 3 + i % -5,
        (i & 12 | 1) ^ ~i >> 2 << 1,
        x**2 + i**3 + x**0,
        2 ** (i & 7),
        abs(x) + min(x, i, s) + max(i, 0),
        (x < i) + (x >= s) + (i != 3),
    )


@fr.func
def conversions(x, i, s):
    return (
        fr.f16(x),
        fr.bf16(x * s),
        fr.u8(i) + fr.i16(x),
        int(x) + bool(i) + float(i),
        fr.i64(i) << 33,
        fr.bitcast(fr.u16, fr.f16(i)),
        math.floor(x) + math.ceil(x) + math.trunc(x),
        int(fr.u64(i)) > s,
    )


@fr.func
def functions(x, i, s):
    return (
        fr.exp(x),
        fr.sigmoid(x),
        fr.sqrt(x) + fr.rsqrt(i),
        math.log(x, 3),
        fr.fma(x, i, s),
        fr.floor(x) + fr.ceil(x) + fr.rint(x),
        fr.isnan(x) + 2 * fr.isinf(x) + 4 * math.isfinite(x),
        fr.random(7, i),
    )


@fr.func
def conditionals(x, i, s):
    return (
        x if i > 0 else -1,
        1 if x else 2.5,
        x if s > 0 else i,
        i if x < 0 else s if x < 2 else 9,
        (x > 0 and i > 0) or i == -2,
        (not i) + (i or s) + (s and x),
        -2 < i <= x,
        (1.5 if s else 2) * i,
    )


@pytest.mark.parametrize("helper", [operators, conversions, functions, conditionals])
def test_each_element_gets_what_a_thread_would_compute(dev, helper):
    @fr.kernel(workgroup_size=256)
    def both(x: fr.In[fr.f32, 2], i: fr.In[fr.i32, 2], s: fr.i32, out: fr.Out[fr.f32, 4]):
        row, column = fr.local_id() // 16, fr.local_id() % 16
        numbers = helper(x[0, column], i[row, 0], s)
        tiles = helper(fr.tile_load(x, (0, 0), (1, 16)), fr.tile_load(i, (0, 0), (16, 1)), s)
        for n in range(len(tiles)):
            out[0, n, row, column] = numbers[n]
            fr.tile_store(out, (1, n, 0, 0), fr.tile((16, 16), tiles[n]))

    x = np.float32([[0, -0.0, 0.5, 2.5, -2.5, -7.25, 70000, 1e20, np.inf, np.nan, *range(-1, 5)]])
    i = np.int32([-9, 12, 31, 300, 70000, 2**31 - 1, -(2**31), *range(-2, 7)])[:, None]
    numbers, tiles = run(dev, both, x, i, 2, np.zeros((2, 8, 16, 16), np.float32), groups=1)
    for n in range(8):
        assert numbers[n].any()
        assert_same_bits(tiles[n], numbers[n], f"result {n}")


# Control flow


@fr.func
def scaled_or_not(t, how):
    if how == 0:
        return 0
    for k in range(how):
        if k == 2:
            return fr.row_max(t)
    return t * how


@fr.func
def halves(t: fr.f16, flip):
    if flip:
        return t.T, t
    return t, t.T


def test_helpers_return_tiles_early(dev):
    @fr.kernel(workgroup_size=32)
    def helped(x: fr.In[fr.f32, 2], n: fr.i32, out: fr.Out[fr.f32, 3]):
        t = fr.tile_load(x, (0, 0), (16, 16))
        a, b = halves(t, n)
        loaded = fr.tile_load(x, (1, 0), (16, 16)) if n > 1 else 4
        store_each(out, (scaled_or_not(t, n), fr.dot(a, b), loaded))

    t = whole(17, 16)
    u, peaks = t[:16], np.broadcast_to(t[:16].max(1, keepdims=True), (16, 16))
    check(dev, helped, [t, 0], [0 * u, u @ u.T, 0 * u + 4])
    check(dev, helped, [t, 2], [2 * u, u.T @ u, t[1:]])
    check(dev, helped, [t, 3], [peaks, u.T @ u, t[1:]])


def test_variables_become_tiles_and_widen(dev):
    @fr.kernel(workgroup_size=32)
    def grow(x: fr.In[fr.f16, 2], n: fr.i32, out: fr.Out[fr.f32, 3]):
        sums, peak = 0, -math.inf  # numbers that become tiles
        wider = fr.tile_index((16, 1), 0)  # a column that becomes a matrix
        total = kept = fr.tile_load(x, (0, 0), (16, 16))  # f16: one becomes f32, and one must not
        a, b = fr.tile((16, 1), 1), fr.tile((16, 1), 2)
        for k in range(n):
            t = fr.tile_load(x, (k, 0), (16, 16))
            sums = fr.dot(t, kept, sums)
            peak = max(peak, fr.row_max(t))
            wider += fr.tile_index((1, 16), 1)
            total += t * 1001
            kept = t
            a, b = b, a + b
            if k == 0:
                first = t
        store_each(out, (sums, peak, wider, total, a, first))

    x = whole(18, 16)
    t, (rows, columns) = [x[k : k + 16] for k in range(3)], np.indices((16, 16))
    sums, peak = t[0] @ t[0] + t[1] @ t[0] + t[2] @ t[1], np.max(t, (0, 2))[:, None]
    wanted = sums, peak, rows + 3 * columns, t[0] + 1001 * sum(t), np.full((16, 1), 5), t[0]
    check(dev, grow, [x.astype(np.float16), 3], wanted)


def test_loops_that_jump_are_unrolled_or_change_a_shape(dev):
    steps = 3, 0, 1

    @fr.kernel(workgroup_size=32)
    def loops(x: fr.In[fr.f32, 2], n: fr.i32, out: fr.Out[fr.f32, 3]):
        weights, unrolled = fr.local(fr.f32, 3), fr.tile((16, 16), 0.0)
        for j in range(3):  # unrolled, so that `weights` becomes variables
            weights[j] = j + n
            t = fr.tile_load(x, (steps[j], 0), (16, 16), rows=17 + j)
            unrolled = fr.dot(t, t.T, unrolled) + fr.row_sum(t) * weights[j]
        turned = fr.tile_load(x, (0, 0), (16, 32))
        for _ in range(3):  # expanded, since the shape changes
            turned = turned.T + 1
        jumped, k, rows = fr.tile((1, 16), 0.0), 0, fr.tile_index((16, 1), 0)
        while True:
            k += 1
            if k == 2:
                continue
            if k > n:
                break
            earlier, rows = rows, (rows + k) % 16
            jumped += fr.tile_load(x, (earlier, 0), (16, 1)).T
        store_each(out, (unrolled, turned, jumped))

    x, unrolled = whole(19, 32), 0
    for j, step in enumerate(steps):
        t = (x * (np.arange(19) < 17 + j)[:, None])[step : step + 16, :16]
        unrolled += t @ t.T + t.sum(1, keepdims=True) * (j + 4)
    jumped = sum(np.roll(x[:16, :1], -shift).T for shift in (0, 1, 4))
    check(dev, loops, [x, 4], [unrolled, x[:16].T + 3, jumped])


def test_threads_and_tiles_share_an_array_with_no_barrier(dev):
    @fr.kernel(workgroup_size=(16, 4))
    def mix(x: fr.In[fr.f32, 2], out: fr.Out[fr.f32, 3]):
        staged = fr.shared(fr.f32, (16, 16))
        fr.tile_store(staged, (0, 0), fr.tile_load(x, (0, 0), (16, 16)).T)
        for row in range(fr.local_id(1), 16, 4):
            staged[15 - row, fr.local_id(0)] *= row
        fr.tile_store(out, (0, 0, 0), fr.tile_load(staged, (0, 0), (16, 16)))
        fr.tile_store(out, (1, 0, 0), fr.tile_load(out, (0, 0, 0), (16, 16)).T)

    x = whole(16, 16)
    scaled = x.T * np.arange(16)[::-1, None]
    check(dev, mix, [x], [scaled, scaled.T])


def test_the_example(backend, monkeypatch, capsys):
    monkeypatch.setenv("FERRULE_DEVICE", backend)
    example.main()
    assert "match NumPy" in capsys.readouterr().out


# The accuracy of `dot`

M, N, K = 64, 32, 64


@fr.kernel(workgroup_size=128)
def products(a: fr.In[Any, 3], b: fr.In[Any, 3], out: fr.Out[fr.f32, 3]):
    n, sums = fr.group_id(), 0.0
    for k in range(0, a.shape[2], 32):
        left, right = fr.tile_load(a, (n, 0, k), (M, 32)), fr.tile_load(b, (n, 0, k), (N, 32))
        sums = fr.dot(left, right.T, sums)
    fr.tile_store(out, (n, 0, 0), sums)


def assert_as_accurate_as_f32(got, a, b):
    """Compares with `a @ b.T`, within the bound on the error of K sums in any order."""
    with np.errstate(invalid="ignore"):
        terms = a.astype(np.float64)[:, None] * b.astype(np.float64)
        want, bound = terms.sum(-1), K * 2.0**-24 * abs(terms).sum(-1)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert (abs(got[finite] - want[finite]) / bound[finite]).max() <= 1


def operands(dtype):
    """Pairs of (M, K) and (N, K), by name."""
    rng, is_half = np.random.default_rng(0), dtype is fr.f16

    def normal(*scales):
        return [rng.standard_normal((rows, K)) * x for rows, x in zip((M, N), scales, strict=True)]

    spread = 6 if is_half else 40
    pairs = {"normal": normal(1, 1), "positive": [abs(x) for x in normal(1, 1)]}
    pairs["wide"] = normal(*(2.0 ** rng.integers(-spread, spread, (rows, K)) for rows in (M, N)))
    pairs["far apart"] = normal(2.0**-20, 2.0**12) if is_half else normal(2.0**-95, 2.0**100)
    largest = {fr.f16: 65504, fr.bf16: 255 * 2.0**120, fr.f32: np.finfo(np.float32).max}[dtype]
    a, b = normal(1, 1 if is_half else 2.0**-30)
    pairs["largest"] = np.sign(a) * largest, b
    # A product that splits an operand in two must not turn inf * 1 into inf * 1 + inf * 0.
    a, b = normal(1, 1)
    a[1, 2], a[3, 4], a[3, 40], a[5, 6] = np.inf, np.inf, -np.inf, np.nan
    b[7, 8], b[9, 10] = -np.inf, np.nan
    b[:4, 2], a[8:12, 8] = (1, 0, -2, 0.5), (1, 0, -2, 0.5)
    pairs["not finite"] = a, b
    return {name: [x.astype(dtype) for x in pair] for name, pair in pairs.items()}


@pytest.mark.parametrize("dtype", [fr.f32, fr.f16, fr.bf16], ids=str)
def test_a_product_is_as_accurate_as_sums_in_f32(backend, dtype, subtests):
    pairs = operands(dtype)
    a, b = map(np.stack, zip(*pairs.values(), strict=True))
    if dtype is fr.f32:
        a.view(np.uint32)[-1, 20, 20] = 0x7F80_0001  # a NaN that truncation would make infinite
    for method in tile_methods(backend):
        with device_with(backend, method) as dev:
            results = run(dev, products, a, b, np.zeros((len(a), M, N), np.float32), groups=len(a))
        for name, *matrices in zip(pairs, results, a, b, strict=True):
            with subtests.test(f"{name} on {method}"):
                assert_as_accurate_as_f32(*matrices)


@pytest.mark.parametrize(
    ("dtype", "qdtype"), [*zip([fr.f16, fr.bf16, fr.u8], fr.QuantDType, strict=True)], ids=str
)
def test_a_widened_operand_loses_no_accuracy(dev, dtype, qdtype):
    """A device may multiply fewer bits of an f32 that it knows to have fewer."""

    @fr.kernel(workgroup_size=128)
    def mixed(
        x: fr.In[fr.f32, 2],
        narrow: fr.In[Any, 2],
        data: fr.In[Any, 2],
        scales: fr.In[Any, 2],
        out: fr.Out[fr.f32, 3],
    ):
        full = fr.tile_load(x, (0, 0), (M, K))
        widened = fr.f32(fr.tile_load(narrow, (0, 0), (M, K)))
        decoded = fr.tile_load_quantized(data, scales, (0, 0), (M, K))
        store_each(out, (widened @ full.T, full @ decoded.T, widened @ decoded.T))

    rng = np.random.default_rng(0)
    # One term of each sum outweighs the rest, so that their errors do not average out.
    x, values = rng.standard_normal((2, M, K)) * np.where(np.arange(K) == 5, 1, 2.0**-7)
    x, narrow = x.astype(np.float32), rng.uniform(0, 255, (M, K)).astype(dtype)
    q, out = dev.quantize(values, qdtype), np.zeros((3, M, M), np.float32)
    results = run(dev, mixed, x, narrow, q.data, q.scales, out, groups=1)
    pairs = (narrow, x), (x, q.dequantize()), (narrow, q.dequantize())
    for got, pair in zip(results, pairs, strict=True):
        assert_as_accurate_as_f32(got, *pair)
