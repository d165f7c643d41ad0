"""The matrix product ops, with an optional RMS norm before and gating or a residual after."""

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i8
from ferrule._lang.annotations import Out
from ferrule._lang.kernel import kernel
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.quant import QuantTensor
from ferrule.ops import _portable_matmul
from ferrule.ops._checks import Checker, as_rows
from ferrule.ops._choice import GEMM_I8, MATMUL, MATVEC
from ferrule.ops._dispatches import Dispatch, ThreadDispatch, record_together
from ferrule.ops._elementwise import plan_gating
from ferrule.ops._helpers import ACTIVATIONS
from ferrule.ops._problems import IntMatmulProblem, MatmulProblem
from ferrule.ops._rows import plan_rms_norm
from ferrule.ops._scratch import scratch
from ferrule.ops._weights import Weights, check_weights

MAX_INT_DEPTH = 131_071  # one more product of -128 and -128 would overflow an i32
# Up to this many rows of x, a matvec for each row is faster than a matmul with mostly empty tiles.
_MAX_MATVEC_ROWS = 4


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
    """Multiplies by transposed weights, as a linear layer does: `out = x @ w.T`.

    The sums are f32, and quantized weights are decoded as they are read. With up to 4 rows in `x`,
    the norm, the product and the residual are one dispatch.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (..., K).
        w: Floats or a `QuantTensor`, of shape (N, K).
        out: Floats of shape (..., N). It may overlap no input but `residual`.
        norm: Floats of shape (K,). If given, `x` first goes through `rms_norm` with these weights.
        eps: The norm's `eps`, at least 0.
        residual: Floats with the shape of `out`, which are added to the product. It may be `out`
            itself, but may not overlap `out` in any other way.

    Raises:
        BindError: A tensor breaks these rules, or `eps` is negative or not finite.

    Example:
        >>> x, out = dev.tensor([[1.0, 2.0]]), dev.zeros((1, 3))
        >>> w = dev.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.matmul(cb, x, w, out)
        ...     fr.ops.matmul(cb, x, w, out, residual=out)  # out += x @ w.T
        >>> out.numpy().tolist()
        [[2.0, 4.0, 6.0]]
    """
    check = Checker("matmul", cb)
    weights, shape = _check_operands(check, x, "w", w, norm, eps)
    if residual is not None:
        check.input("residual", residual, shape)
    check.output("out", out, shape, in_place=["residual"])
    added = None if residual is None else as_rows(residual)
    _record(cb, MatmulProblem(as_rows(x), weights, as_rows(out), added, norm, eps))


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
    """The first half of a gated MLP: `out = activation(x @ gate.T) * (x @ up.T)`.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (..., K).
        gate, up: Floats or `QuantTensor`s of one type, each of shape (N, K).
        out: Floats of shape (..., N). It may not overlap an input.
        activation: "silu", "gelu", or "gelu_tanh" for GELU's tanh approximation.
        norm: Floats of shape (K,). If given, `x` first goes through `rms_norm` with these weights.
        eps: The norm's `eps`, at least 0.

    Raises:
        BindError: A tensor breaks these rules, `activation` is unknown, or `eps` is negative or not
            finite.
    """
    check = Checker("gated_matmul", cb)
    gates, shape = _check_operands(check, x, "gate", gate, norm, eps)
    ups = check_weights(check, "up", up, "N, K")
    if (ups.format, ups.shape) != (gates.format, gates.shape):
        raise check.error(
            f"up is {ups.format} {ups.shape}; it must be like gate, {gates.format} {gates.shape}"
        )
    if activation not in ACTIVATIONS:
        raise check.error(f"activation is {activation!r}; it must be one of {ACTIVATIONS}")
    check.output("out", out, shape)
    _record(cb, MatmulProblem(as_rows(x), gates, as_rows(out), None, norm, eps, ups, activation))


