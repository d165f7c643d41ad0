"""The handlers of the intrinsics on tiles, as in `calls`.

Each adds its statement at once, so that an error or a fault quotes the line of the call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType, bool_, i32, is_float
from ferrule._lang import tile_intrinsics as fr
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule.errors import ProgramError
from ferrule.ir import Op
from ferrule.ir._tiles.lowering import check_access, sum_type
from ferrule.ir._tiles.shapes import Shape, check_stages, checked_shape, product_shape


def _declare(body: Body, dtype: DType, shape: Shape, kind: type[ir.Stmt], *fields: Any) -> v.Tile:
    name = body.name()
    body.add(kind, name, *fields)
    return v.Tile(v.Scalar(ir.Var(name), dtype), shape)


def _shape(value: Any) -> Shape:
    if not isinstance(value, tuple):
        raise ProgramError(f"a tile's shape must be (rows, columns), not {v.describe(value)}")
    return checked_shape(tuple(v.constant_int(side, "a tile's side") for side in value))


def _tile(value: Any, user: str) -> v.Tile:
    if not isinstance(value, v.Tile):
        raise ProgramError(
            f"{user} takes a tile, not {v.describe(value)}; make one with fr.tile_load or fr.tile"
        )
    return value


def _place(body: Body, array: Any, at: Any) -> tuple[str, tuple[ir.Expr, ...]]:
    """Lowering refuses a tile anywhere in `at` but at the row."""
    indices = at if isinstance(at, tuple) else (at,)
    if isinstance(array, v.Array):
        check_access(array.decl, array.rank, len(indices))
    return body.element(array, tuple(map(v.element_of, indices)))


def _limit(body: Body, rows: Any) -> ir.Expr | None:
    return None if rows is None else body.position(rows).expr


def _fill(body: Body, shape: Any, value: Any) -> v.Tile:
    return v.filled(value, _shape(shape))


def _index(body: Body, shape: Any, axis: Any) -> v.Tile:
    sides = _shape(shape)
    if (number := v.constant_int(axis, "an axis")) not in (0, 1):
        raise ProgramError(f"a tile's axis is {number}; it must be 0 for rows or 1 for columns")
    return _declare(body, i32, sides, ir.TileIndex, sides, number)


def _load(body: Body, x: Any, at: Any, shape: Any, fill: Any, rows: Any) -> v.Tile:
    place, sides, element = _place(body, x, at), _shape(shape), x.decl.element
    outside, limit = v.stored(fill, element), _limit(body, rows)
    return _declare(body, element, sides, ir.TileLoad, *place, sides, outside, limit)


def _dequantize(
    body: Body, data: Any, scales: Any, at: Any, shape: Any, dtype: Any, rows: Any
) -> v.Tile:
    if not isinstance(dtype, DType):
        raise ProgramError(f"a dtype such as fr.f32 is needed, not {v.describe(dtype)}")
    (codes, indices), (factors, _) = _place(body, data, at), _place(body, scales, at)
    sides, limit = _shape(shape), _limit(body, rows)
    fields = codes, factors, indices, sides, dtype, limit
    return _declare(body, dtype, sides, ir.TileDequantize, *fields)


def _store(body: Body, x: Any, at: Any, t: Any, rows: Any) -> None:
    value = _tile(t, "tile_store").element.expr
    body.add(ir.TileStore, *_place(body, x, at), value, _limit(body, rows))


def dot(body: Body, a: Any, b: Any, sums: Any = None) -> v.Tile:
    left, right = _tile(a, "dot").element, _tile(b, "dot").element
    dtype, shape = sum_type(left.dtype, right.dtype), product_shape(a.shape, b.shape)
    initial = None
    if sums is not None:
        number = v.scalar(v.element_of(sums), dtype)
        if not (is_float(dtype) or v.fits(number, dtype)):
            raise ProgramError(
                f"the sums of a dot of i8 are i32, not {number.dtype}; start them as "
                "fr.tile(shape, 0), and convert them at the end"
            )
        initial = v.cast(number, dtype).expr
    return _declare(body, dtype, shape, ir.TileDot, left.expr, right.expr, initial)


def transpose(body: Body, t: v.Tile) -> v.Tile:
    return _declare(body, t.element.dtype, t.shape[::-1], ir.TileTranspose, t.element.expr)


def _reduce(op: Op, body: Body, t: Any) -> v.Tile:
    element = _tile(t, "a row reduction").element
    wide = v.cast(element, v.widened(element.dtype))
    result = _declare(body, wide.dtype, (t.shape[0], 1), ir.TileReduce, op, wide.expr)
    if element.dtype is bool_ and op is not Op.ADD:  # as `max` and `min` of bools give a bool
        return v.Tile(v.cast(result.element, bool_), result.shape)
    return result


def _stages(body: Body, count: Any) -> None:
    if count is not None:
        check_stages(stages := v.constant_int(count, "the number of stages"))
        body.add(ir.DeclareStages, stages)


HANDLERS: dict[Any, Callable[..., Any]] = {
    fr.tile: _fill,
    fr.tile_index: _index,
    fr.tile_load: _load,
    fr.tile_load_quantized: _dequantize,
    fr.tile_store: _store,
    fr.dot: dot,
    fr.row_sum: partial(_reduce, Op.ADD),
    fr.row_max: partial(_reduce, Op.MAX),
    fr.row_min: partial(_reduce, Op.MIN),
    fr.tile_stages: _stages,
}
