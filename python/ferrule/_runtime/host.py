"""Checks the shapes and host data that users pass, and converts them to tuples and NumPy arrays."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ferrule import _core
from ferrule._dtypes import DType, as_dtype, bf16, bool_, f32, i64, integer_range, is_float, u8, u64
from ferrule.errors import BindError, OutOfMemoryError

ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 32
HOST = (1, 0)  # DLPack's (device type, device index) for host memory
METAL = 8  # DLPack's device type for an MTLBuffer
MAX_EXTENT = 2**63 - 1


def extents(shape: ShapeLike) -> Shape:
    """`shape` as a tuple of ints. Unlike `as_shape`, it checks no range, so -1 passes."""
    many = type(shape) in (tuple, list) or (
        isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0
    )
    try:
        return tuple(map(operator.index, shape if many else (shape,)))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"a shape must be an integer or a tuple of them, not {shape!r}") from None


def as_shape(shape: ShapeLike) -> Shape:
    sizes = extents(shape)
    if len(sizes) > MAX_RANK:
        raise BindError(f"the shape has {len(sizes)} axes, and the limit is {MAX_RANK}; merge some")
    if sizes and not 0 <= min(sizes) <= max(sizes) <= MAX_EXTENT:
        raise BindError(f"the shape is {sizes}; each extent must be 0 to {MAX_EXTENT}")
    return sizes


def is_mps(data: Any) -> bool:
    """Whether `data` is a PyTorch tensor on Apple's GPU."""
    return getattr(data, "is_mps", False) is True and "torch" in sys.modules


def wait_for_mps() -> None:
    """Waits for PyTorch's work on Apple's GPU, which PyTorch's own exports do not."""
    sys.modules["torch"].mps.synchronize()


def ask_for_capsule(source: Any, ordering: dict[str, int], **requests: Any) -> Any:
    """Calls `source.__dlpack__`, without `requests` if the producer is from before DLPack 1.0."""
    try:
        return source.__dlpack__(**ordering, **requests)
    except TypeError:
        return source.__dlpack__(**ordering)


def to_numpy(data: Any) -> NDArray[Any]:
    """`np.asarray`, which also reads bytes, MPS tensors, and the bf16 of PyTorch and MLX."""
    if is_mps(data):
        wait_for_mps()
        data = data.cpu()
    if not isinstance(data, np.ndarray) and str(getattr(data, "dtype", "")).endswith(".bfloat16"):
        # On a Mac, MLX exports an MTLBuffer unless it is asked for the host.
        requests = {"dl_device": HOST} if data.__dlpack_device__()[0] == METAL else {}
        foreign = _core.Foreign(ask_for_capsule(data, {}, **requests))
        if foreign.device == HOST:
            layout = {"version": 3, "typestr": "u2", "data": (foreign.address, True)}
            layout["shape"] = tuple(foreign.shape or ())
            layout["strides"] = tuple(2 * step for step in foreign.strides or ()) or None
            bits = np.asarray(SimpleNamespace(owner=foreign, __array_interface__=layout))
            return bits.view(bf16.dtype)
    return np.asarray(memoryview(data) if isinstance(data, bytes) else data)


def as_array(data: Any, dtype: DType | None) -> tuple[NDArray[Any], DType]:
    """Converts `data` to a contiguous array of `dtype`, or of its own type if that is None.

    Returns the array, which may share the memory of `data`, and its DType.
    """
    if isinstance(data, bytes | bytearray) and dtype not in (None, u8):
        raise TypeError(
            f"{len(data)} bytes were given for {dtype} values; "
            "say what they hold with np.frombuffer(data, dtype)"
        )
    array = to_numpy(data)
    if dtype and not is_float(dtype) and isinstance(data, Sequence) and array.dtype.kind in "fO":
        array = np.array(data, object)  # NumPy may have rounded large integers to float64
    if array.dtype == object:
        numbers = all(isinstance(v, int | float | np.number | np.bool_) for v in array.flat)
    else:
        numbers = np.can_cast(array.dtype, np.longdouble)
    if not numbers or (dtype is None and array.dtype == object):
        raise TypeError(
            f"a tensor holds real numbers of up to 64 bits, but this {type(data).__name__} "
            f"is {array.dtype} to NumPy; convert it first"
        )
    if dtype is None:
        dtype = f32 if array.dtype.kind == "f" and array.itemsize > 4 else as_dtype(array.dtype)
    if not is_float(dtype) and not np.can_cast(array.dtype, dtype.dtype):
        _check_whole(array, dtype)
    return np.asarray(array, dtype.dtype, order="C"), dtype


def evenly_spaced(
    start: float, stop: float, step: float, max_bytes: int
) -> tuple[NDArray[Any], DType]:
    """The values of `Device.arange` as 64-bit numbers, and the dtype that they get by default."""
    given = start, stop, step
    if not all(isinstance(number, Real) for number in given):
        raise TypeError(
            f"start, stop and step must be numbers, not {start!r}, {stop!r} and {step!r}; "
            "give a type as dtype="
        )
    are_integers = all(isinstance(number, Integral) for number in given)
    start, stop, step = map(int if are_integers else float, given)
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise BindError(
            f"start is {start}, stop is {stop} and step is {step}; "
            "each must be finite, and step must not be 0"
        )
    count = (stop - start) / step
    if 8 * count > max_bytes:
        raise OutOfMemoryError(
            f"{count:.0f} values of 8 bytes are above this device's limit of {max_bytes} bytes; "
            "use a shorter range"
        )
    if are_integers:
        return _from_range(range(int(start), int(stop), int(step))), i64
    return np.arange(start, stop if count > 0 else start, step), f32


def _from_range(values: range) -> NDArray[Any]:
    """As i64, or as u64 if need be. `np.arange` counts in floats, and so can miss the last."""
    ends = [*values[:1], *values[-1:]]
    ends_array, _ = as_array(ends, u64 if max(ends, default=0) > MAX_EXTENT else i64)
    start, step = (np.uint64(number % 2**64) for number in (values.start, values.step))
    return (start + np.arange(len(values), dtype=np.uint64) * step).view(ends_array.dtype)


def raw(array: NDArray[Any]) -> NDArray[np.uint8]:
    """A flat uint8 view, as the core takes host memory: the buffer protocol has no bfloat16."""
    return array.reshape(-1).view(np.uint8)


def _check_whole(array: NDArray[Any], dtype: DType) -> None:
    """Raises `BindError` unless every value is a whole number in the range of `dtype`."""
    if array.size == 0:
        return
    allowed = range(2) if dtype is bool_ else integer_range(dtype)
    with np.errstate(invalid="ignore"):
        # Only the smallest value, the largest and the first with a fraction need testing.
        suspects = [array.argmin(), array.argmax()]
        if array.dtype.kind not in "iu":
            suspects.append(np.argmax(array % 1 != 0))
    for flat in suspects:
        value = array.item(flat)
        if abs(value) == math.inf or value != value or value % 1 or int(value) not in allowed:
            where = tuple(map(int, np.unravel_index(flat, array.shape)))
            raise BindError(
                f"the value {value} at {where} does not fit {dtype} (whole numbers from "
                f"{allowed[0]} to {allowed[-1]}); round or clip the data, or use a wider dtype"
            )
