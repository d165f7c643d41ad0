"""The portable matrix product kernels and their planners, for any shape, type and alignment.

The kernels have no bounds checks: every index follows from shapes that the op has checked.
"""

from typing import Any, Literal

from ferrule._dtypes import f32, i8, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._helpers import carry
from ferrule.ops._problems import IntMatmulProblem, MatmulProblem
from ferrule.ops._weights import load_weight

# A matmul's workgroup computes a tile of _ROWS x 32 outputs, _DEPTH elements of K at a time. Each
# lane takes one column of the tile, and each of the _STRIPS SIMD groups a strip of _STRIP rows.
_STRIP, _STRIPS, _DEPTH = 8, 4, 32
_ROWS, _THREADS = _STRIP * _STRIPS, 32 * _STRIPS
_PITCH = 33  # of a transposed tile in shared memory: 32, and 1 of padding against bank conflicts


def matmul(p: MatmulProblem) -> GroupDispatch:
    kernel = _matmul.specialize(format=p.w.format, adds=p.residual is not None)
    return GroupDispatch(kernel, p.matmul_arrays(), _tiles(*p.out.shape))


def gemm_i8(p: IntMatmulProblem) -> GroupDispatch:
    return GroupDispatch(_gemm_i8, list(p), _tiles(*p.out.shape))


def transpose(source: Any, out: Any) -> GroupDispatch:
    rows, columns = source.shape
    return GroupDispatch(_transpose, [source, out], ceil_div(rows, 32) * ceil_div(columns, 32))


def _tiles(rows: int, columns: int) -> int:
    return ceil_div(rows, _ROWS) * ceil_div(columns, 32)


@func
def _tile_origin(rows: Any) -> Any:
    """The first row and column of this workgroup's tile. Tiles are numbered down the columns."""
    tiles = (rows + _ROWS - 1) // _ROWS
    return fr.group_id() % tiles * _ROWS, fr.group_id() // tiles * 32


@func
def _tiled_product(sums: Any, x: Any, data: Any, scales: Any, columns: Any, format: str) -> None:
    """Computes this thread's _STRIP outputs into `sums`: as integers, if `format` is "i8"."""
    rows, depth = x.shape
    top, left = _tile_origin(rows)
    lane, strip = fr.lane_id(), fr.local_id() // 32 * _STRIP
    x_tile, w_tile = (fr.shared(sums.dtype, _ROWS * _DEPTH), fr.shared(sums.dtype, _DEPTH * _PITCH))
    parts = fr.local(sums.dtype, _STRIP)
    for r in range(_STRIP):
        sums[r], parts[r] = 0, 0
    for first in range(0, depth, _DEPTH):
        k = first + lane
        fr.barrier()
        for line in range(strip, strip + _STRIP):
            x_tile[line * _DEPTH + lane], w_tile[lane * _PITCH + line] = 0, 0
            if k < depth:
                index = min(left + line, columns - 1) * depth + k
                x_tile[line * _DEPTH + lane] = x[min(top + line, rows - 1), k]
                w_tile[lane * _PITCH + line] = (
                    data[index] if format == "i8" else load_weight(data, scales, index, format)
                )
        fr.barrier()
        for step in range(_DEPTH):
            w = w_tile[step * _PITCH + lane]
            for r in range(_STRIP):
                value = x_tile[(strip + r) * _DEPTH + step]
                if format == "i8":
                    sums[r] += value * w
                else:
                    parts[r] = fr.fma(value, w, parts[r])
        if format != "i8":
            for r in range(_STRIP):
                sums[r], parts[r] = carry(sums[r], parts[r])


@op_kernel(checked=False, workgroup_size=_THREADS)
def _matmul(
    x: In[Any, Literal[2]],
    data: In[Any],
    scales: In[Any],
    residual: In[Any, Literal[2]],
    out: Out[Any, Literal[2]],
    *,
    format: str,
    adds: bool,
) -> None:
    rows, columns = out.shape
    sums = fr.local(f32, _STRIP)
    _tiled_product(sums, x, data, scales, columns, format)
    top, left = _tile_origin(rows)
    for r in range(_STRIP):
        row, column = top + fr.local_id() // 32 * _STRIP + r, left + fr.lane_id()
        if row < rows and column < columns:
            out[row, column] = sums[r] + residual[row, column] if adds else sums[r]


@op_kernel(checked=False, workgroup_size=_THREADS)
def _gemm_i8(
    a: In[i8, Literal[2]], b: In[i8], a_scale: In[f32], b_scale: In[f32], out: Out[Any, Literal[2]]
) -> None:
    rows, columns = out.shape
    sums = fr.local(i32, _STRIP)
    _tiled_product(sums, a, b, b, columns, "i8")
    top, left = _tile_origin(rows)
    for r in range(_STRIP):
        row, column = top + fr.local_id() // 32 * _STRIP + r, left + fr.lane_id()
        if row < rows and column < columns:
            scale = a_scale[min(row, len(a_scale) - 1)] * b_scale[min(column, len(b_scale) - 1)]
            out[row, column] = f32(sums[r]) * scale


@op_kernel(checked=False, workgroup_size=_THREADS)
def _transpose(source: In[i8, Literal[2]], out: Out[i8, Literal[2]]) -> None:
    rows, columns = source.shape
    top, left = _tile_origin(rows)
    lane, strip = fr.lane_id(), fr.local_id() // 32 * _STRIP
    tile = fr.shared(i32, 32 * _PITCH)
    for line in range(strip, strip + _STRIP):
        if top + line < rows and left + lane < columns:
            tile[line * _PITCH + lane] = source[top + line, left + lane]
    fr.barrier()
    for line in range(strip, strip + _STRIP):
        if left + line < columns and top + lane < rows:
            out[left + line, top + lane] = tile[lane * _PITCH + line]
