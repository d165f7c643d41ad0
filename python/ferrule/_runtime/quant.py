"""Block-quantized tensors. docs/quantization.md gives the layout of their planes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import cpu_count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ferrule._dtypes import BLOCK, PLANE_TYPES, QuantDType, numpy_dtype
from ferrule._runtime.host import to_numpy
from ferrule.errors import BindError

if TYPE_CHECKING:
    from ferrule._runtime.arrays import Tensor
    from ferrule._runtime.device import Device

_CHUNK = 8192  # blocks encoded at once, so that the temporaries stay in cache
_E8M0_BIAS = 127
_E4M3_MAX, _E4M3_TOP_EXPONENT = 448, 8

_Floats = NDArray[np.float32]
_Planes = tuple[NDArray[Any], NDArray[Any]]  # data and scales


@dataclass(frozen=True, eq=False, repr=False)
class QuantTensor:
    """Quantized values in blocks of 32 along the last axis, with one scale for each block.

    `Device.quantize` and `Device.from_gguf` make one from host data. The constructor wraps two
    tensors, or planes, that are already on a device, such as slices of another `QuantTensor`'s.

    Element `k` of a row is its code in `data` times `scales[..., k // 32]`. `ops.matmul`,
    `ops.gated_matmul` and `ops.embedding` take a `QuantTensor` as weights, and your own kernels can
    bind the two planes. The arguments below, for a shape of (..., K), are attributes too.

    Args:
        qdtype: The format.
        data: The codes. INT8 has i8 (..., K). INT4 has u8 (..., K / 2), with element `2j` in the
            low half of byte `j` and element `2j + 1` in the high half, each in two's complement.
            FP8_E8M0 has u8 (..., K), the bits of `float8_e4m3fn`.
        scales: The scales, of shape (..., K / 32). INT8 and INT4 have f16. FP8_E8M0 has a u8 `e`,
            which stands for `2 ** (e - 127)`.

    Raises:
        BindError: The dtypes or shapes of the planes do not fit the format.

    Example:
        >>> q = dev.quantize(np.ones((4, 64)), fr.QuantDType.INT4)
        >>> q.data.shape, q.scales.shape
        ((4, 32), (4, 2))
        >>> fr.QuantTensor(q.qdtype, q.data[:3], q.scales[:3])
        <ferrule.QuantTensor INT4 (3, 64)>
    """

    __module__ = "ferrule"

    qdtype: QuantDType
    data: Tensor
    scales: Tensor

    def __post_init__(self) -> None:
        data, scales, types = (self.data, self.scales, PLANE_TYPES[_checked(self.qdtype)])
        if (data.dtype, scales.dtype) != types:
            raise BindError(
                f"the planes are {data.dtype} and {scales.dtype}; "
                f"{self.qdtype.name} needs {types[0]} data and {types[1]} scales"
            )
        if not scales.shape or data.shape != _plane_shapes(self.qdtype, self.shape)[0]:
            raise BindError(
                f"data has shape {data.shape} and scales {scales.shape}; {self.qdtype.name} needs "
                f"one scale for each {_block_bytes(self.qdtype)} bytes of the last axis"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, as `dequantize` returns them."""
        *leading, blocks = self.scales.shape
        return (*leading, blocks * BLOCK)

    @property
    def nbytes(self) -> int:
        """The bytes that `data` and `scales` take together."""
        return self.data.nbytes + self.scales.nbytes

    def dequantize(self) -> NDArray[np.float32]:
        """Copies the planes to the host, and returns each code times its scale, exactly, as f32."""
        codes, scales = self.data.numpy(), self.scales.numpy()
        if self.qdtype is QuantDType.INT4:
            codes = np.stack([codes << 4, codes], axis=-1).view(np.int8) >> 4
        elif self.qdtype is QuantDType.FP8_E8M0:
            codes = codes.view(numpy_dtype("float8_e4m3fn"))
            scales = scales.view(numpy_dtype("float8_e8m0fnu"))
        values: _Floats = codes.astype(np.float32).reshape(-1, BLOCK)
        values *= scales.astype(np.float32).reshape(-1, 1)
        return values.reshape(self.shape)

    def __repr__(self) -> str:
        return f"<ferrule.QuantTensor {self.qdtype.name} {self.shape}>"


