"""The options of `@fr.kernel`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ferrule._dtypes import DType, i32
from ferrule.errors import ProgramError
from ferrule.ir._layout import check_workgroup


@dataclass(frozen=True)
class Options:
    """Each is also a field of `ir.Program`."""

    workgroup_size: tuple[int, int, int] = (256, 1, 1)
    checked: bool = True
    fast_math: bool = False
    index: DType = i32


def three_axes(size: int | Sequence[int]) -> tuple[int, int, int]:
    """Checks a workgroup size, and pads it with ones to (x, y, z)."""
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    if not all(hasattr(extent, "__index__") for extent in sizes):
        raise TypeError(f"workgroup_size must be an integer or a tuple of them, not {size!r}")
    if not 1 <= len(sizes) <= 3:
        raise ProgramError(f"workgroup_size is {size}; it must have 1 to 3 dimensions")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    check_workgroup((x, y, z))
    return x, y, z
