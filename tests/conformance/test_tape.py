import gc
import threading

import numpy as np
import pytest

import ferrule as fr
from common import affine, bump, capture, hold, store, u32, values, visit

N = fr.Param("n")


@fr.kernel
def prefix_sum(out: fr.Out[fr.u32], x: fr.In[fr.u32], n: fr.i32):
    i, total = fr.global_id(), fr.u32(0)
    for j in range(min(i + 1, n)):
        total += x[j]
    out[i] = total


def test_a_length_that_changes_with_every_replay(dev):
    data = np.random.default_rng(0).integers(0, 1000, 600)
    x, out, cb = u32(dev, data), dev.zeros(600, fr.u32), dev.command_buffer()
    cb.fill(out, 0)
    cb.dispatch(prefix_sum, [out, x, N], N)
    tape = cb.capture()
    for n in [0, *range(1, 601), 0, 5]:
        tape.replay(n=n)
        assert values(out) == [*data[:n].cumsum(), *[0] * (600 - n)]


@pytest.mark.parametrize("steps", [1, 5])
def test_queued_replays_each_see_their_own_values(dev, steps):
    x, cb, expected = u32(dev, [0]), dev.command_buffer(), 0
    for step in range(steps):
        cb.dispatch(affine, [x, x, N + step], 1)
    tape, release = cb.capture(), hold(dev)
    for n in range(1500):
        tape.replay(n=n)
        for step in range(steps):
            expected = (3 * expected + n + step) % 2**32
    release()
    assert values(x) == [expected]
    assert dev.stats().compiles + dev.stats().cache_hits == 1


def test_param_arithmetic_is_pythons(dev):
    def formulas(n, m):
        return n + 3, 100 - n, 2 * n * m + 99, (n - 20) // 3 + 50, 90 // m, np.int64(4) + n

    out, cb = dev.zeros((6, 1), fr.u32), dev.command_buffer()
    for row, formula in zip(out, formulas(N, fr.Param("m")), strict=True):
        cb.dispatch(store, [row, formula], 1)
    cb.capture().replay(n=np.int32(7), m=4)
    assert out.numpy().ravel().tolist() == list(formulas(7, 4))


