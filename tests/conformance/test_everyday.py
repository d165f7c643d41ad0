"""Showing, making and converting tensors, launching one kernel, and labels."""

import json
import sys
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule as fr
from common import capture, hold, saxpy, store, visit


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (1001,), (7, 5, 40), (2, 600)])
@pytest.mark.parametrize("dtype", [fr.f32, fr.bf16, fr.i64, fr.bool_])
def test_str_is_numpys(dev, shape, dtype):
    array = np.random.default_rng(0).normal(0, 50, shape).astype(dtype.dtype)
    tensor = dev.tensor(array)
    assert (str(tensor), f"{tensor.T}") == (str(np.array(array)), str(np.array(array).T))


def test_str_copies_only_what_it_shows_and_repr_never_waits(dev):
    x = dev.ones(3, fr.i32)
    assert str(x[0].broadcast_to((2**30, 2**30))).startswith("[[1 1 1 ... 1 1 1]")
    release = hold(dev)
    x[0] = 5
    assert repr(x) == f"<ferrule.Tensor i32[3] on {dev.backend}>"
    assert repr(x[::2]) == f"<ferrule.Tensor i32[2] with strides (8,) on {dev.backend}>"
    release()
    assert str(x) == "[5 1 1]"
    dev.close()
    assert str(x) == repr(x)


def test_numbers_and_lists(dev):
    x = dev.tensor([[1.5, -2.75]], fr.bf16)
    assert (x[0, 1].item(), float(x[:, 0]), int(x[0, 1]), x.tolist()) == (
        -2.75,
        1.5,
        -2,
        [[1.5, -2.75]],
    )
    assert {type(x[0, 0].item()), type(x.tolist()[0][0])} == {float}
    assert (dev.full((), 2**64 - 1, fr.u64).item(), f"{x[0, 1]:.1f}") == (2**64 - 1, "-2.8")
    with pytest.raises(fr.BindError, match=r"has 2 elements.*index it first"):
        float(x)


def test_assignment_broadcasts_as_numpys(dev):
    array = np.zeros((3, 4), np.int32)
    tensor = dev.tensor(array)
    for target, values in (array, np.array), (tensor, dev.tensor):
        target[0] = 1
        target[:, ::2] = [[2], [3], [4]]
        target[2, 3] = np.int64(5)
        target[1:, 1] = values([[6.9, -7.9]])
        target[:2, 2:] = target[2, :2]
    assert_array_equal(tensor.numpy(), array)
    for value in [1, 2], dev.zeros(2, fr.i32):
        with pytest.raises(fr.BindError, match=r"\(2,\) does not broadcast to \(4,\)"):
            tensor[0] = value
    with pytest.raises(fr.BindError, match=r"0\.5"):
        tensor[0] = 0.5


def test_astype_converts_any_view_into_new_memory(dev):
    array = np.random.default_rng(0).normal(0, 100, (70, 90)).astype(np.float32)
    x = dev.tensor(array)
    assert_array_equal(x.T.astype(fr.bf16).numpy(), array.T.astype(ml_dtypes.bfloat16), strict=True)
    assert_array_equal(
        x[:, ::2].astype("int8").numpy(), array[:, ::2].clip(-128, 127).astype(np.int8)
    )
    assert x[:0].astype(fr.u8).shape == (0, 90)
    assert x.contiguous() is x and not x.astype(fr.f32).overlaps(x)


def test_constructors(dev):
    for made, expected in [
        (dev.ones((2, 1)), np.ones((2, 1), np.float32)),
        (dev.ones(2, fr.bool_), np.ones(2, bool)),
        (dev.full(2, 7), np.full(2, 7)),
        (dev.full(2, True), np.full(2, True)),
        (dev.full(2, -np.inf), np.full(2, -np.inf, np.float32)),
        (dev.full(3, 0.1, fr.bf16), np.full(3, 0.1, ml_dtypes.bfloat16)),
        (dev.arange(3), np.arange(3)),
        (dev.arange(5, 0, -2, fr.i8), np.arange(5, 0, -2, np.int8)),
        (dev.arange(0, 1, 0.25), np.arange(0, 1, 0.25, np.float32)),
        (dev.arange(-1), np.arange(0)),
        (dev.arange(0.0), np.zeros(0, np.float32)),
        (dev.arange(np.uint64(2)), np.arange(2)),
        (dev.arange(2**62, 2**62 + 2), np.array([2**62, 2**62 + 1])),
        (dev.arange(2**61 + 1, -1, -(2**61) - 1), np.array([2**61 + 1, 0])),
        (dev.arange(1, -2, -1, fr.f16), np.float16([1, 0, -1])),
        (dev.arange(2**64 - 1, 2**64, dtype=fr.u64), np.uint64([2**64 - 1])),
        (dev.zeros_like(dev.ones((2, 3), fr.f16).T), np.zeros((3, 2), np.float16)),
        (dev.zeros_like(np.ones(2), fr.u8), np.zeros(2, np.uint8)),
    ]:
        assert_array_equal(made.numpy(), expected, strict=True)
    assert dev.empty_like(dev.ones((2, 3)).T).strides == (8, 4)
    with pytest.raises(fr.BindError, match=r"300.*does not fit u8"):
        dev.full(2, 300, fr.u8)
    with pytest.raises(fr.BindError, match="step is 0"):
        dev.arange(0, 3, 0)
    with pytest.raises(TypeError, match="dtype="):
        dev.arange(5, fr.i32)
    with pytest.raises(fr.BindError, match="does not fit i64"):
        dev.arange(2**63 - 1, 2**63 + 1)
    with pytest.raises(fr.OutOfMemoryError, match="shorter range"):
        dev.arange(2**62)
    with pytest.raises(TypeError, match="one number"):
        dev.full(2, [1, 2])
    with pytest.raises(TypeError, match="not list"):
        dev.empty_like([1])


