"""Evaluates a Python expression to one of the kinds in `values`.

Constants are computed in Python. Run-time arithmetic builds an IR expression tree in the result,
and adds no statement. Whatever must happen in order, such as a load, a helper's body or a
short-circuit branch, is added to the `Body` as it is met.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from ferrule import ir
from ferrule._dtypes import bool_, i32
from ferrule._lang import calls, operators, printing, tiles
from ferrule._lang import values as v
from ferrule._lang.body import Body, is_pure
from ferrule._lang.constants import TRUE
from ferrule._lang.source import UNBOUND, Helper, Source
from ferrule._lang.variables import Variables
from ferrule.errors import ProgramError
from ferrule.ir import Op
from ferrule.ir._tiles.shapes import ONE_BY_ONE

_OPERATORS: dict[type[ast.AST], Op] = {
    ast.Add: Op.ADD,
    ast.Sub: Op.SUB,
    ast.Mult: Op.MUL,
    ast.Div: Op.DIV,
    ast.FloorDiv: Op.FLOOR_DIV,
    ast.Mod: Op.MOD,
    ast.Pow: Op.POW,
    ast.BitAnd: Op.AND,
    ast.BitOr: Op.OR,
    ast.BitXor: Op.XOR,
    ast.LShift: Op.SHL,
    ast.RShift: Op.SHR,
    ast.Eq: Op.EQ,
    ast.NotEq: Op.NE,
    ast.Lt: Op.LT,
    ast.LtE: Op.LE,
    ast.Gt: Op.GT,
    ast.GtE: Op.GE,
    ast.USub: Op.NEG,
    ast.Invert: Op.NOT,
}

# By the number that `ast` has for an f-string's `!s`, `!r` and `!a`.
_CONVERSIONS: dict[int, printing.Conversion] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}

Inliner = Callable[[ast.Call, Helper, list[Any], dict[str, Any]], Any]


_SYMBOLS: dict[type, str] = {
    ast.In: "in",
    ast.NotIn: "not in",
    ast.MatMult: "@",
}


def unsupported(node: ast.AST) -> ProgramError:
    text = ast.unparse(node).partition("\n")[0] or _SYMBOLS.get(type(node), type(node).__name__)
    return ProgramError(f"`{text}` is not supported in a kernel")


class Expressions:
    def __init__(
        self,
        body: Body,
        source: Source,
        variables: Variables,
        inline: Inliner,
        dry_run: Callable[[ast.expr], Any],
    ) -> None:
        """`inline` translates a call to a helper. `dry_run` evaluates an expression without adding
        to the kernel, to learn its type."""
        self._body, self._source, self._variables = body, source, variables
        self._inline, self._dry_run = inline, dry_run
        self._outer = source.outer_names()

    def __call__(self, node: ast.expr, target: ast.expr | None = None) -> Any:
        """Evaluates `node`. If it is assigned to a `target`, a new array takes that name."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._name(name)
            case ast.Tuple(items):
                if isinstance(target, ast.Tuple) and len(target.elts) == len(items):
                    return tuple(map(self, items, target.elts))
                return tuple(map(self, items))
            case ast.Attribute(owner, name):
                return self._attribute(self(owner), name)
            case ast.Subscript(owner, index):
                return self.subscript(self(owner), self(index))
            case ast.UnaryOp(ast.Not(), operand):
                return operators.negate(operators.truths(self(operand)))
            case ast.UnaryOp(ast.UAdd(), operand):
                return v.elementwise(_positive, self(operand))
            case ast.UnaryOp(operator, operand):
                return self.operate(operator, self(operand))
            case ast.BinOp():
                return self._binary(node)
            case ast.BoolOp(operator, operands):
                return self._short_circuit(operator, operands)
            case ast.Compare(left, comparisons, rights):
                return self._compare(self(left), comparisons, rights)
            case ast.IfExp(test, then, otherwise):
                condition = operators.truths(self(test))
                if not isinstance(condition, bool):
                    return self._conditional(condition, lambda: self(then), lambda: self(otherwise))
                taken, skipped = (then, otherwise) if condition else (otherwise, then)
                return self._as_wide_as(self(taken), test, skipped)
            case ast.JoinedStr(pieces):
                return printing.joined(map(self, pieces))
            case ast.FormattedValue(shown, conversion, written):
                value, specification = self(shown), self(written) if written else ""
                return printing.formatted(value, specification, _CONVERSIONS.get(conversion))
            case ast.Call(callee, arguments, keywords) if all(k.arg for k in keywords):
                function, args = self(callee), self._arguments(arguments)
                kwargs = {str(keyword.arg): self(keyword.value) for keyword in keywords}
                if isinstance(function, Helper):
                    return self._inline(node, function, args, kwargs)
                return calls.call(self._body, function, args, kwargs, getattr(target, "id", ""))
        raise unsupported(node)

    def _arguments(self, nodes: list[ast.expr]) -> list[Any]:
        """A call's positional arguments, with each `*items` unpacked."""
        args = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                args.append(self(node))
            elif isinstance(items := self(node.value), v.Vector | tuple):
                args += map(v.from_python, items.items if isinstance(items, v.Vector) else items)
            else:
                raise ProgramError(f"* unpacks a tuple or a vector, not {v.describe(items)}")
        return args

    def condition(self, node: ast.expr) -> v.Scalar | bool:
        return operators.truth(self(node))

    def tests_a_local(self, test: ast.expr) -> bool:
        """Whether a constant test reads a local number, and so must be typed like a run-time test.

        Any other constant test selects a variant of a template, and the skipped side is ignored.
        """
        if not self._body.plan.runtime_typing:
            return False
        names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
        visible = self._variables.visible() if names & self._source.scopes.locals else {}
        return any(isinstance(visible.get(name), v.Scalar | int | float) for name in names)

    def operate(self, operator: ast.AST, *operands: Any) -> Any:
        if isinstance(operator, ast.Is | ast.IsNot):
            same = operators.identical(*operands)
            return same if isinstance(operator, ast.Is) else operators.negate(same)
        if isinstance(operator, ast.In | ast.NotIn) and v.is_constant(operands):
            try:
                return (operands[0] in operands[1]) == isinstance(operator, ast.In)
            except TypeError as error:
                raise ProgramError(str(error).replace(v.Elastic.__name__, "int")) from None
        if isinstance(operator, ast.MatMult) and any(map(v.shape_of, operands)):
            return tiles.dot(self._body, *operands)
        if type(operator) not in _OPERATORS:
            raise unsupported(operator)
        if isinstance(operator, ast.Add | ast.Mod) and _builds_text(operands):
            raise ProgramError(
                "+ and % make text only of constants; to print a run-time value, use one f-string, "
                "as in print(f'x is {x:.3f}')"
            )
        if isinstance(operator, ast.Pow):
            # A power may repeat its operands. An integer one can fault, so it needs its own `Let`.
            return self._body.materialise(self._apply(Op.POW, self._body.materialise(operands)))
        if any(isinstance(x, v.Vector) or operators.is_from_u64(x) for x in operands):
            # A scalar is reused: for each element of a vector, or in both a u64 and an i64 result.
            operands = tuple(
                self._body.materialise(x) if isinstance(x, v.Scalar) else x for x in operands
            )
        return self._apply(_OPERATORS[type(operator)], operands)

    def _apply(self, op: Op, operands: tuple[Any, ...]) -> Any:
        result = operators.apply(op, *operands)
        self._body.keep_exact(result, operands)
        return result

    def subscript(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, v.Array):
            return self._body.load(owner, index)
        if not isinstance(owner, v.Vector | tuple):
            fix = f"; {ONE_BY_ONE}" if isinstance(owner, v.Tile) else ""
            raise ProgramError(f"{v.describe(owner)} cannot be indexed in a kernel{fix}")
        sequence = owner.items if isinstance(owner, v.Vector) else owner
        if not sequence:
            raise ProgramError("an empty tuple has no element to take")
        if not isinstance(position := v.known(index), int):
            return self._pick(v.from_python(tuple(sequence)), index)
        if not -len(sequence) <= position < len(sequence):
            raise ProgramError(f"index {position} is out of range for {len(sequence)} elements")
        return v.from_python(sequence[position])

    def _pick(self, items: tuple[Any, ...], index: Any) -> v.Scalar:
        """An element of a tuple or a vector, at a run-time index."""
        self._body.picks += 1
        position = self._body.position(index)
        position = self._body.materialise(v.cast(position, v.widened(position.dtype)))
        picked = v.pick(items, position)
        if len({x.dtype if isinstance(x, v.Scalar) else type(v.elastic(x)) for x in items}) > 1:
            # The items differ in type, and only a constant index lets each keep its own.
            self._body.expand_loops_behind(position.expr)
        if v.is_constant(items):
            choice = v.Choice(position.expr, position.dtype, tuple(map(v.elastic, items)))
            picked = replace(picked, choice=choice)
        return self._body.let(picked)

    def _binary(self, node: ast.expr) -> Any:
        # `a + b + c + ...` is a tree as deep as it is long. Walk its left edge without recursion,
        # and cut the IR expression every 16 operators so that it stays shallow too.
        spine = []
        while isinstance(node, ast.BinOp):
            spine.append(node)
            node = node.left
        value = self(node)
        for depth, link in enumerate(reversed(spine), 1):
            value = self.operate(link.op, value, self(link.right))
            if depth % 16 == 0:
                value = self._body.materialise(value)
        return value

    def _name(self, name: str) -> Any:
        if name in self._source.scopes.locals:
            return self._variables.get(name)
        if (value := self._outer.get(name, UNBOUND)) is UNBOUND:
            raise ProgramError(f"{name!r} is not defined; it must exist before the kernel does")
        return v.from_python(value)

    def _attribute(self, owner: Any, name: str) -> Any:
        match owner, name:
            case v.Array(), "shape":
                return calls.shape(self._body, owner)
            case v.Array(decl), "size" if owner.extents:
                return v.scalar(decl.count, self._body.index)
            case v.Array(decl), "size":
                return v.Scalar(ir.Length(decl.name), self._body.index)
            case v.Array(decl), "dtype":
                return decl.element
            case v.Tile(element), "dtype":
                return element.dtype
            case v.Tile(_, shape), "shape":
                return shape
            case v.Tile(), "T":
                return tiles.transpose(self._body, owner)
            case v.Scalar() | int() | float(), "dtype" if not hasattr(type(owner), name):
                return v.scalar(owner).dtype
        value = self._body.snapshot.attribute(owner, name) if v.is_constant(owner) else UNBOUND
        if value is not UNBOUND:
            return value
        if not isinstance(owner, ModuleType):
            raise ProgramError(f"{v.describe(owner)} has no attribute {name!r} in a kernel")
        hint = calls.available_functions() if owner.__name__ == "ferrule" else "check its spelling"
        raise ProgramError(f"{owner.__name__} has no attribute {name!r}; {hint}")

    def _as_wide_as(self, value: Any, test: ast.expr, skipped: ast.expr) -> Any:
        """Widens the `value` that a constant `test` selected to the 64-bit type of `skipped`."""
        if not (v.may_widen(value) and self.tests_a_local(test)):
            return value
        result = v.as_wide_as(value, self._dry_run(skipped))
        self._body.plan.used_runtime_typing |= result != value
        return result

    def _short_circuit(self, operator: ast.boolop, operands: list[ast.expr]) -> Any:
        first = self._body.materialise(self(operands[0]))
        if len(operands) == 1:
            return first
        is_and, rest = isinstance(operator, ast.And), ast.BoolOp(operator, operands[1:])
        condition = operators.truths(first)
        if not isinstance(condition, bool):
            sides = [lambda: self(rest), lambda: first]
            return self._conditional(condition, *(sides if is_and else reversed(sides)))
        if condition == is_and:
            return self._as_wide_as(self(rest), operands[0], operands[0])
        return self._as_wide_as(first, operands[0], rest)

    def _compare(self, left: Any, comparisons: list[ast.cmpop], rights: list[ast.expr]) -> Any:
        if len(rights) == 1:
            return self.operate(comparisons[0], left, self(rights[0]))
        middle = self._body.materialise(self(rights[0]))
        condition = operators.truths(self.operate(comparisons[0], left, middle))
        if isinstance(condition, bool):
            return condition and self._compare(middle, comparisons[1:], rights[1:])
        return self._conditional(
            condition, lambda: self._compare(middle, comparisons[1:], rights[1:]), lambda: False
        )

    def _conditional(self, condition: v.Scalar | v.Tile, *sides: Callable[[], Any]) -> Any:
        """`sides[0]() if condition else sides[1]()`, for a run-time condition.

        It is a `SELECT` if both sides are safe to evaluate or the condition is a tile, and
        otherwise an `If`.
        """
        if isinstance(condition, v.Tile):
            return operators.select(condition, *(side() for side in sides))
        blocks, results, picks = [], [], self._body.picks
        for side in sides:
            with self._body.block() as statements:
                results.append(side())
            blocks.append(statements)
        lets = [s for block in blocks for s in block]
        has_pick = self._body.picks > picks  # a `Pick` may become a load, which can fault
        if not has_pick and all(map(is_pure, lets)):
            self._body.statements += lets
            selected = operators.select(self._body.materialise(condition), *results)
            self._body.keep_exact(selected, results, condition.expr)
            return selected
        return self._branch(condition, blocks, results)

    def _branch(self, condition: v.Scalar, blocks: list[list[ir.Stmt]], results: list[Any]) -> Any:
        """Adds an `If` of two blocks, each of which ends by assigning its result to variables."""

        shape = v.shape_of(*results)

        def shaped(value: ir.Expr) -> ir.Expr:
            return ir.TileFill(shape, value) if shape else value

        def variable(items: list[v.Scalar]) -> ir.Var:
            name = self._body.name()
            self._body.add(ir.Let, name, shaped(ir.Const(items[0].dtype, 0)))
            for block, item in zip(blocks, items, strict=True):
                block.append(ir.Assign(name, shaped(item.expr), location=self._body.location))
            return ir.Var(name)

        def merge(*items: Any) -> v.Scalar:
            dtype, flags = v.unified_type(items), [v.presence(item) for item in items]
            merged = v.Scalar(variable([v.cast(item, dtype) for item in items]), dtype)
            if all(flag is TRUE for flag in flags):
                return merged
            return replace(merged, present=variable([v.Scalar(flag, bool_) for flag in flags]))

        merged = v.elementwise(merge, *results)
        self._body.keep_exact(merged, results, condition.expr)
        self._body.add(ir.If, condition.expr, *map(tuple, blocks))
        return merged


def _builds_text(operands: tuple[Any, ...]) -> bool:
    """Whether an operator is asked to make a string of run-time values."""
    return isinstance(operands[0], str | v.Text) and not v.is_constant(operands)


def _positive(value: Any) -> Any:
    """`+value`, which makes an integer of a bool."""
    if isinstance(value, v.Scalar):
        return v.cast(value, i32) if value.dtype is bool_ else value
    return operators.apply(Op.MUL, value, 1) if isinstance(value, int) else value
