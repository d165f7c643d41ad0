"""Turns lowered elementwise work on tiles into `Map` steps.

Lowering leaves a `Compute`, `Declare` or `Set` for each operation on tiles. Three passes follow:

1. Steps whose results nothing uses are dropped.
2. Copies to and from variables are removed where that is safe, so that `sums = dot(a, b, sums)`
   works in place.
3. Each run of operations on one shape becomes a map. Only the results that are used outside the map
   remain tiles.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import field, fields, replace

from ferrule.ir import _descriptor as d
from ferrule.ir._builder import Builder
from ferrule.ir._frozen import internal
from ferrule.ir._tiles import steps as t
from ferrule.ir._tiles.shapes import Shape


def fuse(body: d.Block, builder: Builder) -> d.Block:
    """`builder` made the steps. It numbers the new values, and keeps the new steps' locations."""
    return _Fusion(body, builder).block(body)


def _read(step: d.Step) -> list[d.Tile]:
    if isinstance(step, d.TileStep):
        return list(step.read)
    operands = (step.value,) if isinstance(step, d.Set) else d.inputs_of(step)
    return [x for x in operands if isinstance(x, d.Tile)]


def _written(step: d.Step) -> tuple[d.Tile, ...]:
    if isinstance(step, d.TileStep):
        return step.written
    match step:
        case d.Compute(d.Tile() as tile) | d.Declare(d.Tile() as tile) | d.Set(d.Tile() as tile):
            return (tile,)
    return ()


def _copied(step: d.Step) -> tuple[d.Tile, d.Tile] | None:
    """The target and the source, if the step copies a tile without broadcasting or converting."""
    match step:
        case d.Compute(d.Tile() as target, "copy", (d.Tile() as source,)):
            if (target.shape, target.element) == (source.shape, source.element):
                return target, source
    return None


@internal
class _Run:
    """Operations on one shape that will be one map."""

    shape: Shape
    steps: list[d.Compute] = field(default_factory=list)
    read: Counter[d.Tile] = field(default_factory=Counter)
    written: set[d.Tile] = field(default_factory=set)

    def must_precede(self, step: d.Compute) -> bool:
        overwrites = step.result in self.read or step.result in self.written
        return overwrites or not self.written.isdisjoint(step.operands)


