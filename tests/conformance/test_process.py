"""Interrupts, exits, forks, threads and leaks. Most run in a child, where a hang has a deadline."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule as fr
from common import bump, child, passes, run, u32, values

pytestmark = pytest.mark.slow


def test_every_blocking_call_releases_the_gil_and_answers_ctrl_c(backend):
    passes(
        backend,
        """
        import asyncio

        def interrupted(call):
            sent = []
            def interrupt():  # a Python thread, so it runs only if the call let go of the GIL
                sent.append(time.perf_counter())
                os.kill(os.getpid(), signal.SIGINT)
            threading.Timer(0.03, interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                call()
            assert time.perf_counter() - sent[0] < 0.2, call

        signal.signal(signal.SIGINT, signal.default_int_handler)
        dev = fr.Device()
        x, event, rounds = u32(dev, [0, 5]), dev.event(), rounds_for(dev, 2)
        tape = capture(dev, bump, [x[1:]], 1)
        cb = dev.command_buffer()
        cb.dispatch(slow_sum, [x[:1], x[1:], rounds], 1)
        cb.signal_event(event, 1)
        pending = cb.commit_then(lambda _: None)
        replays = []
        def flood():
            while True:
                replays.append(tape.replay())
        calls = [pending.wait, dev.synchronize, x.numpy, lambda: event.wait(1), flood]
        for call in calls + [x.__dlpack__] * (dev.backend != "cuda"):
            interrupted(call)
        assert values(x) == [5, 5 + len(replays)]

        release = hold(dev)
        work = run(dev, bump, [x], 1)
        for call in work.wait, dev.synchronize, x.numpy, x.__dlpack__:
            interrupted(call)
        release()
        assert values(x)[0] == 6

        work = run(dev, slow_sum, [x[:1], x[1:], rounds // 4], 1)
        interrupted(dev.close)
        work.wait()
        """,
    )


def test_exit_is_prompt_and_clean_with_everything_still_going(backend):
    output = passes(
        backend,
        """
        dev, other = fr.Device(), fr.Device()
        x = u32(dev, [0, 0])
        tape, capsule = capture(dev, bump, [x], 2), x.__dlpack__()
        def churn():
            try:
                while True:
                    tape.replay()
                    dev.command_buffer().commit_then(lambda _: None).wait()
            except fr.StateError:
                threading.Event().wait()
        for target in churn, churn, lambda event=other.event(): event.wait(1):
            threading.Thread(target=target, daemon=True).start()
        time.sleep(0.05)
        open_work = other.command_buffer()
        held = other.command_buffer().enqueue_then(lambda error: print("called back", error))
        run(dev, slow_sum, [x[:1], x[1:], rounds_for(dev, 0.2)], 1)
        print(time.time())
        """,
    )
    last_line_ran, called_back = output.splitlines()
    assert called_back == "called back None" and time.time() - float(last_line_ran) < 5


def test_exit_is_clean_while_a_callback_is_being_dropped(backend):
    passes(
        backend,
        """
        class Request:
            def done(self, error):
                pass

            def __del__(self, sleep=time.sleep):
                while threading.current_thread().name == "ferrule-callbacks":
                    sleep(0.001)

        dev = fr.Device()
        release = hold(dev)
        dev.command_buffer().commit_then(Request().done)
        release()
        """,
    )


def test_a_signal_handler_cannot_deadlock_on_the_read_that_it_interrupts(backend):
    passes(
        backend,
        """
        def on_alarm(*_):
            run(dev, bump, [x], 1)
            release()
            dev.synchronize()

        dev = fr.Device()
        x, release = u32(dev, [0]), hold(dev)
        run(dev, bump, [x], 1)
        signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(fr.StateError, match="signal handler"):
            x.numpy()
        assert values(x) == [2]
        """,
    )


@pytest.mark.parametrize("intrusion", ["fork", "ctrl-c"])
def test_a_compile_outlasts_a_fork_and_a_handled_ctrl_c(tmp_path, intrusion):
    started, go, compiler = tmp_path / "started", tmp_path / "go", tmp_path / "slow-cc"
    compiler.write_text(
        f"""#!/bin/sh
        [ "$1" = --version ] && exit
        touch '{started}'
        until [ -e '{go}' ]; do sleep 0.01; done
        exec cc "$@"
        """
    )
    compiler.chmod(0o755)
    passes(
        "cpu",
        f"""
        import pathlib, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, lambda *_: None)
        thread = threading.Thread(target=fr.Device().pipeline, args=[bump])
        thread.start()
        while not os.path.exists({str(started)!r}):
            time.sleep(0.01)
        if {intrusion == "ctrl-c"}:
            os.killpg(0, signal.SIGINT)
        else:
            os.waitpid(os.fork() or sys.exit(), 0)
        pathlib.Path({str(go)!r}).touch()
        thread.join()
        """,
        CC=str(compiler),
        FERRULE_CACHE_DIR=str(tmp_path / "cache"),
    )


def test_exit_does_not_wait_long_for_a_kernel_that_never_ends():
    output = passes(
        "cpu",
        """
        dev = fr.Device()
        x = u32(dev, [0, 0])
        for _ in range(1000):
            run(dev, slow_sum, [x[:1], x[1:], 2**31 - 1], 1)
        print(time.time())
        """,
    )
    assert time.time() - float(output) < 6


def test_exit_prints_what_no_one_saw(backend):
    result = child(
        backend,
        """
        out_of_bounds(fr.Device()).commit()
        dev = fr.Device()
        release = hold(dev)
        """,
    )
    assert result.returncode == 0
    assert result.stderr.count("'bump': index 4") == result.stderr.count("to reach 1") == 1


def test_a_forked_child_raises_and_leaves_the_parent_unharmed(backend):
    passes(
        backend,
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def in_child(body):
            if not (pid := os.fork()):
                body()
                sys.exit()  # with every destructor and exit handler
            assert os.waitpid(pid, 0)[1] == 0

        in_child(lambda: fr.Device("cpu").zeros(1).numpy())

        dev = fr.Device()
        x, event, cb, release = u32(dev, [1]), dev.event(), dev.command_buffer(), hold(dev)
        tape, icb = capture(dev, bump, [x], 1), dev.indirect_command_buffer(1)
        pending, deferred = dev.command_buffer().enqueue_then(lambda _: None)
        work = tape.replay()

        def misuse():
            for call in (
                x.numpy, tape.replay, work.wait, pending.wait, deferred.commit, cb.commit,
                dev.synchronize, dev.stats, dev.binder, fr.Device, fr.devices, cb.abandon, release,
                dev.close, lambda: dev.zeros(1), lambda: event.wait(1), lambda: work.done,
                lambda: cb.dispatch(store, [x, 1], 1), lambda: icb.set(0, bump, [x], 1, 1),
            ):
                with pytest.raises(fr.StateError, match="spawn"):
                    call()

        in_child(misuse)
        assert not work.done
        release()
        deferred.commit()
        assert values(x) == [2]
        """,
    )


def test_a_wait_stuck_behind_held_work_warns_once(dev):
    event = dev.event()
    with dev.command_buffer() as cb:
        cb.wait_event(event, 3)
    threading.Timer(10.3, event.signal, [3]).start()
    with pytest.warns(RuntimeWarning, match=r"ten seconds .* event \d+ to reach 3") as caught:
        dev.synchronize()
    assert len(caught) == 1


def test_an_idle_device_uses_no_cpu(backend):
    passes(
        backend,
        """
        dev = fr.Device()
        run(dev, bump, [dev.zeros(1 << 20, fr.u32)], 1 << 20).wait()
        dev.command_buffer().commit_then(lambda _: None).wait()
        release = hold(dev)
        time.sleep(0.3)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.02
        release()
        """,
        OPENBLAS_NUM_THREADS="1",
    )


def test_many_threads_share_a_device(dev):
    def work(number):
        factor = 2 + number % 2

        @fr.kernel
        def scale(x: fr.InOut[fr.u32], k: fr.u32):
            x[fr.global_id()] = x[fr.global_id()] * factor + k

        for step in range(40):
            x, cb = u32(dev, [number] * 300), dev.command_buffer()
            cb.dispatch(scale, [x, fr.Param("k")], 300)
            cb.capture().replay(k=step)
            x[:1].write([0])
            run(dev, bump, [x], 300)
            assert values(x) == [1] + [number * factor + step + 1] * 299

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert dev.stats().compiles <= 3


def test_one_command_buffer_on_two_threads_is_serialised_or_raises(dev):
    x, cb, accepted = dev.zeros(1, fr.u32), dev.command_buffer(), []

    def record(commits):
        try:
            for _ in range(500):
                cb.dispatch(bump, [x], np.int64(1))  # converting it runs Python, so threads switch
                accepted.append(1)
            if commits:
                cb.commit()
        except fr.StateError:
            assert not commits

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(record, [False, True, False]))
    assert values(x) == [len(accepted)]


