"""Mistakes with tiles are refused with the user's line and a fix, and so is damaged IR."""

import dataclasses
import random
import textwrap

import pytest

import ferrule as fr
from ferrule import ir
from ferrule._compile.compiler import Compiler
from ferrule.ir._walk import nodes
from programs import python_source, seeds
from programs.tile_generator import generate_tiles
from programs.tile_methods import device_with

HEADER = """\
import ferrule as fr

@fr.func
def tile_or_none(t, maybe, n):
    if n:
        return t
    return maybe

@fr.kernel(workgroup_size=64)
def k(x: fr.In[fr.f32, 2], cube: fr.In[fr.i8, 3], flat: fr.In[fr.f32], out: fr.Out[fr.f32, 2],
      n: fr.i32):
    t = fr.tile_load(x, (0, 0), (16, 32))
    bytes_ = fr.tile_load(cube, (0, 0, 0), (16, 16))
    rows = fr.tile_index((16, 1), 0)
    i = fr.local_id()
"""
MAYBE = "m = None\nif n: m = 1.0\n"
VARYING = "must be the same in every thread.*use fr.tile_index"
DIVERGENT = "a tile operation must be reached by every thread.*move it out"
ONE_BY_ONE = "put it in an fr.shared array with fr.tile_store"

# The line to blame ends in "# here", unless it is the only one.
REFUSED = {
    # Shapes
    "fr.tile((16, 24), 0)": r"\(16, 24\), and each side must be 1 or a multiple of 16.*round",
    "fr.tile((272, 16), 0)": "up to 256",
    "fr.tile((0, 16), 0)": r"shape is \(0, 16\)",
    "fr.tile_index((-16, 16), 0)": r"shape is \(-16, 16\)",
    "fr.tile((16,), 0)": r"must be \(rows, columns\)",
    "fr.tile(16, 0)": r"must be \(rows, columns\), not a Python int",
    "fr.tile_load(x, (0, 0), (n, 16))": "side must be a constant integer, not a value of type i32",
    "fr.tile_index((16, 16), 2)": "axis is 2; it must be 0 for rows or 1 for columns",
    "t + bytes_": r"\(16, 32\) and \(16, 16\) do not broadcast",
    "fr.tile((16, 1), t)": r"\(16, 32\) does not broadcast to \(16, 1\); each of its sides",
    "if n:\n    t = t.T  # here": "do not broadcast",
    # Products and reductions
    "fr.dot(t, t)": "32 is not 16; write b.T",
    "fr.dot(t, fr.f32(bytes_))": "32 is not 16; load tiles whose inner sides agree",
    "fr.dot(t, fr.f16(t).T)": "one type .* not f32 and f16; cast them",
    "fr.dot(rows, rows.T)": "not i32 and i32",
    "fr.dot(bytes_, bytes_, 0.5)": "sums of a dot of i8 are i32, not f32; start them as",
    "fr.dot(t, t.T, t)": r"\(16, 32\) does not broadcast to \(16, 16\)",
    "fr.dot(x, t)": "dot takes a tile, not the array 'x'; make one with fr.tile_load",
    "t @ 2": "dot takes a tile, not a Python int",
    "2 @ t": "dot takes a tile, not a Python int",
    "fr.row_sum(n)": "takes a tile, not a value of type i32",
    # Memory
    "fr.tile_load(flat, 0, (1, 16))": r"'flat' is flat.*fr.In\[f32, 2\].*v\[None\]",
    "fr.tile_load(flat, (0, 0), (1, 16))": r"'flat' is flat.*v\[None\]",
    "s = fr.shared(fr.f32, 512)\nfr.tile_store(s, (0, 0), t)  # here": "'s' is flat.*a shape",
    "a = fr.local(fr.f32, (16, 16))\nfr.tile_store(a, (0, 0), t)  # here": "belongs to one thread",
    "fr.tile_load(cube, (0, 0), (16, 16))": "'cube' takes 3 indices, not 2; give `at`",
    "fr.tile_load(t, (0, 0), (16, 16))": "an array is needed here, not a tile",
    "fr.tile_load(x, (0.5, 0), (16, 16))": "an index must be an integer, not f32",
    "fr.tile_load(x, (fr.f32(rows), 0), (16, 16))": "an index must be an integer, not f32",
    "fr.tile_load(x, (rows, 0), (32, 16))": r"row numbers are a tile of \(16, 1\).*needs \(32, 1\)",
    "fr.tile_load(x, (0, rows.T), (16, 16))": "the column is a tile.*only the row",
    "fr.tile_load(cube, (rows, 0, 0), (16, 16))": "a leading index is a tile",
    "fr.tile_load(x, (0, 0), (16, 32), fill=t)": "a number is needed here, not a tile",
    "fr.tile_load(x, (0, 0), (16, 32), rows=rows)": "a number is needed here, not a tile",
    "fr.tile_load(cube, (0, 0, 0), (16, 16), fill=300)": "300 does not fit i8",
    "fr.tile_store(x, (0, 0), t)": "'x' is read-only",
    "fr.tile_store(out, (0, 0), 1.0)": "takes a tile, not a Python float; make one",
    "fr.tile_load_quantized(x, x, (0, 0), (16, 32))": "f32 and f32 are no quantized format",
    "fr.tile_load_quantized(cube, cube, (0, 0, 0), (16, 32), 3)": "a dtype such as fr.f32",
    "fr.tile_stages(9)": "stages are 9; give 1 to 8",
    "fr.tile_stages(-1)": "stages are -1; give 1 to 8",
    "fr.tile_stages(n)": "must be a constant integer",
    # Threads that differ
    "fr.tile_load(x, (i, 0), (16, 16))": VARYING,
    "fr.tile_load(cube, (i, 0, 0), (16, 16))": VARYING,
    "fr.tile_load(x, (0, 0), (16, 16), fill=i)": VARYING,
    "fr.tile_store(out, (0, 0), t, rows=fr.global_id())": VARYING,
    "u = t + 1\nu = u * i  # here\nfr.tile_store(out, (0, 0), u + 2)": VARYING,
    "u = t * fr.simd_sum(i)": VARYING,
    "u = t if i else -t": VARYING,
    "if i < 32:\n    fr.tile_store(out, (0, 0), t)  # here": DIVERGENT,
    "if i: return\nfr.row_sum(t)  # here": DIVERGENT,
    "for j in range(i):\n    t = t + 1  # here": DIVERGENT,
    "for j in range(n):\n    t = t.T.T + 1  # here\n    if i: break": DIVERGENT,
    # A tile in place of a number
    "flat[rows]": ONE_BY_ONE,
    "out[0, 0] = t": "not a tile.*fr.tile_store",
    "t[0, 0]": ONE_BY_ONE,
    "t[0, 0] = 1": "part of a tile, which cannot be changed; make a new tile",
    "fr.atomic_add(out, (0, 0), t)": "not a tile",
    "fr.simd_sum(t)": ONE_BY_ONE,
    "fr.simd_shuffle(t, 0)": ONE_BY_ONE,
    "fr.simd_prefix_sum(t)": ONE_BY_ONE,
    "for j in range(rows): pass": "a tile",
    "if t > 0: pass": "neither true nor false; .*`a if condition else b`",
    "while rows: pass": "neither true nor false",
    "assert t > 0": "neither true nor false",
    "print(t)": "cannot be printed whole; .*fr.shared",
    "print(f'{(1, t)}')": "cannot be printed",
    "print(f'{t:.2f}')": "cannot be printed",
    "t + fr.load(flat, 0, 4)": "does not combine with a vector",
    "(t, t)[n]": "not a tile",
    "t.sum()": "has no attribute 'sum'",
    # Variables
    "for j in range(n):\n    rows = rows * 0.5  # here": r"holds .* i32.*fr.tile\(shape, 0.0\)",
    "if n:\n    t = None  # here": "cannot be None",
    MAYBE + "if n > 1:\n    t = m  # here": "cannot be None",
    MAYBE + "if n > 1:\n    m = t  # here": "cannot be None",
    MAYBE + "u = t if rows else m  # here": "cannot be None",
    MAYBE + "u = t.T.T if n else m  # here": "cannot be None",
    MAYBE + "u = tile_or_none(t, m, n)  # here": "cannot be None",
    "s = None\nfor j in range(n):\n    s = fr.dot(t, t.T, s)  # here": "tile.*start it as a value",
}


