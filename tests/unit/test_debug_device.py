"""A debug device reports planted races and unwritten reads, and passes the corrected kernels.

A comment such as `# 1` marks a line that the error must quote, and gives its place in the error.
"""

import itertools
import linecache
import re
import time
from typing import Literal

import numpy as np
import pytest

import ferrule as fr
from common import bump, passes, saxpy
from ferrule._compile.emit.debug import source as emitter
from programs import assert_same_bits, generate, interpret, python_source, seeds
from programs.running import run, run_case


@pytest.fixture
def dev():
    with fr.Device("cpu", debug=True) as device:
        yield device
        device.synchronize(timeout=120)


def failure(dev, kernel, *args, **grid):
    with pytest.raises(fr.KernelError) as caught:
        run(dev, kernel, *args, **grid)
    return str(caught.value)


def assert_reports(message, what, lines=2):
    """The message says `what`, and quotes that many marked lines, in their order."""
    assert what in message
    quoted = re.findall(rf'File "{re.escape(__file__)}", line (\d+)', message)
    assert len(quoted) == lines
    for place, line in enumerate(quoted, 1):
        assert f"# {place}" in linecache.getline(__file__, int(line))


def floats(count):
    return np.arange(count, dtype=np.float32)


# Races


def reverse(size, fixed):
    @fr.kernel(workgroup_size=size)
    def reverse(x: fr.InOut[fr.f32]):
        tile = fr.shared(fr.f32, size)
        tile[fr.local_id()] = x[fr.global_id()]  # 2
        if fixed:
            fr.barrier()
        x[fr.global_id()] = tile[size - 1 - fr.local_id()]  # 1

    return reverse


@pytest.mark.parametrize("size", [2, 32, 256])
def test_a_missing_barrier_is_a_race_and_not_an_unwritten_read(dev, size):
    message, n = failure(dev, reverse(size, False), floats(2 * size), groups=2), size // 2
    assert_reports(
        message,
        f"kernel 'reverse': race on tile[{n}]: thread {n - 1} read tile[{n}] and thread {n} "
        f"wrote tile[{n}], with no barrier between; put fr.barrier() between the two",
    )
    got = run(dev, reverse(size, True), floats(2 * size), groups=2)
    assert got.tolist() == floats(2 * size).reshape(2, -1)[:, ::-1].ravel().tolist()


def neighbours(fixed):
    @fr.kernel(workgroup_size=32)
    def neighbours(out: fr.Out[fr.f32]):
        tile = fr.shared(fr.f32, 32)
        tile[fr.lane_id()] = fr.lane_id()  # 1
        total = fr.simd_sum(1.0)
        if fixed:
            fr.barrier()
        out[fr.lane_id()] = total + tile[fr.lane_id() ^ 1]  # 2

    return neighbours


def test_a_simd_operation_is_no_barrier(dev):
    message = failure(dev, neighbours(False), floats(32), groups=1)
    assert_reports(message, "thread 1 wrote tile[1] and thread 0 read tile[1]")
    assert run(dev, neighbours(True), floats(32), groups=1)[:3].tolist() == [33, 32, 35]


def reused(writer, fixed):
    @fr.kernel(workgroup_size=32)
    def reused(out: fr.Out[fr.f32]):
        cell = fr.shared(fr.f32, 1)
        if fr.local_id() == 0:
            cell[0] = 1.0
        fr.barrier()
        total = fr.simd_sum(cell[0])  # 1
        if fixed:
            fr.barrier()
        if fr.local_id() == writer:
            cell[0] = total  # 2
        fr.barrier()
        out[fr.local_id()] = cell[0]

    return reused


@pytest.mark.parametrize(("writer", "reader"), [(0, 1), (1, 0), (31, 0)])
def test_a_write_after_many_reads_races_whichever_reader_writes(dev, writer, reader):
    message = failure(dev, reused(writer, False), floats(32), groups=1)
    assert_reports(message, f"thread {reader} read cell[0] and thread {writer} wrote")
    assert run(dev, reused(writer, True), floats(32), groups=1).tolist() == [32] * 32


