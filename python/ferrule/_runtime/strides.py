"""The arithmetic of views: from a shape and strides to those of a slice, a reshape and the like.

Strides and offsets count bytes. The results are NumPy's, except that no stride is ever negative.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple, SupportsIndex, TypeAlias

from ferrule._runtime.host import MAX_EXTENT, Shape, as_shape
from ferrule.errors import BindError

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None


class Layout(NamedTuple):
    shape: Shape
    strides: Shape


def contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    strides, stride = [], itemsize
    for extent in reversed(shape):
        strides.append(stride)
        stride = min(stride * max(extent, 1), MAX_EXTENT)  # an empty tensor's may be of any size
    return tuple(reversed(strides))


def indexed(layout: Layout, key: Index | tuple[Index, ...]) -> tuple[Layout, int]:
    """The layout of `t[key]`, and its offset from the start of `t`."""
    keys = key if isinstance(key, tuple) else (key,)
    ellipses = sum(part is Ellipsis for part in keys)
    unnamed = len(layout.shape) - sum(part is not None for part in keys) + ellipses
    if ellipses > 1:
        raise IndexError(f"an index has {ellipses} ellipses; it may have one")
    if unnamed < 0:
        given = len(layout.shape) - unnamed
        raise IndexError(f"{given} indices were given for a tensor of shape {layout.shape}")
    shape: list[int] = []
    strides: list[int] = []
    offset = axis = 0
    for part in keys if ellipses else (*keys, ...):
        if part is None:
            shape.append(1)
            strides.append(0)
        elif isinstance(part, EllipsisType):
            shape += layout.shape[axis : axis + unnamed]
            strides += layout.strides[axis : axis + unnamed]
            axis += unnamed
        else:
            extent, stride = layout.shape[axis], layout.strides[axis]
            if isinstance(part, slice):
                picked = _sliced(part, axis, extent)
                offset += picked.start * stride
                shape.append(len(picked))
                strides.append(min(picked.step * stride, MAX_EXTENT))
            else:
                offset += _position(part, axis, extent) * stride
            axis += 1
    return Layout(as_shape(shape) if None in keys else tuple(shape), tuple(strides)), offset


def leading_rows(shape: Shape, key: object) -> tuple[Shape, int] | None:
    """For `t[i]` or `t[a:b]` of a contiguous tensor: its shape, and the elements before it."""
    if shape and type(key) is int:
        return shape[1:], _position(key, 0, shape[0]) * math.prod(shape[1:])
    if shape and type(key) is slice and key.step is None:
        picked = range(shape[0])[key]
        return (len(picked), *shape[1:]), picked.start * math.prod(shape[1:])
    return None


def _sliced(part: slice, axis: int, extent: int) -> range:
    picked = range(extent)[part]
    if picked.step > 0 and picked:
        return picked
    if len(picked) > 1:
        raise BindError(
            f"the slice of axis {axis} has step {picked.step}, and a view cannot run backwards; "
            "use a positive step, and reverse the index in the kernel or the array on the host"
        )
    start = max(picked.start, 0)
    return range(start, start + len(picked))


def _position(part: SupportsIndex, axis: int, extent: int) -> int:
    if isinstance(part, bool) or not hasattr(part, "__index__") or getattr(part, "shape", None):
        raise TypeError(
            f"a tensor's index must be an integer or a slice, or ... or None, not {part!r}; "
            "to pick by a list or a mask, use a kernel, or index its numpy()"
        )
    index = operator.index(part)
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of range for axis {axis}, which has {extent}")
    return index % extent


def permuted(layout: Layout, axes: Sequence[int]) -> Layout:
    rank = len(layout.shape)
    if sorted(axis + rank if axis < 0 else axis for axis in axes) != list(range(rank)):
        raise BindError(
            f"the axes are {tuple(axes)}, and the tensor has {rank}; name each of them once"
        )
    return Layout(tuple(layout.shape[a] for a in axes), tuple(layout.strides[a] for a in axes))


def broadcast(layout: Layout, shape: Shape) -> Layout:
    added = len(shape) - len(layout.shape)
    pairs = list(zip(layout.shape, shape[max(added, 0) :], strict=False))
    if added < 0 or any(old not in (1, new) for old, new in pairs):
        raise BindError(
            f"shape {layout.shape} does not broadcast to {shape}; "
            "counted from the last axis, each extent must be 1 or equal"
        )
    kept = (0 if old == 1 else stride for old, stride in zip(*layout, strict=True))
    return Layout(shape, (*[0] * added, *kept))


def merged(*layouts: Layout) -> list[Layout]:
    """Layouts of one shape, with the fewest axes that keep the order of the elements in each."""
    shape: list[int] = []
    strides: list[list[int]] = [[] for _ in layouts]
    for axis, extent in enumerate(layouts[0].shape):
        if extent == 1:
            continue
        steps = [layout.strides[axis] for layout in layouts]
        if shape and all(s[-1] == step * extent for s, step in zip(strides, steps, strict=True)):
            extent *= shape.pop()
            for each in strides:
                each.pop()
        shape.append(extent)
        for each, step in zip(strides, steps, strict=True):
            each.append(step)
    return [Layout(tuple(shape), tuple(each)) for each in strides]


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements in C order under `shape`, or None if no strides can give that.

    Each new axis must lie within one merged axis. The layout must have at least two elements.
    """
    (runs,) = merged(layout)
    pending, strides = list(zip(*runs, strict=True)), []
    left, stride = pending.pop()  # what the new axes have yet to divide of the innermost run
    for extent in reversed(shape):
        if left == 1 and extent > 1:
            left, stride = pending.pop()
        if left % extent:
            return None
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return Layout(shape, tuple(reversed(strides)))


def memory_order(layout: Layout) -> list[int]:
    """The axes from the largest stride to the smallest: the order that walks memory forwards."""
    return sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])


def bounding_bytes(layout: Layout, itemsize: int) -> int:
    """From the first element's start to the last one's end."""
    reach = sum((extent - 1) * stride for extent, stride in zip(*layout, strict=True))
    return reach + itemsize if math.prod(layout.shape) else 0
