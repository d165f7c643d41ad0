"""The CPU backend oversubscribed, with more workers than cores, against one worker per core."""

import os

import numpy as np

import ferrule as fr
from _timing import compare, timed
from ferrule import ops

WIDTH, ROUNDS = 1024, 31


def chain(workers):
    """Returns x, y and a timer for two short GEMVs: y = roll(x), then x = roll(y)."""
    os.environ["FERRULE_THREADS"] = str(workers)
    dev = fr.Device("cpu")
    w = dev.tensor(np.roll(np.eye(WIDTH), 1, axis=0), fr.bf16)
    x, y = dev.tensor(np.arange(WIDTH), fr.f32), dev.empty(WIDTH, fr.f32)

    def there_and_back(cb, _):
        ops.matmul(cb, x, w, y)
        ops.matmul(cb, y, w, x)

    return x, y, timed(dev, there_and_back, WIDTH // 2)


def main():
    cores = fr.Device("cpu").limits.compute_units
    *_, usual = chain(cores)
    for factor in 2, 4, 16:
        x, y, crowded = chain(factor * cores)
        name = f"{factor * cores} workers on {cores} cores"
        compare(name, "GEMVs/ms", 2e-3, crowded, {f"{cores} workers": usual}, ROUNDS)
        np.testing.assert_array_equal(x.numpy(), np.arange(WIDTH))  # a replay rotates by WIDTH
        np.testing.assert_array_equal(y.numpy(), np.roll(np.arange(WIDTH), -1))


if __name__ == "__main__":
    main()
