"""The memory that a program declares. Enum values are wire tags: never renumber one."""

from __future__ import annotations

from enum import Enum

from ferrule._dtypes import DType, _Scalar
from ferrule.ir._frozen import frozen
from ferrule.ir._predicates import ShapePredicate


class MemoryKind(Enum):
    """Where a buffer lives, and who provides it.

    Attributes:
        GLOBAL: A tensor parameter that the kernel may write, as `fr.Out` and `fr.InOut` are.
        SHARED: An array for each workgroup, as `fr.shared` makes.
        UNIFORM: A small tensor parameter that every thread reads. It is compiled as `READONLY` is.
        LOCAL: An array for each thread, as `fr.local` makes.
        READONLY: A tensor parameter that the kernel only reads, as `fr.In` is.
        PERSISTENT: Storage outside the device. Validation refuses it, since no backend supports it.
        PUSH: A scalar parameter (a push constant).
    """

    GLOBAL = 0
    SHARED = 1
    UNIFORM = 2
    LOCAL = 3
    READONLY = 4
    PERSISTENT = 5
    PUSH = 6


class Access(Enum):
    """How a kernel uses a buffer. Dispatches are ordered by these, so that they do not race.

    A `GLOBAL` buffer may have any access. A `SHARED` or `LOCAL` one must be `READ_WRITE`, and the
    other kinds must be `READ_ONLY`.

    Attributes:
        READ_ONLY: The kernel only reads it, as with `fr.In`.
        READ_WRITE: The kernel reads and writes it, as with `fr.InOut`.
        WRITE_ONLY: The kernel writes it, as with `fr.Out`. Unwritten elements keep their values.
    """

    READ_ONLY = 0
    READ_WRITE = 1
    WRITE_ONLY = 2


class LinearType(Enum):
    """How often a thread may access a buffer. Validation checks every path through the body.

    Each load, store and atomic is one access. Validation assumes that either side of a branch may
    run, and that a loop may repeat any number of times, whatever its bounds.

    Attributes:
        UNRESTRICTED: Any number of times.
        LINEAR: Exactly once.
        AFFINE: At most once.
        RELEVANT: At least once.
    """

    UNRESTRICTED = 0
    LINEAR = 1
    AFFINE = 2
    RELEVANT = 3


class BYTES(_Scalar, tag=12, kind="u", numpy="uint8", itemsize=1):
    """The element type of a buffer of opaque bytes.

    A program may load and store the elements, as u8, only if the buffer's declaration has
    `bytes_extraction=True`.
    """


@frozen
class BufferDecl:
    """Declares a kernel's parameter, or one of its shared or local arrays.

    The last three fields only make validation stricter, and never change the generated code.

    Attributes:
        name: How the body refers to the buffer. It must be unique in the program.
        binding: A parameter's slot, which is its position among a dispatch's arguments. The slots
            must count from 0 with no gap. Shared and local arrays have no slot, and do not use it.
        access: Whether the kernel reads the buffer, writes it, or both.
        kind: Where the buffer lives.
        element: The type of each element, or of a scalar: a dtype such as `fr.f32`, or `BYTES`.
        count: How many elements a shared or local array has. For a shared array, 0 leaves the size
            to the dispatch. A tensor's size always comes from the dispatch, so its `count`, if not
            0, is only tested against `shape_predicate`.
        bytes_extraction: Whether the body may load and store elements of type `BYTES`.
        linear_type: How often a thread may access the buffer.
        shape_predicate: A condition on the number of elements, or None. A dispatch whose tensor
            does not meet it raises `BindError`.
    """

    name: str
    binding: int
    access: Access
    kind: MemoryKind
    element: DType
    count: int = 0
    bytes_extraction: bool = False
    linear_type: LinearType = LinearType.UNRESTRICTED
    shape_predicate: ShapePredicate | None = None

    @property
    def has_static_element_count(self) -> bool:
        """Whether this is a shared or local array, whose `count` is compiled in and digested."""
        return self.kind in (MemoryKind.SHARED, MemoryKind.LOCAL)


def digested(decl: BufferDecl) -> BufferDecl:
    """A copy with only the fields that the digest covers. Lowering sees only such copies."""
    count = decl.count if decl.has_static_element_count else 0
    return BufferDecl(decl.name, decl.binding, decl.access, decl.kind, decl.element, count)
