"""Translates a call to an intrinsic, a dtype or one of Python's built-in functions.

`_HANDLERS`, at the end, maps each function to its handler. A handler takes the `Body` and then the
call's arguments as values, and returns the result's value. Functions are matched by identity, so
the name under which a kernel imported one does not matter.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType, as_dtype, bool_, f32, i32, i64, is_float, is_integer, u32, u64
from ferrule._lang import functions, operators, printing, tiles
from ferrule._lang import intrinsics as fr
from ferrule._lang import values as v
from ferrule._lang.body import Body
from ferrule.errors import ProgramError
from ferrule.ir import Op
from ferrule.ir._descriptor import SIMD_WIDTH
from ferrule.ir._layout import MAX_RANK
from ferrule.ir._typing import SIMD_REDUCTIONS

# Python itself evaluates these if their arguments are constants.
_PURE_BUILTINS = (int, float, bool, len, round, pow, divmod, min, max, abs, str, repr, format)


def call(body: Body, function: Any, args: list[Any], kwargs: dict[str, Any], target: str) -> Any:
    """`target` is the variable that the result is assigned to, or "". It names a new array."""
    name = getattr(function, "__name__", None) or v.describe(function)
    from_math = getattr(math, name, None) is function
    try:
        is_pure = from_math or _is_str_format(function) or _is_one_of(function, _PURE_BUILTINS)
        if is_pure and v.is_constant((*args, *kwargs.values())):
            return _on_constants(function, args, kwargs)
        handler = _handler(function)
        if handler is None:
            raise ProgramError(f"a kernel cannot call {name}; {_instead_of(function, name)}")
        bound = _signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        if isinstance(error, ProgramError):
            raise
        raise ProgramError(f"{name}: {error}") from None
    bound.apply_defaults()
    if function in (fr.shared, fr.local):
        return handler(body, target, *bound.args)
    return handler(body, *bound.args, **bound.kwargs)


def _is_one_of(function: Any, functions: Iterable[Any]) -> bool:
    return any(function is other for other in functions)


def _is_str_format(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), str) and function.__name__ == "format"


def _on_constants(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if function in (min, max) and not kwargs:
        items = args[0] if len(args) == 1 and isinstance(args[0], tuple) else args
        if len(items) > 1:  # propagate NaN, as at run time
            return functools.reduce(
                partial(operators.apply, Op.MIN if function is min else Op.MAX), items
            )
    result = function(*args, **kwargs)
    return v.elastic(result) if any(isinstance(x, v.Elastic) for x in args) else result


def _instead_of(function: Any, name: str) -> str:
    """Advice for the error about a function that a kernel cannot call."""
    if _is_str_format(function) or _is_one_of(function, (str, repr, format)):
        return "to print a run-time value, use an f-string, as in print(f'x is {x:.3f}')"
    if name in functions.BY_NAME or name == "random":
        return f"use fr.{name}"
    if inspect.isfunction(function):
        return "mark a helper with @fr.func"
    return f"use operators and fr's functions ({available_functions()})"


def available_functions() -> str:
    return f"kernels have abs, min, max and fr.{', fr.'.join(functions.BY_NAME)}"


def _handler(function: Any) -> Callable[..., Any] | None:
    if isinstance(function, DType):
        return partial(_cast, function)
    return next((handler for known, handler in _HANDLERS.items() if known is function), None)


@functools.cache
def _signature(function: Any) -> inspect.Signature:
    """What a call is bound against: an intrinsic's own signature, or else its handler's."""
    handler = _handler(function)
    assert handler
    is_intrinsic = hasattr(function, "__wrapped__")
    return inspect.signature(function if is_intrinsic else partial(handler, None))


def _dtype(value: Any) -> DType:
    try:
        return as_dtype(value)
    except (TypeError, ValueError):
        raise ProgramError(f"a dtype such as fr.f32 is needed, not {v.describe(value)}") from None


def _cast(dtype: DType, body: Body, value: Any) -> Any:
    return v.elementwise(lambda item: v.cast(item, dtype), value)


def _int(body: Body, value: Any) -> Any:
    """`int(value)`. The result is signed, as in Python, so a u32 or a u64 becomes an i64."""

    def one(item: v.Scalar) -> v.Scalar:
        if item.choice and is_integer(item.dtype):
            return item
        if item.choice and all(map(math.isfinite, item.choice.items)):
            return v.chosen(item, [int(number) for number in item.choice.items])
        if item.dtype is u64 or item.from_u64:
            return v.int_of_u64(item)
        return v.cast(item, i64 if item.dtype in (u32, i64) else i32)

    return v.elementwise(lambda item: one(v.scalar(item)), value)


def truncated(body: Body, value: Any) -> Any:
    """Applies an `int` annotation: a float is truncated, and any other value is unchanged."""
    if isinstance(value, float):
        return int(value) if math.isfinite(value) else v.cast(value, i32)
    first = value.items[0] if isinstance(value, v.Vector) else v.element_of(value)
    if not (isinstance(first, v.Scalar) and is_float(first.dtype)):
        return value
    return v.converted(value, i32) if v.may_be_none(value) else _int(body, value)


def _bitcast(body: Body, dtype: Any, value: Any) -> Any:
    target = _dtype(dtype)
    if isinstance(value, int) and value >= 1 << 31:
        value = v.scalar(value, u32 if target.itemsize == 4 else u64)
    return v.elementwise(lambda x: v.Scalar(ir.Bitcast(target, v.scalar(x).expr), target), value)


def _id(kind: ir.IdKind, body: Body, axis: Any = 0) -> v.Scalar:
    if (number := v.constant_int(axis, "an axis")) not in range(3):
        raise ProgramError(f"axis is {number}; it must be 0, 1 or 2")
    return v.Scalar(ir.Id(kind, number), body.index)


def _scratch(kind: ir.MemoryKind, body: Body, target: str, dtype: Any, n: Any) -> v.Array:
    element = _dtype(dtype)
    if isinstance(n, tuple) and not n:
        raise ProgramError(f"an array's shape is (); it must have 1 to {MAX_RANK} axes")
    sizes = n if isinstance(n, tuple) else () if n is None else (n,)
    extents = [v.constant_int(size, "an array's length") for size in sizes]
    if extents and min(extents) < 1:
        raise ProgramError(f"an array's length is {min(extents)}; it must be at least 1")
    return body.scratch(target or kind.name.lower(), kind, element, *extents)


def _collective(op: Op, body: Body, value: Any) -> Any:
    """A SIMD reduction. It is evaluated here, since a later use may be in a divergent branch."""
    return body.materialise(operators.apply(op, value))


def _shuffle(body: Body, value: Any, lane: Any) -> Any:
    source = body.materialise(v.cast(_integer(lane, "a lane"), i32))

    def one(item: Any) -> v.Scalar:
        dtype = v.scalar(item).dtype
        wide = v.cast(item, v.widened(dtype))
        moved = v.Scalar(ir.Apply(Op.SIMD_SHUFFLE, (wide.expr, source.expr)), wide.dtype)
        return v.cast(body.let(moved), dtype)

    return v.elementwise(one, value)


def _prefix_sum(body: Body, value: Any, inclusive: Any) -> Any:
    """A Hillis-Steele scan. The order of its additions is fixed, so every backend rounds alike."""
    if not isinstance(inclusive := v.known(inclusive), int):
        raise ProgramError(f"inclusive must be a constant bool, not {v.describe(inclusive)}")
    lane = _id(ir.IdKind.LANE_ID, body)

    def from_below(number: v.Scalar, distance: int) -> tuple[v.Scalar, v.Scalar]:
        """Whether there is a lane `distance` below this one, and that lane's number."""
        exists = operators.apply(Op.GE, lane, distance)
        return exists, _shuffle(body, number, operators.apply(Op.SUB, lane, distance))

    def one(item: Any) -> v.Scalar:
        total = body.let(v.cast(item, v.widened(v.scalar(item).dtype)))
        for step in range(SIMD_WIDTH.bit_length() - 1):
            exists, below = from_below(total, 1 << step)
            total = body.let(operators.select(exists, operators.apply(Op.ADD, below, total), total))
        return total if inclusive else body.let(operators.select(*from_below(total, 1), 0))

    return v.elementwise(one, value)


