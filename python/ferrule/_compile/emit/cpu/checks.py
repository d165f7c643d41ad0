"""Bounds checks and assertions, and the proofs that let the unmasked copy leave checks out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule._compile.emit.cpu import names
from ferrule._compile.emit.cpu.functions import Function
from ferrule._compile.emit.cpu.lanes import Lanes
from ferrule._compile.emit.cpu.plan import Plan
from ferrule._compile.emit.hoisting import Hoisted, hoist
from ferrule.ir import _descriptor as d


class Proof(NamedTuple):
    """While `flag` is true, the `checks` pass in every lane and every iteration of their loop."""

    flag: names.Variable
    checks: frozenset[d.Check]


class Checks:
    def __init__(self, plan: Plan, code: Function) -> None:
        self._kernel, self._values = plan.kernel, plan.values
        self._code, self._lanes = code, Lanes(plan, code)

    def all_pass(self, check: d.Check) -> str:
        """Whether every lane, active or not, passes."""
        if self._values.is_varying(check.index):
            return f"{self._lanes.mask_below(check.index, check.limit)} == FR_ALL"
        return f"{self._lanes.operand(check.index)} < {self._limit_for_lane_0(check)}"

    def check_active(self, check: d.Check) -> None:
        """Sets the check's `ok` mask. Reports the first active lane that fails, if there is one."""
        code, ok = self._code, self._code.ref(names.ok(check))
        failed = f"{code.ref(names.ACTIVE)} & ~{ok}"
        if self._values.is_varying(check.index):
            code.assign(ok, self._lanes.mask_below(check.index, check.limit))
            any_failed = failed
        else:
            code.assign(ok, "FR_ALL")
            any_failed = f"!({self.all_pass(check)})"
        with code.braces(f"if (FR_RARELY({any_failed}))"):
            code.line(self._report(check, culprit=f"fr_first_lane({failed})"))
            code.line(f"{code.ref(names.FAULTED)} |= {failed};")

    def _report(self, check: d.Check, culprit: str) -> str:
        """Reports a failure in the lane `culprit`. Sets `ok` first, unless the index is varying."""
        lanes, index, ok = self._lanes, check.index, self._code.ref(names.ok(check))
        site, limit = f"fr_report, fr_block, {check.site}", lanes.operand(check.limit)
        if self._values.is_contiguous(index):
            args = f"{site}, {lanes.operand(index)}, {limit}, {self._code.ref(names.ACTIVE)}"
            return f"{ok} = fr_check_lanes_{index.dtype.name}({args});"
        none_pass = "" if self._values.is_varying(index) else f"{ok} = 0, "
        if self._kernel.sites[check.site - 1].kind is d.SiteKind.ASSERTION:
            return f"{none_pass}fr_assertion_failed({site}, {self._thread(culprit)});"
        return f"{none_pass}fr_fault({site}, {lanes.lane(index, culprit)}, {limit});"

    def _thread(self, lane: str) -> str:
        """A lane's thread, as the last four arguments of `fr_assertion_failed`."""
        x, y, z = map(self._code.ref, names.ORIGIN)
        if self._kernel.cooperative:
            return f"{x}, {y}, {z}, {self._code.ref(names.FIRST_THREAD)} + {lane}"
        return f"{x} + {lane}, {y}, {z}, 0"

    def hoist(self, body: d.Block, counters: Sequence[d.Value]) -> Hoisted:
        """A proof looks only at lane 0, so no check that depends on a varying value is hoisted."""
        return hoist(body, counters, unknown=self._values.is_varying)

    def prove(
        self,
        flag: names.Variable,
        hoisted: Hoisted,
        counter: names.Variable,
        first: str,
        second: str,
        trips: str,
    ) -> Proof:
        """Sets `flag` to whether the hoisted checks pass in a loop's first `trips` iterations.

        `first` and `second` are the counter's values in the first two iterations. The indices of
        those two give each index's start and stride. The counter is left at `first`.
        """
        code, lanes = self._code, self._lanes

        def compute_indices(counter_value: str) -> None:
            code.assign(code.ref(counter), counter_value)
            for step in hoisted.steps:
                lanes.compute(step)

        def stays_below(check: d.Check) -> str:
            indices = f"{lanes.operand(check.index)}, {code.ref(names.second(check))}"
            limit = self._limit_for_lane_0(check)
            return f"fr_stays_below_{check.index.dtype}({indices}, {trips}, {limit})"

        compute_indices(second)
        for check in hoisted.checks:
            code.assign(code.ref(names.second(check)), lanes.operand(check.index))
        compute_indices(first)
        code.assign(code.ref(flag), " & ".join(map(stays_below, hoisted.checks)))
        return Proof(flag, frozenset(hoisted.checks))

    def _limit_for_lane_0(self, check: d.Check) -> str:
        """Every lane passes if lane 0's index is below this. The index must not be varying."""
        limit = self._lanes.operand(check.limit)
        if self._values.is_contiguous(check.index):
            return f"fr_room_{check.limit.dtype}({limit})"
        return limit
