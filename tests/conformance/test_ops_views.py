"""Every op takes any view, gives NumPy's result, and leaves the gaps of its outputs alone."""

import os

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import assert_close, exact, normal
from views import random_view


class Views:
    """Makes an op's tensors as random views, and checks its outputs together with their gaps."""

    def __init__(self, dev, seed):
        self.dev, self.rng = dev, np.random.default_rng(seed)
        self._expected = []

    def _twin(self, shape, dtype, broadcasts, low=-2.0, high=2.0):
        def values(rng, shape, dtype):
            return rng.uniform(low, high, shape)

        return random_view(self.dev, self.rng, shape, dtype, broadcasts, values)

    def input(self, *shape, dtype=fr.f32, **interval):
        """A tensor, which may be a broadcast, and its values."""
        twin = self._twin(shape, dtype, True, **interval)
        return twin.tensor, twin.array.astype(np.float64)

    def weights(self, rows, columns, format):
        if format in ref.DENSE:
            return self.input(rows, columns, dtype=ref.DENSE[format])
        packed = normal(self.dev, (rows, columns), format)
        planes = [
            self._twin(p.shape, p.dtype, False, 0).tensor for p in (packed.data, packed.scales)
        ]
        planes[0].write(packed.data.numpy())
        planes[1].write(packed.scales.numpy())
        return fr.QuantTensor(packed.qdtype, *planes), exact(packed)

    def output(self, want, dtype=fr.f32, shape=None, at=..., adds=False):
        """A tensor that must come to hold `want` at the index `at`, or to gain it if `adds`."""
        twin = self._twin(shape or want.shape, dtype, False)
        twin.array[at] = want + twin.array[at] if adds else want
        self._expected.append(twin)
        return twin.tensor

    def check(self):
        assert self._expected
        for twin in self._expected:
            got, tolerance = twin.base.numpy(), 1e-5 * np.abs(twin.array).max()
            rounding = 2 * ref.ROUNDING.get(twin.base.dtype, 0)
            values = twin.tensor.numpy()
            np.testing.assert_allclose(
                np.float64(values), np.float64(twin.array), rounding, tolerance
            )
            twin.array[...] = values
            np.testing.assert_array_equal(got, twin.mirror, "it wrote to a gap")


def add(cb, v):
    (a, x), (b, y) = v.input(3, 2, 37), v.input(2, 37)
    ops.add(cb, a, b, v.output(x + y))
    total = v.output(np.broadcast_to(y, x.shape), adds=True)
    ops.add(cb, total, b, total)


def mul(cb, v):
    (a, x), (b, y) = v.input(5, 37), v.input(5, 37)
    ops.mul(cb, a, b, v.output(x * y))


def cast(cb, v):
    a, x = v.input(5, 37)
    ops.cast(cb, a, v.output(x, fr.f16))


def silu_mul(cb, v):
    (a, x), (b, y) = v.input(5, 37), v.input(5, 37)
    ops.silu_mul(cb, a, b, v.output(ref.activate(x, "silu") * y))


def gelu_mul(cb, v):
    (a, x), (b, y) = v.input(37), v.input(37)
    ops.gelu_mul(cb, a, b, v.output(ref.activate(x, "gelu") * y))


def rms_norm(cb, v):
    (a, x), (b, weight) = v.input(2, 3, 37), v.input(37)
    ops.rms_norm(cb, a, b, v.output(ref.rms_norm(x, weight, 0.5)), 0.5)


def layer_norm(cb, v):
    (a, x), (b, weight), (c, bias) = v.input(2, 3, 37), v.input(37), v.input(37)
    ops.layer_norm(cb, a, b, c, v.output(ref.layer_norm(x, 0.5) * weight + bias), 0.5)


def softmax(cb, v):
    a, x = v.input(2, 3, 37)
    ops.softmax(cb, a, v.output(ref.softmax(x)))


def embedding(cb, v):
    ids, tokens = v.input(6, dtype=fr.i32, low=0, high=9)
    table, rows = v.weights(9, 64, v.rng.choice(["f32", "int4"]))
    ops.embedding(cb, ids, table, v.output(rows[tokens[2:5].astype(int)]), 2)


