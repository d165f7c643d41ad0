"""The kernels of RoPE and of stores to the KV cache. One SIMD group takes one head of one row.

They keep their bounds checks, because a position in a Param or a tensor cannot be checked when the
op is recorded. Each op has two kernels around one body. The plain one takes consecutive positions
and a dense cache. The `_batch` one looks up each row's place, and sees a dense cache as one page.
"""

from typing import Any, Literal

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._row_limit import is_past_limit


@func
def _place(
    start: Any, positions: Any, table: Any, sequences: Any, page_size: Any, paged: bool
) -> Any:
    """This row's position, and its (page, slot) in the cache. An empty array was not given."""
    row = fr.group_id(0)
    position = positions[row] if len(positions) else start + row
    if not paged:
        return position, (0, position)
    sequence, column = sequences[row] if len(sequences) else row, position // page_size
    page = table[sequence, column]
    # A load that fails its check gives 0, and page 0 may belong to another sequence.
    is_listed = 0 <= sequence < table.shape[0] and 0 <= column < table.shape[1]
    return position, (page if is_listed else -1, position - column * page_size)


@func
def _put(cache: Any, head: Any, place: Any, i: Any, value: Any) -> None:
    if len(place) == 1:
        cache[head, place[0], i] = value
    else:
        cache[head, place[0], place[1], i] = value


@func
def _rotated(x: Any, cos: Any, sin: Any, position: Any, i: Any) -> Any:
    """Elements `i` and `i + head_dim / 2` of this workgroup's head, after the rotation."""
    row, head = fr.group_id(0), fr.group_id(1)
    a, b = f32(x[row, head, i]), f32(x[row, head, i + cos.shape[1]])
    c, s = cos[position, i], sin[position, i]
    return a * c - b * s, b * c + a * s


@func
def _rotate_head(x: Any, cos: Any, sin: Any, out: Any, position: Any) -> None:
    row, head, half = fr.group_id(0), fr.group_id(1), cos.shape[1]
    for i in range(fr.local_id(), half, 32):
        out[row, head, i], out[row, head, i + half] = _rotated(x, cos, sin, position, i)


@func
def _store_head(k: Any, v: Any, k_cache: Any, v_cache: Any, place: Any) -> None:
    row, head = fr.group_id(0), fr.group_id(1)
    for i in range(fr.local_id(), k.shape[2], 32):
        _put(k_cache, head, place, i, k[row, head, i])
        _put(v_cache, head, place, i, v[row, head, i])


@func
def _route_head(
    qkv: Any, cos: Any, sin: Any, q: Any, k_cache: Any, v_cache: Any, position: Any, place: Any
) -> None:
    row, head, half = fr.group_id(0), fr.group_id(1), cos.shape[1]
    # qkv has the Q heads, then the K heads, then the V heads. These are `head`'s index among the K
    # heads and among the V heads, negative if `head` comes before them.
    k_head = head - q.shape[1]
    v_head = k_head - k_cache.shape[0]
    fr.prefetch(cos, (position, fr.local_id()))
    fr.prefetch(sin, (position, fr.local_id()))
    for i in range(fr.local_id(), half, 32):
        if v_head >= 0:
            pair = qkv[row, head, i], qkv[row, head, i + half]
            _put(v_cache, v_head, place, i, pair[0])
            _put(v_cache, v_head, place, i + half, pair[1])
        elif k_head >= 0:
            pair = _rotated(qkv, cos, sin, position, i)
            _put(k_cache, k_head, place, i, pair[0])
            _put(k_cache, k_head, place, i + half, pair[1])
        else:
            q[row, head, i], q[row, head, i + half] = _rotated(qkv, cos, sin, position, i)


@op_kernel(workgroup_size=32)
def rope(
    x: In[Any, Literal[3]],
    cos: In[f32, Literal[2]],
    sin: In[f32, Literal[2]],
    out: Out[Any, Literal[3]],
    start: i32,
    rows: i32,
    *,
    limited: bool,
) -> None:
    if not is_past_limit(rows, limited):
        _rotate_head(x, cos, sin, out, start + fr.group_id(0))


@op_kernel(workgroup_size=32)
def rope_batch(
    x: In[Any, Literal[3]],
    cos: In[f32, Literal[2]],
    sin: In[f32, Literal[2]],
    out: Out[Any, Literal[3]],
    positions: In[i32],
    rows: i32,
    *,
    limited: bool,
) -> None:
    if not is_past_limit(rows, limited):
        _rotate_head(x, cos, sin, out, positions[fr.group_id(0)])


@op_kernel(workgroup_size=32)
def kv_store(
    k: In[Any, Literal[3]],
    v: In[Any, Literal[3]],
    k_cache: Out[Any, Literal[3]],
    v_cache: Out[Any, Literal[3]],
    start: i32,
    rows: i32,
    *,
    limited: bool,
) -> None:
    if not is_past_limit(rows, limited):
        _store_head(k, v, k_cache, v_cache, (start + fr.group_id(0),))


@op_kernel(workgroup_size=32)
def kv_store_batch(
    k: In[Any, Literal[3]],
    v: In[Any, Literal[3]],
    k_cache: Out[Any, Literal[4]],
    v_cache: Out[Any, Literal[4]],
    start: i32,
    positions: In[i32],
    page_table: In[i32, Literal[2]],
    sequence: In[i32],
    rows: i32,
    *,
    paged: bool,
    limited: bool,
) -> None:
    if not is_past_limit(rows, limited):
        _, place = _place(start, positions, page_table, sequence, k_cache.shape[2], paged)
        _store_head(k, v, k_cache, v_cache, place)


@op_kernel(workgroup_size=32)
def rope_kv_store(
    qkv: In[Any, Literal[3]],
    cos: In[f32, Literal[2]],
    sin: In[f32, Literal[2]],
    q: Out[Any, Literal[3]],
    k_cache: Out[Any, Literal[3]],
    v_cache: Out[Any, Literal[3]],
    start: i32,
    rows: i32,
    *,
    limited: bool,
) -> None:
    if not is_past_limit(rows, limited):
        position = start + fr.group_id(0)
        _route_head(qkv, cos, sin, q, k_cache, v_cache, position, (position,))


@op_kernel(workgroup_size=32)
def rope_kv_store_batch(
    qkv: In[Any, Literal[3]],
    cos: In[f32, Literal[2]],
    sin: In[f32, Literal[2]],
    q: Out[Any, Literal[3]],
    k_cache: Out[Any, Literal[4]],
    v_cache: Out[Any, Literal[4]],
    start: i32,
    positions: In[i32],
    page_table: In[i32, Literal[2]],
    sequence: In[i32],
    rows: i32,
    *,
    paged: bool,
    limited: bool,
) -> None:
    if not is_past_limit(rows, limited):
        position, place = _place(start, positions, page_table, sequence, k_cache.shape[2], paged)
        _route_head(qkv, cos, sin, q, k_cache, v_cache, position, place)
