"""Hand-written kernels, in each backend's entry convention."""

import numpy as np
import pytest

import ferrule as fr
from programs.running import run

SCALE = fr.NativeKernel(
    "scale",
    [fr.In[fr.f32], fr.Out[fr.f32], fr.u32, fr.f32, fr.i8, fr.i64],
    metal="""
#include <metal_stdlib>
kernel void scale(device const float* x [[buffer(0)]], device float* y [[buffer(1)]],
                  constant uint& n [[buffer(2)]], constant float& a [[buffer(3)]],
                  constant char& b [[buffer(4)]], constant long& c [[buffer(5)]],
                  uint i [[thread_position_in_grid]]) {
  if (i < n) y[i] = a * x[i] + b + (c >> 40);
}""",
    cuda="""
extern "C" __global__ void scale(const float* x, float* y, unsigned n, float a, signed char b,
                                 long long c) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + b + (c >> 40);
}""",
    cpu="""
void scale(const float* x, float* y, unsigned n, float a, signed char b, long long c,
           const FrGroup* group) {
  const unsigned first = group->id[0] * group->size[0];
  for (unsigned i = first; i < first + group->size[0] && i < n; ++i)
    y[i] = a * x[i] + b + (c >> 40);
}""",
    workgroup_size=64,
)


def test_arrays_and_scalars_of_each_width(dev):
    x = np.arange(1000, dtype=np.float32)
    got = run(dev, SCALE, x, np.zeros_like(x), 900, 0.5, -3, -(5 << 40), threads=900)
    assert got.tolist() == (x[:900] * 0.5 - 8).tolist() + [0] * 100
    assert "a * x[i] + b" in dev.pipeline(SCALE).source


def test_it_always_runs_whole_groups(dev):
    x = np.ones(200, np.float32)
    got = run(dev, SCALE, x, np.zeros_like(x), 200, 1.0, 0, 0, threads=65)
    assert got.tolist() == [1] * 128 + [0] * 72


def test_its_signature_is_checked(dev):
    with pytest.raises(fr.BindError):
        run(dev, SCALE, np.zeros(1, np.int32), np.zeros(1, np.float32), 1, 1.0, 0, 0)


def test_grids_and_dynamic_shared_memory(dev):
    kernel = fr.NativeKernel(
        "number",
        [fr.Out[fr.u32]],
        metal="""
#include <metal_stdlib>
kernel void number(device uint* out [[buffer(0)]], threadgroup uint* tile [[threadgroup(0)]],
                   uint3 id [[threadgroup_position_in_grid]], uint3 n [[threadgroups_per_grid]]) {
  tile[3] = id.x + 10 * id.y + 100 * id.z;
  out[(id.z * n.y + id.y) * n.x + id.x] = tile[3];
}""",
        cuda="""
extern "C" __global__ void number(unsigned* out) {
  extern __shared__ unsigned tile[];
  tile[3] = blockIdx.x + 10 * blockIdx.y + 100 * blockIdx.z;
  out[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = tile[3];
}""",
        cpu="""
void number(unsigned* out, unsigned* tile, const FrGroup* g) {
  tile[3] = g->id[0] + 10 * g->id[1] + 100 * g->id[2];
  out[(g->id[2] * g->count[1] + g->id[1]) * g->count[0] + g->id[0]] = tile[3];
}""",
        workgroup_size=1,
        dynamic_shared=1,
    )
    got = run(dev, kernel, np.zeros(24, np.uint32), groups=(4, 3, 2), threadgroup_memory=[16])
    assert got.tolist() == [x + 10 * y + 100 * z for z, y, x in np.ndindex(2, 3, 4)]


def storing(value, entry="put"):
    """The value stands on line 3 of each text."""
    return fr.NativeKernel(
        entry,
        [fr.Out[fr.i32]],
        metal="#include <metal_stdlib>\n"
        f"kernel void put(device int* y [[buffer(0)]]) {{\n*y = {value};\n}}",
        cuda=f'\nextern "C" __global__ void put(int* y) {{\n*y = {value};\n}}',
        cpu=f"\nvoid put(int* y, const FrGroup* group) {{\n*y = {value};\n}}",
        workgroup_size=1,
    )


def test_a_failed_compile_fails_every_time_with_the_user_s_line(dev):
    out, broken = dev.zeros(1, fr.i32), storing("misspelled")
    for _ in range(3):
        with pytest.raises(fr.CompileError, match=r"[:(]3[:)].*misspelled"):
            run(dev, broken, out)
    assert out.numpy()[0] == 0
    assert run(dev, storing(7), out)[0] == 7


def test_a_missing_entry_is_named(dev):
    with pytest.raises(fr.CompileError, match="absent"):
        dev.pipeline(storing(1, entry="absent"))


def test_it_is_cached_by_its_text(dev):
    assert [run(dev, storing(n), np.zeros(1, np.int32))[0] for n in (1, 2)] == [1, 2]
    before = dev.stats().compiles
    assert run(dev, storing(1), np.zeros(1, np.int32))[0] == 1 and dev.stats().compiles == before


def test_a_backend_without_source_says_so(dev):
    other = "cuda" if dev.backend == "cpu" else "cpu"
    with pytest.raises(fr.UnavailableError, match=f"pass {dev.backend}="):
        dev.pipeline(fr.NativeKernel("k", [], **{other: ""}))
