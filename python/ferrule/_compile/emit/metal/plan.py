"""Decides where the tiles of a Metal kernel lie.

A tile is in registers, as `fragments` describes. The right operand of a product must be in
threadgroup memory, so each product copies that operand into one scratch array, a slab at a time.
Transposes use the same array. A tile that is loaded, and perhaps cast, only to be such an
operand is *deferred*: it has no registers, and the product reads it from its array.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ferrule._compile.emit.fragments import Layout, readers
from ferrule._compile.emit.metal.source import shares_faults
from ferrule._dtypes import f32, i8, u64
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir._nodes import Const, error_at
from ferrule.ir._tiles import steps as t
from ferrule.ir._tiles.expansion import MAX_THREAD_BYTES, expand
from ferrule.ir._tiles.lifetimes import lifetimes
from ferrule.ir._tiles.shapes import UNIT

_THREADGROUP_BYTES = 32 << 10
_PADDING = 16  # bytes after each row of a slab
# A larger slab saves barriers, but leaves room for fewer threadgroups on a core.
_LARGEST_SLAB = 18 << 10
_LARGEST_BESIDE_DYNAMIC = 5 << 10  # a dynamic shared array's size is not known yet
_MAX_FRAGMENT = 512  # elements; the loops over a fragment are unrolled


class Slab(NamedTuple):
    """How much of a tile is in the scratch array at once. `FrSlab` in slabs.h has the same size."""

    rows: int
    columns: int
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.rows * (self.columns * self.itemsize + _PADDING * (self.columns > 1))


class Deferred(NamedTuple):
    """The steps that a product runs itself, as it stages its right operand."""

    load: t.Load | t.Dequantize
    conversion: t.Map | None

    @property
    def tiles(self) -> tuple[d.Tile, ...]:
        """Those that the steps write. The last is the operand."""
        return self.load.result, *(self.conversion.written if self.conversion else ())


class TilePlan(NamedTuple):
    uses_tensor_ops: bool
    layout: Layout
    deferred: Mapping[d.Tile, Deferred]
    slabs: Mapping[tuple[d.Step, d.Tile], Slab]  # for each tile that a step passes through scratch
    scratch: d.Array | None


def planned(kernel: d.KernelDescriptor, *, has_tensor_ops: bool) -> d.KernelDescriptor:
    """The kernel with a `TilePlan`, or with no tiles if they are too large for registers."""
    steps = list(d.walk(kernel.body))
    dots = [step for step in steps if isinstance(step, t.Dot)]
    types = {dot.a.element for dot in dots}
    # The matrix hardware behind TensorOps multiplies f32s only if it may shorten their mantissas.
    uses_tensor_ops = has_tensor_ops and bool(types) and f32 not in types
    layout = Layout.of(kernel, 16 if uses_tensor_ops else 8)
    deferred = {tile: found for found in _deferred(kernel, steps) for tile in found.tiles}
    held = [(tile.shape, tile.element) for tile in kernel.tiles if tile not in deferred]
    held += [(dot.a.shape[::-1], dot.a.element) for dot in dots if dot.a_transposed]
    sizes = [(math.prod(layout.slots(shape)), element.itemsize) for shape, element in held]
    too_many = sum(count * itemsize for count, itemsize in sizes) > MAX_THREAD_BYTES
    if too_many or any(count > _MAX_FRAGMENT for count, _ in sizes):
        return expanded(kernel)

    room = _THREADGROUP_BYTES - _shared_bytes(kernel)
    has_dynamic = any(array.is_dynamic for array in kernel.arrays)
    budget = min(room, _LARGEST_BESIDE_DYNAMIC if has_dynamic else _LARGEST_SLAB)
    slabs = {}
    for step in steps:
        for tile, itemsize in _exchanged(step, uses_tensor_ops):
            slabs[step, tile] = slab = _slab(tile, itemsize, budget)
            if slab.nbytes > room:
                raise _no_room(kernel, step, slab.nbytes)
    scratch = None
    if slabs:
        words = -(-max(slab.nbytes for slab in slabs.values()) // u64.itemsize)
        number = 1 + max((array.id for array in kernel.arrays), default=0)
        scratch = d.Array(number, d.Space.SHARED, u64, True, words, name="tiles")
    plan = TilePlan(uses_tensor_ops, layout, deferred, slabs, scratch)
    arrays = (*kernel.arrays, scratch) if scratch else kernel.arrays
    return replace(kernel, arrays=arrays, tile_plan=plan)


def expanded(kernel: d.KernelDescriptor) -> d.KernelDescriptor:
    """The kernel with scalar steps in place of its tiles, if those fit threadgroup memory."""
    scalar = expand(kernel)
    added = sum(array.shared_bytes for array in scalar.arrays if array not in kernel.arrays)
    if added and _shared_bytes(kernel) + added > _THREADGROUP_BYTES:
        steps = (step for step in d.walk(kernel.body) if isinstance(step, d.TileStep))
        raise _no_room(kernel, max(steps, key=lambda step: step.work), added)
    return scalar


def _shared_bytes(kernel: d.KernelDescriptor) -> int:
    """The threadgroup memory that is not the tiles'."""
    return sum(array.shared_bytes for array in kernel.arrays) + 16 * shares_faults(kernel)


