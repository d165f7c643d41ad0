"""`Device`: opening a backend, and making tensors and pipelines. Recording work is in C++."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from ferrule import _core
from ferrule._compile.traits import TRAITS, Traits
from ferrule._dtypes import DType, DTypeLike, QuantDType, as_dtype, f32
from ferrule._lang.kernel import Kernel
from ferrule._lang.native_kernel import NativeKernel
from ferrule._runtime import copies, dlpack, metal_paths, native_tensor, quant, settings
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.host import Shape, as_array, as_shape, evenly_spaced, raw
from ferrule._runtime.native_tensor import NativeTensor, QuantReadiness, TensorSupport
from ferrule._runtime.pipelines import Pipeline, Pipelines, compiler_for
from ferrule._runtime.profile import Profile
from ferrule._runtime.quant import QuantTensor
from ferrule._runtime.records import Availability, Limits, Stats
from ferrule.errors import BindError, DispatchError, OutOfMemoryError, StateError, UnavailableError
from ferrule.ir import Program


class Device(_core.Device):
    """A GPU or the CPU, with its memory, its compiled kernels and one in-order queue of work.

    Each `Device` is a separate runtime, even on the same hardware, and takes only its own tensors.
    It is thread-safe. `with fr.Device() as dev:` closes it at the end of the block. After that,
    calls that allocate, record or copy raise `StateError`.

    Args:
        backend: "metal", "cuda", "cuda:N" for GPU number N, or "cpu". The default is the
            environment variable FERRULE_DEVICE, or else the first of Metal, CUDA and the CPU that
            works. A named backend never falls back to another. Metal uses Metal 4 where it can, and
            otherwise classic Metal; FERRULE_METAL=4 or FERRULE_METAL=classic chooses.
        barriers: The default for this device's command buffers. "auto" places a barrier only where
            commands have a hazard, and "always" places one between all commands. The default is
            FERRULE_BARRIERS, or else "auto".
        debug: Whether kernels written in Python fail with `KernelError` on a race between threads,
            or on a read of something that nothing wrote. They then run much more slowly. Only the
            CPU can do this, so with True the default backend is "cpu". By default it is on for a
            CPU device if FERRULE_DEBUG is 1.

    Raises:
        UnavailableError: There is no such backend, it cannot be opened here, or `debug` is true
            and it is not the CPU.
        DispatchError: `barriers`, or one of the FERRULE_ variables, has a bad value.
        StateError: This process was forked from one that had opened a device.

    Example:
        >>> with fr.Device("cpu") as cpu:
        ...     print(cpu.backend, cpu.zeros(3).numpy())
        cpu [0. 0. 0.]
    """

    __module__ = "ferrule"

    def __init__(
        self,
        backend: str | None = None,
        *,
        barriers: Literal["auto", "always"] | None = None,
        debug: bool | None = None,
    ) -> None:
        if backend is None and debug:
            backend = next(name for name, traits in TRAITS.items() if traits.can_debug)
        elif backend is None:
            backend = os.environ.get("FERRULE_DEVICE") or _default_backend()
        self._open(backend, barriers, debug)

    def _open(
        self, backend: str, barriers: str | None, debug: bool | None, path: str | None = None
    ) -> None:
        self._backend, ordinal = settings.parse_backend(backend)
        self._debug = settings.debug_mode(debug, self._backend)
        mode, seed = settings.barrier_mode(barriers), settings.shuffle_seed()
        self._path = _choose_path(self._backend) if path is None else path
        super().__init__(self._backend, ordinal, mode, seed, self._path)
        self._name, self._target = self._info.name, self._info.target
        self._dlpack_device = self._info.dlpack_type, self._info.ordinal  # as DLPack names it
        self._limits = Limits(*self._info.limits)
        self._reopen = functools.partial(_open_on_path, backend, self._path)  # for a trial
        compiler = compiler_for(self._backend, self._info, debug=self._debug, reopen=self._reopen)
        self._compiled = Pipelines(compiler)
        self._profiled = False

    @property
    def backend(self) -> str:
        """The backend's name: "metal", "cuda" or "cpu", with no GPU number."""
        return self._backend

    @property
    def name(self) -> str:
        """A description for people, such as "Apple M2, Metal 4" or "CPU, 8 threads"."""
        return self._name

    @property
    def limits(self) -> Limits:
        """The largest buffers, grids and workgroups that this device takes. See `Limits`."""
        return self._limits

    @property
    def debug(self) -> bool:
        """Whether this device's kernels report races and reads of what nothing wrote."""
        return self._debug

    @property
    def _traits(self) -> Traits:
        return TRAITS[self._backend]

    @property
    def _tile_method(self) -> str:
        return self._compiled.compiler.tile_method

    def stats(self) -> Stats:
        """Returns `Stats`: the work submitted so far and the memory held now. It does not wait."""
        dispatches, barriers, submissions, *nbytes = self._counts()
        built = self._compiled.counts
        return Stats(
            dispatches, barriers, submissions, built["compiles"], built["cache_hits"], *nbytes
        )

    # Memory

    def buffer(self, nbytes: int) -> Buffer:
        """Allocates a `Buffer` filled with zeros. `Buffer.view` divides it into tensors.

        Args:
            nbytes: The size in bytes.

        Raises:
            BindError: `nbytes` is negative.
            OutOfMemoryError: The device has no room for the buffer.
        """
        if operator.index(nbytes) < 0:
            raise BindError(f"nbytes is {nbytes}; it must be at least 0")
        return self._allocate(operator.index(nbytes), zeroed=True)

    def empty(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: DType | str | type | np.dtype[Any] = f32,
    ) -> Tensor:
        """Allocates a tensor and leaves its elements uninitialised.

        Args:
            shape: A tuple of up to 32 extents, or one integer.
            dtype: The element type: a `DType`, a NumPy type, or the name of either.

        Raises:
            BindError: An extent is negative, there are too many, or ferrule has no such dtype.
            OutOfMemoryError: The device has no room for the tensor.
        """
        return self._tensor(as_shape(shape), as_dtype(dtype), zeroed=False)

    def zeros(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: DType | str | type | np.dtype[Any] = f32,
    ) -> Tensor:
        """Allocates a tensor of zeros.

        Args:
            shape: A tuple of up to 32 extents, or one integer.
            dtype: The element type: a `DType`, a NumPy type, or the name of either.

        Raises:
            BindError: An extent is negative, there are too many, or ferrule has no such dtype.
            OutOfMemoryError: The device has no room for the tensor.

        Example:
            >>> dev.zeros((2, 2), fr.i32).numpy().tolist()
            [[0, 0], [0, 0]]
        """
        return self._tensor(as_shape(shape), as_dtype(dtype), zeroed=True)

    def ones(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: DType | str | type | np.dtype[Any] = f32,
    ) -> Tensor:
        """Allocates a tensor of ones. `shape`, `dtype` and the errors are as for `zeros`."""
        return self.full(shape, 1, dtype)

    def full(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        value: float | np.generic,
        dtype: DType | str | type | np.dtype[Any] | None = None,
    ) -> Tensor:
        """Allocates a tensor with one value in every element. The fill joins the queue.

        Args:
            shape: A tuple of up to 32 extents, or one integer.
            value: A number.
            dtype: The element type. By default it is the type that `tensor` gives `value`.

        Raises:
            BindError: The shape is not valid, or `dtype` cannot hold `value`.
            OutOfMemoryError: The device has no room for the tensor.

        Example:
            >>> dev.full(3, 0.5).tolist()
            [0.5, 0.5, 0.5]
        """
        number, dtype = as_array(value, None if dtype is None else as_dtype(dtype))
        if number.ndim:
            raise TypeError(f"value must be one number, not {value!r}; use dev.tensor for an array")
        tensor = self.empty(shape, dtype)
        with self.command_buffer() as cb:
            cb.fill(tensor, number.item())
        return tensor

    def arange(
        self,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: DType | str | type | np.dtype[Any] | None = None,
    ) -> Tensor:
        """Makes a tensor of evenly spaced values, as `np.arange` does.

        Args:
            start: The first value. Without `stop`, the values go from 0 up to this.
            stop: The values end before this.
            step: The difference between two values.
            dtype: The element type. By default it is i64 for integers, and otherwise f32.

        Raises:
            BindError: `step` is 0, a number is not finite, or `dtype` cannot hold a value.
            OutOfMemoryError: The device has no room for the tensor.

        Example:
            >>> dev.arange(2, 8, 2, fr.i32).tolist()
            [2, 4, 6]
        """
        start, stop = (0, start) if stop is None else (start, stop)
        values, default_dtype = evenly_spaced(start, stop, step, self._limits.max_buffer_bytes)
        return self.tensor(values, default_dtype if dtype is None else dtype)

    def empty_like(
        self, other: Any, dtype: DType | str | type | np.dtype[Any] | None = None
    ) -> Tensor:
        """Allocates a contiguous tensor with another's shape, and leaves it uninitialised.

        Args:
            other: A tensor of any device, or another library's array.
            dtype: The element type. By default it is that of `other`.

        Raises:
            BindError: ferrule has no such dtype.
            OutOfMemoryError: The device has no room for the tensor.
        """
        return self.empty(*_shape_and_dtype(other, dtype))

    def zeros_like(
        self, other: Any, dtype: DType | str | type | np.dtype[Any] | None = None
    ) -> Tensor:
        """Allocates a tensor of zeros. `other`, `dtype` and the errors are as for `empty_like`."""
        return self.zeros(*_shape_and_dtype(other, dtype))

    def tensor(self, data: Any, dtype: DType | str | type | np.dtype[Any] | None = None) -> Tensor:
        """Copies host data into a new tensor. To share memory instead, use `from_dlpack`.

        Args:
            data: Real numbers in any form that `np.asarray` takes, with any strides or byte order.
                `bytes` are read as u8.
            dtype: The type to convert to. By default it is the type that NumPy finds, so Python
                integers become i64, except that float64 becomes f32.

        Raises:
            BindError: An integer `dtype` cannot hold one of the values exactly.
            TypeError: `data` does not hold real numbers.
            OutOfMemoryError: The device has no room for the tensor.

        Example:
            >>> dev.tensor([0.5, 1.5]).dtype
            f32
            >>> dev.tensor([[1, 2], [3, 4]], fr.f16).numpy().tolist()
            [[1.0, 2.0], [3.0, 4.0]]
        """
        values, dtype = as_array(data, None if dtype is None else as_dtype(dtype))
        tensor = self._tensor(as_shape(values.shape), dtype, zeroed=False)
        _core.write(self, tensor, raw(values), False)  # unordered: no work uses new memory
        return tensor

    def from_dlpack(self, x: Any, *, copy: bool | None = None) -> Tensor:
        """Returns a tensor that shares the memory of another library's array, and keeps it alive.

        The other library does not know of ferrule's work. Before it uses the memory again, wait for
        that work, or on CUDA submit the work inside `ordered_with`. For a PyTorch tensor on MPS,
        this first waits for PyTorch's work.

        Args:
            x: An array with `__dlpack__`, such as NumPy's, PyTorch's, CuPy's or MLX's, or a DLPack
                capsule. It must be aligned, and in memory that this device can address. It may have
                any strides but negative ones.
            copy: True makes a contiguous copy, and then also takes a host array that could not be
                shared. None and False never copy.

        Raises:
            BufferError: The memory cannot be shared: it has a negative stride, is misaligned, is of
                a type such as float64, or is on another device.
            TypeError: `x` does not support DLPack.

        Example:
            >>> array = np.zeros(3, np.float32)
            >>> with fr.Device("cpu") as cpu:
            ...     cpu.from_dlpack(array).write(7)
            >>> array.tolist()
            [7.0, 7.0, 7.0]
        """
        self._check()
        if isinstance(x, Tensor) and x.device is self:
            return x.astype(x.dtype) if copy else x
        try:
            memory, dtype, shape, strides = dlpack.receive(self, x)
        except BufferError:
            if not copy or not hasattr(x, "__dlpack__"):  # a capsule can be read only once
                raise
            return self.tensor(x if hasattr(x, "dtype") else np.from_dlpack(x))
        if memory is None:  # the array has no elements
            return self.empty(shape, dtype)
        shared = Tensor(Buffer(self, memory), dtype, shape, 0, strides)
        if copy:
            shared = shared.astype(dtype)
            # Wait on the host for the copy, since the caller may change `x` once this returns.
            _core.share(self, shared, dlpack.HOST_WAIT)
        return shared

    def quantize(self, array: ArrayLike, qdtype: QuantDType) -> QuantTensor:
        """Quantizes an array on the host, in blocks of 32 along its last axis, and uploads it.

        Args:
            array: Finite real numbers. The last axis must be a multiple of 32.
            qdtype: The format.

        Returns:
            A `QuantTensor` of the array's shape, which the ops take as weights.

        Raises:
            BindError: The last axis is not a multiple of 32, or a value is NaN, infinite or too
                large for the format's f16 scale.

        Example:
            >>> weights = np.linspace(-1, 1, 128).reshape(2, 64)
            >>> q = dev.quantize(weights, fr.QuantDType.INT8)
            >>> q.shape, q.nbytes
            ((2, 64), 136)
            >>> np.allclose(q.dequantize(), weights, atol=0.01)
            True
        """
        return quant.quantize(self, array, qdtype)

    def from_gguf(self, blocks: Any, qdtype: QuantDType, shape: Sequence[int]) -> QuantTensor:
        """Uploads a Q8_0 or Q4_0 tensor from a GGUF file as a `QuantTensor`, with the same values.

        Check the tensor's type in the file first. Q4_K and IQ4_NL have as many bytes as Q4_0, and
        read as INT4 they are noise.

        Args:
            blocks: The tensor's bytes as the file stores them, in a bytes-like object or an array.
            qdtype: `QuantDType.INT8` for Q8_0, or `QuantDType.INT4` for Q4_0.
            shape: The shape of the values in NumPy's order, which is the reverse of the file's.

        Raises:
            BindError: The size or the rows of `blocks` contradict `shape`, a scale is not finite,
                or `qdtype` is FP8_E8M0, which GGUF lacks.
        """
        return quant.from_gguf(self, blocks, qdtype, shape)

    def tensor_support(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: DType | str | type | np.dtype[Any] | QuantDType,
    ) -> TensorSupport:
        """Returns the size and alignment that `native_tensor` needs to place a tensor in a buffer.

        Args:
            shape: The shape, as for `native_tensor`.
            dtype: The element type, as for `native_tensor`.

        Raises:
            BindError: A native tensor cannot have this shape or dtype.
            UnavailableError: As for `native_tensor`.
        """
        return native_tensor.support(self, shape, dtype)

    def native_tensor(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: DType | str | type | np.dtype[Any] | QuantDType,
        buffer: Buffer | Tensor | None = None,
        offset: int = 0,
    ) -> NativeTensor:
        """Makes a `NativeTensor`: on Metal an MTLTensor, and elsewhere plain memory.

        Args:
            shape: 1 to 16 extents in NumPy's order, none of them 0. MSL sees them innermost first.
            dtype: A number type of up to 32 bits, or a `QuantDType` for the data plane of that
                format. The last axis must then be a multiple of 256 for INT4 and of 128 for
                FP8_E8M0, or of 32 if it is the only axis.
            buffer: The memory to use. By default, new memory filled with zeros.
            offset: Where the tensor starts in `buffer`, in bytes. `tensor_support` gives the
                alignment and the size that it needs.

        Raises:
            BindError: The shape or dtype breaks these rules, or `buffer` is too small, misaligned
                or another device's.
            UnavailableError: The device runs classic Metal, or this version of macOS has no tensor
                type for the `QuantDType`.
            OutOfMemoryError: The device has no room for the tensor.

        Example:
            >>> needs = dev.tensor_support((3, 5), fr.f16)
            >>> buffer = dev.buffer(needs.align + needs.size)
            >>> t = dev.native_tensor((3, 5), fr.f16, buffer, offset=needs.align)
            >>> t.shape, t.buffer is buffer
            ((3, 5), True)
        """
        return native_tensor.create(self, shape, dtype, buffer, offset)

    def quant_readiness(self) -> dict[QuantDType, QuantReadiness]:
        """Tries each `QuantDType` on this device, and returns a `QuantReadiness` for each."""
        from ferrule.ops._readiness import readiness  # the one upward import: see pyproject.toml

        return readiness(self)

    def _tensor(self, shape: Shape, dtype: DType, *, zeroed: bool) -> Tensor:
        buffer = self._allocate(math.prod(shape) * dtype.itemsize, zeroed=zeroed)
        return Tensor(buffer, dtype, shape, 0)

    def _allocate(self, nbytes: int, *, zeroed: bool) -> Buffer:
        if nbytes >= 2**64:  # too large to pass to the core, which checks all smaller sizes
            raise OutOfMemoryError(
                f"a buffer of {nbytes} bytes is above this device's limit of "
                f"{self._limits.max_buffer_bytes}; use a smaller one"
            )
        return Buffer(self, _core.allocate(self, nbytes, zeroed))

    def _converted(self, tensor: Tensor, dtype: DType) -> Tensor:
        """Submits a conversion into a new contiguous tensor, and returns that without waiting."""
        result = self._tensor(tensor.shape, dtype, zeroed=False)
        with self.command_buffer() as cb:
            if dtype is tensor.dtype:
                cb.copy(tensor, result)
            elif tensor.size:
                kernel, groups, *views = copies.plan_conversion(tensor, result)
                assert kernel
                cb.dispatch_groups(kernel, views, groups)
        return result

    # Called from C++, for `CommandBuffer.copy` and `fill` of a strided view.
    _plan_copy = staticmethod(copies.plan_copy)
    _plan_fill = staticmethod(copies.plan_fill)

    # Work

    def pipeline(self, kernel: Kernel | NativeKernel | Program | Pipeline) -> Pipeline:
        """Compiles a kernel for this device now, so that its first dispatch does not have to.

        The binary is cached on disk for later processes.

        Args:
            kernel: What to compile. A `Pipeline` of this device is returned as it is.

        Returns:
            A `Pipeline`, which can be dispatched wherever the kernel can.

        Raises:
            CompileError: The backend's compiler refused the kernel.
            ProgramError: The `Program` is not valid.
            UnavailableError: There is no compiler, or a `NativeKernel` has no source for this
                backend.
            DispatchError: The `Pipeline` belongs to another device.
        """
        if not isinstance(kernel, Pipeline):
            return Pipeline(self, self._compiled, kernel)
        if kernel._identity[0] != self._id:
            raise DispatchError(f"{kernel!r} belongs to another device; pass the kernel itself")
        return kernel

    def _try_icbs(self) -> None:
        """Called from C++ for each new indirect command buffer."""
        metal_paths.try_icbs(self._path)

    def _pipeline_id(self, kernel: Kernel | NativeKernel | Program | Pipeline, key: bytes) -> int:
        """Called from C++ to compile a kernel, at its first dispatch with such arguments."""
        return self._compiled.number(self, kernel, key)

    @contextlib.contextmanager
    def ordered_with(self, stream: Any) -> Iterator[None]:
        """A context manager that orders this thread's submissions with a CUDA stream, on the GPU.

        Each submission in the block runs after the work that is already on the stream, and before
        the work that is put there later. The host does not wait for any of that work to end.

        Args:
            stream: A PyTorch, CuPy or cuda.core stream, or the driver's handle as an integer.

        Raises:
            UnavailableError: This is not a CUDA device.
            StateError: The stream is being captured into a CUDA graph, or a submission in the block
                would be held behind an event or a `Deferred`.
        """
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
        """A context manager that times each command that any thread submits in the block.

        A clean exit waits for that work, except for work that an event or a `Deferred` still holds.
        Commands run one at a time while they are timed, so their sum is more than the work takes
        otherwise.

        Yields:
            A `Profile`, which fills as the work ends.

        Raises:
            StateError: The device is already being profiled.

        Example:
            >>> x, y = dev.empty(1024), dev.empty(1024)
            >>> with dev.profile() as profile, dev.command_buffer() as cb:
            ...     cb.fill(x, 1.0)
            ...     cb.copy(x, y)
            >>> [(timing.name, timing.level) for timing in profile.timings]
            [('fill', 0), ('copy', 1)]
        """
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
    """Tries each backend, and returns an `Availability` for each, in the order of preference.

    Example:
        >>> [found.backend for found in fr.devices()]
        ['metal', 'cuda', 'cpu']
    """
    return [_availability(backend) for backend in TRAITS]


def _availability(backend: str) -> Availability:
    try:
        info = _core.Device(backend, 0, None, 0, _choose_path(backend))._info
        compiler_for(backend, info).check()
    except UnavailableError as error:
        return Availability(backend, None, str(error))
    return Availability(backend, info.name, None)


def _default_backend() -> str:
    # The last backend, the CPU, always opens. A missing C compiler is reported by the first kernel.
    *preferred, last = TRAITS
    for backend in preferred:
        if (found := _availability(backend)).available:
            return backend
        if TRAITS[backend].has_paths and metal_paths.has_gpu():
            message = f"Metal cannot start, so ferrule runs on the CPU: {found.reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return last


def _choose_path(backend: str) -> str:
    return metal_paths.choose() if TRAITS[backend].has_paths else ""


def _open_on_path(backend: str, path: str) -> Device:
    device = Device.__new__(Device)
    device._open(backend, None, None, path)
    return device


def _shape_and_dtype(array: Any, dtype: DTypeLike | None) -> tuple[Shape, DTypeLike]:
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise TypeError(f"a tensor or an array is needed, not {type(array).__name__}")
    return tuple(array.shape), array.dtype if dtype is None else dtype
