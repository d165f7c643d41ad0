"""Finds the bounds checks that can be hoisted: replaced by one test before their loop.

A check can be hoisted if every iteration makes it, its limit is loop-invariant, and its index moves
by a fixed stride.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ferrule._dtypes import is_integer
from ferrule.ir import _descriptor as d


class Hoisted(NamedTuple):
    checks: list[d.Check]
    steps: list[d.Compute]  # the loop's steps that compute the checks' operands, in order


def hoist(
    body: d.Block,
    counters: Iterable[d.Value],
    unknown: Callable[[d.Operand], bool] = lambda _: False,
) -> Hoisted:
    """`counters` are the induction variables: each rises by a fixed amount per run of `body`.

    No check that depends on an `unknown` value is hoisted.
    """
    changing: set[d.Operand] = set()
    for step in d.walk(body):
        if isinstance(step, d.Sync | d.TileStep):
            # The test may send threads to different copies of the loop, and so of the barrier.
            return Hoisted([], [])
        changing.update([step.variable] if isinstance(step, d.Set) else d.results_of(step))
    degrees: dict[d.Operand, int] = dict.fromkeys(counters, 1)

    def degree(x: d.Operand) -> int:
        """0 if `x` is loop-invariant, 1 if it is linear in the iteration, and otherwise more."""
        return 2 if unknown(x) else degrees.get(x, 2 if x in changing else 0)

    checks, computed = [], []
    for step in body:
        if isinstance(step, d.Compute):
            degrees.setdefault(step.result, degree_of(step, [degree(x) for x in step.operands]))
            computed.append(step)
        elif isinstance(step, d.Check) and degree(step.index) <= 1 and degree(step.limit) == 0:
            checks.append(step)
        elif any(isinstance(inner, d.Jump) for inner in d.walk([step])):
            break

    needed, steps = {x for check in checks for x in d.inputs_of(check)}, []
    for step in reversed(computed):
        if step.result in needed:
            needed.update(step.operands)
            steps.append(step)
    return Hoisted(checks, steps[::-1])


def degree_of(step: d.Compute, degrees: list[int]) -> int:
    """The degree of a step's result in the iteration, from its operands' degrees."""
    dtype = step.result.dtype
    if not any(degrees):
        return 0
    if not all(
        is_integer(x.dtype) and x.dtype.itemsize >= dtype.itemsize
        for x in (step.result, *step.operands)
    ):
        return 2  # widening a value that has wrapped around breaks its stride
    if step.op in ("add", "sub", "neg", "copy", "convert"):
        return max(degrees)
    return sum(degrees) if step.op == "mul" or (step.op == "shl" and not degrees[1]) else 2
