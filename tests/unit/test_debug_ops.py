"""The ops' portable kernels have no race, no unwritten read and no bad index, and are right.

They run as the CPU would run them, and again with a GPU's workgroups, tiles and wide loads. Metal
runs those variants, and has no hardware test.
"""

import ast
import dataclasses
from pathlib import Path

import numpy as np
import pytest

import ferrule as fr
import ops_reference as reference
from ferrule import ops
from ferrule._compile.compiler import Compiler
from ferrule._compile.traits import TRAITS
from ferrule.ir._walk import nodes
from ferrule.ops._attention_tilings import TILINGS
from ferrule.ops._tuned_attention import _check_places, _pack_cache
from ops_reference import FORMATS, assert_close, exact, normal, result

CPU = TRAITS["cpu"]
GPU = dataclasses.replace(
    TRAITS["metal"], make_toolchain=CPU.make_toolchain, can_debug=True, has_paths=False
)


def product(dev, rows, depth, format, *, activation=None, normed=False, adds=False, dtype="f32"):
    columns = 37  # a whole tile and part of another
    x, norm = normal(dev, (rows, depth), dtype), normal(dev, (depth,)) if normed else None
    w, up = (normal(dev, (columns, depth), format, seed) for seed in (1, 2))
    residual = normal(dev, (rows, columns)) if adds else None
    xs = reference.rms_norm(exact(x), exact(norm), 1e-5) if normed else exact(x)
    want = xs @ exact(w).T + (exact(residual) if adds else 0)

    def record(cb, out):
        if activation:
            ops.gated_matmul(cb, x, w, up, out, activation=activation, norm=norm)
        else:
            ops.matmul(cb, x, w, out, norm=norm, residual=residual)

    if activation:
        want = reference.activate(want, activation) * (xs @ exact(up).T)
    assert_close(result(dev, record, (rows, columns)), want)


def products(dev):
    for format in FORMATS:
        for rows in 2, 35:
            product(dev, rows, 96, format)
    product(dev, 1, 8200, "f32")  # more than one run of a compensated sum
    product(dev, 5, 2100, "f32", adds=True)  # split among the workers, if there are several
    for rows in 3, 35:
        product(dev, rows, 45, "f16", normed=True, adds=True, dtype="bf16")
        product(dev, rows, 96, FORMATS[-1], normed=True, activation="silu")
    product(dev, 1, 40, "f32", activation="gelu")


def integer_products(dev):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((35, 45), (45, 37)))
    scales = normal(dev, (37,))
    got = result(
        dev,
        lambda cb, out: ops.gemm_i8_dequant(cb, dev.tensor(a), dev.tensor(b), out, 0.5, scales),
        (35, 37),
    )
    assert_close(got, (a.astype(np.int64) @ b) * 0.5 * exact(scales))


