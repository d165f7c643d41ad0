"""What an expression stands for during translation, and the rules of arithmetic.

A value is a `Scalar`, a `Vector`, an `Array`, a tuple of values, or any Python constant. A Python
number is a literal: it has no type until it meets one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule import ir
from ferrule._dtypes import (
    DType,
    bool_,
    f32,
    from_numpy,
    i32,
    integer_range,
    is_float,
    is_integer,
    is_signed,
    u64,
)
from ferrule.errors import ProgramError
from ferrule.ir import Op
from ferrule.ir._typing import COMPARISONS, FLOAT_FUNCTIONS, result_type


@dataclass(frozen=True)
class Scalar:
    expr: ir.Expr
    dtype: DType


@dataclass(frozen=True)
class Vector:
    items: tuple[Scalar, ...]


@dataclass(frozen=True)
class Array:
    decl: ir.BufferDecl
    rank: int


PYTHON_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FLOOR_DIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.POW: operator.pow,
    Op.MIN: min,
    Op.MAX: max,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.GT: operator.gt,
    Op.GE: operator.ge,
    Op.NEG: operator.neg,
    Op.NOT: operator.invert,
    Op.ABS: abs,
}
MAX_UNROLLED_POWER = 8
_ON_FLOATS = (Op.DIV, Op.POW, Op.FMA, Op.ISNAN, *FLOAT_FUNCTIONS)
_ON_BOOLS = (Op.AND, Op.OR, Op.XOR, Op.NOT)
_FOLDED = (Op.ADD, Op.SUB, Op.MUL, Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX, Op.AND, Op.NEG)


def from_python(value: Any) -> Any:
    """A global or closed-over value. NumPy scalars keep their type, except float64."""
    if isinstance(value, np.generic) and (dtype := from_numpy(value.dtype)):
        return Scalar(ir.Const(dtype, int.from_bytes(value.tobytes(), "little")), dtype)
    return tuple(map(from_python, value)) if type(value) in (tuple, list) else value


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return not isinstance(value, Scalar | Vector | Array)


def is_numeric(value: Any) -> bool:
    return isinstance(value, Scalar | Vector | int | float)


def describe(value: Any) -> str:
    match value:
        case Scalar(_, dtype):
            return f"a value of type {dtype}"
        case Vector(items):
            return f"a vector of {len(items)} {items[0].dtype}"
        case Array(decl):
            return f"the array {decl.name!r}"
        case np.ndarray():
            return "a NumPy array (pass it to the kernel as a tensor)"
    return f"a Python {type(value).__name__}"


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


def scalar(value: Any, dtype: DType | None = None) -> Scalar:
    """Gives a literal `dtype`, or else its own: bool_, i32 or f32."""
    if isinstance(value, Scalar):
        return value
    if not isinstance(value, int | float):
        raise ProgramError(f"a number is needed here, not {describe(value)}")
    if isinstance(value, float) and not (dtype and is_float(dtype)):
        dtype = f32
    dtype = dtype or (bool_ if isinstance(value, bool) else i32)
    return Scalar(ir.Const.of(value, dtype), dtype)


def cast(value: Any, dtype: DType) -> Scalar:
    typed = scalar(value, dtype)
    if typed.dtype is dtype:
        return typed
    number = known(typed)
    if isinstance(number, int) and is_integer(dtype):
        return Scalar(ir.Const(dtype, number % (1 << 8 * dtype.itemsize)), dtype)
    return Scalar(ir.Cast(dtype, typed.expr), dtype)


def widened(dtype: DType) -> DType:
    return dtype if dtype.itemsize >= 4 else f32 if is_float(dtype) else i32


def common_type(values: Sequence[Any]) -> DType:
    """The type in which arithmetic on these scalars and literals is done."""
    types = [v.dtype for v in values if isinstance(v, Scalar)]
    for value in values:
        if not isinstance(value, Scalar | int | float):
            raise ProgramError(f"a number is needed here, not {describe(value)}")
    if any(isinstance(v, float) for v in values) or any(map(is_float, types)):
        return f32
    # Narrow unsigned values fit every wider type, so they side with the other operand.
    wide = [widened(t) for t in types if t.itemsize >= 4 or is_signed(t)] or [i32]
    if len(set(map(is_signed, wide))) > 1:
        raise ProgramError(
            f"{' and '.join(map(str, types))} mix signed with unsigned; cast one, as in fr.i64(x)"
        )
    return max(wide, key=lambda dtype: dtype.itemsize)


def unified_type(values: Sequence[Any]) -> DType:
    """The type of something that may be any of these: theirs, if they agree."""
    types = {
        v.dtype if isinstance(v, Scalar) else bool_ if type(v) is bool else None for v in values
    }
    return (len(types) == 1 and types.pop()) or common_type(values)


def elementwise(function: Callable[..., Scalar], *values: Any) -> Scalar | Vector:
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


def apply(op: Op, *values: Any) -> Any:
    if op in PYTHON_OPERATORS and all(map(is_constant, values)):
        huge = op in (Op.POW, Op.SHL) and isinstance(values[1], int) and values[1] > 1024
        try:
            if not huge:
                return PYTHON_OPERATORS[op](*values)
        except (ZeroDivisionError, OverflowError, ValueError):
            pass  # the kernel's arithmetic has an answer for each
        except TypeError as error:
            raise ProgramError(str(error)) from None
    return elementwise(lambda *items: _apply(op, items), *values)


def _apply(op: Op, values: Sequence[Any]) -> Scalar:
    dtype = common_type(values)
    if op is Op.POW and (is_integer(dtype) or values[1] == 2):
        return _power(cast(values[0], dtype), constant_int(values[1], "an integer's exponent"))
    if op in _ON_FLOATS:
        dtype = f32
    elif op is Op.RANDOM:
        dtype = u64
    elif op in _ON_BOOLS and unified_type(values) is bool_:
        dtype = bool_
    operands = [cast(value, dtype) for value in values]
    result = result_type(op, [dtype] * len(operands))

    numbers = [known(operand) for operand in operands]
    if is_integer(dtype) and all(isinstance(number, int) for number in numbers):
        if op in COMPARISONS:
            return scalar(PYTHON_OPERATORS[op](*numbers))
        if op in _FOLDED and (numbers[-1] or op not in (Op.FLOOR_DIV, Op.MOD)):
            bits = PYTHON_OPERATORS[op](*numbers) % (1 << 8 * dtype.itemsize)
            return Scalar(ir.Const(dtype, bits), dtype)
    return Scalar(ir.Apply(op, tuple(operand.expr for operand in operands)), result)


def _power(base: Scalar, exponent: int) -> Scalar:
    if exponent not in range(MAX_UNROLLED_POWER + 1):
        raise ProgramError(f"a constant to the power {exponent} fits no type; use a float base")
    result = base if exponent else scalar(1, base.dtype)
    for _ in range(exponent - 1):
        result = _apply(Op.MUL, (result, base))
    return result


def truth(value: Any) -> Scalar | bool:
    value = known(value)
    if isinstance(value, Vector | Array | np.ndarray):
        raise ProgramError(f"{describe(value)} is neither true nor false; test one element")
    return cast(value, bool_) if isinstance(value, Scalar) else bool(value)


def negate(condition: Scalar | bool) -> Scalar | bool:
    return not condition if isinstance(condition, bool) else _apply(Op.NOT, (condition,))


def select(condition: Scalar, then: Any, otherwise: Any) -> Scalar | Vector:
    def one(*sides: Any) -> Scalar:
        dtype = unified_type(sides)
        operands = (condition.expr, *(cast(side, dtype).expr for side in sides))
        return Scalar(ir.Apply(Op.SELECT, operands), dtype)

    return elementwise(one, then, otherwise)


def fits(value: Any, dtype: DType) -> bool:
    """Whether a variable of `dtype` can take `value` without a cast."""
    if isinstance(value, Scalar):
        pair = (value, Scalar(value.expr, dtype))
        same_kind = is_float(dtype) or is_signed(dtype) == is_signed(value.dtype)
        if value.dtype is dtype or (dtype is not bool_ and value.dtype is bool_):
            return True
        return (same_kind or value.dtype.itemsize < 4) and common_type(pair) is dtype
    if is_integer(dtype) and isinstance(value, int):
        return value in integer_range(dtype)
    return isinstance(value, bool) or (is_float(dtype) and isinstance(value, int | float))
