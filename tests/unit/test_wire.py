"""The wire format and pickles: round trips, files from earlier releases, and arbitrary bytes."""

import contextlib
import dataclasses
import enum
import pickle
import random
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule as fr
from ferrule import ir
from ferrule._compile.compiler import Compiler
from ferrule._dtypes import ALL
from ferrule.ir import _wire
from programs import generate, seeds
from programs.running import run
from programs.tile_generator import generate_tiles

GOLDEN = Path(__file__).with_name("golden")
HEADER = b"ferrule\0\1\0\0\0"
EMPTY = ir.Program((), (1, 1, 1), ()).to_wire()
BEFORE_BODY = EMPTY[: len(HEADER) + 4 + 28]
OPS_BY_VERSION = {1: 40, 2: 43, 3: 43}  # how many operators each version has


def vocabulary(version=ir.WIRE_VERSION):
    """Every tag of a version, each beside its name, so that none can take another's meaning."""
    one = ir.Const(fr.i32, 1)
    leaves = ir.Or(ir.AtLeast(1), ir.AtMost(2)), ir.Or(ir.Exactly(3), ir.MultipleOf(4))
    more = ir.Or(ir.ModEquals(5, 6), ir.Not(ir.AffineRange(-7, 8, -9, 10)))
    base = ir.BufferDecl("é", 1, ir.Access.READ_ONLY, ir.MemoryKind.GLOBAL, fr.f32, 2, True)
    choices = {"access": ir.Access, "kind": ir.MemoryKind, "linear_type": ir.LinearType}
    buffers = [
        dataclasses.replace(base, name=member.name, **{field: member})
        for field, members in (choices | {"element": (*ALL, ir.BYTES)}).items()
        for member in members
    ]
    buffers.append(dataclasses.replace(base, shape_predicate=ir.And(ir.And(*leaves), more)))
    values = ir.Var("a"), ir.Length("b"), ir.Extent("c", 2), ir.Load("d", [one])
    body = [
        *(ir.Let(op.name, ir.Apply(op, [one])) for op in list(ir.Op)[: OPS_BY_VERSION[version]]),
        *(ir.Let(kind.name, ir.Id(kind, 1)) for kind in ir.IdKind),
        *(ir.Atomic(op.name, op, "e", [one], values[:1]) for op in ir.AtomicOp),
        ir.DeclareRank("f", 3),
        ir.Assign("g", ir.Cast(fr.u8, ir.Bitcast(fr.f32, one))),
        ir.Store("h", [one], values[0]),
        ir.LoadVector(["i", "j"], "k", [one]),
        ir.StoreVector("l", [one], values),
        ir.Prefetch("m", [one]),
        ir.For("n", *values[:3], [ir.If(one, [ir.Break()], [ir.Continue()])]),
        ir.Loop([ir.Barrier(), ir.Return()]),
    ]
    if version >= 2:
        body += [
            ir.DeclareShape("o", [2, 3]),
            ir.DeclareStrides("p", 4, contiguous_rows=True, wide=False),
            ir.DeclareVariable("q", fr.f16),
            ir.Assert(one, "r"),
            ir.Print("s {}\n", [one]),
        ]
    if version >= 3:
        body += [
            ir.TileIndex("t", [1, 16], 1),
            ir.TileLoad("u", "v", [one], [16, 32], values[0], values[1]),
            ir.TileDequantize("w", "x", "y", [one], [32, 48], fr.bf16),
            ir.TileStore("z", [one], ir.TileFill([48, 64], one), values[2]),
            ir.TileDot("A", *values[:3]),
            ir.TileTranspose("B", one),
            ir.TileReduce("C", ir.Op.MAX, one),
            ir.DeclareStages(5),
        ]
    return ir.Program(buffers, (2, 3, 4), body, "op", False, True, fr.i64)


def parts(value):
    yield value if isinstance(value, enum.Enum) else type(value)
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, name) for name in value.__match_args__)
    for item in value if isinstance(value, tuple) else ():
        yield from parts(item)


