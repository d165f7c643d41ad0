"""Random Python that copies, swaps and reassigns tiles means what it means on NumPy arrays.

The front end renames such variables and fusion removes their copies, so both could read a value
that has since changed.
"""

import random
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import ferrule as fr
from programs import python_source, seeds
from programs.running import run

KERNEL = """\
import ferrule as fr

@fr.func
def either(s, t, n):
    if n & 1:
        return t, s
    return s + 1, t

@fr.kernel(workgroup_size=64)
def k(x: fr.In[fr.i32, 3], n: fr.i32, out: fr.InOut[fr.i32, 3]):
    a, b = fr.tile_load(x, (0, 0, 0), (16, 16)), fr.tile_load(x, (1, 0, 0), (16, 16))
    c, d, p, q, j = a.T, b, fr.row_sum(a), fr.row_max(b), 0
    table = fr.local(fr.i32, 2)
{body}
    for number in range(4):
        fr.tile_store(out, (number, 0, 0), (a, b, c + p, d + q)[number])
"""


def _store(array, at, tile):
    array[at[0]] = tile


ON_NUMPY = SimpleNamespace(
    func=lambda function: function,
    kernel=lambda workgroup_size: lambda function: function,
    In=fr.In,
    InOut=fr.InOut,
    i32=fr.i32,
    i8=lambda t: t.astype(np.int8).astype(np.int32),
    local=lambda dtype, count: [0] * count,
    tile_load=lambda array, at, shape: array[at[0]].copy(),
    tile_store=_store,
    dot=lambda a, b, sums=0: a @ b + sums,
    row_sum=lambda t: t.sum(1, np.int32, keepdims=True),
    row_max=lambda t: t.max(1, keepdims=True),
)
SIMPLE = [
    *["{0} = {1}", "{0}, {1} = {1}, {0}", "{0}, {1}, {2} = {1}, {2}, {0} + {1}"] * 2,
    *["{0} = {1}.T", "{0} = {0}.T", "{0}, {1} = {0}.T, {0}", "{0} = {0} * 3 + {1} - {p} + j"],
    *["{0} = fr.dot(fr.i8({1}), fr.i8({2}).T, {0})", "{0} = fr.dot(fr.i8({0}), fr.i8({1}), {2})"],
    *["{0}, {1} = fr.dot(fr.i8({2}), fr.i8({2}), {0}), {0}", "{0} = {1} ^ {p}.T"],
    *["{p}, {q} = {q}, {p} + fr.row_sum({0})", "{p} = fr.row_max({0} - {p})", "{p} = {q}"],
    *["{0}, {p} = {0} + {p}, {p} + 1", "{0}, {1} = either({1}, {0}, n + j)", "n = n + 1"],
    *["{0} = {1} if (n + j) & 2 else {2}.T", "{0} = fr.tile_load(out, (4, 0, 0), (16, 16))"],
    *["fr.tile_store(out, (4, 0, 0), {0})", "t = {0}\n{0} = {1} + 1\n{2} = {2} + t"],
    "t = {0}.T\n{0} = fr.tile_load(x, (n & 1, 0, 0), (16, 16))\n{1} = t + {0}",
]
COMPOUND = [
    "if (n + j) & 1:\n{0}",
    "if (n + j) & 2:\n{0}\nelse:\n{1}",
    "for j in range(n & 3):\n{0}",
    "for j in range(3):\n{0}\n    if (n + j) & 1: continue\n{1}",
    "for j in range(3):\n{0}\n    if (n + j) & 2: break\n{1}",
    "for j in range(2):\n    table[j] = n\n    n = table[j] + 1\n{0}",  # this one is unrolled
]


def block(rng, length, depth=0):
    lines = []
    for _ in range(length):
        if depth < 2 and rng.random() < 0.35:
            inner = (block(rng, rng.randint(1, 4), depth + 1) for _ in range(2))
            lines.append(rng.choice(COMPOUND).format(*inner))
        else:
            p, q = rng.sample("pq", 2)
            lines.append(rng.choice(SIMPLE).format(*rng.sample("abcd", 3), p=p, q=q))
    return textwrap.indent("\n".join(lines), "    ")


@pytest.mark.parametrize("seed", seeds(5))
def test_tile_variables_hold_what_arrays_would(seed, tmp_path):
    text = KERNEL.format(body=block(random.Random(seed), 7))
    kernel, names = python_source.load(tmp_path / "variables.py", text).k, {"fr": ON_NUMPY}
    exec(text.removeprefix("import ferrule as fr"), names)
    x = np.random.default_rng(seed).integers(-99, 99, (5, 16, 16), np.int32)
    with fr.Device("cpu") as dev:
        for n in range(4):
            names["k"](x, n, want := x.copy())
            np.testing.assert_array_equal(run(dev, kernel, x, n, x, groups=1), want, text)
