"""Decides, before any C is printed, what a kernel's threads tell the checker and what they keep.

A value is tainted if it comes from a read of something unwritten. That alone is no error: both
sides of a cheap conditional are evaluated, and a tile's padding may be loaded and then ignored. So
the taint follows the value through arithmetic, variables and local arrays, and is reported where
the value has an effect, which is called a use.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias, assert_never

from ferrule._compile.emit.debug.tables import DebugArray, DebugInfo, DebugSite, Kind, Space
from ferrule.ir import DeclareShape, Program, lower_for_emit
from ferrule.ir import _descriptor as d
from ferrule.ir._tiles.expansion import expand

Subject: TypeAlias = d.Value | d.Check  # what a C variable holds
Access: TypeAlias = d.Read | d.Write | d.Atomic


class Plan:
    def __init__(self, program: Program) -> None:
        # An unchecked program gets its bounds checks back, but not its other checks.
        self._is_checked = program.checked
        checked = program if program.checked else dataclasses.replace(program, checked=True)
        self.kernel = expand(lower_for_emit(checked))
        steps = list(d.walk(self.kernel.body))
        accesses = [step for step in steps if isinstance(step, Access)]
        self._guards = {check for access in accesses for check in access.place.checks}
        self._arrays = {array: position for position, array in enumerate(self.kernel.arrays)}
        self._sites: list[DebugSite] = []

        # Each of these four gives site numbers, which count from 1.
        self.accesses = {access: self._access_site(access) for access in accesses}
        self.pauses = {step: site for step in steps if (site := self._pause_site(step))}
        self.variable_reads: dict[tuple[d.Step, d.Value], int] = {}  # if it may be unwritten there
        self._find_variable_reads(self.kernel.body, frozenset())
        self.tainted = self._find_tainted(steps)  # the values that need a taint
        self.uses = {
            step: self._add_site(Kind.USE, step)
            for step in steps
            if not self.tainted.isdisjoint(self.used_by(step))
        }
        self.saved = _Lifetimes(self).saved

        shapes = {s.buffer: s.extents for s in program.entry if isinstance(s, DeclareShape)}
        written = {access.place.array for access in accesses if not isinstance(access, d.Read)}
        arrays = (_describe(a, a in written, shapes.get(a.name)) for a in self.kernel.arrays)
        saved_words = len(self.saved) + len(self.tainted.intersection(self.saved))
        self.info = DebugInfo(tuple(arrays), tuple(self._sites), saved_words)

    def keeps(self, check: d.Check) -> bool:
        return self._is_checked or check in self._guards

    def used_by(self, step: d.Step) -> tuple[d.Operand, ...]:
        """The operands that have an effect at this step, and so must not be tainted."""
        match step:
            case d.Check():
                return d.inputs_of(step) if self.keeps(step) else ()
            case d.Write(place) if place.array.space is d.Space.LOCAL:
                return (place.index,)
            case d.Read() | d.Write() | d.Atomic() | d.Print() | d.Branch() | d.Repeat():
                return d.inputs_of(step)
            case d.Compute() | d.Declare() | d.Set():
                return ()
            case d.Prefetch() | d.Forever() | d.Jump() | d.Sync() | d.TileStep():
                return ()
            case _:
                assert_never(step)

    def _add_site(self, kind: Kind, step: d.Step, **fields: Any) -> int:
        self._sites.append(DebugSite(kind, self.kernel.locations.get(step), **fields))
        return len(self._sites)

    def _access_site(self, step: Access) -> int:
        array = self._arrays[step.place.array]
        if isinstance(step, d.Read):
            return self._add_site(Kind.READ, step, array=array, width=len(step.results))
        if isinstance(step, d.Write):
            return self._add_site(Kind.WRITE, step, array=array, width=len(step.values))
        return self._add_site(Kind.ATOMIC, step, array=array)

    def _pause_site(self, step: d.Step) -> int | None:
        if isinstance(step, d.Sync):
            return self._add_site(Kind.BARRIER, step)
        if isinstance(step, d.Compute) and step.op.startswith("simd_"):
            return self._add_site(Kind[step.op.upper()], step, dtype=step.result.dtype)
        if isinstance(step, d.Forever) and _may_spin(step):
            return self._add_site(Kind.YIELD, step)
        return None

    def _find_variable_reads(self, block: d.Block, outside: Iterable[d.Value]) -> None:
        """`outside` has the variables that may be unwritten when the block starts."""
        unwritten = set(outside)
        for step in block:
            for x in dict.fromkeys(_operands(step)):
                if isinstance(x, d.Value) and x in unwritten:
                    site = self._add_site(Kind.VARIABLE, step, variable=x.name)
                    self.variable_reads[step, x] = site
            if isinstance(step, d.Declare) and step.unwritten:
                unwritten.add(step.variable)
            elif isinstance(step, d.Set):
                unwritten.discard(step.variable)
            for inner in d.blocks_of(step):
                self._find_variable_reads(inner, unwritten)

    def _find_tainted(self, steps: list[d.Step]) -> set[d.Value]:
        pending = [variable for _, variable in self.variable_reads]
        flows_into: dict[d.Operand, list[d.Value]] = defaultdict(list)
        for step in steps:
            match step:
                case d.Read(results, place) if place.array.space is not d.Space.GLOBAL:
                    pending += results
                case d.Compute(target) | d.Declare(target) | d.Set(target):
                    for operand in _operands(step):
                        flows_into[operand].append(target)
        tainted: set[d.Value] = set()
        while pending:
            if (value := pending.pop()) not in tainted:
                tainted.add(value)
                pending += flows_into[value]
        return tainted


def _operands(step: d.Step) -> tuple[d.Operand, ...]:
    """The operands whose values a step reads."""
    return (step.value,) if isinstance(step, d.Set) else d.inputs_of(step)


def _may_spin(loop: d.Forever) -> bool:
    """Whether the loop could be waiting for another thread's write."""
    reads = (s.place.array for s in d.walk(loop.body) if isinstance(s, d.Read | d.Atomic))
    shared = any(array.writable and array.space is not d.Space.LOCAL for array in reads)
    return shared and d.can_repeat(loop.body)


