"""Chooses attention's kernels for a checked problem, splits its keys, and launches them."""

import math
from typing import Any, Literal

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops import _portable_decode
from ferrule.ops._attention_tilings import TILINGS, Tiling, decodes_by_head
from ferrule.ops._choice import DECODE, TUNED_PREFILL
from ferrule.ops._dispatches import GroupDispatch, ThreadDispatch, ceil_div
from ferrule.ops._helpers import assert_in_bounds
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import can_be_viewed, packed, packed_output, viewed_or_packed
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MAX_DECODE_SHARING, AttentionProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._tile_attention import BLOCKS, EACH_ROW, LONE_ROWS, RUNS, attend, merge

# `decode` has a workgroup for each query head already, so it splits no capacity up to this.
_LEAST_UNSPLIT_BY_HEAD = 256
_MAX_SPLITS = 256
_NO_WINDOW = 2**31 - 1
_PACKED_POSITIONS = 64  # of one head, that a workgroup of `_pack_cache` copies


def launch_attention(plan: Plan, p: AttentionProblem, limit: RowLimit) -> None:
    is_plain = p.is_plain() and not limit.limited
    is_decode = is_plain and limit.count == 1 and p.sharing <= MAX_DECODE_SHARING
    one_row = TILINGS[plan.device.backend](p, p.sharing)
    if is_decode and DECODE.tuned_on(plan):
        _launch_tuned_decode(plan, p, limit, one_row.unsplit)
        _check_position(plan, p)
    elif is_decode and not plan.device._traits.serial_workgroups and decodes_by_head(p, one_row):
        _launch_decode_by_head(plan, p, limit, one_row.unsplit)
    elif is_plain and (tuned := _tuned_prefill(plan, p)):
        plan.launch(tuned)
        _check_position(plan, p)
    elif p.page_table is None or (len(p.page_table) == 1 and p.sequences is None):
        _launch_tiles(plan, p, limit, BLOCKS)
    elif p.sequences is None or limit.count == 1:
        _launch_tiles(plan, p, limit, EACH_ROW)
    else:
        # Only the device knows which rows decode and which prefill, and each kind has its tiling.
        _launch_tiles(plan, p, limit, LONE_ROWS)
        _launch_tiles(plan, p, limit, RUNS)


def _launch_tiles(plan: Plan, p: AttentionProblem, limit: RowLimit, takes: str) -> None:
    batch, count, heads, dim = p.q.shape
    run = count if takes in (BLOCKS, RUNS) else 1
    tiling = TILINGS[plan.device.backend](p, run * p.sharing)
    together = min(p.sharing, tiling.queries)
    splits = 1 if takes == RUNS else _count_splits(p, tiling, limit, takes, together)
    if splits > 1:
        partials = plan.scratch((batch * count * heads, splits, dim + 2), f32)
        split = p._replace(out=partials, splits=splits)
        plan.launch(_attend(plan, split, limit, takes, tiling, together, by_head=False))
        plan.launch(_merge(p, partials, limit, takes))
        return
    # With one head for a workgroup, the kernel takes any view, and gathers no rows. On a GPU that
    # pays once the rows alone fill the tiles. The CPU gains more from a narrower diagonal.
    is_long = takes == BLOCKS and count >= 4 * tiling.queries
    is_long = is_long and not plan.device._traits.serial_workgroups
    by_head = is_long or not can_be_viewed(p.out, (batch, count * heads, dim))
    plan.launch(_attend(plan, p, limit, takes, tiling, 1 if by_head else together, by_head))


