"""The values that expressions have during translation, and the rules for their types.

A value is a `Scalar`, a `Vector`, a `Tile`, an `Array`, a `Text`, a tuple of values, or any other
Python object, which is a constant. A Python number is a literal: arithmetic on literals is Python's
own, and a literal takes a kernel type only when it is combined with a typed value, stored or cast.
"""

from __future__ import annotations

import math
import operator
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ferrule import ir
from ferrule._dtypes import (
    DType,
    bool_,
    f32,
    from_numpy,
    i32,
    i64,
    integer_range,
    is_float,
    is_integer,
    is_signed,
    u64,
)
from ferrule._lang.constants import FALSE, TRUE, wrapped
from ferrule.errors import ProgramError
from ferrule.ir._frozen import internal
from ferrule.ir._tiles.shapes import ONE_BY_ONE, Shape, broadcast, check_broadcast


class Elastic(int):
    """An integer literal that was read from a variable, or computed from one that was.

    A plain literal that does not fit the other operand's type is an error. An elastic one acts as
    a run-time i64 would: it widens the operation to 64 bits, and wraps in a cast or a store.
    """


Elastic.__name__ = "int"  # Python's own TypeErrors quote this name, and reach the user


class Choice(NamedTuple):
    """Several literals, of which one is selected at run time, as in `TABLE[i]` or `8 if c else 40`.

    Arithmetic with another literal is applied to each item in Python, so the result is still exact.
    """

    selector: ir.Expr  # an index into `items`, or a condition: true selects the first of two
    index_type: DType | None  # None for a condition
    items: tuple[int | float, ...]


@internal
class Pick:
    """`items[index]`, for a run-time index.

    The IR has no such node. This stands in for an `ir.Expr` until `unrolling` replaces it.
    """

    dtype: DType
    items: tuple[ir.Expr, ...]
    index: ir.Expr  # a signed index counts from the end if it is negative
    index_type: DType


@dataclass(frozen=True)
class Scalar:
    """One typed number: an IR expression, and its type."""

    expr: ir.Expr
    dtype: DType
    choice: Choice | None = None  # set if the value is one of some literals; `dtype` is a default
    # Set if the value may be None: a run-time flag, false when the value is None. `expr` is then 0.
    present: ir.Expr | None = None
    from_u64: bool = False  # an i64 that `int()` made from a u64, so its top bit is not a sign


@dataclass(frozen=True)
class Vector:
    """Numbers of one type, on which arithmetic is elementwise."""

    items: tuple[Scalar, ...]


@dataclass(frozen=True)
class Tile:
    """A matrix that the workgroup holds, on which arithmetic is elementwise."""

    # The IR's operators take tiles too, so the rules for a scalar serve. This one's expression is
    # the whole tile.
    element: Scalar
    shape: Shape


@dataclass(frozen=True)
class Array:
    """An array parameter, or a shared or local array."""

    decl: ir.BufferDecl
    rank: int
    extents: tuple[int, ...] = ()  # of a shared or local array, unless it is dynamic


@dataclass(frozen=True)
class Field:
    """A run-time number in a `Text`, with its format specification, which may be empty."""

    value: Scalar
    specification: str


@dataclass(frozen=True)
class Text:
    """An f-string that has run-time values. Only `print` can use it."""

    parts: tuple[str | Field, ...]


class Listed(tuple[Any, ...]):
    """A Python list, as a tuple. Like the list, it is not equal to any plain tuple."""

    origin: list[Any]  # the list itself, for `is`
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listed) and tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def from_python(value: Any) -> Any:
    """A Python object as a value. A NumPy scalar keeps its type, but a float64 is a literal."""
    if isinstance(value, np.generic):
        if dtype := from_numpy(value.dtype):
            return Scalar(ir.Const(dtype, int.from_bytes(value.tobytes(), "little")), dtype)
        return float(value) if isinstance(value, float) else value
    if type(value) not in (tuple, list):
        return value
    items = tuple(map(from_python, value))
    if type(value) is tuple:
        return value if all(map(operator.is_, items, value)) else items
    listed = Listed(items)
    listed.origin = value
    return listed


