"""A function's text, and the proof that it is the text that Python is running.

A file can change under a running process, so the text is compiled again and compared with the
function's code.
"""

from __future__ import annotations
import __future__

import ast
import linecache
import os
import re
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType

from ferrule._lang.scopes import Scopes
from ferrule.errors import ProgramError
from ferrule.ir import Location

_NAME_FIELDS: dict[type, str] = {ast.Name: "id", ast.arg: "arg", ast.Attribute: "attr"}
_POSTPONED = __future__.annotations.compiler_flag
_IMPORTED_AT = time.time()


class Text:
    """The lines of a function's file, and the function's syntax once it is asked for."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self._file, self._first = code.co_filename, code.co_firstlineno
        self._lines = _lines_of_file(function)
        self._last = max(line or 0 for _, _, line in code.co_lines())
        self._postpones = bool(code.co_flags & _POSTPONED) or sys.version_info >= (3, 14)
        self._parsed: tuple[ast.FunctionDef, Scopes] | None = None

    def postponed_annotations(self) -> list[str]:
        """The text of locals' annotations that Python did not compile, found without parsing."""
        text = "".join(self._lines[self._first - 1 : self._last])
        found = re.findall(r"\w *:([^=:\n]+)=(?!=)", text)
        return [x for x in found if self._postpones or x.strip().startswith(("'", '"'))]

    def locate(self, node: ast.stmt | ast.expr | ast.arg) -> Location:
        return Location(self._file, node.lineno, self._lines[node.lineno - 1].strip())

    def parsed(self, function: FunctionType) -> tuple[ast.FunctionDef, Scopes]:
        if not self._parsed:
            tree = None
            with suppress(ProgramError):
                tree = self._tree(function)
            if tree is None:
                self._lines = _lines_of_file(function)  # the file may have been put back
                tree = self._tree(function)
            self._parsed = tree, Scopes(tree)
        return self._parsed

    def _tree(self, function: FunctionType) -> ast.FunctionDef:
        code = function.__code__
        if code.co_name == "<lambda>":
            raise ProgramError("a lambda cannot be a kernel or a helper; define it with `def`")
        if len(self._lines) < self._first:
            raise ProgramError(
                f"the source of {function.__name__!r} cannot be read; "
                "define it in a file or a notebook cell, not on standard input or through exec"
            )
        tree = self._first_statement()
        if isinstance(tree, ast.AsyncFunctionDef):
            raise ProgramError(f"{tree.name!r} must be a plain `def`\n  {self.locate(tree)}")
        if isinstance(tree, ast.FunctionDef) and tree.name == code.co_name:
            _mangle(tree, code.co_qualname)
            recompiled = _recompiled(function, tree, self._lines)
            if any(_is_same(code, x) for x in recompiled) or _is_only_rewritten(function):
                return tree
        raise ProgramError(
            f"{self._file} no longer has {function.__name__!r} at line {self._first} as it was "
            "imported; reload the module, and do not define kernels through exec"
        )

    def _first_statement(self) -> ast.stmt | None:
        """It ends at a line that is indented no deeper, unless that is in a string or brackets."""
        lines, start = self._lines, self._first - 1
        indent = len(lines[start]) - len(lines[start].lstrip())
        for end in range(min(self._last, len(lines)), len(lines) + 1):
            code = lines[end].lstrip() if end < len(lines) else None
            if code is None or (code[:1] not in "#" and len(lines[end]) - len(code) <= indent):
                # Dedenting would break a multi-line string, so an indented function gets a parent.
                with suppress(SyntaxError, ValueError, IndexError):
                    above = "\n" * (start - 1) + "if True:\n" if indent else "\n" * start
                    tree = ast.parse(above + "".join(lines[start:end]), self._file).body[0]
                    return tree.body[0] if isinstance(tree, ast.If) else tree
        return None


_texts: dict[int, Text] = {}  # by the identity of the code, which a factory's functions share


def text_of(function: FunctionType) -> Text:
    """The text as it was when this code was first seen, since the file may be edited later."""
    key = id(function.__code__)
    if not (text := _texts.get(key)):
        text = _texts[key] = Text(function)
        weakref.finalize(function.__code__, _texts.pop, key, None)
    return text


def _lines_of_file(function: FunctionType) -> list[str]:
    name = function.__code__.co_filename
    if name == "<string>" and sys.argv[:1] == ["-c"] and function.__module__ == "__main__":
        return f"{sys.orig_argv[-len(sys.argv)]}\n".splitlines(keepends=True)
    linecache.checkcache(name)
    return linecache.getlines(name, function.__globals__)


def _mangle(tree: ast.FunctionDef, qualified_name: str) -> None:
    """Inside a class, Python knows `__name` as `_Class__name`."""
    scopes = re.sub(r"[^.]+\.<locals>\.", "", qualified_name).split(".")[:-1]
    for node in ast.walk(tree) if scopes and scopes[-1].lstrip("_") else ():
        if field := _NAME_FIELDS.get(type(node)):
            name = getattr(node, field)
            if name.startswith("__") and not name.endswith("__"):
                setattr(node, field, f"_{scopes[-1].lstrip('_')}{name}")


def _recompiled(
    function: FunctionType, tree: ast.FunctionDef, lines: list[str]
) -> Iterator[CodeType]:
    """The text's code in each setting that it may have been compiled in, the cheapest first.

    Python compiles `name.f()` differently if the file imports `name`, and a notebook compiles each
    statement as if nothing were imported.
    """
    code = function.__code__
    outer = function.__globals__
    used = filter(str.isidentifier, code.co_names + code.co_freevars)
    imported = [name for name in used if isinstance(outer.get(name), ModuleType)]

    def compiled(module: ast.Module | str) -> Iterator[CodeType]:
        flags = code.co_flags & _POSTPONED | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        stack = []
        with suppress(SyntaxError, ValueError, RecursionError):
            stack.append(compile(module, code.co_filename, "exec", flags, dont_inherit=True))
        while stack:
            yield (found := stack.pop())
            stack += (x for x in found.co_consts if isinstance(x, CodeType))

    for names in imported, []:
        imports = "".join(f"import {name}\n" for name in names)
        module = ast.parse(f"{imports}def enclosing({', '.join(code.co_freevars)}): pass")
        enclosing = module.body[-1]
        assert isinstance(enclosing, ast.FunctionDef)
        enclosing.body = [tree]
        if code.co_name not in code.co_freevars:  # so a use of its own name stays a global
            enclosing.body.insert(0, ast.copy_location(ast.Global([code.co_name]), tree))
        yield from compiled(module)
    yield from (x for x in compiled("".join(lines)) if x.co_firstlineno == code.co_firstlineno)


def _is_same(running: CodeType, other: CodeType) -> bool:
    if other.co_name != running.co_name:
        return False
    placed = other.replace(
        co_flags=running.co_flags,
        co_firstlineno=running.co_firstlineno,
        co_linetable=running.co_linetable,
    )
    # A local's annotation leaves no trace in the code, except that it moves the value's columns.
    return placed == running and (
        other.co_linetable == running.co_linetable
        or all(
            a[2:] == b[2:] or a[2] is None
            for a, b in zip(running.co_positions(), other.co_positions(), strict=False)
        )
    )


def _is_only_rewritten(function: FunctionType) -> bool:
    """Whether an import hook, such as pytest's, made the code from a file that has not changed."""
    loader = function.__globals__.get("__loader__")
    try:
        unchanged = os.path.getmtime(function.__code__.co_filename) < _IMPORTED_AT
    except OSError:
        return False
    return unchanged and loader is not None and type(loader) is not SourceFileLoader
