"""The part of the tile generator that makes arrays, and the loads and stores of tiles in them."""

import itertools
import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import ferrule as fr
from ferrule import ir
from ferrule.ir import Access, MemoryKind, Op
from programs.expressions import Array, Expressions, apply
from programs.tile_case import View
from programs.values import DTYPES, FLOATS, INTEGERS, sample

_FAR = [
    *((fr.i32, n) for n in (2**31 - 1, 2**31 - 9, -(2**31), 2**30)),
    *((fr.u32, n) for n in (2**32 - 1, 2**32 - 9, 2**31)),
    *((fr.i64, n) for n in (2**32, 2**32 + 3, -(2**32), 2**63 - 1, 2**63 - 9, -(2**63))),
    *((fr.u64, n) for n in (2**64 - 1, 2**64 - 9, 2**63, 2**32)),
]
_NUMBERS = 64  # the length of the table of run-time numbers


class TooBig(Exception):
    """The program needs more parameters or numbers than there is room for."""


@dataclass(frozen=True)
class Tile:
    """A tile variable. A tame one holds small integers, and its zeros may have either sign."""

    name: str
    dtype: fr.DType
    shape: tuple
    note: str
    tame: bool = True
    mutable: bool = False

    @property
    def var(self):
        return ir.Var(self.name)


@dataclass(frozen=True)
class Counter:
    """A variable of the index type, which is from 0 to below `count`."""

    var: ir.Expr
    count: int