def is_constant(value: Any) -> bool:
    """Whether `value` is plain Python. A `Scalar` is not, even if it holds an `ir.Const`."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return not isinstance(value, Scalar | Vector | Tile | Array | Text)


def is_numeric(value: Any) -> bool:
    return isinstance(value, Scalar | Vector | Tile | int | float)


def literals(value: Any) -> tuple[Any, ...]:
    """The literals that `value` may be: itself, the items of its `Choice`, or none."""
    if isinstance(value, Scalar):
        return value.choice.items if value.choice else ()
    return (value,) if isinstance(value, int | float) else ()


def elastic(value: Any) -> Any:
    return Elastic(value) if type(value) is int else value


def describe(value: Any) -> str:
    match value:
        case Scalar(_, dtype):
            return f"a value of type {dtype}"
        case Vector(items):
            return f"a vector of {len(items)} {items[0].dtype}"
        case Tile(element, shape):
            return f"a tile of {shape} {element.dtype}"
        case Array(decl):
            return f"the array {decl.name!r}"
        case Text():
            return "text that has run-time values"
        case np.ndarray():
            return "a NumPy array (pass it to the kernel as a tensor)"
        case None:
            return "None"
    return f"a Python {'int' if isinstance(value, Elastic) else type(value).__name__}"


def _not_a_number(value: Any) -> ProgramError:
    fix = f"; {ONE_BY_ONE}" if isinstance(value, Tile) else ""
    return ProgramError(f"a number is needed here, not {describe(value)}{fix}")


def known(value: Any) -> Any:
    """The Python number that a constant `Scalar` holds; any other value as it is."""
    if isinstance(value, Scalar) and isinstance(value.expr, ir.Const):
        return bool(value.expr.bits) if value.dtype is bool_ else value.expr.value
    return value


def constant_int(value: Any, what: str) -> int:
    number = known(value)
    if not isinstance(number, int):
        raise ProgramError(f"{what} must be a constant integer, not {describe(value)}")
    return int(number)


def presence(value: Any) -> ir.Expr:
    """The run-time condition `value is not None`."""
    if isinstance(value, Scalar) and value.present:
        return value.present
    return FALSE if value is None else TRUE


def may_be_none(value: Any) -> bool:
    return presence(value) is not TRUE


def pick(items: Sequence[Any], index: Scalar) -> Scalar:
    """`items[index]` for an index that is known only at run time."""
    if any(map(may_be_none, items)):
        raise ProgramError("an index must be constant if an element may be None")
    dtype = unified_type(items)
    node = Pick(dtype, tuple(cast(item, dtype).expr for item in items), index.expr, index.dtype)
    return Scalar(typing.cast(ir.Expr, node), dtype)


def chosen(like: Scalar, items: Sequence[Any], dtype: DType | None = None) -> Scalar:
    """Selects among the literals `items`, with the selector of the `Choice` in `like`.

    The result is again a `Choice`, unless `dtype` gives it a fixed type.
    """
    assert like.choice
    choice = None if dtype else like.choice._replace(items=tuple(map(elastic, items)))
    dtype = dtype or unified_type(items)
    constants = tuple(cast(item, dtype).expr for item in items)
    selector, index_type, _ = like.choice
    if index_type is None:
        return Scalar(ir.Apply(ir.Op.SELECT, (selector, *constants)), dtype, choice)
    return Scalar(typing.cast(ir.Expr, Pick(dtype, constants, selector, index_type)), dtype, choice)


def is_looked_up(value: Any) -> bool:
    """Whether `value` is a `Choice` by index. Each different set of items then costs a table."""
    return isinstance(value, Scalar) and bool(value.choice and value.choice.index_type)


def scalar(value: Any, dtype: DType | None = None) -> Scalar:
    """`value` as a `Scalar`. A literal takes `dtype`, or by default bool_, i32 or f32.

    A float literal never takes an integer type, and an `Elastic` that does not fit takes 64 bits.
    """
    if isinstance(value, Scalar):
        return value
    if not isinstance(value, int | float):
        raise _not_a_number(value)
    if isinstance(value, float) and not (dtype and is_float(dtype)):
        dtype = f32
    dtype = dtype or (bool_ if isinstance(value, bool) else i32)
    if isinstance(value, Elastic) and is_integer(dtype) and not _holds(dtype, value):
        dtype = u64 if value >= 1 << 63 else i64
        return Scalar(wrapped(value, dtype), dtype)
    return Scalar(ir.Const.of(value, dtype), dtype)


def cast(value: Any, dtype: DType) -> Scalar:
    """An explicit cast, as `fr.i32(value)` is. A `Scalar` that is None at run time gives 0."""
    if isinstance(value, float) and not is_float(dtype):
        value = _truncated(value, dtype) if is_integer(dtype) else bool(value)
    typed = scalar(value, dtype)
    if typed.dtype is dtype:
        plain = not (typed.choice or typed.present or typed.from_u64)
        return typed if plain else Scalar(typed.expr, dtype)
    if typed.choice and not (is_looked_up(typed) and is_integer(typed.dtype)):
        return chosen(typed, typed.choice.items, dtype)
    if typed.from_u64 and is_float(dtype):
        typed = cast(typed, u64)
    number = known(typed)
    if isinstance(number, int) and is_integer(dtype):
        return Scalar(wrapped(number, dtype), dtype)
    return Scalar(ir.Cast(dtype, typed.expr), dtype)


def int_of_u64(value: Scalar) -> Scalar:
    return replace(cast(value, i64), from_u64=True)


def converted(value: Any, dtype: DType) -> Scalar:
    """An implicit conversion, as an annotation makes. Unlike `cast`, it leaves None as None."""
    result = cast(0 if value is None else value, dtype)
    return replace(result, present=presence(value)) if may_be_none(value) else result


def stored(value: Any, dtype: DType) -> ir.Expr:
    """The operand of a store to an array of `dtype`. `ir.Store` itself converts typed values."""
    return (cast(value, dtype) if literals(value) else scalar(value)).expr


def _truncated(number: float, dtype: DType) -> int:
    limits = integer_range(dtype)
    return 0 if math.isnan(number) else int(min(max(number, limits.start), limits.stop - 1))


def _holds(dtype: DType, number: int) -> bool:
    limits = integer_range(dtype)
    return limits.start <= number < limits.stop


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done: narrow types become f32 or i32."""
    if dtype.itemsize >= 4:
        return dtype
    return f32 if is_float(dtype) else i32


