"""The `KernelDescriptor`: the result of lowering, and all that an emitter may read.

Its body is a tree of steps: three-address code inside structured branches and loops. Each value has
one of six types (bool_, i32, u32, i64, u64, f32). Operators are already expanded into primitives
that mean the same on every backend, narrow elements are loaded as the integers that store them,
and every bounds check is a step.

Values and steps compare by identity, so an analysis can use them as dictionary keys.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import TypeAlias, assert_never

from ferrule._dtypes import DType
from ferrule.ir._buffers import Access
from ferrule.ir._frozen import internal
from ferrule.ir._nodes import AtomicOp, Const, Location

ENTRY = "fr_main"  # the name of a generated kernel's entry point
SIMD_WIDTH = 32
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")  # the primitives that compare two numbers
# The argument block is the array of 64-bit words from which a kernel reads its grid and arguments.
# csrc/core/base/abi.h gives its layout.
LAUNCH_WORDS = 8  # kLaunchWords there: the words before the first parameter


@dataclass(slots=True, eq=False)
class Value:
    """A virtual register, which one step defines.

    A mutable value is a variable: `Declare` defines it, and `Set` may change it.
    """

    id: int
    dtype: DType
    mutable: bool = False
    # The author's name for it, which may be any text. The digest does not cover it, so it may
    # change how source reads, but never what the source does.
    name: str = ""


@dataclass(slots=True, eq=False, kw_only=True)
class Tile(Value):
    """A matrix that the workgroup holds. In a finished descriptor only a `TileStep` names one."""

    shape: tuple[int, int]
    element: DType  # the elements' type in the IR; `dtype` is its carrier


Operand: TypeAlias = Value | Const


class Space(Enum):
    """An array's address space: a tensor parameter, one per workgroup, or one per thread."""

    GLOBAL = auto()
    SHARED = auto()
    LOCAL = auto()