def _describe(array: d.Array, is_written: bool, shape: tuple[int, ...] | None) -> DebugArray:
    extents = shape or ((array.count,) if array.count else ())
    space, itemsize = Space[array.space.name], array.storage.itemsize
    return DebugArray(array.name, space, itemsize, is_written, array.id, array.word, extents)


class _Lifetimes:
    """Finds the values that may be needed after a pause, which returns from the C function.

    The steps are divided, in source order, into stretches that have no pause. A loop with a pause
    starts a stretch too, since its later iterations follow that pause. A value is saved if it is
    used outside the stretch that defines it.
    """

    def __init__(self, plan: Plan) -> None:
        self.saved: dict[Subject, None] = {}  # a set with a fixed order
        self._pauses = plan.pauses
        self._stretch = 0
        self._defined_in: dict[Subject, int] = {}
        self._block(plan.kernel.prologue + plan.kernel.body)

    def _block(self, block: d.Block) -> None:
        for step in block:
            self._use(d.inputs_of(step))
            if isinstance(step, Access):
                self._use((*step.place.checks, *step.place.subscripts))
            if isinstance(step, d.Repeat):
                self._defined_in[step.counter] = self._stretch
            inside = d.walk([step]) if isinstance(step, d.Repeat | d.Forever) else [step]
            if any(s in self._pauses for s in inside):
                self._stretch += 1
            for inner in d.blocks_of(step):
                self._block(inner)
            if isinstance(step, d.Repeat):
                self._use((step.counter, step.count))
            elif isinstance(step, d.Compute) and step.op == "simd_shuffle":
                self._use(step.operands[1:])  # the result takes the lane's taint after the pause
            for subject in (step,) if isinstance(step, d.Check) else d.results_of(step):
                self._defined_in.setdefault(subject, self._stretch)

    def _use(self, operands: Iterable[d.Operand | d.Check]) -> None:
        for x in operands:
            if isinstance(x, Subject) and self._defined_in[x] != self._stretch:
                self.saved[x] = None
