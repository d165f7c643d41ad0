"""Collects the steps of a descriptor as lowering makes them, and leaves out redundant ones.

A computation or a check is reused if an identical one stands earlier in the same block or in an
enclosing one (common subexpression elimination). A check that `Intervals` proves is dropped.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from ferrule._dtypes import DType
from ferrule.ir import _descriptor as d
from ferrule.ir._intervals import Intervals
from ferrule.ir._nodes import Location


def _is_immutable(*operands: d.Operand) -> bool:
    return not any(isinstance(x, d.Value) and x.mutable for x in operands)


class Builder:
    def __init__(self) -> None:
        self.prologue: list[d.Step] = []
        self.sites: list[d.Site] = []
        self.formats: list[d.Format] = []
        self.location: Location | None = None  # of the statement that is being lowered
        self.locations: dict[d.Step, Location | None] = {}
        self.collectives: list[d.Step] = []  # the barriers and SIMD operations
        self.intervals = Intervals()
        self._steps: list[d.Step] = []  # of the innermost open block
        self._ids = itertools.count()
        self._inputs: dict[Hashable, d.Value] = {}
        # What the open blocks have computed and checked, oldest first, for `block` to pop.
        self._reusable: dict[Hashable, d.Value | d.Check] = {}

    def value(self, dtype: DType, *, mutable: bool = False, name: str = "") -> d.Value:
        return d.Value(next(self._ids), dtype, mutable, name)

    def add(self, step: d.Step) -> None:
        self._steps.append(step)
        self.locations[step] = self.location
        if isinstance(step, d.Sync) or (isinstance(step, d.Compute) and step.op[:5] == "simd_"):
            self.collectives.append(step)

    @contextmanager
    def block(self) -> Iterator[list[d.Step]]:
        """Opens a nested block, and yields the list that collects its steps."""
        outer, location, reusable_outside = self._steps, self.location, len(self._reusable)
        self._steps = []
        yield self._steps
        self._steps, self.location = outer, location
        while len(self._reusable) > reusable_outside:
            self._reusable.popitem()

    def input(self, op: str, dtype: DType, *operands: d.Operand) -> d.Value:
        """A value that never changes in a thread, such as an id. The prologue computes it once."""
        key = (op, dtype, operands)
        if key not in self._inputs:
            self._inputs[key] = self.value(dtype)
            self.prologue.append(d.Compute(self._inputs[key], op, operands))
        return self._inputs[key]

    def compute(self, op: str, dtype: DType, operands: tuple[d.Operand, ...]) -> d.Operand:
        key = (op, dtype, operands)
        result = self._reusable.get(key)
        if not isinstance(result, d.Value):
            result = self.value(dtype)
            self.add(step := d.Compute(result, op, operands))
            self.intervals.derive(step)
            if _is_immutable(*operands):
                self._reusable[key] = result
        return result

    def snapshot(self, operand: d.Operand) -> d.Operand:
        """The operand's current value: a copy if it is a variable, which may be assigned later."""
        return (
            operand if _is_immutable(operand) else self.compute("copy", operand.dtype, (operand,))
        )

    def check(self, index: d.Operand, limit: d.Operand, site: d.Site) -> tuple[d.Check, ...]:
        """The check that `index < limit`, or an empty tuple if that always holds."""
        if self.intervals[index].high < self.intervals[limit].low:
            return ()
        check = self._reusable.get((index, limit))
        if not isinstance(check, d.Check):
            self.sites.append(site)
            check = d.Check(len(self.sites), index, limit)
            self.add(check)
            if _is_immutable(index):
                self._reusable[index, limit] = check
        return (check,)
