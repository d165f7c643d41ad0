"""How the CPU's threads share a dispatch."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops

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


@pytest.mark.slow
def test_attention_splits_the_keys_of_live_and_lone_rows(monkeypatch):
    """Seven threads take seven splits, of which a short row uses fewer."""
    monkeypatch.setenv("FERRULE_THREADS", "7")
    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    sequences, positions = np.int32([0, 1, 1, 2, 3, 0]), np.int32([950, 7, 8, 300, 0, 5])
    with fr.Device("cpu", debug=False) as dev:
        paged, q = ref.Paged(dev, [951, 9, 301, 1], 12, 80), ref.normal(dev, (6, 6, 24))
        tables = {"page_table": paged.table, "sequence": dev.tensor(sequences)}

        def op(cb, out):
            ops.attention(cb, q, *paged.kv, out, dev.tensor(positions), **tables, rows=5)

        with dev.profile() as profile:
            got = ref.result(dev, op, q.shape)
        assert "merge_splits" in [timing.name for timing in profile.timings]
        ref.assert_close(got[:5], paged.attention(q, sequences, positions)[:5])
        assert (got[5] == ref.SENTINEL).all()
