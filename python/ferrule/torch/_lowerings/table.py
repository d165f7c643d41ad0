"""The table of lowerings, by the name of ATen's op.

A lowering takes the `Layout` of the result, or a list of them, and then the op's arguments in the
order of its schema, with a `View` for each tensor. It gives a view for each result, which may have
another layout. If the op writes in place, the lowering gives its first argument's new node.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Lowering(NamedTuple):
    lower: Callable[..., Any]
    # Takes the same arguments with PyTorch's fake tensors. An op that it declines is decomposed.
    accepts: Callable[..., bool] | None


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    *names: str, when: Callable[..., bool] | None = None
) -> Callable[[_Function], _Function]:
    """A name is of one overload, such as "max.dim", or of all the others, such as "max"."""

    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(names, Lowering(function, when)))
        return function

    return register
