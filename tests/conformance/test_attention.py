"""RoPE, the KV cache and attention, at good positions and at bad ones."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import assert_close, exact, normal, result

pytestmark = pytest.mark.slow


def check_attention(dev, rows, heads, kv_heads, dim, capacity, positions, format="f32"):
    q = normal(dev, (rows, heads, dim))
    for position in positions:
        keys, values = (normal(dev, (kv_heads, capacity, dim), format, s).numpy() for s in (1, 2))
        keys[:, position + rows :] = values[:, position + rows :] = np.nan  # never to be used
        caches = dev.tensor(keys), dev.tensor(values)
        got = result(
            dev, lambda cb, out, c=caches, p=position: ops.attention(cb, q, *c, out, p), q.shape
        )
        assert_close(got, ref.attention(exact(q), *map(exact, caches), position))


@pytest.mark.parametrize("tuned", ["1", "0"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "capacity", "format"),
    [
        (9, 3, 64, 200, "f32"),
        (3, 1, 64, 1100, "f32"),
        (2, 2, 128, 70, "f16"),
        (4, 1, 6, 600, "bf16"),
    ],
)
def test_decode(dev, monkeypatch, tuned, heads, kv_heads, dim, capacity, format):
    monkeypatch.setenv("FERRULE_TUNED", tuned)
    positions = (0, 1, 16, 47, capacity - 1)
    check_attention(dev, 1, heads, kv_heads, dim, capacity, positions, format)


@pytest.mark.parametrize("tuned", ["1", "0"])
@pytest.mark.parametrize(
    ("rows", "dim", "format"), [(2, 64, "f32"), (77, 64, "f32"), (33, 10, "f16")]
)
def test_causal_prefill(dev, monkeypatch, tuned, rows, dim, format):
    monkeypatch.setenv("FERRULE_TUNED", tuned)
    check_attention(dev, rows, 4, 2, dim, 170, (0, 5, 170 - rows), format)


@pytest.mark.parametrize("rows", [1, 5])
def test_large_scores_do_not_overflow(dev, rows):
    q, keys, values = (
        normal(dev, (rows, 2, 64)),
        normal(dev, (1, 40, 64)),
        normal(dev, (1, 40, 64), seed=1),
    )
    got = result(
        dev, lambda cb, out: ops.attention(cb, q, keys, values, out, 30, scale=128.0), q.shape
    )
    assert_close(
        got, ref.attention(exact(q) * 1024, exact(keys), exact(values), 30), tolerance=1e-3
    )


def test_rope_and_kv_store_agree_with_their_fusion(dev):
    rows, at = 3, 4
    qkv, cos, sin = (normal(dev, (rows, 8, 80)), normal(dev, (9, 40)), normal(dev, (9, 40), seed=1))
    turned = ref.rope(exact(qkv), exact(cos)[at : at + rows], exact(sin)[at : at + rows])
    assert_close(
        result(dev, lambda cb, out: ops.rope(cb, qkv, cos, sin, out, at), qkv.shape), turned
    )

    want = np.zeros((2, 2, 9, 80))
    k, v = turned[:, 4:6], exact(qkv)[:, 6:]
    want[:, :, at : at + rows] = k.swapaxes(0, 1), v.swapaxes(0, 1)
    fused, apart = dev.zeros(want.shape, fr.f16), dev.zeros(want.shape, fr.f16)

    def both(cb, q):
        ops.rope_kv_store(cb, qkv, cos, sin, q, fused[0], fused[1], at)
        ops.kv_store(cb, dev.tensor(k), dev.tensor(v), apart[0], apart[1], at)

    assert_close(result(dev, both, (rows, 4, 80)), turned[:, :4])
    assert_close(exact(fused), want, fr.f16)
    assert_close(exact(apart), want, fr.f16)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("op", ["rope", "kv_store", "rope_kv_store", "attention"])
def test_a_bad_position_fails_and_touches_nothing_outside(dev, op, rows):
    memory = dev.zeros((5, 1, 16, 64), fr.f32)
    keys, values, angles = memory[1], memory[3], normal(dev, (16, 32))
    x, qkv, out = (
        normal(dev, (rows, 1, 64)),
        normal(dev, (rows, 3, 64)),
        dev.zeros((rows, 1, 64), fr.f32),
    )
    args = {
        "rope": (x, angles, angles, out),
        "kv_store": (x, x, keys, values),
        "rope_kv_store": (qkv, angles, angles, out, keys, values),
        "attention": (x, keys, values, out),
    }[op]
    cb = dev.command_buffer()
    with pytest.raises(fr.BindError, match=f"position is 16; it must be 0 to {16 - rows}"):
        getattr(ops, op)(cb, *args, 16)
    getattr(ops, op)(cb, *args, fr.Param("position"))
    tape = cb.capture()
    for position in -1, 17 - rows, 2**26, 2**31 - 1, -(2**31):
        with pytest.raises(fr.KernelError):
            tape.replay(position=position).wait()
    tape.replay(position=16 - rows).wait()
    assert not memory.numpy()[::2].any()


def test_refusals(dev):
    q, cache, cb = normal(dev, (1, 3, 8)), normal(dev, (2, 4, 8)), dev.command_buffer()
    out, odd = dev.zeros(q.shape, fr.f32), normal(dev, (1, 3, 7))
    for message, call in {
        "multiple of the cache's 2": lambda: ops.attention(cb, q, cache, cache, out),
        "out overlaps q": lambda: ops.attention(cb, q, cache[:1], cache[:1], q),
        "v_cache has shape": lambda: ops.attention(cb, q, cache[:1], cache, out),
        "it must be even": lambda: ops.rope(cb, odd, cache[0], cache[0], out),
        "v_cache overlaps k_cache": lambda: ops.kv_store(cb, q, q, cache, cache),
    }.items():
        with pytest.raises(fr.BindError, match=message):
            call()
    assert len(cb.capture()) == 0
