"""The options of `@fr.kernel`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule._dtypes import DType, as_dtype, i32
from ferrule.errors import ProgramError
from ferrule.ir._layout import check_workgroup

DEFAULTS: dict[str, Any] = {
    "workgroup_size": 256,
    "checked": True,
    "fast_math": False,
    "index": i32,
}


class _NotGiven(str):
    """Shows an option's default in a signature."""

    __repr__ = str.__str__


# The default arguments of `fr.kernel`, which no caller can give.
NOT_GIVEN: dict[str, Any] = {name: _NotGiven(repr(value)) for name, value in DEFAULTS.items()}


@dataclass(frozen=True)
class Options:
    """The options as `ir.Program` has them."""

    workgroup_size: tuple[int, int, int]
    checked: bool
    fast_math: bool
    index: DType

    @staticmethod
    def of(values: Mapping[str, Any]) -> Options:
        """Takes values that `checked_option` returned, and ignores other keys."""
        size = three_axes(values["workgroup_size"])
        return Options(size, values["checked"], values["fast_math"], values["index"])


def checked_option(name: str, value: Any) -> Any:
    """An option's value in its plain type. A workgroup size stays a number or a tuple, as given."""
    if name == "workgroup_size":
        size = three_axes(value)
        return size[: len(value)] if isinstance(value, Sequence) else size[0]
    try:
        return as_dtype(value) if name == "index" else bool(value)
    except TypeError as error:
        raise TypeError(
            f"{name} is an option of fr.kernel: {error}; a constant of your own needs another name"
        ) from None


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
