"""What only the CPU's lowering of tiles does: borrowed rows, skipped padding, one gang, and AMX."""

import platform
import re
import shutil
import subprocess
from typing import Any

import numpy as np
import pytest

import ferrule as fr
from ferrule._compile.compiler import Compiler
from ferrule._compile.emit.cpu import pieces
from ferrule._compile.toolchain import cpu
from programs.tile_methods import device_with

pytestmark = pytest.mark.slow


@pytest.fixture
def dev():
    with device_with("cpu", "vectors") as dev:
        yield dev


@fr.kernel(workgroup_size=32)
def padded(a: fr.In[Any, 2], b: fr.In[Any, 2], out: fr.InOut[Any, 2], *, K, fill, transposed):
    sums = fr.tile_load(out, (0, 0), (48, 112))
    for k in range(0, 2 * K, K):
        left = fr.tile_load(a, (0, k), (48, K), fill)
        if transposed:
            right = fr.tile_load(b, (0, k), (112, K), fill).T
        else:
            right = fr.tile_load(b, (k, 0), (K, 112), fill)
        sums = fr.dot(left, right, sums)
    fr.tile_store(out, (0, 0), sums)


@pytest.mark.parametrize(
    ("dtype", "depth", "fill", "transposed"),
    [(fr.bf16, 96, 0, True), (fr.f16, 48, 2, False), (fr.i8, 80, 0, False), (fr.i8, 16, 2, True)],
)
def test_skipped_padding_has_the_product_of_the_fill(multiplier, dtype, depth, fill, transposed):
    dev, rng = multiplier, np.random.default_rng(0)
    kernel = padded.specialize(K=depth, fill=fill, transposed=transposed)
    sizes = zip([*range(11), 15, 16, 31, 32, 47, 48], [1, 16, 33, 112, 0, 95] * 3, strict=False)
    for number, (rows, columns) in enumerate(sizes):
        terms = (1, depth + 17, 2 * depth, 33)[number % 4]
        a, b = np.full((48, 2 * depth), float(fill)), np.full((2 * depth, 112), float(fill))
        for inside in a[:rows, :terms], b[:terms, :columns]:
            inside[...] = rng.integers(-128, 128, inside.shape)
        if dtype is not fr.i8 and number % 2 and rows and columns:
            a[0, 0] = b[0, 0] = np.inf  # times a fill of 0, this is NaN
        start = rng.integers(-9, 9, (48, 112))
        right = b[:terms, :columns].T if transposed else b[:terms, :columns]
        out = dev.tensor(start, fr.i32 if dtype is fr.i8 else fr.f32)
        kernel[32](dev.tensor(a[:rows, :terms], dtype), dev.tensor(right.copy(), dtype), out)
        with np.errstate(invalid="ignore"):
            want = start + (a[:, :, None] * b).sum(1)
        np.testing.assert_array_equal(out.numpy(), want, f"{rows} x {terms} x {columns}")


@fr.kernel(workgroup_size=32)
def decoded(data: fr.In[Any, 2], scales: fr.In[Any, 2], out: fr.Out[fr.f32, 2], k: fr.i32, *, T):
    identity = T(fr.tile_index((64, 1), 0) == fr.tile_index((1, 64), 1))
    weights = fr.tile_load_quantized(data, scales, (-3, k), (48, 64), T)
    fr.tile_store(out, (0, 0), fr.dot(identity, weights.T))


