"""Prints each tile step as a call of a function, which steps of the same kind and shape share.

Apart from a map's, such a function only gives constants to one in kernels/cpu.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ferrule._compile.emit.cpu import names
from ferrule._compile.emit.cpu.functions import Function, Unit
from ferrule._compile.emit.cpu.lanes import Lanes
from ferrule._compile.emit.cpu.plan import Plan
from ferrule._compile.emit.cpu.tiles import maps
from ferrule._compile.emit.cpu.tiles.plan import Fetch, storage
from ferrule._compile.emit.cpu.tiles.steps import Engine, Multiply, Pack, Packing
from ferrule._compile.emit.writer import Writer
from ferrule._dtypes import DType, QuantDType, bf16, f16, f32, i8
from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const, Op
from ferrule.ir._tiles import steps as t

_TYPES: dict[DType, str] = {f32: "kFrF32", f16: "kFrF16", bf16: "kFrBf16", i8: "kFrI8"}
_FORMATS = {QuantDType.INT8: "kFrInt8", QuantDType.INT4: "kFrInt4", QuantDType.FP8_E8M0: "kFrFp8"}
_SHORT = 4  # kFrShort
_REDUCTIONS = {Op.ADD: "sum", Op.MAX: "max", Op.MIN: "min"}


def _per_word(packing: Packing) -> str:
    if packing.engine is not Engine.VECTORS:
        return str(4 // packing.element.itemsize)
    return "kFrI8PerWord" if packing.element is i8 else "1"


def _packing(packing: Packing) -> str:
    per_word = _per_word(packing)
    is_padded = packing.engine is Engine.AMX
    words = packing.most_words if is_padded else f"{packing.depth} / {per_word}"
    return f"(FrPacking){{{_TYPES[packing.element]}, {per_word}, {words}, {packing.wide}}}"


def _pads_with_zeros(fetch: Fetch | None) -> bool:
    if isinstance(fetch, t.Load):
        return isinstance(fetch.fill, Const) and fetch.fill.bits == 0
    return fetch is not None


class TileCalls:
    def __init__(self, plan: Plan, unit: Unit, code: Function) -> None:
        assert plan.tiles
        self._plan, self._tiles, self._unit, self._code = plan, plan.tiles, unit, code
        self._lanes = Lanes(plan, code)

    def print(self, step: d.TileStep) -> None:
        """The first gang does the whole step. Barriers order that with the others' accesses."""
        guard = f"if (!{self._code.ref(names.FIRST_THREAD)}) " if self._plan.gangs > 1 else ""
        self._code.line(f"{guard}{self._step(step)};")

    def _step(self, step: d.TileStep) -> str:
        match step:
            case t.Map():
                return self._map(step)
            case t.Load():
                return self._load(step)
            case t.Dequantize(result):
                constants = *result.shape, _FORMATS[step.format], _TYPES[result.element]
                return self._dequantize("dequantize", step, result, *constants)
            case t.Store(window, source):
                args = self._window(window) | self._source(source)
                return self._call("store_tile", args, *self._layout(source))
            case t.Transpose(result, source):
                args = self._result(result) | self._source(source)
                return self._call("transpose_tile", args, *self._layout(source))
            case t.Reduce(result, op, source):
                name, kind = _REDUCTIONS[op], source.dtype
                form = "EXTREME" if kind is f32 and op is not Op.ADD else "REDUCTION"
                self._unit.macros[f"FR_ROW_{form}({name}, {kind})"] = None
                args = self._result(result) | self._source(source)
                return self._call(f"reduce_{name}_{kind}", args, *self._layout(source)[:3])
            case Pack():
                return self._pack(step)
            case Multiply():
                return self._multiply(step)
        raise AssertionError(f"the plan has replaced every {type(step).__name__}")

    # Functions. Arguments are given by their parameters' declarations.

    def _define(self, name: str, parameters: Collection[str], body: list[str]) -> str:
        functions = self._unit.tile_functions
        text = "\n".join([f"({', '.join(parameters)}) {{", *body, "}"])
        return functions.setdefault(text, f"fr_{name}_{len(functions)}")

    def _wrapper(self, name: str, parameters: Collection[str], *constants: object) -> str:
        passed = *(declaration.split()[-1] for declaration in parameters), *map(str, constants)
        return self._define(name, parameters, [f"  fr_{name}({', '.join(passed)});"])

    def _call(self, name: str, args: Mapping[str, str], *constants: object) -> str:
        return f"{self._wrapper(name, args, *constants)}({', '.join(args.values())})"

    # Arguments

    def _address(self, owner: object) -> str:
        return f"(void*)({self._code.ref(names.TILES)} + {self._tiles.offsets[owner]})"

    def _result(self, tile: d.Tile) -> dict[str, str]:
        return {"void* out": self._address(tile)}

    def _source(self, tile: d.Tile) -> dict[str, str]:
        return {"const void* tile": self._address(tile)}

    def _is_borrowed(self, tile: d.Tile) -> str:
        return "true" if tile in self._tiles.borrowed else "false"

    def _layout(self, tile: d.Tile) -> tuple[object, ...]:
        return self._is_borrowed(tile), *tile.shape, storage(tile).itemsize

    def _loaded(self, fetch: Fetch) -> str:
        return f"(FrLoaded*){self._address((fetch, 'loaded'))}"

    def _extent(self, tile: d.Tile, axis: int) -> str:
        """The row or the column from which on a tile is known to have only padding."""
        if fetch := self._tiles.origins.get(tile):
            return f"({self._loaded(fetch)})->{('rows', 'columns')[axis]}"
        return str(tile.shape[axis])

    def _window(self, window: t.Window, name: str = "window") -> dict[str, str]:
        operand, size, top = self._lanes.operand, window.array.storage.itemsize, window.top
        fields = (
            f"(char*)({self._code.ref(names.pointer(window.array))} + {operand(window.offset)})",
            *(f"{size}ll * {operand(x)}" for x in (window.row_stride, window.column_stride)),
            "0" if isinstance(top, d.Tile) else operand(top),
            *map(operand, (window.left, window.rows, window.columns)),
            self._address(top) if isinstance(top, d.Tile) else "0",
        )
        return {f"const FrWindow* {name}": f"&(FrWindow){{{', '.join(fields)}}}"}

    # Steps

    def _map(self, step: t.Map) -> str:
        plan, inputs = self._plan, maps.inputs(step)
        printer = maps.MapPrinter(step, plan.kernel, plan.width, self._tiles.borrowed, self._unit)
        function, parameters, body = (
            printer.function(),
            list(map(maps.parameter, inputs)),
            Writer(1),
        )
        names.declare((v for v in function.locals if v not in parameters), body)
        declarations = [f"{c_type} {name}" for name, c_type in parameters]
        name = self._define("map", declarations, body.lines + function.lines)
        args = (
            self._address(x) if isinstance(x, d.Tile) else self._lanes.operand(x) for x in inputs
        )
        return f"{name}({', '.join(args)})"

    def _load(self, step: t.Load) -> str:
        fill = self._lanes.operand(step.fill)
        args = {
            **self._result(step.result),
            "FrLoaded* loaded": self._loaded(step),
            **self._window(step.window),
            "u64 fill": f"fr_float_as_word({fill})" if step.fill.dtype is f32 else fill,
        }
        motion = self._tiles.motions[step].value
        return self._call("load_tile", args, *self._layout(step.result), motion)

    def _dequantize(self, name: str, step: t.Dequantize, result: d.Tile, *constants: object) -> str:
        args = {
            **self._result(result),
            "FrLoaded* loaded": self._loaded(step),
            "void* room": self._address((step, "room")),
            **self._window(step.codes, "codes"),
            **self._window(step.scales, "scales"),
        }
        return self._call(name, args, *constants, self._tiles.motions[step].value)

    def _pack(self, step: Pack) -> str:
        source, packing, layout = step.source, step.packing, _packing(step.packing)
        rows, columns = step.result.shape
        if isinstance(source, t.Dequantize):
            constants = columns, rows, _FORMATS[source.format], layout
            return self._dequantize("dequantize_panels", source, step.result, *constants)
        args, borrowed = self._result(step.result) | self._source(source), self._is_borrowed(source)
        if not packing.wide:
            args["int count"] = f"fr_least({self._extent(source, 0)} + 1, {rows})"
            flip = "kFrI8Flip" if packing.element is i8 and packing.engine is Engine.VECTORS else 0
            return self._call("pack_rows", args, borrowed, columns, layout, flip)
        args["int distinct"] = self._extent(source, 0 if packing.transposed else 1)
        if packing.transposed:
            return self._call("pack_transposed", args, borrowed, columns, rows, layout)
        return self._call("pack_panels", args, borrowed, rows, columns, layout)

    def _multiply(self, step: Multiply) -> str:
        dot, tiles, packing = step.dot, self._tiles, step.packing
        a_axis, b_axis = int(not dot.a_transposed), int(dot.b_transposed)  # along the depth
        is_zero_padded = _pads_with_zeros(tiles.origins.get(dot.b))
        fields = (
            self._address(dot.result),
            self._address(dot.sums) if dot.sums else "0",
            *map(self._address, (step.a, step.b)),
            self._extent(dot.a, 1 - a_axis),
            self._extent(dot.b, 1 - b_axis),
            self._extent(dot.b, b_axis) if is_zero_padded else str(dot.depth),
            f"{{{', '.join(map(self._loaded, tiles.prefetches.get(step, ()))) or 0}}}",
        )
        args = {"const FrDot* dot": f"&(FrDot){{{', '.join(fields)}}}"}
        flags = str(bool(dot.sums)).lower(), self._is_borrowed(step.a)
        sides = ", ".join(map(str, (*dot.result.shape, dot.depth)))
        shape = f"(FrDotShape){{{sides}, {', '.join(flags)}, {_packing(packing)}}}"
        if packing.engine is Engine.AMX:
            return self._call("dot_in_amx", args, shape)
        heights = tiles.machine.tile_height(packing.wide), _SHORT
        functions = (self._register_tile(height, packing) for height in heights)
        return self._call("dot_in_vectors", args, shape, heights[0], *functions)

    def _register_tile(self, height: int, packing: Packing) -> str:
        parameters = "vf32* products", "const f32* const* rows", "const vf32* panel", "i64 words"
        is_widened = packing.engine is Engine.VECTORS and packing.element is not i8
        kind = _TYPES[f32 if is_widened else packing.element]
        vectors = packing.wide // self._plan.width
        return self._wrapper("register_tile", parameters, height, vectors, kind)
