"""The portable matvec for dense weights that are stored as (K, N), and its planner.

An op gets such weights as the view `w.T`. The usual matvec puts a SIMD group's lanes along K, where
these weights lie a row apart. Here each lane is an output column, so that loads run along memory.
"""

from typing import Any, Literal

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._helpers import activate, carry, group_sum, inverse_rms
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._row_limit import live_rows
from ferrule.ops._weights import Weights

_STEP = 16  # rows of the stored matrix whose loads a thread has in flight together


def is_transposed(w: Weights) -> bool:
    """Whether the weights are dense, and lie closer together along N than along K."""
    along_n, along_k = w.data.strides
    return w.scales is w.data and not w.data.is_contiguous and w.shape[0] > 1 and along_n < along_k


def matvec(p: MatmulProblem) -> GroupDispatch:
    x, w, _, up, _, norm, bias, residual, out = p.matvec_arrays()
    # A GPU needs many threads for each column, to keep enough loads in flight. A CPU core needs
    # long runs of each stored row, for its prefetcher.
    size, spans = (32, 4) if x.device._traits.serial_workgroups else (512, 1)
    kernel = _matvec_transposed.specialize(
        normed=p.norm is not None,
        biased=p.bias is not None,
        activation=p.activation,
        gated=p.up is not None,
        adds=p.residual is not None,
        limited=p.rows is not None,
        spans=spans,
        workgroup_size=size,
    )
    rows, columns = out.shape
    args = [x, w.T, up.T, norm, bias, residual, out, p.eps, p.live_rows]
    return GroupDispatch(kernel, args, (ceil_div(columns, 32 * spans), rows))


@op_kernel(checked=False)
def _matvec_transposed(
    x: In[Any],
    w: In[Any, Literal[2]],
    up: In[Any, Literal[2]],
    norm: In[Any],
    bias: In[Any],
    residual: In[Any, Literal[2]],
    out: Out[Any, Literal[2]],
    eps: f32,
    rows: i32,
    *,
    normed: bool,
    biased: bool,
    activation: str | None,
    gated: bool,
    adds: bool,
    limited: bool,
    spans: int,
    workgroup_size: int,
) -> None:
    """A workgroup computes `spans` runs of 32 columns (grid axis 0) of one row (grid axis 1).

    Its SIMD groups divide K among them. The division by the RMS is applied to the finished sums.
    """
    (depth, columns), row = w.shape, fr.group_id(1)
    if limited and row >= live_rows(rows, fr.group_count(1), limited):
        return
    first_column = fr.group_id(0) * spans * 32 + fr.lane_id()
    scale = 1.0
    if normed:
        squares, error = 0.0, 0.0
        for k in range(fr.local_id(), depth, workgroup_size):
            squares, error = carry(squares, fr.fma(x[row * depth + k], x[row * depth + k], error))
        scale = inverse_rms(group_sum(squares, workgroup_size), x, row * depth, depth, eps)

    gates = _column_sums(x, norm, w, row, first_column, normed, spans, workgroup_size)
    if gated:
        ups = _column_sums(x, norm, up, row, first_column, normed, spans, workgroup_size)
    fr.barrier()
    for span in range(spans):
        column = first_column + span * 32
        if fr.local_id() < 32 and column < columns:
            value = _total(gates, span) * scale
            value = activate(value + f32(bias[column]) if biased else value, activation)
            if gated:
                value *= _total(ups, span) * scale
            out[row, column] = value + residual[row, column] if adds else value


@func
def _column_sums(
    x: Any, norm: Any, w: Any, row: Any, first_column: Any, normed: bool, spans: int, size: int
) -> Any:
    """Returns each thread's sums over its part of K, as shared (SIMD groups, spans, 32)."""
    (depth, columns), simd_group = w.shape, fr.local_id() // 32
    sums, errors = fr.local(f32, spans), fr.local(f32, spans)
    xs, ws = fr.local(f32, _STEP), fr.local(f32, _STEP)
    for span in range(spans):
        sums[span], errors[span] = 0.0, 0.0
    for first in range(simd_group * _STEP, depth, size // 32 * _STEP):
        for j in range(_STEP):
            k = min(first + j, depth - 1)
            xs[j] = f32(x[row * depth + k]) * norm[k] if normed else x[row * depth + k]
        for span in range(spans):
            column = first_column + span * 32
            if column < columns:
                for j in range(_STEP):
                    ws[j] = w[min(first + j, depth - 1), column]
                part = errors[span]
                for j in range(_STEP):
                    part = fr.fma(xs[j], ws[j], part) if first + j < depth else part
                sums[span], errors[span] = carry(sums[span], part)
    shared = fr.shared(f32, (size // 32, spans, 32))
    for span in range(spans):
        shared[simd_group, span, fr.lane_id()] = sums[span]
    return shared


@func
def _total(shared: Any, span: Any) -> Any:
    """Adds up the SIMD groups' sums of this lane's column."""
    total = 0.0
    for simd_group in range(shared.shape[0]):
        total += shared[simd_group, span, fr.lane_id()]
    return total
