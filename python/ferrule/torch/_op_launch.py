"""What one call of a kernel's custom op does: it makes the outputs, and dispatches the kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ferrule import _core
from ferrule._lang.kernel import Kernel
from ferrule._lang.native_kernel import NativeKernel
from ferrule.errors import BindError, KernelError
from ferrule.ir import Access
from ferrule.torch._devices import DTYPES, TORCH_DTYPES, device_for
from ferrule.torch._op_parameters import Parameter, parameters_of
from ferrule.torch._tensors import BadIndexError, obstacle, reader_for

Outputs = Callable[..., torch.Tensor | Sequence[torch.Tensor]]
Threads = Callable[..., int | Sequence[int]]
Returned: TypeAlias = torch.Tensor | tuple[torch.Tensor, ...] | None


@functools.cache
def _reader(where: torch.device) -> _core.TorchDevice:
    return reader_for(device_for(where), where)


class Launch:
    """A kernel with the rules for its outputs and its grid. The arguments are those of `op`."""

    def __init__(
        self, kernel: Kernel | NativeKernel, outputs: Outputs | None, threads: Threads | None
    ) -> None:
        self.kernel, self.outputs, self.threads = kernel, outputs, threads
        self.parameters = parameters = parameters_of(kernel)
        self._taken = taken = [p for p in parameters if not p.is_output]
        written = [n for n, p in enumerate(parameters) if p.access not in (None, Access.READ_ONLY)]
        tensors = [n for n, p in enumerate(taken) if p.access is not None]
        if not written:
            raise TypeError(f"{kernel.__name__} has no fr.Out or fr.InOut, so its op does nothing")
        if not tensors and outputs is None:
            raise TypeError(
                f"{kernel.__name__} takes no tensor to model its outputs on; give outputs="
            )
        self.mutated = [n for n, p in enumerate(taken) if p.access is Access.READ_WRITE]
        self._first_written = written[0]  # among the parameters
        self._first_tensor = tensors[0] if tensors else 0  # among the op's arguments
        self._output_slots = [n for n, p in enumerate(parameters) if p.is_output]
        self._output_dtypes = [p.dtype and TORCH_DTYPES[p.dtype] for p in parameters if p.is_output]

    def run(self, *args: Any) -> Returned:
        """The op on real tensors."""
        try:
            outputs = self._make_outputs(args)
        except (AttributeError, RuntimeError):
            self._check(self._taken, args)
            raise
        slots = list(args)
        for slot, output in zip(self._output_slots, outputs, strict=True):
            slots.insert(slot, output)
        written = slots[self._first_written]
        threads = written.numel() if self.threads is None else self.threads(*args)
        where = written.device
        reader = _reader(where)
        if written.is_mps:
            torch.mps.synchronize()
        try:
            reader.dispatch(self.kernel, tuple(slots), threads)
        except KernelError as error:
            raise BadIndexError(str(error)) from None
        except (BindError, TypeError):
            self._check(self.parameters, slots)  # for a message in torch's terms
            raise
        return _returned(outputs)

    def fake(self, *args: Any) -> Returned:
        """The op on tensors that have no values, as torch.compile's have."""
        outputs = self._make_outputs(args)
        given, made = iter(args), iter(outputs)
        self._check(
            self.parameters, [next(made if p.is_output else given) for p in self.parameters]
        )
        return _returned(outputs)

    def _make_outputs(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        if self.outputs is None:
            like, contiguous = args[self._first_tensor], torch.contiguous_format
            is_plain = like.is_contiguous()
            return [
                torch.empty_like(like)  # which takes half as long without keywords
                if is_plain and (dtype is None or dtype is like.dtype)
                else torch.empty_like(like, dtype=dtype, memory_format=contiguous)
                for dtype in self._output_dtypes
            ]
        made = self.outputs(*args)
        made = made if isinstance(made, tuple | list) else () if made is None else (made,)
        count = len(self._output_slots)
        if len(made) != count or not all(isinstance(each, torch.Tensor) for each in made):
            raise TypeError(
                f"outputs= must give a tensor for each of the {count} fr.Out of "
                f"{self.kernel.__name__}, but gave ({', '.join(type(x).__name__ for x in made)})"
            )
        storages = [t.untyped_storage() for t in made]
        taken = [t.untyped_storage() for t in args if isinstance(t, torch.Tensor)]
        if len(set(map(id, storages)).difference(map(id, taken))) != count:
            raise ValueError(
                f"outputs= gave {self.kernel.__name__} a tensor that shares memory with an "
                "argument or another output; make each anew, or use an fr.InOut"
            )
        return made

    def _check(self, parameters: Sequence[Parameter], slots: Sequence[Any]) -> None:
        """Raises an error that names the first tensor which the kernel cannot take."""
        where = next((given.device for given in slots if torch.is_tensor(given)), None)
        for (name, dtype, access), given in zip(parameters, slots, strict=True):
            if access is None:
                continue
            if not torch.is_tensor(given):
                problem = f"{name} must be a tensor, not {type(given).__name__}"
                raise TypeError(f"kernel '{self.kernel.__name__}': {problem}") from None
            reason = obstacle(given, where)
            if not reason and dtype and DTYPES[given.dtype] is not dtype:
                reason = f"is {given.dtype}, and must be {TORCH_DTYPES[dtype]}; convert it first"
            is_real = not isinstance(given, torch._subclasses.FakeTensor)
            if not reason and is_real and given.data_ptr() % given.itemsize:
                reason = "starts at a misaligned address, as a mapped file may; clone() it first"
            if reason:
                raise BindError(f"kernel '{self.kernel.__name__}': {name} {reason}") from None


def _returned(outputs: Sequence[torch.Tensor]) -> Returned:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