@pytest.mark.parametrize("threads", ["1", "7"])
def test_the_cpu_is_right_with_any_number_of_workers(monkeypatch, threads):
    monkeypatch.setenv("FERRULE_THREADS", threads)
    with fr.Device("cpu") as dev:
        x, cb = dev.zeros((3, 100_003), fr.u32), dev.command_buffer()
        for _ in range(100):
            for row in x:
                cb.dispatch(bump, [row], row.size)
        cb.commit()
        assert dev.limits.compute_units == int(threads) and (x.numpy() == 100).all()
    monkeypatch.setenv("FERRULE_THREADS", "0")
    with pytest.raises(fr.UnavailableError, match="FERRULE_THREADS is '0'"):
        fr.Device("cpu")


def test_nothing_piles_up_without_a_wait(backend):
    passes(
        backend,
        """
        dev = fr.Device()
        x = u32(dev, [0])
        count = 3000 if "stand-in" in dev.name else 50_000

        def work():
            for step in range(count):
                run(dev, affine, [x, step.to_bytes(4, "little"), step], 1)
                if step % 100 == 0:
                    run(dev, bump, [dev.zeros(20_000 + step % 9000, fr.u32)], 1)

        work()
        before = resident_bytes()
        work()
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert resident_bytes() - before < 8 << 20
        assert values(x) == [4 * (count - 1)] and dev.stats().compiles <= 2
        """,
    )


