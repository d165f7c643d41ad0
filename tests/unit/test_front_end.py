"""From Python to the IR: what is accepted and where, and how the rest is refused."""

import linecache
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import ferrule as fr
from programs import Case, interpret, python_source


def results(kernel, *args, threads=1):
    case = Case(kernel.program, list(args), (threads, 1, 1), kernel.program.workgroup_size)
    return interpret(case).args[-1].tolist()


HEADER = """\
import math
import numpy as np
import ferrule as fr

TABLE = np.arange(4)

def plain(v):
    return v

@fr.func
def again(v):
    return again(v)

@fr.func
def maybe(v):
    if v > 0:
        return v

@fr.kernel
def k(x: fr.In[fr.f32], out: fr.Out[fr.f32], n: fr.i32, u: fr.u32):
    i = fr.global_id()
"""

# The line to blame ends in "# here", unless it is the only one.
REFUSED = {
    "print(x)": "the array 'x' cannot be printed whole; print its elements",
    "print('a' if i else 'b')": "text cannot be chosen at run time; use an `if`",
    "t = fr.shared((4, 4), fr.f32)": "a dtype such as fr.f32 is needed, not a Python tuple",
    "print(i, file=np)": "only to sys.stdout; drop file=",
    "print(i, end='')": "whole lines.*drop end=",
    "print(i, n, sep=n)": "sep must be a constant str, not a value of type i32",
    "print(i, colour=1)": "unexpected keyword argument 'colour'",
    "print('%d' % i)": "use one f-string",
    "print('i' + f'{i}')": "use one f-string",
    "print('{}'.format(i))": "cannot call format; .*use an f-string",
    "print('{} {}'.format(1))": "format: Replacement index 1",
    "print(str(i))": "cannot call str; .*use an f-string",
    "print(f'{x[i]:d}')": "cannot format f32 as 'd'.*such as .3f",
    "print(f'{i:c}')": "cannot format i32 as 'c'",
    "print(f'{i:1000}')": "limit of a width or a precision is 999",
    "print(f'{i:{n}}')": "specification must be constant",
    "print(f'{i!r:>4}')": "with no !r or !s",
    "print(f'{x.shape:4}')": "format each element",
    "print(f'{None:4}')": "None cannot be formatted as '4'",
    "print((f'{i}',))": "print it by itself",
    "v = fr.load(x, 0, 16)\nprint(v, v, v, v, i)  # here": "65 values, and the limit is 64",
    "m = None\nif n: m = 1\nprint(m, m, m, m, m)  # here": "may be None, and the limit is 4",
    "print(*x)": "unpacks a tuple or a vector, not the array 'x'",
    "out[i] = f'{i}'": "not text that has run-time values",
    "assert i > 0, f'{i} is small'": "message must be constant; .*print them",
    "assert i > 0, i": "message must be constant",
    "assert fr.load(x, i, 2)": "neither true nor false",
    "out[i] = plain(x[i])": "mark a helper with @fr.func",
    "out[i] = np.exp(x[i])": "use fr.exp",
    "out[i] = math.exp(x[i], 2)": "exp: too many positional arguments",
    "out[i] = math.floor()": "floor",
    "out[i] = fr.simd_prefix_sum(i, n)": "inclusive must be a constant",
    "if i < n: out[i] = fr.simd_prefix_sum(i)": "every thread of a SIMD group",
    "out[i] = [1, 2][i]": "not supported",
    "out[i] = sum(v for v in x)": "not supported",
    "out[i] = x[1:2]": "not supported",
    "out[i] = (m := 3)": "not supported",
    "out[i] = x[i] @ x[i]": "not supported",
    "import os": "not supported",
    "del i": "not supported",
    "with x: pass": "not supported",
    "def inner(): pass": "not supported",
    "yield i": "not supported",
    "for v in x: pass": r"range\(...\) only",
    "for j in range(0, n, 0): pass": "step is 0",
    "for j in range(x[0]): pass": "range takes 32- or 64-bit integers",
    "while n: pass  # here\nelse: pass": "loop's `else`",
    "return i": "returns nothing",
    "x[i] = 1.0": "'x' is read-only",
    "n[i] = 1": "an array is needed",
    "out[i] = n[0]": "cannot be indexed",
    "out[i] = x": "a number is needed here, not the array 'x'",
    "out[i] = 'text'": "not a Python str",
    "out[i] = x[i, 0]": "takes 1 indices, not 2",
    "out[i] = x[0.5]": "an index must be an integer",
    "out[i] = TABLE[i]": "pass it to the kernel as a tensor",
    "out[i] = missing": "'missing' is not defined",
    "out[i] = later  # here\nlater = 1": "used before it is assigned",
    "out[i] = n + u": "mix signed with unsigned",
    "out[i] = u + -1": "-1 does not fit u32",
    "out[i] = n + 2**31": "does not fit i32",
    "out[i] = 10**5000": "fits no type",
    "out[i] = 10**400": "does not fit f32",
    "out[i] = x[i] << 1": "shl takes",
    "out[i] = x.T": "no attribute 'T'",
    "out[i] = n in (1, 2)": "`in` is not supported",
    "out[i] = round(x[i])": "use operators and fr's functions",
    "if n:\n    a = x  # here\nelse:\n    a = out\nout[i] = a[0]": "only numbers can be chosen",
    "out[i] = 1 in 2": "not iterable",
    "out[i] = fr.bitcast(fr.i64, n)": "one size",
    "out[i] = fr.exp()": "missing a required argument",
    "out[i] = fr.global_id(3)": "must be 0, 1 or 2",
    "out[i] = fr.global_id(-1)": "must be 0, 1 or 2",
    "out[i] = fr.global_id(n)": "must be a constant",
    "out[i] = fr.f64(n)": "no attribute 'f64'",
    "a, b = 1, 2, 3": "does not unpack to 2",
    "total = n\nfor j in range(n):\n    total += x[j]  # here": "first assignment the wider type",
    "m = n\nif n:\n    m = u  # here": "holds a value of type i32 and cannot take",
    "v = None\nif n:\n    v = fr.load(x, i, 2)\nout[i] = v[0]  # here": "only numbers can",
    "if n:\n    v = None\nelse:\n    v = x  # here\nout[i] = v[0]": "cannot change",
    "m = 3\nout[i] = n is m  # here": "use == for numbers",
    "out[i] = fr.u64(n) if n else -1": "-1 does not fit u64",
    "out[i] = (1 << 99999) >> 99998": "fits no type",
    "m = 2**64 + 1\nif n:  # here\n    m = 0": "does not fit u64",
    "m: (fr.f32,)[1] = 0": "annotation of 'm' is unknown: tuple index",
    "m: 'fr.i46' = 0": "annotation of 'm' is unknown",
    "for j in range(2):\n    out[j] = missing  # here": "'missing' is not defined",
    "t = fr.local(fr.f32, 4)\nt[0, 1] = 0  # here": r"flat, so write t\[i \* width \+ j\]",
    "out[i] = fr.gamma(x[i])": "ferrule has no attribute 'gamma'; kernels have .*fr.floor",
    "out[i] = math.gamma(x[i])": "cannot call gamma; .*fr.floor",
    "k = 3\nout[i] = len(k)  # here": "object of type 'int' has no len",
    "t = fr.shared(fr.f32, n)": "must be a constant",
    "t = fr.shared(fr.f32, 0)": "at least 1",
    "t = fr.shared(fr.f32, (-2, -2))": "length is -2; it must be at least 1",
    "t = fr.shared(fr.f32, (2, n))": "must be a constant",
    "t = fr.shared(fr.f32, ())": "1 to 8 axes",
    "t = fr.local(fr.f32, (1,) * 9)": "rank 9; it must be 1 to 8",
    "t = fr.local(fr.f32, (64, 65))": "limit is 16384",
    "t = fr.local(fr.f32, (2, 2))\nt[0][1] = 0  # here": r"one bracket, as in t\[i, j\]",
    "t = fr.local(fr.f32, (2, 3))\nt[0, 1, 1] = 0  # here": r"its shape is \(2, 3\)",
    "t = fr.shared(fr.f32, 2**70)": "limit",
    "t = fr.local(fr.f32, 5000)": "limit is 16384",
    "t = fr.local('f64', 4)": "a dtype such as",
    "v = fr.load(x, i, 3)": "2, 4, 8 or 16",
    "v = fr.load(x, i, 2) + fr.load(x, i, 4)": "do not combine",
    "out[i] = fr.load(x, i, 2)[2]": "out of range",
    "fr.store(out, i, (1, 2, 3))": "2, 4, 8 or 16",
    "fr.atomic_max(out, i, 1.0)": "atomic max cannot work on global f32",
    "if i < n:\n    fr.barrier()  # here": "reached by every thread of the workgroup",
    "if i >= n:\n    return\nfr.barrier()  # here": "do not return before it",
    "for j in range(i):\n    fr.barrier()  # here": "reached by every thread",
    "while True:\n    fr.barrier()  # here\n    if x[i] > 0: break": "reached by every thread",
    "m = 0\nif i > 3: m = 1\nif m: fr.barrier()  # here": "reached by every thread",
    "if fr.local_id() < 32: fr.barrier()": "reached by every thread",
    "if fr.lane_id() < 16: out[i] = fr.simd_sum(x[i])": "every thread of a SIMD group",
    "out[i] = fr.simd_max(x[i]) if x[i] > 0 else 0.0": "every thread of a SIMD group",
}


