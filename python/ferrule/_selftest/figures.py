"""Rough speeds, by the host's clock. Each result is checked, so the work was really done."""

import time
from collections.abc import Callable

import numpy as np

import ferrule as fr
from ferrule import ops
from ferrule._selftest.check import Check, expect

_CHAIN = 1000  # dispatches, each of which depends on the one before
_ENOUGH_SECONDS = 0.02  # a problem grows until it takes this long, or reaches its limit


@fr.kernel
def _add_one(x: fr.In[fr.u32], y: fr.Out[fr.u32]) -> None:
    i = fr.global_id()
    y[i] = x[i] + 1


def _best(work: Callable[[], object], rounds: int = 5) -> float:
    """The shortest time of `work`, in seconds. That leaves out the first round, which compiles."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _timed(dev: fr.Device, record: Callable[[fr.CommandBuffer], object]) -> float:
    """The shortest time to replay a tape of the work that `record` records."""
    cb = dev.command_buffer()
    record(cb)
    tape = cb.capture()
    return _best(lambda: tape.replay().wait())


def _grown(measure: Callable[[int], float], size: int, limit: int) -> tuple[int, float]:
    """Doubles `size` until `measure(size)` is long enough to trust. Returns the size and time."""
    while (seconds := measure(size)) < _ENOUGH_SECONDS and size < limit:
        size *= 2
    return size, seconds


def dispatch(dev: fr.Device) -> str:
    x = dev.zeros(32, fr.u32)

    def chain(cb: fr.CommandBuffer, count: int) -> fr.CommandBuffer:
        for _ in range(count):
            cb.dispatch(_add_one, [x, x], 32)
        return cb

    alone = _best(lambda: chain(dev.command_buffer(), 1).commit().wait(), 50)
    fresh = _best(lambda: chain(dev.command_buffer(), _CHAIN).commit().wait()) / _CHAIN
    replayed = _timed(dev, lambda cb: chain(cb, _CHAIN)) / _CHAIN
    expect(x, 50 + 10 * _CHAIN)  # 50 single dispatches, 5 recorded chains and 5 replayed ones
    return (
        f"{alone * 1e6:.3g} us with its own wait; in a chain of {_CHAIN}, "
        f"{fresh * 1e6:.3g} us recorded afresh and {replayed * 1e6:.3g} us from a tape"
    )


def indirect(dev: fr.Device) -> str:
    """In a Metal ICB every command above the first level has a barrier, even within one level."""
    levels, width = 16, 16
    rows = list(dev.zeros((width, 1024), fr.u32)) * levels
    icb = dev.indirect_command_buffer(len(rows))
    for index, row in enumerate(rows):
        icb.set(index, _add_one, [row, row], 4, 256)

    def execute() -> None:
        with dev.binder() as b:
            b.execute_icb(icb, 0, len(rows))
        dev.synchronize()

    def record(cb: fr.CommandBuffer) -> None:
        for row in rows:
            cb.dispatch(_add_one, [row, row], row.size)

    executed, replayed = _best(execute), _timed(dev, record)
    expect(rows[0], 10 * levels)
    return (
        f"{levels} levels of {width} dispatches take {executed * 1e6:.0f} us from an ICB, "
        f"and {replayed * 1e6:.0f} us from a tape"
    )


def bandwidth(dev: fr.Device) -> str:
    def measure(count: int) -> float:
        x, y = dev.zeros(count, fr.u32), dev.zeros(count, fr.u32)
        seconds = _timed(dev, lambda cb: cb.dispatch(_add_one, [x, y], count))
        expect(y, 1)
        return seconds

    count, seconds = _grown(measure, 1 << 18, 1 << 26)
    return f"{8 * count / seconds / 1e9:.3g} GB/s read and written, over {count >> 17} MiB"


def _product(dev: fr.Device, rows: int, size: int) -> float:
    """Times a matmul of `rows` rows of ones by `size` x `size` INT8 weights, which are all 1."""
    codes, scales = dev.empty((size, size), fr.i8), dev.empty((size, size // 32), fr.f16)
    x, out = dev.tensor(np.ones((rows, size), np.float32)), dev.zeros((rows, size), fr.f32)
    with dev.command_buffer() as cb:
        cb.fill(codes, 1)
        cb.fill(scales, 1)
    w = fr.QuantTensor(fr.QuantDType.INT8, codes, scales)
    seconds = _timed(dev, lambda cb: ops.matmul(cb, x, w, out))
    expect(out, size)
    return seconds


def int8_decode(dev: fr.Device) -> str:
    size, seconds = _grown(lambda size: _product(dev, 1, size), 512, 16384)
    return f"{size * size * 34 / 32 / seconds / 1e9:.3g} GB/s of weights, {size} x {size}"


def int8_prefill(dev: fr.Device) -> str:
    size, seconds = _grown(lambda size: _product(dev, size, size), 128, 4096)
    return f"{2 * size**3 / seconds / 1e9:,.1f} GFLOP/s, {size} x {size} x {size}"


CHECKS: list[Check] = [dispatch, indirect, bandwidth, int8_decode, int8_prefill]
