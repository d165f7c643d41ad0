"""Attention's options against float64. What no row sees is NaN, unless a test says otherwise."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import SENTINEL, Paged, assert_close, causal_bias, exact, normal, result

pytestmark = pytest.mark.slow


@pytest.fixture(params=["tuned", "portable"])
def either_kernel(request, monkeypatch):
    """The CPU has tuned kernels for all the options but a mask."""
    monkeypatch.setenv("FERRULE_TUNED", str(int(request.param == "tuned")))


def caches(dev, shape, bias, format="f32"):
    """Keys and values, with NaN at each position that `bias` hides from all rows."""
    both = normal(dev, (2, *shape)).numpy()
    both[..., (bias == -np.inf).reshape(-1, shape[-2]).all(0), :] = np.nan
    return ref.encode(dev, both, format)


def attend(dev, q, kv, *position, dtype=fr.f32, **options):
    return result(
        dev, lambda cb, out: ops.attention(cb, q, *kv, out, *position, **options), q.shape, dtype
    )


def check(dev, q, kv, bias, *position, **options):
    want = ref.attention_by_bias(exact(q), *exact(kv), bias)
    assert_close(attend(dev, q, kv, *position, **options), want)


@pytest.mark.parametrize(
    ("rows", "heads", "dim", "capacity", "format"),
    [(260, 2, 20, 270, "bf16"), (2, 6, 72, 700, "f16"), (7, 14, 256, 45, "f32")],
)
def test_fast_is_within_its_bound(dev, monkeypatch, rows, heads, dim, capacity, format):
    monkeypatch.setenv("FERRULE_TUNED", "0")
    position = capacity - rows - 3
    bias = causal_bias(position + np.arange(rows), capacity)
    q, kv = normal(dev, (rows, heads, dim), format), caches(dev, (2, capacity, dim), bias, format)
    queries, (keys, values) = exact(q), np.nan_to_num(exact(kv))
    got = attend(dev, q, kv, position, precision="fast")
    error = np.abs(got - ref.attention_by_bias(queries, keys, values, bias))
    # The manual's bound. Operands that have the cache's 16-bit type are not rounded.
    lengths = np.linalg.norm(queries, axis=-1).max() * np.linalg.norm(keys, axis=-1).max()
    score_error = 2**-7 * lengths / np.sqrt(dim) if format != "bf16" else 0
    bound = (2**-7 + 2 * score_error) * ref.attention_by_bias(queries, keys, abs(values), bias)
    assert (error <= bound).all()
    assert np.linalg.norm(error) <= 2**-7 * np.linalg.norm(got)


@pytest.mark.parametrize("scale", [0.0, -0.5, 2.0**26, 2.0**40])
def test_fast_takes_any_scale(dev, scale):
    q, kv = normal(dev, (2, 6, 72), "f16"), normal(dev, (2, 2, 700, 72), "f16")
    want = ref.attention(exact(q) * scale * np.sqrt(72), *exact(kv), 20)
    assert_close(attend(dev, q, kv, 20, scale=scale, precision="fast"), want, tolerance=2**-7)


@pytest.mark.parametrize(("rows", "capacity"), [(1, 1500), (37, 300)])
def test_a_window(dev, either_kernel, rows, capacity):
    q = normal(dev, (rows, 6, 24))
    for position, window in (0, 5), (200, 1), (capacity - rows, 130), (capacity - rows, 1025):
        bias = causal_bias(position + np.arange(rows), capacity, window)
        check(dev, q, caches(dev, (2, capacity, 24), bias), bias, position, window=window)


def test_a_value_that_has_left_a_rows_window_does_not_reach_the_row(dev, either_kernel):
    q, kv = normal(dev, (37, 6, 24)), normal(dev, (2, 2, 300, 24)).numpy()
    bias = causal_bias(100 + np.arange(37), 300, 9)
    want = ref.attention_by_bias(exact(q), *np.float64(kv), bias)
    kv[1, :, 95] = np.inf
    got = attend(dev, q, dev.tensor(kv), 100, window=9)
    assert not np.isfinite(got[:4]).any()
    assert_close(got[4:], want[4:])


@pytest.mark.parametrize(("rows", "capacity"), [(1, 77), (37, 19), (37, 300)])
def test_without_causal_every_row_sees_every_key(dev, either_kernel, rows, capacity):
    q, kv = normal(dev, (rows, 6, 24)), normal(dev, (2, 2, capacity, 24))
    check(dev, q, kv, np.zeros(capacity), causal=False)


def test_more_heads_share_a_kv_head_than_a_tile_has_rows(dev):
    q, kv = normal(dev, (2, 202, 24)), normal(dev, (2, 2, 19, 24))
    check(dev, q, kv, causal_bias([11, 12], 19), 11)


@pytest.mark.parametrize(("rows", "capacity", "kind"), [(21, 90, "f16"), (2, 600, "bool")])
def test_masks(dev, rows, capacity, kind):
    rng, q = np.random.default_rng(0), normal(dev, (2, rows, 4, 24))
    for shape in (capacity,), (2, 1, rows, capacity), (4, 1, capacity), (2, 4, rows, capacity):
        kept = rng.random(shape) < 0.7
        kept[..., 3] = False
        if len(shape) > 1:
            kept[1, ..., -1, :] = False  # these rows see nothing, and must get zeros
        added = rng.standard_normal(shape).astype(np.float16) * (kind != "bool")
        bias = np.where(kept, added, -np.inf).astype(np.float16)
        mask = dev.tensor(kept) if kind == "bool" else dev.tensor(bias)
        # Only the last has NaN, so that the others' results are the tiles' own.
        hidden = bias if shape[:2] == (2, 4) else np.zeros(capacity)
        kv, bias = caches(dev, (2, 2, capacity, 24), hidden), np.float64(bias)
        for options, more in (
            ({"causal": False}, 0),
            ({"position": 60}, causal_bias(60 + np.arange(rows), capacity)),
        ):
            biases = np.broadcast_to(bias + more, (2, 4, rows, capacity))
            want = list(map(ref.attention_by_bias, exact(q), *exact(kv), biases))
            assert_close(attend(dev, q, kv, mask=mask, **options), want)


def test_a_batch_with_positions_from_a_tensor_and_a_row_limit(dev):
    # torch's layout, with the heads before the rows
    q = normal(dev, (3, 4, 40, 24)).permute(0, 2, 1, 3)
    kv = normal(dev, (2, 3, 2, 150, 24))
    starts = np.int32([0, 110, 47])
    scattered = np.random.default_rng(0).integers(0, 150, (3, 40), np.int32)
    for given, positions in (starts, starts[:, None] + np.arange(40)), (scattered, scattered):
        biases = [causal_bias(p, 150) for p in positions]
        want = np.stack(list(map(ref.attention_by_bias, exact(q), *exact(kv), biases)))
        out = dev.tensor(np.full((3, 4, 40, 24), SENTINEL, np.float32)).permute(0, 2, 1, 3)
        cb, at = dev.command_buffer(), dev.tensor(given)
        ops.attention(cb, q, *kv, out, at, rows=fr.Param("rows"))
        tape = cb.capture()
        for rows in 0, 1, 33, 40:
            tape.replay(rows=rows)
            assert_close(exact(out)[:, :rows], want[:, :rows])
            assert (exact(out)[:, rows:] == SENTINEL).all()
        with pytest.raises(fr.BindError, match=r"rows is -?[0-9]+; it must be 0 to"):
            tape.replay(rows=41).wait()
        at.write(given + 1 + 149 - positions.max())
        with pytest.raises(fr.KernelError, match="150"):
            tape.replay(rows=40).wait()


@pytest.mark.parametrize("count", [2, 40])
def test_a_contiguous_batch_with_a_window_and_a_row_limit(dev, count):
    q, kv = normal(dev, (3, count, 6, 24)), normal(dev, (2, 3, 2, 700, 24))
    starts = np.int32([0, 700 - count, 47])
    scattered = np.random.default_rng(0).integers(0, 700, (3, count), np.int32)
    for given, positions in (starts, starts[:, None] + np.arange(count)), (scattered, scattered):
        biases = [causal_bias(p, 700, 600) for p in positions]
        want = np.stack(list(map(ref.attention_by_bias, exact(q), *exact(kv), biases)))
        got = attend(dev, q, kv, dev.tensor(given), window=600, rows=count - 1)
        assert_close(got[:, :-1], want[:, :-1])
        assert (got[:, -1] == SENTINEL).all()


def test_paged_decode(dev, either_kernel):
    positions = np.int32([0, 599, 11, 12, 300])
    paged, q = Paged(dev, positions + 1, 12, 50), normal(dev, (5, 6, 24))
    for window in None, 520:
        got = attend(dev, q, paged.kv, dev.tensor(positions), page_table=paged.table, window=window)
        assert_close(got, paged.attention(q, np.arange(5), positions, window or np.inf))


@pytest.mark.parametrize(("sharing", "dim", "format"), [(1, 128, "bf16"), (7, 64, "bf16")])
def test_a_batch_of_decodes_with_a_row_limit(dev, sharing, dim, format):
    positions = np.int32([591, 0, 31, 32, 33, 256, 257, 100] * 3)
    paged = Paged(dev, positions + 1, 16, 37, dim, format)
    q = normal(dev, (24, 2 * sharing, dim))
    want = paged.attention(q, np.arange(24), positions)
    for count, rows in (24, 0), (24, 1), (24, 23), (2, 2):
        at, options = dev.tensor(positions[:count]), {"page_table": paged.table, "rows": rows}
        got = attend(dev, q[:count], paged.kv, at, **options)
        assert_close(got[:rows], want[:rows])
        assert (got[rows:] == SENTINEL).all()


def test_a_paged_prefill_reads_no_page_before_its_window(dev, either_kernel):
    paged, q = Paged(dev, [330], 12, 50), normal(dev, (40, 6, 24))
    want = paged.attention(q, np.zeros(30, int), 300 + np.arange(30), 85)
    paged.table[0, :18].write(np.full(18, -1, np.int32))
    out, cb = dev.tensor(np.full(q.shape, SENTINEL, np.float32)), dev.command_buffer()
    options = {"page_table": paged.table, "window": 85, "rows": fr.Param("rows")}
    ops.attention(cb, q, *paged.kv, out, fr.Param("position"), **options)
    tape = cb.capture()
    for rows in 1, 17, 30:
        tape.replay(position=300, rows=rows)
        assert_close(exact(out)[:rows], want[:rows])
        assert (exact(out)[rows:] == SENTINEL).all()
    for position, rows in (299, 30), (300, 37), (590, 11), (-1, 2):
        with pytest.raises(fr.KernelError):
            tape.replay(position=position, rows=rows).wait()


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)], ids=["no sequences", "no pages"])
def test_an_empty_table_or_cache_is_reported(dev, shape):
    q, ids = normal(dev, (1, 6, 24)), dev.zeros(1, fr.i32)
    table, kv = dev.zeros((shape[0], 5), fr.i32), dev.zeros((2, 2, shape[1], 12, 24))
    with pytest.raises(fr.KernelError):
        attend(dev, q, kv, ids, page_table=table, sequence=ids)


def test_paged_decode_and_prefill_in_one_call(dev, either_kernel):
    runs = [(3, 590, 1), (0, 0, 45), (4, 7, 1), (1, 530, 2), (2, 100, 30), (0, 45, 1)]
    sequences = np.int32([s for s, _, count in runs for _ in range(count)])
    positions = np.int32([p for _, first, count in runs for p in range(first, first + count)])
    paged, q = Paged(dev, [46, 532, 130, 591, 8], 12, 50), normal(dev, (80, 6, 24))
    want = paged.attention(q, sequences, positions)
    memory = dev.tensor(np.full((3, *q.shape), SENTINEL, np.float32))
    tables = {"page_table": paged.table, "sequence": dev.tensor(sequences)}
    cb, at = dev.command_buffer(), dev.tensor(positions)
    ops.attention(cb, q, *paged.kv, memory[1], at, **tables, rows=fr.Param("rows"))
    tape = cb.capture()
    for rows in 2, 60, 80:  # 2 leaves one row of a run
        tape.replay(rows=rows)
        assert_close(exact(memory[1])[:rows], want[:rows])
        assert (exact(memory[1])[rows:] == SENTINEL).all()

    for tensor, places, values in (
        (at, (0, 20), (-1, 600, 2**31 - 1, -(2**31))),
        (tables["sequence"], (0, slice(1, 46)), (-1, 5)),
        (paged.table, ((3, 49), (0, 1)), (-1, 250, 2**31 - 1)),
    ):
        good = tensor.numpy()
        for place in places:
            for value in values:
                bad = good.copy()
                bad[place] = value
                tensor.write(bad)
                quoted = f"index {value} is .* for pages" if tensor is paged.table else None
                with pytest.raises(fr.KernelError, match=quoted):
                    tape.replay(rows=80).wait()
        tensor.write(good)
    at[79:].write(np.int32([-1]))  # past the limit, so never read
    tape.replay(rows=79).wait()
    assert (exact(memory[::2]) == SENTINEL).all()


def test_refusals(dev):
    q, out, cache = dev.empty((3, 2, 8)), dev.empty((3, 2, 8)), dev.empty((1, 5, 8))
    pool, table, ids = dev.empty((1, 4, 2, 8)), dev.empty((2, 3), fr.i32), dev.empty(3, fr.i32)
    paged, cb = {"page_table": table, "sequence": ids}, dev.command_buffer()
    for message, kv, options in (
        ("window is 0", cache, {"window": 0}),
        ("window needs causal", cache, {"window": 2, "causal": False}),
        ("precision is 'low'", cache, {"precision": "low"}),
        (r"must broadcast to .* \(2, 3, 5\)", cache, {"mask": dev.empty((2, 5))}),
        ("mask is i32", cache, {"mask": dev.empty(5, fr.i32)}),
        ("out overlaps mask", cache, {"mask": out[0, 0, :5]}),
        (r"position has shape \(2,\)", cache, {"position": ids[:2]}),
        ("rows is 4", cache, {"rows": 4}),
        ("sequence needs a page_table", cache, {"sequence": ids}),
        ("no positions", cache[:, :0], {"causal": False}),
        ("kv_heads, pages, page_size", cache, paged),
        ("2 sequences for 3 rows", pool, {"page_table": table}),
        ("position is 4; it must be 0 to 3", pool, paged | {"position": 4}),
        ("needs causal=True", pool, paged | {"causal": False}),
    ):
        with pytest.raises(fr.BindError, match=message):
            ops.attention(cb, q, kv, kv, out, **options)
    with pytest.raises(TypeError, match="window must be an int"):
        ops.attention(cb, q, cache, cache, out, window=2.5)
    assert len(cb.capture()) == 0