def _workgroups(p: AttentionProblem, tiling: Tiling, takes: str, together: int) -> int:
    """For one split."""
    batch, count, _, _ = p.q.shape
    blocks = ceil_div(count, tiling.queries // together) if takes == BLOCKS else count
    return batch * blocks * p.keys.shape[1] * ceil_div(p.sharing, together)


def _count_splits(
    p: AttentionProblem, tiling: Tiling, limit: RowLimit, takes: str, together: int
) -> int:
    """Among how many workgroups to divide a row's keys, so that all compute units are busy."""
    seen = p.window or p.capacity
    if seen <= tiling.unsplit:
        return 1
    groups = _workgroups(p, tiling, takes, together)
    if takes != BLOCKS and limit.limited:  # many of the sequences may be absent
        groups = groups // limit.count * ceil_div(limit.count, 4)
    wanted = tiling.occupancy * p.q.device.limits.compute_units // groups
    return max(1, min(wanted, ceil_div(seen, tiling.keys), _MAX_SPLITS))


def _attend(
    plan: Plan,
    p: AttentionProblem,
    limit: RowLimit,
    takes: str,
    tiling: Tiling,
    together: int,
    by_head: bool,
) -> GroupDispatch:
    batch, count, heads, dim = p.q.shape
    if by_head:
        q, out = p.q.permute(0, 2, 1, 3), p.out.permute(0, 2, 1, 3)
    else:
        q = viewed_or_packed(plan, p.q, (batch, 1, count * heads, dim))
        out = p.out.reshape(batch, count * heads, p.splits, -1).permute(0, 2, 1, 3)
    is_param = isinstance(p.position, Scalar) and p.position.is_param
    has_tensors = p.positions is not None or p.page_table is not None
    kernel = attend.specialize(
        shape=(tiling.queries, tiling.keys, tiling.width),
        stages=tiling.stages,
        operand=tiling.operand,
        takes=takes,
        by_head=by_head,
        writes_partials=p.splits > 1,
        masked=p.mask is not None,
        has_positions=p.positions is not None,
        has_sequences=p.sequences is not None,
        page_size=p.page_size,
        limited=limit.limited,
        checked=is_param or has_tensors or limit.limited,  # else the planner has checked it all
        fast_math=p.precision == "fast",
        workgroup_size=tiling.threads,
    )
    absent = _absent(p)[None, None]
    mask, *mask_steps = (absent, 0, 0) if p.mask is None else _mask_rows(plan, p, p.mask)
    tables = (absent if t is None else t[:, :, None] for t in (p.positions, p.page_table))
    pages = p.keys[0, 0, :: p.page_size, 0] if p.page_size else _absent(p)
    arrays = [q, p.keys, p.values, out, mask, *tables, _sequences(p), pages]
    numbers = [p.position, p.step, p.window or _NO_WINDOW, p.scale, limit.rows, count, heads]
    grid = _workgroups(p, tiling, takes, together), p.splits
    return GroupDispatch(kernel, [*arrays, *numbers, together, *mask_steps], grid)


def _mask_rows(plan: Plan, p: AttentionProblem, mask: Tensor) -> tuple[Tensor, int, int]:
    """The mask as (batch, n, capacity), and the steps along `n` to the next row and head."""
    mask = mask.reshape((1, 1, 1, 1, *mask.shape)[-4:])
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.strides)]
    entries, heads, rows, keys = mask.shape
    merged = viewed_or_packed(plan, mask, (entries, heads * rows, keys))
    whole = merged.broadcast_to((len(p.q), heads * rows, p.capacity))
    return whole, int(rows > 1), rows if heads > 1 else 0


def _absent(p: AttentionProblem) -> Tensor:
    """Stands in for an array that the kernel does not read."""
    return p.q[0, 0, 0, :1]


def _sequences(p: AttentionProblem) -> Tensor:
    return _absent(p) if p.sequences is None else p.sequences


def _merge(p: AttentionProblem, partials: Tensor, limit: RowLimit, takes: str) -> GroupDispatch:
    (_, count, heads, dim), (queries, splits, _) = p.q.shape, partials.shape
    each = 8 if splits <= 8 else 32
    kernel = merge.specialize(
        each=each,
        only_lone_rows=takes == LONE_ROWS,
        masked=p.mask is not None,
        limited=limit.limited,
        workgroup_size=32 * ceil_div(splits, each),
    )
    args = [partials, p.out, _sequences(p), limit.rows, count, heads]
    return GroupDispatch(kernel, args, (queries, ceil_div(dim, 32)))


