"""The memory that a program declares. Enum values are wire tags: never renumber one."""

from __future__ import annotations

from enum import Enum

from ferrule._dtypes import DType, _Scalar
from ferrule.ir._frozen import frozen
from ferrule.ir._predicates import ShapePredicate


class MemoryKind(Enum):
    GLOBAL = 0  # a tensor that the kernel may write
    SHARED = 1  # one array per workgroup
    UNIFORM = 2  # a small tensor that every thread reads
    LOCAL = 3  # one array per thread
    READONLY = 4  # a tensor that the kernel only reads
    PERSISTENT = 5  # storage outside the device; no backend lowers it
    PUSH = 6  # a scalar


class Access(Enum):
    READ_ONLY = 0
    READ_WRITE = 1
    WRITE_ONLY = 2


class LinearType(Enum):
    """How often a thread may access a buffer, on every path through the body."""

    UNRESTRICTED = 0
    LINEAR = 1  # exactly once
    AFFINE = 2  # at most once
    RELEVANT = 3  # at least once


class BYTES(_Scalar, tag=12, kind="u", numpy="uint8", itemsize=1):
    """An opaque element. With `bytes_extraction` it is loaded and stored as u8."""


BYTES.__module__ = "ferrule.ir"


@frozen
class BufferDecl:
    """A parameter, whose slot is `binding`, or a shared or local array, which has no slot.

    A `count` of 0 leaves the size to the dispatch. The last three fields only make validation
    stricter, and never reach generated code.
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
        """Whether `count` reaches generated code, and so the digest."""
        return self.kind in (MemoryKind.SHARED, MemoryKind.LOCAL)


def digested(decl: BufferDecl) -> BufferDecl:
    """All that the digest covers, and all that lowering is shown."""
    count = decl.count if decl.has_static_element_count else 0
    return BufferDecl(decl.name, decl.binding, decl.access, decl.kind, decl.element, count)
