"""Expands the IR's operators and casts into the descriptor's primitives.

The backends' languages disagree on division by zero, wide shifts, out-of-range conversions and NaN.
Those cases are written out here, once, so that every backend gets the same result.

A value of a type under 32 bits is carried in 32: an integer is sign- or zero-extended, and an f16
or bf16 is its bit pattern in a u32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ferrule._dtypes import (
    DType,
    bf16,
    bool_,
    f16,
    f32,
    i32,
    integer_range,
    integer_type,
    is_float,
    is_integer,
    is_signed,
    u32,
    u64,
)
from ferrule.ir._descriptor import COMPARISONS, Operand
from ferrule.ir._nodes import Const, Op


class Typed(NamedTuple):
    """A lowered expression."""

    operand: Operand
    dtype: DType  # its type in the IR; the operand's own type is `carrier(dtype)`


def carrier(dtype: DType) -> DType:
    """The type of the descriptor's values that carry a `dtype`."""
    if dtype is bool_ or dtype.itemsize >= 4:
        return dtype
    return i32 if is_signed(dtype) else u32


def unsigned(dtype: DType) -> DType:
    return integer_type(dtype.itemsize, signed=False)


def wrapped(value: int, dtype: DType) -> Const:
    return Const(dtype, value % (1 << 8 * dtype.itemsize))


