"""Hand-built programs: what `validate` accepts and refuses."""

import dataclasses
import itertools
import random

import pytest

import ferrule as fr
from ferrule import ir
from ferrule._compile.compiler import Compiler
from ferrule.ir import Access, LinearType, MemoryKind
from ferrule.ir._predicates import accepts, flatten

ZERO, TRUE = ir.Const.of(0, fr.i32), ir.Const.of(True, fr.bool_)
THREAD = ir.Id(ir.IdKind.GLOBAL_ID)
SOME = ir.Cast(fr.bool_, THREAD)
USE = ir.Store("x", [THREAD], ZERO)


def program(*body, more=(), **fields):
    x = {"name": "x", "binding": 0, "access": Access.READ_WRITE, "kind": MemoryKind.GLOBAL}
    return ir.Program([ir.BufferDecl(**x | {"element": fr.i32} | fields), *more], (32, 1, 1), body)


def add(a, b):
    return ir.Apply(ir.Op.ADD, [a, b])


def test_values_are_deeply_immutable():
    body = [USE]
    built = ir.Program(list(program().buffers), [32, 1, 1], [ir.If(SOME, body)])
    digest = built.cache_digest()
    body.clear()
    assert built == program(ir.If(SOME, (USE,))) and built.cache_digest() == digest
    for value, field in (built, "entry"), (built.buffers[0], "count"), (USE, "value"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, field, None)


def test_parameters_become_buffers():
    @fr.kernel
    def k(a: fr.In[fr.f16], b: fr.Out[fr.f32], c: fr.InOut[fr.u8], n: fr.i64):
        tile, sized, mine = fr.shared(fr.f32, 8), fr.shared(fr.i32), fr.local(fr.u8, 3)  # noqa: F841

    assert [dataclasses.astuple(b)[:6] for b in k.program.buffers] == [
        ("a", 0, Access.READ_ONLY, MemoryKind.READONLY, fr.f16, 0),
        ("b", 1, Access.WRITE_ONLY, MemoryKind.GLOBAL, fr.f32, 0),
        ("c", 2, Access.READ_WRITE, MemoryKind.GLOBAL, fr.u8, 0),
        ("n", 3, Access.READ_ONLY, MemoryKind.PUSH, fr.i64, 0),
        ("tile", 0, Access.READ_WRITE, MemoryKind.SHARED, fr.f32, 8),
        ("sized", 0, Access.READ_WRITE, MemoryKind.SHARED, fr.i32, 0),
        ("mine", 0, Access.READ_WRITE, MemoryKind.LOCAL, fr.u8, 3),
    ]


def scratch(kind, count, name="s"):
    return ir.BufferDecl(name, 0, Access.READ_WRITE, kind, fr.f32, count)


INVALID = {
    "PERSISTENT, which no backend": program(kind=MemoryKind.PERSISTENT),
    "access must be READ_ONLY": program(kind=MemoryKind.UNIFORM),
    "access must be READ_WRITE": program(kind=MemoryKind.SHARED, access=Access.READ_ONLY),
    "bindings are": program(binding=1),
    "two buffers are named": program(more=[scratch(MemoryKind.SHARED, 1, "x")]),
    "has no length": program(more=[scratch(MemoryKind.LOCAL, 0)]),
    "shared arrays take": program(more=[scratch(MemoryKind.SHARED, 2**40)]),
    "32 dynamic": program(more=[scratch(MemoryKind.SHARED, 0, str(n)) for n in range(32)]),
    "read-only": program(USE, access=Access.READ_ONLY),
    "'y' is not declared": program(ir.Store("y", [ZERO], ZERO)),
    "'v' is not declared": program(ir.If(TRUE, [ir.Let("v", ZERO)]), ir.Assign("v", ZERO)),
    "declared twice": program(ir.Let("v", ZERO), ir.Let("v", ZERO)),
    "must be bool_": program(ir.If(ZERO, [])),
    "outside any loop": program(ir.Break()),
    "add takes 2 of one type": program(ir.Let("v", add(ZERO, ir.Const.of(0, fr.u32)))),
    "got nothing": program(ir.Let("v", ir.Apply(ir.Op.NEG, []))),
    "not the bits of a u8": program(ir.Let("v", ir.Const(fr.u8, 256))),
    "takes 1 indices, not 0": program(ir.Let("v", ir.Load("x"))),
    "no axis 1": program(ir.Let("v", ir.Extent("x", 1))),
    "entry block": program(ir.If(TRUE, [ir.DeclareRank("x", 2)])),
    "cas takes 2 operands": program(ir.Atomic("v", ir.AtomicOp.CAS, "x", [ZERO], [ZERO])),
    "every thread": program(ir.If(SOME, [ir.Barrier()])),
    "Store.value holds 1 where it needs an expression": program(ir.Store("x", [ZERO], 1)),
    "Program.entry holds .* a statement": program(ZERO),
    "BufferDecl.count holds -1": program(count=-1),
    "BufferDecl.kind holds 0": program(kind=0),
    "BufferDecl.element holds 'f32'": program(element="f32"),
    "Cast.dtype holds BYTES": program(ir.Let("v", ir.Cast(ir.BYTES, ZERO))),
    "BufferDecl.shape_predicate holds": program(shape_predicate=len),
    "a tuple of 3": dataclasses.replace(program(), workgroup_size=32),
}


