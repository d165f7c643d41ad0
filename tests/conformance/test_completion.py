"""Events, callbacks, deferred work, and where errors go."""

import asyncio
import contextlib
import gc
import sys
import threading
import time
import weakref

import pytest

import ferrule as fr
from common import affine, bump, hold, out_of_bounds, rounds_for, run, slow_sum, u32, values


def recorded(dev, x, k):
    cb = dev.command_buffer()
    cb.dispatch(affine, [x, x, k], 1)
    return cb


def test_an_event_only_rises(dev):
    event = dev.event()
    assert (event.value, event.wait(0), event.wait(1, timeout=0.01)) == (0, True, False)
    event.signal(5)
    event.signal(2)
    assert (event.value, event.wait(3)) == (5, True)
    threading.Timer(0.02, event.signal, [2**64 - 1]).start()
    assert event.wait(2**64 - 1)
    for value in -1, 2**64:
        with pytest.raises(fr.BindError, match=str(value)):
            event.signal(value)


def test_work_before_a_wait_runs_and_all_after_it_is_held(dev):
    x, started, go = u32(dev, [1]), dev.event(), dev.event()
    cb = recorded(dev, x, 1)
    cb.signal_event(started, 7)
    cb.wait_event(go, 2)
    cb.dispatch(affine, [x, x, 2], 1)
    first, second = cb.commit(), recorded(dev, x, 3).commit()
    assert started.wait(7)
    go.signal(1)
    with pytest.raises(TimeoutError, match=r"to reach 2 \(it is at 1\)"):
        second.wait(timeout=0.03)
    with pytest.raises(TimeoutError):
        dev.synchronize(timeout=0)
    assert (first.done, second.done, x.numpy(ordered=False)[0]) == (False, False, 4)
    x.write([10], ordered=False)
    go.signal(2)
    second.wait()
    assert first.done and values(x) == [99]


def test_events_order_two_devices_with_no_host_wait(dev):
    with fr.Device("cpu") as other:
        ping, pong, x, y = dev.event(), other.event(), u32(dev, [0]), u32(other, [0])
        for turn in range(1, 21):
            for device, tensor, wait, signal in (
                (dev, x, (pong, turn - 1), ping),
                (other, y, (ping, turn), pong),
            ):
                with device.command_buffer() as cb:
                    cb.wait_event(*wait)
                    cb.dispatch(bump, [tensor], 1)
                    cb.signal_event(signal, turn)
        assert pong.wait(20, timeout=60)
        assert values(x) == values(y) == [20]


def test_unordered_access_overlaps_running_work(dev):
    x, y, rounds = dev.zeros(2, fr.u32), u32(dev, [1]), rounds_for(dev, 0.5)
    work = run(dev, slow_sum, [x[:1], x[1:], rounds], 1)
    y.write([2], ordered=False)
    assert y.numpy(ordered=False)[0] == 2 and not work.done


def test_a_failed_event_skips_the_work_that_waits_on_it(dev):
    x, event, onward, error = u32(dev, [1]), dev.event(), dev.event(), OSError("no weights")
    cb = recorded(dev, x, 0)
    cb.wait_event(event, 1)
    cb.dispatch(affine, [x, x, 100], 1)
    cb.signal_event(onward, 1)
    work = cb.commit()
    recorded(dev, x, 1).commit()
    event.fail(error)
    for wait in lambda: event.wait(1), lambda: onward.wait(1), work.wait:
        with pytest.raises(OSError) as caught:
            wait()
        assert caught.value is error
    assert values(x) == [10]


def test_a_callback_runs_once_before_wait_returns(dev):
    x, seen = u32(dev, [1]), []

    def on_complete(error):
        time.sleep(0.02)
        seen.append((error, values(x), threading.current_thread().name))

    pending = recorded(dev, x, 1).commit_then(on_complete)
    pending.wait()
    pending.wait()
    assert pending.done and seen == [(None, [4], "ferrule-callbacks")]


def test_callbacks_run_in_order_with_nobody_waiting(dev):
    x, seen, last = u32(dev, [0]), [], threading.Event()
    for k in range(50):
        recorded(dev, x, k).commit_then(lambda _, k=k: seen.append(k))
    dev.command_buffer().commit_then(lambda _: last.set())
    assert last.wait(60) and seen == list(range(50))


def test_a_callback_may_raise_submit_and_try_to_wait(dev, monkeypatch):
    x, reported, held = u32(dev, [1]), [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reported.append(report.exc_type))

    def on_complete(_):
        held.append(hold(dev))
        recorded(dev, x, 2).commit().wait()

    recorded(dev, x, 1).commit_then(on_complete).wait()
    held[0]()
    assert (reported, values(x)) == ([fr.StateError], [14])


