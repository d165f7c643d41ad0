"""What the tests of the torch.compile backend share. Import it after `importorskip("torch")`."""

import torch
from torch.utils._pytree import tree_map_only


class Target:
    """Where a backend's tensors lie. Off a Mac, Metal shares the CPU's tensors."""

    def __init__(self, backend):
        on_mps = backend == "metal" and torch.backends.mps.is_available()
        self.backend = backend
        self.where = torch.device("mps" if on_mps else "cpu" if backend == "metal" else backend)

    def compile(self, function, *, dynamic=None, fullgraph=True, **options):
        options = {"device": self.backend, "fallback": False} | options
        return torch.compile(
            function, backend="ferrule", options=options, dynamic=dynamic, fullgraph=fullgraph
        )

    def moved(self, values):
        return tree_map_only(torch.Tensor, lambda t: same_layout(t, self.where), values)

    @property
    def device(self):
        import ferrule.torch

        return ferrule.torch.device_for(self.where, self.backend)


def same_layout(t, where=None):
    """A copy of the tensor's whole storage, viewed as the tensor views it."""
    memory = torch.empty(0, dtype=t.dtype, device=t.device).set_(t.untyped_storage())
    return memory.to(where, copy=True).as_strided(t.shape, t.stride(), t.storage_offset())


def to_cpu(values):
    return tree_map_only(torch.Tensor, lambda t: t.cpu(), values)
