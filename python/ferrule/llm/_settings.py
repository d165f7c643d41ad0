"""Reads the values of config.json, and refuses one of the wrong kind by name."""

import math
from collections.abc import Mapping
from typing import Any


class Settings:
    """A JSON object in which null counts as absent. A bad value is a `ValueError`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name, default)
        if value is None:
            raise ValueError(f"{name} is missing; add it")
        return value

    def whole(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if not _is_number(value) or value < least or value % 1:
            raise ValueError(f"{name} is {value!r}; it must be a whole number of at least {least}")
        return int(value)

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if not _is_number(value) or value <= 0:
            raise ValueError(f"{name} is {value!r}; it must be a number above 0")
        return float(value)

    def positives(self, name: str, count: int) -> list[float]:
        values = self.get(name)
        fits = isinstance(values, list) and len(values) == count
        if not fits or not all(_is_number(value) and value > 0 for value in values):
            raise ValueError(f"{name} must be a list of {count} numbers above 0")
        return list(values)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise ValueError(f"{name} is {value!r}; it must be true or false, unquoted")
        return bool(value)

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise ValueError(f"{name} is {value!r}; it must be an object or null")
        return Settings(value).values

    def each_layer(self, name: str, layers: int, choices: tuple[Any, ...]) -> list[Any]:
        values = self.get(name)
        fits = isinstance(values, list) and len(values) >= layers
        if not fits or not all(value in choices for value in values):
            either = " or ".join(map(repr, choices))
            raise ValueError(f"{name} must list {either} for each of the {layers} layers")
        return list(values[:layers])


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
