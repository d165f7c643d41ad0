"""The IR's expressions and statements. Enum values are wire tags: never renumber one."""

from __future__ import annotations

import math
from dataclasses import field
from enum import Enum
from typing import TypeAlias

import numpy as np

from ferrule._dtypes import DType, bool_, integer_range, is_float, is_integer, is_signed
from ferrule.errors import ProgramError
from ferrule.ir._frozen import frozen

_WIDEST_LITERAL = 128  # in bits: no type holds a wider integer, not even f32


@frozen
class Location:
    """The line of source that a statement came from.

    Error messages quote it. It is no part of a program's digest, fingerprint or equality.

    Attributes:
        file: The path of the source file.
        line: The line's number, from 1.
        text: The line's text.
    """

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}\n    {self.text}'


def error_at(location: Location | None, message: str) -> ProgramError:
    """An error whose message quotes the line of source, if there is one."""
    return ProgramError(f"{message}\n  {location}" if location else message)


class Op(Enum):
    """The operator of an `Apply`.

    Unless an entry says otherwise, the operands have one type, which is also the result's. An
    integer here is i32, u32, i64 or u64, and a number is such an integer or an f32; `Cast` narrower
    types first. Integer arithmetic wraps.

    Attributes:
        ADD, SUB, MUL: The sum, difference and product of two numbers.
        DIV: The quotient of two f32.
        FLOOR_DIV, MOD: `//` and `%` on two numbers, as in NumPy. An integer divided by 0 gives 0.
        POW: `**` on two numbers. On integers, a negative exponent gives 0 and is a fault in a
            checked program, unless the base is 1 or -1.
        MIN, MAX: The smaller and the larger of two numbers; NaN if either is NaN.
        AND, OR, XOR: Logical on two bool_, and bitwise on two integers.
        SHL, SHR: `<<` and `>>` on two integers, as in NumPy. A count that is negative or too large
            shifts every bit out.
        EQ, NE, LT, LE, GT, GE: Compare two numbers, and give a bool_.
        NEG, ABS: The negation and the absolute value of a number.
        NOT: Logical on a bool_, and bitwise on an integer.
        EXP, LOG, SQRT, RSQRT, TANH, SIN, COS, ERF, FLOOR: `fr.exp` and so on, of an f32.
        EXP2, LOG2, RINT: `fr.exp2`, `fr.log2` and `fr.rint`, of an f32.
        ISNAN: Whether an f32 is NaN, as a bool_.
        FMA: `a * b + c` on three f32, rounded once.
        SELECT: Takes a bool_, the value if true and the value if false. The two values may be of
            any one type, and both are evaluated.
        RANDOM: Takes a u64 seed and a u64 counter, and gives an f32 in [0, 1).
        SIMD_SUM, SIMD_MAX, SIMD_MIN: Reduce a number over the 32 lanes of a SIMD group. Every
            lane must reach the operation, and every lane gets the result.
        SIMD_SHUFFLE: Takes a number and an i32 lane, and gives the number that lane `lane % 32`
            passed. Every lane must reach the operation.
    """

    ADD = 0
    SUB = 1
    MUL = 2
    DIV = 3
    FLOOR_DIV = 4
    MOD = 5
    POW = 6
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
    NOT = 21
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
    SELECT = 34
    RANDOM = 35
    SIMD_SUM = 36
    SIMD_MAX = 37
    SIMD_MIN = 38
    SIMD_SHUFFLE = 39
    EXP2 = 40
    LOG2 = 41
    RINT = 42


class IdKind(Enum):
    """Which position or count an `Id` reads.

    Attributes:
        GLOBAL_ID: The thread's position in the grid.
        LOCAL_ID: The thread's position in its workgroup.
        GROUP_ID: The workgroup's position in the grid.
        GROUP_COUNT: How many workgroups the grid has.
        LANE_ID: The thread's position in its SIMD group, 0 to 31. It is the same for any axis.
    """

    GLOBAL_ID = 0
    LOCAL_ID = 1
    GROUP_ID = 2
    GROUP_COUNT = 3
    LANE_ID = 4


