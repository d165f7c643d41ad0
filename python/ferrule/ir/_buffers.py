"""The memory that a program declares. Enum values are wire tags: never renumber one."""

from dataclasses import dataclass
from enum import Enum

from ferrule._dtypes import DType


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


@dataclass(frozen=True, slots=True)
class BufferDecl:
    """A parameter, whose slot is `binding`, or a shared or local array, which has no slot.

    A shared array with a `count` of 0 takes its size from the dispatch.
    """

    name: str
    binding: int
    access: Access
    kind: MemoryKind
    element: DType
    count: int = 0

    @property
    def has_static_element_count(self) -> bool:
        """Whether `count` reaches generated code, and so the digest."""
        return self.kind in (MemoryKind.SHARED, MemoryKind.LOCAL)
