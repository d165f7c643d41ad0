"""What a kernel accepts means what it means in Python, however it is folded or inlined."""

import textwrap

import numpy as np
import pytest

import ferrule as fr
from programs import python_source, seeds
from programs.running import run

HEADER = """\
import enum, math
import numpy as np
import ferrule as fr
from ferrule import global_id as position

ON, OFF, HALF, LIST, PAIR, SHIFTS = True, False, 5 / 2, [1, 2], (1, 2), (8, 40)
EDGES, CLOSE, MIXED = (0, 8, 48, 56), (1e6, 1000000.01, 1000000.03), (3, 0.5, True)
DOUBLE, Mode = np.float64(0.5), enum.IntEnum("Mode", "FAST EXACT")

@fr.func
def whole(n: int):
    return n

@fr.func
def find(x, value):
    for j in range(fr.u32(len(x))):
        if x[j] == value:
            return j
    return -1

@fr.func
def either(flag, a, b):
    if flag:
        return a
    return b

@fr.func
def inverted(flag):
    return ~flag

@fr.func
def high_bits(h: fr.u64):
    h = fr.u32(h >> 32)
    return h * 2

@fr.kernel
def k(x: fr.In[fr.i32], out: fr.Out[fr.i64]):
    n, three, big = x[0], x[1], fr.i64(x[0]) << 24
"""
X, BIG = [100_000, 3, 10], 100_000 << 24

