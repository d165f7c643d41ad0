"""The matrix product ops, with an optional RMS norm before and gating or a residual after."""

import math

import numpy as np

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i8
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.quant import QuantTensor
from ferrule.ops._checks import Checker
from ferrule.ops._helpers import ACTIVATIONS, PRECISIONS
from ferrule.ops._matvec import launch_matvec, suits_matvec
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan, planned
from ferrule.ops._row_limit import row_limit
from ferrule.ops._tile_products import TileProblem, launch_tiles
from ferrule.ops._weights import Weights, check_weights

MAX_INT_DEPTH = 131_071  # one more product of -128 and -128 would overflow an i32


def matmul(
    cb: CommandBuffer,
    x: Tensor,
    w: Tensor | QuantTensor,
    out: Tensor,
    *,
    norm: Tensor | None = None,
    eps: float | Param = 1e-5,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    precision: str = "exact",
    rows: int | Param | None = None,
) -> None:
    """Multiplies by transposed weights, as a linear layer does: `out = x @ w.T`.

    With every option, `out = activation(rms_norm(x) @ w.T + bias) + residual`. The sums are f32,
    and quantized weights are decoded as they are read.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (..., K).
        w: Floats or a `QuantTensor`, of shape (N, K). For weights stored as (K, N), pass `w.T`.
            With leading axes the product is a batch, `x @ w.swapaxes(-1, -2)` in NumPy: the axes
            of `x` and `w` before their last two broadcast.
        out: Floats of shape (..., N). It may overlap no input but `residual`.
        norm: Floats of shape (K,). If given, `x` first goes through `rms_norm` with these weights.
        eps: The norm's `eps`, at least 0.
        residual: Floats with the shape of `out`, which are added last. It may be `out` itself, but
            may not overlap `out` in any other way.
        bias: Floats of shape (N,), which are added to each row of the product.
        activation: "silu", "gelu", "gelu_tanh" for GELU's tanh approximation, "relu" or None.
        precision: "exact", or "fast" to allow operands to be rounded: to 16 bits, or `x` to 8 bits
            a block against quantized weights. docs/ops.md gives the error bounds.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, `activation` or `precision` is unknown, `eps` is
            negative or not finite, or `rows` is out of range.

    Example:
        >>> x, out = dev.tensor([[1.0, 2.0]]), dev.zeros((1, 3))
        >>> w = dev.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.matmul(cb, x, w, out)
        ...     fr.ops.matmul(cb, x, w, out, residual=out)  # out += x @ w.T
        >>> out.numpy().tolist()
        [[2.0, 4.0, 6.0]]
    """
    _record_matmul(
        cb, x, w, out, norm, eps, residual, bias, rows, activation=activation, precision=precision
    )


@planned("matmul")
def _record_matmul(
    plan: Plan,
    x: Tensor,
    w: Tensor | QuantTensor,
    out: Tensor,
    norm: Tensor | None,
    eps: Scalar,
    residual: Tensor | None,
    bias: Tensor | None,
    rows: Scalar | None,
    *,
    activation: str | None,
    precision: str,
) -> None:
    check = plan.check
    weights, shape = _check_operands(check, x, "w", w, norm, eps)
    if residual is not None:
        check.input("residual", residual, shape)
    if bias is not None:
        check.input("bias", bias, shape[-1:])
    check.choice("activation", activation, (*ACTIVATIONS, None))
    check.choice("precision", precision, PRECISIONS)
    check.output("out", out, shape, in_place=["residual"])
    _launch_product(plan, x, [weights], out, norm, eps, bias, activation, residual, precision, rows)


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
    precision: str = "exact",
    rows: int | Param | None = None,
) -> None:
    """The first half of a gated MLP: `out = activation(x @ gate.T) * (x @ up.T)`.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (..., K).
        gate, up: Floats or `QuantTensor`s of one type, each of shape (N, K). Leading axes make a
            batch, as in `matmul`.
        out: Floats of shape (..., N). It may not overlap an input.
        activation: "silu", "gelu", "gelu_tanh" for GELU's tanh approximation, or "relu".
        norm: Floats of shape (K,). If given, `x` first goes through `rms_norm` with these weights.
        eps: The norm's `eps`, at least 0.
        precision: "exact", or "fast" to allow operands to be rounded: to 16 bits, or `x` to 8 bits
            a block against quantized weights. docs/ops.md gives the error bounds.
        rows: Limits the op to its first rows, counted over all axes but the last.

    Raises:
        BindError: A tensor breaks these rules, `activation` or `precision` is unknown, `eps` is
            negative or not finite, or `rows` is out of range.
    """
    _record_gated_matmul(
        cb, x, gate, up, out, norm, eps, rows, activation=activation, precision=precision
    )


@planned("gated_matmul")
def _record_gated_matmul(
    plan: Plan,
    x: Tensor,
    gate: Tensor | QuantTensor,
    up: Tensor | QuantTensor,
    out: Tensor,
    norm: Tensor | None,
    eps: Scalar,
    rows: Scalar | None,
    *,
    activation: str,
    precision: str,
) -> None:
    check = plan.check
    gates, shape = _check_operands(check, x, "gate", gate, norm, eps)
    ups = check_weights(check, "up", up, "..., N, K")
    if (ups.format, ups.shape) != (gates.format, gates.shape):
        raise check.error(
            f"up is {ups.format} {ups.shape}; it must be like gate, {gates.format} {gates.shape}"
        )
    check.choice("activation", activation, ACTIVATIONS)
    check.choice("precision", precision, PRECISIONS)
    check.output("out", out, shape)
    _launch_product(plan, x, [gates, ups], out, norm, eps, None, activation, None, precision, rows)


