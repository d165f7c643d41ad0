import itertools
import os
from pathlib import Path

import pytest

import ferrule as fr
from ferrule._compile.toolchain import cpu
from programs.targets import Missing, Target
from programs.tile_methods import device_with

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


@pytest.fixture
def amx_for_all(monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))  # the key does not see the patch
    monkeypatch.setattr(cpu.CpuToolchain, "_amx_types", frozenset([fr.bf16, fr.f16, fr.i8]))


@pytest.fixture(params=["vectors", "avx512-bf16", "amx", "amx model"])
def multiplier(request, monkeypatch):
    """A CPU device for each way to multiply tiles."""
    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    if request.param == "amx model":
        request.getfixturevalue("amx_for_all")
        model = Path(__file__).parents[1] / "programs" / "amx_model.h"
        monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} -include '{model}'")
    method = request.param.split()[0]
    if method not in cpu.CpuToolchain("native").tile_methods():
        pytest.skip(f"this processor has no {method}")
    with device_with("cpu", method) as dev:
        yield dev
