"""Runs recorded work on torch's tensors, in place, with one tape for each signature.

csrc/bindings/torch_replays.cpp does what every call needs: it reads each tensor through DLPack,
finds the signature's tape, moves the addresses that have changed, and submits. It comes back here
to plan and to record for a new signature, and to allocate the results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ferrule import _core
from ferrule._dtypes import DType, u8
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.device import Device
from ferrule.errors import KernelError
from ferrule.torch._devices import DTYPES, indexed
from ferrule.torch._tensors import BadIndexError, reader_for


class Result(NamedTuple):
    """A tensor that each call allocates. Its strides are in elements, and leave no gaps."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class Recipe(NamedTuple):
    """The work for one signature.

    Attributes:
        results: The fresh tensors that a call returns.
        writes: The indices of the arguments that are written in place. The others are read-only.
        arena_bytes: How much temporary memory the work needs.
        record: `record(cb, arguments, results, arena)` records the work, which may be nothing. Each
            tensor is flat, and spans its torch tensor from the first element to the last. One at a
            misaligned address is u8, and a number is None.
            The arena is u8, and aligned to 256 bytes. It may be called more than once.
            The tensors serve only to record on: do not read them, or keep them.
    """

    results: Sequence[Result]
    writes: frozenset[int]
    arena_bytes: int
    record: Callable[[_core.CommandBuffer, Sequence[Tensor | None], Sequence[Tensor], Tensor], None]


Plan = Callable[[Sequence[object], bool], Recipe]


class Replays:
    """Runs the work that `plan` gives for each signature of a call's arguments. Thread-safe.

    A signature is each tensor's dtype, shape, strides and address modulo 16, and each number's type
    and value. The tapes of the last 32 are kept. They hold no torch tensor, and a tensor may lie
    somewhere else at each call. All tapes of a device share one arena, which grows to the largest
    need and goes with the last `Replays`.

    Args:
        device: The device that runs the work, from `device_for`.
        where: The tensors' device.
        plan: `plan(args, aliased)` gives the `Recipe` for a new signature. It is called first with
            False. If the bounding range of an argument in `Recipe.writes` then meets another
            argument's, it is called with True. The work is recorded again whenever such arguments
            come to lie at other distances from each other.
    """

    def __init__(self, device: Device, where: torch.device, plan: Plan) -> None:
        where = indexed(where)  # or it would follow the current device
        make_work = functools.partial(_Work, device, where, plan)
        self._native = _core.TorchReplays(reader_for(device, where), make_work)

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        """Runs the work on `args`, which are tensors and numbers, and returns its results.

        On CUDA the work goes on torch's current stream, or into the graph that the stream is
        capturing, and the call does not wait for it. Elsewhere the work has ended on return.

        Raises:
            BindError: A tensor is on another device, or DLPack cannot share its values.
            BadIndexError: A kernel's check failed. On CUDA the check was in earlier work, and this
                call has run nothing.
        """
        try:
            return self._native.run(args)
        except BadIndexError:
            raise
        except KernelError as error:
            raise BadIndexError(str(error)) from None


class _Work:
    """A `Recipe`, with the attributes and methods that the native module uses."""

    def __init__(
        self, device: Device, where: torch.device, plan: Plan, args: Sequence[object], aliased: bool
    ) -> None:
        self._device, self._where, self._recipe = device, where, plan(args, aliased)
        self._results = [(tuple(r.shape), tuple(r.strides), r.dtype) for r in self._recipe.results]
        self._is_mps = where.type == "mps"
        self.writes, self.arena_bytes = sorted(self._recipe.writes), self._recipe.arena_bytes
        for index in self.writes:
            if not (0 <= index < len(args) and isinstance(args[index], torch.Tensor)):
                raise ValueError(f"the recipe writes argument {index}, which is not a tensor")

    def allocate(self) -> list[torch.Tensor]:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._where)
            for shape, strides, dtype in self._results
        ]
        if self._is_mps:
            torch.mps.synchronize()  # after the allocation, which torch may fill
        return results

    def allocate_arena(self) -> torch.Tensor:
        return torch.empty(self.arena_bytes, dtype=torch.uint8, device=self._where)

    def record(
        self, args: Sequence[object], memories: Sequence[_core.View | None]
    ) -> _core.CommandBuffer:
        """`memories` has the arguments, the results and the arena. An empty one is None."""
        arguments = [
            self._flat(memory, DTYPES[arg.dtype]) if isinstance(arg, torch.Tensor) else None
            for arg, memory in zip(args, memories, strict=False)
        ]
        results = [
            self._flat(memory, DTYPES[result.dtype])
            for result, memory in zip(self._recipe.results, memories[len(args) : -1], strict=True)
        ]
        cb = self._device.command_buffer()
        try:
            self._recipe.record(cb, arguments, results, self._flat(memories[-1], u8))
        except BaseException:
            cb.abandon()  # or the traceback would keep it open
            raise
        return cb

    def mark_written(self, args: Sequence[Any]) -> None:
        torch.autograd.graph.increment_version([args[index] for index in self.writes])

    def _flat(self, memory: _core.View | None, dtype: DType) -> Tensor:
        if memory is None:
            return self._device.empty(0, dtype)
        buffer = Buffer(self._device, memory)
        dtype = u8 if buffer.gpu_address % dtype.itemsize else dtype
        return buffer.view(dtype, memory.nbytes // dtype.itemsize)
