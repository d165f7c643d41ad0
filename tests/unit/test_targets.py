"""Generated code on every instruction set and compiler, whatever this machine runs by default."""

import re

import numpy as np
import pytest

import ferrule as fr
from ferrule._compile.emit import cuda
from ferrule._compile.emit.cpu import pieces
from ferrule.ir._strides import with_strides
from programs import Case, generate, interpret, seeds
from programs.functions import FUNCTIONS, assert_within_ulps, points
from programs.targets import compiler_or_skip
from shared_arrays import mixer

pytestmark = pytest.mark.slow


def check(target, case):
    target.run(case).assert_equals(interpret(case), case.program)


def test_programs_match_the_interpreter(target, subtests):
    for seed in seeds(4, target.first_seed + 2):
        with subtests.test(seed=seed):
            check(target, generate(seed, statements=16))


@fr.kernel(workgroup_size=64)
def shift_rows(x: fr.In[fr.i16], out: fr.Out[fr.i64], count: fr.i32):
    for i in range(fr.local_id() - 5, count, 64):
        if i >= 0:
            out[i] = x[i] * 2


@pytest.mark.parametrize("width", [3, 32, 75])
def test_a_flat_array_over_rows_with_a_pitch(target, width):
    """The runner knows no views, so their words of the argument block go as scalars."""
    strides = [fr.ir.DeclareStrides(name, 2, contiguous_rows=True) for name in ("x", "out")]
    program = with_strides(shift_rows.program, strides)
    x, out = np.arange(9 * 80, dtype=np.int16).reshape(9, 80), np.zeros((9, 90), np.int64)
    shift = (width - 1).bit_length() - 1
    row = [1, width, shift << 32 | -(-(1 << 32 + shift) // width)]
    args = [
        x.ravel(),
        *np.uint64([80, *row]),
        out.ravel(),
        *np.uint64([90, *row]),
        np.int32(9 * width),
    ]
    outcome = target.run(Case(program, args, (64, 1, 1), (64, 1, 1)))
    out[:, :width] = 2 * x[:, :width]
    assert "fr_gang_in_row(&" in target.compiler.source(program) and not outcome.faulted
    np.testing.assert_array_equal(outcome.args[5], out.ravel())


def test_a_kernel_that_is_cut_into_pieces(target, subtests, monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))  # the key does not see the patch below
    monkeypatch.setattr(pieces, "MAX_WHOLE", 0)
    monkeypatch.setattr(pieces, "MAX_PIECE", 200)
    monkeypatch.setattr(pieces, "MAX_DOUBLED", 1000)
    for seed in seeds(1, target.first_seed + 500 + target.first_seed // 1000):
        with subtests.test(seed=seed):
            case = generate(seed)
            assert "fr_piece1" in target.compiler.source(case.program)
            check(target, case)


def test_functions_and_half_precision(target):
    functions = tuple(function for function, _, _ in FUNCTIONS.values())

    @fr.kernel
    def apply(x: fr.In[fr.f32], out: fr.Out[fr.f32, 2], halves: fr.InOut[fr.f16]):
        i = fr.global_id()
        for j in range(len(functions)):
            out[j, i] = functions[j](x[i])
        out[len(functions), i] = halves[i]
        halves[i] = x[i]

    x = points()
    halves = np.resize(np.random.default_rng(0).permutation(2**16).astype(np.uint16), len(x))
    args = [x, np.zeros((len(functions) + 1, len(x)), np.float32), halves.view(np.float16)]
    _, (*results, widened), narrowed = target.run(
        Case(apply.program, args, (len(x), 1, 1), (256, 1, 1))
    ).args
    with np.errstate(all="ignore"):
        for got, (_, reference, ulps) in zip(results, FUNCTIONS.values(), strict=True):
            assert_within_ulps(got, reference(x.astype(np.float64)), ulps)
        np.testing.assert_array_equal(widened, args[2].astype(np.float32))
        np.testing.assert_array_equal(narrowed, x.astype(np.float16))


@fr.kernel(workgroup_size=64)
def gemv(w: fr.In[fr.bf16, 2], x: fr.In[fr.f32], y: fr.Out[fr.f32]):
    row, total = fr.global_id() // 32, 0.0
    for k in range(fr.lane_id(), len(x), 32):
        total = fr.fma(w[row, k], x[k], total)
    y[row] = fr.simd_sum(total)


def test_kernels_are_really_vectorised(target):
    rng = np.random.default_rng(0)
    w, x = rng.integers(-8, 8, (4, 77)).astype(fr.bf16), rng.integers(-8, 8, 77).astype(np.float32)
    check(target, Case(gemv.program, [w, x, np.zeros(4, np.float32)], (128, 1, 1), (64, 1, 1)))
    packed, scalar = {
        "avx512": (r"vfmadd\d+ps.*zmm", r"vfmadd\d+ss"),
        "avx2": (r"vfmadd\d+ps.*ymm", r"vfmadd\d+ss"),
        "neon": (r"fmla\s+v\d+\.4s", r"fmadd\s+s\d"),
        "sse2": (r"addps", r"mulss"),  # it has no fused multiply-add
    }[target.isa]
    code = target.disassemble(gemv.program)
    assert re.search(packed, code) and not re.search(scalar, code)
    assert "fr_gather" not in target.compiler.source(gemv.program).partition("FR_ENTRY {")[2]


@pytest.mark.parametrize(
    ("architecture", "driver_version", "count"),
    [("sm_75", 0, 6), ("sm_90a", 0, 6), ("sm_70", 12040, 2), ("sm_90a", 12040, 1)],
)
def test_programs_compile_through_nvrtc(architecture, driver_version, count):
    compiler = compiler_or_skip("cuda", architecture, driver_version)
    for seed in seeds(count, first=int(architecture[3:5])):
        assert compiler.build(generate(seed).program).image.startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_120"])
def test_large_shared_arrays_compile_through_nvrtc(architecture):
    for dynamic in 0, 256:
        assert (
            compiler_or_skip("cuda", architecture).build(mixer(60 << 10, dynamic).program).image[:4]
            == b"\x7fELF"
        )


def test_programs_compile_through_nvrtc_in_pieces(monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "MAX_WHOLE", 0)
    monkeypatch.setattr(cuda, "MAX_PIECE", 100)
    compiler = compiler_or_skip("cuda", "sm_90a")
    for seed in seeds(4, first=300):
        program = generate(seed).program
        assert "noinline" in compiler.source(program)
        assert compiler.build(program).image.startswith(b"\x7fELF")
