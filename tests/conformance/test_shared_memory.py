"""Static shared arrays up to the device's limit, alone and beside dynamic ones."""

import pytest

import ferrule as fr
from common import values
from shared_arrays import THREADS, mixed, mixer


@pytest.mark.parametrize("dynamic", [0, 1024])
@pytest.mark.parametrize("wanted", [48 << 10, (48 << 10) + 16, 1 << 20])
def test_large_static_arrays(dev, wanted, dynamic):
    static, groups = min(wanted, dev.limits.max_threadgroup_memory - dynamic), 3
    kernel, sizes = mixer(static, dynamic), [dynamic] if dynamic else []
    # On CUDA: a plain launch, a patched chain of them, and a tape's graph.
    for dispatches, as_tape in (1, False), (8, False), (8, False), (2, True):
        outs, cb = dev.zeros((dispatches, groups * THREADS), fr.u32), dev.command_buffer()
        for out in outs:
            cb.dispatch_groups(kernel, [out], groups, threadgroup_memory=sizes)
        cb.capture().replay() if as_tape else cb.commit()
        assert values(outs) == [mixed(static, dynamic, groups)] * dispatches


def test_past_the_limit(dev):
    limit, out, cb = dev.limits.max_threadgroup_memory, dev.zeros(64, fr.u32), dev.command_buffer()
    with pytest.raises(fr.DispatchError, match=f"{limit + 16} bytes.* {limit}"):
        cb.dispatch_groups(mixer(limit - 1024, 1024), [out], 1, threadgroup_memory=[1040])
    if dev.backend == "cuda":
        with pytest.raises(fr.CompileError, match=f"{limit + 16} bytes.* {limit}"):
            dev.pipeline(mixer(limit + 16, 0))


def test_a_native_cuda_kernels_own_arrays_count_towards_the_limit(dev):
    if dev.backend != "cuda":
        pytest.skip("the source is CUDA's")
    source = """extern "C" __global__ void own(unsigned* out) {
      __shared__ volatile unsigned tile[256];
      tile[threadIdx.x] = threadIdx.x;
      __syncthreads();
      out[threadIdx.x] = tile[255 - threadIdx.x];
    }"""
    kernel = fr.NativeKernel("own", [fr.Out[fr.u32]], cuda=source, dynamic_shared=1)
    limit, out, cb = dev.limits.max_threadgroup_memory, dev.zeros(256, fr.u32), dev.command_buffer()
    with pytest.raises(fr.DispatchError, match=f"{limit + 1024} bytes.* {limit}"):
        cb.dispatch_groups(kernel, [out], 1, 256, threadgroup_memory=[limit])
    cb.dispatch_groups(kernel, [out], 1, 256, threadgroup_memory=[limit - 1024])
    cb.commit()
    assert values(out) == list(reversed(range(256)))
