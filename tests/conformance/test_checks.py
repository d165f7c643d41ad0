"""A checked kernel touches no memory out of bounds, and says where a check failed."""

import dataclasses
import inspect
import pickle
import re

import numpy as np
import pytest

import ferrule as fr
from ferrule import ir
from programs.running import run

MARK = 77


def guarded(dev, n):
    """A tensor of `n` zeros, and the marked one that it lies in the middle of."""
    whole = dev.tensor(np.pad(np.zeros(n, np.int32), 128, constant_values=MARK))
    return whole[128 : 128 + n], whole


def assert_guards_hold(whole):
    values = whole.numpy()
    assert (values[:128] == MARK).all() and (values[-128:] == MARK).all()


@fr.kernel
def shift(source: fr.In[fr.i32], by: fr.i32, target: fr.Out[fr.i32]):
    i = fr.global_id()
    value = source[i + by]
    target[i] = value + 1


@pytest.mark.parametrize(("by", "index"), [(1, 100), (-1, -1)])
def test_a_load_gives_zero_and_the_error_says_where(dev, by, index):
    source, target = guarded(dev, 100)[0], dev.zeros(100, fr.i32)
    with pytest.raises(fr.KernelError) as caught:
        run(dev, shift, source, by, target, threads=100)
    line = (
        inspect.getsource(inspect.getmodule(guarded))
        .split("\n")
        .index("    value = source[i + by]")
    )
    for part in "'shift'", "source", f"index {index} ", "100", f"line {line + 1}", "source[i + by]":
        assert part in str(caught.value)
    assert (target.numpy() == 1).all()
    assert (run(dev, shift, source, 0, dev.zeros(100, fr.i32), threads=100) == 1).all()


@pytest.mark.parametrize("n", [0, 1, 31, 32, 33, 95])
def test_a_store_is_dropped(dev, n):
    target, whole = guarded(dev, n)
    with pytest.raises(fr.KernelError, match="target"):
        run(dev, shift, np.zeros(128, np.int32), 0, target, threads=128)
    assert (target.numpy() == 1).all()
    assert_guards_hold(whole)


def test_an_index_that_wraps_between_neighbours(dev):
    target = dev.zeros(64, fr.i32)
    for by in 2**31 - 10, -(2**31), -40:
        with pytest.raises(fr.KernelError):
            run(dev, shift, np.full(64, 5, np.int32), by, target, threads=64)
        assert target.numpy().tolist() == [6 if 0 <= i + by < 64 else 1 for i in range(64)]


def test_a_loop_that_leaves_the_array_part_of_the_way_through(dev):
    @fr.kernel
    def walk(x: fr.In[fr.i32], start: fr.i32, step: fr.i32, trips: fr.i32, out: fr.Out[fr.i32]):
        i, total = fr.global_id(), 0
        for j in range(trips):
            if (i + j) % 3 == 0:
                total += 1000
            total += x[start + j * step + i]
        out[i] = total

    x = guarded(dev, 200)[0]
    x.write(np.arange(200, dtype=np.int32))
    cases = (0, 17, 9), (0, 17, 10), (136, -17, 9), (136, -17, 10), (0, 2**30, 5), (-5, 1, 0)
    for start, step, trips in cases:
        j, i = np.arange(trips)[:, None], np.arange(64)
        at = (start + j * step + i).astype(np.int32)
        inside, out = (at >= 0) & (at < 200), dev.zeros(64, fr.i32)
        if inside.all():
            run(dev, walk, x, start, step, trips, out, threads=64)
        else:
            with pytest.raises(fr.KernelError):
                run(dev, walk, x, start, step, trips, out, threads=64)
        assert out.numpy().tolist() == (at * inside + ((i + j) % 3 == 0) * 1000).sum(0).tolist()


