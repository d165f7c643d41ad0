"""What a kernel prints reaches sys.stdout: whole, in order, and before a wait for the work ends."""

import asyncio
import contextlib
import io
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest

import ferrule as fr
from common import bump, capture, child, hold, passes, run, u32, values
from ferrule import _dtypes, ir

LOG_BYTES = 1 << 20
HOSTILE = "\"'*/ %n %s \\ \\\n\0 \t é 数据 ??/ marker"


@fr.kernel
def say(x: fr.InOut[fr.u32], k: fr.i32):
    print("k is", k)
    x[fr.global_id()] += 1


@fr.kernel
def count_off():
    print(fr.global_id())


@pytest.fixture
def x(dev):
    return u32(dev, [0])


def lines(capsys):
    return capsys.readouterr().out.splitlines()


def said(*numbers):
    return [f"k is {k}" for k in numbers]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class SlowStream(io.StringIO):
    """Each write sets `entered`, and then waits for `may_go_on`."""

    def __init__(self):
        super().__init__()
        self.entered, self.may_go_on = threading.Event(), threading.Event()

    def write(self, text):
        self.entered.set()
        assert self.may_go_on.wait(60)
        return super().write(text)


def test_each_type_prints_as_numpy_does(dev, capsys):
    samples = {
        fr.f32: [0.1, -0.0, 1e-45, 3.4028235e38, np.nan, -np.inf],
        fr.f16: [0.1, -2.5, 6e-8, 999.5, np.nan, np.inf],
        fr.bool_: [True, False] * 3,
    }
    for T in _dtypes.ALL:
        if T._kind in "iu":
            limits = np.iinfo(T.dtype)
            samples[T] = [limits.min, limits.max, 0, 1, limits.min + 1, limits.max - 1]
    i = ir.Id(ir.IdKind.GLOBAL_ID, 0)
    buffers = [
        ir.BufferDecl(T.name, slot, ir.Access.READ_ONLY, ir.MemoryKind.GLOBAL, T)
        for slot, T in enumerate(samples)
    ]
    loads = [ir.Load(T.name, (i,)) for T in samples]
    program = ir.Program(buffers, (32, 1, 1), [ir.Print("{} " * len(loads) + "\n", tuple(loads))])
    columns = [np.array(column, T.dtype) for T, column in samples.items()]
    run(dev, program, list(map(dev.tensor, columns)), 6).wait()
    rows = ["".join(f"{value!s} " for value in row) for row in zip(*columns, strict=True)]
    assert sorted(lines(capsys)) == sorted(rows)


def test_a_whole_number_prints_exactly(dev, capsys):
    @fr.kernel
    def show(single: fr.f32, half: fr.f16, brain: fr.bf16, out: fr.Out[fr.f32]):
        print(single, half, brain, fr.bf16(1024), fr.bf16(0.1))

    show[1](123456792, 65504, -1024, dev.empty(1)).wait()
    assert capsys.readouterr().out == "123456792.0 65504.0 -1024.0 1024.0 0.1\n"


def test_format_specifications(dev, capsys):
    @fr.kernel(checked=False)
    def show(a: fr.f32, n: fr.i32):
        print(f"{a:.9f}|{a:>6}|{a:+}|{a:.2e}|{n:#06x}|{n:<4d}|{{}}|{fr.bf16(a)}|{n < 0}")
        print()
        print(f"{fr.f32(0.1):>6}")

    run(dev, show, [0.1, -26], 1).wait()
    first = "0.100000001|   0.1|+0.1|1.00e-01|-0x01a|-26 |{}|0.1|True"
    assert lines(capsys) == [first, "", "   0.1"]


def test_any_text_is_printed_and_none_is_in_the_source(dev, capsys):
    @fr.kernel
    def quote(k: fr.i32):
        print(HOSTILE, k)

    run(dev, quote, [7], 1).wait()
    assert capsys.readouterr().out == f"{HOSTILE} 7\n"
    assert "marker" not in dev.pipeline(quote).source


def test_divergent_code_and_a_partial_group(dev, capsys):
    @fr.kernel
    def wander():
        i = fr.global_id()
        if i % 7 == 3:
            return
        for j in range(i % 4):
            if (i + j) % 3 == 0:
                continue
            print(i, "loop", j)
        if i % 2:
            print(i, "odd", i < 40)
        else:
            print(i, "even", i * 0.5)

    def expected(i):
        steps = [f"loop {j}" for j in range(i % 4) if (i + j) % 3]
        return [] if i % 7 == 3 else [*steps, f"odd {i < 40}" if i % 2 else f"even {i * 0.5}"]

    run(dev, wander, [], 301).wait()
    by_thread = [[] for _ in range(301)]
    for line in lines(capsys):
        thread, rest = line.split(" ", 1)
        by_thread[int(thread)].append(rest)
    assert by_thread == [expected(i) for i in range(301)]


