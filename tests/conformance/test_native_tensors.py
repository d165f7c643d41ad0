import functools
import gc

import numpy as np
import pytest

import ferrule as fr
from common import is_classic_metal

INT8, INT4, FP8 = fr.QuantDType

# One thread adds `step` times its index to each element of a (3, 5) tensor.
RAMP = fr.NativeKernel(
    "ramp",
    [fr.TensorArg[fr.i32], fr.i32],
    workgroup_size=1,
    metal="""
        #include <metal_tensor>
        kernel void ramp(metal::tensor<device int, metal::dextents<int, 2>> t [[buffer(0)]],
                         constant int& step [[buffer(1)]]) {
          for (int row = 0; row < t.get_extent(1); ++row)
            for (int column = 0; column < t.get_extent(0); ++column)
              t[metal::array<int, 2>{column, row}] += step * (5 * row + column);
        }""",
    cuda="""extern "C" __global__ void ramp(int* t, int step) {
          for (int i = 0; i < 15; ++i) t[i] += step * i;
        }""",
    cpu="""void ramp(int* t, int step, const FrGroup* group) {
          for (int i = 0; i < 15; ++i) t[i] += step * i;
        }""",
)
STEPS = np.arange(15).reshape(3, 5)

TAKES_INT4 = fr.NativeKernel(
    "takes_int4",
    [fr.TensorArg[INT4]],
    workgroup_size=1,
    metal="""
        #include <metal_tensor>
        using namespace metal;
        kernel void takes_int4(tensor<device int4b_format, dextents<int, 2>> t [[buffer(0)]]) {}""",
    cuda='extern "C" __global__ void takes_int4(unsigned char* t) {}',
    cpu="void takes_int4(unsigned char* t, const FrGroup* group) {}",
)


@fr.kernel
def double(x: fr.InOut[fr.i32]):
    x[fr.global_id()] *= 2


def refused_on_classic_metal(test):
    @functools.wraps(test)
    def checked(dev, **arguments):
        if not is_classic_metal(dev):
            return test(dev, **arguments)
        with pytest.raises(fr.UnavailableError, match="a native tensor needs Metal 4"):
            test(dev, **arguments)

    return checked


def needs(dev, qdtype):
    if not dev.quant_readiness()[qdtype].native_tensor:
        pytest.skip(f"this macOS or its Metal has no native {qdtype.name} tensors")


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "i8", "u8", "i16", "u16", "i32", "u32"])
@refused_on_classic_metal
def test_every_type_and_rank(dev, dtype):
    for shape in (7,), (3, 5), (1,) * 13 + (2, 3, 4):
        t, room = dev.native_tensor(shape, dtype), dev.tensor_support(shape, dtype)
        assert (t.shape, t.dtype.name) == (shape, dtype) and t.resource_id > 0
        assert room.size >= t.nbytes and room.align % t.dtype.itemsize == 0
        assert not t.numpy().any()


@refused_on_classic_metal
def test_a_kernel_sees_numpys_order_at_an_offset(dev):
    offset = 3 * dev.tensor_support((3, 5), fr.i32).align
    buffer = dev.buffer(offset + 4096)
    t = dev.native_tensor((3, 5), fr.i32, buffer, offset)
    with dev.command_buffer() as cb:
        cb.dispatch_groups(RAMP, [t, 2], 1)
    assert (t.buffer, t.offset) == (buffer, offset)
    np.testing.assert_array_equal(buffer.view(fr.i32, (3, 5), offset), 2 * STEPS)
    assert buffer.numpy().view(np.int32).sum() == 2 * STEPS.sum()


@refused_on_classic_metal
def test_it_is_ordered_against_plain_views_of_its_bytes(dev):
    plain = dev.zeros((3, 5), fr.i32)
    t = dev.native_tensor(plain.shape, plain.dtype, plain)
    with dev.command_buffer() as cb:
        for array in plain, t, t.reshape(15):
            cb.dispatch_groups(RAMP, [t, 1], 1)
            cb.dispatch(double, [array], 15)
        assert cb.barriers() == 5
    np.testing.assert_array_equal(plain, 14 * STEPS)


@refused_on_classic_metal
def test_readers_need_no_barrier(dev):
    t, cb = dev.native_tensor((3, 5), fr.i32), dev.command_buffer()
    for _ in range(2):
        cb.dispatch_groups(RAMP, [fr.Read(t), 0], 1)
    assert cb.barriers() == 0


@refused_on_classic_metal
def test_work_keeps_it_alive_however_it_was_bound(dev):
    plain = dev.zeros((3, 5), fr.i32)
    t = dev.native_tensor((3, 5), fr.i32, plain)
    number, icb, cb = t.resource_id, dev.indirect_command_buffer(1), dev.command_buffer()
    icb.set(0, RAMP, [t, 10], 1, 1)
    with cb.binder() as b:
        b.set_pipeline(RAMP)
        b.bind_resource_id(number, 0)
        b.bind_i32(1, 1)
        b.dispatch(1, 1)
        b.execute_icb(icb, 0, 1)
    tape = cb.capture()
    with dev.binder() as b:
        b.execute_icb(icb, 0, 1)
    del t, icb, cb, b
    gc.collect()
    others = [dev.native_tensor((3, 5), fr.i32) for _ in range(4)]
    tape.replay().wait()
    np.testing.assert_array_equal(plain, 21 * STEPS)
    assert number not in {other.resource_id for other in others}


