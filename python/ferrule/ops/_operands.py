"""The stand-ins that a planner gets for an op's arguments, and the way back from them.

A plan serves later calls with other tensors and numbers. So each argument of its dispatches is
traced to the *operand* that it came from: one of the call's tensors, numbers or Params.
"""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ferrule._core import Param
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.quant import QuantTensor


@dataclass(frozen=True, slots=True)
class Scalar:
    """A number or a Param that each call gives anew.

    A planner checks it and passes it to kernels. Only the `Checker` may look at its value.
    """

    operand: int
    _value: Any

    @property
    def is_param(self) -> bool:
        return isinstance(self._value, Param)


# What a dispatch's argument is: a constant (None), an operand (its number), or another view of an
# operand (its number, and the view's offset from the operand's start).
Origin: TypeAlias = int | tuple[int, int] | None


class Operands:
    """Numbers a call's arguments, as `OpArguments` in csrc/bindings/op_plans.cpp does."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._count = 0
        # A stand-in has a Buffer object of its own, which its views inherit. That tells them from
        # the views of another operand, even if the call gave one tensor for both.
        self._tensors: dict[Buffer, tuple[int, Tensor]] = {}
        self.stand_ins = [self._stand_in(argument) for argument in arguments]

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, QuantTensor):
            return QuantTensor(value.qdtype, *map(self._stand_in, (value.data, value.scales)))
        if isinstance(value, Tensor):
            own = Buffer(value.device, value.buffer)
            strides = None if value.is_contiguous else value.strides
            self.add(tensor := Tensor(own, value.dtype, value.shape, value.offset, strides))
            return tensor
        number, self._count = self._count, self._count + 1
        return Scalar(number, value) if isinstance(value, Param | numbers.Real) else value

    def add(self, whole: Tensor) -> None:
        """Gives the next number to a tensor whose Buffer object no other operand has."""
        self._tensors[whole.buffer] = self._count, whole
        self._count += 1

    def number_of(self, view: Tensor) -> int:
        """The operand that `view` is a view of."""
        return self._tensors[view.buffer][0]

    def origin(self, argument: Any) -> Origin:
        if not isinstance(argument, Tensor):
            return argument.operand if isinstance(argument, Scalar) else None
        number, whole = self._tensors[argument.buffer]
        return number if argument is whole else (number, argument.offset - whole.offset)


def value_of(argument: Any) -> Any:
    """What this call gave, for a check or for a message."""
    return argument._value if isinstance(argument, Scalar) else argument
