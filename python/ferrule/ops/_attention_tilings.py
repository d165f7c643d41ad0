"""The sizes with which each backend runs attention. No choice here changes what is computed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ferrule._dtypes import DType, bf16, f32
from ferrule.ops._dispatches import ceil_div
from ferrule.ops._problems import AttentionProblem

_FEW = 16  # queries, which is the least that a tile has

# Plain decode of a dense cache of up to this capacity is bound by latency, so it takes the short
# kernel of `_portable_decode`, which is laid out for a GPU.
SHORT_CAPACITY: Mapping[str, int] = {"cpu": 0, "cuda": 4096, "metal": 4096}


class Tiling(NamedTuple):
    queries: int
    keys: int
    width: int  # at least head_dim
    threads: int
    operand: DType  # of both products, and f32 unless the precision is "fast"
    stages: int | None = None
    # The keys are split until there are about this many workgroups for each compute unit.
    occupancy: int = 1


def cuda(p: AttentionProblem, queries: int) -> Tiling:
    """Every choice fits sm_86's 99 KB. An f32 operand takes three times the shared memory."""
    width, operand = _width(p), _narrow(p)
    if queries <= _FEW:
        keys = 64 if width <= 64 else 32 if width <= 128 else 16
        keys = max(keys // 2, 16) if p.keys.dtype is f32 else keys
        return Tiling(_FEW, keys, width, 32, operand, stages=3, occupancy=6)
    if operand is not f32:
        return Tiling(64, 64 if width <= 128 else 32, width, 128, operand)
    if width <= 128:
        return Tiling(64, 32, width, 128, operand)
    return Tiling(32, 16, width, 64, operand)


def metal(p: AttentionProblem, queries: int) -> Tiling:
    """Registers are scarce, so a SIMD group takes only one matrix instruction's rows."""
    width, operand = _width(p), _narrow(p)
    rows = 16 if operand is not f32 and p.q.device._tile_method == "tensor_ops" else 8
    keys = 32 if rows == 16 or width <= 64 else 16
    if queries <= _FEW:
        return Tiling(_FEW, keys, width, 32 * _FEW // rows, operand, occupancy=8)
    return Tiling(4 * rows, keys, width, 128, operand, occupancy=2)


def cpu(p: AttentionProblem, queries: int) -> Tiling:
    """Only AMX multiplies a 16-bit type faster than f32."""
    if p.precision == "fast" and p.q.device._tile_method == "amx":
        return Tiling(_FEW if queries <= _FEW else 96, 64, _width(p), 32, bf16)
    return Tiling(_FEW if queries <= _FEW else 48, 64, _width(p), 32, f32)


# The function's second argument is how many queries of one sequence share a KV head.
TILINGS: Mapping[str, Callable[[AttentionProblem, int], Tiling]] = {
    "cpu": cpu,
    "cuda": cuda,
    "metal": metal,
}


def _width(p: AttentionProblem) -> int:
    return ceil_div(p.q.shape[-1], 16) * 16


def _narrow(p: AttentionProblem) -> DType:
    """A GPU's operand type. A 16-bit cache is multiplied as it is stored."""
    if p.precision == "exact":
        return f32
    return bf16 if p.keys.dtype is f32 else p.keys.dtype
