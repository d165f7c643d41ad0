"""Plans the dispatches of the CPU's tuned attention kernels. All tensors are contiguous."""

from ferrule._dtypes import f32, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops._cpu import BUILDER, PARALLEL_COST
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._problems import MAX_DECODE_SHARING, AttentionProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._tuned import Defines

_MOST_TOGETHER = 4  # query heads in a register tile of attend.c
_QUERIES = 48  # in one task of attend_rows.c
FEWEST_QUERIES = _QUERIES // 2 + 1  # with fewer, most lanes would idle
_MERGE_COST = 2048  # of a row, so that only many rows go to the worker threads
_GROUPS_PER_WORKER = 32  # enough to balance, and few enough that idle ones cost little


def decode(p: AttentionProblem, limit: RowLimit) -> GroupDispatch:
    together = ceil_div(p.sharing, ceil_div(p.sharing, _MOST_TOGETHER))
    defines: Defines = {"TOGETHER": together, "MAX_SHARING": MAX_DECODE_SHARING}
    files, tasks = ("rope.h", "attend.c"), limit.count * p.splits
    return _dispatch("attend_vectors", files, p, limit, defines, tasks)


def prefill(p: AttentionProblem, limit: RowLimit) -> GroupDispatch:
    files, tasks = ("attend_rows.c",), ceil_div(limit.count * p.sharing, _QUERIES)
    return _dispatch("attend_rows_vectors", files, p, limit, {"QUERIES": _QUERIES}, tasks)


def merge(p: AttentionProblem, partials: Tensor, limit: RowLimit) -> GroupDispatch:
    batch, count, heads, dim = p.out.shape
    arrays = [partials, partials if p.sequences is None else p.sequences, p.out]
    kernel = BUILDER.build(
        "merge_splits",
        ("vector.h", "lone_rows.h", "merge_splits.c"),
        arrays,
        (i32,) * 3,
        {"OUT": p.out.dtype.name.upper(), "DIM": dim, "HAS_SEQUENCES": p.sequences is not None},
        workgroup_size=1,
        cost=_MERGE_COST,
    )
    return GroupDispatch(kernel, [*arrays, limit.rows, heads, partials.shape[1]], (count, batch))


def _dispatch(
    entry: str,
    files: tuple[str, ...],
    p: AttentionProblem,
    limit: RowLimit,
    defines: Defines,
    tasks: int,
) -> GroupDispatch:
    """`tasks` is for one KV head of one batch entry."""
    batch, kv_heads, slots, dim = p.keys.shape
    # q stands in for each absent array, which the kernel does not read.
    q, cos, sin, norms = p.rotation or (p.q, p.q, p.q, None)
    q_norm, k_norm, eps = norms or (q, q, 0.0)
    tables = {"HAS_POSITIONS": p.positions, "PAGED": p.page_table, "HAS_SEQUENCES": p.sequences}
    arrays = [q, p.keys, p.values, *(q if t is None else t for t in tables.values())]
    arrays += [cos, sin, q_norm, k_norm, p.out]
    typed = {"Q": q, "CACHE": p.keys, "NORM": q_norm, "OUT": p.out}
    kernel = BUILDER.build(
        entry,
        ("vector.h", "lone_rows.h", "attention.h", *files),
        arrays,
        (f32, *(i32,) * 12, f32, i32),
        {name: t.dtype.name.upper() for name, t in typed.items()}
        | {name: t is not None for name, t in tables.items()}
        | {"DIM": dim, "ROTATES": bool(p.rotation), "NORMED": bool(norms), **defines},
        updated=(p.keys, p.values) if p.rotation else (),
        workgroup_size=1,
        cost=PARALLEL_COST,
    )
    rows = p.position, p.step, p.window or p.capacity, limit.count, limit.rows
    pages = slots, p.page_size, *((0, 0) if p.page_table is None else p.page_table.shape)
    args = [*arrays, p.scale, *rows, kv_heads, p.sharing, p.splits, *pages, eps, len(cos)]
    most_groups = _GROUPS_PER_WORKER * q.device.limits.compute_units
    return GroupDispatch(kernel, args, (min(tasks * kv_heads, most_groups), batch))
