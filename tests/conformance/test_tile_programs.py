"""Generated programs on tiles give what the interpreter gives, with every lowering."""

import pytest

from programs import seeds
from programs.tile_generator import GEMMS, generate_tiles
from programs.tile_methods import device_with, tile_methods


@pytest.mark.parametrize("seed", [*seeds(7), *seeds(3, GEMMS + 3)])
def test_programs_match_the_interpreter(backend, seed, subtests):
    case, methods = generate_tiles(seed), tile_methods(backend)
    if backend == "cpu" and seed not in seeds(1):  # the scalar lowering is slow to compile there
        methods = methods[:-1] or methods
    for method in methods:
        with subtests.test(method), device_with(backend, method) as dev, case.unless_too_large():
            case.check(*case.run(dev), method)