@pytest.mark.parametrize(("T", "index"), [(fr.i64, 2**32 + 1), (fr.u32, 2**32 - 1), (fr.i8, -3)])
def test_an_index_is_checked_in_its_own_type(dev, T, index):
    @fr.kernel
    def poke(at: T, x: fr.Out[fr.i32]):
        x[at] = 1

    x = dev.zeros(8, fr.i32)
    with pytest.raises(fr.KernelError, match=f"index {index} "):
        run(dev, poke, index, x)
    assert not x.numpy().any()


def test_each_axis_is_checked(dev):
    @fr.kernel
    def poke(row: fr.i32, column: fr.i32, x: fr.Out[fr.i32, 2]):
        x[row, column] = 1

    x = dev.zeros((3, 4), fr.i32)
    for row, column, axis in (0, 4, 1), (1, -1, 1), (3, 0, 0):
        with pytest.raises(fr.KernelError, match=rf"x \(axis {axis}\)"):
            run(dev, poke, row, column, x)
    assert not x.numpy().any()


def test_vectors_atomics_and_scratch_arrays_are_checked(dev):
    @fr.kernel(workgroup_size=32)
    def each(which: fr.i32, at: fr.i32, x: fr.InOut[fr.i32]):
        tile, sized, mine = fr.shared(fr.i32, 8), fr.shared(fr.i32), fr.local(fr.i32, 8)
        if which == 0:
            fr.store(x, at - 3, (1, 1, 1, 1))
        elif which == 1:
            fr.atomic_add(x, at, 1)
        elif which == 2:
            tile[at] = 1
        elif which == 3:
            sized[at] = 1
        else:
            mine[at] = 1

    for which, name in enumerate(["x", "x", "tile", "sized", "mine"]):
        x, whole = guarded(dev, 8)
        with pytest.raises(fr.KernelError, match=f"for {name}, whose length is 8"):
            run(dev, each, which, 8, x, groups=1, threadgroup_memory=[32])
        assert not x.numpy().any()
        assert_guards_hold(whole)
        run(dev, each, which, 7, x, groups=1, threadgroup_memory=[32])


def test_what_is_not_evaluated_is_not_checked(dev):
    @fr.kernel
    def careful(x: fr.In[fr.i32], out: fr.Out[fr.i32]):
        i = fr.global_id()
        fr.prefetch(x, i + 1_000_000)
        out[i] = (x[i] if i < len(x) else 5) + (i < len(x) and x[i] > 0) + (i >= len(x) or x[i] > 9)

    got = run(dev, careful, np.ones(3, np.int32), np.zeros(40, np.int32), threads=40)
    assert got.tolist() == [2] * 3 + [6] * 37


def test_a_thread_cannot_loop_for_ever_on_a_failed_load(dev):
    @fr.kernel
    def search(x: fr.In[fr.i32], out: fr.Out[fr.i32]):
        at = fr.global_id()
        while x[at] != 9:
            at += 1
        out[0] = at

    @fr.kernel(workgroup_size=64)
    def together(x: fr.In[fr.i32], out: fr.Out[fr.i32]):
        flag = fr.shared(fr.i32, 1)
        flag[0] = 0
        fr.barrier()
        while flag[0] == 0:
            fr.barrier()
            if fr.local_id() == 40:
                flag[0] = x[99]
            fr.barrier()
        out[0] = 1

    @fr.kernel(workgroup_size=64)
    def in_a_simd_group(x: fr.In[fr.i32], out: fr.Out[fr.i32]):
        total = 0
        while total == 0:
            total = fr.simd_sum(x[99] if fr.lane_id() == 7 else 0)
        out[0] = total

    for kernel in search, together, in_a_simd_group:
        with pytest.raises(fr.KernelError):
            run(dev, kernel, np.zeros(8, np.int32), np.zeros(1, np.int32), groups=2)


