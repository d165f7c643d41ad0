"""The kernels of RoPE and of stores to the KV cache. A SIMD group takes a few heads of one row.

They keep their bounds checks, because a position in a Param or a tensor cannot be checked when the
op is recorded. They see a dense cache as one page. An empty array stands for an absent one.
"""

from typing import Any, Literal

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._row_limit import is_past_limit


@func
def _position(start: Any, positions: Any, by_row: bool) -> Any:
    return positions[fr.group_id(0)] if by_row else start + fr.group_id(0)


@func
def _place(position: Any, table: Any, sequences: Any, page_size: Any, paged: bool) -> Any:
    """This row's page in the cache, and its slot in that page."""
    if not paged:
        return 0, position
    row, column = fr.group_id(0), position // page_size
    sequence = i32(sequences[row]) if len(sequences) else 0 if table.shape[0] == 1 else row
    page = table[sequence, column]
    # A load that fails its check gives 0, and page 0 may belong to another sequence.
    is_listed = 0 <= sequence < table.shape[0] and 0 <= column < table.shape[1]
    return page if is_listed else -1, position - column * page_size


@func
def _rotated(low: Any, high: Any, cos: Any, sin: Any) -> Any:
    return low * cos - high * sin, high * cos + low * sin


@func
def _inverse_rms(x: Any, head: Any, eps: Any) -> Any:
    squares = 0.0
    for i in range(fr.local_id(), x.shape[2], 32):
        element = f32(x[fr.group_id(0), head, i])
        squares += element * element
    return 1.0 / fr.sqrt(fr.simd_sum(squares) / f32(x.shape[2]) + eps)


@op_kernel(workgroup_size=32)
def rope(
    x: In[Any, Literal[3]],
    cos: In[f32, Literal[2]],
    sin: In[f32, Literal[2]],
    out: Out[Any, Literal[3]],
    start: i32,
    positions: In[Any],
    rows: i32,
    *,
    by_row: bool,
    limited: bool,
) -> None:
    if is_past_limit(rows, limited):
        return
    row, head, half = fr.group_id(0), fr.group_id(1), cos.shape[1]
    position = _position(start, positions, by_row)
    for i in range(fr.local_id(), half, 32):
        out[row, head, i], out[row, head, i + half] = _rotated(
            f32(x[row, head, i]), f32(x[row, head, i + half]), cos[position, i], sin[position, i]
        )


@op_kernel(workgroup_size=32)
def kv_store(
    k: In[Any, Literal[3]],
    v: In[Any, Literal[3]],
    k_cache: Out[Any, Literal[4]],
    v_cache: Out[Any, Literal[4]],
    start: i32,
    positions: In[Any],
    page_table: In[Any, Literal[2]],
    sequence: In[Any],
    rows: i32,
    *,
    by_row: bool,
    paged: bool,
    limited: bool,
) -> None:
    if is_past_limit(rows, limited):
        return
    row, head, position = fr.group_id(0), fr.group_id(1), _position(start, positions, by_row)
    page, slot = _place(position, page_table, sequence, k_cache.shape[2], paged)
    for i in range(fr.local_id(), k.shape[2], 32):
        k_cache[head, page, slot, i], v_cache[head, page, slot, i] = (
            k[row, head, i],
            v[row, head, i],
        )


@op_kernel(workgroup_size=32)
def rope_kv_store(
    qkv: In[Any, Literal[3]],
    cos: In[f32, Literal[2]],
    sin: In[f32, Literal[2]],
    q_norm: In[Any],
    k_norm: In[Any],
    eps: f32,
    q: Out[Any, Literal[3]],
    k_cache: Out[Any, Literal[4]],
    v_cache: Out[Any, Literal[4]],
    start: i32,
    positions: In[Any],
    page_table: In[Any, Literal[2]],
    sequence: In[Any],
    rows: i32,
    *,
    each: int,  # heads, whose loads are in flight together
    normed: bool,
    by_row: bool,
    paged: bool,
    limited: bool,
) -> None:
    if not by_row:
        fr.prefetch(cos, (start + fr.group_id(0), fr.local_id()))
        fr.prefetch(sin, (start + fr.group_id(0), fr.local_id()))
    if is_past_limit(rows, limited):
        return
    row, first, last, half = fr.group_id(0), fr.group_id(1) * each, qkv.shape[1] - 1, cos.shape[1]
    first_key, first_value = q.shape[1], q.shape[1] + k_cache.shape[0]
    position = _position(start, positions, by_row)
    page, slot = _place(position, page_table, sequence, k_cache.shape[2], paged)
    lows, highs, scales = fr.local(f32, each), fr.local(f32, each), fr.local(f32, each)
    if normed:
        for n in range(each):
            scales[n] = _inverse_rms(qkv, min(first + n, last), eps)
    for i in range(fr.local_id(), half, 32):
        j, angle = i + half, (cos[position, i], sin[position, i])
        for n in range(each):
            head = min(first + n, last)
            lows[n], highs[n] = qkv[row, head, i], qkv[row, head, j]
        for n in range(each):
            head, low, high = first + n, lows[n], highs[n]
            if head < first_key:
                if normed:
                    low, high = low * scales[n] * q_norm[i], high * scales[n] * q_norm[j]
                q[row, head, i], q[row, head, j] = _rotated(low, high, *angle)
            elif head < first_value:
                if normed:
                    low, high = low * scales[n] * k_norm[i], high * scales[n] * k_norm[j]
                head -= first_key
                k_cache[head, page, slot, i], k_cache[head, page, slot, j] = _rotated(
                    low, high, *angle
                )
            elif head <= last:
                head -= first_value
                v_cache[head, page, slot, i], v_cache[head, page, slot, j] = low, high
