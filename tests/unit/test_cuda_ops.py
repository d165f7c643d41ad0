"""Every op's CUDA kernels compile through NVRTC, which needs no GPU."""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import ferrule as fr
from ferrule import ops
from ferrule._compile.compiler import Compiler
from ferrule._runtime.pipelines import Pipelines
from ferrule.ops import _tile_matmul
from impostor import Impostor
from op_plans import intercepted
from ops_reference import shifted
from programs.targets import compiler_or_skip

pytestmark = pytest.mark.slow

NOTHING = fr.NativeKernel("nothing", [], cpu="void nothing(const FrGroup* group) {}")
TUNED = {"matvec_streamed", "matvec_codes", "matvec_held"}
TUNED_FOR_HOPPER = TUNED | {"matmul_streamed", "rope_attention"}


class CheckingCompiler(Compiler):
    """Compiles each kernel with NVRTC, but returns an empty CPU kernel, which the host can load."""

    def __init__(self, target, driver_version, cpu):
        super().__init__("cuda", target, driver_version)
        self._entry, self._binary = cpu.describe(NOTHING).entry, cpu.build(NOTHING)

    def describe(self, subject):
        return dataclasses.replace(super().describe(subject), entry=self._entry)

    def build(self, subject):
        assert super().build(subject).image.startswith(b"\x7fELF")
        return self._binary


class CompilingImpostor(Impostor):
    """Compiles the kernels that are recorded on it for CUDA, and lists their names in `built`."""

    def __init__(self, target, driver_version):
        super().__init__("cuda", target)
        compiler = CheckingCompiler(target, driver_version, self._compiled.compiler)
        self._compiled, self.built = Pipelines(compiler), set()

    def _pipeline_id(self, kernel, key):
        self.built.add(kernel.__name__)
        return super()._pipeline_id(kernel, key)


def record_products(dev, cb):
    values, norm = np.ones((64, 64)), dev.empty(64)
    x, out = dev.empty((8, 64)), dev.empty((8, 64))
    for w in dev.tensor(values, fr.bf16), *(dev.quantize(values, q) for q in fr.QuantDType):
        ops.matmul(cb, x[:1], w, out[:1], residual=out[:1])
        ops.gated_matmul(cb, x[:1], w, w, out[:1], norm=norm)
        ops.embedding(cb, dev.empty(8, fr.i32), w, out)
    ops.matmul(cb, x, w, out, residual=out)
    ops.gated_matmul(cb, x, w, w, out, precision="fast")
    w = dev.empty((64, 64), fr.bf16)
    ops.gated_matmul(cb, x[:2], w[:16], w[16:32], dev.empty((2, 16)), norm=norm, precision="fast")
    ops.matmul(cb, dev.empty((70, 64), fr.bf16), w, dev.empty((70, 64)), precision="fast")
    ops.gemm_i8_dequant(cb, dev.empty((8, 33), fr.i8), dev.empty((33, 64), fr.i8), out, 0.5, norm)


def record_decode_attention(dev, cb):
    qkv, angles, caches = (
        dev.empty((1, 4, 64)),
        dev.empty((8, 32)),
        dev.empty((2, 1, 600, 64), "f16"),
    )
    ops.rope_attention(cb, qkv, angles, angles, *caches, dev.empty((1, 2, 64)), precision="fast")


def record_large_products(dev, cb, rows, x_type, format, precision):
    """A limited product and a gated one. With few rows they split their sums."""
    x, out = dev.empty((rows, 2048), x_type), dev.empty((rows, 2048), x_type)
    w = dev.empty((2048, 2048), x_type)
    if format == "int4":
        planes = dev.empty((2048, 1024), fr.u8), dev.empty((2048, 64), fr.f16)
        w = fr.QuantTensor(fr.QuantDType.INT4, *planes)
    ops.matmul(cb, x, w, out, bias=x[0], precision=precision, rows=1)
    ops.gated_matmul(cb, x, w, w, out, precision=precision)


def record_the_rest(dev, cb):
    x, out, ids = dev.empty((2, 4096)), dev.empty((2, 4096)), dev.empty(2, fr.i32)
    for op in ops.add, ops.mul, ops.silu_mul, ops.gelu_mul, ops.rms_norm:
        op(cb, x, x[0] if op is ops.rms_norm else x, out)
    ops.cast(cb, x, dev.empty(x.shape, fr.bf16))
    ops.layer_norm(cb, x, x[0], x[1], out, rows=fr.Param("rows"))
    ops.matmul(cb, x[0], x, out[0, :2], bias=x[1, :2], activation="gelu", rows=1)
    ops.sample(cb, x, ids, seed=1, top_k=5, top_p=0.9)
    ops.softmax(cb, x, out)
    ops.argmax(cb, x, ids)
    ops.sample(cb, x, ids, seed=1)

    position, angles = fr.Param("position"), dev.empty((1024, 32))
    q, mixed, qkv = (dev.empty((2, heads, 64)) for heads in (2, 2, 6))
    keys, values = dev.empty((2, 1024, 64)), dev.empty((2, 1024, 64))
    ops.rope(cb, q, angles, angles, mixed, position)
    ops.kv_store(cb, q, mixed, keys, values, position)
    ops.rope_kv_store(cb, qkv, angles, angles, q, keys, values, position)
    for rows in 1, 2:
        ops.attention(cb, q[:rows], keys, values, mixed[:rows], position)


