"""What bounds checks cost: one kernel with and without them, timed in turn."""

import argparse

import numpy as np

import ferrule as fr
from _timing import attempt, compare, finish, timed

DEPTH = 4096
TILE, STEP = 128, 16  # the side of a workgroup's output tile, and the tiles' depth in K
PITCH = TILE + 4  # of a shared tile, padded against bank conflicts
rng = np.random.default_rng(0)


def triad(a: fr.In[fr.f32], b: fr.In[fr.f32], out: fr.Out[fr.f32], s: fr.f32):
    i = fr.global_id()
    out[i] = a[i] + s * b[i]


def gemv(w: fr.In[fr.f32, 2], x: fr.In[fr.f32], out: fr.Out[fr.f32]):
    """One SIMD group computes each row."""
    row, total = fr.group_id() * 8 + fr.local_id() // 32, 0.0
    for step in range(len(x) // 32):
        column = step * 32 + fr.lane_id()
        total += w[row, column] * x[column]
    total = fr.simd_sum(total)
    if fr.lane_id() == 0:
        out[row] = total


def gemm(a: fr.In[fr.f32], b: fr.In[fr.f32], out: fr.Out[fr.f32], n: fr.i32):
    """Square matrices, through shared memory. Each of 256 threads keeps 8 x 8 sums in registers.

    A thread's rows, and its columns, are two runs of four that are half a tile apart.
    """
    a_tile, b_tile = fr.shared(fr.f32, STEP * PITCH), fr.shared(fr.f32, STEP * PITCH)
    thread, top, left = fr.local_id(), fr.group_id(1) * TILE, fr.group_id(0) * TILE
    my_row, my_column = thread // 16 * 4, thread % 16 * 4
    sums = fr.local(fr.f32, 64)
    for row in range(8):
        for column in range(8):
            sums[row * 8 + column] = 0.0

    for first in range(0, n, STEP):
        for turn in range(TILE * STEP // 4 // 256):
            quad = turn * 256 + thread
            line, k = quad // (STEP // 4), quad % (STEP // 4) * 4
            from_a = fr.load(a, (top + line) * n + first + k, 4)
            for e in range(4):
                a_tile[(k + e) * PITCH + line] = from_a[e]
            k, line = quad // (TILE // 4), quad % (TILE // 4) * 4
            fr.store(b_tile, k * PITCH + line, fr.load(b, (first + k) * n + left + line, 4))
        fr.barrier()
        for k in range(STEP):
            for upper in range(2):
                lefts = fr.load(a_tile, k * PITCH + upper * 64 + my_row, 4)
                for half in range(2):
                    rights = fr.load(b_tile, k * PITCH + half * 64 + my_column, 4)
                    for r in range(4):
                        for c in range(4):
                            sums[(upper * 4 + r) * 8 + half * 4 + c] = fr.fma(
                                lefts[r], rights[c], sums[(upper * 4 + r) * 8 + half * 4 + c]
                            )
        fr.barrier()

    for row in range(8):
        start = (top + row // 4 * 64 + my_row + row % 4) * n + left + my_column
        for half in range(2):
            fr.store(out, start + half * 64, fr.load(sums, row * 8 + half * 4, 4))


def measure(dev, function, inputs, scalars, want, threads, rounds, operations=None):
    """Prints a row in GFLOP/s if `operations` is given, and otherwise in GB/s read and written."""
    tensors = list(map(dev.tensor, inputs))
    nbytes = want.nbytes + sum(array.nbytes for array in inputs)
    repeats = 4 if operations else (1 << (29 if dev.backend == "cpu" else 33)) // nbytes + 1
    name = f"{function.__name__}, {nbytes / 2**20:.1f} MiB, checked"

    def variant(checked):
        kernel, out = fr.kernel(checked=checked)(function), dev.zeros(want.shape, fr.f32)
        args = [*tensors, out, *scalars]
        run = timed(dev, lambda cb, _: cb.dispatch_threads(kernel, args, threads), repeats)
        run()
        np.testing.assert_allclose(out.numpy(), want, atol=1e-3)
        return run

    unit, amount = ("GFLOP/s", operations / 1e9) if operations else ("GB/s", nbytes / 1e9)
    with attempt(name):
        compare(name, unit, amount, variant(True), {"unchecked": variant(False)}, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=101)
    args = parser.parse_args()
    with fr.Device(args.device) as dev:
        print(f"{dev.name}; medians of {args.rounds} rounds")
        # One size streams from memory. The other fits in cache, so no stall hides a check's cost.
        for size in 1 << 26, 1 << (17 if dev.backend == "cpu" else 21):
            a, b = rng.standard_normal((2, size), np.float32)
            measure(dev, triad, [a, b], [0.5], a + 0.5 * b, size, args.rounds)
            w, x = a.reshape(-1, DEPTH), b[:DEPTH]
            measure(dev, gemv, [w, x], [], w @ x, 32 * len(w), args.rounds)
        n = 512 if dev.backend == "cpu" else 4096
        a, b = rng.integers(-8, 9, (2, n, n)).astype(np.float32) / 8  # so that every sum is exact
        grid = 256 * n // TILE, n // TILE
        measure(dev, gemm, [a, b], [n], a @ b, grid, args.rounds, 2 * n**3)
    finish()


if __name__ == "__main__":
    main()
