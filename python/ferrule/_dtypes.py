"""Element types. Each is a class, so that it can annotate a kernel's parameter."""

from __future__ import annotations

import enum
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ferrule.errors import BindError

if TYPE_CHECKING:
    # A base of `Any` lets type checkers accept any arithmetic on an `fr.f32` and the rest.
    # ferrule checks a kernel's types itself.
    _KernelValue: Any
else:
    _KernelValue = object


class DType(type):
    """An element type: the type of `fr.f32`, `fr.i32` and the rest. You never make a new one.

    The twelve are `f32`, `f16`, `bf16`, `i8`, `u8`, `i16`, `u16`, `i32`, `u32`, `i64`, `u64` and
    `bool_`. There is no 64-bit float. A function that takes a dtype also takes the NumPy,
    ml_dtypes or PyTorch type, or a name such as "f32" or "float32". A dtype equals those types, so
    `fr.f32 == np.float32`, but it does not hash as they do.

    A dtype can annotate a kernel's parameter or variable. Calling one is a cast: inside a kernel,
    `fr.i32(x)` converts `x`, and a float is truncated and saturated. Outside a kernel, the call
    gives a NumPy scalar.

    Attributes:
        itemsize: The size of one element, in bytes.

    Example:
        >>> fr.f16.name, fr.f16.itemsize, fr.f16.dtype
        ('f16', 2, dtype('float16'))
        >>> dev.zeros(3, np.int32).dtype is fr.i32
        True
    """

    __module__ = "ferrule"

    itemsize: int
    _numpy: str  # the type's name in NumPy or ml_dtypes
    _tag: int  # the type's number in the wire format, the digest and csrc/core/base/dtype.h
    _kind: str  # "f" (float), "i" (signed), "u" (unsigned) or "b" (bool)

    @property
    def name(cls) -> str:
        """The type's name in ferrule, such as "f32"."""
        return cls.__name__

    @property
    def dtype(cls) -> np.dtype[Any]:
        """The equivalent NumPy dtype. Through this attribute, NumPy takes a `DType` as a dtype."""
        return numpy_dtype(cls._numpy)

    def __eq__(cls, other: object) -> bool:
        if isinstance(other, DType):
            return cls is other
        if isinstance(other, np.dtype) or (
            isinstance(other, type) and issubclass(other, np.generic)
        ):
            return cls in ALL and cls.dtype == other
        name = _foreign_name(other)
        return _BY_NUMPY_NAME.get(name) is cls if name else NotImplemented

    __hash__ = type.__hash__

    def __repr__(cls) -> str:
        return cls.__name__


class _Scalar(_KernelValue, metaclass=DType):  # type: ignore[misc]
    def __init_subclass__(cls, tag: int, kind: str, numpy: str, itemsize: int) -> None:
        cls.__module__ = "ferrule"
        cls._tag, cls._kind, cls._numpy, cls.itemsize = tag, kind, numpy, itemsize

    def __new__(cls, value: Any) -> Any:
        """Outside a kernel, a cast gives a NumPy scalar, which a kernel reads as a typed value."""
        return cls.dtype.type(value)


class f32(_Scalar, tag=0, kind="f", numpy="float32", itemsize=4):
    """A 32-bit IEEE 754 float. Kernels do all floating-point arithmetic in this type."""


class f16(_Scalar, tag=1, kind="f", numpy="float16", itemsize=2):
    """A 16-bit IEEE 754 float. Kernels widen it to f32 for arithmetic."""


class bf16(_Scalar, tag=2, kind="f", numpy="bfloat16", itemsize=2):
    """bfloat16: 16 bits with the range of f32. Kernels widen it to f32 for arithmetic."""


class i8(_Scalar, tag=3, kind="i", numpy="int8", itemsize=1):
    """An 8-bit signed integer. Kernels widen it to 32 bits for arithmetic."""


class u8(_Scalar, tag=4, kind="u", numpy="uint8", itemsize=1):
    """An 8-bit unsigned integer. Kernels widen it to 32 bits for arithmetic."""


class i16(_Scalar, tag=5, kind="i", numpy="int16", itemsize=2):
    """A 16-bit signed integer. Kernels widen it to 32 bits for arithmetic."""


