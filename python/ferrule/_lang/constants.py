"""Constant folding.

`PYTHON_OPERATORS` computes on literals, exactly as Python does. `fold` and `fold_cast` compute on
typed integer constants, and wrap as the kernel would. Operations on typed floats are not folded.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import ir
from ferrule._dtypes import DType, bool_, is_float
from ferrule.ir import Op
from ferrule.ir._typing import COMPARISONS

TRUE, FALSE = ir.Const(bool_, 1), ir.Const(bool_, 0)

# Unlike Python's, and as at run time, MIN and MAX propagate NaN, and NOT on a bool is logical.
PYTHON_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FLOOR_DIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.POW: operator.pow,
    Op.MIN: lambda a, b: b if b != b else min(a, b),
    Op.MAX: lambda a, b: b if b != b else max(a, b),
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
    Op.NOT: lambda a: not a if isinstance(a, bool) else ~a,
    Op.ABS: abs,
}


def wrapped(number: int, dtype: DType) -> ir.Const:
    return ir.Const(dtype, number % (1 << 8 * dtype.itemsize))


def is_integral(expression: object) -> bool:
    """Whether `expression` is an integer or bool constant, and so can be folded."""
    return isinstance(expression, ir.Const) and not is_float(expression.dtype)


def fold(op: Op, operands: Sequence[Any]) -> ir.Expr:
    """`ir.Apply(op, operands)`, or the constant that it gives at run time."""
    if op is Op.SELECT and isinstance(operands[0], ir.Const):
        chosen: ir.Expr = operands[1 if operands[0].bits else 2]
        return chosen
    if op not in PYTHON_OPERATORS or not all(map(is_integral, operands)):
        return ir.Apply(op, tuple(operands))
    dtype = operands[0].dtype
    numbers = [bool(x.bits) if dtype is bool_ else x.value for x in operands]
    width, last = 8 * dtype.itemsize, numbers[-1]
    if op is Op.POW:  # a negative exponent must fault at run time
        if last < 0:
            return ir.Apply(op, tuple(operands))
        return wrapped(pow(numbers[0], last, 1 << width), dtype)
    if op in (Op.FLOOR_DIV, Op.MOD) and not last:
        return ir.Const(dtype, 0)
    if op in (Op.SHL, Op.SHR) and not 0 <= last < width:
        numbers[-1] = width
    return wrapped(PYTHON_OPERATORS[op](*numbers), bool_ if op in COMPARISONS else dtype)


def fold_cast(dtype: DType, value: Any) -> ir.Expr:
    """`ir.Cast(dtype, value)`, or the constant that it gives at run time."""
    if is_float(dtype) or not is_integral(value):
        return ir.Cast(dtype, value)
    return wrapped(bool(value.bits) if dtype is bool_ else value.value, dtype)
