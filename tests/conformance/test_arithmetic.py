"""The arithmetic that docs/kernels.md states, against NumPy."""

import math
from typing import Any

import numpy as np
import pytest

import ferrule as fr
from programs import assert_same_bits, interpreter
from programs.functions import FUNCTIONS, assert_within_ulps, points
from programs.running import run
from programs.values import DTYPES, INTEGERS, edges, sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_pair(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


@pytest.mark.parametrize("T", INTEGERS)
def test_integer_operators_give_what_numpy_gives(dev, T):
    @fr.func
    def all_of(a, b, out, i):
        fr.store(out, (i, 0), (a + b, a - b, a * b, a // b, a % b, a << b, a >> b, -a))
        fr.store(out, (i, 8), (a & b, a | b, a ^ b, ~a, abs(a), min(a, b), max(a, b), a < b))

    @fr.kernel
    def operators(a: fr.In[T], b: fr.In[T], out: fr.Out[T, 2]):
        i, n = fr.global_id(), len(a)
        all_of(a[i], b[i], out, i)
        if i == 0:  # again, with operands that all threads share
            for j in range(n):
                all_of(a[j], b[j], out, n + j)

    a, b = every_pair(edges(T))
    columns = [a + b, a - b, a * b, a // b, a % b, a << b, a >> b, -a]
    columns += [a & b, a | b, a ^ b, ~a, abs(a), np.minimum(a, b), np.maximum(a, b), a < b]
    want = np.tile(np.stack(columns, axis=1).astype(T), (2, 1))
    assert_same_bits(run(dev, operators, a, b, np.zeros_like(want), threads=len(a)), want)


@pytest.mark.parametrize("T", [fr.i32, fr.i64])
def test_division_and_shifts_by_constants(dev, T):
    constants = (-8, -7, -1, 0, 1, 2, 7, 64)

    @fr.kernel
    def by_constants(x: fr.In[T], out: fr.Out[T, 3]):
        i = fr.global_id()
        a = x[i]
        for j in range(8):
            c = constants[j]
            fr.store(out, (i, j, 0), (a // c, a % c, a << c, a >> c))

    a, c = edges(T)[:, None], np.array(constants, T)
    want = np.stack([a // c, a % c, a << c, a >> c], axis=2)
    assert_same_bits(run(dev, by_constants, a.ravel(), np.zeros_like(want), threads=len(a)), want)


@pytest.mark.parametrize("step", [-1, -3])
@pytest.mark.parametrize("T", [fr.u32, fr.u64], ids=str)
def test_an_unsigned_range_counts_down(dev, T, step):
    @fr.kernel
    def count_down(bounds: fr.In[T, 2], out: fr.InOut[T, 2]):
        row = fr.global_id()
        for i in range(bounds[row, 0], bounds[row, 1], step):
            out[row, 0] += 1
            out[row, out[row, 0]] = i

    top = 2 ** (8 * T.itemsize) - 1
    pairs = [(8, 0), (1, 0), (0, 0), (0, 5), (top, top - 7), (top // 2 + 4, top // 2 - 4)]
    want = np.zeros((len(pairs), 9), T)
    for row, pair in zip(want, pairs, strict=True):
        seen = list(range(*pair, step))
        row[: 1 + len(seen)] = np.array([len(seen), *seen], T)
    got = run(dev, count_down, np.array(pairs, T), np.zeros_like(want), threads=len(pairs))
    assert_same_bits(got, want)


def test_operators_on_two_constants(dev):
    @fr.kernel
    def constant(out: fr.Out[fr.i32]):
        fr.store(out, 0, (-7 // 2, -7 % 2, 7 // -2, 7 % -2, 7 // 0, 7 % 0, 1 << -1, -5 >> 40))
        least = fr.i32(-(2**31))
        fr.store(out, 8, (least // -1, least % -1, least - 1, fr.i32(1) << 32))

    want = [-4, 1, -4, -1, 0, 0, 0, -1, -(2**31), 0, 2**31 - 1, 0]
    assert run(dev, constant, np.ones(12, np.int32)).tolist() == want


def test_float_operators_give_what_numpy_gives(dev):
    @fr.kernel
    def operators(x: fr.In[fr.f32], y: fr.In[fr.f32], out: fr.Out[fr.f32, 2]):
        i = fr.global_id()
        a, b = x[i], y[i]
        fr.store(out, (i, 0), (a + b, a - b, a * b, a / b, a // b, a % b, -a, abs(a)))
        fr.store(out, (i, 8), (a < b, a <= b, a == b, a != b, a > b, a >= b, fr.isnan(a), a**2))
        fr.store(out, (i, 16), (fr.floor(a), fr.sqrt(a), min(a, b) + 0.0, max(a, b) + 0.0))

    a, b = every_pair(edges(fr.f32))
    columns = [a + b, a - b, a * b, a / b, a // b, a % b, -a, abs(a)]
    columns += [a < b, a <= b, a == b, a != b, a > b, a >= b, np.isnan(a), a * a]
    columns += [np.floor(a), np.sqrt(a), np.minimum(a, b) + 0, np.maximum(a, b) + 0]
    want = np.stack(columns, axis=1).astype(np.float32)
    assert_same_bits(run(dev, operators, a, b, np.zeros_like(want), threads=len(a)), want)


def test_only_fma_fuses(dev):
    @fr.kernel
    def product(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
        out[0] = x[0] * x[0] + x[1]
        out[1] = fr.fma(x[0], x[0], x[1])

    x = np.array([1 + 2**-13, -1 - 2**-12], np.float32)
    assert run(dev, product, x, np.ones(2, np.float32)).tolist() == [0.0, 2**-26]


@pytest.mark.parametrize("T", DTYPES)
def test_stores_convert_between_all_types(dev, T):
    @fr.kernel
    def convert(
        x: fr.In[T],
        a: fr.Out[fr.f32],
        b: fr.Out[fr.i32],
        c: fr.Out[fr.u32],
        d: fr.Out[fr.i64],
        e: fr.Out[fr.u64],
        f: fr.Out[fr.f16],
        g: fr.Out[fr.bf16],
        h: fr.Out[fr.i8],
        j: fr.Out[fr.u8],
        k: fr.Out[fr.i16],
        m: fr.Out[fr.u16],
        n: fr.Out[fr.bool_],
    ):
        i = fr.global_id()
        a[i] = b[i] = c[i] = d[i] = e[i] = f[i] = g[i] = h[i] = j[i] = k[i] = m[i] = n[i] = x[i]

    x = np.concatenate([edges(T), sample(np.random.default_rng(0), T, 200)])
    outputs = [dev.zeros(len(x), target) for target in DTYPES]
    run(dev, convert, x, *outputs, threads=len(x))
    for target, output in zip(DTYPES, outputs, strict=True):
        want = np.array([interpreter.cast(value, target) for value in x], target)
        assert_same_bits(output.numpy(), want, f"{T} to {target}")


def test_float_to_integer_truncates_and_saturates(dev):
    @fr.kernel
    def narrow(x: fr.In[fr.f32], out: fr.Out[fr.i64, 2]):
        i = fr.global_id()
        fr.store(out, (i, 0), (fr.i32(x[i]), fr.u8(x[i])))

    x = np.array([-1.9, 1.9, 300, 1e20, -np.inf, np.nan], np.float32)
    want = [[-1, 0], [1, 1], [300, 255], [2**31 - 1, 255], [-(2**31), 0], [0, 0]]
    assert run(dev, narrow, x, np.ones((6, 2), np.int64), threads=6).tolist() == want


@pytest.mark.parametrize("T", [fr.f16, fr.bf16])
def test_every_short_float_widens_and_rounds_to_even(dev, T):
    @fr.kernel
    def widen(x: fr.In[T], out: fr.Out[fr.f32]):
        out[fr.global_id()] = x[fr.global_id()]

    @fr.kernel
    def narrow(x: fr.In[fr.f32], out: fr.Out[T]):
        out[fr.global_id()] = x[fr.global_id()]

    every = np.arange(2**16, dtype=np.uint16).view(T)
    wide = every.astype(np.float32)
    assert_same_bits(run(dev, widen, every, np.zeros_like(wide), threads=len(wide)), wide)
    ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
    x = np.concatenate([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties)])
    assert_same_bits(run(dev, narrow, x, np.zeros(len(x), T), threads=len(x)), x.astype(T))


def test_narrow_types_widen_and_literals_adapt(dev):
    @fr.kernel
    def mixed(a: fr.u8, b: fr.i8, h: fr.f16, u: fr.u32, w: fr.i64, out: fr.Out[fr.i64]):
        fr.store(out, 0, (a + a, b * b, -a, h * h, u + 4_000_000_000, w * 2**40, a / 2 * 10, b + w))

    got = run(dev, mixed, 255, -128, 300.0, 300_000_000, 3, np.zeros(8, np.int64))
    assert got.tolist() == [510, 16384, -255, 90000, 4_300_000_000 % 2**32, 3 << 40, 1275, -125]


def test_constants_keep_their_exact_bits(dev):
    floats = np.array([0x80000000, 1, 0x7FC01234, 0x7F7FFFFF, 0x3DCCCCCD, 0xFF800000], np.uint32)
    constants = (*floats.view(np.float32), 1 / 3, -math.pi)

    @fr.kernel
    def exact(wide: fr.Out[fr.u64], out: fr.Out[fr.u32]):
        fr.store(wide, 0, (2**64 - 1, fr.bitcast(fr.u64, fr.i64(-(2**63)))))
        for j in range(8):
            out[j] = fr.bitcast(fr.u32, constants[j])

    wide = dev.zeros(2, fr.u64)
    got = run(dev, exact, wide, np.zeros(8, np.uint32))
    assert_same_bits(got, np.array(constants, np.float32).view(np.uint32))
    assert wide.numpy().tolist() == [2**64 - 1, 2**63]


def test_python_and_numpy_scalars_agree(dev):
    @fr.kernel
    def take(a: fr.f32, n: fr.i32, u: fr.u32, out: fr.Out[fr.f32]):
        out[0] = a + n + u

    out = np.zeros(1, np.float32)
    for value in 2.5, np.float32(2.5), np.float64(2.5):
        assert run(dev, take, value, np.int64(-1), 2, out)[0] == 3.5
    for n, u in (2**31, 0), (0, -1), (1.5, 0):
        with pytest.raises(fr.BindError):
            run(dev, take, 0.0, n, u, out)


def test_random_is_one_function_everywhere(dev):
    @fr.kernel
    def draw(seed: fr.u64, out: fr.Out[fr.f32]):
        out[fr.global_id()] = fr.random(seed, fr.global_id())

    for seed in 0, 1, 2**64 - 1:
        got = run(dev, draw, seed, np.zeros(4096, np.float32), threads=4096)
        assert got.tolist() == [interpreter.random(seed, i) for i in range(4096)]
        counts = np.histogram(got, bins=8, range=(0, 1))[0]
        assert got.max() < 1 and 430 < counts.min() <= counts.max() < 600


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_meet_their_tolerances(dev, name):
    function, reference, ulps = FUNCTIONS[name]

    @fr.kernel
    def apply(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
        out[fr.global_id()] = function(x[fr.global_id()])

    x = points()
    got = run(dev, apply, x, np.zeros_like(x), threads=len(x))
    assert_within_ulps(got, reference(x.astype(np.float64)), ulps)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_give_the_same_bits_for_a_uniform_operand(dev, name):
    function = FUNCTIONS[name][0]

    @fr.kernel
    def apply(x: fr.In[fr.f32], out: fr.Out[fr.f32, 2]):
        i = fr.global_id()
        out[0, i] = function(x[i])
        if i == 0:
            for j in range(len(x)):  # on the CPU, this calls the scalar form
                out[1, j] = function(x[j])

    x = points()[::16].copy()
    assert_same_bits(*run(dev, apply, x, np.zeros((2, len(x)), np.float32), threads=len(x)))


def applied(dev, function, x, dtype=np.float32, **options):
    @fr.kernel(**options)
    def apply(x: fr.In[Any], out: fr.Out[Any]):
        out[fr.global_id()] = function(x[fr.global_id()])

    out = np.zeros(len(x), dtype)
    return run(dev, apply.specialize(x=x.dtype, out=dtype), x, out, threads=len(x))


def test_functions_that_are_built_from_others(dev):
    x = points()
    exact = x.astype(np.float64)
    assert_within_ulps(applied(dev, fr.ceil, x), np.ceil(exact), 0)
    assert_within_ulps(applied(dev, fr.sigmoid, x), np.exp(-np.logaddexp(0, -exact)), 10)
    for fast_math in False, True:
        for function, reference in (fr.isinf, np.isinf), (math.isfinite, np.isfinite):
            got = applied(dev, function, x, np.bool_, fast_math=fast_math)
            np.testing.assert_array_equal(got, reference(x))


def test_the_math_modules_functions(dev):
    names = "exp exp2 log log2 sqrt tanh sin cos erf fabs isnan isinf floor ceil trunc"
    functions = tuple(getattr(math, name) for name in names.split())

    @fr.func
    def more(x):
        return math.log(x, 2), math.log(x, 10), math.log(7, x), math.pow(int(x) + 1, -2)

    @fr.kernel
    def apply(x: fr.In[fr.f32], out: fr.Out[fr.f32, 2]):
        i = fr.global_id()
        for j in range(len(functions)):
            out[i, j] = functions[j](x[i])
        fr.store(out, (i, len(functions)), more(x[i]))

    x = np.array([0.25, 1.5, 2.5, 3, 11.75], np.float32)
    want = [
        [*(f(n) for f in functions), math.log2(n), math.log10(n), math.log(7, n), int(n + 1) ** -2]
        for n in x.tolist()
    ]
    got = run(dev, apply, x, np.zeros(np.shape(want), np.float32), threads=len(x))
    np.testing.assert_allclose(got, want, rtol=2e-6)


@pytest.mark.parametrize("rounded", [math.floor, math.ceil, math.trunc])
def test_the_math_modules_roundings_give_integers(dev, rounded):
    @fr.kernel
    def apply(x: fr.In[fr.f32], big: fr.i64, out: fr.Out[fr.i64, 2]):
        i = fr.global_id()
        chosen = 2.0**40 + 0.5 if i else -0.5
        pair = rounded(fr.load(x, 0, 2))
        fr.store(out, (i, 0), (rounded(x[i]) << 1, rounded(big), rounded(chosen), pair[1] & 255))

    x, big = np.array([-2.5, 2.5, -0.25, 7, 2**23 + 1], np.float32), 2**62 + 1
    got = run(dev, apply, x, np.int64(big), np.zeros((len(x), 4), np.int64), threads=len(x))
    assert got.tolist() == [
        [2 * rounded(n), big, rounded(2.0**40 + 0.5 if i else -0.5), rounded(2.5)]
        for i, n in enumerate(x.tolist())
    ]


@pytest.mark.parametrize("T", [fr.bool_, fr.u8, fr.u32, fr.i64, fr.f16, fr.f32])
def test_prefix_sums_have_the_same_bits_everywhere(dev, T):
    wide = T if T.itemsize >= 4 else fr.f32 if T is fr.f16 else fr.i32

    @fr.kernel(workgroup_size=64)
    def scan(x: fr.In[T], out: fr.Out[wide, 2]):
        i = fr.global_id()
        out[0, i] = fr.simd_prefix_sum(x[i])
        out[1, i] = fr.simd_prefix_sum(x[i], inclusive=False)

    x = np.maximum(np.random.default_rng(0).normal(30, 40, 128), 0).clip(max=255).astype(T)
    sums = x.astype(wide).reshape(-1, 32)
    for distance in 1, 2, 4, 8, 16:
        sums[:, distance:] = sums[:, distance:] + sums[:, :-distance]
    np.testing.assert_allclose(sums, x.reshape(-1, 32).astype(np.float64).cumsum(1), rtol=1e-6)
    inclusive, exclusive = run(dev, scan, x, np.zeros((2, 128), wide), threads=128)
    assert_same_bits(inclusive, sums.ravel())
    assert_same_bits(exclusive, np.pad(sums[:, :-1], [(0, 0), (1, 0)]).ravel())


def test_powers(dev):
    @fr.kernel
    def power(x: fr.In[fr.f32], y: fr.In[fr.f32], out: fr.Out[fr.f32]):
        i = fr.global_id()
        out[i] = x[i] ** y[i]

    a, b = every_pair(np.array([3, -3, -2, -0.5, 0, 0.5, 1, 2, 7.25, 10], np.float32))
    got = run(dev, power, a, b, np.zeros_like(a), threads=len(a))
    assert_within_ulps(got, a.astype(np.float64) ** b, 16)


def whole_power(base, exponent, dtype):
    """As the bits of the type. A result that would be a fraction is 0."""
    is_whole = exponent >= 0 or abs(base) == 1
    return pow(base, abs(exponent), 1 << 8 * dtype.itemsize) if is_whole else 0


@pytest.mark.parametrize("dtype", [fr.i32, fr.u32, fr.i64])
@pytest.mark.parametrize("checked", [True, False])
def test_integer_powers_wrap(dev, dtype, checked):
    @fr.kernel(checked=checked)
    def powers(x: fr.In[dtype], y: fr.In[dtype], out: fr.Out[dtype, 2]):
        i = fr.global_id()
        guarded = 2 ** y[i] if y[i] >= 0 else 0
        fr.store(out, (i, 0), (x[i] ** y[i], guarded, x[i] ** 3, x[i] ** 11))

    a, b = every_pair(edges(dtype))
    if checked:
        is_whole = (b >= 0) | (abs(a) == 1)
        a, b = a[is_whole], b[is_whole]
    want = [
        [whole_power(*pair, dtype) for pair in [(x, y), (2, y), (x, 3), (x, 11)]]
        for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    got = run(dev, powers, a, b, np.zeros((len(a), 4), dtype), threads=len(a))
    assert got.view(f"u{dtype.itemsize}").tolist() == want


@pytest.mark.parametrize("dtype", [fr.i32, fr.i64])
def test_a_negative_integer_exponent_is_a_kernel_error(dev, dtype):
    @fr.kernel
    def halve(k: fr.In[dtype], out: fr.Out[fr.f32]):
        out[fr.global_id()] = 2 ** -k[fr.global_id()]

    k = np.array([0] * 40 + [3], dtype)
    with pytest.raises(fr.KernelError, match=r"(?s)negative power -3; use a float.*2 \*\* -k\["):
        run(dev, halve, k, np.zeros(41, np.float32), threads=41)


def test_special_values_behave_unless_fast_math_is_asked_for(dev):
    def special(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
        fr.store(out, 0, (fr.tanh(x[0]), fr.exp(x[1]), fr.isnan(x[2]), fr.exp(x[3])))

    precise, fast = fr.kernel(special), fr.kernel(fast_math=True)(special)
    x, out = np.array([100, -np.inf, np.nan, 1], np.float32), np.zeros(4, np.float32)
    assert run(dev, precise, x, out)[:3].tolist() == [1, 0, 1]
    assert run(dev, fast, x, out)[3] == pytest.approx(math.e, rel=1e-5)
    assert precise.program.cache_digest() != fast.program.cache_digest()


def test_subnormals(dev):
    @fr.kernel
    def halve(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
        out[0] = x[0] * 0.5
        out[1] = x[0]

    x = np.array([2.0**-140], np.float32)
    halved, copied = run(dev, halve, x, np.ones(2, np.float32))
    assert copied == x[0]
    assert halved == 2.0**-141 or (dev.backend == "metal" and halved == 0)
