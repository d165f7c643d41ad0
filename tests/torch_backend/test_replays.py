"""`Replays` gives right results wherever torch's tensors lie, and keeps none of them."""

import gc
import os
import random
import signal
import threading
import time
import weakref

import pytest

import ferrule as fr
from common import hold

torch = pytest.importorskip("torch")

from ferrule.torch._devices import DTYPES, device_for  # noqa: E402
from ferrule.torch._replays import Recipe, Replays, Result  # noqa: E402

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
CUDA = torch.device("cuda")


@fr.kernel
def add(x: fr.In[fr.f32], y: fr.In[fr.f32], out: fr.Out[fr.f32], a: fr.f32):
    i = fr.global_id()
    out[i] = x[i] + a * y[i]


@fr.kernel
def mix(out: fr.InOut[fr.f32], x: fr.In[fr.f32]):
    """One thread does it all, so that arrays which overlap make no race."""
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    for i in range(len(out)):
        out[i] = (out[i] * 3.0 + total) % 101.0


@fr.kernel
def gather(table: fr.In[fr.f32], ids: fr.In[fr.i64], out: fr.Out[fr.f32]):
    i = fr.global_id()
    assert ids[i] < len(table), "the index is out of range"
    out[i] = table[min(fr.i32(ids[i]), len(table) - 1)]


@fr.kernel
def slow_copy(x: fr.In[fr.f32], out: fr.Out[fr.f32], rounds: fr.i32):
    """Idles before it reads `x`. A xorshift never reaches 0 from 1."""
    state = fr.u32(1)
    for _ in range(rounds):
        state ^= state << 13
        state ^= state >> 17
        state ^= state << 5
    if state != 0:
        out[fr.global_id()] = x[fr.global_id()]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def where(request):
    return torch.device(request.param)


def device_of(where):
    on_metal = where.type == "cpu" and os.environ.get("FERRULE_DEVICE") == "metal"
    return device_for(where, "metal" if on_metal else None)


def replays(where, plan):
    return Replays(device_of(where), where, plan)


def like(t):
    return Result(t.shape, torch.empty(t.shape).stride(), t.dtype)


def view(flat, layout):
    shape, strides = layout
    return fr.Tensor(flat.buffer, flat.dtype, shape, flat.offset, [4 * s for s in strides])


class Sum:
    """Plans x + 2 * a * y, through the arena, and counts its calls."""

    def __init__(self, spare_bytes=0):
        self.plans, self.records, self.spare_bytes = 0, 0, spare_bytes

    def __call__(self, args, aliased):
        self.plans += 1
        layouts = [(tuple(t.shape), t.stride()) for t in args[:2]]
        n, a = args[0].numel(), args[2]

        def record(cb, arguments, results, arena):
            self.records += 1
            assert arguments[2] is None and arena.dtype is fr.u8
            if n:
                assert arena.gpu_address % 256 == 0
                x, y = map(view, arguments, layouts)
                middle = arena[: 4 * n].view(fr.f32)
                cb.dispatch(add, [x, y, middle, float(a)], n)
                cb.dispatch(add, [middle, y, results[0], float(a)], n)

        return Recipe([like(args[0])], frozenset(), 4 * n + self.spare_bytes, record)


def plan_gather(args, aliased):
    n = args[1].numel()

    def record(cb, arguments, results, arena):
        cb.dispatch(gather, [*arguments, *results], n)

    return Recipe([Result((n,), (1,), torch.float32)], frozenset(), 0, record)


def plan_slow_copy(args, aliased):
    n, rounds = args[0].numel(), args[1]

    def record(cb, arguments, results, arena):
        cb.copy(arguments[0], arena.view(fr.f32))
        cb.dispatch(slow_copy, [arena.view(fr.f32), results[0], rounds], n)

    return Recipe([like(args[0])], frozenset(), 4 * n, record)


def integers(where, *shape):
    return torch.randint(100, shape, device=where).float()


def settle(where):
    if where.type == "cuda":
        torch.cuda.synchronize()


def test_devices_are_shared_and_impossible_pairs_are_refused():
    cpu = torch.device("cpu")
    assert device_for(cpu, None) is device_for(cpu, "cpu") and device_for(cpu).backend == "cpu"
    for place, name in (cpu, "cuda"), (cpu, "cpu:1"), (torch.device("mps"), "cpu"):
        with pytest.raises(fr.UnavailableError, match=f"'{name}' cannot use tensors"):
            device_for(place, name)
    with pytest.raises(fr.UnavailableError, match="meta tensors"):
        device_for(torch.device("meta"), None)


