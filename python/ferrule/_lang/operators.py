"""What each operator makes of the values that it is given."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule import ir
from ferrule._dtypes import bool_, f32, i64, is_float, is_signed, u64
from ferrule._lang import values as v
from ferrule._lang.constants import PYTHON_OPERATORS, fold
from ferrule.errors import ProgramError
from ferrule.ir import Op
from ferrule.ir._typing import COMPARISONS, FLOAT_FUNCTIONS, result_type

_MAX_MULTIPLIED_POWER = 8
_MAX_LITERAL_BITS = 1 << 13
_MAX_FLOAT_TABLE = 32  # each thread fills its own copy of every table
_ON_FLOATS = (Op.DIV, Op.FMA, Op.ISNAN, *FLOAT_FUNCTIONS)
_ON_BOOLS = (Op.AND, Op.OR, Op.XOR, Op.NOT, Op.MIN, Op.MAX)
_FOR_BOOLS = {Op.MIN: Op.AND, Op.MAX: Op.OR}
# The low bits of their results depend only on the low bits of their operands.
_MODULAR = (Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR)
_NO_ANSWER = object()


def apply(op: Op, *values: Any) -> Any:
    if op in PYTHON_OPERATORS:
        if all(map(v.is_constant, values)):
            result = _in_python(op, values)
        else:
            result = _on_each_choice(op, values)
        if result is not _NO_ANSWER:
            return result
    return v.elementwise(lambda *items: _typed(op, items), *values)


def _in_python(op: Op, values: Sequence[Any]) -> Any:
    """Where Python gives no real number, the kernel's arithmetic has an answer."""
    is_elastic = any(isinstance(value, v.Elastic) for value in values)
    if op in (Op.POW, Op.SHL) and all(isinstance(value, int) for value in values):
        base, count = values
        growth = (abs(base).bit_length() - 1) * count if op is Op.POW else bool(base) * count
        if count > 0 and growth > _MAX_LITERAL_BITS:
            if is_elastic:
                return _NO_ANSWER
            raise ProgramError(f"a constant of over {growth} bits fits no type; use a float")
    try:
        result = PYTHON_OPERATORS[op](*values)
    except (ZeroDivisionError, OverflowError, ValueError):
        return _NO_ANSWER
    except TypeError as error:
        raise ProgramError(str(error).replace(v.Elastic.__name__, "int")) from None
    if isinstance(result, complex) and all(map(v.is_numeric, values)):
        return _NO_ANSWER
    return v.elastic(result) if is_elastic else v.from_python(result)


def _on_each_choice(op: Op, values: Sequence[Any]) -> Any:
    """`1 << TABLE[j]` is one of several literals, as `TABLE[j]` is."""
    if not all(isinstance(x, int | float) or getattr(x, "choice", None) for x in values):
        return _NO_ANSWER
    like, *others = (value for value in values if isinstance(value, v.Scalar))
    count = len(v.literals(like))
    assert like.choice
    if any(x.choice and x.choice[:2] != like.choice[:2] for x in others):
        return _NO_ANSWER
    columns = [v.literals(x) if isinstance(x, v.Scalar) else (x,) * count for x in values]
    if any(len(column) != count for column in columns):
        return _NO_ANSWER
    results = [_in_python(op, row) for row in zip(*columns, strict=True)]
    try:
        result = v.chosen(like, results)
    except ProgramError:  # one of the results is not a number that a type holds
        return _NO_ANSWER
    if not v.is_looked_up(like):
        return result
    if is_float(result.dtype):
        return result if count <= _MAX_FLOAT_TABLE else _NO_ANSWER
    return _without_a_table(op, values, result) or result


def _without_a_table(op: Op, values: Sequence[Any], result: v.Scalar) -> v.Scalar | None:
    """`result` by run-time arithmetic, which is Python's in a type that holds every number."""
    numbers = [number for value in values for number in v.literals(value)]
    if op is Op.POW or not all(isinstance(n, int) and not isinstance(n, bool) for n in numbers):
        return None
    try:
        dtype = v.unified_type([*numbers, *v.literals(result)])
    except ProgramError:
        return None
    computed = _typed(op, [v.cast(value, dtype) for value in values])
    return replace(result, expr=v.cast(computed, result.dtype).expr)


def _typed(op: Op, values: Sequence[Any]) -> v.Scalar:
    if op in (Op.EQ, Op.NE) and any(map(v.may_be_none, values)):
        return _equality_with_none(op, values)
    if any(map(is_from_u64, values)) and (unsigned := _on_int_of_u64(op, values)):
        return unsigned
    dtype = v.common_type([*values, *_extremes(op, values)])
    if op in _ON_FLOATS:
        dtype = f32
    elif op is Op.RANDOM:
        dtype = u64
    elif op in _ON_BOOLS and all(map(_is_bool, values)):
        dtype, op = bool_, _FOR_BOOLS.get(op, op)
    if op not in _MODULAR:
        v.require_fit(values, dtype)
    operands = [v.cast(value, dtype) for value in values]
    if op is Op.POW and (product := _as_product(*operands)):
        return product
    result = result_type(op, [dtype] * len(operands))
    expression = fold(op, [operand.expr for operand in operands])
    return v.Scalar(expression, result)


def is_from_u64(value: Any) -> bool:
    """Whether `value` is the i64 that `int()` made of a u64."""
    return isinstance(value, v.Scalar) and value.from_u64


