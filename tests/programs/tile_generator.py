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
from programs.expressions import apply
from programs.tile_case import TileCase
from programs.tile_interpreter import OrderMatters
from programs.tile_memory import Counter, TooBig
from programs.tile_operations import OPERAND_TYPES, TAME_TYPES, TileOperations, small, sum_type
from programs.values import FLOATS

_SHARED_BYTES = 6 << 10
GEMMS = 10_000  # each seed from here gives one bare loop of products, which a GPU overlaps the most


def generate_tiles(seed):
    for attempt in itertools.count():
        with suppress(TooBig, OrderMatters):
            case = _Generator(seed, attempt).case()
            if case.expected:
                return case


class _Generator(TileOperations):
    def __init__(self, seed, attempt):
        super().__init__(
            seed, attempt, warpgroups=seed % 2 == 0 or (seed >= GEMMS and seed % 8 != 7)
        )
        self.seed, self.depth, self.shared_bytes = seed, 0, 0

    def case(self):
        x, y, z = (ir.Id(ir.IdKind.LOCAL_ID, axis) for axis in range(3))
        row = apply(Op.ADD, y, apply(Op.MUL, z, self.number(self.group[1])))
        member = apply(Op.ADD, x, apply(Op.MUL, row, self.number(self.group[0])))
        self.body += ir.Let("member", member), ir.Let("trace", ir.Cast(fr.u32, member))
        if self.chance(0.4):
            self.body.append(ir.DeclareStages(self.pick([1, 2, 3, 4, 8])))
        if self.seed >= GEMMS:
            self._gemm()
        else:
            self.pick([self._product_loop, self._product_loop, self._attention, self._product])()
        while self.seed < GEMMS and len(self.args) + len(self._unused(self.tiles)) < 17:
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

    # Loops of products

    def _variable(self, dtype, shape, note):
        if self.chance(0.7):
            value = ir.TileFill(shape, ir.Const.of(self.pick([0, 0, 1]), dtype))
        else:
            value = self._use(self.load(dtype, shape))
        return self.let(value, dtype, shape, note, mutable=True)

    def _describe(self, variable, note):
        object.__setattr__(variable, "note", note)

    def _product_loop(self):
        dtype, shape = self.pick(OPERAND_TYPES), (self.rows, self._side(self.rows))
        depth, sums = self._side(self.rows), self._variable(sum_type(dtype), shape, "sums")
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

    def _gemm(self):
        """One or two products that sum in place and share their left operand."""
        dtype, self.fills = self.pick([fr.f16, fr.bf16, fr.i8] * 2 + [fr.f16, fr.f32]), 0.03
        depth, count = self.pick([16, 32, 32, 64, 64, 128]), self.pick([1, 1, 2])
        shape = self.rows, min(self._side(self.rows), 256 // count)

        def operand(sides, computed):
            if not self.chance(computed):
                is_turned = self.chance(0.45)
                tile = self.load(dtype, sides[::-1] if is_turned else sides)
                return self._transposed(tile) if is_turned else tile
            if dtype in FLOATS and self.chance(0.5):
                return self.dequantize(dtype, sides)
            other = self.load(self.pick([fr.f32, fr.i8]), sides)
            return self.let(
                ir.Cast(dtype, self._use(other)), dtype, sides, f"{dtype}({other.note})"
            )

        totals = [self._variable(sum_type(dtype), shape, "sums") for _ in range(count)]
        with self._loop([1, 2, 3, 4, 5, 6, 9, 13]) as iterations:
            a = operand((shape[0], depth), 0.35)
            for sums in totals:
                b = operand((depth, shape[1]), 0.1)
                product = self._dot(dtype, shape, depth, sums.var, a, b)
                self.body.append(ir.Assign(sums.name, self._use(product)))
                self._describe(sums, f"{iterations} x {product.note}")

    def _attention(self):
        """Two products in a loop, with row reductions and a mask between them."""
        dtype, rows = self.pick(OPERAND_TYPES), self.rows
        wide, (width, keys) = sum_type(dtype), (min(self._side(rows), 128) for _ in range(2))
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
            weights = ir.Cast(dtype, small(apply(Op.SUB, scores.var, peak.var)))
            weights = self.let(weights, dtype, scores.shape, "weights")
            odd = ir.Cast(wide, apply(Op.AND, ir.Cast(fr.i32, peak.var), ir.Const(fr.i32, 1)))
            decay = apply(Op.SUB, apply(Op.ADD, odd, odd), ir.Const.of(1, wide))
            total = self._dot(dtype, sums.shape, keys, apply(Op.MUL, sums.var, decay), weights, v)
            self.body.append(ir.Assign(sums.name, self._use(total)))

    # Variables

    def _assign(self):
        variable = self._existing(lambda tile: tile.mutable)
        if not variable or self.chance(0.2):
            variable = self._computed(self.pick(TAME_TYPES), self._shape(), mutable=True)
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
        dtype, shape = self.pick(TAME_TYPES), self._shape()
        first, second = (self._computed(dtype, shape, mutable=True) for _ in range(2))
        with self._loop([1, 2, 3]):
            old = self.let(first.var, dtype, shape, "swapped")
            new = self.pick([second.var, ir.Cast(dtype, small(second.var))])
            self.body += ir.Assign(first.name, new), ir.Assign(second.name, self._use(old))

    # Memory that tiles and single threads both use

    def _exchange(self):
        """Stores and loads of one array, with no barrier of the program's own between them."""
        dtype = self.pick([*TAME_TYPES, fr.i64, fr.u8])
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
        if dtype in OPERAND_TYPES and self.chance(0.5):
            self._dot(dtype, (self.rows, sides[1]), sides[0], b=back)

    def _each_element(self, array, leading, shape):
        number, width = ir.Var(name := next(self.names)), self.number(shape[1])
        mirrored = apply(Op.SUB, self.number(math.prod(shape) - 1), number)
        at = [*leading, apply(Op.FLOOR_DIV, mirrored, width), apply(Op.MOD, mirrored, width)]
        old = ir.Cast(fr.i32, ir.Load(array.name, at))
        body = [
            _traced(old),
            ir.Store(array.name, at, small(apply(Op.ADD, old, ir.Cast(fr.i32, number)))),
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


def _traced(value):
    """Hashes a value into the thread's `trace`."""
    mixed = apply(Op.MUL, ir.Var("trace"), ir.Const(fr.u32, 33))
    return ir.Assign("trace", apply(Op.ADD, mixed, ir.Cast(fr.u32, value)))


if __name__ == "__main__":
    print(generate_tiles(int(sys.argv[1])).listing())
