"""Contiguous stand-ins in scratch memory for strided views, for kernels that need those.

With a `limit`, only the live rows are copied.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ferrule._dtypes import i32, integer_type
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.copies import plan_copy
from ferrule._runtime.strides import Layout, merged, reshaped
from ferrule.ops._dispatches import GroupDispatch
from ferrule.ops._plans import Plan
from ferrule.ops._row_limit import RowLimit, own_elements


def packed(plan: Plan, t: Tensor, limit: RowLimit | None = None) -> Tensor:
    """`t` if it is contiguous. Otherwise this launches a copy, and returns the copy."""
    if t.is_contiguous:
        return t
    copy = plan.scratch(t.shape, t.dtype)
    launch_copy(plan, t, copy, limit)
    return copy


def can_be_viewed(t: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `t.reshape(shape)` is possible, for a shape of as many elements."""
    return t.is_contiguous or reshaped(Layout(t.shape, t.strides), shape) is not None


def viewed_or_packed(plan: Plan, t: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`t` with another shape, after a copy if no view has that shape."""
    return (t if can_be_viewed(t, shape) else packed(plan, t)).reshape(shape)


@contextmanager
def packed_output(plan: Plan, out: Tensor, limit: RowLimit | None = None) -> Iterator[Tensor]:
    """`out` if it is contiguous. Otherwise scratch memory, which is copied to `out` at the end."""
    written = out if out.is_contiguous else plan.scratch(out.shape, out.dtype)
    yield written
    if written is not out:
        launch_copy(plan, written, out, limit)


def as_rows(t: Tensor) -> Tensor:
    """A contiguous tensor as a matrix, with all axes but the last merged."""
    return t if t.ndim == 2 else t.reshape(math.prod(t.shape[:-1]), t.shape[-1])


@contextmanager
def as_row_blocks(
    plan: Plan, x: Tensor, out: Tensor, limit: RowLimit
) -> Iterator[tuple[Tensor, Tensor]]:
    """Two tensors of one shape as (blocks, rows, width), packed if no views have that shape.

    A kernel then finds a row once, where a flat array would divide for each element of a view.
    """
    leading = merged(*(Layout(t.shape[:-1], t.strides[:-1]) for t in (x, out)))[0].shape
    if len(leading) <= 2:
        shape = (1, 1, *leading, x.shape[-1])[-3:]
        yield x.reshape(shape), out.reshape(shape)
        return
    with packed_output(plan, out, limit) as written:
        yield as_rows(packed(plan, x, limit))[None], as_rows(written)[None]


def launch_copy(plan: Plan, source: Tensor, destination: Tensor, limit: RowLimit | None) -> None:
    """At least one of the two is strided."""
    if limit and limit.limited:
        bits = integer_type(source.dtype.itemsize, signed=False)
        plan.launch(limit.over_elements(_copy_rows, [source.view(bits), destination.view(bits)]))
        return
    copy = plan_copy(source, destination)
    assert copy.kernel
    plan.launch(GroupDispatch(copy.kernel, [copy.source, copy.destination], copy.groups))


@op_kernel()
def _copy_rows(
    source: In[Any], out: Out[Any], rows: i32, width: i32, *, workgroup_size: int
) -> None:
    first, end = own_elements(rows, width)
    for i in range(first, end, workgroup_size):
        out[i] = source[i]
