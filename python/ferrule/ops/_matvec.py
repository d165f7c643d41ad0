"""Products with few rows, which a matvec (a GEMV) computes, with the norm and epilogue fused."""

import math

from ferrule._runtime.arrays import Tensor
from ferrule.ops import _portable_matvec
from ferrule.ops._choice import BATCH_MATVEC, BatchMatvec, choose_matvec, tuned_on
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import as_rows, packed, packed_output
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._weights import Weights


def suits_matvec(plan: Plan, x: Tensor, weights: list[Weights], precision: str) -> bool:
    """Whether a matvec is the best kernel for this product. A matvec is right for any product."""
    *leading, depth = x.shape
    is_few = math.prod(leading) <= plan.device._traits.max_matvec_rows
    return not depth or is_few or _batch_matvec(plan, x, weights, precision) is not None


def _batch_matvec(
    plan: Plan, x: Tensor, weights: list[Weights], precision: str
) -> BatchMatvec | None:
    tuned = tuned_on(plan, BATCH_MATVEC)
    contiguous = all(w.data.is_contiguous and w.scales.is_contiguous for w in weights)
    return tuned if tuned and contiguous and tuned.suits(x, weights, precision) else None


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
    with packed_output(plan, out, limit) as result:
        p = MatmulProblem(
            x, w, as_rows(result), residual, norm, eps, up, activation, bias, precision, rows
        )
        if not depth:
            plan.launch(_portable_matvec.matvec(p))
        elif batched := _batch_matvec(plan, x, weights, precision):
            batched.launch(plan, p)
        else:
            work = p.out.size * depth * len(weights)
            plan.launch(choose_matvec(plan, p)._replace(work=work))
