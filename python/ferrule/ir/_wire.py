"""The IR's schema: every tag and field of the wire format, in order.

The same schema checks a program's fields, and gives the bytes that its digest, fingerprint and
pickle are made from. A node's tag is written out here, so that adding or moving a class renumbers
nothing; an enum member's tag is its value.

A new node or enum member takes an unused tag, and makes a new version: raise `WIRE_VERSION`, enter
the tag under that version below, and add a golden file. A program is written in the oldest version
that has all its tags, so its bytes and fingerprint stay the same in later releases. Never change
the meaning or the fields of an existing tag.
"""

from __future__ import annotations

from enum import Enum

from ferrule._dtypes import ALL
from ferrule.ir import _nodes as n
from ferrule.ir import _predicates as p
from ferrule.ir._buffers import BYTES, Access, BufferDecl, LinearType, MemoryKind
from ferrule.ir._codec import Choice, Integer, Kind, Many, Text
from ferrule.ir._tiles import nodes as t

CACHE_DIGEST_VERSION = "ferrule-cache-digest-v1"
WIRE_MAGIC = b"ferrule\0"
WIRE_VERSION = 3


def _member(enum: type[Enum]) -> Choice:
    return Choice(f"a member of ir.{enum.__name__}", {member.value: member for member in enum})


_UNSIGNED, _SIGNED, _NAME = Integer(), Integer(signed=True), Text()
_BOOL = Choice("True or False", {0: False, 1: True})
_DTYPE = Choice("a dtype such as fr.f32", {dtype._tag: dtype for dtype in ALL})
_ELEMENT = Choice(
    "a dtype such as fr.f32, or ir.BYTES", {dtype._tag: dtype for dtype in (*ALL, BYTES)}
)

_OP = _member(n.Op)
_SHAPE = Many(_UNSIGNED, 2)

EXPRESSION = Choice("an expression")
_EXPRESSIONS = Many(EXPRESSION)
EXPRESSION.add(1, n.Const, dtype=_DTYPE, bits=_UNSIGNED)
EXPRESSION.add(2, n.Var, name=_NAME)
EXPRESSION.add(3, n.Id, kind=_member(n.IdKind), axis=_UNSIGNED)
EXPRESSION.add(4, n.Length, buffer=_NAME)
EXPRESSION.add(5, n.Extent, buffer=_NAME, axis=_UNSIGNED)
EXPRESSION.add(6, n.Load, buffer=_NAME, indices=_EXPRESSIONS)
EXPRESSION.add(7, n.Apply, op=_OP, operands=_EXPRESSIONS)
EXPRESSION.add(8, n.Cast, dtype=_DTYPE, value=EXPRESSION)
EXPRESSION.add(9, n.Bitcast, dtype=_DTYPE, value=EXPRESSION)
EXPRESSION.add(10, n.TileFill, shape=_SHAPE, value=EXPRESSION)
_OPTIONAL = EXPRESSION.or_none()

