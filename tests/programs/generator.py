"""Seeded programs that are well typed, free of races, and sure to end.

A thread writes only its own elements, atomics on a contended element commute, and shared memory is
read only between two barriers. Some programs index out of bounds on purpose. Those have no `Loop`,
since a fault may end a `Loop` early. The result of an inexact function goes to an output of its
own, and nothing else depends on that result.
"""

import itertools
import math
import random
from contextlib import contextmanager

import numpy as np

import ferrule as fr
from ferrule import ir
from ferrule.ir import Access, MemoryKind, Op
from programs.case import Case
from programs.expressions import GROUP, SIMD, THREAD, Array, Expressions, Variable, apply
from programs.functions import INEXACT, INEXACT_OUTPUT
from programs.values import DTYPES, INTEGERS, NUMBERS, sample

_ANY_GROUPS = [
    (1, 1, 1),
    (7, 1, 1),
    (32, 1, 1),
    (48, 1, 1),
    (256, 1, 1),
    (8, 4, 1),
    (5, 3, 2),
    (40, 2, 1),
]
_ANY_GRIDS = [(1, 1, 1), (31, 1, 1), (33, 1, 1), (64, 1, 1), (101, 1, 1), (37, 3, 1), (9, 5, 3)]
_WHOLE_GROUPS = [
    (32, 1, 1),
    (64, 1, 1),
    (96, 1, 1),
    (256, 1, 1),
    (32, 2, 1),
    (32, 2, 2),
    (8, 4, 2),
    (8, 3, 3),
    (16, 2, 1),
    (16, 8, 1),
    (24, 3, 1),
    (40, 1, 1),
    (5, 3, 1),
    (5, 5, 3),
]


def generate(seed, statements=24):
    return _Generator(seed).case(statements)


