"""Attention's options against float64. What no row sees is NaN, unless a test says otherwise."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import SENTINEL, assert_close, causal_bias, exact, normal, result

pytestmark = pytest.mark.slow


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
def test_a_window(dev, rows, capacity):
    q = normal(dev, (rows, 6, 24))
    for position, window in (0, 5), (200, 1), (capacity - rows, 130), (capacity - rows, 1025):
        bias = causal_bias(position + np.arange(rows), capacity, window)
        check(dev, q, caches(dev, (2, capacity, 24), bias), bias, position, window=window)


def test_a_value_that_has_left_a_rows_window_does_not_reach_the_row(dev):
    q, kv = normal(dev, (37, 6, 24)), normal(dev, (2, 2, 300, 24)).numpy()
    bias = causal_bias(100 + np.arange(37), 300, 9)
    want = ref.attention_by_bias(exact(q), *np.float64(kv), bias)
    kv[1, :, 95] = np.inf
    got = attend(dev, q, dev.tensor(kv), 100, window=9)
    assert not np.isfinite(got[:4]).any()
    assert_close(got[4:], want[4:])


@pytest.mark.parametrize(("rows", "capacity"), [(1, 77), (37, 19), (37, 300)])
def test_without_causal_every_row_sees_every_key(dev, rows, capacity):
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
        with pytest.raises(fr.BindError, match="rows is -?[0-9]+; it must be 0 to"):
            tape.replay(rows=41).wait()
        at.write(given + 1 + 149 - positions.max())
        with pytest.raises(fr.KernelError, match="150"):
            tape.replay(rows=40).wait()


class Paged:
    """Sequences in shuffled pages. What lies past a sequence's length is NaN, or a bad page."""

    def __init__(self, dev, lengths, page_size, per_sequence):
        count, capacity = len(lengths), page_size * per_sequence
        self.dense = exact(normal(dev, (count, 2, 2, capacity, 24)))
        table = np.random.default_rng(0).permutation(count * per_sequence).reshape(count, -1)
        pool = np.empty((2, 2, table.size, page_size, 24), np.float32)
        for s, length in enumerate(lengths):
            self.dense[s, :, :, length:] = np.nan
            pool[:, :, table[s]] = self.dense[s].reshape(2, 2, per_sequence, page_size, 24)
            table[s, -(-length // page_size) :] = 2**30
        self.kv, self.table = dev.tensor(pool), dev.tensor(table, fr.i32)

    def attention(self, q, sequences, positions, window=np.inf):
        biases = causal_bias(positions, self.dense.shape[3], window)
        rows = zip(exact(q), self.dense[sequences], biases, strict=False)
        return np.concatenate([ref.attention_by_bias(x[None], *kv, b) for x, kv, b in rows])


def test_paged_decode(dev):
    positions = np.int32([0, 599, 11, 12, 300])
    paged, q = Paged(dev, positions + 1, 12, 50), normal(dev, (5, 6, 24))
    for window in None, 520:
        got = attend(dev, q, paged.kv, dev.tensor(positions), page_table=paged.table, window=window)
        assert_close(got, paged.attention(q, np.arange(5), positions, window or np.inf))


def test_paged_decode_and_prefill_in_one_call(dev):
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