class _Fusion:
    def __init__(self, body: d.Block, builder: Builder) -> None:
        self._builder = builder
        self._uses: Counter[d.Tile] = Counter()
        self._dead: set[d.Step] = set()
        self._aliases: dict[d.Tile, d.Tile] = {}  # for each removed copy of a variable
        steps = list(d.walk(body))
        self._uses.update(tile for step in steps for tile in _read(step))
        for step in reversed(steps):
            if (written := _written(step)) and not self._uses[written[0]]:
                self._dead.add(step)
                self._uses.subtract(_read(step))

    def block(self, block: d.Block) -> d.Block:
        steps = [self._as_compute(step) for step in block if step not in self._dead]
        steps = self._written_in_place(self._without_snapshots(steps))
        fused: list[d.Step] = []
        runs: list[_Run] = []
        for step in steps:
            if isinstance(step, d.Compute) and isinstance(step.result, d.Tile):
                _join(runs, step, step.result)
                continue
            # No map assigns a scalar, so scalar arithmetic may go before the open runs.
            if not isinstance(step, d.Compute):
                fused += map(self._map, runs)
                runs.clear()
            fused.append(self._builder.rebuilt(step, self.block))
        return (*fused, *map(self._map, runs))

    def _as_compute(self, step: d.Step) -> d.Step:
        """From here on, an assignment to a tile is a copy whose result is mutable."""
        if isinstance(step, d.Declare | d.Set) and isinstance(step.variable, d.Tile):
            return self._builder.like(step, d.Compute(step.variable, "copy", (step.value,)))
        return step

    def _without_snapshots(self, steps: list[d.Step]) -> list[d.Step]:
        """Reads a variable in place of its copy, if the variable outlasts the copy's uses."""
        kept = []
        for position, step in enumerate(steps):
            step = self._renamed(step)
            copy = _copied(step)
            if copy and not copy[0].mutable and self._outlasts(*copy, steps[position + 1 :]):
                self._aliases[copy[0]] = copy[1]
                self._uses[copy[1]] += self._uses[copy[0]] - 1
            else:
                kept.append(step)
        return kept

    def _outlasts(self, copy: d.Tile, variable: d.Tile, later: list[d.Step]) -> bool:
        remaining = self._uses[copy]
        for step in later:
            inside = [s for s in d.walk([step]) if s not in self._dead]
            remaining -= sum(_read(s).count(copy) for s in inside)
            if any(variable in _written(s) for s in inside):
                return not remaining and not d.blocks_of(step)
            if not remaining:
                break
        return True

    def _renamed(self, step: d.Step) -> d.Step:
        if self._aliases.keys().isdisjoint(_read(step)):
            return step

        def rename(part: object) -> object:
            if isinstance(part, tuple):
                return tuple(map(rename, part))
            if isinstance(part, t.Window) and isinstance(part.top, d.Tile):
                return replace(part, top=self._aliases.get(part.top, part.top))
            return self._aliases.get(part, part) if isinstance(part, d.Tile) else part

        parts = (rename(getattr(step, part.name)) for part in fields(step))
        return self._builder.like(step, type(step)(*parts))  # type: ignore[arg-type]

    def _written_in_place(self, steps: list[d.Step]) -> list[d.Step]:
        """Makes a step write a variable itself, if the next thing done to either is to copy."""
        kept: list[d.Step] = []
        for step in steps:
            copy = _copied(step)
            if not (copy and copy[0].mutable and self._redirect(kept, *copy)):
                kept.append(step)
        return kept

    def _redirect(self, earlier: list[d.Step], variable: d.Tile, value: d.Tile) -> bool:
        if value.mutable or self._uses[value] != 1:
            return False
        for position in reversed(range(len(earlier))):
            step = earlier[position]
            if isinstance(step, t.Defining) and step.result is value:
                operands = (step.a, step.b) if isinstance(step, t.Dot) else step.read
                if variable in operands:
                    return False
                earlier[position] = self._builder.like(step, replace(step, result=variable))
                return True
            if d.blocks_of(step) or variable in (*_read(step), *_written(step)):
                return False
        return False

    def _map(self, run: _Run) -> t.Map:
        new = self._builder.value
        elements: dict[d.Operand, d.Operand] = {}  # each tile's latest element
        reads, body = [], []
        numbers: dict[str, d.Value] = {}

        def element(operand: d.Operand) -> d.Operand:
            if isinstance(operand, d.Tile) and operand not in elements:
                elements[operand] = value = new(operand.dtype, name=operand.name)
                reads.append((value, operand))
            return elements.get(operand, operand)

        for step in run.steps:
            operands, result = tuple(map(element, step.operands)), step.result
            if step.op == "copy":
                elements[result] = operands[0]
            elif step.op in ("tile_row", "tile_column"):
                elements[result] = numbers.setdefault(step.op, new(result.dtype))
            else:
                elements[result] = value = new(result.dtype, name=result.name)
                body.append(d.Compute(value, step.op, operands))
        writes = tuple(
            (tile, elements[tile])
            for tile in sorted(run.written, key=lambda tile: tile.id)
            if tile.mutable or self._uses[tile] > run.read[tile]
        )
        row, column = numbers.get("tile_row"), numbers.get("tile_column")
        fused = t.Map(run.shape, tuple(reads), row, column, tuple(body), writes)
        return self._builder.like(run.steps[0], fused)


def _join(runs: list[_Run], step: d.Compute, result: d.Tile) -> None:
    """Adds a step to the first run of its shape that it may follow, or else to a new run."""
    last = max((i for i, run in enumerate(runs) if run.must_precede(step)), default=-1)
    run = next((run for run in runs[max(last, 0) :] if run.shape == result.shape), None)
    if run is None:
        runs.insert(last + 1, run := _Run(result.shape))
    run.steps.append(step)
    run.read.update(_read(step))
    run.written.add(result)
