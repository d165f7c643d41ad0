"""Times recorded work in turn with a peer, or with the memory's bandwidth."""

import statistics
import time
from importlib.util import find_spec

import numpy as np

import ferrule as fr

HAS_TORCH = find_spec("torch") is not None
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


def bandwidth(dev):
    """Its name, a function that gives the seconds for one pass, and the gigabytes of a pass."""
    size = 1 << 28
    if dev.backend == "cuda" and HAS_TORCH:
        import torch

        source = torch.randint(256, (4 * size,), dtype=torch.uint8, device="cuda")
        target = torch.empty_like(source)
        return "copy", timed_in_torch(lambda: target.copy_(source), 8), 8 * size / 1e9
    data, groups = dev.tensor(np.arange(size // 8)), dev.limits.compute_units
    if dev.backend != "cpu":
        target = dev.empty(data.shape, data.dtype)
        return "copy", timed(dev, lambda cb: cb.copy(data, target), 8), 2 * size / 1e9
    signature = [fr.In[fr.i64], fr.InOut[fr.i64], fr.i64]
    kernel = fr.NativeKernel("read_all", signature, cpu=READ, workgroup_size=1, cost=1 << 20)
    share = data.size // groups // 8 * 8  # whole vectors of the widest LANES
    args = [data, dev.zeros(groups, fr.i64), share]
    return ("read", timed(dev, lambda cb: cb.dispatch_groups(kernel, args, groups), 4), size / 1e9)


def compare(name, unit, ours, amount, peer_name, peer, peer_amount, rounds):
    ours(), peer()
    rates = [(amount / ours(), peer_amount / peer()) for _ in range(rounds)]
    mine, theirs = map(statistics.median, zip(*rates, strict=True))
    ratio = statistics.median(a / b for a, b in rates)
    print(
        f"{name:36} {mine:7.1f} {unit}   {peer_name} {theirs:.1f}   ratio {ratio:.2f}", flush=True
    )
