"""`Program`: one kernel as an immutable value, with its wire form, digest and fingerprint."""

from __future__ import annotations

import dataclasses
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

_HEADER_BYTES = len(WIRE_MAGIC) + 4  # the version follows the magic, as a u32


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """One kernel, as an immutable value.

    `kernel.program` gives the program that `@fr.kernel` made. A program that is built by hand can
    be dispatched as it is, or be given a name with `fr.Kernel(program, name)`. The constructor
    checks nothing; `validate` does, and so does the first dispatch.

    Programs can be hashed and pickled. Two are equal if they differ at most in their statements'
    `location` and `known_as`. Each argument is also an attribute.

    Args:
        buffers: The declarations of the parameters, and of the shared and local arrays.
        workgroup_size: The threads in a workgroup along x, y and z; at most 1,024 in all.
        entry: The statements that each thread runs.
        entry_op_id: The kernel's name in errors and profiles, when the program is dispatched as
            it is. None gives "program".
        checked: Whether array accesses have bounds checks.
        fast_math: Whether the compiler may fuse and approximate float arithmetic.
        index: The type of ids, lengths and extents: `fr.i32` or `fr.i64`.

    Example:
        >>> from ferrule import ir
        >>> out = ir.BufferDecl("out", 0, ir.Access.WRITE_ONLY, ir.MemoryKind.GLOBAL, fr.i32)
        >>> i = ir.Id(ir.IdKind.GLOBAL_ID)
        >>> store = ir.Store("out", [i], ir.Apply(ir.Op.MUL, [i, i]))  # out[i] = i * i
        >>> squares = ir.Program([out], (64, 1, 1), [store])
        >>> t = dev.empty(4, fr.i32)
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch(squares, [t], threads=4)
        >>> t.numpy().tolist()
        [0, 1, 4, 9]
        >>> ir.Program.from_wire(squares.to_wire()) == squares
        True
    """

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
        """Checks that the program can be compiled. It needs no device.

        Raises:
            ProgramError: If a field or an operand has the wrong type, a name is not declared, a
                limit is exceeded, some threads might skip a barrier or a SIMD operation, or the
                body breaks a restriction in a `BufferDecl`.
        """
        lower_for_emit(self)

    def cache_digest(self) -> bytes:
        """A 32-byte hash that identifies the program in the compile cache.

        Programs with the same digest compile to the same code. The digest leaves out source
        locations, the `count` of parameters, and the last three fields of each `BufferDecl`. It is
        the same in every process.

        Raises:
            ProgramError: If `to_wire` would raise it.
        """
        return self._digest

    def fingerprint(self) -> bytes:
        """A 32-byte hash of the wire form, which two programs share only if they are equal.

        Raises:
            ProgramError: If `to_wire` would raise it.
        """
        return self._fingerprint

    def to_wire(self) -> bytes:
        """The program as bytes, which `from_wire` reads in this release and in every later one.

        The bytes are in the oldest version of the format that has all of the program's nodes.
        Source locations and the author's names for variables are left out. A pickle keeps them.

        Raises:
            ProgramError: If a field has the wrong type, or the program has more than 1,048,576
                nodes, 200 nested blocks or 64 MiB.
        """
        return self._wire

    @classmethod
    def from_wire(cls, data: bytes | bytearray | memoryview) -> Program:
        """Reads a program from bytes. Unlike a pickle, the bytes need not be trusted.

        Args:
            data: What `to_wire` returned.

        Returns:
            The program, which has not been validated.

        Raises:
            ProgramError: If the data is damaged, exceeds the limits that `to_wire` gives, or is in
                a newer version of the format.
        """
        view = memoryview(data)
        _codec.check_size(view.nbytes)
        data = view.tobytes()
        if len(data) < _HEADER_BYTES or not data.startswith(WIRE_MAGIC):
            raise ProgramError(
                f"the data starts with {data[:_HEADER_BYTES]!r}, so it is not from Program.to_wire"
            )
        version = int.from_bytes(data[len(WIRE_MAGIC) : _HEADER_BYTES], "little")
        if not 1 <= version <= WIRE_VERSION:
            raise ProgramError(
                f"the wire format is version {version}, "
                f"and this ferrule reads 1 to {WIRE_VERSION}; upgrade"
            )
        return cls(*_codec.read(PROGRAM, data, _HEADER_BYTES, version))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program):
            return NotImplemented
        return self is other or self._wire == other._wire

    def __hash__(self) -> int:
        return hash(self._wire)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the wire form, and the locations and names so that errors still quote them."""
        wire, statements = self._wire, self._statements()
        places = [statement.location for statement in statements]
        rows = {place: place and dataclasses.astuple(place) for place in set(places)}
        state = {
            "locations": [rows[place] for place in places],
            "known_as": [statement.known_as for statement in statements],
        }
        return Program.from_wire, (wire,), state

    def __setstate__(self, state: dict[str, list[Any]] | list[Any]) -> None:
        if isinstance(state, list):  # version 1 has only the locations
            state = {"locations": state, "known_as": [None] * len(state)}
        notes = zip(self._statements(), state["locations"], state["known_as"], strict=True)
        for statement, row, known_as in notes:
            object.__setattr__(statement, "location", row and Location(*row))
            object.__setattr__(statement, "known_as", known_as)

    def _statements(self) -> list[Stmt]:
        return [node for node in nodes(self.entry) if isinstance(node, Stmt)]

    # Each of these is computed once, which is safe as the program is frozen. Errors are not cached.

    @cached_property
    def _wire(self) -> bytes:
        """Writing the wire form also checks each field's type and the IR's limits."""
        version, fields = _codec.write(PROGRAM, self)
        wire = WIRE_MAGIC + version.to_bytes(4, "little") + fields
        _codec.check_size(len(wire))
        return wire

    @cached_property
    def _fingerprint(self) -> bytes:
        return blake3(self._wire).digest()

    @cached_property
    def _digest(self) -> bytes:
        self.to_wire()  # checks the fields' types
        buffers = tuple(map(digested, self.buffers))
        reduced = self if buffers == self.buffers else dataclasses.replace(self, buffers=buffers)
        label = CACHE_DIGEST_VERSION.encode()
        return blake3(
            len(label).to_bytes(4, "little") + label + reduced._wire[_HEADER_BYTES:]
        ).digest()

    @cached_property
    def _descriptor(self) -> KernelDescriptor:
        self.to_wire()  # checks the fields' types, on which lowering relies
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
    def _pipelines(self) -> dict[int | bytes, int]:
        """The ids of this program's pipelines. Dispatch reads this, as for a `Kernel`."""
        return {}


def lower_for_emit(program: Program) -> KernelDescriptor:
    """Validates a program, and lowers it to the form from which each backend's source is printed.

    A dispatch does this for you. The result is computed once for each program.

    Args:
        program: The program to lower.

    Returns:
        The lowered kernel. Its type and layout are private, and may change in any release.

    Raises:
        ProgramError: If the program is not valid; see `Program.validate`.
    """
    return program._descriptor


lower_for_emit.__annotations__["return"] = "object"  # so that help() shows no private type