def test_a_barrier_orders_a_group_s_lines(dev, capsys):
    @fr.kernel(workgroup_size=72)
    def swap():
        tile, i = fr.shared(fr.i32, 72), fr.local_id()
        tile[i] = mine = i * i
        print("before", i)
        fr.barrier()
        print("after", mine, tile[71 - i])

    run(dev, swap, [], 72).wait()
    got = lines(capsys)
    assert sorted(got[:72]) == sorted(f"before {i}" for i in range(72))
    assert sorted(got[72:]) == sorted(f"after {i * i} {(71 - i) ** 2}" for i in range(72))


async def awaited(work):
    await work


WAYS_TO_WAIT = {
    "wait": lambda dev, work, x: work.wait(),
    "synchronize": lambda dev, work, x: dev.synchronize(),
    "await": lambda dev, work, x: asyncio.run(awaited(work)),
    "close": lambda dev, work, x: dev.close(),
    "numpy": lambda dev, work, x: x.numpy(),
    "dlpack": lambda dev, work, x: x.__dlpack__(),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_the_text_is_out_before_a_wait_returns(dev, x, way, capsys):
    WAYS_TO_WAIT[way](dev, run(dev, say, [x, 1], 1), x)
    assert lines(capsys) == said(1)


@pytest.mark.parametrize("way", [*WAYS_TO_WAIT, "event"])
def test_a_wait_also_waits_for_another_thread_that_is_writing(dev, x, way):
    event, cb = dev.event(), dev.command_buffer()
    cb.dispatch(say, [x, 1], 1)
    cb.signal_event(event, 1)
    with contextlib.redirect_stdout(SlowStream()) as stream:
        work = cb.commit()
        assert stream.entered.wait(60)  # nobody has waited, so this is the background thread
        threading.Timer(0.05, stream.may_go_on.set).start()
        WAYS_TO_WAIT.get(way, lambda *_: event.wait(1))(dev, work, x)
        assert stream.getvalue() == "k is 1\n"


def test_a_stuck_stream_does_not_hang_a_wait(dev, x):
    """As when stdout goes to `logging`, and the thread that waits holds the handler's lock."""
    with contextlib.redirect_stdout(SlowStream()) as stream, fr.Device("cpu") as other:
        silent = u32(other, [0])
        other.pipeline(bump)
        work = run(dev, say, [x, 1], 1)
        assert stream.entered.wait(60)
        began = time.monotonic()
        work.wait(timeout=0.05)
        run(other, bump, [silent], 1).wait()
        assert time.monotonic() - began < 5
        assert values(x) == [1] and not stream.getvalue()
        stream.may_go_on.set()
        eventually(lambda: stream.getvalue() == "k is 1\n")


def test_the_text_is_out_before_a_callback(dev, x, capsys):
    cb = dev.command_buffer()
    cb.dispatch(say, [x, 1], 1)
    cb.commit_then(lambda error: print("called back")).wait()
    assert lines(capsys) == [*said(1), "called back"]


def test_work_that_fails_prints_too(dev, x, capsys):
    with pytest.raises(fr.KernelError, match="index 1 "):
        run(dev, say, [x, 4], 2).wait()
    run(dev, say, [x, 5], 1).wait()
    assert lines(capsys) == said(4, 4, 5)


def test_many_replays_in_flight_keep_their_order(dev, x, capsys):
    cb = dev.command_buffer()
    for args in [x, -1], [x, fr.Param("k")]:
        cb.dispatch(say, args, 1)
        cb.dispatch(bump, [x], 1)
    tape, silent, release = cb.capture(), capture(dev, bump, [x], 1), hold(dev)
    for k in range(100):
        tape.replay(k=k)
        silent.replay()
    release()
    assert values(x) == [500]
    assert lines(capsys) == [line for k in range(100) for line in said(-1, k)]


def test_a_long_command_buffer_an_icb_and_a_profile(dev, x, capsys):
    icb = dev.indirect_command_buffer(3)
    for k in range(3):
        icb.set(k, say, [x, k], 1, 1)
    for profiled in False, True:
        with dev.profile() if profiled else contextlib.nullcontext():
            with dev.command_buffer() as cb:
                for k in range(20):
                    cb.dispatch(say, [x, k], 1)
            for _ in range(2):
                with dev.binder() as b:
                    b.execute_icb(icb, 0, 3)
            dev.synchronize()
        assert lines(capsys) == said(*range(20), 0, 1, 2, 0, 1, 2)


def test_past_the_limit_prints_are_counted(dev, x, capsys):
    kept = LOG_BYTES // 16
    run(dev, count_off, [], kept).wait()
    assert sorted(map(int, lines(capsys))) == list(range(kept))

    run(dev, count_off, [], 1_000_000)
    run(dev, say, [x, 1], 1).wait()
    *numbers, notice, last = lines(capsys)
    assert len({*map(int, numbers)}) == len(numbers) == kept
    assert re.match(rf"ferrule: dropped {1_000_000 - kept} more prints.* {LOG_BYTES} bytes", notice)
    assert [last] == said(1)


def test_a_long_record_at_the_end_of_the_log_is_whole(dev, capsys):
    i = ir.Id(ir.IdKind.GLOBAL_ID, 0)
    program = ir.Program([], (64, 1, 1), [ir.Print("{} " * 64 + "\n", (i,) * 64)])
    run(dev, program, [], 2100).wait()
    *rows, notice = lines(capsys)
    assert all(row == f"{row.split()[0]} " * 64 for row in rows)
    assert len(rows) == -(-LOG_BYTES // (65 * 8)) and f" {2100 - len(rows)} more" in notice


def test_work_is_held_while_its_text_cannot_be_written(dev, x):
    """So the logs cannot pile up behind a slow stream."""
    tape = capture(dev, say, [x, fr.Param("k")], 1)
    with contextlib.redirect_stdout(SlowStream()) as stream:
        works = [tape.replay(k=k) for k in range(40)]
        eventually(lambda: works[15].done)
        assert stream.entered.wait(60)
        with pytest.raises(TimeoutError):
            works[16].wait(timeout=0.05)
        stream.may_go_on.set()
        eventually(lambda: stream.getvalue().splitlines() == said(*range(40)))


def test_a_thread_that_only_submits_is_slowed_to_the_speed_of_the_writing(dev, x):
    tape = capture(dev, say, [x, fr.Param("k")], 1)
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        for k in range(1200):
            tape.replay(k=k)
        # The rest are in the queue, or in the logs that wait to be written.
        assert stream.getvalue().count("\n") >= 1200 - 1024 - 16
        dev.synchronize()
    assert stream.getvalue().splitlines() == said(*range(1200))


def test_a_stream_may_itself_wait_for_work_that_prints(dev, x):
    class Busy(io.StringIO):
        def write(self, text):
            if not self.tell():
                for k in range(1, 40):
                    run(dev, say, [x, k], 1)
                dev.synchronize(timeout=60)
            return super().write(text)

    with contextlib.redirect_stdout(Busy()) as stream:
        run(dev, say, [x, 0], 1).wait()
        dev.synchronize()
    assert stream.getvalue().splitlines() == said(*range(40))


def test_threads_that_print_and_wait_at_once(dev):
    missing = []

    def work(first):
        mine = u32(dev, [0])
        for k in range(first, first + 25):
            run(dev, say, [mine, k], 1).wait()
            if f"k is {k}\n" not in stream.getvalue():
                missing.append(k)

    with contextlib.redirect_stdout(io.StringIO()) as stream:
        threads = [threading.Thread(target=work, args=[25 * n]) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert not missing and sorted(stream.getvalue().splitlines()) == sorted(said(*range(100)))


def test_a_broken_stdout_loses_neither_result_nor_error(dev, x, monkeypatch, capsys):
    closed = io.StringIO()
    closed.close()
    for count, stream in enumerate([None, closed, io.BytesIO()], 1):
        monkeypatch.setattr(sys, "stdout", stream)
        run(dev, say, [x, 1], 1)
        assert values(x) == [2 * count - 1]
        with pytest.raises(fr.KernelError):
            run(dev, say, [x, 1], 2).wait()
    monkeypatch.undo()
    assert capsys.readouterr().err.count("sys.stdout refused what a kernel printed: TypeError") == 2


def test_what_stdout_cannot_encode_is_escaped(dev):
    @fr.kernel
    def greet():
        print("é 数")

    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "latin-1")) as stream:
        run(dev, greet, [], 1).wait()
    assert stream.buffer.getvalue() == b"\xe9 \\u6570\n"


def test_ctrl_c_ends_a_wait_for_a_stream_that_is_stuck(dev, x):
    with contextlib.redirect_stdout(SlowStream()) as stream:
        work = run(dev, say, [x, 1], 1)
        assert stream.entered.wait(60)
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            work.wait()
        stream.may_go_on.set()
        work.wait()
    assert stream.getvalue() == "k is 1\n"


SAY = """
from ferrule import ir
def say(dev, text):
    return run(dev, ir.Program([], (1, 1, 1), [ir.Print(text + "\\n")]), [], 1)
"""


def test_work_that_nobody_waits_for_prints_by_exit(backend):
    source = "say(fr.Device(), 'dropped')\ndev = fr.Device()\nfor _ in range(50): say(dev, 'kept')"
    assert sorted(passes(backend, SAY + source).split()) == ["dropped"] + ["kept"] * 50


def test_a_forked_child_does_not_print_its_parent_s_text(backend):
    source = """
import warnings
warnings.simplefilter("ignore")
work = say(fr.Device(), "once")
while not work.done: pass
if os.fork():
    os.wait()
"""
    done = child(backend, SAY + source)
    assert (done.returncode, done.stdout) == (0, "once\n"), done.stderr
