"""Times recorded work in turn with a peer."""

import statistics
import time


def timed(dev, record, repeats):
    """A function that gives the seconds for one `record(cb)`."""
    cb = dev.command_buffer()
    for _ in range(repeats):
        record(cb)
    tape = cb.capture()

    def run():
        began = time.perf_counter()
        tape.replay().wait()
        return (time.perf_counter() - began) / repeats

    return run


def timed_in_torch(work, repeats):
    import torch

    def run():
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / repeats

    return run


def compare(name, unit, ours, amount, peer_name, peer, peer_amount, rounds):
    ours(), peer()
    rates = [(amount / ours(), peer_amount / peer()) for _ in range(rounds)]
    mine, theirs = map(statistics.median, zip(*rates, strict=True))
    ratio = statistics.median(a / b for a, b in rates)
    print(
        f"{name:36} {mine:7.1f} {unit}   {peer_name} {theirs:.1f}   ratio {ratio:.2f}", flush=True
    )
