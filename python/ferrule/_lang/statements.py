"""Translates the statements of a kernel, or of one call to a helper, which is inlined.

An `if` with a run-time test becomes an `ir.If`. An `if` with a constant test is folded, so that
only the taken side is emitted. There are two kinds of constant test.

- A test of a local number is constant only by chance, as when a helper is passed a literal, and
  must leave integers as wide as a run-time test would. So the other side gets a dry run: it is
  translated into a throwaway body, only to learn the types that it assigns and returns.
- Any other test, such as one of globals alone, selects a variant of a template. The other side is
  ignored.
"""

from __future__ import annotations

import ast
from contextlib import suppress
from typing import Any

from ferrule import ir
from ferrule._lang import calls, printing
from ferrule._lang import values as v
from ferrule._lang.annotations import scalar_type
from ferrule._lang.body import Body
from ferrule._lang.expressions import Expressions, unsupported
from ferrule._lang.loops import Loops
from ferrule._lang.plan import Plan
from ferrule._lang.returns import Returns
from ferrule._lang.source import Helper, Source
from ferrule._lang.variables import Variables
from ferrule.errors import ProgramError


class FunctionTranslator:
    """Translates one function's body, once: a kernel's, or a helper's for one call site."""

    def __init__(
        self,
        body: Body,
        source: Source,
        callers: tuple[Source, ...] = (),
        sites: tuple[ast.Call, ...] = (),
    ) -> None:
        """`callers` are the functions that this one is inlined into, from the kernel inwards, and
        `sites` has the call that each of them makes."""
        self._body, self._source, self._callers, self._sites = body, source, callers, sites
        self._variables = Variables(body, source.scopes, sites)
        self._evaluate = Expressions(
            body, source, self._variables, self._inline, self._dry_run_expression
        )
        self._returns = Returns(body, source.name)
        self._loops = Loops(
            body, sites, self._variables, self._evaluate, self._returns, self._statements
        )
        self._branch_depth = 0  # how many run-time branches are open
        self._folded_branches = 0  # how many constant tests of a local there have been

    def run(self, arguments: dict[str, Any]) -> Any:
        """Appends the function's statements to the open block, and returns its result."""
        with self._body.block() as statements:
            for name, value in arguments.items():
                self._variables.assign(name, value)
            ended = self._statements(self._source.tree.body)
        self._body.statements += self._variables.declarations
        return self._returns.finish(statements, ended)

    def _inline(
        self, site: ast.Call, helper: Helper, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        source, callers = self._body.snapshot.source(helper._source), (*self._callers, self._source)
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
        callee = FunctionTranslator(self._body, source, callers, (*self._sites, site))
        self._body.call_sites.append(self._source.locate(site))
        result = callee.run(arguments)
        self._body.call_sites.pop()  # an error leaves the site there, for its message
        return self._as_annotated(result, source.annotation("return"))

    def _as_annotated(self, value: Any, annotation: object) -> Any:
        """Converts `value` to the scalar type that `annotation` names, if it names one."""
        if annotation is int:  # as in Python, an `int` of any width keeps its value
            return calls.truncated(self._body, value)
        dtype = scalar_type(annotation)
        if dtype is None or value is None:
            return value
        return v.elementwise(lambda item: v.converted(item, dtype), value)

    def _statements(self, statements: list[ast.stmt]) -> bool:
        """Translates a block up to its first jump. True if control never reaches its end."""
        for number, statement in enumerate(statements, 1):
            self._body.location = self._source.locate(statement)
            folded_before = self._folded_branches
            if self._statement(statement):
                if self._folded_branches > folded_before and self._returns.may_widen():
                    # This statement ended the block, and a test of a local was folded in it. With a
                    # run-time test the later statements might be reached, so dry-run them: their
                    # `return`s may widen the helper's integer result to 64 bits.
                    self._dry_run(statements[number:])
                return True
        return False

    def _statement(self, statement: ast.stmt) -> bool:
        """True if control never reaches the next statement."""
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
                if len(targets) > 1 or isinstance(value, tuple):  # as in `a, b = b, a`
                    value = self._body.materialise(value)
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
                array = self._evaluate(owner)
                index = self._body.materialise(self._evaluate(position))
                old = self._evaluate.subscript(array, index)
                new = self._evaluate.operate(operator, old, self._evaluate(expression))
                self._store(target, array, index, new)
            case ast.AugAssign(target, operator, expression):
                operands = self._evaluate(target), self._evaluate(expression)
                self._assign(target, self._evaluate.operate(operator, *operands))
            case ast.Assert(test, message):
                self._assert(test, message)
            case ast.If():
                return self._if(statement)
            case ast.For(ast.Name(name), _, _, []):
                return self._loops.translate_for(statement, name)
            case ast.While(_, _, []):
                return self._loops.translate_while(statement)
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
        """Evaluates the annotation of a local variable."""
        if isinstance(written, ast.Constant) and isinstance(written.value, str):
            return self._quoted_annotation(target, written.value)
        names = {node.id for node in ast.walk(written) if isinstance(node, ast.Name)}
        if names & self._source.scopes.locals:  # such as `x.dtype`
            return self._evaluate(written)
        # Python never evaluates a local's annotation, so a closure may not hold what it names.
        return self._source.evaluate(ast.unparse(written), ast.unparse(target))

    def _quoted_annotation(self, target: ast.expr, text: str) -> object:
        """Text that is not an expression, or is one unknown name, is a remark, and gives None."""
        try:
            written = ast.parse(text.strip(), mode="eval").body
        except SyntaxError:
            return None
        try:
            return self._throwaway_copy()._annotation(target, written)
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
                items = value
                if isinstance(value, v.Vector):
                    items = self._body.materialise(value).items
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
        if isinstance(array, v.Tile):
            raise ProgramError(
                f"`{ast.unparse(target)}` is part of a tile, which cannot be changed; make a new "
                "tile, as in `new if fr.tile_index(t.shape, 0) == row else t`"
            )
        place = self._body.element(array, index)
        self._body.add(ir.Store, *place, v.stored(value, array.decl.element))

    def _assert(self, test: ast.expr, message: ast.expr | None) -> None:
        """In an unchecked kernel the test is not even evaluated, as under Python's -O."""
        if not self._body.options.checked or (holds := self._evaluate.condition(test)) is True:
            return
        with self._body.block():  # discarded, since only a constant may come of it
            text = printing.formatted(self._evaluate(message)) if message else ""
        if not isinstance(text, str):
            raise ProgramError(
                "an assertion's message must be constant; to see run-time values, print them "
                "first, as in `if not ok: print(x)`"
            )
        self._body.add(ir.Assert, v.scalar(holds).expr, text)

    def _return(self, value: Any) -> None:
        if self._callers:
            in_loop = self._loops.depth > 0
            self._returns.add(value, nested=in_loop or self._branch_depth > 0, in_loop=in_loop)
        elif value is not None:
            raise ProgramError("a kernel returns nothing; store results in an fr.Out array")
        else:
            self._body.add(ir.Return)

    # Branches

    def _if(self, statement: ast.If) -> bool:
        condition = self._evaluate.condition(statement.test)
        if isinstance(condition, bool):
            skipped = statement.orelse if condition else statement.body
            with self._variables.inlined_block(self._skipped_values(statement, skipped)):
                return self._statements(statement.body if condition else statement.orelse)
        self._variables.make_mutable(statement)
        then, then_jumps = self._side(statement.body)
        otherwise, otherwise_jumps = self._side(statement.orelse)
        self._body.add(ir.If, condition.expr, then, otherwise)
        return then_jumps and otherwise_jumps

    def _side(self, statements: list[ast.stmt]) -> tuple[tuple[ir.Stmt, ...], bool]:
        """One side of a run-time branch, and whether control never reaches its end."""
        self._branch_depth += 1
        with self._variables.block() as block:
            ended = self._statements(statements)
        self._branch_depth -= 1
        return tuple(block), ended

    def _skipped_values(self, statement: ast.If, skipped: list[ast.stmt]) -> dict[str, Any] | None:
        """The 64-bit values that the skipped side of a folded `if` would leave in its variables.

        None for a template's `if`, whose skipped side has no effect on types.
        """
        if not self._evaluate.tests_a_local(statement.test):
            return None
        self._folded_branches += 1
        values = self._dry_run(skipped)
        names = self._source.scopes.assigned[statement]
        return {name: values[name] for name in names if _is_64_bits(values.get(name))}

    # Dry runs

    def _throwaway_copy(self, plan: Plan | None = None) -> FunctionTranslator:
        """A translator that starts with this one's variables, and whose output is discarded."""
        body = Body(self._body.options, self._body.snapshot, plan or Plan(runtime_typing=False))
        copy = FunctionTranslator(body, self._source, self._callers, self._sites)
        for name, value in self._variables.visible().items():
            copy._variables.assign(name, value)
        copy._branch_depth = 1  # so that each `return` is recorded as one of several
        return copy

    def _dry_run(self, statements: list[ast.stmt]) -> dict[str, Any]:
        """The variables as `statements` would leave them. Also notes the values that they return.

        An error only ends the dry run, since code that is skipped need not be valid.
        """
        if not statements:
            return {}
        plan = Plan(runtime_typing=False)
        while True:
            copy = self._throwaway_copy(plan)
            try:
                copy._statements(statements)
                break
            except ProgramError:
                if not plan.revise():
                    break
        self._returns.skipped += copy._returns.values
        return copy._variables.visible()

    def _dry_run_expression(self, expression: ast.expr) -> Any:
        """The value that `expression` would have, or None if it is not valid."""
        with suppress(ProgramError):
            return self._throwaway_copy()._evaluate(expression)


def _converts_itself(name: str, expression: ast.expr) -> bool:
    """Whether `name = expression` is like `h = fr.u32(h >> 32)`: a call that uses `name`.

    Such an assignment is taken as a request for the result's type, even if that is narrower.
    """
    return isinstance(expression, ast.Call) and any(
        isinstance(node, ast.Name) and node.id == name for node in ast.walk(expression)
    )


def _is_64_bits(value: Any) -> bool:
    first = value.items[0] if isinstance(value, v.Vector) else value
    return isinstance(first, v.Scalar) and first.dtype.itemsize == 8
