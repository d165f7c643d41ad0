"""PyTorch on ferrule: whole models through `torch.compile`, and single kernels as custom ops.

`torch.compile(model, backend="ferrule")` needs no import. `op` wraps a kernel, and `device_for`
gives the `Device` that runs both, for its profiles and statistics.
"""

from ferrule.torch._backend import backend
from ferrule.torch._devices import device_for
from ferrule.torch._op import op

__all__ = ["backend", "device_for", "op"]