def common_type(values: Sequence[Any]) -> DType:
    """The type in which arithmetic on these scalars and literals is done."""
    types: list[DType] = []
    numbers: list[int | float] = []
    for value in values:
        if not isinstance(value, Scalar | int | float):
            raise _not_a_number(value)
        if untyped := literals(value):
            numbers += untyped
        else:
            types.append(typing.cast(Scalar, value).dtype)
    if any(map(is_float, types)) or any(isinstance(number, float) for number in numbers):
        return f32
    # Take the widest type. A narrower unsigned operand fits it whether it is signed or not.
    size = max([4, *(t.itemsize for t in types)])
    widest = {t for t in types if t.itemsize == size} or {i32}
    dtype = widest.pop()
    if widest or (not is_signed(dtype) and any(map(is_signed, types))):
        raise ProgramError(
            f"{' and '.join(map(str, types))} mix signed with unsigned; cast one, as in fr.i64(x)"
        )
    misfits = [n for n in numbers if isinstance(n, Elastic) and not _holds(dtype, n)]
    if not misfits or dtype.itemsize == 8:
        return dtype
    return u64 if max(misfits) >= 1 << 63 and not any(map(is_signed, types)) else i64


def require_fit(values: Sequence[Any], dtype: DType) -> None:
    """Refuses an integer literal that `dtype` would wrap."""
    for value in values if is_integer(dtype) else ():
        for number in literals(value):
            if not _holds(dtype, number):
                ir.Const.of(number, dtype)  # raises the error


