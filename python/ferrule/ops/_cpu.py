"""Shares work among the CPU's tuned kernels. A group is one call of a C function."""

from ferrule._dtypes import f32, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops._call import Launch, ceil_div
from ferrule.ops._native import int_product_defines, product_defines, specialise
from ferrule.ops._product import IntProduct, Lookup, Product

_MAX_DEPTH = 32768  # a matvec keeps a row of x on its stack
_LANES = 16  # of the widest vectors
_GROUP_ROWS = 512  # of weights, enough to repay a matvec's pass over x
_WORTH_A_CORE = 1 << 16  # the cost at which groups are shared among the workers
_MAX_ROWS, _COLUMNS = 258, 64  # of one group's patch of a matmul
_MAX_SHARING = 32  # query heads whose sums an attention keeps on its stack
_QUERIES = 48  # of one group of a prefill's attention


def matvec(p: Product) -> Launch | None:
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    if depth > _MAX_DEPTH or p.activation not in (None, "silu"):
        return None
    workers = p.x.device.limits.compute_units
    groups = workers * ceil_div(columns, _GROUP_ROWS * workers)
    share = ceil_div(columns, groups * _LANES) * _LANES
    kernel = specialise(
        "matvec_vectors",
        ("vector.h", "weights.h", "nibbles.h", "matvec.c"),
        p.planes(),
        (i32, i32, f32, i32),
        product_defines(p) | {"MAX_DEPTH": _MAX_DEPTH},
        workgroup_size=1,
        cost=_WORTH_A_CORE,
    )
    args = [*p.planes(), columns, depth, p.eps, share]
    return Launch(kernel, args, (ceil_div(columns, share), rows))


def matmul(p: Product) -> Launch | None:
    arrays = [p.x, p.w.data, p.w.scales, p.x if p.residual is None else p.residual, p.out]
    return _tiled("matmul_vectors", arrays, product_defines(p))


def gemm_i8(p: IntProduct) -> Launch | None:
    return _tiled("gemm_i8_vectors", list(p), int_product_defines(p))


def attend(p: Lookup) -> Launch | None:
    heads, (kv_heads, capacity, _) = p.q.shape[1], p.keys.shape
    if heads > _MAX_SHARING * kv_heads:
        return None
    arrays = [p.q, p.keys, p.values, p.out]
    kernel = specialise(
        "attend_vectors",
        ("vector.h", "attend.c"),
        arrays,
        (i32, f32, i32, i32),
        _lookup_defines(p) | {"MAX_SHARING": _MAX_SHARING},
        workgroup_size=1,
        cost=_WORTH_A_CORE,
    )
    args = [*arrays, p.position, p.scale, capacity, heads // kv_heads]
    return Launch(kernel, args, (kv_heads, p.splits))


def attend_rows(p: Lookup) -> Launch | None:
    (rows, heads, _), (kv_heads, capacity, _) = p.q.shape, p.keys.shape
    arrays, sharing = [p.q, p.keys, p.values, p.out], heads // kv_heads
    kernel = specialise(
        "attend_rows_vectors",
        ("vector.h", "attend_rows.c"),
        arrays,
        (i32, f32, i32, i32, i32),
        _lookup_defines(p) | {"QUERIES": _QUERIES},
        workgroup_size=1,
        cost=_WORTH_A_CORE,
    )
    args = [*arrays, p.position, p.scale, capacity, sharing, rows]
    return Launch(kernel, args, (kv_heads, ceil_div(rows * sharing, _QUERIES)))


def _lookup_defines(p: Lookup) -> dict[str, str | int]:
    types = {"Q": p.q.dtype.name, "CACHE": p.keys.dtype.name, "OUT": p.out.dtype.name}
    return {**types, "DIM": p.q.shape[2]}


def _tiled(entry: str, arrays: list[Tensor], defines: dict[str, str | int]) -> Launch:
    (rows, depth), columns = arrays[0].shape, arrays[-1].shape[1]
    bands = ceil_div(rows, _MAX_ROWS)
    kernel = specialise(
        entry,
        ("vector.h", "weights.h", "matmul.c"),
        arrays,
        (i32, i32, i32, i32),
        defines | {"MAX_ROWS": _MAX_ROWS, "COLUMNS": _COLUMNS},
        workgroup_size=1,
        cost=_MAX_ROWS * _COLUMNS * _LANES,
    )
    args = [*arrays, rows, columns, depth, ceil_div(rows, bands)]
    return Launch(kernel, args, (ceil_div(columns, _COLUMNS), bands))
