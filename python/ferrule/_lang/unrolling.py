"""Unrolls the loops that stand between a small array or a vector and the registers.

This works on IR whose types are settled, so it can change neither a type nor a result. It also
replaces each `Pick`: by its element if the index has become constant, or else by a local array.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any

from ferrule import ir
from ferrule._dtypes import is_float, is_signed
from ferrule._lang.body import Body, is_pure
from ferrule._lang.constants import PYTHON_OPERATORS, fold, fold_cast, is_exact
from ferrule._lang.values import Pick
from ferrule.ir import Op
from ferrule.ir._frozen import internal
from ferrule.ir._lower import MAX_REGISTER_ARRAY
from ferrule.ir._typing import FLOAT_FUNCTIONS

MAX_STEPS = 32  # of one loop
BUDGET = 2048  # how many operations unrolling may add to a kernel
_MAX_ENUMERATED = 1024
_WEIGHTS = dict.fromkeys((*FLOAT_FUNCTIONS, Op.POW, Op.RANDOM, Op.MOD, Op.FLOOR_DIV), 8)

# The counters that a value follows from, with constants; None if it depends on anything else.
_Counters = frozenset[str] | None
_NONE: frozenset[str] = frozenset()


def own_jumps(block: Sequence[ir.Stmt]) -> set[type[ir.Stmt]]:
    """Which of `Break` and `Continue` a loop's body has, outside any inner loop."""
    found: set[type[ir.Stmt]] = set()
    for statement in block:
        if isinstance(statement, ir.Break | ir.Continue):
            found.add(type(statement))
        elif isinstance(statement, ir.If):
            found |= own_jumps(statement.then + statement.otherwise)
    return found


def _assigned(block: Sequence[ir.Stmt]) -> Iterator[str]:
    stack = list(block)
    while stack:
        match stack.pop():
            case ir.Assign(name):
                yield name
            case ir.If(_, then, otherwise):
                stack += then + otherwise
            case ir.For(body=body) | ir.Loop(body):
                stack += body


def _steps(bounds: Iterable[Any]) -> range:
    start, stop, step = (int(bound.value) for bound in bounds)
    return range(start, stop, step)[: MAX_STEPS + 1] if step else range(0)


def _union(parts: Iterable[_Counters]) -> _Counters:
    result: _Counters = _NONE
    for part in parts:
        result = None if part is None or result is None else result | part
    return result


@internal
class _Region:
    """The kernel's entry or the body of a loop that could be unrolled."""

    counter: str = ""
    steps: float = 1  # on average, if its bounds depend on other counters
    # Outside its inner regions, by what would remove them: unrolling the loops of some counters,
    # putting the array of that name in registers, or nothing.
    operations: Counter[_Counters | str] = field(default_factory=Counter)
    inner: list[_Region] = field(default_factory=list)

    def size(self, unrolled: frozenset[str], arrays: Mapping[str, _Counters]) -> float:
        once = sum(region.size(unrolled, arrays) for region in self.inner)
        for key, count in self.operations.items():
            counters = arrays.get(key) if isinstance(key, str) else key
            once += count * (counters is None or not counters <= unrolled)
        return once * self.steps if self.counter in unrolled else once


