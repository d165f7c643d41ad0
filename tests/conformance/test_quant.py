"""Quantized tensors against the gguf package and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import ferrule as fr
from ferrule import ops
from ops_reference import exact, result

INT8, INT4, FP8 = fr.QuantDType.INT8, fr.QuantDType.INT4, fr.QuantDType.FP8_E8M0


def awkward_values():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((4500, 64)) * 10.0 ** rng.integers(-9, 4, (4500, 1))
    values[0] = 0
    values[1] = np.r_[127, np.arange(31) - 15.5, -8, np.arange(31) / 2 - 7.5]  # halves
    values[2] = np.tile([3, -3], 32)  # the largest magnitude has both signs
    return values.astype(np.float32)


@pytest.mark.parametrize(("qdtype", "name"), [(INT8, "Q8_0"), (INT4, "Q4_0")])
def test_integers_are_ggufs(dev, qdtype, name):
    gguf = pytest.importorskip("gguf")
    values, kind = awkward_values(), gguf.GGMLQuantizationType[name]
    blocks = gguf.quantize(values, kind)
    want = gguf.dequantize(blocks, kind)
    assert (dev.quantize(values, qdtype).dequantize() == want).all()
    assert (dev.from_gguf(blocks, qdtype, values.shape).dequantize() == want).all()
    assert (dev.from_gguf(blocks.tobytes(), qdtype, values.shape).dequantize() == want).all()


@pytest.mark.parametrize("qdtype", [INT8, INT4])
def test_a_shape_must_agree_with_the_array_of_blocks(dev, qdtype):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType["Q8_0" if qdtype is INT8 else "Q4_0"]
    blocks = gguf.quantize(np.random.default_rng(0).random((2, 48, 64), np.float32), kind)
    want, size = gguf.dequantize(blocks, kind), blocks.shape[-1] // 2
    for layout in blocks.shape, (96, -1), (96, 2, size), (-1, size), (1, -1), (-1,):
        for shape in (2, 48, 64), (96, 64):
            got = dev.from_gguf(blocks.reshape(layout), qdtype, shape).dequantize()
            assert (got == want.reshape(shape)).all()
    for layout, shape in [
        ((96, -1), (64, 96)),
        ((96, 2, size), (64, 96)),
        (blocks.shape, (48, 2, 64)),
        (blocks.shape, (48, 128)),
    ]:
        with pytest.raises(fr.BindError, match=r"of shape \(.*64\), not.*NumPy's order"):
            dev.from_gguf(blocks.reshape(layout), qdtype, shape)


def test_fp8_follows_the_ocp_rule(dev):
    values = awkward_values()[1:]
    values[-1], values[-2] = 3e38, 1e-40
    blocks = values.reshape(-1, 32).astype(np.float64)
    scales = 2.0 ** np.maximum(np.floor(np.log2(np.abs(blocks).max(1, keepdims=True))) - 8, -127)
    codes = np.clip(blocks / scales, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    q = dev.quantize(values, FP8)
    assert (q.data.numpy().ravel() == codes.view(np.uint8).ravel()).all()
    assert (exact(q).reshape(-1, 32) == codes.astype(np.float64) * scales).all()


@pytest.mark.parametrize("qdtype", fr.QuantDType)
@pytest.mark.parametrize("rows", [1, 64])
def test_kernels_decode_every_code(dev, qdtype, rows):
    codes = np.arange(256, dtype=np.uint8)
    if qdtype is FP8:
        codes[codes & 0x7F == 0x7F] = 0  # NaN, which `quantize` never makes
    data = np.repeat(codes[:, None], int(64 * qdtype.bytes_per_element), axis=1)
    scales = np.full((256, 2), 130, np.uint8) if qdtype is FP8 else np.full((256, 2), -0.5, "f2")
    w = fr.QuantTensor(
        qdtype, dev.tensor(data.view("i1") if qdtype is INT8 else data), dev.tensor(scales)
    )
    x = dev.tensor(np.eye(64)[:rows])
    got = result(dev, lambda cb, out: ops.matmul(cb, x, w, out), (rows, 256))
    assert (got == exact(w).T[:rows]).all()


def test_planes(dev):
    q = dev.quantize(np.tile(np.r_[-8:8, -8:8], (2, 3, 2)), INT4)
    assert (q.shape, q.data.shape, q.scales.shape) == ((2, 3, 64), (2, 3, 32), (2, 3, 2))
    assert q.data.numpy()[0, 0, :5].tolist() == [0x98, 0xBA, 0xDC, 0xFE, 0x10]
    assert q.nbytes == 12 * 18
    assert [qdtype.bytes_per_element for qdtype in fr.QuantDType] == [1, 0.5, 1]
    assert dev.quantize(np.zeros((0, 32)), INT8).dequantize().shape == (0, 32)


@pytest.mark.parametrize("qdtype", fr.QuantDType)
def test_values_that_cannot_be_quantized(dev, qdtype):
    with pytest.raises(fr.BindError, match=r"\(2, 33\).*multiple of 32"):
        dev.quantize(np.zeros((2, 33)), qdtype)
    for bad in np.nan, -np.inf:
        values = np.ones((2, 32))
        values[1, 5] = bad
        with pytest.raises(fr.BindError, match=rf"element \(1, 5\) is {bad}.*NaN and infinity"):
            dev.quantize(values, qdtype)


def test_other_refusals(dev):
    q = dev.quantize(np.ones((2, 32)), INT8)
    for message, call in {
        "too large for INT4's f16 scale": lambda: dev.quantize(np.full(32, 1e6), INT4),
        "has 33 bytes.*takes 34": lambda: dev.from_gguf(bytes(33), INT8, (32,)),
        "scale of block 0 is NaN": lambda: dev.from_gguf(b"\xff" * 34, INT8, (32,)),
        "GGUF has no FP8": lambda: dev.from_gguf(bytes(33), FP8, (32,)),
        "one scale for each 32 bytes": lambda: fr.QuantTensor(INT8, q.data, q.scales[:1]),
        "INT4 needs u8 data": lambda: fr.QuantTensor(INT4, q.data, q.scales),
    }.items():
        with pytest.raises(fr.BindError, match=message):
            call()
    with pytest.raises(TypeError, match="QuantDType"):
        dev.quantize(np.ones(32), "int8")