def quantize(dev: Device, array: ArrayLike, qdtype: QuantDType) -> QuantTensor:
    values = to_numpy(array)
    if not np.can_cast(values.dtype, np.float64):
        raise TypeError(f"quantize takes an array of real numbers, not of {values.dtype}")
    shapes = _plane_shapes(_checked(qdtype), values.shape)
    blocks = values.reshape(-1, BLOCK)
    data = np.empty((len(blocks), _block_bytes(qdtype)), PLANE_TYPES[qdtype][0])
    scales = np.empty((len(blocks), 1), PLANE_TYPES[qdtype][1])

    def encode(first: int) -> None:
        part = slice(first, first + _CHUNK)
        with np.errstate(all="ignore"):
            chunk = blocks[part].astype(np.float32)
            data[part], scales[part] = _ENCODERS[qdtype](chunk)
        if not np.isfinite(chunk).all():
            reason = "only finite f32 values can be quantized, so replace NaN and infinity first"
            raise _refusal(values, first * BLOCK + int(np.isfinite(chunk).argmin()), reason)
        if not np.isfinite(scales[part]).all():
            reason = f"that is too large for {qdtype.name}'s f16 scale; use FP8_E8M0"
            raise _refusal(values, first * BLOCK + int(np.abs(chunk).argmax()), reason)

    from concurrent.futures import ThreadPoolExecutor  # slow to import

    with ThreadPoolExecutor(cpu_count()) as pool:  # NumPy releases the GIL
        list(pool.map(encode, range(0, len(blocks), _CHUNK)))
    return _upload(dev, qdtype, (data, scales), shapes)


def from_gguf(dev: Device, blocks: Any, qdtype: QuantDType, shape: Sequence[int]) -> QuantTensor:
    if _checked(qdtype) is QuantDType.FP8_E8M0:
        raise BindError("GGUF has no FP8_E8M0 type; its Q8_0 is INT8 and its Q4_0 is INT4")
    shape = tuple(map(operator.index, shape))
    shapes, size = _plane_shapes(qdtype, shape), 2 + _block_bytes(qdtype)
    raw = np.frombuffer(blocks.tobytes() if isinstance(blocks, np.ndarray) else blocks, np.uint8)
    if raw.size != (needed := math.prod(shapes[1]) * size):
        raise BindError(
            f"blocks has {raw.size} bytes, and {qdtype.name} of shape {shape} takes {needed}; "
            "give the shape in NumPy's order, and the bytes of that one tensor"
        )
    if isinstance(blocks, np.ndarray):
        _check_rows(blocks, qdtype, shape)
    scales, codes = np.split(raw.reshape(-1, size), [2], axis=1)
    scales = scales.copy().view("<f2")
    if not np.isfinite(scales).all():
        raise BindError(
            f"the scale of block {np.isfinite(scales).argmin()} is NaN or infinity; "
            f"these bytes are damaged, or are not {qdtype.name}"
        )
    if qdtype is QuantDType.INT4:  # GGUF's byte j holds elements j and j + 16 of the block
        data = _pack_nibbles(np.concatenate([codes & 15, codes >> 4], axis=1))
    else:
        data = codes.view(np.int8)
    return _upload(dev, qdtype, (data, scales), shapes)


