"""Finds, from a function's syntax, where each local is assigned and how long it must last.

A Python variable lasts for the whole function, and an IR variable only for its block. A variable
that is only read inside the block that first assigns it is declared in that block. The rest are
function-wide. The narrow scope matters for speed: a variable declared outside a divergent branch or
loop, and assigned inside, counts as varying between threads.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable


class Scopes:
    """The scopes of one function's local variables.

    Attributes:
        locals: The parameters, and every name that the function assigns.
        assigned: For each `if`, `for` and `while`, the names assigned anywhere inside it.
        function_wide: The locals that are read where no enclosing block has yet assigned them.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        arguments = function.args
        parameters = [a.arg for a in arguments.posonlyargs + arguments.args + arguments.kwonlyargs]
        self.assigned: dict[ast.stmt, list[str]] = {}
        self._read_out_of_scope: set[str] = set()
        self._open: list[set[str]] = []  # the names assigned so far in each open block
        self.locals = set(self._block(function.body, parameters))
        self.function_wide = self._read_out_of_scope & self.locals

    def _block(self, body: list[ast.stmt], declared: Iterable[str] = ()) -> list[str]:
        """Scans a block that starts with `declared` assigned. Returns all that it assigns."""
        assigned = list(declared)
        self._open.append(set(assigned))
        for statement in body:
            match statement:
                case ast.If(test, then, otherwise) | ast.While(test, then, otherwise):
                    self._scan(test)
                    inside = self._block(then) + self._block(otherwise)
                case ast.For(target, iterable, inner):
                    self._scan(iterable)
                    inside = self._block(inner, self._scan(target))
                case _:
                    if isinstance(statement, ast.AugAssign):
                        self._use(getattr(statement.target, "id", ""))
                    stored = self._scan(statement)
                    assigned += stored
                    self._open[-1].update(stored)
                    continue
            self.assigned[statement] = list(dict.fromkeys(inside))
            assigned += self.assigned[statement]
        self._open.pop()
        return assigned

    def _scan(self, root: ast.AST) -> list[str]:
        """Notes the names that `root` reads, and returns the names that it assigns."""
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
            self._read_out_of_scope.add(name)