def test_the_golden_file_pins_every_tag():
    golden = (GOLDEN / f"vocabulary.v{ir.WIRE_VERSION}.wire").read_bytes()
    assert vocabulary().to_wire() == golden
    assert len(ir.Op) == OPS_BY_VERSION[ir.WIRE_VERSION]
    choices = _wire.STATEMENT, _wire.EXPRESSION, _wire.PREDICATE_OR_NONE
    assert {r.cls for c in choices for r in c.records.values()} <= set(parts(vocabulary()))


@pytest.mark.parametrize("version", range(1, ir.WIRE_VERSION + 1))
def test_the_wire_bytes_of_every_version_open(version):
    golden = (GOLDEN / f"vocabulary.v{version}.wire").read_bytes()
    opened = ir.Program.from_wire(golden)
    assert repr(opened) == repr(vocabulary(version))
    assert opened.to_wire() == golden  # and so its fingerprint is what it was


def test_an_old_version_cannot_hold_a_new_tag():
    newer = vocabulary(2).to_wire()
    with pytest.raises(fr.ProgramError, match=r"tag 40 is not a member of ir.Op in version 1"):
        ir.Program.from_wire(HEADER + newer[len(HEADER) :])
    fill = ir.TileFill((1, 1), ir.Const(fr.i32, 0))
    for statement in ir.DeclareStages(1), ir.Let("t", fill):
        tiled = ir.Program((), (1, 1, 1), [statement]).to_wire()
        with pytest.raises(fr.ProgramError, match=r"tag (59|10) is not .* in version 2"):
            ir.Program.from_wire(newer[: len(HEADER)] + tiled[len(HEADER) :])


def test_a_pickle_from_the_first_release_loads():
    kernel = pickle.loads((GOLDEN / "saxpy.v1.pickle").read_bytes())
    assert (type(kernel), kernel.__name__, kernel.__doc__) == (fr.Kernel, "saxpy", "y += a * x")
    assert [b.name for b in kernel.program.buffers] == ["x", "y", "a"]
    assert kernel.program.fingerprint().hex().startswith("980d4e6c3c51065b9365b175dfbe61da")
    sites = Compiler("metal", "").describe(kernel.program).sites
    assert str(sites[0].location) == 'File "saxpy.py", line 8\n    y[i] = a * x[i] + y[i]'
    with fr.Device("cpu") as dev:
        y = dev.tensor([1.0, 2.0])
        with dev.command_buffer() as cb:
            cb.dispatch(kernel, [dev.tensor([3.0, 4.0]), y, 10], 2)
        assert y.numpy().tolist() == [31, 42]


@pytest.mark.parametrize("seed", seeds(12))
def test_round_trips(seed):
    program = (generate_tiles if seed % 4 == 3 else generate)(seed).program
    for copy in (
        ir.Program.from_wire(bytearray(program.to_wire())),
        pickle.loads(pickle.dumps(program)),
    ):
        assert (copy.buffers, copy.entry, copy.index) == (
            program.buffers,
            program.entry,
            program.index,
        )
        assert (copy, hash(copy), copy.cache_digest()) == (
            program,
            hash(program),
            program.cache_digest(),
        )


def test_a_pickled_kernel_on_tiles_runs_and_quotes_its_lines():
    @fr.kernel(workgroup_size=32)
    def square(x: fr.InOut[fr.f32, 3], n: fr.i32):
        t = fr.tile_load(x, (n, 0, 0), (16, 16))
        fr.tile_store(x, (0, 0, 0), t @ t + fr.row_max(t.T))

    kernel = pickle.loads(pickle.dumps(square))
    with fr.Device("cpu") as dev:
        x = dev.tensor([[[1.0, 2.0], [3.0, 4.0]]])
        assert run(dev, kernel, x, 0, groups=1).tolist() == [[[10, 13], [19, 26]]]
        with pytest.raises(fr.KernelError, match=r"t = fr.tile_load\(x, \(n, 0, 0\)"):
            run(dev, kernel, x, 1, groups=1)


