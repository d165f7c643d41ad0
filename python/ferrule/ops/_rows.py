"""Ops that give each row to one workgroup."""

from typing import Any, Literal

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import template
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.quant import QuantTensor
from ferrule.ops._call import IDS, Call, Launch, Position, as_rows
from ferrule.ops._helpers import LOWEST, RUN, carry, group_max, group_sum, inverse_rms
from ferrule.ops._weights import check_weights, load_weight


def embedding(
    cb: CommandBuffer, ids: Tensor, table: Tensor | QuantTensor, out: Tensor, start: Position = 0
) -> None:
    """`out[r] = table[ids[start + r]]`, for each row of `out`."""
    call = Call("embedding", cb)
    (length,) = call.input("ids", ids, "positions", IDS)
    weights = check_weights(call, "table", table, "vocabulary, width")
    width = weights.shape[1]
    rows, _ = call.output("out", out, "rows, width")
    call.input("out", out, (rows, width))
    call.span("start", start, rows, "ids", length)
    kernel = _embedding(
        ids=ids.dtype,
        table=weights.data.dtype,
        data=weights.data.dtype,
        scales=weights.scales.dtype,
        out=out.dtype,
        format=weights.format,
        workgroup_size=_group_size(out, width),
    )
    args = [ids, weights.data, weights.data, weights.scales, out, start]
    cb.dispatch_groups(kernel, args, rows if width else 0)


def rms_norm(
    cb: CommandBuffer, x: Tensor, weight: Tensor, out: Tensor, eps: float | Param = 1e-5
) -> None:
    """`out = x / sqrt(mean(x * x) + eps) * weight`, along the last axis."""
    call = Call("rms_norm", cb)
    shape = call.input("x", x, "..., width")
    call.input("weight", weight, shape[-1:])
    call.output("out", out, shape)
    call.number("eps", eps, least=0)
    normalising(as_rows(x), weight, out, eps).record(cb)


def normalising(x: Tensor, weight: Tensor, out: Tensor, eps: float | Param) -> Launch:
    rows, width = x.shape
    size = _group_size(x, width)
    kernel = _rms_norm(x=x.dtype, weight=weight.dtype, out=out.dtype, workgroup_size=size)
    return Launch(kernel, [x, weight, out, eps], rows)


def softmax(cb: CommandBuffer, x: Tensor, out: Tensor) -> None:
    """`out = exp(x) / sum(exp(x))`, along the last axis."""
    call = Call("softmax", cb)
    call.output("out", out, call.input("x", x, "..., width"))
    rows, width = as_rows(x).shape
    kernel = _softmax(x=x.dtype, out=out.dtype, workgroup_size=_group_size(x, width))
    cb.dispatch_groups(kernel, [x, out, width], rows)


def _group_size(t: Tensor, width: int) -> int:
    return 32 if t.device.backend == "cpu" or width <= 256 else 256


@template()
def _embedding(
    ids: In[Any],
    table: In[Any, Literal[2]],
    data: In[Any],
    scales: In[Any],
    out: Out[Any, Literal[2]],
    start: i32,
    *,
    format: str,
    workgroup_size: int,
) -> None:
    row, width = fr.group_id(), out.shape[1]
    token = ids[start + row]
    table[token, 0]  # reports a bad id by its value, which the flat index below would not
    for i in range(fr.local_id(), width, workgroup_size):
        out[row, i] = load_weight(data, scales, i32(token) * width + i, format)


@template(checked=False)
def _rms_norm(x: In[Any], weight: In[Any], out: Out[Any], eps: f32, *, workgroup_size: int) -> None:
    width = len(weight)
    row = fr.group_id() * width
    squares, part, span = 0.0, 0.0, RUN * workgroup_size
    for first in range(0, width, span):
        for i in range(first + fr.local_id(), min(first + span, width), workgroup_size):
            part = fr.fma(x[row + i], x[row + i], part)
        squares, part = carry(squares, part)
    scale = inverse_rms(group_sum(squares, workgroup_size), x, row, width, eps)
    for i in range(fr.local_id(), width, workgroup_size):
        out[row + i] = x[row + i] * scale * weight[i]


@template(checked=False)
def _softmax(x: In[Any], out: Out[Any], width: i32, *, workgroup_size: int) -> None:
    row = fr.group_id() * width
    mine = LOWEST
    for i in range(fr.local_id(), width, workgroup_size):
        mine = max(mine, x[row + i])
    top = group_max(mine, workgroup_size)
    total, part, span = 0.0, 0.0, RUN * workgroup_size
    for first in range(0, width, span):
        end = first + min(span, width - first)
        for i in range(first + fr.local_id(), end, workgroup_size):
            part += fr.exp(x[row + i] - top)
        total, part = carry(total, part)
    scale = 1.0 / group_sum(total, workgroup_size)
    for i in range(fr.local_id(), width, workgroup_size):
        out[row + i] = fr.exp(x[row + i] - top) * scale
