"""Lowering: type-checks a program's body, and turns it into a `KernelDescriptor`.

One walk over the statements does both. Each expression tree becomes a run of three-address steps,
each `For` a loop that counts from 0, and each array access a flat index with explicit bounds
checks. A variable that is never assigned again is only a name for its value, and takes no step.
Uniformity analysis then runs on the steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, assert_never

from ferrule._dtypes import DType, bool_, f32, i32, i64, is_integer, is_signed, u32
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir import _nodes as n
from ferrule.ir._addressing import Addressing
from ferrule.ir._arithmetic import Arithmetic, Typed, carrier
from ferrule.ir._buffers import BufferDecl, MemoryKind
from ferrule.ir._builder import Builder, shape_of
from ferrule.ir._formats import check_format
from ferrule.ir._layout import Layout, Memory, check_workgroup, lay_out
from ferrule.ir._power import integer_power
from ferrule.ir._tiles import nodes as tile_nodes
from ferrule.ir._tiles.fusion import fuse
from ferrule.ir._tiles.lowering import TileLowering
from ferrule.ir._tiles.ordering import with_barriers
from ferrule.ir._tiles.shapes import broadcast, checked_shape
from ferrule.ir._typing import INTEGERS, result_type
from ferrule.ir._uniformity import analysed
from ferrule.ir._walk import nodes

VECTOR_WIDTHS = (2, 4, 8, 16)
MAX_REGISTER_ARRAY = 256  # the longest local array whose elements may become variables
_MIN_LOCKSTEP = 8  # the smallest gang
_Item = TypeVar("_Item")


def lower(
    buffers: Sequence[BufferDecl],
    workgroup_size: tuple[int, int, int],
    entry: Sequence[n.Stmt],
    *,
    checked: bool,
    fast_math: bool,
    index: DType,
) -> d.KernelDescriptor:
    """Takes a program's fields and not the program, so that it sees only what the digest covers."""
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

    has_simd = any(isinstance(step, d.Compute) for step in builder.collectives)
    kernel = d.KernelDescriptor(
        parameters=lowering.layout.parameters,
        arrays=tuple(
            memory.array
            for name, memory in lowering.layout.memories.items()
            if memory.array and name not in lowering.registers
        ),
        workgroup_size=workgroup_size,
        index=index,
        offset=lowering.offset,
        fast_math=fast_math,
        words=lowering.layout.words,
        prologue=tuple(builder.prologue),
        body=body,
        sites=tuple(builder.sites),
        formats=tuple(builder.formats),
        locations=builder.locations,
        value_count=builder.value_count,
        tiles=(),
        stages=lowering.tiles.stages,
        has_barriers=builder.has_tiles or any(isinstance(s, d.Sync) for s in builder.collectives),
        has_simd=has_simd,
        lockstep=lowering.lockstep,
    )
    kernel = analysed(kernel)
    if (has_simd or builder.has_tiles) and threads % d.SIMD_WIDTH:
        raise ProgramError(
            f"a kernel with {'SIMD operations' if has_simd else 'tiles'} needs a workgroup_size "
            f"that is a multiple of {d.SIMD_WIDTH} threads, not {threads}"
        )
    if not builder.has_tiles:
        return kernel
    # The analysis came first, so that an error quotes the very line and not a fused run of them.
    body = with_barriers(fuse(body, builder), builder, checked=bool(kernel.sites))
    written = (x for step in d.walk(body) if isinstance(step, d.TileStep) for x in step.written)
    tiles = tuple(dict.fromkeys(written))
    return analysed(replace(kernel, body=body, tiles=tiles, value_count=builder.value_count))


def _gang_within_a_row(group: tuple[int, int, int]) -> int:
    """A gang size that divides the workgroup's rows, which run along x.

    It is SIMD_WIDTH if there is one row, or if a row is not a multiple of `_MIN_LOCKSTEP` threads.
    In a gang that lies in one row, the x id is contiguous and the y and z ids are uniform.
    """
    has_several_rows = group[0] < math.prod(group)
    if has_several_rows and group[0] % _MIN_LOCKSTEP == 0:
        return math.gcd(group[0], d.SIMD_WIDTH)
    return d.SIMD_WIDTH