@pytest.mark.parametrize("body", REFUSED)
def test_an_error_quotes_the_line(tmp_path, body):
    source = HEADER + textwrap.indent(body, "    ") + "\n"
    lines = source.splitlines()
    number = next((n for n, line in enumerate(lines, 1) if line.endswith("# here")), len(lines))
    with pytest.raises(fr.ProgramError, match=REFUSED[body]) as caught:
        python_source.load(path := tmp_path / "model.py", source)
    assert str(caught.value).endswith(
        f'File "{path}", line {number}\n    {lines[number - 1].strip()}'
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("again(i)", r"(?s)calls itself.*return again\(v\)"),
        ("maybe(i)", "without returning a value"),
    ],
)
def test_an_error_in_a_helper(tmp_path, body, message):
    with pytest.raises(fr.ProgramError, match=message):
        python_source.load(tmp_path / "model.py", f"{HEADER}    out[i] = {body}\n")


@pytest.mark.parametrize(
    "body",
    [
        "if n > 0: fr.barrier()",
        "if fr.group_id() >= n: return\nfr.barrier()",
        "if x[n] > 0: fr.barrier()",
        "for j in range(i): out[j] = 0\nfr.barrier()",
        "if fr.local_id() < 32: out[i] = fr.simd_sum(x[i])",
        "if i // 32 >= n: return\nout[i] = fr.simd_sum(x[i])",
        "while fr.simd_max(out[i]) > 0: out[i] -= 1",
    ],
)
def test_collectives_are_allowed_where_threads_provably_agree(tmp_path, body):
    module = python_source.load(tmp_path / "model.py", HEADER + textwrap.indent(body, "    "))
    assert module.k.program.to_wire()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("x", "needs a type"),
        ("x: list", "must be fr.In"),
        ("x: fr.In", "must be fr.In"),
        ("x: fr.In[float]", "not supported"),
        ("x: 'fr.In[Nothing]'", "annotation of 'x' is unknown"),
        ("x: fr.In[fr.f32, 0]", "rank 0"),
        ("x: fr.In[fr.f32, -1]", "rank -1"),
        ("x: fr.In[fr.f32, 'a']", "perhaps a rank"),
        ("x: fr.i32 = 1", "no defaults"),
        ("*x: fr.i32", "positional"),
        (", ".join(f"p{n}: fr.i32" for n in range(31)), "31 parameters, and the limit is 30"),
    ],
)
def test_bad_parameters(tmp_path, parameters, message):
    source = f"import ferrule as fr\n@fr.kernel\ndef k({parameters}):\n    pass\n"
    with pytest.raises(fr.ProgramError, match=message):
        python_source.load(tmp_path / "model.py", source)