class Survey:
    """Finds the loops whose counters each small array's indices are made of, and their sizes."""

    def __init__(self, body: Body) -> None:
        self.assigned = set(_assigned(body.statements))
        self._counters: dict[str, frozenset[str]] = {}  # by variable
        self._definitions: dict[str, Any] = {}
        self._loops: dict[str, ir.For] = {}  # outermost first
        self._picks: dict[frozenset[str], None] = {}
        self._arrays: dict[str, _Counters] = {
            name: _NONE
            for name, decl in body.buffers.items()
            if decl.kind is ir.MemoryKind.LOCAL and decl.count <= MAX_REGISTER_ARRAY
        }
        self._entry = self._region = _Region()
        self._block(body.statements)

    def choose(self, budget: float) -> frozenset[str]:
        """The counters of the loops to unroll. An array gets all of its loops, or none."""
        chosen, limit = _NONE, self._size(_NONE) + budget
        wishes = [*self._picks, *filter(None, self._arrays.values())]
        # All at once comes first: a part leaves accesses to memory, and so can be the larger.
        for wanted in (_NONE.union(*wishes), *wishes):
            if not wanted <= chosen and self._size(chosen | wanted) <= limit:
                chosen |= wanted
        return chosen

    def _size(self, unrolled: frozenset[str]) -> float:
        return self._entry.size(unrolled, self._arrays)

    def _block(self, block: Sequence[ir.Stmt]) -> None:
        for statement in block:
            match statement:
                case ir.Let(name, value):
                    counters = self._expression(value)
                    if counters is not None and name not in self.assigned:
                        self._counters[name], self._definitions[name] = counters, value
                case ir.Assign(_, value):
                    self._expression(value)
                    self._region.operations[None] += 1
                case ir.Store(buffer, indices, value):
                    self._expression(value)
                    self._access(buffer, indices)
                case ir.If(condition, then, otherwise):
                    self._region.operations[self._expression(condition)] += 2
                    self._block(then + otherwise)
                case ir.For():
                    self._for(statement)
                case ir.Loop(body):
                    self._block(body)
                case ir.LoadVector() | ir.StoreVector() | ir.Atomic() | ir.Prefetch():
                    operands = getattr(statement, "values", ()) + getattr(statement, "operands", ())
                    _union(map(self._expression, operands))
                    if not isinstance(statement, ir.Prefetch):
                        self._arrays.pop(statement.buffer, None)  # lowering leaves it in memory
                    self._access(statement.buffer, statement.indices)
                case _:
                    self._region.operations[None] += 1

    def _for(self, loop: ir.For) -> None:
        counters = _union(map(self._expression, (loop.start, loop.stop, loop.step)))
        lengths = None if counters is None else self._lengths(loop, counters)
        if not lengths or max(lengths) > MAX_STEPS or ir.Continue in own_jumps(loop.body):
            self._region.operations[None] += 4
            self._block(loop.body)
            return
        assert counters is not None
        self._counters[loop.name], self._loops[loop.name] = counters | {loop.name}, loop
        outer, self._region = self._region, _Region(loop.name, sum(lengths) / len(lengths))
        self._region.operations[self._counters[loop.name]] += 4
        outer.inner.append(self._region)
        self._block(loop.body)
        self._region = outer

    def _lengths(self, loop: ir.For, counters: frozenset[str]) -> list[int] | None:
        """How many steps the loop takes, for each value of the counters that its bounds read."""
        cases: list[dict[str, Any]] = [{}]
        for current in (*(x for name, x in self._loops.items() if name in counters), loop):
            bounds = [
                [self._value(x, case) for x in (current.start, current.stop, current.step)]
                for case in cases
            ]
            if len(cases) > _MAX_ENUMERATED or not all(map(is_exact, itertools.chain(*bounds))):
                return None
            if current is not loop:
                cases = [
                    {**case, current.name: ir.Const.of(number, three[0].dtype)}
                    for case, three in zip(cases, bounds, strict=True)
                    for number in _steps(three)
                ]
        return [len(_steps(three)) for three in bounds]

    def _value(self, expression: Any, known: dict[str, Any]) -> Any:
        def variable(name: str) -> Any:
            if name not in known:
                known[name] = self._value(self._definitions[name], known)
            return known[name]

        return _substitute(expression, variable, lambda pick: pick)

    def _access(self, buffer: str, indices: Sequence[ir.Expr]) -> None:
        counters = _union(map(self._expression, indices))
        if buffer in self._arrays:
            self._arrays[buffer] = _union((self._arrays[buffer], counters))
        self._region.operations[buffer] += 2

    def _expression(self, expression: Any) -> _Counters:
        match expression:
            case ir.Var(name):
                return self._counters.get(name)
            case ir.Const(dtype):
                return None if is_float(dtype) else _NONE
            case ir.Apply(op, operands):
                counters = _union(map(self._expression, operands))
                if op not in PYTHON_OPERATORS and op is not Op.SELECT:
                    counters = None
                self._region.operations[counters] += _WEIGHTS.get(op, 1)
                return counters
            case ir.Cast(dtype, value):
                counters = self._expression(value)
                return None if is_float(dtype) else counters
            case ir.Bitcast(_, value):
                self._expression(value)
            case ir.Load(buffer, indices):
                self._access(buffer, indices)
            case Pick(_, items, index):
                if counters := self._expression(index):
                    self._picks[counters] = None
                return _union((counters, *map(self._expression, items)))
        return None


