"""A kind of step that a printer or an analysis has no rule for is never dropped in silence."""

from dataclasses import replace

import pytest

import ferrule as fr
from common import saxpy
from ferrule import ir
from ferrule._compile.emit.cpu.control import Scope, print_body
from ferrule._compile.emit.cpu.functions import Unit
from ferrule._compile.emit.cpu.plan import Plan
from ferrule._compile.emit.metal.source import MetalPrinter
from ferrule.ir import _descriptor as d
from ferrule.ir._cost import cost
from ferrule.ir._lower import lower
from ferrule.ir._uniformity import analysed

KERNEL = ir.lower_for_emit(saxpy.program)


def print_for_the_cpu(step):
    plan, unit = Plan(KERNEL, native_width=8), Unit(frame=[])
    plan.numbers[step] = 0
    print_body(plan, unit, unit.entry, (step,), Scope(), unmasked_if="true")


CONSUMERS = {
    "inputs": d.inputs_of,
    "results": d.results_of,
    "blocks": d.blocks_of,
    "cost": lambda step: cost((step,), 1),
    "uniformity": lambda step: analysed(replace(KERNEL, body=(step,))),
    "gpu printer": lambda step: MetalPrinter(KERNEL)._step(step),
    "cpu printer": print_for_the_cpu,
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_an_unknown_step(name):
    CONSUMERS[name](d.Sync())
    with pytest.raises(AssertionError, match="unreachable"):
        CONSUMERS[name](object())


def test_an_unknown_statement():
    class Novel(ir.Stmt):
        __match_args__ = ()

    with pytest.raises(AssertionError, match="no rule for Novel"):
        lower([], (1, 1, 1), [Novel()], checked=True, fast_math=False, index=fr.i32)
