"""The kernel IR: immutable values that `@fr.kernel` builds and that can be built by hand.

A `Program` is one kernel. It declares its memory with `BufferDecl`s, and its body is a tree of
statements (subclasses of `Stmt`) and expressions (the classes in the union `Expr`). A
`ShapePredicate`, such as `MultipleOf(4)`, restricts the size of a buffer. `help(fr.ir.Program)` has
an example.

Nodes compare by value, and accept a list wherever they hold a tuple. Building a node checks
nothing: `Program.validate` checks the whole program.

Operands are never converted implicitly. Only `Assign`, the stores and `Atomic` convert their
values, as `Cast` does. A variable is visible from its declaration to the end of that block.

`WIRE_VERSION` is the newest version of the format that `Program.to_wire` writes, and
`CACHE_DIGEST_VERSION` is the label that `Program.cache_digest` hashes first.
"""

# The map of this package.
#
#   What a program is       _program, _nodes, _buffers, _predicates; _frozen and _walk serve them
#   Its bytes and digest    _wire has the schema, which _codec writes and reads
#   What an emitter reads   _descriptor
#   Its variants for views  _strides
#   Tiles                   _tiles, which has its own map
#
# `lower_for_emit` runs these passes, in order:
#
#   1. _codec         writes the wire form, which checks each field's type and the size limits
#   2. _layout        checks the declarations, and lays out the argument block
#   3. _lower         type-checks the body (_typing), and flattens it to three-address steps.
#                     _arithmetic, _power and _addressing expand operators and array accesses,
#                     and _formats checks the text of a Print.
#                     _builder merges repeated steps, and drops checks that _intervals proves.
#   4. _uniformity    finds which values threads share, and any barrier that only some reach
#   5. _tiles         fuses elementwise work on tiles, and orders their loads and stores
#   6. _disciplines   enforces the fields of a BufferDecl that only restrict its use
#
# The compiler then asks _cost for an estimate of the work in one thread.

from ferrule._dtypes import DType  # noqa: F401 (`typing.get_type_hints` looks it up here)
from ferrule.ir._buffers import BYTES, Access, BufferDecl, LinearType, MemoryKind
from ferrule.ir._nodes import (
    Apply,
    Assert,
    Assign,
    Atomic,
    AtomicOp,
    Barrier,
    Bitcast,
    Break,
    Cast,
    Const,
    Continue,
    DeclareRank,
    DeclareShape,
    DeclareStrides,
    DeclareVariable,
    Expr,
    Extent,
    For,
    Id,
    IdKind,
    If,
    Length,
    Let,
    Load,
    LoadVector,
    Location,
    Loop,
    Op,
    Prefetch,
    Print,
    Return,
    Stmt,
    Store,
    StoreVector,
    TileFill,
    Var,
)
from ferrule.ir._predicates import (
    AffineRange,
    And,
    AtLeast,
    AtMost,
    Exactly,
    ModEquals,
    MultipleOf,
    Not,
    Or,
    ShapePredicate,
)
from ferrule.ir._program import Program, lower_for_emit
from ferrule.ir._tiles.nodes import (
    DeclareStages,
    TileDequantize,
    TileDot,
    TileIndex,
    TileLoad,
    TileReduce,
    TileStore,
    TileTranspose,
)
from ferrule.ir._wire import CACHE_DIGEST_VERSION, WIRE_VERSION

__all__ = [
    "BYTES",
    "CACHE_DIGEST_VERSION",
    "WIRE_VERSION",
    "Access",
    "AffineRange",
    "And",
    "Apply",
    "Assert",
    "Assign",
    "AtLeast",
    "AtMost",
    "Atomic",
    "AtomicOp",
    "Barrier",
    "Bitcast",
    "Break",
    "BufferDecl",
    "Cast",
    "Const",
    "Continue",
    "DeclareRank",
    "DeclareShape",
    "DeclareStages",
    "DeclareStrides",
    "DeclareVariable",
    "Exactly",
    "Expr",
    "Extent",
    "For",
    "Id",
    "IdKind",
    "If",
    "Length",
    "Let",
    "LinearType",
    "Load",
    "LoadVector",
    "Location",
    "Loop",
    "MemoryKind",
    "ModEquals",
    "MultipleOf",
    "Not",
    "Op",
    "Or",
    "Prefetch",
    "Print",
    "Program",
    "Return",
    "ShapePredicate",
    "Stmt",
    "Store",
    "StoreVector",
    "TileDequantize",
    "TileDot",
    "TileFill",
    "TileIndex",
    "TileLoad",
    "TileReduce",
    "TileStore",
    "TileTranspose",
    "Var",
    "lower_for_emit",
]

# help() and pickles then name the public path. Leave each class in the private module that defines
# it, because existing pickles of lone nodes name that module.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
