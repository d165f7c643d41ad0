"""The checks of an op's arguments. A planner makes all its checks before its launches."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule._core import Param
from ferrule._dtypes import DType, bf16, f16, f32, i32, i64, u32, u64
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.device import Device
from ferrule.errors import BindError
from ferrule.ops._helpers import LOWEST
from ferrule.ops._operands import Scalar, value_of

FLOATS = (f32, f16, bf16)
IDS = (i32, u32, i64, u64)
MAX_ELEMENTS = 2**31 - 2**20  # ops index with i32, and a strided loop may step past the end

Shape: TypeAlias = tuple[int, ...]


class Checker:
    """Checks the arguments of one call to an op. Each error names the op and the argument.

    Addresses and numbers differ between the calls that one plan serves. So the rules on those are
    also noted, in `kept_apart` and `bounds`, for the plan to test at each call.
    """

    def __init__(self, op: str, device: Device) -> None:
        self.op, self._device = op, device
        self._seen: dict[str, Tensor] = {}
        self.outputs: list[Tensor] = []
        self.kept_apart: list[tuple[Tensor, Tensor, bool]] = []  # (output, other, may be in place)
        self.bounds: list[tuple[Scalar, str, float, float]] = []  # (scalar, name, least, most)
        self.param_bounds: list[tuple[Scalar, int, int, str, str]] = []  # for `OpPlan.bound_param`

    def error(self, message: str) -> BindError:
        return BindError(f"ops.{self.op}: {message}")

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
            kind = type(value_of(t)).__name__
            raise TypeError(f"ops.{self.op}: {name} must be a Tensor, not {kind}")
        if t.device is not self._device:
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
        input named in `in_place`, if the two have the same elements in the same places.
        """
        others = dict(self._seen)
        self.input(name, t, shape, dtypes)
        if t.buffer.read_only:
            raise self.error(f"{name} is read-only memory; pass a tensor that may be written")
        if t.read_only:
            raise self.error(
                f"{name} is read-only, as its elements overlap like a broadcast's; pass the tensor "
                f"that it is a view of, or a new one from dev.empty({t.shape}, fr.{t.dtype})"
            )
        for other, u in others.items():
            may_be_in_place = other in in_place and _places(t) == _places(u)
            self.kept_apart.append((t, u, may_be_in_place))
            if not t.overlaps(u):
                continue
            if other not in in_place:
                raise self.error(f"{name} overlaps {other}; give it memory of its own")
            if not (may_be_in_place and t.gpu_address == u.gpu_address):
                raise self.error(f"{name} partly overlaps {other}; it must be the same or apart")
        self.outputs.append(t)
        return t.shape

    def limit(self, name: str, shape: Shape) -> None:
        if math.prod(shape) > MAX_ELEMENTS:
            raise self.error(
                f"{name} has {math.prod(shape)} elements, and the limit is {MAX_ELEMENTS}; "
                "work on slices of it"
            )

    def span(self, name: str, first: Scalar, count: int, of: str, length: int) -> None:
        """Checks that `count` positions from `first` on fit in `length`, the length of `of`.

        A Param has no value yet, so a kernel must check its bounds.
        """
        if count > length:
            raise self.error(f"{count} positions do not fit in {of}, which has {length}")
        rule = f"0 to {length - count}, so that {count} positions fit in {of}, which has {length}"
        rule = rule if count else f"0 to {length}, the length of {of}"
        self.integer(name, first, 0, length - count, rule)

    def not_on_host(self, name: str, scalar: Scalar) -> None:
        """For an argument that may be a tensor with a value for each row, but is not one."""
        value = value_of(scalar)
        if isinstance(value, list | tuple | np.ndarray):
            raise TypeError(
                f"ops.{self.op}: {name} must be a number, a Param or a Tensor, not "
                f"{type(value).__name__}; for a value in each row, copy it with dev.tensor"
            )

    def integer(self, name: str, scalar: Scalar, least: int, most: int, rule: str) -> None:
        """`rule` says in words that the integer must be from `least` to `most`."""
        value = value_of(scalar)
        if isinstance(value, Param):
            return
        if not isinstance(value, numbers.Integral):
            raise TypeError(f"ops.{self.op}: {name} must be an int or a Param, not {value!r}")
        if not least <= operator.index(value) <= most:
            raise self.error(f"{name} is {value}; it must be {rule}")
        self.bounds.append((scalar, name, least, most))

    def integer_at_replay(
        self, name: str, scalar: Scalar, least: int, most: int, rule: str
    ) -> None:
        """As `integer`, and a Param is held to the rule too, when it is given a value."""
        self.integer(name, scalar, least, most, rule)
        if scalar.is_param:
            self.param_bounds.append((scalar, least, most, f"ops.{self.op}: {name}", rule))

    def choice(self, name: str, value: object, choices: tuple[object, ...]) -> None:
        if value not in choices:
            raise self.error(f"{name} is {value!r}; it must be one of {choices}")

    def number(
        self, name: str, scalar: Scalar, least: float = LOWEST, most: float = -LOWEST
    ) -> None:
        value: Any = value_of(scalar)
        if isinstance(value, Param):
            return
        if not isinstance(value, numbers.Real):
            raise TypeError(f"ops.{self.op}: {name} must be a float or a Param, not {value!r}")
        if not least <= _exactly(value) <= most:
            bound = f" of at least {least}" if least > LOWEST else ""
            bound = f" from {least} to {most}" if most < -LOWEST else bound
            raise self.error(f"{name} is {value}; it must be a finite f32{bound}")
        self.bounds.append((scalar, name, least, float(most)))


def _exactly(value: Any) -> Any:
    """A NumPy scalar as Python's number, since a narrow one would round what it is compared to."""
    return value.item() if isinstance(value, np.generic) else value


def _places(t: Tensor) -> object:
    """Equal for two tensors whose elements lie at the same offsets from their starts."""
    steps = [stride for stride, extent in zip(t.strides, t.shape, strict=True) if extent > 1]
    return t.shape, t.dtype.itemsize, steps