def gemm_i8_dequant(
    cb: CommandBuffer,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    a_scale: float | Param | Tensor,
    b_scale: float | Param | Tensor | None = None,
    transpose_b: bool = False,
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
        transpose_b: `b` is stored as (N, K). That saves a dispatch that transposes it.

    Raises:
        BindError: A tensor breaks these rules, or a number is not finite.
    """
    check = Checker("gemm_i8_dequant", cb)
    rows, depth = check.input("a", a, "M, K", [i8])
    columns = check.input("b", b, "N, K" if transpose_b else "K, N", [i8])[0 if transpose_b else 1]
    check.input("b", b, (columns, depth) if transpose_b else (depth, columns), [i8])
    if depth > MAX_INT_DEPTH:
        raise check.error(
            f"K is {depth}, and the limit is {MAX_INT_DEPTH}, since a longer sum could overflow "
            "an i32; split K and add the results"
        )
    scales = [a_scale, 1.0 if b_scale is None else b_scale]
    for name, scale, count in zip(("a_scale", "b_scale"), scales, (rows, columns), strict=True):
        if not isinstance(scale, Tensor):
            check.number(name, scale)
        elif check.input(name, scale, dtypes=[f32]) not in ((), (1,), (count,)):
            raise check.error(f"{name} has shape {scale.shape}; it must be ({count},) or (1,)")
    check.output("out", out, (rows, columns))
    if not out.size:
        return

    dispatches: list[Dispatch] = []
    # The kernels read each scale from a tensor, so a number is first stored in scratch memory.
    has_numbers = not all(isinstance(scale, Tensor) for scale in scales)
    if has_numbers or not transpose_b:
        layouts = [((2,), f32), ((0 if transpose_b else columns, depth), i8)]
        pair, transposed = scratch(cb, layouts, source=None, result=out)
    if has_numbers:
        numbers = [0.0 if isinstance(scale, Tensor) else scale for scale in scales]
        dispatches.append(ThreadDispatch(_store_pair, [pair, *numbers], 1))
    a_scales, b_scales = (
        scale.reshape(-1) if isinstance(scale, Tensor) else pair[i : i + 1]
        for i, scale in enumerate(scales)
    )
    if not transpose_b:
        dispatches.append(_portable_matmul.transpose(b, transposed))
    problem = IntMatmulProblem(a, b if transpose_b else transposed, a_scales, b_scales, out)
    record_together(cb, [*dispatches, GEMM_I8.plan(check.device.backend, problem)])


@kernel
def _store_pair(pair: Out[f32], first: f32, second: f32) -> None:
    pair[0], pair[1] = first, second


def _check_operands(
    check: Checker,
    x: Tensor,
    name: str,
    w: Tensor | QuantTensor,
    norm: Tensor | None,
    eps: float | Param,
) -> tuple[Weights, tuple[int, ...]]:
    """Returns the weights and the shape of the result."""
    *leading, depth = check.input("x", x, "..., K")
    weights = check_weights(check, name, w, "N, K")
    if weights.shape[1] != depth:
        raise check.error(
            f"x has shape {x.shape} and {name} {weights.shape}; the product is x @ {name}.T, "
            "so their last axes must be equal"
        )
    if norm is not None:
        check.input("norm", norm, (depth,))
    check.number("eps", eps, least=0)
    return weights, (*leading, weights.shape[0])


def _record(cb: CommandBuffer, p: MatmulProblem) -> None:
    backend, (rows, depth) = p.x.device.backend, p.x.shape
    if not p.out.size:
        return
    if not depth:  # every sum is 0; the norm is dropped, since it would divide by a length of 0
        _portable_matmul.matvec(p._replace(norm=None)).record(cb)
        return
    if rows <= _MAX_MATVEC_ROWS:
        MATVEC.plan(backend, p).record(cb)
        return

    # With many rows, an extra pass over x or the result costs little beside the product. So the
    # norm and the gating are dispatches of their own, and only the residual is fused.
    shapes = [] if p.up is None else [p.out.shape, p.out.shape]  # x @ gate.T and x @ up.T
    if p.norm is not None:
        shapes.append(p.x.shape)
    layouts = [(shape, f32) for shape in shapes]
    temporaries = scratch(cb, layouts, source=p.x, result=p.out) if layouts else []
    dispatches: list[Dispatch] = []
    x = p.x
    if p.norm is not None:
        x = temporaries.pop()
        dispatches.append(plan_rms_norm(p.x, p.norm, x, p.eps))
    if p.up is None or p.activation is None:
        dispatches.append(MATMUL.plan(backend, MatmulProblem(x, p.w, p.out, p.residual)))
    else:
        gates, ups = temporaries
        for weights, result in (p.w, gates), (p.up, ups):
            dispatches.append(MATMUL.plan(backend, MatmulProblem(x, weights, result)))
        dispatches.append(plan_gating(gates, ups, p.out, p.activation))
    record_together(cb, dispatches)
