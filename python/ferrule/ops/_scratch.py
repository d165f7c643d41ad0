"""Memory that an op needs between two of its dispatches.

Each use of an op has scratch memory of its own, so scratch adds no hazard between independent ops.
A command buffer keeps all its scratch memory alive, so two rules keep a long recording small:

- An op reuses the scratch memory of an earlier op whose result it depends on. The two ops are
  ordered already, so the reuse adds no barrier.
- Once a command buffer holds `MAX_PRIVATE_BYTES`, further ops take turns with one shared buffer.

Neither rule can cause a race. An op's dispatches are recorded as one unit, and the runtime orders
all commands that share memory.
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ferrule._core import CommandBuffer
from ferrule._dtypes import DType
from ferrule._runtime.arrays import Buffer, Tensor

MAX_PRIVATE_BYTES = 64 << 20
_ALIGNMENT = 256


@dataclass(slots=True)
class _Spare:
    """An op's scratch memory, which one later op that depends on the op's result may reuse."""

    buffer: Buffer | None  # None once it has been reused


class _Ledger:
    """The scratch memory of one command buffer."""

    def __init__(self) -> None:
        # Maps a tensor's address to scratch memory that is free once the tensor has been written.
        self.spares: dict[int, _Spare] = {}
        self.private_bytes = 0
        self.shared: Buffer | None = None

    def take(self, cb: CommandBuffer, nbytes: int, source: Tensor | None, result: Tensor) -> Buffer:
        spare = None if source is None else self.spares.get(source.gpu_address)
        buffer = spare.buffer if spare else None
        if spare and buffer is not None and buffer.nbytes >= nbytes:
            spare.buffer = None
        elif self.private_bytes + nbytes <= MAX_PRIVATE_BYTES:
            buffer = cb.device._allocate(nbytes, zeroed=False)
            self.private_bytes += nbytes
        else:
            buffer = self.shared
            if buffer is None or buffer.nbytes < nbytes:
                buffer = self.shared = cb.device._allocate(nbytes, zeroed=False)
            return buffer
        self.spares[result.gpu_address] = _Spare(buffer)
        return buffer


_ledgers: weakref.WeakKeyDictionary[CommandBuffer, _Ledger] = weakref.WeakKeyDictionary()


def scratch(
    cb: CommandBuffer,
    layouts: Sequence[tuple[tuple[int, ...], DType]],
    *,
    source: Tensor | None,
    result: Tensor,
) -> list[Tensor]:
    """Returns a scratch tensor for each (shape, dtype) in `layouts`, for one use of an op.

    `source` is an input that every writer of the scratch waits for, directly or not. The scratch of
    an earlier op on which `source` depends can then be reused with no new barrier. `source` is None
    if the op has no such input. `result` is the output of the last dispatch that reads the
    scratch.
    """
    places, end = [], 0
    for shape, dtype in layouts:
        offset = end + -end % _ALIGNMENT
        places.append((dtype, shape, offset))
        end = offset + math.prod(shape) * dtype.itemsize
    ledger = _ledgers.get(cb) or _ledgers.setdefault(cb, _Ledger())
    buffer = ledger.take(cb, end, source, result)
    return [Tensor(buffer, *place) for place in places]


def note_dependency(cb: CommandBuffer, inputs: Iterable[Tensor], output: Tensor) -> None:
    """Notes that an op computes `output` from `inputs`.

    Scratch memory that is free once an input has been written is then free after `output` too.
    """
    if ledger := _ledgers.get(cb):
        for tensor in inputs:
            spare = ledger.spares.get(tensor.gpu_address)
            if spare and spare.buffer is not None:
                ledger.spares[output.gpu_address] = spare
                return
