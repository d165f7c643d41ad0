"""`op`: a kernel as a `torch.library` custom op."""

from __future__ import annotations

import pickle
import sys
import threading
from collections.abc import Hashable
from typing import Any, Self

import torch

from ferrule._lang.kernel import Kernel, _imported
from ferrule._lang.native_kernel import NativeKernel
from ferrule.torch import _op_autograd
from ferrule.torch._op_autograd import Backward
from ferrule.torch._op_dispatch import register_entries
from ferrule.torch._op_launch import Launch, Outputs, Threads
from ferrule.torch._op_names import new_name
from ferrule.torch._op_parameters import schema_of

_lock = threading.Lock()
# Every op of the process, by the arguments that made it. None is ever dropped, since a compiled
# graph may call it by name.
_ops: dict[Hashable, KernelOp] = {}


class KernelOp(torch.library.CustomOpDef):  # type: ignore[misc]
    """What `op` returns: a custom op that can also be copied and pickled, as a function can."""

    def __init__(self, launch: Launch, backward: Backward | None, module: str) -> None:
        """`module` names the module that asked for the op."""
        kernel, schema = launch.kernel.__name__, schema_of(launch.parameters)
        if launch.mutated and backward:
            raise TypeError(
                f"{kernel} has an fr.InOut, and PyTorch takes no backward for an op that writes "
                "an argument; write to an fr.Out instead"
            )
        name = new_name(kernel, schema, repr(launch.parameters), launch.outputs, backward)
        super().__init__("ferrule", name, schema, launch.run)
        self._parts, self._module = (
            (launch.kernel, launch.outputs, launch.threads, backward),
            module,
        )
        self.register_kernel(None, launch.run)
        self.register_fake(launch.fake)
        register_entries(self, launch)
        if backward:
            _op_autograd.register_backward(self, kernel, backward)
        elif not launch.mutated:
            _op_autograd.refuse_backward(self, kernel)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._parts)
        except (pickle.PicklingError, AttributeError, TypeError):
            # A lambda, most likely. Failing a name, the caller's own pickler may yet manage.
            for name, value in getattr(sys.modules.get(self._module), "__dict__", {}).items():
                if value is self:
                    return _imported, (f"{self._module}:{name}",)
        return op, self._parts


def op(
    kernel: Kernel | NativeKernel,
    outputs: Outputs | None = None,
    threads: Threads | None = None,
    backward: Backward | None = None,
) -> KernelOp:
    """Returns a `torch.library` custom op that runs a kernel on PyTorch's tensors, with no copy.

    The op takes the kernel's `In`, `InOut` and scalar parameters in order. It returns the `Out`
    ones: a tensor, a tuple of several, or None. It runs on the tensors' device, which is the CPU,
    CUDA or MPS, and takes any strides. On CUDA it runs on the current stream without waiting, and
    can be captured in a CUDA graph. `torch.compile` keeps it in the graph.

    A call raises `BindError` for a tensor of the wrong dtype or device. A failed check in the
    kernel raises a `KernelError` that is also an `IndexError` and a `RuntimeError`. On CUDA that
    error comes from the first call of any such op, or of a compiled model, after the kernel ends.

    The op pickles as its kernel and its three functions or, if one of those is a lambda, as the
    name of the global variable that holds the op.

    Args:
        kernel: The kernel. A template's arrays take their types from each call's tensors, and
            `Kernel.specialize` must have given it everything else.
        outputs: `outputs(*args)` makes the tensor, or the tuple of tensors, for the `Out`
            parameters. It may use only the shapes, dtypes and devices of the tensors in `args`. By
            default each is a contiguous tensor like the first in `args`, but with the dtype that
            its parameter declares.
        threads: `threads(*args)` gives the grid: a number, or a tuple for up to three axes. By
            default there is a thread for each element of the first tensor that the kernel writes.
        backward: `backward(*grads, *args)` takes a gradient for each output, and gives a gradient
            or None for each tensor in `args`. Without it, a backward pass raises `RuntimeError`.
            A kernel with an `InOut` can have none, and its op refuses a call that autograd tracks.

    Raises:
        ProgramError: The kernel is a template that still needs a constant or a scalar's type.
        TypeError: The kernel writes nothing, needs `outputs`, or has an `InOut` and a `backward`.

    Example:
        >>> import torch
        >>> import ferrule.torch
        >>> @fr.kernel
        ... def scale(x: fr.In[fr.f32], out: fr.Out[fr.f32], a: fr.f32):
        ...     out[fr.global_id()] = a * x[fr.global_id()]
        >>> scaled = ferrule.torch.op(scale, backward=lambda grad, x, a: a * grad)
        >>> x = torch.ones(3, requires_grad=True)
        >>> scaled(x, 2.0).sum().backward()
        >>> x.grad
        tensor([2., 2., 2.])
    """
    if not isinstance(kernel, Kernel | NativeKernel):
        raise TypeError(
            f"a kernel is needed, not {type(kernel).__name__}; decorate a function with @fr.kernel"
        )
    functions = {"outputs": outputs, "threads": threads, "backward": backward}
    for name, function in functions.items():
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a function of the op's arguments, not {function!r}")
    # The op keeps its functions alive, so no other object can come to have their ids.
    key = _identity(kernel), *map(id, functions.values())
    module = sys._getframe(1).f_globals.get("__name__", "")
    with _lock:
        if key not in _ops:
            _ops[key] = KernelOp(Launch(kernel, outputs, threads), backward, module)
        return _ops[key]


def _identity(kernel: Kernel | NativeKernel) -> Hashable:
    """Equal for the copies of a finished kernel, so that each unpickling does not add an op."""
    if isinstance(kernel, Kernel) and kernel._program is not None:
        return kernel.__name__, kernel.program.to_wire()
    return kernel
