"""Plans the dispatches of the CPU's tuned attention kernels. All tensors are contiguous."""

from ferrule._dtypes import f32, i32
from ferrule.ops._cpu import BUILDER, PARALLEL_COST
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._problems import MAX_DECODE_SHARING, AttentionProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._tuned import Defines

_MOST_TOGETHER = 4  # query heads in a register tile of attend.c
_QUERIES = 48  # in one task of attend_rows.c
FEWEST_QUERIES = _QUERIES // 2 + 1  # with fewer, most lanes would idle
_GROUPS_PER_WORKER = 32  # enough to balance, and few enough that idle ones cost little


def decode(p: AttentionProblem, limit: RowLimit) -> GroupDispatch:
    together = ceil_div(p.sharing, ceil_div(p.sharing, _MOST_TOGETHER))
    defines: Defines = {"TOGETHER": together, "MAX_SHARING": MAX_DECODE_SHARING}
    return _dispatch("attend_vectors", "attend.c", p, limit, defines, limit.count * p.splits)


def prefill(p: AttentionProblem, limit: RowLimit) -> GroupDispatch:
    tasks = ceil_div(limit.count * p.sharing, _QUERIES)
    return _dispatch("attend_rows_vectors", "attend_rows.c", p, limit, {"QUERIES": _QUERIES}, tasks)


def _dispatch(
    entry: str, file: str, p: AttentionProblem, limit: RowLimit, defines: Defines, tasks: int
) -> GroupDispatch:
    """`tasks` is for one KV head of one batch entry."""
    batch, kv_heads, slots, dim = p.keys.shape
    tables = {"HAS_POSITIONS": p.positions, "PAGED": p.page_table, "HAS_SEQUENCES": p.sequences}
    # q stands in for an absent table, which the kernel does not read.
    arrays = [p.q, p.keys, p.values, *(p.q if t is None else t for t in tables.values()), p.out]
    typed = {"Q": p.q, "CACHE": p.keys, "OUT": p.out}
    kernel = BUILDER.build(
        entry,
        ("vector.h", "attention.h", file),
        arrays,
        (f32, *(i32,) * 12),
        {name: t.dtype.name.upper() for name, t in typed.items()}
        | {name: t is not None for name, t in tables.items()}
        | {"DIM": dim, **defines},
        workgroup_size=1,
        cost=PARALLEL_COST,
    )
    rows = p.position, p.step, p.window or p.capacity, limit.count, limit.rows
    pages = slots, p.page_size, *((0, 0) if p.page_table is None else p.page_table.shape)
    args = [*arrays, p.scale, *rows, kv_heads, p.sharing, p.splits, *pages]
    most_groups = _GROUPS_PER_WORKER * p.q.device.limits.compute_units
    return GroupDispatch(kernel, args, (min(tasks * kv_heads, most_groups), batch))
