"""The type rules of `ir.Op`: which operand types each operator takes, and its result's type."""

from collections.abc import Sequence

from ferrule._dtypes import DType, bool_, f32, i32, i64, u32, u64
from ferrule.errors import ProgramError
from ferrule.ir._nodes import Op

INTEGERS = (i32, u32, i64, u64)
NUMBERS = (f32, *INTEGERS)
COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE)
# The functions from one f32 to an f32. Listing an operator here gives it its type rule, and makes
# the front end translate the intrinsic of the same name (`Op.EXP` for `fr.exp`) to it.
FLOAT_FUNCTIONS = (
    *(Op.EXP, Op.EXP2, Op.LOG, Op.LOG2, Op.SQRT, Op.RSQRT),
    *(Op.TANH, Op.SIN, Op.COS, Op.ERF, Op.FLOOR, Op.RINT),
)
SIMD_REDUCTIONS = (Op.SIMD_SUM, Op.SIMD_MAX, Op.SIMD_MIN)

# Operators whose operands all have one type: the number of operands, and the types allowed.
_RULES: dict[Op, tuple[int, tuple[DType, ...]]] = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.FLOOR_DIV, Op.MOD, Op.MIN, Op.MAX), (2, NUMBERS)),
    Op.DIV: (2, (f32,)),
    Op.POW: (2, NUMBERS),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), (2, (bool_, *INTEGERS))),
    **dict.fromkeys((Op.SHL, Op.SHR), (2, INTEGERS)),
    **dict.fromkeys(COMPARISONS, (2, NUMBERS)),
    **dict.fromkeys((Op.NEG, Op.ABS, *SIMD_REDUCTIONS), (1, NUMBERS)),
    **dict.fromkeys((Op.ISNAN, *FLOAT_FUNCTIONS), (1, (f32,))),
    Op.NOT: (1, (bool_, *INTEGERS)),
    Op.FMA: (3, (f32,)),
    Op.RANDOM: (2, (u64,)),
}


def result_type(op: Op, types: Sequence[DType]) -> DType:
    """Raises `ProgramError` if `op` does not take operands of these types."""
    if op is Op.SELECT:
        if len(types) == 3 and types[0] is bool_ and types[1] is types[2]:
            return types[1]
        wanted = "a bool_ and two operands of one type"
    elif op is Op.SIMD_SHUFFLE:
        if len(types) == 2 and types[0] in NUMBERS and types[1] is i32:
            return types[0]
        wanted = "a number and an i32 lane"
    else:
        count, allowed = _RULES[op]
        if len(types) == count and types[0] in allowed and len(set(types)) == 1:
            if op in COMPARISONS or op is Op.ISNAN:
                return bool_
            return f32 if op is Op.RANDOM else types[0]
        wanted = f"{count} of one type among {', '.join(map(str, allowed))}"
    got = ", ".join(map(str, types)) or "nothing"
    raise ProgramError(f"{op.name.lower()} takes {wanted}, but got {got}; add a cast")