@pytest.mark.parametrize("body", REFUSED)
def test_a_mistake_is_refused_at_its_line(body, tmp_path):
    blamed = next((line for line in body.splitlines() if "# here" in line), body).strip()
    with pytest.raises(fr.ProgramError, match=REFUSED[body]) as caught:
        python_source.load(tmp_path / "mistake.py", HEADER + textwrap.indent(body, "    "))
    assert f"\n    {blamed}" in str(caught.value)


def test_a_workgroup_must_be_whole_simd_groups():
    with pytest.raises(fr.ProgramError, match=r"(?s)multiple of 32 threads, not 48.*def odd"):

        @fr.kernel(workgroup_size=48)
        def odd(out: fr.Out[fr.f32, 2]):
            fr.tile_store(out, (0, 0), fr.tile((16, 16), 0.0))


def test_tiles_that_do_not_fit_are_refused_with_their_size():
    @fr.func
    def load(x, row):
        return fr.tile_load(x, (row, 0), (256, 256))

    @fr.kernel(workgroup_size=32)
    def huge(x: fr.InOut[fr.i64, 2]):
        a, b, c, d = load(x, 0), load(x, 1), load(x, 2), load(x, 3)
        fr.tile_store(x, (0, 0), a + b + c + d)

    message = r"(?s)81920 bytes .* limit is 65536; use smaller tiles.*return fr.tile_load"
    with device_with("cpu", "scalar") as dev, pytest.raises(fr.ProgramError, match=message):
        dev.pipeline(huge)


