"""Type-checks a program's body and lowers it to a `KernelDescriptor`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, assert_never

from ferrule._dtypes import DType, bool_, f32, i32, i64, is_integer, is_signed, u32, u64
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir import _nodes as n
from ferrule.ir._arithmetic import Arithmetic, carrier
from ferrule.ir._buffers import BufferDecl, MemoryKind
from ferrule.ir._builder import Builder
from ferrule.ir._layout import Memory, check_workgroup, lay_out
from ferrule.ir._power import integer_power
from ferrule.ir._typing import INTEGERS, result_type
from ferrule.ir._uniformity import UniformityAnalysis
from ferrule.ir._walk import nodes

VECTOR_WIDTHS = (2, 4, 8, 16)
MAX_REGISTER_ARRAY = 256
_MIN_LOCKSTEP = 8
_Item = TypeVar("_Item")


class _Typed(NamedTuple):
    operand: d.Operand
    dtype: DType  # the IR's, of which the operand's type is the carrier


def lower(
    buffers: Sequence[BufferDecl],
    workgroup_size: tuple[int, int, int],
    entry: Sequence[n.Stmt],
    *,
    checked: bool,
    fast_math: bool,
    index: DType,
) -> d.KernelDescriptor:
    """Takes the digested fields one by one, so that nothing else can reach an emitter."""
    threads = math.prod(workgroup_size)
    check_workgroup(workgroup_size)
    if index not in (i32, i64):
        raise ProgramError(f"index is {index}; it must be fr.i32 or fr.i64")

    lowering = _Lowering(buffers, workgroup_size, entry, checked, index)
    builder = lowering.builder
    try:
        body = lowering.entry(entry)
    except ProgramError as error:
        raise n.error_at(builder.location, str(error)) from None

    analysis = UniformityAnalysis(
        (*builder.prologue, *body),
        workgroup_size if lowering.cooperative else None,
        lowering.lockstep,
    )
    if (step := analysis.divergent) is not None:
        what, who = (
            ("a barrier", "the workgroup")
            if isinstance(step, d.Sync)
            else ("a SIMD operation", "a SIMD group")
        )
        raise n.error_at(
            builder.collectives[step],
            f"{what} must be reached by every thread of {who}, but here some may skip it; "
            "move it out of the branch or loop, and do not return before it",
        )
    has_simd = any(isinstance(step, d.Compute) for step in builder.collectives)
    if has_simd and threads % d.SIMD_WIDTH:
        raise ProgramError(
            f"a kernel with SIMD operations needs a workgroup_size that is a multiple of "
            f"{d.SIMD_WIDTH} threads, not {threads}"
        )
    return d.KernelDescriptor(
        parameters=lowering.layout.parameters,
        arrays=tuple(
            memory.array
            for name, memory in lowering.layout.memories.items()
            if memory.array and name not in lowering.registers
        ),
        workgroup_size=workgroup_size,
        index=index,
        fast_math=fast_math,
        words=lowering.layout.words,
        prologue=tuple(builder.prologue),
        body=body,
        sites=tuple(builder.sites),
        has_barriers=any(isinstance(step, d.Sync) for step in builder.collectives),
        has_simd=has_simd,
        lockstep=lowering.lockstep,
        uniformities=analysis.uniformities,
        partial_sets=frozenset(analysis.partial_sets),
        loop_uniformities=analysis.loop_uniformities,
        divergent_loops=frozenset(analysis.divergent_loops),
    )


class _Lowering:
    def __init__(
        self,
        buffers: Sequence[BufferDecl],
        group: tuple[int, int, int],
        entry: Sequence[n.Stmt],
        checked: bool,
        index: DType,
    ) -> None:
        ranks = {s.buffer: s.rank for s in entry if isinstance(s, n.DeclareRank)}
        self.layout = lay_out(buffers, ranks)
        self.builder = Builder()
        self._math = Arithmetic(self.builder.compute)
        self._checked, self._index, self._group = checked, index, group
        self._scope: dict[str, _Typed] = {}  # in the open blocks, oldest first
        self._depth = self._loops = 0

        every = list(nodes(entry))
        self._assigned = {node.name for node in every if isinstance(node, n.Assign)}
        simd = any(isinstance(node, n.Apply) and node.op.name.startswith("SIMD_") for node in every)
        shares = any(b.kind is MemoryKind.SHARED for b in buffers)
        self.cooperative = simd or shares or any(isinstance(node, n.Barrier) for node in every)
        by_rows = (
            self.cooperative
            and not simd
            and group[0] < math.prod(group)
            and group[0] % _MIN_LOCKSTEP == 0
        )
        self.lockstep = math.gcd(group[0], d.SIMD_WIDTH) if by_rows else d.SIMD_WIDTH
        # A small local array that is only ever indexed by constants becomes plain variables.
        small = {
            b.name: b
            for b in (memory.decl for memory in self.layout.memories.values())
            if b.kind is MemoryKind.LOCAL and b.count <= MAX_REGISTER_ARRAY
        }
        for node in every:
            match node:
                case n.Load(name, (n.Const() as i,)) | n.Store(name, (n.Const() as i,)) if (
                    name in small
                    and is_integer(i.dtype)
                    and i._is_well_formed
                    and 0 <= i.value < small[name].count
                ):
                    pass
                case n.Load() | n.Store() | n.LoadVector() | n.StoreVector() | n.Atomic():
                    small.pop(node.buffer, None)
        self.registers = {
            name: [self.builder.value(carrier(b.element), mutable=True) for _ in range(b.count)]
            for name, b in small.items()
        }

    def entry(self, body: Sequence[n.Stmt]) -> d.Block:
        zeroed = [
            d.Declare(variable, n.Const(variable.dtype, 0))
            for variables in self.registers.values()
            for variable in variables
        ]
        return (*zeroed, *self._block(body))

    # Statements

    def _block(self, body: Sequence[n.Stmt], begin: Callable[[], None] = lambda: None) -> d.Block:
        """`begin` runs first, in the block's scope."""
        names = len(self._scope)
        self._depth += 1
        with self.builder.block() as steps:
            begin()
            for statement in body:
                self.builder.location = statement.location
                self._statement(statement)
                if isinstance(statement, n.Break | n.Continue | n.Return):
                    break
        self._depth -= 1
        while len(self._scope) > names:
            self._scope.popitem()
        return tuple(steps)

    def _statement(self, statement: n.Stmt) -> None:
        add = self.builder.add
        match statement:
            case n.DeclareRank():
                if self._depth > 1:
                    raise ProgramError("DeclareRank must stand in the entry block")
            case n.Let(name, value):
                self._declare(name, self._expression(value))
            case n.Assign(name, value):
                variable, dtype = self._lookup(name)
                assert isinstance(variable, d.Value)
                add(d.Set(variable, self._converted(value, dtype)))
            case n.Store(buffer, indices, value):
                self._store(buffer, indices, (value,))
            case n.StoreVector(buffer, indices, values):
                self._store(buffer, indices, _vector(values))
            case n.LoadVector(names, buffer, indices):
                loaded = self._load(buffer, self._each(indices), len(_vector(names)))
                for name, element in zip(names, loaded, strict=True):
                    self._declare(name, element)
            case n.Atomic():
                self._atomic(statement)
            case n.Prefetch(buffer, indices):
                place = self._place(self._memory(buffer), self._each(indices), checked=False)
                if place.array.space is d.Space.GLOBAL:
                    add(d.Prefetch(place))
            case n.If(condition, then, otherwise):
                test, dtype = self._expression(condition)
                if dtype is not bool_:
                    raise ProgramError(f"a condition must be bool_, not {dtype}")
                add(d.Branch(test, self._block(then), self._block(otherwise)))
            case n.For():
                self._for(statement)
            case n.Loop(body):
                self._loops += 1
                steps = self._block(body)
                self._loops -= 1
                add(d.Forever(steps, self._checked and d.can_repeat(steps)))
            case n.Break() | n.Continue() | n.Return():
                keyword = type(statement).__name__.lower()
                if keyword != "return" and not self._loops:
                    raise ProgramError(f"{keyword} stands outside any loop")
                add(d.Jump(keyword))
            case n.Barrier():
                add(d.Sync())
            case _:
                raise AssertionError(f"lowering has no rule for {type(statement).__name__}")

    def _declare(self, name: str, value: _Typed) -> None:
        if name in self._scope:
            raise ProgramError(f"variable {name!r} is declared twice; use Assign to change it")
        if name in self._assigned:
            variable = self.builder.value(value.operand.dtype, mutable=True)
            self.builder.add(d.Declare(variable, value.operand))
            self._scope[name] = _Typed(variable, value.dtype)
        else:
            self._scope[name] = _Typed(self.builder.snapshot(value.operand), value.dtype)

    def _lookup(self, name: str) -> _Typed:
        if name not in self._scope:
            raise ProgramError(f"variable {name!r} is not declared here; add a Let before its use")
        return self._scope[name]

    def _for(self, loop: n.For) -> None:
        bounds = [self._expression(e) for e in (loop.start, loop.stop, loop.step)]
        types = [bound.dtype for bound in bounds]
        if types[0] not in INTEGERS or len(set(types)) > 1:
            raise ProgramError(f"range takes 32- or 64-bit integers of one type, not {types}")
        start, stop, step = (self.builder.snapshot(bound.operand) for bound in bounds)
        count = self._math.trip_count(start, stop, step)
        counter = self.builder.value(count.dtype)

        def declare_variable() -> None:
            offset = self._math("mul", self._math.convert(counter, start.dtype), step)
            value, intervals = self._math("add", start, offset), self.builder.intervals
            if intervals[step].low > 0:
                intervals.assume(value, intervals[start].low, intervals[stop].high - 1)
            elif intervals[step].high < 0:
                intervals.assume(value, intervals[stop].low + 1, intervals[start].high)
            self._declare(loop.name, _Typed(value, start.dtype))

        self._loops += 1
        body = self._block(loop.body, declare_variable)
        self._loops -= 1
        self.builder.add(d.Repeat(counter, count, body))

    # Memory

    def _memory(self, name: str, *, writing: bool = False) -> Memory:
        memory = self.layout.memories.get(name)
        if memory is None:
            raise ProgramError(f"buffer {name!r} is not declared; add it to `buffers`")
        if writing and not (memory.array and memory.array.writable):
            raise ProgramError(f"{name!r} is read-only; declare it fr.Out or fr.InOut to write it")
        return memory

    def _word(self, word: int, dtype: DType) -> d.Value:
        return self.builder.input("word", dtype, n.Const(u32, word))

    def _length(self, memory: Memory) -> d.Operand:
        if memory.array is None:
            raise ProgramError(f"{memory.decl.name!r} is a scalar, not an array")
        if memory.array.space is d.Space.GLOBAL:
            return self._word(memory.word + 1, self._index)
        if not memory.array.is_dynamic:
            return n.Const(self._index, memory.array.count)
        shift = n.Const(self._index, memory.array.storage.itemsize.bit_length() - 1)
        return self.builder.input("shr", self._index, self._word(memory.word, self._index), shift)

    def _extent(self, memory: Memory, axis: int) -> d.Operand:
        if not 0 <= axis < memory.rank:
            raise ProgramError(f"{memory.decl.name!r} has {memory.rank} axes, so no axis {axis}")
        if memory.rank == 1:
            return self._length(memory)
        return self._word(memory.word + 2 + axis, self._index)

    def _place(
        self, memory: Memory, indices: Sequence[_Typed], width: int = 1, *, checked: bool = True
    ) -> d.Place:
        name, length = memory.decl.name, self._length(memory)
        if len(indices) != memory.rank:
            raise ProgramError(f"{name!r} takes {memory.rank} indices, not {len(indices)}")
        flat: d.Operand = n.Const(self._index, 0)
        checks: tuple[d.Check, ...] = ()
        for axis, (index, dtype) in enumerate(indices):
            if not is_integer(dtype):
                raise ProgramError(f"an index must be an integer, not {dtype}; cast it with fr.i32")
            extent = self._extent(memory, axis)
            if checked and self._checked:
                site = d.Site(
                    name if memory.rank == 1 else f"{name} (axis {axis})",
                    self.builder.location,
                    is_signed(dtype),
                    8 * max(index.dtype.itemsize, self._index.itemsize),
                    width if axis == memory.rank - 1 else 1,
                )
                checks += self._check(index, extent, site)
            row = self._math("mul", flat, extent)
            flat = self._math("add", row, self._math.convert(index, self._index))
        assert memory.array
        return d.Place(memory.array, flat, length, checks)

    def _check(self, index: d.Operand, limit: d.Operand, site: d.Site) -> tuple[d.Check, ...]:
        if site.width > 1 and isinstance(limit, n.Const):
            limit = n.Const(self._index, max(limit.bits - site.width + 1, 0))
        elif site.width > 1:
            starts = self._math("sub", limit, site.width - 1)
            limit = self._math.apply(n.Op.MAX, [starts, n.Const(self._index, 0)])
        wide = u64 if site.index_bits == 64 else u32
        convert = self._math.convert
        return self.builder.check(convert(index, wide), convert(limit, wide), site)

    def _load(self, buffer: str, indices: Sequence[_Typed], width: int) -> list[_Typed]:
        memory = self._memory(buffer)
        element = memory.decl.element
        raw = u32 if element is bool_ else carrier(element)
        if memory.array is None and not indices and width == 1:
            values: Sequence[d.Operand] = [self._word(memory.word, raw)]
        elif buffer in self.registers:
            return [_Typed(self._register(buffer, indices), element)]
        else:
            results = tuple(self.builder.value(raw) for _ in range(width))
            self.builder.add(d.Read(results, self._place(memory, indices, width)))
            values = results
        return [_Typed(self._math("ne", v, 0) if element is bool_ else v, element) for v in values]

    def _store(self, buffer: str, indices: Sequence[n.Expr], values: Sequence[n.Expr]) -> None:
        memory = self._memory(buffer, writing=True)
        operands = tuple(self._converted(value, memory.decl.element) for value in values)
        at = self._each(indices)
        if buffer in self.registers:
            self.builder.add(d.Set(self._register(buffer, at), operands[0]))
            return
        if memory.decl.element is bool_:
            operands = tuple(self._math.cast(operand, bool_, u32) for operand in operands)
        self.builder.add(d.Write(self._place(memory, at, len(values)), operands))

    def _register(self, buffer: str, indices: Sequence[_Typed]) -> d.Value:
        index = indices[0].operand
        assert isinstance(index, n.Const)
        return self.registers[buffer][index.bits]

    def _atomic(self, atomic: n.Atomic) -> None:
        memory = self._memory(atomic.buffer, writing=True)
        element, kind = memory.decl.element, memory.decl.kind
        float_add = element is f32 and atomic.op is n.AtomicOp.ADD and kind is MemoryKind.GLOBAL
        if kind is MemoryKind.LOCAL or not (element in (i32, u32) or float_add):
            raise ProgramError(
                f"atomic {atomic.op.name.lower()} cannot work on {kind.name.lower()} {element}; "
                "atomics take global or shared i32 and u32, and add takes global f32 too"
            )
        if len(atomic.operands) != (count := 2 if atomic.op is n.AtomicOp.CAS else 1):
            raise ProgramError(f"atomic {atomic.op.name.lower()} takes {count} operands")
        operands = tuple(self._converted(operand, element) for operand in atomic.operands)
        old = self.builder.value(element)
        self.builder.add(
            d.Atomic(old, atomic.op, self._place(memory, self._each(atomic.indices)), operands)
        )
        self._declare(atomic.name, _Typed(old, element))

    # Expressions

    def _converted(self, expression: n.Expr, dtype: DType) -> d.Operand:
        return self._math.cast(*self._expression(expression), dtype)

    def _expression(self, expression: n.Expr) -> _Typed:
        return self._each([expression])[0]

    def _each(self, expressions: Sequence[n.Expr]) -> list[_Typed]:
        """Left to right and parts first. It does not recurse, so any depth will do."""
        order, stack = [], list(expressions)
        while stack:
            parts = _parts(node := stack.pop())
            order.append((node, len(parts)))
            stack += parts
        values: list[_Typed] = []
        for node, count in reversed(order):
            first = len(values) - count
            values[first:] = [self._node(node, values[first:])]
        return values

    def _node(self, expression: n.Expr, parts: list[_Typed]) -> _Typed:
        match expression:
            case n.Const(dtype, bits):
                if not expression._is_well_formed:
                    raise ProgramError(f"{bits:#x} is not the bits of a {dtype}; use Const.of")
                if is_signed(dtype):
                    return _Typed(n.Const.of(expression.value, carrier(dtype)), dtype)
                return _Typed(n.Const(carrier(dtype), bits), dtype)
            case n.Var(name):
                return self._lookup(name)
            case n.Id(kind, axis):
                return _Typed(self._id(kind, axis), self._index)
            case n.Length(buffer):
                return _Typed(self._length(self._memory(buffer)), self._index)
            case n.Extent(buffer, axis):
                return _Typed(self._extent(self._memory(buffer), axis), self._index)
            case n.Load(buffer):
                return self._load(buffer, parts, 1)[0]
            case n.Apply(op):
                dtype = result_type(op, [part.dtype for part in parts])
                operands = [part.operand for part in parts]
                if op is n.Op.POW and is_integer(dtype):
                    power = integer_power(self.builder, *operands, checked=self._checked)
                    return _Typed(power, dtype)
                return _Typed(self._math.apply(op, operands), dtype)
            case n.Cast(dtype):
                return _Typed(self._math.cast(*parts[0], dtype), dtype)
            case n.Bitcast(dtype):
                operand, source = parts[0]
                if source.itemsize != dtype.itemsize or bool_ in (source, dtype):
                    raise ProgramError(
                        f"bitcast needs two numeric types of one size, not {source} and {dtype}"
                    )
                return _Typed(self._math.bitcast(operand, source, dtype), dtype)
            case _:
                assert_never(expression)

    def _id(self, kind: n.IdKind, axis: int) -> d.Operand:
        def read(op: str, axis: int) -> d.Operand:
            value = self.builder.input(op, self._index, n.Const(u32, axis))
            if op == "local_id" and self.cooperative:  # otherwise a dispatch chooses the size
                self.builder.intervals.assume(value, 0, self._group[axis] - 1)
            return value

        if axis not in range(3):
            raise ProgramError(f"axis is {axis}; it must be 0, 1 or 2")
        if kind is not n.IdKind.LANE_ID:
            return read(kind.name.lower(), axis)
        if self.cooperative and self.lockstep == d.SIMD_WIDTH:
            lane = self.builder.input("lane_id", self._index)
            self.builder.intervals.assume(lane, 0, d.SIMD_WIDTH - 1)
            return lane
        thread = read("local_id", 2)
        for inner in 1, 0:
            row = self._math("mul", thread, read("group_size", inner))
            thread = self._math("add", row, read("local_id", inner))
        return self._math("and", thread, d.SIMD_WIDTH - 1)


def _parts(expression: n.Expr) -> tuple[n.Expr, ...]:
    match expression:
        case n.Apply(_, parts) | n.Load(_, parts):
            return parts
        case n.Cast(_, value) | n.Bitcast(_, value):
            return (value,)
        case n.Const() | n.Var() | n.Id() | n.Length() | n.Extent():
            return ()
        case _:
            assert_never(expression)


def _vector(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    if len(items) not in VECTOR_WIDTHS:
        raise ProgramError(f"a vector has {len(items)} elements; it must have 2, 4, 8 or 16")
    return items
