"""The declarations of the functions that kernels call. They have no bodies, and never run.

The front end recognises a call of one, and calls.py gives its meaning in the IR.
"""

# mypy: disable-error-code="empty-body"

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from ferrule._dtypes import DTypeLike
from ferrule.errors import ProgramError

_P = ParamSpec("_P")
_R = TypeVar("_R")
# Hints for a user who calls one of these on the host, expecting `np.load` or the like.
_ON_THE_HOST = {
    "load": ", where it loads a vector from an array; ferrule reads no files, so read this one "
    "with NumPy or safetensors and pass each array to dev.tensor",
    "store": ", where it stores a vector in an array; to save a tensor, save its .numpy()",
    "random": "; for a random tensor, pass a random NumPy array to dev.tensor",
}


def _intrinsic(declaration: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keeps a declaration's signature and docstring, and makes a call from the host an error."""

    @functools.wraps(declaration)
    def refuse(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        name = declaration.__name__
        raise ProgramError(
            f"fr.{name} works only inside @fr.kernel or @fr.func{_ON_THE_HOST.get(name, '')}"
        )

    return refuse


@_intrinsic
def global_id(axis: int = 0) -> Any:
    """Returns this thread's position in the whole grid, along one axis.

    Args:
        axis: 0, 1 or 2, for x, y or z. It must be a constant.

    Returns:
        An integer of the kernel's `index` type, which is i32 by default.

    Example:
        >>> @fr.kernel
        ... def positions(out: fr.Out[fr.i32, 2]):
        ...     x, y = fr.global_id(0), fr.global_id(1)
        ...     out[y, x] = 10 * y + x
        >>> out = dev.empty((2, 3), fr.i32)
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch_threads(positions, [out], grid=(3, 2))
        >>> out.numpy().tolist()
        [[0, 1, 2], [10, 11, 12]]
    """


@_intrinsic
def local_id(axis: int = 0) -> Any:
    """Returns this thread's position in its workgroup, along one axis. In CUDA, `threadIdx`.

    Args:
        axis: 0, 1 or 2, for x, y or z. It must be a constant.

    Returns:
        An integer of the kernel's `index` type, which is i32 by default.
    """


@_intrinsic
def group_id(axis: int = 0) -> Any:
    """Returns the position of this thread's workgroup in the grid. In CUDA, `blockIdx`.

    The value is uniform across the workgroup, so a branch on it may hold a `barrier`.

    Args:
        axis: 0, 1 or 2, for x, y or z. It must be a constant.

    Returns:
        An integer of the kernel's `index` type, which is i32 by default.
    """


@_intrinsic
def group_count(axis: int = 0) -> Any:
    """Returns the number of workgroups in the grid, along one axis. In CUDA, `gridDim`.

    The value is uniform across the grid, so a branch on it may hold a `barrier`.

    Args:
        axis: 0, 1 or 2, for x, y or z. It must be a constant.

    Returns:
        An integer of the kernel's `index` type, which is i32 by default.
    """


@_intrinsic
def lane_id() -> Any:
    """Returns this thread's position in its SIMD group, 0 to 31, in the kernel's `index` type.

    A SIMD group, which CUDA calls a warp, is 32 threads of one workgroup on every backend.
    """


@_intrinsic
def shared(dtype: DTypeLike, n: int | Sequence[int] | None = None) -> Any:
    """Declares an uninitialised array that all threads of a workgroup share.

    This is CUDA's shared memory, and Metal's threadgroup memory. Call `barrier` between one
    thread's write and another's read. A kernel that has a shared array runs only in whole
    workgroups, and its shared arrays together must fit `dev.limits.max_threadgroup_memory`.

    Args:
        dtype: The element type.
        n: The number of elements, or a shape of up to 8 axes such as `(rows, columns)`. It must be
            constant. Without it the array is flat and dynamic: the kernel's k-th such array takes
            its size in bytes from the dispatch's `threadgroup_memory[k]`.

    Returns:
        An array, which takes one index for each axis, and has `shape` and `size`.

    Example:
        >>> @fr.kernel(workgroup_size=4)
        ... def reverse(x: fr.InOut[fr.f32]):
        ...     tile, i = fr.shared(fr.f32, 4), fr.local_id()
        ...     tile[i] = x[i]
        ...     fr.barrier()
        ...     x[i] = tile[3 - i]
        >>> x = dev.tensor([1.0, 2.0, 3.0, 4.0])
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch_groups(reverse, [x], groups=1)
        >>> x.numpy().tolist()
        [4.0, 3.0, 2.0, 1.0]
    """


@_intrinsic
def local(dtype: DTypeLike, n: int | Sequence[int]) -> Any:
    """Declares an uninitialised array that is private to this thread.

    An array of up to 256 elements stays in registers if `load` and `store` do not touch it, and
    every index is made of constants and the counters of short constant loops.

    Args:
        dtype: The element type.
        n: The number of elements, or a shape of up to 8 axes such as `(rows, columns)`. It must be
            constant. A kernel's local arrays may take 16 KiB in all.

    Returns:
        An array, which takes one index for each axis, and has `shape` and `size`.
    """


@_intrinsic
def barrier() -> None:
    """Waits until every thread of the workgroup has arrived. In CUDA, `__syncthreads`.

    Afterwards each thread sees what the others wrote before the barrier. It does not synchronise
    different workgroups. A kernel that has a barrier runs only in whole workgroups.

    Control flow around the call must be uniform across the workgroup. A branch, a loop or an
    earlier `return` may depend on scalar parameters, lengths or `group_id`, but not on `local_id`
    or `global_id`. Otherwise, defining the kernel raises `ProgramError`.
    """


@_intrinsic
def simd_sum(value: Any) -> Any:
    """Returns the sum of `value` over the 32 lanes of the SIMD group, in every lane.

    Control flow around the call must be uniform across the SIMD group, so that every lane reaches
    it: `if fr.local_id() < 32:` is allowed, and `if fr.lane_id() == 0:` is not. The kernel's
    `workgroup_size` must be a multiple of 32 threads. Otherwise, defining the kernel raises
    `ProgramError`. The kernel runs only in whole workgroups.

    Args:
        value: A number, or a vector, which is reduced element by element. A type under 32 bits is
            widened first, and the result has the wider type.

    Example:
        >>> @fr.kernel(workgroup_size=32)
        ... def total(x: fr.In[fr.i32], out: fr.Out[fr.i32]):
        ...     result = fr.simd_sum(x[fr.global_id()])
        ...     if fr.lane_id() == 0:
        ...         out[fr.group_id()] = result
        >>> x, out = dev.tensor(np.arange(64), fr.i32), dev.empty(2, fr.i32)
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch_groups(total, [x, out], groups=2)
        >>> out.numpy().tolist()
        [496, 1520]
    """


@_intrinsic
def simd_max(value: Any) -> Any:
    """Returns the maximum of `value` over the 32 lanes of the SIMD group, in every lane.

    If any lane has NaN, the result is NaN. As for `simd_sum`, every lane must reach the call.

    Args:
        value: A number, or a vector, which is reduced element by element. A type under 32 bits is
            widened first, and the result has the wider type.
    """


@_intrinsic
def simd_min(value: Any) -> Any:
    """Returns the minimum of `value` over the 32 lanes of the SIMD group, in every lane.

    If any lane has NaN, the result is NaN. As for `simd_sum`, every lane must reach the call.

    Args:
        value: A number, or a vector, which is reduced element by element. A type under 32 bits is
            widened first, and the result has the wider type.
    """


@_intrinsic
def simd_shuffle(value: Any, lane: Any) -> Any:
    """Returns the `value` that another lane of this SIMD group passed.

    As for `simd_sum`, every lane must reach the call.

    Args:
        value: A number or a vector. The result has the same type.
        lane: The lane to read, modulo 32. It is an integer, and may differ from lane to lane.
    """


@_intrinsic
def simd_prefix_sum(value: Any, inclusive: bool = True) -> Any:
    """Returns the sum of `value` over the lanes of the SIMD group from 0 up to this one.

    The additions have a fixed order, so an f32 result has the same bits on every backend. As for
    `simd_sum`, every lane must reach the call.

    Args:
        value: A number, or a vector, which is summed element by element. A type under 32 bits is
            widened first, so a condition counts as an i32 of 0 or 1.
        inclusive: Whether the sum has this lane's own value. If not, lane 0 gets 0. It must be a
            constant.

    Example:
        >>> @fr.kernel(workgroup_size=32)
        ... def keep_positive(x: fr.In[fr.i32], out: fr.Out[fr.i32]):
        ...     value = x[fr.lane_id()]
        ...     slot = fr.simd_prefix_sum(value > 0, inclusive=False)
        ...     if value > 0:
        ...         out[slot] = value
        >>> x, out = dev.tensor(np.arange(32) - 28, fr.i32), dev.zeros(4, fr.i32)
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch_groups(keep_positive, [x, out], groups=1)
        >>> out.numpy().tolist()
        [1, 2, 3, 0]
    """


@_intrinsic
def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Atomically adds `value` to an element of an array, and returns the element's old value.

    All atomics are relaxed: they order no other memory access. Threads take their turns in no fixed
    order, so the rounding of an f32 sum may differ from run to run. Any other kind of array than
    those below is a `ProgramError`.

    Args:
        array: An `fr.Out` or `fr.InOut` array of i32, u32 or f32, or a shared array of i32 or u32.
        index: The element's index, or a tuple of indices for an array with a rank.
        value: The number to add, which is converted to the element type.

    Example:
        >>> @fr.kernel
        ... def histogram(x: fr.In[fr.i32], counts: fr.InOut[fr.i32]):
        ...     fr.atomic_add(counts, x[fr.global_id()], 1)
        >>> x, counts = dev.tensor([2, 0, 2, 2, 0], fr.i32), dev.zeros(3, fr.i32)
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch(histogram, [x, counts], threads=5)
        >>> counts.numpy().tolist()
        [2, 0, 3]
    """


@_intrinsic
def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Atomically sets an element to the minimum of itself and `value`, and returns its old value.

    It is relaxed: it orders no other memory access.

    Args:
        array: An `fr.Out`, `fr.InOut` or shared array of i32 or u32.
        index: The element's index, or a tuple of indices for an array with a rank.
        value: The number to compare with, which is converted to the element type.
    """


@_intrinsic
def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Atomically sets an element to the maximum of itself and `value`, and returns its old value.

    It is relaxed: it orders no other memory access.

    Args:
        array: An `fr.Out`, `fr.InOut` or shared array of i32 or u32.
        index: The element's index, or a tuple of indices for an array with a rank.
        value: The number to compare with, which is converted to the element type.
    """


@_intrinsic
def atomic_cas(array: Any, index: Any, expected: Any, desired: Any) -> Any:
    """Atomic compare-and-swap: stores `desired` in an element if that equals `expected`.

    It is relaxed: it orders no other memory access. Do not build a lock from it. Threads may run in
    lockstep or one after another, so a loop that waits for another thread's write may never end.

    Args:
        array: An `fr.Out`, `fr.InOut` or shared array of i32 or u32.
        index: The element's index, or a tuple of indices for an array with a rank.
        expected: The value that the element must have. It is converted to the element type.
        desired: The value to store. It is converted to the element type.

    Returns:
        The element's old value, which equals `expected` if the store happened.
    """


@_intrinsic
def load(array: Any, index: Any, n: int) -> Any:
    """Loads consecutive elements of an array as a vector. They need no special alignment.

    A vector has `v[j]`, `len(v)`, and elementwise arithmetic, casts and math functions. In a
    checked kernel, all of the elements must be in bounds.

    Args:
        array: An array parameter, or a shared or local array.
        index: The first element's index, or a tuple of indices for an array with a rank.
        n: The number of elements: a constant 2, 4, 8 or 16.

    Example:
        >>> @fr.kernel
        ... def double(x: fr.InOut[fr.f32]):
        ...     i = 4 * fr.global_id()
        ...     fr.store(x, i, 2 * fr.load(x, i, 4))
        >>> x = dev.tensor(np.arange(8.0))
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch(double, [x], threads=2)
        >>> x.numpy().tolist()
        [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 14.0]
    """


@_intrinsic
def store(array: Any, index: Any, vector: Any) -> None:
    """Stores a vector in consecutive elements of an array. They need no special alignment.

    Args:
        array: An `fr.Out` or `fr.InOut` parameter, or a shared or local array.
        index: The first element's index, or a tuple of indices for an array with a rank.
        vector: A vector from `load`, or a tuple of 2, 4, 8 or 16 numbers. Each is converted to the
            element type.
    """


@_intrinsic
def prefetch(array: Any, index: Any) -> None:
    """Hints that an element will be read soon, so that it can be fetched into the cache early.

    It changes no result, and a backend may ignore it.

    Args:
        array: An array parameter. For a shared or local array the call does nothing.
        index: The element's index, or a tuple of indices. An index out of bounds is harmless.
    """


@_intrinsic
def bitcast(dtype: DTypeLike, value: Any) -> Any:
    """Reinterprets the bits of a value as another type. To convert a value, cast: `fr.f32(x)`.

    Args:
        dtype: The new type. It must have the size of the value's type, and neither may be `bool_`.
            Arithmetic widens types under 32 bits, so cast such a result back first.
        value: A number or a vector.
    """


@_intrinsic
def random(seed: Any, counter: Any) -> Any:
    """Returns a pseudo-random f32, uniformly distributed in [0, 1).

    The generator has no state. The result depends only on the two arguments, and is the same on
    every backend.

    Args:
        seed: An integer of up to 64 bits that selects a sequence.
        counter: An integer of up to 64 bits: the position in that sequence. Use a different one for
            each number, such as `fr.global_id()`.
    """


@_intrinsic
def fma(a: Any, b: Any, c: Any) -> Any:
    """Returns `a * b + c` as a fused multiply-add, which rounds only once.

    `a`, `b` and `c` are numbers or vectors, and are converted to f32. Without `fast_math`, the
    compiler never fuses a multiplication and an addition by itself.
    """


@_intrinsic
def exp(x: Any) -> Any:
    """Returns e to the power `x`.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 4 units in the last place.
    """


@_intrinsic
def log(x: Any) -> Any:
    """Returns the natural logarithm of `x`: minus infinity for 0, and NaN for a negative number.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 4 units in the last place.
    """


@_intrinsic
def sqrt(x: Any) -> Any:
    """Returns the square root of `x`, or NaN for a negative number.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    correctly rounded.
    """


@_intrinsic
def rsqrt(x: Any) -> Any:
    """Returns the reciprocal square root, `1 / sqrt(x)`.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 2 units in the last place.
    """


@_intrinsic
def tanh(x: Any) -> Any:
    """Returns the hyperbolic tangent of `x`.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 5 units in the last place.
    """


@_intrinsic
def sin(x: Any) -> Any:
    """Returns the sine of `x` radians.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 4 units in the last place.
    """


@_intrinsic
def cos(x: Any) -> Any:
    """Returns the cosine of `x` radians.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 4 units in the last place.
    """


@_intrinsic
def erf(x: Any) -> Any:
    """Returns the Gauss error function of `x`, as `math.erf` does.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 4 units in the last place.
    """


@_intrinsic
def floor(x: Any) -> Any:
    """Returns the largest whole number that is not above `x`, as an f32.

    `x` is a number or a vector, and is converted to f32. For an integer, use `math.floor`.
    """


@_intrinsic
def ceil(x: Any) -> Any:
    """Returns the smallest whole number that is not below `x`, as an f32.

    `x` is a number or a vector, and is converted to f32. For an integer, use `math.ceil`.
    """


@_intrinsic
def rint(x: Any) -> Any:
    """Returns the whole number nearest to `x`, as an f32. A tie goes to the even number.

    `x` is a number or a vector, and is converted to f32. For an integer, write `int(fr.rint(x))`.
    """


@_intrinsic
def exp2(x: Any) -> Any:
    """Returns 2 to the power `x`.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 4 units in the last place.
    """


@_intrinsic
def log2(x: Any) -> Any:
    """Returns the logarithm of `x` to base 2: minus infinity for 0, and NaN for a negative number.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 4 units in the last place.
    """


@_intrinsic
def sigmoid(x: Any) -> Any:
    """Returns the logistic function, `1 / (1 + exp(-x))`. Only NaN gives NaN.

    `x` is a number or a vector, and is converted to f32. Without `fast_math`, the f32 result is
    within 10 units in the last place, in both tails too.
    """


@_intrinsic
def isinf(x: Any) -> Any:
    """Returns whether `x` is infinite, as a `bool_`. For a vector, it tests each element."""


@_intrinsic
def isnan(x: Any) -> Any:
    """Returns whether `x` is NaN, as a `bool_`. For a vector, it tests each element."""