def _integer(value: Any, what: str) -> Any:
    if not (isinstance(value, int) or (isinstance(value, v.Scalar) and is_integer(value.dtype))):
        raise ProgramError(f"{what} must be an integer, not {v.describe(value)}")
    return value


def _random(body: Body, seed: Any, counter: Any) -> Any:
    def one(*items: Any) -> Any:
        numbers = (v.cast(_integer(x, "a seed or counter"), u64) for x in items)
        return operators.apply(Op.RANDOM, *numbers)

    return v.elementwise(one, seed, counter) if v.shape_of(seed, counter) else one(seed, counter)


def _extremum(op: Op, body: Body, first: Any, second: Any, *more: Any) -> Any:
    operands = first, second, *more
    result = functools.reduce(partial(operators.apply, op), operands)
    body.keep_exact(result, operands)
    return result


def _len(body: Body, value: Any) -> Any:
    match value:
        case v.Array():
            return shape(body, value)[0]
        case v.Vector(items) | (tuple() as items):
            return len(items)
    raise ProgramError(f"{v.describe(value)} has no length")


def shape(body: Body, array: v.Array) -> tuple[Any, ...]:
    if array.extents:
        return tuple(v.scalar(extent, body.index) for extent in array.extents)
    extents = (ir.Extent(array.decl.name, axis) for axis in range(array.rank))
    return tuple(v.Scalar(extent, body.index) for extent in extents)


