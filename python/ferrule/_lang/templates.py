"""A kernel's function together with the choices that make a `Program` of it.

There are three kinds of choice: an option of `@fr.kernel`, the type of a parameter annotated `Any`,
and the value of a keyword-only parameter, which is a *constant*. A kernel with a choice still open
is a *template*.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ferrule._dtypes import DType, as_dtype
from ferrule._lang.annotations import ArrayType, scalar_type
from ferrule._lang.options import DEFAULTS, Options, checked_option
from ferrule._lang.snapshot import Snapshot
from ferrule._lang.source import Source
from ferrule._lang.translate import parameter_types, translate
from ferrule.errors import BindError, ProgramError
from ferrule.ir import Program


class Definition:
    """What all specialisations of one function share. The function is parsed at first use."""

    def __init__(self, function: Callable[..., None], options: Mapping[str, Any]) -> None:
        """`options` has those that the decorator was given."""
        self.source = Source(function)
        self.kernels: dict[Hashable, Any] = {}  # each specialisation, by `Choices.key`
        self._options = options

    @cached_property
    def parameters(self) -> dict[str, ArrayType | DType | None]:
        """The type of each positional parameter. None is a scalar annotated `Any`."""
        return parameter_types(self.source)

    @cached_property
    def generic(self) -> list[str]:
        """The parameters whose annotation has `Any`."""
        kinds = self.parameters.items()
        return [name for name, kind in kinds if getattr(kind, "element", kind) is None]

    @cached_property
    def constants(self) -> list[str]:
        return [parameter.arg for parameter in self.source.tree.args.kwonlyargs]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The value of each option, and of each constant that has a default.

        The default of a constant that is named after an option is also that option's default.
        """
        own = (self.source.function.__kwdefaults__ or {}).items()
        defaults = {name: checked_option(name, x) if name in DEFAULTS else x for name, x in own}
        return {**DEFAULTS, **defaults, **self._options}


