"""The `return` statements of one inlined call, and the one result that they make.

A helper that returns early runs inside a loop of one step, which `return` breaks out of.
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
        self.values: list[Any] = []  # of each `return` that breaks out
        self.untaken: list[Any] = []  # of those on paths that an incidental constant ruled out
        self._body, self._function = body, function
        self._only: Any = None  # the value of a `return` that is sure to be the one
        self._names: list[str] = []  # a variable for each number in the result
        self._presence: dict[str, str] = {}  # and a flag for each of them that may be None
        self._returned: str | None = None  # a flag that carries a return through inner loops

    def add(self, value: Any, *, nested: bool, in_loop: bool) -> None:
        body = self._body
        if not nested and not self.values:
            self._only = body.hold(value)
            return
        leaves = _leaves(value)
        self._names += (body.name() for _ in leaves[len(self._names) :])
        for name, leaf in zip(self._names, leaves, strict=False):
            body.add(ir.Assign, name, v.scalar(v.elastic(leaf)).expr)
            if v.may_be_none(leaf):
                body.add(ir.Assign, self._presence.setdefault(name, body.name()), v.presence(leaf))
        self.values.append(value)
        if in_loop:
            self._returned = self._returned or body.name()
            body.add(ir.Assign, self._returned, TRUE)
        body.add(ir.Break)

    def leave_loop(self) -> None:
        """Follows a loop that holds a `return`."""
        if self._returned:
            self._body.add(ir.If, ir.Var(self._returned), (ir.Break(),))

    def may_widen(self) -> bool:
        return v.may_widen((self._only, *self.values))

    def finish(self, statements: list[ir.Stmt], ended: bool) -> Any:
        """Adds the helper's statements to the open block, and gives its result."""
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
        widened = functools.reduce(v.as_wide_as, self.untaken, result)
        body.plan.kept_a_type |= widened is not result
        return widened

    def _merge(self, values: list[Any], names: Iterator[str]) -> Any:
        """Declares the variables that the returns assigned, whose types are known at last."""
        shapes = {(isinstance(x, v.Vector), len(_parts(x)), x is None) for x in values}
        if len(shapes) > 1:
            raise ProgramError(f"{self._function} must return the same kind of value each time")
        if _parts(values[0]):
            columns = zip(*map(_parts, values), strict=True)
            parts = tuple(self._merge(list(column), names) for column in columns)
            return v.Vector(parts) if isinstance(values[0], v.Vector) else parts
        if values[0] is None:
            return None
        name, dtype = next(names), v.unified_type(values)
        self._body.add(ir.Let, name, ir.Const(dtype, 0))
        result = v.Scalar(ir.Var(name), dtype)
        if flag := self._presence.get(name):
            self._body.add(ir.Let, flag, TRUE)
            return replace(result, present=ir.Var(flag))
        return result


def _parts(value: Any) -> tuple[Any, ...]:
    return value.items if isinstance(value, v.Vector) else value if isinstance(value, tuple) else ()


def _leaves(value: Any) -> list[Any]:
    if parts := _parts(value):
        return [leaf for part in parts for leaf in _leaves(part)]
    return [] if value is None else [value]