@internal
class Array:
    """An array that steps access. It is flat: lowering has combined the indices of its axes."""

    id: int  # unique in the kernel; for a global array, its parameter's slot
    space: Space
    storage: DType  # the element type in memory; f16, bf16 and bool_ are unsigned integers here
    writable: bool
    count: int = 0  # the length of a shared or local array; 0 if the dispatch decides the length
    word: int = 0  # which word of the argument block has its address or, if dynamic, its bytes
    name: str = ""  # the buffer's name in the program, which may be any text

    @property
    def is_dynamic(self) -> bool:
        """Whether this is a shared array whose size the dispatch gives."""
        return self.space is Space.SHARED and self.count == 0

    @property
    def shared_bytes(self) -> int:
        """The size of a static shared array, padded to 16 bytes; 0 for any other array."""
        nbytes = self.count * self.storage.itemsize if self.space is Space.SHARED else 0
        return -(-nbytes // 16) * 16


@dataclass(frozen=True, slots=True)
class Parameter:
    """One of a kernel's parameters, as the host checks and passes it."""

    name: str
    dtype: DType
    access: Access | None  # None for a scalar
    rank: int = 1
    is_tensor: bool = False  # a native kernel's `fr.TensorArg`, which is an MTLTensor on Metal
    packing: int = 0  # the `Packing` of such a tensor's elements
    strides: int = 0  # how many it takes: `DeclareStrides.axes`, or 0 for a contiguous array
    contiguous_rows: bool = False  # as in `DeclareStrides`
    alignment: int = 1  # in bytes: what a tuned kernel's loads need, and so a rebind must keep
    read_early: bool = False  # a tuned CUDA kernel reads it before it waits for earlier kernels
    box_rows: int = 0  # unless 0, a tuned CUDA kernel takes a tensor map with boxes of so many rows

    @property
    def words(self) -> int:
        """How many words it has in the argument block."""
        if self.access is None:
            return 1
        if self.rank > 1:
            return 2 + self.rank + self.strides
        return 2 + self.strides + 2 * max(self.strides - 1, 0)


class SiteKind(IntEnum):
    """What a check tests. The numbers are those of `Site::Kind` in csrc/core/seam/pipeline.h."""

    BOUNDS = 0  # an index is inside its array
    EXPONENT = 1  # the exponent of an integer power is not negative
    ASSERTION = 2  # an `Assert`, whose check has the index 0 if it holds and 1 if not, and limit 1


@dataclass(frozen=True, slots=True)
class Site:
    """A check in the source, with what the host needs to word the error if the check fails.

    Generated code reports only the site's number, so a site can change without a recompile.
    """

    array: str  # the array's name, and the axis if it has several
    location: Location | None
    is_signed: bool  # whether to print the index as a signed number
    index_bits: int  # 32 or 64: the width at which the index was compared
    width: int  # how many consecutive elements the access covers
    kind: SiteKind = SiteKind.BOUNDS
    message: str = ""  # an assertion's


@dataclass(frozen=True, slots=True)
class Format:
    """How the host turns the values of one `Print` into text. Generated code never holds it."""

    text: str  # for `str.format`, with one automatically numbered field for each value
    dtypes: tuple[DType, ...]  # the values' types in the IR; each is sent in its carrier


@internal
class Compute:
    """`result = op(operands)`, with no side effect. The primitives that `op` may name are:

        add sub mul neg      On integers, they wrap.
        div rem              On integers, they truncate, and lowering keeps them from trapping.
                             `div` also takes f32.
        and or xor not       Logical on bool_, and bitwise on integers.
        shl shr              The count is less than the width. A signed `shr` keeps the sign.
        eq ne lt le gt ge    They give a bool_.
        select               (condition, value if true, value if false)
        copy                 The operand's value at this point.
        convert              To the result's type. An integer wraps, and a float is in range.
        bitcast              Between f32 and a 32-bit integer.
        abs pow fmod fma     On f32, as in C.
        exp sqrt floor ...   On f32: each of `_typing.FLOAT_FUNCTIONS` but rsqrt, in lower case.
        half_to_float        From the bits of an f16, in a u32. `float_to_half` is the reverse.
        float_to_bfloat      To the bits of a bf16, in a u32. It rounds to even, and keeps a NaN.
        simd_sum simd_max    Across the 32 lanes of a SIMD group, as are `simd_min` and
                             `simd_shuffle`.

    These read a thread's inputs, and appear only in the prologue:

        word                 The word of the argument block at a constant position.
        global_id local_id   Along a constant axis, as are `group_id`, `group_count` and
                             `group_size`.
        lane_id              It has no operand.
    """

    result: Value
    op: str
    operands: tuple[Operand, ...]


@internal
class Declare:
    """Defines a mutable value, which is visible to the end of the block, and initialises it."""

    variable: Value
    value: Operand
    # The program gave the variable no value, and the 0 in `value` only stands in for one.
    unwritten: bool = False


@internal
class Set:
    """Assigns to a mutable value."""

    variable: Value
    value: Operand


@internal
class Check:
    """Tests that `index < limit`. Both are u32 or both u64, so a negative index fails too.

    A failure is recorded as a fault at `site`. The thread goes on, but skips each access whose
    `Place` lists this check.
    """

    site: int  # 1 + a position in `KernelDescriptor.sites`
    index: Operand
    limit: Operand


@internal
class InRows:
    """Says that a place is element `number`, in C order, of a view whose rows are contiguous.

    `Place.index` is right without this. But the CPU can move a gang's elements as whole vectors if
    their numbers are consecutive, and a test of the first shows that they lie in one row.
    """

    number: Operand  # a u32
    axes: int
    word: int  # where the view's strides start in the argument block


@internal
class Place:
    """The element that a step accesses: `array[index]`. This is not a step itself."""

    array: Array
    index: Operand  # of the type `KernelDescriptor.offset`
    length: Operand  # the array's number of elements; a view's gaps count only for a `Prefetch`
    checks: tuple[Check, ...]  # earlier steps, all of which must have passed for the access to run
    subscripts: tuple[Operand, ...] = ()  # the indices as the program gave them, for messages
    in_rows: InRows | None = None

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (self.index, self.in_rows.number) if self.in_rows else (self.index,)


@internal
class Read:
    """Loads consecutive elements, extended to the results' type. A failed check gives zeros."""

    results: tuple[Value, ...]
    place: Place


@internal
class Write:
    """Stores consecutive elements, narrowed to the storage type, unless a check failed."""

    place: Place
    values: tuple[Operand, ...]


@internal
class Atomic:
    """An atomic read-modify-write. `result` is the old element, or 0 if a check failed."""

    result: Value
    op: AtomicOp
    place: Place
    operands: tuple[Operand, ...]


@internal
class Prefetch:
    """Hints that an element of a global array will be read. The index may be out of bounds."""

    place: Place


@internal
class Print:
    """Sends values to the host, for one of `KernelDescriptor.formats`."""

    format: int  # a position in those formats
    values: tuple[Operand, ...]


@internal
class Branch:
    """Runs `then` if the bool_ `condition` is true, and `otherwise` if it is false."""

    condition: Operand
    then: Block
    otherwise: Block


@internal
class Repeat:
    """A counted loop: `for counter in range(count)`. Both are unsigned, and `count` is fixed."""

    counter: Value
    count: Operand
    body: Block


@internal
class Forever:
    """A loop with no condition, which a `Jump` leaves."""

    body: Block
    # Whether a thread that has failed a check must leave before the next iteration. Its skipped
    # loads give 0, so the loop's own exit might never be taken.
    ends_on_fault: bool


@internal
class Jump:
    """Leaves or continues the innermost loop, or ends the thread."""

    keyword: str  # "break", "continue" or "return"


@internal
class Sync:
    """A workgroup barrier. Uniformity analysis has proved that every thread reaches it."""


@internal
class TileStep:
    """The base class of the steps on tiles, which are in `_tiles/steps.py`."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The scalars and the tiles that the step uses."""
        raise NotImplementedError

    @property
    def read(self) -> tuple[Tile, ...]:
        return tuple(x for x in self.operands if isinstance(x, Tile))

    @property
    def written(self) -> tuple[Tile, ...]:
        return ()

    @property
    def work(self) -> int:
        """A rough count of the whole workgroup's operations, by the time that the CPU takes."""
        return 0

    @property
    def operations(self) -> int:
        """The same, where each multiply-add counts in full."""
        return self.work


Step: TypeAlias = (
    Compute
    | Declare
    | Set
    | Check
    | Read
    | Write
    | Atomic
    | Prefetch
    | Print
    | Branch
    | Repeat
    | Forever
    | Jump
    | Sync
    | TileStep
)
Block: TypeAlias = tuple[Step, ...]
_WITHOUT_BLOCKS = (
    *(Compute, Declare, Set, Check, Read, Write, Atomic, Prefetch, Print),
    *(Jump, Sync, TileStep),
)


class Uniformity(IntEnum):
    """How a value differs between the threads that execute a step together.

    The order matters: a higher member promises less. For a branch or a loop, it is the uniformity
    of the decision to enter it or to repeat it.
    """

    GROUP = 0  # uniform in the whole workgroup
    SIMD = 1  # uniform in each SIMD group
    ALIGNED = 2  # base + lane, where base is uniform and a multiple of 32
    CONTIGUOUS = 3  # base + lane, where base is uniform
    VARYING = 4  # nothing is known

    @property
    def is_uniform(self) -> bool:
        """Whether every lane of a SIMD group has the same value."""
        return self <= Uniformity.SIMD


@dataclass(frozen=True, eq=False)
class KernelDescriptor:
    """A lowered kernel."""

    parameters: tuple[Parameter, ...]  # in slot order
    arrays: tuple[Array, ...]  # without the local arrays that became variables
    workgroup_size: tuple[int, int, int]  # only a default, unless the kernel is `cooperative`
    index: DType  # the type of ids and lengths: i32 or i64
    offset: DType  # the type of `Place.index`: i64 if `index` is, or if a view needs it
    fast_math: bool
    words: int  # the length of the argument block
    prologue: Block  # `Compute` steps that read the ids and the arguments; it runs before `body`
    body: Block
    sites: tuple[Site, ...]  # one for each `Check`
    formats: tuple[Format, ...]  # one for each `Print`
    locations: Mapping[Step, Location | None]  # for messages: the line that each step came from
    value_count: int  # every value's id is below this
    tiles: tuple[Tile, ...]  # those that the steps write
    stages: int | None  # from a `DeclareStages`
    has_barriers: bool  # true too if the program has tiles, since their steps may need barriers
    has_simd: bool  # whether any step is a SIMD reduction or shuffle

    # From uniformity analysis, for every emitter.
    uniformities: Mapping[Value, Uniformity] = field(default_factory=dict)
    # How widely threads agree on running each iteration of a loop. An emitter that ends the loop
    # after a fault must keep that agreement, since the loop may hold a barrier or SIMD operation.
    loop_uniformities: Mapping[Forever, Uniformity] = field(default_factory=dict)

    # For the CPU emitter only, which runs a gang of threads in lockstep under a lane mask.
    # The gang's size in a cooperative kernel, which uniformity analysis took as the size of a SIMD
    # group. It is SIMD_WIDTH, or 8 or 16 if that keeps each gang in one row of the workgroup.
    lockstep: int = SIMD_WIDTH
    # The assignments that need the mask: they stand in a divergent branch or loop, and their
    # variable is declared outside it, so the inactive lanes must keep their old values.
    partial_sets: frozenset[Set] = frozenset()
    # The loops whose lanes may disagree on the trip count, or on taking a `Jump`.
    divergent_loops: frozenset[Repeat | Forever] = frozenset()

    # What `Toolchain.plan_tiles` has decided, for its own emitter.
    tile_plan: object = None

    @property
    def cooperative(self) -> bool:
        """Whether threads communicate. If so, every group has exactly `workgroup_size`."""
        shares = any(array.space is Space.SHARED for array in self.arrays)
        return shares or self.has_barriers or self.has_simd

    def location_of(self, tile: Tile) -> Location | None:
        """The line that first writes a tile."""
        steps = (s for s in walk(self.body) if isinstance(s, TileStep) and tile in s.written)
        return self.locations.get(next(steps))


def blocks_of(step: Step) -> tuple[Block, ...]:
    """The blocks directly inside a step."""
    if isinstance(step, _WITHOUT_BLOCKS):
        return ()
    if isinstance(step, Branch):
        return step.then, step.otherwise
    if isinstance(step, Repeat | Forever):
        return (step.body,)
    assert_never(step)


def inputs_of(step: Step) -> tuple[Operand, ...]:
    """The operands that a step uses, apart from its inner blocks. A `Set` uses its variable.

    For a `TileStep` these are only the scalars, and `results_of` gives nothing.
    """
    match step:
        case Compute(_, _, operands) | Print(_, operands):
            return operands
        case Declare(_, value) | Branch(value) | Repeat(_, value):
            return (value,)
        case Set(a, b) | Check(_, a, b):
            return a, b
        case Read(_, place) | Prefetch(place):
            return place.inputs
        case Write(place, operands) | Atomic(_, _, place, operands):
            return *place.inputs, *operands
        case TileStep():
            return tuple(x for x in step.operands if not isinstance(x, Tile))
        case Forever() | Jump() | Sync():
            return ()
        case _:
            assert_never(step)


def results_of(step: Step) -> tuple[Value, ...]:
    """The values that a step defines, apart from its inner blocks."""
    match step:
        case Compute(result) | Declare(result) | Atomic(result) | Repeat(result):
            return (result,)
        case Read(results):
            return results
        case Set() | Check() | Write() | Prefetch() | Print():
            return ()
        case Branch() | Forever() | Jump() | Sync() | TileStep():
            return ()
        case _:
            assert_never(step)


def can_repeat(body: Block) -> bool:
    """Whether a loop with this body might start a second iteration.

    A body that ends in `break` or `return`, and has no `continue`, cannot. The front end uses such
    a loop as a forward jump, for a helper's early return.
    """
    ends = bool(body) and isinstance(body[-1], Jump)
    return not ends or any(isinstance(s, Jump) and s.keyword == "continue" for s in walk(body))


def walk(block: Sequence[Step]) -> Iterator[Step]:
    """Every step, including those of inner blocks, in source order."""
    stack = list(reversed(block))
    while stack:
        step = stack.pop()
        yield step
        for inner in reversed(blocks_of(step)):
            stack.extend(reversed(inner))
