"""Generated programs on tiles, on every instruction set and compiler, and through NVRTC."""

import pytest

from programs import seeds
from programs.targets import compiler_or_skip
from programs.tile_generator import generate_tiles

pytestmark = pytest.mark.slow


def test_programs_match_the_interpreter(target, subtests):
    for seed in seeds(1, target.first_seed + target.first_seed // 1000):
        with subtests.test(seed=seed):
            case = generate_tiles(seed)
            case.check(*case.run_on(target), f"{target.isa} {target.compiler.tile_method}")


@pytest.mark.parametrize(("architecture", "first"), [("sm_75", 9), ("sm_80", 12), ("sm_90a", 10)])
def test_programs_compile_through_nvrtc(architecture, first):
    compiler = compiler_or_skip("cuda", architecture)
    for case in map(generate_tiles, seeds(1, first)):
        with case.unless_too_large():
            assert compiler.build(case.program).image.startswith(b"\x7fELF")