def gemm_i8_dequant(
    cb: CommandBuffer,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    a_scale: float | Param | Tensor,
    b_scale: float | Param | Tensor | None = None,
    transpose_b: bool = False,
    *,
    precision: str = "exact",
    rows: int | Param | None = None,
) -> None:
    """Multiplies i8 matrices and scales the result: `out = (a @ b) * a_scale[:, None] * b_scale`.

    The sums are exact, in i32.

    Args:
        cb: The command buffer to record into.
        a: An i8 tensor of shape (M, K). K is at most 131,071.
        b: An i8 tensor of shape (K, N), or (N, K) with `transpose_b`.
        out: Floats of shape (M, N). It may not overlap an input.
        a_scale: A number, or an f32 tensor of shape (M,), (1,) or ().
        b_scale: A number, or an f32 tensor of shape (N,), (1,) or (). By default 1.
        transpose_b: `b` is stored as (N, K). That is the faster layout on CUDA.
        precision: "exact" or "fast", as for the other products. Both give the same exact sums.
        rows: Limits the op to its first rows.

    Raises:
        BindError: A tensor breaks these rules, a scale is not finite, `precision` is unknown, or
            `rows` is out of range.
    """
    b_scale = 1.0 if b_scale is None else b_scale
    _record_gemm_i8(
        cb, a, b, out, a_scale, b_scale, rows, transpose_b=bool(transpose_b), precision=precision
    )


@planned("gemm_i8_dequant")
def _record_gemm_i8(
    plan: Plan,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    a_scale: Scalar | Tensor,
    b_scale: Scalar | Tensor,
    rows: Scalar | None,
    *,
    transpose_b: bool,
    precision: str,
) -> None:
    check = plan.check
    check.choice("precision", precision, PRECISIONS)
    height, depth = check.input("a", a, "M, K", [i8])
    columns = check.input("b", b, "N, K" if transpose_b else "K, N", [i8])[0 if transpose_b else 1]
    check.input("b", b, (columns, depth) if transpose_b else (depth, columns), [i8])
    if depth > MAX_INT_DEPTH:
        raise check.error(
            f"K is {depth}, and the limit is {MAX_INT_DEPTH}, since a longer sum could overflow "
            "an i32; split K and add the results"
        )
    scales = [a_scale, b_scale]
    for name, scale, count in zip(("a_scale", "b_scale"), scales, (height, columns), strict=True):
        if not isinstance(scale, Tensor):
            check.number(name, scale)
        elif check.input(name, scale, dtypes=[f32]) not in ((), (1,), (count,)):
            raise check.error(f"{name} has shape {scale.shape}; it must be ({count},) or (1,)")
    check.output("out", out, (height, columns))
    limit = row_limit(plan, rows, height)
    if out.size:
        b_rows = b if transpose_b else b.T
        weights = [Weights("i8", b_rows.shape, b_rows, b_rows)]
        launch_tiles(plan, TileProblem(a, weights, out, limit, scales=(a_scale, b_scale)))


def _check_operands(
    check: Checker,
    x: Tensor,
    name: str,
    w: Tensor | QuantTensor,
    norm: Tensor | None,
    eps: Scalar,
) -> tuple[Weights, tuple[int, ...]]:
    """Returns the weights and the shape of the result."""
    *leading, depth = check.input("x", x, "..., K")
    weights = check_weights(check, name, w, "..., N, K")
    *batch, columns, weights_depth = weights.shape
    if weights_depth != depth:
        raise check.error(
            f"x has shape {x.shape} and {name} {weights.shape}; the product is x @ {name}.T, "
            "so their last axes must be equal"
        )
    if norm is not None:
        check.input("norm", norm, (depth,))
    check.number("eps", eps, least=0)
    try:
        products = np.broadcast_shapes(tuple(leading[:-1]), tuple(batch))
    except ValueError:
        raise check.error(
            f"x has shape {x.shape} and {name} {weights.shape}; the axes before their last two "
            "must be equal or 1, counted from the right"
        ) from None
    return weights, (*products, *leading[-1:], columns)


def _launch_product(
    plan: Plan,
    x: Tensor,
    weights: list[Weights],
    out: Tensor,
    norm: Tensor | None,
    eps: Scalar,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    precision: str,
    rows: Scalar | None,
) -> None:
    """`weights` has one matrix, or the gate's and then `up`."""
    limit = row_limit(plan, rows, math.prod(out.shape[:-1]))
    if not out.size:
        return
    if math.prod(weights[0].shape[:-2]) == 1:
        weights = [w.viewed(lambda t: t.reshape(t.shape[-2:])) for w in weights]
        x = x.reshape(*out.shape[:-1], x.shape[-1])
    if len(weights[0].shape) == 2 and suits_matvec(plan, x, weights, precision):
        launch_matvec(
            plan,
            x,
            weights,
            out,
            norm=norm,
            eps=eps,
            bias=bias,
            activation=activation,
            residual=residual,
            precision=precision,
            limit=limit,
        )
        return
    if x.ndim == 1:
        x, out = x[None], out[..., None, :]
        residual = None if residual is None else residual[..., None, :]
    rms = None if norm is None else (norm, eps)
    problem = TileProblem(x, weights, out, limit, precision, rms, None, bias, activation, residual)
    launch_tiles(plan, problem)
