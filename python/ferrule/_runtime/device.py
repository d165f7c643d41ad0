"""Devices: opening one, and making its tensors and pipelines. Encoding is all native."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ferrule import _core
from ferrule._compile.traits import TRAITS, Traits
from ferrule._dtypes import DType, DTypeLike, QuantDType, as_dtype, f32
from ferrule._runtime import dlpack, native_tensor, quant
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.host import Shape, ShapeLike, as_array, as_shape, raw
from ferrule._runtime.native_tensor import NativeTensor, QuantReadiness, TensorSupport
from ferrule._runtime.pipelines import Compilable, Pipeline, Pipelines, compiler_for
from ferrule._runtime.profile import Profile
from ferrule._runtime.quant import QuantTensor
from ferrule.errors import BindError, DispatchError, OutOfMemoryError, StateError, UnavailableError

if TYPE_CHECKING:
    from ferrule._hints import Barriers


@dataclass(frozen=True)
class Limits:
    __module__ = "ferrule"

    max_buffer_bytes: int
    max_threads_per_group: int
    max_group_size: tuple[int, int, int]
    max_groups: tuple[int, int, int]
    max_threadgroup_memory: int
    compute_units: int  # worker threads, multiprocessors or GPU cores
    max_slots: int
    max_constant_bytes: int
    max_inline_bytes: int
    max_commands: int


@dataclass(frozen=True)
class Stats:
    """Totals since the device was opened, except for the bytes in use and in the pool."""

    __module__ = "ferrule"

    dispatches: int
    barriers: int
    submissions: int
    compiles: int
    cache_hits: int
    bytes_in_use: int
    bytes_pooled: int = field(default=0, compare=False)  # it falls while the device is idle


@dataclass(frozen=True)
class Availability:
    """A backend's `name` for its device if it works here, or else the `reason` why not."""

    __module__ = "ferrule"

    backend: str
    name: str | None
    reason: str | None

    @property
    def available(self) -> bool:
        return self.reason is None


