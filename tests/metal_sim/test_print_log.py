"""The print log on Metal: what it costs in calls, and its counter of two 32-bit halves."""

import numpy as np

import ferrule as fr
from ferrule._compile.sources import kernel_source
from programs.running import run

FAULT_WORDS, CAPACITY = 7, 1 << 17


def test_the_count_of_dropped_prints_carries_into_its_high_half(dev):
    source = kernel_source("metal/abi.h") + (
        "kernel void k(constant FrBlock<8>& block [[buffer(0)]], device u64* report [[buffer(1)]])"
        "{ fr_print(block, 0u, 1u); }"
    )
    kernel = fr.NativeKernel("k", [fr.In[fr.u64], fr.InOut[fr.u64]], metal=source, workgroup_size=5)
    report = dev.tensor(np.array([0] * FAULT_WORDS + [CAPACITY, 2**32 - 2], np.uint64))
    block = np.array([0, 0, report.gpu_address] + [0] * 7, np.uint64)
    used, dropped = run(dev, kernel, block, report, groups=1)[FAULT_WORDS:]
    assert (used, dropped) == (CAPACITY, 2**32 + 3)


def test_only_a_submission_that_prints_collects_the_log(dev, sim, capsys):
    @fr.kernel
    def quiet(x: fr.Out[fr.i32]):
        x[0] = 1

    @fr.kernel
    def loud(x: fr.Out[fr.i32]):
        print("hello")
        x[0] = 1

    x = dev.zeros(1, fr.i32)
    for kernel, dispatches, barriers in (quiet, 1, 0), (loud, 2, 2), (quiet, 1, 0):
        sim.restart("dispatches", "encoder_barriers")
        run(dev, kernel, x)
        assert (sim["dispatches"], sim["encoder_barriers"]) == (dispatches, barriers)
    assert capsys.readouterr().out == "hello\n"
