"""Each part of the kernel language, as a user would write it."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Literal

import numpy as np
import pytest

import ferrule as fr
from ferrule import ir
from programs.running import run, run_on_default_device


def ints(*shape):
    return np.zeros(shape, np.int32)


def floats(*shape):
    return np.random.default_rng(shape).integers(-8, 8, shape).astype(np.float32)


@fr.kernel
def visit(counts: fr.InOut[fr.i32]):
    counts[fr.global_id()] += 1


@pytest.mark.parametrize("threads", [1, 31, 33, 257, 70_001])
def test_each_thread_runs_once(dev, threads):
    got = run(dev, visit, ints(threads + 300), threads=threads)
    assert got.tolist() == [1] * threads + [0] * 300


def test_ids_in_a_ragged_grid(dev):
    @fr.kernel(workgroup_size=(4, 3, 2))
    def ids(out: fr.Out[fr.i32, 5]):
        x, y, z = fr.global_id(0), fr.global_id(1), fr.global_id(axis=2)
        for axis in range(3):
            row = fr.local_id(axis), fr.group_id(axis), fr.group_count(axis), fr.lane_id()
            fr.store(out, (z, y, x, axis, 0), row)

    got = run(dev, ids, ints(3, 7, 9, 3, 4), threads=(9, 7, 3), group=(4, 3, 2))
    place, size = np.stack(np.indices((3, 7, 9))[::-1], axis=3), np.array([4, 3, 2])
    np.testing.assert_array_equal(got[..., 0], place % size)
    np.testing.assert_array_equal(got[..., 1], place // size)
    assert (got[..., 2] == [3, 3, 2]).all()
    np.testing.assert_array_equal(got[..., 0, 3], place % size @ [1, 4, 12])


def _collatz(n):
    steps = 0
    while True:
        if n == 1:
            break
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def _first_factor(n):
    for p in range(2, n):
        for q in range(2, n):
            if p * q > n:
                break
            if p * q == n:
                return p
    return -1


def _ranges(n):
    total, last = 0, -5
    for last in range(n, -n, -3):
        if last % 4 == 1:
            continue
        total += last
    for j in range(1, 40, n % 5 + 1):
        total ^= j
        j = 0  # which must not steer the loop
    for _ in range(n, 3):
        total -= 1
    return total * 100 + last


def _swaps(n):
    a, b = 0, 1
    for _ in range(n % 20):
        a, b = b, a + b
    (c, d), e = (b, a), n
    c = d = c + d + e
    return a + b + c - d


def _logic(n):
    if 3 < n <= 9 != n:
        kind = 1
    elif not n % 7 or (n > 50 and n & 1):
        kind = 2
    else:
        kind = (n % 3 and n) or -4
    return kind + min(n, 20, 2 * n) - max(n, 5) + abs(10 - n) + int(n > 30)


def _late_use(n):
    for j in range(3):
        if j > n % 2:
            carried = n * j
    while n > 0 and carried < 500:
        n -= 7
        carried += n
    return carried


def _reused_name(n):
    pair, total = (n, 2 * n), 0
    for p in range(2):
        total += pair[p]
    for _ in range(n % 4):
        for p in range(2):
            total += pair[p] * p
    return total


@pytest.mark.parametrize(
    "function", [_collatz, _first_factor, _ranges, _swaps, _logic, _late_use, _reused_name]
)
def test_control_flow_gives_what_python_gives(dev, function):
    helper = fr.func(function)

    @fr.kernel
    def apply(shared_by_all: fr.i32, out: fr.Out[fr.i32, 2]):
        i = fr.global_id()
        out[i, 0] = helper(i + 1)
        out[i, 1] = helper(shared_by_all)

    got = run(dev, apply, 27, ints(77, 2), threads=77)
    assert got.tolist() == [[function(i + 1), function(27)] for i in range(77)]


def test_return_and_unwritten_elements(dev):
    @fr.kernel
    def sparse(out: fr.Out[fr.i32]):
        i = fr.global_id()
        for j in range(10):
            if i % 10 == j:
                if j > 4:
                    return
                out[i] = j

    got = run(dev, sparse, np.full(100, -1, np.int32), threads=100)
    assert got.tolist() == [0, 1, 2, 3, 4, -1, -1, -1, -1, -1] * 10


@fr.func
def _dot(a: fr.In[fr.f32, 2], b, row, column, scale=1.0):
    total = 0.0
    for k in range(a.shape[1]):
        total += a[row, k] * b[k, column]
    return total * scale, len(a)


def test_helpers_take_arrays_defaults_and_keywords(dev):
    @fr.kernel
    def matmul(a: fr.In[fr.f32, 2], b: fr.In[fr.f32, Literal[2]], out: fr.Out[fr.f32, 2]):
        column, row = fr.global_id(0), fr.global_id(1)
        doubled, rows = _dot(a, b, row, column=column, scale=2.0)
        out[row, column] = doubled - _dot(a, b, row, column)[0] + rows

    a, b = floats(5, 11), floats(11, 37)
    np.testing.assert_array_equal(run(dev, matmul, a, b, floats(5, 37), threads=(37, 5)), a @ b + 5)


def test_side_effects_happen_once_and_in_order(dev):
    @fr.func
    def bump(x):
        x[0] += 1
        return x[0]

    @fr.kernel
    def order(x: fr.InOut[fr.i32]):
        x[5] = x[0] * 100 + bump(x) * 10 + x[0]
        x[bump(x)] += 7
        x[6] = x[0] > 100 and bump(x) > 0
        x[7] = 2 < bump(x) < 4
        x[1], x[2] = x[2], x[1]

    assert run(dev, order, ints(8)).tolist() == [3, 7, 0, 0, 0, 11, 0, 1]


def test_factories_close_over_types_and_constants(dev):
    def make(T, factor, negate):
        @fr.kernel
        def scale(x: fr.InOut[T]):
            value = x[fr.global_id()] * factor
            if negate:
                value = -value
            x[fr.global_id()] = T(value) + math.floor(math.pi)

        return scale

    kernels = make(fr.f32, 0.5, False), make(fr.i16, 3, True)
    assert run(dev, kernels[0], np.array([3], np.float32)).tolist() == [4.5]
    assert run(dev, kernels[1], np.array([3], np.int16)).tolist() == [-6]


def test_any_identifier_is_a_name(dev):
    @fr.kernel
    def main(float: fr.In[fr.i32], threadIdx: fr.i32, 数据: fr.Out[fr.i32]):
        kernel, half, v0, a0, fault, __global__, µ = 1, 2, 3, 4, 5, 6, threadIdx
        数据[0] = float[0] + kernel + half + v0 + a0 + fault + __global__ + µ

    assert run(dev, main, ints(1) + 100, 7, ints(1))[0] == 128
    assert "数据" not in dev.pipeline(main).source and "fr_main" in dev.pipeline(main).source


@pytest.mark.parametrize("tile", [8, 16])
def test_a_tiled_product_in_shared_memory(dev, tile):
    @fr.kernel(workgroup_size=(tile, tile))
    def matmul(a: fr.In[fr.f32, 2], b: fr.In[fr.f32, 2], out: fr.Out[fr.f32, 2]):
        x, y, column, row = fr.local_id(0), fr.local_id(1), fr.global_id(0), fr.global_id(1)
        left, right = fr.shared(fr.f32, tile * tile), fr.shared(fr.f32, tile * tile)
        rows, depth = a.shape
        total = 0.0
        for k in range(0, depth, tile):
            left[y * tile + x] = a[row, k + x] if row < rows and k + x < depth else 0.0
            right[y * tile + x] = b[k + y, column] if k + y < depth and column < b.shape[1] else 0.0
            fr.barrier()
            for j in range(tile):
                total += left[y * tile + j] * right[j * tile + x]
            fr.barrier()
        if row < rows and column < b.shape[1]:
            out[row, column] = total

    a, b = floats(19, 41), floats(41, 35)
    got = run(dev, matmul, a, b, floats(19, 35), groups=(-(-35 // tile), -(-19 // tile)))
    np.testing.assert_array_equal(got, a @ b)


def test_a_reduction_through_simd_groups_and_a_tree(dev):
    @fr.kernel(workgroup_size=256)
    def row_sums(x: fr.In[fr.f32, 2], out: fr.Out[fr.f32]):
        row, t, partial, total = fr.group_id(), fr.local_id(), fr.shared(fr.f32, 8), 0.0
        for j in range(t, x.shape[1], 256):
            total += x[row, j]
        total = fr.simd_sum(total)
        if fr.lane_id() == 0:
            partial[t // 32] = total
        half = 4
        while half:
            fr.barrier()
            if t < half:
                partial[t] += partial[t + half]
            half //= 2
        if t == 0:
            out[row] = partial[0]

    x = floats(5, 1000)
    np.testing.assert_array_equal(run(dev, row_sums, x, floats(5), groups=5), x.sum(1))


@pytest.mark.parametrize("T", [fr.f32, fr.i32, fr.u64])
def test_simd_operations(dev, T):
    @fr.kernel(workgroup_size=64)
    def across(x: fr.In[T], out: fr.Out[T, 2]):
        i, lane = fr.global_id(), fr.lane_id()
        v = x[i]
        fr.store(out, (i, 0), (fr.simd_sum(v), fr.simd_max(v), fr.simd_min(v), lane))
        fr.store(out, (i, 4), (fr.simd_shuffle(v, 5), fr.simd_shuffle(v, lane - 1)))

    x = floats(4, 32).astype(np.int64).astype(T)
    if T is fr.f32:
        x[1, 9] = np.nan
    folds = [fold(x, axis=1, keepdims=True) for fold in (np.sum, np.max, np.min)]
    want = np.broadcast_arrays(*folds, np.arange(32).astype(T), x[:, 5:6], np.roll(x, 1, axis=1))
    got = run(dev, across, x.ravel(), np.zeros((128, 6), T), groups=2)
    np.testing.assert_array_equal(got, np.stack(want, axis=2).reshape(128, 6))


def test_dynamic_shared_arrays(dev):
    @fr.kernel(workgroup_size=48)
    def mirror(out: fr.Out[fr.i32]):
        small, wide, t = fr.shared(fr.u8), fr.shared(fr.i64), fr.local_id()
        small[t], wide[t] = t, 1000 * t
        fr.barrier()
        out[t] = small[47 - t] + wide[47 - t] + len(small) + len(wide)

    got = run(dev, mirror, ints(48), groups=1, threadgroup_memory=[48, 400])
    assert got.tolist() == [1001 * (47 - t) + 48 + 50 for t in range(48)]
    with pytest.raises(fr.DispatchError):
        run(dev, mirror, ints(48), groups=1)


def test_a_local_array_with_run_time_indices(dev):
    @fr.kernel
    def sort_rows(x: fr.InOut[fr.f32, 2]):
        row, kept = fr.global_id(), fr.local(fr.f32, 12)
        for n in range(x.shape[1]):
            value, j = x[row, n], n
            while j > 0 and kept[j - 1] > value:
                kept[j] = kept[j - 1]
                j -= 1
            kept[j] = value
        for n in range(len(kept)):
            x[row, n] = kept[n]

    x = floats(45, 12)
    np.testing.assert_array_equal(run(dev, sort_rows, x, threads=45), np.sort(x))


@pytest.mark.parametrize(("T", "n"), [(fr.f32, 4), (fr.bf16, 8), (fr.i8, 16), (fr.i64, 2)])
def test_vectors_at_any_alignment(dev, T, n):
    @fr.kernel
    def blend(x: fr.In[T], start: fr.i32, out: fr.Out[T]):
        i = fr.global_id()
        v = fr.load(x, start + i * n, n)
        fr.store(out, start + i * n, T(max(v, 0) * 2 - fr.f32(v) + v[-1] + v[i % n]))

    for start in 0, 1:
        x = floats(start + 50 * n)
        v = x[start:].reshape(50, n)
        want = np.maximum(v, 0) * 2 - v + v[:, -1:] + v[np.arange(50), np.arange(50) % n, None]
        got = run(dev, blend, x.astype(T), start, np.zeros(len(x), T), threads=50)
        assert got.astype(np.float32).tolist() == [0] * start + want.ravel().tolist()


def test_atomics_under_contention(dev):
    @fr.kernel
    def contend(
        x: fr.In[fr.i32], total: fr.InOut[fr.f32], cells: fr.InOut[fr.i32], out: fr.Out[fr.i32]
    ):
        i = fr.global_id()
        out[fr.atomic_add(cells, 0, 1)] = i
        fr.atomic_min(cells, 1, x[i])
        fr.atomic_max(cells, 2, x[i])
        if fr.atomic_cas(cells, 3, 0, i + 1) == 0:
            fr.atomic_add(cells, 4, i + 1)
        fr.atomic_add(cells, 5 + i % 3, x[i])
        fr.atomic_add(total, 0, x[i])

    x, total, cells = floats(30_000).astype(np.int32), dev.zeros(1), dev.zeros(8, fr.i32)
    order = run(dev, contend, x, total, cells, ints(len(x)), threads=len(x))
    count, least, most, winner, winners, *sums = cells.numpy()
    assert sorted(order) == list(range(len(x)))
    assert (count, least, most, winners) == (len(x), x.min(), x.max(), winner)
    assert sums == x.reshape(-1, 3).sum(0).tolist() and total.numpy()[0] == x.sum()


def test_a_histogram_with_shared_atomics(dev):
    @fr.kernel(workgroup_size=128)
    def histogram(x: fr.In[fr.u8], out: fr.InOut[fr.u32]):
        bins, t = fr.shared(fr.u32, 16), fr.local_id()
        if t < 16:
            bins[t] = 0
        fr.barrier()
        if fr.global_id() < len(x):
            fr.atomic_add(bins, x[fr.global_id()], 1)
        fr.barrier()
        if t < 16:
            fr.atomic_add(out, t, bins[t])

    x = (floats(1000) + 8).astype(np.uint8)
    got = run(dev, histogram, x, np.zeros(16, np.uint32), groups=8)
    np.testing.assert_array_equal(got, np.bincount(x))


def _mark_ends(x: fr.Out[fr.u8]):
    i = fr.global_id()
    x[len(x) - 1 - i] = (len(x) >> 31) + i


def test_64_bit_indexing(dev):
    wide, narrow = fr.kernel(index=fr.i64)(_mark_ends), fr.kernel(_mark_ends)
    n = 2**31 + 17
    if dev.limits.max_buffer_bytes < n:
        pytest.skip("this device's buffers are under 2 GiB")
    x, cb = dev.empty(n, fr.u8), dev.command_buffer()
    with pytest.raises((fr.BindError, fr.DispatchError), match=r"index=fr\.i64"):
        cb.dispatch(narrow, [x], 1)
    cb.dispatch(wide, [x], 40)
    cb.commit()
    assert x[n - 40 :].numpy().tolist() == list(range(40, 0, -1))


def test_a_hand_built_program_with_every_kind_that_lowers(dev):
    read, write, kind = ir.Access.READ_ONLY, ir.Access.READ_WRITE, ir.MemoryKind
    buffers = [
        ir.BufferDecl("out", 3, write, kind.GLOBAL, fr.i32),
        ir.BufferDecl("raw", 0, read, kind.READONLY, ir.BYTES, bytes_extraction=True),
        ir.BufferDecl("table", 1, read, kind.UNIFORM, fr.i32),
        ir.BufferDecl("bias", 2, read, kind.PUSH, fr.i32),
        ir.BufferDecl("tile", 0, write, kind.SHARED, fr.i32, count=4),
        ir.BufferDecl("mine", 0, write, kind.LOCAL, fr.i32, count=1),
    ]
    t, zero = ir.Id(ir.IdKind.LOCAL_ID), ir.Const.of(0, fr.i32)
    mirrored = ir.Apply(ir.Op.SUB, [ir.Const.of(3, fr.i32), t])
    body = [
        ir.Store("tile", [t], ir.Load("table", [ir.Load("raw", [t])])),
        ir.Barrier(),
        ir.Store("mine", [zero], ir.Load("tile", [mirrored])),
        ir.Store("out", [t], ir.Apply(ir.Op.ADD, [ir.Load("mine", [zero]), ir.Load("bias")])),
    ]
    raw, table = np.array([2, 0, 1, 200], np.uint8), np.arange(256, dtype=np.int32) * 10
    got = run(dev, ir.Program(buffers, (4, 1, 1), body), raw, table, 5, ints(4), groups=1)
    assert got.tolist() == [2005, 15, 5, 25]


def test_a_kernel_travels_to_another_process(dev, backend, monkeypatch):
    @fr.kernel
    def local_to_this_test(out: fr.Out[fr.i32]):
        out[fr.global_id()] = 3

    run(dev, local_to_this_test, ints(4), threads=4)  # so that it holds a pipeline
    monkeypatch.setenv("FERRULE_DEVICE", backend)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        there = pool.submit(run_on_default_device, local_to_this_test, ints(4), threads=4)
        assert there.result(timeout=120).tolist() == [3] * 4


def test_pythons_types_convert_in_annotations(dev):
    @fr.func
    def squared(a: float) -> float:
        return a * a

    @fr.func
    def same(a: int) -> int:
        return a

    @fr.kernel
    def annotated(out: fr.Out[fr.f32]):
        total: float = 0
        for j in range(len(out)):
            total += j / 2
        whole: int = total + 0.5
        out[0], out[1], out[2] = squared(len(out) + 99_996), total, whole / 2
        out[3] = same(fr.i64(len(out)) << 40)

    assert run(dev, annotated, floats(4), threads=1).tolist() == [1e10, 3, 1.5, 2**42]


def test_a_shared_array_with_a_shape(dev):
    @fr.func
    def corner(tile):
        return tile[len(tile) - 1, tile.shape[1] - 2] + 1000 * tile.size

    @fr.kernel(workgroup_size=(8, 4))
    def transpose(x: fr.In[fr.i32, 2], out: fr.Out[fr.i32, 2]):
        column, row = fr.local_id(0), fr.local_id(1)
        tile = fr.shared(fr.i32, (4, 9))
        tile[row, column] = x[row, column]
        fr.barrier()
        fr.atomic_add(tile, (row, column), 100)
        fr.barrier()
        out[column, row] = tile[row, column]
        if column == row == 0:
            fr.store(out, (8, 0), fr.load(tile, (2, 3), 4) + corner(tile))

    x = np.arange(32, dtype=np.int32).reshape(4, 8)
    got = run(dev, transpose, x, ints(9, 4), threads=(8, 4))
    np.testing.assert_array_equal(got, [*(x.T + 100), x[2, 3:7] + 100 + 36131])


def test_a_local_array_with_a_shape_stays_in_registers(dev):
    @fr.kernel
    def outer(x: fr.In[fr.i32], out: fr.Out[fr.i32, 3]):
        if x[0] >= 0:  # the shape is declared in the entry block all the same
            products = fr.local(fr.i32, (2, 1, 3))
            for a in range(products.shape[0]):
                for b in range(products.shape[2]):
                    products[a, 0, b] = x[a] * x[2 + b]
            for n in range(products.size):
                out[n // 3, 0, n % 3] = products[n // 3, 0, n % 3]

    assert len(ir.lower_for_emit(outer.program).arrays) == 2
    got = run(dev, outer, np.arange(1, 6, dtype=np.int32), ints(2, 1, 3), threads=1)
    assert got.tolist() == [[[3, 4, 5]], [[6, 8, 10]]]


@pytest.mark.parametrize("make", [fr.shared, fr.local])
def test_a_bad_index_of_a_shaped_array_names_the_axis(dev, make):
    @fr.kernel(workgroup_size=1)
    def poke(row: fr.i32, column: fr.i32, out: fr.Out[fr.i32]):
        tile = make(fr.i32, (4, 3))
        tile[row, column] = 7
        out[0] = tile[row, column]

    assert run(dev, poke, np.int32(3), np.int32(2), ints(1), threads=1) == 7
    for axis, place in enumerate([(4, 0), (0, 3)]):
        with pytest.raises(fr.KernelError, match=rf"tile \(axis {axis}\)"):
            run(dev, poke, *map(np.int32, place), ints(1), threads=1)