class AtomicOp(Enum):
    """What an `Atomic` does to its element.

    Attributes:
        ADD: Adds the operand.
        MIN: Stores the operand if that is smaller.
        MAX: Stores the operand if that is larger.
        CAS: Compare and swap. Takes (expected, desired), and stores `desired` if the element equals
            `expected`.
    """

    ADD = 0
    MIN = 1
    MAX = 2
    CAS = 3


@frozen
class Const:
    """A constant. `Const.of` makes one from a Python number.

    Attributes:
        dtype: The constant's type.
        bits: Its bit pattern, as an unsigned integer. Constants compare by their bits, so -0.0
            differs from 0.0, and a NaN equals itself.
    """

    dtype: DType
    bits: int

    @staticmethod
    def of(value: float, dtype: DType) -> Const:
        """Makes a constant from a number.

        Args:
            value: The number. A float type rounds it to nearest, and bool_ takes its truth.
            dtype: The constant's type.

        Raises:
            ProgramError: If `dtype` is an integer type and `value` is not an integer in its range,
                or if `value` is an integer of more than 128 bits.

        Example:
            >>> fr.ir.Const.of(-1, fr.i8)
            Const(dtype=i8, bits=255)
        """
        if isinstance(value, np.integer):
            value = int(value)
        if isinstance(value, int) and value.bit_length() > _WIDEST_LITERAL:
            raise ProgramError(f"an integer of {value.bit_length()} bits does not fit {dtype}")
        if is_float(dtype):
            if value == 0 and math.copysign(1, value) > 0:  # spares most bf16 kernels a slow import
                return Const(dtype, 0)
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
        """The constant as a Python number. A bool_ gives 0 or 1."""
        raw = self.bits.to_bytes(self.dtype.itemsize, "little")
        if is_float(self.dtype):
            return float(np.frombuffer(raw, self.dtype)[0]) if self.bits else 0.0
        return int.from_bytes(raw, "little", signed=is_signed(self.dtype))


@frozen
class Var:
    """The current value of a variable.

    Attributes:
        name: The name that a statement, such as `Let` or `For`, declared.
    """

    name: str


@frozen
class Id:
    """A position in the grid or a count of workgroups, of the program's `index` type.

    Attributes:
        kind: Which position or count.
        axis: 0, 1 or 2, for x, y or z.
    """

    kind: IdKind
    axis: int = 0


@frozen
class Length:
    """How many elements an array has over all its axes, of the program's `index` type.

    Attributes:
        buffer: The array's name.
    """

    buffer: str


@frozen
class Extent:
    """The size of one axis of an array, of the program's `index` type.

    Attributes:
        buffer: The array's name.
        axis: From 0 to the array's rank less one. The rank is 1 unless a `DeclareRank` or a
            `DeclareShape` sets it.
    """

    buffer: str
    axis: int


@frozen
class Load:
    """An element of an array, or the value of a scalar parameter.

    In a checked program, an index out of bounds gives 0, and the submission fails with a
    `KernelError`.

    Attributes:
        buffer: The name of the array or the scalar.
        indices: One integer for each axis of an array, and none for a scalar.
    """

    buffer: str
    indices: tuple[Expr, ...] = ()


@frozen
class Apply:
    """An operator applied to operands.

    Attributes:
        op: The operator. `Op` lists the types that each one takes and gives.
        operands: Evaluated from left to right.
    """

    op: Op
    operands: tuple[Expr, ...]


@frozen
class Cast:
    """A value converted to another type.

    A conversion to a float rounds to nearest. A float to an integer truncates and saturates, and
    NaN gives 0. An integer to another integer wraps. A conversion to bool_ tests for not zero.

    Attributes:
        dtype: The result's type.
        value: The value to convert.
    """

    dtype: DType
    value: Expr


@frozen
class Bitcast:
    """The bits of a value, read as another type of the same size. Neither type may be bool_.

    Attributes:
        dtype: The result's type.
        value: The value whose bits are read.
    """

    dtype: DType
    value: Expr


