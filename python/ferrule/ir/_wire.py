"""The byte encoding of the IR, and the cache digest that is built on it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from enum import Enum

from blake3 import blake3

from ferrule._dtypes import DType
from ferrule.errors import ProgramError
from ferrule.ir import _nodes as n
from ferrule.ir._buffers import BufferDecl

CACHE_DIGEST_VERSION = "ferrule-cache-digest-v1"

# Written out, so that adding or moving a class renumbers nothing.
_NODE_TAGS: dict[type, int] = {
    n.Const: 1,
    n.Var: 2,
    n.Id: 3,
    n.Length: 4,
    n.Extent: 5,
    n.Load: 6,
    n.Apply: 7,
    n.Cast: 8,
    n.Bitcast: 9,
    n.DeclareRank: 32,
    n.Let: 33,
    n.Assign: 34,
    n.Store: 35,
    n.LoadVector: 36,
    n.StoreVector: 37,
    n.Atomic: 38,
    n.Prefetch: 39,
    n.If: 40,
    n.For: 41,
    n.Loop: 42,
    n.Break: 43,
    n.Continue: 44,
    n.Return: 45,
    n.Barrier: 46,
}


def encode(*items: object) -> bytes:
    """Strings and tuples are length-prefixed, so no field can pass for its neighbour."""
    out = bytearray()
    stack = list(reversed(items))
    while stack:
        item = stack.pop()
        if isinstance(item, bool):
            out.append(item)
        elif isinstance(item, int):
            out += struct.pack("<Q", item)
        elif isinstance(item, str):
            text = item.encode("utf-8", "surrogatepass")
            out += struct.pack("<I", len(text)) + text
        elif isinstance(item, Enum):
            out.append(item.value)
        elif isinstance(item, DType):
            out.append(item._tag)
        elif isinstance(item, tuple):
            out += struct.pack("<I", len(item))
            stack.extend(reversed(item))
        elif isinstance(item, n.Stmt | n.Expr) and type(item) in _NODE_TAGS:
            out.append(_NODE_TAGS[type(item)])
            stack.extend(getattr(item, name) for name in reversed(item.__match_args__))
        else:
            raise ProgramError(f"{item!r} cannot be part of a Program")
    return bytes(out)


def cache_digest(
    buffers: Sequence[BufferDecl],
    workgroup_size: tuple[int, int, int],
    entry: tuple[n.Stmt, ...],
    op_id: str | None,
    options: tuple[bool, bool, DType],
) -> bytes:
    declared = tuple(
        (b.name, b.kind, b.access, b.binding, b.element, b.count * b.has_static_element_count)
        for b in buffers
    )
    named = () if op_id is None else (op_id,)
    return blake3(
        encode(CACHE_DIGEST_VERSION, workgroup_size, named, options, declared, entry)
    ).digest()
