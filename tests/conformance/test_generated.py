"""Random programs give what the reference interpreter gives, bit for bit."""

import dataclasses

import numpy as np
import pytest

from ferrule import ir
from ferrule._compile.emit import cuda
from ferrule._compile.emit.cpu import pieces
from ferrule.ir._walk import nodes
from programs import generate, interpret, seeds
from programs.running import run_case
from views import random_view

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def count(backend):
    return 24 if backend == "cpu" else 40  # test_targets.py runs more on the CPU


@pytest.mark.parametrize("part", range(4))
def test_programs_match_the_interpreter(dev, count, part, subtests):
    for seed in seeds(count)[part::4]:
        with subtests.test(seed=seed):
            case = generate(seed)
            outcome = run_case(dev, case, taped=seed % 3 == 0)
            outcome.assert_equals(interpret(case), case.program)


@pytest.mark.parametrize("seed", seeds(6, first=700))
def test_programs_give_the_same_on_strided_views(dev, seed, monkeypatch, tmp_path):
    if seed % 3 == 0:
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))  # the key does not see the patches
        monkeypatch.setattr(pieces, "MAX_WHOLE", 0)
        monkeypatch.setattr(pieces, "MAX_PIECE", 200)
    case, rng, views = generate(seed, statements=16), np.random.default_rng(seed), {}

    def upload(dev, args):
        for slot, array in enumerate(args):
            if isinstance(array, np.ndarray):
                # A flat array gets a view of two axes, where its length allows.
                rows = max(n for n in range(1, 8) if array.size % n == 0)
                shape = array.shape if array.ndim > 1 else (rows, array.size // rows)
                views[slot] = view = random_view(dev, rng, shape, dev.tensor(array).dtype)
                view.tensor.write(array.reshape(shape))
        return [views[slot].tensor if slot in views else arg for slot, arg in enumerate(args)]

    outcome = run_case(dev, case, upload=upload)
    for slot, view in views.items():
        view.array[...] = outcome.args[slot]
        assert view.base.numpy().tobytes() == view.mirror.tobytes()
        outcome.args[slot] = outcome.args[slot].reshape(case.args[slot].shape)
    outcome.assert_equals(interpret(case), case.program)


def test_programs_that_are_cut_as_huge_ones_are(dev, subtests, monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))  # the key does not see these patches
    monkeypatch.setattr(pieces, "MAX_WHOLE", 0)
    monkeypatch.setattr(pieces, "MAX_PIECE", 200)
    monkeypatch.setattr(pieces, "MAX_DOUBLED", 3000)
    monkeypatch.setattr(cuda, "MAX_WHOLE", 0)
    monkeypatch.setattr(cuda, "MAX_PIECE", 100)
    count = 1 if "stand-in" in dev.name else {"cuda": 12, "cpu": 4, "metal": 4}[dev.backend]
    for seed in seeds(count, first=300):
        with subtests.test(seed=seed):
            case = generate(seed)
            run_case(dev, case).assert_equals(interpret(case), case.program)


def test_the_seeds_above_reach_every_operator(count):
    entries = (generate(seed).program.entry for seed in range(count))
    used = {node.op for entry in entries for node in nodes(entry) if isinstance(node, ir.Apply)}
    assert used == set(ir.Op)


def test_a_runtime_sized_count_causes_no_recompile(dev):
    case = generate(0, statements=4)
    expected = interpret(case)
    run_case(dev, case).assert_equals(expected, case.program)
    before = dev.stats().compiles
    for count in 1, 4096:
        buffers = [
            b if b.has_static_element_count else dataclasses.replace(b, count=count)
            for b in case.program.buffers
        ]
        resized = dataclasses.replace(case.program, buffers=buffers)
        assert resized != case.program
        run_case(dev, dataclasses.replace(case, program=resized)).assert_equals(expected, resized)
    assert dev.stats().compiles == before
