"""No cost is quadratic in tensors, commands, submissions or Params.

Each case prepares `n` of something and returns the work to time. That work is in the core, which
all backends share.
"""

import asyncio
import gc
import time

import numpy as np
import pytest

import ferrule as fr
from common import bump, hold, run, store

FACTOR = 12
CASES = {}


def case(most):
    return lambda prepare: CASES.setdefault(prepare.__name__, (prepare, most))


def cells(dev, n):
    return list(dev.zeros((n, 1), fr.u32))


def bumps(dev, tensors):
    cb = dev.command_buffer()
    for tensor in tensors:
        cb.dispatch(bump, [tensor], 1)
    return cb


def write_each(tensors):
    data = np.ones(1, np.uint32)
    for tensor in tensors:
        tensor.write(data)


@case(6000)
def one_rebind_of_many_tensors(dev, n):
    old, new = cells(dev, n), cells(dev, n)
    tape, moves = bumps(dev, old).capture(), list(zip(old, new, strict=True))
    return lambda: (tape.rebind(moves), tape.barriers())


@case(3000)
def a_rebind_for_each_tensor(dev, n):
    old, new = cells(dev, n), cells(dev, n)
    tape = bumps(dev, old).capture()
    return lambda: (list(map(tape.rebind, old, new)), tape.barriers())


@case(3000)
def a_refused_rebind_for_each_tensor(dev, n):
    tape, strangers = bumps(dev, cells(dev, n)).capture(), cells(dev, n)

    def refuse_each():
        for tensor in strangers:
            with pytest.raises(fr.BindError):
                tape.rebind(tensor, tensor)

    return refuse_each


def bind_each(dev, tensors):
    with dev.binder() as b:
        for tensor in tensors:
            b.bind_addr(tensor.gpu_address, 0)


@case(6000)
def addresses_beside_an_import(dev, n):
    tensors = [dev.from_dlpack(np.ones(1, np.uint32))]
    tensors += [dev.buffer(4) for _ in range(n)]
    return lambda: bind_each(dev, tensors)


@case(3000)
def addresses_in_imports_that_overlap(dev, n):
    array = np.zeros(2 * n, np.uint32)
    imports = [dev.from_dlpack(array[start : start + n]) for start in range(n)]
    return lambda: (bind_each(dev, imports), imports.clear())


@case(18_000)
def writes_while_recording(dev, n):
    tensors = cells(dev, 2 * n)
    cb = bumps(dev, tensors[:n])
    return lambda: (write_each(tensors[n:]), cb.abandon())


@case(4000)
def writes_beside_many_open_command_buffers(dev, n):
    tensors = cells(dev, 2 * n)
    opened = [bumps(dev, [tensor]) for tensor in tensors[:n]]
    return lambda: (write_each(tensors[n:]), [cb.abandon() for cb in opened])


@case(60_000)
def closing_the_oldest_command_buffer_first(dev, n):
    opened = [dev.command_buffer() for _ in range(n)]
    return lambda: [cb.abandon() for cb in opened]


@case(6000)
def writes_beside_many_events(dev, n):
    tensors, event, cb = cells(dev, 2 * n), dev.event(), dev.command_buffer()

    def work():
        for value, tensor in enumerate(tensors[:n]):
            cb.dispatch(bump, [tensor], 1)
            cb.signal_event(event, value)
        write_each(tensors[n:])
        cb.abandon()

    return work


@case(6000)
def reads_beside_many_held_submissions(dev, n):
    tensors, release = cells(dev, 2 * n), hold(dev)
    for tensor in tensors[:n]:
        run(dev, bump, [tensor], 1)
    return lambda: ([tensor.numpy() for tensor in tensors[n:]], release())


@case(18_000)
def reads_beside_one_large_held_submission(dev, n):
    tensors, release = cells(dev, 2 * n), hold(dev)
    bumps(dev, tensors[:n]).commit()
    return lambda: ([tensor.numpy() for tensor in tensors[n:]], release())