def matmul(cb, v):
    for leading, format in (
        ((2, 2), v.rng.choice(["bf16", "int8"])),
        ((3, 3), v.rng.choice(["bf16", "fp8"])),
    ):
        (a, x), (b, w), (c, norm) = v.input(*leading, 64), v.weights(35, 64, format), v.input(64)
        total = v.output(ref.rms_norm(x, norm, 1e-5) @ w.T, adds=True)
        ops.matmul(cb, a, b, total, norm=c, residual=total)
    d, residual = v.input(3, 3, 35)
    ops.matmul(cb, a, b, v.output(x @ w.T + residual), residual=d)


def gated_matmul(cb, v):
    (gate, g), (up, u) = v.weights(35, 40, "f32"), v.weights(35, 40, "f32")
    for rows in 1, 9:
        a, x = v.input(rows, 40)
        ops.gated_matmul(cb, a, gate, up, v.output(ref.activate(x @ g.T, "silu") * (x @ u.T)))


def gemm_i8_dequant(cb, v):
    codes = {"dtype": fr.i8, "low": -128, "high": 127}
    (a, x), (b, y) = v.input(9, 33, **codes), v.input(33, 11, **codes)
    (c, per_row), (d, per_column) = v.input(9), v.input(11)
    ops.gemm_i8_dequant(cb, a, b, v.output(x @ y * np.outer(per_row, per_column)), c, d)
    ops.gemm_i8_dequant(cb, a, b.T, v.output(x @ y * 0.5), 0.5, transpose_b=True)


