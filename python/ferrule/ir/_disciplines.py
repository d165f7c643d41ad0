"""Enforces the fields of a `BufferDecl` that only restrict how the buffer is used.

They are `bytes_extraction`, `linear_type` and `shape_predicate`. The digest leaves them out, so
they are checked here and hidden from lowering.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ferrule.errors import ProgramError
from ferrule.ir import _nodes as n
from ferrule.ir._buffers import BYTES, BufferDecl, LinearType, MemoryKind
from ferrule.ir._predicates import accepts, flatten
from ferrule.ir._tiles.nodes import TileDequantize, TileLoad, TileStore
from ferrule.ir._walk import nodes

_ACCESSES = (n.Load, n.Store, n.LoadVector, n.StoreVector, n.Atomic, TileLoad, TileStore)


def _accessed(statements: Sequence[n.Stmt], *, into_blocks: bool = True) -> Iterator[str]:
    """The buffer of each access."""
    for node in nodes(statements, into_blocks=into_blocks):
        if isinstance(node, _ACCESSES):
            yield node.buffer
        elif isinstance(node, TileDequantize):
            yield from (node.buffer, node.scales)


def enforce(buffers: Sequence[BufferDecl], entry: Sequence[n.Stmt]) -> None:
    _check_bytes(buffers, entry)
    _check_linearity([b for b in buffers if b.linear_type is not LinearType.UNRESTRICTED], entry)
    for decl in buffers:
        if decl.shape_predicate is not None:
            _check_shape(decl)


def _check_bytes(buffers: Sequence[BufferDecl], entry: Sequence[n.Stmt]) -> None:
    opaque = {b.name for b in buffers if b.element is BYTES and not b.bytes_extraction}
    for name in _accessed(entry) if opaque else ():
        if name in opaque:
            raise ProgramError(
                f"buffer {name!r} holds BYTES, which are opaque; "
                "declare it with bytes_extraction=True to load or store them"
            )


def _check_shape(decl: BufferDecl) -> None:
    if decl.kind is MemoryKind.PUSH or (decl.has_static_element_count and not decl.count):
        raise ProgramError(
            f"buffer {decl.name!r} has a shape_predicate, "
            "but is a scalar or a dynamic shared array; "
            "only tensors and arrays with a count can have one"
        )
    if decl.count and not accepts(flatten(decl.shape_predicate), decl.count):
        raise ProgramError(
            f"buffer {decl.name!r} has count {decl.count}, "
            f"but its shape_predicate needs {decl.shape_predicate}"
        )


class _Uses(NamedTuple):
    """How often the paths through a piece of code access each buffer.

    Each field is a bit set, with one bit for each buffer. A buffer is in `never` if some path does
    not access it, in `once` if some path does so once, and in `more` if some path does so twice.
    """

    never: int
    once: int
    more: int

    def either(self, other: _Uses) -> _Uses:
        """The paths of both pieces of code, as alternatives."""
        return _Uses(self.never | other.never, self.once | other.once, self.more | other.more)

    def then(self, other: _Uses) -> _Uses:
        """Each of these paths, followed by each of `other`'s."""
        if _NO_PATH in (self, other):
            return _NO_PATH
        once = self.never & other.once | self.once & other.never
        return _Uses(
            self.never & other.never, once, self.more | other.more | self.once & other.once
        )


_NO_PATH = _Uses(0, 0, 0)  # unreachable code
_UNUSED = _Uses(-1, 0, 0)  # a path that accesses no buffer
# Paths, grouped by the class of the jump that ends them; None for those that reach the code's end.
_Exits = dict[type[n.Stmt] | None, _Uses]


def _check_linearity(restricted: Sequence[BufferDecl], entry: Sequence[n.Stmt]) -> None:
    if not restricted:
        return
    exits = _paths(entry, {decl.name: position for position, decl in enumerate(restricted)})
    uses = exits[None].either(exits[n.Return])
    for position, decl in enumerate(restricted):
        if uses.never >> position & 1 and decl.linear_type is not LinearType.AFFINE:
            problem = "some path never accesses it"
        elif uses.more >> position & 1 and decl.linear_type is not LinearType.RELEVANT:
            problem = "some path may access it more than once"
        else:
            continue
        raise ProgramError(
            f"buffer {decl.name!r} has linear_type {decl.linear_type.name}, but {problem}; "
            "change the body, or declare it UNRESTRICTED"
        )


def _paths(block: Sequence[n.Stmt], positions: dict[str, int]) -> _Exits:
    """The paths through a block. `positions` gives each restricted buffer's bit number."""
    exits: _Exits = {None: _UNUSED, n.Break: _NO_PATH, n.Continue: _NO_PATH, n.Return: _NO_PATH}
    for statement in block:
        before = exits[None]
        for name in _accessed([statement], into_blocks=False):
            if name in positions:
                bit = 1 << positions[name]
                before = before.then(_Uses(~bit, bit, 0))
        exits[None] = _NO_PATH
        for way, uses in _control(statement, positions).items():
            exits[way] = exits[way].either(before.then(uses))
    return exits


def _control(statement: n.Stmt, positions: dict[str, int]) -> _Exits:
    """The paths through one statement, without the accesses in its own expressions."""
    match statement:
        case n.If(_, then, otherwise):
            first, second = _paths(then, positions), _paths(otherwise, positions)
            return {way: uses.either(second[way]) for way, uses in first.items()}
        case n.For(body=body) | n.Loop(body):
            exits = _paths(body, positions)
            one = exits[None].either(exits[n.Continue])
            # Zero, one or two iterations: counts stop at two, so more would add nothing.
            rounds = _UNUSED.either(one).either(one.then(one))
            leaving = exits[n.Break].either(_UNUSED if isinstance(statement, n.For) else _NO_PATH)
            return {None: rounds.then(leaving), n.Return: rounds.then(exits[n.Return])}
        case n.Break() | n.Continue() | n.Return():
            return {type(statement): _UNUSED}
    return {None: _UNUSED}