@pytest.mark.parametrize(
    ("qdtype", "dtype"), list(zip(fr.QuantDType, (fr.f32, fr.bf16, fr.f16), strict=True))
)
def test_quantized_weights_are_decoded_into_panels(multiplier, qdtype, dtype):
    q = multiplier.quantize(np.random.default_rng(0).standard_normal((21, 96)), qdtype)
    values = np.pad(q.dequantize().astype(dtype).astype(np.float32), ((3, 24), (32, 64)))
    out = multiplier.empty((64, 48))
    for k in 0, 64, -32, 5, 96:
        decoded.specialize(T=dtype)[32](q.data, q.scales, out, k)
        np.testing.assert_array_equal(out.numpy().T, values[:, 32 + k : 96 + k])


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="x86")
@pytest.mark.parametrize(("dtype", "product"), [(fr.bf16, "tdpbf16ps"), (fr.i8, "tdpbssd")])
def test_amx_instructions_are_encoded_as_the_assembler_would(amx_for_all, tmp_path, dtype, product):
    @fr.kernel(workgroup_size=32)
    def square(x: fr.In[dtype, 2], out: fr.Out[fr.f32, 2]):
        t = fr.tile_load(x, (0, 0), (64, 64))
        fr.tile_store(out, (0, 0), fr.dot(t, t))

    compiler = Compiler("cpu", "avx512")
    compiler.tile_method = "amx"
    (library := tmp_path / "kernel.so").write_bytes(compiler.build(square.program).image)
    code = subprocess.check_output(["objdump", "-d", library], text=True)
    found = {" ".join(line.split()) for line in re.findall(r"\t((?:tile|tdp|ldtile).*)", code)}
    assert found == {
        *("ldtilecfg (%rax)", "tilerelease"),
        *(f"tilezero %tmm{n}" for n in range(4)),
        *(f"tileloadd (%rax,%rdx,1),%tmm{n}" for n in (4, 5)),
        *(f"tileloaddt1 (%rax,%rdx,1),%tmm{n}" for n in (6, 7)),
        *(f"{product} %tmm{6 + n % 2},%tmm{4 + n // 2},%tmm{n}" for n in range(4)),
        *(f"tilestored %tmm{n},(%rax,%rdx,1)" for n in range(4)),
    }


@pytest.mark.parametrize("allowed", [True, False])
def test_amx_needs_the_systems_permission(monkeypatch, allowed):
    monkeypatch.delenv("FERRULE_CPU_ISA", raising=False)
    monkeypatch.setattr(cpu, "_processor", lambda: [*cpu.ISAS["avx512"].needs, "amx_bf16"])
    monkeypatch.setattr(cpu, "_may_use_amx", lambda: allowed)
    assert cpu.CpuToolchain("native").tile_methods() == ("amx",) * allowed + ("vectors",)


def test_a_tile_keeps_its_values_when_another_parameter_overwrites_them(dev):
    @fr.kernel(workgroup_size=32)
    def move(x: fr.In[fr.f32, 2], same: fr.Out[fr.f32, 2], out: fr.Out[fr.f32, 2]):
        t = fr.tile_load(x, (0, 0), (16, 16))
        fr.tile_store(same, (0, 0), fr.tile((16, 16), 0.0))
        fr.tile_store(out, (0, 0), t + 1)

    values = np.arange(256.0).reshape(16, 16)
    x, out = dev.tensor(values), dev.empty((16, 16))
    move[32](x, x, out)
    assert (out.numpy() == values + 1).all() and not x.numpy().any()


@fr.kernel(workgroup_size=96)
def counted(out: fr.InOut[fr.i32, 2], *, prints):
    fr.tile_store(out, (0, 0), fr.tile_load(out, (0, 0), (16, 16)) + 1)
    if prints:
        print("here")


@pytest.mark.parametrize("prints", [False, True])
def test_a_step_runs_once_and_a_print_in_every_thread(dev, capsys, prints):
    kernel, out = counted.specialize(prints=prints), dev.zeros((16, 16), fr.i32)
    kernel[96](out).wait()
    assert (out.numpy() == 1).all() and capsys.readouterr().out == "here\n" * 96 * prints
    assert ("struct FrGang" in dev.pipeline(kernel).source) == prints


