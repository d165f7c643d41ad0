"""Launches a backend's tuned attention kernels, with the packing and the checks that those lack."""

import math
from typing import Any, Literal

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._attention_tilings import TILINGS
from ferrule.ops._choice import ATTENTION, TunedAttention, tuned_on
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._helpers import assert_in_bounds
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import packed, packed_output
from ferrule.ops._plans import Plan
from ferrule.ops._positions import Projection
from ferrule.ops._problems import MAX_DECODE_SHARING, AttentionProblem, Rotation
from ferrule.ops._row_limit import RowLimit, is_past_limit
from ferrule.ops._tile_attention import BLOCKS, RUNS

_FEW_ROWS = 4  # of one sequence, which are fastest one at a time
_MAX_SPLITS = 32
_TASKS_PER_UNIT = 4  # with so many rows and KV heads, the compute units balance with no splits
_PACKED_POSITIONS = 64  # of one head, that a workgroup of `_pack_cache` copies


def launch_tuned_attention(plan: Plan, p: AttentionProblem, limit: RowLimit, takes: str) -> bool:
    """Computes the rows that `takes` names, or returns False if those are left to tiles."""
    tuned = tuned_on(plan, ATTENTION)
    is_empty = not p.keys.size or (p.page_table is not None and not p.page_table.size)
    if not tuned or p.mask is not None or is_empty:  # with no page, there is none to clamp to
        return False
    if not (p.is_contiguous() or p.is_plain_decode(limit)):
        return False
    if takes == RUNS or (takes == BLOCKS and limit.count > _FEW_ROWS):
        tiling = TILINGS[plan.device.backend](p, limit.count * p.sharing)
        if tiling.operand is not f32 or limit.count * p.sharing < tuned.fewest_queries:
            return False
        plan.launch(tuned.prefill(_with_packed_tables(plan, p), limit))
    elif p.sharing <= MAX_DECODE_SHARING:
        _launch_decode(plan, tuned, _with_packed_views(plan, p), limit)
    else:
        return False
    if takes != RUNS:  # whose rows are checked with LONE_ROWS
        _launch_check(plan, p, limit)
    return True


def launch_tuned_rope_attention(
    plan: Plan, p: Projection, out: Tensor, scale: Scalar | float, window: int | None
) -> bool:
    """Does all of `rope_attention` in the decode kernel, or returns False."""
    tuned = tuned_on(plan, ATTENTION)
    (_, heads, dim), (position, table, _, limit) = out.shape, p.places
    if not (tuned and p.can_fuse_attention(out)):
        return False
    start, positions = (0, position[None]) if isinstance(position, Tensor) else (position, None)
    keys, values = (t.reshape(1, len(t), -1, dim) for t in (p.k_cache, p.v_cache))
    problem = AttentionProblem(
        p.qkv[None, :, :heads],
        keys,
        values,
        out[None],
        start,
        scale,
        precision="exact",
        step=int(positions is None),
        positions=positions,
        page_table=table,
        page_size=0 if table is None else p.k_cache.shape[2],
        rotation=Rotation(p.qkv, p.cos, p.sin, p.norms),
    )
    if problem.sharing > MAX_DECODE_SHARING:
        return False
    if window and window < problem.capacity:
        problem = problem._replace(window=int(window))
    _launch_decode(plan, tuned, _with_packed_tables(plan, problem), limit)
    _launch_check(plan, problem, limit)
    return True


def _with_packed_tables(plan: Plan, p: AttentionProblem) -> AttentionProblem:
    positions, table, sequences = (
        None if t is None else packed(plan, t) for t in (p.positions, p.page_table, p.sequences)
    )
    return p._replace(positions=positions, page_table=table, sequences=sequences)


def _with_packed_views(plan: Plan, p: AttentionProblem) -> AttentionProblem:
    """Only a plain problem of one row may have views. The kernel's speed repays packing those."""
    if not p.has_sliced_caches():
        keys, values = (_packed_cache(plan, cache, p) for cache in (p.keys, p.values))
        p = p._replace(keys=keys, values=values)
    return _with_packed_tables(plan, p)._replace(q=packed(plan, p.q))


