"""What is decided about a kernel's tiles: which are borrowed, and where each lies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum

from ferrule._compile.emit.cpu.tiles.casts import casts_in
from ferrule._compile.emit.cpu.tiles.packing import Machine, with_packing
from ferrule._compile.emit.cpu.tiles.steps import Engine, Multiply, Pack
from ferrule._dtypes import DType, bf16, bool_, f16, i32, u16
from ferrule.ir import _descriptor as d
from ferrule.ir._builder import Builder
from ferrule.ir._tiles import steps as t
from ferrule.ir._tiles.lifetimes import lifetimes, pack
from ferrule.ir._uniformity import analysed

Fetch = t.Load | t.Dequantize

_STORAGE: dict[DType, DType] = {f16: u16, bf16: u16, bool_: i32}
_LINE = 64  # bytes in a cache line
_MAX_PREFETCHED = 4  # the length of `FrDot.next`


class Motion(Enum):
    """Which way a loop moves a window. A value is its name in C."""

    STAYS = "kFrStays"
    DOWN = "kFrMovesDown"
    RIGHT = "kFrMovesRight"


def plan_tiles(kernel: d.KernelDescriptor, machine: Machine) -> d.KernelDescriptor:
    builder = Builder.continuing(kernel)
    body = with_packing(kernel.body, builder, machine)
    # A smaller gang could mean narrower vectors, for the tiles too.
    kernel = replace(kernel, body=body, locations=builder.locations, lockstep=d.SIMD_WIDTH)
    return replace(
        analysed(kernel), value_count=builder.value_count, tile_plan=TilePlan(body, machine)
    )


def storage(tile: d.Tile) -> DType:
    """The type of a tile's elements in memory. A bool is 0 or -1, as in a vector."""
    return _STORAGE.get(tile.element, tile.element)


def fetch_of(step: d.Step) -> Fetch | None:
    inner = step.source if isinstance(step, Pack) else step
    return inner if isinstance(inner, Fetch) else None


def _table_bytes(rows: int) -> int:
    return -(-8 * rows // _LINE) * _LINE


def _with_loops(block: d.Block, loop: d.Step | None) -> Iterator[tuple[d.Step, d.Step | None]]:
    """Each step, in the order of `walk`, with the innermost loop around it."""
    for step in block:
        yield step, loop
        for inner in d.blocks_of(step):
            yield from _with_loops(inner, loop if isinstance(step, d.Branch) else step)


class TilePlan:
    def __init__(self, body: d.Block, machine: Machine) -> None:
        self.machine = machine
        self._loops = dict(_with_loops(body, None))
        self._steps = list(self._loops)
        engines = {step.packing.engine for step in self._steps if isinstance(step, Multiply)}
        self.uses_amx = Engine.AMX in engines

        spans = lifetimes(body)
        loads = (step for step in self._steps if isinstance(step, t.Load))
        self.borrowed = {s.result for s in loads if self._can_borrow(s, spans[s.result])}

        # The fetch whose padding each tile has: the tile is its result, perhaps cast.
        self.origins: dict[d.Tile, Fetch] = {}
        self.motions: dict[Fetch, Motion] = {}
        for step in self._steps:
            self._trace(step)
        self.prefetches = self._share_prefetches()

        # Where each tile, each fetch's FrLoaded and each step's room for its own use start.
        self.offsets, self.nbytes = pack(dict(self._needs(spans)), _LINE)

    def _can_borrow(self, load: t.Load, span: range) -> bool:
        """Whether a tile may be read where it lies. One that a loop reads again is copied."""
        tile, array = load.result, load.window.array
        if tile.mutable or tile.shape[1] == 1:
            return False
        for step in self._steps[span.start : span.stop]:
            reads = isinstance(step, d.TileStep) and tile in step.read
            if reads and self._loops[step] is not self._loops[load]:
                return False
            if isinstance(step, Multiply) and step.dot.sums is tile:
                return False
            if isinstance(step, d.Write | d.Atomic | t.Store):
                target = step.window.array if isinstance(step, t.Store) else step.place.array
                # Two parameters may be one tensor.
                if target is array or target.space is array.space is d.Space.GLOBAL:
                    return False
        return True

    def _trace(self, step: d.Step) -> None:
        if fetch := fetch_of(step):
            self.motions[fetch] = self._motion(t.windows_of(fetch)[0], self._loops[step])
            if not fetch.result.mutable:
                self.origins[fetch.result] = fetch
        for tile, source in casts_in(step):
            if source in self.origins:
                self.origins[tile] = self.origins[source]

    def _motion(self, window: t.Window, loop: d.Step | None) -> Motion:
        if loop is None or isinstance(window.top, d.Tile):
            return Motion.STAYS
        changing: set[d.Operand] = set()
        for step in d.walk([loop]):
            changing.update([step.variable] if isinstance(step, d.Set) else ())
        for step in d.walk([loop]):
            if not (isinstance(step, d.Compute) and changing.isdisjoint(step.operands)):
                changing.update(d.results_of(step))
        moves = window.top in changing, window.left in changing
        return {(True, False): Motion.DOWN, (False, True): Motion.RIGHT}.get(moves, Motion.STAYS)

    def _share_prefetches(self) -> dict[Multiply, list[Fetch]]:
        """Gives each moving window to a later dot of its block, if possible one that uses it."""
        shares: dict[Multiply, list[Fetch]] = {}
        blocks = (block for step in self._steps for block in d.blocks_of(step))
        for block in blocks:
            for position, step in enumerate(block):
                if not (fetch := fetch_of(step)) or self.motions[fetch] is Motion.STAYS:
                    continue
                later = [s for s in d.walk(block[position:]) if isinstance(s, Multiply)]
                later = [s for s in later if len(shares.get(s, ())) < _MAX_PREFETCHED]
                users = [s for s in later if fetch in map(self.origins.get, (s.dot.a, s.dot.b))]
                for multiply in (users or later)[:1]:
                    shares.setdefault(multiply, []).append(fetch)
        return shares

    def _needs(self, spans: dict[d.Tile, range]) -> Iterator[tuple[object, tuple[range, int]]]:
        packings = {s.result: s.packing for s in self._steps if isinstance(s, Pack)}
        for tile, span in spans.items():
            rows, columns = tile.shape
            if packing := packings.get(tile):
                lines = rows * columns // packing.depth
                nbytes = 4 * lines * (packing.most_words + 1)
            else:
                nbytes = rows * columns * storage(tile).itemsize
                nbytes += _table_bytes(rows) if tile in self.borrowed else 0
            # The extra lines keep a load from seeming to depend on a store 4 KiB away.
            yield tile, (span, nbytes + (5 * _LINE if nbytes >= 4096 else 0))
        for position, step in enumerate(self._steps):
            if fetch := fetch_of(step):
                yield (fetch, "loaded"), (range(len(self._steps)), _LINE)
            if isinstance(fetch, t.Dequantize):
                rows, columns = fetch.result.shape
                nbytes = 2 * _table_bytes(rows) + 4 * rows * columns
                yield (fetch, "room"), (range(position, position + 1), nbytes)
