"""A debug device checks the loads and stores of tiles, and quotes the user's lines."""

import numpy as np
import pytest

import ferrule as fr
from programs import seeds
from programs.running import run
from programs.tile_generator import generate_tiles


@pytest.fixture
def dev():
    with fr.Device("cpu", debug=True) as device:
        yield device


def failure(dev, kernel, *args, groups):
    with pytest.raises(fr.KernelError) as caught:
        run(dev, kernel, *args, groups=groups)
    return str(caught.value)


def matrix(rows, columns):
    return np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)


def test_two_workgroups_store_to_one_element(dev):
    @fr.kernel(workgroup_size=32)
    def bands(step: fr.i32, out: fr.Out[fr.f32, 2]):
        fr.tile_store(out, (fr.group_id() * step, 0), fr.tile((16, 16), fr.group_id()))

    message = failure(dev, bands, 15, matrix(32, 16), groups=2)
    assert "race on out[15, 0]" in message
    assert message.count("fr.tile_store(out, (fr.group_id() * step, 0)") == 2
    assert run(dev, bands, 16, matrix(32, 16), groups=2)[:, 0].tolist() == [0] * 16 + [1] * 16


def test_a_scatter_repeats_a_row(dev):
    @fr.kernel(workgroup_size=32)
    def scatter(rows: fr.i32, out: fr.Out[fr.f32, 2]):
        numbers = fr.tile_index((16, 1), 0)
        fr.tile_store(out, (numbers % rows, 0), fr.tile((16, 16), numbers))

    assert run(dev, scatter, 16, matrix(16, 16), groups=1)[:, 0].tolist() == list(range(16))
    message = failure(dev, scatter, 15, matrix(16, 16), groups=1)
    assert "race on out[0, 0]" in message and "(numbers % rows, 0)" in message


def test_a_tile_of_unwritten_shared_memory(dev):
    @fr.kernel(workgroup_size=32)
    def staged(rows: fr.i32, x: fr.InOut[fr.f32, 2]):
        stage = fr.shared(fr.f32, (16, 16))
        fr.tile_store(stage, (0, 0), fr.tile_load(x, (0, 0), (16, 16)), rows=rows)
        t = fr.tile_load(stage, (0, 0), (16, 16))
        fr.tile_store(x, (0, 0), t.T + 1)

    message = failure(dev, staged, 15, matrix(16, 16), groups=1)
    assert "read stage[15, " in message and "which nothing wrote" in message
    assert "t = fr.tile_load(stage, (0, 0), (16, 16))" in message and "tiles[" not in message
    np.testing.assert_array_equal(
        run(dev, staged, 16, matrix(16, 16), groups=1), matrix(16, 16).T + 1
    )


def test_an_unwritten_element_that_is_discarded_is_no_error(dev):
    @fr.kernel(workgroup_size=32)
    def masked(rows: fr.i32, x: fr.InOut[fr.f32, 2]):
        stage = fr.shared(fr.f32, (16, 16))
        fr.tile_store(stage, (0, 0), fr.tile_load(x, (0, 0), (16, 16)), rows=rows)
        t = fr.tile_load(stage, (0, 0), (16, 16))
        fr.tile_store(x, (0, 0), t if fr.tile_index((16, 1), 0) < rows else 0)

    got = run(dev, masked, 15, matrix(16, 16), groups=1)
    np.testing.assert_array_equal(got, matrix(16, 16) * (np.arange(16) < 15)[:, None])


@pytest.mark.parametrize("seed", seeds(2, first=3))
def test_generated_programs_are_found_clean(dev, seed):
    case = generate_tiles(seed)
    bases, faulted = case.run(dev)
    assert faulted == case.expected[1]
    if not faulted:  # a debug device stops at its first error
        case.check(bases, faulted, "the debug device")
