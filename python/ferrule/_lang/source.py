"""A Python function as the front end reads it: syntax, outer names and variable scopes."""

from __future__ import annotations

import ast
import builtins
import inspect
import linecache
import re
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from tokenize import TokenError
from types import FrameType, FunctionType
from typing import Any

from ferrule.errors import ProgramError
from ferrule.ir import Location

_NAME_FIELDS: dict[type, str] = {ast.Name: "id", ast.arg: "arg", ast.Attribute: "attr"}


class Source:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"a function defined with `def` is needed, not {function!r}")
        self.function = function
        self.name = function.__name__
        self._enclosing = _defining_locals(function)
        self._file = _lines_of_file(function)  # now, since it may be edited before it is parsed

    @cached_property
    def _text(self) -> tuple[list[str], int]:
        first = self.function.__code__.co_firstlineno
        if len(self._file) < first:
            raise ProgramError(
                f"the source of {self.name!r} cannot be read; "
                "define it in a file or a notebook cell, not on standard input or through exec"
            )
        return list(inspect.getblock(self._file[first - 1 :])), first

    @cached_property
    def tree(self) -> ast.FunctionDef:
        code = self.function.__code__
        if code.co_name == "<lambda>":
            raise ProgramError("a lambda cannot be a kernel or a helper; define it with `def`")
        try:
            # Dedenting would break on a multi-line string, so an indented function gets a parent.
            text = "".join(self._text[0])
            tree = ast.parse(("if True:\n" if text[0].isspace() else "\n") + text).body[0]
        except (SyntaxError, TokenError, IndexError):
            tree = ast.Pass()
        tree = tree.body[0] if isinstance(tree, ast.If) else tree
        if isinstance(tree, ast.AsyncFunctionDef):
            raise ProgramError(f"{self.name!r} must be a plain `def`\n  {self.locate(tree)}")
        if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
            raise ProgramError(
                f"{code.co_filename} no longer has {self.name!r} at line {code.co_firstlineno}; "
                "reload the module, and do not define kernels through exec"
            )
        _mangle(tree, code.co_qualname)
        return tree

    @cached_property
    def scopes(self) -> Scopes:
        return Scopes(self.tree)

    def locate(self, node: ast.stmt | ast.expr | ast.arg) -> Location:
        lines, first = self._text
        row = node.lineno - 2
        return Location(self.function.__code__.co_filename, first + row, lines[row].strip())

    def outer_names(self) -> Mapping[str, Any]:
        """Closed-over values, globals and builtins, as they are now."""
        closed = {}
        cells = self.function.__closure__ or ()
        for name, cell in zip(self.function.__code__.co_freevars, cells, strict=True):
            try:
                closed[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        return ChainMap(closed, self.function.__globals__, vars(builtins))

    def annotation(self, name: str) -> object:
        annotation = self.function.__annotations__.get(name)
        names = {**self.outer_names(), **self._enclosing} if isinstance(annotation, str) else {}
        while isinstance(annotation, str):  # twice, if quoted under `from __future__`
            try:
                annotation = eval(annotation, names)
            except (NameError, AttributeError) as error:
                raise ProgramError(f"the annotation of {name!r} is unknown: {error}") from None
        return annotation


def _mangle(tree: ast.FunctionDef, qualified_name: str) -> None:
    """Inside a class, Python knows `__name` as `_Class__name`."""
    scopes = re.sub(r"[^.]+\.<locals>\.", "", qualified_name).split(".")[:-1]
    for node in ast.walk(tree) if scopes and scopes[-1].lstrip("_") else ():
        if field := _NAME_FIELDS.get(type(node)):
            name = getattr(node, field)
            if name.startswith("__") and not name.endswith("__"):
                setattr(node, field, f"_{scopes[-1].lstrip('_')}{name}")


def _lines_of_file(function: FunctionType) -> list[str]:
    name = function.__code__.co_filename
    if name == "<string>" and sys.argv[:1] == ["-c"] and function.__module__ == "__main__":
        return f"{sys.orig_argv[-len(sys.argv)]}\n".splitlines(keepends=True)
    linecache.checkcache(name)
    return linecache.getlines(name, function.__globals__)


def _defining_locals(function: FunctionType) -> dict[str, Any]:
    """What postponed annotations name in the enclosing function, which no closure records."""
    texts = [text for text in function.__annotations__.values() if isinstance(text, str)]
    frame: FrameType | None = sys._getframe() if texts else None
    while frame and not any(code is function.__code__ for code in frame.f_code.co_consts):
        frame = frame.f_back
    visible = frame.f_locals if frame else {}
    return {name: visible[name] for name in visible if any(name in text for text in texts)}


class Scopes:
    """Python's variables last for the function, and the IR's for a block.

    A variable stays in the block that first assigns it where that makes no difference, since a
    narrow scope is what lets a value in a divergent loop stay uniform or contiguous.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        arguments = function.args
        parameters = {a.arg for a in arguments.posonlyargs + arguments.args + arguments.kwonlyargs}
        self.locals = parameters | set(_names(function.body, ast.Store))
        self.function_wide: set[str] = set()  # read after the assigning block has ended
        self.mutated: set[str] = set()  # assigned again in a block inside its own
        self._open: list[set[str]] = []
        self._block(function.body, parameters)

    def _block(self, body: list[ast.stmt], declared: Iterable[str] = ()) -> None:
        self._open.append(set())
        self._assign(declared)
        for statement in body:
            match statement:
                case ast.If(test, then, otherwise) | ast.While(test, then, otherwise):
                    self._read([test])
                    self._block(then)
                    self._block(otherwise)
                case ast.For(target, iterable, inner):
                    self._read([iterable])
                    self._block(inner, _names([target], ast.Store))
                case _:
                    self._read([statement])
                    if isinstance(statement, ast.AugAssign):
                        self._read([statement.target], ast.Store)
                    self._assign(_names([statement], ast.Store))
        self._open.pop()

    def _read(self, nodes: list[ast.AST], context: type[ast.expr_context] = ast.Load) -> None:
        for name in _names(nodes, context):
            if name in self.locals and not any(name in block for block in self._open):
                self.function_wide.add(name)

    def _assign(self, names: Iterable[str]) -> None:
        for name in names:
            if any(name in block for block in self._open[:-1]):
                self.mutated.add(name)
            else:
                self._open[-1].add(name)


def _names(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> list[str]:
    return [
        node.id
        for root in nodes
        for node in ast.walk(root)
        if isinstance(node, ast.Name) and isinstance(node.ctx, context)
    ]


class Helper:
    """A function that kernels may call. It is inlined at each call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Source(function)
        self.__name__, self.__doc__ = function.__name__, function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ProgramError(f"{self.__name__} is an @fr.func, and works only inside a kernel")
