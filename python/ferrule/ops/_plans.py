"""Plans: an op checks its arguments and chooses its dispatches once for each kind of call.

An op's *planner* is a function under `@planned`, which makes its checks and then its launches. The
decorator gives the function that records the op. That is native code, in
csrc/bindings/op_plans.cpp, and calls the planner only for a new kind of call, or for a call that
breaks a rule.

A kind of call is all of the following, and a planner may depend on nothing else:

- The device, and FERRULE_TUNED.
- Each tensor's dtype, shape and strides, whether it is read-only, and its address modulo 16.
- The Python type of each positional argument: so whether it is None, a number or a Param.
- The value of each keyword argument. As in a kernel, those are the constants.

The rest differs from call to call. The `Checker` notes its rules on overlaps and on the range of
each number, and native code tests those at every call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ferrule._core import OpPlan, OpPlans
from ferrule._dtypes import DType
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.device import Device
from ferrule._runtime.quant import QuantTensor
from ferrule.ops._checks import Checker, Shape
from ferrule.ops._dispatches import Dispatch, GroupDispatch
from ferrule.ops._operands import Operands, value_of
from ferrule.ops._scratch import Scratch


class Plan:
    """What a planner fills in. Its tensors are stand-ins, so it launches them or views of them."""

    def __init__(self, op: str, device: Device, tuned: bool, operands: Operands) -> None:
        self.op, self.device, self.check = op, device, Checker(op, device)
        # The debug device's checker cannot see into a hand-written kernel.
        self.allows_tuned = tuned and not device.debug
        self.dispatches: list[Dispatch] = []
        self._operands = operands
        self._scratch: Scratch | None = None

    def launch(self, *dispatches: Dispatch) -> None:
        self.dispatches += dispatches

    def scratch(self, shape: Shape, dtype: DType) -> Tensor:
        """A contiguous tensor that each use of the op has to itself. Its values are undefined."""
        self._scratch = self._scratch or Scratch(self.device, self._operands)
        return self._scratch.tensor(shape, dtype)

    def compiled(self, shapes: str) -> OpPlan:
        """The native form, with every kernel compiled. `shapes` is for profiles."""
        native, operands = OpPlan(self.op, shapes), self._operands
        for output, other, in_place in self.check.kept_apart:
            native.keep_apart(operands.number_of(output), operands.number_of(other), in_place)
        for scalar, name, least, most in self.check.bounds:
            native.bound(scalar.operand, name, least, most)
        for scalar, least, most, subject, rule in self.check.param_bounds:
            native.bound_param(scalar.operand, least, most, subject, rule)
        if self._scratch:
            self._scratch.add_to(native, self.dispatches, self.check.outputs[-1])
        for dispatch in self.dispatches:
            native.add_dispatch(
                self.device,
                dispatch.kernel,
                tuple(map(value_of, dispatch.args)),
                tuple(map(operands.origin, dispatch.args)),
                dispatch.grid,
                isinstance(dispatch, GroupDispatch),
                dispatch.threadgroup_memory if isinstance(dispatch, GroupDispatch) else (),
                dispatch.work if isinstance(dispatch, GroupDispatch) else 0,
            )
        return native


def planned(op: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turns `planner(plan, *operands, **constants)` into `record(cb, *operands, **constants)`.

    `op` is the public name. Errors and profiles show that, and the names of the parameters.
    """
    return lambda planner: OpPlans(op, functools.partial(_make, op, planner), QuantTensor).record


def _make(
    op: str,
    planner: Callable[..., None],
    call: tuple[Device, bool, Sequence[Any]],
    constants: dict[str, Any],
) -> OpPlan:
    device, tuned, arguments = call
    operands = Operands(arguments)
    plan = Plan(op, device, tuned, operands)
    planner(plan, *operands.stand_ins, **constants)
    named = zip(planner.__code__.co_varnames[1:], arguments, strict=False)
    tensors = ((name, t) for name, t in named if isinstance(t, Tensor | QuantTensor))
    return plan.compiled(", ".join(f"{name} {_format(t)}{list(t.shape)}" for name, t in tensors))


def _format(t: Tensor | QuantTensor) -> str:
    return t.qdtype.value if isinstance(t, QuantTensor) else t.dtype.name
