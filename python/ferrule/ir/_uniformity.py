"""Finds which values threads share, which count up with the lane, and which vary freely.

Validation uses this to refuse a barrier that only some threads reach, and the CPU emitter to keep
scalars scalar and to turn per-thread loads into vector loads.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import assert_never

from ferrule._dtypes import is_integer
from ferrule.ir import _descriptor as d
from ferrule.ir._descriptor import SIMD_WIDTH, Spread
from ferrule.ir._nodes import Const

_COUNTING = (Spread.ALIGNED, Spread.CONTIGUOUS)


def _mixed(spreads: Iterable[Spread]) -> Spread:
    """The spread of an arbitrary function of these values."""
    worst = max(spreads, default=Spread.GROUP)
    return worst if worst.is_uniform else Spread.VARYING


def _either(a: Spread, b: Spread) -> Spread:
    return max(a, b) if a.is_uniform == b.is_uniform else Spread.VARYING


@dataclass
class _Control:
    """An enclosing branch or loop, and how far threads can disagree about it."""

    spread: Spread
    loop: d.Repeat | d.Forever | None = None


class Uniformity:
    def __init__(self, block: d.Block, group: tuple[int, int, int] | None, lockstep: int) -> None:
        """`group` is the workgroup size if the kernel is cooperative, since it is then fixed."""
        self.partial_sets: set[d.Set] = set()
        self._lockstep = lockstep
        self.spreads: dict[d.Value, Spread] = {}
        self.loop_spreads: dict[d.Forever, Spread] = {}
        self.divergent_loops: set[d.Repeat | d.Forever] = set()
        self.divergent: d.Step | None = None  # the first collective that is not reached together
        self._group = group
        self._exits: dict[d.Step, Spread] = {}
        self._multiples: set[d.Value] = set()  # of SIMD_WIDTH
        self._depths: dict[d.Value, int] = {}
        self._control: list[_Control] = []
        self._users: dict[d.Operand, list[d.Compute | d.Declare | d.Set]] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._returned = Spread.GROUP
            self._block(block)
            if self._changed and not self._users:
                self._find_users(block)

    def _find_users(self, block: d.Block) -> None:
        for step in d.walk(block):
            if isinstance(step, d.Compute | d.Declare | d.Set):
                for operand in d.inputs_of(step):
                    self._users.setdefault(operand, []).append(step)

    def _of(self, operand: d.Operand) -> Spread:
        return Spread.GROUP if isinstance(operand, Const) else self.spreads[operand]

    def _is_multiple(self, operand: d.Operand) -> bool:
        if isinstance(operand, Const):
            return is_integer(operand.dtype) and operand.bits % SIMD_WIDTH == 0
        return operand in self._multiples

    def _divergence(self, depth: int = 0) -> Spread:
        return _mixed(control.spread for control in self._control[depth:])

    def _block(self, block: d.Block) -> None:
        for step in block:
            match step:
                case d.Compute(result, op):
                    self.spreads[result] = self._compute(step)
                    if op.startswith("simd_"):
                        self._require(step, Spread.SIMD)
                case d.Declare(variable, value):
                    self._depths[variable] = len(self._control)
                    self._widen(variable, self._of(value))
                case d.Set(variable, value):
                    # Threads that skip the assignment keep the old value, if they can see it.
                    control, spread = self._divergence(self._depths[variable]), self._of(value)
                    agreed = max(spread, control) if control.is_uniform else Spread.VARYING
                    self._widen(variable, agreed)
                    if not control.is_uniform:
                        self.partial_sets.add(step)
                case d.Read(results, place):
                    inputs = (place.index, *(check.index for check in place.checks))
                    private = place.array.space is d.Space.LOCAL
                    spread = Spread.VARYING if private else _mixed(map(self._of, inputs))
                    self.spreads.update(dict.fromkeys(results, spread))
                case d.Update(result):
                    self.spreads[result] = Spread.VARYING
                case d.Branch(condition, then, otherwise):
                    self._nested(_Control(_mixed([self._of(condition)])), then + otherwise)
                case d.Repeat(counter, count):
                    self.spreads[counter] = Spread.GROUP
                    self._loop(step, self._of(count))
                case d.Forever():
                    self._loop(step, Spread.GROUP)
                case d.Jump(keyword):
                    self._jump(keyword)
                case d.Sync():
                    self._require(step, Spread.GROUP)
                case d.Check() | d.Write() | d.Touch():
                    pass
                case _:
                    assert_never(step)

    def _nested(self, control: _Control, block: d.Block) -> None:
        self._control.append(control)
        self._block(block)
        self._control.pop()

    def _loop(self, loop: d.Repeat | d.Forever, trips: Spread) -> None:
        spread = _mixed([trips, self._exits.get(loop, Spread.GROUP)])
        if not spread.is_uniform:
            self.divergent_loops.add(loop)
        if isinstance(loop, d.Forever):
            self.loop_spreads[loop] = max(spread, self._divergence(), self._returned)
        self._nested(_Control(spread, loop), loop.body)

    def _jump(self, keyword: str) -> None:
        if keyword == "return":
            self._returned = max(self._returned, self._divergence())
        for depth in reversed(range(len(self._control))):
            loop = self._control[depth].loop
            if loop is None:
                continue
            spread = self._divergence(depth + 1)
            if spread > self._exits.get(loop, Spread.GROUP):
                self._exits[loop] = spread
                self._changed = True
            if keyword != "return":
                break

    def _widen(self, variable: d.Value, spread: Spread) -> None:
        before = self.spreads.get(variable)
        self.spreads[variable] = spread if before is None else _either(before, spread)
        if before is not None and self.spreads[variable] is not before:
            self._changed = True
            self._propagate(variable)

    def _propagate(self, widened: d.Value) -> None:
        """Follows assignments backwards too. A delay line would otherwise take a pass per stage."""
        pending = [widened]
        while pending:
            for step in self._users.get(pending.pop(), ()):
                if isinstance(step, d.Compute):
                    target, spread = step.result, self._compute(step)
                else:
                    target = step.variable
                    spread = _either(self.spreads[target], self._of(step.value))
                if spread is not self.spreads[target]:
                    self.spreads[target] = spread
                    pending.append(target)

    def _require(self, step: d.Step, agreement: Spread) -> None:
        if max(self._divergence(), self._returned) > agreement:
            self.divergent = self.divergent or step

    def _compute(self, step: d.Compute) -> Spread:
        op, operands = step.op, step.operands
        spreads = [self._of(operand) for operand in operands]
        last = operands[-1].bits if operands and isinstance(operands[-1], Const) else None
        if op == "lane_id":
            return Spread.ALIGNED
        if op in ("local_id", "global_id"):
            return self._thread_id(op, last or 0)
        if op == "simd_shuffle":
            return min(_mixed(spreads[:1]), max(Spread.SIMD, _mixed(spreads[1:])))
        if op.startswith("simd_"):
            return min(_mixed(spreads), Spread.SIMD)
        if op == "copy":
            return spreads[0]
        whole = [self._is_multiple(operand) for operand in operands]
        if op in ("lt", "ge", "gt", "le"):  # as in `if fr.local_id() < 32`
            counting, bound = (0, 1) if op in ("lt", "ge") else (1, 0)
            if spreads[counting] is Spread.ALIGNED and whole[bound] and spreads[bound].is_uniform:
                return Spread.SIMD
        if not is_integer(step.result.dtype):
            return _mixed(spreads)
        if (op == "mul" and any(whole)) or (op in ("add", "sub", "convert") and all(whole)):
            self._multiples.add(step.result)
        if op == "add" and min(spreads).is_uniform and max(spreads) in _COUNTING:
            return max(spreads) if any(whole) else Spread.CONTIGUOUS
        if spreads and spreads[0] in _COUNTING:
            if op == "sub" and spreads[1].is_uniform:
                return Spread.CONTIGUOUS
            # Widening would hide a wrap between two lanes, which an aligned value cannot have.
            if op == "convert" and (
                spreads[0] is Spread.ALIGNED
                or step.result.dtype.itemsize <= operands[0].dtype.itemsize
            ):
                return spreads[0]
            if spreads[0] is Spread.ALIGNED and last is not None:
                if op == "shr" and 1 << last >= SIMD_WIDTH:
                    return Spread.SIMD
                if op == "and" and last % SIMD_WIDTH in (0, SIMD_WIDTH - 1):
                    return Spread.ALIGNED if last % SIMD_WIDTH else Spread.SIMD
        return _mixed(spreads)

    def _thread_id(self, op: str, axis: int) -> Spread:
        if self._group is None:  # any group size; the CPU runs its lanes along one row
            return Spread.SIMD if axis else Spread.CONTIGUOUS
        x, y, z = self._group
        if self._group[axis] == 1:
            return Spread.GROUP
        if x % SIMD_WIDTH == 0:
            return Spread.SIMD if axis else Spread.ALIGNED
        if self._lockstep < SIMD_WIDTH:
            return Spread.SIMD if axis else Spread.CONTIGUOUS
        if y == z == 1:
            return Spread.ALIGNED if op == "local_id" else Spread.CONTIGUOUS
        return Spread.VARYING