def _load(body: Body, array: Any, index: Any, n: Any) -> v.Vector:
    width = v.constant_int(n, "a vector's width")
    if width not in (2, 4, 8, 16):
        raise ProgramError(f"a vector's width is {width}; it must be 2, 4, 8 or 16")
    names = tuple(body.name() for _ in range(width))
    body.add(ir.LoadVector, names, *body.element(array, index))
    return v.Vector(tuple(v.Scalar(ir.Var(name), array.decl.element) for name in names))


def _store(body: Body, array: Any, index: Any, vector: Any) -> None:
    if not isinstance(vector, v.Vector | tuple):
        raise ProgramError(f"fr.store takes a vector, not {v.describe(vector)}; write x[i] = value")
    place = body.element(array, index)
    items = vector.items if isinstance(vector, v.Vector) else vector
    body.add(ir.StoreVector, *place, tuple(v.stored(x, array.decl.element) for x in items))


def _atomic(op: ir.AtomicOp, body: Body, array: Any, index: Any, *operands: Any) -> v.Scalar:
    name, place = body.name(), body.element(array, index)
    element = array.decl.element
    body.add(ir.Atomic, name, op, *place, tuple(v.stored(x, element) for x in operands))
    return v.Scalar(ir.Var(name), element)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **{getattr(fr, kind.name.lower()): partial(_id, kind) for kind in ir.IdKind},
    **{getattr(fr, f"atomic_{op.name.lower()}"): partial(_atomic, op) for op in ir.AtomicOp},
    **{getattr(fr, op.name.lower()): partial(_collective, op) for op in SIMD_REDUCTIONS},
    **{getattr(fr, name): handler for name, handler in functions.BY_NAME.items()},
    **functions.FROM_MATH,
    **tiles.HANDLERS,
    fr.shared: partial(_scratch, ir.MemoryKind.SHARED),
    fr.local: partial(_scratch, ir.MemoryKind.LOCAL),
    fr.barrier: lambda body: body.add(ir.Barrier),
    fr.prefetch: lambda body, array, index: body.add(ir.Prefetch, *body.element(array, index)),
    fr.simd_shuffle: _shuffle,
    fr.simd_prefix_sum: _prefix_sum,
    fr.load: _load,
    fr.store: _store,
    fr.bitcast: _bitcast,
    fr.random: _random,
    abs: lambda body, value: operators.apply(Op.ABS, value),
    min: partial(_extremum, Op.MIN),
    max: partial(_extremum, Op.MAX),
    len: _len,
    print: printing.translate_print,
    int: _int,
    float: partial(_cast, f32),
    bool: partial(_cast, bool_),
}
