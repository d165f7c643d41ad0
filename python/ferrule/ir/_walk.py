"""Visits every node of a body without recursion."""

from collections.abc import Iterator, Sequence

from ferrule.ir._nodes import Expr, Stmt

_NODES = (Stmt, *Expr.__args__)


def nodes(body: Sequence[Stmt], *, into_blocks: bool = True) -> Iterator[Stmt | Expr]:
    """Pre-order, in source order. `into_blocks=False` skips the statements nested in `body`'s."""
    stack: list[Stmt | Expr] = list(reversed(body))
    entered = _NODES if into_blocks else _NODES[1:]
    while stack:
        yield (node := stack.pop())
        for name in reversed(node.__match_args__):
            part = getattr(node, name)
            if isinstance(part, _NODES):
                stack.append(part)
            elif isinstance(part, tuple) and part and isinstance(part[0], entered):
                stack += reversed(part)
