"""Chooses attention's kernels for a checked problem, splits its keys, and launches them."""

from ferrule._dtypes import f32
from ferrule._runtime.arrays import Tensor
from ferrule.ops import _portable_decode
from ferrule.ops._attention_tilings import TILINGS, Tiling, decodes_by_head
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._packing import can_be_viewed, viewed_or_packed
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MAX_DECODE_SHARING, AttentionProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._tile_attention import BLOCKS, EACH_ROW, LONE_ROWS, RUNS, attend, merge
from ferrule.ops._tuned_attention import launch_tuned_attention

# `decode` has a workgroup for each query head already, so it splits no capacity up to this.
_LEAST_UNSPLIT_BY_HEAD = 256
_MAX_SPLITS = 256
_NO_WINDOW = 2**31 - 1


def launch_attention(plan: Plan, p: AttentionProblem, limit: RowLimit) -> None:
    is_decode = p.is_plain_decode(limit)
    on_gpu = not plan.device._traits.serial_workgroups
    one_row = TILINGS[plan.device.backend](p, p.sharing)
    if is_decode and on_gpu and p.sharing <= MAX_DECODE_SHARING and decodes_by_head(p, one_row):
        _launch_decode_by_head(plan, p, limit, one_row.unsplit)
        return
    for takes in _ways_to_take_rows(p, limit):
        if not launch_tuned_attention(plan, p, limit, takes):
            _launch_tiles(plan, p, limit, takes)


def _ways_to_take_rows(p: AttentionProblem, limit: RowLimit) -> tuple[str, ...]:
    if p.page_table is None or (len(p.page_table) == 1 and p.sequences is None):
        return (BLOCKS,)
    if p.sequences is None or limit.count == 1:
        return (EACH_ROW,)
    # Only the device knows which rows decode and which prefill, and each kind has its kernel.
    return LONE_ROWS, RUNS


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
        checked=p.needs_device_check(limit),
        fast_math=p.precision == "fast",
        workgroup_size=tiling.threads,
    )
    absent = p.absent()[None, None]
    mask, *mask_steps = (absent, 0, 0) if p.mask is None else _mask_rows(plan, p, p.mask)
    tables = (absent if t is None else t[:, :, None] for t in (p.positions, p.page_table))
    arrays = [q, p.keys, p.values, out, mask, *tables, p.sequences_or_absent(), p.pages()]
    numbers = [p.position, p.step, p.window or _NO_WINDOW, p.scale, limit.rows, count, heads]
    grid = _workgroups(p, tiling, takes, together), p.splits
    work = _work(p, tiling, takes, together)
    return GroupDispatch(kernel, [*arrays, *numbers, together, *mask_steps], grid, work=work)


def _work(p: AttentionProblem, tiling: Tiling, takes: str, together: int) -> int:
    """The multiply-adds, if every row saw as many keys as the cache can hold for a sequence."""
    groups = _workgroups(p, tiling, takes, together)
    if takes == RUNS:  # most workgroups end at once; twice the blocks allows for short runs
        groups = 2 * _workgroups(p, tiling, BLOCKS, together)
    elif takes == LONE_ROWS and p.page_table is not None:  # about one for each sequence
        groups = min(groups, groups // p.q.shape[1] * len(p.page_table))
    seen = min(p.window + tiling.queries if p.window else p.capacity, p.capacity, p.keys.shape[2])
    keys = ceil_div(seen, p.splits * tiling.keys) * p.splits * tiling.keys
    return groups * tiling.queries * keys * 2 * tiling.width


def _mask_rows(plan: Plan, p: AttentionProblem, mask: Tensor) -> tuple[Tensor, int, int]:
    """The mask as (batch, n, capacity), and the steps along `n` to the next row and head."""
    mask = mask.reshape((1, 1, 1, 1, *mask.shape)[-4:])
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.strides)]
    entries, heads, rows, keys = mask.shape
    merged = viewed_or_packed(plan, mask, (entries, heads * rows, keys))
    whole = merged.broadcast_to((len(p.q), heads * rows, p.capacity))
    return whole, int(rows > 1), rows if heads > 1 else 0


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
    args = [partials, p.out, p.sequences_or_absent(), limit.rows, count, heads]
    return GroupDispatch(kernel, args, (queries, ceil_div(dim, 32)))


def _launch_decode_by_head(plan: Plan, p: AttentionProblem, limit: RowLimit, unsplit: int) -> None:
    *_, heads, dim = p.q.shape
    steps = ceil_div(p.capacity, _portable_decode.keys_per_step(dim))
    splits = min(steps, 2 * plan.device.limits.compute_units // heads, 32)
    if p.capacity <= max(unsplit, _LEAST_UNSPLIT_BY_HEAD) or splits <= 1:
        plan.launch(_portable_decode.decode(p))
        return
    partials = plan.scratch((heads, splits, dim + 2), f32)
    plan.launch(_portable_decode.decode(p._replace(out=partials, splits=splits)))
    plan.launch(_merge(p, partials, limit, BLOCKS))
