"""Estimates the operations in one thread.

The CPU backend uses the estimate to decide whether a dispatch is worth waking its workers for.
`_loop_counts.py` makes a closer one from a dispatch's arguments.
"""

from typing import assert_never

from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const

UNKNOWN_TRIPS = 32  # assumed for a loop whose trip count is not a constant
_MAX_COST = 1 << 24
# A primitive costs 1, unless it is listed here.
_SERIES = ("exp", "exp2", "log", "log2", "tanh", "sin", "cos", "erf")
_HEAVY = dict.fromkeys(_SERIES, 16) | {"pow": 200, "fmod": 200, "float_to_bfloat": 8}
_FREE = ("copy", "convert", "bitcast")


def cost(block: d.Block, threads: int) -> int:
    """`threads` is the workgroup's size, among which a tile's work is shared."""
    return min(max(sum(cost_of_step(step, threads) for step in block), 1), _MAX_COST)


def cost_of_step(step: d.Step, threads: int) -> int:
    match step:
        case d.TileStep():
            return step.work // threads
        case d.Compute(_, op):
            return _HEAVY.get(op, op not in _FREE)
        case d.Read(items) | d.Write(_, items):
            return len(items)
        case d.Atomic() | d.Print():
            return 64
        case d.Branch(_, then, otherwise):
            return max(cost(then, threads), cost(otherwise, threads))
        case d.Repeat(_, Const(_, trips), body):
            return trips * cost(body, threads)
        case d.Repeat(body=body) | d.Forever(body):
            return cost(body, threads) * (UNKNOWN_TRIPS if d.can_repeat(body) else 1)
        case d.Declare() | d.Set() | d.Check() | d.Prefetch() | d.Jump() | d.Sync():
            return 0
        case _:
            assert_never(step)
