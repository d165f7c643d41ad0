"""Seeded kernels as Python text. CPython runs the same text to give the expected result."""

import ast
import enum
import importlib.util
import math
import random
from types import SimpleNamespace

import numpy as np

from programs import python_statements
from programs.python_expressions import GLOBALS
from programs.python_statements import Function, indented

THREADS = 4
_IMPORTS = "import enum\nimport ferrule as fr\nfrom ferrule import global_id as position\n"
_NOTES = """\
@fr.func
def note(log, value):
    log[position()] = (log[position()] * 31 + value) % 1000000007

@fr.func
def noted(log, value):
    note(log, value)
    return value
"""
_ARRAYS = {"i32": np.int32, "u32": np.uint32, "i64": np.int64, "u64": np.uint64, "f32": np.float32}


def load(path, source):
    """Imports `source` from a file, where the front end can read it."""
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def module(seed, length=6):
    """The text of a module whose `make()` returns a kernel that takes `arguments(seed)`."""
    rng, helpers, lines = random.Random(seed), [], []
    for number in range(rng.randint(1, (length + 1) // 2)):
        helper, written = python_statements.helper(rng, f"helper{number}", helpers[:1])
        helpers.append(helper)
        lines += [*written, ""]
    function = Function(rng, helpers, {f"my_{kind}": kind for kind in _ARRAYS})
    function.values.variables |= {"count": "i32", "scale": "f32"}
    function.fixed |= {"count", "scale"}
    # Copy the closed-over values to locals: a test of a closed-over value is typed as a template's.
    body = ["count, scale = given_count, given_scale"]
    body += [f"my_{kind} = {kind}s[position()]" for kind in _ARRAYS]
    body += [*function.block(length), *function.show_all()]
    parameters = ", ".join(f"{kind}s: fr.In[fr.{kind}]" for kind in _ARRAYS)
    kernel = ["@fr.kernel", f"def main({parameters}, log: fr.InOut[fr.i64]):", *indented(body)]
    lines += [f"def make(given_count={rng.randint(-2, 9)}, given_scale={rng.randint(-8, 8) / 4}):"]
    lines += indented([*kernel, "return main"])
    future = "from __future__ import annotations\n" * (seed % 3 == 0)
    return f"{future}{_IMPORTS}{GLOBALS}\n{_NOTES}\n" + "".join(f"{line}\n" for line in lines)


def arguments(seed):
    rng = np.random.default_rng(seed)
    return [
        rng.integers(-100_000, 100_000, THREADS, np.int32),
        rng.integers(0, 2**32, THREADS, np.uint32),
        rng.integers(-(2**41), 2**41, THREADS, np.int64),
        rng.integers(0, 2**64, THREADS, np.uint64),
        (rng.integers(-4096, 4096, THREADS) / 4).astype(np.float32),
        np.zeros(THREADS, np.int64),
    ]


def in_cpython(source, args):
    """The last array after each thread has run `source` as ordinary Python, on plain numbers."""
    thread, arrays = 0, [array.tolist() for array in args]
    names = {"fr": _PLAIN, "enum": enum, "position": lambda axis=0: 0 if axis else thread}
    tree = _Conversions().visit(ast.parse(source))
    exec(compile(ast.fix_missing_locations(tree), "<plain>", "exec"), names)
    main = names["make"]()
    for thread in range(THREADS):  # noqa: B007
        main(*arrays)
    return arrays[-1]


def _exactly(dtype):
    """A cast for plain Python numbers. It asserts that the value needs no wrapping or rounding."""

    def cast(value):
        number = (float if np.dtype(dtype).kind == "f" else int)(value)
        assert dtype(number).item() == number
        return number

    return cast


_PLAIN = SimpleNamespace(
    **{name: _exactly(dtype) for name, dtype in _ARRAYS.items()},
    u8=_exactly(np.uint8),
    i16=_exactly(np.int16),
    f16=_exactly(np.float16),
    bool_=bool,
    kernel=lambda function: function,
    func=lambda function: function,
    local=lambda dtype, n: [None] * n,
    floor=lambda x: float(math.floor(x)),
)


class _Conversions(ast.NodeTransformer):
    """Drops the imports, and turns each annotation into the cast that it means in a kernel."""

    def visit_Import(self, node):
        return None

    visit_ImportFrom = visit_Import

    def visit_AnnAssign(self, node):
        return ast.Assign([node.target], self.converted(node.value, node.annotation))

    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        for parameter in node.args.args:
            annotation, parameter.annotation = parameter.annotation, None
            if annotation and node.name != "main":
                value = self.converted(ast.Name(parameter.arg, ast.Load()), annotation)
                node.body.insert(0, ast.Assign([ast.Name(parameter.arg, ast.Store())], value))
        return node

    def converted(self, value, annotation):
        if isinstance(annotation, ast.Constant):
            annotation = ast.parse(annotation.value, mode="eval").body
        return ast.Call(annotation, [value], [])
