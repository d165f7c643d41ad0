"""The values that a kernel's outer names had when it was defined.

A kernel may be translated long after its `def`, once for each specialisation. By then a loop may
have rebound its globals and closed-over variables, and those of its helpers.
"""

from __future__ import annotations

import ast
import re
from contextlib import suppress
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

    def source(self, source: Source) -> Source:
        """The function with its outer names as they were."""
        return self._sources.get(source, source)

    def attribute(self, owner: object, name: str) -> Any:
        """The value of a constant's attribute as it was, or `UNBOUND` if it has none."""
        if entry := self._attributes.get((id(owner), name)):
            return entry[1]
        return v.from_python(getattr(owner, name, UNBOUND))

    def take(self, source: Source) -> None:
        """Notes the outer names that a function uses, their attributes, and its helpers' too."""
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
            # A property may raise anything, and it may stand in a branch that is never translated.
            with suppress(Exception):
                by_path(node)
                for name in _quoted_names(node):
                    by_name(name)

    def _kept(self, value: Any) -> Any:
        """Takes in each helper that `value` is or holds, and returns `value`."""
        if isinstance(value, Helper):
            with suppress(ProgramError):  # unreadable source is reported if the helper is called
                self.take(value._source)
        elif isinstance(value, tuple):
            for item in value:
                self._kept(item)
        return value


def _quoted_names(node: ast.AST) -> list[str]:
    """The words of the node's annotation, if that is a string."""
    annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
    text = annotation.value if isinstance(annotation, ast.Constant) else None
    return re.findall(r"\w+", text) if isinstance(text, str) else []
