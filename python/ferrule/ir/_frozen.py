"""The decorator that makes the IR's classes deeply immutable."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: _Class) -> _Class:
    """A frozen dataclass with slots, which keeps a list given for a tuple as a tuple."""
    sequences = [
        name for name, kind in cls.__annotations__.items() if str(kind).startswith("tuple")
    ]

    def freeze(self: Any) -> None:
        freeze_lists(self, *sequences)

    if sequences:
        cls.__post_init__ = freeze  # type: ignore[attr-defined]
    return dataclasses.dataclass(frozen=True, slots=True)(cls)  # type: ignore[return-value]


def freeze_lists(owner: object, *names: str) -> None:
    for name in names:
        if isinstance(value := getattr(owner, name), list):
            object.__setattr__(owner, name, tuple(value))
