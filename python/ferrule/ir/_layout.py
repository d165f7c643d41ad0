"""Checks a program's buffer declarations, and lays out its argument block.

The block holds the grid, then each parameter in slot order, then the size of each dynamic shared
array. csrc/core/base/abi.h gives the same layout for the host.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ferrule._dtypes import DType, f32, integer_type, is_signed, u8
from ferrule.errors import ProgramError
from ferrule.ir import _descriptor as d
from ferrule.ir import _nodes as n
from ferrule.ir._buffers import BYTES, Access, BufferDecl, MemoryKind

MAX_PARAMETERS = 30
MAX_DYNAMIC_SHARED = 31
MAX_RANK = 8
MAX_STRIDES = 32  # of a flat array: a tensor has at most this many axes
MAX_BLOCK_WORDS = 640  # room for the most parameters, each strided and of the highest rank
MAX_WORKGROUP = 1024
MAX_LOCAL_BYTES = 16 << 10
MAX_SHARED_BYTES = 1 << 20  # no device has more; each enforces its own limit


@dataclass(frozen=True)
class Memory:
    """A declared buffer, and where the kernel finds it."""

    decl: BufferDecl
    rank: int  # 0 for a scalar
    word: int  # its first word in the argument block, if it has any there
    array: d.Array | None  # None for a scalar
    extents: tuple[int, ...] = ()  # of a shared or local array that has a `DeclareShape`
    strides: n.DeclareStrides | None = None


@dataclass(frozen=True)
class Layout:
    memories: Mapping[str, Memory]  # by the buffer's name
    parameters: tuple[d.Parameter, ...]
    words: int  # the length of the argument block


def check_workgroup(size: tuple[int, int, int]) -> None:
    if min(size) < 1 or math.prod(size) > MAX_WORKGROUP:
        raise ProgramError(f"workgroup_size is {size}; it must hold 1 to {MAX_WORKGROUP} threads")


def storage_of(element: DType) -> DType:
    """The type of an element in generated code: f32, or an integer of the element's size."""
    return f32 if element is f32 else integer_type(element.itemsize, signed=is_signed(element))


def lay_out(buffers: Sequence[BufferDecl], entry: Sequence[n.Stmt]) -> Layout:
    ranks = {s.buffer: s.rank for s in entry if isinstance(s, n.DeclareRank)}
    shapes = {s.buffer: s.extents for s in entry if isinstance(s, n.DeclareShape)}
    strided = {s.buffer: s for s in entry if isinstance(s, n.DeclareStrides)}
    buffers = [dataclasses.replace(b, element=u8) if b.element is BYTES else b for b in buffers]
    bound = sorted((b for b in buffers if not b.has_static_element_count), key=lambda b: b.binding)
    scratch = [b for b in buffers if b.has_static_element_count]
    _check(buffers, bound)
    _check_parameter_axes(bound, ranks, strided)
    _check_shapes(scratch, shapes)

    memories: dict[str, Memory] = {}
    parameters = []
    word = d.LAUNCH_WORDS
    for decl in bound:
        if decl.kind is MemoryKind.PUSH:
            memories[decl.name] = Memory(decl, 0, word, None)
            parameters.append(d.Parameter(decl.name, decl.element, None))
            word += parameters[-1].words
            continue
        rank, writable = ranks.get(decl.name, 1), decl.access is not Access.READ_ONLY
        storage, strides = storage_of(decl.element), strided.get(decl.name)
        array = d.Array(decl.binding, d.Space.GLOBAL, storage, writable, 0, word, decl.name)
        memories[decl.name] = Memory(decl, rank, word, array, strides=strides)
        parameter = d.Parameter(decl.name, decl.element, decl.access, rank)
        if strides:
            parameter = dataclasses.replace(
                parameter, strides=strides.axes, contiguous_rows=strides.contiguous_rows
            )
        parameters.append(parameter)
        word += parameter.words
    for number, decl in enumerate(scratch, len(bound)):
        space = d.Space.SHARED if decl.kind is MemoryKind.SHARED else d.Space.LOCAL
        array = d.Array(number, space, storage_of(decl.element), True, decl.count, word, decl.name)
        extents = shapes.get(decl.name, ())
        memories[decl.name] = Memory(decl, len(extents) or 1, word, array, extents)
        word += array.is_dynamic
    if word > MAX_BLOCK_WORDS:
        raise ProgramError(
            f"the arguments and their strides take {word} words, and the limit is "
            f"{MAX_BLOCK_WORDS}; call contiguous() on the views that have the most axes"
        )
    return Layout(memories, tuple(parameters), word)