def test_kernels_that_share_code_report_their_own_lines(dev):
    @fr.kernel
    def first(x: fr.Out[fr.i32]):
        x[9] = 1  # the first

    @fr.kernel
    def second(x: fr.Out[fr.i32]):
        x[9] = 1  # the second

    assert first.program == second.program
    for kernel, name in (first, "first"), (pickle.loads(pickle.dumps(second)), "second"):
        with pytest.raises(fr.KernelError, match=f"(?s)'{name}'.*# the {name}"):
            run(dev, kernel, np.zeros(1, np.int32))


def test_a_tape_fails_only_in_the_replay_that_faults(dev):
    source, target = dev.zeros(40, fr.i32), dev.zeros(32, fr.i32)
    cb = dev.command_buffer()
    cb.dispatch(shift, [source, fr.Param("by"), target], 32)
    tape = cb.capture()
    tape.replay(by=8).wait()
    with pytest.raises(fr.KernelError, match="index 40 "):
        tape.replay(by=9).wait()
    tape.replay(by=0).wait()


def test_a_shape_predicate_is_checked_at_each_dispatch(dev):
    source, *rest = shift.program.buffers
    rule = ir.And(ir.MultipleOf(4), ir.Not(ir.Exactly(8)))
    strict = dataclasses.replace(
        shift.program, buffers=[dataclasses.replace(source, shape_predicate=rule), *rest]
    )
    out = np.zeros(1, np.int32)
    assert run(dev, shift, np.zeros(8, np.int32), 0, out)[0] == 1
    assert run(dev, strict, np.zeros(12, np.int32), 0, out)[0] == 1
    for n in 8, 13:
        with pytest.raises(fr.BindError, match=rf"source.*{n}.*MultipleOf"):
            run(dev, strict, np.zeros(n, np.int32), 0, out)


@fr.kernel
def avoid(x: fr.i32, y: fr.i32, z: fr.i32, out: fr.InOut[fr.i32]):
    here = fr.global_id(0) == x and fr.global_id(1) == y and fr.global_id(2) == z
    assert not here, "keep out"
    fr.atomic_add(out, 0, 1)


@fr.kernel(workgroup_size=(8, 3, 2))
def avoid_together(x: fr.i32, y: fr.i32, z: fr.i32, out: fr.InOut[fr.i32]):
    fr.barrier()
    here = fr.global_id(0) == x and fr.global_id(1) == y and fr.global_id(2) == z
    assert not here, "keep out"
    fr.barrier()
    fr.atomic_add(out, 0, 1)


def failing_thread(dev, kernel, *args, **grid):
    """The thread that the error names, or None if the kernel passes."""
    try:
        run(dev, kernel, *args, **grid)
    except fr.KernelError as error:
        return re.search(r"assertion failed in thread (\d+|\(.*?\))", str(error))[1]
    return None


def test_an_assertion_gives_its_text_line_and_thread_and_the_thread_goes_on(dev):
    out = dev.zeros(1, fr.i32)
    with pytest.raises(fr.KernelError) as caught:
        run(dev, avoid, 777, 0, 0, out, threads=1000)
    first, where = str(caught.value).split("\n", 1)
    assert first == "kernel 'avoid': assertion failed in thread 777: keep out"
    source = inspect.getsource(inspect.getmodule(guarded)).split("\n")
    line = 1 + source.index('    assert not here, "keep out"')
    assert f"line {line}" in where and "assert not here" in where
    assert run(dev, avoid, 1000, 0, 0, out, threads=1000) == [2000]


def test_the_thread_has_an_id_for_each_axis_of_the_grid(dev):
    out = dev.zeros(1, fr.i32)
    for at, grid, name in [
        ((298, 0, 0), (299, 1, 1), "298"),
        ((17, 4, 0), (35, 5, 1), "(17, 4)"),
        ((0, 0, 2), (1, 1, 3), "(0, 0, 2)"),
        ((34, 3, 1), (35, 5, 3), "(34, 3, 1)"),
    ]:
        assert failing_thread(dev, avoid, *at, out, threads=grid) == name
    for at in (0, 0, 0), (13, 5, 3), (23, 1, 2):
        assert failing_thread(dev, avoid_together, *at, out, groups=(3, 2, 2)) == str(at)


