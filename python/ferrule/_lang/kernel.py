"""Kernels as users hold them: from a Python function, or from hand-written source."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast, overload

from ferrule._dtypes import DType, DTypeLike, as_dtype, i32
from ferrule._lang.annotations import TensorType
from ferrule._lang.source import Helper, Source
from ferrule._lang.translate import Options, parameter_type, translate
from ferrule.errors import ProgramError
from ferrule.ir import Access, Program
from ferrule.ir._descriptor import Parameter
from ferrule.ir._layout import MAX_PARAMETERS, check_workgroup

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Size = int | Sequence[int]


class Origin(enum.IntEnum):
    """As in csrc/core/seam/pipeline.h."""

    USER = 0
    OP = 1
    ELEMENTWISE_OP = 2


class _Dispatchable:
    _origin = Origin.USER

    def __init__(self, name: str) -> None:
        self.__name__ = name
        # From a device's id to its number for the pipeline. Dispatch reads it natively.
        self._pipelines: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pipelines": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        name = self.__name__
        raise TypeError(
            f"{name} is a kernel, which is dispatched, not called: cb.dispatch({name}, args, "
            "threads)"
        )

    def __repr__(self) -> str:
        return f"<ferrule.{type(self).__name__} {self.__name__}>"


class Kernel(_Dispatchable):
    """A named `Program`. `@fr.kernel` makes one from a function."""

    __module__ = "ferrule"

    def __init__(self, program: Program, name: str = "kernel") -> None:
        if not isinstance(program, Program):
            raise TypeError(f"a Program is needed, not {program!r}; a kernel has its .program")
        super().__init__(name)
        self._program = program

    @property
    def program(self) -> Program:
        return self._program

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._program, self.__name__), {"__doc__": self.__doc__}


def _three(size: _Size) -> tuple[int, int, int]:
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    if not all(hasattr(extent, "__index__") for extent in sizes):
        raise TypeError(f"workgroup_size must be an integer or a tuple of them, not {size!r}")
    if not 1 <= len(sizes) <= 3:
        raise ProgramError(f"workgroup_size is {size}; it must have 1 to 3 dimensions")
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    check_workgroup((x, y, z))
    return x, y, z


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *,
    workgroup_size: _Size = 256,
    checked: bool = True,
    fast_math: bool = False,
    index: DTypeLike = i32,
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    workgroup_size: _Size = 256,
    checked: bool = True,
    fast_math: bool = False,
    index: DTypeLike = i32,
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Translates a function to a kernel, now, reading its globals and closure as constants.

    `checked=False` drops the bounds checks. `fast_math=True` lets the compiler fuse and
    approximate. `index` is the type of ids and lengths: `fr.i32` or `fr.i64`.
    """
    options = Options(_three(workgroup_size), bool(checked), bool(fast_math), as_dtype(index))

    def define(function: Callable[..., None]) -> Kernel:
        defined = Kernel(translate(Source(function), options), function.__name__)
        defined.__doc__ = function.__doc__
        return defined

    return define if function is None else define(function)


def func(function: _Function) -> _Function:
    """Marks a helper that kernels may call. It is inlined, and may take arrays."""
    return cast(_Function, Helper(function))


class Template:
    """A family of an op's kernels, each translated when it is first asked for.

    A call takes, by name, the dtype of each parameter annotated `In[Any]` (or `Any`, for a
    scalar), the value of each keyword-only parameter, and any option of `kernel` to override.
    """

    def __init__(
        self, function: Callable[..., None], origin: Origin, options: dict[str, Any]
    ) -> None:
        self._source, self._origin, self._options = Source(function), origin, options
        self._defaults = function.__kwdefaults__ or {}
        self._specialise = functools.lru_cache(maxsize=None, typed=True)(self._translate)

    def __call__(self, **given: Hashable) -> Kernel:
        return self._specialise(**given)

    def _translate(self, **given: Any) -> Kernel:
        given = self._options | self._defaults | given
        names = (field.name for field in dataclasses.fields(Options))
        options = {name: given[name] for name in names if name in given}
        options["workgroup_size"] = _three(options.get("workgroup_size", 256))
        program = translate(self._source, Options(**options), given)
        specialised = Kernel(program, self._source.name.lstrip("_"))
        specialised._origin = self._origin
        return specialised


def template(
    origin: Origin = Origin.OP, **options: Any
) -> Callable[[Callable[..., None]], Template]:
    return lambda function: Template(function, origin, options)


class NativeKernel(_Dispatchable):
    """Hand-written source for one or more backends. It is unchecked and runs in whole groups.

    `signature` lists the parameters' types, as in `[fr.In[fr.f32], fr.Out[fr.f32], fr.u32]`.
    `dynamic_shared` counts the threadgroup arrays that a dispatch sizes. `cost` is a rough count of
    operations per thread, by which the CPU decides whether to wake its workers. `cuda_awaits`
    promises that every CUDA thread calls `fr_await_predecessors()`, so that it may start early.
    A `cooperative` kernel is refused any group but `workgroup_size`; Metal's `matmul2d` needs that.
    docs/kernels.md gives each backend's entry convention.
    """

    __module__ = "ferrule"

    def __init__(
        self,
        entry: str,
        signature: Sequence[Any],
        metal: str | None = None,
        cuda: str | None = None,
        cpu: str | None = None,
        *,
        workgroup_size: _Size = 256,
        fast_math: bool = False,
        dynamic_shared: int = 0,
        cost: int = 64,
        cooperative: bool = False,
        cuda_awaits: bool = False,
    ) -> None:
        super().__init__(entry)
        given = {"metal": metal, "cuda": cuda, "cpu": cpu}
        self._sources = {backend: text for backend, text in given.items() if text is not None}
        for what, text in {"entry": entry, **self._sources}.items():
            if not isinstance(text, str):
                raise TypeError(f"{what} must be a str, not {type(text).__name__}")
        if not (entry.isascii() and entry.isidentifier()):
            raise ProgramError(f"entry is {entry!r}; it must be the name of a C function")
        if not self._sources:
            raise ProgramError(f"{entry} has no source; pass metal=, cuda= or cpu=")
        if len(signature) > MAX_PARAMETERS + 1:
            raise ProgramError(
                f"{entry} has {len(signature)} parameters, and the limit is {MAX_PARAMETERS + 1}; "
                "pack some into one array"
            )
        if not 0 <= dynamic_shared <= MAX_PARAMETERS + 1:
            raise ProgramError(
                f"dynamic_shared is {dynamic_shared}; it must be 0 to {MAX_PARAMETERS + 1}"
            )
        self._parameters = tuple(itertools.starmap(_native_parameter, enumerate(signature)))
        self._workgroup_size = _three(workgroup_size)
        self._fast_math, self._cuda_awaits = bool(fast_math), bool(cuda_awaits)
        self._cooperative = bool(cooperative)
        self._dynamic_shared, self._cost = int(dynamic_shared), max(math.ceil(cost), 1)


class TunedKernel(NativeKernel):
    """An op's hand-written kernel."""

    _origin = Origin.OP


def _native_parameter(slot: int, annotation: object) -> Parameter:
    name = f"argument {slot}"
    if isinstance(annotation, TensorType):
        return Parameter(
            name, annotation.element, Access.READ_WRITE, is_tensor=True, packing=annotation.packing
        )
    kind = parameter_type(annotation)
    if isinstance(kind, DType):
        return Parameter(name, kind, None)
    if kind.element is None:
        raise ProgramError(f"{name} needs an element type, as in fr.In[fr.f32]")
    return Parameter(name, kind.element, kind.access, kind.rank)
