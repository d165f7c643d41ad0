"""Element types. Each is a class, so that it can annotate a kernel's parameter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np

from ferrule.errors import BindError

if TYPE_CHECKING:
    # Kernel values mix freely with Python's numbers; ferrule checks them, not the type checker.
    _KernelValue: Any
else:
    _KernelValue = object


class DType(type):
    """The type of `fr.f32`, `fr.i32` and the rest. Inside a kernel, calling one casts."""

    dtype: np.dtype[Any]  # under this name, NumPy accepts a DType wherever it takes its own
    _tag: int  # in the wire format, the digest and csrc/core/dtype.h
    _kind: str  # "f", "i", "u" or "b"

    @property
    def name(cls) -> str:
        return cls.__name__

    @property
    def itemsize(cls) -> int:
        return cls.dtype.itemsize

    def __repr__(cls) -> str:
        return cls.__name__


class _Scalar(_KernelValue, metaclass=DType):  # type: ignore[misc]
    def __init_subclass__(cls, tag: int, kind: str, numpy: type) -> None:
        cls.__module__ = "ferrule"
        cls._tag, cls._kind, cls.dtype = tag, kind, np.dtype(numpy)

    def __new__(cls, value: Any) -> Any:
        """Outside a kernel, a cast gives the NumPy scalar, which a kernel takes as typed."""
        return cls.dtype.type(value)


# fmt: off
class f32(_Scalar, tag=0, kind="f", numpy=np.float32): ...
class f16(_Scalar, tag=1, kind="f", numpy=np.float16): ...
class bf16(_Scalar, tag=2, kind="f", numpy=ml_dtypes.bfloat16): ...
class i8(_Scalar, tag=3, kind="i", numpy=np.int8): ...
class u8(_Scalar, tag=4, kind="u", numpy=np.uint8): ...
class i16(_Scalar, tag=5, kind="i", numpy=np.int16): ...
class u16(_Scalar, tag=6, kind="u", numpy=np.uint16): ...
class i32(_Scalar, tag=7, kind="i", numpy=np.int32): ...
class u32(_Scalar, tag=8, kind="u", numpy=np.uint32): ...
class i64(_Scalar, tag=9, kind="i", numpy=np.int64): ...
class u64(_Scalar, tag=10, kind="u", numpy=np.uint64): ...
class bool_(_Scalar, tag=11, kind="b", numpy=np.bool_): ...
# fmt: on


ALL: tuple[DType, ...] = (f32, f16, bf16, i8, u8, i16, u16, i32, u32, i64, u64, bool_)
DTypeLike: TypeAlias = DType | str | type | np.dtype[Any]

_BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_NUMPY = {dtype.dtype: dtype for dtype in ALL}


def as_dtype(value: DTypeLike) -> DType:
    """Accepts ferrule's, NumPy's and ml_dtypes' types, and their names."""
    if isinstance(value, DType):
        if value not in ALL:
            raise BindError(f"{value} is an element of the IR only; use fr.u8")
        return value
    # Our names come first: to NumPy, "i8" is eight bytes.
    if isinstance(value, str) and value in _BY_NAME:
        return _BY_NAME[value]
    if not isinstance(value, str | type | np.dtype):
        raise TypeError(f"a dtype such as fr.f32 is needed, not {value!r}")
    try:
        return BY_NUMPY[np.dtype(value).newbyteorder("=")]
    except (KeyError, TypeError):
        raise BindError(
            f"dtype {value!r} is not supported; use one of {', '.join(_BY_NAME)}"
        ) from None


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
