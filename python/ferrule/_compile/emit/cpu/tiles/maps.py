"""Prints a `Map` as a function that loops over vectors of its elements."""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import replace

from ferrule._compile.emit.cpu import names
from ferrule._compile.emit.cpu.functions import Function, Unit
from ferrule._compile.emit.cpu.lanes import Lanes
from ferrule._compile.emit.cpu.plan import Vectors
from ferrule._compile.emit.cpu.tiles.plan import storage
from ferrule._dtypes import bool_, u16
from ferrule.ir import _descriptor as d
from ferrule.ir._tiles import steps as t

# The functions that tiles.h computes for several vectors side by side.
_SIDE_BY_SIDE = {
    "exp": "fr_exponentials(y, x, {count}, false);",
    "exp2": "fr_exponentials(y, x, {count}, true);",
    "erf": "fr_error_functions(y, x, {count});",
}
_ROUNDINGS = {"float_to_half": "kFrF16", "float_to_bfloat": "kFrBf16"}
_MAX_SIDE_BY_SIDE = 4  # a map with more calls math.h's functions, which need not be inlined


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
        self._step, self._borrowed, self._unit = step, borrowed, unit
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
        found = [s for s in step.body if s.op in _SIDE_BY_SIDE and s.result in self._varying]
        self._side_by_side = found if len(found) <= _MAX_SIDE_BY_SIDE else []
        wanted = 1 if not self._side_by_side else 4 if len(found) == 1 else 2
        parts = math.gcd(wanted, max(step.shape[self._axis] // width, 1))
        self._vectors = vectors = Vectors(elements, parts * width, width)
        self._code = Function(frozenset())
        self._lanes = Lanes(vectors, self._code)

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
            stride = self._vectors.gang
            with code.braces(f"FR_LOOP for (i64 c = 0; c < {count}; c += {stride})"):
                self._elements(varying=True)
                for tile, x in step.writes:
                    self._store(tile, x)
        return code

    def _address(self, tile: d.Tile, part: int) -> str:
        return f"row{tile.id} + c + {part * self._vectors.width}"

    def _store(self, tile: d.Tile, x: d.Operand) -> None:
        rounding = next((s for s in self._step.body if s.result is x and s.op in _ROUNDINGS), None)
        for part in self._vectors.parts:
            address = self._address(tile, part)
            if rounding and storage(tile) is u16:
                wide = self._lanes.part(rounding.operands[0], part)
                self._code.line(f"fr_store_rounded({address}, {wide}, {_ROUNDINGS[rounding.op]});")
            else:
                kind = self._unit.instantiate("FR_MEMORY", storage(tile))
                self._code.line(f"fr_store_{kind}({address}, {self._lanes.part(x, part)});")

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
                self._load(value, tile)
            elif not varying and value not in self._varying:
                code.assign(lanes.operand(value), f"*row{tile.id}")
        for number in filter(None, (step.row, step.column)):
            if varying and number is self._along:
                lanes.define(number, lambda part: f"FR_COUNT(i32, c, {part})")
            elif not varying and number is not self._along:
                code.assign(lanes.operand(number), "r")
        for compute in step.body:
            if varying and compute in self._side_by_side:
                self._compute_side_by_side(compute)
            elif (compute.result in self._varying) == varying:
                lanes.compute(compute)

    def _load(self, value: d.Value, tile: d.Tile) -> None:
        kind = self._unit.instantiate("FR_MEMORY", storage(tile))
        self._lanes.define(value, lambda part: f"fr_load_{kind}({self._address(tile, part)})")

    def _compute_side_by_side(self, compute: d.Compute) -> None:
        count, given = len(self._vectors.parts), self._lanes.all_parts(compute.operands[0])
        with self._code.braces():
            self._code.line(f"vf32 y[{count}], x[] = {{{given}}};")
            self._code.line(_SIDE_BY_SIDE[compute.op].format(count=count))
            self._lanes.define(compute.result, lambda part: f"y[{part}]")
