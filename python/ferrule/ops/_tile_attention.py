"""Attention on tiles, for every backend and every option.

A *query* is one head of one row. A workgroup takes consecutive rows of one sequence, and for each
of those one or several heads that share a KV head. Those queries are the rows of its tiles. It goes
through their keys a tile at a time with an online softmax: it keeps a running maximum of each
query's scores, and rescales the query's sums whenever that maximum rises.

The products multiply a hidden key's value by a weight of 0, which gives NaN if that value is not
finite. So a query whose result is not finite is computed again by `_attend_key_by_key`, which skips
hidden keys. That also covers the scores that the tiles' arithmetic overflows on.
"""

import math
from typing import Any, Literal

from ferrule._dtypes import DType, bool_, f32, i32, u32
from ferrule._lang import intrinsics as fr
from ferrule._lang import tile_intrinsics as tiles
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._helpers import LOWEST, assert_in_bounds, carry
from ferrule.ops._row_limit import live_rows

# Which rows a workgroup takes. For all but BLOCKS the grid has a workgroup for each row.
BLOCKS = "blocks"  # as many as fit, since all rows are of one sequence
EACH_ROW = "each row"
LONE_ROWS = "lone rows"  # its row, if neither neighbour is of the same sequence
RUNS = "runs"  # as many as fit of the rows that LONE_ROWS leaves, if its row is the first of those

_EXPONENT = 0x7F800000  # an f32 with all of these bits is infinite or NaN


