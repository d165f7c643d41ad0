"""Orders each load and store of a tile with the workgroup's other accesses of the same array.

Which thread moves which element is the emitter's choice, so an author could not know where a
barrier is needed. This pass adds one wherever two such accesses, one of them a write, may follow
each other.

A checked `while` loop of tile steps gets one too. The CPU's threads take turns only at barriers, so
without one the first thread could loop for ever, and never learn of another's fault.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ferrule.ir import _descriptor as d
from ferrule.ir._builder import Builder
from ferrule.ir._tiles import steps as t


class _Access(NamedTuple):
    step: d.Step
    writes: bool
    loop: d.Step | None  # the outermost loop around the step


def with_barriers(body: d.Block, builder: Builder, *, checked: bool) -> d.Block:
    by_array: dict[d.Array, list[_Access]] = defaultdict(list)
    for array, access in _accesses(body, None):
        by_array[array].append(access)
    before: set[d.Step] = set()
    after: set[d.Step] = set()
    for accesses in by_array.values():
        for position, access in enumerate(accesses):
            if not isinstance(access.step, d.TileStep):
                continue
            for other_position, other in enumerate(accesses):
                if not (access.writes or other.writes):
                    continue
                repeats = access.loop is not None and other.loop is access.loop
                if repeats or other_position < position:
                    before.add(access.step)
                # A later tile step has a barrier before itself.
                if (repeats or other_position > position) and not t.windows_of(other.step):
                    after.add(access.step)
    for loop in d.walk(body) if checked else ():
        if isinstance(loop, d.Forever) and loop.ends_on_fault and _has_tile_step(loop):
            before.add(loop.body[0])

    def ordered(block: d.Block) -> d.Block:
        steps: list[d.Step] = []
        for step in block:
            own = [builder.rebuilt(step, ordered)]
            if step in before:
                own.insert(0, builder.like(step, d.Sync()))
            if step in after:
                own.append(builder.like(step, d.Sync()))
            for one in own:
                if not (isinstance(one, d.Sync) and steps and isinstance(steps[-1], d.Sync)):
                    steps.append(one)
        return tuple(steps)

    return ordered(body)


def _has_tile_step(loop: d.Forever) -> bool:
    return any(isinstance(step, d.TileStep) for step in d.walk(loop.body))


def _accesses(block: d.Block, loop: d.Step | None) -> Iterator[tuple[d.Array, _Access]]:
    for step in block:
        if isinstance(step, d.Read | d.Write | d.Atomic):
            yield step.place.array, _Access(step, not isinstance(step, d.Read), loop)
        for window in t.windows_of(step):
            yield window.array, _Access(step, isinstance(step, t.Store), loop)
        for inner in d.blocks_of(step):
            yield from _accesses(inner, loop or (None if isinstance(step, d.Branch) else step))
