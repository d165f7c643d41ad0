"""Rewrites a kernel's IR with some loops unrolled, so that small arrays can live in registers.

Lowering turns a local array into variables only if every index is a constant. Unrolling a loop
makes its counter a constant in each copy of the body, and constant folding does the rest.
`unroll_survey` chooses the loops. All types are settled by now, so no type or result can change.

This pass also removes each `Pick`, which is a tuple or vector indexed at run time. If the index has
become constant, the `Pick` becomes that element. Otherwise the elements are stored in a new local
array, and the `Pick` becomes a load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ferrule import ir
from ferrule._dtypes import is_signed
from ferrule._lang.body import Body, is_pure
from ferrule._lang.constants import TRUE, fold, fold_cast, is_integral
from ferrule._lang.values import Pick
from ferrule.ir import Op
from ferrule.ir._tiles import nodes as tile_nodes
from ferrule.ir._walk import nodes

MAX_ITERATIONS = 32  # a longer loop is neither unrolled nor expanded


def own_jumps(block: Sequence[ir.Stmt]) -> set[type[ir.Stmt]]:
    """Which of `Break` and `Continue` a loop's body has, outside any inner loop."""
    found: set[type[ir.Stmt]] = set()
    for statement in block:
        if isinstance(statement, ir.Break | ir.Continue):
            found.add(type(statement))
        elif isinstance(statement, ir.If):
            found |= own_jumps(statement.then + statement.otherwise)
    return found


def counter_values(bounds: Iterable[Any]) -> range:
    """A counter's values, from constant bounds. The range is cut off one past the limit."""
    start, stop, step = (int(bound.value) for bound in bounds)
    return range(start, stop, step)[: MAX_ITERATIONS + 1] if step else range(0)


def substitute(
    expression: Any, variable: Callable[[str], Any], spill: Callable[[Pick], Any]
) -> Any:
    """Replaces each `Var` by `variable(name)`, and folds constants.

    A `Pick` whose index does not fold to a valid position is replaced by `spill(pick)`.
    """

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
            case ir.TileFill(shape, value):
                return ir.TileFill(shape, visit(value))
            case ir.Load(buffer, indices):
                return ir.Load(buffer, tuple(map(visit, indices)))
            case Pick(dtype, items, index, index_type):
                index = visit(index)
                if isinstance(index, ir.Const) and -len(items) <= index.value < len(items):
                    return visit(items[int(index.value)])
                return spill(Pick(dtype, tuple(map(visit, items)), index, index_type))
        return node

    return visit(expression)


def _without(block: Sequence[ir.Stmt], variables: set[str]) -> tuple[ir.Stmt, ...]:
    """A copy of `block` that has no `DeclareVariable` of these variables, at any depth."""
    kept = []
    for statement in block:
        match statement:
            case ir.DeclareVariable(name) if name in variables:
                continue
            case ir.If(_, then, otherwise):
                then, otherwise = _without(then, variables), _without(otherwise, variables)
                statement = replace(statement, then=then, otherwise=otherwise)
            case ir.For(body=body) | ir.Loop(body):
                statement = replace(statement, body=_without(body, variables))
        kept.append(statement)
    return tuple(kept)


