"""Small kernels and helpers that the runtime's tests share."""

import ctypes
import os
import re
import resource
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import ferrule as fr


@fr.kernel
def saxpy(x: fr.In[fr.f32], y: fr.InOut[fr.f32], a: fr.f32):
    i = fr.global_id()
    y[i] = a * x[i] + y[i]


@fr.kernel
def affine(out: fr.Out[fr.u32], x: fr.In[fr.u32], k: fr.u32):
    """Steps with different `k` do not commute, so a wrong order shows."""
    i = fr.global_id()
    out[i] = x[i] * 3 + k


@fr.kernel
def bump(x: fr.InOut[fr.u32]):
    x[fr.global_id()] += 1


@fr.kernel
def store(out: fr.Out[fr.u32], value: fr.u32):
    out[fr.global_id()] = value


@fr.kernel
def visit(counts: fr.InOut[fr.u32, 3]):
    counts[fr.global_id(2), fr.global_id(1), fr.global_id(0)] += 1


@fr.kernel
def slow_sum(total: fr.Out[fr.u32], x: fr.In[fr.u32], rounds: fr.i32):
    """Idles for `rounds` before it reads `x`. A xorshift never reaches 0 from 1."""
    state = fr.u32(1)
    for _ in range(rounds):
        state ^= state << 13
        state ^= state >> 17
        state ^= state << 5
    result = fr.u32(0)
    for i in range(len(x)):
        if state != 0:
            result += x[i]
    total[0] = result


@fr.kernel(workgroup_size=32)
def reverse_tile(x: fr.InOut[fr.u32]):
    tile = fr.shared(fr.u32)
    tile[fr.local_id()] = x[fr.global_id()]
    fr.barrier()
    x[fr.global_id()] = tile[31 - fr.local_id()]


@fr.kernel(index=fr.i64)
def mark_thread(count: fr.InOut[fr.u32], thread: fr.i64):
    if fr.global_id() == thread:
        count[0] += 1


def _last_column(x: fr.In[fr.u8, 2], out: fr.Out[fr.u32]):
    out[fr.global_id()] = x[fr.global_id(), x.shape[1] - 1]


last_column, last_column_wide = fr.kernel(_last_column), fr.kernel(index=fr.i64)(_last_column)


def u32(dev, values):
    return dev.tensor(np.asarray(values, np.uint32))


def is_classic_metal(dev):
    return dev.name.endswith("classic Metal")


def values(tensor):
    return tensor.numpy().tolist()


def run(dev, kernel, args, threads):
    cb = dev.command_buffer()
    cb.dispatch(kernel, args, threads)
    return cb.commit()


def capture(dev, kernel, args, threads):
    cb = dev.command_buffer()
    cb.dispatch(kernel, args, threads)
    return cb.capture()


def hold(dev):
    """Holds all later work until the returned function is called."""
    event = dev.event()
    with dev.command_buffer() as cb:
        cb.wait_event(event, 1)
    return lambda: event.signal(1)


def out_of_bounds(dev):
    """An open command buffer that will fail with a KernelError."""
    cb = dev.command_buffer()
    cb.dispatch(bump, [dev.zeros(4, fr.u32)], 5)
    return cb


def rounds_for(dev, seconds):
    """How many rounds keep `slow_sum` busy for about that long."""
    x, rounds, times = dev.zeros(2, fr.u32), 2_000_000, []
    for _ in range(3):
        start = time.perf_counter()
        run(dev, slow_sum, [x[:1], x[1:], rounds], 1).wait()
        times.append(time.perf_counter() - start)
    return min(int(rounds * seconds / min(times)), 2**31 - 1)


_PRELUDE = """\
import gc, os, signal, sys, threading, time
import numpy as np
import pytest
import ferrule as fr
from common import *
"""
# Apple's validation layers announce themselves on stderr. Their complaints are other lines.
_VALIDATION_BANNER = re.compile(r"^.*\] Metal (API|GPU) Validation Enabled\n", re.MULTILINE)


def child(backend, source, *, timeout=120, **environment):
    """Runs `source` in a new interpreter, where a hang or a crash fails only this test."""
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parent)]
    result = subprocess.run(
        [sys.executable, "-c", _PRELUDE + textwrap.dedent(source)],
        env=os.environ
        | {"FERRULE_DEVICE": backend, "PYTHONPATH": os.pathsep.join(paths)}
        | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    result.stderr = _VALIDATION_BANNER.sub("", result.stderr)
    return result


def passes(backend, source, **options):
    result = child(backend, source, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def peak_bytes():
    """This process's own peak. On Linux, a child's ru_maxrss starts at its parent's."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def resident_bytes():
    if sys.platform == "darwin":
        # There the resident size counts pages that were given back, and omits compressed ones.
        usage = (ctypes.c_uint64 * 12)()  # rusage_info_v0
        assert ctypes.CDLL(None).proc_pid_rusage(os.getpid(), 0, usage) == 0
        return usage[9]  # ri_phys_footprint
    kilobytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
    return int(kilobytes) << 10
