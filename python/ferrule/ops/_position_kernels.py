"""The kernels of RoPE and of stores to the KV cache.

They keep their bounds checks, because a position in a Param or a tensor cannot be checked when the
op is recorded. They see a dense cache as one page. An empty array stands for an absent one.
"""

from typing import Any, Literal

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._helpers import load_f32, team_sum
from ferrule.ops._row_limit import is_past_limit


@func
def _position(row: Any, start: Any, positions: Any, by_row: bool) -> Any:
    return positions[row] if by_row else start + row


@func
def _place(row: Any, position: Any, table: Any, sequences: Any, page_size: Any, paged: bool) -> Any:
    """This row's page in the cache, and its slot in that page."""
    if not paged:
        return 0, position
    column = position // page_size
    sequence = i32(sequences[row]) if len(sequences) else 0 if table.shape[0] == 1 else row
    page = table[sequence, column]
    # A load that fails its check gives 0, and page 0 may belong to another sequence.
    is_listed = 0 <= sequence < table.shape[0] and 0 <= column < table.shape[1]
    return page if is_listed else -1, position - column * page_size


@func
def _rotated(pair: Any, angle: Any) -> Any:
    (low, high), (cos, sin) = pair, angle
    return low * cos - high * sin, high * cos + low * sin


@func
def _inverse_rms(x: Any, row: Any, head: Any, eps: Any, team_size: int, width: int) -> Any:
    squares = 0.0
    for i in range(fr.local_id() % team_size * width, x.shape[2], team_size * width):
        run = load_f32(x, (row, head, i), width)
        for n in range(width):
            squares = fr.fma(run[n], run[n], squares)
    return 1.0 / fr.sqrt(team_sum(f32(squares), team_size) / f32(x.shape[2]) + eps)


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
    position = _position(row, start, positions, by_row)
    for i in range(fr.local_id(), half, 32):
        pair = f32(x[row, head, i]), f32(x[row, head, i + half])
        angle = cos[position, i], sin[position, i]
        out[row, head, i], out[row, head, i + half] = _rotated(pair, angle)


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
    row, head = fr.group_id(0), fr.group_id(1)
    position = _position(row, start, positions, by_row)
    page, slot = _place(row, position, page_table, sequence, k_cache.shape[2], paged)
    for i in range(fr.local_id(), k.shape[2], 32):
        k_cache[head, page, slot, i], v_cache[head, page, slot, i] = (
            k[row, head, i],
            v[row, head, i],
        )


@op_kernel()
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
    team_size: int,
    width: int,
    normed: bool,
    by_row: bool,
    paged: bool,
    workgroup_size: int,
) -> None:
    """A team of threads takes one head of one row, and each thread `width` pairs at a time."""
    teams, heads, half = workgroup_size // team_size, qkv.shape[1], cos.shape[1]
    number = fr.group_id() * teams
    if number >= rows * heads:
        return
    if teams > 1:
        number += fr.local_id() // team_size
    # A spare team takes part in the norm's shuffles, and stores nothing.
    is_spare, number = number >= rows * heads, min(number, rows * heads - 1)
    row, head = number // heads, number % heads
    if not by_row and head == 0 and fr.local_id() % team_size == 0:
        fr.prefetch(cos, (start + row, 0))
        fr.prefetch(sin, (start + row, 0))
    # qkv has the Q heads, then the K heads, then the V heads. These are `head`'s index among the K
    # heads and among the V heads, negative if `head` comes before them.
    k_head = head - q.shape[1]
    v_head = k_head - k_cache.shape[0]
    position = _position(row, start, positions, by_row)
    page, slot = _place(row, position, page_table, sequence, k_cache.shape[2], paged)
    scale = _inverse_rms(qkv, row, head, eps, team_size, width) if normed else 1.0
    for i in range(fr.local_id() % team_size * width, 0 if is_spare else half, team_size * width):
        j = i + half
        pair = _get(qkv, (row, head, i), width), _get(qkv, (row, head, j), width)
        angle = _get(cos, (position, i), width), _get(sin, (position, i), width)
        if k_head < 0:
            low, high = _rotated(_scaled(pair, scale, q_norm, i, j, width, normed), angle)
            _put(q, (row, head, i), low, width)
            _put(q, (row, head, j), high, width)
        elif v_head < 0:
            low, high = _rotated(_scaled(pair, scale, k_norm, i, j, width, normed), angle)
            _put(k_cache, (k_head, page, slot, i), low, width)
            _put(k_cache, (k_head, page, slot, j), high, width)
        else:
            _put(v_cache, (v_head, page, slot, i), pair[0], width)
            _put(v_cache, (v_head, page, slot, j), pair[1], width)


@func
def _scaled(pair: Any, scale: Any, norm: Any, i: Any, j: Any, width: int, normed: bool) -> Any:
    if not normed:
        return pair
    return pair[0] * scale * _get(norm, i, width), pair[1] * scale * _get(norm, j, width)


@func
def _get(array: Any, index: Any, width: int) -> Any:
    """A number, or a vector of `width` elements."""
    return f32(array[index] if width == 1 else fr.load(array, index, width))


@func
def _put(array: Any, index: Any, value: Any, width: int) -> None:
    if width == 1:
        array[index] = value
    else:
        fr.store(array, index, value)
