"""The variables and labels of the generated C, and what each means.

A mask is a u32 with one bit for each lane of the gang. A `number` is a step's position in the
kernel's body (`Plan.numbers`). Print a `Variable` only through `Function.ref`.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from ferrule._compile.emit.printer import array_name, type_name, value_name
from ferrule._compile.emit.writer import Writer
from ferrule.ir import _descriptor as d

_NAMES_PER_LINE = 10


class Variable(NamedTuple):
    name: str
    c_type: str


def declare(variables: Iterable[Variable], out: Writer) -> None:
    by_type: dict[str, list[str]] = {}
    for name, c_type in variables:
        declarator = f"*{name}" if c_type.endswith("*") else name
        by_type.setdefault(c_type.removesuffix("*"), []).append(declarator)
    for c_type, declarators in by_type.items():
        for start in range(0, len(declarators), _NAMES_PER_LINE):
            out.line(f"{c_type} {', '.join(declarators[start : start + _NAMES_PER_LINE])};")


# The kernel's own values and arrays


def scalar(value: d.Value) -> Variable:
    """A uniform value, or lane 0 of a contiguous value."""
    return Variable(value_name(value), type_name(value.dtype))


def vector(value: d.Value, part: int) -> Variable:
    """One native vector of a varying value."""
    return Variable(f"{value_name(value)}_{part}", f"v{type_name(value.dtype)}")


def bits(value: d.Value) -> Variable:
    """A varying bool as a mask. Only the bools in `Values.with_bits` have this second form."""
    return Variable(f"{value_name(value)}_bits", "u32")


def pointer(array: d.Array) -> Variable:
    """The array's first element. For a local array, the first element of this gang's copy."""
    return Variable(array_name(array), f"{array.storage.name}*")


def elements(array: d.Array) -> str:
    """The storage of a static shared array or a local array."""
    return f"{array_name(array)}_elements"


def row(place: d.Place) -> Variable:
    """For an access with `in_rows`, the row of the view that the last gang to make it was in."""
    assert place.in_rows and isinstance(place.in_rows.number, d.Value)
    return Variable(f"row{place.array.id}_{place.in_rows.number.id}", "FrRow")


# Masks. The unmasked copy runs only while `ACTIVE` is FR_ALL and `FAULTED` is 0.

ACTIVE = Variable("m", "u32")  # the lanes that run the current statement
FAULTED = Variable("faulted", "u32")  # the lanes that have failed a check
# A temporary: the lanes in which a branch's or a loop's condition holds, or a piece's return code.
TAKEN = Variable("taken", "u32")


def ok(check: d.Check) -> Variable:
    """The lanes that passed the check."""
    return Variable(f"ok{check.site}", "u32")


def waiting(number: int) -> Variable:
    """The lanes that sit out the current arm of a divergent branch."""
    return Variable(f"waiting{number}", "u32")


def left(number: int) -> Variable:
    """The lanes that have left a divergent loop, and wait after its end."""
    return Variable(f"left{number}", "u32")


def skipping(number: int) -> Variable:
    """The lanes that ran `continue` in a divergent loop, and wait for its next iteration."""
    return Variable(f"skipping{number}", "u32")


# Hoisted checks


def fewest(loop: d.Repeat, number: int) -> Variable:
    """The smallest trip count of any lane, in a loop whose count is not uniform."""
    return Variable(f"fewest{number}", loop.count.dtype.name)


def second(check: d.Check) -> Variable:
    """The check's index in its loop's second iteration, which gives the index's stride."""
    return Variable(f"second{check.site}", check.index.dtype.name)


def proven(number: int) -> Variable:
    """Whether the checks that were hoisted from a loop pass in every iteration."""
    return Variable(f"proven{number}", "bool")


ROW_PROVEN = Variable("proven", "bool")  # like `proven`, for the entry's loop along x

# Where the gang is. The entry sets these, and no piece reads them.

GROUP = "group"  # the workgroup's FrGroup
THREAD = "thread"  # in a cooperative kernel: lane 0's flat index in the workgroup
X = Variable("x", "u64")  # in any other kernel: lane 0's position in the grid, with Y and Z
Y, Z = "y", "z"

# Only a kernel with assertions has these copies, which a piece may read. `ORIGIN` is the global id
# of lane 0 or, in a cooperative kernel, of the workgroup's first thread.
ORIGIN = tuple(Variable(f"origin_{axis}", "u64") for axis in "xyz")
FIRST_THREAD = Variable("first_thread", "u32")  # `THREAD`; a kernel with tiles has it too

TILES = Variable("tiles", "u8*")  # the memory of all the workgroup's tiles
TILE_BYTES = "tile_bytes"  # its storage

# Pieces

FRAME_STRUCT = "struct FrFrame"  # the variables that several functions use
FRAME = "frame"  # the pointer to that struct


def piece_signature(piece: int) -> str:
    parameters = f"{FRAME_STRUCT}* restrict {FRAME}, const FrWord* fr_block, FrReport* fr_report"
    return f"FR_OUTLINE int fr_piece{piece}({parameters})"


def piece_call(piece: int) -> str:
    return f"fr_piece{piece}({FRAME}, fr_block, fr_report)"


# Labels

MASKED_START = "masked"  # the start of a function's masked copy
DONE = "done"  # the end of both copies


class Point(Enum):
    """A place within the code of one step."""

    CHECK = "check"  # before a check; numbered by the check's site, not its step
    IF = "if"  # in a divergent branch, once `TAKEN` is set
    ELSE = "else"  # after a branch's first arm
    LOOP = "loop"  # before a loop's test
    NEXT = "next"  # after a loop's body, where `continue` goes
    END = "end"  # after a branch's second arm, or after a loop, where `break` goes
    MET = "met"  # after a divergent branch, a loop or a barrier, with every lane active again


class Copy(Enum):
    """The two copies of a function's steps. A value is the prefix of that copy's labels."""

    UNMASKED = "full"
    MASKED = "masked"

    def label(self, point: Point, number: int) -> str:
        return f"{self.value}_{point.value}{number}"
