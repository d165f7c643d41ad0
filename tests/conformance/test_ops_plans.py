"""An op plans once for each kind of call, and a known plan is as right as a new one."""

import gc
import weakref

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ferrule.ops import _elementwise
from ferrule.ops._plans import Plan
from ops_reference import assert_close, exact, normal


@pytest.fixture
def made(monkeypatch):
    """The op of each plan that is made during the test."""
    names, compiled = [], Plan.compiled

    def spy(plan, shapes):
        names.append(plan.op)
        return compiled(plan, shapes)

    monkeypatch.setattr(Plan, "compiled", spy)
    return names


@pytest.mark.parametrize("rows", [1, 8])
def test_fresh_slices_and_numbers_share_a_plan(dev, made, rows):
    xs, norms, outs = (normal(dev, shape) for shape in ((3, rows, 32), (3, 32), (3, rows, 32)))
    ws, want = [normal(dev, (32, 32), "int8", seed) for seed in range(3)], exact(outs)
    with dev.command_buffer() as cb:
        for n, w in enumerate(ws):
            ops.matmul(cb, xs[n], w, outs[n], norm=norms[n], eps=n / 2, residual=outs[n])
            want[n] += ref.rms_norm(exact(xs[n]), exact(norms[n]), n / 2) @ exact(w).T
    assert made == ["matmul"]
    assert_close(exact(outs), want)


def test_a_plan_made_for_one_tensor_twice_serves_two(dev, made):
    a, b, out = (normal(dev, (2, 4), seed=seed) for seed in range(3))
    want = 2 * exact(a) + exact(b)
    with dev.command_buffer() as cb:
        ops.add(cb, a, a, a)
        ops.add(cb, a, b, out)
    assert made == ["add"]
    assert_close(exact(out), want)


def test_each_call_gives_its_own_param(dev, made):
    ids, table, out = dev.tensor([2, 0, 1], fr.i32), normal(dev, (3, 4)), dev.empty((3, 1, 4))
    cb = dev.command_buffer()
    for row, start in enumerate([fr.Param("a"), fr.Param("b") + 1, 0]):
        ops.embedding(cb, ids, table, out[row], start)
    cb.capture().replay(a=2, b=0)
    assert made == ["embedding"] * 2
    assert (exact(out[:, 0]) == exact(table)[[1, 0, 2]]).all()


def test_what_a_planner_sees_makes_another_plan(dev, made):
    x, cb = dev.zeros((9, 16)), dev.command_buffer()
    square, out = x[:4, :4], dev.zeros((4, 4))
    for source in square, square.T, x[:4, 1:5], x.view(fr.f16)[:4, :4], x[4:8, :4]:
        ops.cast(cb, source, out)
    assert len(made) == 4
    for name in "silu", "".join(["si", "lu"]), "gelu":
        ops.gated_matmul(cb, out[:1], out, out, x[:1, :4], activation=name)
    assert len(made) == 6


def test_a_plane_alone_does_not_pass_for_its_quantized_tensor(dev):
    w, x, out = normal(dev, (2, 32), "int8"), normal(dev, (1, 32)), dev.empty((1, 2))
    cb = dev.command_buffer()
    ops.matmul(cb, x, w, out)
    with pytest.raises(fr.BindError, match="w is i8"):
        ops.matmul(cb, x, w.data, out)