@case(6000)
def recording_many_params(dev, n):
    x, cb = dev.zeros(1, fr.u32), dev.command_buffer()
    return lambda: [cb.dispatch(store, [x, fr.Param(f"p{index}")], 1) for index in range(n)]


@case(1020)
def giving_values_to_many_params(dev, n):
    x, cb = dev.zeros(1, fr.u32), dev.command_buffer()
    given = {f"p{index:04}": index for index in range(n)}
    for name in reversed(given):
        cb.dispatch(store, [x, fr.Param(name)], 1)
    tape = cb.capture()

    def work():
        for _ in range(5):
            tape.replay(**given)
            dev.command_buffer().execute(tape, **given)

    return work


@case(3000)
def counting_barriers_inside_scopes(dev, n):
    x, cb = dev.zeros(1, fr.u32), dev.command_buffer()

    def work():
        for mode in "auto", "explicit":
            with cb.binder(mode) as b:
                b.set_pipeline(bump)
                b.bind_tensor(x, 0)
                for _ in range(n):
                    b.dispatch_1d(1)
                    cb.barriers()

    return work


@case(24_000)
def seeing_the_errors_of_many_submissions(dev, n):
    event = dev.event()
    event.fail(ValueError("refused"))
    failed = []
    for _ in range(n):
        cb = dev.command_buffer()
        cb.wait_event(event, 1)
        failed.append(cb.commit())

    def work():
        for index, submitted in enumerate(failed):
            try:
                submitted.wait() if index % 2 else dev.synchronize()
            except ValueError:
                continue
            raise AssertionError(f"submission {index} did not fail, though {event} did")

    return work


@case(2400)
def many_callbacks_and_awaits(dev, n):
    async def wait(work):
        await work

    async def main():
        release = hold(dev)
        pending = [dev.command_buffer().commit_then(id) for _ in range(n)]
        tasks = [asyncio.ensure_future(wait(pending[-1])) for _ in range(n)]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        release()
        await asyncio.gather(*tasks, return_exceptions=True)

    return lambda: asyncio.run(main())


@case(3000)
def setting_and_executing_icb_commands(dev, n):
    tensors, icb = cells(dev, n), dev.indirect_command_buffer(n)

    def work():
        with dev.binder() as b:
            for index, tensor in enumerate(tensors):
                icb.set(index, bump, [tensor], 1, 1)
                b.execute_icb(icb, index, 1)
            b.execute_icb(icb, 0, n)

    return work


@case(2400)
def explaining_and_profiling(dev, n):
    tensors = cells(dev, n)
    cb = bumps(dev, tensors + tensors[::-1] + [tensors[0]] * n)

    def work():
        repr(cb.explain())
        with dev.profile() as profile:
            cb.commit()
        repr(profile)

    return work


@case(12_000)
def dropping_and_reusing_many_buffers(dev, n):
    buffers = [dev.buffer(4) for _ in range(n)]
    return lambda: (buffers.clear(), [dev.buffer(4) for _ in range(n)], dev.empty_cache())


def seconds(prepare, n):
    with fr.Device("cpu") as dev:
        dev.pipeline(bump), dev.pipeline(store)
        work = prepare(dev, n)
        gc.disable()
        try:
            start = time.thread_time()
            work()
            return time.thread_time() - start
        finally:
            gc.enable()


@pytest.mark.parametrize("name", CASES)
def test_cost_grows_in_proportion(name):
    """A busy machine only adds time, so the least of several rounds is the truest."""
    prepare, most = CASES[name]
    few, many = min(seconds(prepare, most // FACTOR) for _ in range(2)), float("inf")
    for _ in range(4):
        many = min(many, seconds(prepare, most))
        if many < 3.5 * FACTOR * few:  # it would be FACTOR ** 2 if it were quadratic
            return
    pytest.fail(f"{FACTOR} times as many took {many / few:.0f} times as long")
