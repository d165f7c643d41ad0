"""Buffers of bytes on a device, and typed views of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ferrule import _core
from ferrule._dtypes import DType, as_dtype, u8
from ferrule._runtime import dlpack, strides
from ferrule._runtime.display import values_as_text
from ferrule._runtime.host import as_array, as_shape, extents, raw, to_numpy
from ferrule._runtime.no_arithmetic import without_arithmetic
from ferrule._runtime.strides import Layout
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


@without_arithmetic
class Tensor(_Memory):
    """An array on a device: a view of a `Buffer` with a dtype, a shape and strides.

    `Device.tensor`, `Device.zeros`, `Device.empty`, `Device.from_dlpack` and `Buffer.view` make
    one. A tensor has no arithmetic of its own: compute with a kernel or with `fr.ops`.

    Indexing, `T`, `permute`, `broadcast_to`, `reshape` and `view` give views that share the memory,
    as in NumPy. Kernels written in Python, ops, copies and fills take any view. `numpy` and `write`
    copy to and from the host, and another library's `from_dlpack(t)` shares the memory.
    `print(t)` waits for the values and shows them, and `repr(t)` never waits.

    Example:
        >>> t = dev.tensor(np.arange(6).reshape(2, 3), fr.i32)
        >>> t.shape, t.dtype, t.nbytes
        ((2, 3), i32, 24)
        >>> t[:, 0] = -1
        >>> print(t.T)
        [[-1 -1]
         [ 1  4]
         [ 2  5]]
    """

    __module__ = "ferrule"
    __slots__ = ("_buffer", "_dtype", "_offset", "_shape", "_strides")

    def __init__(
        self,
        buffer: Buffer,
        dtype: DType,
        shape: tuple[int, ...],
        offset: int,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        if strides is None:
            super().__init__(buffer, offset, math.prod(shape) * dtype.itemsize, dtype._tag, shape)
        else:
            super().__init__(buffer, offset, dtype._tag, shape, strides)
        self._device, self._buffer, self._offset = buffer._device, buffer, offset
        self._dtype, self._shape, self._strides = dtype, shape, strides

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis, outermost first, as in NumPy."""
        return self._shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis, as in NumPy."""
        if self._strides is None:
            self._strides = strides.contiguous_strides(self._shape, self._dtype.itemsize)
        return self._strides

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

    @property
    def _layout(self) -> Layout:
        return Layout(self._shape, self.strides)

    def _with(self, layout: Layout, skipped: int = 0) -> Tensor:
        """A view with this layout, which starts `skipped` bytes into this one."""
        return Tensor(
            self._buffer, self._dtype, layout.shape, self._offset + skipped, layout.strides
        )

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order: for a matrix, its transpose."""
        return self._with(Layout(self._shape[::-1], self.strides[::-1]))

    def permute(self, *axes: SupportsIndex | Sequence[SupportsIndex]) -> Tensor:
        """Returns a view with the axes in another order, as `np.transpose` does.

        Args:
            *axes: For each axis of the result, the axis of this tensor that it is. Give them as one
                tuple or as separate integers. Negative numbers count from the end.

        Raises:
            BindError: `axes` does not name each axis once.

        Example:
            >>> dev.empty((2, 3, 4)).permute(1, 2, 0).shape
            (3, 4, 2)
        """
        order = extents(axes[0] if len(axes) == 1 else axes)  # type: ignore[arg-type]
        return self._with(strides.permuted(self._layout, order))

    def broadcast_to(self, shape: SupportsIndex | Sequence[SupportsIndex]) -> Tensor:
        """Returns a view that repeats the elements to fill a shape, as `np.broadcast_to` does.

        If any element is repeated, the view is read-only.

        Args:
            shape: The result's shape. It may add axes in front, and grow any axis of extent 1.

        Raises:
            BindError: The tensor's shape does not broadcast to `shape`.

        Example:
            >>> dev.tensor([1, 2]).broadcast_to((2, 2)).tolist()
            [[1, 2], [1, 2]]
        """
        return self._with(strides.broadcast(self._layout, as_shape(shape)))

    def reshape(self, *shape: SupportsIndex | Sequence[SupportsIndex]) -> Tensor:
        """Returns a view of the same elements with another shape.

        Args:
            *shape: The extents, as one tuple or as separate integers. One extent may be -1, and is
                then worked out from the others.

        Raises:
            BindError: The shape has a different number of elements, or the tensor is strided and no
                view of it has that shape. Call `contiguous` first then.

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
        if self.is_contiguous:
            return Tensor(self._buffer, self._dtype, as_shape(sizes), self._offset)
        if layout := strides.reshaped(self._layout, as_shape(sizes)):
            return self._with(layout)
        raise BindError(
            f"a view of shape {self._shape} with strides {self.strides} cannot become {sizes} "
            "without a copy; call contiguous() first"
        )

    def view(self, dtype: DType | str | type | np.dtype[Any]) -> Tensor:
        """Returns a view that reads the same bytes as another type. No value is converted.

        Args:
            dtype: The new element type. If its size differs, the last axis grows or shrinks to fit.

        Raises:
            BindError: The tensor's address, or its last axis in bytes, is not a multiple of the new
                element's size. Or the size differs, and the tensor is strided in a way that would
                need a copy. Call `contiguous` first then.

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
        if self.is_contiguous:
            return self._buffer.view(dtype, shape, self._offset)
        steps = self.strides
        if dtype.itemsize != self._dtype.itemsize:
            has_rows = self._shape[-1] == 1 or steps[-1] == self._dtype.itemsize
            steps = (*steps[:-1], dtype.itemsize)
            starts = (self.gpu_address, *(s for s, n in zip(steps, shape, strict=True) if n > 1))
            if not has_rows or any(start % dtype.itemsize for start in starts):
                raise BindError(
                    f"a view as {dtype} needs contiguous rows that start at multiples of "
                    f"{dtype.itemsize} bytes, and this one has strides {self.strides} and offset "
                    f"{self._offset}; call contiguous() first"
                )
        return Tensor(self._buffer, dtype, shape, self._offset, steps)

    def __getitem__(
        self,
        key: (
            SupportsIndex
            | slice
            | EllipsisType
            | tuple[SupportsIndex | slice | EllipsisType | None, ...]
            | None
        ),
    ) -> Tensor:
        """Returns a view, such as `t[i]`, `t[:, a:b]`, `t[::2]`, `t[..., 0]` or `t[None]`.

        Args:
            key: Integers, slices, `...` and None, as in NumPy's basic indexing. An integer for
                every axis gives a tensor with no axes, whose `item` is the number.

        Raises:
            BindError: A slice has a negative step.
            IndexError: An integer is out of range, or there are more indices than axes.
        """
        if self.is_contiguous and (rows := strides.leading_rows(self._shape, key)):
            shape, first = rows  # the commonest views, which need no strides
            return Tensor(
                self._buffer, self._dtype, shape, self._offset + first * self._dtype.itemsize
            )
        layout, skipped = strides.indexed(self._layout, key)
        return self._with(layout, min(skipped, self._bounding_bytes))

    def __setitem__(
        self,
        key: (
            SupportsIndex
            | slice
            | EllipsisType
            | tuple[SupportsIndex | slice | EllipsisType | None, ...]
            | None
        ),
        value: Any,
    ) -> None:
        """Writes to `t[key]`. The write joins the queue, as that of `write` does.

        Args:
            key: As for indexing.
            value: A number, an array or a tensor, which is broadcast to the shape of `t[key]`. A
                tensor of this device is copied on the device, and converted as by `astype`.

        Raises:
            BindError: `value` does not broadcast, or as for `write`.
            StateError: An open command buffer binds these bytes.
        """
        target = self[key]
        if not (isinstance(value, Tensor) and value._device is self._device):
            values, _ = as_array(value, self._dtype)
            shape = _assignable(values.shape, target._shape)
            return target.write(np.broadcast_to(values.reshape(shape), target._shape))
        _core.check_write(self._device, target)
        source = value if value._dtype is self._dtype else value.astype(self._dtype)
        source = source.reshape(_assignable(source._shape, target._shape))
        with self._device.command_buffer() as cb:
            cb.copy(source.broadcast_to(target._shape), target)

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

    # Copies on the device

    def contiguous(self) -> Tensor:
        """Returns this tensor if it is contiguous, and otherwise a contiguous copy.

        The copy joins the device's queue, so it sees the work submitted so far, and the call does
        not wait. To copy in the middle of a command buffer, use `CommandBuffer.copy`.

        Example:
            >>> dev.empty((2, 3)).T.contiguous().strides
            (8, 4)
        """
        return self if self.is_contiguous else self.astype(self._dtype)

    def astype(self, dtype: DType | str | type | np.dtype[Any]) -> Tensor:
        """Returns a new contiguous tensor with the values converted. It joins the queue as well.

        Args:
            dtype: The new type. As in a kernel, a float is truncated and saturated to become an
                integer, and an integer wraps to become a narrower one.

        Example:
            >>> dev.tensor([1.5, -2.5]).astype(fr.i32).tolist()
            [1, -2]
        """
        return self._device._converted(self, as_dtype(dtype))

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
        if self.is_contiguous:
            _core.read(self._device, self, raw(array), bool(ordered))
            return array
        # Each element is read once, and in the order of memory. NumPy then puts it in its place.
        distinct = self[tuple(slice(None if stride else 1) for stride in self.strides)]
        order = strides.memory_order(distinct._layout)
        source, target = distinct.permute(order), array.transpose(order)
        is_in_place = target.flags.c_contiguous and target.shape == source._shape
        values = target if is_in_place else np.empty(source._shape, array.dtype)
        _core.read(self._device, source, raw(values), bool(ordered))
        if not is_in_place:
            target[...] = values
        return array

    def tolist(self) -> Any:
        """Returns the values as nested lists of Python numbers. It waits as `numpy` does."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """Returns the tensor's one element as a Python number. It waits as `numpy` does.

        `float(t)` and `int(t)` convert that number.

        Raises:
            BindError: The tensor does not have exactly one element.

        Example:
            >>> dev.tensor([0.5, 2.0])[1].item()
            2.0
        """
        if self.size != 1:
            raise BindError(
                f"the tensor has {self.size} elements, and only one can become a number; "
                "index it first, or use tolist()"
            )
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def write(self, data: Any, *, ordered: bool = True) -> None:
        """Overwrites the tensor with values from the host, converted to its dtype.

        You may change `data` as soon as the call returns. A view's gaps are left untouched.

        Args:
            data: An array or a nested list with the tensor's shape, a flat one of the same size, or
                one number for all elements.
            ordered: If true, the write joins the device's queue: earlier submissions see the old
                values, and later ones the new. If false, it happens at once, even while work runs,
                and avoiding a race is up to you.

        Raises:
            BindError: `data` has another shape, an integer dtype cannot hold one of its values, or
                the tensor is read-only.
            StateError: The write is ordered, and an open command buffer binds these bytes, so the
                write would overtake work that was recorded before it.
        """
        if self.read_only:  # before a broadcast's size is asked of the host's memory
            _core.check_write(self._device, self)
        values, _ = as_array(data, self._dtype)
        if values.ndim == 0:
            values = np.full(self._shape, values)
        if values.shape not in (self._shape, (self.size,)):
            raise BindError(
                f"the data has shape {values.shape} and the tensor {self._shape}; "
                "reshape the data, or write to a slice"
            )
        target = self
        if not self.is_contiguous:
            order = strides.memory_order(self._layout)
            target = self.permute(order)
            values = np.ascontiguousarray(values.reshape(self._shape).transpose(order))
        if not _core.write(self._device, target, raw(values), bool(ordered)):
            with self._device.command_buffer() as cb:
                cb.copy(self._device.tensor(values), target)

    # Protocols for other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """For `np.asarray(t)`, which copies. `copy=False` shares the memory, except on CUDA."""
        array = dlpack.shared_array(self) if copy is False else self.numpy()
        return np.asarray(array, dtype, copy=False if copy is False else None)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The DLPack device type and index of this tensor's memory."""
        return self._device._dlpack_device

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

    def __str__(self) -> str:
        """The values, as NumPy prints them. It waits as `numpy` does."""
        return repr(self) if self._device._closed else values_as_text(self)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __repr__(self) -> str:
        strided = "" if self.is_contiguous else f" with strides {self.strides}"
        kind = f"{self._dtype}{list(self._shape)}{strided}"
        return f"<ferrule.Tensor {kind} on {self._device.backend}>"


def _assignable(shape: tuple[int, ...], target: tuple[int, ...]) -> tuple[int, ...]:
    """A value's shape without the leading ones that `target` lacks, if it then broadcasts."""
    while len(shape) > len(target) and shape[0] == 1:
        shape = shape[1:]
    strides.broadcast(Layout(shape, shape), target)
    return shape