def test_a_thread_s_first_fault_is_the_one_reported(dev):
    @fr.kernel
    def guarded_first(x: fr.Out[fr.i32]):
        i = fr.global_id()
        assert i < len(x)
        x[i] = 1

    @fr.kernel
    def guarded_late(x: fr.Out[fr.i32]):
        i = fr.global_id()
        x[i] = 1
        assert i < len(x)

    x, whole = guarded(dev, 40)
    assert 40 <= int(failing_thread(dev, guarded_first, x, threads=3000)) < 3000
    with pytest.raises(fr.KernelError, match="out of bounds for x"):
        run(dev, guarded_late, x, threads=3000)
    assert_guards_hold(whole)


def test_only_a_thread_that_reaches_an_assertion_can_fail_it(dev):
    @fr.kernel
    def maze(which: fr.i32, a: fr.i32, b: fr.i32, out: fr.Out[fr.i32]):
        i = fr.global_id()
        assert i < 45  # true in every thread, but not in every lane of the last gang
        if which == 0:
            if i == a:
                assert b == 0  # uniform, in a divergent branch
        elif which == 1:
            for j in range(i):
                assert j != a or i != b
        elif which == 2:
            for _ in range(a if i == 37 else 0):
                assert b == 0  # invariant, so it is hoisted
        elif which == 3:
            if i != a:
                return
            assert False  # noqa: B011
        out[0] = 1

    out = dev.zeros(1, fr.i32)
    for args, thread in [
        ((0, 21, 1), "21"), ((0, 21, 0), None), ((0, 45, 1), None),
        ((1, 19, 20), "20"), ((1, 20, 20), None), ((1, 3, 46), None),
        ((2, 5, 1), "37"), ((2, 0, 1), None), ((2, 5, 0), None),
        ((3, 44, 0), "44"), ((3, 45, 0), None),
    ]:  # fmt: skip
        assert failing_thread(dev, maze, *args, out, threads=45) == thread, args


def test_a_uniform_assertion_is_hoisted_and_still_fails(dev):
    @fr.kernel
    def rows(bad_row: fr.i32, trips: fr.i32, bad_trip: fr.i32, out: fr.Out[fr.i32]):
        assert fr.global_id(1) != bad_row
        for j in range(trips):
            assert j != bad_trip
        out[0] = 1

    out = dev.zeros(1, fr.i32)
    assert failing_thread(dev, rows, 2, 0, 0, out, threads=(64, 3)).endswith(", 2)")
    assert failing_thread(dev, rows, 3, 9, 8, out, threads=(64, 3))
    assert not failing_thread(dev, rows, 3, 9, 9, out, threads=(64, 3))


def test_an_assertion_s_text_is_never_in_the_source(dev):
    text = "\"'*/ %n \\ \\\n\0 é 数据 marker"

    @fr.kernel
    def refuse(x: fr.Out[fr.i32]):
        assert len(x) == 0, text

    with pytest.raises(fr.KernelError) as caught:
        run(dev, refuse, np.zeros(1, np.int32))
    assert "thread 0: " + text.replace("\0", "\\x00") in str(caught.value)
    assert "marker" not in dev.pipeline(refuse).source


def test_an_assertion_in_a_tape_names_each_replay_s_thread(dev):
    cb = dev.command_buffer()
    cb.dispatch(avoid, [fr.Param("x"), 0, 0, dev.zeros(1, fr.i32)], 100)
    cb.dispatch(avoid, [100, 0, 0, dev.zeros(1, fr.i32)], 100)
    tape = cb.capture()
    for x, work in [(x, tape.replay(x=x)) for x in (3, 99, 50)]:
        with pytest.raises(fr.KernelError, match=f"thread {x}:"):
            work.wait()
    tape.replay(x=100).wait()
