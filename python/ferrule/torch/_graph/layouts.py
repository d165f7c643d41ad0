"""The arithmetic of strides, which count elements here as in PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ferrule._dtypes import DType

Shape: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    """A new tensor: its elements fill its memory, in any order of the axes."""

    shape: Shape
    strides: Shape
    dtype: DType


def dense(shape: Sequence[int], dtype: DType, order: Iterable[int] | None = None) -> Layout:
    """`order` lists the axes from the slowest to the fastest. By default that is C order."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(list(range(len(shape)) if order is None else order)):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return Layout(tuple(shape), tuple(strides), dtype)


def channels_last(shape: Shape, dtype: DType) -> Layout:
    return dense(shape, dtype, [0, *range(2, len(shape)), 1])


def axis_order(strides: Shape) -> list[int]:
    """The axes from the slowest to the fastest."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def same_strides(shape: Shape, one: Shape, other: Shape) -> bool:
    """The stride of an axis with one element does not matter, nor any of an empty tensor."""
    return (
        one == other
        or 0 in shape
        or all(n == 1 or a == b for n, a, b in zip(shape, one, other, strict=True))
    )


def is_dense(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride != expected:
            return 0 in shape
        expected *= extent
    return True


def span(shape: Shape, strides: Shape) -> int:
    """How many elements lie from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def in_coordinates(
    shape: Shape, strides: Shape, offset: int, axes: Sequence[tuple[int, int]]
) -> list[list[int]] | None:
    """A view of dense memory, in terms of that memory's own coordinates.

    `axes` has the memory's (stride, extent) pairs, slowest first. The result has a row for each of
    them: the coordinate of the view's first element, and then its step along each axis of the view.
    It is None if an axis of the view runs across the end of an axis of the memory.
    """
    remainders = [offset, *(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))]
    rows = []
    for stride, extent in axes:
        row = [remainder // stride for remainder in remainders]
        if row[0] + sum((n - 1) * step for n, step in zip(shape, row[1:], strict=True)) >= extent:
            return None
        remainders = [remainder % stride for remainder in remainders]
        rows.append(row)
    return rows
