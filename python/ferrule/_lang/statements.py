"""Translates the statements of one function call: a kernel, or a helper inlined into it."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ferrule import ir
from ferrule._dtypes import is_integer, is_signed
from ferrule._lang import calls, operators
from ferrule._lang import values as v
from ferrule._lang.annotations import scalar_type
from ferrule._lang.body import Body
from ferrule._lang.expressions import Expressions, unsupported
from ferrule._lang.plan import Plan
from ferrule._lang.returns import Returns
from ferrule._lang.source import Helper, Source
from ferrule._lang.unrolling import MAX_STEPS, own_jumps
from ferrule._lang.variables import Variables
from ferrule.errors import ProgramError
from ferrule.ir._walk import nodes


class Call:
    def __init__(
        self,
        body: Body,
        source: Source,
        callers: tuple[Source, ...] = (),
        sites: tuple[ast.Call, ...] = (),
    ) -> None:
        """`sites` are the calls that lead here, one in each of `callers`."""
        self._body, self._source, self._callers, self._sites = body, source, callers, sites
        self._variables = Variables(body, source.scopes, sites)
        self._evaluate = Expressions(
            body, source, self._variables, self._inline, self._rehearse_expression
        )
        self._returns = Returns(body, source.name)
        self._depth = self._loops = 0
        self._untaken = 0  # how many paths an incidental constant has ruled out

    def run(self, arguments: dict[str, Any]) -> Any:
        """Appends the function's statements to the open block, and gives its result."""
        with self._body.block() as statements:
            for name, value in arguments.items():
                self._variables.assign(name, value)
            ended = self._statements(self._source.tree.body)
        self._body.statements += self._variables.declarations
        return self._returns.finish(statements, ended)

    def _inline(
        self, site: ast.Call, helper: Helper, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        source, callers = helper._source, (*self._callers, self._source)
        if source in callers:
            raise ProgramError(
                f"{source.name} calls itself, and kernels cannot recurse; use a loop"
            )
        if source.tree.args.vararg or source.tree.args.kwarg:
            raise ProgramError(f"{source.name} has *args or **kwargs; name each parameter")
        try:
            arguments = source.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ProgramError(f"{source.name}: {error}") from None
        for name, parameter in source.signature.parameters.items():
            value = arguments[name] if name in arguments else v.from_python(parameter.default)
            arguments[name] = self._as_annotated(value, source.annotation(name))
        result = Call(self._body, source, callers, (*self._sites, site)).run(arguments)
        return self._as_annotated(result, source.annotation("return"))

    def _as_annotated(self, value: Any, annotation: object) -> Any:
        if annotation is int:  # as in Python, an `int` of any width keeps its value
            return calls.truncated(self._body, value)
        dtype = scalar_type(annotation)
        if dtype is None or value is None:
            return value
        return v.elementwise(lambda item: v.converted(item, dtype), value)

    def _statements(self, statements: list[ast.stmt]) -> bool:
        """True if control cannot pass their end."""
        for number, statement in enumerate(statements, 1):
            self._body.location, paths = self._source.locate(statement), self._untaken
            if self._statement(statement):
                if self._untaken > paths and self._returns.may_widen():
                    self._rehearse(statements[number:])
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
            case ast.Assign([ast.Name(name)] as targets, expression):
                value = self._evaluate(expression, targets[0])
                self._variables.assign(name, value, retypes=_converts_itself(name, expression))
            case ast.Assign(targets, expression):
                value = self._evaluate(expression, targets[0])
                if len(targets) > 1 or isinstance(value, tuple):
                    value = self._body.hold(value)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, written, expression) if expression:
                value = self._evaluate(expression, target)
                annotation = self._annotation(target, written)
                if isinstance(target, ast.Name):
                    dtype = None if annotation is int else scalar_type(annotation)
                    self._variables.annotate(target.id, dtype)
                self._assign(target, self._as_annotated(value, annotation))
            case ast.AugAssign(ast.Subscript(owner, position) as target, operator, expression):
                array, index = self._evaluate(owner), self._body.hold(self._evaluate(position))
                old = self._evaluate.subscript(array, index)
                new = self._evaluate.operate(operator, old, self._evaluate(expression))
                self._store(target, array, index, new)
            case ast.AugAssign(target, operator, expression):
                operands = self._evaluate(target), self._evaluate(expression)
                self._assign(target, self._evaluate.operate(operator, *operands))
            case ast.If():
                return self._if(statement)
            case ast.For(ast.Name(name), _, _, []):
                return self._for(statement, name)
            case ast.While(_, _, []):
                return self._while(statement)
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

    def _annotation(self, target: ast.expr, written: ast.expr) -> object:
        if isinstance(written, ast.Constant) and isinstance(written.value, str):
            return self._quoted_annotation(target, written.value)
        names = {node.id for node in ast.walk(written) if isinstance(node, ast.Name)}
        if names & self._source.scopes.locals:  # such as `x.dtype`
            return self._evaluate(written)
        # Python never evaluates a local's annotation, so a closure may not hold what it names.
        return self._source.evaluate(ast.unparse(written), ast.unparse(target))

    def _quoted_annotation(self, target: ast.expr, text: str) -> object:
        """None for text that is no expression, or is one unknown name: Python ignores it too."""
        try:
            written = ast.parse(text.strip(), mode="eval").body
        except SyntaxError:
            return None
        try:
            return self._understudy()._annotation(target, written)
        except ProgramError:
            if isinstance(written, ast.Name):
                return None
            raise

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
                    self._assign(one, v.from_python(item))
            case _:
                raise unsupported(target)

    def _store(self, target: ast.Subscript, array: Any, index: Any, value: Any) -> None:
        if isinstance(array, v.Vector):
            raise ProgramError(
                f"`{ast.unparse(target)}` is part of a vector, which cannot be changed; "
                "use fr.local, or pass a tuple to fr.store"
            )
        place = self._body.element(array, index)
        self._body.add(ir.Store, *place, v.stored(value, array.decl.element))

    def _return(self, value: Any) -> None:
        if self._callers:
            self._returns.add(value, nested=bool(self._depth), in_loop=bool(self._loops))
        elif value is not None:
            raise ProgramError("a kernel returns nothing; store results in an fr.Out array")
        else:
            self._body.add(ir.Return)

    # Branches

    def _if(self, statement: ast.If) -> bool:
        condition = self._evaluate.condition(statement.test)
        then, otherwise = statement.body, statement.orelse
        if not isinstance(condition, bool):
            self._variables.enter(statement)
            blocks, ends = zip(self._nested(then), self._nested(otherwise), strict=True)
            self._body.add(ir.If, condition.expr, *blocks)
            return all(ends)
        taken, untaken = (then, otherwise) if condition else (otherwise, then)
        assigned = None
        if self._evaluate.is_incidental(statement.test):
            self._untaken += 1
            values = self._rehearse(untaken)
            names = self._source.scopes.assigned[statement]
            assigned = {name: values[name] for name in names if _is_64_bits(values.get(name))}
        with self._variables.dissolved(assigned):
            return self._statements(taken)

    # A path that a constant rules out is translated apart from the kernel, for its types alone.

    def _understudy(self, plan: Plan | None = None) -> Call:
        body = Body(self._body.index, plan or Plan(keeps_types=False))
        call = Call(body, self._source, self._callers, self._sites)
        for name, value in self._variables.visible().items():
            call._variables.assign(name, value)
        call._depth = 1
        return call

    def _rehearse(self, statements: list[ast.stmt]) -> dict[str, Any]:
        """Gives the variables as they would be afterwards."""
        if not statements:
            return {}
        plan = Plan(keeps_types=False)
        while True:
            call = self._understudy(plan)
            with suppress(ProgramError):
                call._statements(statements)
                break
            if not plan.revise():
                break
        self._returns.untaken += call._returns.values
        return call._variables.visible()

    def _rehearse_expression(self, expression: ast.expr) -> Any:
        with suppress(ProgramError):
            return self._understudy()._evaluate(expression)

    # Loops

    def _for(self, loop: ast.For, name: str) -> bool:
        bounds = self._range(loop.iter)
        numbers, plan, key = list(map(v.known, bounds)), self._body.plan, (self._sites, loop)
        steps = range(*numbers)[: MAX_STEPS + 1] if all(isinstance(n, int) for n in numbers) else ()
        if not 0 < len(steps) <= MAX_STEPS or _jumps(loop.body):
            self._counted(loop, name, bounds)
            return False
        plan.open_loops.append(key)  # and left there by an error, for the plan to revise
        plan.lengths[key], ended = len(steps), False
        if key in plan.expanded:
            dtype = v.common_type(bounds)
            for number in steps:
                with self._variables.dissolved({}):
                    plan.steps.append(number)
                    self._variables.count(name, v.scalar(number, dtype))
                    ended = self._statements(loop.body)
                    plan.steps.pop()
                if ended:
                    break
        else:
            self._counted(loop, name, bounds, key)
        plan.open_loops.pop()
        return ended

    def _range(self, iterable: ast.expr) -> list[Any]:
        """Start, stop and step."""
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
        return bounds

    def _counted(self, loop: ast.For, name: str, bounds: list[Any], key: Hashable = None) -> None:
        """Emits a run-time loop. `key` names it in the plan, if it could be expanded instead."""
        step = bounds[2]
        descends = isinstance(step, int) and step < 0
        dtype = v.common_type([*bounds[:2], abs(step) if descends else step])
        if not is_integer(dtype):
            raise ProgramError(f"range takes 32- or 64-bit integers, not {dtype}; use int()")
        counter = self._body.name()
        if key:
            self._body.counted[counter] = frozenset({key})
        value: ir.Expr = ir.Var(counter)
        if descends and not is_signed(dtype):
            # An unsigned step cannot be negative, so the counter's complement counts up instead.
            v.require_fit(bounds[:2], dtype)
            bounds = [*(operators.apply(ir.Op.NOT, v.cast(x, dtype)) for x in bounds[:2]), -step]
            value = ir.Apply(ir.Op.NOT, (value,))
        v.require_fit(bounds, dtype)
        limits = [v.cast(bound, dtype).expr for bound in bounds]
        with self._loop(loop, ir.For, counter, *limits):
            self._variables.count(name, v.Scalar(value, dtype))
            self._statements(loop.body)

    def _while(self, loop: ast.While) -> bool:
        with self._loop(loop, ir.Loop):
            leave = operators.negate(self._evaluate.condition(loop.test))
            if leave is True:
                self._body.add(ir.Break)
            elif leave is not False:
                self._body.add(ir.If, leave.expr, (ir.Break(),))
            self._statements(loop.body)
        return leave is False and ast.Break not in _jumps(loop.body)

    @contextmanager
    def _loop(self, loop: ast.stmt, kind: type[ir.Stmt], *fields: Any) -> Iterator[None]:
        """Adds `kind(*fields, body)`, with the statements added meanwhile as its body."""
        body, returns = self._body, len(self._returns.values)
        self._variables.enter(loop)
        outer, body.new_shared = body.new_shared, []
        self._depth, self._loops = self._depth + 1, self._loops + 1
        with self._variables.block() as block:
            yield
        self._depth, self._loops = self._depth - 1, self._loops - 1
        if body.new_shared and _steps_overlap(block, body.new_shared):
            block.insert(0, ir.Barrier(location=body.location))
        body.new_shared = outer
        body.add(kind, *fields, tuple(block))
        if len(self._returns.values) > returns:
            self._returns.leave_loop()


