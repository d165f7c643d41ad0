"""The operators that a tensor lacks, each with an error that says what to use."""

from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)
_BINARY = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNARY = {"neg": "-", "abs": "abs()", "invert": "~"}


def without_arithmetic(cls: _Class) -> _Class:
    """A class decorator that gives the class those operators."""
    reflected = {f"r{name}": symbol for name, symbol in _BINARY.items()}
    for name, symbol in (_BINARY | reflected | _COMPARISONS | _UNARY).items():
        setattr(cls, f"__{name}__", _refusal(cls, symbol))
    return cls


def _refusal(cls: type, symbol: str) -> Callable[..., Any]:
    def refuse(self: object, other: object = 0) -> Any:
        """Raises `TypeError`: a tensor has no arithmetic."""
        # Another library's array may take the operation, as NumPy's does, by reading the tensor.
        if type(other) not in (int, float, bool) and not isinstance(other, cls):
            return NotImplemented
        raise TypeError(
            f"a tensor has no {symbol}, since ferrule is not an array library; record an op from "
            "ferrule.ops or a kernel of your own, or compute on the host with t.numpy()"
        )

    return refuse
