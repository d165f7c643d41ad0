"""Plans the dispatches of the CPU's tuned kernels. Each workgroup is one call of a C function."""

from ferrule._dtypes import f32, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._problems import (
    MAX_DECODE_SHARING,
    AttentionProblem,
    IntMatmulProblem,
    MatmulProblem,
)
from ferrule.ops._tuned import (
    FORMAT_MACROS,
    Defines,
    KernelBuilder,
    int_matmul_defines,
    matmul_defines,
    matvec_defines,
)

_BUILDER = KernelBuilder("cpu", FORMAT_MACROS)
_MAX_LANES = 16  # f32 elements in the widest vector, AVX-512's
_PARALLEL_COST = 1 << 16  # a NativeKernel `cost` so high that workgroups go to the worker threads

_MAX_DEPTH = 32768  # the longest row of x that matvec.c has room for on its stack
# Each workgroup of a matvec converts x for itself. This many rows of weights repay that.
_MATVEC_GROUP_ROWS = 512
_MAX_ROWS, _COLUMNS = 258, 64  # the patch of the output that one workgroup of matmul.c computes
_QUERIES = 48  # in one workgroup of attend_rows.c


def matvec(p: MatmulProblem) -> GroupDispatch | None:
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    if depth > _MAX_DEPTH:
        return None
    workers = p.x.device.limits.compute_units
    groups = workers * ceil_div(columns, _MATVEC_GROUP_ROWS * workers)
    columns_per_group = ceil_div(columns, groups * _MAX_LANES) * _MAX_LANES
    arrays = p.matvec_arrays()
    kernel = _BUILDER.build(
        "matvec_vectors",
        ("vector.h", "weights.h", "nibbles.h", "activations.h", "matvec.c"),
        arrays,
        (i32, i32, f32, i32, i32),
        matvec_defines(p) | {"MAX_DEPTH": _MAX_DEPTH},
        workgroup_size=1,
        cost=_PARALLEL_COST,
    )
    args = [*arrays, columns, depth, p.eps, columns_per_group, p.live_rows]
    return GroupDispatch(kernel, args, (ceil_div(columns, columns_per_group), rows))


def matmul(p: MatmulProblem) -> GroupDispatch | None:
    return _tiled("matmul_vectors", p.matmul_arrays(), matmul_defines(p))


def gemm_i8(p: IntMatmulProblem) -> GroupDispatch | None:
    return _tiled("gemm_i8_vectors", list(p), int_matmul_defines(p))


def decode(p: AttentionProblem) -> GroupDispatch | None:
    arrays = [p.q, p.keys, p.values, p.out]
    kernel = _BUILDER.build(
        "attend_vectors",
        ("vector.h", "attend.c"),
        arrays,
        (i32, f32, i32, i32),
        _attention_defines(p) | {"MAX_SHARING": MAX_DECODE_SHARING},
        workgroup_size=1,
        cost=_PARALLEL_COST,
    )
    args = [*arrays, p.position, p.scale, p.capacity, p.sharing]
    return GroupDispatch(kernel, args, (p.keys.shape[1], p.splits))


def prefill(p: AttentionProblem) -> GroupDispatch | None:
    (_, rows, heads, _), (_, kv_heads, capacity, _) = p.q.shape, p.keys.shape
    arrays, heads_per_kv_head = [p.q, p.keys, p.values, p.out], heads // kv_heads
    kernel = _BUILDER.build(
        "attend_rows_vectors",
        ("vector.h", "attend_rows.c"),
        arrays,
        (i32, f32, i32, i32, i32),
        _attention_defines(p) | {"QUERIES": _QUERIES},
        workgroup_size=1,
        cost=_PARALLEL_COST,
    )
    args = [*arrays, p.position, p.scale, capacity, heads_per_kv_head, rows]
    return GroupDispatch(kernel, args, (kv_heads, ceil_div(rows * heads_per_kv_head, _QUERIES)))


def _attention_defines(p: AttentionProblem) -> Defines:
    return {
        "Q": p.q.dtype.name.upper(),
        "CACHE": p.keys.dtype.name.upper(),
        "OUT": p.out.dtype.name.upper(),
        "DIM": p.q.shape[3],
    }


def _tiled(entry: str, arrays: list[Tensor], defines: Defines) -> GroupDispatch:
    (rows, depth), columns = arrays[0].shape, arrays[-1].shape[1]
    patches_down = ceil_div(rows, _MAX_ROWS)
    kernel = _BUILDER.build(
        entry,
        ("vector.h", "weights.h", "matmul.c"),
        arrays,
        (i32, i32, i32, i32),
        defines | {"MAX_ROWS": _MAX_ROWS, "COLUMNS": _COLUMNS},
        workgroup_size=1,
        cost=_MAX_ROWS * _COLUMNS * _MAX_LANES,
    )
    args = [*arrays, rows, columns, depth, ceil_div(rows, patches_down)]
    return GroupDispatch(kernel, args, (ceil_div(columns, _COLUMNS), patches_down))
