"""What a thread holds is its own, and outlasts a barrier, however large it is."""

import math
import sys

import numpy as np
import pytest

import ferrule as fr
from common import passes
from programs.running import run


def summing(group, count):
    @fr.kernel(workgroup_size=group)
    def kernel(n: fr.i32, out: fr.Out[fr.i32]):
        thread = fr.local_id(0) + group[0] * (fr.local_id(1) + group[1] * fr.local_id(2))
        thread += fr.group_id() * group[0] * group[1] * group[2]
        mine, total = fr.local(fr.i32, count), 0
        for j in range(n):
            mine[j] = thread + j
        for _ in range(2):
            fr.barrier()
            for j in range(n):
                mine[j] += 1
        for j in range(n):
            total += mine[j]
        out[thread] = total

    return kernel


@pytest.mark.parametrize(
    ("group", "count"),
    [
        *(((x, y, z), 8) for x, y, z in [(33, 1, 1), (256, 1, 1), (16, 16, 1), (8, 3, 5)]),
        ((1024, 1, 1), 4096),  # 16 MiB for a group, which no worker's stack holds
    ],
)
def test_a_local_array_outlasts_barriers(dev, group, count):
    threads = 2 * math.prod(group)
    got = run(dev, summing(group, count), count, np.zeros(threads, np.int32), groups=2)
    assert got.tolist() == [count * (t + 2) + sum(range(count)) for t in range(threads)]


@pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux counts mappings against RLIMIT_DATA"
)
def test_no_memory_for_a_groups_state_is_an_error():
    source = """
        import re, resource
        from conformance.test_thread_state import summing

        dev, kernel = fr.Device(), summing((1024, 1, 1), 4096)
        out = dev.zeros(1024, fr.i32)
        tape = capture(dev, kernel, [1, out], 1024)
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (8 << 20), limits[1]))
        try:
            tape.replay().wait()
        except fr.OutOfMemoryError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        tape.replay().wait()
        assert values(out) == list(range(2, 1026))
    """
    assert "refused 16777216 bytes for a workgroup" in passes("cpu", source)


@pytest.mark.parametrize("count", [32, 33, 100, 257])
def test_a_local_array_means_the_same_however_it_is_unrolled(dev, count):
    @fr.kernel(workgroup_size=64)
    def kernel(n: fr.i32, out: fr.Out[fr.i32]):
        mine, total = fr.local(fr.i32, count), 0
        for j in range(count):
            mine[j] = fr.global_id() * j
        fr.barrier()
        for j in range(count):
            if j == n:
                break
            total += mine[count - 1 - j]
        out[fr.global_id()] = total

    got = run(dev, kernel, 30, np.zeros(128, np.int32), groups=2)
    assert got.tolist() == [thread * sum(range(count - 30, count)) for thread in range(128)]
