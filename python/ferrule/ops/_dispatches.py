"""A dispatch that an op has planned but not yet recorded, and the recording of several at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ferrule._core import CommandBuffer, Param
from ferrule._lang.kernel import Kernel, NativeKernel


class GroupDispatch(NamedTuple):
    """A dispatch of whole workgroups."""

    kernel: Kernel | NativeKernel
    args: list[Any]
    groups: int | tuple[int, ...]
    threadgroup_memory: Sequence[int] = ()

    def record(self, cb: CommandBuffer) -> None:
        memory = list(self.threadgroup_memory)
        cb.dispatch_groups(self.kernel, self.args, self.groups, threadgroup_memory=memory)


class ThreadDispatch(NamedTuple):
    """A dispatch of exactly `threads` threads."""

    kernel: Kernel
    args: list[Any]
    threads: int

    def record(self, cb: CommandBuffer) -> None:
        cb.dispatch(self.kernel, self.args, self.threads)


Dispatch: TypeAlias = GroupDispatch | ThreadDispatch


def record_together(cb: CommandBuffer, dispatches: Sequence[Dispatch]) -> None:
    """Records all of `dispatches` or none, with no other thread's commands between them."""
    if len(dispatches) == 1:
        dispatches[0].record(cb)
        return
    # `cb.execute(tape)` is atomic, so the dispatches go into a temporary tape first. `execute`
    # takes a value for each of the tape's Params by name, so each Param argument is replaced by a
    # placeholder, and is passed as that placeholder's value.
    draft = cb.device.command_buffer(barriers="auto")
    params: dict[str, Param] = {}
    for dispatch in dispatches:
        for slot, argument in enumerate(dispatch.args):
            if type(argument) is Param:
                name = f"p{len(params)}"
                params[name], dispatch.args[slot] = argument, Param(name)
        dispatch.record(draft)
    cb.execute(draft.capture(), **params)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