class TileMemory(Expressions):
    def __init__(self, seed, attempt):
        chooser = random.Random(f"{seed} {attempt}")
        index, rng = chooser.choice([fr.i32] * 3 + [fr.i64]), np.random.default_rng([seed, attempt])
        super().__init__(chooser, rng, index, cooperative=True, faults=False)
        self.pick = chooser.choice
        self.neatness = (1, 0.5, 1, 0.1)[seed // 2 % 4]  # how often an access suits the fast paths
        self.fills = 0.3  # how often a load has a fill other than 0
        self.may_fault = seed % 7 == 6
        self.groups = self.pick([1, 1, 2, 3])
        self.buffers, self.args, self.declarations, self.body = [], [], [], []
        self.views, self.notes, self.loose_zeros = {}, {}, set()
        self.names = (f"v{number}" for number in itertools.count())
        self.tiles, self.counters, self.numbers = [], [], []
        self.group_id = ir.Id(ir.IdKind.GROUP_ID)
        self.buffers.append(ir.BufferDecl("p0", 0, Access.READ_ONLY, MemoryKind.PUSH, fr.i32))
        self.args.append(np.int32(0))
        self.table = self.parameter(np.zeros((1, _NUMBERS), np.int64), fr.i64, neat=True)
        self.readable.append(self.parameter(sample(rng, fr.i32, (2, 9)), fr.i32, neat=True))

    def neat(self):
        return self.chance(self.neatness)

    def declare(self, kind, dtype, shape, note, *fields, **flags):
        tile = Tile(next(self.names), dtype, shape, note[:200], **flags)
        self.body.append(kind(tile.name, *fields))
        self.tiles.append(tile)
        return tile

    def let(self, value, dtype, shape, note, **flags):
        return self.declare(ir.Let, dtype, shape, note, value, **flags)

    def hidden(self, *values, at=None):
        """The value, or the one of several that `at` chooses, loaded from the table."""
        first = len(self.numbers)
        self.numbers += values
        if len(self.numbers) > _NUMBERS:
            raise TooBig
        signed = [(n + 2**63) % 2**64 - 2**63 for n in self.numbers]
        self.views[1].of(self.args[1])[0, : len(signed)] = signed
        place = self.number(first) if at is None else apply(Op.ADD, at, self.number(first))
        return ir.Cast(self.index_type, ir.Load(self.table.name, [self.number(0), place]))

    def integer(self, value):
        """A number of the index type, which the compiler may or may not know."""
        if self.chance(0.6):
            return self.number(value)
        if self.chance(0.4):
            return self.hidden(value)
        return apply(Op.ADD, ir.Cast(self.index_type, ir.Load("p0")), self.number(value))

    def far(self):
        dtype, value = self.pick(_FAR)
        if self.chance(0.3):
            return ir.Const.of(value, dtype)
        return ir.Cast(dtype, self.hidden(value).value)

    # Arrays

    def parameter(self, values, dtype, *, neat, note=None, tame=False):
        """An array parameter. One with a `note` is an output."""
        if (slot := len(self.args)) == 30:
            raise TooBig
        if neat:
            view = View(values.shape, gap=self.pick([0, 0, 0, 16, 32]))
        else:
            skew, gap = self.pick([0, 0, 1, 2, 3, 4]), self.pick([0, 0, 1, 3, 8, 16])
            view = View(values.shape, skew, gap, self.pick([1] * 7 + [2]), self.chance(0.2))
        if slot < 3:  # `run_on` cannot give the length of a strided view, which these may be asked
            view = View(values.shape)
        access = (Access.READ_WRITE, MemoryKind.GLOBAL)
        if not note:
            access = (Access.READ_ONLY, MemoryKind.READONLY)
        self.buffers.append(ir.BufferDecl(name := f"p{slot}", slot, *access, dtype))
        self.declarations.append(ir.DeclareRank(name, values.ndim))
        self.args.append(view.base(values))
        self.views[slot] = view
        self.notes |= {slot: note} if note else {}
        self.loose_zeros |= {slot} if tame else set()
        return Array(name, dtype, values.shape)

    def shared(self, dtype, shape):
        name, count = f"s{len(self.buffers)}", math.prod(shape)
        self.buffers.append(
            ir.BufferDecl(name, 0, Access.READ_WRITE, MemoryKind.SHARED, dtype, count)
        )
        self.declarations.append(ir.DeclareShape(name, shape))
        return Array(name, dtype, shape)

    def values(self, dtype, shape, *, tame):
        if not tame:
            return sample(self.rng, dtype, shape)
        low = 0 if dtype.dtype.kind in "ub" else -4
        if dtype is fr.i8 and self.chance(0.3):
            return self.rng.integers(-128, 128, shape).astype(dtype)
        return self.rng.integers(low, 2 if dtype is fr.bool_ else 5, shape).astype(dtype)

    # Places

    def _place(self, shape, neat, unit=1):
        """The shape of an array whose columns are a multiple of `unit`, and a tile's index in it.

        The tile moves with the workgroup and with each open loop.
        """
        movers = [Counter(self.group_id, self.groups), *self.counters[-2:]]
        extents, at = [1, *shape], [None, None, None]
        for mover in movers:
            if mover.count < 2 or self.chance(0.15):
                continue
            axis, step = self.pick([0, 1, 1, 2, 2]), mover.var
            if self.chance(0.2):  # as through a page table
                step = self.hidden(*self.random.sample(range(mover.count), mover.count), at=step)
            step = apply(Op.MUL, step, self.number(extents[axis]))
            at[axis] = apply(Op.ADD, at[axis], step) if at[axis] else step
            extents[axis] *= mover.count
        has_leading = at[0] or self.chance(0.2)
        for axis in 1, 2:
            shift = self.pick([0, 0, 0, 32] if neat else [0, 0, 1, 3, 8, 16, -1, -5, -16])
            slack = self.pick([0, 0, 32] if neat else [0, 0, 1, 5, -1, -3, -8, -11, -16])
            extents[axis] = max(extents[axis] + shift + slack, 1)
            if at[axis] is None or shift:
                start = self.number(shift) if neat else self.integer(shift)
                at[axis] = apply(Op.ADD, at[axis], start) if at[axis] else start
            if not neat and self.chance(0.15):
                at[axis] = ir.Cast(self.pick([*INTEGERS, fr.i16]), at[axis])
            if not neat and self.chance(0.04):
                at[axis] = self.far()
        extents[2] = -(-extents[2] // unit) * unit
        if not has_leading:
            return tuple(extents[1:]), at[1:]
        at[0] = at[0] or self.integer(0)
        if self.may_fault and self.chance(0.3):
            at[0] = self.pick([apply(Op.ADD, at[0], self.number(self.pick([-1, 1]))), self.far()])
        if self.chance(0.2):
            return (2, *extents), [self.integer(1), *at]
        return tuple(extents), at

    def _row_numbers(self, count, height, neat, *, repeats):
        """A tile of (count, 1) rows, most of which are below `height`."""
        dtype = self.pick([fr.i32] * 4 + [fr.i64, fr.u32, fr.u64, fr.i16])
        counter = self.counters[-1] if self.counters else Counter(self.number(0), 1)
        choices = np.arange(height) if neat else np.arange(-2, height + 2)
        if not repeats:
            choices = np.arange(choices[0], max(choices[-1] + 1, count))
        rows = np.concatenate(
            [self.rng.choice(choices, count, repeats) for _ in range(max(counter.count, 1))]
        )
        if not neat and dtype.itemsize == 8:
            rows[self.rng.integers(len(rows))] += 2**32
        array = self.parameter(rows.astype(dtype)[:, None], dtype, neat=neat)
        at = [apply(Op.MUL, counter.var, self.number(count)), self.number(0)]
        name = next(self.names)
        self.body.append(ir.TileLoad(name, array.name, at, (count, 1), ir.Const(dtype, 0)))
        return ir.Var(name)

    def _limit(self, height, neat):
        if not self.chance(0.1 if neat else 0.3):
            return None
        if self.chance(0.15):
            return self.far()
        return self.integer(self.pick([height, height - 1, height - 9, height // 2, height + 7]))

    def _source(self, shape, unit=1):
        """For a load: the array's shape, whether it is neat, the index, `rows` and some words."""
        neat = self.neat()
        extents, at = self._place(shape, neat, unit)
        if gathers := self.chance(0.15):
            at[-2] = self._row_numbers(shape[0], extents[-2], neat, repeats=True)
        limit = self._limit(extents[-2], neat)
        words = ["neat" if neat else "ragged", *["gather"] * gathers, *["rows="] * bool(limit)]
        return extents, neat, at, limit, " ".join(words)

    # Loads and stores

    def load(self, dtype, shape, *, tame=True):
        extents, neat, at, limit, words = self._source(shape)
        array = self.parameter(self.values(dtype, extents, tame=tame), dtype, neat=neat)
        fill = ir.Const(dtype, 0)
        if self.chance(self.fills):
            fill = self.integer(self.pick([1, 3])) if tame else self.constant(self.pick(DTYPES))
        note = f"load({array.name} {dtype}{list(shape)} {words})"
        fields = array.name, at, shape, fill, limit
        return self.declare(ir.TileLoad, dtype, shape, note, *fields, tame=tame)

    def dequantize(self, dtype, shape, *, tame=True):
        assert dtype in FLOATS
        extents, neat, at, limit, words = self._source(shape, 32)
        kind, rng = self.pick(list(fr.QuantDType)), self.rng
        blocks = (*extents[:-1], extents[-1] // 32)
        scales = (rng.choice([1, 2, -1], blocks) if tame else rng.normal(0, 9, blocks)).astype("f2")
        if kind is fr.QuantDType.INT8:
            data = self.values(fr.i8, extents, tame=tame)
        elif kind is fr.QuantDType.INT4:
            data = rng.integers(0, 256, (*extents[:-1], extents[-1] // 2), np.uint8)
        elif tame:
            data = rng.integers(-4, 5, extents).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
            scales = rng.integers(127, 129, blocks, np.uint8)
        else:
            data = rng.choice(np.uint8([n for n in range(256) if n & 127 != 127]), extents)
            scales = rng.choice(np.uint8([*range(100, 150), 20, 240]), blocks)
        types = {"int8": fr.i8, "uint8": fr.u8, "float16": fr.f16}
        planes = [self.parameter(x, types[x.dtype.name], neat=neat).name for x in (data, scales)]
        note = f"dequantize({planes[0]} {kind.name} {dtype}{list(shape)} {words})"
        fields = *planes, at, shape, dtype, limit
        return self.declare(ir.TileDequantize, dtype, shape, note, *fields, tame=tame)

    def output(self, dtype, extents, note, *, neat, tame):
        """An output with a matrix for each workgroup and some iterations, and that one's index."""
        leading, at = [], []
        if self.groups > 1 or self.chance(0.3):
            leading, at = [self.groups], [self.group_id]
        if self.counters:
            leading.append(3)
            at.append(apply(Op.MOD, self.counters[-1].var, self.number(3)))
        values = self.values(dtype, (*leading, *extents), tame=True)
        return self.parameter(values, dtype, neat=neat, note=note, tame=tame), at

    def store(self, tile, *, loose=False):
        """Stores a tile in an output of its own. With `loose`, its zeros may have either sign."""
        neat, extents, at = self.neat(), [], []
        dtype = tile.dtype if self.chance(0.75) else self.pick([*FLOATS, *FLOATS, *DTYPES])
        for side in tile.shape:
            shifts, slacks = ([0, 0, 16], [0, 0, 16]) if neat else ([0, 1, 8, -3], [0, 2, -1, -5])
            shift = self.pick(shifts) if side > 1 else self.pick([0, 2])
            extents.append(max(side + shift + self.pick(slacks), shift + 1))
            at.append(self.number(shift) if neat else self.integer(shift))
        if not neat and self.chance(0.05):
            at[self.pick([0, 1])] = self.far()
        if scatters := self.chance(0.12):
            at[0] = self._row_numbers(tile.shape[0], extents[0], neat, repeats=False)
        limit = self._limit(extents[0], neat)
        note = f"{'scatter' if scatters else 'store'}{' rows=' * bool(limit)} of {tile.note}"
        array, leading = self.output(dtype, extents, note, neat=neat, tame=tile.tame or loose)
        if leading and self.may_fault and self.chance(0.1):
            leading[-1] = self.pick([self.integer(-1), self.far()])
        self.body.append(ir.TileStore(array.name, [*leading, *at], tile.var, limit))
