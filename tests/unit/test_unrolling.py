"""A loop is unrolled where that puts an array in registers, within a budget, and nowhere else."""

import numpy as np
import pytest

import ferrule as fr
from ferrule import global_id as position
from ferrule import ir
from ferrule.ir._walk import nodes
from programs import Case, interpret


def loops(kernel):
    return sum(isinstance(node, ir.For) for node in nodes(kernel.program.entry))


def arrays_in_memory(kernel):
    """Apart from the parameters."""
    parameters = sum(not buffer.has_static_element_count for buffer in kernel.program.buffers)
    return len(ir.lower_for_emit(kernel.program).arrays) - parameters


def square(n):
    @fr.kernel
    def product(x: fr.In[fr.f32, 2], out: fr.Out[fr.f32, 2]):
        a, c = fr.local(fr.f32, n * n), fr.local(fr.f32, n * n)
        for i in range(n):
            for j in range(n):
                a[i * n + j], c[i * n + j] = x[i, j], 0.0
        for i in range(n):
            for j in range(n):
                for k in range(n):
                    c[i * n + j] += a[i * n + k] * a[k * n + j]
        for i in range(n):
            for j in range(n):
                out[i, j] = c[i * n + j]

    return product


@pytest.mark.parametrize(
    ("n", "unrolled"),
    [(4, True), (12, False), (20, False)],  # 12 is over the budget, and 20 too large for registers
)
def test_a_nest_is_unrolled_whole_or_not_at_all(n, unrolled):
    kernel, x = square(n), np.arange(n * n, dtype=np.float32).reshape(n, n) % 7
    assert (loops(kernel), arrays_in_memory(kernel)) == ((0, 0) if unrolled else (7, 2))
    got = interpret(Case(kernel.program, [x, x * 0], (1, 1, 1), (1, 1, 1))).args[1]
    np.testing.assert_array_equal(got, x @ x)


def test_one_run_time_index_keeps_every_loop_of_its_array():
    @fr.kernel
    def lookup(x: fr.InOut[fr.i32]):
        table = fr.local(fr.i32, 8)
        for j in range(8):
            table[j] = x[j]
        x[0] = table[x[8]]

    assert loops(lookup) == 1


@fr.func
def _first_positive(values):
    for j in range(len(values)):
        if values[j] > 0:
            return j
    return -1


def test_indices_are_followed_through_variables_helpers_and_triangles():
    @fr.kernel
    def prefix_sums(x: fr.InOut[fr.i32]):
        v, sums, j = fr.load(x, 0, 4), fr.local(fr.i32, 4), 0
        for i in range(4):
            mirrored = 3 - i
            sums[mirrored] = 0
            for j in range(i + 1):
                sums[mirrored] += v[j] if x[4] else 0
        x[0], x[1] = _first_positive(sums), j

    assert (loops(prefix_sums), arrays_in_memory(prefix_sums)) == (0, 0)
    x = np.array([5, -1, 2, -9, 1], np.int32)
    got = interpret(Case(prefix_sums.program, [x], (1, 1, 1), (1, 1, 1))).args[0]
    assert got[:2].tolist() == [1, 3]


def test_only_the_loop_that_needs_a_constant_counter_is_expanded():
    @fr.kernel
    def ids(out: fr.InOut[fr.i32]):
        for axis in range(3):
            for j in range(20):
                out[j] += position(axis)

    assert loops(ids) == 3


def test_the_budget_gives_way_to_a_barrier_that_needs_registers():
    @fr.kernel
    def uniform(x: fr.InOut[fr.f32]):
        sums = fr.local(fr.f32, 32)
        for i in range(32):
            sums[i] = 0.0
            for j in range(32):
                sums[i] += x[i] * x[j]
        if sums[3] > 0:
            fr.barrier()

    assert arrays_in_memory(uniform) == 0


def test_what_is_computed_from_a_lookup_needs_no_further_table():
    palette = tuple(
        range(0, 1 << 24, 1 << 12)
    )  # a second copy would pass the limit on local memory

    @fr.kernel
    def kernel(x: fr.InOut[fr.f32]):
        colour = palette[int(x[0])]
        x[0] = (colour & 255) / 255 * x[1] + (colour >> 8) * x[2] + colour * fr.i64(x[3])

    assert [array.count for array in kernel.program.buffers[1:]] == [4096]


def test_a_huge_nest_is_not_expanded_for_its_lookups():
    table = tuple(range(32))

    @fr.kernel
    def kernel(x: fr.InOut[fr.i32]):
        for a in range(32):
            for b in range(32):
                for c in range(32):
                    x[0] += table[a] * table[c] * x[1] + table[b] * table[c]

    assert loops(kernel)