class Unroller:
    """Copies the kernel's statements, with the chosen loops unrolled and fresh variable names."""

    def __init__(self, body: Body, assigned: set[str], chosen: frozenset[str]) -> None:
        """`assigned` has the variables that an `Assign` changes, `chosen` the loops to unroll."""
        self._body, self._assigned, self._chosen = body, assigned, chosen
        self._replacements: dict[str, Any] = {}  # by original variable: a `Var` or a `Const`
        self._depths: dict[str, int] = {}  # by original variable: the depth of its declaration
        self._depth = 0  # how many blocks of the copy are open
        self._declares_unwritten = False  # whether the copy has a `DeclareVariable`
        self._spills = 0  # how many `Pick`s have become loads
        # A table is a local array that holds a tuple of constants, for all `Pick`s of that tuple.
        self._tables: dict[tuple[ir.Expr, ...], str] = {}
        self._table_stores: list[ir.Stmt] = []  # the stores that fill the newest tables

    def entry(self, statements: Sequence[ir.Stmt]) -> tuple[ir.Stmt, ...]:
        """Copies the entry block. A table is filled before the top-level statement that uses it."""
        result: list[ir.Stmt] = []
        for statement in statements:
            block = self._block([statement])
            result += (*self._table_stores, *block)
            self._table_stores.clear()
        if not self._declares_unwritten:
            return tuple(result)
        # Where `_assign` renamed a variable at its first assignment, nothing uses the old name.
        everything = list(nodes(result))
        unused = {x.name for x in everything if isinstance(x, ir.DeclareVariable)}
        unused -= {x.name for x in everything if isinstance(x, ir.Var | ir.Assign)}
        return _without(result, unused)

    def _block(self, statements: Sequence[ir.Stmt]) -> tuple[ir.Stmt, ...]:
        self._depth += 1
        with self._body.block() as block:
            self._statements(statements)
        self._depth -= 1
        return tuple(block)

    def _statements(self, statements: Sequence[ir.Stmt]) -> bool:
        """Copies statements up to the first jump. True if there is one."""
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
                    self._replacements[name] = value
                else:
                    add(ir.Let, self._declare(name), value)
            case ir.DeclareVariable(name, dtype):
                self._declares_unwritten = True
                add(ir.DeclareVariable, self._declare(name), dtype)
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
            case ir.Assert(condition, message):
                if (condition := one(condition)) != TRUE:
                    add(ir.Assert, condition, message)
            case ir.Print(text, values):
                add(ir.Print, text, each(values))
            case ir.If(condition, then, otherwise):
                if isinstance(condition := one(condition), ir.Const):
                    return self._statements(then if condition.bits else otherwise)
                self._branch(condition, then, otherwise)
            case ir.For(name, start, stop, step, body):
                bounds = each((start, stop, step))
                if name in self._chosen and all(map(is_integral, bounds)):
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
            case _ if isinstance(statement, tile_nodes.STATEMENTS):
                # `substitute` leaves a name, a number or None as it is.
                parts = (getattr(statement, part) for part in statement.__match_args__)
                fields = [each(x) if isinstance(x, tuple) else one(x) for x in parts]
                if isinstance(statement, tile_nodes.DECLARING):
                    fields[0] = self._declare(statement.name)
                add(type(statement), *fields)
            case _:
                raise AssertionError(f"unrolling has no rule for {type(statement).__name__}")
        return False

    def _unroll(self, loop: ir.For, bounds: tuple[Any, ...]) -> None:
        breaks = bool(own_jumps(loop.body))
        self._depth += breaks
        with self._body.block() as block:
            for number in counter_values(bounds):
                self._replacements[loop.name] = ir.Const.of(number, bounds[0].dtype)
                if self._statements(loop.body):
                    break
        self._depth -= breaks
        if breaks:  # wrap the copies in a loop that runs once, for their `Break`s to leave
            self._body.add(ir.Loop, (*block, ir.Break()))
        else:
            self._body.statements += block

    def _assign(self, name: str, value: ir.Expr) -> None:
        """In the block that declared the variable, an assignment becomes a new `Let`.

        In that block no control-flow join needs the old name, so the variable is renamed, as in
        SSA. Lowering treats a variable that is never reassigned as a plain value.
        """
        if self._depths[name] == self._depth:
            self._body.add(ir.Let, self._declare(name), value)
        else:
            self._body.add(ir.Assign, self._replacements[name].name, value)

    def _branch(self, condition: ir.Expr, *sides: tuple[ir.Stmt, ...]) -> None:
        """Copies an `If`, or turns it into a `SELECT` if each side only computes one variable.

        `v[j] if c else 0` was translated as a branch because `v[j]` could fault. Once `j` is a
        constant it cannot, and both sides may be evaluated.
        """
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
        """A fresh name for an original variable, which later uses will refer to."""
        fresh = self._body.name()
        self._replacements[name], self._depths[name] = ir.Var(fresh), self._depth
        if name in self._body.known_as:
            self._body.known_as[fresh] = self._body.known_as[name]
        return fresh

    def _each(self, expressions: Sequence[ir.Expr]) -> tuple[Any, ...]:
        return tuple(map(self._expression, expressions))

    def _expression(self, expression: ir.Expr) -> Any:
        return substitute(expression, self._replacements.__getitem__, self._spill)

    def _spill(self, pick: Pick) -> ir.Expr:
        """Stores the items of a `Pick` in a local array, and returns a load from that array."""
        body, count, index = self._body, len(pick.items), pick.index
        self._spills += 1
        if not (array := self._tables.get(pick.items)):
            array = body.scratch("elements", ir.MemoryKind.LOCAL, pick.dtype, count).decl.name
            is_table = all(isinstance(item, ir.Const) for item in pick.items)
            (self._table_stores if is_table else body.statements).extend(
                ir.Store(array, (ir.Const(body.index, j),), item, location=body.location)
                for j, item in enumerate(pick.items)
            )
            if is_table:
                self._tables[pick.items] = array
        if is_signed(pick.index_type):  # a negative index counts from the end, as in a tuple
            zero, length = (ir.Const(pick.index_type, n) for n in (0, count))
            from_end = fold(Op.LT, (index, zero)), fold(Op.ADD, (index, length))
            index = fold(Op.SELECT, (*from_end, index))
        return ir.Load(array, (index,))
