"""Embedding, the norms and softmax. In each kernel, one workgroup takes one row."""

import math
from typing import Any, Literal

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32, u32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.quant import QuantTensor
from ferrule.ops import _held_norm
from ferrule.ops._checks import IDS
from ferrule.ops._dispatches import GroupDispatch
from ferrule.ops._helpers import (
    LEAST_MEAN_SQUARE,
    LOWEST,
    RUN,
    assert_in_bounds,
    carry,
    group_max,
    group_sum,
    inverse_rms,
)
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import as_row_blocks
from ferrule.ops._plans import Plan, planned
from ferrule.ops._row_limit import RowLimit, is_past_limit, row_limit
from ferrule.ops._weights import check_weights, load_weight


def embedding(
    cb: CommandBuffer,
    ids: Tensor,
    table: Tensor | QuantTensor,
    out: Tensor,
    start: int | Param = 0,
    *,
    rows: int | Param | None = None,
) -> None:
    """Looks up token ids: `out[r] = table[ids[start + r]]`, for each row `r` of `out`.

    Args:
        cb: The command buffer to record into.
        ids: A tensor of i32, u32, i64 or u64, of shape (positions,).
        table: Floats or a `QuantTensor`, of shape (vocabulary, width).
        out: Floats of shape (rows, width). It may not overlap an input.
        start: The index in `ids` of the first id to use, from 0 to `positions - rows`.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, or a number is out of range. If an id or a `Param`
            is out of range, the submission fails with `KernelError`.
    """
    _record_embedding(cb, ids, table, out, start, rows)


@planned("embedding")
def _record_embedding(
    plan: Plan,
    ids: Tensor,
    table: Tensor | QuantTensor,
    out: Tensor,
    start: Scalar,
    rows: Scalar | None,
) -> None:
    check = plan.check
    (length,) = check.input("ids", ids, "positions", IDS)
    weights = check_weights(check, "table", table, "vocabulary, width")
    width = weights.shape[1]
    count, _ = check.output("out", out, "rows, width")
    check.input("out", out, (count, width))
    limit = row_limit(plan, rows, count)
    check.span("start", start, limit.certain, "ids", length)
    kernel = _embedding.specialize(format=weights.format, workgroup_size=_group_size(out, width))
    args = [ids, weights.data, weights.data, weights.scales, out, start, limit.rows]
    plan.launch(GroupDispatch(limit.applied_to(kernel), args, count if width else 0))


def rms_norm(
    cb: CommandBuffer,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    eps: float | Param = 1e-5,
    *,
    rows: int | Param | None = None,
) -> None:
    """Normalises along the last axis: `out = x / sqrt(mean(x * x) + eps) * weight`.

    To normalise the input of a product, pass `norm` to `matmul` or `gated_matmul` instead.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (..., width).
        weight: Floats of shape (width,).
        out: Floats with the shape of `x`. It may not overlap an input.
        eps: Added to the mean of the squares. It is at least 0.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, `eps` is negative or not finite, or `rows` is out of
            range.

    Example:
        >>> x, weight, out = dev.tensor([3.0, -3.0]), dev.tensor([1.0, 2.0]), dev.empty(2)
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.rms_norm(cb, x, weight, out)
        >>> out.numpy().round(3).tolist()
        [1.0, -2.0]
    """
    _record_rms_norm(cb, x, weight, out, eps, rows)


@planned("rms_norm")
def _record_rms_norm(
    plan: Plan, x: Tensor, weight: Tensor, out: Tensor, eps: Scalar, rows: Scalar | None
) -> None:
    check = plan.check
    shape = check.input("x", x, "..., width")
    check.input("weight", weight, shape[-1:])
    check.output("out", out, shape)
    check.number("eps", eps, least=0)
    launch_rms_norm(plan, x, weight, out, eps, row_limit(plan, rows, math.prod(shape[:-1])))


def launch_rms_norm(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    eps: Scalar | float,
    limit: RowLimit | None = None,
) -> None:
    *leading, width = x.shape
    limit = limit or row_limit(plan, None, math.prod(leading))
    if _held_norm.suits(x, out):
        return plan.launch(_held_norm.dispatch(x, weight, out, eps, limit))
    kernel = limit.applied_to(_rms_norm.specialize(workgroup_size=_group_size(x, width)))
    with as_row_blocks(plan, x, out, limit) as (x, out):
        plan.launch(GroupDispatch(kernel, [x, x, weight, out, eps, limit.rows], limit.count))


