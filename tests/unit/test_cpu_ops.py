"""The CPU's tuned kernels on every instruction set and compiler.

A guard page follows each array, so a kernel that reads or writes past the end fails its test.
"""

import itertools

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ferrule.ir import Access
from op_plans import intercepted, record
from ops_reference import FORMATS, assert_close, exact, normal
from programs import Case

pytestmark = pytest.mark.slow


@pytest.fixture
def dispatches():
    return []


@pytest.fixture
def planned(monkeypatch):
    """The dispatches that the ops plan during the test. None of them runs."""
    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    found = []
    with intercepted(lambda cb, dispatch: found.append(dispatch)):
        yield found


@pytest.fixture
def dev(target, dispatches, monkeypatch):
    """A CPU device on which a tuned kernel is built for `target`, and runs as it is recorded."""

    def run(cb, dispatch):
        if not isinstance(dispatch.kernel, fr.NativeKernel):
            return record(cb, dispatch)
        args = [
            arg.numpy() if isinstance(arg, fr.Tensor) else parameter.dtype.dtype.type(arg)
            for arg, parameter in zip(dispatch.args, dispatch.kernel._parameters, strict=True)
        ]
        args = [arg.ravel() if isinstance(arg, np.ndarray) else arg for arg in args]
        results = target.run(Case(dispatch.kernel, args, (*dispatch.grid, 1), (1, 1, 1))).args
        for n, parameter in enumerate(dispatch.kernel._parameters):
            if parameter.access in (Access.WRITE_ONLY, Access.READ_WRITE):
                dispatch.args[n].reshape(-1).write(results[n])
        dispatches.append(dispatch)

    monkeypatch.delenv("FERRULE_TUNED", raising=False)
    monkeypatch.setenv("FERRULE_THREADS", "5")  # so that attention splits its keys on any host
    with fr.Device("cpu") as device, intercepted(run):
        yield device
    assert dispatches


def run(dev, op, *args, shape, dtype=fr.f32, **options):
    return ref.result(dev, lambda cb, out: op(cb, *args, out, **options), shape, dtype)


@pytest.mark.parametrize("format", FORMATS)
def test_products(dev, format):
    depths = (77, 2091) if format in ref.DENSE else (32, 96, 1184)
    for rows, depth in itertools.product((1, 2, 9), depths):
        x, w = normal(dev, (rows, depth)), normal(dev, (83, depth), format, seed=1)
        got = run(dev, ops.matmul, x, w, shape=(rows, 83))
        assert_close(got, exact(x) @ exact(w).T)
    for rows in 1, 6:
        x, w = ref.one_sign(dev, rows, 14336, "f32"), ref.one_sign(dev, 9, 14336, format)
        ref.assert_within_bound(run(dev, ops.matmul, x, w, shape=(rows, 9)), x, w)


@pytest.mark.parametrize("narrow", ["f16", "bf16"])
def test_narrow_activations_and_results(dev, narrow):
    x, w = normal(dev, (7, 77), narrow), normal(dev, (21, 77), narrow, seed=1)
    added, dtype = normal(dev, (7, 21), narrow), ref.DENSE[narrow]
    got = run(dev, ops.matmul, x, w, residual=added, shape=(7, 21), dtype=dtype)
    assert_close(got, exact(x) @ exact(w).T + exact(added), dtype)


def test_a_fused_norm_and_gating(dev):
    x, norm = normal(dev, (1, 160)), normal(dev, (160,), "bf16")
    gate, up = (normal(dev, (45, 160), "int4", seed) for seed in (1, 2))
    got = run(dev, ops.gated_matmul, x, gate, up, norm=norm, eps=0.25, shape=(1, 45))
    normed = ref.rms_norm(exact(x), exact(norm), 0.25)
    assert_close(got, ref.activate(normed @ exact(gate).T, "silu") * (normed @ exact(up).T))


