"""The kernels that copy, convert and fill strided views. They need no bounds checks."""

from typing import Any, Literal

from ferrule._dtypes import u64
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import Origin, op_kernel

GROUP = 256
TILE = 64  # the side of the square that one workgroup transposes


@op_kernel(Origin.COPY, checked=False, workgroup_size=GROUP)
def copy(source: In[Any], destination: Out[Any], *, per_thread: int) -> None:
    first = fr.group_id() * (GROUP * per_thread) + fr.local_id()
    if first + GROUP * (per_thread - 1) < len(destination):
        # All of a thread's loads are in flight before its first store.
        held = fr.local(source.dtype, per_thread)
        for j in range(per_thread):
            held[j] = source[first + GROUP * j]
        for j in range(per_thread):
            destination[first + GROUP * j] = held[j]
    else:
        for i in range(first, len(destination), GROUP):
            destination[i] = source[i]


@op_kernel(Origin.COPY, checked=False)
def _copy(
    source: In[Any, Literal[4]], destination: Out[Any, Literal[4]], *, workgroup_size: int
) -> None:
    """`destination[a, b, column, row] = source[a, b, row, column]`, a tile in each workgroup.

    The tile goes through shared memory, so that both the loads and the stores run along rows.
    """
    tile = fr.shared(source.dtype, TILE * (TILE + 1))  # the padding avoids bank conflicts
    _, inner_batch, rows, columns = source.shape
    across, down = (columns + TILE - 1) // TILE, (rows + TILE - 1) // TILE
    left, rest = fr.group_id() % across * TILE, fr.group_id() // across
    top, batch = rest % down * TILE, rest // down
    a, b = batch // inner_batch, batch % inner_batch
    lane, simd_group, simd_groups = fr.lane_id(), fr.local_id() // 32, workgroup_size // 32

    for k in range(TILE // simd_groups):
        row = k * simd_groups + simd_group
        for half in range(TILE // 32):
            column = half * 32 + lane
            if top + row < rows and left + column < columns:
                tile[row * (TILE + 1) + column] = source[a, b, top + row, left + column]
    fr.barrier()
    for k in range(TILE // simd_groups):
        column = k * simd_groups + simd_group
        for half in range(TILE // 32):
            row = half * 32 + lane
            if top + row < rows and left + column < columns:
                destination[a, b, left + column, top + row] = tile[row * (TILE + 1) + column]


transposing_copy = _copy  # so named that profiles show it as "copy" too


@op_kernel(Origin.COPY, checked=False, workgroup_size=GROUP)
def fill(destination: Out[Any], bits: u64) -> None:
    if fr.global_id() < len(destination):
        destination[fr.global_id()] = bits
