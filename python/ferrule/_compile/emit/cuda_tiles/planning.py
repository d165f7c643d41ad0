"""Runs the passes, and divides a multiprocessor's shared memory and registers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ferrule._compile.emit.cuda_tiles import steps as c
from ferrule._compile.emit.cuda_tiles.fences import with_fences
from ferrule._compile.emit.cuda_tiles.pipelining import pipeline
from ferrule._compile.emit.cuda_tiles.staging import stage
from ferrule._compile.emit.fragments import Layout
from ferrule._dtypes import bf16, f16, u8
from ferrule.ir import _descriptor as d
from ferrule.ir._builder import Builder
from ferrule.ir._nodes import error_at
from ferrule.ir._tiles.expansion import expand
from ferrule.ir._tiles.lifetimes import lifetimes, pack
from ferrule.ir._uniformity import analysed

BAND = 16
# The most shared memory that a workgroup may have, by compute capability. A multiprocessor has
# `_RESERVED` more, which each resident workgroup needs for itself.
_SHARED_BYTES = {80: 163 << 10, 87: 163 << 10, 90: 227 << 10, 100: 227 << 10, 103: 227 << 10}
_LEAST_SHARED_BYTES, _RESERVED = 99 << 10, 1 << 10
_REGISTERS, _MOST_RESIDENT_THREADS = 64 << 10, 1024  # of a multiprocessor; some hold more threads
_SCALAR_REGISTERS = 56  # that a thread is taken to need beside its fragments
# A thread's registers for one tile. Unrolled code on more would spill, and take minutes to compile.
_MAX_FRAGMENT = 512
_DEFAULT_STAGES = 4


@dataclass(frozen=True)
class Plan:
    """The `tile_plan` of a CUDA kernel."""

    arena: d.Array | None  # the shared memory of all staged tiles
    offsets: Mapping[c.Staged, int]  # in the arena
    stages: int  # of each `Pipelined` loop
    resident: int  # workgroups on a multiprocessor, for which a thread's registers are limited


def plan_tiles(kernel: d.KernelDescriptor, capability: int, *, wgmma: bool) -> d.KernelDescriptor:
    layout = Layout.of(kernel, BAND)
    if max(_registers(tile, layout) for tile in kernel.tiles) > _MAX_FRAGMENT:
        return expand(kernel)
    limit = _SHARED_BYTES.get(capability, _LEAST_SHARED_BYTES)
    taken = sum(array.shared_bytes for array in kernel.arrays)
    threads, builder = math.prod(kernel.workgroup_size), Builder.continuing(kernel)
    for frugal in False, True:
        plain = stage(kernel, builder, wgmma=wgmma, frugal=frugal)
        registers = threads * (_live_registers(plain, layout) + _SCALAR_REGISTERS)
        resident = max(min(_REGISTERS // registers, _MOST_RESIDENT_THREADS // threads), 1)
        share = (limit + _RESERVED) // resident - _RESERVED
        piped = pipeline(plain, builder)
        for stages in range(kernel.stages or _best_stages(piped, share - taken), 0, -1):
            body = piped if stages > 1 else plain
            places, nbytes = _allocate(body, stages)
            if taken + nbytes > limit:
                continue
            number = 1 + max((array.id for array in kernel.arrays), default=0)
            arena = d.Array(number, d.Space.SHARED, u8, True, nbytes, name="tiles")
            resident = min(resident, (limit + _RESERVED) // (taken + nbytes + _RESERVED))
            offsets = {tile: place.start for tile, place in places.items()}
            body = with_fences(body, places, builder)
            planned = replace(
                kernel,
                arrays=(arena, *kernel.arrays) if nbytes else kernel.arrays,
                body=body,
                tiles=tuple(lifetimes(body)),
                locations=builder.locations,
                tile_plan=Plan(arena if nbytes else None, offsets, stages, resident),
            )
            return analysed(planned)
    largest = max(places, key=lambda tile: tile.nbytes, default=None)
    writers = (s for s in d.walk(body) if isinstance(s, d.TileStep) and largest in s.written)
    raise error_at(
        next((builder.locations[step] for step in writers), None),
        f"the tiles and shared arrays take {taken + nbytes} bytes of shared memory, and this "
        f"device's limit is {limit}; use smaller tiles, or a narrower type",
    )


def _registers(tile: d.Tile, layout: Layout) -> int:
    """Of a tile's fragment."""
    if isinstance(tile, c.Staged):
        return 0
    size = 2 if tile.element in (f16, bf16) else max(tile.element.itemsize, 4)
    return -(-math.prod(layout.slots(tile.shape)) * size // 4)


def _live_registers(body: d.Block, layout: Layout) -> int:
    """The most registers that fragments hold between two steps."""
    spans = [(span, _registers(tile, layout)) for tile, span in lifetimes(body).items()]
    return max(sum(n for span, n in spans if at in span[:-1]) for at in {s.start for s, _ in spans})


def _best_stages(body: d.Block, room: int) -> int:
    """The most that fit in `room`, but enough to run copies ahead and to overlap products."""
    loops = [step for step in d.walk(body) if isinstance(step, c.Pipelined)]
    least = _DEFAULT_STAGES if any(loop.overlaps_products for loop in loops) else 2
    counts = range(_DEFAULT_STAGES, least, -1)
    return next((count for count in counts if _allocate(body, count)[1] <= room), least)


def _allocate(body: d.Block, stages: int) -> tuple[dict[c.Staged, range], int]:
    """The bytes of each staged tile, with all its slots, and the total."""
    spans = lifetimes(body)
    needs = {tile: (spans[tile], tile.nbytes) for tile in c.staged(tuple(spans))}
    for position, step in enumerate(d.walk(body)):
        if isinstance(step, c.Pipelined):
            span = range(position, position + sum(1 for _ in d.walk([step])))
            needs |= {tile: (span, stages * tile.nbytes) for tile in step.rings}
    offsets, total = pack(needs, c.ALIGNMENT)
    return {tile: range(at, at + needs[tile][1]) for tile, at in offsets.items()}, total
