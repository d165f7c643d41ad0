"""Expressions and statements. Enum values are wire tags: never renumber one.

Expressions have no side effects. Operands are never converted implicitly; only `Assign` and the
stores convert, as `Cast` does. A name is visible from its `Let` to the end of that block.
"""

from __future__ import annotations

from dataclasses import field
from enum import Enum
from typing import TypeAlias

import numpy as np

from ferrule._dtypes import DType, bool_, integer_range, is_float, is_integer, is_signed
from ferrule.errors import ProgramError
from ferrule.ir._frozen import frozen

_WIDEST_LITERAL = 128  # bits; f32 ends there


@frozen
class Location:
    """Where a statement came from. It appears in messages and in no identity."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}\n    {self.text}'


def error_at(location: Location | None, message: str) -> ProgramError:
    return ProgramError(f"{message}\n  {location}" if location else message)


class Op(Enum):
    """Integers wrap, and `//`, `%` and the shifts give what NumPy gives."""

    ADD = 0
    SUB = 1
    MUL = 2
    DIV = 3
    FLOOR_DIV = 4
    MOD = 5
    POW = 6  # on integers, a negative exponent is a fault unless the base is 1 or -1
    MIN = 7
    MAX = 8
    AND = 9
    OR = 10
    XOR = 11
    SHL = 12
    SHR = 13
    EQ = 14
    NE = 15
    LT = 16
    LE = 17
    GT = 18
    GE = 19
    NEG = 20
    NOT = 21  # logical on bool_, bitwise on integers
    ABS = 22
    EXP = 23
    LOG = 24
    SQRT = 25
    RSQRT = 26
    TANH = 27
    SIN = 28
    COS = 29
    ERF = 30
    FLOOR = 31
    ISNAN = 32
    FMA = 33
    SELECT = 34  # (condition, if true, if false); both sides are evaluated
    RANDOM = 35  # (u64 seed, u64 counter) to f32 in [0, 1)
    SIMD_SUM = 36
    SIMD_MAX = 37
    SIMD_MIN = 38
    SIMD_SHUFFLE = 39  # (value, i32 lane modulo 32)


class IdKind(Enum):
    GLOBAL_ID = 0
    LOCAL_ID = 1
    GROUP_ID = 2
    GROUP_COUNT = 3
    LANE_ID = 4


class AtomicOp(Enum):
    ADD = 0
    MIN = 1
    MAX = 2
    CAS = 3


@frozen
class Const:
    """A constant, held as its bits so that -0.0 and each NaN keep their identity."""

    dtype: DType
    bits: int

    @staticmethod
    def of(value: float, dtype: DType) -> Const:
        if isinstance(value, np.integer):
            value = int(value)
        if isinstance(value, int) and value.bit_length() > _WIDEST_LITERAL:
            raise ProgramError(f"an integer of {value.bit_length()} bits does not fit {dtype}")
        if is_float(dtype):
            with np.errstate(over="ignore"):
                rounded = np.array(float(value), dtype).tobytes()
            return Const(dtype, int.from_bytes(rounded, "little"))
        if not is_integer(dtype):
            return Const(dtype, int(bool(value)))
        limits = integer_range(dtype)
        if not (isinstance(value, int) and limits.start <= value < limits.stop):
            raise ProgramError(
                f"{value} does not fit {dtype} ({limits.start} to {limits.stop - 1}); "
                "use a type that holds it, or a value in that range"
            )
        return Const(dtype, value % (1 << 8 * dtype.itemsize))

    @property
    def _is_well_formed(self) -> bool:
        return 0 <= self.bits < (2 if self.dtype is bool_ else 1 << 8 * self.dtype.itemsize)

    @property
    def value(self) -> int | float:
        raw = self.bits.to_bytes(self.dtype.itemsize, "little")
        if is_float(self.dtype):
            return float(np.frombuffer(raw, self.dtype)[0])
        return int.from_bytes(raw, "little", signed=is_signed(self.dtype))


@frozen
class Var:
    name: str


@frozen
class Id:
    kind: IdKind
    axis: int = 0


@frozen
class Length:
    """How many elements an array has in all."""

    buffer: str


@frozen
class Extent:
    buffer: str
    axis: int


@frozen
class Load:
    """One index per axis; none for a `PUSH` scalar."""

    buffer: str
    indices: tuple[Expr, ...] = ()


@frozen
class Apply:
    op: Op
    operands: tuple[Expr, ...]


@frozen
class Cast:
    """Floats round to nearest; float to integer truncates and saturates; integers wrap."""

    dtype: DType
    value: Expr


@frozen
class Bitcast:
    dtype: DType
    value: Expr


Expr: TypeAlias = Const | Var | Id | Length | Extent | Load | Apply | Cast | Bitcast


@frozen
class Stmt:
    location: Location | None = field(default=None, compare=False, repr=False, kw_only=True)


@frozen
class DeclareRank(Stmt):
    """Gives an array parameter more than one axis. It stands in the entry block."""

    buffer: str
    rank: int


@frozen
class Let(Stmt):
    name: str
    value: Expr


@frozen
class Assign(Stmt):
    name: str
    value: Expr


@frozen
class Store(Stmt):
    buffer: str
    indices: tuple[Expr, ...]
    value: Expr


@frozen
class LoadVector(Stmt):
    """Declares `names` with consecutive elements along the last axis."""

    names: tuple[str, ...]
    buffer: str
    indices: tuple[Expr, ...]


@frozen
class StoreVector(Stmt):
    buffer: str
    indices: tuple[Expr, ...]
    values: tuple[Expr, ...]


@frozen
class Atomic(Stmt):
    """Declares `name` with the element's old value. `CAS` takes (expected, desired)."""

    name: str
    op: AtomicOp
    buffer: str
    indices: tuple[Expr, ...]
    operands: tuple[Expr, ...]


@frozen
class Prefetch(Stmt):
    """A hint that an element will be read soon. It never faults."""

    buffer: str
    indices: tuple[Expr, ...]


@frozen
class If(Stmt):
    condition: Expr
    then: tuple[Stmt, ...]
    otherwise: tuple[Stmt, ...] = ()


@frozen
class For(Stmt):
    """Python's `range`, evaluated once. A step of 0 runs no iteration."""

    name: str
    start: Expr
    stop: Expr
    step: Expr
    body: tuple[Stmt, ...]


@frozen
class Loop(Stmt):
    """Repeats until `Break` or `Return`."""

    body: tuple[Stmt, ...]


@frozen
class Break(Stmt):
    pass


@frozen
class Continue(Stmt):
    pass


@frozen
class Return(Stmt):
    pass


@frozen
class Barrier(Stmt):
    """The workgroup meets here, and then sees its own earlier writes."""
