"""Translates `for` and `while`.

A loop normally becomes an `ir.For` or an `ir.Loop`. A short `for` loop is instead expanded, with a
constant counter in each copy of its body, if the `Plan` has found that the body needs that.
Unrolling for speed is a later pass, in `unrolling`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType, is_integer, is_signed
from ferrule._lang import operators
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule._lang.expressions import Expressions
from ferrule._lang.returns import Returns
from ferrule._lang.unrolling import MAX_ITERATIONS, own_jumps
from ferrule._lang.variables import Variables
from ferrule.errors import ProgramError
from ferrule.ir._walk import nodes


class Loops:
    """The loops of one `FunctionTranslator`."""

    def __init__(
        self,
        body: Body,
        call: Hashable,
        variables: Variables,
        evaluate: Expressions,
        returns: Returns,
        statements: Callable[[list[ast.stmt]], bool],
    ) -> None:
        """`call` identifies this call of the function within the kernel. `statements` translates
        a block, and returns True if control never reaches the block's end."""
        self.depth = 0  # how many run-time loops are open
        self._body, self._call, self._variables = body, call, variables
        self._evaluate, self._returns, self._statements = evaluate, returns, statements

    def translate_for(self, loop: ast.For, name: str) -> bool:
        """`name` is the loop's variable. True if control never gets past the loop."""
        bounds = self._range(loop.iter)
        counters = _short_range(bounds)
        if not counters or _jumps(loop.body):
            self._runtime_for(loop, name, bounds)
            return False
        plan, key = self._body.plan, (self._call, loop)
        plan.trip_counts[key] = len(counters)
        # No `finally` pops this: after an error, `Plan.revise` reads which loops were open.
        plan.open_loops.append(key)
        if key in plan.expanded:
            ended = self._expand(loop, name, counters, v.common_type(bounds))
        else:
            self._runtime_for(loop, name, bounds, key)
            ended = False
        plan.open_loops.pop()
        return ended

    def translate_while(self, loop: ast.While) -> bool:
        """True if control never gets past the loop."""
        with self._runtime_loop(loop, ir.Loop):
            leave = operators.negate(self._evaluate.condition(loop.test))
            if leave is True:
                self._body.add(ir.Break)
            elif leave is not False:
                self._body.add(ir.If, leave.expr, (ir.Break(),))
            self._statements(loop.body)
        return leave is False and ast.Break not in _jumps(loop.body)

    def _range(self, iterable: ast.expr) -> list[Any]:
        """The start, stop and step of a call to `range`."""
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

    def _expand(self, loop: ast.For, name: str, counters: range, dtype: DType) -> bool:
        """Translates the body once for each counter value. True if one of the copies returns."""
        for counter in counters:
            with self._variables.inlined_block({}):
                self._body.plan.counters.append(counter)
                self._variables.assign_counter(name, v.scalar(counter, dtype))
                returned = self._statements(loop.body)
                self._body.plan.counters.pop()
            if returned:
                return True
        return False

    def _runtime_for(
        self, loop: ast.For, name: str, bounds: list[Any], key: Hashable = None
    ) -> None:
        """Adds an `ir.For`. For a short loop, `key` is the loop's key in the plan."""
        step = bounds[2]
        descends = isinstance(step, int) and step < 0
        dtype = v.common_type([*bounds[:2], abs(step) if descends else step])
        if not is_integer(dtype):
            raise ProgramError(f"range takes 32- or 64-bit integers, not {dtype}; use int()")
        counter = self._body.name()
        if key:
            self._body.counter_loops[counter] = frozenset({key})
        value: ir.Expr = ir.Var(counter)
        if descends and not is_signed(dtype):
            # An unsigned step cannot be negative, so the counter's complement counts up instead.
            v.require_fit(bounds[:2], dtype)
            bounds = [*(operators.apply(ir.Op.NOT, v.cast(x, dtype)) for x in bounds[:2]), -step]
            value = ir.Apply(ir.Op.NOT, (value,))
        v.require_fit(bounds, dtype)
        limits = [v.cast(bound, dtype).expr for bound in bounds]
        with self._runtime_loop(loop, ir.For, counter, *limits):
            self._variables.assign_counter(name, v.Scalar(value, dtype))
            self._statements(loop.body)

    @contextmanager
    def _runtime_loop(self, loop: ast.stmt, kind: type[ir.Stmt], *fields: Any) -> Iterator[None]:
        """Adds `kind(*fields, body)`. Its body is the statements added inside the `with`."""
        body, returns_before = self._body, len(self._returns.values)
        self._variables.make_mutable(loop)
        shared_outside, body.new_shared = body.new_shared, []
        self.depth += 1
        with self._variables.block() as block:
            yield
        self.depth -= 1
        if body.new_shared and _iterations_could_race(block, body.new_shared):
            block.insert(0, ir.Barrier(location=body.location))
        body.new_shared = shared_outside
        body.add(kind, *fields, tuple(block))
        if len(self._returns.values) > returns_before:
            self._returns.leave_loop()


def _short_range(bounds: list[Any]) -> range | None:
    """The counter's values, if the bounds are constant and give at most `MAX_ITERATIONS`."""
    numbers = [v.known(bound) for bound in bounds]
    if not all(isinstance(number, int) for number in numbers):
        return None
    counters = range(*numbers)
    return None if counters[MAX_ITERATIONS:] else counters  # `len` overflows on a huge range


def _jumps(statements: list[ast.stmt]) -> set[type[ast.stmt]]:
    """Which of `break` and `continue` a loop's body has, outside any inner loop."""
    found: set[type[ast.stmt]] = set()
    for statement in statements:
        if isinstance(statement, ast.Break | ast.Continue):
            found.add(type(statement))
        elif isinstance(statement, ast.If):
            found |= _jumps(statement.body + statement.orelse)
    return found


def _iterations_could_race(block: list[ir.Stmt], arrays: list[str]) -> bool:
    """Whether a loop's body, which declares these shared arrays, needs a barrier at its top.

    In Python's terms each call of `fr.shared` makes a new array, but all iterations get the same
    memory. So one thread could write it while another still reads the previous iteration's values.
    """
    events = []  # for the body's top-level statements, in order
    for statement in block:
        if isinstance(statement, ir.Barrier):
            events.append("barrier")
        elif any(getattr(node, "buffer", None) in arrays for node in nodes([statement])):
            events.append("access")
    if not events or events[0] == "barrier":
        return False
    if events[-1] == "barrier" and not own_jumps(block):  # a jump could skip that barrier
        return False
    # With no barrier at all, no thread can rely on what another wrote.
    return any(isinstance(node, ir.Barrier) for node in nodes(block))
