"""Estimates the operations in one thread.

The CPU backend uses the estimate to decide whether a dispatch is worth waking its workers for.
"""

from typing import assert_never

from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const

_UNKNOWN_TRIPS = 32  # assumed for a loop whose trip count is not a constant
_MAX_COST = 1 << 24
# A primitive costs 1, unless it is listed here.
_SERIES = ("exp", "exp2", "log", "log2", "tanh", "sin", "cos", "erf")
_HEAVY = dict.fromkeys(_SERIES, 16) | {"pow": 200, "fmod": 200}
_FREE = ("copy", "convert", "bitcast")


def cost(block: d.Block) -> int:
    return min(max(sum(map(_of_step, block)), 1), _MAX_COST)


def _of_step(step: d.Step) -> int:
    match step:
        case d.Compute(_, op):
            return _HEAVY.get(op, op not in _FREE)
        case d.Read(items) | d.Write(_, items):
            return len(items)
        case d.Atomic() | d.Print():
            return 64
        case d.Branch(_, then, otherwise):
            return max(cost(then), cost(otherwise))
        case d.Repeat(_, Const(_, trips), body):
            return trips * cost(body)
        case d.Repeat(body=body) | d.Forever(body):
            return cost(body) * (_UNKNOWN_TRIPS if d.can_repeat(body) else 1)
        case d.Declare() | d.Set() | d.Check() | d.Prefetch() | d.Jump() | d.Sync():
            return 0
        case _:
            assert_never(step)
