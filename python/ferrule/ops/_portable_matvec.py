"""The portable matvec and its planner, for any shape, type and alignment.

The kernel has no bounds checks: every index follows from shapes that the op has checked.
"""

from typing import Any

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops import _portable_matvec_transposed as transposed
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._helpers import RUN, activate, carry, inverse_rms, load_f32
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._row_limit import live_rows
from ferrule.ops._weights import load_codes, load_scale

_SIMD_GROUPS = 4  # in a workgroup


def matvec(p: MatmulProblem) -> GroupDispatch:
    if any(w and transposed.is_transposed(w) for w in (p.w, p.up)):
        return transposed.matvec(p)
    (rows, depth), columns, traits = p.x.shape, p.w.shape[0], p.x.device._traits
    outputs = traits.matvec_rows_per_simd_group if p.up is None else 1
    kernel = _matvec.specialize(
        format=p.w.format,
        normed=p.norm is not None,
        biased=p.bias is not None,
        activation=p.activation,
        gated=p.up is not None,
        adds=p.residual is not None,
        limited=p.rows is not None,
        width=8 if traits.has_wide_lane_loads and depth % 8 == 0 else 1,
        outputs=outputs,
    )
    groups = ceil_div(columns, _SIMD_GROUPS * outputs), rows
    return GroupDispatch(kernel, [*p.matvec_arrays(), columns, depth, p.eps, p.live_rows], groups)


@func
def _dot(a: Any, b: Any) -> Any:
    total = a[0] * b[0]
    for e in range(1, len(a)):
        total = fr.fma(a[e], b[e], total)
    return total


@func
def _accumulate(total: Any, xs: Any, data: Any, scales: Any, index: Any, format: str) -> Any:
    """`total` plus the dot product of `xs` and the weights at `index`, which share a scale."""
    dot = _dot(load_codes(data, index, format, len(xs)), xs)
    return fr.fma(dot, load_scale(scales, index, format), total)


@op_kernel(checked=False, workgroup_size=32 * _SIMD_GROUPS)
def _matvec(
    x: In[Any],
    data: In[Any],
    scales: In[Any],
    up_data: In[Any],
    up_scales: In[Any],
    norm: In[Any],
    bias: In[Any],
    residual: In[Any],
    out: Out[Any],
    columns: i32,
    depth: i32,
    eps: f32,
    rows: i32,
    *,
    format: str,
    normed: bool,
    biased: bool,
    activation: str | None,
    gated: bool,
    adds: bool,
    limited: bool,
    width: int,
    outputs: int,
) -> None:
    """A SIMD group computes `outputs` elements for one row of x, each from a row of the weights.

    The squares of x are summed in the same pass, so the division by the RMS is applied to the
    finished sums. If not `gated`, `gates` holds the plain product and `ups` is unused.
    """
    row = fr.group_id(1)
    if limited and row >= live_rows(rows, fr.group_count(1), limited):
        return
    first = (fr.group_id(0) * _SIMD_GROUPS + fr.local_id() // 32) * outputs
    gates, ups, squares = fr.local(f32, outputs), fr.local(f32, outputs), 0.0
    # The partial sums of one run, which `carry` moves into the totals above.
    gate_parts, up_parts, squares_part = fr.local(f32, outputs), fr.local(f32, outputs), 0.0
    for r in range(outputs):
        gates[r], ups[r], gate_parts[r], up_parts[r] = 0.0, 0.0, 0.0, 0.0
    lane, span = fr.lane_id(), RUN * 32 * width
    for begin in range(0, depth, span):
        offset = lane if width == 1 else lane * width
        for k in range(begin + offset, begin + min(span, depth - begin), 32 * width):
            raw = load_f32(x, row * depth + k, width)
            if normed:
                squares_part += _dot(raw, raw)
            xs = _times(raw, load_f32(norm, k, width)) if normed else raw
            for r in range(outputs):
                index = min(first + r, columns - 1) * depth + k
                gate_parts[r] = _accumulate(gate_parts[r], xs, data, scales, index, format)
                if gated:
                    up_parts[r] = _accumulate(up_parts[r], xs, up_data, up_scales, index, format)
        squares, squares_part = carry(squares, squares_part)
        for r in range(outputs):
            gates[r], gate_parts[r] = carry(gates[r], gate_parts[r])
            ups[r], up_parts[r] = carry(ups[r], up_parts[r])
    scale = inverse_rms(fr.simd_sum(squares), x, row * depth, depth, eps) if normed else 1.0
    for r in range(outputs):
        value = fr.simd_sum(gates[r]) * scale
        if biased:
            value += f32(bias[min(first + r, columns - 1)])
        value = activate(value, activation)
        if gated:
            value *= fr.simd_sum(ups[r]) * scale
        if lane == 0 and first + r < columns:
            at = row * columns + first + r
            out[at] = value + residual[at] if adds else value


@func
def _times(a: Any, b: Any) -> Any:
    """The elementwise product of two results of `load_f32`."""
    return (a[0] * b[0],) if len(a) == 1 else a * b