def layer_norm(
    cb: CommandBuffer,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    eps: float | Param = 1e-5,
    *,
    rows: int | Param | None = None,
) -> None:
    """Normalises along the last axis: `out = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias`.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (..., width).
        weight, bias: Floats of shape (width,). Either may be None.
        out: Floats with the shape of `x`. It may not overlap an input.
        eps: Added to the variance, which is the mean squared deviation. It is at least 0.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, `eps` is negative or not finite, or `rows` is out of
            range.

    Example:
        >>> x, bias, out = dev.tensor([7.0, 1.0]), dev.tensor([0.0, 10.0]), dev.empty(2)
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.layer_norm(cb, x, None, bias, out)
        >>> out.numpy().round(3).tolist()
        [1.0, 9.0]
    """
    _record_layer_norm(cb, x, weight, bias, out, eps, rows)


@planned("layer_norm")
def _record_layer_norm(
    plan: Plan,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    eps: Scalar,
    rows: Scalar | None,
) -> None:
    check = plan.check
    *leading, width = check.input("x", x, "..., width")
    for name, vector in ("weight", weight), ("bias", bias):
        if vector is not None:
            check.input(name, vector, (width,))
    check.output("out", out, x.shape)
    check.number("eps", eps, least=0)
    limit = row_limit(plan, rows, math.prod(leading))
    if not width:
        return
    kernel = _layer_norm.specialize(
        scaled=weight is not None, shifted=bias is not None, workgroup_size=_group_size(x, width)
    )
    with as_row_blocks(plan, x, out, limit) as (x, out):
        vectors = [x if vector is None else vector for vector in (weight, bias)]
        args = [x, *vectors, out, eps, limit.rows]
        plan.launch(GroupDispatch(limit.applied_to(kernel), args, limit.count))


def softmax(cb: CommandBuffer, x: Tensor, out: Tensor, *, rows: int | Param | None = None) -> None:
    """Softmax along the last axis: `out = exp(x) / sum(exp(x))`.

    No finite row overflows, and -inf gets the weight 0. A row with NaN or +inf, or with only -inf,
    gives NaN.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (..., width).
        out: Floats with the shape of `x`. It may not overlap `x`.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, or `rows` is out of range.
    """
    _record_softmax(cb, x, out, rows)


@planned("softmax")
def _record_softmax(plan: Plan, x: Tensor, out: Tensor, rows: Scalar | None) -> None:
    *leading, width = plan.check.input("x", x, "..., width")
    plan.check.output("out", out, x.shape)
    limit = row_limit(plan, rows, math.prod(leading))
    kernel = limit.applied_to(_softmax.specialize(workgroup_size=_group_size(x, width)))
    with as_row_blocks(plan, x, out, limit) as (x, out):
        plan.launch(GroupDispatch(kernel, [x, out, limit.rows], limit.count))


def _group_size(t: Tensor, width: int) -> int:
    return 32 if t.device._traits.serial_workgroups or width <= 256 else 256


