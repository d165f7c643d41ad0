"""Translates the statements of one function call: a kernel, or a helper inlined into it."""

from __future__ import annotations

import ast
import inspect
from typing import Any

from ferrule import ir
from ferrule._dtypes import bool_, is_float, u32, u64
from ferrule._lang import values as v
from ferrule._lang.annotations import scalar_type
from ferrule._lang.body import Body
from ferrule._lang.expressions import Expressions, unsupported
from ferrule._lang.source import Helper, Source
from ferrule._lang.variables import Variables
from ferrule.errors import ProgramError

_MAX_UNROLLED = 32
_TRUE, _FALSE = ir.Const(bool_, 1), ir.Const(bool_, 0)


class Call:
    def __init__(self, body: Body, source: Source, callers: tuple[Source, ...] = ()) -> None:
        self._body, self._source, self._callers = body, source, callers
        self._variables = Variables(body, source.scopes)
        self._evaluate = Expressions(body, source, self._variables, self._inline)
        self._depth = self._loops = 0
        self._result: Any = None
        # A helper that returns early runs inside a loop that `return` breaks out of.
        self._returns: list[Any] = []
        self._result_names: list[str] = []
        self._returned: str | None = None  # a flag that carries a return through inner loops

    def run(self, arguments: dict[str, Any]) -> Any:
        """Appends the function's statements to the open block, and gives its result."""
        with self._body.block() as statements:
            for name, value in arguments.items():
                self._variables.bind(name, value)
            ended = self._statements(self._source.tree.body)
        if self._returns:
            if not ended and any(value is not None for value in self._returns):
                raise ProgramError(f"{self._source.name} can end without returning a value")
            statements = [ir.Loop((*statements, ir.Break()), location=self._body.location)]
            self._result = self._merge(self._returns, iter(self._result_names))
        self._body.statements += self._variables.declarations + statements
        return self._result

    def _inline(self, helper: Helper, args: list[Any], kwargs: dict[str, Any]) -> Any:
        source, callers = helper._source, (*self._callers, self._source)
        if source in callers:
            raise ProgramError(
                f"{source.name} calls itself, and kernels cannot recurse; use a loop"
            )
        if source.tree.args.vararg or source.tree.args.kwarg:
            raise ProgramError(f"{source.name} has *args or **kwargs; name each parameter")
        try:
            signature = inspect.signature(source.function)
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ProgramError(f"{source.name}: {error}") from None
        for name, parameter in signature.parameters.items():
            value = arguments.get(name, v.from_python(parameter.default))
            arguments[name] = _as_annotated(value, source.annotation(name))
        result = Call(self._body, source, callers).run(arguments)
        return _as_annotated(result, source.annotation("return"))

    def _statements(self, statements: list[ast.stmt]) -> bool:
        """True if control cannot pass their end."""
        for statement in statements:
            self._body.location = self._source.locate(statement)
            if self._statement(statement):
                return True
        return False

    def _nested(self, statements: list[ast.stmt]) -> tuple[tuple[ir.Stmt, ...], bool]:
        self._depth += 1
        with self._variables.block() as block:
            ended = self._statements(statements)
        self._depth -= 1
        return tuple(block), ended

    def _statement(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Pass():
                pass
            case ast.Expr(expression):
                self._evaluate(expression)
            case ast.Assign(targets, expression):
                value = self._evaluate(expression, targets[0])
                if len(targets) > 1 or isinstance(value, tuple):
                    value = self._body.hold(value)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, annotation, expression) if expression:
                value = self._evaluate(expression, target)
                self._assign(target, _as_annotated(value, self._evaluate(annotation)))
            case ast.AugAssign(ast.Subscript(owner, position) as target, operator, expression):
                array, index = self._evaluate(owner), self._body.hold(self._evaluate(position))
                old = self._evaluate.subscript(array, index)
                new = self._evaluate.operate(operator, old, self._evaluate(expression))
                self._store(target, array, index, new)
            case ast.AugAssign(target, operator, expression):
                operands = self._evaluate(target), self._evaluate(expression)
                self._assign(target, self._evaluate.operate(operator, *operands))
            case ast.If(test, then, otherwise):
                condition = v.truth(self._evaluate(test))
                if isinstance(condition, bool):
                    with self._variables.dissolved():
                        return self._statements(then if condition else otherwise)
                blocks, ends = zip(self._nested(then), self._nested(otherwise), strict=True)
                self._body.add(ir.If, condition.expr, *blocks)
                return all(ends)
            case ast.For(ast.Name(name), iterable, inner, []):
                return self._for(name, iterable, inner)
            case ast.While(test, inner, []):
                return self._while(test, inner)
            case ast.Break() | ast.Continue():
                self._body.add(ir.Break if isinstance(statement, ast.Break) else ir.Continue)
                return True
            case ast.Return(expression):
                self._return(self._evaluate(expression) if expression else None)
                return True
            case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
                raise ProgramError("a loop's `else` is not supported in a kernel; use a flag")
            case _:
                raise unsupported(statement)
        return False

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._variables.assign(name, value)
            case ast.Subscript(owner, index):
                self._store(target, self._evaluate(owner), self._evaluate(index), value)
            case ast.Tuple(targets) | ast.List(targets):
                items = self._body.hold(value).items if isinstance(value, v.Vector) else value
                if not isinstance(items, tuple) or len(items) != len(targets):
                    raise ProgramError(
                        f"{v.describe(value)} does not unpack to {len(targets)} names"
                    )
                for one, item in zip(targets, items, strict=True):
                    self._assign(one, item)
            case _:
                raise unsupported(target)

    def _store(self, target: ast.Subscript, array: Any, index: Any, value: Any) -> None:
        if isinstance(array, v.Vector):
            raise ProgramError(
                f"`{ast.unparse(target)}` is part of a vector, which cannot be changed; "
                "use fr.local, or pass a tuple to fr.store"
            )
        place = self._body.element(array, index)
        self._body.add(ir.Store, *place, v.scalar(value, array.decl.element).expr)

    # Loops

    def _for(self, name: str, iterable: ast.expr, inner: list[ast.stmt]) -> bool:
        match iterable:
            case ast.Call(callee, arguments, []) if self._evaluate(callee) is range:
                bounds = [self._evaluate(argument) for argument in arguments]
            case _:
                raise ProgramError("a kernel's `for` runs over range(...) only")
        if len(bounds) not in (1, 2, 3):
            raise ProgramError(f"range takes 1 to 3 arguments, not {len(bounds)}")
        bounds = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
        if v.known(bounds[2]) == 0:
            raise ProgramError("range's step is 0; it must be positive or negative")
        dtype = v.common_type(bounds)

        numbers = [v.known(bound) for bound in bounds]
        if all(isinstance(number, int) for number in numbers):
            trips = range(*numbers)
            if 0 < len(trips[: _MAX_UNROLLED + 1]) <= _MAX_UNROLLED and self._unrolls(name, inner):
                for number in trips:
                    with self._variables.dissolved():
                        self._variables.assign(name, v.scalar(number, dtype))
                        if self._statements(inner):
                            return True
                return False

        counter = self._body.name()
        value: ir.Expr = ir.Var(counter)
        if dtype in (u32, u64) and type(bounds[2]) is int and bounds[2] < 0:
            # An unsigned step cannot be negative, so the counter's complement counts up instead.
            limits: list[ir.Expr] = [
                *(ir.Apply(ir.Op.NOT, (v.cast(bound, dtype).expr,)) for bound in bounds[:2]),
                v.cast(-bounds[2], dtype).expr,
            ]
            value = ir.Apply(ir.Op.NOT, (value,))
        else:
            limits = [v.cast(bound, dtype).expr for bound in bounds]
        with self._variables.block() as block:
            self._variables.assign(name, v.Scalar(value, dtype))
            returns = self._loop_body(inner)
        self._body.add(ir.For, counter, *limits, tuple(block))
        self._pass_on_return(returns)
        return False

    def _unrolls(self, name: str, inner: list[ast.stmt]) -> bool:
        """Unrolling pays where it makes a constant of an axis, or of an index into registers."""
        nodes = [node for statement in inner for node in ast.walk(statement)]
        if any(isinstance(node, ast.Break | ast.Continue) for node in nodes):
            return False
        return any(
            isinstance(part, ast.Name) and part.id == name
            for node in nodes
            if (wanted := self._wants_constant(node))
            for part in ast.walk(wanted)
        )

    def _wants_constant(self, node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Subscript(owner, index):
                array = self._variables.get(getattr(owner, "id", ""))
                in_memory = (
                    isinstance(array, v.Array) and array.decl.kind is not ir.MemoryKind.LOCAL
                )
                return None if in_memory else index
            case ast.Call(ast.Name(callee) | ast.Attribute(_, callee)):
                return node if callee.upper() in ir.IdKind.__members__ else None
        return None

    def _while(self, test: ast.expr, inner: list[ast.stmt]) -> bool:
        with self._variables.block() as block:
            leave = v.negate(v.truth(self._evaluate(test)))
            if leave is True:
                self._body.add(ir.Break)
            elif leave is not False:
                self._body.add(ir.If, leave.expr, (ir.Break(),))
            returns = self._loop_body(inner)
        self._body.add(ir.Loop, tuple(block))
        self._pass_on_return(returns)
        breaks = any(isinstance(node, ast.Break) for s in inner for node in ast.walk(s))
        return leave is False and not breaks

    def _loop_body(self, inner: list[ast.stmt]) -> bool:
        """True if it holds a helper's `return`."""
        returns = len(self._returns)
        self._depth += 1
        self._loops += 1
        self._statements(inner)
        self._loops -= 1
        self._depth -= 1
        return len(self._returns) > returns

    def _pass_on_return(self, returns: bool) -> None:
        if returns and self._returned:
            self._body.add(ir.If, ir.Var(self._returned), (ir.Break(),))

    # Returns

    def _return(self, value: Any) -> None:
        if not self._callers:
            if value is not None:
                raise ProgramError("a kernel returns nothing; store results in an fr.Out array")
            self._body.add(ir.Return)
            return
        if not self._depth and not self._returns:
            self._result = self._body.hold(value)
            return
        leaves = _leaves(value)
        self._result_names += (self._body.name() for _ in leaves[len(self._result_names) :])
        for name, leaf in zip(self._result_names, leaves, strict=False):
            self._body.add(ir.Assign, name, v.scalar(leaf).expr)
        self._returns.append(value)
        if self._loops:
            if not self._returned:
                self._returned = self._body.name()
                self._variables.declarations.append(ir.Let(self._returned, _FALSE))
            self._body.add(ir.Assign, self._returned, _TRUE)
        self._body.add(ir.Break)

    def _merge(self, values: list[Any], names: Any) -> Any:
        """Declares the variables that the returns assigned, now that their types are known."""
        shapes = {(type(x), len(_parts(x))) if _parts(x) else x is None for x in values}
        if len(shapes) > 1:
            raise ProgramError(f"{self._source.name} must return the same kind of value each time")
        if _parts(values[0]):
            columns = zip(*map(_parts, values), strict=True)
            parts = tuple(self._merge(list(column), names) for column in columns)
            return v.Vector(parts) if isinstance(values[0], v.Vector) else parts
        if values[0] is None:
            return None
        name, dtype = next(names), v.unified_type(values)
        self._variables.declarations.append(ir.Let(name, ir.Const(dtype, 0)))
        return v.Scalar(ir.Var(name), dtype)


def _parts(value: Any) -> tuple[Any, ...]:
    return value.items if isinstance(value, v.Vector) else value if isinstance(value, tuple) else ()


def _leaves(value: Any) -> list[Any]:
    if parts := _parts(value):
        return [leaf for part in parts for leaf in _leaves(part)]
    return [] if value is None else [value]


def _as_annotated(value: Any, annotation: object) -> Any:
    dtype = scalar_type(annotation)
    if dtype is None:
        return value
    if annotation is int and not (isinstance(value, v.Scalar) and is_float(value.dtype)):
        return value  # as in Python, an `int` of any width keeps its value
    return v.elementwise(lambda item: v.cast(item, dtype), value)
