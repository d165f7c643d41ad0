"""What bounds checks cost: one kernel with and without them, timed in turn."""

import argparse

import numpy as np

import ferrule as fr
from _timing import compare, timed

DEPTH = 4096
rng = np.random.default_rng(0)


def triad(a: fr.In[fr.f32], b: fr.In[fr.f32], out: fr.Out[fr.f32], s: fr.f32):
    i = fr.global_id()
    out[i] = a[i] + s * b[i]


def gemv(w: fr.In[fr.f32, 2], x: fr.In[fr.f32], out: fr.Out[fr.f32]):
    """A SIMD group to each row."""
    row, total = fr.group_id() * 8 + fr.local_id() // 32, 0.0
    for step in range(len(x) // 32):
        column = step * 32 + fr.lane_id()
        total += w[row, column] * x[column]
    total = fr.simd_sum(total)
    if fr.lane_id() == 0:
        out[row] = total


def measure(dev, function, inputs, scalars, want, threads, rounds):
    tensors = list(map(dev.tensor, inputs))
    nbytes = want.nbytes + sum(array.nbytes for array in inputs)
    repeats = (1 << (29 if dev.backend == "cpu" else 33)) // nbytes + 1
    outs = {checked: dev.zeros(want.shape, fr.f32) for checked in (True, False)}

    def variant(checked):
        kernel = fr.kernel(checked=checked)(function)
        args = [*tensors, outs[checked], *scalars]
        return timed(dev, lambda cb: cb.dispatch(kernel, args, threads), repeats)

    name, amount = f"{function.__name__}, {nbytes / 2**20:.1f} MiB, checked", nbytes / 1e9
    compare(name, "GB/s", variant(True), amount, "unchecked", variant(False), amount, rounds)
    for out in outs.values():
        np.testing.assert_allclose(out.numpy(), want, atol=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=101)
    args = parser.parse_args()
    with fr.Device(args.device) as dev:
        print(f"{dev.name}; medians of {args.rounds} rounds")
        # From memory, and then from the cache, where a check has less to hide behind.
        for size in 1 << 26, 1 << (17 if dev.backend == "cpu" else 21):
            a, b = rng.standard_normal((2, size), np.float32)
            measure(dev, triad, [a, b], [0.5], a + 0.5 * b, size, args.rounds)
            w, x = a.reshape(-1, DEPTH), b[:DEPTH]
            measure(dev, gemv, [w, x], [], w @ x, 32 * len(w), args.rounds)


if __name__ == "__main__":
    main()