def _shape(memory: Memory) -> tuple[int, ...]:
    return memory.extents or (memory.decl.count,)


def _register_arrays(layout: Layout, all_nodes: Sequence[n.Stmt | n.Expr]) -> list[Memory]:
    """The small local arrays that are only accessed one element at a time, at constant indices."""
    candidates = {
        name: memory
        for name, memory in layout.memories.items()
        if memory.decl.kind is MemoryKind.LOCAL and memory.decl.count <= MAX_REGISTER_ARRAY
    }
    for node in all_nodes:
        match node:
            case n.Load(name, indices) | n.Store(name, indices) if (
                name in candidates and _is_constant_element(indices, _shape(candidates[name]))
            ):
                pass
            case n.Load() | n.Store() | n.LoadVector() | n.StoreVector() | n.Atomic():
                candidates.pop(node.buffer, None)
    return list(candidates.values())


def _is_constant_element(indices: Sequence[n.Expr], shape: tuple[int, ...]) -> bool:
    return len(indices) == len(shape) and all(
        isinstance(i, n.Const) and is_integer(i.dtype) and i._is_well_formed and 0 <= i.value < size
        for i, size in zip(indices, shape, strict=True)
    )


class _Lowering:
    """The walk over one program's body."""

    def __init__(
        self,
        buffers: Sequence[BufferDecl],
        group: tuple[int, int, int],
        entry: Sequence[n.Stmt],
        checked: bool,
        index: DType,
    ) -> None:
        self.layout = lay_out(buffers, entry)
        wide = any(m.strides and m.strides.wide for m in self.layout.memories.values())
        self.offset = i64 if wide else index
        self.builder = Builder()
        self._math = Arithmetic(self.builder.compute)
        self._addressing = Addressing(self.builder, index, self.offset, checked=checked)
        self.tiles = TileLowering(
            self.builder, self._addressing, index, self._expression, self._memory
        )
        self._checked, self._index, self._group = checked, index, group
        self._scope: dict[str, Typed] = {}  # the visible variables, oldest first
        self._block_depth = self._loop_depth = 0

        all_nodes = list(nodes(entry))
        self._assigned = {node.name for node in all_nodes if isinstance(node, n.Assign)}
        has_simd = any(isinstance(x, n.Apply) and x.op.name.startswith("SIMD_") for x in all_nodes)
        has_tiles = any(isinstance(x, (n.TileFill, *tile_nodes.DECLARING)) for x in all_nodes)
        self.cooperative = (
            has_simd
            or has_tiles
            or any(b.kind is MemoryKind.SHARED for b in buffers)
            or any(isinstance(node, n.Barrier) for node in all_nodes)
        )
        self.lockstep = d.SIMD_WIDTH
        if self.cooperative and not (has_simd or has_tiles):  # those need all 32 lanes in a gang
            self.lockstep = _gang_within_a_row(group)
        # By the name of a local array and then by index, the variables that stand for its elements.
        self.registers = {
            memory.decl.name: self._variables_for(memory)
            for memory in _register_arrays(self.layout, all_nodes)
        }

    def _variables_for(self, memory: Memory) -> dict[tuple[int, ...], d.Value]:
        name, dtype = memory.decl.name, carrier(memory.decl.element)
        return {
            at: self.builder.value(dtype, mutable=True, name=f"{name}{list(at)}")
            for at in itertools.product(*map(range, _shape(memory)))
        }

    def entry(self, body: Sequence[n.Stmt]) -> d.Block:
        zeroed = [
            d.Declare(variable, n.Const(variable.dtype, 0), unwritten=True)
            for variables in self.registers.values()
            for variable in variables.values()
        ]
        return (*zeroed, *self._block(body))

    # Statements

    def _block(self, body: Sequence[n.Stmt], begin: Callable[[], None] = lambda: None) -> d.Block:
        """Lowers a block, up to its first jump. `begin` may first add steps and names to it."""
        names = len(self._scope)
        self._block_depth += 1
        with self.builder.block() as steps:
            begin()
            for statement in body:
                self.builder.location = statement.location
                self._statement(statement)
                if isinstance(statement, n.Break | n.Continue | n.Return):
                    break
        self._block_depth -= 1
        while len(self._scope) > names:
            self._scope.popitem()
        return tuple(steps)

    def _statement(self, statement: n.Stmt) -> None:
        add = self.builder.add
        match statement:
            case n.DeclareRank() | n.DeclareShape() | n.DeclareStrides():
                if self._block_depth > 1:
                    raise ProgramError(f"{type(statement).__name__} must stand in the entry block")
            case n.Let(name, value):
                self._declare(name, self._expression(value), statement.known_as)
            case n.DeclareVariable(name, dtype):
                zero = Typed(n.Const(carrier(dtype), 0), dtype)
                self._declare(name, zero, statement.known_as, unwritten=True)
            case n.Assign(name, value):
                variable, dtype = self._lookup(name)
                assert isinstance(variable, d.Value)
                operand = self._converted(value, dtype)
                if isinstance(variable, d.Tile):
                    operand = self.builder.filled(operand, dtype, variable.shape)
                add(d.Set(variable, operand))
            case n.Store(buffer, indices, value):
                self._store(buffer, indices, (value,))
            case n.StoreVector(buffer, indices, values):
                self._store(buffer, indices, _vector(values))
            case n.LoadVector(names, buffer, indices):
                loaded = self._load(buffer, self._expressions(indices), len(_vector(names)))
                for name, element in zip(names, loaded, strict=True):
                    self._declare(name, element)
            case n.Atomic():
                self._atomic(statement)
            case n.Prefetch(buffer, indices):
                place = self._addressing.hinted(self._memory(buffer), self._expressions(indices))
                if place.array.space is d.Space.GLOBAL:
                    add(d.Prefetch(place))
            case n.Assert(condition, message):
                self._assert(self._condition(condition), message)
            case n.Print(text, values):
                self._print(text, self._expressions(values))
            case n.If(condition, then, otherwise):
                test = self._condition(condition)
                add(d.Branch(test, self._block(then), self._block(otherwise)))
            case n.For():
                self._for(statement)
            case n.Loop(body):
                self._loop_depth += 1
                steps = self._block(body)
                self._loop_depth -= 1
                add(d.Forever(steps, self._checked and d.can_repeat(steps)))
            case n.Break() | n.Continue() | n.Return():
                keyword = type(statement).__name__.lower()
                if keyword != "return" and not self._loop_depth:
                    raise ProgramError(f"{keyword} stands outside any loop")
                add(d.Jump(keyword))
            case n.Barrier():
                add(d.Sync())
            case _ if isinstance(statement, tile_nodes.STATEMENTS):
                tile = self.tiles.statement(statement)
                if tile and isinstance(statement, tile_nodes.DECLARING):
                    self._declare(statement.name, tile, statement.known_as)
            case _:
                raise AssertionError(f"lowering has no rule for {type(statement).__name__}")

    def _declare(
        self, name: str, value: Typed, known_as: str | None = None, *, unwritten: bool = False
    ) -> None:
        if name in self._scope:
            raise ProgramError(f"variable {name!r} is declared twice; use Assign to change it")
        if name in self._assigned or unwritten:
            operand: d.Operand
            if shape := shape_of(value.operand):
                operand = self.builder.tile(value.dtype, shape, mutable=True)
            else:
                operand = self.builder.value(value.operand.dtype, mutable=True)
            self.builder.add(d.Declare(operand, value.operand, unwritten))
        else:
            operand = self.builder.snapshot(value.operand)
        if isinstance(operand, d.Value) and not operand.name:
            operand.name = known_as or ""
        self._scope[name] = Typed(operand, value.dtype)

    def _assert(self, holds: d.Operand, message: str) -> None:
        if self._checked and holds != n.Const(bool_, 1):
            site = d.Site("", self.builder.location, False, 32, 1, d.SiteKind.ASSERTION, message)
            failures = self._math("select", holds, n.Const(u32, 0), n.Const(u32, 1))
            self.builder.check(failures, n.Const(u32, 1), site)

    def _print(self, text: str, values: Sequence[Typed]) -> None:
        dtypes = tuple(value.dtype for value in values)
        check_format(text, dtypes)
        operands = tuple(value.operand for value in values)
        self.builder.add(d.Print(len(self.builder.formats), operands))
        self.builder.formats.append(d.Format(text, dtypes))

    def _lookup(self, name: str) -> Typed:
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
            # Inside the body, the variable lies between start and stop.
            if intervals[step].low > 0:
                intervals.assume(value, intervals[start].low, intervals[stop].high - 1)
            elif intervals[step].high < 0:
                intervals.assume(value, intervals[stop].low + 1, intervals[start].high)
            self._declare(loop.name, Typed(value, start.dtype), loop.known_as)

        self._loop_depth += 1
        body = self._block(loop.body, declare_variable)
        self._loop_depth -= 1
        self.builder.add(d.Repeat(counter, count, body))

    # Memory

    def _memory(self, name: str, *, writing: bool = False) -> Memory:
        memory = self.layout.memories.get(name)
        if memory is None:
            raise ProgramError(f"buffer {name!r} is not declared; add it to `buffers`")
        if writing and not (memory.array and memory.array.writable):
            raise ProgramError(f"{name!r} is read-only; declare it fr.Out or fr.InOut to write it")
        return memory

    def _load(self, buffer: str, indices: Sequence[Typed], width: int) -> list[Typed]:
        memory = self._memory(buffer)
        element = memory.decl.element
        raw = u32 if element is bool_ else carrier(element)  # a bool_ is an integer in memory
        if memory.array is None and not indices and width == 1:
            values: Sequence[d.Operand] = [self._addressing.word(memory.word, raw)]
        elif buffer in self.registers:
            return [Typed(self._register(buffer, indices), element)]
        else:
            results = tuple(self.builder.value(raw) for _ in range(width))
            places = self._addressing.places(memory, indices, width)
            for place, run in zip(places, _divided(results, len(places)), strict=True):
                self.builder.add(d.Read(run, place))
            values = results
        return [Typed(self._math("ne", v, 0) if element is bool_ else v, element) for v in values]

    def _store(self, buffer: str, indices: Sequence[n.Expr], values: Sequence[n.Expr]) -> None:
        memory = self._memory(buffer, writing=True)
        operands = tuple(self._converted(value, memory.decl.element) for value in values)
        at = self._expressions(indices)
        if buffer in self.registers:
            self.builder.add(d.Set(self._register(buffer, at), operands[0]))
            return
        if memory.decl.element is bool_:
            operands = tuple(self._math.cast(operand, bool_, u32) for operand in operands)
        places = self._addressing.places(memory, at, len(values))
        for place, run in zip(places, _divided(operands, len(places)), strict=True):
            self.builder.add(d.Write(place, run))

    def _register(self, buffer: str, indices: Sequence[Typed]) -> d.Value:
        at = tuple(index.bits for index, _ in indices if isinstance(index, n.Const))
        return self.registers[buffer][at]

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
        (place,) = self._addressing.places(memory, self._expressions(atomic.indices))
        self.builder.add(d.Atomic(old, atomic.op, place, operands))
        self._declare(atomic.name, Typed(old, element), atomic.known_as)

    # Expressions

    def _condition(self, expression: n.Expr) -> d.Operand:
        test, dtype = self._expression(expression)
        if dtype is not bool_:
            raise ProgramError(f"a condition must be bool_, not {dtype}")
        return test

    def _converted(self, expression: n.Expr, dtype: DType) -> d.Operand:
        return self._math.cast(*self._expression(expression), dtype)

    def _expression(self, expression: n.Expr) -> Typed:
        return self._expressions([expression])[0]

    def _expressions(self, expressions: Sequence[n.Expr]) -> list[Typed]:
        """Lowers expressions from left to right, in post-order, at any depth without recursion."""
        order, stack = [], list(expressions)
        while stack:
            parts = _parts(node := stack.pop())
            order.append((node, len(parts)))
            stack += parts
        values: list[Typed] = []
        for node, count in reversed(order):
            first = len(values) - count
            value = self._node(node, values[first:])
            if self.builder.has_tiles:
                # Simplifying may have lost the shape, and a carrier does not give the element type.
                shapes = (shape_of(x.operand) for x in (value, *values[first:]))
                if shape := broadcast(shapes):
                    value = Typed(self.builder.filled(*value, shape), value.dtype)
            values[first:] = [value]
        return values

    def _node(self, expression: n.Expr, parts: list[Typed]) -> Typed:
        """Lowers one node, whose operands or indices have been lowered to `parts`."""
        match expression:
            case n.Const(dtype, bits):
                if not expression._is_well_formed:
                    raise ProgramError(f"{bits:#x} is not the bits of a {dtype}; use Const.of")
                if is_signed(dtype):
                    return Typed(n.Const.of(expression.value, carrier(dtype)), dtype)
                return Typed(n.Const(carrier(dtype), bits), dtype)
            case n.Var(name):
                return self._lookup(name)
            case n.Id(kind, axis):
                return Typed(self._id(kind, axis), self._index)
            case n.Length(buffer):
                return Typed(self._addressing.length(self._memory(buffer)), self._index)
            case n.Extent(buffer, axis):
                return Typed(self._addressing.extent(self._memory(buffer), axis), self._index)
            case n.Load(buffer):
                return self._load(buffer, parts, 1)[0]
            case n.Apply(op):
                dtype = result_type(op, [part.dtype for part in parts])
                operands = [part.operand for part in parts]
                if op is n.Op.POW and is_integer(dtype):
                    power = integer_power(self.builder, *operands, checked=self._checked)
                    return Typed(power, dtype)
                return Typed(self._math.apply(op, operands), dtype)
            case n.Cast(dtype):
                return Typed(self._math.cast(*parts[0], dtype), dtype)
            case n.Bitcast(dtype):
                operand, source = parts[0]
                if source.itemsize != dtype.itemsize or bool_ in (source, dtype):
                    raise ProgramError(
                        f"bitcast needs two numeric types of one size, not {source} and {dtype}"
                    )
                return Typed(self._math.bitcast(operand, source, dtype), dtype)
            case n.TileFill(shape):
                return Typed(self.builder.filled(*parts[0], checked_shape(shape)), parts[0].dtype)
            case _:
                assert_never(expression)

    def _id(self, kind: n.IdKind, axis: int) -> d.Operand:
        def read(op: str, axis: int) -> d.Operand:
            value = self.builder.input(op, self._index, n.Const(u32, axis))
            if op == "local_id" and self.cooperative:  # only then is the workgroup's size fixed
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
        # The CPU's gangs are not SIMD groups here, so compute the lane from the local ids.
        thread = read("local_id", 2)
        for inner in 1, 0:
            row = self._math("mul", thread, read("group_size", inner))
            thread = self._math("add", row, read("local_id", inner))
        return self._math("and", thread, d.SIMD_WIDTH - 1)


def _parts(expression: n.Expr) -> tuple[n.Expr, ...]:
    match expression:
        case n.Apply(_, parts) | n.Load(_, parts):
            return parts
        case n.Cast(_, value) | n.Bitcast(_, value) | n.TileFill(_, value):
            return (value,)
        case n.Const() | n.Var() | n.Id() | n.Length() | n.Extent():
            return ()
        case _:
            assert_never(expression)


def _divided(items: tuple[_Item, ...], parts: int) -> list[tuple[_Item, ...]]:
    size = len(items) // parts
    return [items[first : first + size] for first in range(0, len(items), size)]


def _vector(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    if len(items) not in VECTOR_WIDTHS:
        raise ProgramError(f"a vector has {len(items)} elements; it must have 2, 4, 8 or 16")
    return items
