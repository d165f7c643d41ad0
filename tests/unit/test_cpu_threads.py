"""How the CPU's threads share a dispatch."""

import numpy as np
import pytest

import ferrule as fr

COUNT = """
void count(int* runs, const FrGroup* group) {
  __atomic_fetch_add(runs + group->id[0], 1, __ATOMIC_RELAXED);
}
"""

# The first workgroup waits for the second, but not for ever.
MEET = """
#include <time.h>
void meet(int* flags, const FrGroup* group) {
  if (group->id[0] == 1) __atomic_store_n(flags + 1, 1, __ATOMIC_RELAXED);
  for (const time_t start = time(0); group->id[0] == 0 && !flags[0] && time(0) < start + 10;) {
    flags[0] = __atomic_load_n(flags + 1, __ATOMIC_RELAXED);
  }
}
"""


def kernel(name, source, cost):
    return fr.NativeKernel(name, [fr.InOut[fr.i32]], cpu=source, workgroup_size=1, cost=cost)


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("cost", [3, 1 << 16])
def test_each_workgroup_runs_once(monkeypatch, threads, cost):
    monkeypatch.setenv("FERRULE_THREADS", str(threads))
    sizes, count = [2, 3, 6, 7, 8, 57, 1000, 30011] * 40, kernel("count", COUNT, cost)
    with fr.Device("cpu", debug=False) as dev:
        runs = dev.zeros(max(sizes) + 1, fr.i32)
        with dev.command_buffer() as cb:
            for size in sizes:
                cb.dispatch_groups(count, [runs], size)
        assert (runs.numpy() == (np.arange(runs.size)[:, None] < sizes).sum(1)).all()


def test_a_busy_threads_share_goes_to_the_others(monkeypatch):
    monkeypatch.setenv("FERRULE_THREADS", "2")
    with fr.Device("cpu", debug=False) as dev:
        flags = dev.zeros(2, fr.i32)
        with dev.command_buffer() as cb:
            cb.dispatch_groups(kernel("meet", MEET, 1 << 16), [flags], 16)
        assert flags.tolist() == [1, 1]
