"""Element types. Each is a class, so that it can annotate a kernel's parameter."""

from __future__ import annotations

import enum
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ferrule.errors import BindError

if TYPE_CHECKING:
    # Kernel values mix freely with Python's numbers; ferrule checks them, not the type checker.
    _KernelValue: Any
else:
    _KernelValue = object


class DType(type):
    """The type of `fr.f32`, `fr.i32` and the rest. Inside a kernel, calling one casts."""

    itemsize: int
    _numpy: str  # its name there
    _tag: int  # in the wire format, the digest and csrc/core/base/dtype.h
    _kind: str  # "f", "i", "u" or "b"

    @property
    def name(cls) -> str:
        return cls.__name__

    @property
    def dtype(cls) -> np.dtype[Any]:
        """Under this name, NumPy accepts a DType wherever it takes its own."""
        return numpy_dtype(cls._numpy)

    def __repr__(cls) -> str:
        return cls.__name__


class _Scalar(_KernelValue, metaclass=DType):  # type: ignore[misc]
    def __init_subclass__(cls, tag: int, kind: str, numpy: str, itemsize: int) -> None:
        cls.__module__ = "ferrule"
        cls._tag, cls._kind, cls._numpy, cls.itemsize = tag, kind, numpy, itemsize

    def __new__(cls, value: Any) -> Any:
        """Outside a kernel, a cast gives the NumPy scalar, which a kernel takes as typed."""
        return cls.dtype.type(value)


# fmt: off
class f32(_Scalar, tag=0, kind="f", numpy="float32", itemsize=4): ...
class f16(_Scalar, tag=1, kind="f", numpy="float16", itemsize=2): ...
class bf16(_Scalar, tag=2, kind="f", numpy="bfloat16", itemsize=2): ...
class i8(_Scalar, tag=3, kind="i", numpy="int8", itemsize=1): ...
class u8(_Scalar, tag=4, kind="u", numpy="uint8", itemsize=1): ...
class i16(_Scalar, tag=5, kind="i", numpy="int16", itemsize=2): ...
class u16(_Scalar, tag=6, kind="u", numpy="uint16", itemsize=2): ...
class i32(_Scalar, tag=7, kind="i", numpy="int32", itemsize=4): ...
class u32(_Scalar, tag=8, kind="u", numpy="uint32", itemsize=4): ...
class i64(_Scalar, tag=9, kind="i", numpy="int64", itemsize=8): ...
class u64(_Scalar, tag=10, kind="u", numpy="uint64", itemsize=8): ...
class bool_(_Scalar, tag=11, kind="b", numpy="bool", itemsize=1): ...
# fmt: on


ALL: tuple[DType, ...] = (f32, f16, bf16, i8, u8, i16, u16, i32, u32, i64, u64, bool_)
DTypeLike: TypeAlias = DType | str | type | np.dtype[Any]

_BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_NUMPY_NAME = {dtype._numpy: dtype for dtype in ALL}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # only now, since it takes longer to load than all of ferrule

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """In either byte order."""
    return _BY_NUMPY_NAME.get(dtype.name)


def as_dtype(value: DTypeLike) -> DType:
    """Accepts ferrule's, NumPy's and ml_dtypes' types, and their names."""
    if isinstance(value, DType):
        if value not in ALL:
            raise BindError(f"{value} is an element of the IR only; use fr.u8")
        return value
    # Our names come first: to NumPy, "i8" is eight bytes.
    if isinstance(value, str) and (named := _BY_NAME.get(value) or _BY_NUMPY_NAME.get(value)):
        return named
    if not isinstance(value, str | type | np.dtype):
        raise TypeError(f"a dtype such as fr.f32 is needed, not {value!r}")
    with suppress(TypeError):
        if found := from_numpy(np.dtype(value)):
            return found
    raise BindError(f"dtype {value!r} is not supported; use one of {', '.join(_BY_NAME)}")


def is_float(dtype: DType) -> bool:
    return dtype._kind == "f"


def is_integer(dtype: DType) -> bool:
    return dtype._kind in "iu"


def is_signed(dtype: DType) -> bool:
    return dtype._kind == "i"


def integer_range(dtype: DType) -> range:
    bits = 8 * dtype.itemsize
    return range(-(1 << bits - 1), 1 << bits - 1) if is_signed(dtype) else range(1 << bits)


def integer_type(itemsize: int, *, signed: bool) -> DType:
    return _BY_NAME[f"{'i' if signed else 'u'}{8 * itemsize}"]


BLOCK = 32  # quantized values that share one scale


class QuantDType(enum.Enum):
    """How a block of 32 values is stored."""

    __module__ = "ferrule"

    INT8 = "int8"  # GGUF's Q8_0
    INT4 = "int4"  # GGUF's Q4_0
    FP8_E8M0 = "fp8"  # OCP's MXFP8: E4M3 values with a power-of-two scale

    @property
    def bytes_per_element(self) -> float:
        """The size of one value, without its share of the block's scale."""
        return 0.5 if self is QuantDType.INT4 else 1


# The types of a quantized tensor's data plane and scale plane.
PLANE_TYPES: dict[QuantDType, tuple[DType, DType]] = {
    QuantDType.INT8: (i8, f16),
    QuantDType.INT4: (u8, f16),
    QuantDType.FP8_E8M0: (u8, u8),
}


class Packing(enum.IntEnum):
    """What the bytes of a u8 native tensor hold, as in csrc/core/base/dtype.h."""

    NONE, INT4, FP8_E8M0 = range(3)


def tensor_element(dtype: DTypeLike | QuantDType) -> tuple[DType, Packing]:
    """How a native tensor of this type is stored. Scales are never part of it."""
    if not isinstance(dtype, QuantDType):
        return as_dtype(dtype), Packing.NONE
    return PLANE_TYPES[dtype][0], Packing.NONE if dtype is QuantDType.INT8 else Packing[dtype.name]