def _substitute(
    expression: Any, variable: Callable[[str], Any], spill: Callable[[Pick], Any]
) -> Any:
    """Replaces the variables in an expression, and folds what that makes constant."""

    def visit(node: Any) -> Any:
        match node:
            case ir.Var(name):
                return variable(name)
            case ir.Apply(op, operands):
                return fold(op, [visit(operand) for operand in operands])
            case ir.Cast(dtype, value):
                return fold_cast(dtype, visit(value))
            case ir.Bitcast(dtype, value):
                return ir.Bitcast(dtype, visit(value))
            case ir.Load(buffer, indices):
                return ir.Load(buffer, tuple(map(visit, indices)))
            case Pick(dtype, items, index, index_type):
                index = visit(index)
                if isinstance(index, ir.Const) and -len(items) <= index.value < len(items):
                    return visit(items[int(index.value)])
                return spill(Pick(dtype, tuple(map(visit, items)), index, index_type))
        return node

    return visit(expression)


class Unroller:
    """Writes the kernel's statements again, with the chosen loops unrolled."""

    def __init__(self, body: Body, assigned: set[str], chosen: frozenset[str]) -> None:
        self._body, self._assigned, self._chosen = body, assigned, chosen
        self._values: dict[str, Any] = {}  # what each variable of the original has become
        self._tables: dict[tuple[ir.Expr, ...], str] = {}
        self._prelude: list[ir.Stmt] = []
        self._depths: dict[str, int] = {}  # of the block that declares each variable
        self._depth = self._spills = 0

    def entry(self, statements: Sequence[ir.Stmt]) -> tuple[ir.Stmt, ...]:
        """A table of constants is filled once, before the outermost statement that needs it."""
        result: list[ir.Stmt] = []
        for statement in statements:
            block = self._block([statement])
            result += (*self._prelude, *block)
            self._prelude.clear()
        return tuple(result)

    def _block(self, statements: Sequence[ir.Stmt]) -> tuple[ir.Stmt, ...]:
        self._depth += 1
        with self._body.block() as block:
            self._statements(statements)
        self._depth -= 1
        return tuple(block)

    def _statements(self, statements: Sequence[ir.Stmt]) -> bool:
        """True if they end in a jump."""
        for statement in statements:
            self._body.location = statement.location or self._body.location
            if self._statement(statement):
                return True
        return False

    def _statement(self, statement: ir.Stmt) -> bool:
        add, one, each = self._body.add, self._expression, self._each
        match statement:
            case ir.Let(name, value):
                value = one(value)
                if isinstance(value, ir.Const) and name not in self._assigned:
                    self._values[name] = value
                else:
                    add(ir.Let, self._declare(name), value)
            case ir.Assign(name, value):
                self._assign(name, one(value))
            case ir.Store(buffer, indices, value):
                add(ir.Store, buffer, each(indices), one(value))
            case ir.LoadVector(names, buffer, indices):
                add(ir.LoadVector, tuple(map(self._declare, names)), buffer, each(indices))
            case ir.StoreVector(buffer, indices, values):
                add(ir.StoreVector, buffer, each(indices), each(values))
            case ir.Atomic(name, op, buffer, indices, operands):
                add(ir.Atomic, self._declare(name), op, buffer, each(indices), each(operands))
            case ir.Prefetch(buffer, indices):
                add(ir.Prefetch, buffer, each(indices))
            case ir.If(condition, then, otherwise):
                if isinstance(condition := one(condition), ir.Const):
                    return self._statements(then if condition.bits else otherwise)
                self._branch(condition, then, otherwise)
            case ir.For(name, start, stop, step, body):
                bounds = each((start, stop, step))
                if name in self._chosen and all(map(is_exact, bounds)):
                    self._unroll(statement, bounds)
                else:
                    add(ir.For, self._declare(name), *bounds, self._block(body))
            case ir.Loop(body):
                add(ir.Loop, self._block(body))
            case ir.DeclareRank(buffer, rank):
                add(ir.DeclareRank, buffer, rank)
            case ir.Barrier() | ir.Break() | ir.Continue() | ir.Return():
                add(type(statement))
                return not isinstance(statement, ir.Barrier)
            case _:
                raise AssertionError(f"unrolling has no rule for {type(statement).__name__}")
        return False

    def _unroll(self, loop: ir.For, bounds: tuple[Any, ...]) -> None:
        breaks = bool(own_jumps(loop.body))
        self._depth += breaks
        with self._body.block() as block:
            for number in _steps(bounds):
                self._values[loop.name] = ir.Const.of(number, bounds[0].dtype)
                if self._statements(loop.body):
                    break
        self._depth -= breaks
        if breaks:  # a loop of one step gives `break` something to leave
            self._body.add(ir.Loop, (*block, ir.Break()))
        else:
            self._body.statements += block

    def _assign(self, name: str, value: ir.Expr) -> None:
        """In the variable's own block, a new variable serves, and it may never need assigning."""
        if self._depths[name] == self._depth:
            self._body.add(ir.Let, self._declare(name), value)
        else:
            self._body.add(ir.Assign, self._values[name].name, value)

    def _branch(self, condition: ir.Expr, *sides: tuple[ir.Stmt, ...]) -> None:
        """`v[j] if c else 0` needs its branch only while `v[j]` can be out of range."""
        spills, blocks = self._spills, [self._block(side) for side in sides]
        match [side[-1:] for side in sides], blocks:
            case (
                [[ir.Assign(name)], [ir.Assign(other)]],
                [[*first, ir.Assign(_, then)], [*second, ir.Assign(_, otherwise)]],
            ) if name == other and spills == self._spills and all(map(is_pure, first + second)):
                self._body.statements += first + second
                self._assign(name, ir.Apply(Op.SELECT, (condition, then, otherwise)))
            case _:
                self._body.add(ir.If, condition, *blocks)

    def _declare(self, name: str) -> str:
        self._values[name], self._depths[name] = ir.Var(fresh := self._body.name()), self._depth
        return fresh

    def _each(self, expressions: Sequence[ir.Expr]) -> tuple[Any, ...]:
        return tuple(map(self._expression, expressions))

    def _expression(self, expression: ir.Expr) -> Any:
        return _substitute(expression, self._values.__getitem__, self._spill)

    def _spill(self, pick: Pick) -> ir.Expr:
        body, count, index = self._body, len(pick.items), pick.index
        self._spills += 1
        if not (array := self._tables.get(pick.items)):
            array = body.scratch("elements", ir.MemoryKind.LOCAL, pick.dtype, count).decl.name
            is_table = all(isinstance(item, ir.Const) for item in pick.items)
            (self._prelude if is_table else body.statements).extend(
                ir.Store(array, (ir.Const(body.index, j),), item, location=body.location)
                for j, item in enumerate(pick.items)
            )
            if is_table:
                self._tables[pick.items] = array
        if is_signed(pick.index_type):
            zero, length = (ir.Const(pick.index_type, n) for n in (0, count))
            from_end = fold(Op.LT, (index, zero)), fold(Op.ADD, (index, length))
            index = fold(Op.SELECT, (*from_end, index))
        return ir.Load(array, (index,))
