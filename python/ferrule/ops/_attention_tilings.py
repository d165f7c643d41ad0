"""The sizes with which each backend runs attention. No choice here changes what is computed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ferrule._dtypes import DType, bf16, f32
from ferrule.ops._dispatches import ceil_div
from ferrule.ops._problems import AttentionProblem

_FEW = 16  # queries, which is the least that a tile has


class Tiling(NamedTuple):
    queries: int
    keys: int
    width: int  # at least head_dim
    threads: int
    operand: DType  # of both products, and f32 unless the precision is "fast"
    stages: int | None = None
    # The keys are split until there are about this many workgroups for each compute unit.
    occupancy: int = 1
    unsplit: int = 512  # up to this many keys, the merge costs more than splitting gains
    has_f32_matrices: bool = False  # matrix instructions multiply f32 as it is


def cuda(p: AttentionProblem, queries: int) -> Tiling:
    """Measured on sm_90. Every choice fits sm_86's 99 KB, with fewer stages if need be."""
    width, operand = _width(p), _narrow(p)
    if operand is not f32:  # even for one query, wgmma's 64 rows are faster than one SIMD group
        keys = 64 if width <= 128 else 32
        tiling = Tiling(64, keys, width, 128, operand)
        if queries <= _FEW:
            return tiling._replace(occupancy=2, unsplit=64)
        if width > 64 or p.mask is not None or p.sequences is not None or queries < 512:
            return tiling
        # Narrow heads leave registers for larger tiles, which share each step's fixed cost. More
        # queries need fewer loads, but only more keys shorten the longest workgroup.
        is_crowded = p.q.size // (128 * width) >= 4 * p.q.device.limits.compute_units
        if is_crowded:
            return tiling._replace(queries=128, stages=3)
        return tiling._replace(keys=128, stages=2)
    if queries <= _FEW:
        keys, occupancy = (16, 8) if p.keys.dtype is f32 or width > 128 else (32, 6)
        return Tiling(_FEW, keys, width, 32, operand, stages=2, occupancy=occupancy, unsplit=64)
    if width <= 128:  # an f32 operand takes three times the shared memory
        return Tiling(64, 64 if width <= 64 else 32, width, 128, operand, stages=2)
    return Tiling(32, 16, width, 64, operand)


def metal(p: AttentionProblem, queries: int) -> Tiling:
    """Registers are scarce, so a SIMD group takes only one matrix instruction's rows."""
    width, operand = _width(p), _narrow(p)
    rows = 16 if operand is not f32 and p.q.device._tile_method == "tensor_ops" else 8
    keys = 32 if rows == 16 or width <= 64 else 16
    if queries <= _FEW:
        return Tiling(
            _FEW, keys, width, 32 * _FEW // rows, operand, occupancy=8, has_f32_matrices=True
        )
    return Tiling(4 * rows, keys, width, 128, operand, occupancy=2)


def cpu(p: AttentionProblem, queries: int) -> Tiling:
    """Only AMX multiplies a 16-bit type faster than f32."""
    if p.precision == "fast" and p.q.device._tile_method == "amx":
        return Tiling(_FEW if queries <= _FEW else 96, 64, _width(p), 32, bf16)
    return Tiling(_FEW if queries <= _FEW else 64, 64, _width(p), 32, f32)


# The function's second argument is how many queries of one sequence share a KV head.
TILINGS: Mapping[str, Callable[[AttentionProblem, int], Tiling]] = {
    "cpu": cpu,
    "cuda": cuda,
    "metal": metal,
}


def decodes_by_head(p: AttentionProblem, tiling: Tiling) -> bool:
    """Whether `_portable_decode` beats tiles on a GPU, for one row and a dense cache.

    It has less latency, but reads a KV head once for each query head. It also multiplies f32 as it
    is, where CUDA's tensor cores need six products.
    """
    if p.precision == "fast":
        return p.capacity <= min(tiling.unsplit, 128)
    gains_by_tiles = tiling.has_f32_matrices and p.sharing > 1
    return p.capacity <= tiling.unsplit or (p.keys.dtype is f32 and not gains_by_tiles)


def _width(p: AttentionProblem) -> int:
    return ceil_div(p.q.shape[-1], 16) * 16


def _narrow(p: AttentionProblem) -> DType:
    """A GPU's operand type. A 16-bit cache is multiplied as it is stored."""
    if p.precision == "exact":
        return f32
    return bf16 if p.keys.dtype is f32 else p.keys.dtype