def test_bad_options_and_misuse():
    def sums(x: fr.InOut[fr.f32]):
        x[0] = fr.simd_sum(x[0])

    for options, message in [
        ({"workgroup_size": 0}, "1 to 1024"),
        ({"workgroup_size": (32, 33)}, "1 to 1024"),
        ({"workgroup_size": (1, 1, 1, 1)}, "1 to 3 dimensions"),
        ({"workgroup_size": 48}, "multiple of 32"),
        ({"index": fr.u32}, "fr.i32 or fr.i64"),
    ]:
        with pytest.raises(fr.ProgramError, match=message):
            fr.kernel(**options)(sums)
    with pytest.raises(fr.ProgramError, match="lambda"):
        fr.kernel(lambda: None)
    with pytest.raises(fr.ProgramError, match="only inside"):
        sums([0])
    with pytest.raises(TypeError, match="dispatched, not called"):
        fr.kernel(sums)([0])
    with pytest.raises(TypeError, match="def"):
        fr.kernel(256)


def test_globals_are_read_when_the_kernel_is_defined():
    value = 1

    def put(out: fr.Out[fr.i32]):
        out[0] = value

    first = fr.kernel(put)
    value = 2
    assert [results(k, np.zeros(1, np.int32)) for k in (first, fr.kernel(put))] == [[1], [2]]


