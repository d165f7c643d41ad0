"""Products of 16-bit weights with precision="fast". A GPU may load those weights early."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ferrule.ops import _cuda_matmul
from ops_reference import SENTINEL, assert_close, exact, result, shifted


def small_integers(dev, shape, dtype, seed=0):
    """Their products are exact in 16 bits, so "fast" has nothing to round."""
    return ref.encode(dev, np.random.default_rng([seed, *shape]).integers(-7, 8, shape), dtype)


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "x_type", "w_type"),
    [
        (2, 5, 32, "f32", "bf16"),
        (13, 70, 352, "bf16", "f16"),
        (64, 1100, 96, "f16", "f16"),
        (33, 2100, 64, "bf16", "bf16"),
        (70, 48, 72, "f32", "f16"),
        (9, 16, 4104, "bf16", "bf16"),
    ],
)
def test_a_bias_a_residual_and_a_limit(dev, rows, columns, depth, x_type, w_type):
    x, w = small_integers(dev, (rows, depth), x_type), small_integers(dev, (columns, depth), w_type)
    bias, out = small_integers(dev, (columns,), "f16"), dev.empty((rows, columns))
    cb, options = dev.command_buffer(), {"bias": bias, "activation": "relu", "residual": out}
    ops.matmul(cb, x, w, out, **options, precision="fast", rows=fr.Param("rows"))
    tape, want = cb.capture(), np.maximum(exact(x) @ exact(w).T + exact(bias), 0) + SENTINEL
    for live in 0, 1, rows - 1, rows:
        out.write(SENTINEL)
        tape.replay(rows=live)
        assert (exact(out) == np.where(np.arange(rows)[:, None] < live, want, SENTINEL)).all()


@pytest.mark.parametrize(
    ("w_type", "size", "is_aligned"),
    [("bf16", 1.0, True), ("bf16", 2.0**70, True), ("f16", 2.0**20, True), ("bf16", 1.0, False)],
)
def test_few_rows_with_a_norm_and_a_gate(dev, w_type, size, is_aligned):
    x = dev.tensor(exact(small_integers(dev, (11, 288), "f32")) * size)
    gate, up = (small_integers(dev, (50, 288), w_type, seed) for seed in (0, 1))
    x, norm = x if is_aligned else shifted(x), small_integers(dev, (288,), "bf16")

    def op(cb, out):
        ops.gated_matmul(cb, x, gate, up, out, norm=norm, precision="fast")

    normed = ref.rms_norm(exact(x), exact(norm), 1e-5)
    want = ref.activate(normed @ exact(gate).T, "silu") * (normed @ exact(up).T)
    assert_close(result(dev, op, (11, 50)), want, tolerance=2**-7)


@pytest.mark.parametrize("number", range(len(_cuda_matmul._TILINGS)))
def test_each_tiling_of_the_tuned_product(dev, monkeypatch, number):
    """Unless its sums are split, a workgroup takes several tiles. Every edge is ragged."""
    if dev._target != "sm_90a":
        pytest.skip("the kernel is for sm_90a")
    tiling = _cuda_matmul._TILINGS[number]
    monkeypatch.setattr(_cuda_matmul, "_choose", lambda *_: tiling)
    rows, columns, depth = 2300 + number, 2320, 328  # each count of rows has its own plan
    x, w = (small_integers(dev, (n, depth), "bf16") for n in (rows, columns))
    up, bias = small_integers(dev, w.shape, "bf16", 1), small_integers(dev, (columns,), "f32")
    added, sums = small_integers(dev, (rows, columns), "f16"), exact(x) @ exact(w).T
    options = {"precision": "fast", "rows": rows - 77}

    def plain(cb, out):
        ops.matmul(cb, x, w, out, bias=bias, residual=added, **options)

    def gated(cb, out):
        ops.gated_matmul(cb, x, w, up, out, activation="relu", **options)

    wants = sums + exact(bias) + exact(added), np.maximum(sums, 0) * (exact(x) @ exact(up).T)
    for op, want, dtype in zip((plain, gated), wants, (fr.f32, fr.bf16), strict=True):
        if op is plain or tiling.width % 32 == 0:
            got = result(dev, op, (rows, columns), dtype)
            assert_close(got[:-77], want[:-77], dtype)
            assert (got[-77:] == SENTINEL).all()


def test_many_rows_at_any_offset(dev):
    x, w = (shifted(small_integers(dev, (80, 64), "bf16")), small_integers(dev, (32, 64), "bf16"))
    added, out = (shifted(small_integers(dev, (80, 32), "f32", seed)) for seed in (0, 1))
    with dev.command_buffer() as cb:
        ops.matmul(cb, x, w, out, residual=added, precision="fast")
    assert (exact(out) == exact(x) @ exact(w).T + exact(added)).all()


@fr.kernel
def slow_copy(source: fr.In[fr.bf16], target: fr.Out[fr.bf16], turns: fr.i32):
    i, noise = fr.global_id(), fr.u32(1)
    for _ in range(turns):
        noise = noise * 1664525 + 1013904223
    target[i] = source[i] if noise != 0 else 0.0


@pytest.mark.parametrize("rows", [1, 8, 80])
@pytest.mark.parametrize("between", [0, 9])
@pytest.mark.parametrize("taped", [False, True])
@pytest.mark.parametrize("late", ["w", "norm", "bias"])
def test_weights_that_an_earlier_kernel_is_still_writing(dev, rows, between, taped, late):
    shapes = {"w": (16, 32), "norm": (32,), "bias": (16,)}
    given = {name: small_integers(dev, shape, "bf16") for name, shape in shapes.items()}
    used, x = given | {late: dev.zeros_like(given[late])}, dev.ones((rows, 32), fr.bf16)
    relay, out, cb = dev.ones(4, fr.bf16), dev.empty((rows, 16)), dev.command_buffer()
    turns = 50_000 if dev.backend == "cuda" else 1
    cb.dispatch(slow_copy, [given[late], used[late], turns], given[late].size)
    for n in range(between):  # a chain from the writer to the product, which changes nothing
        ops.add(cb, used[late].reshape(-1)[:4] if n == 0 else relay, relay, relay)
        if n == between - 1:
            cb.dispatch(_follow, [relay, x], 1)
    # With many rows a norm has its own dispatch, which would stand beside the writer.
    norm = used["norm"] if rows < 80 or late == "norm" else None
    options = {"norm": norm, "bias": used["bias"], "eps": 0.0, "precision": "fast"}
    ops.matmul(cb, x, used["w"], out, **options)
    (cb.capture().replay() if taped else cb.commit()).wait()
    want = (exact(given["w"]) * (1 if norm is None else exact(given["norm"]))).sum(1) + exact(
        given["bias"]
    )
    assert_close(exact(out), np.tile(want, (rows, 1)))


@fr.kernel
def _follow(earlier: fr.In[fr.bf16], x: fr.Out[fr.bf16]):
    x[0] = 1.0 if earlier[0] == earlier[0] else 0.0
