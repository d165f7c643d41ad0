"""Compile time grows about linearly with a kernel's length."""

import os
from unittest import mock

import pytest

from ferrule._compile.compiler import Compiler
from ferrule.ir._uniformity import _Analysis
from programs import python_source
from programs.targets import compiler_or_skip

pytestmark = pytest.mark.slow

HEAD = """\
import ferrule as fr
@fr.kernel
def k(x: fr.In[fr.f32], out: fr.Out[fr.f32], n: fr.i32):
    i = fr.global_id()
    a = b = x[i]
"""
TEN_STATEMENTS = """\
    a = a * 0.5 + x[i + {k}]
    b += fr.tanh(a) * {k}.5
    if a > {k}:
        b -= a
    else:
        a = max(a, b)
    for j in range(n):
        b += a
    a = a * b - {k}
    out[i] = a + b
"""


def processor_seconds():
    """Of this process and the compilers that it has run. Other work on the machine adds little."""
    return sum(os.times()[:4])


@pytest.mark.parametrize(
    ("backend", "target"), [("cpu", "native"), ("cuda", "sm_90"), ("metal", "")]
)
def test_ten_times_the_statements(tmp_path, monkeypatch, backend, target):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    compiler, seconds = compiler_or_skip(backend, target), []
    for statements in 1000, 10_000:
        body = "".join(TEN_STATEMENTS.format(k=k) for k in range(statements // 10))
        started = processor_seconds()
        compiler.build(python_source.load(tmp_path / f"m{statements}.py", HEAD + body).k.program)
        seconds.append(processor_seconds() - started)
    print(seconds)
    assert seconds[1] < 25 * seconds[0]  # it would be 100 times if it were quadratic


def delay_line(folder, stages):
    lines = [f"v{j} = 0" for j in range(stages)] + ["for _ in range(n):"]
    lines += [f"    v{j} = v{j + 1}" for j in range(stages - 1)]
    lines += [f"    v{stages - 1} = fr.i32(a)", "out[i] = v0"]
    text = HEAD + "".join(f"    {line}\n" for line in lines)
    return python_source.load(folder / f"delay{stages}.py", text).k.program


def test_four_times_the_loop_carried_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    seconds = []
    for stages in 60, 240:
        started = processor_seconds()
        Compiler("cpu", "native").build(delay_line(tmp_path, stages))
        seconds.append(processor_seconds() - started)
    assert seconds[1] < 8 * seconds[0]


def test_the_uniformity_of_a_delay_line_takes_a_few_passes(tmp_path):
    with mock.patch.object(_Analysis, "_loop", autospec=True, side_effect=_Analysis._loop) as visit:
        delay_line(tmp_path, 300).validate()
    assert 0 < visit.call_count < 10
