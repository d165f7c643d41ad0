"""Checks of the kernel language. They test this machine's compiler on the code that we emit."""

import contextlib
import io
import math
from typing import Any, Literal

import numpy as np

import ferrule as fr
from ferrule._selftest.check import Check, expect, expect_error, normal

Two = Literal[2]


@fr.kernel
def _count_visits(visits: fr.InOut[fr.i32, Literal[3]]) -> None:
    visits[fr.global_id(2), fr.global_id(1), fr.global_id(0)] += 1


def exact_grids(dev: fr.Device) -> None:
    visits = dev.zeros((5, 11, 37), fr.i32)
    with dev.command_buffer() as cb:
        cb.dispatch_threads(_count_visits, [visits], (37, 11, 5), (8, 4, 2))
        cb.dispatch_groups(_count_visits, [visits], (1, 11, 5), (37, 1, 1))
    expect(visits, 2)


@fr.kernel(workgroup_size=(32, 2))
def _number_threads(out: fr.InOut[fr.i32, Two], trips: fr.i32) -> None:
    number = fr.global_id(1) * fr.group_count(0) * 32 + fr.global_id(0)
    if out[fr.global_id(1), fr.global_id(0)]:  # never, but Metal must count the loop as work
        for turn in range(trips):
            number ^= turn
    out[fr.global_id(1), fr.global_id(0)] = number


def sliced_grids(dev: fr.Device) -> None:
    rows, columns = 5, 768 * dev.limits.compute_units
    out = dev.zeros((rows, columns), fr.i32)
    _number_threads[columns, rows](out, 2**24)
    expect(out, np.arange(rows * columns).reshape(rows, columns))


@fr.kernel
def _integers(a: fr.In[fr.i32], b: fr.In[fr.i32], out: fr.Out[fr.i64, Two]) -> None:
    i = fr.global_id()
    out[0, i], out[1, i] = a[i] // b[i], a[i] % b[i]
    out[2, i], out[3, i] = a[i] << b[i], a[i] >> b[i]
    out[4, i], out[5, i] = a[i] * b[i], fr.i64(a[i]) * b[i] // 7


