"""A program's three identities, and which fields enter each."""

import dataclasses
import enum
import os
import subprocess
import sys
import typing
from collections import defaultdict
from pathlib import Path

import pytest
from blake3 import blake3

import ferrule as fr
from ferrule import ir
from ferrule._compile.compiler import Compiler
from ferrule._dtypes import ALL
from ferrule.ir import MemoryKind, _codec, _wire
from programs import generate, seeds
from programs.tile_generator import GEMMS, generate_tiles

DIALECTS = [Compiler("cpu", "avx2"), Compiler("cuda", "sm_90"), Compiler("metal", "")]

# Whoever adds a field or a kind must say here whether it can change generated code.
BUFFER_FIELDS = {
    "name": "digested",
    "binding": "digested",
    "access": "digested",
    "kind": "digested",
    "element": "digested",
    "count": "digested if static",
    "bytes_extraction": "validated",
    "linear_type": "validated",
    "shape_predicate": "validated",
}
STATIC_COUNT = {
    ("GLOBAL", 0): False,
    ("SHARED", 1): True,
    ("UNIFORM", 2): False,
    ("LOCAL", 3): True,
    ("READONLY", 4): False,
    ("PERSISTENT", 5): False,
    ("PUSH", 6): False,
}


def tiny(name="x", kind=MemoryKind.GLOBAL, count=0, **fields):
    buffer = ir.BufferDecl(name, 0, ir.Access.READ_WRITE, kind, fr.f32, count)
    return ir.Program([buffer], (64, 2, 1), [ir.Let("v", ir.Length(name))], **fields)


def test_every_field_and_kind_is_classified():
    assert [field.name for field in dataclasses.fields(ir.BufferDecl)] == list(BUFFER_FIELDS)
    assert [field.name for field in dataclasses.fields(ir.Program)] == list(_wire.PROGRAM)
    assert [(kind.name, kind.value) for kind in MemoryKind] == list(STATIC_COUNT)
    for (name, _), static in STATIC_COUNT.items():
        small, large = tiny(kind=MemoryKind[name], count=4), tiny(kind=MemoryKind[name], count=8)
        assert small.buffers[0].has_static_element_count == static
        assert (small.cache_digest() != large.cache_digest()) == static


def test_every_node_and_each_of_its_fields_is_on_the_wire():
    # A slotted dataclass replaces the class that it decorates, which may linger as a subclass.
    statements = {getattr(ir, cls.__name__, cls) for cls in ir.Stmt.__subclasses__()}
    for choice, classes in [
        (_wire.STATEMENT, statements),
        (_wire.EXPRESSION, typing.get_args(ir.Expr)),
        (_wire.PREDICATE_OR_NONE, typing.get_args(ir.ShapePredicate)),
        (_wire.BUFFER, [ir.BufferDecl]),
    ]:
        assert {record.cls: list(record.fields) for record in choice.records.values()} == {
            cls: [field.name for field in dataclasses.fields(cls) if field.compare]
            for cls in classes
        }


def test_the_digest_is_pinned_byte_for_byte():
    def u32(n):
        return n.to_bytes(4, "little")

    def u64(n):
        return n.to_bytes(8, "little")

    label = u32(23) + b"ferrule-cache-digest-v1"
    buffers = u32(1) + b"\1" + u32(1) + b"x" + u64(0) + b"\1\0\0" + u64(0) + b"\0\0\0"
    group = u32(3) + u64(64) + u64(2) + u64(1)
    body = u32(1) + b"\x21" + u32(1) + b"v" + b"\4" + u32(1) + b"x"
    rest = u32(2) + b"op" + b"\1\0\7"
    digest = tiny(count=99, entry_op_id="op").cache_digest()
    assert label.endswith(ir.CACHE_DIGEST_VERSION.encode())
    assert digest == blake3(label + buffers + group + body + rest).digest()
    assert digest.hex() == "61ef3900b8901205174fe7b6216edf28bcb604aa80613bbc8c002418ad7e5799"


def test_no_text_can_forge_a_field():
    texts = ["", "\0", "a", "a\0", "a\0\0\0\0", "\ud800", "\xff\xff\xff\xff"]
    programs = [tiny(name, entry_op_id=op) for name in texts for op in [None, *texts]]
    assert len({program.cache_digest() for program in programs}) == len(programs)


def test_it_is_computed_once_and_a_failure_is_not_remembered(monkeypatch):
    program, write, calls = tiny(), _codec.write, []

    def fail_first(*args):
        calls.append(args)
        if len(calls) == 1:
            raise MemoryError
        return write(*args)

    monkeypatch.setattr(_codec, "write", fail_first)
    with pytest.raises(MemoryError):
        program.cache_digest()
    digest = program.cache_digest()
    program.validate()
    assert program.cache_digest() is digest and len(calls) == 2
    changed = dataclasses.replace(program, checked=False)
    assert changed.cache_digest() != digest
    assert dataclasses.replace(changed, checked=True).cache_digest() == digest