def _converts_itself(name: str, expression: ast.expr) -> bool:
    """As `h = fr.u32(h >> 32)` does, which asks for the narrower type."""
    return isinstance(expression, ast.Call) and any(
        isinstance(node, ast.Name) and node.id == name for node in ast.walk(expression)
    )


def _is_64_bits(value: Any) -> bool:
    first = value.items[0] if isinstance(value, v.Vector) else value
    return isinstance(first, v.Scalar) and first.dtype.itemsize == 8


def _jumps(statements: list[ast.stmt]) -> set[type[ast.stmt]]:
    """Which of `break` and `continue` a loop's body has, outside any inner loop."""
    found: set[type[ast.stmt]] = set()
    for statement in statements:
        if isinstance(statement, ast.Break | ast.Continue):
            found.add(type(statement))
        elif isinstance(statement, ast.If):
            found |= _jumps(statement.body + statement.orelse)
    return found


def _steps_overlap(block: list[ir.Stmt], arrays: list[str]) -> bool:
    """Whether a step could overwrite a shared array while other threads read the last step's.

    Each call of `fr.shared` means a new array, but a loop's steps all get the same memory.
    """
    order = []  # True for a barrier that every step reaches, False for a use of one of the arrays
    for statement in block:
        if isinstance(statement, ir.Barrier):
            order.append(True)
        elif any(getattr(node, "buffer", None) in arrays for node in nodes([statement])):
            order.append(False)
    if not order or order[0] or (order[-1] and not own_jumps(block)):
        return False
    return any(isinstance(node, ir.Barrier) for node in nodes(block))