def test_the_scalar_lowering_fits_metal_with_elements_of_both_sizes(monkeypatch):
    @fr.kernel(workgroup_size=256)
    def both(x: fr.InOut[fr.i64, 2]):
        t = fr.tile_load(x, (0, 0), (128, 128))
        fr.tile_store(x, (0, 0), fr.row_sum(t) + fr.row_sum(fr.f32(t)))

    monkeypatch.setenv("FERRULE_TILES", "scalar")
    assert 0 < Compiler("metal", "").describe(both.program).shared_bytes <= 32 << 10


def test_an_unknown_method_is_refused_with_the_known_ones():
    with (
        pytest.raises(fr.UnavailableError, match=r"FERRULE_TILES is 'fast'.*'scalar'"),
        device_with("cpu", "fast") as dev,
    ):
        dev.pipeline(generate_tiles(0).program)


def places(value):
    """For each part of a node or a block: that part, and a function that replaces it."""
    if isinstance(value, tuple):
        for at, item in enumerate(value):
            yield item, lambda new, at=at: (*value[:at], new, *value[at + 1 :])
            for part, put in places(item):
                yield part, lambda new, at=at, put=put: (*value[:at], put(new), *value[at + 1 :])
    elif isinstance(value, ir.Stmt | ir.Expr):
        names = value.__match_args__
        for part, put in places(tuple(getattr(value, name) for name in names)):
            yield part, lambda new, put=put: type(value)(*put(new))


