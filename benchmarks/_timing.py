"""Times ferrule against a peer, or against memory bandwidth, alternating between the two.

A peer is another library that does the same work. Its "forms" are the ways to configure it, of
which the fastest counts. A "timer" is a function that runs the work and returns the seconds taken.
"""

import contextlib
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import ferrule as fr

HAS_TORCH = find_spec("torch") is not None
# A form of a peer that takes this many times as long as the fastest form is left out of the rounds.
# On a shared host, noise alone can double a time.
CLEARLY_SLOWER = 2.5
READ = """
// gcc keeps a vector wider than the registers in memory, which would slow the read to a third.
#if defined(__AVX512F__)
#define LANES 8
#elif defined(__AVX2__)
#define LANES 4
#else
#define LANES 2
#endif
typedef long Longs __attribute__((vector_size(8 * LANES), aligned(8)));
void read_all(const long* data, long* out, long count, const FrGroup* group) {
  Longs sum = {0};
  for (long i = 0; i < count; i += LANES) sum += *(const Longs*)(data + group->id[0] * count + i);
  for (int lane = 0; lane < LANES; ++lane) out[group->id[0]] += sum[lane];
}
"""

failures = []


@contextlib.contextmanager
def attempt(name):
    """Prints an exception from the block and carries on. `finish` then exits with an error."""
    try:
        yield
    except Exception:
        failures.append(name)
        print(f"FAILED {name}\n{traceback.format_exc(limit=-3)[-1500:]}", flush=True)


def finish():
    sys.exit(f"failed: {'; '.join(failures)}" if failures else 0)


def forms_of_peer(makers):
    """Calls each of `makers`, and returns their timers by name, without those that raised."""
    forms = {}
    for name, make in makers.items():
        with attempt(name):
            forms[name] = make()
    return forms


def timed(dev, record, repeats):
    """A timer for one `record(cb, turn)`, averaged over a tape of `repeats` of them."""
    cb = dev.command_buffer()
    for turn in range(repeats):
        record(cb, turn)
    tape = cb.capture()

    def run():
        began = time.perf_counter()
        tape.replay().wait()
        return (time.perf_counter() - began) / repeats

    return run


def bandwidth(dev):
    """A test of memory bandwidth, as (name, timer for one pass, gigabytes moved in a pass)."""
    size = 1 << 28
    if dev.backend == "cuda" and HAS_TORCH:
        import torch

        source = torch.randint(256, (4 * size,), dtype=torch.uint8, device="cuda")
        target = torch.empty_like(source)

        def copy():  # not in a CUDA graph, where copies take a different path
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(8):
                target.copy_(source)
            torch.cuda.synchronize()
            return (time.perf_counter() - began) / 8

        return "copy", copy, 8 * size / 1e9
    data, groups = dev.tensor(np.arange(size // 8)), dev.limits.compute_units
    if dev.backend != "cpu":
        target = dev.empty(data.shape, data.dtype)
        return "copy", timed(dev, lambda cb, _: cb.copy(data, target), 8), 2 * size / 1e9
    signature = [fr.In[fr.i64], fr.InOut[fr.i64], fr.i64]
    kernel = fr.NativeKernel("read_all", signature, cpu=READ, workgroup_size=1, cost=1 << 20)
    share = data.size // groups // 8 * 8  # whole vectors of the widest LANES
    args = [data, dev.zeros(groups, fr.i64), share]
    return "read", timed(dev, lambda cb, _: cb.dispatch_groups(kernel, args, groups), 4), size / 1e9


class Outcome(NamedTuple):
    """Medians over the rounds. `best` and `ratio` are None if no form of the peer ran."""

    ours: float  # seconds
    forms: dict  # seconds, by the name of the form
    best: str | None
    ratio: float | None  # our speed over the best form's
    remarks: dict


def in_turn(ours, peers, rounds, remark=None):
    """Times `ours` and `peers` in turn, and returns an `Outcome`.

    `ours` is a timer, and `peers` maps the name of each form of one peer to its timer.
    `remark(seconds)` is called in each round, and returns more figures, as {format string: value}.
    """
    ours()
    trials = {}
    for peer, run in peers.items():
        with attempt(peer):
            trials[peer] = min(run(), run())
    fastest = min(trials.values(), default=0)  # noise can make a difference of two times negative
    close = [peer for peer in trials if trials[peer] <= max(fastest, CLEARLY_SLOWER * fastest)]
    mine, theirs, remarks = [], {peer: [] for peer in close}, []
    for _ in range(rounds):
        mine.append(ours())
        for peer in close:
            theirs[peer].append(peers[peer]())
        remarks.append(remark(mine[-1]) if remark else {})

    seconds = trials | {peer: statistics.median(times) for peer, times in theirs.items()}
    best, ratio = min(close, key=seconds.get, default=None), None
    if close:
        ratio = statistics.median(b / a for a, b in zip(mine, theirs[best], strict=True))
    figures = {words: statistics.median(each[words] for each in remarks) for words in remarks[0]}
    return Outcome(statistics.median(mine), seconds, best, ratio, figures)


def compare(name, unit, amount, ours, peers, rounds, remark=None):
    """Prints a row: `amount` per second for `ours` and for the fastest of `peers`, by `in_turn`."""
    mine, seconds, best, ratio, remarks = in_turn(ours, peers, rounds, remark)
    line = f"{name:44} {amount / mine:9.1f} {unit}"
    for words, figure in remarks.items():
        line += "   " + words.format(figure)
    if best is not None:
        line += f"   {best} {amount / seconds.pop(best):.1f}   ratio {ratio:.3f}"
    if seconds:
        others = (f"{peer} {amount / taken:.1f}" for peer, taken in seconds.items())
        line += f"   (slower: {'; '.join(others)})"
    print(line, flush=True)


def microseconds(seconds):
    """A remark for `compare`."""
    return {"{:.1f} µs": 1e6 * seconds}


def prepare_together(jobs, patience):
    """Prepares `jobs` side by side, each in a process, and then times them one after another.

    A job, given by name, is a generator function that yields once, when it is ready to be timed.
    Jobs that are not ready in `patience` seconds are paused while the rest are timed, and then get
    as long again. A job that overruns that, or whose timing takes as long, is ended and fails.
    """
    context, waiting = multiprocessing.get_context("spawn"), {}
    for name, job in jobs.items():
        pipe, far_end = context.Pipe()
        process = context.Process(target=_work, args=(job, far_end), name=name, daemon=True)
        process.start()
        far_end.close()
        waiting[process] = pipe
    for _ in range(2):
        deadline = time.monotonic() + patience
        for pipe in waiting.values():
            pipe.poll(max(deadline - time.monotonic(), 0))  # a dead process is ready too
        ready = {process: pipe for process, pipe in waiting.items() if pipe.poll()}
        waiting = {process: pipe for process, pipe in waiting.items() if process not in ready}
        for process in waiting:
            os.kill(process.pid, signal.SIGSTOP)
        try:
            for process, pipe in ready.items():
                with contextlib.suppress(ConnectionError):
                    pipe.send("go")
                _end(process, patience)
        finally:
            for process in waiting:
                os.kill(process.pid, signal.SIGCONT)
    for process in waiting:
        _end(process, 0)


def _end(process, seconds):
    process.join(seconds)
    if process.exitcode != 0:
        failures.append(process.name + (" (too slow)" if process.is_alive() else ""))
        process.kill()
        process.join()


def _work(job, pipe):
    for _ in job():
        pipe.send("ready")
        pipe.recv()
    finish()
