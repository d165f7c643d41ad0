"""Prints a kernel that `planning` has prepared."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from ferrule._compile.emit.cuda import CudaPrinter, prelude
from ferrule._compile.emit.cuda_tiles import steps as c
from ferrule._compile.emit.cuda_tiles.planning import BAND, Plan
from ferrule._compile.emit.cuda_tiles.wgmma import Instruction
from ferrule._compile.emit.fragments import FragmentPrinter, Layout, tile_name
from ferrule._compile.emit.printer import array_name, type_name
from ferrule._compile.sources import kernel_source
from ferrule._dtypes import DType, QuantDType, bf16, f16, i8
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import unsigned
from ferrule.ir._layout import storage_of
from ferrule.ir._tiles import steps as t

_FORMATS = {QuantDType.INT8: "kFrInt8", QuantDType.INT4: "kFrInt4", QuantDType.FP8_E8M0: "kFrFp8"}
_OPERANDS: dict[DType, str] = {f16: "kFrOfF16", bf16: "kFrOfBf16", i8: "kFrOfI8"}
_ROUNDINGS = ("float_to_half", "float_to_bfloat")


def emit(kernel: d.KernelDescriptor) -> str:
    printer = _TilePrinter(kernel)
    entry = printer.source()
    x, y, z = kernel.workgroup_size
    thread = (
        "threadIdx.x" if y == z == 1 else f"threadIdx.x + {x} * (threadIdx.y + {y} * threadIdx.z)"
    )
    settings = (
        f"#define FR_THREADS {x * y * z}\n#define FR_THREAD ({thread})\n"
        f"typedef {kernel.index} FrIndex;\ntypedef {unsigned(kernel.index)} FrUnsigned;\n"
        f"typedef {kernel.offset} FrOffset;\n"
    )
    headers = ["instructions.h", "tiles.h", "copies.h", *printer.headers]
    instructions = (instruction.definition() for instruction in printer.instructions)
    parts = prelude(), settings, *(kernel_source(f"cuda/{name}") for name in headers)
    return "\n".join((*parts, *instructions, entry))


def _half(element: DType) -> str:
    return "kFrBf16" if element is bf16 else "kFrF16"


def _flags(*flags: bool) -> str:
    return ", ".join("true" if flag else "false" for flag in flags)


def _type(tile: d.Tile) -> str:
    sides = "{}, {}".format(*tile.shape)
    if isinstance(tile, c.Staged):
        return f"FrStaged<{storage_of(tile.element)}, {sides}>"
    if tile.element in (f16, bf16):
        return f"FrHalves<{sides}>"
    return f"FrFragment<{type_name(tile.dtype)}, {sides}>"


def _rounded(step: t.Map) -> dict[d.Tile, d.Operand]:
    """The tiles of halves that a map rounds to, with the f32 that each element is rounded from."""
    sources: dict[d.Operand, d.Operand] = {
        x.result: x.operands[0] for x in step.body if x.op in _ROUNDINGS
    }
    roundings: dict[d.Operand, str] = {x.result: x.op for x in step.body}
    wanted: dict[DType, str] = dict(zip((f16, bf16), _ROUNDINGS, strict=True))
    return {
        tile: sources[x]
        for tile, x in step.writes
        if x in sources and roundings[x] == wanted.get(tile.element)
    }


class _TilePrinter(CudaPrinter, FragmentPrinter):
    def __init__(self, kernel: d.KernelDescriptor) -> None:
        super().__init__(kernel, is_cut=False)
        assert isinstance(kernel.tile_plan, Plan)
        self.layout, self._plan = Layout.of(kernel, BAND), kernel.tile_plan
        # What the printed steps need, as ordered sets.
        self.headers: dict[str, None] = {}
        self.instructions: dict[Instruction, None] = {}
        steps = d.walk(kernel.body)
        self._has_wgmma = any(isinstance(s, c.Product) and s.is_wgmma for s in steps)
        self._in_flight: set[d.Step] = set()  # the products that outlast their iteration
        # By product: prints the copies of a later iteration, which start while the product runs.
        self._meanwhile: dict[d.Step, Callable[[], None]] = {}
        self._streams: set[d.Step] = set()  # the copies that have an `FrStream`
        self._is_ahead = False  # whether the steps being printed belong to a later iteration
        self._reported: set[d.Step] = set()  # the checks that were made before their loop

    def _launch_bounds(self) -> str:
        return f"{math.prod(self.kernel.workgroup_size)}, {self._plan.resident}"

    def _shared_alignment(self, array: d.Array) -> int:
        return c.ALIGNMENT if array is self._plan.arena else super()._shared_alignment(array)

    def _arrays(self) -> None:
        super()._arrays()
        self.out.line("__builtin_assume(fr_thread() < FR_THREADS);")
        loops = (step for step in d.walk(self.kernel.body) if isinstance(step, c.Pipelined))
        rings = {tile for loop in loops for tile in loop.rings}
        self._declare(tile for tile in self.kernel.tiles if tile not in rings)

    def _declare(self, tiles: Iterable[d.Tile], slot: str = "") -> None:
        for tile in tiles:
            start = ""
            if isinstance(tile, c.Staged):
                assert self._plan.arena
                arena, offset = array_name(self._plan.arena), self._plan.offsets[tile]
                start = f"fr_shared_address({arena}) + {offset}"
                start += f" + {slot} * {tile.nbytes}" if slot else ""
            self.out.line(f"{_type(tile)} {tile_name(tile)} = {{{start}}};")

    def _call(self, function: str, *arguments: d.Tile | str) -> None:
        names = (x if isinstance(x, str) else tile_name(x) for x in arguments)
        self.out.line(f"{function}({', '.join(names)});")

    # Steps

    def _step(self, step: d.Step) -> None:
        # A later iteration reports its own faults.
        if isinstance(step, d.Check) and (self._is_ahead or step in self._reported):
            return self._define(step, f"{self.operand(step.index)} < {self.operand(step.limit)}")
        super()._step(step)

    def _tile_step(self, step: d.TileStep) -> None:
        match step:
            case t.Map():
                self._map(step)
            case t.Reduce(result, op, source):
                self._call(f"fr_reduce<Fr{op.name.title()}>", result, source)
            case t.Load(result, window, fill):
                place = self._window(window), self._rows(window, result)
                self._call("fr_tile_load", result, *place, self.operand(fill))
            case t.Store(window, source):
                self._call(
                    "fr_tile_store", source, self._window(window), self._rows(window, source)
                )
            case t.Dequantize(result, format, codes, scales):
                planes = self._window(codes), self._window(scales), self._rows(codes, result)
                self._call(self._decoder("fr_dequantize", format, result), result, *planes)
            case c.Decode(result, format, codes, scales):
                self._call(self._decoder("fr_decode", format, result), result, codes, scales)
            case c.CopyIn(result, window):
                function = f"stream{result.id}.copy" if step in self._streams else "fr_copy_in"
                rows = [window.top] if isinstance(window.top, d.Tile) else []
                self._call(function, result, self._source(step), *rows)
            case c.CopyOut(window, source):
                self._call("fr_copy_out", source, self._window(window))
            case c.Move(result, source, transposes):
                function = "fr_stage" if isinstance(result, c.Staged) else "fr_unstage"
                self._call(f"{function}<{_flags(transposes)}>", result, source)
            case c.Term(result, source, number):
                self.headers["products.h"] = None
                self._call(f"fr_term<{number}>", result, source)
            case c.Product(is_wgmma=is_wgmma):
                self.headers["products.h"] = None
                self._wgmma(step) if is_wgmma else self._mma(step)
            case c.Fence(awaits_copies, publishes):
                self._fence(awaits_copies, publishes)

    def _fence(self, awaits_copies: bool, publishes: bool) -> None:
        if awaits_copies:
            self.out.line("fr_commit_copies(), fr_await_copies<0>();")
        self._call(f"fr_fence<{_flags(publishes and self._has_wgmma)}>")

    def _decoder(self, function: str, format: QuantDType, result: d.Tile) -> str:
        self.headers["dequantize.h"] = None
        return f"{function}<{_FORMATS[format]}, {_half(result.element)}>"

    def _window(self, w: t.Window) -> str:
        top = "0" if isinstance(w.top, d.Tile) else self.operand(w.top)
        strides = map(self.operand, (w.row_stride, w.column_stride))
        rest = map(self.operand, (w.left, w.rows, w.columns))
        array, storage = w.array, w.array.storage
        is_shared = array.space is d.Space.SHARED
        start = f"fr_shared_address({array_name(array)})" if is_shared else self.word(array.word)
        matrix = f"{start} + u64({self.operand(w.offset)}) * {storage.itemsize}"
        parts = ", ".join((matrix, *strides, top, *rest))
        return f"FrWindow<{storage}, {_flags(is_shared)}>{{{parts}}}"

    def _source(self, copy: c.CopyIn) -> str:
        return self._window(copy.window) + (f".narrowed({copy.shift})" if copy.shift else "")

    def _rows(self, window: t.Window, tile: d.Tile) -> str:
        if isinstance(window.top, d.Tile):
            return tile_name(window.top)
        return f"fr_rows_of<{tile.shape[0]}>({self._window(window)})"

    # Elementwise work

    def _element(self, tile: d.Tile, row: str, column: str) -> str:
        return f"{tile_name(tile)}.get({row}, {column})"

    def _set_element(self, step: t.Map, tile: d.Tile, operand: d.Operand) -> None:
        prefix = "" if operand.dtype is tile.dtype else "wide_"
        self.out.line(f"{prefix}{tile_name(tile)}.set(i, j, {self.operand(operand)});")

    def _map(self, step: t.Map) -> None:
        """One instruction rounds and packs two elements, so that is done after the loop."""
        if not (rounded := _rounded(step)):
            return super()._map(step)
        with self.out.braces():
            for tile in rounded:
                self.out.line(
                    "FrFragment<f32, {}, {}> wide_{};".format(*tile.shape, tile_name(tile))
                )
            others = (x for tile, x in step.writes if tile not in rounded)
            used = {*others, *(x for compute in step.body for x in compute.operands)}
            body = tuple(x for x in step.body if x.op not in _ROUNDINGS or x.result in used)
            writes = tuple((tile, rounded.get(tile, x)) for tile, x in step.writes)
            super()._map(replace(step, body=body, writes=writes))
            for tile in rounded:
                self._call(f"fr_round<{_half(tile.element)}>", tile, f"wide_{tile_name(tile)}")

    # Products

    def _start_sums(self, step: c.Product) -> None:
        if step.sums is not step.result:
            start = tile_name(step.sums) if step.sums else "{}"
            self.out.line(f"{tile_name(step.result)} = {start};")

    def _mma(self, step: c.Product) -> None:
        self._start_sums(step)
        for a, b in step.pairs:
            options = f"{_OPERANDS[step.element]}, {_flags(a.k_major, b.k_major)}"
            self._call(f"fr_mma<{options}>", step.result, a.tile, b.tile)

    def _wgmma(self, step: c.Product) -> None:
        fragments = dict.fromkeys(a.tile for a, _ in step.pairs if not isinstance(a.tile, c.Staged))
        if step.sums:
            self._start_sums(step)
        with self.out.braces():
            sums = tile_name(step.result)
            if not step.sums:  # uninitialised, since the first instruction ignores the sums
                self.out.line(f"{_type(step.result)} fresh;")
                sums = "fresh"
            elif step not in self._in_flight:
                self._call("fr_pin", sums)
            for tile in fragments:
                self._call("fr_pin", tile)
            self._call("fr_begin_products")
            for number, (a, b) in enumerate(step.pairs):
                shape = step.element, step.result.shape[1], a.tile in fragments
                instruction = Instruction(*shape, a.k_major, b.k_major)
                self.instructions[instruction] = None
                options = _flags(bool(number or step.sums), a.k_major, b.k_major)
                self._call(f"fr_wgmma<{instruction.name}, {options}>", sums, a.tile, b.tile)
            self._call("fr_commit_products")
            if step in self._meanwhile:
                self._meanwhile[step]()
            if step not in self._in_flight:
                self._call("fr_await_products<0>")
                self._call("fr_pin", sums)
            if not step.sums:
                self.out.line(f"{tile_name(step.result)} = fresh;")

    # Loops

    def _repeat(self, loop: d.Repeat) -> None:
        if not isinstance(loop, c.Pipelined):
            return super()._repeat(loop)
        if loop.invariant:
            with self.out.braces(f"if ({self.operand(loop.count)})"):
                self._block(loop.invariant)
            self._reported.update(loop.invariant)
        products = [step for step in loop.body if isinstance(step, c.Product) and step.is_wgmma]
        if loop.overlaps_products and self._plan.stages > 3:  # copies must be two iterations ahead
            self._overlapped(loop, products)
        else:
            # ptxas serialises the products of a loop that could be skipped, hence this and `do`.
            with self.out.braces(f"if ({self.operand(loop.count)})"):
                self._pipelined(loop, products)
        with self.out.braces(f"if (!{self.operand(loop.count)})"):
            self._fence(True, True)

    def _pipelined(self, loop: c.Pipelined, products: list[c.Product]) -> None:
        """A loop whose copies run ahead by all the stages but one."""
        out, distance = self.out, self._plan.stages - 1
        counter, count = self.operand(loop.counter), self.operand(loop.count)
        slot = f"slot{loop.counter.id}"
        self._open_streams(loop)
        out.line("#pragma unroll 1")
        with out.braces(f"for (u32 early = 0; early < {distance}; ++early)"):
            self._ahead(loop, f"early < {count}", "early", "early")
        out.line(f"{self._declaration(loop.counter)} = 0;")
        out.line(f"u32 {slot} = 0;")
        copy_later = partial(
            self._ahead,
            loop,
            f"{count} - {counter} > {distance}",
            f"{counter} + {distance}",
            self._slot_after(slot, distance),
        )
        out.line("#pragma unroll 1")
        with out.braces("do", f" while (++{counter} < {count});"):
            self._call(f"fr_await_copies<{distance - 1}>")
            self._fence(False, True)
            if products:
                self._meanwhile[products[0]] = copy_later
            else:
                copy_later()
            self._declare(loop.rings, slot)
            self._block(loop.body)
            out.line(f"{slot} = {self._slot_after(slot, 1)};")

    def _overlapped(self, loop: c.Pipelined, products: list[c.Product]) -> None:
        """A loop whose products run on into the next iteration, and so hold one more stage.

        `lead` counts the iterations by which copies lead. Until it reaches the distance, a turn
        only copies. A second set of copies before the loop would add a third to the compile time.
        """
        out, distance = self.out, self._plan.stages - 2
        counter, count = self.operand(loop.counter), self.operand(loop.count)
        slot, lead = f"slot{loop.counter.id}", f"lead{loop.counter.id}"
        self._in_flight.update(products)
        with out.braces():
            self._open_streams(loop)
            out.line(f"{self._declaration(loop.counter)} = 0;")
            out.line(f"u32 {slot} = {self._plan.stages - distance}, {lead} = 0;")
            out.line("#pragma unroll 1")
            with out.braces("do", f" while ({counter} < {count});"):
                self._call(f"fr_await_copies<{distance - 1}>")
                self._fence(False, True)
                with out.braces(f"if ({lead} == {distance})"):
                    self._declare(loop.rings, slot)
                    self._block(loop.body)
                later = f"{counter} + {lead}", self._slot_after(slot, distance)
                self._ahead(loop, f"{count} - {counter} > {lead}", *later)
                self._call(f"fr_await_products<{len(products)}>")
                out.line(f"{slot} = {self._slot_after(slot, 1)};")
                out.line(f"{counter} += {lead} == {distance}, {lead} += {lead} < {distance};")
        self._call("fr_await_products<0>")
        for tile in dict.fromkeys(product.result for product in products):
            self._call("fr_pin", tile)

    def _slot_after(self, slot: str, distance: int) -> str:
        behind = self._plan.stages - distance
        return f"({slot} < {behind} ? {slot} + {distance} : {slot} - {behind})"

    def _open_streams(self, loop: c.Pipelined) -> None:
        """Finds the first two windows of each regular copy, which give its step."""
        copies = {s.result.id: s for s in loop.regular if isinstance(s, c.CopyIn)}
        self._streams.update(copies.values())
        for number, copy in copies.items():
            self.out.line(f"FrStream<{_type(copy.result)}> stream{number};")
            self.out.line(f"FrWindow<{copy.window.array.storage}> windows{number}[2];")
        for iteration in "01" if copies else "":
            with self.out.braces():
                self._define(loop.counter, iteration)
                self._block(tuple(step for step in loop.regular if isinstance(step, d.Compute)))
                for number, copy in copies.items():
                    self.out.line(f"windows{number}[{iteration}] = {self._source(copy)};")
        for number in copies:
            windows = f"windows{number}[0]", f"windows{number}[1]"
            self._call(f"stream{number}.open", *windows, self.operand(loop.count))

    def _ahead(self, loop: c.Pipelined, exists: str, iteration: str, slot: str) -> None:
        """Starts the copies of another iteration. Its values hide those of the same names."""
        with self.out.braces(f"if ({exists})"):
            self.out.line(f"const {type_name(loop.counter.dtype)} iteration = {iteration};")
            self._define(loop.counter, "iteration")
            steps = (step for step in loop.ahead if isinstance(step, d.TileStep))
            self._declare((tile for step in steps for tile in step.written), slot)
            self._is_ahead = True
            self._block(loop.ahead)
            self._is_ahead = False
        self._call("fr_commit_copies")