@func
def _own_row(x: Any) -> Any:
    """The first two indices of this workgroup's row. Unsigned division is the cheaper kind."""
    block = i32(u32(fr.group_id()) // u32(x.shape[1]))
    return block, fr.group_id() - block * x.shape[1]


@op_kernel()
def _embedding(
    ids: In[Any],
    table: In[Any, Literal[2]],
    data: In[Any],  # `table` again, as a flat array
    scales: In[Any],
    out: Out[Any, Literal[2]],
    start: i32,
    rows: i32,
    *,
    limited: bool,
    format: str,
    workgroup_size: int,
) -> None:
    if is_past_limit(rows, limited):
        return
    row, width = fr.group_id(), out.shape[1]
    token = ids[start + row]
    assert_in_bounds(table[token, 0])  # so that the error quotes a bad id, not a flat index
    for i in range(fr.local_id(), width, workgroup_size):
        out[row, i] = load_weight(data, scales, i32(token) * width + i, format)


@op_kernel(checked=False)
def _rms_norm(
    x: In[Any, Literal[3]],
    flat: In[Any],  # `x` again
    weight: In[Any],
    out: Out[Any, Literal[3]],
    eps: f32,
    rows: i32,
    *,
    limited: bool,
    workgroup_size: int,
) -> None:
    if is_past_limit(rows, limited):
        return
    (block, row), width = _own_row(x), x.shape[2]
    squares, part, span = 0.0, 0.0, RUN * workgroup_size
    for first in range(0, width, span):
        for i in range(first + fr.local_id(), min(first + span, width), workgroup_size):
            part = fr.fma(x[block, row, i], x[block, row, i], part)
        squares, part = carry(squares, part)
    scale = inverse_rms(group_sum(squares, workgroup_size), flat, fr.group_id() * width, width, eps)
    for i in range(fr.local_id(), width, workgroup_size):
        out[block, row, i] = x[block, row, i] * scale * weight[i]


@func
def _moments(x: Any, before: float, after: float, size: int) -> Any:
    """The mean of this workgroup's row times `before`, as the sum of two floats, and its variance.

    The deviations are multiplied by `after` before they are squared. `size` threads share the work.
    The first pass finds a float near the mean. The second sums the deviations from that float,
    which are small however large the mean is, and their mean is the rest of the row's mean.
    """
    (block, row), width = _own_row(x), x.shape[2]
    thread, origin, total = fr.local_id() if size > 1 else 0, x[block, row, 0] * before, 0.0
    for i in range(thread, width, size):
        total += x[block, row, i] * before - origin
    near = origin + (group_sum(total, size) if size > 1 else total) / width
    total, part, squares, squares_part, span = 0.0, 0.0, 0.0, 0.0, RUN * size
    for first in range(0, width, span):
        for i in range(first + thread, first + min(span, width - first), size):
            deviation = (x[block, row, i] * before - near) * after
            part, squares_part = part + deviation, fr.fma(deviation, deviation, squares_part)
        total, part = carry(total, part)
        squares, squares_part = carry(squares, squares_part)
    if size > 1:
        total, squares = group_sum(total, size), group_sum(squares, size)
    rest = total / width
    return near, rest / after, max(squares / width - rest * rest, 0.0)


@op_kernel(checked=False)
def _layer_norm(
    x: In[Any, Literal[3]],
    weight: In[Any],
    bias: In[Any],
    out: Out[Any, Literal[3]],
    eps: f32,
    rows: i32,
    *,
    scaled: bool,
    shifted: bool,
    limited: bool,
    workgroup_size: int,
) -> None:
    if is_past_limit(rows, limited):
        return
    (block, row), before, after = _own_row(x), 1.0, 1.0
    near, rest, variance = _moments(x, 1.0, 1.0, workgroup_size)
    if not LEAST_MEAN_SQUARE <= variance + eps < math.inf:
        # A sum left the range of f32, so each thread sums the row again, scaled by a power of two.
        if variance + eps < 1.0:
            after = 2.0**80
        else:
            before = 2.0**-90
        near, rest, variance = _moments(x, before, after, 1)
    factor = before * after
    scale = fr.rsqrt(variance + eps * factor * factor) * after
    for i in range(fr.local_id(), x.shape[2], workgroup_size):
        value = (fr.fma(x[block, row, i], before, -near) - rest) * scale
        if scaled:
            value *= weight[i]
        out[block, row, i] = value + bias[i] if shifted else value


@op_kernel(checked=False)
def _softmax(
    x: In[Any, Literal[3]],
    out: Out[Any, Literal[3]],
    rows: i32,
    *,
    limited: bool,
    workgroup_size: int,
) -> None:
    if is_past_limit(rows, limited):
        return
    (block, row), width = _own_row(x), x.shape[2]
    thread_max = LOWEST
    for i in range(fr.local_id(), width, workgroup_size):
        thread_max = max(thread_max, x[block, row, i])
    row_max = group_max(thread_max, workgroup_size)
    total, part, span = 0.0, 0.0, RUN * workgroup_size
    for first in range(0, width, span):
        end = first + min(span, width - first)
        for i in range(first + fr.local_id(), end, workgroup_size):
            part += fr.exp(x[block, row, i] - row_max)
        total, part = carry(total, part)
    scale = 1.0 / group_sum(total, workgroup_size)
    for i in range(fr.local_id(), width, workgroup_size):
        out[block, row, i] = fr.exp(x[block, row, i] - row_max) * scale
