"""No float function goes untested, and NVRTC compiles each one."""

import ferrule as fr
from ferrule.ir._typing import FLOAT_FUNCTIONS
from programs.functions import FUNCTIONS
from programs.targets import compiler_or_skip


def test_each_float_function_has_a_reference():
    """The tests of accuracy, on every backend and instruction set, go through `FUNCTIONS`."""
    assert {op.name.lower() for op in FLOAT_FUNCTIONS} == FUNCTIONS.keys()


def test_each_float_function_compiles_for_cuda():
    functions = tuple(function for function, _, _ in FUNCTIONS.values())

    @fr.kernel
    def apply(x: fr.InOut[fr.f32]):
        for j in range(len(functions)):
            x[j] = functions[j](x[j])

    compiler = compiler_or_skip("cuda", "sm_90a")
    assert compiler.build(apply.program).image.startswith(b"\x7fELF")
