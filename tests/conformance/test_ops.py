"""Elementwise ops, ops on rows, and picking a token."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import FORMATS, assert_close, exact, normal, result


def test_add_and_mul_repeat_their_second_operand(dev):
    a, b, bias = (normal(dev, (3, 37)), normal(dev, (3, 37), seed=1), normal(dev, (37,), "bf16"))
    assert_close(
        result(dev, lambda cb, out: ops.add(cb, a, bias, out), a.shape), exact(a) + exact(bias)
    )
    got = result(dev, lambda cb, out: ops.mul(cb, a, b, out), a.shape, fr.f16)
    assert_close(got, exact(a) * exact(b), fr.f16)


def test_integers_add_exactly_and_in_place(dev):
    a = dev.tensor(np.array([2**40 + 1, -3]), fr.i64)
    with dev.command_buffer() as cb:
        ops.add(cb, a, a, a)
    assert a.numpy().tolist() == [2**41 + 2, -6]


@pytest.mark.parametrize("dtype", [fr.bf16, fr.f16, fr.i32])
def test_cast(dev, dtype):
    x = dev.tensor(normal(dev, (101,)).numpy() * 100)
    got = result(dev, lambda cb, out: ops.cast(cb, x, out), x.shape, dtype)
    assert (got == x.numpy().astype(dtype.dtype).astype(np.float64)).all()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_gating(dev, activation):
    gate = dev.tensor(np.r_[np.linspace(-8, 8, 97), -200, 200])
    up = dev.tensor(np.r_[np.linspace(1, 2, 97), 0.01, 0.01])

    def op(cb, out):
        if activation == "silu":
            ops.silu_mul(cb, gate, up, out)
        else:
            ops.gelu_mul(cb, gate, up, out, approximate=activation == "gelu_tanh")

    assert_close(result(dev, op, gate.shape), ref.activate(exact(gate), activation) * exact(up))


@pytest.mark.parametrize("shape", [(1,), (2, 3, 33), (3, 1000), (0, 5)])
def test_rms_norm_and_softmax(dev, shape):
    x, weight = normal(dev, shape), normal(dev, shape[-1:], "bf16")
    got = result(dev, lambda cb, out: ops.rms_norm(cb, x, weight, out, 0.5), shape)
    assert_close(got, ref.rms_norm(exact(x), exact(weight), 0.5))
    assert_close(result(dev, lambda cb, out: ops.softmax(cb, x, out), shape), ref.softmax(exact(x)))


@pytest.mark.parametrize(("width", "format"), [(1, "f32"), (37, "f32"), (1031, "bf16")])
def test_layer_norm(dev, width, format):
    x, (weight, bias) = normal(dev, (3, width), format), normal(dev, (2, width))
    normed = ref.layer_norm(exact(x), 1e-5)
    got = result(dev, lambda cb, out: ops.layer_norm(cb, x, weight, bias, out), x.shape)
    assert_close(got, normed * exact(weight) + exact(bias))
    if width == 37:
        got = result(dev, lambda cb, out: ops.layer_norm(cb, x, weight, None, out), x.shape)
        assert_close(got, normed * exact(weight))


@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_layer_norm_of_extreme_rows(dev, eps):
    width = 301 if ref.is_slow(dev) else 300_007
    noise, first = exact(normal(dev, (width,))), np.arange(width) == 0
    rows = [1e6 + noise, 2.0**24 + 2 * first, noise + 1e4 * first, np.sort(noise) + 9]
    rows += [1e30 * noise, 3e38 * np.sign(noise), 1e37 + 1e31 * noise, 1e-25 * (noise + 100)]
    for row in rows + ([np.full(width, 3e38)] if eps else []):
        x = dev.tensor(
            np.float32(row if abs(row).max() < 1e20 and row.std() > 1e-20 else row[:301])
        )
        got = result(dev, lambda cb, out, x=x: ops.layer_norm(cb, x, None, None, out, eps), x.shape)
        assert_close(got, ref.layer_norm(exact(x), eps), tolerance=1e-6)


def test_softmax_of_large_and_masked_scores(dev):
    x = dev.tensor(np.array([1000, 1000, -np.inf]))
    assert result(dev, lambda cb, out: ops.softmax(cb, x, out), (3,)).tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("format", FORMATS)
def test_embedding(dev, format):
    table, ids = normal(dev, (11, 320), format), dev.tensor([9, 10, 0, 10, 3], fr.i32)
    got = result(dev, lambda cb, out: ops.embedding(cb, ids, table, out, 1), (3, 320))
    assert (got == exact(table)[[10, 0, 10]]).all()


@pytest.mark.parametrize(("token", "dtype"), [(11, fr.i32), (-1, fr.i32), (2**32 + 1, fr.i64)])
def test_a_bad_token_is_reported_by_its_value(dev, token, dtype):
    cb, out = dev.command_buffer(), dev.zeros((1, 320), fr.f32)
    ops.embedding(cb, dev.tensor([token], dtype), normal(dev, (11, 320), "int4"), out)
    with pytest.raises(fr.KernelError, match=f"{token}.*token ids that the op was given$"):
        cb.commit().wait()


def picked(dev, op, logits, **options):
    out = dev.zeros(len(logits), fr.i32)
    with dev.command_buffer() as cb:
        op(cb, dev.tensor(logits), out, **options)
    return out.numpy()


@pytest.mark.parametrize("width", [1, 33, 20_001])
def test_argmax_is_numpys(dev, width):
    logits = normal(dev, (7, width)).numpy()
    logits[1] = -np.abs(logits[1])
    logits[2, [width // 3, -1]] = 9
    logits[3] = -np.inf
    logits[4, -1] = np.inf
    logits[5, [width // 2, -1]] = np.nan
    logits[6], logits[6, 0] = 0.0, -0.0
    assert (picked(dev, ops.argmax, logits) == logits.argmax(-1)).all()


def test_sampling_follows_the_softmax(dev):
    draws, row = 400 if ref.is_slow(dev) else 20_000, np.array([0, 1, 2, -np.inf, 2.5])
    logits = np.tile(row, (draws, 1))
    tokens = picked(dev, ops.sample, logits, temperature=2.0, seed=7)
    share = ref.softmax(row / 2)
    spread = np.sqrt(draws * share * (1 - share))
    assert (np.abs(np.bincount(tokens, minlength=5) - draws * share) <= 4 * spread).all()
    assert (tokens[:50] == picked(dev, ops.sample, logits[:50], temperature=2.0, seed=7)).all()
    assert (tokens[:50] != picked(dev, ops.sample, logits[:50], temperature=2.0, seed=8)).any()
    assert (picked(dev, ops.sample, logits[:50], temperature=0.0, seed=7) == 4).all()


@pytest.mark.parametrize("op", ["embedding", "argmax", "sample"])
def test_a_bad_start_fails_and_touches_nothing_outside(dev, op):
    memory, rows, cb = (dev.zeros((3, 4), fr.i32), normal(dev, (2, 32)), dev.command_buffer())
    if op == "embedding":
        ops.embedding(cb, memory[1], normal(dev, (2, 32)), rows, fr.Param("start"))
    else:
        options = {"seed": 1} if op == "sample" else {}
        getattr(ops, op)(cb, rows, memory[1], fr.Param("start"), **options)
    tape = cb.capture()
    for start in -1, 3, 2**31 - 1:
        with pytest.raises(fr.KernelError):
            tape.replay(start=start).wait()
    tape.replay(start=2).wait()
    assert not memory.numpy()[::2].any()


def test_refusals(dev):
    x, ids, cb = normal(dev, (2, 8)), dev.zeros(2, fr.i32), dev.command_buffer()
    out = dev.zeros((2, 8), fr.f32)
    with fr.Device("cpu") as other:
        foreign = other.zeros((2, 8), fr.f32)
        for message, call in {
            "another device": lambda: ops.add(cb, x, foreign, out),
            "or its last axes": lambda: ops.add(cb, x, x[0][:2], out),
            "partly overlaps a": lambda: ops.mul(cb, x[0][:4], x[1][:4], x[0][1:5]),
            "out overlaps x": lambda: ops.softmax(cb, x, x),
            r"weight has shape \(2, 8\)": lambda: ops.rms_norm(cb, x, x, out),
            "ids is f32": lambda: ops.embedding(cb, x[0], x, out),
            "start is 1; it must be 0 to 0": lambda: ops.argmax(cb, x, ids, 1),
            "temperature is nan": lambda: ops.sample(cb, x, ids, temperature=np.nan, seed=0),
            "seed is -1": lambda: ops.sample(cb, x, ids, seed=-1),
        }.items():
            with pytest.raises(fr.BindError, match=message):
                call()
    with pytest.raises(TypeError, match="takes a CommandBuffer first"):
        ops.add(x, x, x, out)
    with pytest.raises(TypeError, match="must be a Tensor, not ndarray"):
        ops.add(cb, x, np.zeros((2, 8)), out)
    assert len(cb.capture()) == 0


def test_rms_norm_of_many_narrow_rows_under_a_limit(dev):
    """A GPU's workgroup takes several of these rows, and the limit falls among them."""
    x, weight = normal(dev, (1030, 40)), normal(dev, (40,))
    got = result(dev, lambda cb, out: ops.rms_norm(cb, x, weight, out, rows=1027), x.shape)
    assert_close(got[:1027], ref.rms_norm(exact(x), exact(weight), 1e-5)[:1027])
    assert (got[1027:] == ref.SENTINEL).all()
