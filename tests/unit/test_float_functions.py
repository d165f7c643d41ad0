"""No float function goes untested, and NVRTC compiles each one."""

import numpy as np
import pytest

import ferrule as fr
from ferrule.ir._typing import FLOAT_FUNCTIONS
from programs import Case, assert_same_bits
from programs.functions import FUNCTIONS
from programs.targets import compiler_or_skip


def test_each_float_function_has_a_reference():
    """The tests of accuracy, on every backend and instruction set, go through `FUNCTIONS`."""
    assert {op.name.lower() for op in FLOAT_FUNCTIONS} == FUNCTIONS.keys()


@pytest.mark.slow
def test_the_cpus_exp2_and_log2_are_exact_for_every_power_of_two(target):
    @fr.kernel
    def swap(exponents: fr.InOut[fr.f32], powers: fr.InOut[fr.f32]):
        i = fr.global_id()
        exponents[i], powers[i] = fr.log2(powers[i]), fr.exp2(exponents[i])

    exponents = np.arange(-149.0, 128)
    exact = [exponents.astype(np.float32), np.exp2(exponents).astype(np.float32)]
    got = target.run(Case(swap.program, exact, (len(exponents), 1, 1), (256, 1, 1))).args
    assert_same_bits(np.array(got), np.array(exact))


def test_each_float_function_compiles_for_cuda():
    built = fr.ceil, fr.sigmoid, fr.isinf, fr.simd_prefix_sum  # from other operators
    functions = (*(function for function, _, _ in FUNCTIONS.values()), *built)

    @fr.kernel
    def apply(x: fr.InOut[fr.f32]):
        for j in range(len(functions)):
            x[j] = functions[j](x[j])

    compiler = compiler_or_skip("cuda", "sm_90a")
    assert compiler.build(apply.program).image.startswith(b"\x7fELF")
