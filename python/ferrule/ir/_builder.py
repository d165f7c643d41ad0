"""Collects a descriptor's steps, computing each value and making each check only once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from ferrule._dtypes import DType
from ferrule.ir import _descriptor as d
from ferrule.ir._intervals import Intervals
from ferrule.ir._nodes import Location


def _is_stable(*operands: d.Operand) -> bool:
    return not any(isinstance(x, d.Value) and x.mutable for x in operands)


class Builder:
    def __init__(self) -> None:
        self.prologue: list[d.Step] = []
        self.sites: list[d.Site] = []
        self.location: Location | None = None
        self.collectives: dict[d.Step, Location | None] = {}
        self.intervals = Intervals()
        self._steps: list[d.Step] = []
        self._ids = itertools.count()
        self._inputs: dict[Hashable, d.Value] = {}
        self._known: dict[Hashable, d.Value | d.Check] = {}  # in the open blocks, oldest first

    def value(self, dtype: DType, *, mutable: bool = False) -> d.Value:
        return d.Value(next(self._ids), dtype, mutable)

    def add(self, step: d.Step) -> None:
        self._steps.append(step)
        if isinstance(step, d.Sync) or (isinstance(step, d.Compute) and step.op[:5] == "simd_"):
            self.collectives[step] = self.location

    @contextmanager
    def block(self) -> Iterator[list[d.Step]]:
        outer, self._steps, known = self._steps, [], len(self._known)
        yield self._steps
        self._steps = outer
        while len(self._known) > known:
            self._known.popitem()

    def input(self, op: str, dtype: DType, *operands: d.Operand) -> d.Value:
        """A value that is fixed for the thread, and so computed in the prologue."""
        key = (op, dtype, operands)
        if key not in self._inputs:
            self._inputs[key] = self.value(dtype)
            self.prologue.append(d.Compute(self._inputs[key], op, operands))
        return self._inputs[key]

    def compute(self, op: str, dtype: DType, operands: tuple[d.Operand, ...]) -> d.Operand:
        key = (op, dtype, operands)
        result = self._known.get(key)
        if not isinstance(result, d.Value):
            result = self.value(dtype)
            self.add(step := d.Compute(result, op, operands))
            self.intervals.derive(step)
            if _is_stable(*operands):
                self._known[key] = result
        return result

    def snapshot(self, operand: d.Operand) -> d.Operand:
        """The operand's present value, safe from later assignments."""
        return operand if _is_stable(operand) else self.compute("copy", operand.dtype, (operand,))

    def check(self, index: d.Operand, limit: d.Operand, site: d.Site) -> tuple[d.Check, ...]:
        if self.intervals[index].high < self.intervals[limit].low:
            return ()
        check = self._known.get((index, limit))
        if not isinstance(check, d.Check):
            self.sites.append(site)
            check = d.Check(len(self.sites), index, limit)
            self.add(check)
            if _is_stable(index):
                self._known[index, limit] = check
        return (check,)