@pytest.mark.parametrize("message", INVALID)
def test_invalid_programs_are_refused_every_time(message):
    for _ in range(2):
        with pytest.raises(fr.ProgramError, match=message):
            INVALID[message].validate()


def test_bytes_need_extraction():
    for access in USE, ir.Let("v", ir.Load("x", [ZERO])), ir.LoadVector(["a", "b"], "x", [ZERO]):
        program(access, element=ir.BYTES, bytes_extraction=True).validate()
        with pytest.raises(fr.ProgramError, match="bytes_extraction=True"):
            program(access, element=ir.BYTES).validate()
    program(ir.Let("n", ir.Length("x")), element=ir.BYTES).validate()
    program(USE, bytes_extraction=True).validate()
    with pytest.raises(fr.ProgramError, match="IR only"):
        fr.In[ir.BYTES]


def test_an_invalid_program_gets_no_code_from_its_valid_twin():
    valid, compiler = program(USE, USE), Compiler("metal", "")
    invalid = program(USE, USE, linear_type=LinearType.AFFINE)
    assert valid.cache_digest() == invalid.cache_digest() and compiler.build(valid).image
    with pytest.raises(fr.ProgramError, match="AFFINE"):
        compiler.build(invalid)


def counted(*body):
    return ir.For("j", ZERO, THREAD, ir.Const.of(1, fr.i32), body)


@pytest.mark.parametrize(
    ("body", "fewest", "most"),
    [
        ([], 0, 0),
        ([ir.Let("n", ir.Length("x"))], 0, 0),
        ([USE], 1, 1),
        ([USE, USE], 2, 2),
        ([ir.Store("x", [ZERO], ir.Load("x", [ZERO]))], 2, 2),
        ([ir.If(SOME, [USE])], 0, 1),
        ([ir.If(SOME, [USE], [USE])], 1, 1),
        ([ir.If(SOME, [USE]), USE], 1, 2),
        ([ir.If(SOME, [USE, ir.Return()]), USE], 1, 1),
        ([ir.If(SOME, [ir.Return()]), USE], 0, 1),
        ([USE, ir.Return(), USE], 1, 1),
        ([counted(USE)], 0, 2),
        ([counted(USE, ir.Break())], 0, 1),
        ([counted(ir.If(SOME, [USE, ir.Return()])), USE], 1, 1),
        ([ir.Loop([USE, ir.Break()])], 1, 1),
        ([ir.Loop([USE, ir.If(SOME, [ir.Continue()]), ir.Break()])], 1, 2),
        ([ir.Loop([ir.If(SOME, [USE, ir.Break()])])], 1, 1),
    ],
)
def test_linear_types_count_uses_on_every_path(body, fewest, most):
    allowed = {
        LinearType.UNRESTRICTED: True,
        LinearType.LINEAR: fewest == most == 1,
        LinearType.AFFINE: most <= 1,
        LinearType.RELEVANT: fewest >= 1,
    }
    for linear_type in LinearType:
        candidate = program(*body, linear_type=linear_type)
        if allowed[linear_type]:
            candidate.validate()
        else:
            with pytest.raises(fr.ProgramError, match=linear_type.name):
                candidate.validate()


