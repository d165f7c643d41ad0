"""Long runs on one device. Time and memory are printed after each tenth, and should stay flat.

First come a million submissions from eight threads, and then two million dispatches with inline
constants, committed without waiting. Each dispatch folds its number into a running hash that is
checked, so a dispatch that is lost, repeated or out of order is detected.
"""

import argparse
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np

import ferrule as fr

ROUND = 500


@fr.kernel
def fold(state: fr.InOut[fr.u32], log: fr.Out[fr.u32], number: fr.In[fr.u32], at: fr.i32):
    state[0] = state[0] * 31 + number[0]
    log[at] = state[0]


def submit(dev, count, seed):
    """Mixes one-shot command buffers, Binder scopes, callbacks, staged writes and replays."""
    state, number, expected = dev.zeros(1, fr.u32), dev.zeros(1, fr.u32), 0
    for first in range(seed, seed + count, ROUND):
        log, cb, wanted, outcomes = dev.empty(ROUND, fr.u32), dev.command_buffer(), [], []
        cb.dispatch(fold, [state, log, number, fr.Param("at")], 1)
        tape = cb.capture()
        for at in range(ROUND):
            value = first + at
            if at % 4 == 0:
                number.write([value])
                tape.replay(at=at)
            elif at % 4 == 1:
                with dev.binder() as b:
                    b.set_pipeline(fold)
                    b.bind_tensor(state, 0)
                    b.bind_tensor(log, 1)
                    b.bind_u32(value, 2)
                    b.bind_i32(at, 3)
                    b.dispatch_1d(1)
            else:
                cb = dev.command_buffer()
                cb.dispatch(fold, [state, log, value.to_bytes(4, "little"), at], 1)
                last = cb.commit_then(outcomes.append) if at % 20 == 19 else cb.commit()
            expected = (expected * 31 + value) % 2**32
            wanted.append(expected)
        last.wait()
        np.testing.assert_array_equal(log.numpy(), wanted)
        np.testing.assert_equal(outcomes, [None] * (ROUND // 20))


def report(total, count, begin):
    micros = (time.perf_counter() - begin) / count * 1e6
    kilobytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))
    print(f"{total:11} {micros:9.2f} {kilobytes / 1024:14.1f}")


def soak(dev, submissions, threads):
    each = max(submissions // (10 * threads), 1)
    print("submissions   µs each   resident MiB")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            before, begin = dev.stats().submissions, time.perf_counter()
            list(pool.map(lambda seed: submit(dev, each, seed), range(threads)))
            report(dev.stats().submissions, dev.stats().submissions - before, begin)


def flood(dev, dispatches):
    """Commits a thousand dispatches at a time, and waits only at the end."""
    state, log, each = (
        dev.zeros(1, fr.u32),
        dev.zeros(1, fr.u32),
        max(dispatches // 10_000, 1) * 1000,
    )
    print(" dispatches   µs each   resident MiB")
    for tenth in range(0, 10 * each, each):
        begin = time.perf_counter()
        for first in range(tenth, tenth + each, 1000):
            with dev.command_buffer() as cb:
                for value in range(first, first + 1000):
                    cb.dispatch(fold, [state, log, value.to_bytes(4, "little"), 0], 1)
        report(tenth + each, each, begin)
    expected = reduce(lambda total, value: (total * 31 + value) % 2**32, range(10 * each))
    np.testing.assert_equal(state.numpy(), [expected])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--submissions", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--dispatches", type=int, default=2_000_000)
    args = parser.parse_args()

    dev = fr.Device(args.device)
    dev.pipeline(fold)
    print(dev.name)
    soak(dev, args.submissions, args.threads)
    flood(dev, args.dispatches)


if __name__ == "__main__":
    main()