def damaged(rng, program, parts):
    """The program, with a part replaced by another of its kind, such as a tile for a number."""
    old, put = rng.choice(parts)
    if isinstance(old, ir.Expr) or old is None:
        tiles = [ir.TileFill(s, ir.Const(fr.i32, 1)) for s in ((16, 1), (1, 1), (16, 16))]
        others = [*tiles * 20, *(x for x in nodes(program.entry) if isinstance(x, ir.Var)), None]
    elif isinstance(old, int):
        others = [0, 1, 2, 16, 17, 256, 2**40, -1]
    elif isinstance(old, ir.Op):
        others = list(ir.Op)
    else:
        kind = ir.Stmt if isinstance(old, ir.Stmt) else type(old)
        others = [part for part, _ in parts if isinstance(part, kind)]
    return dataclasses.replace(program, entry=put(rng.choice(others)))


@pytest.mark.parametrize("seed", seeds(4))
def test_a_damaged_program_is_valid_or_raises_a_program_error(seed):
    rng, program, valid = random.Random(seed), generate_tiles(seed).program, 0
    parts = list(places(program.entry))
    compilers = [Compiler("cpu", "avx2"), Compiler("cuda", "sm_90a"), Compiler("metal", "")]
    for _ in range(40):
        try:
            rng.choice(compilers).source(damaged(rng, program, parts))
            valid += 1
        except fr.ProgramError:
            pass
    assert 0 < valid < 40


TILE = ir.TileFill((16, 1), ir.Const(fr.i32, 1))
ONE = ir.Const(fr.i32, 1)
MISPLACED = [
    [ir.Let("v", ir.Load("x", [TILE]))],
    [ir.Let("v", ir.Load("own", [TILE]))],
    [ir.Store("x", [ONE], TILE)],
    [ir.Store("own", [ONE], TILE)],
    [ir.StoreVector("x", [ONE], [ONE, TILE])],
    [ir.LoadVector(["a", "b"], "x", [TILE])],
    [ir.Atomic("v", ir.AtomicOp.ADD, "x", [ONE], [TILE])],
    [ir.Prefetch("x", [TILE])],
    [ir.Print("{}\n", [TILE])],
    [ir.If(ir.Cast(fr.bool_, TILE), [])],
    [ir.For("i", TILE, ONE, ONE, [])],
    [ir.For("i", ONE, TILE, ONE, [])],
    [ir.For("i", ONE, ONE, TILE, [])],
    [ir.For("i", ONE, ONE, ONE, [ir.Assign("i", TILE)])],
    [ir.Let("v", ONE), ir.Assign("v", TILE)],
    [ir.DeclareVariable("v", fr.i32), ir.Assign("v", TILE)],
    [ir.Let("v", ir.Apply(ir.Op.SIMD_SHUFFLE, [ONE, TILE]))],
    [ir.TileReduce("v", ir.Op.MUL, TILE)],
    [ir.TileReduce("v", ir.Op.ADD, ir.Cast(fr.i8, TILE))],
    [ir.TileTranspose("v", ONE)],
    [ir.TileIndex("v", (16, 16), 2)],
    [ir.TileLoad("v", "x", [ONE], (16, 16), ONE)],
    [ir.TileLoad("v", "n", [], (16, 16), ONE)],
    [ir.TileStore("missing", [ONE, ONE], TILE)],
    [ir.DeclareStages(0)],
]


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("number", range(len(MISPLACED)))
def test_a_hand_built_mistake_raises_a_program_error(number, checked):
    buffers = [
        ir.BufferDecl("x", 0, ir.Access.READ_WRITE, ir.MemoryKind.GLOBAL, fr.i32),
        ir.BufferDecl("n", 1, ir.Access.READ_ONLY, ir.MemoryKind.PUSH, fr.i32),
        ir.BufferDecl("own", 0, ir.Access.READ_WRITE, ir.MemoryKind.LOCAL, fr.i32, 4),
    ]
    ir.Program(buffers, (32, 1, 1), [ir.Let("v", TILE)], checked=checked).validate()
    with pytest.raises(fr.ProgramError):
        ir.Program(buffers, (32, 1, 1), MISPLACED[number], checked=checked).validate()