def random_predicate(rng, depth):
    """And the same condition as a function."""
    if depth and rng.random() < 0.7:
        (p, f), (q, g) = random_predicate(rng, depth - 1), random_predicate(rng, depth - 1)
        return rng.choice(
            [
                (ir.And(p, q), lambda n: f(n) and g(n)),
                (ir.Or(p, q), lambda n: f(n) or g(n)),
                (ir.Not(p), lambda n: not f(n)),
            ]
        )
    a, b = rng.randrange(8), rng.randrange(8)
    scale, offset, low, high = (rng.choice([*range(-4, 9), -(2**63), 2**63 - 1]) for _ in range(4))
    return rng.choice(
        [
            (ir.AtLeast(a), lambda n: n >= a),
            (ir.AtMost(a), lambda n: n <= a),
            (ir.Exactly(a), lambda n: n == a),
            (ir.MultipleOf(a), lambda n: a != 0 and n % a == 0),
            (ir.ModEquals(a, b), lambda n: a != 0 and n % a == b),
            (ir.AffineRange(scale, offset, low, high), lambda n: low <= scale * n + offset <= high),
        ]
    )


def test_shape_predicates_mean_what_they_say():
    rng = random.Random(0)
    for _ in range(1000):
        predicate, holds = random_predicate(rng, 3)
        tests = flatten(predicate)
        assert all(0 <= word < 2**64 for word in itertools.chain(*tests))
        for count in *range(12), 2**63, 2**64 - 1:
            assert accepts(tests, count) == holds(count), (predicate, count)


def test_a_shape_predicate_is_checked_against_a_declared_count():
    rule = ir.MultipleOf(4)
    for kind in MemoryKind.GLOBAL, MemoryKind.SHARED:
        program(kind=kind, count=8, shape_predicate=rule).validate()
        with pytest.raises(fr.ProgramError, match=r"count 6.*MultipleOf"):
            program(kind=kind, count=6, shape_predicate=rule).validate()
    program(shape_predicate=ir.AtLeast(1)).validate()  # left to the dispatch
    with pytest.raises(fr.ProgramError, match="dynamic shared"):
        program(kind=MemoryKind.SHARED, shape_predicate=rule).validate()


def nested(depth):
    body = [USE]
    for level in range(depth):
        loop = ir.For(f"j{level}", ZERO, THREAD, THREAD, body)
        body = [[loop], [ir.If(SOME, body)], [ir.Loop([*body, ir.Break()])]][level % 3]
    return program(*body, linear_type=LinearType.UNRESTRICTED)


def test_200_nested_blocks_are_the_limit():
    deepest = nested(200)
    assert ir.Program.from_wire(deepest.to_wire()) == deepest
    for backend, target in ("cpu", "avx2"), ("cuda", "sm_90"), ("metal", ""):
        assert "fr_main" in Compiler(backend, target).source(deepest)
    with pytest.raises(fr.ProgramError, match="more than 200 deep"):
        nested(201).validate()


@pytest.mark.parametrize("bound", [THREAD, ir.Length("x")], ids=["divergent", "uniform"])
@pytest.mark.parametrize("kind", ["if", "else", "for", "loop"])
def test_each_kind_of_block_nests_to_the_limit_within_python_s_stack(kind, bound):
    body, test = [ir.Store("x", [ZERO], ZERO)], ir.Apply(ir.Op.LT, [ZERO, bound])
    for level in range(199):
        body = {
            "if": [ir.If(test, body, [])],
            "else": [ir.If(test, [], body)],
            "for": [ir.For(f"i{level}", ZERO, bound, ir.Const(fr.i32, 1), body)],
            "loop": [ir.Loop([*body, ir.If(test, [ir.Break()], [])])],
        }[kind]
    for backend, target in ("cpu", "avx2"), ("cuda", "sm_90"), ("metal", ""):
        assert "fr_main" in Compiler(backend, target).source(program(*body))


def test_an_expression_may_have_any_depth():
    total = THREAD
    for _ in range(5000):
        total = add(total, THREAD)
    deep = program(ir.Store("x", [ZERO], total))
    assert len(ir.lower_for_emit(deep).body) > 5000
    assert ir.Program.from_wire(deep.to_wire()) == deep


def test_size_limits_hold_for_a_program_that_is_small_in_memory():
    doubled = THREAD
    for _ in range(100):
        doubled = add(doubled, doubled)
    with pytest.raises(fr.ProgramError, match="more than 1048576 nodes"):
        program(ir.Let("v", doubled)).validate()
    with pytest.raises(fr.ProgramError, match=f"limit is {64 << 20}"):
        program(*[ir.Let("v" * 2**20, ZERO)] * 1000).to_wire()
