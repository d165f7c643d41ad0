"""The program under construction: its declarations and its open blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType
from ferrule._lang.values import Array, Scalar, Vector, describe, scalar
from ferrule.errors import ProgramError
from ferrule.ir._layout import check_scratch

MAX_STATEMENTS = 1 << 20


class Body:
    def __init__(self, index: DType) -> None:
        self.index = index
        self.buffers: dict[str, ir.BufferDecl] = {}
        self.statements: list[ir.Stmt] = []  # of the innermost open block
        self.location: ir.Location | None = None
        self._names = itertools.count()
        self._count = 0

    def add(self, kind: type[ir.Stmt], *fields: Any) -> None:
        self._count += 1
        if self._count > MAX_STATEMENTS:
            raise ProgramError(
                f"the kernel passes {MAX_STATEMENTS} statements once helpers are inlined; split it"
            )
        self.statements.append(kind(*fields, location=self.location))

    @contextmanager
    def block(self) -> Iterator[list[ir.Stmt]]:
        outer, self.statements, location = self.statements, [], self.location
        yield self.statements
        self.statements, self.location = outer, location

    def name(self) -> str:
        """Variables are numbered, so that renaming one in Python costs no recompile."""
        return f"v{next(self._names)}"

    def let(self, value: Scalar) -> Scalar:
        name = self.name()
        self.add(ir.Let, name, value.expr)
        return Scalar(ir.Var(name), value.dtype)

    def hold(self, value: Any) -> Any:
        """Evaluates now, and once, what would otherwise be evaluated at each use."""
        match value:
            case Scalar(expr) if not isinstance(expr, ir.Const):
                return self.let(value)
            case Vector(items):
                return Vector(tuple(map(self.hold, items)))
            case tuple():
                return tuple(map(self.hold, value))
        return value

    def scratch(self, name: str, kind: ir.MemoryKind, element: DType, count: int) -> Array:
        numbered = (f"{name}#{n}" for n in itertools.count(len(self.buffers)))
        name = next(n for n in itertools.chain([name], numbered) if n not in self.buffers)
        self.buffers[name] = ir.BufferDecl(name, 0, ir.Access.READ_WRITE, kind, element, count)
        check_scratch([self.buffers[name]])  # here, so that the error quotes this line
        return Array(self.buffers[name], 1)

    def element(self, array: Any, index: Any) -> tuple[str, tuple[ir.Expr, ...]]:
        """The buffer and indices fields of a statement that accesses `array[index]`."""
        if not isinstance(array, Array):
            raise ProgramError(f"an array is needed here, not {describe(array)}")
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != array.rank:
            raise ProgramError(
                f"{array.decl.name!r} takes {array.rank} indices, not {len(indices)}; "
                f"declare its rank as in fr.In[{array.decl.element}, {len(indices)}]"
            )
        return array.decl.name, tuple(scalar(i, self.index).expr for i in indices)

    def load(self, array: Array, index: Any) -> Scalar:
        # Held at once, since a helper called later in the expression may store to the array.
        return self.let(Scalar(ir.Load(*self.element(array, index)), array.decl.element))