def test_a_callback_may_drop_the_last_reference_to_its_device(backend):
    devices, done = [fr.Device(backend)], threading.Event()
    release = hold(devices[0])
    recorded(devices[0], u32(devices[0], [1]), 1).commit_then(
        lambda _: (devices.clear(), done.set())
    )
    release()
    del release
    assert done.wait(60)


def test_completion_does_not_need_the_callback_thread(dev):
    x, free = u32(dev, [0]), threading.Event()
    stuck = dev.command_buffer().commit_then(lambda _: free.wait(60))
    recorded(dev, x, 5).commit().wait()
    dev.synchronize()
    assert values(x) == [5] and not stuck.done
    free.set()
    stuck.wait()


def test_an_await_does_not_need_the_callback_thread(dev):
    async def step():
        asyncio.get_running_loop().call_later(0.01, hold(dev))
        await dev.command_buffer().commit()
        return stuck.done

    free = threading.Event()
    stuck = dev.command_buffer().commit_then(lambda _: free.wait(20))
    assert not asyncio.run(step())
    free.set()
    stuck.wait()


def test_slow_callbacks_hold_back_the_submitter(dev):
    called, behind = [], 0
    for count in range(5000):
        last = dev.command_buffer().commit_then(lambda _: called.append(time.sleep(1e-4)))
        behind = max(behind, count - len(called))
    last.wait()
    assert behind <= 2 * 1024  # those in flight, and those that wait their turn


def test_a_stuck_callback_does_not_hold_back_the_submitter(dev):
    lock = threading.Lock()

    def on_complete(_):
        with lock:
            pass

    with lock:
        for _ in range(3000):
            last = dev.command_buffer().commit_then(on_complete)
    last.wait(60)


def test_a_close_that_a_callback_is_refused_leaves_the_device_open(dev):
    releases = []

    def on_complete(_):
        release = hold(dev)
        with pytest.raises(fr.StateError, match="callback"):
            dev.close()
        releases.append(release)

    dev.command_buffer().commit_then(on_complete).wait()
    releases[0]()
    assert values(u32(dev, [1])) == [1]


@pytest.mark.parametrize("ending", ["commit", "drop", "close"])
def test_deferred_work_keeps_its_place(dev, ending):
    x, seen = u32(dev, [1]), []
    pending, deferred = recorded(dev, x, 1).enqueue_then(seen.append)
    later = recorded(dev, x, 2).commit()
    with pytest.raises(TimeoutError, match="Deferred"):
        later.wait(0.02)
    if ending == "drop":
        del deferred
    else:
        deferred.commit() if ending == "commit" else dev.close()
    pending.wait()
    later.wait()
    assert seen == [None] and (ending == "close" or values(x) == [14])


def test_close_fails_waits_that_nothing_can_meet(dev):
    met, never, cb = dev.event(), dev.event(), dev.command_buffer()
    cb.signal_event(met, 1)
    cb.wait_event(met, 1)
    good, cb = cb.commit(), dev.command_buffer()
    cb.wait_event(never, 1)
    bad = cb.commit()
    dev.close()
    good.wait()
    with pytest.raises(fr.StateError, match="closed while this work waited"):
        bad.wait()


def test_work_can_be_awaited(dev):
    async def main():
        x, release = u32(dev, [1]), hold(dev)
        work = recorded(dev, x, 1).commit()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work, 0.01)
        asyncio.get_running_loop().call_later(0.01, release)
        await asyncio.gather(work, recorded(dev, x, 2).commit_then(lambda _: None))
        with pytest.raises(fr.KernelError):
            await out_of_bounds(dev).commit()
        return values(x)

    assert asyncio.run(main()) == [14]


def test_with_waits_only_on_a_clean_exit(dev):
    with pytest.raises(fr.KernelError), out_of_bounds(dev).commit():
        pass
    release = hold(dev)
    with pytest.raises(KeyError), dev.command_buffer().commit() as work:
        raise KeyError
    assert not work.done
    release()


@pytest.mark.parametrize("reporter", ["wait", "synchronize"])
def test_an_error_meets_every_later_wait_until_it_is_reported(dev, reporter):
    x, event, cb = u32(dev, [1]), dev.event(), out_of_bounds(dev)
    cb.signal_event(event, 1)
    failed, later = cb.commit(), recorded(dev, x, 1).commit()
    report = failed.wait if reporter == "wait" else dev.synchronize
    for call in later.wait, x.numpy, later.wait, report, failed.wait, lambda: event.wait(1):
        with pytest.raises(fr.KernelError, match="'bump': index 4"):
            call()
    later.wait()
    assert values(x) == [4]


