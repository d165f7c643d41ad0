"""Collects the steps of a descriptor as lowering makes them, and leaves out redundant ones.

A computation or a check is reused if an identical one stands earlier in the same block or in an
enclosing one (common subexpression elimination). A check that `Intervals` proves is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from ferrule._dtypes import DType
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import carrier
from ferrule.ir._intervals import Intervals
from ferrule.ir._nodes import Location
from ferrule.ir._tiles.shapes import ONE_BY_ONE, Shape, broadcast, check_broadcast

_Step = TypeVar("_Step", bound=d.Step)


def _is_immutable(*operands: d.Operand) -> bool:
    return not any(isinstance(x, d.Value) and x.mutable for x in operands)


def shape_of(operand: d.Operand) -> Shape | None:
    return operand.shape if isinstance(operand, d.Tile) else None


def _takes_tiles(step: d.Step) -> bool:
    if isinstance(step, d.Declare | d.Set):
        return isinstance(step.variable, d.Tile)
    return not step.op.startswith("simd_") if isinstance(step, d.Compute) else False


class Builder:
    def __init__(self) -> None:
        self.prologue: list[d.Step] = []
        self.sites: list[d.Site] = []
        self.formats: list[d.Format] = []
        self.location: Location | None = None  # of the statement that is being lowered
        self.locations: dict[d.Step, Location | None] = {}
        self.collectives: list[d.Step] = []  # the barriers and SIMD operations
        self.intervals = Intervals()
        self.value_count = 0
        self.has_tiles = False
        self._steps: list[d.Step] = []  # of the innermost open block
        self._inputs: dict[Hashable, d.Value] = {}
        # What the open blocks have computed and checked, oldest first, for `block` to pop.
        self._reusable: dict[Hashable, d.Value | d.Check] = {}

    @staticmethod
    def continuing(kernel: d.KernelDescriptor) -> Builder:
        """A builder for a pass that rewrites `kernel`."""
        builder = Builder()
        builder.prologue, builder.locations = list(kernel.prologue), dict(kernel.locations)
        builder.value_count = kernel.value_count
        return builder

    def value(self, dtype: DType, *, mutable: bool = False, name: str = "") -> d.Value:
        self.value_count += 1
        return d.Value(self.value_count - 1, dtype, mutable, name)

    def tile(self, element: DType, shape: Shape, *, mutable: bool = False) -> d.Tile:
        self.has_tiles = True
        number = self.value(element).id
        return d.Tile(number, carrier(element), mutable, shape=shape, element=element)

    def filled(self, operand: d.Operand, element: DType, shape: Shape) -> d.Tile:
        """`operand`, which carries an `element`, as a tile of exactly that type and shape."""
        if isinstance(operand, d.Tile) and (operand.element, operand.shape) == (element, shape):
            return operand
        check_broadcast(shape_of(operand), shape)
        tile = self.tile(element, shape)
        self.add(d.Compute(tile, "copy", (operand,)))
        return tile

    def like(self, old: d.Step, new: _Step) -> _Step:
        """Gives `new` the location of the step that it stands for, and returns it."""
        self.locations[new] = self.locations.get(old)
        return new

    def rebuilt(self, step: d.Step, rewrite: Callable[[d.Block], d.Block]) -> d.Step:
        """`step`, with each of its blocks rewritten."""
        if isinstance(step, d.Branch):
            then, otherwise = rewrite(step.then), rewrite(step.otherwise)
            return self.like(step, d.Branch(step.condition, then, otherwise))
        if isinstance(step, d.Repeat | d.Forever):
            return self.like(step, replace(step, body=rewrite(step.body)))
        return step

    def add(self, step: d.Step) -> None:
        if self.has_tiles and not _takes_tiles(step) and any(map(shape_of, d.inputs_of(step))):
            raise ProgramError(f"a tile stands where one number is needed; {ONE_BY_ONE}")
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
            shape = broadcast(map(shape_of, operands)) if self.has_tiles else None
            result = self.tile(dtype, shape) if shape else self.value(dtype)
            self.add(step := d.Compute(result, op, operands))
            self.intervals.derive(step)
            if _is_immutable(*operands):
                self._reusable[key] = result
        return result

    def snapshot(self, operand: d.Operand) -> d.Operand:
        """The operand's current value: a copy if it is a variable, which may be assigned later."""
        if _is_immutable(operand):
            return operand
        dtype = operand.element if isinstance(operand, d.Tile) else operand.dtype
        return self.compute("copy", dtype, (operand,))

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