def test_it_is_the_same_in_every_process():
    script = """
from blake3 import blake3
from ferrule._compile.compiler import Compiler
from programs import generate
from programs.tile_generator import generate_tiles
for program in (make(seed).program for make in (generate, generate_tiles) for seed in (0, 1)):
    source = Compiler("cpu", "neon").source(program) + Compiler("cuda", "sm_90").source(program)
    print(program.cache_digest().hex(), blake3(source.encode()).hexdigest())
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=Path(__file__).parents[1],
        )
        for seed in "12"
    )
    assert first == second and first.split()[0].decode() == generate(0).program.cache_digest().hex()


def test_the_lowering_of_tiles_is_in_the_key_of_a_binary_that_has_tiles(monkeypatch):
    def keys(method):
        monkeypatch.setenv("FERRULE_TILES", method)
        programs = tiny(), generate_tiles(GEMMS).program
        return [Compiler("metal", "").describe(program).key for program in programs]

    (plain, tiled), (same, other) = keys("simdgroup"), keys("scalar")
    assert plain == same and tiled != other


def test_lines_comments_and_variable_names_are_in_no_identity():
    @fr.kernel
    def first(x: fr.Out[fr.f32]):
        i = fr.global_id()
        x[i] = 0.0

    @fr.kernel
    def second(x: fr.Out[fr.f32]):
        """Another name, on another line."""
        index = fr.global_id()  # renamed
        x[index] = 0.0

    @fr.kernel
    def negative(x: fr.Out[fr.f32]):
        i = fr.global_id()
        x[i] = -0.0

    assert {first.program} == {second.program} != {negative.program}
    assert first.program.fingerprint() == second.program.fingerprint()
    assert first.program.cache_digest() != negative.program.cache_digest()


def another(value):
    match value:
        case bool():
            return not value
        case int():
            return value ^ 1
        case str():
            return value + "'"
        case enum.Enum():
            members = list(type(value))
            return members[members.index(value) - 1]
        case fr.DType():
            return ALL[value._tag - 1]
    return "op"  # for an entry_op_id of None


def edits(value, label=None):
    """Each change of one field, anywhere inside `value`, as (label, function that makes it)."""
    if isinstance(value, ir.Expr):
        yield label, lambda: ir.Cast(fr.u8, value)
    if dataclasses.is_dataclass(value):
        for name in value.__match_args__:
            if (field := f"{type(value).__name__}.{name}") == "BufferDecl.count":
                field += "" if value.has_static_element_count else " at run time"
            for inner, edit in edits(getattr(value, name), field):
                yield inner, lambda n=name, e=edit: dataclasses.replace(value, **{n: e()})
    elif isinstance(value, tuple):
        for at, item in enumerate(value):
            for inner, edit in edits(item, label):
                yield inner, lambda i=at, e=edit: (*value[:i], e(), *value[i + 1 :])
        if value and not label.endswith((".workgroup_size", ".shape")):  # those have one length
            yield f"{label} shortened", lambda: value[:-1]
        if value != value[::-1]:
            yield f"{label} reversed", lambda: value[::-1]
    elif label == "BufferDecl.shape_predicate":
        yield label, lambda: ir.AtLeast(1)
    else:
        yield label, lambda: another(value)


NOT_GENERATED = [  # the statements that the random programs lack
    ir.DeclareShape("x", [2, 3]),
    ir.DeclareStrides("x", 2),
    ir.DeclareVariable("v", fr.f32),
    ir.Assert(ir.Var("v"), "text"),
    ir.Print("{}\n", [ir.Var("v")]),
    ir.TileIndex("t", [16, 1], 0),
    ir.TileLoad("t", "x", [ir.Var("v")], [16, 1], ir.Var("v"), ir.Var("v")),
    ir.TileDequantize("t", "x", "y", [ir.Var("v")], [16, 1], fr.f16, ir.Var("v")),
    ir.TileStore("x", [ir.Var("v")], ir.TileFill([16, 1], ir.Var("v")), ir.Var("v")),
    ir.TileDot("t", ir.Var("a"), ir.Var("b"), ir.Var("v")),
    ir.TileTranspose("t", ir.Var("v")),
    ir.TileReduce("t", ir.Op.ADD, ir.Var("v")),
    ir.DeclareStages(2),
]


def test_only_digested_fields_change_the_digest_and_each_one_does():
    undigested = {f"BufferDecl.{name}" for name, how in BUFFER_FIELDS.items() if how == "validated"}
    undigested.add("BufferDecl.count at run time")
    seen = defaultdict(int)
    programs = [(seed, generate(seed).program) for seed in seeds(30)]
    for seed, program in [(0, dataclasses.replace(tiny(), entry=NOT_GENERATED)), *programs]:
        for label, edit in edits(program):
            if seen[label] > seed // 4:
                continue
            seen[label] += 1
            changed = edit()
            assert changed != program and changed.fingerprint() != program.fingerprint(), label
            assert (changed.cache_digest() == program.cache_digest()) == (label in undigested), (
                label
            )
    records = [*_wire.STATEMENT.records.values(), *_wire.EXPRESSION.records.values()]
    fields = {f"{record.cls.__name__}.{name}" for record in records for name in record.fields}
    fields |= {f"BufferDecl.{name}" for name in BUFFER_FIELDS}
    fields |= {f"Program.{name}" for name in _wire.PROGRAM}
    assert fields <= {label.split()[0] for label in seen} and undigested <= set(seen)


@pytest.mark.parametrize("seed", seeds(16))
def test_equal_digests_give_identical_source(seed):
    def loosened(b):
        if b.has_static_element_count:
            return dataclasses.replace(b, bytes_extraction=True)
        rule = None if b.kind is MemoryKind.PUSH else ir.AtLeast(2)
        return dataclasses.replace(b, count=seed + 2, bytes_extraction=True, shape_predicate=rule)

    program = generate(seed).program
    twin = ir.Program.from_wire(program.to_wire())
    twin = dataclasses.replace(twin, buffers=list(map(loosened, twin.buffers)))
    assert twin != program and twin.cache_digest() == program.cache_digest()
    for compiler in DIALECTS:
        assert compiler.source(twin) == compiler.source(program)
