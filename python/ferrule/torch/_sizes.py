"""Gives a trace's symbolic sizes the values that they have in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ferrule.torch._graph.nodes import Unsupported
from ferrule.torch._tracing import Traced

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Sizes:
    """Dynamo passes each symbol as an argument of the graph: `symbols`, here with `values`."""

    def __init__(self, symbols: Sequence[Any], values: Sequence[Any]) -> None:
        pairs = zip(symbols, values, strict=True)
        self._values = {s.node._expr: value for s, value in pairs if isinstance(s, SYMBOLIC)}
        self._bound = {symbol: sympy.sympify(value) for symbol, value in self._values.items()}

    def __call__(self, value: Any) -> Any:
        """Anything but a symbolic number stays as it is."""
        if not isinstance(value, SYMBOLIC):
            return value
        expression = value.node._expr
        if expression not in self._values:
            known = expression.xreplace(self._bound)
            if known.free_symbols:  # Dynamo drops a symbol that it found equal to another value
                known = value.node.shape_env.replace(known).xreplace(self._bound)
            if known.free_symbols:
                raise Unsupported(f"the size {expression}, which no argument gives")
            self._values[expression] = value.node.pytype(known)
        return self._values[expression]

    def varying(self) -> set[int]:
        """The values so far, which another call may not have."""
        return set(self._values.values())

    def of(self, traced: Traced) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """The shape, the strides and the offset."""
        return tuple(map(self, traced.shape)), tuple(map(self, traced.strides)), self(traced.offset)
