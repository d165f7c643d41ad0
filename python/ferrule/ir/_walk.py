"""Visits every node of a body without recursion."""

from collections.abc import Iterator, Sequence

from ferrule.ir._nodes import Expr, Stmt


def nodes(body: Sequence[Stmt]) -> Iterator[Stmt | Expr]:
    stack: list[object] = list(body)
    while stack:
        node = stack.pop()
        if isinstance(node, tuple):
            stack.extend(node)
        elif isinstance(node, Stmt | Expr):
            yield node
            stack.extend(getattr(node, name) for name in node.__match_args__)
