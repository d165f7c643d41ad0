"""No float function goes untested, and NVRTC compiles each one."""

import pytest

import ferrule as fr
from ferrule._compile.compiler import Compiler
from ferrule.ir._typing import FLOAT_FUNCTIONS
from programs.functions import FUNCTIONS


def test_each_float_function_has_a_reference():
    """The tests of accuracy, on every backend and instruction set, go through `FUNCTIONS`."""
    assert {op.name.lower() for op in FLOAT_FUNCTIONS} == FUNCTIONS.keys()


def test_each_float_function_compiles_for_cuda():
    functions = tuple(function for function, _, _ in FUNCTIONS.values())

    @fr.kernel
    def apply(x: fr.InOut[fr.f32]):
        for j in range(len(functions)):
            x[j] = functions[j](x[j])

    compiler = Compiler("cuda", "sm_90a")
    try:
        compiler.check()
    except fr.UnavailableError as error:
        pytest.skip(str(error))
    assert compiler.build(apply.program).image.startswith(b"\x7fELF")