def _no_room(kernel: d.KernelDescriptor, step: d.Step, nbytes: int) -> ProgramError:
    return error_at(
        kernel.locations.get(step),
        f"the tiles need {nbytes} bytes of shared memory beside the kernel's own "
        f"{_shared_bytes(kernel)}, and Metal has {_THREADGROUP_BYTES} in all; "
        "use smaller shared arrays or smaller tiles",
    )


def _deferred(kernel: d.KernelDescriptor, steps: list[d.Step]) -> Iterator[Deferred]:
    writers = Counter(tile for s in steps if isinstance(s, d.TileStep) for tile in s.written)
    users, spans = readers(kernel), lifetimes(kernel.body)
    for load in steps:
        if not isinstance(load, t.Load | t.Dequantize):
            continue
        found, windows = Deferred(load, _conversion(load, users[load.result])), t.windows_of(load)
        # Only the lanes of a row know that row's number in a gather.
        if isinstance(windows[0].top, d.Tile) or any(writers[tile] > 1 for tile in found.tiles):
            continue
        operand = found.tiles[-1]
        if not all(isinstance(s, t.Dot) and operand not in (s.a, s.sums) for s in users[operand]):
            continue
        meanwhile = steps[spans[load.result].start : max(spans[tile].stop for tile in found.tiles)]
        if not any(_may_change(step, window.array) for step in meanwhile for window in windows):
            yield found


def _conversion(load: t.Load | t.Dequantize, users: list[d.TileStep]) -> t.Map | None:
    """The load's only user, if that is a map such as a cast: one tile from this tile alone."""
    match load, users:
        case t.Load(tile), [t.Map(shape, row=None, column=None, writes=[_]) as step]:
            inputs = [x for x in step.operands if not isinstance(x, Const)]
            if inputs == [tile] and shape == tile.shape:
                return step
    return None


def _may_change(step: d.Step, array: d.Array) -> bool:
    if not isinstance(step, d.Write | d.Atomic | t.Store):
        return False
    written = step.window.array if isinstance(step, t.Store) else step.place.array
    # Two parameters may be views of the same memory.
    return written is array or written.space is array.space is d.Space.GLOBAL


def _exchanged(step: d.Step, uses_tensor_ops: bool) -> Iterator[tuple[d.Tile, int]]:
    """The tiles that a step passes through the scratch array, with an element's bytes there."""
    if isinstance(step, t.Transpose):
        yield step.source, step.source.element.itemsize
    elif isinstance(step, t.Dot):
        itemsize = 2 if step.b.element is i8 and not uses_tensor_ops else step.b.element.itemsize
        if step.a_transposed:
            yield step.a, itemsize
        yield step.b, itemsize


def _slab(tile: d.Tile, itemsize: int, budget: int) -> Slab:
    """The largest slab in the budget, or else the smallest of all. Whole rows load fastest."""

    def parts(side: int) -> list[int]:
        return [part for part in range(UNIT, side + 1, UNIT) if side % part == 0] or [1]

    slabs = [Slab(r, c, itemsize) for r in parts(tile.shape[0]) for c in parts(tile.shape[1])]
    fitting = (slab for slab in slabs if slab.nbytes <= budget)
    return max(fitting, key=lambda s: (s.rows * s.columns, s.columns), default=slabs[0])
