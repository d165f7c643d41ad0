import itertools

import pytest

from programs.targets import Missing, Target

TARGETS = list(itertools.product(["avx512", "avx2", "neon", "sse2"], ["gcc", "clang"]))


@pytest.fixture(scope="module", params=TARGETS, ids="-".join)
def target(request, tmp_path_factory):
    isa, family, *march = request.param
    try:
        target = Target(isa, family, tmp_path_factory.mktemp("target"), *march)
    except Missing as missing:
        pytest.skip(str(missing))
    target.first_seed = 1000 * (1 + request.param_index)
    return target
