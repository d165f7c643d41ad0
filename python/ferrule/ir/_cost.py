"""A rough count of the operations in one thread, by which the CPU decides to wake its workers."""

from typing import assert_never

from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const

_UNKNOWN_TRIPS = 32
_MOST = 1 << 24
_HEAVY = dict.fromkeys(("exp", "log", "tanh", "sin", "cos", "erf"), 16) | {"pow": 200, "fmod": 200}
_FREE = ("copy", "convert", "bitcast")


def cost(block: d.Block) -> int:
    return min(max(sum(map(_of_step, block)), 1), _MOST)


def _of_step(step: d.Step) -> int:
    match step:
        case d.Compute(_, op):
            return _HEAVY.get(op, op not in _FREE)
        case d.Read(items) | d.Write(_, items):
            return len(items)
        case d.Atomic():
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
