"""The elementwise ops, which can all work in place."""

import math
from typing import Any

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import ALL, bool_, f32, i32, is_float
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.dispatchable import Origin
from ferrule._lang.kernel import func, op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.strides import memory_order
from ferrule.ops._checks import FLOATS
from ferrule.ops._dispatches import Dispatch, ThreadDispatch
from ferrule.ops._helpers import activate
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan, planned
from ferrule.ops._row_limit import RowLimit, own_elements, row_limit

_NUMBERS = tuple(dtype for dtype in ALL if dtype is not bool_)


def add(
    cb: CommandBuffer, a: Tensor, b: Tensor, out: Tensor, *, rows: int | Param | None = None
) -> None:
    """Adds elementwise: `out = a + b`.

    Args:
        cb: The command buffer to record into.
        a: Floats or integers, of any shape.
        b: A tensor with the shape of `a`, or of its last axes, as a bias has. Floats if `a` is, and
            otherwise of `a`'s type.
        out: A tensor with the shape of `a`, and a type that `b` may have. It may be the same tensor
            as `a` or `b`, but may not overlap them in any other way.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, or `rows` is out of range.
    """
    _record_add(cb, a, b, out, rows)


def mul(
    cb: CommandBuffer, a: Tensor, b: Tensor, out: Tensor, *, rows: int | Param | None = None
) -> None:
    """Multiplies elementwise: `out = a * b`.

    Args:
        cb: The command buffer to record into.
        a: Floats or integers, of any shape.
        b: A tensor with the shape of `a`, or of its last axes, as a bias has. Floats if `a` is, and
            otherwise of `a`'s type.
        out: A tensor with the shape of `a`, and a type that `b` may have. It may be the same tensor
            as `a` or `b`, but may not overlap them in any other way.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, or `rows` is out of range.
    """
    _record_mul(cb, a, b, out, rows)


def cast(cb: CommandBuffer, x: Tensor, out: Tensor, *, rows: int | Param | None = None) -> None:
    """Converts each element of `x` to the type of `out`.

    As in a kernel, a float is truncated and saturated to become an integer, and an integer wraps
    to become a narrower one.

    Args:
        cb: The command buffer to record into.
        x: A tensor of any type and shape.
        out: A tensor of any type, with the shape of `x`. It may be `x.view(dtype)` for a type of
            the same size, but may not overlap `x` in any other way.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, or `rows` is out of range.
    """
    _record_cast(cb, x, out, rows)


def silu_mul(
    cb: CommandBuffer, gate: Tensor, up: Tensor, out: Tensor, *, rows: int | Param | None = None
) -> None:
    """Gates elementwise with SiLU: `out = silu(gate) * up`, where `silu(x) = x / (1 + exp(-x))`.

    Args:
        cb: The command buffer to record into.
        gate, up: Floats of one shape.
        out: Floats of that shape. It may be the same tensor as `gate` or `up`, but may not overlap
            them in any other way.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, or `rows` is out of range.
    """
    _record_silu_mul(cb, gate, up, out, rows, activation="silu")


def gelu_mul(
    cb: CommandBuffer,
    gate: Tensor,
    up: Tensor,
    out: Tensor,
    *,
    approximate: bool = False,
    rows: int | Param | None = None,
) -> None:
    """Gates elementwise with GELU: `out = gelu(gate) * up`.

    Args:
        cb: The command buffer to record into.
        gate, up: Floats of one shape.
        out: Floats of that shape. It may be the same tensor as `gate` or `up`, but may not overlap
            them in any other way.
        approximate: Use GELU's tanh approximation, not its exact form with erf.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, or `rows` is out of range.
    """
    _record_gelu_mul(cb, gate, up, out, rows, activation="gelu_tanh" if approximate else "gelu")


def _arithmetic(plan: Plan, a: Tensor, b: Tensor, out: Tensor, rows: Scalar | None) -> None:
    check = plan.check
    shape = check.input("a", a, dtypes=_NUMBERS)
    dtypes = FLOATS if is_float(a.dtype) else [a.dtype]
    tail = check.input("b", b, dtypes=dtypes)
    if tail != shape[len(shape) - len(tail) :]:
        raise check.error(f"b has shape {tail}; it must be a's, {shape}, or its last axes")
    check.output("out", out, shape, dtypes, in_place=["a", "b"])
    if (limit := _limit(plan, rows, out)).limited:
        kernel = _binary_rows.specialize(op=plan.op, repeats=b.size != a.size)
        return plan.launch(limit.over_elements(kernel, [a, b, out]))
    a, b, out = _in_memory_order(a, b, out)
    kernel = _binary.specialize(op=plan.op, repeats=b.size != a.size)
    plan.launch(ThreadDispatch(kernel, [a, b, out], out.size))


