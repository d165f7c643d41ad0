"""Which names a function assigns, where, and how long they must last."""

from __future__ import annotations

import ast
from collections.abc import Iterable


class Scopes:
    """Python's variables last for the function, and the IR's for a block.

    A variable stays in the block that first assigns it where that makes no difference, since a
    narrow scope is what lets a value in a divergent loop stay uniform or contiguous.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        arguments = function.args
        parameters = [a.arg for a in arguments.posonlyargs + arguments.args + arguments.kwonlyargs]
        self.assigned: dict[ast.stmt, list[str]] = {}  # anywhere inside each branch and loop
        self._unbound: set[str] = set()
        self._open: list[set[str]] = []
        self.locals = set(self._block(function.body, parameters))
        self.function_wide = self._unbound & self.locals  # read after the assigning block has ended

    def _block(self, body: list[ast.stmt], declared: Iterable[str] = ()) -> list[str]:
        """Gives the names that the block assigns."""
        assigned = list(declared)
        self._open.append(set(assigned))
        for statement in body:
            match statement:
                case ast.If(test, then, otherwise) | ast.While(test, then, otherwise):
                    self._read(test)
                    inside = self._block(then) + self._block(otherwise)
                case ast.For(target, iterable, inner):
                    self._read(iterable)
                    inside = self._block(inner, self._read(target))
                case _:
                    if isinstance(statement, ast.AugAssign):
                        self._use(getattr(statement.target, "id", ""))
                    assigned += (stored := self._read(statement))
                    self._open[-1].update(stored)
                    continue
            self.assigned[statement] = list(dict.fromkeys(inside))
            assigned += self.assigned[statement]
        self._open.pop()
        return assigned

    def _read(self, root: ast.AST) -> list[str]:
        """Notes the names that `root` reads, and gives those that it assigns."""
        stored = []
        for node in ast.walk(root):
            if isinstance(node, ast.Name):
                if isinstance(node.ctx, ast.Store):
                    stored.append(node.id)
                else:
                    self._use(node.id)
        return stored

    def _use(self, name: str) -> None:
        if not any(name in block for block in self._open):
            self._unbound.add(name)
