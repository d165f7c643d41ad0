"""Seeded programs on tiles that are well typed, free of races, and defined bit for bit.

Products and sums of floats take only small integers, so their order cannot matter. The interpreter
checks that, and a program that fails the check is drawn again. Run this module with a seed to list
that seed's program.
"""

import itertools
import math
import sys
from contextlib import contextmanager, suppress

import ferrule as fr
from ferrule import ir
from ferrule.ir import Op
from ferrule.ir._walk import nodes
from programs.expressions import GROUP, apply
from programs.tile_case import TileCase
from programs.tile_interpreter import OrderMatters
from programs.tile_memory import Counter, TileMemory, TooBig
from programs.values import DTYPES, FLOATS, NUMBERS

# Even seeds take four or eight SIMD groups, and rows in multiples of 64, as CUDA's wgmma needs.
_WARPGROUPS = [(128, 1, 1), (128, 1, 1), (256, 1, 1), (256, 1, 1), (32, 4, 1)]
_OTHER_GROUPS = [
    *((n, 1, 1) for n in (32, 32, 64, 64, 96, 128, 160, 512, 1024)),
    *((8, 4, 1), (16, 2, 2), (24, 4, 1), (32, 3, 2)),
]
_OPERAND_TYPES = (fr.f32, fr.f16, fr.bf16, fr.i8)
_TAME_TYPES = (fr.f32, fr.f32, fr.f16, fr.bf16, fr.i8, fr.i32)
_WEIGHTS = {Op.POW: 300, Op.RANDOM: 30, Op.MOD: 30, Op.FLOOR_DIV: 30}
_SHARED_BYTES = 6 << 10


def generate_tiles(seed):
    for attempt in itertools.count():
        with suppress(TooBig, OrderMatters):
            case = _Generator(seed, attempt).case()
            if case.expected:
                return case


def _sum_type(dtype):
    return fr.i32 if dtype is fr.i8 else fr.f32


def _broadcasts(shape, to):
    return all(side in (1, full) for side, full in zip(shape, to, strict=True))


