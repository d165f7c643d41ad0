"""Dispatches a `Launch`."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from ferrule._core import CommandBuffer
from ferrule._dtypes import f32, i64
from ferrule._runtime.arrays import Tensor
from ferrule.torch._kernels.listing import Launch
from ferrule.torch._kernels.programs import program_for


def dispatch(cb: CommandBuffer, launch: Launch, arrays: Sequence[Tensor]) -> None:
    """`arrays` has the flat memory of each of the launch's nodes."""
    listing, _, numbers, extents = launch
    program, packing, has_table = program_for(listing)
    block = bytearray(-(-max((at + 4 for at, _ in packing), default=0) // 8) * 8)
    for (at, dtype), number in zip(packing, numbers, strict=True):
        struct.pack_into(
            "<f" if dtype is f32 else "<q" if dtype is i64 else "<i", block, at, number
        )
    words = [bytes(block)] if has_table else memoryview(block).cast("q").tolist()
    arguments, points = [*arrays, *words], math.prod(extents)
    per_row, slots, nested = listing.threads
    if per_row > 1:
        cb.dispatch_groups(program, arguments, points)
    elif nested and len(extents) > 1:
        cb.dispatch_threads(program, arguments, (extents[-1], math.prod(extents[:-1])))
    else:
        cb.dispatch(program, arguments, -(-points // max(slots, 1)))
