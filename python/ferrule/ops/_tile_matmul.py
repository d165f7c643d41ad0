"""The kernels of every matrix product that is not a matvec, on tiles.

`matmul` computes `left @ right.T`. Those operands are x and the weights, or with `weights_left` the
weights and x. It is then given the transposes of the epilogue's tensors, and of `out` unless its
store is limited. A matrix has two leading axes, which count the products of a batch. An operand's
axis of length 1 broadcasts.

The kernels have no bounds checks: tiles are clipped, and every other index follows from shapes that
the op has checked.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ferrule._dtypes import DType, f32, i8, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang import tile_intrinsics as tiles
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._helpers import activate, carry
from ferrule.ops._row_limit import live_rows

_Matrices: TypeAlias = In[Any, Literal[4]]
_Vector: TypeAlias = In[Any, Literal[2]]  # one row or one column, as it lies in the kernel's `out`


@dataclass(frozen=True)
class Epilogue:
    """`out = activation(sums * scales + bias) * ups + residual`, with the parts that are on."""

    scaled: bool = False  # by the product of a row's scale and a column's
    has_row_scales: bool = False  # and otherwise one number serves all rows
    has_column_scales: bool = False
    biased: bool = False
    activation: str | None = None
    gated: bool = False
    adds: bool = False


@func
def _finished(sums: Any, ups: Any, operands: Any, place: Any, epilogue: Epilogue) -> Any:
    """Applies the epilogue to a tile, or to one element if the shape in `place` is None."""
    row_scales, column_scales, bias, residual, row_scale, column_scale = operands
    (outer, inner, top, left), shape, weights_left = place
    value = f32(sums)
    if epilogue.scaled:
        if epilogue.has_row_scales:
            row_scale = _along(row_scales, top, left, shape, weights_left)
        if epilogue.has_column_scales:
            column_scale = _along(column_scales, top, left, shape, not weights_left)
        value = value * (row_scale * column_scale)
    if epilogue.biased:
        value = value + _along(bias, top, left, shape, not weights_left)
    value = activate(value, epilogue.activation)
    if epilogue.gated:
        value = value * ups
    if epilogue.adds:
        value = value + _read(residual, (outer, inner, top, left), shape)
    return value


@func
def _read(array: Any, at: Any, shape: Any) -> Any:
    return f32(array[at] if shape is None else tiles.tile_load(array, at, shape))


@func
def _along(vector: Any, top: Any, left: Any, shape: Any, is_row: bool) -> Any:
    """The part of a vector that goes with a tile."""
    if is_row:
        return _read(vector, (0, left), None if shape is None else (1, shape[1]))
    return _read(vector, (top, 0), None if shape is None else (shape[0], 1))


@func
def _swapped(a: Any, b: Any, swaps: bool) -> Any:
    return (b, a) if swaps else (a, b)


@func
def _rows_of(
    data: Any, scales: Any, at: Any, shape: Any, dtype: DType, storage: str, rows: Any = None
) -> Any:
    """A tile of an operand. With the storage "columns", `data` is the operand's transpose."""
    outer, inner, row, k = at
    outer, inner = min(outer, data.shape[0] - 1), min(inner, data.shape[1] - 1)
    if storage == "quantized":
        return tiles.tile_load_quantized(data, scales, (outer, inner, row, k), shape, dtype, rows)
    if storage == "columns":
        return dtype(tiles.tile_load(data, (outer, inner, k, row), (shape[1], shape[0]))).T
    return dtype(tiles.tile_load(data, (outer, inner, row, k), shape, rows=rows))


@func
def multiply_add(xs: Any, ws: Any, sums: Any, weights_left: bool, run: int) -> Any:
    """Tensor cores truncate as they add 16-bit products. So a run adds its steps with rounding."""
    left, right = _swapped(xs, ws, weights_left)
    if run > 1 and left.dtype != f32:
        return sums + tiles.dot(left, right.T)
    return tiles.dot(left, right.T, sums)


@func
def _tile_in_band(number: Any, down: Any, across: Any, band: Any) -> Any:
    """Tiles are numbered down the columns of a band, and then band by band."""
    first, within = number // (band * across) * band, number % (band * across)
    height = min(band, down - first)
    return first + within % height, within // height


