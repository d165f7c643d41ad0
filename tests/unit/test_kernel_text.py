"""A kernel is translated from the text that Python imported, and from no other."""

import ast
import functools
import importlib
import linecache
import subprocess
import sys

import numpy as np
import pytest

import ferrule as fr
from ferrule._lang import text
from programs import Case, interpret, python_source

MODULE = """\
import ferrule as fr
from ferrule._lang import text

@fr.func
def offset():
    return 1

def make():
    @fr.func
    def factor():
        return 2

    @fr.kernel
    def scale(x: fr.InOut[fr.i32]):
        total = x[fr.global_id()] * factor() + offset()
        x[0] = total + 0.5  # truncated
    return scale
"""
WIDTH = 3


def result(kernel):
    case = Case(kernel.program, [np.array([10], np.int32)], (1, 1, 1), (1, 1, 1))
    return interpret(case).args[0][0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.5", "1.5"),
        ("* factor", "+ factor"),
        ("return 2", "return 3"),
        ("return 2", "return 2.0"),
        ("total =", "total: bool ="),
        ("    return scale", "        x[0] = 0\n    return scale"),
        ("import ferrule", "\n\n\nimport ferrule"),
    ],
)
def test_an_edit_is_refused_or_else_ignored(tmp_path, old, new):
    used, unused = (python_source.load(tmp_path / f"{name}.py", MODULE) for name in "ab")
    used.make()
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(MODULE.replace(old, new) + "# longer\n")
    assert result(used.make()) == 21
    with pytest.raises(
        fr.ProgramError, match=r"no longer has '\w+' at line \d+ as it was imported"
    ):
        unused.make()
    (tmp_path / "b.py").write_text(MODULE)
    assert result(unused.make()) == 21


@pytest.mark.parametrize(("old", "new"), [("return 1", "return 700"), ("truncated", "cut off")])
def test_an_edit_that_does_not_touch_unread_code_is_harmless(tmp_path, old, new):
    module = python_source.load(path := tmp_path / "a.py", MODULE)
    path.write_text(MODULE.replace(old, new))
    assert result(module.make()) == 21


def test_a_reload_takes_the_edit(tmp_path):
    python_source.load(tmp_path / "a.py", MODULE).make()
    edited = python_source.load(tmp_path / "a.py", MODULE.replace("return 2", "return 30"))
    assert result(edited.make()) == 301


def test_a_notebook_compiles_each_statement_alone(monkeypatch):
    name, namespace = "<ipython-input-4-0123456789ab>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(MODULE), None, MODULE.splitlines(True), name))
    for statement in ast.parse(MODULE).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    assert result(namespace["make"]()) == 21


def test_a_function_that_pytest_rewrote():
    @fr.kernel
    def double(x: fr.InOut[fr.i32]):
        assert x[0] > 0, "positive"
        x[0] *= 2

    assert result(double) == 20
    assert [s.message for s in double.program.entry if isinstance(s, fr.ir.Assert)] == ["positive"]


ASSERTING = """\
import ferrule as fr
from ferrule._lang import text

def make(limit):
    @fr.kernel
    def check(x: fr.In[fr.i32]):
        "A docstring, which -OO removes."
        i = fr.global_id()
        assert x[i] < limit, f"below {limit}"
    return check
"""


@pytest.mark.parametrize("flag", ["-O", "-OO"])
def test_an_assertion_stays_when_python_drops_its_own(tmp_path, flag):
    """Only the assertion uses `limit`, and it is the function's last line."""
    text = f"{ASSERTING}print(make(7).program.fingerprint().hex())"
    expected = python_source.load(path := tmp_path / "a.py", text).make(7).program
    assert expected.entry[-1].message == "below 7"
    ran = subprocess.run([sys.executable, flag, path], capture_output=True, text=True, check=True)
    assert ran.stdout.strip() == expected.fingerprint().hex()


def test_pytest_may_import_a_file_that_is_newer_than_ferrule(tmp_path, monkeypatch):
    """The file's age then cannot show that only pytest changed the code, so it is compared."""
    monkeypatch.syspath_prepend(tmp_path)

    def imported(name):
        (tmp_path / f"{name}.py").write_text(ASSERTING)
        module = importlib.import_module(name)
        del sys.modules[name]
        assert "@pytest_ar" in vars(module)
        return module

    assert imported("test_new").make(7).program.entry[-1].message == "below 7"
    importlib.invalidate_caches()
    edited = imported("test_edited")
    (tmp_path / "test_edited.py").write_text(ASSERTING.replace("< limit", "> limit"))
    with pytest.raises(fr.ProgramError, match="as it was imported"):
        edited.make(7)


def test_a_decorator_is_translated_as_it_runs():
    def plus(helper):
        inner = fr.func(helper)

        @functools.wraps(helper)
        def wrapper(value, extra=5):
            return inner(value) + extra

        return wrapper

    @fr.func
    @plus
    def double(value, extra=0):
        return 2 * value

    @fr.kernel
    def apply(x: fr.InOut[fr.i32]):
        x[0] = double(x[0])

    assert result(apply) == 25


def test_an_unassigned_variable_of_the_factory_is_not_the_global():
    def put(x: fr.InOut[fr.i32]):
        x[0] = WIDTH

    with pytest.raises(fr.ProgramError, match="'WIDTH' is not defined"):
        fr.kernel(put)
    WIDTH = 4


@pytest.mark.parametrize(
    ("future", "annotation"), [("", "'T'"), ("from __future__ import annotations", "T")]
)
def test_a_locals_annotation_may_name_a_variable_of_the_factory(tmp_path, future, annotation):
    source = f"""{future}
import ferrule as fr
from ferrule._lang import text
T = fr.i32
def make(T):
    @fr.kernel
    def narrow(x: fr.InOut[fr.i32]):
        byte: {annotation} = x[0] * 30
        x[0] = byte
    return narrow
"""
    assert result(python_source.load(tmp_path / "a.py", source).make(fr.u8)) == 300 % 256


def test_threads_that_parse_a_helper_at_once_get_one_tree(monkeypatch):
    @fr.func
    def helper(x):
        return x

    source, trees = helper._source, []

    def overtaken(tree):
        """Another thread parses the same text, while this one is between its test and its store."""
        monkeypatch.undo()
        trees.append(source._text.parsed(source.function)[0])
        return text.Scopes(tree)

    monkeypatch.setattr(text, "Scopes", overtaken)
    assert source.tree is trees[0]
