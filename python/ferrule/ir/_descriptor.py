"""The `KernelDescriptor`: all that an emitter may read.

Its body is three-address code over six types (bool_, i32, u32, i64, u64, f32). Python's arithmetic
is already spelled out in primitives that mean the same on every backend, narrow elements are loaded
as the integers that store them, and every bounds check is explicit.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import TypeAlias, assert_never

from ferrule._dtypes import DType
from ferrule.ir._buffers import Access
from ferrule.ir._frozen import internal
from ferrule.ir._nodes import AtomicOp, Const, Location

ENTRY = "fr_main"
SIMD_WIDTH = 32
LAUNCH_WORDS = 8  # kLaunchWords in csrc/core/base/abi.h, which gives the argument block's layout


@internal
class Value:
    id: int
    dtype: DType
    mutable: bool = False


Operand: TypeAlias = Value | Const


class Space(Enum):
    GLOBAL = auto()
    SHARED = auto()
    LOCAL = auto()


@internal
class Array:
    id: int  # a global array's slot
    space: Space
    storage: DType  # f32 or an integer type
    writable: bool
    count: int = 0  # of a static shared or local array
    word: int = 0  # in the argument block: a global array's address, or a dynamic array's size

    @property
    def is_dynamic(self) -> bool:
        return self.space is Space.SHARED and self.count == 0

    @property
    def shared_bytes(self) -> int:
        """The static threadgroup memory that it takes, padded to 16 bytes."""
        nbytes = self.count * self.storage.itemsize if self.space is Space.SHARED else 0
        return -(-nbytes // 16) * 16


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    dtype: DType
    access: Access | None  # None for a scalar
    rank: int = 1
    is_tensor: bool = False  # a native kernel's MTLTensor
    packing: int = 0  # of that tensor

    @property
    def words(self) -> int:
        """How much of the argument block it takes."""
        return 1 if self.access is None else 2 + (self.rank if self.rank > 1 else 0)


class SiteKind(IntEnum):
    """What a check tests. The numbers are those of `Site::Kind` in csrc/core/seam/pipeline.h."""

    BOUNDS = 0
    EXPONENT = 1


@dataclass(frozen=True, slots=True)
class Site:
    """What the host says about a failed check. Emitters use only the site's number."""

    array: str
    location: Location | None
    is_signed: bool
    index_bits: int
    width: int
    kind: SiteKind = SiteKind.BOUNDS


@internal
class Compute:
    """`result = op(operands)`, with no effect.

    Operators: add sub mul (wrapping), div rem (truncating; the divisor is safe), and or xor not
    neg, shl shr (the count is in range), eq ne lt le gt ge, select, copy, convert (the value is in
    range, or wraps between integers), bitcast. On f32: abs floor sqrt exp log tanh sin cos erf pow
    fmod fma, half_to_float and float_to_half (to and from bits in a u32). Across 32 lanes: simd_sum
    simd_max simd_min simd_shuffle. Inputs, which take a constant word or axis and stand in the
    prologue: word, global_id local_id group_id group_count group_size, lane_id.
    """

    result: Value
    op: str
    operands: tuple[Operand, ...]


@internal
class Declare:
    variable: Value
    value: Operand


@internal
class Set:
    variable: Value
    value: Operand


@internal
class Check:
    """Passes if `index < limit` as unsigned numbers of one width, and else reports `site`."""

    site: int  # from 1
    index: Operand
    limit: Operand


@internal
class Place:
    """An element, which may be touched only if every one of the earlier `checks` passed."""

    array: Array
    index: Operand
    length: Operand
    checks: tuple[Check, ...]


@internal
class Read:
    """Loads consecutive elements, extended to the results' type; zeros if a check failed."""

    results: tuple[Value, ...]
    place: Place


@internal
class Write:
    place: Place
    values: tuple[Operand, ...]


@internal
class Atomic:
    result: Value
    op: AtomicOp
    place: Place
    operands: tuple[Operand, ...]


@internal
class Prefetch:
    """A prefetch. The index is unchecked and may be anything."""

    place: Place


@internal
class Branch:
    condition: Operand
    then: Block
    otherwise: Block


@internal
class Repeat:
    """Counts from 0 to below `count`, both unsigned."""

    counter: Value
    count: Operand
    body: Block


