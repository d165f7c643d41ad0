"""Decides which tiles pass through shared memory, and rewrites products for the tensor cores.

A product's right operand must be staged. Other loads and stores are staged because that makes their
accesses wide, coalesced and asynchronous.

The tensor cores have no f32 product. So an f32 is cut into three bf16 terms that add up to it, and
the six largest of the nine products of terms are summed. An operand that was widened from a
narrower type needs fewer terms.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ferrule._compile.emit.cuda_tiles import steps as c
from ferrule._dtypes import BLOCK, DType, QuantDType, bf16, bool_, f32, i8, u8
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import Arithmetic, carrier
from ferrule.ir._builder import Builder
from ferrule.ir._nodes import Const
from ferrule.ir._tiles import steps as t
from ferrule.ir._tiles.shapes import Shape

_I8_STEP = 32  # the K of an instruction on i8
_WARPGROUP = 128  # threads, which share a wgmma of 64 rows
_SPARE_REGISTERS = 40  # that a thread needs beside one wgmma's sums
# The terms that hold a quantized value: 4 or 8 bits of code times 11 of scale, or FP8's 4 bits.
_QUANTIZED_TERMS = {QuantDType.INT8: 3, QuantDType.INT4: 2, QuantDType.FP8_E8M0: 1}


def stage(kernel: d.KernelDescriptor, builder: Builder, *, wgmma: bool, frugal: bool) -> d.Block:
    """With `frugal`, only what products and transposes need is staged."""
    body = _Staging(kernel, builder, wgmma, frugal).block(kernel.body)
    steps = (step for step in d.walk(body) if isinstance(step, d.TileStep))
    return _without_unused(body, Counter(tile for step in steps for tile in step.read), builder)


def registers_per_thread(threads: int) -> int:
    return min(255, (64 << 10) // threads)


def _transposed(window: t.Window) -> t.Window:
    w = window
    strides = w.column_stride, w.row_stride
    return t.Window(w.array, w.offset, *strides, w.left, w.top, w.columns, w.rows, w.length, ())


def _runs_down(window: t.Window, shape: Shape) -> bool:
    """Whether to move a tile by columns: a view without contiguous rows is most often a `.T`."""
    has_rows = window.column_stride == Const(window.column_stride.dtype, 1)
    return not (has_rows or isinstance(window.top, d.Tile) or shape[0] == 1)


class _Staging:
    def __init__(
        self, kernel: d.KernelDescriptor, builder: Builder, wgmma: bool, frugal: bool
    ) -> None:
        self._builder, self._wgmma, self._frugal = builder, wgmma, frugal
        self._math = Arithmetic(builder.compute)
        self._threads = math.prod(kernel.workgroup_size)
        steps = list(d.walk(kernel.prologue + kernel.body))
        self._computes = {s.result: s for s in steps if isinstance(s, d.Compute)}
        self._writers = {x: s for s in steps if isinstance(s, d.TileStep) for x in s.written}
        self._factors = {x for s in steps if isinstance(s, t.Dot) for x in (s.a, s.b)}
        # For an immutable tile: the steps so far of the block that writes it, its staged copies
        # (by whether they are transposed), and its terms.
        self._homes: dict[d.Tile, list[d.Step]] = {}
        self._copies: dict[d.Tile, dict[bool, c.Staged]] = {}
        self._terms: dict[d.Tile, list[d.Tile]] = {}
        self._steps: list[d.Step] = []  # of the innermost open block

    def block(self, block: d.Block) -> d.Block:
        builder, outer = self._builder, self._steps
        with builder.block() as self._steps:
            for step in block:
                builder.location = builder.locations.get(step)
                self._step(step)
        steps, self._steps = self._steps, outer
        return tuple(steps)

    def _add(self, step: d.Step, home: list[d.Step] | None = None) -> None:
        home = self._steps if home is None else home
        home.append(step)
        self._builder.locations.setdefault(step, self._builder.location)
        for tile in step.written if isinstance(step, d.TileStep) else ():
            if not tile.mutable:
                self._homes[tile] = home

    def _step(self, step: d.Step) -> None:
        match step:
            case t.Load(result, window, Const(bits=0)) if self._is_worth_copying(window, result):
                turned = _runs_down(window, result.shape)
                copy = self._staged(result.element, result.shape, turned)
                self._add(c.CopyIn(copy, _transposed(window) if turned else window))
                self._add(c.Move(result, copy, turned))
                if not result.mutable:
                    self._copies[result] = {turned: copy}
            case t.Dequantize(result, _, codes) if self._starts_a_block(step):
                self._decode(step) if self._is_worth_copying(codes, result) else self._add(step)
            case t.Store(window, source) if self._is_worth_copying(window, source, storing=True):
                turned = _runs_down(window, source.shape)
                copy = self._staged(source.element, source.shape, turned)
                self._add(c.Move(copy, source, turned))
                self._add(c.CopyOut(_transposed(window) if turned else window, copy))
            case t.Transpose(result, source):
                copy, turned = self._copy_of(source)
                self._add(c.Move(result, copy, not turned))
            case t.Dot():
                self._dot(step)
            case _:
                self._add(self._builder.rebuilt(step, self.block))

    # Loads and stores

    def _is_worth_copying(self, window: t.Window, tile: d.Tile, *, storing: bool = False) -> bool:
        if window.array.space is not d.Space.GLOBAL or tile.shape[1] == 1:
            return False
        if storing:  # a thread stores a few elements itself sooner than it passes a barrier
            is_large = math.prod(tile.shape) > 16 * self._threads
            return is_large and not (self._frugal or isinstance(window.top, d.Tile))
        return not self._frugal or tile in self._factors

    def _staged(self, element: DType, shape: Shape, transposed: bool = False) -> c.Staged:
        element, number = u8 if element is bool_ else element, self._builder.value(element).id
        sides = (shape[1], shape[0]) if transposed else shape
        return c.Staged(number, carrier(element), shape=sides, element=element)

    def _copy_of(self, tile: d.Tile, transposed: bool | None = None) -> tuple[c.Staged, bool]:
        """A staged copy, and whether it is transposed. None takes either.

        A new copy of an immutable tile is made in the block that writes the tile, and so outside
        any loop that only uses it.
        """
        copies = {} if tile.mutable else self._copies.setdefault(tile, {})
        turned = next(iter(copies), False) if transposed is None else transposed
        if turned not in copies:
            copies[turned] = self._staged(tile.element, tile.shape, turned)
            self._add(c.Move(copies[turned], tile, turned), self._homes.get(tile))
        return copies[turned], turned

    def _starts_a_block(self, step: t.Dequantize) -> bool:
        return step.result.shape[1] % BLOCK == 0 and self._power_of_two_in(step.codes.left) >= BLOCK

    def _power_of_two_in(self, x: d.Operand, depth: int = 12) -> int:
        """A power of two that is known to divide `x`. Only so many steps back are looked at."""
        if isinstance(x, Const):
            return x.bits & -x.bits or BLOCK
        if x not in self._computes or not depth or x.dtype is f32:
            return 1
        step = self._computes[x]
        operands = step.operands[1:] if step.op == "select" else step.operands
        rules: dict[str, Callable[[list[int]], int]] = {
            **dict.fromkeys(("add", "sub", "neg", "select", "convert", "copy"), min),
            "and": max,
            "mul": math.prod,
        }
        if step.op == "shl" and isinstance(operands[1], Const):
            return self._power_of_two_in(operands[0], depth - 1) << operands[1].bits
        if step.op not in rules or operands[0].dtype is f32:
            return 1
        return rules[step.op]([self._power_of_two_in(operand, depth - 1) for operand in operands])

    def _decode(self, step: t.Dequantize) -> None:
        rows, columns = step.result.shape

        def plane(window: t.Window, values_each: int) -> c.Staged:
            copy = self._staged(window.array.storage, (rows, columns // values_each))
            self._add(c.CopyIn(copy, window, values_each.bit_length() - 1))
            return copy

        codes = plane(step.codes, 2 if step.format is QuantDType.INT4 else 1)
        self._add(c.Decode(step.result, step.format, codes, plane(step.scales, BLOCK)))

    # Products

    def _dot(self, dot: t.Dot) -> None:
        element, shape = dot.a.element, dot.result.shape
        if element is not f32 and (element is not i8 or dot.depth % _I8_STEP == 0):
            return self._product(dot, dot.result, [(dot.a, dot.b)], dot.sums)
        a, b = self._terms_of(dot.a), self._terms_of(dot.b)
        smaller = [(a[i], b[n - i]) for n in (2, 1) for i in range(len(a)) if 0 <= n - i < len(b)]
        tail = None
        if smaller:
            raw, tail = self._builder.tile(f32, shape), self._builder.tile(f32, shape)
            self._product(dot, raw, smaller, None)
            # An infinity makes these products NaN. The product of the first terms has its effect.
            with self._map(tail, raw) as (element_, write):
                is_finite = self._math("lt", self._math("abs", element_[0]), math.inf)
                write(self._math("select", is_finite, element_[0], 0.0))
        # The tensor cores truncate as they add. So the sums so far are added here, with rounding.
        product = self._builder.tile(f32, shape)
        self._product(dot, product, [(a[0], b[0])], tail)
        with self._map(dot.result, product, *filter(None, [dot.sums])) as (element_, write):
            value = self._math.convert(element_[0], dot.result.dtype)
            write(self._math("add", value, element_[1]) if dot.sums else value)

    @contextmanager
    def _map(
        self, result: d.Tile, *tiles: d.Tile
    ) -> Iterator[tuple[list[d.Value], Callable[[d.Operand], None]]]:
        """Adds a map of the steps made inside. Yields the tiles' elements, and a setter."""
        elements = [self._builder.value(tile.dtype) for tile in tiles]
        written: list[d.Operand] = []
        with self._builder.block() as steps:
            yield elements, written.append
        body = tuple(step for step in steps if isinstance(step, d.Compute))
        reads = tuple(zip(elements, tiles, strict=True))
        self._add(t.Map(result.shape, reads, None, None, body, ((result, written[0]),)))

    def _product(
        self, dot: t.Dot, result: d.Tile, pairs: list[tuple[d.Tile, d.Tile]], sums: d.Tile | None
    ) -> None:
        rows, columns = result.shape
        fits = columns // 2 + _SPARE_REGISTERS <= registers_per_thread(self._threads)
        is_wgmma = self._wgmma and self._threads % _WARPGROUP == 0 and rows % 64 == 0 and fits
        factors = tuple(
            (self._left(a, not dot.a_transposed), self._factor(b, dot.b_transposed))
            for a, b in pairs
        )
        self._add(c.Product(result, pairs[0][0].element, factors, sums, is_wgmma))

    def _left(self, tile: d.Tile, k_major: bool) -> c.Factor:
        if k_major and tile.element is not i8 and not self._copies.get(tile):
            return c.Factor(tile, True)  # a fragment has the very layout of a left operand
        return self._factor(tile, k_major)

    def _factor(self, tile: d.Tile, k_major: bool) -> c.Factor:
        copy, turned = self._copy_of(tile, not k_major if tile.element is i8 else None)
        return c.Factor(copy, k_major != turned)

    def _terms_of(self, tile: d.Tile) -> list[d.Tile]:
        if tile in self._terms:
            return self._terms[tile]
        count, narrow = self._origin(tile)
        terms = [narrow] if narrow else [self._builder.tile(bf16, tile.shape) for _ in range(count)]
        for number, term in enumerate(() if narrow else terms):
            self._add(c.Term(term, tile, number), self._homes.get(tile))
        if not tile.mutable:
            self._terms[tile] = terms
        return terms

    def _origin(self, tile: d.Tile) -> tuple[int, d.Tile | None]:
        """How many terms hold a tile's elements, and the bf16 tile that it widens, if any."""
        writer = None if tile.mutable else self._writers[tile]
        if tile.element is i8:
            return 1, None
        if isinstance(writer, t.Dequantize):
            return _QUANTIZED_TERMS[writer.format], None
        if not isinstance(writer, t.Map):
            return 3, None
        steps: dict[d.Operand, d.Compute] = {step.result: step for step in writer.body}
        sources: dict[d.Operand, d.Tile] = dict(writer.reads)
        match steps.get(dict(writer.writes)[tile]):
            case d.Compute(_, "half_to_float"):
                return 2, None
            case d.Compute(_, "convert", (x,)) if x in sources and sources[x].element.itemsize == 1:
                return 1, None
            case d.Compute(_, "bitcast", (shifted,)):
                match steps.get(shifted):
                    case d.Compute(_, "shl", (x, Const(bits=16))):
                        source = sources.get(x)
                        is_alike = source and (source.element, source.shape) == (bf16, tile.shape)
                        return 1, source if source and is_alike and not source.mutable else None
        return 3, None


def _without_unused(block: d.Block, uses: Counter[d.Tile], builder: Builder) -> d.Block:
    """Drops the writes of tiles that nothing reads, such as a fragment of a staged operand."""
    kept: list[d.Step] = []
    for step in reversed(block):
        if not (isinstance(step, d.TileStep) and step.written):
            kept.append(builder.rebuilt(step, lambda inner: _without_unused(inner, uses, builder)))
            continue
        uses.subtract(step.read)
        if isinstance(step, t.Map):
            step = builder.like(step, _pruned(step, uses))
        if any(tile.mutable or uses[tile] for tile in step.written):
            uses.update(step.read)
            kept.append(step)
    return tuple(reversed(kept))


def _pruned(step: t.Map, uses: Counter[d.Tile]) -> t.Map:
    writes = tuple((tile, x) for tile, x in step.writes if tile.mutable or uses[tile])
    needed, body = {x for _, x in writes}, []
    for compute in reversed(step.body):
        if compute.result in needed:
            needed.update(compute.operands)
            body.append(compute)
    reads = tuple(read for read in step.reads if read[0] in needed)
    return replace(step, reads=reads, body=tuple(reversed(body)), writes=writes)
