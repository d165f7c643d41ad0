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
from ferrule.ir._descriptor import SIMD_WIDTH, Uniformity
from ferrule.ir._nodes import Const

_COUNTING = (Uniformity.ALIGNED, Uniformity.CONTIGUOUS)


def _mixed(uniformities: Iterable[Uniformity]) -> Uniformity:
    """The uniformity of an arbitrary function of these values."""
    worst = max(uniformities, default=Uniformity.GROUP)
    return worst if worst.is_uniform else Uniformity.VARYING


def _either(a: Uniformity, b: Uniformity) -> Uniformity:
    return max(a, b) if a.is_uniform == b.is_uniform else Uniformity.VARYING


@dataclass
class _Control:
    """An enclosing branch or loop, and how far threads can disagree about it."""

    uniformity: Uniformity
    loop: d.Repeat | d.Forever | None = None


class UniformityAnalysis:
    def __init__(self, block: d.Block, group: tuple[int, int, int] | None, lockstep: int) -> None:
        """`group` is the workgroup size if the kernel is cooperative, since it is then fixed."""
        self.partial_sets: set[d.Set] = set()
        self._lockstep = lockstep
        self.uniformities: dict[d.Value, Uniformity] = {}
        self.loop_uniformities: dict[d.Forever, Uniformity] = {}
        self.divergent_loops: set[d.Repeat | d.Forever] = set()
        self.divergent: d.Step | None = None  # the first collective that is not reached together
        self._group = group
        self._exits: dict[d.Step, Uniformity] = {}
        self._multiples: set[d.Value] = set()  # of SIMD_WIDTH
        self._depths: dict[d.Value, int] = {}
        self._control: list[_Control] = []
        self._users: dict[d.Operand, list[d.Compute | d.Declare | d.Set]] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._returned = Uniformity.GROUP
            self._block(block)
            if self._changed and not self._users:
                self._find_users(block)

    def _find_users(self, block: d.Block) -> None:
        for step in d.walk(block):
            if isinstance(step, d.Compute | d.Declare | d.Set):
                for operand in d.inputs_of(step):
                    self._users.setdefault(operand, []).append(step)

    def _of(self, operand: d.Operand) -> Uniformity:
        return Uniformity.GROUP if isinstance(operand, Const) else self.uniformities[operand]

    def _is_multiple(self, operand: d.Operand) -> bool:
        if isinstance(operand, Const):
            return is_integer(operand.dtype) and operand.bits % SIMD_WIDTH == 0
        return operand in self._multiples

    def _divergence(self, depth: int = 0) -> Uniformity:
        return _mixed(control.uniformity for control in self._control[depth:])

    def _block(self, block: d.Block) -> None:
        for step in block:
            match step:
                case d.Compute(result, op):
                    self.uniformities[result] = self._compute(step)
                    if op.startswith("simd_"):
                        self._require(step, Uniformity.SIMD)
                case d.Declare(variable, value):
                    self._depths[variable] = len(self._control)
                    self._widen(variable, self._of(value))
                case d.Set(variable, value):
                    # Threads that skip the assignment keep the old value, if they can see it.
                    control, uniformity = self._divergence(self._depths[variable]), self._of(value)
                    agreed = max(uniformity, control) if control.is_uniform else Uniformity.VARYING
                    self._widen(variable, agreed)
                    if not control.is_uniform:
                        self.partial_sets.add(step)
                case d.Read(results, place):
                    inputs = (place.index, *(check.index for check in place.checks))
                    private = place.array.space is d.Space.LOCAL
                    uniformity = Uniformity.VARYING if private else _mixed(map(self._of, inputs))
                    self.uniformities.update(dict.fromkeys(results, uniformity))
                case d.Atomic(result):
                    self.uniformities[result] = Uniformity.VARYING
                case d.Branch(condition, then, otherwise):
                    self._nested(_Control(_mixed([self._of(condition)])), then + otherwise)
                case d.Repeat(counter, count):
                    self.uniformities[counter] = Uniformity.GROUP
                    self._loop(step, self._of(count))
                case d.Forever():
                    self._loop(step, Uniformity.GROUP)
                case d.Jump(keyword):
                    self._jump(keyword)
                case d.Sync():
                    self._require(step, Uniformity.GROUP)
                case d.Check() | d.Write() | d.Prefetch():
                    pass
                case _:
                    assert_never(step)

    def _nested(self, control: _Control, block: d.Block) -> None:
        self._control.append(control)
        self._block(block)
        self._control.pop()

    def _loop(self, loop: d.Repeat | d.Forever, trips: Uniformity) -> None:
        uniformity = _mixed([trips, self._exits.get(loop, Uniformity.GROUP)])
        if not uniformity.is_uniform:
            self.divergent_loops.add(loop)
        if isinstance(loop, d.Forever):
            self.loop_uniformities[loop] = max(uniformity, self._divergence(), self._returned)
        self._nested(_Control(uniformity, loop), loop.body)

    def _jump(self, keyword: str) -> None:
        if keyword == "return":
            self._returned = max(self._returned, self._divergence())
        for depth in reversed(range(len(self._control))):
            loop = self._control[depth].loop
            if loop is None:
                continue
            uniformity = self._divergence(depth + 1)
            if uniformity > self._exits.get(loop, Uniformity.GROUP):
                self._exits[loop] = uniformity
                self._changed = True
            if keyword != "return":
                break

    def _widen(self, variable: d.Value, uniformity: Uniformity) -> None:
        before = self.uniformities.get(variable)
        self.uniformities[variable] = uniformity if before is None else _either(before, uniformity)
        if before is not None and self.uniformities[variable] is not before:
            self._changed = True
            self._propagate(variable)

    def _propagate(self, widened: d.Value) -> None:
        """Follows assignments backwards too. A delay line would otherwise take a pass per stage."""
        pending = [widened]
        while pending:
            for step in self._users.get(pending.pop(), ()):
                if isinstance(step, d.Compute):
                    target, uniformity = step.result, self._compute(step)
                else:
                    target = step.variable
                    uniformity = _either(self.uniformities[target], self._of(step.value))
                if uniformity is not self.uniformities[target]:
                    self.uniformities[target] = uniformity
                    pending.append(target)

    def _require(self, step: d.Step, agreement: Uniformity) -> None:
        if max(self._divergence(), self._returned) > agreement:
            self.divergent = self.divergent or step

    def _compute(self, step: d.Compute) -> Uniformity:
        op, operands = step.op, step.operands
        uniformities = [self._of(operand) for operand in operands]
        last = operands[-1].bits if operands and isinstance(operands[-1], Const) else None
        if op == "lane_id":
            return Uniformity.ALIGNED
        if op in ("local_id", "global_id"):
            return self._thread_id(op, last or 0)
        if op == "simd_shuffle":
            return min(_mixed(uniformities[:1]), max(Uniformity.SIMD, _mixed(uniformities[1:])))
        if op.startswith("simd_"):
            return min(_mixed(uniformities), Uniformity.SIMD)
        if op == "copy":
            return uniformities[0]
        whole = [self._is_multiple(operand) for operand in operands]
        if op in ("lt", "ge", "gt", "le"):  # as in `if fr.local_id() < 32`
            counting, bound = (0, 1) if op in ("lt", "ge") else (1, 0)
            if (
                uniformities[counting] is Uniformity.ALIGNED
                and whole[bound]
                and uniformities[bound].is_uniform
            ):
                return Uniformity.SIMD
        if not is_integer(step.result.dtype):
            return _mixed(uniformities)
        if (op == "mul" and any(whole)) or (op in ("add", "sub", "convert") and all(whole)):
            self._multiples.add(step.result)
        if op == "add" and min(uniformities).is_uniform and max(uniformities) in _COUNTING:
            return max(uniformities) if any(whole) else Uniformity.CONTIGUOUS
        if uniformities and uniformities[0] in _COUNTING:
            if op == "sub" and uniformities[1].is_uniform:
                return Uniformity.CONTIGUOUS
            # Widening would hide a wrap between two lanes, which an aligned value cannot have.
            if op == "convert" and (
                uniformities[0] is Uniformity.ALIGNED
                or step.result.dtype.itemsize <= operands[0].dtype.itemsize
            ):
                return uniformities[0]
            if uniformities[0] is Uniformity.ALIGNED and last is not None:
                if op == "shr" and 1 << last >= SIMD_WIDTH:
                    return Uniformity.SIMD
                if op == "and" and last % SIMD_WIDTH in (0, SIMD_WIDTH - 1):
                    return Uniformity.ALIGNED if last % SIMD_WIDTH else Uniformity.SIMD
        return _mixed(uniformities)

    def _thread_id(self, op: str, axis: int) -> Uniformity:
        if self._group is None:  # any group size; the CPU runs its lanes along one row
            return Uniformity.SIMD if axis else Uniformity.CONTIGUOUS
        x, y, z = self._group
        if self._group[axis] == 1:
            return Uniformity.GROUP
        if x % SIMD_WIDTH == 0:
            return Uniformity.SIMD if axis else Uniformity.ALIGNED
        if self._lockstep < SIMD_WIDTH:
            return Uniformity.SIMD if axis else Uniformity.CONTIGUOUS
        if y == z == 1:
            return Uniformity.ALIGNED if op == "local_id" else Uniformity.CONTIGUOUS
        return Uniformity.VARYING