class _Generator(TileMemory):
    def __init__(self, seed, attempt):
        super().__init__(seed, attempt)
        self.seed, self.is_large = seed, seed % 3 == 2
        self.group = self.pick(_OTHER_GROUPS if seed % 2 else _WARPGROUPS)
        self.size = math.prod(self.group)
        heights = [16, 32, 48, 64] if seed % 2 else [64]
        self.sides = [16, 16, 32, 32, 48, 64]
        if self.is_large:
            heights = [128, 128, 256, *([80, 96] if seed % 2 else [192])]
            self.sides += [64, 64, 128, 128, 256]
        self.rows = self.pick([n for n in heights if n <= 2 * self.size + 64])
        self.used, self.depth, self.shared_bytes = set(), 0, 0
        self.leaves = []  # the tiles that a wild expression may read

    def case(self):
        x, y, z = (ir.Id(ir.IdKind.LOCAL_ID, axis) for axis in range(3))
        row = apply(Op.ADD, y, apply(Op.MUL, z, self.number(self.group[1])))
        member = apply(Op.ADD, x, apply(Op.MUL, row, self.number(self.group[0])))
        self.body += ir.Let("member", member), ir.Let("trace", ir.Cast(fr.u32, member))
        if self.chance(0.4):
            self.body.append(ir.DeclareStages(self.pick([1, 2, 3, 4, 8])))
        self.pick([self._product_loop, self._product_loop, self._attention, self._product])()
        while len(self.args) + len(self._unused(self.tiles)) < 17:
            self._statement()
        self._store_unused(self.tiles)
        array, at = self.output(
            fr.u32, (1, self.size), "each thread's trace", neat=True, tame=False
        )
        at += self.number(0), ir.Var("member")
        self.body.append(ir.Store(array.name, at, ir.Var("trace")))
        checked = self.may_fault or self.chance(0.6)
        entry = [*self.declarations, *self.body]
        return TileCase(
            ir.Program(self.buffers, self.group, entry, checked=checked, index=self.index_type),
            self.args,
            (self.groups * self.group[0], *self.group[1:]),
            self.group,
            seed=self.seed,
            views=self.views,
            notes=self.notes,
            loose_zeros=frozenset(self.loose_zeros),
            is_large=self.is_large,
        )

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
                tile = self.load(self.pick(_TAME_TYPES), sides)
        value = self._use(tile)
        return ir.Cast(
            dtype, value if tile.note.startswith("load") and tile.tame else _small(value)
        )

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
            inner = self._dot(self.pick(_OPERAND_TYPES), shape, 16)
            value = self._use(inner)
            value = ir.Cast(dtype, value if self.chance(0.5) else _small(value))
            return self.let(value, dtype, shape, f"{dtype}(dot)")
        return self._computed(dtype, shape)

    def _dot(self, dtype, shape, depth, sums=None, a=None, b=None):
        a = a or self._operand(dtype, (shape[0], depth))
        b = b or self._operand(dtype, (depth, shape[1]))
        note = f"dot({a.note[:90]}, {b.note[:90]}{', sums' * bool(sums)})"
        operands = self._use(a), self._use(b), sums
        result = self.declare(ir.TileDot, _sum_type(dtype), shape, note, *operands)
        if self.chance(0.15):  # an operand that elementwise work reads too
            tile = self.pick([a, b])
            if self._slots(tile.shape) <= 64:
                wide = _sum_type(dtype)
                value = apply(Op.ADD, ir.Cast(wide, tile.var), ir.Const.of(1, wide))
                self.let(value, wide, tile.shape, f"1 + the operand {tile.note}")
        return result

    def _product(self):
        dtype, shape = self.pick(_OPERAND_TYPES), self._shape(thin=0.07)
        sums = self._tame(_sum_type(dtype), shape, 1) if self.chance(0.5) else None
        self._dot(dtype, shape, self._side(shape[0], thin=0.05), sums)

    def _variable(self, dtype, shape, note):
        if self.chance(0.7):
            value = ir.TileFill(shape, ir.Const.of(self.pick([0, 0, 1]), dtype))
        else:
            value = self._use(self.load(dtype, shape))
        return self.let(value, dtype, shape, note, mutable=True)

    def _describe(self, variable, note):
        object.__setattr__(variable, "note", note)

    def _product_loop(self):
        dtype, shape = self.pick(_OPERAND_TYPES), (self.rows, self._side(self.rows))
        depth, sums = self._side(self.rows), self._variable(_sum_type(dtype), shape, "sums")
        fixed = {}
        if self.chance(0.3):
            name, sides = self.pick([("a", (shape[0], depth)), ("b", (depth, shape[1]))])
            fixed[name] = self._operand(dtype, sides)

        def accumulate():
            with self._loop() as count:
                self._perhaps_more()
                product = self._dot(dtype, shape, depth, sums.var, **fixed)
                self.body.append(ir.Assign(sums.name, self._use(product)))
                self._perhaps_more()
            self._describe(sums, f"{count} x {product.note}")

        if self.chance(0.2):
            with self._loop([2, 3]):
                accumulate()
        else:
            for _ in range(self.pick([1, 1, 1, 2])):
                accumulate()

    def _attention(self):
        """Two products in a loop, with row reductions and a mask between them."""
        dtype, rows = self.pick(_OPERAND_TYPES), self.rows
        wide, (width, keys) = _sum_type(dtype), (min(self._side(rows), 128) for _ in range(2))
        queries = self.load(dtype, (rows, width))
        peak = self._variable(wide, (rows, 1), "a running row_max of scores")
        sums = self._variable(wide, (rows, width), f"attention {dtype}{[rows, keys, width]}")
        with self._loop([1, 2, 3, 5]):
            k, v = (self.load(dtype, (keys, width)) for _ in range(2))
            scores = self._dot(dtype, (rows, keys), width, a=queries, b=self._transposed(k))
            scores = self.let(self._use(scores), wide, scores.shape, "scores", mutable=True)
            self.tiles.pop()
            with self._when():
                row, column = (
                    self.declare(ir.TileIndex, fr.i32, sides, "index", sides, axis)
                    for axis, sides in enumerate([(rows, 1), (1, keys)])
                )
                seen = apply(Op.LE, self._use(column), self._use(row))
                masked = apply(Op.SELECT, seen, scores.var, ir.Const.of(-9, wide))
                self.body.append(ir.Assign(scores.name, masked))
            raised = apply(Op.MAX, peak.var, self._use(self._reduced(Op.MAX, scores)))
            self.body.append(ir.Assign(peak.name, raised))
            weights = ir.Cast(dtype, _small(apply(Op.SUB, scores.var, peak.var)))
            weights = self.let(weights, dtype, scores.shape, "weights")
            odd = ir.Cast(wide, apply(Op.AND, ir.Cast(fr.i32, peak.var), ir.Const(fr.i32, 1)))
            decay = apply(Op.SUB, apply(Op.ADD, odd, odd), ir.Const.of(1, wide))
            total = self._dot(dtype, sums.shape, keys, apply(Op.MUL, sums.var, decay), weights, v)
            self.body.append(ir.Assign(sums.name, self._use(total)))

    # Variables

    def _assign(self):
        variable = self._existing(lambda tile: tile.mutable)
        if not variable or self.chance(0.2):
            variable = self._computed(self.pick(_TAME_TYPES), self._shape(), mutable=True)
        dtype, shape, roll = variable.dtype, variable.shape, self.random.random()
        if roll < 0.3:  # the old value outlives the assignment
            self.let(variable.var, dtype, shape, f"a copy of {variable.note}")
        if roll < 0.6:
            value = self._tame(self.pick([fr.f32, fr.i32]), shape)
        elif roll < 0.7 and shape[0] == shape[1]:
            value = self._use(self._transposed(variable))
        elif roll < 0.8 and dtype is fr.f32 and shape[1] <= 64:
            value = self._use(self._dot(dtype, shape, shape[1], a=variable))
        else:
            value = self._use(self.load(dtype, shape))
        self.body.append(ir.Assign(variable.name, value))

    def _swap(self):
        dtype, shape = self.pick(_TAME_TYPES), self._shape()
        first, second = (self._computed(dtype, shape, mutable=True) for _ in range(2))
        with self._loop([1, 2, 3]):
            old = self.let(first.var, dtype, shape, "swapped")
            new = self.pick([second.var, ir.Cast(dtype, _small(second.var))])
            self.body += ir.Assign(first.name, new), ir.Assign(second.name, self._use(old))

    # Memory that tiles and single threads both use

    def _exchange(self):
        """Stores and loads of one array, with no barrier of the program's own between them."""
        dtype = self.pick([*_TAME_TYPES, fr.i64, fr.u8])
        shape = self.pick([16, 32, 48, 1]), self.pick([16, 32, 1])
        nbytes, tile = math.prod(shape) * dtype.itemsize, self._computed(dtype, shape)
        if self.shared_bytes + nbytes <= _SHARED_BYTES and self.chance(0.6):
            self.shared_bytes += nbytes
            array, leading, where = self.shared(dtype, shape), [], "shared"
        else:
            note, where = "stored, then changed by threads", "global"
            array, leading = self.output(dtype, shape, note, neat=self.neat(), tame=True)
        corner = [*leading, self.number(0), self.number(0)]
        self.body.append(ir.TileStore(array.name, corner, self._use(tile)))
        if self.chance(0.6):
            self._each_element(array, leading, shape)
        if self.chance(0.3):
            moved = [*leading, self.integer(self.pick([1, -2])), self.integer(self.pick([0, 3]))]
            self.body.append(ir.TileStore(array.name, moved, tile.var))
        at = [*leading, *(self.integer(self.pick([0, 0, 1, -3])) for _ in range(2))]
        sides = self.pick([shape, shape[::-1], (16, 16)])
        fields = array.name, at, sides, ir.Const.of(2, dtype)
        back = self.declare(ir.TileLoad, dtype, sides, f"read back from {where}", *fields)
        if dtype in _OPERAND_TYPES and self.chance(0.5):
            self._dot(dtype, (self.rows, sides[1]), sides[0], b=back)

    def _each_element(self, array, leading, shape):
        number, width = ir.Var(name := next(self.names)), self.number(shape[1])
        mirrored = apply(Op.SUB, self.number(math.prod(shape) - 1), number)
        at = [*leading, apply(Op.FLOOR_DIV, mirrored, width), apply(Op.MOD, mirrored, width)]
        old = ir.Cast(fr.i32, ir.Load(array.name, at))
        body = [
            _traced(old),
            ir.Store(array.name, at, _small(apply(Op.ADD, old, ir.Cast(fr.i32, number)))),
        ]
        bounds = ir.Var("member"), self.number(math.prod(shape)), self.number(self.size)
        self.body.append(ir.For(name, *bounds, body))

    def _per_thread(self):
        trace, name = ir.Var("trace"), next(self.names)
        if self.chance(0.5):
            self.body += ir.Let(name, apply(Op.SIMD_SUM, trace)), _traced(ir.Var(name))
        else:
            some = apply(Op.LT, ir.Var("member"), self.number(self.pick([5, 32, 50])))
            self.body.append(ir.If(some, [_traced(self.integer(7))]))
        self.body += [ir.Barrier()] * self.chance(0.3)

    # Control flow

    @contextmanager
    def _block(self):
        outer, known = self.body, len(self.tiles)
        self.body, self.depth = [], self.depth + 1
        yield self.body
        self._store_unused(self.tiles[known:])
        self.body, self.depth = outer, self.depth - 1
        del self.tiles[known:]

    def _condition(self):
        counter = self.pick([*self.counters[-1:] * 3, Counter(self.group_id, self.groups)])
        value = self.integer(self.random.randrange(max(counter.count, 1)))
        return apply(self.pick([Op.EQ, Op.NE, Op.GE, Op.LE]), counter.var, value)

    @contextmanager
    def _when(self):
        condition = self._condition()
        with self._block() as block:
            yield
        self.body.append(ir.If(condition, block))

    @contextmanager
    def _loop(self, counts=(0, 1, 2, 2, 3, 4, 5, 7, 9)):
        count, name = self.pick(counts), next(self.names)
        stop, var, one = self.integer(count), ir.Var(name), self.number(1)
        if self.chance(0.2):  # each workgroup has its own count
            stop = apply(Op.SUB, stop, self.group_id)
        is_counted = self.may_fault or self.chance(0.88)
        self.counters.append(Counter(var, count))
        with self._block() as block:
            yield count
        self.counters.pop()
        if not is_counted:
            leave = ir.If(apply(Op.GE, var, stop), [ir.Break()])
            advance = ir.Assign(name, apply(Op.ADD, var, one))
            self.body += ir.Let(name, self.number(-1)), ir.Loop([advance, leave, *block])
        elif self.chance(0.15):
            down = self.number(-1)
            self.body.append(ir.For(name, apply(Op.SUB, stop, one), down, down, block))
        else:
            self.body.append(ir.For(name, self.number(0), stop, one, block))

    def _branch(self):
        condition, blocks = self._condition(), []
        for _ in range(self.pick([1, 2])):
            with self._block() as block:
                self.pick([self._assign, self._statement])()
            blocks.append(block)
        self.body.append(ir.If(condition, *blocks))

    def _repeat(self):
        with self._loop([0, 2, 3]):
            self._assign()
            self._perhaps_more()
            self._statement()

    def _perhaps_more(self):
        if self.chance(0.12):
            with self._when():
                self.body.append(self.pick([ir.Break, ir.Continue])())
        if self.chance(0.15):
            self._statement()

    def _statement(self):
        weights = {
            self._product: 4,
            self._wild: 3,
            self._copy: 2.5,
            self._reduce: 3,
            self._transpose: 1.5,
            self._assign: 2,
            self._exchange: 1.5,
            self._per_thread: 1,
        }
        if self.depth < 2:
            weights |= {self._branch: 1.5, self._repeat: 1, self._swap: 0.7}
        if not self.depth:
            weights |= {self._product_loop: 3}
        self.random.choices(list(weights), list(weights.values()))[0]()


def _small(value):
    """An i32 from -3 to 4 that depends on the value."""
    low_bits = apply(Op.AND, ir.Cast(fr.i32, value), ir.Const(fr.i32, 7))
    return apply(Op.SUB, low_bits, ir.Const(fr.i32, 3))


def _traced(value):
    """Hashes a value into the thread's `trace`."""
    mixed = apply(Op.MUL, ir.Var("trace"), ir.Const(fr.u32, 33))
    return ir.Assign("trace", apply(Op.ADD, mixed, ir.Cast(fr.u32, value)))


if __name__ == "__main__":
    print(generate_tiles(int(sys.argv[1])).listing())