def convolution(dev, channels, groups):
    x, w = normal(dev, (2, channels, 5, 3)), normal(dev, (36, channels // groups, 3, 2))
    bias, window = normal(dev, (36,)), {"padding": 1, "stride": (2, 1), "groups": groups}
    want = reference.conv(exact(x), exact(w), **window) + exact(bias)[:, None, None]
    got = result(dev, lambda cb, out: ops.conv(cb, x, w, out, bias=bias, **window), want.shape)
    assert_close(got, want)


def convolutions(dev):
    for channels, groups in (3, 1), (352, 1), (36, 36):  # unfolded, with split sums, and direct
        convolution(dev, channels, groups)


def embedding(dev, format, width):
    table, ids = normal(dev, (5, width), format), dev.tensor(np.int32([4, 0, 4]))
    got = result(dev, lambda cb, out: ops.embedding(cb, ids, table, out), (3, width))
    assert_close(got, exact(table)[[4, 0, 4]])


def rows_of(dev, width):
    x, weight = normal(dev, (3, width)), normal(dev, (width,))
    got = result(dev, lambda cb, out: ops.softmax(cb, x, out), x.shape)
    assert_close(got, reference.softmax(exact(x)))
    x[2].write(x[2].numpy() * 1e30)  # its squares overflow, so the row is summed again
    got = result(dev, lambda cb, out: ops.rms_norm(cb, x, weight, out), x.shape)
    assert_close(got, reference.rms_norm(exact(x), exact(weight), 1e-5))
    got = result(dev, lambda cb, out: ops.layer_norm(cb, x, None, weight, out), x.shape)
    assert_close(got, reference.layer_norm(exact(x), 1e-5) + exact(weight))


def rows(dev):
    for format in FORMATS:
        embedding(dev, format, 288)
    embedding(dev, "f32", 5)
    for width in 5, 100, 9000:
        rows_of(dev, width)


def elementwise(dev):
    a, b, bias = normal(dev, (3, 101)), normal(dev, (3, 101), "bf16"), normal(dev, (101,))
    x, y = exact(a), exact(b)

    def check(op, *inputs, want, dtype=fr.f32, **options):
        got = result(dev, lambda cb, out: op(cb, *inputs, out, **options), a.shape, dtype)
        assert_close(got, want, dtype)

    check(ops.add, a, bias, want=x + exact(bias))
    check(ops.cast, a, want=x, dtype=fr.f16)
    check(ops.silu_mul, a, b, want=reference.activate(x, "silu") * y)
    check(ops.gelu_mul, a, b, want=reference.activate(x, "gelu_tanh") * y, approximate=True)
    with dev.command_buffer() as cb:
        ops.mul(cb, a, b, a)
    assert_close(exact(a), x * y)


def row_limits(dev):
    x, outs = normal(dev, (2, 2, 2, 37)), dev.zeros((4, 2, 2, 2, 37)).permute(0, 3, 2, 1, 4)
    cb, rows, values = dev.command_buffer(), fr.Param("rows"), exact(x)
    ops.add(cb, x, x, outs[0], rows=rows)
    ops.cast(cb, x, outs[1], rows=rows)
    ops.silu_mul(cb, x, x, outs[2], rows=rows)
    ops.softmax(cb, x, outs[3], rows=rows)
    cb.capture().replay(rows=4).wait()
    gated = reference.activate(values, "silu") * values
    assert_close(
        exact(outs),
        np.multiply(
            [2 * values, values, gated, reference.softmax(values)], np.reshape([1, 0], (2, 1, 1, 1))
        ),
    )


def sampling(dev):
    for width in 5, 40_000:
        logits, tokens = normal(dev, (2, width)), dev.zeros(4, fr.i32)
        peaked = dev.tensor(logits.numpy() * 1e6)
        with dev.command_buffer() as cb:
            ops.argmax(cb, logits, tokens)
            ops.sample(cb, peaked, tokens, 2, seed=1)
        assert tokens.numpy().tolist() == 2 * exact(logits).argmax(-1).tolist()
        with dev.command_buffer() as cb:
            ops.sample(cb, logits, tokens, seed=1, top_k=3000, top_p=0.9, min_p=1.0)
        assert tokens.numpy().tolist() == 2 * exact(logits).argmax(-1).tolist()


def positions(dev):
    qkv, cos, sin = normal(dev, (3, 4, 70)), normal(dev, (9, 35)), normal(dev, (9, 35), seed=1)
    turned = reference.rope(exact(qkv), exact(cos)[2:5], exact(sin)[2:5])
    got = result(dev, lambda cb, out: ops.rope(cb, qkv, cos, sin, out, 2), qkv.shape)
    assert_close(got, turned)

    keys, values = dev.zeros((1, 9, 70)), dev.zeros((1, 9, 70))
    got = result(
        dev, lambda cb, q: ops.rope_kv_store(cb, qkv, cos, sin, q, keys, values, 2), (3, 2, 70)
    )
    assert_close(got, turned[:, :2])
    k, v = normal(dev, (2, 1, 70)), normal(dev, (2, 1, 70), seed=1)
    with dev.command_buffer() as cb:
        ops.kv_store(cb, k, v, keys, values, 5)
    assert_close(exact(keys)[0, 2:7], np.concatenate([turned[:, 2], exact(k)[:, 0]]))
    assert_close(exact(values)[0, 2:7], np.concatenate([exact(qkv)[:, 3], exact(v)[:, 0]]))

    at, table = dev.tensor(np.int32([2, 3, 4])), dev.tensor(np.int32([[2, 0]] * 3))
    assert_close(
        result(dev, lambda cb, out: ops.rope(cb, qkv, cos, sin, out, at), qkv.shape), turned
    )
    pages, q = dev.zeros((4, 1, 3, 3, 70)), dev.empty((3, 2, 70))
    with dev.command_buffer() as cb:
        ops.rope_kv_store(cb, qkv, cos, sin, q, *pages[:2], at, page_table=table)
        ops.kv_store(cb, qkv[:, :1], qkv[:, 1:2], *pages[2:], at, page_table=table)
    stored = exact(pages)[:, 0, [2, 0, 0], [2, 0, 1]]
    assert_close(stored, np.stack([turned[:, 2], *(exact(qkv)[:, head] for head in (3, 0, 1))]))


def attend(dev, rows, dim, capacity, position, format, heads=4):
    q, out = normal(dev, (rows, heads, dim)), dev.empty((rows, heads, dim))
    keys, values = (normal(dev, (2, capacity, dim), format, seed) for seed in (1, 2))
    cb = dev.command_buffer()
    ops.attention(cb, q, keys, values, out, fr.Param("position"))
    cb.capture().replay(position=position).wait()
    assert_close(exact(out), reference.attention(exact(q), exact(keys), exact(values), position))


def attention(dev):
    for dim, format in (6, "f16"), (200, "f32"):
        for capacity, position in (40, 0), (512, 511), (1100, 3), (1100, 1099):  # 1100 is split
            attend(dev, 1, dim, capacity, position, format)
    for position in 3, 1099:  # Metal splits by head only where no heads share a KV head
        attend(dev, 1, 200, 1100, position, "f32", heads=2)
    for rows, position in (70, 0), (3, 600):
        attend(dev, rows, 6, 700, position, "f16")

    # Pages with a mask, which hides a NaN. Two rows are a run, and the lone one has many splits.
    q, pool = normal(dev, (3, 1, 6)), normal(dev, (2, 1, 2200, 6)).numpy()
    pool[:, :, 1], at = np.nan, np.int32([4, 5, 2100])
    bias = reference.causal_bias(at, 2200) + np.where(np.arange(2200) == 1, -np.inf, 0)
    options = {
        "page_table": dev.tensor(np.tile(np.arange(100), (2, 1)), fr.i32),
        "sequence": dev.tensor([0, 0, 1], fr.i32),
        "mask": dev.tensor(np.arange(2200) != 1),
    }
    args = q, *dev.tensor(pool).reshape(2, 1, 100, 22, 6)
    got = result(
        dev, lambda cb, out: ops.attention(cb, *args, out, dev.tensor(at), **options), q.shape
    )
    assert_close(got, reference.attention_by_bias(exact(q), *np.float64(pool), bias))


def views(dev):
    x, norm = normal(dev, (2, 300)), normal(dev, (300,))
    w, up = (normal(dev, (300, 133), seed=seed).T for seed in (1, 2))
    xs = reference.rms_norm(exact(x), exact(norm), 1e-5)
    got = result(dev, lambda cb, out: ops.gated_matmul(cb, x, w, up, out, norm=norm), (2, 133))
    assert_close(got, reference.activate(xs @ exact(w).T, "silu") * (xs @ exact(up).T))

    # Only a tuned attention kernel needs its cache packed or its places checked, so no op does
    # either on a debug device.
    cache, copy = normal(dev, (70, 2, 40)).permute(1, 0, 2), dev.zeros((2, 70, 40))
    with dev.command_buffer() as cb:
        cb.dispatch_groups(_pack_cache.specialize(dim=40), [cache, copy, 69], (2, 2))
        table, keys = dev.zeros((1, 40), fr.i32), cache[0, :, 0]
        check = _check_places.specialize(
            has_positions=True, has_sequences=True, rotates=True, page_size=2, limited=False
        )
        cb.dispatch_groups(check, [table, table, table[0], keys, keys, keys, 0, 1, 70, 40], 40)
    assert (exact(copy) == exact(cache)).all()


def copies(dev):
    """The kernels with which ops pack views, and `cb.copy` and `cb.fill` take them."""
    for dtype in np.float32, np.int64:  # a tile of 64-bit elements has a layout of its own
        array = np.arange(2 * 70 * 130, dtype=dtype).reshape(2, 70, 130)
        x = dev.tensor(array)
        assert (x.permute(0, 2, 1).contiguous().numpy() == array.swapaxes(1, 2)).all()
        with dev.command_buffer() as cb:
            cb.copy(x[0, :, :65], x[1, :, 65:])
            cb.fill(x[0, :, ::2], -1)
        array[1, :, 65:] = array[0, :, :65]
        array[0, :, ::2] = -1
        assert (x.numpy() == array).all()


def kernel_lines():
    """In the ops' source: each kernel's lines, and each line of a kernel or helper that stores."""
    kernels, stores = {}, set()
    for path in Path(ops.__file__).parent.glob("*.py"):
        for function in ast.walk(ast.parse(path.read_text("utf-8"))):
            if not isinstance(function, ast.FunctionDef) or not function.decorator_list:
                continue
            annotations = [ast.unparse(a.annotation) for a in function.args.args if a.annotation]
            if any(text.startswith(("In[", "Out[", "InOut[")) for text in annotations):
                lines = range(function.lineno, function.end_lineno + 1)
                kernels[path.name, function.name] = {(path.name, line) for line in lines}
            elif ast.unparse(function.decorator_list[0]) != "func":
                continue
            stores |= {
                (path.name, node.lineno)
                for node in ast.walk(function)
                if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            }
    return kernels, stores


@pytest.mark.slow
def test_every_portable_kernel(monkeypatch, subtests):
    compiled, describe = set(), Compiler.describe

    def spy(compiler, program):
        places = (getattr(node, "location", None) for node in nodes(program.entry))
        compiled.update((Path(place.file).name, place.line) for place in places if place)
        return describe(compiler, program)

    monkeypatch.setattr(Compiler, "describe", spy)
    monkeypatch.setenv("FERRULE_TUNED", "0")
    families = products, integer_products, rows, elementwise, sampling, positions, attention
    families += convolutions, views, copies, row_limits
    for name, traits, units in ("CPU", CPU, 6), ("GPU", GPU, 40):
        monkeypatch.setitem(TRAITS, "cpu", traits)
        monkeypatch.setitem(TILINGS, "cpu", TILINGS["cpu" if traits is CPU else "metal"])
        with fr.Device("cpu", debug=True) as dev:
            dev._limits = dataclasses.replace(dev.limits, compute_units=units)
            for family in families:
                with subtests.test(f"{family.__name__} as on a {name}"):
                    family(dev)

    kernels, stores = kernel_lines()
    assert len(kernels) > 15
    assert [name for name, lines in kernels.items() if not lines & compiled] == []
    assert stores - compiled == set()
