"""Ops that treat each element alone, and so may work in place."""

from typing import Any

from ferrule._core import CommandBuffer
from ferrule._dtypes import ALL, bool_, f32, is_float
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import Origin, template
from ferrule._runtime.arrays import Tensor
from ferrule.ops._call import FLOATS, Call, FlatLaunch
from ferrule.ops._helpers import activate

_NUMBERS = tuple(dtype for dtype in ALL if dtype is not bool_)


def add(cb: CommandBuffer, a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out = a + b`. `b` may lack leading axes, as a bias does."""
    _arithmetic("add", cb, a, b, out)


def mul(cb: CommandBuffer, a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out = a * b`. `b` may lack leading axes."""
    _arithmetic("mul", cb, a, b, out)


def cast(cb: CommandBuffer, x: Tensor, out: Tensor) -> None:
    """Converts `x` to the type of `out`, as a cast in a kernel does."""
    call = Call("cast", cb)
    call.output("out", out, call.input("x", x, dtypes=ALL), ALL, in_place=["x"])
    cb.dispatch(_cast(x=x.dtype, out=out.dtype), [x, out], out.size)


def silu_mul(cb: CommandBuffer, gate: Tensor, up: Tensor, out: Tensor) -> None:
    """`out = silu(gate) * up`."""
    _gating("silu_mul", cb, gate, up, out, "silu")


def gelu_mul(
    cb: CommandBuffer, gate: Tensor, up: Tensor, out: Tensor, *, approximate: bool = False
) -> None:
    """`out = gelu(gate) * up`. `approximate` selects the tanh form."""
    _gating("gelu_mul", cb, gate, up, out, "gelu_tanh" if approximate else "gelu")


def _arithmetic(op: str, cb: CommandBuffer, a: Tensor, b: Tensor, out: Tensor) -> None:
    call = Call(op, cb)
    shape = call.input("a", a, dtypes=_NUMBERS)
    dtypes = FLOATS if is_float(a.dtype) else [a.dtype]
    tail = call.input("b", b, dtypes=dtypes)
    if tail != shape[len(shape) - len(tail) :]:
        raise call.error(f"b has shape {tail}; it must be a's, {shape}, or its last axes")
    call.output("out", out, shape, dtypes, in_place=["a", "b"])
    kernel = _binary(a=a.dtype, b=b.dtype, out=out.dtype, op=op, repeats=b.size != a.size)
    cb.dispatch(kernel, [a, b, out], out.size)


def _gating(
    op: str, cb: CommandBuffer, gate: Tensor, up: Tensor, out: Tensor, activation: str
) -> None:
    call = Call(op, cb)
    shape = call.input("gate", gate)
    call.input("up", up, shape)
    call.output("out", out, shape, in_place=["gate", "up"])
    gating(gate, up, out, activation).record(cb)


def gating(gate: Tensor, up: Tensor, out: Tensor, activation: str) -> FlatLaunch:
    kernel = _gate(gate=gate.dtype, up=up.dtype, out=out.dtype, activation=activation)
    return FlatLaunch(kernel, [gate, up, out], out.size)


@template(Origin.ELEMENTWISE_OP)
def _binary(a: In[Any], b: In[Any], out: Out[Any], *, op: str, repeats: bool) -> None:
    i = fr.global_id()
    other = b[i % len(b) if repeats else i]
    out[i] = a[i] + other if op == "add" else a[i] * other


@template(Origin.ELEMENTWISE_OP)
def _cast(x: In[Any], out: Out[Any]) -> None:
    i = fr.global_id()
    out[i] = x[i]


@template(Origin.ELEMENTWISE_OP)
def _gate(gate: In[Any], up: In[Any], out: Out[Any], *, activation: str) -> None:
    i = fr.global_id()
    out[i] = activate(gate[i], activation) * f32(up[i])
