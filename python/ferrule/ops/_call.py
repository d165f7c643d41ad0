"""What every op does with its arguments: check them all, and only then record."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import DType, bf16, f16, f32, i32, i64, u32, u64
from ferrule._lang.kernel import Kernel, NativeKernel
from ferrule._runtime.arrays import Tensor
from ferrule.errors import BindError
from ferrule.ops._helpers import LOWEST
from ferrule.ops._scratch import note_dependency

FLOATS = (f32, f16, bf16)
IDS = (i32, u32, i64, u64)
MAX_ELEMENTS = 2**31 - 2**20  # ops index with i32, and a strided loop may step past the end

Position: TypeAlias = int | Param
Shape: TypeAlias = tuple[int, ...]


class Launch(NamedTuple):
    kernel: Kernel | NativeKernel
    args: list[Any]
    groups: int | Shape
    threadgroup_memory: Sequence[int] = ()

    def record(self, cb: CommandBuffer) -> None:
        memory = list(self.threadgroup_memory)
        cb.dispatch_groups(self.kernel, self.args, self.groups, threadgroup_memory=memory)


class FlatLaunch(NamedTuple):
    """A launch of exactly `threads` threads."""

    kernel: Kernel
    args: list[Any]
    threads: int

    def record(self, cb: CommandBuffer) -> None:
        cb.dispatch(self.kernel, self.args, self.threads)


def record_together(cb: CommandBuffer, launches: Sequence[Launch | FlatLaunch]) -> None:
    """Records all of `launches` or none, with no other thread's commands between them."""
    if len(launches) == 1:
        launches[0].record(cb)
        return
    # Executing a tape is atomic. It needs each Param by name, so the tape has Params of its own.
    draft = cb.device.command_buffer(barriers="auto")
    params: dict[str, Param] = {}
    for launch in launches:
        for slot, argument in enumerate(launch.args):
            if type(argument) is Param:
                name = f"p{len(params)}"
                params[name], launch.args[slot] = argument, Param(name)
        launch.record(draft)
    cb.execute(draft.capture(), **params)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def as_rows(t: Tensor) -> Tensor:
    """Merges all axes but the last."""
    *leading, width = t.shape
    return Tensor(t.buffer, t.dtype, (math.prod(leading), width), t.offset)


class Call:
    """The checks of one call to an op, which name the op and the argument when they refuse."""

    def __init__(self, op: str, cb: CommandBuffer) -> None:
        if not isinstance(cb, CommandBuffer):
            raise TypeError(f"ops.{op} takes a CommandBuffer first, not {type(cb).__name__}")
        self._op, self._cb = op, cb
        self._seen: dict[str, Tensor] = {}
        self.device = cb.device
        self.on_cpu = self.device.backend == "cpu"

    def error(self, message: str) -> BindError:
        return BindError(f"ops.{self._op}: {message}")

    def input(
        self,
        name: str,
        t: Tensor,
        shape: Shape | str | None = None,
        dtypes: Sequence[DType] = FLOATS,
    ) -> Shape:
        """`shape` is exact, or names the axes, as in "rows, width" or "..., width"."""
        if not isinstance(t, Tensor):
            raise TypeError(f"ops.{self._op}: {name} must be a Tensor, not {type(t).__name__}")
        if t.device is not self.device:
            raise self.error(f"{name} belongs to another device than the command buffer")
        if t.dtype not in dtypes:
            allowed = " or ".join(map(str, dtypes))
            raise self.error(f"{name} is {t.dtype}; it must be {allowed}, so cast it first")
        if isinstance(shape, str):
            rank = shape.count(",")
            if not (len(t.shape) >= rank if shape.startswith("...") else len(t.shape) == rank + 1):
                raise self.error(f"{name} has shape {t.shape}; it must be ({shape})")
        elif shape is not None and t.shape != shape:
            raise self.error(f"{name} has shape {t.shape}; it must be {shape}")
        self.limit(name, t.shape)
        self._seen[name] = t
        return t.shape

    def output(
        self,
        name: str,
        t: Tensor,
        shape: Shape | str | None = None,
        dtypes: Sequence[DType] = FLOATS,
        in_place: Sequence[str] = (),
    ) -> Shape:
        """It overlaps nothing checked so far, unless it is exactly one of `in_place`."""
        others = dict(self._seen)
        self.input(name, t, shape, dtypes)
        if t.read_only:
            raise self.error(f"{name} is read-only memory; pass a tensor that may be written")
        for other, u in others.items():
            if not t.overlaps(u):
                continue
            if other not in in_place:
                raise self.error(f"{name} overlaps {other}; give it memory of its own")
            if (t.gpu_address, t.nbytes, t.shape) != (u.gpu_address, u.nbytes, u.shape):
                raise self.error(f"{name} partly overlaps {other}; it must be the same or apart")
        note_dependency(self._cb, others.values(), t)
        return t.shape

    def limit(self, name: str, shape: Shape) -> None:
        if math.prod(shape) > MAX_ELEMENTS:
            raise self.error(
                f"{name} has {math.prod(shape)} elements, and the limit is {MAX_ELEMENTS}; "
                "work on slices of it"
            )

    def span(self, name: str, first: Position, count: int, of: str, length: int) -> None:
        """`count` places from `first` lie inside `of`. A Param is left to the kernel's check."""
        if count > length:
            raise self.error(f"{count} positions do not fit in {of}, which has {length}")
        if not isinstance(first, Param) and not 0 <= self.integer(name, first) <= length - count:
            raise self.error(
                f"{name} is {first}; it must be 0 to {length - count}, "
                f"so that {count} positions fit in {of}, which has {length}"
            )

    def integer(self, name: str, value: Any) -> int:
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"ops.{self._op}: {name} must be an int or a Param, not {value!r}")
        return operator.index(value)

    def number(self, name: str, value: float | Param, least: float = -math.inf) -> None:
        if isinstance(value, Param):
            return
        if not isinstance(value, numbers.Real):
            raise TypeError(f"ops.{self._op}: {name} must be a float or a Param, not {value!r}")
        if not (least <= value and abs(value) <= -LOWEST):
            bound = f" of at least {least}" if math.isfinite(least) else ""
            raise self.error(f"{name} is {value}; it must be a finite f32{bound}")
