"""The decisions that one attempt at translating a kernel passes to the next.

Translation goes from top to bottom, but two things cannot be known in that order:

- A variable's type. After `total = 0`, a later loop may add floats to `total`.
- Whether a short loop must be expanded, that is, translated once for each value of its counter.
  `fr.global_id(axis)` is valid only if `axis` is a constant.

The first attempt gives each variable the type of its first value and expands no loop, which is
right for most kernels. An attempt that finds otherwise updates the `Plan`, and translation starts
again. An error inside a short loop also causes a retry with the loop expanded, so the decision
depends on what the body does, and not on how the body is spelled.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ferrule._dtypes import DType

# The most iterations of a loop nest that are expanded so that arithmetic on constants which the
# counters choose, as in `T[j + 1] - T[j]`, stays Python's own. See `Body.keep_exact`.
MAX_EXACT_ITERATIONS = 1024


class Requirement(NamedTuple):
    """What a variable must be, in order to take every value that a branch or loop assigns to it."""

    dtype: DType | None  # None if it starts as None, and is then assigned something not a number
    optional: bool = False  # whether the variable may be None at run time
    shape: tuple[int, int] | None = None  # if the variable is a tile


@dataclass(eq=False, repr=False)
class Plan:
    """One plan serves every attempt at a kernel.

    A short loop is one that could be expanded: it has a few iterations, constant bounds, and no
    `break` or `continue`. Loops and variables are identified by keys that last across attempts.
    """

    requirements: dict[Hashable, Requirement] = field(default_factory=dict)  # by variable
    expanded: set[Hashable] = field(default_factory=set)  # the loops that this attempt expands
    always_expanded: set[Hashable] = field(default_factory=set)  # those that `expand` asked for
    outdated: bool = False  # whether this attempt has changed the plan, and so must be repeated

    # Where the current attempt is.
    open_loops: list[Hashable] = field(default_factory=list)  # the short ones, outermost first
    counters: list[int] = field(default_factory=list)  # their counters' values, if expanded
    trip_counts: dict[Hashable, int] = field(default_factory=dict)  # of each short loop so far

    # If true, types follow run-time control flow by three rules:
    # - An integer variable keeps its wider type in an expanded loop or a folded `if`, and after the
    #   run-time branch or loop that first assigned it. `Variables.assign` has the exceptions.
    # - In a short loop that is not expanded, a float variable stays a float when it is assigned an
    #   integer. If false, that assignment makes the loop expand.
    # - A constant branch that tests a local variable widens an integer or a bool to 64 bits if its
    #   skipped side would. The skipped side changes no other type.
    # `revise` turns this off as a last resort, if a rule changed a type and translation fails.
    runtime_typing: bool = True
    used_runtime_typing: bool = False  # whether one of those rules has changed any value's type

    def require(self, variable: Hashable, requirement: Requirement) -> None:
        self.requirements[variable] = requirement
        self.outdated = True

    def expand(self, loops: frozenset[Hashable]) -> None:
        """Makes later attempts expand `loops`, if all are still open and the nest stays small."""
        nest = (loops | self.always_expanded | self.expanded).intersection(self.open_loops)
        iterations = math.prod(self.trip_counts[loop] for loop in nest)
        if loops <= nest and iterations <= MAX_EXACT_ITERATIONS:
            self.outdated |= not loops <= self.always_expanded
            self.always_expanded |= loops

    def can_expand(self) -> bool:
        """Whether an error at this point would cause a retry with another loop expanded."""
        return any(loop not in self.expanded for loop in self.open_loops)

    def revise(self) -> bool:
        """Prepares the next attempt, after an outdated or failed one. False if none is left."""
        loops_at_error = self.open_loops
        self.open_loops, self.counters = [], []
        self.expanded |= self.always_expanded
        if self.outdated:
            self.outdated = False
            return True
        self.requirements.clear()
        if self._expand_next_subset(loops_at_error):
            return True
        if self.runtime_typing and self.used_runtime_typing:
            self.runtime_typing = False
            return True
        return False

    def _expand_next_subset(self, nest: list[Hashable]) -> bool:
        """Expands the innermost loop that is not expanded, and stops expanding those inside it.

        Repeated calls try each subset of the nest, as a binary counter would. So an inner loop
        does not stay expanded when only an outer one had to be. False if all are expanded.
        """
        for depth, loop in reversed(list(enumerate(nest))):
            if loop not in self.expanded:
                self.expanded.add(loop)
                self.expanded -= set(nest[depth + 1 :]) - self.always_expanded
                return True
        return False
