"""RoPE and stores to the KV cache with a position for each row, and with a paged cache."""

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref
from ferrule import ops
from ops_reference import assert_close, exact, normal, result

TABLE = np.int32([[4, 0, 2], [1, 5, 3]])  # two sequences, in pages of 3 positions
PAGED = (2, 6, 3, 70)


def ints(dev, values):
    return dev.tensor(np.int32(values))


def paged(rows, sequences, positions):
    cache = np.zeros(PAGED)
    for row, s, p in zip(rows, sequences, positions, strict=False):
        cache[:, TABLE[s, p // 3], p % 3] = row
    return cache


def test_a_position_for_each_row(dev):
    qkv, (cos, sin), at = normal(dev, (3, 5, 70)), normal(dev, (2, 9, 35)), [8, 0, 4]
    turned = ref.rope(exact(qkv), exact(cos)[at], exact(sin)[at])
    position, caches = ints(dev, at), dev.zeros((4, 2, 9, 70))
    got = result(dev, lambda cb, out: ops.rope(cb, qkv, cos, sin, out, position), qkv.shape)
    assert_close(got, turned)

    def record(cb, q):
        ops.rope_kv_store(cb, qkv, cos, sin, q, *caches[:2], position)
        ops.kv_store(cb, qkv[:, 1:3], qkv[:, 3:], *caches[2:], position)

    assert_close(result(dev, record, (3, 1, 70)), turned[:, :1])
    want, x = np.zeros(caches.shape), exact(qkv)
    want[:, :, at] = np.swapaxes([turned[:, 1:3], x[:, 3:], x[:, 1:3], x[:, 3:]], 1, 2)
    assert_close(exact(caches), want)


def test_a_paged_cache_with_stale_rows_past_the_limit(dev):
    qkv, (cos, sin), at, of = normal(dev, (4, 5, 70)), normal(dev, (2, 9, 35)), [8, 2, 3], [1, 0, 0]
    q, caches, cb = dev.zeros((4, 1, 70)), dev.zeros((2, *PAGED)), dev.command_buffer()
    pages = {"page_table": ints(dev, TABLE), "sequence": ints(dev, [*of, -7])}
    stale, position = ints(dev, [-1] * 4), ints(dev, [*at, 1000])
    ops.rope_kv_store(cb, qkv, cos, sin, q, *caches, stale, **pages, rows=fr.Param("rows"))
    tape = cb.capture()
    tape.rebind(stale, position)
    tape.replay(rows=3).wait()
    turned = ref.rope(exact(qkv)[:3], exact(cos)[at], exact(sin)[at])
    assert_close(exact(q), np.concatenate([turned[:, :1], np.zeros((1, 1, 70))]))
    assert_close(exact(caches[0]), paged(turned[:, 1:3], of, at))
    assert_close(exact(caches[1]), paged(exact(qkv)[:, 3:], of, at))


def test_by_default_a_row_is_its_own_sequence_and_positions_are_consecutive(dev):
    kv, caches = normal(dev, (2, 2, 2, 70)), dev.zeros((2, *PAGED))
    with dev.command_buffer() as cb:
        ops.kv_store(cb, *kv, *caches, 5, page_table=ints(dev, TABLE))
    assert (exact(caches) == [paged(rows, [0, 1], [5, 6]) for rows in exact(kv)]).all()


def test_a_limit_on_a_dense_cache_needs_room_only_for_the_live_rows(dev):
    qkv, (cos, sin) = normal(dev, (4, 3, 70)), normal(dev, (2, 9, 35))
    q, caches = dev.zeros((4, 1, 70)), dev.zeros((4, 1, 9, 70))
    with dev.command_buffer() as cb:
        ops.rope_kv_store(cb, qkv, cos, sin, q, *caches[:2], 6, rows=2)
        ops.kv_store(cb, qkv[:, :1], qkv[:, 2:], *caches[2:], 6, rows=2)
    want, x = np.zeros((4, 9, 70)), exact(qkv)[:2]
    want[:, 6:8] = ref.rope(x, exact(cos)[6:8], exact(sin)[6:8])[:, 1], x[:, 2], x[:, 0], x[:, 2]
    assert_close(exact(caches)[:, 0], want)


@pytest.mark.parametrize(
    ("position", "sequence", "page"),
    [(-1, 0, 4), (9, 0, 4), (2**31 - 1, 1, 4), (0, 2, 4), (0, -1, 4), (0, 0, 6), (0, 0, -1)],
)
def test_a_bad_place_fails_and_writes_to_no_page(dev, position, sequence, page):
    kv, arena, table = normal(dev, (2, 1, 2, 70)), dev.zeros((4, *PAGED)), TABLE.copy()
    table[0, 0] = page
    pages, cb = (
        {"page_table": ints(dev, table), "sequence": ints(dev, [sequence])},
        dev.command_buffer(),
    )
    ops.kv_store(cb, *kv, *arena[1:3], ints(dev, [position]), **pages)
    with pytest.raises(fr.KernelError, match="page_table" if page == 4 else f"{page}.*6"):
        cb.commit().wait()
    assert not exact(arena).any()


def test_refusals(dev):
    kv, dense, pages = dev.zeros((2, 3, 2, 70)), dev.zeros((2, 2, 9, 70)), dev.zeros((2, *PAGED))
    table, three, cb = ints(dev, TABLE), ints(dev, [0, 0, 0]), dev.command_buffer()
    for message, (caches, position, options) in {
        r"position has shape \(2,\); it must be \(3,\)": (dense, three[:2], {}),
        "position is f32; it must be i32": (dense, dev.zeros(3), {}),
        "sequence needs a page_table": (dense, 0, {"sequence": three}),
        "page_table has 2 sequences for 3 rows": (pages, 0, {"page_table": table}),
        "kv_heads, pages, page_size": (dense, 0, {"page_table": table, "sequence": three}),
        "position is 7; it must be 0 to 6": (pages, 7, {"page_table": table, "sequence": three}),
    }.items():
        with pytest.raises(fr.BindError, match=message):
            ops.kv_store(cb, *kv, *caches, position, **options)