@pytest.mark.parametrize(
    ("target", "format", "instruction"),
    [
        (("avx512", "gcc"), "int8", "vpmaddubsw"),
        (("avx512", "gcc"), "int4", "vpmaddubsw"),
        (("avx2", "gcc"), "int8", "vpmaddubsw"),
        (("avx2", "clang"), "int4", "vpmaddubsw"),
        (("sse2", "gcc"), "int4", "pmaddwd"),
        (("sse2", "clang"), "int8", "pmaddwd"),
        (("neon", "clang"), "int8", "smull"),
        (("neon", "gcc", "armv8.2-a+dotprod"), "int8", "sdot"),
        (("neon", "clang", "armv8.2-a+dotprod"), "int4", "sdot"),
    ],
    indirect=["target"],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_fast_products(dev, target, dispatches, format, instruction):
    """Whole numbers up to 127 are not rounded, so any wrong code, scale or lane shows."""
    random, qdtype = np.random.default_rng(0), ref.QUANTIZED[format]
    for rows, depth in (1, 32), (1, 96), (1, 608), (7, 608), (2, 8192), (1, 32768), (1, 32800):
        codes = random.integers(-127, 128, (rows, depth // 32, 32))
        codes[..., 5], codes[0, 0] = 127, -127
        x = (codes * 2.0 ** random.integers(-2, 3, (*codes.shape[:2], 1))).reshape(rows, depth)
        w = normal(dev, (43, depth), format)
        data = random.integers(0, 256, w.data.shape, np.uint8)
        data[:2] = [[0x80 if format == "int8" else 0x88], [0x7F if format == "int8" else 0x77]]
        w = fr.QuantTensor(qdtype, dev.tensor(data).view(w.data.dtype), w.scales)
        got = run(dev, ops.matmul, dev.tensor(x, fr.f32), w, precision="fast", shape=(rows, 43))
        assert_close(got, x @ exact(w).T)
    assert instruction in target.disassemble(dispatches[1].kernel)


def test_int4_at_the_extremes(dev):
    """nibbles.h with the largest weights and fixed-point digits, and with x that is not finite."""
    w = dev.quantize(np.float32([[-8] * 96, [-8, 7] * 48, [-8, *[7] * 31] * 3]), fr.QuantDType.INT4)
    for value in np.nextafter(np.float32(2), 0), -2 + 2**-22, 1 + 0x8080 / 2**21, 1e-30, 1e30:
        x = dev.tensor(np.full((1, 96), value, np.float32))
        assert_close(run(dev, ops.matmul, x, w, shape=(1, 3)), exact(x) @ exact(w).T)
    x = np.ones((2, 96), np.float32)
    x[:, 95] = np.inf, np.nan
    got = [run(dev, ops.matmul, dev.tensor(row), w, shape=(3,)) for row in x]
    np.testing.assert_array_equal(got, [[-np.inf, np.inf, np.inf], [np.nan] * 3])


def extended(*processors):
    targets = [(isa, family, march) for isa, march in processors for family in ("gcc", "clang")]
    return pytest.mark.parametrize("target", targets, indirect=True, ids="-".join)


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        (("avx512", "gcc", "skylake-avx512"), "exact", "vfmadd"),
        (("avx512", "clang", "skylake-avx512"), "fast", "vpmaddubsw"),
        (("avx512", "gcc", "cooperlake"), "fast", "vpdpbusd"),
        (("avx2", "clang", "alderlake"), "fast", "vpdpbusd"),
    ],
    indirect=["target"],
)
def test_batch_matvecs_compile_for_any_x86(target, planned, precision, instruction):
    dev = fr.Device("cpu")
    x, w = dev.empty((8, 64)), normal(dev, (8, 64), "int4")
    ops.matmul(dev.command_buffer(), x, w, dev.empty((8, 8)), precision=precision)
    assert instruction in target.disassemble(planned[1].kernel)


@extended(("avx512", "cooperlake"), ("avx2", "alderlake"))
def test_x86s_dot_products_compile(target, planned):
    """These instructions are not emulated. The conformance suite runs any that the host has."""
    dev = fr.Device("cpu")
    cb, x, out = dev.command_buffer(), dev.empty((8, 64), fr.bf16), dev.empty((8, 8))
    w = normal(dev, (8, 64), "int4")
    ops.gated_matmul(cb, dev.empty((1, 64)), w, w, out[:1], norm=x[0])
    instruction = {"avx512": "vpdpbusd", "avx2": "vpmaddubsw"}[target.isa]
    assert instruction in target.disassemble(planned[0].kernel)


@pytest.mark.parametrize(("dim", "cache"), [(64, "f32"), (22, "f16")])
def test_attention(dev, dim, cache):
    q = normal(dev, (1, 6, dim))
    for capacity, position in (37, 0), (37, 36), (600, 599):
        keys, values = (normal(dev, (3, capacity, dim), cache, seed) for seed in (1, 2))
        got = run(dev, ops.attention, q, keys, values, position=position, shape=q.shape)
        assert_close(got, ref.attention(exact(q), exact(keys), exact(values), position))


@pytest.mark.parametrize(("dim", "format"), [(64, "f32"), (22, "f16"), (256, "bf16")])
def test_attention_of_many_rows(dev, dim, format):
    dtype = ref.DENSE[format]
    for rows, position in (9, 0), (16, 113), (41, 30):
        q = normal(dev, (rows, 6, dim), format)
        keys, values = (normal(dev, (2, position + rows, dim), format, seed) for seed in (1, 2))
        got = run(
            dev, ops.attention, q, keys, values, position=position, shape=q.shape, dtype=dtype
        )
        assert_close(got, ref.attention(exact(q), exact(keys), exact(values), position), dtype)


def test_paged_attention_stays_within_its_arrays(dev, dispatches):
    runs = [(2, 290, 1), (0, 0, 19), (1, 70, 3), (3, 5, 1)]
    sequences = np.int32([s for s, _, count in runs for _ in range(count)])
    positions = np.int32([p for _, first, count in runs for p in range(first, first + count)])
    paged, q = ref.Paged(dev, [19, 73, 291, 6], 12, 25, 64, "bf16"), normal(dev, (24, 10, 64))
    tables = {
        "position": dev.tensor(positions),
        "sequence": dev.tensor(sequences),
        "page_table": paged.table,
    }
    got = run(dev, ops.attention, q, *paged.kv, **tables, window=280, shape=q.shape)
    assert_close(got, paged.attention(q, sequences, positions, 280))
    assert [d.kernel.__name__ for d in dispatches] == ["attend_vectors", "attend_rows_vectors"]
    for name, table in tables.items():
        for value in -1, 4 if name == "sequence" else 300, 2**31 - 1:
            bad = table.numpy()
            bad[[0, 1, 2, -1]] = value
            with pytest.raises(fr.KernelError):
                options = tables | {name: dev.tensor(bad)}
                run(dev, ops.attention, q, *paged.kv, **options, window=280, shape=q.shape)


def test_rope_attention_stores_a_row_only_in_its_own_place(dev, dispatches):
    at, dim = np.int32([595, 3]), 38
    paged, qkv = ref.Paged(dev, at + 1, 12, 50, dim, "f16"), normal(dev, (3, 8, dim))
    (cos, sin), norms = normal(dev, (2, 598, dim // 2)), normal(dev, (2, dim), "bf16")
    options = {"q_norm": norms[0], "k_norm": norms[1], "page_table": paged.table}

    def attend(*positions):
        position, rows = dev.tensor(np.resize(positions, 3), fr.i32), len(positions)
        tensors = qkv, cos, sin, *paged.kv
        return run(
            dev,
            ops.rope_attention,
            *tensors,
            position=position,
            rows=rows,
            **options,
            shape=(3, 4, dim),
        )

    got, (q, k, v) = attend(*at), np.split(exact(qkv)[:2], [4, 6], axis=1)
    assert [d.kernel.__name__ for d in dispatches] == ["attend_vectors", "merge_splits"]
    q, k = (
        ref.rope(ref.rms_norm(x, weights, 1e-5), exact(cos)[at], exact(sin)[at])
        for x, weights in zip((q, k), exact(norms), strict=True)
    )
    stored = exact(paged.kv)
    for row, position in enumerate(at):
        new = stored[:, :, paged.table.numpy()[row, position // 12], position % 12]
        assert_close(new, np.stack([k[row], v[row]]), fr.f16)
        paged.dense[row, :, :, position] = new
    assert_close(got[:2], paged.attention(dev.tensor(q), [0, 1], at))
    # Outside the table, outside the angles, in a bad page, and of a sequence that the table lacks.
    for bad in (-1, 3), (600, 3), (598, 3), (595, 12), (595, 3, 3):
        with pytest.raises(fr.KernelError):
            attend(*bad)
        np.testing.assert_array_equal(exact(paged.kv), stored)


@extended(("avx512", "skylake-avx512"))
def test_attention_and_products_compile_for_avx512_on_any_x86(target, planned):
    dev = fr.Device("cpu")
    cb, q, cache = dev.command_buffer(), dev.empty((8, 4, 64)), dev.empty((1, 8, 64), fr.f16)
    ops.attention(cb, q, cache, cache, dev.empty(q.shape))
    ops.attention(cb, q[:1], *[cache.view(fr.bf16)] * 2, dev.empty((1, 4, 64)))
    ops.matmul(cb, q[:2], cache[0], dev.empty((2, 4, 8)))
    for dispatch in *planned[:2], planned[-1]:  # the one between only stages the rows
        lines = target.disassemble(dispatch.kernel).splitlines()
        assert any("vfmadd" in line and "zmm" in line for line in lines)