def conv(cb, v):
    for channels, groups in (32, 1), (3, 1), (4, 4):  # gathered, unfolded and direct
        (a, x), (b, w) = v.input(2, channels, 5, 4), v.input(12, channels // groups, 3, 2)
        want = ref.conv(x, w, padding=1, groups=groups)
        (c, bias), (d, shortcut) = v.input(12), v.input(*want.shape)
        out = v.output(want + bias[:, None, None] + shortcut)
        ops.conv(cb, a, b, out, padding=1, groups=groups, bias=c, shortcut=d)


def rope(cb, v):
    (a, x), (b, cos), (c, sin) = v.input(3, 2, 8), v.input(6, 4), v.input(6, 4)
    ops.rope(cb, a, b, c, v.output(ref.rope(x, cos[2:5], sin[2:5])), 2)


def cache_with(v, rows):
    return v.output(rows.swapaxes(0, 1), shape=(2, 7, 8), at=np.s_[:, 2:5])


def kv_store(cb, v):
    (a, keys), (b, values) = v.input(3, 2, 8), v.input(3, 2, 8)
    ops.kv_store(cb, a, b, cache_with(v, keys), cache_with(v, values), 2)


def rope_kv_store(cb, v):
    (a, qkv), (b, cos), (c, sin) = v.input(3, 8, 8), v.input(6, 4), v.input(6, 4)
    turned = ref.rope(qkv, cos[2:5], sin[2:5])
    caches = cache_with(v, turned[:, 4:6]), cache_with(v, qkv[:, 6:])
    ops.rope_kv_store(cb, a, b, c, v.output(turned[:, :4]), *caches, 2)


def attention(cb, v):
    capacity = v.rng.choice([70, 520])  # the longer one is split
    (b, keys), (c, values) = v.input(3, capacity, 8), v.input(3, capacity, 8)
    for rows in 1, 3:
        a, q = v.input(rows, 6, 8)
        ops.attention(cb, a, b, c, v.output(ref.attention(q, keys, values, 65)), 65)


def rope_attention(cb, v):
    """With this many rows, a GPU loads vectors."""
    (a, qkv), (b, cos), (c, sin) = v.input(18, 4, 16), v.input(20, 8), v.input(20, 8)
    (d, q_norm), (e, k_norm) = v.input(16), v.input(16)
    q, k = (
        ref.rope(ref.rms_norm(x, norm, 0.5), cos[:18], sin[:18])
        for x, norm in ((qkv[:, :2], q_norm), (qkv[:, 2:3], k_norm))
    )
    stored = k.swapaxes(0, 1), qkv[:, 3:].swapaxes(0, 1)
    caches = (v.output(rows, shape=(1, 20, 16), at=np.s_[:, :18]) for rows in stored)
    out = v.output(ref.attention(q, *stored, 0))
    ops.rope_attention(cb, a, b, c, *caches, out, q_norm=d, k_norm=e, eps=0.5)


def argmax(cb, v):
    a, x = v.input(2, 2, 37)
    ops.argmax(cb, a, v.output(x.argmax(-1).ravel(), fr.i32, (7,), np.s_[1:5]), 1)


def sample(cb, v):
    (a, _), (heat, _) = v.input(4, 37), v.input(4, low=0.3, high=0.9)
    want = v.dev.zeros(4, fr.i32)
    with v.dev.command_buffer() as first:
        ops.sample(first, a.contiguous(), want, seed=3, temperature=heat.contiguous())
    ops.sample(cb, a, v.output(want.numpy(), fr.i32), seed=3, temperature=heat)


@pytest.mark.slow
@pytest.mark.parametrize("op", ops.__all__)
def test_random_views(dev, op):
    for seed in range(int(os.environ.get("FERRULE_TEST_VIEWS", 1 if ref.is_slow(dev) else 3))):
        views = Views(dev, [seed, *op.encode()])
        with dev.command_buffer() as cb:
            globals()[op](cb, views)
        views.check()


def kernels_of(dev, record):
    with dev.profile() as profile, dev.command_buffer() as cb:
        record(cb)
    return [timing.name for timing in profile.timings]


@pytest.mark.parametrize(("order", "packs"), [((1, 2, 0, 3), False), ((2, 1, 0, 3), True)])
def test_rows_are_packed_only_if_three_strides_lie_between_them(dev, order, packs):
    x, weight = normal(dev, (2, 3, 4, 37)).permute(order), normal(dev, (37,))
    weights, normed = dev.empty((2, *x.shape))

    def record(cb):
        ops.softmax(cb, x, weights)
        ops.rms_norm(cb, x, weight, normed)

    assert len(kernels_of(dev, record)) == (4 if packs else 2)
    assert_close(exact(weights), ref.softmax(exact(x)))
    assert_close(exact(normed), ref.rms_norm(exact(x), exact(weight), 1e-5))


def test_interleaved_views_are_apart_and_need_no_copy(dev):
    qkv = normal(dev, (5, 3, 40))
    before, (q, k, v) = exact(qkv), qkv.permute(1, 0, 2)

    def record(cb):
        ops.softmax(cb, q, k)
        ops.rms_norm(cb, k, q[0], v)
        ops.add(cb, v, k, v)

    assert kernels_of(dev, record) == ["softmax", "rms_norm", "binary"]
    weights = ref.softmax(before[:, 0])
    total = ref.rms_norm(weights, before[0, 0], 1e-5) + weights
    assert_close(exact(qkv), np.stack([before[:, 0], weights, total], axis=1))


def test_in_place_means_the_same_address_shape_and_strides(dev):
    x, cb = dev.zeros((8, 8)), dev.command_buffer()
    for message, call in {
        "out partly overlaps a": lambda: ops.add(cb, x, x, x.T),
        "out partly overlaps x": lambda: ops.cast(cb, x[:, :4], x[:, ::2]),
        "out partly overlaps residual": lambda: ops.matmul(
            cb, *dev.zeros((2, 8, 8)), x.T, residual=x
        ),
        "out overlaps x": lambda: ops.softmax(cb, x[:, :4], x[:, 3:7]),
        "out is read-only.*dev.empty": lambda: ops.cast(cb, x, dev.zeros(8).broadcast_to((8, 8))),
    }.items():
        with pytest.raises(fr.BindError, match=message):
            call()
    ops.cast(cb, x[None, :, 0], x.T[:1])  # the stride of an axis of extent 1 does not count
    assert len(cb.capture()) == 1


@pytest.mark.parametrize("format", ["f32", "bf16"])
def test_one_row_reads_transposed_weights_where_they_lie(dev, format):
    depth = 530 if ref.is_slow(dev) else 14339
    x, w = ref.one_sign(dev, 1, depth, "f32"), ref.one_sign(dev, 133, depth, format)
    stored, out = w.T.contiguous(), dev.empty((1, 133))
    assert kernels_of(dev, lambda cb: ops.matmul(cb, x, stored.T, out)) == ["matvec_transposed"]
    ref.assert_within_bound(exact(out), x, w)


def test_transposed_weights_with_a_norm_and_gating(dev):
    x, norm, out = normal(dev, (2, 77)).numpy(), normal(dev, (77,)), dev.empty((2, 45))
    x[1] *= np.float32(1e25)  # its squares overflow
    both = normal(dev, (77, 90))
    gate, up = both[:, :45].T, both[:, 45:].T
    with dev.command_buffer() as cb:
        ops.gated_matmul(cb, dev.tensor(x), gate, up, out, norm=norm, activation="gelu")
    normed = ref.rms_norm(np.float64(x), exact(norm), 1e-5)
    assert_close(exact(out), ref.activate(normed @ exact(gate).T, "gelu") * (normed @ exact(up).T))


@pytest.mark.parametrize("length", [40, 600])
def test_a_window_of_a_cache_is_not_copied_and_can_be_rebound(dev, length):
    q, out = normal(dev, (1, 6, 8)), dev.empty((1, 6, 8))
    old, new = (normal(dev, (2, 3, 700, 8), seed=seed)[:, :, :length] for seed in (1, 2))
    names = kernels_of(dev, lambda cb: ops.attention(cb, q, *old, out, length - 1))
    assert not {"copy", "pack_cache"} & {*names}
    assert_close(exact(out), ref.attention(exact(q), *exact(old), length - 1))

    cb = dev.command_buffer()
    ops.attention(cb, q, *old, out, fr.Param("position"))
    tape = cb.capture()
    tape.rebind(zip(old, new, strict=True))
    tape.replay(position=30)
    assert_close(exact(out), ref.attention(exact(q), *exact(new), 30))
    with pytest.raises(fr.KernelError, match=f"{length}.*{length}"):
        tape.replay(position=length).wait()


def test_a_rebind_cannot_make_one_head_overwrite_another_heads_query(dev):
    arena, cache, out = normal(dev, (1, 5, 8)), normal(dev, (2, 4, 16, 8)), dev.empty((1, 4, 8))
    q, window, cb = arena[:, :4], cache[:, :, :8], dev.command_buffer()
    expected = ref.attention(exact(q), *exact(window), 7)
    ops.attention(cb, q, *window, out, 7)
    tape = cb.capture()
    try:
        tape.rebind(out, arena[:, 1:])
        out = arena[:, 1:]
    except fr.BindError:  # where one dispatch both reads the queries and writes the result
        pass
    tape.replay()
    assert_close(exact(out), expected)


def test_attention_on_a_joint_projection_reports_a_bad_position(dev):
    qkv, out, cb = normal(dev, (70, 3, 2, 8)), dev.empty((3, 2, 8)), dev.command_buffer()
    q, keys, values = qkv[:3, 0], qkv[:, 1].permute(1, 0, 2), qkv[:, 2].permute(1, 0, 2)
    ops.attention(cb, q, keys, values, out, fr.Param("position"))
    tape = cb.capture()
    for position in 0, 62, 67:
        tape.replay(position=position)
        assert_close(exact(out), ref.attention(exact(q), exact(keys), exact(values), position))
    for position in -1, 68, 2**31 - 1:
        with pytest.raises(fr.KernelError):
            tape.replay(position=position).wait()


@pytest.mark.parametrize("rows", [2, 9])
def test_a_product_of_views_can_be_rebound(dev, rows):
    old, new = (
        [
            *normal(dev, (rows, 2, 32), seed=seed).permute(1, 0, 2),
            normal(dev, (32, 32), seed=seed).T,
        ]
        for seed in (1, 2)
    )
    cb, (x, out, w) = dev.command_buffer(), old
    ops.matmul(cb, x, w, out)
    tape = cb.capture()
    tape.rebind(zip(old, new, strict=True))
    x, out, w = new
    want = exact(x) @ exact(w).T
    tape.replay()
    assert_close(exact(out), want)
