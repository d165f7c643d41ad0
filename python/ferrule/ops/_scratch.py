"""Memory that an op needs between two of its dispatches.

Each use of an op has scratch memory to itself, so independent ops stay independent. A command
buffer keeps all of it alive, so two rules keep a long recording small:

- An op takes over the memory of an earlier op whose result it depends on. The two are ordered
  already, so that adds no barrier.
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
    """An op's scratch memory, until the first op that depends on its result takes it over."""

    buffer: Buffer | None


class _Ledger:
    """The scratch memory of one command buffer."""

    def __init__(self) -> None:
        # By a tensor's address, the scratch memory that is free once that tensor is written.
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
    """A tensor for each (shape, dtype), for one use of an op.

    Each dispatch that writes them depends on `source`. The last to read them writes `result`.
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
    """An op computes `output` from `inputs`, so what is free after them is free after it too."""
    if ledger := _ledgers.get(cb):
        for tensor in inputs:
            spare = ledger.spares.get(tensor.gpu_address)
            if spare and spare.buffer is not None:
                ledger.spares[output.gpu_address] = spare
                return