def test_parts_and_native_kernels_pickle():
    whole = vocabulary()
    assert pickle.loads(pickle.dumps((whole.buffers, whole.entry))) == (whole.buffers, whole.entry)
    native = fr.NativeKernel("k", [fr.In[fr.bf16], fr.u32], metal="text", workgroup_size=64)
    copy, compiler = pickle.loads(pickle.dumps(native)), Compiler("metal", "")
    assert compiler.describe(copy) == compiler.describe(native)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not from Program.to_wire"),
        (b"\x80\x04 a pickle, perhaps", "not from Program.to_wire"),
        (b"ferrule\0\4\0\0\0", "version 4"),
        (b"ferrule\0\0\0\0\0", "version 0"),
        (EMPTY[:-1], "ends early"),
        (EMPTY + b"\0", "1 more bytes"),
        (EMPTY[:-1] + b"\x63", "tag 99"),
        (HEADER + b"\1\0\0\0\1\1\0\0\0\xff", "not UTF-8"),
        (HEADER + b"\0\0\0\0\2\0\0\0", "2 items stand where 3"),
        (BEFORE_BODY + b"\1\0\0\0\x2a" * 100_000, "more than 200 deep"),
        (BEFORE_BODY + b"\1\0\0\0\x24\xff\xff\xff\xff", "1048576 nodes"),
        (BEFORE_BODY + b"\xff\xff\xff\xff\x2b", "1048576 nodes"),
        (BEFORE_BODY + b"\xff\xff\x0f\0\x2b", "ends early"),
        (BEFORE_BODY + b"\1\0\0\0\x21\xf0\xff\xff\xff", "ends early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named_and_costs_little(data, message):
    tracemalloc.start()
    try:
        with pytest.raises(fr.ProgramError, match=message):
            ir.Program.from_wire(data)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(data) + 100_000
    finally:
        tracemalloc.stop()


def test_the_limits_bound_the_work_on_any_input():
    with pytest.raises(TypeError):
        ir.Program.from_wire("text")
    with pytest.raises(fr.ProgramError, match=f"limit is {64 << 20}"):
        ir.Program.from_wire(bytes((64 << 20) + 1))
    started = time.process_time()
    with pytest.raises(fr.ProgramError, match="1048576 nodes"):
        ir.Program.from_wire(BEFORE_BODY + b"\0\1\0\0" + (b"\x2a\0\0\2\0" + b"\x2e" * 2**17) * 256)
    assert time.process_time() - started < 30


def survives(data):
    """True if it is a valid program. Anything but a `ProgramError` escapes."""
    with contextlib.suppress(fr.ProgramError):
        program = ir.Program.from_wire(data)
        assert program.to_wire()[len(HEADER) :] == data[len(HEADER) :]
        assert len(program.cache_digest()) == 32
        for backend, target in ("cpu", "avx2"), ("cuda", "sm_90"), ("metal", ""):
            Compiler(backend, target).source(program)
        return True
    return False


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([b"", HEADER, BEFORE_BODY]), st.binary())
def test_any_bytes_give_a_program_or_an_error(start, rest):
    survives(start + rest)


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, source = rng.randrange(len(data)), rng.randrange(len(data))
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.randrange(1, 30)]
            case 1:
                data[at:at] = data[source : source + rng.randrange(1, 30)]
            case 2:
                data[at] = rng.choice([0, 127, 128, 255])
            case _:  # most tags are small, and stand next to other valid ones
                at = next((i for i in range(at, len(data)) if data[i]), at)
                data[at] = rng.choice([data[at] ^ 1, rng.randrange(13), rng.randrange(48)])
    return bytes(data)


def test_damaged_programs_give_a_program_or_an_error():
    valid = 0
    for seed in seeds(20):
        rng, data = random.Random(seed), generate(seed, statements=6).program.to_wire()
        valid += sum(survives(mutated(rng, data)) for _ in range(60))
    assert valid >= 20  # so the fuzzing reached lowering and the emitters