def test_params_in_each_axis_of_a_grid(dev):
    counts, cb = dev.zeros((3, 4, 8), fr.u32), dev.command_buffer()
    cb.dispatch_threads(visit, [counts], (N, N // 2, 1))
    cb.dispatch_groups(visit, [counts], (1, 1, N - 4), (2, 1, 1))
    cb.capture().replay(n=7)
    expected = np.zeros(counts.shape)
    expected[:1, :3, :7] += 1
    expected[:3, :1, :2] += 1
    np.testing.assert_array_equal(counts.numpy(), expected)


def test_param_arithmetic_is_exact_or_refused(dev):
    x, cb = dev.zeros(1, fr.u32), dev.command_buffer()
    cb.dispatch(store, [x, N - fr.Param("m")], 1)
    tape = cb.capture()
    tape.replay(n=2**64 - 1, m=2**64 - 6)
    with pytest.raises(fr.BindError, match="must fit 64 bits"):
        tape.replay(n=2**70 + 7, m=2**70)
    assert values(x) == [5]


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({}, fr.BindError, "'n' has no value"),
        ({"n": 1, "m": 1}, fr.BindError, "no Param 'm'"),
        ({"n": -1}, fr.BindError, r"Param\('n'\) = -1 does not fit"),
        ({"n": 1.5}, fr.BindError, "1.5 does not fit"),
        ({"n": 0}, fr.BindError, "// 0"),
        ({"n": 9}, fr.DispatchError, r"- 1\) = -1"),
        ({"n": "1"}, TypeError, "n must be a number"),
    ],
)
def test_a_bad_value_queues_nothing(dev, params, error, message):
    x, cb = dev.zeros(8, fr.u32), dev.command_buffer()
    cb.dispatch(bump, [x], 8)
    cb.dispatch(store, [x[:1], N], 1)
    cb.dispatch(bump, [x], 8 // N - 1)
    tape, outer = cb.capture(), dev.command_buffer()
    with pytest.raises(error, match=message):
        tape.replay(**params)
    with pytest.raises(error, match=message):
        outer.execute(tape, **params)
    outer.commit().wait()
    assert not x.numpy().any()


def test_a_param_needs_a_tape_and_a_tape_takes_no_event(dev):
    x, cb = dev.zeros(1, fr.u32), dev.command_buffer()
    cb.dispatch(store, [x, N], 1)
    with pytest.raises(fr.BindError, match="capture"):
        cb.commit()
    cb.capture().replay(n=4)
    cb = dev.command_buffer()
    cb.dispatch(bump, [x], 1)
    cb.signal_event(dev.event(), 1)
    with pytest.raises(fr.StateError, match="events cannot be captured"):
        cb.capture()
    cb.commit()
    assert values(x) == [5]


def test_tapes_nest_and_pass_params_on(dev):
    x, cb = u32(dev, [1]), dev.command_buffer()
    inner = capture(dev, affine, [x, x, fr.Param("tape") + 1], 1)
    cb.execute(inner, tape=1)
    cb.execute(inner, tape=N * 10)
    outer = cb.capture()
    assert (len(outer), outer.barriers()) == (2, 1)
    outer.replay(n=2)
    with dev.command_buffer() as cb:
        cb.execute(outer, n=0)
    assert values(x) == [((5 * 3 + 21) * 3 + 2) * 3 + 1]


def test_rebind_moves_every_binding_inside_and_spares_queued_replays(dev):
    old, arena, cb = (
        u32(dev, [1, 2, 0, 0, 0, 0]),
        u32(dev, [0, 0, 5, 6, 0, 0, 0, 0]),
        dev.command_buffer(),
    )
    cb.dispatch(affine, [old[2:4], old[:2], N], 2)
    cb.copy(old[3:4], old[4:5])
    cb.fill(old[5:], 9)
    tape, release = cb.capture(), hold(dev)
    tape.replay(n=0)
    tape.rebind(old, arena[2:])
    tape.replay(n=1)
    release()
    assert values(old) == [1, 2, 3, 6, 6, 9]
    assert values(arena) == [0, 0, 5, 6, 16, 19, 19, 9]


def test_rebind_swaps_and_keeps_the_barriers_right(dev):
    a, b, c, d = (u32(dev, [value]) for value in (1, 0, 7, 0))
    cb = dev.command_buffer()
    cb.dispatch(affine, [b, a, 0], 1)
    cb.dispatch(affine, [d, c, 0], 1)
    tape = cb.capture()
    tape.replay()
    tape.rebind([(a, b), (b, a)])
    tape.replay()
    assert (tape.barriers(), values(a), values(d)) == (0, [9], [21])
    tape.rebind(c, a)
    tape.replay()
    assert (tape.barriers(), values(d)) == (1, [27])


def test_rebind_may_make_a_copy_overlap_itself(dev):
    x, other, cb = u32(dev, range(40_000)), dev.zeros(39_999, fr.u32), dev.command_buffer()
    cb.copy(x[:-1], other)
    tape = cb.capture()
    tape.rebind(other, x[1:])
    tape.replay()
    assert values(x) == [0, *range(39_999)]


@pytest.mark.parametrize("tuned", "01")
@pytest.mark.parametrize("rows", [1, 8])
def test_rebind_keeps_an_ops_output_off_its_inputs(dev, monkeypatch, tuned, rows):
    monkeypatch.setenv("FERRULE_TUNED", tuned)
    x, out, cb = dev.tensor(np.ones((rows, 64))), dev.zeros((rows, 64)), dev.command_buffer()
    fr.ops.matmul(cb, x, dev.tensor(np.ones((64, 64))), out)
    tape = cb.capture()
    tape.replay()
    with pytest.raises(fr.BindError, match="overlap another of its tensors"):
        tape.rebind(out, x)
    tape.rebind([(x, out), (out, x)])
    tape.replay()
    assert (x.numpy() == 64 * 64).all()


def test_rebind_may_put_an_elementwise_op_exactly_in_place(dev):
    x, out, cb = u32(dev, [1, 2, 3]), dev.zeros(2, fr.u32), dev.command_buffer()
    fr.ops.add(cb, x[:2], x[:2], out)
    tape = cb.capture()
    with pytest.raises(fr.BindError, match="overlap another of its tensors"):
        tape.rebind(out, x[1:])
    tape.rebind(out, x[:2])
    tape.replay()
    assert values(x) == [2, 4, 3]


def test_a_refused_rebind_changes_nothing(dev):
    x, y = dev.zeros(4, fr.u32), dev.zeros(8, fr.u32)
    tape = capture(dev, bump, [x], 4)
    cases = [
        ("same dtype and shape", x, y),
        ("same dtype and shape", x, y[:4].view(fr.f32)),
        ("binds nothing", y[:4], x),
        ("straddles", x[:2], y[:2]),
        ("not aligned", x.view(fr.u8), y.view(fr.u8)[1:17]),
        ("overlap", [(x, y[:4]), (x, y[4:])], None),
    ]
    for message, old, new in cases:
        with pytest.raises(fr.BindError, match=message):
            tape.rebind(old, new)
    tape.replay()
    assert values(x) == [1] * 4 and not y.numpy().any()


def test_work_and_tapes_keep_alive_what_they_use(dev):
    def define():
        @fr.kernel
        def double(out: fr.Out[fr.u32], x: fr.In[fr.u32]):
            out[fr.global_id()] = 2 * x[fr.global_id()]

        return double

    out, release = dev.zeros((2, 256), fr.u32), hold(dev)
    capture(dev, define(), [out[0], u32(dev, range(256))], 256).replay()
    tape = capture(dev, define(), [out[1], u32(dev, range(256))], 256)
    gc.collect()
    litter = [u32(dev, [99] * 256) for _ in range(8)]
    tape.replay()
    release()
    assert values(out) == [list(range(0, 512, 2))] * 2
    del tape, litter
    assert dev.stats().bytes_in_use == out.nbytes


def test_one_thread_records_another_replays_and_a_third_frees(dev):
    x, tapes = dev.zeros(1, fr.u32), []
    for step in (
        lambda: tapes.append(capture(dev, bump, [x], 1)),
        lambda: tapes[0].replay(),
        tapes.clear,
    ):
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
    assert values(x) == [1]


@pytest.mark.parametrize(("n", "shown"), [(1, "-2"), (5.0, "the float 2")])
def test_a_bad_extent_names_its_param(dev, n, shown):
    tape = capture(dev, store, [u32(dev, [0, 0]), 1], N - 3)
    with pytest.raises(fr.DispatchError, match=rf"Param\('n'\) - 3\) = {shown}; .* 4294967295$"):
        tape.replay(n=n)
