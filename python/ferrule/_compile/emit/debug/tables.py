"""What the checker is told about a kernel. csrc/core/seam/debug_info.h explains the fields."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from ferrule._dtypes import DType, f32
from ferrule.ir._nodes import Location


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2


@dataclass(frozen=True, slots=True)
class DebugArray:
    name: str
    space: Space
    itemsize: int
    is_written: bool
    slot: int
    word: int
    extents: tuple[int, ...]


class Kind(IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC = 2
    VARIABLE = 3
    USE = 4
    BARRIER = 5
    YIELD = 6
    SIMD_SUM = 7
    SIMD_MAX = 8
    SIMD_MIN = 9
    SIMD_SHUFFLE = 10


@dataclass(frozen=True, slots=True)
class DebugSite:
    kind: Kind
    location: Location | None
    array: int = 0
    width: int = 1
    dtype: DType = f32
    variable: str = ""


@dataclass(frozen=True)
class DebugInfo:
    arrays: tuple[DebugArray, ...]
    sites: tuple[DebugSite, ...]
    saved_words: int