def test_tiles_on_the_heap_in_a_kernel_that_is_cut(monkeypatch, tmp_path):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pieces, "MAX_WHOLE", 0)
    monkeypatch.setattr(pieces, "MAX_PIECE", 200)

    @fr.kernel(workgroup_size=(8, 8))
    def rotate(x: fr.InOut[fr.i64, 3]):
        x[0, fr.local_id(1), fr.local_id(0)] += 1
        a, b = fr.tile_load(x, (0, 0, 0), (256, 256)), fr.tile_load(x, (1, 0, 0), (256, 256))
        c, d, e, f, g = a + b, a - b, a * b, a ^ b, a | b
        fr.tile_store(x, (0, 0, 0), b)
        fr.tile_store(x, (1, 0, 0), c + d * e + f * g + a)

    a, b = values = np.random.default_rng(0).integers(-99, 99, (2, 256, 256))
    with device_with("cpu", "vectors") as dev:
        x = dev.tensor(values, fr.i64)
        with dev.command_buffer() as cb:
            cb.dispatch_groups(rotate, [x], 1)
        a[:8, :8] += 1
        assert (x.numpy() == [b, a + b + (a - b) * a * b + (a ^ b) * (a | b) + a]).all()
        source = dev.pipeline(rotate).source
    assert "FR_ON_HEAP(u8, tile_bytes" in source and "fr_piece1(frame" in source


@pytest.mark.parametrize("columns", [16, 64])
def test_exponentials_erf_and_roundings_have_the_bits_that_a_thread_gets(dev, columns):
    @fr.kernel(workgroup_size=32)
    def both(x: fr.In[fr.f32, 2], tiles: fr.Out[fr.f32, 3], threads: fr.Out[fr.f32, 3]):
        top = 32 * fr.group_id()
        t, row = fr.tile_load(x, (top, 0), (32, columns)), fr.global_id()
        results = fr.exp(t), fr.exp2(t), fr.bf16(fr.exp(t)), fr.f16(t)
        for n in range(4):
            fr.tile_store(tiles, (n, top, 0), results[n])
        fr.tile_store(tiles, (4, top, 0), fr.erf(t / 30))
        for c in range(columns):
            e = x[row, c]
            threads[0, row, c], threads[1, row, c] = fr.exp(e), fr.exp2(e)
            threads[2, row, c], threads[3, row, c] = fr.bf16(fr.exp(e)), fr.f16(e)
            threads[4, row, c] = fr.erf(e / 30)

    x = np.linspace(-160, 130, 1 << 15, dtype=np.float32)
    x[::997] = np.resize([np.nan, np.inf, -np.inf, -0.0, 1e-41, -3e38], len(x[::997]))
    x = dev.tensor(x.reshape(-1, columns))
    tiles, threads = dev.empty((5, *x.shape)), dev.empty((5, *x.shape))
    both[len(x)](x, tiles, threads)
    np.testing.assert_array_equal(tiles.numpy(), threads.numpy())


def test_padding_that_only_the_values_show(multiplier):
    """The left operand is computed, so its equal rows and its infinities are found by looking."""

    @fr.kernel(workgroup_size=32)
    def doubled(a: fr.In[fr.bf16, 2], b: fr.In[fr.bf16, 2], out: fr.Out[fr.f32, 2]):
        left = fr.bf16(2 * fr.tile_load(a, (0, 0), (48, 64)))
        fr.tile_store(out, (0, 0), fr.dot(left, fr.tile_load(b, (0, 0), (64, 32))))

    dev, rng = multiplier, np.random.default_rng(0)
    b, out = np.pad(rng.integers(1, 9, (9, 32)), ((0, 55), (0, 0))), dev.empty((48, 32))
    for distinct, infinite in (0, None), (3, (1, 63)), (20, (47, 32)), (46, None), (47, (0, 33)):
        a = rng.integers(-9, 9, (48, 64)).astype(float)
        a[distinct:] = a[distinct]
        if infinite:
            a[infinite] = np.inf
        doubled[32](dev.tensor(a, fr.bf16), dev.tensor(b[:9], fr.bf16), out)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(out.numpy(), (2 * a[:, :, None] * b).sum(1))
