"""Functions that the kernels of several ops call."""

import math
from typing import Any

from ferrule._dtypes import f32
from ferrule._lang import intrinsics as fr
from ferrule._lang.kernel import func

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
# The lowest finite f32 starts a running maximum; -inf would make `maximum - maximum` NaN.
LOWEST = -(2.0**128 - 2.0**104)
RUN = 32  # terms that are added plainly, before `carry` moves their sum to a total
_LEAST_MEAN_SQUARE = 2.0**-100  # below it, squares that underflowed may matter


@func
def carry(total: Any, part: Any) -> Any:
    """Moves `part` into `total`, and gives the new total and the part that rounding left over.

    A sum that goes on from that remainder has an error that does not grow with its length.
    """
    moved = total + part
    return moved, part - (moved - total) if abs(moved) < math.inf else 0.0


@func
def inverse_rms(squares: f32, x: Any, start: Any, width: Any, eps: f32) -> Any:
    """`1 / sqrt(squares / width + eps)`, for the sum of squares of the row of `x` at `start`.

    If the squares left the range of an f32, the row is summed again, scaled by a power of two.
    """
    mean, factor = squares / width + eps, 1.0
    if mean == math.inf or mean < _LEAST_MEAN_SQUARE:
        factor = 2.0**-80 if mean > 1.0 else 2.0**80
        total, part = 0.0, 0.0
        for i in range(width):
            scaled = f32(x[start + i]) * factor
            total, part = carry(total, fr.fma(scaled, scaled, part))
        mean = total / width + eps * factor * factor
    return fr.rsqrt(mean) * factor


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