class Device(_core.Device):
    """One runtime, on "metal", "cuda", "cuda:1" or "cpu".

    The default is FERRULE_DEVICE, or else the first of those that works.
    """

    __module__ = "ferrule"

    def __init__(self, backend: str | None = None, *, barriers: Barriers = None) -> None:
        if backend is None:
            backend = os.environ.get("FERRULE_DEVICE") or _default_backend()
        self._backend, ordinal = _parse(backend)
        super().__init__(self._backend, ordinal, _barrier_mode(barriers), _shuffle_seed())
        self._name, self._target = self._info.name, self._info.target
        self._limits = Limits(*self._info.limits)
        self._compiled = Pipelines(compiler_for(self._backend, self._info))
        self._profiled = False

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def name(self) -> str:
        return self._name

    @property
    def limits(self) -> Limits:
        return self._limits

    @property
    def _traits(self) -> Traits:
        return TRAITS[self._backend]

    def stats(self) -> Stats:
        dispatches, barriers, submissions, *nbytes = self._counts()
        built = self._compiled.counts
        return Stats(
            dispatches, barriers, submissions, built["compiles"], built["cache_hits"], *nbytes
        )

    # Memory

    def buffer(self, nbytes: int) -> Buffer:
        """Raw bytes, which start as zeros."""
        if operator.index(nbytes) < 0:
            raise BindError(f"nbytes is {nbytes}; it must be at least 0")
        return self._allocate(operator.index(nbytes), zeroed=True)

    def empty(self, shape: ShapeLike, dtype: DTypeLike = f32) -> Tensor:
        return self._tensor(as_shape(shape), as_dtype(dtype), zeroed=False)

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = f32) -> Tensor:
        return self._tensor(as_shape(shape), as_dtype(dtype), zeroed=True)

    def tensor(self, data: Any, dtype: DTypeLike | None = None) -> Tensor:
        """A copy of `data`. float64 becomes f32."""
        values, dtype = as_array(data, None if dtype is None else as_dtype(dtype))
        tensor = self._tensor(as_shape(values.shape), dtype, zeroed=False)
        _core.write(self, tensor, raw(values), False)  # no work can be using new memory
        return tensor

    def from_dlpack(self, x: Any, *, copy: bool | None = None) -> Tensor:
        """Shares the memory of `x` and keeps it alive, or raises `BufferError`.

        Only `copy=True` copies, and it also takes a host array that cannot be shared.
        """
        self._check()
        if isinstance(x, Tensor) and x.device is self:
            return dlpack.duplicate(x) if copy else x
        try:
            memory, dtype, shape = dlpack.receive(self, x)
        except BufferError:
            if not copy or not hasattr(x, "__dlpack__"):  # a capsule can be read only once
                raise
            return self.tensor(x if hasattr(x, "dtype") else np.from_dlpack(x))
        if memory is None:
            return self.empty(shape, dtype)
        shared = Tensor(Buffer(self, memory), dtype, shape, 0)
        if copy:
            shared = dlpack.duplicate(shared)
            _core.share(self, shared, 0)  # the caller may change `x` once this returns
        return shared

    def quantize(self, array: ArrayLike, qdtype: QuantDType) -> QuantTensor:
        """In blocks of 32 along the last axis."""
        return quant.quantize(self, array, qdtype)

    def from_gguf(self, blocks: Any, qdtype: QuantDType, shape: Sequence[int]) -> QuantTensor:
        """From the bytes of GGUF's Q8_0 or Q4_0 blocks."""
        return quant.from_gguf(self, blocks, qdtype, shape)

    def tensor_support(self, shape: ShapeLike, dtype: DTypeLike | QuantDType) -> TensorSupport:
        """The room that `native_tensor` needs in a buffer."""
        return native_tensor.support(self, shape, dtype)

    def native_tensor(
        self,
        shape: ShapeLike,
        dtype: DTypeLike | QuantDType,
        buffer: Buffer | Tensor | None = None,
        offset: int = 0,
    ) -> NativeTensor:
        """On Metal, an MTLTensor: over `buffer` from `offset` bytes in, or over new zeros."""
        return native_tensor.create(self, shape, dtype, buffer, offset)

    def quant_readiness(self) -> dict[QuantDType, QuantReadiness]:
        """Tries each type on this device."""
        from ferrule.ops._readiness import readiness  # the one upward import: see pyproject.toml

        return readiness(self)

    def _tensor(self, shape: Shape, dtype: DType, *, zeroed: bool) -> Tensor:
        buffer = self._allocate(math.prod(shape) * dtype.itemsize, zeroed=zeroed)
        return Tensor(buffer, dtype, shape, 0)

    def _allocate(self, nbytes: int, *, zeroed: bool) -> Buffer:
        if nbytes >= 2**64:  # the core refuses the sizes that it can be told
            raise OutOfMemoryError(
                f"a buffer of {nbytes} bytes is above this device's limit of "
                f"{self._limits.max_buffer_bytes}; use a smaller one"
            )
        return Buffer(self, _core.allocate(self, nbytes, zeroed))

    # Work

    def pipeline(self, kernel: Compilable | Pipeline) -> Pipeline:
        """Compiles ahead of use."""
        if not isinstance(kernel, Pipeline):
            return Pipeline(self, self._compiled, kernel)
        if kernel._identity[0] != self._id:
            raise DispatchError(f"{kernel!r} belongs to another device; pass the kernel itself")
        return kernel

    def _pipeline_id(self, kernel: Compilable) -> int:
        return self._compiled.number(self, kernel)

    @contextlib.contextmanager
    def ordered_with(self, stream: Any) -> Iterator[None]:
        """Puts what this thread submits after a CUDA stream's earlier work and before its later."""
        self._check()
        if not self._info.stream:
            raise UnavailableError(
                f"ordered_with needs CUDA, and this device is {self._backend}; use synchronize()"
            )
        outer = self._order_with(dlpack.stream_handle(stream))
        try:
            yield
        finally:
            self._order_with(outer)

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        """Times what any thread submits in the block. Exit waits for what has started."""
        self._check()
        if self._profiled:
            raise StateError("this device is being profiled already; leave that block first")
        samples = _core.Samples()
        try:
            self._profiled = True
            self._set_profile(samples)
            yield Profile(samples, self._name)
        finally:
            self._profiled = False
            self._set_profile(None)
        self._drain()

    def __enter__(self) -> Self:
        self._check()
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ferrule.Device {self._backend}: {self._name}{', closed' if self._closed else ''}>"


def devices() -> list[Availability]:
    """Every backend, in the order of preference, with the reason for each that is unavailable."""
    return [_try(backend) for backend in TRAITS]


def _try(backend: str) -> Availability:
    try:
        info = _core.Device(backend, 0, None, 0)._info
        compiler_for(backend, info).check()
    except UnavailableError as error:
        return Availability(backend, None, str(error))
    return Availability(backend, info.name, None)


def _default_backend() -> str:
    # The last one, the CPU, always opens. If it has no compiler, its first kernel says so.
    *preferred, last = TRAITS
    return next((backend for backend in preferred if _try(backend).available), last)


def _parse(backend: str) -> tuple[str, int]:
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a str such as 'cpu', not {type(backend).__name__}")
    match = re.fullmatch(rf"({'|'.join(TRAITS)})(?::([0-9]{{1,6}}))?", backend)
    if not match:
        raise UnavailableError(
            f"there is no backend {backend!r}; use 'metal', 'cuda', 'cuda:N' or 'cpu', "
            "as the argument or in FERRULE_DEVICE"
        )
    return match[1], int(match[2] or 0)


def _barrier_mode(given: str | None) -> str:
    default = os.environ.get("FERRULE_BARRIERS") or "auto"
    if given is None and default not in ("auto", "always"):
        raise DispatchError(f"FERRULE_BARRIERS is {default!r}; it must be 'auto' or 'always'")
    return default if given is None else given


def _shuffle_seed() -> int:
    seed = os.environ.get("FERRULE_SHUFFLE") or "0"
    if not re.fullmatch("[0-9]{1,18}", seed):
        raise DispatchError(f"FERRULE_SHUFFLE is {seed!r}; it must be a seed of up to 18 digits")
    return int(seed)
