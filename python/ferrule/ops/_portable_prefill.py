"""The portable attention kernel for several rows of queries, and its planner.

Each thread takes one query and runs an online softmax: it keeps a running maximum of the scores,
and rescales its sums whenever that maximum rises. No reduction across lanes is needed. The
workgroup loads keys and values into shared memory a tile at a time, where all its threads use them.
"""

import math
from typing import Any, Literal

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._helpers import LOWEST, RUN, carry, head_load_width, load_f32
from ferrule.ops._problems import AttentionProblem


def prefill(p: AttentionProblem) -> GroupDispatch:
    rows, heads, dim = p.q.shape
    queries, tile_keys = p.q.device._traits.prefill_tile
    kernel = _prefill.specialize(
        dim=dim,
        width=head_load_width(p.q),
        tile_keys=tile_keys,
        workgroup_size=queries,
    )
    return GroupDispatch(kernel, p.portable_args(), (ceil_div(rows, queries), heads))


@op_kernel(checked=False)
def _prefill(
    q: In[Any, Literal[3]],
    keys: In[Any],
    values: In[Any],
    out: Out[Any, Literal[3]],
    cache: In[Any],  # `AttentionProblem.cache_positions`
    position: i32,
    scale: f32,
    sharing: i32,  # query heads per KV head
    *,
    dim: int,
    width: int,
    tile_keys: int,
    workgroup_size: int,
) -> None:
    """Attention for `workgroup_size` rows (grid axis 0) of one query head (grid axis 1)."""
    rows, head, thread = q.shape[0], fr.group_id(1), fr.local_id()
    # The last rows see the most keys, so they go to the workgroups that start first.
    first_row = (fr.group_count(0) - 1 - fr.group_id(0)) * workgroup_size
    row = min(first_row + thread, rows - 1)
    row0_position = min(max(position, 0), len(cache) - rows)
    last_key = row0_position + min(first_row + workgroup_size, rows) - 1  # for the whole workgroup
    kv_start = head // sharing * len(cache) * dim
    runtime_dim = q.shape[2]  # equals `dim`, but a loop up to it is not unrolled

    query = fr.local(f32, dim)
    sums = fr.local(f32, dim)  # weighted values since the last `carry`, relative to `running_max`
    scores = fr.local(f32, tile_keys)
    k_tile, v_tile = fr.shared(f32, tile_keys * dim), fr.shared(f32, tile_keys * dim)
    carried = fr.local(f32, dim)  # weighted values up to that `carry`, relative to `carried_max`
    for d in range(runtime_dim):
        query[d], sums[d], carried[d] = q[row, head, d] * scale, 0.0, 0.0
    running_max, weight_sum, carried_max, carried_weight_sum = LOWEST, 0.0, LOWEST, 0.0

    for first_key in range(0, last_key + 1, tile_keys):
        # 1. Load a tile of keys and values, padded with zeros past the last key.
        fr.barrier()
        valid = (last_key + 1 - first_key) * dim
        for i in range(thread, tile_keys * dim, workgroup_size):
            k_tile[i] = keys[kv_start + first_key * dim + i] if i < valid else 0.0
            v_tile[i] = values[kv_start + first_key * dim + i] if i < valid else 0.0
        fr.barrier()

        # 2. Score the keys, apply the causal mask, and turn the scores into weights.
        _score_keys(scores, query, k_tile, runtime_dim, dim, width)
        previous_max = running_max
        for key in range(tile_keys):
            scores[key] = scores[key] if first_key + key <= row0_position + row else -math.inf
            running_max = max(running_max, scores[key])
        rescale, tile_weight_sum = fr.exp(previous_max - running_max), 0.0
        for key in range(tile_keys):
            scores[key] = fr.exp(scores[key] - running_max)
            tile_weight_sum += scores[key]
        weight_sum = fr.fma(weight_sum, rescale, tile_weight_sum)

        # 3. Add the weighted values. Most tiles are visible in full to every row of the workgroup.
        if first_key + tile_keys <= row0_position + first_row + 1:
            _add_values(sums, rescale, scores, v_tile, runtime_dim, tile_keys, dim, width)
        else:
            visible = row0_position + row + 1 - first_key
            _add_values(sums, rescale, scores, v_tile, runtime_dim, visible, dim, width)

        # 4. After every RUN tiles, and after the last, move the sums into the compensated totals.
        if (first_key + tile_keys) % (RUN * tile_keys) == 0 or first_key + tile_keys > last_key:
            rescale, carried_max = fr.exp(carried_max - running_max), running_max
            carried_weight_sum, weight_sum = carry(carried_weight_sum * rescale, weight_sum)
            for d in range(runtime_dim):
                carried[d], sums[d] = carry(carried[d] * rescale, sums[d])

    if first_row + thread < rows:
        for d in range(runtime_dim):
            out[row, head, d] = carried[d] / carried_weight_sum


@func
def _score_keys(
    scores: Any, query: Any, k_tile: Any, runtime_dim: Any, dim: int, width: int
) -> None:
    """`scores = k_tile @ query`."""
    for key in range(len(scores)):
        scores[key] = 0.0
    for d in range(0, runtime_dim, width):
        query_part = load_f32(query, d, width)
        for key in range(len(scores)):
            key_part = load_f32(k_tile, key * dim + d, width)
            for i in range(width):
                scores[key] = fr.fma(query_part[i], key_part[i], scores[key])


@func
def _add_values(
    sums: Any,
    rescale: f32,
    weights: Any,
    v_tile: Any,
    runtime_dim: Any,
    visible: Any,
    dim: int,
    width: int,
) -> None:
    """`sums = sums * rescale + weights @ v_tile`, over the tile's first `visible` keys.

    A masked key has the weight 0, but must still be skipped: its value may be NaN or infinite.
    """
    mixed = fr.local(f32, width)  # `width` elements of `weights @ v_tile`
    for d in range(0, runtime_dim, width):
        for i in range(width):
            mixed[i] = 0.0
        for key in range(len(weights)):
            if key < visible:
                value_part = load_f32(v_tile, key * dim + d, width)
                for i in range(width):
                    mixed[i] = fr.fma(weights[key], value_part[i], mixed[i])
        for i in range(width):
            sums[d + i] = fr.fma(sums[d + i], rescale, mixed[i])
