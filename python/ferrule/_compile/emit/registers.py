"""Chooses the loops that a GPU's compiler should unroll, so that local arrays stay in registers.

The front end's own unrolling has a small budget, because the CPU's compiler pays dearly for each
operation. On a GPU an array in memory costs more and compiling costs less, so the budget is larger.
"""

from __future__ import annotations

from ferrule._compile.emit.cutting import weight
from ferrule.ir import _descriptor as d
from ferrule.ir._lower import MAX_REGISTER_ARRAY
from ferrule.ir._nodes import Const

MAX_UNROLLED = 48_000  # the largest `weight` of a kernel after unrolling

_Loops = frozenset[d.Repeat]


def loops_to_unroll(body: d.Block) -> _Loops:
    """An array can live in registers only if all its indices are constants.

    So for each array, this takes all the loops whose counters appear in the indices, or takes none
    if unrolling them all would exceed the budget.
    """
    survey, chosen = _Survey(body), _Loops()
    for loops in filter(None, survey.arrays.values()):
        if not loops <= chosen and survey.weight(body, chosen | loops) <= MAX_UNROLLED:
            chosen |= loops
    return chosen


def _union(*parts: _Loops | None) -> _Loops | None:
    known = [part for part in parts if part is not None]
    return _Loops().union(*known) if len(known) == len(parts) else None


class _Survey:
    """The loops that must be unrolled to make a value, or all of an array's indices, constant."""

    def __init__(self, body: d.Block) -> None:
        self._values: dict[d.Operand, _Loops | None] = {}  # None: never constant
        self.arrays: dict[d.Array, _Loops | None] = {}
        for step in d.walk(body):
            if isinstance(step, d.Repeat) and isinstance(step.count, Const):
                self._values[step.counter] = _Loops({step})
            elif isinstance(step, d.Compute) and not step.op.startswith("simd_"):
                self._values[step.result] = _union(*map(self._loops_of, step.operands))
            elif isinstance(step, d.Read | d.Write | d.Atomic):
                array = step.place.array
                if array.space is d.Space.LOCAL and array.count <= MAX_REGISTER_ARRAY:
                    earlier = self.arrays.get(array, _Loops())
                    self.arrays[array] = _union(earlier, self._loops_of(step.place.index))

    def _loops_of(self, operand: d.Operand) -> _Loops | None:
        return _Loops() if isinstance(operand, Const) else self._values.get(operand)

    def weight(self, block: d.Block, unrolled: _Loops) -> int:
        """The block's weight once the loops in `unrolled` are unrolled and constants are folded."""
        total = 0
        for step in block:
            if isinstance(step, d.Repeat) and isinstance(step.count, Const) and step in unrolled:
                total += int(step.count.value) * self.weight(step.body, unrolled)
            elif blocks := d.blocks_of(step):
                total += sum(self.weight(inner, unrolled) for inner in blocks)
            elif not self._folds(step, unrolled):
                total += weight([step])
        return total

    def _folds(self, step: d.Step, unrolled: _Loops) -> bool:
        if not isinstance(step, d.Compute | d.Check):
            return False
        loops = _union(*map(self._loops_of, d.results_of(step) or d.inputs_of(step)))
        return loops is not None and loops <= unrolled
