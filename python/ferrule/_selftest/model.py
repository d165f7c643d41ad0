"""Checks of `ferrule.ops`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import ferrule as fr
from ferrule import ops
from ferrule._selftest.check import Check, expect, normal

_TOLERANCE = 2e-5


def _softmax(x: NDArray[Any]) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _check_products(dev: fr.Device, w: fr.Tensor | fr.QuantTensor, exact: NDArray[Any]) -> None:
    for rows in 1, 70:
        x, out = normal(rows, exact.shape[1]), dev.empty((rows, len(exact)), fr.f32)
        with dev.command_buffer() as cb:
            ops.matmul(cb, dev.tensor(x), w, out)
        expect(out, x @ exact.astype(np.float64).T, _TOLERANCE)


def dense_matmul(dev: fr.Device) -> None:
    for dtype in fr.f32, fr.f16, fr.bf16:
        w = dev.tensor(normal(77, 160), dtype)
        _check_products(dev, w, w.numpy())


def quantized_matmul(dev: fr.Device) -> str:
    for qdtype in fr.QuantDType:
        w = dev.quantize(normal(77, 160), qdtype)
        _check_products(dev, w, w.dequantize())
    return "".join(
        f"\n      {qdtype.name}: {ready.decode_kernel} and {ready.prefill_kernel}, "
        f"{'with' if ready.native_tensor else 'without'} a native tensor type"
        for qdtype, ready in dev.quant_readiness().items()
    )


def integer_matmul(dev: fr.Device) -> None:
    a, b = ((60 * normal(*shape)).clip(-128, 127).astype(np.int8) for shape in ((70, 99), (99, 77)))
    out = dev.empty((70, 77), fr.f32)
    with dev.command_buffer() as cb:
        ops.gemm_i8_dequant(cb, dev.tensor(a), dev.tensor(b), out, 0.5)
    expect(out, a.astype(np.int64) @ b * 0.5)


def convolution(dev: fr.Device) -> None:
    for channels, groups in (32, 1), (20, 20):  # on tiles, and depthwise
        x, w = normal(1, channels, 70), normal(20, channels // groups, 3)
        out = dev.empty((1, 70, 20), fr.f32).permute(0, 2, 1)
        with dev.command_buffer() as cb:
            ops.conv(cb, dev.tensor(x), dev.tensor(w), out, padding=1, groups=groups)
        padded = np.pad(x[0].astype(np.float64), [(0, 0), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=1)
        filters = w if groups == 1 else np.eye(20)[:, :, None] * w
        expect(out[0], np.einsum("cxk,ock->ox", windows, filters), _TOLERANCE)


def row_ops(dev: fr.Device) -> None:
    table, weight, ids = normal(9, 300), normal(300), np.array([8, 0, 3], np.int32)
    x, chosen = dev.empty((3, 300), fr.f32), dev.empty(3, fr.i32)
    normed, chances = dev.empty(x.shape, fr.f32), dev.empty(x.shape, fr.f32)
    with dev.command_buffer() as cb:
        ops.embedding(cb, dev.tensor(ids), dev.tensor(table), x)
        ops.rms_norm(cb, x, dev.tensor(weight), normed, 1e-5)
        ops.silu_mul(cb, normed, x, normed)
        ops.softmax(cb, normed, chances)
        ops.argmax(cb, chances, chosen)
    rows = table[ids].astype(np.float64)
    gate = rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + 1e-5) * weight
    wanted = _softmax(gate / (1 + np.exp(-gate)) * rows)
    expect(chances, wanted, _TOLERANCE)
    expect(chosen, wanted.argmax(-1))


def attention(dev: fr.Device) -> None:
    keys, values = normal(2, 2, 90, 64)
    for rows in 1, 40:
        q, out = normal(rows, 4, 64), dev.empty((rows, 4, 64), fr.f32)
        with dev.command_buffer() as cb:
            ops.attention(cb, dev.tensor(q), dev.tensor(keys), dev.tensor(values), out, 45)
        scores = np.einsum("rhd,hkd->hrk", q.astype(np.float64), keys.repeat(2, 0)) / 8
        scores[:, np.arange(90) > 45 + np.arange(rows)[:, None]] = -np.inf
        expect(out, np.einsum("hrk,hkd->rhd", _softmax(scores), values.repeat(2, 0)), _TOLERANCE)


CHECKS: list[Check] = [
    dense_matmul,
    quantized_matmul,
    integer_matmul,
    convolution,
    row_ops,
    attention,
]