def tree_sum(fixed):
    @fr.kernel(workgroup_size=64)
    def tree_sum(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
        tile, i, step = fr.shared(fr.f32, 64), fr.local_id(), 32
        tile[i] = x[fr.global_id()]
        fr.barrier()
        while step > 0:
            if i < step:
                tile[i] += tile[i + step]  # 1 # 2
            if fixed or step > 8:
                fr.barrier()
            step //= 2
        if i == 0:
            out[fr.group_id()] = tile[0]

    return tree_sum


def test_a_reduction_that_trusts_lockstep_in_its_last_steps(dev):
    message = failure(dev, tree_sum(False), floats(128), floats(2), groups=2)
    assert_reports(message, "race on tile[1]: thread 0 read tile[1] and thread 1 wrote")
    assert run(dev, tree_sum(True), floats(128), floats(2), groups=2).tolist() == [2016, 6112]


@fr.kernel(workgroup_size=4)
def shift(x: fr.InOut[fr.f32]):
    i = fr.global_id()
    following = x[i + 1]  # 1
    fr.barrier()
    x[i] = following  # 2


def test_a_barrier_orders_global_memory_only_within_a_workgroup(dev):
    assert run(dev, shift, floats(5), groups=1).tolist() == [1, 2, 3, 4, 4]
    message = failure(dev, shift, floats(9), groups=2)
    assert_reports(message, "thread 3 read x[4] and thread 4 wrote x[4], from different")


@fr.kernel(workgroup_size=(4, 2))
def mirror(x: fr.InOut[fr.f32, Literal[2]]):
    row, column = fr.global_id(1), fr.global_id(0)
    value = x[column, row]  # 2
    x[row, column] = value  # 1


def test_indices_and_threads_are_given_by_axis(dev):
    message = failure(dev, mirror, floats(9).reshape(3, 3), threads=(3, 3))
    what = "race on x[0, 1]: thread (1, 0) wrote x[0, 1] and thread (0, 1) read x[0, 1]"
    assert_reports(message, what)


def test_the_advice_fits_the_race(dev):
    @fr.kernel
    def histogram(counts: fr.InOut[fr.f32]):
        counts[fr.global_id() % 2] += 1

    @fr.kernel(workgroup_size=4)
    def clear_and_mark(x: fr.Out[fr.f32]):
        x[fr.local_id()] = 0.0
        if fr.local_id() == 0:
            x[3] = 1.0

    assert "such as fr.atomic_add" in failure(dev, histogram, floats(2), threads=4)
    assert "or put fr.barrier() between" in failure(dev, clear_and_mark, floats(4), groups=1)


@fr.kernel
def flag_any(x: fr.In[fr.f32], found: fr.Out[fr.i32]):
    if x[fr.global_id()] > 7:
        found[0] = 1  # 1 # 2


def test_two_writes_of_the_same_value_race(dev):
    assert run(dev, flag_any, floats(9), np.zeros(1, np.int32), threads=9).tolist() == [1]
    message = failure(dev, flag_any, floats(10), np.zeros(1, np.int32), threads=10)
    assert_reports(message, "thread 8 wrote found[0] and thread 9 wrote found[0]")


@fr.kernel
def copy_fours(x: fr.In[fr.f32], out: fr.Out[fr.f32], step: fr.i32):
    fr.store(out, step * fr.global_id(), fr.load(x, 4 * fr.global_id(), 4))  # 1 # 2


def test_a_vector_races_at_the_element_that_overlaps(dev):
    assert run(dev, copy_fours, floats(8), -floats(8), 4, threads=2).tolist() == list(range(8))
    message = failure(dev, copy_fours, floats(8), floats(8), 3, threads=2)
    assert_reports(message, "race on out[3]: thread 0 wrote out[3] and thread 1 wrote")


def test_one_tensor_for_two_parameters(dev):
    x = dev.tensor(floats(9))
    assert run(dev, saxpy, x, x, 1.0, threads=9).tolist() == list(range(0, 18, 2))
    message = failure(dev, saxpy, x[1:], x[:8], 1.0, threads=8)
    assert "thread 0 read x[0] and thread 1 wrote y[1]" in message
    assert "'x' and 'y' were given the same memory" in message


@fr.kernel
def narrow(words: fr.In[fr.u32], bytes_: fr.Out[fr.u8], step: fr.i32):
    word = words[fr.global_id()]  # 2
    bytes_[step * fr.global_id() + 3] = word  # 1


def test_views_with_different_element_sizes(dev):
    words = dev.tensor(np.arange(4, dtype=np.uint32))
    assert run(dev, narrow, words, words.view(fr.u8), 4, threads=4)[3::4].tolist() == [0, 1, 2, 3]
    message = failure(dev, narrow, words, words.view(fr.u8), 5, threads=3)
    assert_reports(message, "thread 1 wrote bytes_[8] and thread 2 read words[2]")


def test_neighbouring_bytes_do_not_race(dev):
    got = run(dev, narrow, np.arange(5, dtype=np.uint32), np.zeros(8, np.uint8), 1, threads=5)
    assert got.tolist() == [0, 0, 0, 0, 1, 2, 3, 4]


def histogram(zeroed, waits):
    @fr.kernel(workgroup_size=64)
    def histogram(out: fr.InOut[fr.i32]):
        bins, i = fr.shared(fr.i32, 4), fr.local_id()
        if zeroed and i < 4:
            bins[i] = 0
        fr.barrier()
        fr.atomic_add(bins, i % 4, 1)  # 2
        if waits:
            fr.barrier()
        if i < 4:
            fr.atomic_add(out, i, bins[i])  # 1

    return histogram


def test_atomics_race_with_plain_accesses_and_not_with_each_other(dev):
    out = np.zeros(4, np.int32)
    assert run(dev, histogram(True, True), out, groups=3).tolist() == [48] * 4
    message = failure(dev, histogram(True, False), out, groups=3)
    what = "thread 0 read bins[0] and thread 4 atomically updated bins[0]"
    assert_reports(message, what)
    message = failure(dev, histogram(False, True), out, groups=3)
    assert "thread 0 atomically updated bins[0], which nothing wrote" in message


@fr.kernel(workgroup_size=1)
def last_one_sums(parts: fr.InOut[fr.f32], tickets: fr.InOut[fr.i32], out: fr.Out[fr.f32]):
    parts[fr.global_id()] = 1.0  # 1
    if fr.atomic_add(tickets, 0, 1) == 1:
        out[0] = parts[0] + parts[1]  # 2


def test_a_relaxed_atomic_does_not_publish_other_writes(dev):
    message = failure(dev, last_one_sums, floats(2), np.zeros(1, np.int32), floats(1), groups=2)
    assert_reports(message, "race on parts[0]")
    assert "which no barrier or atomic orders" in message


@fr.kernel(workgroup_size=8)
def spin(flag: fr.InOut[fr.i32]):
    if fr.local_id() == 7:
        flag[0] = 1  # 2
    while flag[0] == 0:  # 1
        pass


def test_a_thread_that_spins_on_a_later_one_is_a_race_and_no_hang(dev):
    message = failure(dev, spin, np.zeros(1, np.int32), threads=8)
    assert_reports(message, "thread 0 read flag[0] and thread 7 wrote flag[0]")


def test_accesses_of_different_dispatches_do_not_race(dev):
    x = dev.tensor(floats(64))
    with dev.command_buffer() as cb:
        cb.dispatch_groups(reverse(64, True), [x], 1)
        cb.dispatch_groups(reverse(64, True), [x], 1)
    assert x.numpy().tolist() == list(range(64))


@fr.kernel
def assign(x: fr.In[fr.f32], out: fr.Out[fr.f32]):
    value = x[fr.global_id()]  # 2
    out[fr.global_id()] = value  # 1


@fr.kernel(workgroup_size=(4, 4))
def assign_2d(x: fr.In[fr.f32, Literal[2]], out: fr.Out[fr.f32, Literal[2]]):
    row, column = fr.global_id(1), fr.global_id(0)
    value = x[row, column]  # 2
    out[row, column] = value  # 1


def test_strided_views_race_only_where_they_share_an_element(dev):
    t = dev.tensor(floats(24).reshape(4, 6))
    even, odd = t[:, ::2], t[:, 1::2]
    assert (run(dev, assign, even, odd, threads=12) == even.numpy()).all()
    assert (run(dev, assign_2d, odd, even, threads=(3, 4)) == odd.numpy()).all()
    # In both pairs, only the last element of the first view lies in the second.
    message = failure(dev, assign, t[:2, 1:5:3], t.reshape(-1)[10:14], threads=4)
    assert_reports(message, "thread 0 wrote out[0] and thread 3 read x[3]")
    message = failure(dev, assign_2d, t[:2, :3].T, t[1:, 2::3], threads=(2, 3))
    assert_reports(message, "thread (0, 0) wrote out[0, 0] and thread (1, 2) read x[2, 1]")


@fr.kernel(workgroup_size=(8, 4))
def flip(x: fr.InOut[fr.f32]):
    tile, row, column = fr.shared(fr.f32, (4, 8)), fr.local_id(1), fr.local_id(0)
    tile[row, column] = x[row * 8 + column]  # 2
    x[row * 8 + column] = tile[3 - row, column]  # 1


def test_a_shared_array_of_two_axes(dev):
    message = failure(dev, flip, floats(32), groups=1)
    assert_reports(message, "thread (0, 1) read tile[2, 0] and thread (0, 2) wrote tile[2, 0]")


@fr.kernel(workgroup_size=4)
def follow(links: fr.InOut[fr.i32], out: fr.Out[fr.f32]):
    i = fr.local_id()
    links[i] = i  # 2
    link = links[3 - i]  # 1
    out[link] = 1.0


def test_a_race_is_blamed_for_the_bad_index_that_it_causes(dev):
    message = failure(dev, follow, np.full(4, -1, np.int32), floats(4), threads=4)
    assert_reports(message, "thread 1 read links[2] and thread 2 wrote links[2]")


IDLE, READ, WRITE, ATOMIC = range(4)


@fr.kernel(workgroup_size=64)
def scripted(script: fr.In[fr.i32, Literal[3]], x: fr.InOut[fr.i32]):
    """Does `script[epoch, step, thread]` to `x[0]`. The SIMD operation interleaves the threads."""
    for epoch in range(script.shape[0]):
        for step in range(script.shape[1]):
            action, value = script[epoch, step, fr.global_id()], 0
            if action == READ:
                value = x[0]
            elif action == WRITE:
                x[0] = 1
            elif action == ATOMIC:
                fr.atomic_add(x, 0, 1)
            _ = fr.simd_sum(value)
        fr.barrier()


def test_random_accesses_race_exactly_if_some_pair_does(dev):
    rng, threads, verdicts = np.random.default_rng(0), [0, 1, 2, 40, 64, 65], []
    for _ in range(1500):
        script = np.zeros((3, 2, 128), np.int32)
        active = rng.choice(threads, rng.integers(2, 4), replace=False)
        for _ in range(rng.integers(2, 7)):
            action = rng.choice([READ, WRITE, ATOMIC], p=[0.5, 0.15, 0.35])
            script[rng.integers(3), rng.integers(2), rng.choice(active)] = action
        accesses = [(e, t, script[e, s, t]) for e, s, t in np.argwhere(script != IDLE)]
        races = {
            frozenset((t, u))
            for (e, t, a), (f, u, b) in itertools.combinations(accesses, 2)
            if t != u and (a != b or a == WRITE) and (e == f or t // 64 != u // 64)
        }
        verdicts.append(bool(races))
        if races:
            message = failure(dev, scripted, script, np.zeros(1, np.int32), groups=2)
            assert frozenset(map(int, re.findall(r"thread (\d+)", message))) in races
        else:
            run(dev, scripted, script, np.zeros(1, np.int32), groups=2)
    assert 0.2 < np.mean(verdicts) < 0.8


# Unwritten reads


@fr.kernel(workgroup_size=32)
def padded_sum(x: fr.In[fr.f32], out: fr.Out[fr.f32], limit: fr.i32):
    tile, i = fr.shared(fr.f32, 32), fr.local_id()
    if fr.global_id() < len(x):
        tile[i] = x[fr.global_id()]
    fr.barrier()
    value = tile[i]  # 1
    total = fr.simd_sum(value * 2 if fr.global_id() < limit else 0.0)
    if i == 0:
        out[fr.group_id()] = total  # 2


def test_shared_memory_is_fresh_in_each_workgroup_and_a_discarded_value_is_harmless(dev):
    assert run(dev, padded_sum, floats(40), floats(2), 40, groups=2).tolist() == [992, 568]
    message = failure(dev, padded_sum, floats(40), floats(2), 41, groups=2)
    assert_reports(message, "thread 40 read tile[8], which nothing wrote; shared")


@fr.kernel(workgroup_size=32)
def broadcast(out: fr.Out[fr.f32], source: fr.i32):
    tile = fr.shared(fr.f32)
    if fr.local_id() == 3:
        tile[3] = 5.0
    out[fr.local_id()] = fr.simd_shuffle(tile[fr.local_id()], source)  # 1


def test_a_shuffle_uses_only_its_source_lane(dev):
    options = {"groups": 1, "threadgroup_memory": [128]}
    assert run(dev, broadcast, floats(32), 3, **options).tolist() == [5] * 32
    message = failure(dev, broadcast, floats(32), 4, **options)
    assert_reports(message, "thread 4 read tile[4], which nothing wrote", lines=1)


def partial_sums(constant):
    @fr.kernel
    def partial_sums(out: fr.Out[fr.f32], count: fr.i32):
        sums = fr.local(fr.f32, 4)
        for k in range(4):
            if k < count - fr.global_id():
                sums[k] = k
        sums[3 if constant else len(out) + 1] += 1.0  # 1
        out[fr.global_id()] = sums[3]  # 2

    return partial_sums


@pytest.mark.parametrize("constant", [True, False], ids=["in registers", "in memory"])
def test_a_local_array_is_fresh_in_each_thread(dev, constant):
    kernel = partial_sums(constant)
    assert len(fr.ir.lower_for_emit(kernel.program).arrays) == (1 if constant else 2)
    assert run(dev, kernel, floats(2), 5, threads=2).tolist() == [4, 4]
    message = failure(dev, kernel, floats(2), 4, threads=2)
    assert_reports(message, "thread 1 read sums[3], which nothing wrote; a local")


@fr.func
def doubled(value: fr.i32):
    return 2 * value


@fr.kernel
def uses(out: fr.InOut[fr.i32], how: fr.i32):
    i = fr.global_id()
    if i == 0:
        best = 1
    if how == 0:
        out[i] = doubled(best)
    elif how == 1:
        out[best + i] = 1
    elif how == 2:
        if best > 0:
            out[i] = 1
    elif how == 3:
        for _ in range(best):
            out[i] += 1
    elif how == 4:
        fr.atomic_max(out, 0, best)
    elif how == 5:
        print(best)
    elif how == 6:
        assert best < 5
    elif how == 7:
        out[i] = best if i == 0 else 7
    elif how == 8:
        out[i] = i == 0 and best > 0
    else:
        out[i] = i != 0 or best > 1


@pytest.mark.parametrize("how", range(7))
def test_each_use_of_an_unassigned_variable(dev, how):
    message = failure(dev, uses, np.zeros(4, np.int32), how, threads=2)
    assert "thread 1 read the variable 'best', which nothing wrote" in message
    lines = ["doubled(", "best + i", "best > 0:", "range(", "atomic_max(", "print(", "assert"]
    assert lines[how] in message.splitlines()[2]


@pytest.mark.parametrize(("how", "expected"), [(7, [1, 7]), (8, [1, 0]), (9, [0, 1])])
def test_a_variable_on_the_side_that_python_would_skip_is_harmless(dev, how, expected):
    assert run(dev, uses, np.zeros(2, np.int32), how, threads=2).tolist() == expected


@fr.kernel(workgroup_size=4)
def scatter(out: fr.Out[fr.f32]):
    slots = fr.shared(fr.i32, 4)
    out[slots[fr.local_id()]] = 1.0  # 1


def test_an_unwritten_index_is_blamed_for_the_race_that_it_causes(dev):
    message = failure(dev, scatter, floats(4), groups=1)
    assert_reports(message, "thread 0 read slots[0], which nothing wrote", lines=1)


# The rest of the device


@fr.kernel(checked=False)
def unchecked(x: fr.InOut[fr.i32], index: fr.i32):
    assert index < 0
    x[index] = 2 ** x[0]


def test_an_unchecked_kernel_gets_bounds_checks_and_no_others(dev):
    assert run(dev, unchecked, np.int32([-1, 5]), 1).tolist() == [-1, 0]
    message = failure(dev, unchecked, np.int32([1, 5]), 1 << 30)
    assert f"index {1 << 30} is out of bounds for x, whose length is 2" in message


@fr.kernel(workgroup_size=(2, 2))
def talkative(x: fr.In[fr.f32]):
    column, row = fr.global_id(0), fr.global_id(1)
    print(f"{-row} {column == 0} {x[column]:.1f}")
    assert column + row < 4, "too far"


def test_assert_and_print(dev, capsys):
    run(dev, talkative, floats(4), threads=(2, 2))
    assert capsys.readouterr().out == "0 True 0.0\n0 False 1.0\n-1 True 0.0\n-1 False 1.0\n"
    message = failure(dev, talkative, floats(4), threads=(4, 2))
    assert "assertion failed in thread (3, 1): too far" in message


def test_tapes_indirect_commands_and_profiles(dev):
    x, counts = dev.tensor(floats(9)), dev.zeros(4, fr.u32)
    cb = dev.command_buffer()
    cb.dispatch(saxpy, [x[1:], x[:8], 1.0], fr.Param("threads"))
    tape = cb.capture()
    tape.replay(threads=1).wait()
    for _ in range(2):
        with pytest.raises(fr.KernelError, match="race"):
            tape.replay(threads=2).wait()

    icb = dev.indirect_command_buffer(2)
    icb.set(0, bump, [counts], 1, 4)
    icb.set(1, saxpy, [x[1:], x[:8], 1.0], 1, 2)
    cb = dev.command_buffer()
    with cb.binder() as b:
        b.execute_icb(icb, 0, 2)
    with pytest.raises(fr.KernelError, match="kernel 'saxpy': race"):
        cb.commit().wait()

    with dev.profile() as profile:
        assert run(dev, bump, counts, threads=4).tolist() == [2] * 4
    assert [timing.name for timing in profile.timings] == ["bump"]


def test_a_native_kernel_runs_unchecked(dev):
    source = "void count(unsigned* x, const FrGroup* group) { x[0] = 9; }"
    kernel = fr.NativeKernel("count", [fr.InOut[fr.u32]], cpu=source)
    assert run(dev, kernel, np.zeros(1, np.uint32), groups=3).tolist() == [9]


def test_the_cache_keeps_debug_binaries_apart(dev):
    kernel = reverse(32, False)
    with fr.Device("cpu", debug=False) as plain:
        assert run(plain, kernel, floats(32), groups=1)[0] == 31
    assert "race" in failure(dev, kernel, floats(32), groups=1)


def test_names_stay_out_of_the_source(dev):
    name = '*/ "x" \\'
    out = fr.ir.BufferDecl(name, 0, fr.ir.Access.WRITE_ONLY, fr.ir.MemoryKind.GLOBAL, fr.i32)
    zero = fr.ir.Const.of(0, fr.i32)
    program = fr.ir.Program([out], (2, 1, 1), [fr.ir.Store(name, [zero], zero)])
    assert name not in dev.pipeline(program).source
    assert f"race on {name}[0]" in failure(dev, program, np.zeros(1, np.int32), threads=2)


def test_the_deepest_nesting(dev):
    ir, zero = fr.ir, fr.ir.Const.of(0, fr.i32)
    out = ir.BufferDecl("out", 0, ir.Access.WRITE_ONLY, ir.MemoryKind.GLOBAL, fr.i32)
    body = [ir.Barrier(), ir.Store("out", [zero], ir.Var("unset"))]
    for level in range(199):
        once = ir.For(f"i{level}", zero, ir.Length("out"), ir.Const.of(1, fr.i32), body)
        body = [once if level % 2 else ir.If(ir.Apply(ir.Op.GT, [ir.Length("out"), zero]), body)]
    program = ir.Program([out], (1, 1, 1), [ir.DeclareVariable("unset", fr.i32), *body])
    assert "read a variable, which nothing wrote" in failure(dev, program, np.zeros(1, np.int32))


def test_a_million_threads(dev):
    count = 1 << 20
    x, y = dev.tensor(floats(count + 1)), dev.zeros(count)
    dev.pipeline(saxpy)
    start = time.process_time()
    assert (run(dev, saxpy, x, y, 2.0, threads=count) == 2 * floats(count)).all()
    assert time.process_time() - start < 5

    @fr.kernel
    def wrap_around(out: fr.Out[fr.f32]):
        out[fr.global_id() % len(out)] = 1.0

    message = failure(dev, wrap_around, y, threads=count + 1)
    assert f"thread 0 wrote out[0] and thread {count} wrote out[0]" in message


def test_shadow_memory_follows_what_is_touched_and_may_run_out():
    source = """
        import resource
        dev = fr.Device("cpu")
        assert dev.debug
        x = dev.empty(1 << 26, fr.u32)
        run(dev, store, [x, 1], 1).wait()
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (128 << 20), resource.RLIM_INFINITY))
        run(dev, store, [x, 2], 1000).wait()
        with pytest.raises(fr.OutOfMemoryError, match="debug it on a smaller grid"):
            run(dev, store, [x, 3], 1 << 24).wait()
        run(dev, bump, [x], 2).wait()
        assert values(x[:3]) == [4, 4, 3]
    """
    passes("cpu", source, FERRULE_DEBUG="1")


# Generated programs, which have no race and read nothing unwritten


@pytest.mark.slow
def test_generated_programs(dev, subtests):
    """Some index out of bounds on purpose, and the interpreter says which must therefore fail."""
    for seed in seeds(24, first=500):
        with subtests.test(seed=seed):
            case = generate(seed)
            run_case(dev, case, taped=seed % 3 == 0).assert_equals(interpret(case), case.program)


@pytest.mark.slow
def test_a_program_that_is_compiled_as_a_huge_one_has_the_plain_devices_bits(dev, monkeypatch):
    monkeypatch.setattr(emitter, "MAX_OPTIMISED", 0)
    case = generate(301)
    assert dev.pipeline(case.program).source.startswith(emitter.UNOPTIMISED)
    with fr.Device("cpu", debug=False) as plain:
        expected, outcome = run_case(plain, case), run_case(dev, case)
    assert not outcome.faulted
    for got, want in zip(outcome.args, expected.args, strict=True):
        assert_same_bits(np.asarray(got), np.asarray(want))


@pytest.mark.slow
def test_generated_python(dev, tmp_path):
    for seed in seeds(20, first=500):
        source, args = python_source.module(seed), python_source.arguments(seed)
        kernel = python_source.load(tmp_path / f"m{seed}.py", source).make()
        got = run(dev, kernel, *args, threads=python_source.THREADS)
        assert got.tolist() == python_source.in_cpython(source, args), f"seed {seed}"