def record_convolutions(dev, cb):
    for channels, groups in (3, 1), (256, 1), (64, 64):
        x, w = dev.empty((1, channels, 8), fr.bf16), dev.empty((64, channels // groups, 7), fr.bf16)
        ops.conv(cb, x, w, dev.empty((1, 64, 2), fr.bf16), groups=groups, precision="fast")


def record_views(dev, cb):
    x, out, w = (
        dev.empty((8, 2, 64))[:, 0],
        dev.empty((8, 2, 64))[:, 0],
        dev.empty((64, 64), fr.bf16),
    )
    for rows in 1, 8:
        ops.matmul(cb, x[:rows], w.T, out[:rows], residual=out[:rows])
    ops.gated_matmul(cb, x[:1], w.T, w.T, out[:1], norm=x[0])
    ops.matmul(cb, x[:1], dev.empty((64, 128))[:, :64], out[:1])
    qkv, window = dev.empty((2, 3, 2, 64)), dev.empty((2, 1024, 64))[:, :600]
    for rows in 1, 2:
        ops.attention(cb, qkv[:rows, 0], window, window, qkv[:rows, 1], fr.Param("position"))


@pytest.mark.parametrize(
    ("target", "driver_version", "tuned"),
    [
        ("sm_75", 0, set()),
        ("sm_80", 0, TUNED),
        ("sm_90a", 0, TUNED_FOR_HOPPER),
        ("sm_90a", 12040, TUNED_FOR_HOPPER),
    ],
)
def test_each_generation(target, driver_version, tuned, monkeypatch):
    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    compiler_or_skip("cuda", target, driver_version)
    with CompilingImpostor(target, driver_version) as dev:
        cb = dev.command_buffer()
        record_products(dev, cb)
        record_decode_attention(dev, cb)
        if (target, driver_version) == ("sm_90a", 0):  # the other ops do not vary by target
            record_the_rest(dev, cb)
            record_convolutions(dev, cb)
            record_views(dev, cb)
            monkeypatch.setenv("FERRULE_TUNED", "0")  # or `matvec_codes` would take these
            record_large_products(dev, cb, 8, fr.bf16, "int4", "fast")
        cb.abandon()
    assert dev.built & TUNED_FOR_HOPPER == tuned


@pytest.mark.parametrize(("target", "shared_bytes"), [("sm_86", 99 << 10), ("sm_90a", 227 << 10)])
def test_each_tiling_of_the_products_fits(target, shared_bytes, monkeypatch):
    compiler_or_skip("cuda", target, 0)
    needs = []
    monkeypatch.setenv("FERRULE_TUNED", "0")

    def only_lower(compiler, subject):
        needs.append(sum(array.shared_bytes for array in compiler._lowered(subject).arrays))
        return compiler._binary

    monkeypatch.setattr(CheckingCompiler, "build", only_lower)
    with CompilingImpostor(target, 0) as dev:
        cb = dev.command_buffer()
        types = (fr.f32, "exact"), (fr.bf16, "fast")
        for rows, (x_type, precision), format in itertools.product((8, 2048), types, ("", "int4")):
            record_large_products(dev, cb, rows, x_type, format, precision)
        cb.abandon()
    assert 0 < max(needs) <= shared_bytes


@pytest.mark.parametrize("dtype", [fr.f16, fr.bf16])
@pytest.mark.parametrize("rows", [4, 2048])
def test_tensor_cores_sum_64_terms_of_an_exact_product_at_most(monkeypatch, dtype, rows):
    """They truncate as they add, so a longer sum of one sign can leave the manual's bound."""
    compiler_or_skip("cuda", "sm_90a", 13000)
    dev, chosen, specialize = CompilingImpostor("sm_90a", 13000), [], _tile_matmul.matmul.specialize

    def spy(**constants):
        chosen.append(constants)
        return specialize(**constants)

    monkeypatch.setattr(_tile_matmul, "matmul", SimpleNamespace(specialize=spy))
    for depth in 128, 512, 992, 4096:
        x, w = dev.empty((rows, depth), dtype), dev.empty((1024, depth), dtype)
        ops.matmul(dev.command_buffer(), x, w, dev.empty((rows, 1024)))
        constants = chosen.pop()
        assert constants["tile"][2] <= 64
        assert constants["run"] > 0


@pytest.fixture
def tuned(monkeypatch):
    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    compiler_or_skip("cuda", "sm_86", 0)
    with CompilingImpostor("sm_86", 0) as dev:
        yield dev


def int8_weights(dev, columns, depth):
    planes = dev.empty((columns, depth), fr.i8), dev.empty((columns, depth // 32), fr.f16)
    return fr.QuantTensor(fr.QuantDType.INT8, *planes)


def test_the_batch_matvec_fits_the_smallest_shared_memory(tuned):
    needs = []
    with intercepted(lambda cb, dispatch: needs.extend(dispatch[3])):
        for rows, columns in itertools.product((2, 32), (2048, 4096, 8192, 65536)):
            x, w = tuned.empty((rows, 2048), fr.bf16), int8_weights(tuned, columns, 2048)
            out, cb = tuned.empty((rows, columns)), tuned.command_buffer()
            ops.matmul(cb, x, w, out, precision="fast")
            ops.gated_matmul(cb, x, w, w, out, precision="fast")
    assert len(needs) == 16 and max(needs) <= 99 << 10


@pytest.mark.parametrize("rows", [1, 2])
def test_a_rebind_may_misalign_only_what_a_tuned_kernel_loads_by_element(tuned, rows):
    x, w, out = tuned.ones((rows, 64), fr.bf16), int8_weights(tuned, 8, 64), tuned.empty((rows, 8))
    cb = tuned.command_buffer()
    ops.matmul(cb, x, w, out, precision="fast")
    tape = cb.capture()
    for old in x, w.data:
        with pytest.raises(fr.BindError, match="units of 16 bytes"):
            tape.rebind(old, shifted(old))
    tape.rebind([(old, shifted(old)) for old in (w.scales, out)])
