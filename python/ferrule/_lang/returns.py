"""Merges the `return` statements of an inlined helper into one result.

The IR has no calls and no `goto`. If a helper's only `return` is at its top level, the result is
simply that value. Otherwise the helper's body is wrapped in a loop that runs once, and each
`return` assigns the result's variables and breaks out:

    if x < 0:            result = 0
        return 0         loop:
    return x * 2             if x < 0: result = 0; break
                             result = x * 2; break

A `return` inside one of the helper's own loops also sets a flag, which is tested after that loop.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ferrule import ir
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule._lang.constants import FALSE, TRUE
from ferrule.errors import ProgramError


class Returns:
    def __init__(self, body: Body, function: str) -> None:
        self.values: list[Any] = []  # the value of each `return` that breaks out
        # Values returned in code that a constant test skips. They affect only the result's type.
        self.skipped: list[Any] = []
        self._body, self._function = body, function
        self._only: Any = None  # the value of the top-level `return`, if no other came before it
        self._names: list[str] = []  # an IR variable for each number in the result
        self._presence: dict[str, str] = {}  # by such a variable: its "is not None" flag, if any
        self._returned: str | None = None  # the flag that a `return` inside a loop sets

    def add(self, value: Any, *, nested: bool, in_loop: bool) -> None:
        """Translates `return value`. `nested` is True inside a run-time branch or loop."""
        body = self._body
        if not nested and not self.values:
            self._only = body.materialise(value)
            return
        leaves = _leaves(value)
        self._names += (body.name() for _ in leaves[len(self._names) :])
        for name, leaf in zip(self._names, leaves, strict=False):
            body.add(ir.Assign, name, v.scalar(v.elastic(v.element_of(leaf))).expr)
            if v.may_be_none(leaf):
                body.add(ir.Assign, self._presence.setdefault(name, body.name()), v.presence(leaf))
        self.values.append(value)
        if in_loop:
            self._returned = self._returned or body.name()
            body.add(ir.Assign, self._returned, TRUE)
        body.add(ir.Break)

    def leave_loop(self) -> None:
        """Call after a loop that contains a `return`, to break out of the next loop too."""
        if self._returned:
            self._body.add(ir.If, ir.Var(self._returned), (ir.Break(),))

    def may_widen(self) -> bool:
        """Whether a value in `skipped` could still change the result's type."""
        return v.may_widen((self._only, *self.values))

    def finish(self, statements: list[ir.Stmt], ended: bool) -> Any:
        """Adds the function's statements to the open block, and returns its result.

        `ended` is False if control can reach the end of the statements without a `return`.
        """
        body, result = self._body, self._only
        if self.values:
            if not ended and any(value is not None for value in self.values):
                raise ProgramError(f"{self._function} can end without returning a value")
            if self._returned:
                body.add(ir.Let, self._returned, FALSE)
            result = self._merge(self.values, iter(self._names))
            body.add(ir.Loop, (*statements, ir.Break()))
        else:
            body.statements += statements
        widened = functools.reduce(v.as_wide_as, self.skipped, result)
        body.plan.used_runtime_typing |= widened is not result
        return widened

    def _merge(self, values: list[Any], names: Iterator[str]) -> Any:
        """Declares the result's variables, with types that hold every one of `values`."""
        shapes = {(isinstance(x, v.Vector), len(_parts(x)), x is None) for x in values}
        if len(shapes) > 1:
            raise ProgramError(f"{self._function} must return the same kind of value each time")
        if _parts(values[0]):
            columns = zip(*map(_parts, values), strict=True)
            parts = tuple(self._merge(list(column), names) for column in columns)
            return v.Vector(parts) if isinstance(values[0], v.Vector) else parts
        if values[0] is None:
            return None
        name, dtype = next(names), v.unified_type([v.element_of(value) for value in values])
        if shape := v.shape_of(*values):
            v.require_elements(*values)
            self._body.add(ir.Let, name, ir.TileFill(shape, ir.Const(dtype, 0)))
            return v.Tile(v.Scalar(ir.Var(name), dtype), shape)
        self._body.add(ir.Let, name, ir.Const(dtype, 0))
        result = v.Scalar(ir.Var(name), dtype)
        if flag := self._presence.get(name):
            self._body.add(ir.Let, flag, TRUE)
            return replace(result, present=ir.Var(flag))
        return result


def _parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, v.Vector):
        return value.items
    return value if isinstance(value, tuple) else ()


def _leaves(value: Any) -> list[Any]:
    """The numbers in a value, through any nesting of tuples and vectors."""
    if parts := _parts(value):
        return [leaf for part in parts for leaf in _leaves(part)]
    return [] if value is None else [value]
