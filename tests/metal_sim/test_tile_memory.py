"""Tiles in Metal's 32 KB of threadgroup memory, and in its registers."""

from typing import Any

import numpy as np
import pytest

import ferrule as fr
import tiles as example
from programs.tile_methods import device_with


@pytest.fixture(params=["tensor_ops", "simdgroup"])
def fast(request):
    with device_with("metal", request.param) as dev:
        yield dev


def integers(*shape, most=8):
    return np.random.default_rng(shape).integers(-most, most, shape)


def test_a_product_with_cudas_tile_sizes(fast):
    a, b, out = integers(130, 70), integers(70, 260), fast.empty((130, 260))
    kernel = example.gemm.specialize(**example.GEMM_TILES["cuda"])
    with fast.command_buffer() as cb:
        cb.dispatch_groups(kernel, [fast.tensor(a, fr.bf16), fast.tensor(b, fr.bf16), out], (2, 2))
    np.testing.assert_array_equal(out, a @ b)


@fr.kernel(workgroup_size=(16, 6))
def crowded(x: fr.In[fr.i8, 2], out: fr.Out[fr.i64, 3], *, words):
    own = fr.shared(fr.i32, words)
    me = fr.local_id(1) * 16 + fr.local_id(0)
    for i in range(me, words, 96):
        own[i] = i
    a, b = fr.tile_load(x, (0, 0), (80, 48)), fr.tile_load(x, (1, 2), (48, 80))
    product = fr.dot(a, b)  # the first step that needs shared memory
    fr.tile_store(out, (0, 0, 0), product + fr.dot(b.T, a.T))
    fr.tile_store(out, (1, 0, 0), (fr.i64(product) << 33).T)
    fr.barrier()
    if me < 80:
        out[2, 0, me] = own[me] + own[words - 1 - me]


def test_the_smallest_slabs_beside_a_shared_array(fast):
    words, x = (32768 - 16 * (16 * 8 + 16)) // 4, integers(90, 90, most=128)
    out = fast.zeros((3, 80, 80), fr.i64)
    with fast.command_buffer() as cb:
        cb.dispatch_groups(crowded.specialize(words=words), [fast.tensor(x, fr.i8), out], 1)
    product = x[:80, :48] @ x[1:49, 2:82]
    np.testing.assert_array_equal(out[:2], [product + product.T, product.T << 33])
    np.testing.assert_array_equal(out[2, 0], words - 1)