# Statements, the last of which is a tuple of results, and those results.
CASES = {
    "none_until_a_loop_sets_it": (
        """
        previous, total = None, 0
        for j in range(len(x)):
            if previous is not None:
                total += x[j] - previous
            previous = x[j]
        never = None
        if n < 0:
            never = 0
        copy = either(n > 0, never, 5)
        total, previous, never is None, never == 0, copy is None, never or 7
        """,
        [-99_990, 10, 1, 0, 1, 7],
    ),
    "none_as_a_placeholder": (
        """
        pair = None
        if n > 0:
            pair = n, 2
            n = pair[0] * pair[1]
        n,
        """,
        [200_000],
    ),
    "identity": (
        """
        mode, found = Mode.EXACT, n > 0
        (found is True, (n < 0) is not False, three - 2 is True, mode is Mode.EXACT, x is None,
         LIST is LIST, PAIR is PAIR, LIST == PAIR)
        """,
        [1, 0, 0, 1, 0, 1, 1, 0],
    ),
    "int_keeps_a_value": (
        """
        top = fr.u64(three) + 2**63
        (int(big), int(fr.u32(three) + 3000000000), int(fr.u32(three)) - 5, int(top) // 2**60,
         int(top % 10) - 5 < 0, int(top % 10) + three, fr.i64(16777217.0), fr.i32(1 - 1e-12))
        """,
        [BIG, 3_000_000_003, -2, 8, 1, 4, 16_777_217, 0],
    ),
    "int_of_a_u64_meets_signed_values": (
        """
        top, small = int(fr.u64(three) + 2**63), int(fr.u64(three))
        merged = small if n > 0 else 0
        (top % n, top // n, top > -1, top > three, -three < top, top >> three, small % -2,
         (merged - 8) // 2, top / 2**60)
        """,
        [(2**63 + 3) % 100_000, (2**63 + 3) // 100_000, 1, 1, 1, 2**60, -1, -3, 8],
    ),
    "a_short_loops_lookups_are_constants": (
        """
        fields, slopes, products, masks = fr.i64(0), 0.0, fr.i64(0), fr.i64(0)
        for j in range(3):
            after = j + 1
            fields += fr.i64(-1) & (1 << EDGES[after] - EDGES[j]) - 1
        for j in range(2):
            slopes += three / (CLOSE[j + 1] - CLOSE[j])
        for j in range(2):
            for m in range(2):
                products += SHIFTS[j] * SHIFTS[m] * 10**7
        for j in range(2):
            masks += (1 << (SHIFTS[j] if j else 4)) + (1 << max(SHIFTS[j], PAIR[1 - j]))
        fields, slopes + 0.5, products, masks
        """,
        [2**40 + 509, 450, 48 * 48 * 10**7, 2**41 + 272],
    ),
    "a_short_loop_keeps_each_elements_type": (
        """
        exact, whole, trues = fr.i64(0), fr.i64(0), 0
        for j in range(3):
            trues += MIXED[j] is True
            if j == 0:
                exact = (n + 100_000_001) * MIXED[j]
        for j in range(2):
            whole += int((big + 1, three / 2)[j])
        exact, whole, trues
        """,
        [300_300_003, BIG + 2, 1],
    ),
    "arithmetic_on_a_lookup": (
        """
        s = SHIFTS[three - 2]
        s * 10**8 // 7, -s % 7, (1 << s) >> 38, s > 8, ~s, 2**s, s / 3 * 3e9, max(s, 50)
        """,
        [4 * 10**9 // 7, 2, 4, 1, -41, 2**40, 4 * 10**10, 50],
    ),
    "an_annotation_rounds_no_later_value": (
        """
        a: float = 0.0
        a = three - 1
        if n < 0:
            b: fr.f32 = 0
        b = big + 1
        c: "count" = 4
        d: "x[99]" = 5
        x[a], b, c, d
        """,
        [10, BIG + 1, 4, 5],
    ),
    "annotations": (
        """
        a: int = HALF
        b: "fr.i64" = n
        c: fr.i64 = 0
        c = n
        d: "n.dtype" = 2.5
        e: "a row's index" = 4
        a * 2, whole(HALF) * 2, whole(-HALF) * 2, b * b, c * c, d * 2, e
        """,
        [4, 4, -4, 10**10, 10**10, 4, 4],
    ),
    "a_constant_in_a_variable_has_no_type": (
        """
        s, m, huge, minus = 40, 100000, 2**40, -1
        (big & ((1 << s) - 1), m * m + three, big % huge, fr.u32(three) + minus, fr.u32(minus),
         big & ((1 << SHIFTS[three - 2]) - 1), big & ((1 << (40 if n else 8)) - 1))
        """,
        [BIG % 2**40, 10**10 + 3, BIG % 2**40, 2, 2**32 - 1, BIG % 2**40, BIG % 2**40],
    ),
    "unsigned_or_minus_one": (
        "find(x, 7), find(x, 10), find(x, 7) < 0, fr.u32(three) if n < 0 else -1",
        [-1, 2, 1, -1],
    ),
    "a_constant_condition_keeps_a_type": (
        """
        a, yes = big, 1
        if ON:
            a = n
        b, c = either(True, n, big), n if yes else big
        d = n
        if not yes:
            d = big
        a * a, b * b, c * c, d * d, (yes and n or big) * n
        """,
        [10**10] * 5,
    ),
    "a_cast_of_a_variable_retypes_it": (
        """
        h, v = fr.u64(big), HALF * three
        if ON:
            h = fr.u32(h >> 8)
            v = int(v)
        h * 2, v >> 1, high_bits(fr.u64(three) << 62)
        """,
        [(BIG >> 8) * 2 % 2**32, 3, 2**31],
    ),
    "a_variable_widens_for_what_a_loop_assigns": (
        """
        total, wide = 0, three
        for j in range(three):
            total += 0.5
            wide += big
        total * 2, wide
        """,
        [3, 3 + 3 * BIG],
    ),
    "an_integer_after_a_float_stays_one": (
        """
        for j in range(three):
            t = j / 2
        first = t
        t = n * 1000 + 1
        first, t
        """,
        [1, 100_000_001],
    ),
    "bools": (
        """
        yes = n > 0
        ~yes, ~ON, inverted(True), ~+yes, ~+ON, ~max(yes, yes), x[yes], PAIR[yes], DOUBLE < 1
        """,
        [0, 0, 0, -2, -2, 0, 3, 2, 1],
    ),
    "nan_wins_in_constants_too": (
        """
        nan = (n - n) / 0
        fr.isnan(max(1.0, nan)), fr.isnan(max(1.0, math.nan)), fr.isnan(min((1.0, math.nan)))
        """,
        [1, 1, 1],
    ),
    "powers": (
        """
        base = -8.0
        (fr.f32(three) ** 2.0, three**2.0, (1 << 2000) >> 1999, 1.0001**20000 * 1e6,
         fr.isnan(base**0.5), three**-three if n < 0 else 5)
        """,
        [9, 9, 2, int(1.0001**20000 * 1e6), 1, 5],
    ),
    "a_negative_index_into_a_tuple_or_vector": (
        "PAIR[three - 4], (n, three)[1 - three], fr.load(x, 0, 2)[three - 4]",
        [2, 100_000, 3],
    ),
    "loops_that_need_a_constant_counter": (
        """
        ids, seen, at = 0, None, 0.5
        for axis in range(3):
            ids += position(axis) + 1
        for j in range(2):
            pair = fr.load(x, j, 2)
            seen = pair if seen is None else seen + pair
        for j in range(2):
            at = PAIR[j]
        ids, seen[0], seen[1], x[at]
        """,
        [3, 100_003, 13, 10],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_python_gives(dev, tmp_path, name):
    text, want = CASES[name]
    lines = textwrap.dedent(text).strip().splitlines()
    last = max(number for number, line in enumerate(lines) if not line.startswith(" "))
    lines[last] = f"{''.join(f'out[{j}], ' for j in range(len(want)))} = {lines[last]}"
    source = HEADER + textwrap.indent("\n".join(lines), "    ")
    kernel = python_source.load(tmp_path / "case.py", source).k
    assert run(dev, kernel, np.array(X, np.int32), np.zeros(len(want), np.int64)).tolist() == want


@pytest.mark.slow
def test_generated_kernels_give_what_python_gives(dev, tmp_path):
    """tests/unit/test_generated_python.py runs many more, through the interpreter."""
    for seed in seeds(6, first=10_000):
        source, args = python_source.module(seed, 2), python_source.arguments(seed)
        kernel = python_source.load(tmp_path / f"m{seed}.py", source).make()
        got = run(dev, kernel, *args, threads=python_source.THREADS)
        assert got.tolist() == python_source.in_cpython(source, args), f"seed {seed}"


@pytest.mark.parametrize("steps", [32, 33])
def test_unrolling_keeps_a_variables_type(dev, steps):
    @fr.kernel
    def squares(v: fr.i32, out: fr.Out[fr.i64]):
        mine, wide, real = fr.local(fr.i32, steps), fr.i64(0), 0.0
        for j in range(steps):
            mine[j] = v
            wide = real = mine[j]
            out[0], out[1] = wide * wide, real * real

    assert run(dev, squares, 100_000, np.zeros(2, np.int64)).tolist() == [10**10] * 2


def test_a_square_does_not_depend_on_its_exponent_being_constant(dev):
    @fr.kernel
    def squares(x: fr.In[fr.f32], two: fr.f32, out: fr.Out[fr.f32]):
        out[fr.global_id()] = x[fr.global_id()] ** two

    x = np.random.default_rng(0).normal(0, 100, 4096).astype(np.float32)
    np.testing.assert_array_equal(run(dev, squares, x, 2.0, x * 0, threads=len(x)), x * x)


@fr.func
def _from_the_next_simd_group(value):
    values = fr.shared(fr.i32, 64)
    values[fr.local_id()] = value
    fr.barrier()
    return values[(fr.local_id() + 32) % 64]


@pytest.mark.parametrize("steps", [4, 40])
def test_each_step_of_a_loop_has_its_own_shared_array(dev, steps):
    @fr.kernel(workgroup_size=64)
    def exchange(out: fr.Out[fr.i32]):
        total = 0
        for j in range(steps):
            total += _from_the_next_simd_group(j)
        out[fr.local_id()] = total

    got = run(dev, exchange, np.zeros(64, np.int32), groups=1)
    assert got.tolist() == [sum(range(steps))] * 64


def test_a_lookup_is_checked_where_it_stands(dev):
    table = 1, 2, 3

    @fr.kernel
    def kernel(n: fr.i32, out: fr.Out[fr.i32]):
        found = table[n]
        if n < 3:
            out[0] = found

    with pytest.raises(fr.KernelError, match=r"(?s)index 7 .*found = table\[n\]"):
        run(dev, kernel, 7, np.zeros(1, np.int32))
