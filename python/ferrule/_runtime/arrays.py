"""Buffers of bytes on a device, and typed views of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ferrule import _core
from ferrule._dtypes import DType, as_dtype, u8
from ferrule._runtime import dlpack
from ferrule._runtime.host import as_array, as_shape, extents, raw, to_numpy
from ferrule.errors import BindError

if TYPE_CHECKING:
    from ferrule._runtime.device import Device


class _Memory(_core.View):
    """What `Buffer` and `Tensor` have in common: a range of bytes on one device."""

    __slots__ = ("_device",)
    _device: Device

    @property
    def device(self) -> Device:
        """The `Device` that this memory belongs to."""
        return self._device

    def __reduce__(self) -> NoReturn:
        raise TypeError("device memory cannot be pickled or copied this way; use its numpy()")


class Buffer(_Memory):
    """Untyped bytes on a device. `Device.buffer` makes one, and every `Tensor` is a view of one.

    The memory lives for as long as the buffer, a view of it, or unfinished work uses it.

    Example:
        >>> buffer = dev.buffer(8)
        >>> buffer.view(fr.u8, 2, offset=4).write([7, 9])
        >>> buffer.numpy().tolist()
        [0, 0, 0, 0, 7, 9, 0, 0]
    """

    __module__ = "ferrule"
    __slots__ = ()

    def __init__(self, device: Device, memory: _core.View) -> None:
        super().__init__(memory, 0, memory.nbytes, None, ())
        self._device = device

    def view(
        self,
        dtype: DType | str | type | np.dtype[Any],
        shape: SupportsIndex | Sequence[SupportsIndex],
        offset: int = 0,
    ) -> Tensor:
        """Returns a tensor that shares some or all of this buffer's bytes.

        Args:
            dtype: The element type.
            shape: A tuple of extents, or one integer.
            offset: Where the tensor starts, in bytes from the start of the buffer.

        Raises:
            BindError: The tensor does not lie within the buffer, or its address is not a multiple
                of the element's size.
        """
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
        """Copies the bytes to a new uint8 array. `ordered` and errors are as for `Tensor.numpy`."""
        return self.view(u8, self.nbytes).numpy(ordered=ordered)

    def write(self, data: Any, *, ordered: bool = True) -> None:
        """Overwrites the whole buffer with bytes from the host.

        Args:
            data: Bytes, or an array of any type, of exactly `nbytes` bytes. Nothing is converted.
            ordered: As for `Tensor.write`.

        Raises:
            BindError: `data` has another size, or the memory is read-only.
            StateError: The write is ordered, and an open command buffer binds these bytes.
        """
        values = np.asarray(to_numpy(data), order="C")
        _core.write(self._device, self, raw(values), bool(ordered))

    def __repr__(self) -> str:
        return f"<ferrule.Buffer of {self.nbytes} bytes on {self._device.backend}>"


class Tensor(_Memory):
    """A contiguous, row-major array on a device: a view of a `Buffer` with a dtype and a shape.

    `Device.tensor`, `Device.zeros`, `Device.empty`, `Device.from_dlpack` and `Buffer.view` make
    one. A tensor has no arithmetic of its own: compute with a kernel or with `fr.ops`.

    Indexing, `reshape` and `view` give views that share the memory. A tensor has no strides, so an
    index that would need them is refused. `numpy` and `write` copy to and from the host, and
    another library's `from_dlpack(t)` shares the memory.

    Example:
        >>> t = dev.tensor(np.arange(6).reshape(2, 3), fr.i32)
        >>> t.shape, t.dtype, t.nbytes
        ((2, 3), i32, 24)
        >>> t[1, :2].write(-1)
        >>> t.numpy().tolist()
        [[0, 1, 2], [-1, -1, 5]]
    """

    __module__ = "ferrule"
    __slots__ = ("_buffer", "_dtype", "_offset", "_shape")

    def __init__(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...], offset: int) -> None:
        super().__init__(buffer, offset, math.prod(shape) * dtype.itemsize, dtype._tag, shape)
        self._device, self._buffer, self._offset = buffer._device, buffer, offset
        self._dtype, self._shape = dtype, shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis, outermost first, as in NumPy."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The element type, such as `fr.f32`."""
        return self._dtype

    @property
    def buffer(self) -> Buffer:
        """The whole `Buffer` that this tensor is a view of."""
        return self._buffer

    @property
    def offset(self) -> int:
        """Where this tensor starts, in bytes from the start of `buffer`."""
        return self._offset

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    # Views

    def reshape(self, *shape: SupportsIndex | Sequence[SupportsIndex]) -> Tensor:
        """Returns a view of the same elements with another shape.

        Args:
            *shape: The extents, as one tuple or as separate integers. One extent may be -1, and is
                then worked out from the others.

        Raises:
            BindError: The shape has a different number of elements.

        Example:
            >>> dev.zeros(12).reshape(3, -1).shape
            (3, 4)
        """
        sizes = extents(shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]
        wanted = sizes
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes = tuple(self.size // known if size == -1 else size for size in sizes)
        if math.prod(sizes) != self.size:
            raise BindError(f"{self._shape} has {self.size} elements, which do not make {wanted}")
        return Tensor(self._buffer, self._dtype, as_shape(sizes), self._offset)

    def view(self, dtype: DType | str | type | np.dtype[Any]) -> Tensor:
        """Returns a view that reads the same bytes as another type. No value is converted.

        Args:
            dtype: The new element type. If its size differs, the last axis grows or shrinks to fit.

        Raises:
            BindError: The tensor's address, or its last axis in bytes, is not a multiple of the new
                element's size.

        Example:
            >>> dev.zeros((2, 3), fr.f32).view(fr.u8).shape
            (2, 12)
        """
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

    def __getitem__(self, key: SupportsIndex | slice | tuple[SupportsIndex | slice, ...]) -> Tensor:
        """Returns a contiguous view, such as `t[i]`, `t[a:b]` or `t[i, a:b]`.

        Args:
            key: Integers for the leading axes, then at most one slice, of step 1, that takes less
                than its whole axis. Negative numbers count from the end.

        Raises:
            BindError: The elements that `key` selects are not contiguous.
            IndexError: An integer is out of range, or there are more indices than axes.
        """
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > len(self._shape):
            raise IndexError(f"{len(keys)} indices were given for a tensor of shape {self._shape}")
        first = 0  # the flat index of the first element picked, over the axes seen so far
        kept: list[int] = []  # the extents of the sliced axes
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
        """The extent of the first axis."""
        if not self._shape:
            raise TypeError("a 0-d tensor has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        """Iterates over the views `t[0]`, `t[1]` and so on."""
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> NoReturn:
        """Raises `TypeError`: a tensor has no truth value."""
        raise TypeError("a tensor has no truth value; test `is not None`, its size or its numpy()")

    # Copies to and from the host

    def numpy(self, *, ordered: bool = True) -> NDArray[Any]:
        """Copies the tensor to a new NumPy array.

        Args:
            ordered: If true, first waits for the submitted work that writes these bytes. Work that
                is recorded but not committed does not count. If false, copies at once, even while
                work runs, and avoiding a race is up to you.

        Raises:
            Error: Submitted work has failed, and its own `wait`, its callback or
                `Device.synchronize` has not yet reported that. The error is the work's own, such as
                a `KernelError`.
        """
        array = np.empty(self._shape, self._dtype.dtype)
        _core.read(self._device, self, raw(array), bool(ordered))
        return array

    def write(self, data: Any, *, ordered: bool = True) -> None:
        """Overwrites the tensor with values from the host, converted to its dtype.

        You may change `data` as soon as the call returns.

        Args:
            data: An array or a nested list with the tensor's shape, a flat one of the same size, or
                one number for all elements.
            ordered: If true, the write joins the device's queue: earlier submissions see the old
                values, and later ones the new. If false, it happens at once, even while work runs,
                and avoiding a race is up to you.

        Raises:
            BindError: `data` has another shape, an integer dtype cannot hold one of its values, or
                the memory is read-only.
            StateError: The write is ordered, and an open command buffer binds these bytes, so the
                write would overtake work that was recorded before it.
        """
        values, _ = as_array(data, self._dtype)
        if values.ndim == 0:
            values = np.full(self._shape, values)
        if values.shape not in (self._shape, (self.size,)):
            raise BindError(
                f"the data has shape {values.shape} and the tensor {self._shape}; "
                "reshape the data, or write to a slice"
            )
        _core.write(self._device, self, raw(values), bool(ordered))

    # Protocols for other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """For `np.asarray(t)`, which copies. `copy=False` shares the memory, except on CUDA."""
        array = dlpack.shared_array(self) if copy is False else self.numpy()
        return np.asarray(array, dtype, copy=False if copy is False else None)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The DLPack device type and index of this tensor's memory."""
        return dlpack.device_of(self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the tensor as a DLPack capsule, for another library's `from_dlpack(t)`.

        The consumer sees the results of the work submitted so far. On CUDA its stream is ordered
        after that work, and elsewhere this call waits. The consumer does not know of later
        submissions.

        Args:
            stream: The consumer's CUDA stream, None for the default, or -1 for no ordering.
            max_version: The newest version of DLPack that the consumer reads.
            dl_device: Where the consumer wants the memory: on this device, or on the host.
            copy: True to export a copy, and False to refuse an export that needs one.

        Raises:
            BufferError: The tensor cannot be exported as asked.
        """
        return dlpack.export(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The CUDA Array Interface, version 3. Only a tensor on CUDA has this attribute."""
        return dlpack.cuda_array_interface(self)

    def __repr__(self) -> str:
        return f"<ferrule.Tensor {self._dtype}{list(self._shape)} on {self._device.backend}>"


def _select(part: SupportsIndex | slice, axis: int, extent: int) -> tuple[int, int | None]:
    """(start, count) for the index of one axis. An integer drops the axis, so count is None."""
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
