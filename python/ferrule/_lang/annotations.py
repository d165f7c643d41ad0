"""`In`, `Out` and `InOut`: the annotations of array parameters."""

from __future__ import annotations

import typing
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal

from ferrule._dtypes import DType, as_dtype, bool_, f32, i32, tensor_element
from ferrule.errors import BindError, ProgramError
from ferrule.ir import Access

_PYTHON_TYPES: dict[object, DType] = {int: i32, float: f32, bool: bool_}


def scalar_type(annotation: object) -> DType | None:
    """What it means as an annotation, if it is a scalar type of ours, Python's or NumPy's."""
    if isinstance(annotation, type):
        with suppress(ValueError):
            return _PYTHON_TYPES.get(annotation) or as_dtype(annotation)
    return None


@dataclass(frozen=True)
class ArrayType:
    access: Access
    element: DType | None  # None for `Any`, which a helper or a template fills in
    rank: int


@dataclass(frozen=True)
class TensorType:
    element: DType
    packing: int


if TYPE_CHECKING:
    from typing_extensions import TypeVar

    _T = TypeVar("_T")
    _Rank = TypeVar("_Rank", default=Literal[1])

    class In(Generic[_T, _Rank]):
        """An array that the kernel reads."""

        shape: tuple[Any, ...]
        size: Any

        def __len__(self) -> int: ...
        def __getitem__(self, index: Any) -> Any: ...

    class Out(In[_T, _Rank]):
        """An array that the kernel writes. Elements that it leaves alone keep their values."""

        def __setitem__(self, index: Any, value: Any) -> None: ...

    class InOut(Out[_T, _Rank]):
        """An array that the kernel reads and writes."""

    class TensorArg(Generic[_T]):
        """In a `NativeKernel`'s signature, a native tensor: on Metal, an MTLTensor."""

else:

    class TensorArg:
        """In a `NativeKernel`'s signature, a native tensor: on Metal, an MTLTensor."""

        def __class_getitem__(cls, element):
            return TensorType(*tensor_element(element))

    class _Array:
        _access: Access

        def __class_getitem__(cls, arguments):
            element, *ranks = arguments if isinstance(arguments, tuple) else (arguments,)
            rank = ranks[0] if ranks else 1
            if typing.get_origin(rank) is Literal:
                rank = typing.get_args(rank)[0]
            if len(ranks) > 1 or not isinstance(rank, int):
                raise ProgramError(
                    f"{cls.__name__} takes a dtype and perhaps a rank, as in "
                    f"fr.{cls.__name__}[fr.f32, 2], not {arguments!r}"
                )
            try:
                return ArrayType(cls._access, None if element is Any else as_dtype(element), rank)
            except BindError as error:
                raise ProgramError(str(error)) from None

    class In(_Array):
        """An array that the kernel reads."""

        _access = Access.READ_ONLY

    class Out(_Array):
        """An array that the kernel writes. Elements that it leaves alone keep their values."""

        _access = Access.WRITE_ONLY

    class InOut(_Array):
        """An array that the kernel reads and writes."""

        _access = Access.READ_WRITE