class _Generator(Expressions):
    def __init__(self, seed):
        chooser = random.Random(seed)
        index = chooser.choice([fr.i32, fr.i32, fr.i64])
        super().__init__(
            chooser, np.random.default_rng(seed), index, cooperative=seed % 2, faults=seed % 5 == 4
        )
        self.group = chooser.choice(_WHOLE_GROUPS if self.cooperative else _ANY_GROUPS)
        self.grid = chooser.choice(_ANY_GRIDS)
        if self.cooperative:
            self.grid = tuple(
                map(int, np.multiply(self.group, chooser.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1)])))
            )
        self.threads, self.size = math.prod(self.grid), math.prod(self.group)
        self.has_simd = self.cooperative and self.size % 32 == 0
        self.buffers, self.args, self.dynamic, self.body = [], [], [], []
        self.outputs, self.locals, self.shareds, self.counters = [], [], [], []
        self.names = (f"v{number}" for number in itertools.count())
        # Three levels of divergence: of the current block, of each open loop (which limits the
        # jumps inside it), and of the returns so far.
        self.control, self.loops, self.returned = GROUP, [], GROUP

    def case(self, statements):
        self._declare()
        self.budget = statements
        while self.budget > 0:
            self._statement(depth=0)
        if self.cooperative and self.returned == GROUP:
            self.body.append(ir.Barrier())  # the values recorded below must survive a barrier
        self._record_all(self.variables[-10:])
        for local in self.locals:
            self._record_array(local)
        checked = self.faults or self.chance(0.6)
        program = ir.Program(
            self.buffers, self.group, self.body, checked=checked, index=self.index_type
        )
        return Case(program, self.args, self.grid, self.group, tuple(self.dynamic))

    # Declarations

    def _parameter(self, value, dtype, kind, access=Access.READ_ONLY, name=None):
        name = name or f"p{len(self.args)}"
        self.buffers.append(ir.BufferDecl(name, len(self.args), access, kind, dtype))
        self.args.append(value)
        if value.ndim > 1:
            self.body.append(ir.DeclareRank(name, value.ndim))
        return Array(name, dtype, value.shape)

    def _writable(self, dtype, shape, name=None):
        return self._parameter(
            sample(self.rng, dtype, shape), dtype, MemoryKind.GLOBAL, Access.READ_WRITE, name
        )

    def _scratch(self, kind, count):
        name, dtype = f"s{len(self.buffers)}", self.random.choice(DTYPES)
        dynamic = kind is MemoryKind.SHARED and self.chance(0.4)
        self.dynamic += [-(-count * dtype.itemsize // 16) * 16] * dynamic
        self.buffers.append(
            ir.BufferDecl(name, 0, Access.READ_WRITE, kind, dtype, 0 if dynamic else count)
        )
        return Array(name, dtype, (count,), THREAD if kind is MemoryKind.LOCAL else GROUP)

    def _linear(self, kind, extents):
        x, y, z = (ir.Id(kind, axis) for axis in range(3))
        row = apply(Op.ADD, y, apply(Op.MUL, z, self.number(extents[1])))
        return (
            apply(Op.ADD, x, apply(Op.MUL, row, self.number(extents[0]))) if extents[1] > 1 else x
        )

    def _declare(self):
        pick = self.random.choice
        self.body.append(ir.Let("thread", self._linear(ir.IdKind.GLOBAL_ID, self.grid)))
        for shape in (3300,), pick([(17,), (230,)]), pick([(3, 50), (2, 3, 19)]):
            dtype, kind = (
                pick(DTYPES),
                pick([MemoryKind.READONLY, MemoryKind.READONLY, MemoryKind.UNIFORM]),
            )
            self.readable.append(self._parameter(sample(self.rng, dtype, shape), dtype, kind))
        for dtype in self.random.sample(DTYPES, 3):
            scalar = self._parameter(sample(self.rng, dtype, (1,))[0], dtype, MemoryKind.PUSH)
            self._let(ir.Load(scalar.name), dtype, GROUP)
        for dtype in self.random.sample(DTYPES, 3):
            width = pick([1, 1, 2, 4, 8, 16])
            self.outputs.append(
                (self._writable(dtype, (self.threads * width,)), width, self.chance(0.2))
            )
        self.trace = self._writable(fr.u64, (self.threads,))
        self.owned = self._writable(pick([fr.i32, fr.u32]), (self.threads,))
        for op in self.random.sample([ir.AtomicOp.ADD, ir.AtomicOp.MIN, ir.AtomicOp.MAX], 2):
            self.counters.append((self._writable(pick([fr.i32, fr.u32]), (5,)), op))
        self._writable(fr.f32, (len(INEXACT), self.threads), INEXACT_OUTPUT)
        for _ in range(pick([1, 2] if self.cooperative else [0, 1])):
            self._declare_local()
        if self.cooperative:
            self.body.append(ir.Let("member", self._linear(ir.IdKind.LOCAL_ID, self.group)))
            self.shareds += (
                self._scratch(MemoryKind.SHARED, self.size) for _ in range(pick([1, 2]))
            )

    def _declare_local(self):
        """Fills a local array differently in each thread, so that reading another's copy shows."""
        local = self._scratch(MemoryKind.LOCAL, self.random.choice([2, 5, 9]))
        for j in range(*local.shape):
            mixed = apply(Op.MUL, ir.Var("thread"), self.number(self.random.randrange(1, 99, 2)))
            own = apply(Op.MOD, mixed, self.number(2 if local.dtype is fr.bool_ else 127))
            self.body.append(ir.Store(local.name, [self.number(j)], own))
        self.locals.append(local)
        self.readable += [local] * self.chance(0.7)  # readable ones get run-time indices

    # Statements

    def _let(self, value, dtype, level, *, mutable=False):
        self.body.append(ir.Let(name := next(self.names), value))
        self.variables.append(Variable(name, dtype, level, self.control if mutable else None))
        return ir.Var(name)

    @contextmanager
    def _block(self, level):
        outer = self.body, self.variables, self.control
        self.body, self.variables, self.control = [], list(self.variables), max(self.control, level)
        yield self.body
        self.body, self.variables, self.control = outer

    def _fill(self, depth):
        known = len(self.variables)
        for _ in range(self.random.randint(1, 4)):
            self._statement(depth + 1)
        self._record_all(self.variables[known:][-2:])

    def _level(self):
        return self.random.choice(
            [GROUP, GROUP, SIMD, THREAD] if self.cooperative else [GROUP, THREAD, THREAD]
        )

    def _statement(self, depth):
        self.budget -= 1
        together = max(self.control, self.returned)
        weights = {
            self._new_variable: 4,
            self._assign: 4,
            self._store: 3,
            self._load_vector: 1,
            self._atomic: 1,
            self._prefetch: 0.2,
            self._store_local: len(self.locals),
            self._inexact: 2,
            self._jump: 3 if self.loops else 0.3,
            self._simd: 3 * (self.has_simd and together <= SIMD),
            self._exchange: 3 * (self.cooperative and together == GROUP),
            self._barrier: self.cooperative and together == GROUP,
        }
        if depth < 3 and self.budget > 0:
            weights |= {self._branch: 3, self._for: 2, self._while: 1.5 * (not self.faults)}
        self.random.choices(list(weights), list(weights.values()))[0](depth)

    def _record_all(self, variables):
        """Hashes the variables into the thread's `trace` element, so that a wrong value shows."""
        for variable in variables:
            value = ir.Var(variable.name)
            if variable.dtype in (fr.f32, fr.f16, fr.bf16):
                value = ir.Cast(fr.f32, value)
                value = ir.Bitcast(
                    fr.u32, apply(Op.SELECT, apply(Op.ISNAN, value), ir.Const(fr.f32, 1), value)
                )
            at = [ir.Var("thread")]
            mixed = apply(Op.MUL, ir.Load(self.trace.name, at), ir.Const(fr.u64, 33))
            self.body.append(
                ir.Store(self.trace.name, at, apply(Op.ADD, mixed, ir.Cast(fr.u64, value)))
            )

    def _record_array(self, local):
        def record(index):
            self._let(ir.Load(local.name, [index]), local.dtype, THREAD)
            self._record_all(self.variables[-1:])

        if local not in self.readable:
            return record(self.number(self.random.randrange(*local.shape)))
        with self._block(GROUP) as block:
            record(ir.Var(name := next(self.names)))
        bounds = map(self.number, (0, *local.shape, 1))
        return self.body.append(ir.For(name, *bounds, block))

    def _new_variable(self, depth):
        dtype, level = self.random.choice([*NUMBERS, *DTYPES]), self._level()
        # `_assign` changes a mutable variable only in blocks that are at least as uniform as it is.
        self._let(self.of(dtype, level), dtype, level, mutable=self.chance(0.6))

    def _assign(self, depth):
        assignable = [v for v in self.variables if v.control is not None]
        assignable = [v for v in assignable if self.control <= v.level]
        if not assignable:
            return self._let(
                self.of(self.index_type, THREAD, 1), self.index_type, THREAD, mutable=True
            )
        variable = self.random.choice(assignable)
        value = (
            self.of(variable.dtype, variable.level)
            if self.chance(0.8)
            else self.any(variable.level)
        )
        if variable.dtype in NUMBERS and self.chance(0.5):
            value = apply(
                Op.ADD,
                ir.Var(variable.name),
                self.of(variable.dtype, self._below(variable.level), 1),
            )
        return self.body.append(ir.Assign(variable.name, value))

    def _below(self, level):
        return self.random.randint(GROUP, level)

    def _store(self, depth):
        output, width, mirrored = self.random.choice(self.outputs)
        thread = (
            apply(Op.SUB, self.number(self.threads - 1), ir.Var("thread"))
            if mirrored
            else ir.Var("thread")
        )
        start = apply(Op.MUL, thread, self.number(width))
        if self.faults and self.chance(0.3):
            stray = self.number(self.random.choice([-1, 1]) * self.threads * width)
            start = apply(Op.SELECT, self.condition(THREAD), apply(Op.ADD, start, stray), start)
        if width > 1 and self.chance(0.6):
            values = [self.any(THREAD, 0) for _ in range(min(width, 3))]
            self.body.append(
                ir.StoreVector(output.name, [start], self.random.choices(values, k=width))
            )
            return
        at = [apply(Op.ADD, start, self.number(self.random.randrange(width)))]
        if self.chance(0.3):
            self._let(ir.Load(output.name, at), output.dtype, THREAD)
        self.body.append(ir.Store(output.name, at, self.any(THREAD)))

    def _store_local(self, depth):
        local = self.random.choice(self.locals)
        if local in self.readable and self.chance(0.3):
            values = [self.any(THREAD, 1) for _ in range(2)]
            at = self.indices(local, self._level(), len(values))
            self.body.append(ir.StoreVector(local.name, at, values))
            return
        if local in self.readable:
            self.body.append(
                ir.Store(local.name, self.indices(local, self._level()), self.any(THREAD))
            )
            return
        first, second = (self.number(self.random.randrange(*local.shape)) for _ in range(2))
        self.body.append(ir.Store(local.name, [first], self.any(THREAD)))
        self._let(ir.Load(local.name, [second]), local.dtype, THREAD)

    def _inexact(self, depth):
        row, op = self.random.choice(list(enumerate(INEXACT)))
        operands = [self.of(fr.f32, self._level(), 1) for _ in range(1 + (op is Op.POW))]
        at = [self.number(row), ir.Var("thread")]
        self.body.append(ir.Store(INEXACT_OUTPUT, at, apply(op, *operands)))

    def _load_vector(self, depth):
        array = self.random.choice(self.readable)
        width = self.random.choice([n for n in (2, 4, 8, 16) if n <= array.shape[-1]])
        names, level = list(itertools.islice(self.names, width)), max(array.level, self._level())
        self.body.append(ir.LoadVector(names, array.name, self.indices(array, level, width)))
        self.variables += (
            Variable(name, array.dtype, level) for name in self.random.sample(names, 2)
        )

    def _prefetch(self, depth):
        self.body.append(
            ir.Prefetch(self.readable[0].name, [self.of(self.index_type, self._level(), 1)])
        )

    def _atomic(self, depth):
        name = next(self.names)
        if self.chance(0.5):  # a contended element: its old value depends on order, so is unused
            array, op = self.random.choice(self.counters)
            self.body.append(
                ir.Atomic(
                    name, op, array.name, self.indices(array, self._level()), [self.any(THREAD)]
                )
            )
            return
        op, at = self.random.choice(list(ir.AtomicOp)), [ir.Var("thread")]
        operands = [self.any(THREAD, 1)]
        if op is ir.AtomicOp.CAS:
            flip = ir.Cast(self.owned.dtype, self.condition(THREAD))
            operands.insert(0, apply(Op.XOR, ir.Load(self.owned.name, at), flip))
        self.body.append(ir.Atomic(name, op, self.owned.name, at, operands))
        self.variables.append(Variable(name, self.owned.dtype, THREAD))

    def _condition(self, level):
        if level == SIMD and self.group[0] % 32 == 0 and self.chance(0.5):
            return apply(
                self.random.choice([Op.LT, Op.GE]), ir.Id(ir.IdKind.LOCAL_ID), self.number(32)
            )
        return self.condition(level)

    def _branch(self, depth):
        level, blocks = self._level(), []
        condition = self._condition(level)
        for _ in range(self.random.choice([1, 2])):
            with self._block(level) as block:
                self._fill(depth)
            blocks.append(block)
        self.body.append(ir.If(condition, *blocks))

    def _jump(self, depth):
        """Adds a conditional jump that is no more divergent than the loops that it leaves."""
        kind = (
            self.random.choice([ir.Break, ir.Break, ir.Continue, ir.Continue, ir.Return])
            if self.loops
            else ir.Return
        )
        allowed = min(self.loops, default=THREAD) if kind is ir.Return else self.loops[-1]
        if self.control > allowed or (kind is ir.Return and self.cooperative and self.budget > 8):
            return
        level = self.random.choice([allowed, self._below(allowed)])
        condition = self._condition(level)
        if kind is ir.Return:
            condition = apply(Op.AND, condition, self._condition(level))
            self.returned = max(self.returned, self.control, level)
        with self._block(level) as block:
            self._store(depth)
        self.body.append(ir.If(condition, [*block, kind()]))

    @contextmanager
    def _loop(self, level):
        with self._block(level) as block:
            self.loops.append(self.control)
            yield block
            self.loops.pop()

    def _for(self, depth):
        level, dtype, name = (
            self._level(),
            self.random.choice([self.index_type, *INTEGERS]),
            next(self.names),
        )
        start = self._let(self.of(dtype, self._below(level), 0), dtype, level)
        signed, size = dtype.dtype.kind == "i", self.random.choice([1, 1, 2, 32])
        size *= self.random.choice([1, 1, -1]) if signed else 1
        step = ir.Const.of(size, dtype)
        span = apply(Op.MUL, ir.Cast(dtype, self.below(4, level)), step)
        if self.chance(0.2):  # a run-time step, which may be 0
            step = apply(Op.MUL, step, ir.Cast(dtype, self.below(3, level)))
        with self._loop(level) as block:
            self.variables.append(Variable(name, dtype, level))
            self._fill(depth)
        self.body.append(ir.For(name, start, apply(Op.ADD, start, span), step, block))

    def _while(self, depth):
        level = self._level()
        fuel = self._let(
            ir.Cast(fr.i32, self.below(4, self._below(level))), fr.i32, max(level, self.control)
        )
        with self._loop(level) as block:
            self.body.append(ir.If(apply(Op.LE, fuel, ir.Const(fr.i32, 0)), [ir.Break()]))
            self.body.append(ir.Assign(fuel.name, apply(Op.SUB, fuel, ir.Const(fr.i32, 1))))
            self._fill(depth)
        self.body.append(ir.Loop(block))

    def _simd(self, depth):
        op = self.random.choice([Op.SIMD_SUM, Op.SIMD_MAX, Op.SIMD_MIN, Op.SIMD_SHUFFLE])
        dtype = self.random.choice(NUMBERS)
        value = self.of(dtype, self.random.choice([THREAD, THREAD, GROUP]), 1)
        if op is Op.SIMD_SHUFFLE:
            level = self._level()
            self._let(apply(op, value, self.of(fr.i32, level, 1)), dtype, max(level, SIMD))
            return
        if dtype is fr.f32:  # whole numbers, so that the order of a sum cannot matter
            value = ir.Cast(dtype, ir.Cast(fr.i16, value))
        self._let(apply(op, value), dtype, SIMD)

    def _barrier(self, depth):
        self.body.append(ir.Barrier())

    def _exchange(self, depth):
        shared, level = self.random.choice(self.shareds), self._level()
        self.body += ir.Store(shared.name, [ir.Var("member")], self.any(THREAD)), ir.Barrier()
        if shared.dtype in (fr.i32, fr.u32):
            op = self.random.choice([ir.AtomicOp.ADD, ir.AtomicOp.MIN, ir.AtomicOp.MAX])
            at = [self.below(3, THREAD)]
            self.body += (
                ir.Atomic(next(self.names), op, shared.name, at, [self.any(THREAD, 1)]),
                ir.Barrier(),
            )
        self._let(ir.Load(shared.name, [self.below(self.size, level)]), shared.dtype, level)
        self.body.append(ir.Barrier())