@frozen
class TileFill:
    """A tile, made by broadcasting a value.

    A tile is a two-dimensional value that the whole workgroup holds. A variable may be one, and
    `Apply`, `Cast` and `Bitcast` work on each element, and broadcast scalars and sides of 1. Every
    thread must reach an operation on tiles, and its scalars must be the same in all of them.

    Attributes:
        shape: (rows, columns). Each is 1, or a multiple of 16 up to 256.
        value: A scalar, or a tile that broadcasts to `shape`.
    """

    shape: tuple[int, ...]
    value: Expr


Expr: TypeAlias = Const | Var | Id | Length | Extent | Load | Apply | Cast | Bitcast | TileFill


@frozen
class Stmt:
    """The base class of the statements.

    Attributes:
        location: The line of source that errors quote for this statement, or None.
        known_as: The author's name for the variable that this statement declares, or None. Errors
            and generated source show it. Both attributes are passed by keyword, and are no part of
            a program's digest, fingerprint or equality.
    """

    location: Location | None = field(default=None, compare=False, repr=False, kw_only=True)
    known_as: str | None = field(default=None, compare=False, repr=False, kw_only=True)


@frozen
class DeclareRank(Stmt):
    """Sets how many axes an array parameter has. Without this, the array is flat.

    It must stand directly in the program's `entry`, outside any branch or loop.

    Attributes:
        buffer: The array's name.
        rank: From 1 to 8.
    """

    buffer: str
    rank: int


@frozen
class DeclareShape(Stmt):
    """Gives a shared or local array several axes. Without this, the array is flat.

    It must stand directly in the program's `entry`, outside any branch or loop.

    Attributes:
        buffer: The array's name.
        extents: The sizes of 1 to 8 axes, in C order. Their product is the array's `count`.
    """

    buffer: str
    extents: tuple[int, ...]


@frozen
class DeclareStrides(Stmt):
    """Makes an array parameter find its elements by strides, which each dispatch gives.

    A dispatch adds this for each argument that is a strided view, so a program need not have it.
    It must stand directly in the program's `entry`, outside any branch or loop.

    Attributes:
        buffer: The array's name.
        axes: How many strides there are. For an array of several axes, this is its rank. A flat
            array counts in C order through a view of up to this many axes, from 1 to 32.
        contiguous_rows: Whether the last axis has a stride of one element.
        wide: Whether an element may lie 2**31 elements or more from the first. A program whose
            `index` is i64 allows that anyway.
    """

    buffer: str
    axes: int
    contiguous_rows: bool = False
    wide: bool = False


@frozen
class DeclareVariable(Stmt):
    """Declares a variable that has no value yet. It is visible to the end of the enclosing block.

    Until an `Assign`, the variable reads as 0, and a debug device reports the use of that value.

    Attributes:
        name: A name that no visible variable has.
        dtype: The variable's type.
    """

    name: str
    dtype: DType


@frozen
class Let(Stmt):
    """Declares a variable, which is visible to the end of the enclosing block.

    Attributes:
        name: A name that no visible variable has.
        value: The initial value, which also gives the variable its type.
    """

    name: str
    value: Expr


@frozen
class Assign(Stmt):
    """Changes a variable.

    Attributes:
        name: The name of a visible variable.
        value: The new value. It is converted to the variable's type, as by `Cast`, and is broadcast
            if the variable is a tile.
    """

    name: str
    value: Expr


@frozen
class Store(Stmt):
    """Writes one element of an array.

    In a checked program, an index out of bounds writes nothing, and the submission fails with a
    `KernelError`.

    Attributes:
        buffer: The name of a writable array.
        indices: One integer for each axis.
        value: It is converted to the element type, as by `Cast`.
    """

    buffer: str
    indices: tuple[Expr, ...]
    value: Expr


@frozen
class LoadVector(Stmt):
    """Reads consecutive elements along an array's last axis into new variables.

    In a checked program, if any element is out of bounds, every variable gets 0 and the submission
    fails with a `KernelError`.

    Attributes:
        names: The 2, 4, 8 or 16 variables to declare.
        buffer: The array's name.
        indices: The first element's position, with one integer for each axis. It needs no
            alignment.
    """

    names: tuple[str, ...]
    buffer: str
    indices: tuple[Expr, ...]


