"""Applies an operator to values: chooses the type, converts the operands and builds the IR.

`apply` tries three ways in turn. Constants are computed in Python. A `Choice` of literals is
computed in Python for each item. Anything else becomes typed IR, for each element of a vector.
"""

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

_MAX_MULTIPLIED_POWER = 8  # an integer power up to this is written as multiplications
_MAX_LITERAL_BITS = 1 << 13  # so that `9 ** 9 ** 9` cannot hang the translation
_MAX_FLOAT_TABLE = 32  # the longest `Choice` of floats to compute: each thread stores every item
_ON_FLOATS = (Op.DIV, Op.FMA, Op.ISNAN, *FLOAT_FUNCTIONS)  # their operands are converted to f32
_ON_BOOLS = (Op.AND, Op.OR, Op.XOR, Op.NOT, Op.MIN, Op.MAX)  # on bools alone, they give a bool
_FOR_BOOLS = {Op.MIN: Op.AND, Op.MAX: Op.OR}
# A literal operand of these may wrap: the result's low bits depend only on the operands' low bits.
_MODULAR = (Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR)
_NEEDS_RUN_TIME = object()  # returned in place of a result that Python cannot compute


def apply(op: Op, *values: Any) -> Any:
    if op in PYTHON_OPERATORS:
        if all(map(v.is_constant, values)):
            result = _in_python(op, values)
        else:
            result = _on_each_choice(op, values)
        if result is not _NEEDS_RUN_TIME:
            return result
    return v.elementwise(lambda *items: _typed(op, items), *values)


def _in_python(op: Op, values: Sequence[Any]) -> Any:
    """`op` on constants. Cases such as `1 // 0` are left to the kernel, which defines them."""
    is_elastic = any(isinstance(value, v.Elastic) for value in values)
    if op in (Op.POW, Op.SHL) and all(isinstance(value, int) for value in values):
        base, count = values
        growth = (abs(base).bit_length() - 1) * count if op is Op.POW else bool(base) * count
        if count > 0 and growth > _MAX_LITERAL_BITS:
            if is_elastic:
                return _NEEDS_RUN_TIME
            raise ProgramError(f"a constant of over {growth} bits fits no type; use a float")
    try:
        result = PYTHON_OPERATORS[op](*values)
    except (ZeroDivisionError, OverflowError, ValueError):
        return _NEEDS_RUN_TIME
    except TypeError as error:
        raise ProgramError(str(error).replace(v.Elastic.__name__, "int")) from None
    if isinstance(result, complex) and all(map(v.is_numeric, values)):
        return _NEEDS_RUN_TIME
    return v.elastic(result) if is_elastic else v.from_python(result)


def _on_each_choice(op: Op, values: Sequence[Any]) -> Any:
    """Applies `op` to each item of a `Choice`, so that `1 << TABLE[j]` is again a `Choice`.

    Every operand must be a literal or a `Choice`, and the choices must have the same selector.
    """
    if not all(isinstance(x, int | float) or getattr(x, "choice", None) for x in values):
        return _NEEDS_RUN_TIME
    like, *others = (value for value in values if isinstance(value, v.Scalar))
    count = len(v.literals(like))
    assert like.choice
    if any(x.choice and x.choice[:2] != like.choice[:2] for x in others):
        return _NEEDS_RUN_TIME
    columns = [v.literals(x) if isinstance(x, v.Scalar) else (x,) * count for x in values]
    if any(len(column) != count for column in columns):
        return _NEEDS_RUN_TIME
    results = [_in_python(op, row) for row in zip(*columns, strict=True)]
    try:
        result = v.chosen(like, results)
    except ProgramError:  # one of the results is not a number that a type holds
        return _NEEDS_RUN_TIME
    if not v.is_looked_up(like):
        return result
    if is_float(result.dtype):
        return result if count <= _MAX_FLOAT_TABLE else _NEEDS_RUN_TIME
    return _without_a_table(op, values, result) or result


def _without_a_table(op: Op, values: Sequence[Any], result: v.Scalar) -> v.Scalar | None:
    """Computes the `Choice` in `result` from its operands at run time, to save a second table.

    That is exact if one integer type holds every operand and every result. Returns None if no
    such type exists.
    """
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
    """`op` as IR, with the operands converted to their common type."""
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
    """`op` where an operand is `int(x)` of a u64 `x`. None to use i64 or float arithmetic instead.

    Such an operand has the type i64, but Python's `int(x)` is positive even from 2**63 up. So the
    operation is done in u64 where that gives Python's answer.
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
    # If the signed operand is negative at run time, use the i64 operation instead. A comparison
    # then uses 0 in place of `int(x)`, since a negative number is below every u64.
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
    """The extreme results of an operation on choices of literals, such as `A[i] * B[j]`.

    The caller picks a type that holds them too, since arithmetic on literals must not wrap.
    """
    choices = list(map(v.literals, values))
    if op not in (Op.ADD, Op.SUB, Op.MUL, Op.SHL, Op.POW) or not all(choices):
        return []
    corners = itertools.product(*((v.elastic(min(x)), v.elastic(max(x))) for x in choices))
    results = (_in_python(op, corner) for corner in corners)
    return [result for result in results if isinstance(result, int) and result.bit_length() < 64]


def _as_product(base: v.Scalar, exponent: v.Scalar) -> v.Scalar | None:
    """A float's square or an integer's small power as multiplications; None to use `POW`."""
    count = v.known(exponent)
    if is_float(base.dtype):
        square = _typed(Op.MUL, (base, base))
        if not isinstance(count, v.Scalar):
            return square if count == 2 else None
        # `POW` is less accurate than `x * x`. A run-time exponent of 2 must match a constant 2.
        power = v.Scalar(ir.Apply(Op.POW, (base.expr, exponent.expr)), f32)
        return _selected(_typed(Op.EQ, (exponent, 2)), square, power)
    if isinstance(count, v.Scalar) or not 0 <= count <= _MAX_MULTIPLIED_POWER:
        return None
    result = base if count else v.scalar(1, base.dtype)
    for _ in range(count - 1):
        result = _typed(Op.MUL, (result, base))
    return result


def _equality_with_none(op: Op, values: Sequence[Any]) -> v.Scalar:
    """`==` or `!=` where an operand may be None, which equals only None."""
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
    if isinstance(value, v.Tile):
        raise ProgramError(
            f"{v.describe(value)} is neither true nor false; to choose for each element, write "
            "`a if condition else b`"
        )
    if isinstance(value, v.Vector | v.Array | np.ndarray):
        raise ProgramError(f"{v.describe(value)} is neither true nor false; test one element")
    return v.cast(value, bool_) if isinstance(value, v.Scalar) else bool(value)


def truths(value: Any) -> Any:
    """As `truth`, but a tile gives a tile of bool_."""
    if isinstance(value, v.Tile):
        return v.Tile(v.cast(value.element, bool_), value.shape)
    return truth(value)


def negate(condition: Any) -> Any:
    return not condition if isinstance(condition, bool) else apply(Op.NOT, condition)


def select(condition: v.Scalar | v.Tile, then: Any, otherwise: Any) -> Any:
    """`then if condition else otherwise`. Materialise the condition first: it may be reused."""
    if isinstance(then, str | v.Text) or isinstance(otherwise, str | v.Text):
        raise ProgramError("text cannot be chosen at run time; use an `if`, and print on each side")
    if isinstance(condition, v.Tile):
        return v.elementwise(_selected, condition, then, otherwise)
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