def check_rank(name: str, rank: int) -> None:
    if not 1 <= rank <= MAX_RANK:
        raise ProgramError(f"{name!r} has rank {rank}; it must be 1 to {MAX_RANK}")


def check_scratch(buffers: Sequence[BufferDecl]) -> None:
    """Enforces the limits on shared and local arrays."""
    for kind, limit in (MemoryKind.LOCAL, MAX_LOCAL_BYTES), (MemoryKind.SHARED, MAX_SHARED_BYTES):
        total = sum(b.count * b.element.itemsize for b in buffers if b.kind is kind)
        if total > limit:
            raise ProgramError(
                f"{kind.name.lower()} arrays take {total} bytes, and the limit is {limit}; "
                "use smaller tiles"
            )
    dynamic = sum(b.kind is MemoryKind.SHARED and not b.count for b in buffers)
    if dynamic > MAX_DYNAMIC_SHARED:
        raise ProgramError(
            f"the kernel has {dynamic} dynamic shared arrays, and the limit is "
            f"{MAX_DYNAMIC_SHARED}; merge some"
        )


def _check_declaration(decl: BufferDecl) -> None:
    if decl.kind is MemoryKind.PERSISTENT:
        raise ProgramError(
            f"buffer {decl.name!r} is PERSISTENT, which no backend can address; "
            "load it into a tensor and declare it READONLY or GLOBAL"
        )
    needed = Access.READ_WRITE if decl.has_static_element_count else Access.READ_ONLY
    if decl.kind is not MemoryKind.GLOBAL and decl.access is not needed:
        raise ProgramError(
            f"buffer {decl.name!r} is {decl.kind.name}, so its access must be {needed.name}, "
            f"not {decl.access.name}"
        )
    if decl.kind is MemoryKind.LOCAL and not decl.count:
        raise ProgramError(f"local array {decl.name!r} has no length; give it a count")


def _check(buffers: Sequence[BufferDecl], bound: Sequence[BufferDecl]) -> None:
    names: set[str] = set()
    for decl in buffers:
        if decl.name in names:
            raise ProgramError(f"two buffers are named {decl.name!r}; rename one")
        names.add(decl.name)
        _check_declaration(decl)
    if len(bound) > MAX_PARAMETERS:
        raise ProgramError(
            f"the kernel has {len(bound)} parameters, and the limit is {MAX_PARAMETERS}; "
            "pack some into one array"
        )
    if (slots := [decl.binding for decl in bound]) != list(range(len(bound))):
        raise ProgramError(f"bindings are {slots}, but must be 0 to {len(bound) - 1}, each once")
    check_scratch(buffers)


def _check_parameter_axes(
    bound: Sequence[BufferDecl], ranks: Mapping[str, int], strided: Mapping[str, n.DeclareStrides]
) -> None:
    arrays = {decl.name for decl in bound if decl.kind is not MemoryKind.PUSH}
    for name, rank in ranks.items():
        if name not in arrays:
            raise ProgramError(f"{name!r} is given a rank, but is not an array parameter")
        check_rank(name, rank)
    for name, strides in strided.items():
        if name not in arrays:
            raise ProgramError(f"{name!r} is given strides, but is not an array parameter")
        if (rank := ranks.get(name, 1)) > 1 and strides.axes != rank:
            raise ProgramError(f"{name!r} is given {strides.axes} strides; its rank needs {rank}")
        if not 1 <= strides.axes <= MAX_STRIDES:
            raise ProgramError(
                f"{name!r} is given {strides.axes} strides; it must have 1 to {MAX_STRIDES}"
            )


def _check_shapes(scratch: Sequence[BufferDecl], shapes: Mapping[str, tuple[int, ...]]) -> None:
    counts = {decl.name: decl.count for decl in scratch}
    for name, extents in shapes.items():
        if not counts.get(name):
            raise ProgramError(
                f"{name!r} is given a shape, but is not a shared or local array with a count"
            )
        check_rank(name, len(extents))
        if math.prod(extents) != counts[name]:
            raise ProgramError(
                f"{name!r} is given the shape {extents}, whose product must be its count, "
                f"{counts[name]}"
            )
