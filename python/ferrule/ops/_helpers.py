"""Constants and helper functions that the portable kernels of several ops share."""

import math
from typing import Any

from ferrule._dtypes import f32
from ferrule._lang import intrinsics as fr
from ferrule._lang.kernel import func

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
PRECISIONS = ("exact", "fast")
# The lowest finite f32 starts a running maximum; -inf would make `maximum - maximum` NaN.
LOWEST = -(2.0**128 - 2.0**104)
RUN = 32  # a long sum adds this many terms with no compensation, and then calls `carry`
LEAST_MEAN_SQUARE = 2.0**-100  # in a smaller mean, squares that underflowed may matter


@func
def assert_in_bounds(element: Any) -> None:
    """Marks a load that is made only for its bounds check: `assert_in_bounds(array[index])`.

    In a checked kernel, a bad index fails the submission with KernelError, even if the loaded
    element is unused.
    """


@func
def carry(total: Any, part: Any) -> Any:
    """A step of Kahan summation: returns `total + part`, and the rounding error of that addition.

    The caller starts its next partial sum from the error, so the total's error does not grow with
    the number of terms. The error of an infinite total is 0, not NaN.
    """
    new_total = total + part
    return new_total, part - (new_total - total) if abs(new_total) < math.inf else 0.0


@func
def inverse_rms(squares: f32, x: Any, start: Any, width: Any, eps: f32) -> Any:
    """`1 / sqrt(squares / width + eps)`, where `squares` sums `x[start : start + width] ** 2`.

    If the squares overflowed or underflowed, the row is summed again, scaled by a power of two.
    """
    mean, factor = squares / width + eps, 1.0
    if mean == math.inf or mean < LEAST_MEAN_SQUARE:
        factor = 2.0**-80 if mean > 1.0 else 2.0**80
        total, part = 0.0, 0.0
        for i in range(width):
            scaled = f32(x[start + i]) * factor
            total, part = carry(total, fr.fma(scaled, scaled, part))
        mean = total / width + eps * factor * factor
    return fr.rsqrt(mean) * factor


@func
def activate(x: f32, activation: str | None) -> Any:
    if activation is None:
        return x
    if activation == "relu":
        return 0.0 if x < 0.0 else x  # NaN stays NaN, which `max` would not ensure
    if activation == "silu":
        return x / (1.0 + fr.exp(-x))
    if activation == "gelu":
        return 0.5 * x * (1.0 + fr.erf(x * math.sqrt(0.5)))
    return 0.5 * x * (1.0 + fr.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@func
def load_f32(array: Any, index: Any, width: int) -> Any:
    """`width` consecutive elements from `index` on, as a vector or as a tuple of one."""
    if width == 1:
        return (f32(array[index]),)
    return f32(fr.load(array, index, width))


@func
def team_sum(value: f32, team_size: int) -> Any:
    """The sum over a team's lanes, in each of those lanes."""
    if team_size == 32:
        return fr.simd_sum(value)
    total = value
    for step in range(round(math.log2(team_size))):
        total += fr.simd_shuffle(total, fr.lane_id() ^ (1 << step))
    return total


@func
def _across_simd_groups(value: Any, identity: Any, size: int) -> Any:
    """Returns to lane n the `value` of SIMD group n, or `identity` if there is no such group."""
    values = fr.shared(value.dtype, 32)
    if fr.lane_id() == 0:
        values[fr.local_id() // 32] = value
    fr.barrier()
    return values[fr.lane_id()] if fr.lane_id() < size // 32 else identity


@func
def group_sum(value: Any, size: int) -> Any:
    """The sum over a workgroup of `size` threads, in each thread."""
    total = fr.simd_sum(value)
    return total if size == 32 else fr.simd_sum(_across_simd_groups(total, 0, size))


@func
def group_max(value: Any, size: int) -> Any:
    """The maximum over a workgroup of `size` threads, in each thread."""
    largest = fr.simd_max(value)
    return largest if size == 32 else fr.simd_max(_across_simd_groups(largest, largest, size))
