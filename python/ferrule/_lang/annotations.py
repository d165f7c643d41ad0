"""`In`, `Out`, `InOut` and `TensorArg`: the annotations of a kernel's array parameters."""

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
    """The DType that an annotation such as `fr.f32`, `float` or `np.int32` means, or else None."""
    if isinstance(annotation, type):
        with suppress(ValueError):
            return _PYTHON_TYPES.get(annotation) or as_dtype(annotation)
    return None


@dataclass(frozen=True)
class ArrayType:
    """What `In[T, rank]`, `Out[T, rank]` and `InOut[T, rank]` evaluate to."""

    access: Access
    element: DType | None  # None for `Any`: a helper's caller or a template gives the type
    rank: int


@dataclass(frozen=True)
class TensorType:
    """What `TensorArg[T]` evaluates to. `packing` is a `Packing`."""

    element: DType
    packing: int


# Type checkers see generic classes. At run time, a subscript gives an ArrayType or a TensorType.
if TYPE_CHECKING:
    from typing_extensions import TypeVar

    _T = TypeVar("_T")
    _Rank = TypeVar("_Rank", default=Literal[1])

    class In(Generic[_T, _Rank]):
        """An array that the kernel reads."""

        shape: tuple[Any, ...]
        size: Any
        dtype: Any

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
        """In a `NativeKernel`'s signature, `fr.TensorArg[T]` declares a native tensor.

        `T` is a dtype or a `QuantDType`, and the argument is a `NativeTensor` of that type. MSL
        receives a `tensor<device T, ...>`, and CUDA and C a pointer. ferrule assumes that the
        kernel both reads and writes it. A function under `@fr.kernel` cannot take one.
        """

        __module__ = "ferrule"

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
        """Annotates an array that a kernel only reads: `fr.In[T]`, or `fr.In[T, rank]`.

        The argument is a tensor of dtype `T`. ferrule places barriers by these annotations, so
        commands that only read the same bytes may run at the same time. A store to the array is a
        `ProgramError`.

        Without a rank the array is flat, whatever the tensor's shape, and has `x[i]` and `len(x)`.
        With a rank of up to 8 it has `x[i, j]` and `x.shape`. For a type checker, write the rank as
        `Literal[2]`. A negative index is out of bounds: it does not count from the end.

        If `T` is `typing.Any`, the kernel is a template: each dispatch's tensor gives the type,
        which the kernel can read as `x.dtype`.

        Example:
            >>> @fr.kernel
            ... def row_sums(x: fr.In[fr.f32, 2], out: fr.Out[fr.f32]):
            ...     row, total = fr.global_id(), 0.0
            ...     for column in range(x.shape[1]):
            ...         total += x[row, column]
            ...     out[row] = total
            >>> x, out = dev.tensor([[1.0, 2.0], [3.0, 4.0]]), dev.empty(2)
            >>> with dev.command_buffer() as cb:
            ...     cb.dispatch(row_sums, [x, out], threads=2)
            >>> out.numpy().tolist()
            [3.0, 7.0]
        """

        __module__ = "ferrule"
        _access = Access.READ_ONLY

    class Out(_Array):
        """Annotates an array that a kernel writes: `fr.Out[T]`, or `fr.Out[T, rank]`.

        A store converts the value to `T`, and elements that the kernel does not write keep their
        values. The dispatch is ordered after every earlier command that uses the same bytes. Ranks
        and indices are as for `In`.
        """

        __module__ = "ferrule"
        _access = Access.WRITE_ONLY

    class InOut(_Array):
        """Annotates an array that a kernel reads and writes: `fr.InOut[T]`, or `fr.InOut[T, rank]`.

        Stores and ordering are as for `Out`, and ranks and indices as for `In`.
        """

        __module__ = "ferrule"
        _access = Access.READ_WRITE