def _check_rows(blocks: NDArray[Any], qdtype: QuantDType, shape: tuple[int, ...]) -> None:
    """Refuses a `shape` that contradicts the shape of `blocks`, such as one in GGUF's order.

    A flat array, or one whose rows are not whole blocks, says nothing about the shape, and passes.
    """
    if blocks.ndim < 2 or not blocks.size:
        return
    *leading, last = blocks.shape
    row_blocks, rest = divmod(last * blocks.itemsize, 2 + _block_bytes(qdtype))
    if row_blocks == 1 and shape[-1] != BLOCK:  # `blocks` is (..., blocks in a row, one block)
        row_blocks = leading.pop()
    if rest or math.prod(leading) == 1:
        return
    own = (*leading, row_blocks * BLOCK)
    # Leading axes may be merged or split, but another order would mix up the rows.
    if shape[-1] != own[-1] or (shape != own and sorted(shape) == sorted(own)):
        raise BindError(
            f"blocks has shape {blocks.shape}, which is {qdtype.name} of shape {own}, not {shape}; "
            "give the shape in NumPy's order, the reverse of a GGUF file's, or flatten blocks"
        )


def _checked(qdtype: QuantDType) -> QuantDType:
    if not isinstance(qdtype, QuantDType):
        raise TypeError(f"a QuantDType such as fr.QuantDType.INT8 is needed, not {qdtype!r}")
    return qdtype


def _block_bytes(qdtype: QuantDType) -> int:
    """The bytes of one block's codes, without its scale."""
    return int(BLOCK * qdtype.bytes_per_element)


def _plane_shapes(qdtype: QuantDType, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes of the data plane and the scale plane, for values of this shape."""
    if not shape or shape[-1] % BLOCK or min(shape) < 0:
        raise BindError(
            f"the shape is {shape}; its last axis must be a multiple of {BLOCK}, "
            "so pad it with zeros"
        )
    return [(*shape[:-1], shape[-1] // BLOCK * size) for size in (_block_bytes(qdtype), 1)]


def _upload(
    dev: Device, qdtype: QuantDType, planes: _Planes, shapes: list[tuple[int, ...]]
) -> QuantTensor:
    data, scales = (dev.tensor(p.reshape(shape)) for p, shape in zip(planes, shapes, strict=True))
    return QuantTensor(qdtype, data, scales)


def _refusal(values: NDArray[Any], flat: int, reason: str) -> BindError:
    """The error for the element of `values` at the flat index `flat`."""
    index = tuple(map(int, np.unravel_index(flat, values.shape)))
    return BindError(f"element {index} is {values[index]}; {reason}")


def _divide(blocks: _Floats, scales: _Floats) -> _Floats:
    """`blocks / scales` as GGUF rounds it, by multiplying by the reciprocal. A 0 scale gives 0."""
    inverse = 1 / scales
    return blocks * np.where(np.isfinite(inverse), inverse, 0)


def _pack_nibbles(biased: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Packs 4-bit codes, given as code + 8, in two's complement. Even ones are low nibbles."""
    return (biased[:, 0::2] | biased[:, 1::2] << np.uint8(4)) ^ np.uint8(0x88)


def _encode_int8(blocks: _Floats) -> _Planes:
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 127
    scaled = _divide(blocks, scales)
    # trunc(2x) - trunc(x) rounds x half away from zero, and is exact, while x + 0.5 could round.
    return (2 * scaled).astype(np.int16) - scaled.astype(np.int16), scales


def _encode_int4(blocks: _Floats) -> _Planes:
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    scales = largest / np.float32(-8)
    return _pack_nibbles(np.minimum(_divide(blocks, scales) + 8.5, 15).astype(np.uint8)), scales


def _encode_fp8(blocks: _Floats) -> _Planes:
    # The exponent field of an f32 is floor(log2(x)) + 127, and E8M0 has the same bias.
    largest = np.abs(blocks).max(axis=1, keepdims=True).view(np.int32) >> 23
    scales = np.maximum(largest - _E4M3_TOP_EXPONENT, 0)
    scaled = np.clip(np.ldexp(blocks, _E8M0_BIAS - scales), -_E4M3_MAX, _E4M3_MAX)
    return scaled.astype(numpy_dtype("float8_e4m3fn")).view(np.uint8), scales


_ENCODERS: dict[QuantDType, Callable[[_Floats], _Planes]] = {
    QuantDType.INT8: _encode_int8,
    QuantDType.INT4: _encode_int4,
    QuantDType.FP8_E8M0: _encode_fp8,
}
