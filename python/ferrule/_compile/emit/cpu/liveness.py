"""Liveness: which values are live across a barrier, and which variables a loop carries."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, field

from ferrule.ir import _descriptor as d

_Held = d.Value | d.Check  # a check stands for its mask of the lanes that passed


@dataclass
class _Loop:
    start: int
    # The values that are defined before the loop and used inside, so every iteration needs them.
    carried: list[_Held] = field(default_factory=list)


def live_at_barriers(body: d.Block) -> dict[d.Sync, list[_Held]]:
    """A value is live from its definition to its last use.

    If a use is in a loop and the definition is not, the value is live to the end of that loop.
    """
    clock = itertools.count()
    born: dict[_Held, int] = {}
    last: dict[_Held, int] = {}
    loops: list[_Loop] = []
    barriers: list[tuple[int, d.Sync]] = []

    def use(held: object, now: int) -> None:
        # Constants are left out, and so is the prologue, which a gang computes again on resuming.
        if isinstance(held, _Held) and held in born:
            last[held] = now
            if outermost := next((loop for loop in loops if loop.start >= born[held]), None):
                outermost.carried.append(held)

    def visit(block: d.Block) -> None:
        for step in block:
            now = next(clock)
            born.update(
                dict.fromkeys([step] if isinstance(step, d.Check) else d.results_of(step), now)
            )
            is_loop = isinstance(step, d.Repeat | d.Forever)
            if is_loop:
                loops.append(_Loop(now, list(d.results_of(step))))
            checks = step.place.checks if isinstance(step, d.Read | d.Write | d.Atomic) else ()
            for held in *d.inputs_of(step), *checks:
                use(held, now)
            if isinstance(step, d.Sync):
                barriers.append((now, step))
            for inner in d.blocks_of(step):
                visit(inner)
            if is_loop:
                last.update(dict.fromkeys(loops.pop().carried, next(clock)))

    visit(body)
    live: dict[d.Sync, list[_Held]] = {barrier: [] for _, barrier in barriers}
    times = [time for time, _ in barriers]
    for held, end in last.items():
        for _, barrier in barriers[bisect.bisect(times, born[held]) : bisect.bisect(times, end)]:
            live[barrier].append(held)
    return live


def carried_by(loop: d.Repeat | d.Forever) -> list[d.Value]:
    """The loop-carried variables: declared before the loop, whose body reads and then sets each."""
    read: set[d.Operand] = set()
    own: set[d.Value] = set()  # declared in the loop, or assigned before any read
    carried: dict[d.Value, None] = {}
    for step in d.walk(loop.body):
        if isinstance(step, d.Set):
            read.add(step.value)
            if step.variable not in read:
                own.add(step.variable)
            elif step.variable not in own:
                carried[step.variable] = None
        else:
            read.update(d.inputs_of(step))
            own.update(d.results_of(step))
    return list(carried)
