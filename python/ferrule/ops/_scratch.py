"""Memory that an op needs between two of its dispatches.

Each use of an op has scratch memory of its own, so scratch adds no hazard between independent ops.
A command buffer keeps all its scratch memory alive, so two rules keep a long recording small:

- An op reuses the scratch memory of an earlier op whose result it depends on. The two ops are
  ordered already, so the reuse adds no barrier.
- Once a command buffer holds `MAX_PRIVATE_BYTES`, further ops take turns with one shared buffer.

Neither rule can cause a race. An op's dispatches are recorded as one unit, and the runtime orders
all commands that share memory.

A plan only lays its scratch tensors out. csrc/bindings/op_scratch.cpp finds memory for each use.
A caller that plans all its memory, as `ferrule.torch` does, lends the scratch there itself.
"""

from collections.abc import Sequence

from ferrule._core import OpPlan, placeholder_memory
from ferrule._dtypes import DType, u8
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.device import Device
from ferrule.ops._dispatches import Dispatch, ceil_div
from ferrule.ops._operands import Operands

MAX_PRIVATE_BYTES = 64 << 20
_ALIGNMENT = 256
_PLACEHOLDER = placeholder_memory(1 << 48)


class Scratch:
    """The scratch tensors of one plan, which lie one after another in a placeholder."""

    def __init__(self, device: Device, operands: Operands) -> None:
        self._buffer, self._operands = Buffer(device, _PLACEHOLDER), operands
        self._nbytes = 0
        operands.add(Tensor(self._buffer, u8, (self._buffer.nbytes,), 0))

    def tensor(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        made = Tensor(self._buffer, dtype, shape, self._nbytes)
        self._nbytes += ceil_div(max(made.nbytes, 1), _ALIGNMENT) * _ALIGNMENT
        return made

    def add_to(self, plan: OpPlan, dispatches: Sequence[Dispatch], result: Tensor) -> None:
        """`result` is the output of the last dispatch that reads the scratch memory."""
        number = self._operands.number_of(result)
        plan.need_scratch(self._nbytes, MAX_PRIVATE_BYTES, self._sources(dispatches), number)

    def _sources(self, dispatches: Sequence[Dispatch]) -> list[int]:
        """The operands that every dispatch with scratch memory waits for, directly or not.

        The scratch of an earlier op on which one of them depends can be reused with no new barrier.
        """
        waits_for: dict[int, set[int]] = {}  # by a scratch tensor's offset: what its users wait for
        for dispatch in dispatches:
            tensors = [t for t in dispatch.args if isinstance(t, Tensor)]
            offsets = [t.offset for t in tensors if t.buffer is self._buffer]
            read = {self._operands.number_of(t) for t in tensors if t.buffer is not self._buffer}
            read.update(*(waits_for.get(offset, ()) for offset in offsets))
            for offset in offsets:
                waits_for.setdefault(offset, read)
        return sorted(set.intersection(*waits_for.values())) if waits_for else []