STATEMENT = Choice("a statement", nests=True)
_BLOCK = Many(STATEMENT)
STATEMENT.add(32, n.DeclareRank, buffer=_NAME, rank=_UNSIGNED)
STATEMENT.add(33, n.Let, name=_NAME, value=EXPRESSION)
STATEMENT.add(34, n.Assign, name=_NAME, value=EXPRESSION)
STATEMENT.add(35, n.Store, buffer=_NAME, indices=_EXPRESSIONS, value=EXPRESSION)
STATEMENT.add(36, n.LoadVector, names=Many(_NAME), buffer=_NAME, indices=_EXPRESSIONS)
STATEMENT.add(37, n.StoreVector, buffer=_NAME, indices=_EXPRESSIONS, values=_EXPRESSIONS)
STATEMENT.add(
    38,
    n.Atomic,
    name=_NAME,
    op=_member(n.AtomicOp),
    buffer=_NAME,
    indices=_EXPRESSIONS,
    operands=_EXPRESSIONS,
)
STATEMENT.add(39, n.Prefetch, buffer=_NAME, indices=_EXPRESSIONS)
STATEMENT.add(40, n.If, condition=EXPRESSION, then=_BLOCK, otherwise=_BLOCK)
STATEMENT.add(
    41, n.For, name=_NAME, start=EXPRESSION, stop=EXPRESSION, step=EXPRESSION, body=_BLOCK
)
STATEMENT.add(42, n.Loop, body=_BLOCK)
STATEMENT.add(43, n.Break)
STATEMENT.add(44, n.Continue)
STATEMENT.add(45, n.Return)
STATEMENT.add(46, n.Barrier)
STATEMENT.add(47, n.DeclareShape, buffer=_NAME, extents=Many(_UNSIGNED))
STATEMENT.add(48, n.DeclareStrides, buffer=_NAME, axes=_UNSIGNED, contiguous_rows=_BOOL, wide=_BOOL)
STATEMENT.add(49, n.DeclareVariable, name=_NAME, dtype=_DTYPE)
STATEMENT.add(50, n.Assert, condition=EXPRESSION, message=Text())
STATEMENT.add(51, n.Print, format=Text(), values=_EXPRESSIONS)
STATEMENT.add(52, t.TileIndex, name=_NAME, shape=_SHAPE, axis=_UNSIGNED)
STATEMENT.add(
    53,
    t.TileLoad,
    name=_NAME,
    buffer=_NAME,
    indices=_EXPRESSIONS,
    shape=_SHAPE,
    fill=EXPRESSION,
    rows=_OPTIONAL,
)
STATEMENT.add(
    54,
    t.TileDequantize,
    name=_NAME,
    buffer=_NAME,
    scales=_NAME,
    indices=_EXPRESSIONS,
    shape=_SHAPE,
    dtype=_DTYPE,
    rows=_OPTIONAL,
)
STATEMENT.add(55, t.TileStore, buffer=_NAME, indices=_EXPRESSIONS, value=EXPRESSION, rows=_OPTIONAL)
STATEMENT.add(56, t.TileDot, name=_NAME, a=EXPRESSION, b=EXPRESSION, sums=_OPTIONAL)
STATEMENT.add(57, t.TileTranspose, name=_NAME, value=EXPRESSION)
STATEMENT.add(58, t.TileReduce, name=_NAME, op=_OP, value=EXPRESSION)
STATEMENT.add(59, t.DeclareStages, count=_UNSIGNED)

# The tags that version 2 added.
STATEMENT.versions |= dict.fromkeys(range(47, 52), 2)
_OP.versions |= dict.fromkeys(range(40, 43), 2)
# The tags that version 3 added.
EXPRESSION.versions[10] = 3
STATEMENT.versions |= dict.fromkeys(range(52, 60), 3)

_PREDICATE = Choice("a shape predicate such as ir.AtLeast(1)", nests=True)
PREDICATE_OR_NONE = _PREDICATE.or_none()
_PREDICATE.add(1, p.AtLeast, count=_UNSIGNED)
_PREDICATE.add(2, p.AtMost, count=_UNSIGNED)
_PREDICATE.add(3, p.Exactly, count=_UNSIGNED)
_PREDICATE.add(4, p.MultipleOf, divisor=_UNSIGNED)
_PREDICATE.add(5, p.ModEquals, divisor=_UNSIGNED, remainder=_UNSIGNED)
_PREDICATE.add(6, p.AffineRange, scale=_SIGNED, offset=_SIGNED, low=_SIGNED, high=_SIGNED)
_PREDICATE.add(7, p.And, left=_PREDICATE, right=_PREDICATE)
_PREDICATE.add(8, p.Or, left=_PREDICATE, right=_PREDICATE)
_PREDICATE.add(9, p.Not, operand=_PREDICATE)

BUFFER = Choice("an ir.BufferDecl")
BUFFER.add(
    1,
    BufferDecl,
    name=_NAME,
    binding=_UNSIGNED,
    access=_member(Access),
    kind=_member(MemoryKind),
    element=_ELEMENT,
    count=_UNSIGNED,
    bytes_extraction=_BOOL,
    linear_type=_member(LinearType),
    shape_predicate=PREDICATE_OR_NONE,
)

PROGRAM: dict[str, Kind] = {
    "buffers": Many(BUFFER),
    "workgroup_size": Many(_UNSIGNED, 3),
    "entry": _BLOCK,
    "entry_op_id": Text(optional=True),
    "checked": _BOOL,
    "fast_math": _BOOL,
    "index": _DTYPE,
}
