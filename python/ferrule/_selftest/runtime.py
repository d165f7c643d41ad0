"""Checks of memory, ordering, replay and completion."""

import threading
from typing import Any

import numpy as np

import ferrule as fr
from ferrule._dtypes import ALL
from ferrule._selftest.check import Check, expect, expect_error

COUNT = 4099


@fr.kernel
def mix(x: fr.In[fr.u32], y: fr.InOut[fr.u32], salt: fr.u32) -> None:
    i = fr.global_id()
    y[i] = y[i] * 31 + x[len(x) - 1 - i] + salt


class Pair:
    """Two tensors that `mix` updates from each other in turn, and their expected values in NumPy.

    Swapping any two steps changes the result, so a missing barrier or a wrong order shows.
    """

    def __init__(self, dev: fr.Device) -> None:
        self.wanted = np.arange(2 * COUNT, dtype=np.uint32).reshape(2, COUNT)
        self.both = dev.tensor(self.wanted)

    def args(self, step: int, salt: Any = None) -> list[Any]:
        """The arguments of `mix` for one step. The two tensors swap roles at every step."""
        return [self.both[step % 2], self.both[1 - step % 2], step if salt is None else salt]

    def model(self, step: int, salt: int | None = None) -> None:
        """Applies one step to the expected values."""
        x, y = self.wanted[step % 2], self.wanted[1 - step % 2]
        y[:] = y * 31 + x[::-1] + (step if salt is None else salt)

    def record(self, cb: fr.CommandBuffer, steps: range) -> None:
        for step in steps:
            cb.dispatch(mix, self.args(step), COUNT)
            self.model(step)

    def check(self) -> None:
        expect(self.both, self.wanted)


def tensors(dev: fr.Device) -> None:
    for dtype in ALL:
        values = (np.arange(60) % 7).astype(dtype.dtype).reshape(6, 10)
        t = dev.tensor(values)
        t[2].write(values[5])
        values[2] = values[5]
        expect(t[1:], values[1:])
    expect(dev.zeros(1 << 20, fr.u8), 0)


def barriers(dev: fr.Device) -> None:
    first, second = Pair(dev), Pair(dev)
    with dev.command_buffer() as cb:
        first.record(cb, range(64))
        second.record(cb, range(64))
        expect(cb.barriers(), 63)
    first.check()
    second.check()


def order_of_submissions(dev: fr.Device) -> None:
    pair = Pair(dev)
    for step in range(200):
        with dev.command_buffer() as cb:
            pair.record(cb, range(step, step + 1))
    pair.check()


