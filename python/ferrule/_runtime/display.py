"""A tensor's values as text, in NumPy's style."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ferrule._runtime.strides import Layout

if TYPE_CHECKING:
    from ferrule._runtime.arrays import Tensor


def values_as_text(tensor: Tensor) -> str:
    """`str(tensor.numpy())`, for which a large tensor has only the elements shown copied."""
    options = np.get_printoptions()
    edge = options["edgeitems"]
    if tensor.size <= options["threshold"] or edge < 1:
        return str(tensor.numpy())
    # Each long axis becomes two: which end, and the position in that end.
    shape: list[int] = []
    strides: list[int] = []
    for extent, stride in zip(tensor.shape, tensor.strides, strict=True):
        is_long = extent > 2 * edge
        shape += (2, edge) if is_long else (extent,)
        strides += ((extent - edge) * stride, stride) if is_long else (stride,)
    ends = tensor._with(Layout(tuple(shape), tuple(strides))).numpy()
    ends = ends.reshape([min(extent, 2 * edge) for extent in tensor.shape])
    for axis, extent in enumerate(tensor.shape):
        if extent > 2 * edge:  # one more element, which NumPy leaves out and marks with "..."
            ends = np.insert(ends, edge, ends.dtype.type(0), axis)
    return np.array2string(ends, threshold=0)
