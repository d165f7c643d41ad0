"""Buffers of bytes on a device, and typed views of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ferrule import _core
from ferrule._dtypes import DType, DTypeLike, as_dtype, u8
from ferrule._runtime import dlpack
from ferrule._runtime.host import Shape, ShapeLike, as_array, as_shape, extents, raw, to_numpy
from ferrule.errors import BindError

if TYPE_CHECKING:
    from ferrule._runtime.device import Device

_Index = SupportsIndex | slice


class _Memory(_core.View):
    __slots__ = ("_device",)
    _device: Device

    @property
    def device(self) -> Device:
        return self._device

    def __reduce__(self) -> NoReturn:
        raise TypeError("device memory cannot be pickled or copied this way; use its numpy()")


class Buffer(_Memory):
    """Raw bytes. `dev.buffer` makes one."""

    __module__ = "ferrule"
    __slots__ = ()

    def __init__(self, device: Device, memory: _core.View) -> None:
        super().__init__(memory, 0, memory.nbytes, None, ())
        self._device = device

    def view(self, dtype: DTypeLike, shape: ShapeLike, offset: int = 0) -> Tensor:
        """A tensor over these bytes, from `offset` bytes in."""
        dtype, shape, offset = as_dtype(dtype), as_shape(shape), operator.index(offset)
        nbytes = math.prod(shape) * dtype.itemsize
        if not 0 <= offset <= self.nbytes - nbytes:
            raise BindError(
                f"{dtype}{list(shape)} at offset {offset} takes {nbytes} bytes, which do not lie "
                f"within this buffer's {self.nbytes}; use a smaller shape or offset"
            )
        if nbytes and (self.gpu_address + offset) % dtype.itemsize:
            raise BindError(
                f"offset {offset} is not aligned for {dtype}; "
                f"the address must be a multiple of {dtype.itemsize}"
            )
        return Tensor(self, dtype, shape, offset)

    def numpy(self, *, ordered: bool = True) -> NDArray[np.uint8]:
        return self.view(u8, self.nbytes).numpy(ordered=ordered)

    def write(self, data: Any, *, ordered: bool = True) -> None:
        """Takes bytes, or an array of any type that has exactly as many."""
        values = np.asarray(to_numpy(data), order="C")
        _core.write(self._device, self, raw(values), bool(ordered))

    def __repr__(self) -> str:
        return f"<ferrule.Buffer of {self.nbytes} bytes on {self._device.backend}>"


class Tensor(_Memory):
    """A contiguous, typed view of a buffer."""

    __module__ = "ferrule"
    __slots__ = ("_buffer", "_dtype", "_offset", "_shape")

    def __init__(self, buffer: Buffer, dtype: DType, shape: Shape, offset: int) -> None:
        super().__init__(buffer, offset, math.prod(shape) * dtype.itemsize, dtype._tag, shape)
        self._device, self._buffer, self._offset = buffer._device, buffer, offset
        self._dtype, self._shape = dtype, shape

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def buffer(self) -> Buffer:
        return self._buffer

    @property
    def offset(self) -> int:
        """Bytes from the start of `buffer`."""
        return self._offset

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    # Views

    def reshape(self, *shape: ShapeLike) -> Tensor:
        """One extent may be -1, and takes what is left."""
        sizes = extents(shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]
        wanted = sizes
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes = tuple(self.size // known if size == -1 else size for size in sizes)
        if math.prod(sizes) != self.size:
            raise BindError(f"{self._shape} has {self.size} elements, which do not make {wanted}")
        return Tensor(self._buffer, self._dtype, as_shape(sizes), self._offset)

    def view(self, dtype: DTypeLike) -> Tensor:
        """The same bytes as another type. The last axis grows or shrinks to fit."""
        dtype, shape = as_dtype(dtype), self._shape
        if dtype.itemsize != self._dtype.itemsize:
            row = (shape[-1] if shape else 1) * self._dtype.itemsize
            if row % dtype.itemsize:
                raise BindError(
                    f"the last axis of {shape} has {row} bytes, and a view as {dtype} needs a "
                    f"multiple of {dtype.itemsize}; reshape it first"
                )
            shape = (*shape[:-1], row // dtype.itemsize)
        return self._buffer.view(dtype, shape, self._offset)

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Tensor:
        """Integers for the leading axes, and then at most one slice that leaves anything out."""
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > len(self._shape):
            raise IndexError(f"{len(keys)} indices were given for a tensor of shape {self._shape}")
        first = 0
        kept: list[int] = []
        for axis, (part, extent) in enumerate(zip(keys, self._shape, strict=False)):
            start, count = _select(part, axis, extent)
            if count != extent and math.prod(kept) > 1 and (count is not None or extent > 1):
                raise BindError(
                    f"{key!r} picks elements of {self._shape} that are not contiguous; "
                    "slice only the first axis that is kept, or copy with a kernel"
                )
            first = first * extent + start
            kept += [] if count is None else [count]
        rest = self._shape[len(keys) :]
        skipped = min(first * math.prod(rest) * self._dtype.itemsize, self.nbytes)
        return Tensor(self._buffer, self._dtype, (*kept, *rest), self._offset + skipped)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-d tensor has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TypeError("a tensor has no truth value; test `is not None`, its size or its numpy()")

    # The host

    def numpy(self, *, ordered: bool = True) -> NDArray[Any]:
        """A copy, once the submitted work that writes these bytes has ended, or now."""
        array = np.empty(self._shape, self._dtype.dtype)
        _core.read(self._device, self, raw(array), bool(ordered))
        return array

    def write(self, data: Any, *, ordered: bool = True) -> None:
        """Joins the queue, or happens now. `data` has this shape, or is flat, or is one number."""
        values, _ = as_array(data, self._dtype)
        if values.ndim == 0:
            values = np.full(self._shape, values)
        if values.shape not in (self._shape, (self.size,)):
            raise BindError(
                f"the data has shape {values.shape} and the tensor {self._shape}; "
                "reshape the data, or write to a slice"
            )
        _core.write(self._device, self, raw(values), bool(ordered))

    # Other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = dlpack.shared_array(self) if copy is False else self.numpy()
        return np.asarray(array, dtype, copy=False if copy is False else None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dlpack.cuda_array_interface(self)

    def __repr__(self) -> str:
        return f"<ferrule.Tensor {self._dtype}{list(self._shape)} on {self._device.backend}>"


def _select(part: _Index, axis: int, extent: int) -> tuple[int, int | None]:
    """Where an index starts, and how many elements it keeps, or None if it drops the axis."""
    if isinstance(part, slice):
        picked = range(extent)[part]
        if picked.step != 1 and len(picked) > 1:
            raise BindError(
                f"a slice has step {picked.step}, and a tensor is contiguous; "
                "use step 1, or copy with a kernel"
            )
        return max(picked.start, 0), len(picked)
    if isinstance(part, bool) or not hasattr(part, "__index__"):
        raise TypeError(f"a tensor's index must be an integer or a slice, not {part!r}")
    index = operator.index(part)
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of range for axis {axis}, which has {extent}")
    return index % extent, None
