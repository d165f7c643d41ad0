"""Matrix products in the kernel language. They take any shape, type and alignment.

They are unchecked: every index follows from shapes that the op has already compared.
"""

from typing import Any, Literal

from ferrule._dtypes import f32, i8, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, template
from ferrule.ops._call import Launch, ceil_div
from ferrule.ops._helpers import RUN, activate, carry, inverse_rms, load_f32
from ferrule.ops._product import IntProduct, Product
from ferrule.ops._weights import load_codes, load_scale, load_weight

# A tile of the output has one column for each lane, and _STRIP rows for each of its SIMD groups.
_STRIP, _STRIPS, _DEPTH = 8, 4, 32
_ROWS, _THREADS = _STRIP * _STRIPS, 32 * _STRIPS
_PITCH = 33  # of a transposed tile, so that a column is not all in one bank
_ARRAYS = ("x", "data", "scales", "up_data", "up_scales", "norm", "residual", "out")


def matvec(p: Product) -> Launch:
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    on_cpu = p.x.device.backend == "cpu"
    each = 1 if on_cpu or p.up else 2
    planes = p.planes()
    kernel = _matvec(
        **{name: t.dtype for name, t in zip(_ARRAYS, planes, strict=True)},
        format=p.w.format,
        normed=p.norm is not None,
        activation=p.activation,
        adds=p.residual is not None,
        width=1 if on_cpu or depth % 8 else 8,
        each=each,
    )
    return Launch(kernel, [*planes, columns, depth, p.eps], (ceil_div(columns, 4 * each), rows))


def matmul(p: Product) -> Launch:
    residual = p.x if p.residual is None else p.residual
    kernel = _matmul(
        x=p.x.dtype,
        data=p.w.data.dtype,
        scales=p.w.scales.dtype,
        residual=residual.dtype,
        out=p.out.dtype,
        format=p.w.format,
        adds=p.residual is not None,
    )
    return Launch(kernel, [p.x, p.w.data, p.w.scales, residual, p.out], _tiles(*p.out.shape))


def gemm_i8(p: IntProduct) -> Launch:
    return Launch(_gemm_i8(out=p.out.dtype), list(p), _tiles(*p.out.shape))


def transpose(source: Any, out: Any) -> Launch:
    rows, columns = source.shape
    return Launch(_transpose(), [source, out], ceil_div(rows, 32) * ceil_div(columns, 32))


def _tiles(rows: int, columns: int) -> int:
    return ceil_div(rows, _ROWS) * ceil_div(columns, 32)


@func
def _dot(a: Any, b: Any) -> Any:
    total = a[0] * b[0]
    for e in range(1, len(a)):
        total = fr.fma(a[e], b[e], total)
    return total


@func
def _accumulate(total: Any, xs: Any, data: Any, scales: Any, index: Any, format: str) -> Any:
    dot = _dot(load_codes(data, index, format, len(xs)), xs)
    return fr.fma(dot, load_scale(scales, index, format), total)


@template(checked=False, workgroup_size=128)
def _matvec(
    x: In[Any],
    data: In[Any],
    scales: In[Any],
    up_data: In[Any],
    up_scales: In[Any],
    norm: In[Any],
    residual: In[Any],
    out: Out[Any],
    columns: i32,
    depth: i32,
    eps: f32,
    *,
    format: str,
    normed: bool,
    activation: str | None,
    adds: bool,
    width: int,
    each: int,
) -> None:
    """A SIMD group reads `each` rows of the weights. The norm's divisor is applied last."""
    row, first = fr.group_id(1), (fr.group_id(0) * 4 + fr.local_id() // 32) * each
    gates, ups, squares = fr.local(f32, each), fr.local(f32, each), 0.0
    gate_parts, up_parts, squares_part = fr.local(f32, each), fr.local(f32, each), 0.0
    for r in range(each):
        gates[r], ups[r], gate_parts[r], up_parts[r] = 0.0, 0.0, 0.0, 0.0
    lane, span = fr.lane_id(), RUN * 32 * width
    for begin in range(0, depth, span):
        offset = lane if width == 1 else lane * width
        for k in range(begin + offset, begin + min(span, depth - begin), 32 * width):
            raw = load_f32(x, row * depth + k, width)
            if normed:
                squares_part += _dot(raw, raw)
            xs = _times(raw, load_f32(norm, k, width)) if normed else raw
            for r in range(each):
                index = min(first + r, columns - 1) * depth + k
                gate_parts[r] = _accumulate(gate_parts[r], xs, data, scales, index, format)
                if activation:
                    up_parts[r] = _accumulate(up_parts[r], xs, up_data, up_scales, index, format)
        squares, squares_part = carry(squares, squares_part)
        for r in range(each):
            gates[r], gate_parts[r] = carry(gates[r], gate_parts[r])
            ups[r], up_parts[r] = carry(ups[r], up_parts[r])
    scale = inverse_rms(fr.simd_sum(squares), x, row * depth, depth, eps) if normed else 1.0
    for r in range(each):
        value = fr.simd_sum(gates[r]) * scale
        if activation:
            value = activate(value, activation) * (fr.simd_sum(ups[r]) * scale)
        if lane == 0 and first + r < columns:
            at = row * columns + first + r
            out[at] = value + residual[at] if adds else value


@func
def _times(a: Any, b: Any) -> Any:
    return (a[0] * b[0],) if len(a) == 1 else a * b


@func
def _tile_origin(rows: Any) -> Any:
    tiles = (rows + _ROWS - 1) // _ROWS
    return fr.group_id() % tiles * _ROWS, fr.group_id() // tiles * 32


@func
def _tiled_product(sums: Any, x: Any, data: Any, scales: Any, columns: Any, format: str) -> None:
    """Leaves in `sums` this thread's strip of one column. `format` "i8" sums in integers."""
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


@template(checked=False, workgroup_size=_THREADS)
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


@template(checked=False, workgroup_size=_THREADS)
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


@template(checked=False, workgroup_size=_THREADS)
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