def _launch_decode(plan: Plan, tuned: TunedAttention, p: AttentionProblem, limit: RowLimit) -> None:
    # Sliced caches take one dispatch for each KV head. If these wrote `out`, a `rebind` could lay
    # one head's output over another's query, since it checks overlaps only within a dispatch.
    (*rows, dim), is_sliced = p.q.shape, p.has_sliced_caches()
    splits = max(_count_splits(plan, p, limit), 2 if is_sliced else 1)
    with packed_output(plan, p.out) as out:
        p = p._replace(out=out)
        if splits == 1:
            plan.launch(tuned.decode(p, limit))
        else:
            partials = plan.scratch((math.prod(rows), splits, dim + 2), f32)
            split = p._replace(out=partials, splits=splits)
            parts = map(split.of_kv_head, range(p.keys.shape[1])) if is_sliced else [split]
            plan.launch(*(tuned.decode(part, limit) for part in parts))
            plan.launch(tuned.merge(p, partials, limit))


def _count_splits(plan: Plan, p: AttentionProblem, limit: RowLimit) -> int:
    """The fewest splits that give every compute unit the same number of (KV head, split) pairs."""
    batch, kv_heads, _, _ = p.keys.shape
    units = plan.device.limits.compute_units
    rows = ceil_div(limit.count, 4) if limit.limited else limit.count  # many may be absent
    is_short = (p.window or p.capacity) <= TILINGS[plan.device.backend](p, p.sharing).unsplit
    if is_short or batch * rows * kv_heads >= _TASKS_PER_UNIT * units:
        return 1
    return min(units // math.gcd(units, batch * kv_heads), _MAX_SPLITS)


def _packed_cache(plan: Plan, cache: Tensor, p: AttentionProblem) -> Tensor:
    """Like `packed`, but copies only the positions that the row sees."""
    if cache.is_contiguous:
        return cache
    copy, (_, kv_heads, capacity, dim) = plan.scratch(cache.shape, cache.dtype), cache.shape
    args, groups = [cache[0], copy[0], p.position], ceil_div(capacity, _PACKED_POSITIONS)
    plan.launch(GroupDispatch(_pack_cache.specialize(dim=dim), args, (groups, kv_heads)))
    return copy


def _launch_check(plan: Plan, p: AttentionProblem, limit: RowLimit) -> None:
    """A tuned kernel only clamps an index, so one more dispatch has to report a bad one."""
    if not p.needs_device_check(limit):
        return
    kernel = _check_places.specialize(
        has_positions=p.positions is not None,
        has_sequences=p.sequences is not None,
        rotates=p.rotation is not None,
        page_size=p.page_size,
        limited=limit.limited,
    )
    tables = (p.absent()[None] if t is None else t for t in (p.positions, p.page_table))
    cache = p.absent() if p.page_size else p.cache_positions()
    cos = p.rotation.cos[:, 0] if p.rotation else p.absent()
    numbers = [p.position, p.step, p.window or p.capacity, limit.rows]
    args = [*tables, p.sequences_or_absent(), p.pages(), cache, cos, *numbers]
    plan.launch(GroupDispatch(kernel, args, (limit.count, len(p.q))))


@op_kernel(checked=False, workgroup_size=32)
def _pack_cache(
    cache: In[Any, Literal[3]], copy: Out[Any, Literal[3]], position: i32, *, dim: int
) -> None:
    """Clamps the position as the tuned kernel does, and so copies all that the kernel reads."""
    first, head = fr.group_id(0) * _PACKED_POSITIONS, fr.group_id(1)
    end = min(max(i32(position), 0), cache.shape[1] - 1) + 1
    for at in range(first, min(first + _PACKED_POSITIONS, end)):
        for left in range(0, dim, 32):
            d = left + fr.local_id()
            if dim % 32 == 0 or d < dim:
                copy[head, at, d] = cache[head, at, d]


@op_kernel(workgroup_size=32)
def _check_places(
    positions: In[Any, Literal[2]],
    page_table: In[Any, Literal[2]],
    sequences: In[Any],
    pages: In[Any],  # these three are only for their lengths, which an error quotes
    cache: In[Any],
    cos: In[Any],
    position: i32,
    step: i32,
    window: i32,
    rows: i32,
    *,
    has_positions: bool,
    has_sequences: bool,
    rotates: bool,
    page_size: int,
    limited: bool,
) -> None:
    """A workgroup takes one row (grid axis 0) of one batch entry."""
    if is_past_limit(rows, limited):
        return
    row = fr.group_id(0)
    last = row * step + (positions[fr.group_id(1), row] if has_positions else position)
    if rotates:
        assert_in_bounds(cos[last])
    if not page_size:
        assert_in_bounds(cache[last])
        return
    sequence = sequences[row] if has_sequences else 0 if page_table.shape[0] == 1 else row
    assert_in_bounds(page_table[sequence, last // page_size])
    end = min(last // page_size + 1, page_table.shape[1])
    for column in range(max(last - window + 1, 0) // page_size + fr.local_id(), end, 32):
        assert_in_bounds(pages[page_table[sequence, column]])