def test_dtypes_equal_numpys():
    assert fr.f32 == np.float32 == fr.f32 == np.dtype("f4") == fr.f32
    assert fr.bf16 == ml_dtypes.bfloat16 and fr.bool_ == np.bool_ and fr.i64 == np.longlong
    for other in np.float64, np.int32, np.floating, np.dtype(">f4"), fr.i32, float, None, "f32":
        assert fr.f32 != other and not (fr.f32 == other)  # noqa: SIM201


def test_a_tensor_has_no_arithmetic(dev):
    x = dev.ones(2)
    for operate in lambda: x + 1, lambda: 2.0 * x, lambda: x @ x, lambda: -x, lambda: x < 1:
        with pytest.raises(TypeError, match=r"ferrule\.ops"):
            operate()
    assert (x + np.ones(2)).tolist() == [2, 2]  # NumPy's own operator, on a copy


# One dispatch


def test_a_launch_commits_exactly_that_many_threads(dev):
    counts, out = dev.zeros((3, 4, 6), fr.u32), dev.zeros(300, fr.u32)
    assert isinstance(visit[5, 3, 2](counts), fr.Submitted)
    store[np.int64(257)](fr.Write(out), 9).wait()
    assert (counts.numpy().sum(), counts[:2, :3, :5].numpy().min()) == (30, 1)
    assert out.tolist() == [9] * 257 + [0] * 43
    assert dev.stats().submissions == 2


def test_a_bad_launch_submits_nothing(dev):
    x = dev.zeros(4)
    with pytest.raises(fr.BindError, match="takes 3 arguments"):
        saxpy[4](x, x)
    with pytest.raises(fr.BindError, match="device of its tensors"):
        saxpy[4](1, 2, 3)
    with pytest.raises(TypeError, match=r"dev\.tensor"):
        saxpy[4](np.zeros(4), np.zeros(4), 1)
    with pytest.raises(TypeError, match=r"by position; .*kernel\.specialize\(N=3\)"):
        saxpy[4](x, x, a=1)
    with pytest.raises(TypeError, match="not None"):
        saxpy[None](x, x, 1)
    with pytest.raises(fr.DispatchError, match="-1"):
        saxpy[-1](x, x, 1)
    with pytest.raises(fr.BindError, match="Param 'a'"):
        saxpy[4](x, x, fr.Param("a"))
    with fr.Device("cpu") as other, pytest.raises(fr.BindError, match="another device"):
        saxpy[4](x, other.zeros(4), 1)
    assert dev.stats().submissions == 0


@pytest.mark.parametrize(
    "scalar",
    [np.float32(1.5), np.float64(1.5), np.float16(1.5), fr.bf16(1.5), np.uint64(3), np.True_],
)
def test_a_numpy_scalar_runs_no_python_after_its_first_use(dev, scalar):
    x, y, calls = dev.ones(1), dev.zeros(1), []
    with dev.command_buffer() as cb:
        cb.dispatch(saxpy, [x, y, scalar], np.int32(1))
        args, threads = [x, y, scalar], np.int32(1)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            cb.dispatch(saxpy, args, threads)
        finally:
            sys.setprofile(None)
    assert (calls, y.item()) == ([], 2 * float(scalar))


# Labels


def test_labels_nest_and_follow_their_commands(dev, tmp_path):
    x, y, event = dev.ones(4), dev.zeros(4), dev.event()
    inner = dev.command_buffer()
    inner.fill(y, 0)
    with inner.label("step"):
        inner.dispatch(saxpy, [x, y, 1], fr.Param("n"))
    tape, icb = inner.capture(), dev.indirect_command_buffer(1)
    tape.rebind(x, dev.ones(4))
    icb.set(0, saxpy, [x, y, 1], 1, 4)
    text = '<a> & "b"\n\0é'
    with dev.profile() as profile, dev.command_buffer() as cb:
        with cb.label("layer"):
            cb.execute(tape, n=4)
            cb.execute(tape, n=0)
            cb.signal_event(event, 1)
            with cb.binder() as b, cb.label(text):
                b.execute_icb(icb, 0, 1)
            with pytest.raises(KeyError), cb.binder() as b, cb.label("dropped"):
                b.execute_icb(icb, 0, 1)
                raise KeyError
            cb.copy(y[::2], x[::2])
        cb.fill(x, 2)
        explanation = cb.explain()
    labels = ["layer", "layer/step", "layer", f"layer/{text}", "layer", None]
    assert explanation.labels == [timing.label for timing in profile.timings] == labels
    assert [t.name for t in profile.timings] == ["fill", "saxpy", "fill", "saxpy", "copy", "fill"]
    assert "#1 saxpy [layer/step] writes" in str(explanation) and "layer/step" in str(profile)
    assert text[:9] in "".join(ElementTree.fromstring(explanation.svg()).itertext())
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"].get("label") for e in events if e.get("cat") == "commands"] == labels
    assert [e["name"] for e in events if e.get("cat") == "labels"] == labels[:-1]


def test_a_label_needs_text_and_an_open_command_buffer(dev):
    x, cb = dev.ones(1), dev.command_buffer()
    with pytest.raises(TypeError, match="a label must be a str, not int"):
        cb.label(3)
    with cb.label("closed inside"):
        cb.dispatch(saxpy, [x, x, 1], 1)
        cb.commit()
    with pytest.raises(fr.StateError, match="committed"), cb.label("late"):
        pass
    assert capture(dev, saxpy, [x, x, 1], 1).explain().labels == [None]
