"""A GPU's `rms_norm`. A row stays in registers, so that all its loads are in flight together."""

from typing import Any

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._helpers import group_sum, inverse_rms
from ferrule.ops._operands import Scalar
from ferrule.ops._row_limit import RowLimit

_MAX_HELD, _MAX_HOLDERS = 16, 512  # a thread's elements, and a row's threads


def suits(x: Tensor, out: Tensor) -> bool:
    on_gpu = not x.device._traits.serial_workgroups
    fits = 0 < x.shape[-1] <= _MAX_HELD * _MAX_HOLDERS
    return on_gpu and fits and x.is_contiguous and out.is_contiguous


def dispatch(
    x: Tensor, weight: Tensor, out: Tensor, eps: Scalar | float, limit: RowLimit
) -> GroupDispatch:
    width = x.shape[-1]
    each, together = min(ceil_div(width, 128), _MAX_HELD), 1
    if limit.count >= 1024 and width <= 1024:  # fewer workgroups, which need no barrier
        each, together = ceil_div(width, 32), 8
    size = 32 * ceil_div(width, 32 * each) * together
    kernel = _rms_norm.specialize(each=each, together=together, workgroup_size=size)
    return GroupDispatch(kernel, [x, weight, out, eps, limit.rows], ceil_div(limit.count, together))


@op_kernel(checked=False)
def _rms_norm(
    x: In[Any],
    weight: In[Any],
    out: Out[Any],
    eps: f32,
    rows: i32,
    *,
    each: int,
    together: int,
    workgroup_size: int,
) -> None:
    """A workgroup takes one row, or else `together` rows, with a SIMD group for each."""
    size, width, row = workgroup_size // together, len(weight), fr.group_id() * together
    thread = fr.local_id() % size
    if fr.group_id() == 0:  # many prefetches of one line would queue up
        fr.prefetch(weight, 32 * thread)
    if row >= rows:
        return
    row += fr.local_id() // size
    start, squares = min(row, rows - 1) * width, 0.0
    values, gains = fr.local(f32, each), fr.local(f32, each)
    for n in range(each):
        i = min(n * size + thread, width - 1)
        values[n], gains[n] = x[start + i], weight[i]
    for n in range(each):
        squares = fr.fma(values[n], values[n], squares) if n * size + thread < width else squares
    scale = inverse_rms(group_sum(squares, size), x, start, width, eps)
    for n in range(each):
        if n * size + thread < width and row < rows:
            out[start + n * size + thread] = values[n] * scale * gains[n]
