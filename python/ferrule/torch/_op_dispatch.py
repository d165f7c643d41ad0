"""The entries of a kernel's custom op in torch's dispatcher, for the devices that run kernels.

A custom op's usual entries are layers of Python that take several times as long as a small kernel.
These skip the layers that a call does not need, and leave any other call to the usual ones.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd import forward_ad

from ferrule.torch._op_launch import Launch

# Owns its entries, which last as long as the process.
_LIBRARY = torch.library.Library("ferrule", "FRAGMENT")
_BACKENDS = ("CPU", "CUDA", "MPS")  # as dispatch keys


def register_entries(op: torch.library.CustomOpDef, launch: Launch) -> None:
    """Makes `op` call `launch.run` by the shortest way.

    An op that mutates an argument also refuses a call that autograd would track. torch would let
    that pass, and then give gradients that ignore the write.
    """
    usual = torch.library.get_kernel(op._qualname, "AutogradCPU")
    later_keys, is_tracked = torch._C._after_ADInplaceOrView_keyset, torch._C._any_requires_grad
    run, mutated = launch.run, launch.mutated

    def at_autograd(backend: Any, keyset: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise RuntimeError(
                f"the op of the kernel '{launch.kernel.__name__}' has no forward-mode derivative; "
                "use backward(), or torch's own ops"
            )
        if torch.is_grad_enabled() and is_tracked(*args):
            if mutated:
                raise RuntimeError(
                    f"the kernel '{launch.kernel.__name__}' writes an argument in place, so its op "
                    "has no gradient, but an argument requires one; call it under torch.no_grad(), "
                    "or use fr.Out and give ferrule.torch.op a backward="
                )
            return usual.call_boxed(keyset, *args)
        # A tensor subclass, a mode or a lazy negation has a key of its own above the backend's.
        if (keyset & later_keys).highestPriorityTypeId() != backend:
            return usual.call_boxed(keyset, *args)
        if mutated:
            torch.autograd.graph.increment_version([args[index] for index in mutated])
        return run(*args)

    for name in _BACKENDS:
        entry = functools.partial(at_autograd, getattr(torch.DispatchKey, name))
        _LIBRARY.impl(op._name, entry, f"Autograd{name}", with_keyset=True)
        _LIBRARY.impl(op._name, run, name)


def _has_tangent(argument: Any) -> bool:
    return torch.is_tensor(argument) and forward_ad.unpack_dual(argument).tangent is not None
