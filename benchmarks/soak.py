"""A million submissions from eight threads on one device, with every result checked.

Each submission folds its number into its thread's running hash and logs the result, so one that is
lost, repeated or out of order shows. Time and memory are printed by tenths, and should stay flat.
"""

import argparse
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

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


def resident_megabytes():
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--submissions", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=8)
    args = parser.parse_args()

    dev = fr.Device(args.device)
    dev.pipeline(fold)
    each = max(args.submissions // (10 * args.threads), 1)
    print(f"{dev.name}\nsubmissions   µs each   resident MiB")
    with ThreadPoolExecutor(args.threads) as pool:
        for _ in range(10):
            before, begin = dev.stats().submissions, time.perf_counter()
            list(pool.map(lambda seed: submit(dev, each, seed), range(args.threads)))
            seconds, total = time.perf_counter() - begin, dev.stats().submissions
            print(
                f"{total:11} {seconds / (total - before) * 1e6:9.2f} {resident_megabytes():14.1f}"
            )


if __name__ == "__main__":
    main()
