"""Products with few rows, which one dispatch of a matvec (a GEMV) computes, epilogue included."""

import math

from ferrule._runtime.arrays import Tensor
from ferrule.ops._choice import MATVEC
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import as_rows, packed, packed_output
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._weights import Weights


def suits_matvec(plan: Plan, x: Tensor, weights: list[Weights]) -> bool:
    """Whether a matvec is the best kernel for this product. A matvec is right for any product."""
    *leading, depth = x.shape
    return not depth or math.prod(leading) <= plan.device._traits.max_matvec_rows


def launch_matvec(
    plan: Plan,
    x: Tensor,
    weights: list[Weights],
    out: Tensor,
    *,
    norm: Tensor | None,
    eps: Scalar,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    precision: str,
    limit: RowLimit,
) -> None:
    """`weights` has one matrix, or the gate's and then `up`. `out` is not empty.

    Any tensor may be strided. The weights are read where they lie, since packing them would cost
    more than the product. The other tensors are small beside them, and are packed.
    """
    depth = x.shape[-1]
    # With no depth every sum is 0. The norm is dropped, since it would divide by that length.
    norm = packed(plan, norm) if norm is not None and depth else None
    bias = None if bias is None else packed(plan, bias)
    residual = None if residual is None else as_rows(packed(plan, residual, limit))
    x, w, up = as_rows(packed(plan, x, limit)), weights[0], weights[1] if len(weights) > 1 else None
    rows = limit.rows if limit.limited else None
    plan.launch(*limit.checks())  # no matvec reports a bad Param
    with packed_output(plan, out, limit) as result:
        p = MatmulProblem(
            x, w, as_rows(result), residual, norm, eps, up, activation, bias, precision, rows
        )
        plan.launch(MATVEC.choose(plan, p) if depth else MATVEC.portable(p))
