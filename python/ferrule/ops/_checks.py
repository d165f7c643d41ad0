"""The checks of an op's arguments. An op makes all its checks before it records anything."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import DType, bf16, f16, f32, i32, i64, u32, u64
from ferrule._runtime.arrays import Tensor
from ferrule.errors import BindError
from ferrule.ops._helpers import LOWEST
from ferrule.ops._scratch import note_dependency

FLOATS = (f32, f16, bf16)
IDS = (i32, u32, i64, u64)
MAX_ELEMENTS = 2**31 - 2**20  # ops index with i32, and a strided loop may step past the end

Shape: TypeAlias = tuple[int, ...]


def as_rows(t: Tensor) -> Tensor:
    """A 2-D view, in which all axes but the last are merged."""
    *leading, width = t.shape
    return Tensor(t.buffer, t.dtype, (math.prod(leading), width), t.offset)


class Checker:
    """Checks the arguments of one call to an op. Each error names the op and the argument."""

    def __init__(self, op: str, cb: CommandBuffer) -> None:
        if not isinstance(cb, CommandBuffer):
            raise TypeError(f"ops.{op} takes a CommandBuffer first, not {type(cb).__name__}")
        self._op, self._cb = op, cb
        self._seen: dict[str, Tensor] = {}
        self.device = cb.device

    def error(self, message: str) -> BindError:
        return BindError(f"ops.{self._op}: {message}")

    def input(
        self,
        name: str,
        t: Tensor,
        shape: Shape | str | None = None,
        dtypes: Sequence[DType] = FLOATS,
    ) -> Shape:
        """Checks a tensor that the op reads, and returns its shape.

        A tuple for `shape` must match exactly. A string names the axes and fixes only the rank:
        "rows, width" is 2, and "..., width" is at least 1.
        """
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
        """Checks a tensor that the op writes, as `input` does, and returns its shape.

        It may overlap no tensor checked so far, so check the inputs first. The exception is an
        input named in `in_place`, if the two have the same memory and shape.
        """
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

    def span(self, name: str, first: int | Param, count: int, of: str, length: int) -> None:
        """Checks that `count` positions from `first` on fit in `length`, the length of `of`.

        A Param has no value yet, so a kernel must check its bounds.
        """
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
