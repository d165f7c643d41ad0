"""The compile cache as devices and processes meet it."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import ferrule as fr
from ferrule._compile import cache

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FERRULE_DEVICE", backend)
    return tmp_path / "cache"


def negate_and_square():
    """Runs two kernels of one name on a new device, and gives how many it compiled."""

    @fr.kernel
    def k(x: fr.InOut[fr.f32]):
        x[0] = -x[0]

    negate = k

    @fr.kernel
    def k(x: fr.InOut[fr.f32]):
        x[0] = x[0] * x[0]

    with fr.Device() as dev:
        x = dev.tensor(np.array([3, 3], np.float32))
        with dev.command_buffer() as cb:
            cb.dispatch(negate, [x[:1]], 1)
            cb.dispatch(k, [x[1:]], 1)
        assert x.numpy().tolist() == [-3, 9]
        return dev.stats().compiles


def test_one_name_two_kernels_cold_warm_and_swapped(root):
    assert [negate_and_square(), negate_and_square()] == [2, 0]
    first, second = root.glob("*.kernel")
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert [negate_and_square(), negate_and_square()] == [2, 0]


def test_a_directory_that_cannot_be_written(root, monkeypatch):
    def refuse_to_create(path, flags, *rest, real=os.open, **options):
        if flags & os.O_CREAT and str(path).startswith(str(root)):  # permissions do not stop root
            raise PermissionError(path)
        return real(path, flags, *rest, **options)

    negate_and_square()
    next(root.glob("*.kernel")).unlink()
    monkeypatch.setattr(os, "open", refuse_to_create)
    assert [negate_and_square(), negate_and_square()] == [1, 1]


def test_a_changing_scalar_compiles_once(dev):
    @fr.kernel
    def add(total: fr.InOut[fr.i64], position: fr.i32):
        total[0] += position

    total = dev.zeros(1, fr.i64)
    with dev.command_buffer() as cb:
        for position in range(1000):
            cb.dispatch(add, [total, position], 1)
    assert (total.numpy()[0], dev.stats().compiles) == (sum(range(1000)), 1)


WORKER = """
import sys
import ferrule as fr

with fr.Device() as dev:
    for value in map(int, sys.argv[1:]):
        @fr.kernel
        def put(out: fr.Out[fr.i32]):
            out[0] = value

        out = dev.zeros(1, fr.i32)
        with dev.command_buffer() as cb:
            cb.dispatch(put, [out], 1)
        assert out.numpy()[0] == value
    print(dev.stats().compiles)
"""


def start(values, hash_seed):
    return subprocess.Popen(
        [sys.executable, "-c", WORKER, *map(str, values)],
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed), "FERRULE_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )


def compiles(worker):
    printed = worker.communicate(timeout=300)[0]
    assert worker.returncode == 0
    return int(printed)


def test_a_second_process_compiles_nothing_until_the_cache_is_cleared(root):
    assert [compiles(start([1, 2], hash_seed)) for hash_seed in (1, 2)] == [2, 0]
    printed = subprocess.check_output(
        [sys.executable, "-m", "ferrule", "cache", "--clear"], text=True
    )
    assert printed.startswith(f"{root}: removed 2 kernels") and not list(root.iterdir())


def test_sixteen_processes_race_while_one_clears():
    workers = [start(np.roll(range(8), n), n) for n in range(16)]
    deadline = time.monotonic() + 300
    while any(worker.poll() is None for worker in workers) and time.monotonic() < deadline:
        cache.trim(0)
        time.sleep(0.5)
    assert sum(map(compiles, workers)) >= 8
