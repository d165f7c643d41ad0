"""What strided views cost: rows with a pitch against contiguous rows, and copies against torch's.

Speeds count the bytes of the elements that are read and written. Every result is checked first.
"""

import argparse
import functools

import numpy as np

import ferrule as fr
from _timing import HAS_TORCH, attempt, compare, finish, forms_of_peer, timed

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


def torch_copies(source, order, device):
    """Timers for torch's eager copy, and for its compiled ones, into memory that exists already."""
    import torch

    import _torch_graphs

    view = torch.from_dlpack(source).permute(order)
    target = torch.empty(view.shape, dtype=view.dtype, device=view.device)

    def copy(target, view):
        target.copy_(view)

    def check(_):
        assert torch.equal(target, view)

    def peer(run):
        target.zero_()
        return _torch_graphs.timed(lambda _: run(target, view), REPEATS, device, check)

    def compiled(options):
        return peer(torch.compile(copy, fullgraph=True, dynamic=False, options=options))

    torch.compiler.reset()  # or the cases together would pass its limit on recompiling
    tuning = {"max_autotune": True, "coordinate_descent_tuning": True}
    makers = {"torch.compile": lambda: compiled({}), "max-autotune": lambda: compiled(tuning)}
    return {"torch": peer(copy)}, forms_of_peer(makers)


def transposing_copy(dev, shape, order, dtype, rounds):
    values = np.random.default_rng(0).integers(0, 100, shape, np.uint8).astype(dtype.dtype)
    source = dev.tensor(values)
    view = source.permute(order)
    target = dev.empty_like(view)
    ours = timed(dev, lambda cb, _: cb.copy(view, target), REPEATS)
    ours()
    np.testing.assert_array_equal(target.numpy(), values.transpose(order))
    name, gigabytes = f"copy of {dtype}{list(shape)} as {order}", 2 * view.nbytes / 1e9
    has_peer = HAS_TORCH and dev.backend != "metal"
    for peers in torch_copies(source, order, dev.backend) if has_peer else [{}]:
        compare(name, "GB/s", gigabytes, ours, peers, rounds)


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