@op_kernel(checked=False)
def matmul(
    x: _Matrices,
    data: _Matrices,
    scales: _Matrices,
    up_data: _Matrices,
    up_scales: _Matrices,
    row_scales: _Vector,
    column_scales: _Vector,
    bias: _Vector,
    residual: _Matrices,
    out: Out[Any, Literal[4]],
    row_scale: f32,
    column_scale: f32,
    rows: i32,
    count: i32,
    rows_before: i32,
    inners: i32,
    splits: i32,
    steps: i32,
    band: i32,
    *,
    tile: tuple[int, int, int],
    operand: DType,
    storage: tuple[str, str, str],
    run: int,
    stages: int | None,
    weights_left: bool,
    is_split: bool,
    epilogue: Epilogue,
    limited: bool,
) -> None:
    """A workgroup computes one tile of one product, from `steps` steps of each sum.

    `rows` limits the op's `count` rows, of which other dispatches compute the `rows_before`.
    `inners` is the length of the batch's second axis. If `is_split`, `out` takes the partial sums,
    as `add_splits` reads them.
    """
    tile_rows, tile_columns, step = tile
    height, depth = _swapped(x.shape[2], x.shape[3], storage[0] == "columns")
    width = data.shape[3 if storage[1] == "columns" else 2]
    down, across = (height - 1) // tile_rows + 1, (width - 1) // tile_columns + 1
    number, rest = fr.group_id() % (down * across), fr.group_id() // (down * across)
    split, matrix = rest % splits, rest // splits
    outer, inner = matrix // inners, matrix % inners
    row, column = _tile_in_band(number, down, across, band)
    row, column = row * tile_rows, column * tile_columns
    live = live_rows(rows, count, limited) - rows_before - matrix * height
    if limited and row >= live:
        return

    tiles.tile_stages(stages)
    shape = _swapped(tile_rows, tile_columns, weights_left)
    zeros = tiles.tile(shape, 0 if operand == i8 else 0.0)
    sums, ups, totals, up_totals = zeros, zeros, zeros, zeros
    first = split * steps * step  # visibly a multiple of a quantized block
    for k in range(first, first + min(steps * step, depth - first), step):
        at, sides = (outer, inner, row, k), (tile_rows, step)
        xs = _rows_of(x, x, at, sides, operand, storage[0], live if limited else None)
        at, sides = (outer, inner, column, k), (tile_columns, step)
        ws = _rows_of(data, scales, at, sides, operand, storage[1])
        sums = multiply_add(xs, ws, sums, weights_left, run)
        if epilogue.gated:
            us = _rows_of(up_data, up_scales, at, sides, operand, storage[2])
            ups = multiply_add(xs, us, ups, weights_left, run)
        if run == 1 or (run > 1 and k // step % run == run - 1):
            totals, sums = carry(totals, sums)
            if epilogue.gated:
                up_totals, ups = carry(up_totals, ups)
    if run:
        sums, ups = totals + sums, up_totals + ups

    top, left = _swapped(row, column, weights_left)
    if is_split:
        tiles.tile_store(out, (split, matrix, top, left), sums)
        if epilogue.gated:
            tiles.tile_store(out, (splits + split, matrix, top, left), ups)
        return
    operands = row_scales, column_scales, bias, residual, row_scale, column_scale
    place = (outer, inner, top, left), shape, weights_left
    result = _finished(sums, ups, operands, place, epilogue)
    if limited and weights_left:  # a store can be limited only in its rows
        tiles.tile_store(out, (outer, inner, row, column), out.dtype(result).T, live)
    else:
        tiles.tile_store(out, (outer, inner, top, left), result, live if limited else None)


@op_kernel(checked=False)
def add_splits(
    parts: _Matrices,
    row_scales: _Vector,
    column_scales: _Vector,
    bias: _Vector,
    residual: _Matrices,
    out: Out[Any, Literal[4]],
    row_scale: f32,
    column_scale: f32,
    rows: i32,
    count: i32,
    rows_before: i32,
    *,
    epilogue: Epilogue,
    limited: bool,
) -> None:
    """A thread adds one element's partial sums, in order, and applies the epilogue.

    `parts` is (splits, products, rows, columns). If gated, as many splits of `up` follow.
    """
    height, width = out.shape[2], out.shape[3]
    line, column = fr.global_id() // width, fr.global_id() % width
    if limited and line >= live_rows(rows, count, limited) - rows_before:
        return
    matrix, row = line // height, line % height
    splits = parts.shape[0] // 2 if epilogue.gated else parts.shape[0]
    sums = sum_of_splits(parts, 0, splits, matrix, row, column)
    ups = sum_of_splits(parts, splits, splits, matrix, row, column) if epilogue.gated else sums
    at = matrix // out.shape[1], matrix % out.shape[1], row, column
    operands = row_scales, column_scales, bias, residual, row_scale, column_scale
    out[at] = _finished(sums, ups, operands, (at, None, False), epilogue)


@func
def sum_of_splits(parts: Any, first: Any, count: Any, matrix: Any, row: Any, column: Any) -> Any:
    total, error = parts.dtype(0), parts.dtype(0)
    for split in range(first, first + count):
        if parts.dtype == i32:
            total += parts[split, matrix, row, column]
        else:
            total, error = carry(total, error + parts[split, matrix, row, column])
    return total