@frozen
class StoreVector(Stmt):
    """Writes consecutive elements along an array's last axis.

    In a checked program, if any element is out of bounds, nothing is written and the submission
    fails with a `KernelError`.

    Attributes:
        buffer: The name of a writable array.
        indices: The first element's position, with one integer for each axis. It needs no
            alignment.
        values: 2, 4, 8 or 16 values. Each is converted to the element type, as by `Cast`.
    """

    buffer: str
    indices: tuple[Expr, ...]
    values: tuple[Expr, ...]


@frozen
class Atomic(Stmt):
    """An atomic read-modify-write of one element, with relaxed ordering.

    The array must be a writable tensor or a shared array, of i32 or u32. `AtomicOp.ADD` also works
    on a tensor of f32.

    Attributes:
        name: The variable to declare, which gets the element's old value.
        op: What to do to the element.
        buffer: The array's name.
        indices: One integer for each axis.
        operands: One value, or (expected, desired) for `AtomicOp.CAS`. Each is converted to the
            element type, as by `Cast`.
    """

    name: str
    op: AtomicOp
    buffer: str
    indices: tuple[Expr, ...]
    operands: tuple[Expr, ...]


@frozen
class Prefetch(Stmt):
    """A hint that an element will be read soon. It does nothing for a shared or local array.

    Attributes:
        buffer: The array's name.
        indices: One integer for each axis. A position out of bounds is harmless.
    """

    buffer: str
    indices: tuple[Expr, ...]


@frozen
class Assert(Stmt):
    """In a checked program, fails the submission with a `KernelError` unless a condition holds.

    The thread goes on, as it does after an index out of bounds. An unchecked program skips this.

    Attributes:
        condition: A bool_.
        message: The text for the error, which may be empty.
    """

    condition: Expr
    message: str = ""


@frozen
class Print(Stmt):
    """Sends values to the host, which formats them and writes the text to `sys.stdout`.

    Attributes:
        format: The text, as for `str.format`, with its line's end. It has one field for each
            value, which is `{}` or has a format specification, as in `{:.3f}`.
        values: Up to 64 values, of any types.
    """

    format: str
    values: tuple[Expr, ...] = ()


@frozen
class If(Stmt):
    """Runs one of two blocks.

    Attributes:
        condition: A bool_.
        then: The statements to run if the condition is true.
        otherwise: The statements to run if it is false.
    """

    condition: Expr
    then: tuple[Stmt, ...]
    otherwise: tuple[Stmt, ...] = ()


@frozen
class For(Stmt):
    """A loop like Python's `for name in range(start, stop, step)`.

    The three bounds are evaluated once, before the loop. They must have one type: i32, u32, i64
    or u64.

    Attributes:
        name: The loop's variable, which is visible only in `body`.
        start: The variable's first value.
        stop: The loop ends before the variable reaches or passes this value.
        step: The increment. A negative step counts down, and a step of 0 runs no iteration.
        body: The statements of one iteration.
    """

    name: str
    start: Expr
    stop: Expr
    step: Expr
    body: tuple[Stmt, ...]


@frozen
class Loop(Stmt):
    """Repeats a block until a `Break` or a `Return`.

    In a checked program, a failed bounds check or `Assert` also ends the loop, before its next
    iteration.

    Attributes:
        body: The statements of one iteration.
    """

    body: tuple[Stmt, ...]


@frozen
class Break(Stmt):
    """Leaves the innermost `For` or `Loop`."""


@frozen
class Continue(Stmt):
    """Goes on to the next iteration of the innermost `For` or `Loop`."""


@frozen
class Return(Stmt):
    """Ends the thread."""


@frozen
class Barrier(Stmt):
    """Waits for every thread of the workgroup, whose earlier writes are then visible.

    Validation refuses a barrier that some threads of the workgroup might skip.
    """
