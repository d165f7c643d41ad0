"""Ten thousand requests from several threads to a small seeded model, none lost or mixed up.

Prompts and answers have mixed lengths and options, many prompts begin alike, and the cache is too
small for a full batch, so that requests wait and pages are evicted. Some requests are cancelled,
and some are bad. Each answer is compared with the one that its request got alone. Time and memory
are printed after each tenth. A wrong answer, a hang, a page left in use or growth fails the run.
"""

import argparse
import faulthandler
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _models import SHAPES, write_seeded
from ferrule import llm

VOCABULARY = SHAPES["tiny"]["vocab_size"]
CACHE_BYTES = 4 << 20
IN_FLIGHT = 12  # requests of each thread
MOST_GROWTH = 0.05  # of the memory after the first tenth
HANG_SECONDS = 300
# "fast" rounds differently in a batch, which may change a token that is this close to the best.
CLOSE_CALL = 0.1
BAD = [
    ([], {}),
    ([VOCABULARY], {}),
    ([1, -1], {}),
    ([1.5], {}),
    ([1] * 9000, {}),
    ([1], {"max_tokens": 0}),
    ([1], {"max_tokens": 10**9}),
    ([1], {"temperature": float("nan")}),
    ([1], {"top_p": 2}),
    ([1], {"colour": "blue"}),
]


def draw_requests(count, greedy):
    """(prompt, options) pairs. A third of the prompts start with part of an earlier one."""
    rng, requests = random.Random(0), []
    for seed in range(count):
        start = rng.choice(requests)[0][: rng.randrange(400)] if seed % 3 == 2 else []
        prompt = start + rng.choices(range(VOCABULARY), k=int(1200 ** rng.random()))
        options = {"max_tokens": int(120 ** rng.random())}
        if not greedy and rng.random() < 0.3:
            options |= {"temperature": 0.8, "seed": seed, "top_k": rng.choice([0, 20])}
        if not greedy and rng.random() < 0.2:
            options["repetition_penalty"] = 1.3
        requests.append((prompt, options))
    return requests


def judge(model, prompt, done, alone, may_round):
    """The outcome of an answer, of which `alone` is the whole as it was made alone."""
    ids, is_cancelled = done.ids, done.finish_reason == "cancelled"
    if done.prompt_ids != prompt or not (is_cancelled or len(ids) == len(alone)):
        return "WRONG"
    if ids == alone[: len(ids)]:
        return "cancelled" if is_cancelled else "identical"
    logits = model.logits(prompt + ids[:-1])[len(prompt) - 1 :]
    is_close = (logits.max(1) - logits[range(len(ids)), ids]).max() < CLOSE_CALL
    return "close calls" if may_round and is_close else "WRONG"


def client(model, cases, count, seed, may_round):
    """Makes `count` requests, a few at a time, and returns a count of their outcomes."""
    rng, outcomes, pending = random.Random(seed), Counter(), deque()

    def settle():
        stream, prompt, alone, was_closed = pending.popleft()
        done = stream.result()
        is_lost = done.finish_reason == "cancelled" and not was_closed
        outcomes["WRONG" if is_lost else judge(model, prompt, done, alone, may_round)] += 1

    for _ in range(count):
        if rng.random() < 0.05:
            prompt, options = rng.choice(BAD)
            try:
                model.stream(prompt, **options)
                outcomes["WRONG"] += 1
            except (ValueError, TypeError):
                outcomes["refused"] += 1
            continue
        (prompt, options), alone = rng.choice(cases)
        pending.append([model.stream(prompt, **options), prompt, alone, False])
        # The victim may be waiting, in its prefill, decoding or done.
        fate, victim = rng.random(), rng.randrange(len(pending))
        if fate < 0.15:
            pending[victim][0].close()
            pending[victim][-1] = True
        elif fate < 0.2:
            del pending[victim]
            outcomes["dropped"] += 1
        if len(pending) >= IN_FLIGHT:
            settle()
    while pending:
        settle()
    return outcomes


def resident_bytes():
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def soak(model, cases, args):
    """Returns what went wrong, as a list of sentences."""
    each, may_round = max(args.requests // (10 * args.threads), 1), args.precision == "fast"
    outcomes, memory = Counter(), []
    print("requests   ms each   resident MiB   device MiB")
    with ThreadPoolExecutor(args.threads) as pool:
        for tenth in range(10):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            began, seeds = time.perf_counter(), range(tenth, 10 * args.threads, 10)
            for found in pool.map(lambda seed: client(model, cases, each, seed, may_round), seeds):
                outcomes += found
            millis = 1000 * (time.perf_counter() - began) / (each * args.threads)
            memory.append((resident_bytes(), model.device.stats().bytes_in_use))
            host, device = (size / 2**20 for size in memory[-1])
            print(f"{outcomes.total():8} {millis:9.2f} {host:14.1f} {device:12.1f}", flush=True)
    while (stats := model.stats()).running or stats.waiting:  # dropped streams are not waited for
        time.sleep(0.01)
    faulthandler.cancel_dump_traceback_later()
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))

    growth = max(last / first - 1 for first, last in zip(memory[0], memory[-1], strict=True))
    faults = {
        f"{outcomes['WRONG']} answers were wrong": outcomes["WRONG"],
        "requests were lost": outcomes.total() != 10 * each * args.threads,
        f"{model.stats().bytes_in_use} bytes of pages are still in use": model.stats().bytes_in_use,
        f"memory grew by {growth:.0%}": growth > MOST_GROWTH,
    }
    return [fault for fault, happened in faults.items() if happened]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument(
        "--precision",
        choices=["exact", "fast"],
        default="exact",
        help="with fast, requests are greedy, so that a changed token can be judged by its logit",
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = write_seeded("tiny", Path(scratch, "model"))
        settings = {"device": args.device, "precision": args.precision, "cache_bytes": CACHE_BYTES}
        requests = draw_requests(max(args.requests // 10, 1), greedy=args.precision == "fast")
        with llm.load(folder, **settings) as model:
            print(model.device.name)
            answers = [model.generate(prompt, **options).ids for prompt, options in requests]
        with llm.load(folder, **settings) as model:
            faults = soak(model, list(zip(requests, answers, strict=True)), args)
    sys.exit("; ".join(faults) or 0)


if __name__ == "__main__":
    main()