def test_a_callback_reports_its_error(dev):
    seen = []
    out_of_bounds(dev).commit_then(seen.append)
    last = dev.command_buffer().commit_then(seen.append)
    last.wait()
    assert [type(error) for error in seen] == [fr.KernelError, type(None)]


def test_each_submission_has_its_own_error(dev):
    x, cb = dev.zeros(4, fr.u32), dev.command_buffer()
    cb.dispatch(bump, [x], 1)
    cb.dispatch(bump, [x], fr.Param("n"))
    tape = cb.capture()
    runs = [tape.replay(n=4 + step % 2) for step in range(6)]
    for good, bad in zip(runs[::2], runs[1::2], strict=True):
        good.wait()
        with pytest.raises(fr.KernelError):
            bad.wait()
    for _ in range(200):
        tape.replay(n=5)
    with pytest.raises(fr.KernelError, match="199 later submissions failed too"):
        dev.synchronize()


def test_back_pressure_never_blocks_behind_held_work(dev):
    x, release = dev.zeros(1, fr.u32), hold(dev)
    for _ in range(3000):
        run(dev, bump, [x], 1)
    release()
    assert values(x) == [3000]


def test_back_pressure_blocks_while_the_head_can_run(dev):
    x, rounds = dev.zeros(2, fr.u32), rounds_for(dev, 0.5)
    head = run(dev, slow_sum, [x[:1], x[1:], rounds], 1)
    for _ in range(1024):
        run(dev, bump, [x], 1)
    assert head.done


def test_close_ends_a_host_wait_that_nothing_can_meet(dev):
    event = dev.event()
    event.signal(1)
    threading.Timer(0.05, dev.close).start()
    with pytest.raises(fr.StateError, match="closed with the event at 1, short of 2"):
        event.wait(2, timeout=60)
    assert event.wait(1)


def test_failures_without_handles_outlast_those_with_them(dev):
    kept = [out_of_bounds(dev).commit() for _ in range(63)]
    for _ in range(10):
        out_of_bounds(dev).commit()
    kept.append(out_of_bounds(dev).commit())
    for work in reversed(kept):
        with pytest.raises(fr.KernelError):
            work.wait()
    with pytest.raises(fr.KernelError, match="9 later submissions failed too"):
        dev.synchronize()


class TakesOtherArguments(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OSError(2, "gone", "w.bin"), FileNotFoundError),
        (TakesOtherArguments("w.bin", "gone"), fr.StateError),
    ],
)
def test_a_failure_outlives_its_event(dev, error, raised):
    event, cb = dev.event(), dev.command_buffer()
    cb.wait_event(event, 1)
    work = cb.commit()
    event.fail(error)
    del event
    with pytest.raises(raised, match=r"w\.bin"):
        work.wait()


class Request:
    pass


@pytest.mark.parametrize("through", ["args", "attribute"])
def test_a_failure_that_names_the_owner_of_its_event_is_collected(dev, through):
    request = Request()
    error = RuntimeError(request if through == "args" else "cancelled")
    error.request = request if through == "attribute" else None
    request.event, alive = dev.event(), weakref.ref(request)
    request.event.fail(error)
    del request, error
    gc.collect()
    assert alive() is None


def test_a_failed_event_does_not_keep_the_locals_of_all_who_waited(dev):
    def serve():
        request = Request()
        with contextlib.suppress(OSError):
            event.wait(1)
        return weakref.ref(request)

    event = dev.event()
    event.fail(OSError("no weights"))
    first, _ = serve(), serve()
    gc.collect()
    assert first() is None


def test_cycles_through_tracebacks_and_devices_are_collected(backend):
    def serve():
        dev = fr.Device(backend)
        event, cb = dev.event(), dev.command_buffer()
        dev.kept = (
            dev.command_buffer(),
            dev.command_buffer().capture(),
            dev.indirect_command_buffer(1),
        )
        cb.wait_event(event, 1)
        work = cb.commit()
        try:
            raise OSError("no weights")
        except OSError as error:
            event.fail(error)
        with contextlib.suppress(OSError):
            work.wait()
        binder = dev.binder().__enter__()
        with contextlib.suppress(fr.BindError):
            binder.bind_u32(0, 31)
        return id(dev)

    address = serve()
    gc.collect()
    assert address not in [id(x) for x in gc.get_objects() if type(x) is fr.Device]