class Arithmetic:
    """Builds primitives through `compute`, which adds one step and returns its result."""

    def __init__(self, compute: Callable[[str, DType, tuple[Operand, ...]], Operand]) -> None:
        self._compute = compute

    def __call__(self, op: str, *operands: Operand | float) -> Operand:
        """One primitive, simplified if it is trivial. A Python number takes the others' type."""
        alike = operands[1:] if op == "select" else operands
        dtype = next(x.dtype for x in alike if not isinstance(x, int | float))
        typed = tuple(Const.of(x, dtype) if isinstance(x, int | float) else x for x in operands)
        if is_integer(dtype) and op in ("add", "sub", "mul"):
            a, b = typed
            if isinstance(a, Const) and isinstance(b, Const):
                exact = {"add": a.bits + b.bits, "sub": a.bits - b.bits, "mul": a.bits * b.bits}
                return wrapped(exact[op], dtype)
            if op == "mul" and Const(dtype, 0) in typed:
                return Const(dtype, 0)
            neutral = Const(dtype, int(op == "mul"))
            if b == neutral or (a == neutral and op != "sub"):
                return a if b == neutral else b
        if op == "select" and dtype is bool_:  # the front end's `and`, `or` and `a < b < c`
            condition, then, otherwise = typed
            if otherwise in (condition, Const(bool_, 0)):
                return self("and", condition, then)
            if then in (condition, Const(bool_, 1)):
                return self("or", condition, otherwise)
        return self._compute(op, bool_ if op in COMPARISONS else dtype, typed)

    def convert(self, x: Operand, dtype: DType) -> Operand:
        """C's conversion between carrier types. A float must be in the integer's range."""
        if x.dtype is dtype:
            return x
        if isinstance(x, Const) and is_integer(x.dtype) and is_integer(dtype):
            return wrapped(int(x.value), dtype)
        return self._compute("convert", dtype, (x,))

    def bitcast(self, x: Operand, source: DType, target: DType) -> Operand:
        if source is target:
            return x
        if f32 in (source, target):
            return self._compute("bitcast", target, (x,))
        return self._truncate(x, target)

    def apply(self, op: Op, operands: Sequence[Operand]) -> Operand:
        """An `ir.Apply`. An operator with no case here is the primitive of the same name."""
        a, b = operands[0], operands[-1]
        match op:
            case Op.FLOOR_DIV | Op.MOD:
                divide = self._float_divmod if a.dtype is f32 else self._integer_divmod
                return divide(a, b, op is Op.MOD)
            case Op.SHL | Op.SHR:
                return self._shift(op.name.lower(), a, b)
            case Op.MIN | Op.MAX:
                take_b = self("lt" if op is Op.MIN else "gt", b, a)
                if a.dtype is f32:  # NaN wins, as in numpy.minimum
                    take_b = self("or", take_b, self("ne", b, b))
                return self("select", take_b, b, a)
            case Op.ABS if a.dtype is not f32:
                return self("select", self("lt", a, 0), self("neg", a), a)
            case Op.RSQRT:
                return self("div", 1.0, self("sqrt", a))
            case Op.ISNAN:
                magnitude = self("and", self.bitcast(a, f32, u32), 0x7FFF_FFFF)
                return self("gt", magnitude, 0x7F80_0000)
            case Op.RANDOM:
                return self._random(a, b)
            case Op.SIMD_SHUFFLE:
                return self._compute("simd_shuffle", a.dtype, (a, self("and", b, 31)))
        return self(op.name.lower(), *operands)

    def cast(self, x: Operand, source: DType, target: DType) -> Operand:
        """An `ir.Cast` between any two of the IR's types."""
        if source is target:
            return x
        if source is bool_:
            x, source = self("select", x, Const.of(1, i32), 0), i32
        elif source is f16:
            x, source = self._compute("half_to_float", f32, (x,)), f32
        elif source is bf16:
            x, source = self.bitcast(self("shl", x, 16), u32, f32), f32
        if target is bool_:
            return self("ne", x, 0)
        if not is_float(target):
            return self._saturate(x, target) if source is f32 else self._truncate(x, target)
        x = self.convert(x, f32)
        if target is f32:
            return x
        return self._compute("float_to_half" if target is f16 else "float_to_bfloat", u32, (x,))

    def trip_count(self, start: Operand, stop: Operand, step: Operand) -> Operand:
        """`len(range(start, stop, step))`, as an unsigned number; 0 if the step is 0.

        A loop that compared its variable with `stop` could wrap past it and run for ever.
        """
        count = unsigned(start.dtype)
        if isinstance(start, Const) and isinstance(stop, Const) and isinstance(step, Const):
            distance, stride = int(stop.value - start.value), int(step.value)
            return Const(count, max(-(-distance // stride), 0) if stride else 0)

        def trips(low: Operand, high: Operand, stride: Operand) -> Operand:
            n = self.convert(self("sub", high, low), count)
            if stride != Const(count, 1):
                n = self("add", self._integer_divmod(self("sub", n, 1), stride, False), 1)
            return self("select", self("lt", low, high), n, 0)

        if isinstance(step, Const):
            ends = (start, stop) if step.value > 0 else (stop, start)
            return (
                trips(*ends, Const(count, abs(int(step.value)))) if step.bits else Const(count, 0)
            )
        up = trips(start, stop, self.convert(step, count))
        down = trips(stop, start, self.convert(self("neg", step), count))
        down = self("select", self("lt", step, 0), down, 0)
        return self("select", self("gt", step, 0), up, down)

    def _truncate(self, x: Operand, target: DType) -> Operand:
        """Wraps an integer to `target`, and extends the result to fill its carrier."""
        x, spare = self.convert(x, carrier(target)), 32 - 8 * target.itemsize
        return self("shr", self("shl", x, spare), spare) if spare > 0 else x

    def _saturate(self, x: Operand, target: DType) -> Operand:
        """Converts an f32 to an integer type, clamped to that type's range."""
        limits, wide = integer_range(target), carrier(target)
        low, high = self("le", x, float(limits.start)), self("ge", x, float(limits.stop))
        inside = self("and", self("gt", x, float(limits.start)), self("lt", x, float(limits.stop)))
        exact = self.convert(self("select", inside, x, 0.0), wide)  # NaN gives 0
        return self("select", high, limits.stop - 1, self("select", low, limits.start, exact))

    def _shift(self, op: str, a: Operand, count: Operand) -> Operand:
        """A count that is negative, or is the width or more, shifts every bit out."""
        width = 8 * a.dtype.itemsize
        if isinstance(count, Const) and count.bits < width:
            return self(op, a, count)
        fits = self("lt", self.convert(count, unsigned(a.dtype)), width)
        shifted = self(op, a, self("select", fits, count, width - 1))
        return shifted if op == "shr" and is_signed(a.dtype) else self("select", fits, shifted, 0)

    def _integer_divmod(self, a: Operand, b: Operand, modulo: bool) -> Operand:
        """Python's `a % b` or `a // b`, which round down, from C's, which round towards zero."""
        if isinstance(b, Const) and b.value > 0 and b.bits & (b.bits - 1) == 0:
            return self("and", a, b.bits - 1) if modulo else self("shr", a, b.bits.bit_length() - 1)
        if isinstance(b, Const) and b.value > 0:
            quotient, remainder = self("div", a, b), self("rem", a, b)
        else:
            # x // 0 and x % 0 give 0, and MIN // -1 gives MIN; hardware would trap on each.
            by_zero = unsafe = self("eq", b, 0)
            if is_signed(a.dtype):
                unsafe = self("or", by_zero, self("eq", b, -1))
            divisor = self("select", unsafe, 1, b)
            remainder = self("rem", a, divisor)
            quotient = self("select", unsafe, self("mul", a, b), self("div", a, divisor))
        if not is_signed(a.dtype):
            return remainder if modulo else quotient
        rounded_up = self("and", self("ne", remainder, 0), self("lt", self("xor", remainder, b), 0))
        if modulo:
            return self("select", rounded_up, self("add", remainder, b), remainder)
        return self("select", rounded_up, self("sub", quotient, 1), quotient)

    def _float_divmod(self, a: Operand, b: Operand, modulo: bool) -> Operand:
        """`a % b` or `a // b` on f32, with NumPy's rounding and signs of zero."""

        def zero_signed_like(x: Operand) -> Operand:
            return self.bitcast(self("and", self.bitcast(x, f32, u32), 1 << 31), u32, f32)

        remainder = self("fmod", a, b)
        inexact = self("ne", remainder, 0.0)
        rounded_up = self(
            "and", inexact, self("xor", self("lt", b, 0.0), self("lt", remainder, 0.0))
        )
        if modulo:
            remainder = self("select", rounded_up, self("add", remainder, b), remainder)
            return self("select", inexact, remainder, zero_signed_like(b))
        ratio, near = self("div", a, b), self("div", self("sub", a, remainder), b)
        near = self("select", rounded_up, self("sub", near, 1.0), near)
        below = self("floor", near)
        whole = self(
            "select", self("gt", self("sub", near, below), 0.5), self("add", below, 1.0), below
        )
        whole = self("select", self("eq", near, 0.0), zero_signed_like(ratio), whole)
        return self("select", self("eq", b, 0.0), ratio, whole)

    def _random(self, seed: Operand, counter: Operand) -> Operand:
        """Number `counter` of the SplitMix64 sequence whose state starts as the scrambled seed."""

        def scramble(z: Operand) -> Operand:
            z = self("mul", self("xor", z, self("shr", z, 30)), 0xBF58_476D_1CE4_E5B9)
            z = self("mul", self("xor", z, self("shr", z, 27)), 0x94D0_49BB_1331_11EB)
            return self("xor", z, self("shr", z, 31))

        stride = self("mul", self("add", counter, 1), Const(u64, 0x9E37_79B9_7F4A_7C15))
        top_bits = self("shr", scramble(self("add", scramble(seed), stride)), 40)
        return self("mul", self.convert(self.convert(top_bits, i32), f32), 2.0**-24)
