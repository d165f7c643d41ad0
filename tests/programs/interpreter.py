"""The reference interpreter: runs a program one thread at a time, in NumPy's scalar arithmetic.

It shares no code with lowering. Each thread is a Python generator that yields at a barrier or a
SIMD operation. A SIMD operation is supported only as the whole value of a `Let`.
"""

import functools
import itertools
import math
import operator

import numpy as np

from ferrule import ir
from ferrule.ir import Op
from programs.case import Outcome
from programs.functions import INEXACT


def _is_float(dtype):
    return dtype.kind not in "iub"


def cast(value, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.bool_(value != 0)
    if _is_float(dtype):
        return value.astype(np.float32).astype(dtype)
    if not _is_float(value.dtype):
        return value.astype(dtype)
    number, limits = float(value), np.iinfo(dtype)
    return dtype.type(0 if math.isnan(number) else int(min(max(number, limits.min), limits.max)))


def fma(a, b, c):
    """The product is exact in a double. Rounding the sum to odd makes the second rounding safe."""
    product, addend = float(a) * float(b), float(c)
    total = product + addend
    lost = math.isfinite(total) and math.fsum([product, addend, -total])
    if lost and not np.float64(total).view(np.uint64) & 1:
        total = math.nextafter(total, math.copysign(math.inf, lost))
    return np.float32(total)


def random(seed, counter):
    def scramble(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    state = (scramble(int(seed)) + (int(counter) + 1) * 0x9E3779B97F4A7C15) % 2**64
    return np.float32((scramble(state) >> 40) / 2**24)


def _rounded(function):
    return lambda *operands: np.float32(function(*map(np.float64, operands)))


OPERATORS = {
    **{op: _rounded(reference) for op, (reference, _) in INEXACT.items()},
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FLOOR_DIV: np.floor_divide,
    Op.MOD: np.remainder,
    Op.MIN: lambda a, b: b if b < a or b != b else a,
    Op.MAX: lambda a, b: b if b > a or b != b else a,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.GT: operator.gt,
    Op.GE: operator.ge,
    Op.NEG: operator.neg,
    Op.NOT: operator.invert,
    Op.ABS: abs,
    Op.SQRT: np.sqrt,
    Op.RSQRT: lambda x: np.float32(1) / np.sqrt(x),
    Op.FLOOR: np.floor,
    Op.RINT: np.rint,
    Op.ISNAN: np.isnan,
    Op.FMA: fma,
    Op.SELECT: lambda condition, a, b: a if condition else b,
    Op.RANDOM: random,
}
_REDUCTIONS = {Op.SIMD_SUM: Op.ADD, Op.SIMD_MAX: Op.MAX, Op.SIMD_MIN: Op.MIN}
_ATOMICS = {
    ir.AtomicOp.ADD: operator.add,
    ir.AtomicOp.MIN: min,
    ir.AtomicOp.MAX: max,
    ir.AtomicOp.CAS: lambda old, expected, desired: desired if old == expected else old,
}
_BARRIER = object()


@functools.cache
def _constant(dtype, bits):
    return np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype)[0]


class Thread:
    def __init__(self, program, ids, memory, printed):
        self.index, self.checked = program.index, program.checked
        self.ids, self.memory, self.printed = ids, memory, printed
        self.variables, self.faulted = {}, False

    def value(self, node):
        match node:
            case ir.Var(name):
                return self.variables[name]
            case ir.Apply(op, operands):
                values = list(map(self.value, operands))
                if op is Op.POW and not _is_float(values[0].dtype):
                    return self.integer_power(*values)
                return OPERATORS[op](*values)
            case ir.Const(dtype, bits):
                return _constant(dtype, bits)
            case ir.Cast(dtype, value):
                return cast(self.value(value), dtype)
            case ir.Bitcast(dtype, value):
                return self.value(value).view(dtype)
            case ir.Id(kind, axis):
                return self.index(self.ids[kind][axis])
            case ir.Length(buffer):
                return self.index(self.memory[buffer].size)
            case ir.Extent(buffer, axis):
                return self.index(self.memory[buffer].shape[axis])
            case ir.Load(buffer, ()):
                return self.memory[buffer]
            case ir.Load(buffer, indices):
                return self.elements(buffer, indices)[0]
        raise NotImplementedError(node)

    def integer_power(self, base, exponent):
        if exponent < 0 and base not in (1, -1):
            self.faulted = True
            return base.dtype.type(0)
        return np.uint64(pow(int(base), abs(int(exponent)), 2**64)).astype(base.dtype)

    def elements(self, buffer, indices, width=1):
        """A view of `width` elements. Out of bounds, it notes a fault and gives throwaway zeros."""
        array, (*rows, start) = self.memory[buffer], [int(self.value(index)) for index in indices]
        rows_exist = all(0 <= row < n for row, n in zip(rows, array.shape, strict=False))
        if rows_exist and 0 <= start <= array.shape[-1] - width:
            return array[*rows, start : start + width]
        self.faulted = True
        return np.zeros(width, array.dtype)

    def store(self, buffer, indices, values):
        converted = [cast(self.value(value), self.memory[buffer].dtype) for value in values]
        self.elements(buffer, indices, len(values))[:] = converted

    def run(self, block):
        """Returns the jump that ended the block, if one did."""
        for statement in block:
            match statement:
                case ir.Let(name, ir.Apply(op, operands)) if op.name.startswith("SIMD_"):
                    self.variables[name] = yield op, *map(self.value, operands)
                case ir.Let(name, value):
                    self.variables[name] = self.value(value)
                case ir.DeclareVariable(name, dtype):
                    self.variables[name] = _constant(dtype, 0)
                case ir.Assign(name, value):
                    self.variables[name] = cast(self.value(value), self.variables[name].dtype)
                case ir.Store(buffer, indices, value):
                    self.store(buffer, indices, [value])
                case ir.StoreVector(buffer, indices, values):
                    self.store(buffer, indices, values)
                case ir.LoadVector(names, buffer, indices):
                    self.variables.update(
                        zip(names, self.elements(buffer, indices, len(names)), strict=True)
                    )
                case ir.Atomic(name, op, buffer, indices, operands):
                    element = self.elements(buffer, indices)
                    values = [cast(self.value(operand), element.dtype) for operand in operands]
                    self.variables[name] = element[0]
                    element[0] = _ATOMICS[op](element[0], *values)
                case ir.Prefetch(_, indices):
                    list(map(self.value, indices))
                case ir.Assert(condition):
                    self.faulted |= self.checked and not self.value(condition)
                case ir.Print(text, values):
                    self.printed.append(text.format(*(self.value(x).item() for x in values)))
                case ir.If(condition, then, otherwise):
                    if jump := (yield from self.run(then if self.value(condition) else otherwise)):
                        return jump
                case ir.For() | ir.Loop():
                    for _ in self.rounds(statement):
                        jump = yield from self.run(statement.body)
                        if jump is ir.Return:
                            return jump
                        if jump is ir.Break:
                            break
                case ir.Break() | ir.Continue() | ir.Return():
                    return type(statement)
                case ir.Barrier():
                    yield _BARRIER
                case ir.DeclareRank() | ir.DeclareShape() | ir.DeclareStrides():
                    pass  # the NumPy arrays in `memory` have their shapes and strides
                case _:
                    raise NotImplementedError(statement)
        return None

    def rounds(self, loop):
        if isinstance(loop, ir.Loop):
            yield from itertools.count()
        start, stop, step = map(self.value, (loop.start, loop.stop, loop.step))
        for number in range(int(start), int(stop), int(step)) if step else ():
            self.variables[loop.name] = start.dtype.type(number)
            yield number


def run_simd_group(lanes):
    """Runs one SIMD group's threads to their next barrier (True) or to their end (False)."""

    def resume(lane, answer):
        try:
            return lane.send(answer)
        except StopIteration:
            return None

    answers = [None] * len(lanes)
    while True:
        requests = list(map(resume, lanes, answers))
        if not isinstance(requests[0], tuple):
            assert all(request is requests[0] for request in requests)
            return requests[0] is _BARRIER
        (op,), values = {request[0] for request in requests}, [request[1] for request in requests]
        if op is Op.SIMD_SHUFFLE:
            answers = [values[request[2] % 32] for request in requests]
        else:
            answers = [functools.reduce(OPERATORS[_REDUCTIONS[op]], values)] * len(lanes)


def x_fastest(extents):
    return (position[::-1] for position in np.ndindex(*extents[::-1]))


def interpret(case):
    program, faulted, printed = case.program, False, []
    shapes = {s.buffer: s.extents for s in program.entry if isinstance(s, ir.DeclareShape)}
    args = [arg.copy() for arg in case.args]
    bound = {b.name: args[b.binding] for b in program.buffers if not b.has_static_element_count}

    def scratch(kind):
        sizes = iter(case.threadgroup_memory)
        declared = (b for b in program.buffers if b.kind is kind)
        return {
            b.name: np.zeros(
                shapes.get(b.name) or b.count or next(sizes) // b.element.itemsize, b.element
            )
            for b in declared
        }

    for group in x_fastest(case.groups):
        shared, threads = scratch(ir.MemoryKind.SHARED), []
        for number, local in enumerate(x_fastest(case.group)):
            place = [g * size + at for g, size, at in zip(group, case.group, local, strict=True)]
            ids = {
                ir.IdKind.GLOBAL_ID: place,
                ir.IdKind.LOCAL_ID: local,
                ir.IdKind.GROUP_ID: group,
                ir.IdKind.GROUP_COUNT: case.groups,
                ir.IdKind.LANE_ID: [number % 32],
            }
            if all(map(operator.lt, place, case.grid)):
                memory = bound | shared | scratch(ir.MemoryKind.LOCAL)
                threads.append(Thread(program, ids, memory, printed))
        running = [thread.run(program.entry) for thread in threads]
        with np.errstate(all="ignore"):
            while sum([run_simd_group(running[at : at + 32]) for at in range(0, len(running), 32)]):
                pass
        faulted |= any(thread.faulted for thread in threads)
    return Outcome(args, faulted, "".join(printed))
