"""Plans the dispatch of CUDA's fused decode attention, which needs sm_90 or later."""

from ferrule._dtypes import bf16, f16, f32, i32, u32
from ferrule._runtime.arrays import Tensor
from ferrule.ir._descriptor import Site
from ferrule.ops._cuda_kernels import BUILDER, compute_capability, next_power_of_two, rows_aligned
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._operands import Scalar
from ferrule.ops._positions import Projection

_TILE_KEYS = 16  # kTileKeys
_MAX_HEADS = 8  # of queries, in a workgroup
_MAX_SPLITS = 8  # the largest cluster that every GPU has
_MAX_ROWS = 65535  # of a grid's third axis
_SITES = tuple(
    Site(array, None, is_signed=True, index_bits=32, width=1)
    for array in ("cos and sin", "a sequence's positions", "page_table (axis 0)", "the pages")
)


def rope_attention(
    p: Projection, out: Tensor, scale: Scalar | float, window: int | None
) -> GroupDispatch | None:
    """Declines a problem in which a sequence may have several rows."""
    (rows, heads, dim), (position, table, _, limit) = out.shape, p.places
    if not _suits(p, out):
        return None
    kv_heads, slots = len(p.k_cache), p.k_cache[0].size // dim
    page_size = 0 if table is None else p.k_cache.shape[2]
    capacity = slots if table is None else table.shape[1] * page_size
    sharing = heads // kv_heads
    parts = ceil_div(sharing, _MAX_HEADS)
    groups, sms = rows * kv_heads * parts, out.device.limits.compute_units
    # Few workgroups want many loads in flight in each. Many want few registers, so that several
    # share a multiprocessor.
    warps = 8 if groups <= 2 * sms and dim <= 128 else 4
    tiles = 2 if groups <= sms and dim <= 64 else 1
    window = min(window or capacity, capacity)
    rounds = ceil_div(window, warps * tiles * _TILE_KEYS)
    splits = min(next_power_of_two(min(rounds, sms // groups // 2 + 1)), _MAX_SPLITS)

    q_norm, k_norm, eps = p.norms or (p.cos, p.cos, 0.0)
    start, positions = (0, position) if isinstance(position, Tensor) else (position, p.cos)
    caches = p.k_cache, p.v_cache
    early = [p.cos, p.sin, q_norm, k_norm, positions, p.cos if table is None else table, *caches]
    types = {"X": p.qkv, "W": p.k_cache, "NORM": q_norm, "OUT": out}
    kernel = BUILDER.build(
        "rope_attention",
        ("formats.h", "cluster.h", "rope_attention.cu"),
        arrays := [p.qkv, *early, out],
        (i32, f32, f32, i32, u32, u32, u32, u32, i32),
        {name: t.dtype.name.upper() for name, t in types.items()}
        | {"NORMED": p.norms is not None, "BY_ROW": isinstance(position, Tensor)}
        | {"PAGE": page_size, "DIM": dim, "SHARING": sharing, "HEADS": ceil_div(sharing, parts)}
        | {"THREADS": 32 * warps, "TILES": tiles, "SPLITS": splits},
        aligned=caches,
        early=early,
        updated=caches,
        sites=_SITES,
        workgroup_size=32 * warps,
        cuda_awaits=True,
    )
    lengths = len(p.cos), capacity, slots, 1 if table is None else len(table)
    args = [*arrays, start, eps, scale, window, *lengths, limit.rows]
    return GroupDispatch(kernel, args, (splits, kv_heads * parts, rows))


def _suits(p: Projection, out: Tensor) -> bool:
    (rows, _, dim), (position, table, *_) = out.shape, p.places
    return (
        compute_capability(out) >= 90
        and p.can_fuse_attention(out)
        and (not isinstance(position, Tensor) or position.is_contiguous)
        and rows <= _MAX_ROWS
        and dim % 32 == 0
        and p.k_cache.dtype in (f16, bf16)
        and (table is None or p.k_cache.shape[2] % _TILE_KEYS == 0)
        and rows_aligned(p.k_cache, p.v_cache)
    )
