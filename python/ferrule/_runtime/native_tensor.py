"""Native tensors: memory that the backend knows by shape and type. On Metal, MTLTensors.

Every backend enforces Metal's rules on shapes and types, so that programs stay portable.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ferrule import _core
from ferrule._dtypes import BLOCK, DType, DTypeLike, Packing, QuantDType, bool_, tensor_element
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.host import Shape, ShapeLike, as_shape
from ferrule.errors import BindError, OutOfMemoryError

if TYPE_CHECKING:
    from ferrule._runtime.device import Device

_MAX_RANK = 16
PACKED_PITCH = 128  # a row of INT4 or FP8 values must take a multiple of this many bytes


@dataclass(frozen=True)
class TensorSupport:
    """What a native tensor needs of the buffer that holds it, from `Device.tensor_support`.

    Attributes:
        size: The bytes that the tensor takes.
        align: The tensor's address must be a multiple of this many bytes.
    """

    __module__ = "ferrule"

    size: int
    align: int


@dataclass(frozen=True)
class QuantReadiness:
    """How a device supports one `QuantDType`, from `Device.quant_readiness`.

    Attributes:
        native_tensor: Whether `Device.native_tensor` takes the type. The ops work either way.
        decode_kernel: The name of the kernel that `ops.matmul` uses for one f32 row of input.
        prefill_kernel: The name of the kernel that it uses for many rows.
    """

    __module__ = "ferrule"

    native_tensor: bool
    decode_kernel: str
    prefill_kernel: str


class NativeTensor(Tensor):
    """A tensor whose shape and type the backend knows. `Device.native_tensor` makes one.

    On Metal it is an MTLTensor, and elsewhere plain memory. It works wherever a `Tensor` does, and
    is also the argument for a `NativeKernel`'s `fr.TensorArg`. Its slices and views are ordinary
    tensors.

    If it was made with a `QuantDType`, its `dtype` and `shape` are those of `QuantTensor.data`: an
    INT4 tensor of shape (2, 256) reports u8 and (2, 128). The scales are a separate tensor.
    """

    __module__ = "ferrule"
    __slots__ = ("_resource_id",)

    def __init__(self, plain: Tensor, native: _core.View, resource_id: int) -> None:
        _core.View.__init__(self, native, 0, plain.nbytes, plain.dtype._tag, plain.shape)
        self._device, self._buffer, self._offset = plain.device, plain.buffer, plain.offset
        self._dtype, self._shape, self._resource_id = plain.dtype, plain.shape, resource_id
        self._strides = None

    @property
    def resource_id(self) -> int:
        """The number that `Binder.bind_resource_id` takes. A freed tensor's may be reused."""
        return self._resource_id

    def __repr__(self) -> str:
        return super().__repr__().replace("Tensor", "NativeTensor", 1)


class _Layout(NamedTuple):
    dtype: DType
    packing: Packing
    shape: Shape

    @property
    def stored_shape(self) -> Shape:
        """The shape in elements of `dtype`. INT4 packs two values in each, so its rows halve."""
        return (*self.shape[:-1], self.shape[-1] // (2 if self.packing is Packing.INT4 else 1))


def support(dev: Device, shape: ShapeLike, dtype: DTypeLike | QuantDType) -> TensorSupport:
    return _support(dev, _checked(dev, shape, dtype))


def create(
    dev: Device,
    shape: ShapeLike,
    dtype: DTypeLike | QuantDType,
    buffer: Buffer | Tensor | None,
    offset: int,
) -> NativeTensor:
    layout, offset = _checked(dev, shape, dtype), operator.index(offset)
    needs = _support(dev, layout)
    if buffer is None:
        if offset:
            raise BindError(f"offset is {offset}, but there is no buffer; pass one, or leave it 0")
        buffer = dev.buffer(needs.size)
    else:
        _check_room(dev, buffer, offset, needs)
    if isinstance(buffer, Tensor):
        offset, buffer = buffer.offset + offset, buffer.buffer
    plain = buffer.view(layout.dtype, layout.stored_shape, offset)
    return NativeTensor(plain, *_core.native_tensor(dev, plain, layout.packing, layout.shape))


def _support(dev: Device, layout: _Layout) -> TensorSupport:
    return TensorSupport(*_core.tensor_support(dev, layout.dtype._tag, *layout[1:]))


def _checked(dev: Device, shape: ShapeLike, dtype: DTypeLike | QuantDType) -> _Layout:
    layout = _Layout(*tensor_element(dtype), as_shape(shape))
    shape = layout.shape
    if layout.dtype is bool_ or layout.dtype.itemsize > 4:
        raise BindError(f"a native tensor cannot be {layout.dtype}; use numbers of up to 32 bits")
    if not 1 <= len(shape) <= _MAX_RANK:
        raise BindError(f"the rank is {len(shape)}; a native tensor's must be 1 to {_MAX_RANK}")
    if 0 in shape:
        raise BindError(f"the shape is {shape}; a native tensor cannot be empty, so use dev.empty")
    if layout.packing is not Packing.NONE:
        row = PACKED_PITCH * (2 if layout.packing is Packing.INT4 else 1)
        if shape[-1] % (unit := row if len(shape) > 1 else BLOCK):
            raise BindError(
                f"the shape is {shape}; the last axis of a native {layout.packing.name} tensor "
                f"must be a multiple of {unit}, so pad it"
            )
    nbytes = math.prod(layout.stored_shape) * layout.dtype.itemsize
    if nbytes > dev.limits.max_buffer_bytes:
        raise OutOfMemoryError(
            f"a native tensor of {nbytes} bytes is above this device's limit of "
            f"{dev.limits.max_buffer_bytes}; split it"
        )
    return layout


def _check_room(dev: Device, buffer: Buffer | Tensor, offset: int, needs: TensorSupport) -> None:
    if not isinstance(buffer, Buffer | Tensor):
        raise TypeError(f"buffer must be a Buffer or a Tensor, not {type(buffer).__name__}")
    if buffer.device is not dev:
        raise BindError("the buffer belongs to another device; copy it to this one first")
    if not buffer.is_contiguous:
        raise BindError(
            "the buffer is a strided view, and a native tensor is not; use contiguous()"
        )
    if not 0 <= offset <= buffer.nbytes - needs.size:
        raise BindError(
            f"a native tensor of {needs.size} bytes at offset {offset} does not lie within the "
            f"buffer's {buffer.nbytes}; use a smaller shape or offset"
        )
    if (buffer.gpu_address + offset) % needs.align:
        raise BindError(
            f"offset {offset} is not aligned for this native tensor; "
            f"its address must be a multiple of {needs.align}"
        )
