"""Lowers an integer power, the one operator that needs a loop and can fault."""

from __future__ import annotations

from ferrule._dtypes import is_signed
from ferrule.ir import _descriptor as d
from ferrule.ir._arithmetic import Arithmetic, unsigned
from ferrule.ir._builder import Builder
from ferrule.ir._nodes import Const


def integer_power(
    builder: Builder, base: d.Operand, exponent: d.Operand, *, checked: bool
) -> d.Operand:
    """`base ** exponent`, by repeated squaring. The result wraps.

    With a negative exponent the true result is whole only for a base of 1 or -1. Any other base
    gives 0, and in a checked kernel a fault. An element of a tile never faults.
    """
    math, dtype = Arithmetic(builder.compute), base.dtype
    power: d.Operand = Const.of(1, dtype)
    if isinstance(exponent, Const) and exponent.value >= 0:
        for bit in f"{exponent.bits:b}":
            power = math("mul", power, power)
            power = math("mul", power, base) if bit == "1" else power
        return builder.snapshot(power)

    on_tiles = isinstance(base, d.Tile) or isinstance(exponent, d.Tile)
    if is_signed(dtype):
        # A power of 1 or -1 depends only on the exponent's low bit, so drop the sign for them.
        is_unit = math("or", math("eq", base, 1), math("eq", base, -1))
        exponent = math("select", is_unit, math("and", exponent, 1), exponent)
        if checked and not on_tiles:
            bits = 8 * dtype.itemsize
            site = d.Site("", builder.location, True, bits, 1, d.SiteKind.EXPONENT)
            # As an unsigned number, an exponent that is not negative is below the sign bit.
            sign_bit = Const(unsigned(dtype), 1 << bits - 1)
            builder.check(math.convert(exponent, unsigned(dtype)), sign_bit, site)
        is_fraction = math("lt", exponent, 0)
        power = math("select", is_fraction, 0, power)
        exponent = math("select", is_fraction, 0, exponent)

    if on_tiles:  # elementwise work has no loops
        for position in range(8 * dtype.itemsize):
            is_set = math("ne", math("and", math("shr", exponent, position), 1), 0)
            power = math("select", is_set, math("mul", power, base), power)
            base = math("mul", base, base)
        return power

    result, square, rest = variables = [builder.value(dtype, mutable=True) for _ in range(3)]
    for variable, start in zip(variables, (power, base, exponent), strict=True):
        builder.add(d.Declare(variable, start))
    with builder.block() as steps:
        builder.add(d.Branch(math("eq", rest, 0), (d.Jump("break"),), ()))
        is_odd = math("ne", math("and", rest, 1), 0)
        builder.add(d.Set(result, math("select", is_odd, math("mul", result, square), result)))
        builder.add(d.Set(square, math("mul", square, square)))
        builder.add(d.Set(rest, math("shr", rest, 1)))
    builder.add(d.Forever(tuple(steps), ends_on_fault=False))
    return result
