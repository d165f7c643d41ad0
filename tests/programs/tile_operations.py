"""The part of the tile generator that computes tiles: elementwise work, reductions and products."""

import math

import ferrule as fr
from ferrule import ir
from ferrule.ir import Op
from ferrule.ir._walk import nodes
from programs.expressions import GROUP, apply
from programs.tile_memory import TileMemory
from programs.values import DTYPES, FLOATS, NUMBERS

_WARPGROUPS = [(128, 1, 1), (128, 1, 1), (256, 1, 1), (256, 1, 1), (32, 4, 1)]
_OTHER_GROUPS = [
    *((n, 1, 1) for n in (32, 32, 64, 64, 96, 128, 160, 512, 1024)),
    *((8, 4, 1), (16, 2, 2), (24, 4, 1), (32, 3, 2)),
]
OPERAND_TYPES = (fr.f32, fr.f16, fr.bf16, fr.i8)
TAME_TYPES = (fr.f32, fr.f32, fr.f16, fr.bf16, fr.i8, fr.i32)
_WEIGHTS = {Op.POW: 300, Op.RANDOM: 30, Op.MOD: 30, Op.FLOOR_DIV: 30}


def sum_type(dtype):
    return fr.i32 if dtype is fr.i8 else fr.f32


def _broadcasts(shape, to):
    return all(side in (1, full) for side, full in zip(shape, to, strict=True))


def small(value):
    """An i32 from -3 to 4 that depends on the value."""
    low_bits = apply(Op.AND, ir.Cast(fr.i32, value), ir.Const(fr.i32, 7))
    return apply(Op.SUB, low_bits, ir.Const(fr.i32, 3))


