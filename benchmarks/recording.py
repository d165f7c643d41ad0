"""What the host pays to record work, as a multiple of a raw dispatch that is timed in turn.

A raw dispatch has three tensors and a Python float. Each recording is abandoned, so nothing runs.
"""

import argparse
import time

import numpy as np

import ferrule as fr
from _timing import HAS_TORCH
from dispatch import axpy

CALLS = 200
WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, CAPACITY = 576, 1536, 9, 3, 64, 512


def recorder(dev, call, **names):
    """A timer for one `call`, which is source text, so that no lambda's cost is added to it."""
    scope = {"dev": dev, "ops": fr.ops, "perf_counter": time.perf_counter, **names}
    exec(
        f"def run({', '.join(f'{name}={name}' for name in names)}):\n"
        "    cb, began = dev.command_buffer(), perf_counter()\n"
        f"    for turn in range({CALLS}):\n"
        f"        {call}\n"
        f"    taken = perf_counter() - began\n"
        "    cb.abandon()\n"
        f"    return taken / {CALLS}",
        scope,
    )
    return scope["run"]


def dispatches(dev):
    x, y, b = (dev.zeros(1024) for _ in range(3))
    call = "cb.dispatch(axpy, [y, x, b, s], 1024)"
    names = {"axpy": axpy, "x": x, "y": y, "b": b, "s": 2.0}
    yield "a raw dispatch", recorder(dev, call, **names)
    yield "with a NumPy scalar", recorder(dev, call, **names | {"s": np.float32(2)})
    yield "with a strided view", recorder(dev, call, **names | {"x": dev.zeros((32, 64))[:, :32]})


def ops(dev):
    dense, norm = dev.zeros((HIDDEN, WIDTH), fr.bf16), dev.zeros(WIDTH)
    int4 = dev.quantize(np.ones((HIDDEN, WIDTH)), fr.QuantDType.INT4)
    cache = dev.zeros((2, KV_HEADS, CAPACITY, HEAD_DIM))
    for rows in 1, 64:
        x, out = dev.zeros((rows, WIDTH)), dev.zeros((rows, HIDDEN))
        q, attended = dev.zeros((2, rows, HEADS, HEAD_DIM))
        for name, call, names in [
            ("matmul", "ops.matmul(cb, x, w, out)", {"w": dense}),
            (
                "matmul, int4, norm, residual",
                "ops.matmul(cb, x, w, out, norm=norm, residual=out)",
                {"w": int4, "norm": norm},
            ),
            ("add", "ops.add(cb, out, out, out)", {}),
            (
                "attention",
                "ops.attention(cb, q, k, v, attended, turn)",
                {"q": q, "k": cache[0], "v": cache[1], "attended": attended},
            ),
        ]:
            yield f"ops.{name}, {rows} rows", recorder(dev, call, x=x, out=out, **names)


def imports(dev):
    if HAS_TORCH and dev.backend != "metal":
        import torch

        theirs = torch.zeros((32, 32), device=dev.backend)
        yield (
            "from_dlpack of a torch tensor",
            recorder(dev, "dev.from_dlpack(theirs)", theirs=theirs),
        )


def round_trips(dev):
    names = {"axpy": axpy, "x": dev.zeros(1024), "b": dev.zeros(1024)}
    long = "c = dev.command_buffer(); c.dispatch(axpy, [x, x, b, 1.0], 1024); c.commit().wait()"
    yield "a command buffer, with its wait", recorder(dev, long, **names)
    yield "kernel[n](...), with its wait", recorder(dev, "axpy[1024](x, x, b, 1.0).wait()", **names)


def report(timers, rounds):
    """Prints each timer's median, and its median ratio to the first timer."""
    times = {name: [] for name in timers}
    for _ in range(rounds):
        for name, run in timers.items():
            run()  # the timer before has left the caches cold
            times[name].append(run())
    first = np.array(next(iter(times.values())))
    for name, samples in times.items():
        print(f"  {name:48}{np.median(samples) * 1e6:8.3f} µs{np.median(samples / first):8.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=101, choices=range(1, 1001), metavar="N")
    args = parser.parse_args()

    dev = fr.Device(args.device)
    print(dev.name)
    report(dict([*dispatches(dev), *ops(dev), *imports(dev)]), args.rounds)
    report(dict(round_trips(dev)), args.rounds)


if __name__ == "__main__":
    main()
