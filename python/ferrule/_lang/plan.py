"""What one attempt at translating a kernel learns for the next.

A variable's type can depend on an assignment further down, and a few loops have a meaning only
when their counter is a constant. The first attempt assumes neither, which is right for most
kernels. Where it is wrong, the plan is corrected and translation starts again.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ferrule._dtypes import DType

MAX_EXACT_STEPS = 1024  # of a nest of loops that is expanded only to keep constants exact


class Form(NamedTuple):
    """What a variable needs to hold every value that a branch or loop gives it."""

    dtype: DType | None  # None: it starts as None, and then holds something other than a number
    optional: bool = False  # it may be None


@dataclass(eq=False, repr=False)
class Plan:
    """It lasts for all the attempts at one kernel."""

    forms: dict[Hashable, Form] = field(default_factory=dict)
    outdated: bool = False  # `forms` or `exact` changed during this attempt
    expanded: set[Hashable] = field(default_factory=set)  # loops translated once for each step
    exact: set[Hashable] = field(default_factory=set)  # loops that every later attempt expands
    lengths: dict[Hashable, int] = field(default_factory=dict)  # each expandable loop's steps
    open_loops: list[Hashable] = field(default_factory=list)  # the expandable ones, outermost first
    steps: list[int] = field(default_factory=list)  # of the open loops that are expanded
    # A constant branch or a short loop converts what it assigns, as any branch or loop does.
    keeps_types: bool = True
    kept_a_type: bool = False

    def require(self, variable: Hashable, form: Form) -> None:
        self.forms[variable], self.outdated = form, True

    def expand(self, loops: frozenset[Hashable]) -> None:
        """Has the next attempt expand `loops`, unless one has ended or the nest gets too large."""
        nest = (loops | self.exact | self.expanded).intersection(self.open_loops)
        if loops <= nest and math.prod(self.lengths[loop] for loop in nest) <= MAX_EXACT_STEPS:
            self.outdated |= not loops <= self.exact
            self.exact |= loops

    def can_expand(self) -> bool:
        return any(loop not in self.expanded for loop in self.open_loops)

    def revise(self) -> bool:
        """Prepares the attempt after one that failed. False if nothing is left to try."""
        loops, self.open_loops, self.steps = self.open_loops, [], []
        self.expanded |= self.exact
        if self.outdated:
            self.outdated = False
            return True
        self.forms.clear()
        # As a binary counter counts, so that no loop is expanded only for being inside another.
        for depth, loop in reversed(list(enumerate(loops))):
            if loop not in self.expanded:
                self.expanded = (self.expanded | {loop}).difference(loops[depth + 1 :]) | self.exact
                return True
        if self.keeps_types and self.kept_a_type:
            self.keeps_types = False
            return True
        return False
