"""The local variables of one function call, as IR variables or as names for known values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType, bool_
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule._lang.source import Scopes
from ferrule.errors import ProgramError


def _types(value: Any) -> list[DType]:
    items = value.items if isinstance(value, v.Vector) else [v.scalar(value)]
    return [item.dtype for item in items]


def _like(value: Any, items: list[v.Scalar]) -> v.Scalar | v.Vector:
    return v.Vector(tuple(items)) if isinstance(value, v.Vector) else items[0]


def _variable_type(dtype: DType) -> DType:
    """Arithmetic widens, so a variable that is updated must be wide enough for its result."""
    return dtype if dtype is bool_ else v.widened(dtype)


class Variables:
    def __init__(self, body: Body, scopes: Scopes) -> None:
        self.declarations: list[ir.Stmt] = []  # to stand before the function's statements
        self._body, self._scopes = body, scopes
        self._blocks: list[dict[str, Any]] = [{}]
        self._function_wide: dict[str, Any] = {}

    @contextmanager
    def block(self) -> Iterator[list[ir.Stmt]]:
        self._blocks.append({})
        with self._body.block() as statements:
            yield statements
        self._blocks.pop()

    @contextmanager
    def dissolved(self) -> Iterator[None]:
        """A Python block that makes no IR block: a constant branch, or an unrolled loop."""
        block, before = self._blocks[-1], set(self._blocks[-1])
        yield
        for name in block.keys() - before - self._scopes.function_wide:
            del block[name]

    def get(self, name: str, default: Any = None) -> Any:
        holders = (*reversed(self._blocks), self._function_wide)
        return next((holder[name] for holder in holders if name in holder), default)

    def is_fixed(self, name: str) -> bool:
        return name not in self._scopes.mutated and name not in self._scopes.function_wide

    def bind(self, name: str, value: Any) -> None:
        """Binds a parameter. A literal stays one unless the function assigns to it."""
        if self.is_fixed(name) or not v.is_numeric(value):
            self._blocks[0][name] = self._body.hold(value)
        else:
            self.assign(name, value)

    def assign(self, name: str, value: Any) -> None:
        outer = next((b[name] for b in self._blocks[:-1] if name in b), None)
        if outer is None:
            outer = self._function_wide.get(name)
        if outer is not None:
            self._update(name, outer, value)
        elif not v.is_numeric(value):
            if name in self._scopes.function_wide and len(self._blocks) > 1:
                raise ProgramError(
                    f"{name!r} is read after this block, and only numbers can be chosen at run "
                    f"time, not {v.describe(value)}; use it inside the block"
                )
            self._blocks[-1][name] = self._body.hold(value)
        elif name in self._scopes.function_wide:
            types = [_variable_type(dtype) for dtype in _types(value)]
            self._function_wide[name] = _like(value, [self.declare(t) for t in types])
            self._blocks[-1].pop(name, None)
            self._update(name, self._function_wide[name], value)
        elif name in self._scopes.mutated:
            self._blocks[-1][name] = v.elementwise(
                lambda x: self._body.let(v.cast(x, _variable_type(v.scalar(x).dtype))), value
            )
        else:
            self._blocks[-1][name] = self._body.hold(v.elementwise(v.scalar, value))

    def declare(self, dtype: DType) -> v.Scalar:
        """A zeroed variable that lasts for the whole function."""
        name = self._body.name()
        self.declarations.append(ir.Let(name, ir.Const(dtype, 0)))
        return v.Scalar(ir.Var(name), dtype)

    def _update(self, name: str, variable: Any, value: Any) -> None:
        if not isinstance(variable, v.Scalar | v.Vector):
            raise ProgramError(
                f"{name!r} is {v.describe(variable)}, which a branch or loop cannot change; "
                "use another name"
            )
        targets = variable.items if isinstance(variable, v.Vector) else (variable,)
        # Held first: the new elements of a vector may be computed from its old ones.
        items = self._body.hold(value).items if isinstance(value, v.Vector) else (value,)
        if len(items) != len(targets) or not all(
            v.fits(item, target.dtype) for item, target in zip(items, targets, strict=True)
        ):
            raise ProgramError(
                f"{name!r} holds {v.describe(variable)} and cannot take {v.describe(value)} in a "
                "branch or loop; cast the value, or give its first assignment the wider type "
                "(0.0 rather than 0, fr.i64(0), or a vector)"
            )
        for item, target in zip(items, targets, strict=True):
            assert isinstance(target.expr, ir.Var)
            self._body.add(ir.Assign, target.expr.name, v.cast(item, target.dtype).expr)
