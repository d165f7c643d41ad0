"""`Program`: one kernel as an immutable value, and its three identities."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from blake3 import blake3

from ferrule._dtypes import DType, i32
from ferrule.errors import ProgramError
from ferrule.ir import _codec, _disciplines
from ferrule.ir._buffers import BufferDecl, digested
from ferrule.ir._descriptor import KernelDescriptor
from ferrule.ir._frozen import freeze_lists
from ferrule.ir._lower import lower
from ferrule.ir._nodes import Location, Stmt
from ferrule.ir._walk import nodes
from ferrule.ir._wire import CACHE_DIGEST_VERSION, PROGRAM, WIRE_MAGIC, WIRE_VERSION

_HEADER = WIRE_MAGIC + WIRE_VERSION.to_bytes(4, "little")


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Two programs are equal if their wire forms are, which leaves out only source locations."""

    __module__ = "ferrule.ir"

    buffers: tuple[BufferDecl, ...]
    workgroup_size: tuple[int, int, int]
    entry: tuple[Stmt, ...]
    entry_op_id: str | None = None
    checked: bool = True
    fast_math: bool = False
    index: DType = i32

    def __post_init__(self) -> None:
        freeze_lists(self, "buffers", "workgroup_size", "entry")

    def validate(self) -> None:
        """Raises `ProgramError` unless it can be compiled and keeps its buffers' disciplines."""
        lower_for_emit(self)

    def cache_digest(self) -> bytes:
        """32 bytes that differ between any two programs that compile differently."""
        return self._digest

    def fingerprint(self) -> bytes:
        """32 bytes that differ between any two programs that are not equal."""
        return self._fingerprint

    def to_wire(self) -> bytes:
        return self._wire

    @classmethod
    def from_wire(cls, data: bytes | bytearray | memoryview) -> Program:
        """Any bytes give a `ProgramError` or a program, which may yet fail `validate`."""
        view = memoryview(data)
        _codec.check_size(view.nbytes)
        data = view.tobytes()
        if len(data) < len(_HEADER) or not data.startswith(WIRE_MAGIC):
            raise ProgramError(
                f"the data starts with {data[: len(_HEADER)]!r}, so it is not from Program.to_wire"
            )
        if not data.startswith(_HEADER):
            version = int.from_bytes(data[len(WIRE_MAGIC) : len(_HEADER)], "little")
            raise ProgramError(
                f"the wire format is version {version}, "
                f"and this ferrule reads {WIRE_VERSION}; upgrade"
            )
        return cls(*_codec.read(PROGRAM, data, len(_HEADER)))

    def __eq__(self, other: object) -> bool:
        return (
            self is other or self._wire == other._wire
            if isinstance(other, Program)
            else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(self._wire)

    def __reduce__(self) -> tuple[Any, ...]:
        """The wire form and the locations, so that a worker's errors still quote the source."""
        wire = self._wire
        places = [node.location for node in nodes(self.entry) if isinstance(node, Stmt)]
        rows = {place: place and dataclasses.astuple(place) for place in set(places)}
        return Program.from_wire, (wire,), [rows[place] for place in places]

    def __setstate__(self, locations: Sequence[tuple[str, int, str] | None]) -> None:
        statements = (node for node in nodes(self.entry) if isinstance(node, Stmt))
        for statement, row in zip(statements, locations, strict=True):
            object.__setattr__(statement, "location", row and Location(*row))

    # A cached_property remembers no failure, and a frozen value cannot make it stale.

    @cached_property
    def _wire(self) -> bytes:
        """Making it also proves that every field has its type, and that the IR's limits hold."""
        wire = _HEADER + _codec.write(PROGRAM, self)
        _codec.check_size(len(wire))
        return wire

    @cached_property
    def _fingerprint(self) -> bytes:
        return blake3(self._wire).digest()

    @cached_property
    def _digest(self) -> bytes:
        self.to_wire()
        buffers = tuple(map(digested, self.buffers))
        reduced = self if buffers == self.buffers else dataclasses.replace(self, buffers=buffers)
        label = CACHE_DIGEST_VERSION.encode()
        return blake3(
            len(label).to_bytes(4, "little") + label + reduced._wire[len(_HEADER) :]
        ).digest()

    @cached_property
    def _descriptor(self) -> KernelDescriptor:
        self.to_wire()
        descriptor = lower(
            tuple(map(digested, self.buffers)),
            self.workgroup_size,
            self.entry,
            checked=self.checked,
            fast_math=self.fast_math,
            index=self.index,
        )
        _disciplines.enforce(self.buffers, self.entry)
        return descriptor

    @cached_property
    def _pipelines(self) -> dict[int, int]:
        """By device id, as a `Kernel` has, since a program can be dispatched as it is."""
        return {}


def lower_for_emit(program: Program) -> KernelDescriptor:
    """The only way from a program to an emitter. The result's layout is not a stable interface."""
    return program._descriptor