@refused_on_classic_metal
def test_a_tape_moves_only_to_a_like_native_tensor(dev):
    first, second = (dev.native_tensor((3, 5), fr.i32) for _ in range(2))
    cb = dev.command_buffer()
    cb.dispatch_groups(RAMP, [first, fr.Param("step")], 1)
    tape = cb.capture()
    with pytest.raises(fr.BindError, match="native tensor"):
        tape.rebind(first, dev.zeros((3, 5), fr.i32))
    tape.replay(step=1)
    tape.rebind(first, second)
    tape.replay(step=7)
    np.testing.assert_array_equal([first.numpy(), second.numpy()], [STEPS, 7 * STEPS])


@pytest.mark.parametrize("qdtype", fr.QuantDType)
def test_over_a_quantized_plane(dev, qdtype):
    needs(dev, qdtype)
    q = dev.quantize(np.random.default_rng(0).standard_normal((3, 256)), qdtype)
    t = dev.native_tensor(q.shape, qdtype, q.data)
    assert dev.tensor_support(q.shape, qdtype).size == 768 * qdtype.bytes_per_element
    assert (t.dtype, t.shape, t.gpu_address) == (q.data.dtype, q.data.shape, q.data.gpu_address)


def test_a_packed_type_is_not_its_bytes(dev):
    needs(dev, INT4)
    with dev.command_buffer() as cb:
        cb.dispatch_groups(TAKES_INT4, [dev.native_tensor((2, 256), INT4)], 1)
        with pytest.raises(fr.BindError, match="takes a native INT4 tensor, but was given u8"):
            cb.dispatch_groups(TAKES_INT4, [dev.native_tensor((2, 128), fr.u8)], 1)
    dev.synchronize()


def test_readiness_names_kernels_that_matmul_runs(dev):
    for qdtype, ready in dev.quant_readiness().items():
        w = dev.quantize(np.ones((64, 64)), qdtype)
        with dev.profile() as profile, dev.command_buffer() as cb:
            for rows in 1, 64:
                fr.ops.matmul(cb, dev.zeros((rows, 64)), w, dev.empty((rows, 64)))
        assert {t.name for t in profile.timings} == {ready.decode_kernel, ready.prefill_kernel}


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "message"),
    [
        ((), fr.f32, fr.BindError, "rank is 0.*1 to 16"),
        ((1,) * 17, fr.f32, fr.BindError, "rank is 17.*1 to 16"),
        ((4, 0), fr.f32, fr.BindError, "cannot be empty"),
        ((4, -1), fr.f32, fr.BindError, "-1"),
        ((4,), fr.i64, fr.BindError, "cannot be i64"),
        ((4,), fr.bool_, fr.BindError, "cannot be bool_"),
        ((4, 128), INT4, fr.BindError, "multiple of 256"),
        ((4, 96), FP8, fr.BindError, "multiple of 128"),
        ((48,), FP8, fr.BindError, "multiple of 32"),
        ((2**30, 2**30), fr.u8, fr.OutOfMemoryError, "limit"),
        ((4,), 3, TypeError, "dtype"),
    ],
)
def test_bad_layouts(dev, shape, dtype, error, message):
    for call in dev.tensor_support, dev.native_tensor:
        with pytest.raises(error, match=message):
            call(shape, dtype)


@refused_on_classic_metal
def test_bad_places(dev):
    room = dev.tensor_support((3, 5), fr.i32)
    large = dev.buffer(room.size + 4096)
    with fr.Device(dev.backend) as other:
        for buffer, offset, message in [
            (dev.buffer(room.size - 1), 0, "does not lie within"),  # though the pool rounds it up
            (large.view(fr.u8, room.size), room.align, "does not lie within"),
            (large, -room.align, "does not lie within"),
            (large, 2**64, "does not lie within"),
            (large, 2, "not aligned"),
            (large.view(fr.i32, (4, 6)).T, 0, r"contiguous\(\)"),
            (None, 64, "no buffer"),
            (other.buffer(4096), 0, "another device"),
        ]:
            with pytest.raises(fr.BindError, match=message):
                dev.native_tensor((3, 5), fr.i32, buffer, offset)
    with pytest.raises(TypeError, match="Buffer or a Tensor"):
        dev.native_tensor((3, 5), fr.i32, bytes(60))
    with pytest.raises(fr.StateError):
        other.tensor_support((3, 5), fr.i32)


@refused_on_classic_metal
def test_bad_bindings(dev):
    t, cb = dev.native_tensor((3, 5), fr.i32), dev.command_buffer()
    for given in dev.zeros((3, 5), fr.i32), t[:], t.buffer, fr.Write(t, 4), bytes(60):
        with pytest.raises(fr.BindError, match="whole native tensor"):
            cb.dispatch_groups(RAMP, [given, 1], 1)
    with pytest.raises(fr.BindError, match="takes i32"):
        cb.dispatch_groups(RAMP, [dev.native_tensor((3, 5), fr.f32), 1], 1)

    with fr.Device(dev.backend) as other:
        foreign = other.native_tensor((3, 5), fr.i32)
        stale = dev.native_tensor((3, 5), fr.i32).resource_id
        for number in 0, -1, 2**64, stale, foreign.resource_id:
            with pytest.raises(fr.BindError, match="no live native tensor"), dev.binder() as b:
                b.bind_resource_id(number, 0)
    for slot in 31, -1, 2**64:
        with pytest.raises(fr.BindError, match="0 to 30"), dev.binder() as b:
            b.bind_resource_id(t.resource_id, slot)
    with dev.binder() as b:
        b.bind_resource_id(t.resource_id, 30)