@pytest.mark.parametrize(("method", "needed"), [("simdgroup", 768), ("scalar", r"\d{5}")])
def test_no_room_is_an_error_with_the_sizes_and_the_line(method, needed):
    message = rf"need {needed} bytes .* own 32256, and Metal has 32768 (.|\n)*fr\.dot\("
    with device_with("metal", method) as dev, pytest.raises(fr.ProgramError, match=message):
        dev.pipeline(crowded.specialize(words=32256 // 4))


def test_a_dynamic_shared_array_keeps_most_of_the_memory(dev):
    @fr.kernel(workgroup_size=64)
    def beside(x: fr.In[fr.f32, 2], out: fr.Out[fr.f32, 2]):
        own = fr.shared(fr.f32)
        own[len(own) - 1 - fr.local_id()] = 3.0
        t = fr.tile_load(x, (0, 0), (64, 64))
        fr.barrier()
        fr.tile_store(out, (0, 0), fr.dot(t, t) * own[len(own) - 1])

    x, out = integers(64, 64), dev.empty((64, 64))
    with dev.command_buffer() as cb:
        cb.dispatch_groups(beside, [dev.tensor(x, fr.f32), out], 1, threadgroup_memory=[27 << 10])
    np.testing.assert_array_equal(out, 3 * x @ x)


def test_a_tile_too_large_for_registers_takes_the_scalar_lowering(dev):
    @fr.kernel(workgroup_size=32)
    def negate(x: fr.InOut[fr.i32, 2], *, rows):
        fr.tile_store(x, (0, 0), -fr.tile_load(x, (0, 0), (rows, 256)))

    pipelines = [dev.pipeline(negate.specialize(rows=rows)) for rows in (64, 80)]
    assert ["FrTile<" in pipeline.source for pipeline in pipelines] == [True, False]
    x = dev.tensor(integers(80, 256), fr.i32)
    with dev.command_buffer() as cb:
        cb.dispatch_groups(pipelines[1], [x], 1)
    np.testing.assert_array_equal(x, -integers(80, 256))


def test_a_right_operand_keeps_the_values_that_it_had_when_loaded(dev):
    @fr.kernel(workgroup_size=64)
    def overwrite(x: fr.In[Any, 2], alias: fr.Out[Any, 2], out: fr.Out[fr.f32, 3]):
        left = fr.tile_load(x, (0, 0), (16, 16))
        top = 16
        moved = fr.tile_load(x, (top, 0), (16, 16))
        while top < x.shape[0]:
            top += 16
        fr.tile_store(out, (0, 0, 0), fr.dot(left, moved))
        overwritten = fr.tile_load(x, (16, 0), (16, 16))
        fr.barrier()
        fr.tile_store(alias, (16, 0), left)
        fr.barrier()
        fr.tile_store(out, (1, 0, 0), fr.dot(left, overwritten))

    values = integers(32, 16)
    x, out = dev.tensor(values, fr.f16), dev.empty((2, 16, 16))
    overwrite[64](x, x, out)
    np.testing.assert_array_equal(out, [values[:16] @ values[16:]] * 2)


def test_a_cast_right_operand_needs_no_registers(dev):
    @fr.kernel(workgroup_size=64)
    def widen(x: fr.In[fr.i16, 2], out: fr.Out[fr.f32, 2], offset: fr.f32):
        left = fr.f32(fr.tile_load(x, (0, 0), (16, 32)))
        whole = fr.f32(fr.tile_load(x, (8, 1), (32, 32), fill=5)) * 2
        ragged = fr.f32(fr.tile_load(x, (0, 8), (32, 32), fill=-3))
        shifted = fr.f32(fr.tile_load(x, (0, 0), (32, 32))) + offset
        fr.tile_store(
            out, (0, 0), fr.dot(left, whole) + fr.dot(left, ragged.T, fr.dot(left, shifted))
        )

    x, out = integers(35, 35), dev.empty((16, 32))
    widen[64](dev.tensor(x, fr.i16), out, 4.0)
    whole = np.pad(x, (0, 5), constant_values=5)[8:, 1:33] * 2
    ragged = np.pad(x, (0, 5), constant_values=-3)[:32, 8:]
    np.testing.assert_array_equal(out, x[:16, :32] @ (whole + ragged.T + x[:32, :32] + 4))
    assert dev.pipeline(widen).source.count("struct FrConvert") == 2


def test_products_share_a_right_operand_until_another_takes_its_place(dev):
    @fr.kernel(workgroup_size=64)
    def chain(x: fr.In[fr.f16, 2], out: fr.Out[fr.f32, 2], turns: int):
        a, b = fr.tile_load(x, (0, 0), (32, 32)), fr.tile_load(x, (32, 0), (32, 32))
        sums = fr.dot(a, b.T, fr.dot(a, b))
        for _ in range(turns):
            sums = fr.dot(a, b, sums)
            sums = fr.dot(a, a, sums)
        sums = fr.dot(a, a, sums)
        sums = fr.dot(a, a, sums.T)
        fr.tile_store(out, (0, 0), sums)

    x, out = integers(64, 32), dev.empty((32, 32))
    a, b = x[:32], x[32:]
    for turns in 0, 2:
        chain[64](dev.tensor(x, fr.f16), out, turns)
        sums = a @ b + a @ b.T + turns * (a @ b + a @ a) + a @ a
        np.testing.assert_array_equal(out, sums.T + a @ a)
    assert dev.pipeline(chain).source.count("32, 32, true>(") == 1


def test_a_view_whose_rows_are_over_32_bits_apart(dev):
    @fr.kernel(workgroup_size=32)
    def gram(x: fr.InOut[fr.i8, 2]):
        product = fr.dot(fr.tile_load(x, (0, 0), (16, 16)), fr.tile_load(x, (0, 0), (16, 16)).T)
        fr.tile_store(x, (0, 0), product)

    values, x = integers(5, 16, most=3), dev.empty((5, 2**30 + 1), fr.i8)[:, :16]
    x.write(values)
    gram[32](x)
    np.testing.assert_array_equal(x, np.pad(values @ values.T, ((0, 0), (0, 11))))