def _on_int_of_u64(op: Op, values: Sequence[Any]) -> v.Scalar | None:
    """Computes `op` in u64, so that `int()` of 2^63 or more stays positive.

    None where the operation is left to i64 or float arithmetic.
    """
    plain = [v.cast(x, u64) if is_from_u64(x) else x for x in values]
    partner = next((v.elastic(x) for x in values if not is_from_u64(x)), 0)
    if op in (Op.SUB, Op.NEG, Op.NOT, *_ON_FLOATS) or is_float(v.scalar(partner).dtype):
        return None
    signed = next(filter(_has_sign, plain), None)
    if signed is not None:
        shifts = op in (Op.SHL, Op.SHR) and is_from_u64(values[0])
        if not shifts and op not in (Op.MOD, Op.FLOOR_DIV, *COMPARISONS):
            return None
        plain = [v.cast(v.elastic(x), u64) for x in plain]
    result = _typed(op, plain)
    result = v.int_of_u64(result) if result.dtype is u64 else result
    if signed is None or op in (Op.SHL, Op.SHR):
        return result
    # A negative partner needs the signed operation. It compares with any u64 as it does with 0.
    others = [
        x if not is_from_u64(x) else v.cast(0 if op in COMPARISONS else x, i64) for x in values
    ]
    return _selected(_typed(Op.LT, (v.elastic(signed), 0)), _typed(op, others), result)


def _is_bool(value: Any) -> bool:
    return value.dtype is bool_ if isinstance(value, v.Scalar) else isinstance(value, bool)


def _has_sign(value: Any) -> bool:
    if numbers := v.literals(value):
        return any(number < 0 for number in numbers)
    return isinstance(value, v.Scalar) and is_signed(value.dtype)


def _extremes(op: Op, values: Sequence[Any]) -> list[Any]:
    """The results that bound `A[i] * B[j]` and its like, which as literals must not wrap."""
    choices = list(map(v.literals, values))
    if op not in (Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.POW) or not all(choices):
        return []
    corners = itertools.product(*((v.elastic(min(x)), v.elastic(max(x))) for x in choices))
    results = (_in_python(op, corner) for corner in corners)
    return [result for result in results if isinstance(result, int) and result.bit_length() < 64]


def _as_product(base: v.Scalar, exponent: v.Scalar) -> v.Scalar | None:
    count = v.known(exponent)
    if is_float(base.dtype):
        square = _typed(Op.MUL, (base, base))
        if not isinstance(count, v.Scalar):
            return square if count == 2 else None
        # A square is rounded the same whether or not its exponent is a constant.
        power = v.Scalar(ir.Apply(Op.POW, (base.expr, exponent.expr)), f32)
        return _selected(_typed(Op.EQ, (exponent, 2)), square, power)
    if isinstance(count, v.Scalar) or not 0 <= count <= _MAX_MULTIPLIED_POWER:
        return None
    result = base if count else v.scalar(1, base.dtype)
    for _ in range(count - 1):
        result = _typed(Op.MUL, (result, base))
    return result


def _equality_with_none(op: Op, values: Sequence[Any]) -> v.Scalar:
    alike = _typed(op, [v.Scalar(v.presence(value), bool_) for value in values])
    if any(value is None for value in values):
        return alike
    numbers = [replace(x, present=None) if v.may_be_none(x) else x for x in values]
    return _typed(Op.AND if op is Op.EQ else Op.OR, (alike, _typed(op, numbers)))


def identical(a: Any, b: Any) -> v.Scalar | bool:
    """`a is b`."""
    if v.is_constant(a) and v.is_constant(b):
        are_ints = all(type(x) in (int, v.Elastic) for x in (a, b))
        a, b = (x.origin if isinstance(x, v.Listed) else x for x in (a, b))
        return bool(a == b) if are_ints else a is b
    value, constant = (b, a) if v.is_constant(a) else (a, b)
    if constant is None:
        return negate(v.Scalar(v.presence(value), bool_)) if v.may_be_none(value) else False
    if isinstance(constant, bool):
        return _is_bool(value) and _typed(Op.EQ, (value, constant))
    if v.is_constant(constant) and not (isinstance(value, v.Scalar) and v.is_numeric(constant)):
        return False
    raise ProgramError(
        "`is` compares a run-time value only with None, True or False; use == for numbers"
    )


def truth(value: Any) -> v.Scalar | bool:
    value = v.known(value)
    if isinstance(value, v.Vector | v.Array | np.ndarray):
        raise ProgramError(f"{v.describe(value)} is neither true nor false; test one element")
    return v.cast(value, bool_) if isinstance(value, v.Scalar) else bool(value)


def negate(condition: v.Scalar | bool) -> v.Scalar | bool:
    return not condition if isinstance(condition, bool) else _typed(Op.NOT, (condition,))


def select(condition: v.Scalar, then: Any, otherwise: Any) -> Any:
    """`then if condition else otherwise`, for a condition that is held."""
    if isinstance(then, int | float) and isinstance(otherwise, int | float):
        like = replace(condition, choice=v.Choice(condition.expr, None, ()))
        return v.chosen(like, (then, otherwise))
    return v.elementwise(lambda *sides: _selected(condition, *sides), then, otherwise)


def _selected(condition: v.Scalar, *sides: Any) -> v.Scalar:
    dtype, present = v.unified_type(sides), None
    if any(map(v.may_be_none, sides)):
        present = ir.Apply(Op.SELECT, (condition.expr, *map(v.presence, sides)))
    operands = (condition.expr, *(v.cast(side, dtype).expr for side in sides))
    return v.Scalar(ir.Apply(Op.SELECT, operands), dtype, present=present)
