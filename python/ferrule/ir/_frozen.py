"""The decorators that make the IR's classes immutable.

Give each decorated class a docstring. `dataclasses` would otherwise generate one from the class's
signature, which slows the import.
"""

import dataclasses
from operator import attrgetter
from typing import Any, TypeVar, cast, dataclass_transform

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: _Class) -> _Class:
    """Makes a frozen dataclass with slots. A list passed for a tuple field becomes a tuple."""
    sequences = [
        name for name, kind in cls.__annotations__.items() if str(kind).startswith("tuple")
    ]

    def freeze(self: Any) -> None:
        freeze_lists(self, *sequences)

    if sequences:
        cls.__post_init__ = freeze  # type: ignore[attr-defined]
    made: Any = dataclasses.dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)
    # Closures, because `dataclasses` would compile three methods per class and slow the import.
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
    """Makes a dataclass for the compiler's own records, which compare and hash by identity.

    Only mypy treats the class as frozen: a truly frozen one is slower to define and to construct.
    """
    return cast(_Class, dataclasses.dataclass(slots=True, eq=False)(cls))


def freeze_lists(owner: object, *names: str) -> None:
    """Turns each named field of a frozen dataclass into a tuple, if the field holds a list."""
    for name in names:
        if isinstance(value := getattr(owner, name), list):
            object.__setattr__(owner, name, tuple(value))