def unified_type(values: Sequence[Any]) -> DType:
    """The type of a value that may be any of `values`. If they share a type, it is not widened."""
    types = {
        v.dtype if isinstance(v, Scalar) else bool_ if type(v) is bool else None for v in values
    }
    if len(types) == 1 and (dtype := types.pop()):
        return dtype
    dtype = common_type([elastic(value) for value in values])
    require_fit(values, dtype)
    return dtype


def fits(value: Any, dtype: DType) -> bool:
    """Whether a variable of `dtype` can be assigned `value` without an explicit cast."""
    if numbers := literals(value):
        if is_integer(dtype):
            return all(isinstance(n, int) and _holds(dtype, n) for n in numbers)
        return all(isinstance(n, bool if dtype is bool_ else int | float) for n in numbers)
    own: DType = value.dtype
    if own is dtype or dtype is bool_ or is_float(dtype):
        return own is dtype or dtype is f32
    signs_agree = own is bool_ or is_signed(dtype) or not is_signed(own)
    return not is_float(own) and signs_agree and own.itemsize < dtype.itemsize


def kept_wide(value: Any, dtype: DType) -> Any:
    """Converts an integer that fits the integer type `dtype`. Any other value is unchanged."""
    is_number = isinstance(value, Scalar | int)
    if not (is_number and is_integer(dtype) and fits(value, dtype)):
        return value
    return value if dtype is i32 and isinstance(value, Elastic) else converted(value, dtype)


def as_wide_as(value: Any, other: Any) -> Any:
    """Widens the integers in `value` to 64 bits wherever the matching part of `other` has 64.

    `other` is the value on the side that a constant condition skipped.
    """
    match value, other:
        case tuple(), tuple() if len(value) == len(other) and not is_constant(other):
            return tuple(map(as_wide_as, value, other))
        case Vector(items), Vector(others) if len(items) == len(others):
            return Vector(tuple(map(as_wide_as, items, others)))
        case _, Scalar(_, dtype, None) if dtype.itemsize == 8:
            return kept_wide(value, dtype)
    return value


def may_widen(value: Any) -> bool:
    """Whether `value` has an integer that `as_wide_as` could widen."""
    if isinstance(value, Vector | tuple):
        return any(map(may_widen, value.items if isinstance(value, Vector) else value))
    if isinstance(value, Scalar):
        return not is_float(value.dtype) and value.dtype.itemsize < 8
    return isinstance(value, int)


def shape_of(*values: Any) -> Shape | None:
    """The shape to which the tiles among `values` broadcast, or None if there is no tile."""
    return broadcast(value.shape for value in values if isinstance(value, Tile))


def element_of(value: Any) -> Any:
    return value.element if isinstance(value, Tile) else value


def require_elements(*values: Any) -> None:
    """Refuses to make a tile of a number that may be None."""
    if any(map(may_be_none, values)):
        raise ProgramError("an element of a tile cannot be None; use a number in its place")


def filled(value: Any, shape: Shape) -> Tile:
    """A number, or a tile that broadcasts to `shape`, as a tile of that shape."""
    if shape_of(value) == shape:
        return typing.cast(Tile, value)
    check_broadcast(shape_of(value), shape)
    require_elements(number := scalar(element_of(value)))
    return Tile(Scalar(ir.TileFill(shape, number.expr), number.dtype), shape)


def elementwise(function: Callable[..., Any], *values: Any) -> Any:
    """Calls `function` for each element of the vectors or the tiles. Scalars are broadcast."""
    if shape := shape_of(*values):
        if any(isinstance(value, Vector) for value in values):
            raise ProgramError("a tile does not combine with a vector; use one of its elements")
        require_elements(result := scalar(function(*map(element_of, values))))
        match result.expr:  # folding these, now or after unrolling, could lose the shape
            case ir.Const() | ir.Apply(ir.Op.SELECT):
                return filled(result, shape)
        return Tile(result, shape)
    widths = {len(v.items) for v in values if isinstance(v, Vector)}
    if not widths:
        return function(*values)
    if len(widths) > 1:
        raise ProgramError(f"vectors of {sorted(widths)} elements do not combine; use one width")
    return Vector(
        tuple(
            function(*(v.items[j] if isinstance(v, Vector) else v for v in values))
            for j in range(widths.pop())
        )
    )
