"""Functions that the kernels of several ops call."""

import math
from typing import Any

from ferrule._dtypes import f32
from ferrule._kernel import func
from ferrule._lang import intrinsics as fr

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
LOWEST = -3.4e38  # starts a running maximum; -inf would make `maximum - maximum` NaN


@func
def activate(x: f32, activation: str) -> Any:
    if activation == "silu":
        return x / (1.0 + fr.exp(-x))
    if activation == "gelu":
        return 0.5 * x * (1.0 + fr.erf(x * math.sqrt(0.5)))
    return 0.5 * x * (1.0 + fr.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@func
def load_f32(array: Any, index: Any, width: int) -> Any:
    """`width` consecutive elements. A GPU wants several in each lane; the CPU's lanes want one."""
    if width == 1:
        return (f32(array[index]),)
    return f32(fr.load(array, index, width))


@func
def _gather(value: Any, identity: Any, size: int) -> Any:
    """Gives lane n the `value` of SIMD group n."""
    values = fr.shared(value.dtype, 32)
    if fr.lane_id() == 0:
        values[fr.local_id() // 32] = value
    fr.barrier()
    return values[fr.lane_id()] if fr.lane_id() < size // 32 else identity


@func
def group_sum(value: Any, size: int) -> Any:
    total = fr.simd_sum(value)
    return total if size == 32 else fr.simd_sum(_gather(total, 0, size))


@func
def group_max(value: Any, size: int) -> Any:
    top = fr.simd_max(value)
    return top if size == 32 else fr.simd_max(_gather(top, top, size))
