"""The values that a kernel's outer names had when it was defined.

A kernel may be translated long after its `def`, once for each specialisation. By then a loop may
have rebound its globals and closed-over variables, and those of its helpers.
"""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

from ferrule._lang import values as v
from ferrule._lang.source import UNBOUND, Helper, Source
from ferrule.errors import ProgramError


class Snapshot:
    """Holds only what the functions name. Whatever it lacks is read when it is needed."""

    def __init__(self) -> None:
        self._sources: dict[Source, Source] = {}
        # By an object's id and the attribute's name. The entry holds the object, to keep its id.
        self._attributes: dict[tuple[int, str], tuple[object, Any]] = {}
        self._attribute_names: set[str] = set()  # each that any of the functions has after a dot
        self._objects: dict[int, object] = {}  # by id: each value that has attributes of its own
        self.has_assert = False

    @staticmethod
    def of(source: Source) -> Snapshot:
        """Notes the outer names that a kernel uses, their attributes, and its helpers' too."""
        snapshot = Snapshot()
        snapshot._take(source)
        snapshot._take_stored_attributes()
        return snapshot

    def including(self, constants: Iterable[Any]) -> Snapshot:
        """A copy that also has the helpers and the attributes of `constants`, as they are now."""
        wider = Snapshot()
        vars(wider).update({name: copy.copy(table) for name, table in vars(self).items()})
        wider._kept(tuple(constants))
        wider._take_stored_attributes()
        return wider

    def source(self, source: Source) -> Source:
        """The function with its outer names as they were."""
        return self._sources.get(source, source)

    def attribute(self, owner: object, name: str) -> Any:
        """The value of a constant's attribute as it was, or `UNBOUND` if it has none."""
        if entry := self._attributes.get((id(owner), name)):
            return entry[1]
        return v.from_python(getattr(owner, name, UNBOUND))

    def _take(self, source: Source) -> None:
        if source in self._sources:
            return
        names: dict[str, Any] = {}
        self._sources[source] = source.with_outer_names(names)
        outer, local = source.outer_names(), source.scopes.locals

        def by_name(name: str) -> Any:
            if name not in names and (value := outer.get(name, UNBOUND)) is not UNBOUND:
                names[name] = self._kept(v.from_python(value))
            return names.get(name, UNBOUND)

        def by_path(node: ast.AST) -> Any:
            if isinstance(node, ast.Name) and node.id not in local:
                return by_name(node.id)
            if not isinstance(node, ast.Attribute) or (owner := by_path(node.value)) is UNBOUND:
                return UNBOUND
            if (value := self.attribute(owner, node.attr)) is not UNBOUND:
                self._attributes[id(owner), node.attr] = owner, self._kept(value)
            return value

        function = source.function
        self._kept((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        for node in ast.walk(source.tree):
            self.has_assert |= isinstance(node, ast.Assert)
            if isinstance(node, ast.Attribute):
                self._attribute_names.add(node.attr)
            # A property may raise anything, and it may stand in a branch that is never translated.
            with suppress(Exception):
                by_path(node)
                for name in _quoted_names(node):
                    by_name(name)

    def _take_stored_attributes(self) -> None:
        """For an object that is reached through a local, an index or a helper's parameter.

        Which attribute belongs to which object is then unknown, so no property may be run.
        """
        while missing := [
            (owner, name)
            for owner in self._objects.values()
            for name in self._attribute_names & vars(owner).keys()
            if (id(owner), name) not in self._attributes
            and not hasattr(type(vars(owner)[name]), "__get__")
        ]:
            for owner, name in missing:
                self._attributes[id(owner), name] = owner, self._kept(self.attribute(owner, name))

    def _kept(self, value: Any) -> Any:
        """Takes in each helper and object that `value` is or holds, and returns `value`."""
        if isinstance(value, Helper):
            with suppress(ProgramError):  # unreadable source is reported if the helper is called
                self._take(value._source)
        elif isinstance(value, tuple):
            for item in value:
                self._kept(item)
        elif hasattr(value, "__dict__") and not isinstance(value, ModuleType):
            self._objects[id(value)] = value
        return value


def _quoted_names(node: ast.AST) -> list[str]:
    """The words of the node's annotation, if that is a string."""
    annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
    text = annotation.value if isinstance(annotation, ast.Constant) else None
    return re.findall(r"\w+", text) if isinstance(text, str) else []
