"""`Program`: one kernel as an immutable value."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ferrule._dtypes import DType, i32
from ferrule.ir import _wire
from ferrule.ir._buffers import BufferDecl
from ferrule.ir._descriptor import KernelDescriptor
from ferrule.ir._lower import lower
from ferrule.ir._nodes import Stmt


@dataclass(frozen=True)
class Program:
    buffers: tuple[BufferDecl, ...]
    workgroup_size: tuple[int, int, int]
    entry: tuple[Stmt, ...]
    entry_op_id: str | None = None
    checked: bool = True
    fast_math: bool = False
    index: DType = i32

    def validate(self) -> None:
        """Raises `ProgramError` unless the program can be compiled."""
        lower_for_emit(self)

    def cache_digest(self) -> bytes:
        """32 bytes that differ between any two programs that compile differently."""
        return self._digest

    # A cached_property remembers no failure, and a frozen value cannot make it stale.
    @cached_property
    def _digest(self) -> bytes:
        options = self.checked, self.fast_math, self.index
        return _wire.cache_digest(
            self.buffers, self.workgroup_size, self.entry, self.entry_op_id, options
        )

    @cached_property
    def _descriptor(self) -> KernelDescriptor:
        return lower(
            self.buffers,
            self.workgroup_size,
            self.entry,
            checked=self.checked,
            fast_math=self.fast_math,
            index=self.index,
        )


def lower_for_emit(program: Program) -> KernelDescriptor:
    """The only way from a program to an emitter. The result's layout is not a stable interface."""
    return program._descriptor
