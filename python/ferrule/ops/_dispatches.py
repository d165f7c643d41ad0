"""A dispatch that an op has planned. Its arguments are tensors, `Scalar`s and plain numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ferrule._lang.kernel import Kernel
from ferrule._lang.native_kernel import NativeKernel


class GroupDispatch(NamedTuple):
    """A dispatch whose grid counts whole workgroups."""

    kernel: Kernel | NativeKernel
    args: list[Any]
    grid: int | tuple[int, ...]
    threadgroup_memory: Sequence[int] = ()
    # Unless 0, the most multiply-adds that the whole grid does, by which Metal keeps its command
    # buffers short. Otherwise Metal counts every branch, and guesses at loops that tensors bound.
    work: int = 0


class ThreadDispatch(NamedTuple):
    """A dispatch whose grid counts threads, of which exactly so many run."""

    kernel: Kernel
    args: list[Any]
    grid: int


Dispatch: TypeAlias = GroupDispatch | ThreadDispatch


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