@dataclass(frozen=True, eq=False)
class Choices:
    """The choices that have been made so far, beyond the definition's defaults."""

    definition: Definition
    snapshot: Snapshot = field(default_factory=Snapshot)
    dtypes: Mapping[str, DType] = field(default_factory=dict)  # by parameter
    values: Mapping[str, Any] = field(default_factory=dict)  # of options and constants

    def extended(self, name: str, given: Mapping[str, Any]) -> Choices:
        """These choices with those in `given` added or replaced. `name` is the kernel's."""
        definition, dtypes, values = self.definition, dict(self.dtypes), dict(self.values)
        for keyword, value in given.items():
            if keyword in definition.generic:
                dtypes[keyword] = _dtype(keyword, value, definition.parameters[keyword])
            elif keyword in DEFAULTS:
                values[keyword] = checked_option(keyword, value)
            elif keyword in definition.constants:
                values[keyword] = _hashable(keyword, value)
            else:
                raise ProgramError(self._refusal(name, keyword))
        return Choices(definition, self.snapshot, dtypes, values)

    def with_constants_as_they_are(self) -> Choices:
        """These choices, unaffected by later changes to the helpers and objects among them."""
        return replace(self, snapshot=self.snapshot.including(self.values.values()))

    def _refusal(self, name: str, keyword: str) -> str:
        definition = self.definition
        if keyword in definition.parameters:
            return (
                f"{keyword!r} is an argument of {name}'s dispatches, and its type is fixed; "
                "annotate it with Any to choose its type, or put it after * to make it a constant"
            )
        known = dict.fromkeys((*definition.constants, *definition.generic, *DEFAULTS))
        return f"{name} has no constant {keyword!r}; specialize takes {', '.join(known)}"

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return {**self.definition.defaults, **self.values}

    @cached_property
    def key(self) -> Hashable:
        """Equal for choices that give the same kernel, however they were spelled or ordered."""
        constants, settings = self.definition.constants, self._settings
        return (
            Options.of(settings),
            tuple(self.dtypes.get(name) for name in self.definition.generic),
            tuple(_identity(settings[name]) if name in settings else None for name in constants),
        )

    @cached_property
    def open_constants(self) -> list[str]:
        return [name for name in self.definition.constants if name not in self._settings]

    @cached_property
    def open_types(self) -> list[str]:
        return [name for name in self.definition.generic if name not in self.dtypes]

    @cached_property
    def open_arrays(self) -> list[str]:
        return [name for name in self.open_types if self.definition.parameters[name]]

    @property
    def are_complete(self) -> bool:
        return not (self.open_types or self.open_constants)

    @property
    def options_in_code(self) -> tuple[str, ...]:
        """The options, other than `index`, that only another translation can change."""
        named = tuple(name for name in DEFAULTS if name in self.definition.constants)
        return (*named, "checked") if self.snapshot.has_assert else named

    def dtypes_from(self, name: str, arguments: Sequence[DType | None]) -> dict[str, DType]:
        """A template's open types, from a dispatch's arguments. Raises if a choice stays open."""
        if self.open_constants:
            raise ProgramError(self._what_is_open(name, self.open_constants))
        parameters = self.definition.parameters
        if scalars := [x for x in self.open_types if x not in self.open_arrays]:
            raise BindError(self._what_is_open(name, scalars, "only a tensor gives its type"))
        if not arguments:
            raise BindError(self._what_is_open(name, self.open_types, "no tensors are given here"))
        if len(arguments) != len(parameters):
            raise BindError(
                f"{name} takes {len(parameters)} arguments ({', '.join(parameters)}), but got "
                f"{len(arguments)}; pass one for each, and give constants to {name}.specialize"
            )
        found = {x: dtype for x, dtype in zip(parameters, arguments, strict=False) if dtype}
        if untyped := [x for x in self.open_types if x not in found]:
            raise BindError(self._what_is_open(name, untyped, "only a tensor gives its type"))
        return {x: found[x] for x in self.open_types}

    def _what_is_open(self, name: str, missing: Sequence[str], reason: str = "") -> str:
        needs = (
            f"{'a type for' if x in self.open_types else 'the constant'} {x!r}" for x in missing
        )
        keywords = (f"{x}={'fr.f32' if x in self.open_types else '...'}" for x in missing)
        return (
            f"{name} is a template that still needs {' and '.join(needs)}"
            f"{reason and f', and {reason}'}; use {name}.specialize({', '.join(keywords)})"
        )

    def program(self, name: str) -> Program:
        """Translates the function. Raises `ProgramError` if a choice is open."""
        if not self.are_complete:
            raise ProgramError(self._what_is_open(name, self.open_constants + self.open_types))
        definition, types = self.definition, {}
        for parameter, kind in definition.parameters.items():
            if dtype := self.dtypes.get(parameter):
                kind = replace(kind, element=dtype) if isinstance(kind, ArrayType) else dtype
            assert kind
            types[parameter] = kind
        constants = {name: self._settings[name] for name in definition.constants}
        options = Options.of(self._settings)
        try:
            return translate(definition.source, self.snapshot, options, types, constants)
        except ProgramError as error:
            if given := {**self.dtypes, **self.values}:
                keywords = ", ".join(f"{keyword}={x!r}" for keyword, x in given.items())
                error.add_note(f"  in {name}.specialize({keywords})")
            raise


def _dtype(parameter: str, value: Any, kind: object) -> DType:
    """A scalar may also be given `int`, `float` or `bool`, as in its annotation."""
    try:
        return (scalar_type(value) if kind is None else None) or as_dtype(value)
    except (TypeError, BindError) as error:
        raise ProgramError(f"specialize takes the type of {parameter!r}: {error}") from None


def _hashable(name: str, value: Any) -> Any:
    with suppress(TypeError):
        hash(value)
        return value
    raise ProgramError(
        f"the constant {name!r} is a {type(value).__name__} that cannot be hashed, and specialize "
        "remembers its constants; use a tuple for a list, and pass an array as a tensor"
    )


def _identity(value: Any) -> object:
    """A key that tells apart constants that are equal, as 1, 1.0 and True or 0.0 and -0.0 are."""
    if isinstance(value, tuple):
        return type(value), *map(_identity, value)
    if isinstance(value, float):
        return type(value), struct.pack("d", value)
    if isinstance(value, int | str | type):
        return type(value), value
    try:
        hash(value)
    except TypeError:  # a default, which its function keeps alive
        return id(value)
    return type(value), value, repr(value)  # the text shows the fields of a dataclass, for one