def test_tensors_that_move_are_followed_without_recording_again(where):
    plan = Sum()
    run, weight = replays(where, plan), torch.nn.Parameter(integers(where, 5, 8))
    calls = []
    for turn in range(6):
        if turn % 2:
            weight.data = integers(where, 5, 8)
        x = integers(where, 5, 8)
        calls.append((x, weight.data, run(x, weight, 3)[0]))
    for x, y, result in calls:
        assert torch.equal(result, x + 6 * y) and not result.requires_grad
    assert (plan.plans, plan.records) == (1, 1)


def test_each_part_of_the_signature_counts(where):
    plan, base = Sum(), integers(where, 64)
    run, x = replays(where, plan), base[:16].view(4, 4)
    others = [x, x.T, base[1:17].view(4, 4), base[:4].expand(4, 4), base[:32:2].view(4, 4)]
    cases = [(x, y, 1) for y in others] + [(x, x, a) for a in (2, 1.0, True, 0.0, -0.0)]
    cases += [(base[:0], base[:0], 1), (base[0], base[4], 1), (base[:16], base[:16], 1)]
    for x, y, a in 2 * cases:
        assert torch.equal(run(x, y, a)[0], x + 2 * a * y)
    assert plan.plans == plan.records == len(cases)


def test_every_dtype_arrives_flat_and_results_have_their_strides(where):
    def plan(args, aliased):
        def record(cb, arguments, results, arena):
            assert [(t.dtype, t.shape) for t in (*arguments, *results)] == [(ours, (6,))] * 2
            cb.copy(arguments[0], results[0])

        return Recipe([Result((3, 2), (1, 3), theirs)], frozenset(), 0, record)

    run = replays(where, plan)
    for theirs, ours in DTYPES.items():  # noqa: B007
        x = torch.arange(6).to(theirs).view(2, 3)
        (result,) = run(x.to(where))
        assert result.stride() == (1, 3) and result.cpu().T.tolist() == x.tolist()


def test_the_least_recently_used_tape_goes(where):
    plan, x = Sum(), integers(where, 4)
    run = replays(where, plan)
    for a in [*range(32), 0, 32, 0, *range(2, 33)]:
        run(x, x, a)
    assert plan.plans == 33
    run(x, x, 1)
    assert plan.plans == 34


def test_arguments_that_were_tied_at_recording_may_part(where):
    plan, x, y = Sum(), integers(where, 8), integers(where, 8)
    run = replays(where, plan)
    for a, b in (x, x), (x, y), (y, y), (y, x):
        assert torch.equal(run(a, b, 1)[0], a + 2 * b)
    assert plan.records == 1


def test_written_arguments_may_come_to_overlap_in_any_way(where):
    planned = []

    def plan(args, aliased):
        planned.append(aliased)

        def record(cb, arguments, results, arena):
            a, b, c, d = arguments
            cb.dispatch(mix, [a, b], 1)
            cb.dispatch(mix, [a, a], 1)
            cb.copy(d, c)  # independent of the others, unless the arguments overlap
            cb.dispatch(mix, [a, b], 1)

        return Recipe([], frozenset({0, 2}), 0, record)

    run, rng = replays(where, plan), random.Random(0)
    memory = integers(where, 96)
    expected = memory.cpu().clone()
    starts = [0, 8, 16, 24]
    for turn in range(120):
        for moving in rng.sample(range(4), rng.choice([1, 1, 4]) if turn else 0):
            starts[moving] = 4 * rng.randrange(23)
        assert run(*(memory[start : start + 8] for start in starts)) == []
        a, b, c, d = (expected[start : start + 8] for start in starts)
        a.copy_((a * 3 + b.sum()) % 101)
        a.copy_((a * 3 + a.sum()) % 101)
        c.copy_(d.clone())
        a.copy_((a * 3 + b.sum()) % 101)
        assert torch.equal(memory.cpu(), expected), starts
        assert turn or planned == [False]
    assert planned == [False, True]


def test_only_declared_arguments_are_written_and_their_versions_rise(where):
    def plan_for(writes):
        return lambda *_: Recipe([], frozenset(writes), 0, lambda cb, t, *_: cb.copy(t[0], t[1]))

    x, y = integers(where, 4), integers(where, 4)
    with pytest.raises(fr.BindError, match="read-only"):
        replays(where, plan_for([]))(x, y)
    with pytest.raises(ValueError, match="writes argument 2"):
        replays(where, plan_for([2]))(x, y)
    run, before = replays(where, plan_for([1])), (x._version, y._version)
    run(x, y)
    assert torch.equal(x, y) and (x._version, y._version) == (before[0], before[1] + 1)
    with torch.inference_mode():
        run(x, z := torch.zeros(4, device=where))
    assert torch.equal(x, z)


