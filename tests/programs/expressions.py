"""Random IR expressions whose results are defined bit for bit."""

from dataclasses import dataclass

import ferrule as fr
from ferrule import ir
from ferrule.ir import Op
from programs.values import DTYPES, FLOATS, INTEGERS, NUMBERS, sample

# A `level` here is a uniformity: a value is the same in the whole workgroup, the same in each SIMD
# group, or free to differ in each thread.
GROUP, SIMD, THREAD = range(3)

_ARITHMETIC = (Op.ADD, Op.ADD, Op.SUB, Op.MUL, Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX)
_BITWISE = (Op.AND, Op.OR, Op.XOR)
_COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE)


def apply(op, *operands):
    return ir.Apply(op, operands)


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: fr.DType
    level: int
    control: int | None = None  # for a mutable variable, the level of the block that declares it


@dataclass(frozen=True)
class Array:
    name: str
    dtype: fr.DType
    shape: tuple
    level: int = GROUP  # the level of an element that is loaded at a uniform index


class Expressions:
    def __init__(self, random, rng, index, *, cooperative, faults):
        self.random, self.rng, self.index_type = random, rng, index
        self.cooperative, self.faults = cooperative, faults
        self.variables, self.readable, self.threads = [], [], 1

    def chance(self, probability):
        return self.random.random() < probability

    def number(self, value):
        return ir.Const.of(value, self.index_type)

    def constant(self, dtype):
        return ir.Const(dtype, int.from_bytes(sample(self.rng, dtype, (1,)).tobytes(), "little"))

    def any(self, level, depth=2):
        return self.of(self.random.choice(DTYPES), level, depth)

    def of(self, dtype, level, depth=2):
        if depth <= 0 or self.chance(0.15):
            return self._leaf(dtype, level)
        pick = self.random.choice

        def operands(*dtypes):
            return [self.of(one, level, depth - 1) for one in dtypes]

        if self.chance(0.1):
            return apply(Op.SELECT, *operands(fr.bool_, dtype, dtype))
        if self.chance(0.15) and (arrays := [a for a in self.readable if a.level <= level]):
            array = pick(arrays)
            return ir.Cast(dtype, ir.Load(array.name, self.indices(array, level)))
        if dtype is fr.bool_:
            return self.condition(level, depth)
        if self.chance(0.08):
            source = pick([t for t in DTYPES if t.itemsize == dtype.itemsize and t is not fr.bool_])
            (value,) = operands(source)
            if source in FLOATS:  # a NaN's bits are not defined
                value = apply(
                    Op.SELECT, apply(Op.ISNAN, ir.Cast(fr.f32, value)), ir.Const(source, 1), value
                )
            return ir.Bitcast(dtype, value)
        if dtype not in NUMBERS or self.chance(0.12):
            return ir.Cast(dtype, self.any(level, depth - 1))
        if self.chance(0.3 if dtype is fr.f32 else 0.15):  # f32 has twice the unary operators
            unary = (Op.SQRT, Op.RSQRT, Op.FLOOR, Op.RINT) if dtype is fr.f32 else (Op.NOT,)
            return apply(pick((Op.NEG, Op.ABS, *unary)), *operands(dtype))
        if dtype is fr.f32 and self.chance(0.15):
            op, types = pick([(Op.FMA, [dtype] * 3)] * 3 + [(Op.RANDOM, [fr.u64] * 2)])
            return apply(op, *operands(*types))
        if dtype in INTEGERS and self.chance(0.05):
            base, exponent = operands(dtype, dtype)
            if not self.faults:  # a negative exponent would fault
                exponent = apply(Op.AND, exponent, ir.Const.of(pick([3, 63]), dtype))
            return apply(Op.POW, base, exponent)
        binary = (Op.DIV, Op.MUL) if dtype is fr.f32 else (*_BITWISE, Op.SHL, Op.SHR)
        return apply(pick((*_ARITHMETIC, *binary)), *operands(dtype, dtype))

    def condition(self, level, depth=2):
        pick, roll = self.random.choice, self.random.random()
        if roll < 0.3:  # an id against a constant, as in a kernel's usual guard
            sides = [self.counting(level), self.number(pick([0, 1, 5, 16, 31, 32, 33, 64, 70]))]
            return apply(pick(_COMPARISONS), *self.random.sample(sides, 2))
        if roll < 0.45:
            return apply(pick(_BITWISE), *(self.of(fr.bool_, level, depth - 1) for _ in range(2)))
        if roll < 0.55:
            op, dtype = pick([(Op.NOT, fr.bool_), (Op.ISNAN, fr.f32)])
            return apply(op, self.of(dtype, level, depth - 1))
        if roll < 0.7:
            return ir.Cast(fr.bool_, self.below(pick([2, 3, 50]), level))
        dtype = pick(NUMBERS)
        return apply(pick(_COMPARISONS), *(self.of(dtype, level, depth - 1) for _ in range(2)))

    def _leaf(self, dtype, level):
        visible = [v for v in self.variables if v.level <= level]
        if self.chance(0.2) or not visible:
            return self.constant(dtype)
        if dtype in INTEGERS and self.chance(0.2):
            counting = ir.Cast(dtype, self.counting(level))
            return apply(Op.ADD, counting, self.constant(dtype)) if self.chance(0.4) else counting
        variable = self.random.choice([v for v in visible if v.dtype is dtype] or visible)
        return (
            ir.Var(variable.name)
            if variable.dtype is dtype
            else ir.Cast(dtype, ir.Var(variable.name))
        )

    def counting(self, level):
        """An id or a length, perhaps offset, scaled or masked, to exercise uniformity analysis."""
        pick, axis = self.random.choice, self.random.choice([0, 0, 0, 0, 1, 2])
        if level < THREAD or self.chance(0.15):
            array = pick(self.readable)
            ids = [ir.Id(ir.IdKind.GROUP_ID, axis), ir.Id(ir.IdKind.GROUP_COUNT, axis)]
            return pick([*ids, ir.Length(array.name), ir.Extent(array.name, len(array.shape) - 1)])
        value = pick(
            [
                ir.Id(ir.IdKind.GLOBAL_ID, axis),
                ir.Id(ir.IdKind.LOCAL_ID, axis),
                ir.Id(ir.IdKind.LANE_ID),
            ]
        )
        while self.chance(0.3):
            op = pick([Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.MOD, Op.FLOOR_DIV])
            value = apply(op, value, self.number(pick([1, 2, 3, 16, 31, 32, 63, 64, -1, -32])))
        return value

    def below(self, limit, level):
        dtype = self.random.choice(INTEGERS)
        return apply(Op.MOD, self.of(dtype, level, 1), ir.Const.of(limit, dtype))

    def indices(self, array, level, width=1):
        *rows, columns = array.shape
        return (
            *(self._index(n, level, 1) for n in rows),
            self._index(columns - width + 1, level, width),
        )

    def _index(self, limit, level, width):
        if self.faults and self.chance(0.1):
            wild = self.of(self.random.choice([*INTEGERS, fr.i8, fr.u16]), level, 1)
            edge = apply(
                Op.ADD,
                self.counting(level),
                self.number(self.random.choice([-3, limit - 40, limit - 1])),
            )
            return self.random.choice([wild, edge, edge])
        if level == THREAD and limit > 40 * width and self.chance(0.6):
            ids = [ir.Var("thread")] if limit > (self.threads + 8) * width else []
            start = self.random.choice([*ids, ir.Id(ir.IdKind.LANE_ID)])
            offset = ir.Cast(self.index_type, self.below(8, GROUP))
            return apply(Op.ADD, apply(Op.MUL, start, self.number(width)), offset)
        return (
            self.number(self.random.randrange(limit))
            if self.chance(0.2)
            else self.below(limit, level)
        )