def _gating(
    plan: Plan, gate: Tensor, up: Tensor, out: Tensor, rows: Scalar | None, *, activation: str
) -> None:
    shape = plan.check.input("gate", gate)
    plan.check.input("up", up, shape)
    plan.check.output("out", out, shape, in_place=["gate", "up"])
    if (limit := _limit(plan, rows, out)).limited:
        kernel = _gate_rows.specialize(activation=activation)
        return plan.launch(limit.over_elements(kernel, [gate, up, out]))
    kernel = _gate.specialize(activation=activation)
    plan.launch(ThreadDispatch(kernel, _in_memory_order(gate, up, out), out.size))


_record_add, _record_mul = planned("add")(_arithmetic), planned("mul")(_arithmetic)
_record_silu_mul, _record_gelu_mul = planned("silu_mul")(_gating), planned("gelu_mul")(_gating)


@planned("cast")
def _record_cast(plan: Plan, x: Tensor, out: Tensor, rows: Scalar | None) -> None:
    plan.check.output("out", out, plan.check.input("x", x, dtypes=ALL), ALL, in_place=["x"])
    plan.launch(cast_dispatch(x, out, _limit(plan, rows, out)))


def cast_dispatch(x: Tensor, out: Tensor, limit: RowLimit | None) -> Dispatch:
    if limit and limit.limited:
        return limit.over_elements(_cast_rows, [x, out])
    return ThreadDispatch(_cast, _in_memory_order(x, out), out.size)


def _limit(plan: Plan, rows: Scalar | None, out: Tensor) -> RowLimit:
    return row_limit(plan, rows, math.prod(out.shape[:-1]))


def _in_memory_order(*tensors: Tensor) -> list[Tensor]:
    """Permutes the tensors alike, so that a kernel walks the last one, its output, forwards."""
    out = tensors[-1]
    order = memory_order(out._layout)
    long_axes = [axis for axis in order if out.shape[axis] > 1]
    if out.is_contiguous or long_axes == sorted(long_axes):
        return list(tensors)
    return [t.broadcast_to(out.shape).permute(order) for t in tensors]


@func
def _combined(a: Any, b: Any, i: Any, op: str, repeats: bool) -> Any:
    other = b[i % len(b) if repeats else i]
    return a[i] + other if op == "add" else a[i] * other


@func
def _gated(gate: Any, up: Any, i: Any, activation: str) -> Any:
    return activate(gate[i], activation) * f32(up[i])


@op_kernel(Origin.ELEMENTWISE_OP)
def _binary(a: In[Any], b: In[Any], out: Out[Any], *, op: str, repeats: bool) -> None:
    i = fr.global_id()
    out[i] = _combined(a, b, i, op, repeats)


@op_kernel(Origin.ELEMENTWISE_OP)
def _cast(x: In[Any], out: Out[Any]) -> None:
    i = fr.global_id()
    out[i] = x[i]


@op_kernel(Origin.ELEMENTWISE_OP)
def _gate(gate: In[Any], up: In[Any], out: Out[Any], *, activation: str) -> None:
    i = fr.global_id()
    out[i] = _gated(gate, up, i, activation)


# With a row limit, a thread takes as many elements as the limit leaves it.


@op_kernel(Origin.ELEMENTWISE_OP)
def _binary_rows(
    a: In[Any],
    b: In[Any],
    out: Out[Any],
    rows: i32,
    width: i32,
    *,
    op: str,
    repeats: bool,
    workgroup_size: int,
) -> None:
    first, end = own_elements(rows, width)
    for i in range(first, end, workgroup_size):
        out[i] = _combined(a, b, i, op, repeats)


@op_kernel(Origin.ELEMENTWISE_OP)
def _cast_rows(x: In[Any], out: Out[Any], rows: i32, width: i32, *, workgroup_size: int) -> None:
    first, end = own_elements(rows, width)
    for i in range(first, end, workgroup_size):
        out[i] = x[i]


@op_kernel(Origin.ELEMENTWISE_OP)
def _gate_rows(
    gate: In[Any],
    up: In[Any],
    out: Out[Any],
    rows: i32,
    width: i32,
    *,
    activation: str,
    workgroup_size: int,
) -> None:
    first, end = own_elements(rows, width)
    for i in range(first, end, workgroup_size):
        out[i] = _gated(gate, up, i, activation)
