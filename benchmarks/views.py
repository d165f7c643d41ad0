"""What strided views cost: rows with a pitch against contiguous rows, and copies against torch's.

Speeds count the bytes of the elements that are read and written. Every result is checked first.
"""

import argparse
import functools
import time

import numpy as np

import ferrule as fr
from _timing import HAS_TORCH, attempt, compare, finish, timed

REPEATS = 8
PADDING = 64  # elements between one row's end and the next row's start


@fr.kernel
def flat_axpy(out: fr.Out[fr.f32], a: fr.In[fr.f32], b: fr.In[fr.f32]):
    i = fr.global_id()
    out[i] = a[i] + 2 * b[i]


@fr.kernel
def ranked_axpy(out: fr.Out[fr.f32, 2], a: fr.In[fr.f32, 2], b: fr.In[fr.f32, 2]):
    i, j = fr.global_id(1), fr.global_id(0)
    out[i, j] = a[i, j] + 2 * b[i, j]


# By name: what to record for (out, a, b), and how many of those it reads or writes.
ROW_WORK = {
    "x[i, j] kernel": (lambda cb, *t: cb.dispatch_threads(ranked_axpy, t, t[0].shape[::-1]), 3),
    "x[i] kernel": (lambda cb, *t: cb.dispatch(flat_axpy, t, t[0].size), 3),
    "ops.add": (lambda cb, out, a, b: fr.ops.add(cb, a, b, out), 3),
    "ops.softmax": (lambda cb, out, a, b: fr.ops.softmax(cb, a, out), 2),
    "cb.copy": (lambda cb, out, a, b: cb.copy(a, out), 2),
}


def pitched_rows(dev, shape, rounds):
    """Every array has a pitch. The peer is the same work on contiguous arrays."""
    values = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    contiguous = list(dev.tensor(values))
    pitched = list(dev.zeros((3, shape[0], shape[1] + PADDING))[..., : shape[1]])
    for view, rows in zip(pitched, values, strict=True):
        view.write(rows)
    for name, (record, arrays) in ROW_WORK.items():
        ours, peer = (
            timed(dev, lambda cb, _, t=t, record=record: record(cb, *t), REPEATS)
            for t in (pitched, contiguous)
        )
        ours(), peer()
        np.testing.assert_array_equal(pitched[0].numpy(), contiguous[0].numpy())
        gigabytes = arrays * values[0].nbytes / 1e9
        compare(
            f"{name}, {shape} with a pitch", "GB/s", gigabytes, ours, {"contiguous": peer}, rounds
        )


def torch_copies(source, order, on_gpu):
    """torch's forms of the same copy, into memory that is allocated already."""
    import torch

    view = torch.from_dlpack(source).permute(order)
    target = torch.empty(view.shape, dtype=view.dtype, device=view.device)

    def copy():
        for _ in range(REPEATS):
            target.copy_(view)

    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        copy()
        with torch.cuda.graph(graph):
            copy()
        copy = graph.replay

    def run():
        began = time.perf_counter()
        copy()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / REPEATS

    return {"torch": run}


def transposing_copy(dev, shape, order, dtype, rounds):
    values = np.random.default_rng(0).integers(0, 100, shape, np.uint8).astype(dtype.dtype)
    source = dev.tensor(values)
    view = source.permute(order)
    target = dev.empty_like(view)
    ours = timed(dev, lambda cb, _: cb.copy(view, target), REPEATS)
    ours()
    np.testing.assert_array_equal(target.numpy(), values.transpose(order))
    has_peer = HAS_TORCH and dev.backend != "metal"
    peers = torch_copies(source, order, dev.backend == "cuda") if has_peer else {}
    compare(
        f"copy of {dtype}{list(shape)} as {order}",
        "GB/s",
        2 * view.nbytes / 1e9,
        ours,
        peers,
        rounds,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=11, choices=range(1, 1001), metavar="N")
    args = parser.parse_args()

    dev = fr.Device(args.device)
    side = 8192 if dev.backend == "cuda" else 4096
    print(dev.name)
    cases = [functools.partial(pitched_rows, dev, shape) for shape in [(side, side), (256, 1000)]]
    for case in [
        ((side, side), (1, 0), fr.f32),
        ((side, side), (1, 0), fr.bf16),
        ((side - 95, side + 5), (1, 0), fr.f32),
        ((1024, 1024), (1, 0), fr.f32),
        ((32, 256, 56, 56), (0, 2, 3, 1), fr.f32),
        ((16, 1024, 12, 64), (0, 2, 1, 3), fr.bf16),
    ]:
        cases.append(functools.partial(transposing_copy, dev, *case))
    for case in cases:
        with attempt(str(case.args[1:])):
            case(args.rounds)
    finish()


if __name__ == "__main__":
    main()
