"""Matrix products, with the norm before them and the gating or residual after them."""

from __future__ import annotations

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i8
from ferrule._lang.annotations import Out
from ferrule._lang.kernel import kernel
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.quant import QuantTensor
from ferrule.ops import _portable
from ferrule.ops._call import Call, FlatLaunch, Launch, as_rows, record_together
from ferrule.ops._choice import choose
from ferrule.ops._elementwise import gating
from ferrule.ops._helpers import ACTIVATIONS
from ferrule.ops._product import IntProduct, Product
from ferrule.ops._rows import normalising
from ferrule.ops._scratch import scratch
from ferrule.ops._weights import Weights, check_weights

MAX_INT_DEPTH = 131_071  # one more product of -128 and -128 would overflow an i32
_FEW_ROWS = 4  # up to here, reading the weights once for each row beats a mostly empty tile


def matmul(
    cb: CommandBuffer,
    x: Tensor,
    w: Tensor | QuantTensor,
    out: Tensor,
    *,
    norm: Tensor | None = None,
    eps: float | Param = 1e-5,
    residual: Tensor | None = None,
) -> None:
    """`out = x @ w.T`, summed in f32, for `x` (..., K) and a dense or quantized `w` (N, K).

    With `norm`, `x` first goes through `rms_norm` with those weights and `eps`. `residual` is
    added to the result, and may be `out` itself.
    """
    call = Call("matmul", cb)
    weights, shape = _check_operands(call, x, "w", w, norm, eps)
    if residual is not None:
        call.input("residual", residual, shape)
    call.output("out", out, shape, in_place=["residual"])
    added = None if residual is None else as_rows(residual)
    _record(call, cb, Product(as_rows(x), weights, as_rows(out), added, norm, eps))


def gated_matmul(
    cb: CommandBuffer,
    x: Tensor,
    gate: Tensor | QuantTensor,
    up: Tensor | QuantTensor,
    out: Tensor,
    *,
    activation: str = "silu",
    norm: Tensor | None = None,
    eps: float | Param = 1e-5,
) -> None:
    """`out = activation(x @ gate.T) * (x @ up.T)`, with `norm` and `eps` as in `matmul`.

    `activation` is "silu", "gelu" or "gelu_tanh".
    """
    call = Call("gated_matmul", cb)
    gates, shape = _check_operands(call, x, "gate", gate, norm, eps)
    ups = check_weights(call, "up", up, "N, K")
    if (ups.format, ups.shape) != (gates.format, gates.shape):
        raise call.error(
            f"up is {ups.format} {ups.shape}; it must be like gate, {gates.format} {gates.shape}"
        )
    if activation not in ACTIVATIONS:
        raise call.error(f"activation is {activation!r}; it must be one of {ACTIVATIONS}")
    call.output("out", out, shape)
    _record(call, cb, Product(as_rows(x), gates, as_rows(out), None, norm, eps, ups, activation))


def gemm_i8_dequant(
    cb: CommandBuffer,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    a_scale: float | Param | Tensor,
    b_scale: float | Param | Tensor | None = None,
    transpose_b: bool = False,
) -> None:
    """`out = (a @ b) * a_scale[:, None] * b_scale`, for i8 `a` (M, K) and `b` (K, N).

    The sums are exact. A scale is a number, or f32 with one element for each row of `a` or each
    column of `b`. With `transpose_b`, `b` is (N, K), which saves a pass over it.
    """
    call = Call("gemm_i8_dequant", cb)
    rows, depth = call.input("a", a, "M, K", [i8])
    columns = call.input("b", b, "N, K" if transpose_b else "K, N", [i8])[0 if transpose_b else 1]
    call.input("b", b, (columns, depth) if transpose_b else (depth, columns), [i8])
    if depth > MAX_INT_DEPTH:
        raise call.error(
            f"K is {depth}, and the limit is {MAX_INT_DEPTH}, since a longer sum could overflow "
            "an i32; split K and add the results"
        )
    scales = [a_scale, 1.0 if b_scale is None else b_scale]
    for name, scale, count in zip(("a_scale", "b_scale"), scales, (rows, columns), strict=True):
        if not isinstance(scale, Tensor):
            call.number(name, scale)
        elif call.input(name, scale, dtypes=[f32]) not in ((), (1,), (count,)):
            raise call.error(f"{name} has shape {scale.shape}; it must be ({count},) or (1,)")
    call.output("out", out, (rows, columns))
    if not out.size:
        return

    launches: list[Launch | FlatLaunch] = []
    has_numbers = not all(isinstance(scale, Tensor) for scale in scales)
    if has_numbers or not transpose_b:
        layouts = [((2,), f32), ((0 if transpose_b else columns, depth), i8)]
        pair, transposed = scratch(cb, layouts, source=None, result=out)
    if has_numbers:
        numbers = [0.0 if isinstance(scale, Tensor) else scale for scale in scales]
        launches.append(FlatLaunch(_store_pair, [pair, *numbers], 1))
    a_scales, b_scales = (
        scale.reshape(-1) if isinstance(scale, Tensor) else pair[i : i + 1]
        for i, scale in enumerate(scales)
    )
    if not transpose_b:
        launches.append(_portable.transpose(b, transposed))
    problem = IntProduct(a, b if transpose_b else transposed, a_scales, b_scales, out)
    record_together(cb, [*launches, choose(call.device.backend, _portable.gemm_i8, problem)])


@kernel
def _store_pair(pair: Out[f32], first: f32, second: f32) -> None:
    pair[0], pair[1] = first, second


def _check_operands(
    call: Call,
    x: Tensor,
    name: str,
    w: Tensor | QuantTensor,
    norm: Tensor | None,
    eps: float | Param,
) -> tuple[Weights, tuple[int, ...]]:
    """Gives the weights and the shape of the result."""
    *leading, depth = call.input("x", x, "..., K")
    weights = check_weights(call, name, w, "N, K")
    if weights.shape[1] != depth:
        raise call.error(
            f"x has shape {x.shape} and {name} {weights.shape}; the product is x @ {name}.T, "
            "so their last axes must be equal"
        )
    if norm is not None:
        call.input("norm", norm, (depth,))
    call.number("eps", eps, least=0)
    return weights, (*leading, weights.shape[0])


def _record(call: Call, cb: CommandBuffer, p: Product) -> None:
    backend, (rows, depth) = call.device.backend, p.x.shape
    if not p.out.size:
        return
    if not depth:  # every sum is 0, and a mean of no squares is not needed for that
        _portable.matvec(p._replace(norm=None)).record(cb)
        return
    if rows <= _FEW_ROWS:
        choose(backend, _portable.matvec, p).record(cb)
        return

    # With many rows the product dwarfs a pass over the activations, so only the residual is fused.
    shapes = [p.out.shape] * (0 if p.up is None else 2) + [p.x.shape] * (p.norm is not None)
    layouts = [(shape, f32) for shape in shapes]
    temporaries = scratch(cb, layouts, source=p.x, result=p.out) if layouts else []
    launches: list[Launch | FlatLaunch] = []
    x = p.x
    if p.norm is not None:
        x = temporaries.pop()
        launches.append(normalising(p.x, p.norm, x, p.eps))
    if p.up is None or p.activation is None:
        launches.append(choose(backend, _portable.matmul, Product(x, p.w, p.out, p.residual)))
    else:
        gates, ups = temporaries
        for weights, result in (p.w, gates), (p.up, ups):
            launches.append(choose(backend, _portable.matmul, Product(x, weights, result)))
        launches.append(gating(gates, ups, p.out, p.activation))
    record_together(cb, launches)