def integer_arithmetic(dev: fr.Device) -> None:
    edges = np.array([0, 1, -1, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31)], np.int32)
    a, b = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    out = dev.empty((6, len(a)), fr.i64)
    with dev.command_buffer() as cb:
        cb.dispatch(_integers, [dev.tensor(a), dev.tensor(b), out], len(a))
    with np.errstate(all="ignore"):
        expect(out, [a // b, a % b, a << b, a >> b, a * b, a.astype(np.int64) * b // 7])


@fr.kernel
def _functions(x: fr.In[fr.f32], out: fr.Out[fr.f32, Two]) -> None:
    i = fr.global_id()
    out[0, i], out[1, i], out[2, i] = fr.exp(-abs(x[i])), fr.log(x[i]), fr.rsqrt(abs(x[i]) + 1)
    out[3, i], out[4, i], out[5, i] = fr.tanh(x[i]), fr.sin(x[i]), fr.cos(x[i])
    out[6, i], out[7, i] = fr.erf(x[i]), fr.isnan(x[i])


def math_functions(dev: fr.Device) -> None:
    given = np.append(3 * normal(500), [0, 100, -100, 32000, np.inf, -np.inf, np.nan])
    t, out = dev.tensor(given), dev.empty((8, len(given)), fr.f32)
    with dev.command_buffer() as cb:
        cb.dispatch(_functions, [t, out], len(given))
    x = t.numpy().astype(np.float64)
    with np.errstate(all="ignore"):
        wanted = [
            np.exp(-abs(x)),
            np.log(x),
            (abs(x) + 1) ** -0.5,
            np.tanh(x),
            np.sin(x),
            np.cos(x),
        ]
    for row, values in enumerate([*wanted, np.vectorize(math.erf)(x), np.isnan(x)]):
        expect(out[row], values, 2e-6)


@fr.kernel
def _narrow(x: fr.In[fr.f32], a: fr.Out[fr.f16], b: fr.Out[fr.bf16], c: fr.Out[fr.i8]) -> None:
    i = 4 * fr.global_id()
    values = fr.load(x, i, 4)
    fr.store(a, i, values)
    fr.store(b, i, values)
    fr.store(c, i, values)


def narrow_types(dev: fr.Device) -> None:
    x = 100 * normal(1024)
    a, b, c = (dev.empty(len(x), dtype) for dtype in (fr.f16, fr.bf16, fr.i8))
    with dev.command_buffer() as cb:
        cb.dispatch(_narrow, [dev.tensor(x), a, b, c], len(x) // 4)
    expect(a, x.astype(fr.f16.dtype))
    expect(b, x.astype(fr.bf16.dtype))
    expect(c, x.clip(-128, 127).astype(np.int8))


@fr.kernel(workgroup_size=128)
def _cooperate(x: fr.In[fr.i32], out: fr.Out[fr.i32, Two]) -> None:
    i, place = fr.global_id(), fr.local_id()
    fixed, sized = fr.shared(fr.i32, 128), fr.shared(fr.i32)
    fixed[place], sized[place] = x[i], 2 * x[i]
    fr.barrier()
    out[0, i] = fixed[127 - place] + sized[place ^ 64]
    out[1, i], out[2, i] = fr.simd_sum(x[i]), fr.simd_max(x[i])
    out[3, i] = fr.simd_shuffle(x[i], 31 - fr.lane_id())


def shared_memory_and_simd(dev: fr.Device) -> None:
    x = (1000 * normal(1024)).astype(np.int32)
    out = dev.empty((4, len(x)), fr.i32)
    with dev.command_buffer() as cb:
        cb.dispatch_groups(_cooperate, [dev.tensor(x), out], 8, threadgroup_memory=[512])
    i, lanes = np.arange(len(x)), x.reshape(-1, 32)
    sums, tops = lanes.sum(1).repeat(32), lanes.max(1).repeat(32)
    expect(out, [x[i ^ 127] + 2 * x[i ^ 64], sums, tops, x[i ^ 31]])


@fr.kernel
def _tally(x: fr.In[fr.i32], cells: fr.InOut[fr.i32], total: fr.InOut[fr.f32]) -> None:
    value = x[fr.global_id()]
    fr.atomic_add(cells, 0, value)
    fr.atomic_min(cells, 1, value)
    fr.atomic_max(cells, 2, value)
    if fr.atomic_cas(cells, 3, 0, 1) == 0:
        fr.atomic_add(cells, 4, 1)
    fr.atomic_add(total, 0, 0.5)


def atomics(dev: fr.Device) -> None:
    x = (1000 * normal(50_000)).astype(np.int32)
    cells, total = dev.zeros(5, fr.i32), dev.zeros(1, fr.f32)
    with dev.command_buffer() as cb:
        cb.dispatch(_tally, [dev.tensor(x), cells, total], len(x))
    expect(cells, [x.sum(), x.min(), x.max(), 1, 1])
    expect(total, len(x) / 2)


_NUMBER = fr.NativeKernel(
    "number",
    [fr.TensorArg[fr.i32], fr.i32],
    workgroup_size=5,
    metal="""
        #include <metal_tensor>
        kernel void number(metal::tensor<device int, metal::dextents<int, 2>> t [[buffer(0)]],
                           constant int& first [[buffer(1)]], uint i [[thread_position_in_grid]]) {
          const int width = t.get_extent(0);
          t[metal::array<int, 2>{int(i) % width, int(i) / width}] = first + int(i);
        }""",
    cuda="""
        extern "C" __global__ void number(int* t, int first) {
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          t[i] = first + i;
        }""",
    cpu="""
        void number(int* t, int first, const FrGroup* group) {
          for (int i = 5 * group->id[0]; i < 5 * group->id[0] + 5; ++i) t[i] = first + i;
        }""",
)


def native_tensors(dev: fr.Device) -> str | None:
    if dev._path == "classic":
        expect_error(fr.UnavailableError, lambda: dev.native_tensor((3, 5), fr.i32))
        return "refused, since classic Metal has none"
    offset = dev.tensor_support((3, 5), fr.i32).align
    own = dev.native_tensor((3, 5), fr.i32)
    backed = dev.native_tensor((3, 5), fr.i32, dev.buffer(offset + 4096), offset)
    with dev.command_buffer() as cb:
        cb.dispatch_groups(_NUMBER, [own, 10], 3)
        with cb.binder() as b:
            b.set_pipeline(_NUMBER)
            b.bind_resource_id(backed.resource_id, 0)
            b.bind_i32(-4, 1)
            b.dispatch(3, 5)
    expect(own, np.arange(10, 25).reshape(3, 5))
    expect(backed, np.arange(-4, 11).reshape(3, 5))
    return None


@fr.kernel
def _complain(x: fr.In[fr.i64]) -> None:
    i = fr.global_id()
    if i % 100 == 0:
        print(f"x[{i}] is", x[i])
    assert i != 250, "the last word"


def print_and_assert(dev: fr.Device) -> None:
    x = dev.arange(2**40, 2**40 + 300)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        expect_error(fr.KernelError, _complain[300](x).wait)
    lines = [f"x[{i}] is {2**40 + i}" for i in (0, 100, 200)]
    expect(sorted(printed.getvalue().splitlines()) == lines, True)


@fr.kernel(workgroup_size=128)
def _centred_product(a: fr.In[Any, Two], b: fr.In[Any, Two], out: fr.Out[fr.f32, Two]) -> None:
    top = fr.group_id() * 64
    sums = fr.tile((64, 48), a.dtype(0) * 0)
    for k in range(0, a.shape[1], 32):
        rows, columns = fr.tile_load(a, (top, k), (64, 32)), fr.tile_load(b, (k, 0), (32, 48))
        sums = fr.dot(rows, columns, sums)
    fr.tile_store(out, (top, 0), sums - fr.row_max(sums))


def tiles(dev: fr.Device) -> str:
    a, b = ((30 * normal(*shape)).clip(-128, 127).round() for shape in ((70, 99), (99, 48)))
    product, out = a @ b, dev.empty((70, 48), fr.f32)
    for dtype in fr.f32, fr.f16, fr.bf16, fr.i8:
        with dev.command_buffer() as cb:
            cb.fill(out, math.nan)
            cb.dispatch_groups(
                _centred_product, [dev.tensor(a, dtype), dev.tensor(b, dtype), out], 2
            )
        expect(out, product - product.max(1, keepdims=True))
    return dev._tile_method


CHECKS: list[Check] = [
    exact_grids,
    sliced_grids,
    integer_arithmetic,
    math_functions,
    narrow_types,
    shared_memory_and_simd,
    atomics,
    tiles,
    native_tensors,
    print_and_assert,
]
