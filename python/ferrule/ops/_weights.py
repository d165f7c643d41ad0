"""A weight matrix, dense or quantized: its checks, and the helpers with which kernels read it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule._dtypes import ALL, BLOCK, f16, f32, i32, u16
from ferrule._lang import intrinsics as fr
from ferrule._lang.kernel import func
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.quant import QuantTensor
from ferrule.ops._checks import Checker
from ferrule.ops._helpers import load_f32


class Weights(NamedTuple):
    format: str  # "f32", "f16", "bf16", "int8", "int4" or "fp8"; or "i8" for plain integers
    shape: tuple[int, ...]
    data: Tensor
    scales: Tensor  # `data` again for a dense matrix, since a kernel's parameter must be bound

    @property
    def is_quantized(self) -> bool:
        return self.scales is not self.data

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Weights":
        """The same view of both planes. It must keep the last axis."""
        data = view(self.data)
        scales = view(self.scales) if self.is_quantized else data
        return Weights(self.format, (*data.shape[:-1], self.shape[-1]), data, scales)


def check_weights(check: Checker, name: str, w: Tensor | QuantTensor, axes: str) -> Weights:
    if not isinstance(w, QuantTensor):
        shape = check.input(name, w, axes)
        return Weights(w.dtype.name, shape, w, w)
    check.input(name, w.data, axes, ALL)
    check.input(f"{name}.scales", w.scales, axes, ALL)
    check.limit(name, w.shape)
    return Weights(w.qdtype.value, w.shape, w.data, w.scales)


@func
def _nibble(byte: i32, half: Any) -> Any:
    """The signed low (`half` 0) or high (`half` 1) four bits of `byte`."""
    return f32((byte << (28 - 4 * half)) >> 28)


@func
def _e4m3(byte: Any) -> Any:
    # The sign, exponent and mantissa move into an f16's fields, which also works for subnormals.
    # An f16's exponent bias is 15 where FP8's is 7, so that f16 is 2^8 times too small.
    return f32(fr.bitcast(f16, u16((byte & 0x80) << 8 | (byte & 0x7F) << 7))) * 256.0


@func
def load_codes(data: Any, index: Any, format: str, width: int) -> Any:
    """`width` elements, 1 or 8, from the flat `index` on, as f32 and before scaling."""
    if format == "int4":
        if width == 1:
            return (_nibble(data[index >> 1], index & 1),)
        pairs = i32(fr.load(data, index >> 1, 4))
        even, odd = _nibble(pairs, 0), _nibble(pairs, 1)
        return even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]
    if format == "fp8":
        return (_e4m3(data[index]),) if width == 1 else _e4m3(fr.load(data, index, width))
    return load_f32(data, index, width)


@func
def load_scale(scales: Any, index: Any, format: str) -> Any:
    """The scale of the element at the flat `index`."""
    if format == "fp8":
        # The scale is an f32's exponent field. A field of 0 means 2^-127, the subnormal `1 << 22`.
        return fr.bitcast(f32, max(i32(scales[index // BLOCK]) << 23, 1 << 22))
    return f32(scales[index // BLOCK]) if format in ("int8", "int4") else 1.0


@func
def load_weight(data: Any, scales: Any, index: Any, format: str) -> Any:
    return load_codes(data, index, format, 1)[0] * load_scale(scales, index, format)