class TileOperations(TileMemory):
    def __init__(self, seed, attempt, *, warpgroups):
        """`warpgroups` gives 128 or 256 threads and rows in multiples of 64, as wgmma needs."""
        super().__init__(seed, attempt)
        self.is_large = seed % 3 == 2
        self.group = self.pick(_WARPGROUPS if warpgroups else _OTHER_GROUPS)
        self.size = math.prod(self.group)
        heights = [64] if warpgroups else [16, 32, 48, 64]
        self.sides = [16, 16, 32, 32, 48, 64]
        if self.is_large:
            heights = [128, 128, 256, *([192] if warpgroups else [80, 96])]
            self.sides += [64, 64, 128, 128, 256]
        self.rows = self.pick([n for n in heights if n <= 2 * self.size + 64])
        self.used = set()  # the names of the tiles that something reads
        self.leaves = []  # the tiles that a wild expression may read

    # Shapes and variables

    def _slots(self, shape):
        """How many of a tile's elements each thread of a GPU holds."""
        return 2 * -(-shape[0] * 2 // self.size) * -(-shape[1] // 4)

    def _side(self, rows, thin=0.0):
        """A number of columns that leaves a tile of so many rows room in a GPU's registers."""
        most = 128 if self.is_large and self.size <= 256 else 64 if self.size <= 512 else 16
        sides = [n for n in self.sides if self._slots((rows, n)) <= most]
        return 1 if self.chance(thin) else self.pick(sides or [16])

    def _shape(self, thin=0.12):
        if self.tiles and self.chance(0.4):
            return self.pick(self.tiles).shape
        rows = self.rows if self.chance(0.7) else self.pick(self.sides[:6])
        return 1 if self.chance(thin) else rows, self._side(rows, thin)

    def _use(self, tile):
        self.used.add(tile.name)
        return tile.var

    def _unused(self, tiles):
        return [tile for tile in tiles if tile.mutable or tile.name not in self.used]

    def _store_unused(self, tiles):
        for tile in self._unused(tiles):
            self.store(tile)

    def _existing(self, fits):
        tiles = [tile for tile in self.tiles if fits(tile)]
        return self.pick(tiles) if tiles else None

    # Elementwise work

    def _tame(self, dtype, shape, depth=2):
        """An expression of small integers, of f32 or i32, which broadcasts to `shape`."""

        def part():
            return self._tame(dtype, shape, depth - 1)

        roll = self.random.random()
        if depth and roll < 0.6:
            return apply(
                self.pick([Op.ADD, Op.ADD, Op.SUB, Op.MUL, Op.MAX, Op.MIN]), part(), part()
            )
        if depth and roll < 0.75:
            return apply(
                Op.SELECT, apply(self.pick([Op.LT, Op.GE]), part(), part()), part(), part()
            )
        if self.chance(0.15):
            return ir.Cast(dtype, self.counters[-1].var if self.counters else self.integer(2))
        tile = self._existing(lambda tile: _broadcasts(tile.shape, shape))
        if not tile or self.chance(0.25):
            sides = tuple(self.pick([side, side, 1]) for side in shape)
            if self.chance(0.5):
                tile = self.declare(ir.TileIndex, fr.i32, sides, "index", sides, self.pick([0, 1]))
            else:
                tile = self.load(self.pick(TAME_TYPES), sides)
        value = self._use(tile)
        return ir.Cast(dtype, value if tile.note.startswith("load") and tile.tame else small(value))

    def _computed(self, dtype, shape, **flags):
        wide = fr.f32 if dtype in FLOATS else fr.i32
        value = ir.TileFill(shape, ir.Cast(dtype, self._tame(wide, shape)))
        return self.let(value, dtype, shape, f"map({dtype}{list(shape)})", **flags)

    def _leaf(self, dtype, level):
        if not self.leaves or self.chance(0.2):
            return super()._leaf(dtype, level)
        tile = self.pick(self.leaves)
        value = ir.Cast(fr.i32, tile.var) if tile.tame and tile.dtype in FLOATS else tile.var
        return ir.Cast(dtype, value)

    def indices(self, array, level, width=1):
        leaves, self.leaves = self.leaves, []
        at = super().indices(array, level, width)
        self.leaves = leaves
        return at

    def _wild(self):
        """Any operators, on any types and values."""
        shape, dtype = self._shape(), self.pick([*NUMBERS, *DTYPES])
        self.load(self.pick(DTYPES), shape, tame=False)
        if self.chance(0.5):
            self.load(self.pick(DTYPES), self.pick([(shape[0], 1), (1, shape[1])]), tame=False)
        self.leaves = [tile for tile in self.tiles if _broadcasts(tile.shape, shape)][-3:]
        while True:
            statement = ir.Let("", value := self.of(dtype, GROUP))
            parts = list(nodes([statement]))
            names = {node.name for node in parts if isinstance(node, ir.Var)}
            ops = [node.op for node in parts if isinstance(node, ir.Apply)]
            if names and self._slots(shape) * sum(_WEIGHTS.get(op, 2) for op in ops) < 3000:
                break
        self.used |= names
        self.leaves = []
        note = f"map({dtype}{list(shape)} {' '.join(op.name.lower() for op in ops)})"
        return self.let(ir.TileFill(shape, value), dtype, shape, note, tame=False)

    def _copy(self):
        """A load whose elements go to a store as they are."""
        if self.chance(0.5):
            self.store(self.dequantize(self.pick(FLOATS), self._shape(), tame=False), loose=True)
            self.tiles.pop()
        else:
            self.load(self.pick(DTYPES), self._shape(), tame=False)

    def _transposed(self, tile):
        fields = tile.dtype, tile.shape[::-1], f"{tile.note}.T", self._use(tile)
        return self.declare(ir.TileTranspose, *fields, tame=tile.tame)

    def _transpose(self):
        tile = self._existing(lambda tile: self._slots(tile.shape[::-1]) <= 64)
        if not tile or self.chance(0.4):
            shape = self.pick([1, 16, 32, 48]), self.pick([1, 16, 32, 64])
            tile = self.load(self.pick(DTYPES), shape, tame=False)
        self._transposed(tile)

    def _reduced(self, op, tile):
        fields = tile.dtype, (tile.shape[0], 1), f"row_{op.name.lower()}({tile.note})"
        return self.declare(ir.TileReduce, *fields, op, self._use(tile), tame=tile.tame)

    def _reduce(self):
        op, dtype = self.pick([Op.ADD, Op.MAX, Op.MIN]), self.pick([fr.f32, fr.f32, *NUMBERS])
        tile = self._existing(lambda tile: tile.dtype is dtype and tile.tame)
        if not tile or self.chance(0.4):
            tile = self.load(dtype, self._shape(), tame=dtype is fr.f32 and op is Op.ADD)
        result = self._reduced(op, tile)
        if dtype is fr.f32 and not tile.tame:  # its zeros have either sign, so nothing may use it
            self.store(self.tiles.pop(), loose=True)
        elif self.chance(0.5):
            value, note = apply(Op.SUB, tile.var, self._use(result)), f"x - {result.note}"
            self.let(value, dtype, tile.shape, note, tame=tile.tame)

    # Products

    def _operand(self, dtype, shape, *, nested=False):
        if not nested and self.chance(0.35):
            return self._transposed(self._operand(dtype, shape[::-1], nested=True))
        roll = self.random.random()
        old = self._existing(lambda t: (t.dtype, t.shape, t.tame) == (dtype, shape, True))
        if old and self.chance(0.4):
            return old
        if roll < 0.55 or self._slots(shape) > 128:
            return self.load(dtype, shape)
        if roll < 0.67 and dtype in FLOATS:
            return self.dequantize(dtype, shape)
        if roll < 0.8:
            narrow = self.load(self.pick([fr.f16, fr.bf16, fr.i8, fr.u8, fr.f32]), shape)
            return self.let(
                ir.Cast(dtype, self._use(narrow)), dtype, shape, f"{dtype}({narrow.note})"
            )
        if roll < 0.88 and not nested:
            inner = self._dot(self.pick(OPERAND_TYPES), shape, 16)
            value = self._use(inner)
            value = ir.Cast(dtype, value if self.chance(0.5) else small(value))
            return self.let(value, dtype, shape, f"{dtype}(dot)")
        return self._computed(dtype, shape)

    def _dot(self, dtype, shape, depth, sums=None, a=None, b=None):
        a = a or self._operand(dtype, (shape[0], depth))
        b = b or self._operand(dtype, (depth, shape[1]))
        note = f"dot({a.note[:90]}, {b.note[:90]}{', sums' * bool(sums)})"
        operands = self._use(a), self._use(b), sums
        result = self.declare(ir.TileDot, sum_type(dtype), shape, note, *operands)
        if self.chance(0.15):  # an operand that elementwise work reads too
            tile = self.pick([a, b])
            if self._slots(tile.shape) <= 64:
                wide = sum_type(dtype)
                value = apply(Op.ADD, ir.Cast(wide, tile.var), ir.Const.of(1, wide))
                self.let(value, wide, tile.shape, f"1 + the operand {tile.note}")
        return result

    def _product(self):
        dtype, shape = self.pick(OPERAND_TYPES), self._shape(thin=0.07)
        sums = self._tame(sum_type(dtype), shape, 1) if self.chance(0.5) else None
        self._dot(dtype, shape, self._side(shape[0], thin=0.05), sums)