def test_a_thousand_arguments(where):
    def plan(args, aliased):
        def record(cb, arguments, results, arena):
            for n, argument in enumerate(arguments):
                cb.copy(argument, results[0][n : n + 1])

        return Recipe([Result((len(args),), (1,), torch.float32)], frozenset(), 0, record)

    run = replays(where, plan)
    tensors = list(torch.arange(4000.0, device=where).view(1000, 4)[:, 0])
    for _ in range(3):
        random.shuffle(tensors)
        assert torch.equal(run(*tensors)[0], torch.stack(tensors))


def test_nothing_of_torch_is_kept_and_the_arena_goes_with_the_last_user(where):
    def in_use():
        settle(where)
        return device_of(where).stats().bytes_in_use >> 20

    gc.collect()
    before, x = in_use(), integers(where, 8)
    small, large = replays(where, Sum(4 << 20)), replays(where, Sum(8 << 20))
    for run, megabytes in (small, 4), (large, 8), (small, 8):
        (result,) = run(x, x, 1)
        assert torch.equal(result, 3 * x) and megabytes <= in_use() - before < megabytes + 4
    storages = [weakref.ref(t.untyped_storage()) for t in (x, result)]
    del x, result
    assert [storage() for storage in storages] == [None, None]

    plan = Sum()
    plan.owner = replays(where, plan)  # a cycle through the native object
    plan.owner(*[integers(where, 8)] * 2, 1)
    del run, small, large, plan
    gc.collect()
    assert in_use() == before


def test_an_error_from_planning_or_recording_changes_nothing(where):
    failing, working = {"plan", "record"}, Sum()

    def fail_once(stage):
        if stage in failing:
            failing.remove(stage)
            raise KeyError(stage)

    def plan(args, aliased):
        fail_once("plan")
        recipe = working(args, aliased)
        return recipe._replace(record=lambda *a: recipe.record(*a) or fail_once("record"))

    run, x = replays(where, plan), integers(where, 4)
    submissions = device_of(where).stats().submissions
    for stage in "plan", "record":
        with pytest.raises(KeyError, match=stage):
            run(x, x, 1)
    assert device_of(where).stats().submissions == submissions
    assert torch.equal(run(x, x, 1)[0], 3 * x)


def test_tensors_that_cannot_be_shared_are_refused(where):
    run, x = replays(where, Sum()), integers(where, 4)
    run(x, x, 1)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for tensor, words in [
        (x._neg_view(), "negative bit"),
        (torch.nn.Parameter(x._neg_view()), "negative bit"),
        (x.double(), "torch.float64"),
        (torch.ones(4, dtype=torch.complex64, device=where).conj(), "torch.complex64"),
        (x.cpu().to_sparse().to(where), "sparse"),
        (x.to("meta"), "on meta"),
        (freed, "no memory"),
        *[(x.cpu(), "on cpu")] * x.is_cuda,
    ]:
        with pytest.raises(fr.BindError, match=f"argument 1 .*{words}"):
            run(x, tensor, 1)
    with pytest.raises(TypeError, match="argument 2 must be a tensor or a number, not str"):
        run(x, x, "1")
    with pytest.raises(fr.BindError, match="beyond int64"):
        run(x, x, 2**63)
    assert torch.equal(run(x, x, 1)[0], 3 * x)


def test_a_profile_times_the_commands(where):
    run, x = replays(where, Sum()), integers(where, 4)
    run(x, x, 1)
    with device_of(where).profile() as profile:
        assert torch.equal(run(x + 1, x, 1)[0], 3 * x + 1)
    assert [timing.name for timing in profile.timings] == ["add", "add"]


def test_a_held_queue_is_refused_since_the_call_could_not_be_interrupted(where):
    run, x = replays(where, Sum()), integers(where, 4)
    release = hold(device_of(where))
    with pytest.raises(fr.StateError, match="must start at once"):
        run(x, x, 1)
    release()
    assert torch.equal(run(x, x, 1)[0], 3 * x)