@op_kernel()
def attend(
    # (batch, heads, rows, dim) if `by_head`, and otherwise (batch, 1, rows * heads, dim)
    q: In[Any, Literal[4]],
    keys: In[Any, Literal[4]],  # (batch, kv_heads, slots, dim)
    values: In[Any, Literal[4]],
    out: Out[Any, Literal[4]],  # like `q`, or the partials, with the splits as axis 1
    mask: In[Any, Literal[3]],  # (batch, its rows of all heads, capacity)
    positions: In[Any, Literal[3]],  # (batch, rows, 1)
    page_table: In[Any, Literal[3]],  # (sequences, pages_per_sequence, 1)
    sequences: In[Any],
    pages: In[Any],  # as long as the cache has pages, so that an error quotes a bad page's number
    position: i32,  # a row's position is `row * step` plus this, or plus its one of `positions`
    step: i32,
    window: i32,
    scale: f32,
    rows: i32,
    count: i32,
    heads: i32,
    together: i32,  # the heads that a workgroup takes
    mask_row_step: i32,
    mask_head_step: i32,
    *,
    shape: tuple[int, int, int],  # a tile's queries, keys and elements of a head
    stages: int | None,
    operand: DType,
    takes: str,
    by_head: bool,
    writes_partials: bool,
    masked: bool,
    has_positions: bool,
    has_sequences: bool,
    page_size: int,  # 0 for a dense cache
    limited: bool,
    fast_math: bool,
    workgroup_size: int,
) -> None:
    """Grid axis 0 counts heads, then batch entries, then rows from the last. Axis 1 is splits."""
    height, tile_keys, width = shape
    tiles.tile_stages(stages)

    # 1. Find the workgroup's heads and rows. The last rows see the most keys, so they start first.
    sharing = heads // keys.shape[1]
    parts = (sharing + together - 1) // together
    groups = keys.shape[1] * parts
    kv_head, batch = fr.group_id(0) % groups // parts, fr.group_id(0) // groups % len(q)
    first_head = kv_head * sharing + fr.group_id(0) % parts * together
    end_head = min(first_head + together, (kv_head + 1) * sharing)
    block = (fr.group_count(0) - 1 - fr.group_id(0)) // (groups * len(q))
    live = live_rows(rows, count, limited)
    top, bottom = _own_rows(block, height // together, live, sequences, takes)
    if top >= bottom:
        return
    sequence = sequences[top] if has_sequences else 0 if takes == BLOCKS else top

    # 2. Find the keys that those rows see, and this split's share of them.
    if has_positions:
        earliest, latest = _extremes(positions, batch, top, bottom, step)
    else:
        earliest, latest = position + top * step, position + (bottom - 1) * step
    capacity = page_table.shape[1] * page_size if page_size else keys.shape[2]
    if min(earliest, latest) < 0 or latest >= capacity:
        bad = earliest if earliest < 0 else latest
        assert_in_bounds(page_table[0, bad // page_size, 0] if page_size else keys[0, 0, bad, 0])
        return
    begin, end = max(earliest - window + 1, 0), latest + 1
    if writes_partials:
        share = ((end - begin - 1) // (fr.group_count(1) * tile_keys) + 1) * tile_keys
        begin += min(fr.group_id(1) * share, end - begin)
        end = begin + min(share, end - begin)
    cache = batch, kv_head, page_table, sequence, page_size

    # 3. Load the queries. The tile's spare rows are zeros, and are never stored.
    number = tiles.tile_index((height, 1), 0)
    if by_head:
        row, head, is_used = top + number, first_head, top + number < bottom
        source, target, limit = (batch, head, top, 0), (batch, head, top, 0), bottom
    else:
        row, head = top + number // together, first_head + number % together
        is_used = (row < bottom) & (head < end_head)
        index, limit = row * heads + head if is_used else -1, bottom * heads
        source, target = (batch, 0, index, 0), (batch, fr.group_id(1), index, 0)
    queries = operand(tiles.tile_load(q, source, (height, width), rows=limit))
    row = min(row, bottom - 1)
    last_seen = row * step + (
        tiles.tile_load(positions, (batch, row, 0), (height, 1)) if has_positions else position
    )

    # 4. The online softmax. With `in_bits`, `peak` is in units of log 2.
    in_bits = fast_math and not masked
    factor = scale * math.log2(math.e) if in_bits else scale
    peak, total = tiles.tile((height, 1), LOWEST), tiles.tile((height, 1), 0.0)
    sums = tiles.tile((height, width), 0.0)
    if not fast_math:
        total_error, sums_error = tiles.tile((height, 1), 0.0), tiles.tile((height, width), 0.0)
    for first in range(begin, end, tile_keys):
        at, stop = _key_tile(cache, first, end, tile_keys), None if page_size else end
        key_tile = operand(tiles.tile_load(keys, at, (tile_keys, width), rows=stop))
        value_tile = operand(tiles.tile_load(values, at, (tile_keys, width), rows=stop))
        scores = tiles.dot(queries, key_tile.T)
        if not in_bits:
            scores = scores * factor
        if masked:
            mask_at = batch, row * mask_row_step + head * mask_head_step, first
            scores = _masked(scores, tiles.tile_load(mask, mask_at, scores.shape))
        if first + tile_keys > earliest + 1 or first <= latest - window:
            age = last_seen - first - tiles.tile_index((1, tile_keys), 1)
            scores = scores if u32(age) < u32(window) else -math.inf
        if in_bits:
            raised = max(peak, tiles.row_max(scores) * factor)
            weights, decay = fr.exp2(fr.fma(scores, factor, -raised)), fr.exp2(peak - raised)
        else:
            raised = max(peak, tiles.row_max(scores))
            weights, decay = fr.exp(scores - raised), fr.exp(peak - raised)
        peak = raised
        if fast_math:
            total = total * decay + tiles.row_sum(weights)
            sums = tiles.dot(operand(weights), value_tile, sums * decay)
        else:
            total, total_error = carry(total * decay, total_error * decay + tiles.row_sum(weights))
            sums, sums_error = carry(
                sums * decay, tiles.dot(weights, value_tile, sums_error * decay)
            )

    # 5. Store the results.
    dim = q.shape[3]
    if writes_partials:
        tiles.tile_store(out, target, sums)
        natural_peak = peak * math.log(2) if in_bits & (total != 0.0) else peak
        tiles.tile_store(out, (batch, fr.group_id(1), index, dim), natural_peak)
        tiles.tile_store(out, (batch, fr.group_id(1), index, dim + 1), total)
    elif fast_math:
        tiles.tile_store(out, target, sums * normalised(1.0, total, masked), rows=limit)
    else:
        tiles.tile_store(out, target, normalised(sums, total, masked), rows=limit)
    if page_size and first_head == 0:
        _check_pages(cache, pages, begin, end, workgroup_size)

    # 6. Compute again each query whose sums are not finite, or whose largest weight is not near 1.
    is_suspect = fr.bitcast(i32, tiles.row_sum(sums) + total) & _EXPONENT == _EXPONENT
    if not masked:
        is_suspect = is_suspect | ((total < 0.5) & (begin < end))
    suspects = fr.shared(i32, (height, 1))
    tiles.tile_store(suspects, (0, 0), i32(is_suspect & is_used))
    fr.barrier()
    for n in range(fr.local_id() // 32, (bottom - top) * together, workgroup_size // 32):
        if suspects[n, 0]:
            r, h = top + n // together, first_head + n % together
            last = r * step + (positions[batch, r, 0] if has_positions else position)
            place = (batch, h, r) if by_head else (batch, 0, r * heads + h)
            _attend_key_by_key(
                (q, keys, values, out),
                place,
                cache,
                (max(begin, last - window + 1), min(end, last + 1)),
                (mask, r * mask_row_step + h * mask_head_step, masked),
                scale,
                width,
                writes_partials,
            )


@func
def is_lone(sequences: Any, row: Any, live: Any) -> Any:
    """Whether neither of the row's neighbours is of the row's sequence."""
    before = row > 0 and sequences[row - 1] == sequences[row]
    return not (before or (row + 1 < live and sequences[row + 1] == sequences[row]))


@func
def normalised(sums: Any, total: Any, masked: bool) -> Any:
    """`sums / total`. A row whose keys a mask hides has zeros."""
    if masked:
        return 0.0 if total == 0.0 else sums / total
    return sums / total


@func
def _own_rows(block: Any, most: Any, live: Any, sequences: Any, takes: str) -> Any:
    """The workgroup's first row and the end of its rows, which are at most `most`."""
    if takes == BLOCKS:
        return block * most, min((block + 1) * most, live)
    if block >= live:
        return 0, 0
    if takes == EACH_ROW:
        return block, block + 1
    if takes == LONE_ROWS:
        return block, block + i32(is_lone(sequences, block, live))
    own = sequences[block]
    if is_lone(sequences, block, live) or (block % most != 0 and sequences[block - 1] == own):
        return 0, 0
    bottom = min((block // most + 1) * most, live)
    for row in range(bottom - 1, block, -1):
        bottom = bottom if sequences[row] == own else row
    return block, bottom


@func
def _extremes(positions: Any, batch: Any, top: Any, bottom: Any, step: Any) -> Any:
    earliest = latest = positions[batch, top, 0] + top * step
    for row in range(top + 1, bottom):
        position = positions[batch, row, 0] + row * step
        earliest, latest = min(earliest, position), max(latest, position)
    return earliest, latest


@func
def _check_pages(cache: Any, pages: Any, begin: Any, end: Any, workgroup_size: int) -> None:
    """A tile load reads zeros for a bad page, and reports nothing."""
    _, _, page_table, sequence, page_size = cache
    stop = (end - 1) // page_size + 1 if begin < end else 0
    for entry in range(begin // page_size + fr.local_id(), stop, workgroup_size):
        assert_in_bounds(pages[page_table[sequence, entry, 0]])


@func
def _key_tile(cache: Any, first: Any, end: Any, tile_keys: int) -> Any:
    """The `at` of the keys from position `first` on. A paged cache has none from `end` on."""
    batch, kv_head, page_table, sequence, page_size = cache
    if not page_size:
        return batch, kv_head, first, 0
    key = first + tiles.tile_index((tile_keys, 1), 0)
    entry = key // page_size if key < end else -1
    page = tiles.tile_load(page_table, (sequence, entry, 0), (tile_keys, 1), fill=-1)
    return batch, kv_head, page * page_size + key % page_size, 0


@func
def _masked(scores: Any, mask: Any) -> Any:
    if mask.dtype == bool_:
        return scores if mask else -math.inf
    return scores + f32(mask)


@func
def _attend_key_by_key(
    arrays: Any,
    place: Any,
    cache: Any,
    seen: Any,
    mask_row: Any,
    scale: Any,
    width: int,
    writes_partials: bool,
) -> None:
    """One query's attention by one SIMD group, in f32. A hidden key is not even loaded."""
    (q, keys, values, out), (mask, mask_index, masked) = arrays, mask_row
    batch, kv_head, page_table, sequence, page_size = cache
    dim, lane = q.shape[3], fr.lane_id()
    sums, errors = fr.local(f32, (width + 31) // 32), fr.local(f32, (width + 31) // 32)
    for d in range(lane, dim, 32):
        sums[d // 32], errors[d // 32] = 0.0, 0.0
    peak, total, total_error = LOWEST, 0.0, 0.0
    for key in range(seen[0], seen[1]):
        bias = _masked(0.0, mask[batch, mask_index, key]) if masked else 0.0
        if bias == -math.inf:
            continue
        slot = key
        if page_size:
            slot = page_table[sequence, key // page_size, 0] * page_size + key % page_size
        part = 0.0
        for d in range(lane, dim, 32):
            part += q[place[0], place[1], place[2], d] * scale * keys[batch, kv_head, slot, d]
        score = fr.simd_sum(part) + bias
        raised = max(peak, score)
        weight, decay, peak = fr.exp(score - raised), fr.exp(peak - raised), raised
        total, total_error = carry(total * decay, total_error * decay + weight)
        for d in range(lane, dim, 32):
            term, i = weight * values[batch, kv_head, slot, d], d // 32
            sums[i], errors[i] = carry(sums[i] * decay, errors[i] * decay + term)
    layer = fr.group_id(1) if writes_partials else place[1]
    for d in range(lane, dim, 32):
        result = sums[d // 32] if writes_partials else normalised(sums[d // 32], total, masked)
        out[batch, layer, place[2], d] = result
    if writes_partials and lane == 0:
        out[batch, layer, place[2], dim], out[batch, layer, place[2], dim + 1] = peak, total


@op_kernel(checked=False)
def merge(
    partials: In[f32, Literal[3]],  # as `AttentionProblem` describes them
    out: Out[Any],
    sequences: In[Any],
    rows: i32,
    count: i32,
    heads: i32,
    *,
    each: int,
    only_lone_rows: bool,
    masked: bool,
    limited: bool,
    workgroup_size: int,
) -> None:
    """Combines the partials of 32 elements (grid axis 1) of one query (grid axis 0).

    A SIMD group takes `each` splits. Its lane n adds up element n of the 32, and computes the
    factor that rescales its split n. Every load is issued before any is used.
    """
    query, lane = fr.group_id(0), fr.lane_id()
    # A lone SIMD group's number is a constant, which saves instructions in each load's address.
    team = fr.local_id() // 32 if workgroup_size > 32 else 0
    if limited or only_lone_rows:
        row, live = query // heads % count, live_rows(rows, count, limited)
        if row >= live or (only_lone_rows and not is_lone(sequences, row, live)):
            return
    splits, dim = partials.shape[1], partials.shape[2] - 2
    d, first = fr.group_id(1) * 32 + lane, team * each
    parts = fr.local(f32, each)
    for n in range(each):
        parts[n] = partials[query, min(first + n, splits - 1), min(d, dim - 1)]
    own = min(first + lane % each, splits - 1)
    own_peak, own_total = partials[query, own, dim], partials[query, own, dim + 1]
    peak = fr.simd_max(own_peak)
    factor = fr.exp(own_peak - peak) if lane < each and first + lane < splits else 0.0
    total, value = fr.simd_sum(factor * own_total), 0.0
    for n in range(each):
        value = fr.fma(fr.simd_shuffle(factor, n), parts[n] if first + n < splits else 0.0, value)
    if workgroup_size > 32:
        value, total = _across_teams(value, total, peak, workgroup_size // 32)
    if team == 0 and d < dim:
        out[query * dim + d] = normalised(value, total, masked)


@func
def _across_teams(value: Any, total: Any, peak: Any, teams: int) -> Any:
    """Adds up the SIMD groups' values and totals, each of which is relative to its own peak."""
    team, lane = fr.local_id() // 32, fr.lane_id()
    held = fr.shared(f32, (teams, 34))
    held[team, lane] = value
    if lane == 0:
        held[team, 32], held[team, 33] = total, peak
    fr.barrier()
    highest = fr.simd_max(held[lane % teams, 33])
    all_values, all_totals = 0.0, 0.0
    for n in range(teams):
        factor = fr.exp(held[n, 33] - highest)
        all_values = fr.fma(factor, held[n, lane], all_values)
        all_totals = fr.fma(factor, held[n, 32], all_totals)
    return all_values, all_totals
