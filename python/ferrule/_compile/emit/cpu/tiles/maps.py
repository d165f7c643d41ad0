"""Prints a `Map` as a function that loops over vectors of its elements."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from ferrule._compile.emit.cpu import names
from ferrule._compile.emit.cpu.functions import Function, Unit
from ferrule._compile.emit.cpu.lanes import Lanes
from ferrule._compile.emit.cpu.plan import Vectors
from ferrule._compile.emit.cpu.tiles.plan import storage
from ferrule._dtypes import bool_
from ferrule.ir import _descriptor as d
from ferrule.ir._tiles import steps as t


def inputs(step: t.Map) -> list[d.Value]:
    """The function's parameters: the tiles, and the scalars from outside."""
    operands = dict.fromkeys((*step.written, *step.operands))
    return [x for x in operands if isinstance(x, d.Value)]


def parameter(x: d.Value) -> names.Variable:
    return names.Variable(f"tile{x.id}", "void*") if isinstance(x, d.Tile) else names.scalar(x)


class MapPrinter:
    """The lanes run along a row, or down the rows of a single column."""

    def __init__(
        self, step: t.Map, kernel: d.KernelDescriptor, width: int, borrowed: Set[d.Tile], unit: Unit
    ) -> None:
        self._step, self._borrowed, self._unit, self._width = step, borrowed, unit, width
        self._axis = 1 if step.shape[1] > 1 else 0  # along which the lanes run
        self._along = (step.row, step.column)[self._axis] if step.shape != (1, 1) else None
        self._varying: set[d.Operand | None] = {self._along}
        self._varying.update(value for value, tile in step.reads if tile.shape[self._axis] > 1)
        for compute in step.body:
            if not self._varying.isdisjoint(compute.operands):
                self._varying.add(compute.result)

        own = step.row, step.column, *(v for v, _ in step.reads), *(s.result for s in step.body)
        uniformities = {
            x: d.Uniformity.VARYING if x in self._varying else d.Uniformity.GROUP
            for x in (*own, *inputs(step))
            if x and not isinstance(x, d.Tile)
        }
        elements = replace(kernel, prologue=(), body=step.body, uniformities=uniformities)
        self._code = Function(frozenset())
        self._lanes = Lanes(Vectors(elements, width, width), self._code)

    def function(self) -> Function:
        """The body. Its locals include the parameters that it uses."""
        step, code = self._step, self._code
        rows, count = step.shape if self._axis else step.shape[::-1]
        with code.braces(f"FR_LOOP for (int r = 0; r < {rows}; ++r)"):
            for tile in dict.fromkeys((*step.read, *step.written)):
                self._find_row(tile)
            self._elements(varying=False)
            if count == 1:
                for tile, x in step.writes:
                    sign = "-" if x.dtype is bool_ else ""
                    code.assign(f"*row{tile.id}", f"{sign}{self._lanes.operand(x)}")
                return code
            with code.braces(f"FR_LOOP for (i64 c = 0; c < {count}; c += FR_V)"):
                self._elements(varying=True)
                for tile, x in step.writes:
                    kind = self._unit.instantiate("FR_MEMORY", storage(tile))
                    code.line(f"fr_store_{kind}(row{tile.id} + c, {self._lanes.part(x, 0)});")
        return code

    def _find_row(self, tile: d.Tile) -> None:
        kind, (rows, columns) = storage(tile), tile.shape
        row, borrowed = "r" if self._axis and rows > 1 else "0", int(tile in self._borrowed)
        at = f"fr_tile_row({parameter(tile).name}, {borrowed}, {row}, {columns * kind.itemsize})"
        self._code.line(f"{kind}* const row{tile.id} = ({kind}*){at};")

    def _elements(self, *, varying: bool) -> None:
        """Gives a value to all that varies along the lanes, or to all that does not."""
        step, code, lanes = self._step, self._code, self._lanes
        for value, tile in step.reads:
            if varying and value in self._varying:
                kind = self._unit.instantiate("FR_MEMORY", storage(tile))
                code.assign(lanes.part(value, 0), f"fr_load_{kind}(row{tile.id} + c)")
            elif not varying and value not in self._varying:
                code.assign(lanes.operand(value), f"*row{tile.id}")
        for number in filter(None, (step.row, step.column)):
            if varying and number is self._along:
                code.assign(lanes.part(number, 0), "FR_COUNT(i32, c, 0)")
            elif not varying and number is not self._along:
                code.assign(lanes.operand(number), "r")
        for compute in step.body:
            if (compute.result in self._varying) == varying:
                lanes.compute(compute)