FACTORY = '''\
from __future__ import annotations
import ferrule as fr

class Layer:
    @staticmethod
    def make(T, Unused):
        @fr.kernel(
            workgroup_size=64,
        )
        def fill(
            scratch: fr.In[Unused], __value: T, out: "fr.Out[T]"
        ) -> None:
            """A docstring
that is not indented."""
            out[0] = __value * 2
        return fill

kernel = Layer.make(fr.u8, fr.f16)
'''


def assert_is_the_factory_kernel(kernel):
    assert [b.element for b in kernel.program.buffers] == [fr.f16, fr.u8, fr.u8]
    assert results(kernel, np.zeros(1, np.float16), np.uint8(130), np.zeros(1, np.uint8)) == [4]


def test_a_factory_with_postponed_annotations(tmp_path):
    assert_is_the_factory_kernel(python_source.load(tmp_path / "layer.py", FACTORY).kernel)


def test_a_notebook_cell(monkeypatch):
    name, namespace = "<ipython-input-3-0123456789ab>", {"__name__": "__main__"}
    entry = len(FACTORY), None, FACTORY.splitlines(keepends=True), name  # as IPython files a cell
    monkeypatch.setitem(linecache.cache, name, entry)
    exec(compile(FACTORY, name, "exec"), namespace)
    assert_is_the_factory_kernel(namespace["kernel"])


def test_a_command_line_script(tmp_path):
    command = [sys.executable, "-c", f"{FACTORY}print(kernel.program.fingerprint().hex())", "extra"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    module = python_source.load(tmp_path / "layer.py", FACTORY)
    assert printed.strip() == module.kernel.program.fingerprint().hex()


def test_errors_point_to_the_fix():
    def nested(m: fr.In[fr.f32, 2], out: fr.Out[fr.f32]):
        out[0] = m[0][1]

    with pytest.raises(fr.ProgramError, match=r"in one bracket, as in m\[i, j\]"):
        fr.kernel(nested)
    with pytest.raises(fr.ProgramError, match=r"reads no files.*dev\.tensor"):
        fr.load("model.safetensors")


def test_source_that_is_missing_is_refused():
    with pytest.raises(fr.ProgramError, match="cannot be read"):
        exec(FACTORY, {})


def test_long_expressions_and_deep_nesting(tmp_path):
    head = "import ferrule as fr\n@fr.kernel\ndef k(n: fr.i32, out: fr.Out[fr.i32]):\n"

    def chain(length):
        branches = "".join(f"    elif n == {j}: out[0] = {j}\n" for j in range(1, length))
        return python_source.load(
            tmp_path / f"c{length}.py", f"{head}    if n == 0: pass\n{branches}"
        )

    total = python_source.load(tmp_path / "sum.py", f"{head}    out[0] = {' + '.join(['n'] * 900)}")
    assert results(total.k, np.int32(2), np.zeros(1, np.int32)) == [1800]
    assert results(chain(200).k, np.int32(199), np.zeros(1, np.int32)) == [199]
    with pytest.raises(fr.ProgramError, match="more than 200 deep"):
        chain(202)