def test_dropped_devices_leave_no_thread(backend):
    passes(
        backend,
        """
        def threads():
            import subprocess
            command = ["ps", "-M" if sys.platform == "darwin" else "-L", "-p", str(os.getpid())]
            return subprocess.check_output(command).count(b"\\n")

        def use():
            dev = fr.Device()
            run(dev, bump, [dev.zeros(1, fr.u32)], 1).wait()

        use()
        before = threads()
        for _ in range(10):
            use()
        time.sleep(0.1)
        # Apple's Metal borrows the system's worker threads, which end after some idle seconds.
        on_apple_gpu = sys.platform == "darwin" and os.environ["FERRULE_DEVICE"] != "cpu"
        deadline = time.monotonic() + 30 * on_apple_gpu
        while threads() > before:
            assert time.monotonic() < deadline
            time.sleep(0.5)
        """,
    )


def test_a_gpu_fault_reaches_every_waiter_and_loses_the_device(backend):
    if not backend.startswith("cuda"):
        pytest.skip("only CUDA can be made to fault; tests/native and tests/metal_sim inject them")
    passes(
        backend,
        """
        source = 'extern "C" __global__ void wild(unsigned* x) { x[1ull << 44] = 1; }'
        dev, seen = fr.Device(), []
        x, event, cb, release = u32(dev, [0]), dev.event(), dev.command_buffer(), hold(dev)
        cb.dispatch(fr.NativeKernel("wild", [fr.Out[fr.u32]], cuda=source), [x], 1)
        cb.signal_event(event, 1)
        pending, later = cb.commit_then(seen.append), run(dev, bump, [x], 1)
        release()
        for call in pending.wait, later.wait, lambda: event.wait(1), x.numpy, dev.command_buffer:
            with pytest.raises(fr.DeviceLostError):
                call()
        assert [type(error) for error in seen] == [fr.DeviceLostError]
        """,
    )
