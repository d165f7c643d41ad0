"""What the planners of the tuned CUDA kernels share."""

from ferrule._runtime.arrays import Tensor
from ferrule.ops._tuned import ALIGNMENT, FORMAT_MACROS, KernelBuilder

_INCLUDES = '#include "ferrule/abi.h"', '#include "ferrule/prelude.h"'
BUILDER = KernelBuilder("cuda", (*_INCLUDES, *FORMAT_MACROS), ("instructions.h",))


def compute_capability(t: Tensor) -> int:
    """Of the tensor's device: 90 for the target "sm_90a"."""
    return int(t.device._target.strip("sm_af"))


def rows_aligned(*arrays: Tensor) -> bool:
    """Whether every row of each array starts on a multiple of `ALIGNMENT` bytes."""
    return not any((t.gpu_address | t.shape[-1] * t.dtype.itemsize) % ALIGNMENT for t in arrays)


def next_power_of_two(n: int) -> int:
    """The smallest that is at least `n`."""
    return 1 << (n - 1).bit_length()
