"""What a dispatch costs, timed in turn with the peers.

The chain is 1,000 dependent kernels `out = a + s * b` on 1,024 floats, with bounds checks on. It is
timed until the result is ready, and the result is checked every round.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import ferrule as fr
from _dispatch_peers import CHAIN, ELEMENTS, PAIRS, PEERS, STREAMS, scalars, start
from _timing import attempt, failures, finish

UNWRAP = "a nanobind call that only unwraps"
GRAPHS = "torch", "Triton", "Triton with programmatic launch"
COMPARISONS = [
    ("recording only", UNWRAP),
    ("recorded, committed and finished", "numpy.add(out=)"),
    ("recorded, committed and finished", "cuda.core"),
    ("three kernels, reshuffled", "cuda.core"),
    ("tape", "Warp graph replay"),
    *(("tape", f"{peer}, one graph") for peer in GRAPHS),
    *(("tape of 8 independent chains", f"{peer}, a graph of 8 streams") for peer in GRAPHS),
    ("one dispatch, commit and wait", "torch launch and synchronize"),
]


@fr.kernel
def axpy(out: fr.Out[fr.f32], a: fr.In[fr.f32], b: fr.In[fr.f32], s: fr.f32):
    i = fr.global_id()
    out[i] = a[i] + s * b[i]


@fr.kernel
def axmy(out: fr.Out[fr.f32], a: fr.In[fr.f32], b: fr.In[fr.f32], s: fr.f32):
    i = fr.global_id()
    out[i] = a[i] - s * -b[i]


@fr.kernel
def fused(out: fr.Out[fr.f32], a: fr.In[fr.f32], b: fr.In[fr.f32], s: fr.f32):
    i = fr.global_id()
    out[i] = fr.fma(s, b[i], a[i])


def with_ferrule(dev):
    x, y, b = map(dev.tensor, start())

    def record(turn, kernel=axpy, x=x, y=y, b=b):
        cb, (first, second) = dev.command_buffer(), scalars(turn)
        for _ in PAIRS:
            cb.dispatch(kernel, [y, x, b, first], 1024)
            cb.dispatch(kernel, [x, y, b, second], 1024)
        return cb

    kernels, rng = [axpy, axmy, fused], random.Random(0)
    orders = [[rng.choices(kernels, k=2) for _ in PAIRS] for _ in range(11)]

    def reshuffled(turn):
        cb, (first, second) = dev.command_buffer(), scalars(turn)
        for one, other in orders[turn % len(orders)]:
            cb.dispatch(one, [y, x, b, first], 1024)
            cb.dispatch(other, [x, y, b, second], 1024)
        cb.commit().wait()

    def round_trips(_):
        for _ in range(CHAIN):
            cb = dev.command_buffer()
            cb.dispatch(axpy, [x, x, b, 1.0], 1024)
            cb.commit().wait()

    rows, cb = dev.zeros((STREAMS, ELEMENTS), fr.f32), dev.command_buffer()
    for row in rows:
        for _ in range(CHAIN // STREAMS):
            cb.dispatch(axpy, [row, row, b, float(STREAMS)], 1024)
    tape, wide = record(0).capture(), cb.capture()

    yield "recording only", record, None
    yield "recorded, committed and finished", lambda turn: record(turn).commit().wait(), x.numpy
    yield "three kernels, reshuffled", reshuffled, x.numpy
    yield "tape", lambda _: tape.replay().wait(), x.numpy
    yield "tape of 8 independent chains", lambda _: wide.replay().wait(), rows.numpy
    yield "one dispatch, commit and wait", round_trips, x.numpy


def with_unwrap():
    import unwrap

    kernel, x, y, b, s = (unwrap.Handle() for _ in range(5))

    def run(_, kernel=kernel, x=x, y=y, b=b, s=s):
        sink = unwrap.Sink()
        for _ in PAIRS:
            sink.dispatch(kernel, [y, x, b, s], 1024)
            sink.dispatch(kernel, [x, y, b, s], 1024)

    yield UNWRAP, run, None


def time_in_turn(contestants, rounds):
    """Microseconds per kernel, by name and round. A contestant with a wrong result is dropped."""
    times = {name: [] for name, _, _ in contestants}
    for turn in range(rounds):
        for name, run, read in contestants:
            if name not in times:
                continue
            before = read and read()
            run(2 * turn)  # warm up: the previous contestant left caches cold and workers asleep
            begin = time.perf_counter()
            run(2 * turn + 1)
            times[name].append((time.perf_counter() - begin) / CHAIN * 1e6)
            if read and not (read() == before + 2 * CHAIN).all():
                failures.append(f"{name} gave a wrong result")
                del times[name]
    return {name: np.array(samples) for name, samples in times.items()}


def time_natively(dev, program, rounds=9):
    """For each C++ benchmark, its median µs per command and its ratio to the nanobind call."""
    compiler, samples = dev._compiled.compiler, defaultdict(list)
    with tempfile.NamedTemporaryFile() as image:
        Path(image.name).write_bytes(compiler.build(axpy.program).image)
        command = [program, dev.backend, image.name, compiler.describe(axpy.program).entry]
        command += ["--benchmark_format=json", "--benchmark_min_time=0.05"]
        for _ in range(rounds):
            floor = np.median(time_in_turn(list(with_unwrap()), 301)[UNWRAP])
            for row in json.loads(subprocess.check_output(command))["benchmarks"]:
                micros = 1e6 / row["items_per_second"]
                samples[row["name"].split("/iter")[0]].append((micros, micros / floor))
    return {name: np.median(rows, axis=0) for name, rows in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=101, choices=range(1, 1001), metavar="N")
    parser.add_argument("--native", type=Path, help="where `make bench` built benchmarks/native")
    args = parser.parse_args()

    dev = fr.Device(args.device)
    contestants = list(with_ferrule(dev))
    sys.path += [str(args.native)] if args.native else []
    for peer in with_unwrap, *PEERS[dev.backend]:
        with attempt(peer.__name__):
            try:
                contestants += peer()
            except ImportError as error:
                print(f"left out: {error}")
    times = time_in_turn(contestants, args.rounds)

    print(f"\n{dev.name}: median µs per kernel over {args.rounds} rounds")
    for name, samples in times.items():
        print(f"  {name:56}{np.median(samples):8.3f}")
    print("Median ratios of times, round by round. The highest for a row is against its best peer")
    for ours, peer in COMPARISONS:
        if ours in times and peer in times:
            print(f"  {np.median(times[ours] / times[peer]):5.2f}  {ours} / {peer}")
    if args.native:
        print("C++: host µs per command, and as a share of the nanobind call")
        for name, (micros, share) in time_natively(dev, args.native / "encode_benchmarks").items():
            print(f"  {name:40}{micros:8.4f}{share:8.2f}")
    finish()


if __name__ == "__main__":
    main()
