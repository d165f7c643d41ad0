"""The decorators that make the IR's classes immutable."""

import dataclasses
from operator import attrgetter
from typing import Any, TypeVar, cast, dataclass_transform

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
    cls.__doc__ = cls.__doc__ or cls.__name__
    made: Any = dataclasses.dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)
    # dataclasses would compile these three for each class, which is much of the time to import.
    names = [field.name for field in dataclasses.fields(made) if field.compare]
    key = attrgetter("__class__", *names)
    made.__eq__ = lambda a, b: key(a) == key(b) if type(a) is type(b) else NotImplemented
    made.__hash__ = lambda self: hash(key(self))
    made.__repr__ = lambda self: (
        f"{made.__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
    )
    return cast(_Class, made)


@dataclass_transform(frozen_default=True, eq_default=False)
def internal(cls: _Class) -> _Class:
    """Compared by identity, and frozen only to mypy, which makes it quick to define and build."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or dataclasses would work one out, slowly
    return cast(_Class, dataclasses.dataclass(slots=True, eq=False)(cls))


def freeze_lists(owner: object, *names: str) -> None:
    for name in names:
        if isinstance(value := getattr(owner, name), list):
            object.__setattr__(owner, name, tuple(value))
