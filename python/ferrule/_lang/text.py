"""Finds and parses a function's source, and checks that it matches the code that Python runs.

Python keeps a function's bytecode but not its source, and the file may have been edited since the
import. Translating the edited text would silently give another kernel. So the text is compiled
again, and the result is compared with the function's code object.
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
_PYTEST_REWRITER = "_pytest.assertion.rewrite"


class Text:
    """The lines of a function's file, and the function's syntax tree, parsed at first use."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self._file, self._first = code.co_filename, code.co_firstlineno
        self._lines = _lines_of_file(function)
        self._last = max(line or 0 for _, _, line in code.co_lines())
        self._postpones = bool(code.co_flags & _POSTPONED) or sys.version_info >= (3, 14)
        # Threads that race to parse may each add a result. All use the first, since a `Scopes`
        # knows only the nodes of its own tree.
        self._parsed: list[tuple[ast.FunctionDef, Scopes]] = []

    def postponed_annotations(self) -> list[str]:
        """The text of each quoted or postponed annotation in the function, by a rough search.

        This runs at the `def`, before the function is parsed. Extra matches do no harm, since the
        caller only collects the names in them.
        """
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
                self._lines = _lines_of_file(function)  # the edit may have been undone since
                tree = self._tree(function)
            self._parsed.append((tree, Scopes(tree)))
        return self._parsed[0]

    def _tree(self, function: FunctionType) -> ast.FunctionDef:
        """Parses the function. Raises `ProgramError` if the text is missing or has changed."""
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
            if (
                any(_is_same(code, x) for x in recompiled)
                or _is_only_rewritten(function)
                or any(_is_same(code, x) for x in _recompiled_by_pytest(function, self._lines))
            ):
                return tree
        raise ProgramError(
            f"{self._file} no longer has {function.__name__!r} at line {self._first} as it was "
            "imported; reload the module, and do not define kernels through exec"
        )

    def _first_statement(self) -> ast.stmt | None:
        """Parses only the statement at the function's first line. None if there is none.

        The statement ends before a line that is indented no deeper than its first. Such a line may
        also be inside a string or brackets, so each is tried until the text before it parses.
        """
        lines, start = self._lines, self._first - 1
        indent = len(lines[start]) - len(lines[start].lstrip())
        for end in range(min(self._last, len(lines)), len(lines) + 1):
            code = lines[end].lstrip() if end < len(lines) else None
            if code is None or (code[:1] not in "#" and len(lines[end]) - len(code) <= indent):
                # Blank lines keep the line numbers. An indented `def` goes under `if True:`, since
                # dedenting it would change its multi-line strings.
                with suppress(SyntaxError, ValueError, IndexError):
                    above = "\n" * (start - 1) + "if True:\n" if indent else "\n" * start
                    tree = ast.parse(above + "".join(lines[start:end]), self._file).body[0]
                    return tree.body[0] if isinstance(tree, ast.If) else tree
        return None


_texts: dict[int, Text] = {}  # by `id` of the code object, which a factory's closures share


def text_of(function: FunctionType) -> Text:
    """The text as it was when the function's code was first seen, before any later edit."""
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
    """Applies Python's name mangling to `tree`: inside a class, `__x` means `_Class__x`."""
    scopes = re.sub(r"[^.]+\.<locals>\.", "", qualified_name).split(".")[:-1]
    for node in ast.walk(tree) if scopes and scopes[-1].lstrip("_") else ():
        if field := _NAME_FIELDS.get(type(node)):
            name = getattr(node, field)
            if name.startswith("__") and not name.endswith("__"):
                setattr(node, field, f"_{scopes[-1].lstrip('_')}{name}")


def _recompiled(
    function: FunctionType, tree: ast.FunctionDef, lines: list[str]
) -> Iterator[CodeType]:
    """Yields code objects compiled from the text, of which one should match the function's.

    Bytecode depends on context: `name.f()` compiles differently if the file imports `name`, and a
    notebook compiles each statement with no imports in sight. So this compiles the function alone
    with its modules imported, then with none, and last the whole file, which is the slowest.
    """
    code = function.__code__
    outer = function.__globals__
    used = filter(str.isidentifier, code.co_names + code.co_freevars)
    imported = [name for name in used if isinstance(outer.get(name), ModuleType)]
    for names in imported, []:
        # An enclosing function supplies the closed-over variables, as its parameters.
        imports = "".join(f"import {name}\n" for name in names)
        module = ast.parse(f"{imports}def enclosing({', '.join(code.co_freevars)}): pass")
        enclosing = module.body[-1]
        assert isinstance(enclosing, ast.FunctionDef)
        enclosing.body = [tree]
        if code.co_name not in code.co_freevars:  # so a use of its own name stays a global
            enclosing.body.insert(0, ast.copy_location(ast.Global([code.co_name]), tree))
        yield from _compiled(module, code)
    whole = _compiled("".join(lines), code)
    yield from (x for x in whole if x.co_firstlineno == code.co_firstlineno)


def _recompiled_by_pytest(function: FunctionType, lines: list[str]) -> list[CodeType]:
    """The code at the function's line once pytest has rewritten the file's `assert` statements.

    It is empty unless pytest imported the function's module.
    """
    code, loader = function.__code__, function.__globals__.get("__loader__")
    if loader is None or type(loader).__module__ != _PYTEST_REWRITER:
        return []
    try:
        module = ast.parse(text := "".join(lines))
        rewrite = sys.modules[_PYTEST_REWRITER].rewrite_asserts
        rewrite(module, text.encode(), code.co_filename, loader.config)
    except Exception:  # the text may have been edited, and the rewriter is private to pytest
        return []
    return [x for x in _compiled(module, code) if x.co_firstlineno == code.co_firstlineno]


def _compiled(module: ast.Module | str, like: CodeType) -> Iterator[CodeType]:
    """Every code object in `module`, at any depth; none if it does not compile."""
    flags = like.co_flags & _POSTPONED | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    stack = []
    with suppress(SyntaxError, ValueError, RecursionError):
        stack.append(compile(module, like.co_filename, "exec", flags, dont_inherit=True))
    while stack:
        yield (found := stack.pop())
        stack += (x for x in found.co_consts if isinstance(x, CodeType))


def _is_same(running: CodeType, other: CodeType) -> bool:
    """Whether two code objects are equal, apart from their flags and line numbers."""
    if other.co_name != running.co_name:
        return False
    placed = other.replace(
        co_flags=running.co_flags,
        co_firstlineno=running.co_firstlineno,
        co_linetable=running.co_linetable,
    )
    # Compare columns too. A local's annotation compiles to no bytecode, so an edit to it shows
    # only as a shift in the columns of the assigned value.
    return placed == running and (
        other.co_linetable == running.co_linetable
        or all(
            a[2:] == b[2:] or a[2] is None
            for a, b in zip(running.co_positions(), other.co_positions(), strict=False)
        )
    )


def _is_only_rewritten(function: FunctionType) -> bool:
    """Whether a mismatch can be blamed on an import hook, such as pytest's, and not on an edit.

    That is so if the module has a custom loader, and its file is older than ferrule's import.
    """
    loader = function.__globals__.get("__loader__")
    try:
        unchanged = os.path.getmtime(function.__code__.co_filename) < _IMPORTED_AT
    except OSError:
        return False
    return unchanged and loader is not None and type(loader) is not SourceFileLoader
