"""The kernels that copy, convert and fill strided views. They need no bounds checks."""

from typing import Any, Literal

from ferrule._dtypes import u32, u64
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.dispatchable import Origin
from ferrule._lang.kernel import func, op_kernel

GROUP = 256
TILE = 64  # the side of the square that one workgroup transposes
_RUN = 16  # the most elements that a lane loads at once


@op_kernel(Origin.COPY, checked=False, workgroup_size=GROUP)
def copy(source: In[Any], destination: Out[Any], *, per_thread: int) -> None:
    if per_thread == 1:
        if fr.global_id() < len(destination):
            destination[fr.global_id()] = source[fr.global_id()]
        return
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
    _, inner_batch, rows, columns = source.shape
    # Unsigned division is several times shorter than Python's, and a grid fits 32 bits.
    across, down = u32((columns + TILE - 1) // TILE), u32((rows + TILE - 1) // TILE)
    group, index = u32(fr.group_id()), rows.dtype
    rest = group // across
    batch = rest // down
    top, left = index(rest - batch * down) * TILE, index(group - rest * across) * TILE
    corner = index(batch // u32(inner_batch)), index(batch % u32(inner_batch)), top, left
    if workgroup_size == 32:
        _transpose_in_registers(source, destination, *corner)
    else:
        _transpose_across_banks(source, destination, *corner, workgroup_size // 32)


transposing_copy = _copy  # so named that profiles show it as "copy" too


@func
def _transpose_across_banks(
    source: Any, destination: Any, a: Any, b: Any, top: Any, left: Any, simd_groups: int
) -> None:
    """For a GPU, whose lanes read a column of the tile at once if its rows are padded.

    A tile of 64-bit elements fills Metal's 32 KiB with no padding, so its rows are swizzled.
    """
    padding, swizzle = (0, 31) if source.dtype.itemsize == 8 else (1, 0)
    tile = fr.shared(source.dtype, (TILE, TILE + padding))
    lane, simd_group = fr.lane_id(), fr.local_id() // 32
    rows, columns = source.shape[2] - top, source.shape[3] - left
    held = fr.local(source.dtype, (TILE // simd_groups, TILE // 32))
    for k in range(TILE // simd_groups):
        for half in range(TILE // 32):
            # Clamped, so that no branch comes between the loads.
            row, column = (
                min(k * simd_groups + simd_group, rows - 1),
                min(half * 32 + lane, columns - 1),
            )
            held[k, half] = source[a, b, top + row, left + column]
    for k in range(TILE // simd_groups):
        for half in range(TILE // 32):
            row, column = k * simd_groups + simd_group, half * 32 + lane
            tile[row, column ^ (row & swizzle)] = held[k, half]
    fr.barrier()
    for k in range(TILE // simd_groups):
        for half in range(TILE // 32):
            column, row = k * simd_groups + simd_group, half * 32 + lane
            if row < rows and column < columns:
                destination[a, b, left + column, top + row] = tile[row, column ^ (row & swizzle)]


@func
def _transpose_in_registers(
    source: Any, destination: Any, a: Any, b: Any, top: Any, left: Any
) -> None:
    """For the CPU, where loading runs that adjoin is a transposition by vector shuffles.

    So the tile is kept as strips that are one run wide.
    """
    strips = fr.shared(source.dtype, (TILE // _RUN, TILE, _RUN))
    lane = fr.lane_id()
    rows, columns = source.shape[2] - top, source.shape[3] - left
    for row in range(TILE):
        for half in range(TILE // 32):
            column, value = half * 32 + lane, source.dtype(0)
            if row < rows and column < columns:
                value = source[a, b, top + row, left + column]
            strips[column // _RUN, row, column % _RUN] = value
            # The processor's own prefetcher follows neither of these.
            fr.prefetch(destination, (a, b, left + row, top + column))
            fr.prefetch(source, (a, b, top + row, left + TILE + column))
    fr.barrier()
    for strip in range(TILE // _RUN):
        for half in range(TILE // 32):
            row = half * 32 + lane
            run = fr.load(strips, (strip, row, 0), _RUN)
            for j in range(_RUN):
                if row < rows and strip * _RUN + j < columns:
                    destination[a, b, left + strip * _RUN + j, top + row] = run[j]


@op_kernel(Origin.COPY, checked=False, workgroup_size=GROUP)
def fill(destination: Out[Any], bits: u64) -> None:
    if fr.global_id() < len(destination):
        destination[fr.global_id()] = bits
