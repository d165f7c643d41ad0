"""Products with few rows, which a matvec (a GEMV) computes, with the norm and epilogue fused."""

import math
from collections.abc import Callable

from ferrule._dtypes import bf16
from ferrule._runtime.arrays import Tensor
from ferrule.ops._choice import BATCH_MATVEC, MATVEC
from ferrule.ops._dispatches import GroupDispatch
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import as_rows, packed, packed_output
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MatmulProblem, may_round_to_bytes
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._weights import Weights

# Up to this many rows, a BATCH_MATVEC is faster than tiles, which transpose the weights first.
_MAX_BATCH_ROWS = 32
_MAX_BATCH_ROWS_BESIDE_AMX = 12  # where the tiles would be multiplied as bf16


def suits_matvec(plan: Plan, x: Tensor, weights: list[Weights], precision: str) -> bool:
    """Whether a matvec is the best kernel for this product. A matvec is right for any product."""
    *leading, depth = x.shape
    rows = math.prod(leading)
    if depth and _batch_planner(plan, weights):
        is_bf16 = weights[0].format == "bf16" and (precision == "fast" or x.dtype is bf16)
        if is_bf16 and rows > _MAX_BATCH_ROWS_BESIDE_AMX and plan.device._tile_method == "amx":
            return False
        # Products of bytes take half the instructions of floats or fewer, at any number of rows.
        return rows <= _MAX_BATCH_ROWS or may_round_to_bytes(weights[0], precision)
    return not depth or rows <= plan.device._traits.max_matvec_rows


def _batch_planner(
    plan: Plan, weights: list[Weights]
) -> Callable[[Plan, MatmulProblem], list[GroupDispatch]] | None:
    contiguous = all(w.data.is_contiguous and w.scales.is_contiguous for w in weights)
    return BATCH_MATVEC[plan.device.backend] if plan.allows_tuned and contiguous else None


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
        batched = _batch_planner(plan, weights)
        if not depth:
            plan.launch(MATVEC.portable(p))
        elif batched and (dispatches := batched(plan, p)):
            plan.launch(*dispatches)
        else:
            plan.launch(MATVEC.choose(plan, p))