def test_a_known_plan_refuses_what_a_new_one_does(dev):
    x, ids, cb = dev.zeros((3, 16)), dev.zeros(4, fr.i32), dev.command_buffer()

    def sample(start=0, temperature=1.0, seed=1):
        ops.sample(cb, x[0], ids, start, temperature=temperature, seed=seed)

    def add(a=x[0, :8], out=x[1, :8]):
        ops.add(cb, a, x[2, :8], out)

    sample(), sample(np.int64(3), np.float16(0), 2**64 - 1), sample(temperature=2), add()
    recorded = repr(cb)
    with fr.Device("cpu") as other:
        for message, call in {
            "start is 4; it must be 0 to 3": lambda: sample(4),
            "start is -1": lambda: sample(-1),
            "start is 5": lambda: sample(np.int64(5), np.float16(0)),
            "temperature is inf": lambda: sample(np.int64(3), np.float16("inf")),
            "temperature is nan": lambda: sample(temperature=np.nan),
            "temperature is -1e-300": lambda: sample(temperature=-1e-300),
            r"temperature is 1e\+39": lambda: sample(temperature=1e39),
            "temperature is -1;": lambda: sample(temperature=-1),
            "seed is 18446744073709551616": lambda: sample(seed=2**64),
            "out partly overlaps a": lambda: add(out=x[0, 4:12]),
            "a belongs to another device": lambda: add(other.zeros(8)),
        }.items():
            with pytest.raises(fr.BindError, match=message):
                call()
    for message, call in {
        "start must be an int or a Param, not 1.0": lambda: sample(1.0),
        "temperature must be a float or a Param, not None": lambda: sample(temperature=None),
        "or a Tensor, not list; for a value in each row": lambda: sample(temperature=[1.0]),
        "a must be a Tensor, not int": lambda: add(3),
        "a must be a Tensor, not Buffer": lambda: add(dev.buffer(32)),
        "takes a CommandBuffer first, not NoneType": lambda: ops.cast(None, x, x),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
    assert repr(cb) == recorded
    cb.abandon()
    with pytest.raises(fr.StateError):
        sample()


def test_a_known_plan_refuses_read_only_memory():
    frozen = np.zeros(64, np.float32)
    frozen.flags.writeable = False
    with fr.Device("cpu") as dev:
        cb, x = dev.command_buffer(), dev.zeros(64)
        ops.cast(cb, x, dev.zeros(64))
        with pytest.raises(fr.BindError, match=r"ops\.cast: out is read-only memory"):
            ops.cast(cb, x, dev.from_dlpack(frozen))


def product_kernels(dev):
    x, out = dev.zeros((8, 32)), dev.empty((8, 8))
    with dev.profile() as profile, dev.command_buffer(barriers="always") as cb:
        ops.matmul(cb, x[:1], x, out[:1])
        ops.matmul(cb, x, x, out)
    return [timing.name for timing in profile.timings]


def test_ferrule_tuned_is_read_at_each_call(monkeypatch):
    tuned = ["matvec_vectors", "stage_batch", "matvec_floats"]
    with fr.Device("cpu", debug=False) as dev:
        for setting, names in ("1", tuned), ("0", ["matvec", "matmul"]), ("1", tuned):
            monkeypatch.setenv("FERRULE_TUNED", setting)
            assert product_kernels(dev) == names


def test_a_debug_device_uses_the_portable_kernels(monkeypatch):
    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    with fr.Device("cpu", debug=True) as dev:
        assert product_kernels(dev) == ["matvec", "matmul"]
        assert dev.quant_readiness()[fr.QuantDType.INT4].decode_kernel == "matvec"


def test_plans_keep_no_memory_and_no_device(backend):
    with fr.Device(backend) as dev:
        cb, x = dev.command_buffer(), dev.zeros((2, 4, 32))
        ops.matmul(cb, x, x[0], dev.empty((2, 4, 4)), norm=x[0, 0])
        cb.abandon()
        del x
        assert dev.stats().bytes_in_use == 0
    gone = weakref.ref(dev)
    del dev, cb
    gc.collect()
    assert gone() is None


def test_an_op_keeps_a_bounded_number_of_plans(dev):
    x, cb = dev.zeros(1100), dev.command_buffer()
    for size in range(1100):
        ops.cast(cb, x[:size], x[:size])
    assert 0 < len(_elementwise._record_cast.__self__) <= 1024


def test_commands_carry_the_ops_name_and_shapes(dev, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_TUNED", "0")  # so that every backend has the same kernels
    x, w, out = dev.zeros((8, 32)), normal(dev, (16, 32), "int8"), dev.empty((8, 16), fr.f16)
    inner = dev.command_buffer()
    ops.matmul(inner, x, w, out, norm=x[0])
    inner.fill(x, 1)
    cb = dev.command_buffer(barriers="always")
    with cb.label("layer"):
        cb.execute(inner.capture())
    ops.add(cb, x, x[0], dev.empty(x.shape))
    tape = cb.capture()
    tape.rebind(out, dev.empty(out.shape, fr.f16))
    with dev.profile() as profile:
        tape.replay().wait()

    product = "matmul", "x f32[8, 32], w int8[16, 32], out f16[8, 16], norm f32[32]", "layer"
    total = "add", "a f32[8, 32], b f32[32], out f32[8, 32]", None
    assert [(t.op, t.shapes, t.label) for t in profile.timings] == [
        *(product, product, (None, None, "layer"), total)
    ]
    assert [profile.timings[n].name for n in (0, 3)] == ["rms_norm", "binary"]
    profile.save(trace := tmp_path / "trace.json")
    for text in str(tape.explain()), tape.explain().svg(), trace.read_text():
        assert product[1] in text and total[1] in text