@internal
class Forever:
    body: Block
    ends_on_fault: bool  # a thread with a failed check must not start another iteration


@internal
class Jump:
    keyword: str  # "break", "continue" or "return"


@internal
class Sync:
    pass


Step: TypeAlias = (
    Compute
    | Declare
    | Set
    | Check
    | Read
    | Write
    | Atomic
    | Prefetch
    | Branch
    | Repeat
    | Forever
    | Jump
    | Sync
)
Block: TypeAlias = tuple[Step, ...]
_SIMPLE = (
    Compute,
    Declare,
    Set,
    Check,
    Read,
    Write,
    Atomic,
    Prefetch,
    Jump,
    Sync,
)  # without blocks


class Uniformity(IntEnum):
    """How a value differs between the threads that are active together."""

    GROUP = 0  # the same in the whole workgroup
    SIMD = 1  # the same in a SIMD group
    ALIGNED = 2  # a multiple of 32, plus the lane
    CONTIGUOUS = 3  # some number, plus the lane
    VARYING = 4

    @property
    def is_uniform(self) -> bool:
        return self <= Uniformity.SIMD


@dataclass(frozen=True, eq=False)
class KernelDescriptor:
    parameters: tuple[Parameter, ...]
    arrays: tuple[Array, ...]
    workgroup_size: tuple[int, int, int]
    index: DType
    fast_math: bool
    words: int  # in the argument block
    prologue: Block  # only `Compute`, on inputs that are fixed for a thread
    body: Block
    sites: tuple[Site, ...]
    has_barriers: bool
    has_simd: bool
    # How many threads `Uniformity` takes for a SIMD group. Without SIMD operations it may be fewer
    # than SIMD_WIDTH, so that they lie in one row of the workgroup.
    lockstep: int
    uniformities: Mapping[Value, Uniformity]
    partial_sets: frozenset[Set]  # those that some of the threads that see the variable may skip
    # How far threads can disagree on whether to run another iteration.
    loop_uniformities: Mapping[Forever, Uniformity]
    # Those that the threads of a SIMD group may enter together and yet leave, or continue, apart.
    divergent_loops: frozenset[Repeat | Forever]

    @property
    def cooperative(self) -> bool:
        shares = any(array.space is Space.SHARED for array in self.arrays)
        return shares or self.has_barriers or self.has_simd

    def uniformity(self, operand: Operand) -> Uniformity:
        return Uniformity.GROUP if isinstance(operand, Const) else self.uniformities[operand]


def blocks_of(step: Step) -> tuple[Block, ...]:
    if isinstance(step, _SIMPLE):
        return ()
    if isinstance(step, Branch):
        return step.then, step.otherwise
    if isinstance(step, Repeat | Forever):
        return (step.body,)
    assert_never(step)


def inputs_of(step: Step) -> tuple[Operand, ...]:
    match step:
        case Compute(_, _, operands):
            return operands
        case Declare(_, value) | Branch(value) | Repeat(_, value):
            return (value,)
        case Set(a, b) | Check(_, a, b):
            return a, b
        case Read(_, place) | Prefetch(place):
            return (place.index,)
        case Write(place, operands) | Atomic(_, _, place, operands):
            return place.index, *operands
        case Forever() | Jump() | Sync():
            return ()
        case _:
            assert_never(step)


def results_of(step: Step) -> tuple[Value, ...]:
    match step:
        case Compute(result) | Declare(result) | Atomic(result) | Repeat(result):
            return (result,)
        case Read(results):
            return results
        case Set() | Check() | Write() | Prefetch() | Branch() | Forever() | Jump() | Sync():
            return ()
        case _:
            assert_never(step)


def can_repeat(body: Block) -> bool:
    """False for a loop that is only there to be broken out of, as a helper's early return is."""
    ends = bool(body) and isinstance(body[-1], Jump)
    return not ends or any(isinstance(s, Jump) and s.keyword == "continue" for s in walk(body))


def walk(block: Sequence[Step]) -> Iterator[Step]:
    """Every step, in source order."""
    stack = list(reversed(block))
    while stack:
        step = stack.pop()
        yield step
        for inner in reversed(blocks_of(step)):
            stack.extend(reversed(inner))
