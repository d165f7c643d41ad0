"""The tables of tuned kernels, and the choice between a tuned kernel and the portable one.

A planner is a function from a problem to a dispatch. A tuned kernel's planner returns None to
decline a problem that its kernel does not handle.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from ferrule._runtime.arrays import Tensor
from ferrule.ops import _cpu, _cpu_attention, _cuda, _cuda_attention, _metal, _portable_matvec
from ferrule.ops._dispatches import GroupDispatch
from ferrule.ops._plans import Plan
from ferrule.ops._problems import AttentionProblem, MatmulProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._weights import Weights

_Tuned = TypeVar("_Tuned")


def tuned_on(plan: Plan, table: Mapping[str, _Tuned | None]) -> _Tuned | None:
    """The entry of `table` for the plan's backend, if the plan may use tuned kernels."""
    tuned = table[plan.device.backend]
    return tuned if plan.allows_tuned else None


def choose_matvec(plan: Plan, problem: MatmulProblem) -> GroupDispatch:
    """A tuned matvec is only for a problem whose tensors are all contiguous."""
    tuned = tuned_on(plan, MATVEC) if problem.is_contiguous() else None
    return (tuned and tuned(problem)) or _portable_matvec.matvec(problem)


class BatchMatvec(NamedTuple):
    """A tuned product that streams contiguous weights past several rows of x."""

    # Given x, the weights and the precision: whether this beats both MATVEC and tiles.
    suits: Callable[[Tensor, list[Weights], str], bool]
    launch: Callable[[Plan, MatmulProblem], None]


class TunedAttention(NamedTuple):
    """Kernels that multiply in f32, for contiguous tensors and no mask. They clamp bad indices."""

    # For each row on its own. With `sequences`, it takes only the lone rows. It also does the
    # work of a `rotation`.
    decode: Callable[[AttentionProblem, RowLimit], GroupDispatch]
    # Combines the partials of `decode` into the problem's `out`.
    merge: Callable[[AttentionProblem, Tensor, RowLimit], GroupDispatch]
    # For runs of rows of one sequence, with one split. With `sequences`, it leaves the lone rows.
    prefill: Callable[[AttentionProblem, RowLimit], GroupDispatch]
    fewest_queries: int  # rows times the heads that share a KV head, for `prefill` to beat tiles


# Every backend has an entry in each table, which is None if the backend has no tuned kernel.
MATVEC: Mapping[str, Callable[[MatmulProblem], GroupDispatch | None] | None] = {
    "cpu": _cpu.matvec,
    "cuda": _cuda.matvec,
    "metal": _metal.matvec,
}
BATCH_MATVEC: Mapping[str, BatchMatvec | None] = {
    "cpu": BatchMatvec(_cpu.suits_batch_matvec, _cpu.launch_batch_matvec),
    "cuda": BatchMatvec(_cuda.suits_batch_matvec, _cuda.launch_batch_matvec),
    "metal": None,
}
ATTENTION: Mapping[str, TunedAttention | None] = {
    "cpu": TunedAttention(
        _cpu_attention.decode,
        _cpu_attention.merge,
        _cpu_attention.prefill,
        _cpu_attention.FEWEST_QUERIES,
    ),
    "cuda": None,
    "metal": None,
}
# One dispatch in 16 bits for all of `rope_attention`, where a backend has no `TunedAttention`.
FAST_ROPE_ATTENTION = {"cpu": None, "cuda": _cuda_attention.rope_attention, "metal": None}
