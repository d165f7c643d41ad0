"""Finds the bounds checks that one test before a loop can settle for all its iterations.

That holds for a check that every iteration makes, on an index that moves by a fixed stride.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ferrule._dtypes import is_integer
from ferrule.ir import _descriptor as d


class Hoisted(NamedTuple):
    checks: list[d.Check]
    steps: list[d.Compute]  # all that their operands need from inside the loop, in order


def hoist(
    body: d.Block,
    counters: Iterable[d.Value],
    unknown: Callable[[d.Operand], bool] = lambda _: False,
) -> Hoisted:
    """`counters` rise by a fixed amount with each iteration of `body`.

    No check that depends on an `unknown` value is hoisted.
    """
    changing: set[d.Operand] = set()
    for step in d.walk(body):
        if isinstance(step, d.Sync):  # threads that a proof parted could not meet there
            return Hoisted([], [])
        changing.update([step.variable] if isinstance(step, d.Set) else d.results_of(step))
    degrees: dict[d.Operand, int] = dict.fromkeys(counters, 1)

    def degree(x: d.Operand) -> int:
        """0 if it is fixed, 1 if it is linear in the iteration, and otherwise more."""
        return 2 if unknown(x) else degrees.get(x, 2 if x in changing else 0)

    checks, computed = [], []
    for step in body:
        if isinstance(step, d.Compute):
            degrees.setdefault(step.result, _degree_of(step, [degree(x) for x in step.operands]))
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


def _degree_of(step: d.Compute, degrees: list[int]) -> int:
    dtype = step.result.dtype
    if not any(degrees):
        return 0
    if not all(
        is_integer(x.dtype) and x.dtype.itemsize >= dtype.itemsize
        for x in (step.result, *step.operands)
    ):
        return 2  # wrapping is linear only until the value is widened
    if step.op in ("add", "sub", "neg", "copy", "convert"):
        return max(degrees)
    return sum(degrees) if step.op == "mul" or (step.op == "shl" and not degrees[1]) else 2
