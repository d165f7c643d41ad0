"""Translates Python expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from ferrule import ir
from ferrule._dtypes import bool_, is_float
from ferrule._lang import calls
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule._lang.source import Helper, Source
from ferrule._lang.variables import Variables
from ferrule.errors import ProgramError
from ferrule.ir import Op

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
_MISSING = object()

Inliner = Callable[[Helper, list[Any], dict[str, Any]], Any]


_SYMBOLS: dict[type, str] = {
    ast.In: "in",
    ast.NotIn: "not in",
    ast.Is: "is",
    ast.IsNot: "is not",
    ast.MatMult: "@",
}


def unsupported(node: ast.AST) -> ProgramError:
    text = ast.unparse(node).partition("\n")[0] or _SYMBOLS.get(type(node), type(node).__name__)
    return ProgramError(f"`{text}` is not supported in a kernel")


class Expressions:
    def __init__(self, body: Body, source: Source, variables: Variables, inline: Inliner) -> None:
        self._body, self._source, self._variables, self._inline = body, source, variables, inline
        self._outer = source.outer_names()

    def __call__(self, node: ast.expr, target: ast.expr | None = None) -> Any:
        """`target` is what the value will be assigned to, after which a new array is named."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._name(name)
            case ast.Tuple(items) if isinstance(target, ast.Tuple) and len(target.elts) == len(
                items
            ):
                return tuple(map(self, items, target.elts))
            case ast.Tuple(items):
                return tuple(map(self, items))
            case ast.Attribute(owner, name):
                return self._attribute(self(owner), name)
            case ast.Subscript(owner, index):
                return self.subscript(self(owner), self(index))
            case ast.UnaryOp(ast.Not(), operand):
                return v.negate(v.truth(self(operand)))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self(operand)
            case ast.UnaryOp(operator, operand):
                return self.operate(operator, self(operand))
            case ast.BinOp():
                return self._binary(node)
            case ast.BoolOp(operator, operands):
                return self._short_circuit(isinstance(operator, ast.And), operands)
            case ast.Compare(left, operators, rights):
                return self._compare(self(left), operators, rights)
            case ast.IfExp(test, then, otherwise):
                return self._choose(self(test), lambda: self(then), lambda: self(otherwise))
            case ast.Call(callee, arguments, keywords) if all(k.arg for k in keywords):
                function, args = self(callee), [self(argument) for argument in arguments]
                kwargs = {str(keyword.arg): self(keyword.value) for keyword in keywords}
                if isinstance(function, Helper):
                    return self._inline(function, args, kwargs)
                return calls.call(self._body, function, args, kwargs, getattr(target, "id", ""))
        raise unsupported(node)

    def operate(self, operator: ast.AST, *operands: Any) -> Any:
        if isinstance(operator, ast.Is | ast.IsNot) and any(map(v.is_constant, operands)):
            return (operands[0] is operands[1]) == isinstance(operator, ast.Is)
        if isinstance(operator, ast.In | ast.NotIn) and v.is_constant(operands):
            try:
                return (operands[0] in operands[1]) == isinstance(operator, ast.In)
            except TypeError as error:
                raise ProgramError(str(error)) from None
        if type(operator) not in _OPERATORS:
            raise unsupported(operator)
        if isinstance(operator, ast.Pow) or any(isinstance(x, v.Vector) for x in operands):
            # These use an operand several times.
            operands = tuple(self._body.hold(x) if isinstance(x, v.Scalar) else x for x in operands)
        if isinstance(operator, ast.Pow) and not v.is_constant(operands):
            return v.elementwise(self._power, *operands)
        return v.apply(_OPERATORS[type(operator)], *operands)

    def _power(self, base: Any, exponent: Any) -> Any:
        dtype = v.common_type((base, exponent))
        if is_float(dtype) or v.known(exponent) in range(v.MAX_UNROLLED_POWER + 1):
            return v.apply(Op.POW, base, exponent)
        operands = v.cast(base, dtype).expr, v.cast(exponent, dtype).expr
        return self._body.let(v.Scalar(ir.Apply(Op.POW, operands), dtype))

    def subscript(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, v.Array):
            return self._body.load(owner, index)
        if not isinstance(owner, v.Vector | tuple):
            raise ProgramError(f"{v.describe(owner)} cannot be indexed in a kernel")
        sequence = owner.items if isinstance(owner, v.Vector) else owner
        if not isinstance(position := v.known(index), int):
            dtype = v.unified_type(sequence)
            spilled = self._body.scratch("elements", ir.MemoryKind.LOCAL, dtype, len(sequence))
            for j, item in enumerate(sequence):
                self._body.add(ir.Store, *self._body.element(spilled, j), v.cast(item, dtype).expr)
            return self._body.load(spilled, index)
        if not -len(sequence) <= position < len(sequence):
            raise ProgramError(f"index {position} is out of range for {len(sequence)} elements")
        return sequence[position]

    def _binary(self, node: ast.expr) -> Any:
        # A long sum leans left; walking it in a loop keeps both this and the IR shallow.
        spine = []
        while isinstance(node, ast.BinOp):
            spine.append(node)
            node = node.left
        value = self(node)
        for depth, link in enumerate(reversed(spine), 1):
            value = self.operate(link.op, value, self(link.right))
            value = value if depth % 16 else self._body.hold(value)
        return value

    def _name(self, name: str) -> Any:
        if name in self._source.scopes.locals:
            value = self._variables.get(name, _MISSING)
            if value is _MISSING:
                raise ProgramError(f"{name!r} is used before it is assigned; assign it earlier")
            return value
        if name not in self._outer:
            raise ProgramError(f"{name!r} is not defined; it must exist before the kernel does")
        return v.from_python(self._outer[name])

    def _attribute(self, owner: Any, name: str) -> Any:
        match owner, name:
            case v.Array(), "shape":
                return calls.shape(self._body, owner)
            case v.Array(decl), "size":
                return v.Scalar(ir.Length(decl.name), self._body.index)
            case v.Array(decl), "dtype":
                return decl.element
            case v.Scalar(_, dtype), "dtype":
                return dtype
        if not (v.is_constant(owner) and hasattr(owner, name)):
            raise ProgramError(f"{v.describe(owner)} has no attribute {name!r} in a kernel")
        return v.from_python(getattr(owner, name))

    def _short_circuit(self, is_and: bool, operands: list[ast.expr]) -> Any:
        first = self._body.hold(self(operands[0]))
        if len(operands) == 1:
            return first
        sides = [lambda: self._short_circuit(is_and, operands[1:]), lambda: first]
        return self._choose(first, *(sides if is_and else reversed(sides)))

    def _compare(self, left: Any, operators: list[ast.cmpop], rights: list[ast.expr]) -> Any:
        if len(rights) == 1:
            return self.operate(operators[0], left, self(rights[0]))
        middle = self._body.hold(self(rights[0]))
        return self._choose(
            self.operate(operators[0], left, middle),
            lambda: self._compare(middle, operators[1:], rights[1:]),
            lambda: False,
        )

    def _choose(self, test: Any, *sides: Callable[[], Any]) -> Any:
        """`sides[0]() if test else sides[1]()`, where only the chosen side may touch memory."""
        condition = v.truth(test)
        if isinstance(condition, bool):
            return sides[not condition]()
        blocks, results = [], []
        for side in sides:
            with self._body.block() as statements:
                results.append(side())
            blocks.append(statements)
        if all(isinstance(s, ir.Let) and _is_pure(s.value) for block in blocks for s in block):
            self._body.statements += blocks[0] + blocks[1]
            return v.select(self._body.hold(v.cast(condition, bool_)), *results)

        def merge(*items: Any) -> v.Scalar:
            dtype, name = v.unified_type(items), self._body.name()
            self._body.add(ir.Let, name, ir.Const(dtype, 0))
            for block, item in zip(blocks, items, strict=True):
                block.append(ir.Assign(name, v.cast(item, dtype).expr))
            return v.Scalar(ir.Var(name), dtype)

        merged = v.elementwise(merge, *results)
        self._body.add(ir.If, condition.expr, *map(tuple, blocks))
        return merged


def _is_pure(value: ir.Expr) -> bool:
    """Whether a value may be computed on a path that does not need it.

    Loads and integer powers can fault, and SIMD operations need every lane. Each is held as it is
    made, so only the outer node can be one.
    """
    if isinstance(value, ir.Apply):
        return not (value.op is Op.POW or value.op.name.startswith("SIMD_"))
    return not isinstance(value, ir.Load)