def copies_and_fills(dev: fr.Device) -> None:
    wanted = np.arange(1024).astype(np.uint8)
    t = dev.tensor(wanted)
    with dev.command_buffer() as cb:
        for start, to, size in (0, 512, 256), (1, 515, 33), (600, 4, 7), (8, 12, 300):
            cb.copy(t[start : start + size], t[to : to + size])
            wanted[to : to + size] = wanted[start : start + size].copy()
            cb.fill(t[start : start + size // 2], size % 256)
            wanted[start : start + size // 2] = size % 256
        cb.fill(t[900:960].view(fr.f32), 1.5)
        wanted[900:960].view(np.float32)[:] = 1.5
    expect(t, wanted)


def views(dev: fr.Device) -> None:
    wanted = np.arange(130 * 200, dtype=np.uint32).reshape(130, 200)
    t = dev.tensor(wanted)
    with dev.command_buffer() as cb:
        cb.copy(t[:, 70:].T, t[:, :130])
        cb.dispatch(mix, [t[:, :50], t[:, 100::2], 1], 130 * 50)
        cb.fill(t[::3, 60:70], 5)
    t[1::3, 60] = 6
    wanted[:, :130] = wanted[:, 70:].T.copy()
    wanted[:, 100::2] = wanted[:, 100::2] * 31 + wanted[::-1, 49::-1] + 1
    wanted[::3, 60:70], wanted[1::3, 60] = 5, 6
    expect(t.T, wanted.T)


def binder(dev: fr.Device) -> None:
    pair = Pair(dev)
    table = dev.argument_table(pair.args(1))
    with dev.binder(barriers="explicit") as b:
        b.set_pipeline(mix)
        b.bind_tensor(pair.both[0], 0)
        b.bind_addr(pair.both[1].gpu_address, 1)
        b.bind_u32(0, 2)
        b.dispatch_1d(COUNT)
        b.barrier()
        b.adopt_argument_table(table)
        b.dispatch_1d(COUNT)
    pair.model(0)
    pair.model(1)
    pair.check()


def indirect_command_buffers(dev: fr.Device) -> None:
    pair, icb = Pair(dev), dev.indirect_command_buffer(9)
    # 4,099 is prime, so only groups of one thread cover it exactly.
    for step in range(8):
        icb.set(step, mix, pair.args(step), COUNT, 1)
    icb.set(8, mix, None, COUNT, 1)
    with dev.binder() as b:
        b.execute_icb(icb, 0, 8)
        b.optimize_icb(icb, 2, 4)
        b.execute_icb(icb, 2, 4)
        b.adopt_argument_table(dev.argument_table(pair.args(8)))
        b.execute_icb(icb, 7, 2)
    for step in (*range(8), *range(2, 6), 7, 8):
        pair.model(step)
    pair.check()


def tapes(dev: fr.Device) -> None:
    pair, other = Pair(dev), Pair(dev)
    cb = dev.command_buffer()
    cb.dispatch(mix, pair.args(0, fr.Param("salt") * 2), fr.Param("count"))
    cb.dispatch(mix, pair.args(1), COUNT)
    tape = cb.capture()
    for target in pair, other:
        for salt in range(25):
            tape.replay(salt=salt, count=COUNT)
            target.model(0, 2 * salt)
            target.model(1)
        tape.rebind(target.both, other.both)
    pair.check()
    other.check()


def events_and_callbacks(dev: fr.Device) -> None:
    pair, event = Pair(dev), dev.event()
    outcomes: list[object] = []
    cb = dev.command_buffer()
    cb.wait_event(event, 1)
    pair.record(cb, range(2))
    cb.signal_event(event, 2)
    held = cb.commit_then(outcomes.append)
    cb = dev.command_buffer()
    pair.record(cb, range(2, 4))
    pending, deferred = cb.enqueue_then(outcomes.append)
    expect_error(TimeoutError, lambda: held.wait(0.05))
    threading.Thread(target=event.signal, args=(1,)).start()
    expect(event.wait(2, 30), True)
    deferred.commit()
    held.wait()
    pending.wait()
    expect(outcomes == [None, None], True)
    pair.check()


def bounds_checks(dev: fr.Device) -> None:
    pair = Pair(dev)
    direct, captured = dev.command_buffer(), dev.command_buffer()
    for cb in direct, captured:
        cb.dispatch(mix, [pair.both[0], dev.zeros(8, fr.u32), 0], 9)
    expect_error(fr.KernelError, direct.commit().wait)
    expect_error(fr.KernelError, captured.capture().replay().wait)
    with dev.command_buffer() as cb:
        pair.record(cb, range(2))
    pair.check()


def dlpack(dev: fr.Device) -> None:
    pair = Pair(dev)
    pair.both = dev.from_dlpack(pair.both)
    if dev._traits.shares_host_memory:
        pair.both = dev.from_dlpack(host := pair.wanted.copy())
    with dev.command_buffer() as cb:
        pair.record(cb, range(4))
    pair.check()
    if dev._traits.shares_host_memory:
        expect(host, pair.wanted)


def profiler(dev: fr.Device) -> None:
    pair = Pair(dev)
    with dev.profile() as profile, dev.command_buffer() as cb:
        pair.record(cb, range(6))
    pair.check()
    expect([timing.duration > 0 for timing in profile.timings] == [True] * 6, True)


CHECKS: list[Check] = [
    tensors,
    barriers,
    order_of_submissions,
    copies_and_fills,
    views,
    binder,
    indirect_command_buffers,
    tapes,
    events_and_callbacks,
    bounds_checks,
    dlpack,
    profiler,
]
