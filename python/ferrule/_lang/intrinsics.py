"""The functions that kernels call. The front end translates each call; none of them ever runs."""

# mypy: disable-error-code="empty-body"

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ferrule._dtypes import DTypeLike
from ferrule.errors import ProgramError

_P = ParamSpec("_P")
_R = TypeVar("_R")
# Other libraries have host functions of these names.
_ON_THE_HOST = {
    "load": ", where it loads a vector from an array; ferrule reads no files, so read this one "
    "with NumPy or safetensors and pass each array to dev.tensor",
    "store": ", where it stores a vector in an array; to save a tensor, save its .numpy()",
    "random": "; for a random tensor, pass a random NumPy array to dev.tensor",
}


def _intrinsic(declaration: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(declaration)
    def refuse(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        name = declaration.__name__
        raise ProgramError(
            f"fr.{name} works only inside @fr.kernel or @fr.func{_ON_THE_HOST.get(name, '')}"
        )

    return refuse


@_intrinsic
def global_id(axis: int = 0) -> Any:
    """This thread's position in the grid."""


@_intrinsic
def local_id(axis: int = 0) -> Any:
    """This thread's position in its workgroup."""


@_intrinsic
def group_id(axis: int = 0) -> Any:
    """This workgroup's position in the grid."""


@_intrinsic
def group_count(axis: int = 0) -> Any:
    """How many workgroups the grid has."""


@_intrinsic
def lane_id() -> Any:
    """This thread's position in its SIMD group, 0 to 31."""


@_intrinsic
def shared(dtype: DTypeLike, n: int | None = None) -> Any:
    """An uninitialised array for the workgroup. Without `n`, the dispatch gives its size."""


@_intrinsic
def local(dtype: DTypeLike, n: int) -> Any:
    """An uninitialised array for this thread. With constant indices it lives in registers."""


@_intrinsic
def barrier() -> None:
    """Waits for the whole workgroup, whose earlier writes are then visible."""


@_intrinsic
def simd_sum(value: Any) -> Any:
    """The sum over the 32 lanes, in every lane."""


@_intrinsic
def simd_max(value: Any) -> Any:
    """The largest value of the 32 lanes, in every lane."""


@_intrinsic
def simd_min(value: Any) -> Any:
    """The smallest value of the 32 lanes, in every lane."""


@_intrinsic
def simd_shuffle(value: Any, lane: Any) -> Any:
    """`value` as lane `lane % 32` has it."""


@_intrinsic
def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Adds to an element, and returns its old value."""


@_intrinsic
def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Lowers an element to `value`, and returns its old value."""


@_intrinsic
def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Raises an element to `value`, and returns its old value."""


@_intrinsic
def atomic_cas(array: Any, index: Any, expected: Any, desired: Any) -> Any:
    """Stores `desired` if the element equals `expected`, and returns its old value."""


@_intrinsic
def load(array: Any, index: Any, n: int) -> Any:
    """A vector of 2, 4, 8 or 16 consecutive elements. `index` may be a tuple."""


@_intrinsic
def store(array: Any, index: Any, vector: Any) -> None:
    """Stores a vector at consecutive elements. `index` may be a tuple."""


@_intrinsic
def prefetch(array: Any, index: Any) -> None:
    """Hints that an element will be read soon. An index out of bounds is harmless."""


@_intrinsic
def bitcast(dtype: DTypeLike, value: Any) -> Any:
    """The same bits as another type of the same size."""


@_intrinsic
def random(seed: Any, counter: Any) -> Any:
    """An f32 in [0, 1) that depends only on the two integers, and is the same on every backend."""


@_intrinsic
def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""


@_intrinsic
def exp(x: Any) -> Any:
    """e to the power `x`."""


@_intrinsic
def log(x: Any) -> Any:
    """The natural logarithm."""


@_intrinsic
def sqrt(x: Any) -> Any:
    """The square root."""


@_intrinsic
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""


@_intrinsic
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""


@_intrinsic
def sin(x: Any) -> Any:
    """The sine of `x` radians."""


@_intrinsic
def cos(x: Any) -> Any:
    """The cosine of `x` radians."""


@_intrinsic
def erf(x: Any) -> Any:
    """The error function."""


@_intrinsic
def floor(x: Any) -> Any:
    """The largest whole number that is not above `x`, as f32."""


@_intrinsic
def isnan(x: Any) -> Any:
    """Whether `x` is NaN."""