class u16(_Scalar, tag=6, kind="u", numpy="uint16", itemsize=2):
    """A 16-bit unsigned integer. Kernels widen it to 32 bits for arithmetic."""


class i32(_Scalar, tag=7, kind="i", numpy="int32", itemsize=4):
    """A 32-bit signed integer. Arithmetic on it wraps. By default, ids and lengths are i32."""


class u32(_Scalar, tag=8, kind="u", numpy="uint32", itemsize=4):
    """A 32-bit unsigned integer. Arithmetic on it wraps."""


class i64(_Scalar, tag=9, kind="i", numpy="int64", itemsize=8):
    """A 64-bit signed integer. Arithmetic on it wraps."""


class u64(_Scalar, tag=10, kind="u", numpy="uint64", itemsize=8):
    """A 64-bit unsigned integer. Arithmetic on it wraps."""


class bool_(_Scalar, tag=11, kind="b", numpy="bool", itemsize=1):
    """True or False, stored in one byte."""


ALL: tuple[DType, ...] = (f32, f16, bf16, i8, u8, i16, u16, i32, u32, i64, u64, bool_)
DTypeLike: TypeAlias = DType | str | type | np.dtype[Any]

_BY_NAME = {dtype.name: dtype for dtype in ALL}
_BY_NUMPY_NAME = {dtype._numpy: dtype for dtype in ALL}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # lazily: it takes longer to import than all of ferrule

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """The DType for a NumPy dtype of either byte order, or None if ferrule has no such type."""
    return _BY_NUMPY_NAME.get(dtype.name)


def _foreign_name(value: object) -> str | None:
    """For a dtype of PyTorch or MLX, such as `torch.float32`, its name in NumPy."""
    if type(value).__name__ not in ("dtype", "Dtype"):
        return None
    return str(value).rpartition(".")[2]


def as_dtype(value: DTypeLike) -> DType:
    """Accepts ferrule's, NumPy's, ml_dtypes' and PyTorch's types, and their names."""
    if isinstance(value, DType):
        if value._tag >= len(ALL):
            raise BindError(f"{value} is an element of the IR only; use fr.u8")
        return value
    # ferrule's names are tried first, because NumPy reads "i8" as an integer of eight bytes.
    if isinstance(value, str) and (named := _BY_NAME.get(value) or _BY_NUMPY_NAME.get(value)):
        return named
    if foreign := _foreign_name(value):
        if foreign in _BY_NUMPY_NAME:
            return _BY_NUMPY_NAME[foreign]
    elif not isinstance(value, str | type | np.dtype):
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
    """The format of a `QuantTensor`: how each block of 32 values and its scale are stored.

    Attributes:
        INT8: 8-bit integers with an f16 scale. The values are those of GGUF's Q8_0.
        INT4: 4-bit integers, two to a byte, with an f16 scale. The values are those of GGUF's Q4_0.
        FP8_E8M0: E4M3 8-bit floats with a power-of-two (E8M0) scale. This is OCP's MXFP8.
    """

    __module__ = "ferrule"

    INT8 = "int8"
    INT4 = "int4"
    FP8_E8M0 = "fp8"

    @property
    def bytes_per_element(self) -> float:
        """The bytes that one value takes, not counting the block's scale: 0.5 for INT4, else 1."""
        return 0.5 if self is QuantDType.INT4 else 1


# The types of a quantized tensor's data plane and scale plane.
PLANE_TYPES: dict[QuantDType, tuple[DType, DType]] = {
    QuantDType.INT8: (i8, f16),
    QuantDType.INT4: (u8, f16),
    QuantDType.FP8_E8M0: (u8, u8),
}


class Packing(enum.IntEnum):
    """The format that a native tensor's u8 bytes encode. It mirrors csrc/core/base/dtype.h."""

    NONE, INT4, FP8_E8M0 = range(3)


def tensor_element(dtype: DTypeLike | QuantDType) -> tuple[DType, Packing]:
    """The dtype and packing of a native tensor. For a `QuantDType`, those of its data plane."""
    if not isinstance(dtype, QuantDType):
        return as_dtype(dtype), Packing.NONE
    return PLANE_TYPES[dtype][0], Packing.NONE if dtype is QuantDType.INT8 else Packing[dtype.name]
