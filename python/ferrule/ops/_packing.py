"""Contiguous stand-ins in scratch memory for strided views, for kernels that need those."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ferrule._runtime.arrays import Tensor
from ferrule._runtime.copies import plan_copy
from ferrule._runtime.strides import Layout, merged
from ferrule.ops._dispatches import GroupDispatch
from ferrule.ops._plans import Plan


def packed(plan: Plan, t: Tensor) -> Tensor:
    """`t` if it is contiguous. Otherwise this launches a copy, and returns the copy."""
    if t.is_contiguous:
        return t
    copy = plan.scratch(t.shape, t.dtype)
    _launch_copy(plan, t, copy)
    return copy


@contextmanager
def packed_output(plan: Plan, out: Tensor) -> Iterator[Tensor]:
    """`out` if it is contiguous. Otherwise scratch memory, which is copied to `out` at the end."""
    written = out if out.is_contiguous else plan.scratch(out.shape, out.dtype)
    yield written
    if written is not out:
        _launch_copy(plan, written, out)


def as_rows(t: Tensor) -> Tensor:
    """A contiguous tensor as a matrix, with all axes but the last merged."""
    return t if t.ndim == 2 else t.reshape(math.prod(t.shape[:-1]), t.shape[-1])


@contextmanager
def as_row_blocks(plan: Plan, x: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Two tensors of one shape as (blocks, rows, width), packed if no views have that shape.

    A kernel then finds a row once, where a flat array would divide for each element of a view.
    """
    leading = merged(*(Layout(t.shape[:-1], t.strides[:-1]) for t in (x, out)))[0].shape
    if len(leading) <= 2:
        shape = (1, 1, *leading, x.shape[-1])[-3:]
        yield x.reshape(shape), out.reshape(shape)
        return
    with packed_output(plan, out) as written:
        yield as_rows(packed(plan, x))[None], as_rows(written)[None]


def _launch_copy(plan: Plan, source: Tensor, destination: Tensor) -> None:
    copy = plan_copy(source, destination)
    assert copy.kernel  # since one side is strided
    plan.launch(GroupDispatch(copy.kernel, [copy.source, copy.destination], copy.groups))
