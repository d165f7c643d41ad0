"""Plans a copy, a conversion or a fill of strided views, as one dispatch of `copy_kernels`.

The order in which elements are visited is free, so a plan first sorts the axes to walk memory
forwards, and merges those that step together on both sides.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ferrule._dtypes import DType, i32, i64, integer_type
from ferrule._lang.kernel import Kernel
from ferrule._runtime import copy_kernels as kernels
from ferrule._runtime import strides
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.strides import Layout

_MAX_NARROW = 2**31 - 2**20  # elements that i32 indices serve, with room to step past the end
_MIN_TRANSPOSED = 8  # with a shorter side than this, most of a tile's threads would idle
_TRANSPOSED_RANK = 4
_LOADS_IN_FLIGHT = 8  # for each thread of a GPU; with fewer, 16-bit copies do not fill the bus


class Plan(NamedTuple):
    """csrc/bindings/copies.cpp reads this by position."""

    kernel: Kernel | None  # None if both views are contiguous, and the backend can copy the bytes
    groups: int
    source: Tensor
    destination: Tensor


def plan_copy(source: Tensor | Buffer, destination: Tensor | Buffer) -> Plan:
    """The two have as many bytes, and one dtype. At least one of them is a strided tensor."""
    dtype = next(side.dtype for side in (source, destination) if isinstance(side, Tensor))
    return plan_conversion(_as_bits(source, dtype), _as_bits(destination, dtype))


def plan_conversion(source: Tensor, destination: Tensor) -> Plan:
    """The two have as many elements, at least one, which pair up in C order."""
    source, destination = _with_one_shape(source, destination)
    if source.shape == destination.shape:
        order = _walk(source, destination)
        layouts = strides.merged(
            *(strides.permuted(t._layout, order) for t in (source, destination))
        )
        source, destination = source._with(layouts[0]), destination._with(layouts[1])
        if source.is_contiguous and destination.is_contiguous and source.dtype is destination.dtype:
            return Plan(None, 0, source, destination)
        if plan := _transposing(source, destination):
            return plan
    per_thread = 1 if source.device._traits.serial_workgroups else _LOADS_IN_FLIGHT
    kernel = kernels.copy.specialize(per_thread=per_thread, index=_index_for(source))
    return Plan(kernel, -(-source.size // (kernels.GROUP * per_thread)), source, destination)


def plan_fill(tensor: Tensor) -> tuple[Kernel, int, Tensor]:
    """The kernel, its workgroups, and the view for its first parameter."""
    bits = _as_bits(tensor, tensor.dtype)
    kernel = kernels.fill.specialize(index=_index_for(tensor))
    return (
        kernel,
        -(-tensor.size // kernels.GROUP),
        bits.permute(strides.memory_order(bits._layout)),
    )


def _as_bits(memory: Tensor | Buffer, dtype: DType) -> Tensor:
    """A view as unsigned integers, which keep every bit and let the dtypes share kernels."""
    bits = integer_type(dtype.itemsize, signed=False)
    if isinstance(memory, Tensor):
        return memory.view(bits)
    return memory.view(bits, memory.nbytes // bits.itemsize)


def _with_one_shape(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The two with the shape of either, if a view can give that. Otherwise as they are."""
    if a.shape == b.shape:
        return a, b
    if layout := strides.reshaped(a._layout, b.shape):
        return a._with(layout), b
    layout = strides.reshaped(b._layout, a.shape)
    return a, b._with(layout) if layout else b


def _walk(source: Tensor, destination: Tensor) -> list[int]:
    """The order of the axes. The destination's finest is last, so that stores run along rows.

    Rows go in the source's order if it has one, since a CPU hides scattered stores better than
    scattered loads.
    """
    order = strides.memory_order(destination._layout)
    order.sort(key=lambda axis: destination.shape[axis] > 1)
    if all(stride or extent == 1 for extent, stride in zip(*source._layout, strict=True)):
        order[:-1] = sorted(order[:-1], key=lambda axis: -source.strides[axis])
    return order


def _transposing(source: Tensor, destination: Tensor) -> Plan | None:
    """The plan for tiles, if the source's finest axis is not the destination's, which is last."""
    shape, last = source.shape, source.ndim - 1
    moving = [axis for axis in range(source.ndim) if source.strides[axis]]
    finest = min(moving, key=source.strides.__getitem__, default=last)
    if finest == last or last not in moving or source.ndim > _TRANSPOSED_RANK:
        return None
    if min(shape[finest], shape[last]) < _MIN_TRANSPOSED:
        return None
    batch = [axis for axis in range(last) if axis != finest]

    def arranged(tensor: Tensor, *matrix: int) -> Tensor:
        extents, steps = strides.permuted(tensor._layout, (*batch, *matrix))
        missing = _TRANSPOSED_RANK - len(extents)
        return tensor._with(Layout((1,) * missing + extents, (0,) * missing + steps))

    tiles = math.prod(-(-shape[axis] // kernels.TILE) for axis in (finest, last))
    size = 32 if source.device._traits.serial_workgroups else kernels.GROUP
    kernel = kernels.transposing_copy.specialize(workgroup_size=size, index=_index_for(source))
    groups = tiles * math.prod(shape[axis] for axis in batch)
    return Plan(kernel, groups, arranged(source, last, finest), arranged(destination, finest, last))


def _index_for(tensor: Tensor) -> DType:
    # With the smallest tiles, a transposing grid has four threads for each element.
    return i32 if 4 * tensor.size <= _MAX_NARROW else i64
