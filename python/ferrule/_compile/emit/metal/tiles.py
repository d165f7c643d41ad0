"""Prints the steps on tiles, as calls of kernels/metal/fragments.h and slabs.h."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

from ferrule._compile.emit.fragments import FragmentPrinter, tile_name
from ferrule._compile.emit.metal.plan import Slab, TilePlan
from ferrule._compile.emit.metal.source import MetalPrinter, pointer_type
from ferrule._compile.emit.printer import array_name, type_name
from ferrule._compile.sources import kernel_source
from ferrule._dtypes import DType, QuantDType, bf16, f16, f32, i8
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import unsigned
from ferrule.ir._layout import storage_of
from ferrule.ir._tiles import steps as t
from ferrule.ir._tiles.shapes import Shape

_FORMATS = {QuantDType.INT8: "FrInt8", QuantDType.INT4: "FrInt4", QuantDType.FP8_E8M0: "FrFp8"}
_ROUNDINGS: dict[DType, str] = {f32: "FrToF32", f16: "FrToF16", bf16: "FrToBf16"}
# The types of a `simdgroup_matrix`.
_OPERANDS: dict[DType, str] = {f32: "f32", f16: "half", bf16: "bfloat", i8: "half"}
_TENSOR_OPS_HEADERS = "metal_tensor", "MetalPerformancePrimitives/MetalPerformancePrimitives.h"


class TilePrinter(MetalPrinter, FragmentPrinter):
    """A fragment has the type that holds its elements in memory, which saves registers."""

    def __init__(self, kernel: d.KernelDescriptor) -> None:
        super().__init__(kernel)
        assert isinstance(kernel.tile_plan, TilePlan)
        self._plan = kernel.tile_plan
        self.layout = self._plan.layout
        self._staged: d.Tile | None = None  # the right operand that is whole in the scratch array

    def prelude(self) -> str:
        plan, layout = self._plan, self.layout
        headers = _TENSOR_OPS_HEADERS if plan.uses_tensor_ops else ("metal_simdgroup_matrix",)
        lines = [f"#include <{header}>" for header in headers]
        lines += [
            f"#define FR_TENSOR_OPS {int(plan.uses_tensor_ops)}",
            f"#define FR_SIMD_GROUPS {layout.simd_groups}",
            f"#define FR_BAND {layout.band}",
            f"#define FR_RUN {layout.band // 4}",
        ]
        files = ("fragments", "slabs") if plan.scratch else ("fragments",)
        own = [kernel_source(f"metal/{name}.h") for name in files]
        return "\n".join([super().prelude(), *lines, "", *own])

    def source(self) -> str:
        for deferred in dict.fromkeys(self._plan.deferred.values()):
            if deferred.conversion:
                self._define_converter(deferred.conversion)
        return super().source()

    def _define_converter(self, step: t.Map) -> None:
        """Prints a deferred map as the `Convert` of an `FrDense`."""
        [(value, tile)], [(result, operand)] = step.reads, step.writes
        given, wanted = storage_of(tile.element), storage_of(result.element)
        with self.out.braces(f"struct {_converter(tile)}", ";"):
            self.out.line(f"typedef {wanted.name} Element;")
            with self.out.braces(f"static Element of({given.name} stored)"):
                self._define(value, self.cast(value.dtype, "stored"))
                for compute in step.body:
                    self._step(compute)
                self.out.line(f"return {self.cast(wanted, self.operand(operand))};")

    def parameters(self) -> list[str]:
        ids = ["uint simd_group [[simdgroup_index_in_threadgroup]]"]
        if not self.kernel.has_simd:
            ids.append("uint lane_id [[thread_index_in_simdgroup]]")
        return super().parameters() + ids

    def body(self) -> None:
        self.out.line("const FrPlace place = fr_place(i32(simd_group), i32(lane_id));")
        for tile in self.kernel.tiles:
            if tile not in self._plan.deferred:
                self.out.line(f"{_fragment_type(tile, tile.shape)} {tile_name(tile)};")
        super().body()

    def _element(self, tile: d.Tile, row: str, column: str) -> str:
        return self.cast(tile.dtype, f"{tile_name(tile)}.at[{row}][{column}]")

    def _set_element(self, step: t.Map, tile: d.Tile, operand: d.Operand) -> None:
        value = self.cast(storage_of(tile.element), self.operand(operand))
        self.out.line(f"{tile_name(tile)}.at[i][j] = {value};")

    def _inline_steps(self, block: d.Block) -> Iterator[d.Step]:
        # What the scratch array holds is known only in straight-line code.
        self._staged = None
        yield from block
        self._staged = None

    def _tile_step(self, step: d.TileStep) -> None:
        if self._staged in step.written:
            self._staged = None
        match step:
            case t.Map() if self._plan.deferred.keys().isdisjoint(step.written):
                self._map(step)
            case t.Load() | t.Dequantize():
                self._load(step)
            case t.Store(window, source):
                self._call("store", [], tile_name(source), self._window(window), _rows(window))
            case t.Dot():
                self._dot(step)
            case t.Transpose(result, source):
                self._transpose(tile_name(result), source, self._plan.slabs[step, source])
            case t.Reduce(result, op, source):
                self._call("reduce", [f"Fr{op.name.title()}"], tile_name(result), tile_name(source))

    def _call(self, name: str, options: list[object], *arguments: str) -> None:
        texts = [str(x).lower() if isinstance(x, bool) else str(x) for x in options]
        template = f"<{', '.join(texts)}>" if options else ""
        self.out.line(f"fr_tile_{name}{template}({', '.join(arguments)}, place);")

    def _window_type(self, window: t.Window) -> str:
        offset, index = type_name(self.kernel.offset), type_name(unsigned(self.kernel.index))
        return f"FrWindow<{pointer_type(window.array)}, {offset}, {index}>"

    def _window(self, window: t.Window) -> str:
        steps = window.offset, window.row_stride, window.column_stride
        top = "0" if isinstance(window.top, d.Tile) else self.operand(window.top)
        limits = top, *map(self.operand, (window.left, window.rows, window.columns))
        fields = [
            array_name(window.array),
            *map(self.operand, steps),
            *(self.cast(unsigned(self.kernel.index), limit) for limit in limits),
        ]
        return f"{self._window_type(window)}{{{', '.join(fields)}}}"

    def _load(self, step: t.Load | t.Dequantize) -> None:
        tile, windows = step.result, t.windows_of(step)
        deferred = self._plan.deferred.get(tile)
        types, fields = list(map(self._window_type, windows)), list(map(self._window, windows))
        if isinstance(step, t.Load):
            storage = storage_of(tile.element)
            converts = deferred and deferred.conversion
            convert = _converter(tile) if converts else f"FrUnchanged<{storage.name}>"
            kind = f"FrDense<{types[0]}, {storage.name}, {convert}>"
            fields.append(self.cast(storage, self.operand(step.fill)))
        else:
            options = _FORMATS[step.format], _ROUNDINGS[tile.element], *types
            kind = f"FrQuantized<{', '.join(options)}>"
        source = f"{kind}{{{', '.join(fields)}}}"
        if deferred:
            self.out.line(f"const auto {tile_name(deferred.tiles[-1])} = {source};")
        else:
            self._call("load", [], tile_name(tile), source, _rows(windows[0]))

    def _scratch(self) -> str:
        assert self._plan.scratch
        return array_name(self._plan.scratch)

    def _transpose(self, result: str, source: d.Tile, slab: Slab) -> None:
        sides: list[object] = [slab.rows, slab.columns]
        self._call("transpose", sides, result, tile_name(source), self._scratch())
        self._staged = None

    def _dot(self, step: t.Dot) -> None:
        result, left = tile_name(step.result), tile_name(step.a)
        if step.sums is not step.result:
            self.out.line(f"{result} = {tile_name(step.sums) if step.sums else '{}'};")
        slab = self._plan.slabs[step, step.b]
        keeps_i8 = step.b.element is i8 and self._plan.uses_tensor_ops
        operand = "i8" if keeps_i8 else _OPERANDS[step.b.element]
        with self.out.braces() if step.a_transposed else nullcontext():
            if step.a_transposed:
                left = "transposed"
                self.out.line(f"{_fragment_type(step.a, step.a.shape[::-1])} {left};")
                self._transpose(left, step.a, self._plan.slabs[step, step.a])
            options = [operand, step.b_transposed, slab.rows, slab.columns, self._staged is step.b]
            self._call("dot", options, result, left, tile_name(step.b), self._scratch())
        self._staged = step.b if (slab.rows, slab.columns) == step.b.shape else None


def _converter(tile: d.Tile) -> str:
    return f"FrConvert{tile.id}"


def _fragment_type(tile: d.Tile, shape: Shape) -> str:
    return f"FrTile<{storage_of(tile.element).name}, {shape[0]}, {shape[1]}>"


def _rows(window: t.Window) -> str:
    return tile_name(window.top) if isinstance(window.top, d.Tile) else "FrInOrder{}"
