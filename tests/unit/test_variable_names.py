"""What the IR tells a debug device and a reader about the author's variables."""

import numpy as np

import ferrule as fr
from ferrule import ir
from ferrule.ir import _descriptor as d
from ferrule.ir._walk import nodes
from programs import Case, interpret


def named(kernel):
    statements = (x for x in nodes(kernel.program.entry) if isinstance(x, ir.Stmt))
    return [(type(s), s.known_as) for s in statements if s.known_as]


def unwritten(kernel):
    steps = d.walk(ir.lower_for_emit(kernel.program).body)
    return [s.variable.name for s in steps if isinstance(s, d.Declare) and s.unwritten]


def test_each_declaration_has_the_authors_name():
    @fr.func
    def twice(value):
        doubled = 2 * value
        return doubled

    @fr.kernel
    def names(x: fr.InOut[fr.i32], n: fr.i32):
        loaded = x[0]
        alias, total = loaded, 0
        for step in range(n):
            total += twice(step + alias)
        old = fr.atomic_add(x, 1, total)
        pair = fr.load(x, 0, 2) + old
        fr.store(x, 0, pair)

    assert named(names) == [
        *((ir.Let, "n"), (ir.Let, "loaded"), (ir.Let, "total"), (ir.For, "step")),
        *((ir.Let, "value"), (ir.Let, "doubled"), (ir.Atomic, "old")),
        *((ir.Let, "pair[0]"), (ir.Let, "pair[1]")),
    ]


def test_unrolling_keeps_the_names():
    @fr.kernel
    def names(x: fr.InOut[fr.i32]):
        pair = fr.load(x, 0, 2)
        for j in range(2):
            scaled = 3 * pair[j]
            for k in range(scaled):
                x[k] = j

    assert named(names) == [(ir.Let, "scaled"), (ir.For, "k")] * 2


def test_a_variable_that_only_some_paths_assign_is_unwritten_and_reads_as_zero():
    @fr.kernel
    def partly(x: fr.InOut[fr.i32]):
        given = 0
        if x[0] > 0:
            given = late = 5
        x[0] = given + late

    assert unwritten(partly) == ["late"]
    for before, after in (-1, 0), (1, 10):
        case = Case(partly.program, [np.array([before], np.int32)], (1, 1, 1), (1, 1, 1))
        assert interpret(case).args[0][0] == after


def test_unrolling_hides_no_unwritten_read_and_leaves_no_unused_variable():
    @fr.kernel
    def unrolled(x: fr.InOut[fr.i32]):
        sums = fr.local(fr.i32, (1, 2))
        for j in range(2):
            if j < 1:
                sums[0, j] = x[j]
            if j > 5:
                never = 1
            always = sums[0, j]
        x[0] = always + never

    assert unwritten(unrolled) == ["sums[0, 0]", "sums[0, 1]", "never"]