def _launch_decode_by_head(plan: Plan, p: AttentionProblem, limit: RowLimit, unsplit: int) -> None:
    *_, heads, dim = p.q.shape
    steps = ceil_div(p.capacity, _portable_decode.keys_per_step(dim))
    splits = min(steps, 2 * plan.device.limits.compute_units // heads, 32)
    if p.capacity <= max(unsplit, _LEAST_UNSPLIT_BY_HEAD) or splits <= 1:
        plan.launch(DECODE.portable(p))
        return
    partials = plan.scratch((heads, splits, dim + 2), f32)
    plan.launch(DECODE.portable(p._replace(out=partials, splits=splits)))
    plan.launch(_merge(p, partials, limit, BLOCKS))


def _launch_tuned_decode(plan: Plan, p: AttentionProblem, limit: RowLimit, unsplit: int) -> None:
    """A tuned kernel is so much faster that it repays packing a view."""
    (*_, heads, dim), kv_heads = p.q.shape, p.keys.shape[1]
    # The fewest splits that give every core the same number of (KV head, split) pairs.
    units = plan.device.limits.compute_units
    splits = min(units // math.gcd(units, kv_heads), 32) if p.capacity > unsplit else 1
    tuned = p._replace(q=packed(plan, p.q))
    if p.has_sliced_caches():
        # Those take one dispatch for each KV head. If these wrote `out`, a `rebind` could lay one
        # head's output over another's query, since it checks overlaps only within a dispatch.
        splits = max(splits, 2)
    else:
        keys, values = (_packed_cache(plan, cache, p) for cache in (p.keys, p.values))
        tuned = tuned._replace(keys=keys, values=values)
    if splits == 1:
        with packed_output(plan, p.out) as out:
            plan.launch(DECODE.choose(plan, tuned._replace(out=out)))
    else:
        partials = plan.scratch((heads, splits, dim + 2), f32)
        tuned = tuned._replace(out=partials, splits=splits)
        parts = map(tuned.of_kv_head, range(kv_heads)) if p.has_sliced_caches() else [tuned]
        plan.launch(*(DECODE.choose(plan, part) for part in parts))
        plan.launch(_merge(p, partials, limit, BLOCKS))


def _tuned_prefill(plan: Plan, p: AttentionProblem) -> GroupDispatch | None:
    """A tuned kernel multiplies in f32, so it is for problems whose tiles would do so too."""
    planner = TUNED_PREFILL[plan.device.backend]
    if not (planner and plan.allows_tuned and p.step and p.is_contiguous()):
        return None
    tiling = TILINGS[plan.device.backend](p, p.q.shape[1] * p.sharing)
    return planner(p) if tiling.operand is f32 else None


def _check_position(plan: Plan, p: AttentionProblem) -> None:
    """A tuned kernel only clamps the position, so one more dispatch has to report a bad Param."""
    if isinstance(p.position, Scalar) and p.position.is_param:
        args = [p.cache_positions(), p.position]
        plan.launch(ThreadDispatch(_attention_position, args, p.q.shape[1]))


def _packed_cache(plan: Plan, cache: Tensor, p: AttentionProblem) -> Tensor:
    """Like `packed`, but copies only the positions that the row sees."""
    if cache.is_contiguous:
        return cache
    copy, (_, kv_heads, capacity, dim) = plan.scratch(cache.shape, cache.dtype), cache.shape
    args, groups = [cache[0], copy[0], p.position], ceil_div(capacity, _PACKED_POSITIONS)
    plan.launch(GroupDispatch(_pack_cache.specialize(dim=dim), args, (groups, kv_heads)))
    return copy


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


@op_kernel()
def _attention_position(cache: In[Any], position: i32) -> None:
    assert_in_bounds(cache[position + fr.global_id()])