def test_a_bad_index_is_raised_once_as_torch_would(where):
    run, table = replays(where, plan_gather), integers(where, 4)
    good, bad = torch.tensor([[3, 0], [1, 4]], device=where)
    if where.type == "cuda":
        run(table, bad)
        settle(where)
    with pytest.raises(IndexError, match="the index is out of range") as raised:
        run(table, bad)
    assert isinstance(raised.value, RuntimeError) and isinstance(raised.value, fr.KernelError)
    assert torch.equal(run(table, good)[0], table[good])


@pytest.mark.parametrize("stack_bytes", [0, 512 << 10])
def test_threads_share_a_tape_and_the_arena(where, stack_bytes):
    run, wrong = replays(where, plan_slow_copy), []

    def work(number):
        stream = torch.cuda.Stream() if where.type == "cuda" else None
        with torch.cuda.stream(stream):
            inputs = [
                torch.full((64 << number % 2,), 100.0 * number + n, device=where) for n in range(40)
            ]
            results = [run(x, 2000)[0] for x in inputs]
            wrong.append(sum(not torch.equal(*pair) for pair in zip(inputs, results, strict=True)))

    usual = threading.stack_size(stack_bytes)
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    threading.stack_size(usual)
    for thread in threads:
        thread.join()
    assert wrong == [0] * 4


def test_a_signal_does_not_leave_work_running_on_freed_memory():
    cpu = torch.device("cpu")
    run, x = replays(cpu, plan_slow_copy), torch.ones(1)
    run(x, 100_000_000)
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run(x, 100_000_000)
            time.sleep(60)
    finally:
        signal.signal(signal.SIGUSR1, handler)
    device_of(cpu).synchronize(timeout=0)


def test_kernels_keep_denormals_that_the_caller_flushes():
    cpu = torch.device("cpu")
    run, x = Replays(device_for(cpu), cpu, Sum()), torch.tensor([1], dtype=torch.int32)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        (result,) = run(*[x.view(torch.float32)] * 2, 1)
        assert (x.view(torch.float32) * 3).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert result.view(torch.int32).item() == 3


@needs_cuda
@pytest.mark.parametrize("on_default", [True, False])
def test_cuda_work_follows_the_current_stream_with_no_host_wait(on_default):
    run, stream = (
        replays(CUDA, Sum()),
        torch.cuda.current_stream() if on_default else torch.cuda.Stream(),
    )
    with torch.cuda.stream(stream):
        for cycles in 1, 400_000_000:  # the first turn loads the kernels and fills torch's cache
            x = torch.zeros(1024, device=CUDA)
            torch.cuda._sleep(cycles)
            for _ in range(5):
                x = run(x + 1, x, 0)[0] * 2
            assert cycles == 1 or not stream.query()
            assert x.tolist() == [62.0] * 1024


@needs_cuda
def test_a_cuda_graph_captures_the_work_and_keeps_what_it_needs():
    device = device_for(CUDA)

    def plan(args, aliased):
        def record(cb, arguments, results, arena):
            constant, middle = device.full(256, 2.0), arena.view(fr.f32)
            cb.fill(middle, 0)
            for _ in range(10):
                cb.dispatch(add, [middle, constant, middle, 1.0], 256)
            cb.dispatch(add, [arguments[0], middle, results[0], 1.0], 256)

        return Recipe([like(args[0])], frozenset(), 1024, record)

    run, x, graph = replays(CUDA, plan), integers(CUDA, 256), torch.cuda.CUDAGraph()
    run(x)
    with torch.cuda.graph(graph):
        y = run(run(x + 1)[0])[0] * 2
    assert torch.equal(run(x)[0], x + 20)
    del run
    gc.collect()
    settle(CUDA)
    held = device.stats().bytes_in_use
    others = [device.full(256, -1.0) for _ in range(8)]  # would take the constants' memory
    device.synchronize()
    for _ in range(2):
        x.copy_(integers(CUDA, 256))
        graph.replay()
        assert torch.equal(y, 2 * (x + 41))
    del graph, others
    settle(CUDA)
    deadline = time.monotonic() + 10
    while device.stats().bytes_in_use >= held:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@needs_cuda
def test_a_bad_index_in_a_cuda_graph_comes_from_the_next_call():
    run, table, graph = replays(CUDA, plan_gather), integers(CUDA, 4), torch.cuda.CUDAGraph()
    good, ids = torch.tensor([[3, 0], [1, 4]], device=CUDA)
    run(table, good)
    with torch.cuda.graph(graph):
        run(table, ids)
    for _ in range(2):
        graph.replay()
        settle(CUDA)
        with pytest.raises(IndexError, match="the index is out of range"):
            run(table, good)
        assert torch.equal(run(table, good)[0], table[good])
