from collections.abc import Callable, Generator, Iterable, Sequence
import contextlib
from typing import Any, Literal, Self, SupportsIndex, overload

import numpy
import numpy.typing

import ferrule
import ferrule.ir


class Device:
    def __init__(self, backend: str, ordinal: int, barriers: object | None, shuffle_seed: int, path: str) -> None: ...

    def _install(self, name: object, description: object, origin: int, image: bytes) -> int: ...

    def command_buffer(self, barriers: Literal['auto', 'always'] | None = None) -> ferrule.CommandBuffer:
        """
        Opens a `CommandBuffer`, in which to record work.

        Args:
            barriers: "auto" places as few barriers as the commands' byte ranges allow.
                "always" keeps the recorded order, with a barrier between all commands.
                None takes the device's setting.

        Raises:
            DispatchError: If `barriers` is any other string.
            StateError: If the device is closed.
        """

    def event(self) -> Event:
        """
        Makes an `Event` with the value 0. Any device can use it.

        Raises:
            StateError: If the device is closed.
        """

    def synchronize(self, timeout: float | None = None) -> None:
        """
        Waits for all the work that has been submitted.

        If any work has failed and no wait or callback has reported that, this raises its
        error, which then counts as reported.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: If the work has not ended in time. It keeps running.
            KernelError: If a kernel indexed out of bounds or failed an assertion.
            StateError: If the device is closed, or a completion callback would have to wait.
            DeviceLostError: If the device has faulted.
        """

    def close(self) -> None:
        """
        Finishes the submitted work, and refuses any more.

        Work that a `Deferred` holds is started. Work that is still waiting for an event
        once all earlier work has ended fails with `StateError`. Leaving a `with dev:`
        block calls this, and closing again does nothing.

        Raises:
            StateError: If a completion callback calls this while work is unfinished.
        """

    def empty_cache(self) -> None:
        """
        Gives the device's pool of freed memory back to the system.

        Live tensors and unfinished work keep their memory. The pool's size is
        `dev.stats().bytes_pooled`. It also empties by itself when the device is idle.
        """

    @property
    def _id(self) -> int: ...

    @property
    def _info(self) -> DeviceInfo: ...

    @property
    def _closed(self) -> bool: ...

    def _check(self) -> None: ...

    def _counts(self) -> tuple[int, int, int, int, int]: ...

    def _order_with(self, stream: int | None) -> int | None: ...

    def _set_profile(self, samples: Samples | None) -> None: ...

    def _drain(self) -> None: ...

    def binder(self, barriers: Literal['auto', 'always', 'explicit'] | None = None) -> ferrule.Binder:
        """
        Makes a `Binder` whose work is committed when its `with` block ends cleanly.

        Args:
            barriers: "auto" or "always", as for `command_buffer`. With "explicit", you
                call `Binder.barrier` between dependent dispatches, and the scope as a
                whole is ordered against other work. None takes the device's setting.

        Raises:
            DispatchError: If `barriers` is any other string.
            StateError: If the device is closed.
        """

    def argument_table(self, args: Sequence[object]) -> ferrule.ArgumentTable:
        """
        Builds an `ArgumentTable`.

        The table belongs to no kernel, so its slots are checked against one only at a dispatch.

        Args:
            args: Up to 31 arguments, as for `CommandBuffer.dispatch`. `args[n]` goes to slot n.

        Raises:
            BindError: If there are too many, a tensor belongs to another device, an offset
                passes the end of its tensor, or constant bytes are empty or too large.
        """

    def indirect_command_buffer(self, size: int) -> ferrule.IndirectCommandBuffer:
        """
        Makes an `IndirectCommandBuffer` whose commands are not yet set.

        Args:
            size: How many commands it holds.

        Raises:
            DispatchError: If `size` is not 1 to `dev.limits.max_commands`.
        """

def describe_binding(type: type, get: object) -> None: ...

def shut_down(grace: float) -> list[BaseException]: ...

class DeviceInfo:
    @property
    def name(self) -> str: ...

    @property
    def target(self) -> str: ...

    @property
    def dlpack_type(self) -> int: ...

    @property
    def ordinal(self) -> int: ...

    @property
    def stream(self) -> int: ...

    @property
    def driver_version(self) -> int: ...

    @property
    def limits(self) -> tuple[int, int, tuple[int, int, int], tuple[int, int, int], int, int, int, int, int, int]: ...

class Samples:
    def __init__(self) -> None: ...

    def all(self) -> list[tuple[Any, ...]]: ...

class Pipeline:
    def __init__(self, device: Device, id: int) -> None: ...

    @property
    def name(self) -> str:
        """The kernel's name, as error messages and profiles show it."""

    @property
    def max_threads(self) -> int:
        """
        The most threads that a workgroup of this kernel may have on this device.
        """

    @property
    def simd_width(self) -> int:
        """The number of lanes in a SIMD group."""

class View:
    @overload
    def __init__(self, parent: View, offset: int, nbytes: int, dtype: int | None, shape: Sequence[int]) -> None: ...

    @overload
    def __init__(self, parent: View, offset: int, dtype: int, shape: Sequence[int], strides: Sequence[int]) -> None: ...

    @property
    def nbytes(self) -> int:
        """
        The size in bytes. For a strided view it is that of the elements, without the gaps.
        """

    @property
    def is_contiguous(self) -> bool:
        """
        Whether the elements lie in C order with no gaps, as they do in a new tensor.
        """

    @property
    def _bounding_bytes(self) -> int: ...

    @property
    def gpu_address(self) -> int:
        """The address of the first byte, as this device's kernels see it."""

    @property
    def read_only(self) -> bool:
        """
        Whether writing is refused: for read-only memory imported through DLPack, and for a
        view whose elements overlap, as a broadcast's do.
        """

    def overlaps(self, other: View) -> bool:
        """
        Returns whether this memory and `other`, a tensor or a buffer, have a byte in common.

        The gaps of a strided view do not count, so `t[::2]` and `t[1::2]` do not overlap.
        """

def allocate(arg0: Device, arg1: int, arg2: bool, /) -> View: ...

def tensor_support(arg0: Device, arg1: int, arg2: int, arg3: Sequence[int], /) -> tuple[int, int]: ...

def native_tensor(arg0: Device, arg1: View, arg2: int, arg3: Sequence[int], /) -> tuple[View, int]: ...

def read(arg0: Device, arg1: View, arg2: object, arg3: bool, /) -> None: ...

def write(arg0: Device, arg1: View, arg2: object, arg3: bool, /) -> bool: ...

def check_write(arg0: Device, arg1: View, /) -> None: ...

def export_view(device: Device, view: View, code: int, bits: int, stream: int | None, as_host: bool, versioned: bool, copied: bool) -> object: ...

def export_host_copy(device: Device, view: View, code: int, bits: int, versioned: bool) -> object: ...

def share(device: Device, view: View, stream: int) -> None: ...

def exchange(array: object, table: object) -> Foreign | None: ...

class Foreign:
    def __init__(self, capsule: object) -> None: ...

    @property
    def device(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> tuple[int, int, int]: ...

    @property
    def address(self) -> int: ...

    @property
    def shape(self) -> list[int] | None: ...

    @property
    def is_contiguous(self) -> bool: ...

    @property
    def strides(self) -> list[int] | None: ...

    def attach(self, device: Device, nbytes: int, on_host: bool) -> View: ...

class Param:
    """
    A named scalar whose value is given each time a tape is replayed.

    A `Param` can stand for a scalar argument or a grid extent. A command buffer that
    uses one cannot be committed: capture it, and pass the value to `Tape.replay` or
    `CommandBuffer.execute`.

    `+`, `-`, `*` and `//`, with an integer of up to 64 bits or with another `Param`,
    give a new `Param`. Such an expression may have up to 256 terms.

    Args:
        name: The keyword that gives the value. `Param`s with one name have one value.

    Example:
        >>> @fr.kernel
        ... def put(out: fr.Out[fr.i32], value: fr.i32):
        ...     out[fr.global_id()] = value
        >>> out, n = dev.zeros(4, fr.i32), fr.Param("n")
        >>> cb = dev.command_buffer()
        >>> cb.dispatch(put, [out, 10 * n], threads=n + 1)
        >>> cb.capture().replay(n=2).wait()
        >>> out.numpy().tolist()
        [20, 20, 20, 0]
    """

    def __init__(self, name: str) -> None: ...

    def __repr__(self) -> str: ...

    __array_ufunc__: None = None

    def __add__(self, other: int | ferrule.Param, /) -> ferrule.Param: ...

    def __radd__(self, other: int | ferrule.Param, /) -> ferrule.Param: ...

    def __sub__(self, other: int | ferrule.Param, /) -> ferrule.Param: ...

    def __rsub__(self, other: int | ferrule.Param, /) -> ferrule.Param: ...

    def __mul__(self, other: int | ferrule.Param, /) -> ferrule.Param: ...

    def __rmul__(self, other: int | ferrule.Param, /) -> ferrule.Param: ...

    def __floordiv__(self, other: int | ferrule.Param, /) -> ferrule.Param: ...

    def __rfloordiv__(self, other: int | ferrule.Param, /) -> ferrule.Param: ...

class Qualified:
    pass

class Read(Qualified):
    """
    A dispatch argument that is only read, from a byte offset on.

    A plain tensor is tracked as the kernel's signature says, so this is needed only
    for the offset, or to say that a `TensorArg` is not written. A dispatch raises
    `BindError` if it is given for a parameter that the kernel writes.

    Args:
        x: The tensor or buffer.
        offset: How many bytes of `x` to skip.

    Raises:
        BindError: If `offset` is negative.

    Example:
        >>> @fr.kernel
        ... def first(x: fr.In[fr.i32], out: fr.Out[fr.i32]):
        ...     out[0] = x[0]
        >>> x, out = dev.tensor([5, 6, 7], fr.i32), dev.zeros(1, fr.i32)
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch(first, [fr.Read(x, offset=8), out], threads=1)
        >>> out.numpy().tolist()
        [7]
    """

    def __init__(self, x: View, offset: int = 0) -> None: ...

    def __repr__(self) -> str: ...

class Write(Qualified):
    """
    A dispatch argument that is written, from a byte offset on.

    Its bytes are tracked as written even if the kernel's signature only reads them.

    Args:
        x: The tensor or buffer.
        offset: How many bytes of `x` to skip.

    Raises:
        BindError: If `offset` is negative.
    """

    def __init__(self, x: View, offset: int = 0) -> None: ...

    def __repr__(self) -> str: ...

class Same(Qualified):
    """
    A dispatch argument that repeats the memory of another argument.

    It is for a kernel that takes one output through two parameters, such as two offsets
    into a buffer. To repeat a whole tensor, simply pass the tensor twice.

    The other argument must be a tensor or buffer that the dispatch writes, or else
    the dispatch raises `BindError`.

    Args:
        index: The other argument's position in `args`.
        offset: How many bytes to skip, from the start of that tensor or buffer.

    Raises:
        BindError: If `index` is not 0 to 30, or `offset` is negative.
    """

    def __init__(self, index: int, offset: int = 0) -> None: ...

    def __repr__(self) -> str: ...

class Submitted:
    """
    A handle to work that has been submitted to a device's queue.

    `CommandBuffer.commit` and `Tape.replay` return one. To wait for the work, call
    `wait`, use `await work` in asyncio, or leave a `with work:` block. Dropping the
    handle neither blocks nor cancels the work, and its error is not lost: later waits
    and host reads raise it.

    Example:
        >>> cb = dev.command_buffer()
        >>> cb.fill(dev.empty(4), 1)
        >>> work = cb.commit()
        >>> work.wait()
        >>> work.done
        True
    """

    def wait(self, timeout: float | None = None) -> None:
        """
        Waits for the work to end, and raises its error if it failed.

        It also raises the error of earlier work, if nothing has reported that yet. It
        releases the GIL, and Ctrl-C interrupts it. What the work printed is written first.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            TimeoutError: If the work has not ended in time. It keeps running.
            KernelError: If a kernel indexed out of bounds or failed an assertion.
            StateError: If a completion callback would have to wait.
            DeviceLostError: If the device has faulted.
        """

    @property
    def done(self) -> bool:
        """Whether the work has ended, in success or failure. It never blocks."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *args: object) -> None: ...

    def __await__(self) -> Generator[Any, None, None]: ...

    def _watch(self, wake: object) -> int: ...

    def _unwatch(self, ticket: int) -> None: ...

    def __repr__(self) -> str: ...

class Pending(Submitted):
    """
    A `Submitted` whose work has a completion callback.

    `CommandBuffer.commit_then` and `CommandBuffer.enqueue_then` return one. It is
    `done`, and `wait` returns, only once the callback has returned.
    """

class Deferred:
    """
    Holds work in the queue until `commit`. Dropping it starts the work too.

    `CommandBuffer.enqueue_then` returns one. The device's later submissions are held
    too. Closing the device also lets the work start.

    Example:
        >>> cb = dev.command_buffer()
        >>> cb.fill(dev.empty(4), 1)
        >>> pending, deferred = cb.enqueue_then(lambda error: None)
        >>> pending.done
        False
        >>> deferred.commit()
        >>> pending.wait()
    """

    def commit(self) -> None:
        """Lets the work start. Calling it again does nothing."""

    def __repr__(self) -> str: ...

class Event:
    """
    A counter that only rises, for ordering work across threads and devices.

    `Device.event` makes one, with the value 0. The host uses `signal` and `wait`, and
    any device's work uses `CommandBuffer.signal_event` and `CommandBuffer.wait_event`.

    An event fails if `fail` is called, or if work that would have signalled it fails.
    That is final, so give each request that may fail an event of its own.

    Example:
        >>> ready, x = dev.event(), dev.zeros(2)
        >>> cb = dev.command_buffer()
        >>> cb.wait_event(ready, 1)
        >>> cb.fill(x, 7)
        >>> work = cb.commit()
        >>> work.done
        False
        >>> ready.signal(1)
        >>> x.numpy().tolist()
        [7.0, 7.0]
    """

    @property
    def value(self) -> int:
        """The highest value that has been signalled, or 0."""

    def signal(self, value: int) -> None:
        """
        Sets the event to a higher value, from the host.

        It does nothing if the event is already that high, or has failed.

        Args:
            value: An integer from 0 to 2**64 - 1.

        Raises:
            BindError: If `value` is outside that range.
        """

    def wait(self, value: int, timeout: float | None = None) -> bool:
        """
        Blocks until the event has at least a given value.

        If the event fails first, this raises the event's error. Like every wait, it also
        raises the error of any work of the event's device that nothing has reported yet.

        Args:
            value: The value to wait for.
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            True if the event reached `value`, and False if the time ran out.

        Raises:
            StateError: If the event's device is closed first, or a completion callback
                would have to wait.
        """

    def fail(self, error: BaseException) -> None:
        """
        Fails every wait for a value that the event has not reached.

        `wait` raises `error`, and work that waits for such a value is skipped and fails
        with `error`. The event keeps its value, and later signals and failures do nothing.

        Once the event has been garbage-collected, such work fails with a copy of `error`.
        An exception that holds more than text, numbers and paths is not copied, and the
        work then fails with a `StateError` that quotes `error`.

        Args:
            error: An exception instance.

        Example:
            >>> loaded = dev.event()
            >>> loaded.fail(OSError("the weights are missing"))
            >>> loaded.wait(1)
            Traceback (most recent call last):
            OSError: the weights are missing
        """

    def __repr__(self) -> str: ...

class Tape:
    """
    Commands that were recorded once, and can be run many times.

    `CommandBuffer.capture` makes one. The commands are checked and scheduled once, so
    a replay costs one submission. Between replays, `Param`s change scalars and grid
    extents, and `rebind` changes tensors.

    A tape keeps alive all the memory that it uses, and is thread-safe. `len(tape)` is
    its number of commands.

    Example:
        >>> @fr.kernel
        ... def double(x: fr.InOut[fr.f32]):
        ...     x[fr.global_id()] *= 2
        >>> x, cb = dev.tensor([1.0, 3.0]), dev.command_buffer()
        >>> cb.dispatch(double, [x], threads=2)
        >>> tape = cb.capture()
        >>> for _ in range(3):
        ...     work = tape.replay()
        >>> x.numpy().tolist()
        [8.0, 24.0]
    """

    @property
    def device(self) -> ferrule.Device:
        """The `Device` that the tape runs on."""

    def replay(self, /, **params: float | numpy.generic) -> ferrule.Submitted:
        """
        Submits the tape's commands to the device's queue.

        It does not wait for earlier replays, and each replay keeps its own values. If it
        raises, nothing is submitted.

        Args:
            **params: A number for each of the tape's `Param`s.

        Returns:
            A `Submitted`, which you may wait for, await or drop.

        Raises:
            BindError: If a name is missing or unknown, or a value does not fit its parameter.
            DispatchError: If a value makes a grid that is not valid.
            StateError: If the device is closed.

        Example:
            >>> @fr.kernel
            ... def add(total: fr.InOut[fr.i32], amount: fr.i32):
            ...     total[0] += amount
            >>> total, cb = dev.zeros(1, fr.i32), dev.command_buffer()
            >>> cb.dispatch(add, [total, fr.Param("amount")], threads=1)
            >>> tape = cb.capture()
            >>> work = [tape.replay(amount=n) for n in (1, 20, 300)]
            >>> total.numpy().tolist()
            [321]
        """

    def rebind(self, old: View | Iterable[tuple[View, View]], new: View | None = None) -> None:
        """
        Makes later replays use other memory.

        Every binding that lies inside `old` moves to the same place in `new`, so slices
        of `old` move too, and a view that lies only in the gaps of `old` stays.
        Replays that were already submitted do not change. If the moves change which
        bindings overlap, the tape is scheduled again at its next use, once for any
        number of rebinds. Otherwise it keeps its schedule, and on CUDA its graph.

        Args:
            old: A tensor or buffer that the tape uses. Or a list of `(old, new)` pairs,
                which move at once: `[(a, b), (b, a)]` swaps two tensors.
            new: The replacement, with the dtype, shape and strides of `old`. Omit it
                with a list.

        Raises:
            BindError: If the tape binds nothing inside `old`, a binding lies only partly
                inside it, `new` cannot take its place, or an op's output would come to
                overlap another of the op's tensors. The tape is then unchanged.

        Example:
            >>> a, b, cb = dev.zeros(3), dev.zeros(3), dev.command_buffer()
            >>> cb.fill(a[1:], 5)
            >>> tape = cb.capture()
            >>> tape.rebind(a, b)
            >>> tape.replay().wait()
            >>> a.numpy().tolist(), b.numpy().tolist()
            ([0.0, 0.0, 0.0], [0.0, 5.0, 5.0])
        """

    def barriers(self) -> int:
        """Returns how many barriers the tape's commands need."""

    def explain(self) -> ferrule.Explanation:
        """
        Says why each of the tape's barriers is needed, as `CommandBuffer.explain` does.
        """

    def __len__(self) -> int: ...

    def __repr__(self) -> str: ...

class Label:
    def __enter__(self) -> None: ...

    def __exit__(self, *args: object) -> None: ...

def launch(kernel: object, threads: object, /, *args: object) -> Submitted: ...

class CommandBuffer:
    """
    Records commands, and runs none of them until it is committed.

    `Device.command_buffer` opens one. The result is always that of running each
    command alone, in the recorded order. Commands whose bytes do not conflict share
    a level and may run together, and barriers stand only between levels.

    `commit`, `capture` and `abandon` close the command buffer, after which its
    methods raise `StateError`. A `with` block commits it on a clean exit, and
    abandons it on an exception. Dropping it submits nothing. A call that raises
    changes nothing, and leaves it usable.

    Example:
        >>> x, y = dev.empty(3), dev.empty(3)
        >>> with dev.command_buffer() as cb:
        ...     cb.fill(x, 7)
        ...     cb.copy(x, y)
        >>> y.numpy().tolist()  # waits for the work that writes y
        [7.0, 7.0, 7.0]
    """

    @property
    def device(self) -> ferrule.Device:
        """The `Device` that the command buffer records for."""

    def dispatch(self, pipeline: ferrule.Kernel | ferrule.NativeKernel | ferrule.ir.Program | ferrule.Pipeline, args: Sequence[object], threads: SupportsIndex | ferrule.Param, threadgroup_memory: Sequence[SupportsIndex] | None = None) -> None:
        """
        Records a kernel that runs on a one-dimensional grid.

        Exactly `threads` threads run, so the kernel needs no test of its id. A
        `NativeKernel` is the exception: its grid is rounded up to whole workgroups. An
        empty grid is checked, and runs nothing.

        Args:
            pipeline: A kernel, a `Program` or a `Pipeline`. A kernel or a `Program` is
                compiled at its first use on this device.
            args: A list or tuple with an item for each of the kernel's parameters. An
                array takes a `Tensor`, a `Buffer`, `Read`, `Write`, `Same`, or up to 4,096
                constant `bytes`. A scalar takes a Python or NumPy number, or a `Param`.
                One tensor may be both an input and an output.
            threads: How many threads to run. For a kernel that uses shared memory,
                barriers or SIMD operations, a multiple of its workgroup size.
            threadgroup_memory: The size in bytes of each of the kernel's dynamic shared
                arrays.

        Raises:
            BindError: If `args` does not match the parameters in number, dtype, rank,
                access, alignment or device, or a number does not fit its parameter.
            DispatchError: If the grid or the threadgroup memory is not valid for this
                kernel and device, or the `Pipeline` is another device's.
            CompileError: If the backend's compiler refuses the kernel.

        Example:
            >>> @fr.kernel
            ... def scale(x: fr.In[fr.f32], out: fr.Out[fr.f32], a: fr.f32):
            ...     i = fr.global_id()
            ...     out[i] = a * x[i]
            >>> x, out = dev.tensor([1.0, 2.0, 3.0]), dev.empty(3)
            >>> with dev.command_buffer() as cb:
            ...     cb.dispatch(scale, [x, out, 10.0], threads=3)
            >>> out.numpy().tolist()
            [10.0, 20.0, 30.0]
        """

    def dispatch_groups(self, pipeline: ferrule.Kernel | ferrule.NativeKernel | ferrule.ir.Program | ferrule.Pipeline, args: Sequence[object], groups: SupportsIndex | ferrule.Param | Sequence[SupportsIndex | ferrule.Param], threads: SupportsIndex | Sequence[SupportsIndex] | None = None, threadgroup_memory: Sequence[SupportsIndex] | None = None) -> None:
        """
        Records a kernel that runs on a grid of whole workgroups.

        Args:
            pipeline: A kernel, a `Program` or a `Pipeline`.
            args: The kernel's arguments, as for `dispatch`.
            groups: How many workgroups to run: one integer or `Param`, or up to three.
            threads: The size of a workgroup: one integer, or up to three. The default is
                the kernel's `workgroup_size`, which is the only size for a kernel that
                uses shared memory, barriers or SIMD operations.
            threadgroup_memory: The size in bytes of each dynamic shared array.

        Raises:
            BindError, DispatchError, CompileError: As for `dispatch`.

        Example:
            >>> @fr.kernel(workgroup_size=2)
            ... def label(out: fr.Out[fr.i32]):
            ...     out[fr.global_id()] = fr.group_id()
            >>> out = dev.empty(6, fr.i32)
            >>> with dev.command_buffer() as cb:
            ...     cb.dispatch_groups(label, [out], groups=3)
            >>> out.numpy().tolist()
            [0, 0, 1, 1, 2, 2]
        """

    def dispatch_threads(self, pipeline: ferrule.Kernel | ferrule.NativeKernel | ferrule.ir.Program | ferrule.Pipeline, args: Sequence[object], grid: SupportsIndex | ferrule.Param | Sequence[SupportsIndex | ferrule.Param], group: SupportsIndex | Sequence[SupportsIndex] | None = None, threadgroup_memory: Sequence[SupportsIndex] | None = None) -> None:
        """
        Records a kernel that runs on an exact grid of threads.

        This is `dispatch` in up to three dimensions. Where `group` does not divide `grid`,
        the workgroups at the edge are partial.

        Args:
            pipeline: A kernel, a `Program` or a `Pipeline`.
            args: The kernel's arguments, as for `dispatch`.
            grid: How many threads to run: one integer or `Param`, or up to three.
            group: The size of a workgroup: one integer, or up to three. By default it is
                chosen from the kernel's `workgroup_size`.
            threadgroup_memory: The size in bytes of each dynamic shared array.

        Raises:
            BindError, DispatchError, CompileError: As for `dispatch`.
        """

    def label(self, name: str) -> contextlib.AbstractContextManager[None]:
        """
        Returns a context manager that names the commands recorded inside it.

        Profiles, traces and explanations show the name. A label inside another is joined
        to it by "/", and so is a tape's own label when the tape is executed inside one.
        A label changes nothing about how the commands run.

        Args:
            name: Any text.

        Raises:
            StateError: If the command buffer is closed when the block is entered.

        Example:
            >>> x = dev.empty(4)
            >>> with dev.profile() as profile, dev.command_buffer() as cb:
            ...     with cb.label("layer 0"), cb.label("clear"):
            ...         cb.fill(x, 0)
            >>> profile.timings[0].label
            'layer 0/clear'
        """

    def execute(self, tape: ferrule.Tape, /, **params: float | numpy.generic | ferrule.Param) -> None:
        """
        Records a tape's commands in this command buffer.

        They are scheduled together with the commands around them, and can be captured
        again as part of a larger tape.

        Args:
            tape: A tape of this device.
            **params: For each of the tape's `Param`s, a number or another `Param`.

        Raises:
            BindError: If a name is missing or unknown, a value does not fit its
                parameter, or the tape belongs to another device.
            DispatchError: If a value makes a grid that is not valid.
        """

    def barriers(self) -> int:
        """Returns how many barriers the commands recorded so far need."""

    def explain(self) -> ferrule.Explanation:
        """
        Says why each barrier is needed, for the commands recorded so far.

        Returns:
            An `Explanation`, with the commands of each level, and the two commands and
            the hazard behind each barrier. Print it, or let Jupyter draw it.

        Example:
            >>> x, y = dev.empty(4), dev.empty(4)
            >>> cb = dev.command_buffer()
            >>> cb.fill(x, 1)
            >>> cb.copy(x, y)
            >>> [(b.earlier, b.later, b.hazard) for b in cb.explain().barriers]
            [(0, 1, 'read after write')]
            >>> cb.abandon()
        """

    def signal_event(self, event: ferrule.Event, value: int) -> None:
        """
        Signals an event once all the work before this point has ended.

        If the command buffer's work has failed by then, the event fails with that error.

        Args:
            event: An event of any device.
            value: The value to give the event, unless it is already that high.

        Raises:
            BindError: If `value` is negative, or the command buffer uses a `Param`.
        """

    def wait_event(self, event: ferrule.Event, value: int) -> None:
        """
        Holds all the work after this point until an event reaches a value.

        That includes the device's later submissions. The work is held on the host, so no
        GPU sits in a wait. If the event fails first, the rest of this command buffer is
        skipped, and fails with the event's error.

        Args:
            event: An event of any device.
            value: The value to wait for.

        Raises:
            BindError: If `value` is negative, or the command buffer uses a `Param`.
        """

    def commit(self) -> Submitted:
        """
        Submits the commands to the device's queue, and closes the command buffer.

        It does not wait for them to run. It blocks only for back-pressure, while a great
        deal of earlier work is unfinished.

        Returns:
            A `Submitted`, which you may wait for, await or drop.

        Raises:
            BindError: If a command uses a `Param`. Use `capture` instead.
            StateError: If the command buffer or the device is closed.
        """

    def commit_then(self, on_complete: Callable[[BaseException | None], object]) -> ferrule.Pending:
        """
        Commits, and calls a function when the work has ended.

        Callbacks run in order, on one thread of ferrule's. A callback may submit work,
        but waiting there for unfinished work raises `StateError`. An exception from a
        callback goes to `sys.unraisablehook`.

        Args:
            on_complete: Called once, with the work's error, or with None if it succeeded.

        Returns:
            A `Pending`, whose `wait` returns only after the callback has.

        Raises:
            BindError, StateError: As for `commit`.

        Example:
            >>> outcomes, cb = [], dev.command_buffer()
            >>> cb.fill(dev.empty(4), 0)
            >>> cb.commit_then(outcomes.append).wait()
            >>> outcomes
            [None]
        """

    def enqueue_then(self, on_complete: Callable[[BaseException | None], object]) -> tuple[ferrule.Pending, ferrule.Deferred]:
        """
        Like `commit_then`, but holds the work until you let it start.

        The work takes its place in the queue now, so later submissions are held too.

        Args:
            on_complete: Called once, with the work's error, or with None if it succeeded.

        Returns:
            A `Pending` to wait for, and a `Deferred`. The work starts when the `Deferred`
            is committed or dropped.

        Raises:
            BindError, StateError: As for `commit`.
        """

    def capture(self) -> Tape:
        """
        Turns the commands into a `Tape`, and closes the command buffer.

        Nothing runs until the tape is replayed.

        Raises:
            StateError: If the command buffer is closed, or signals or waits for an event.
                Events cannot be captured.

        Example:
            >>> x, cb = dev.zeros(2), dev.command_buffer()
            >>> cb.fill(x, 1)
            >>> tape = cb.capture()
            >>> x.numpy().tolist()
            [0.0, 0.0]
            >>> tape.replay().wait()
            >>> x.numpy().tolist()
            [1.0, 1.0]
        """

    def abandon(self) -> None:
        """
        Drops the commands without running them, and closes the command buffer.

        Raises:
            StateError: If it is closed already.
        """

    def __enter__(self) -> Self: ...

    def __exit__(self, *args: object) -> None: ...

    def __repr__(self) -> str: ...

    def copy(self, src: View, dst: View) -> None:
        """
        Records a copy from one tensor or buffer to another.

        Either may be a strided view, whose gaps are left untouched. Their shapes may
        differ, and elements then pair up in C order. The two may overlap: as in NumPy,
        the result is as if all of `src` had been read first.

        Args:
            src: The memory to read.
            dst: The memory to write, which has as many bytes as `src`.

        Raises:
            BindError: If the sizes differ, two tensors differ in dtype, `dst` is
                read-only, or either belongs to another device.

        Example:
            >>> x, y = dev.arange(6).reshape(2, 3), dev.empty((3, 2), fr.i64)
            >>> with dev.command_buffer() as cb:
            ...     cb.copy(x.T, y)
            >>> y.tolist()
            [[0, 3], [1, 4], [2, 5]]
        """

    def fill(self, t: View, value: float | numpy.generic) -> None:
        """
        Records setting every element of a tensor, or every byte of a buffer.

        Args:
            t: The memory to write. The gaps of a strided view are left untouched.
            value: A number, which is converted to the tensor's dtype, or to u8 for a buffer.

        Raises:
            BindError: If `value` does not fit, or `t` is read-only or another device's.
        """

    def binder(self, barriers: Literal['auto', 'always', 'explicit'] | None = None) -> ferrule.Binder:
        """
        Makes a `Binder` that records into this command buffer.

        Its work is kept only if its `with` block ends cleanly. Inside the block, the
        command buffer itself cannot record or be committed.

        Args:
            barriers: "auto", "always" or "explicit", as for `Device.binder`. None takes the
                command buffer's setting.

        Raises:
            DispatchError: If `barriers` is any other string.
            StateError: If the command buffer is closed, or is inside another Binder's scope.
        """

class OpPlan:
    def __init__(self, op: str, shapes: str) -> None: ...

    def keep_apart(self, output: int, other: int, in_place: bool) -> None: ...

    def bound(self, operand: int, name: str, least: object, most: object) -> None: ...

    def bound_param(self, operand: int, least: int, most: int, subject: str, rule: str) -> None: ...

    def need_scratch(self, nbytes: int, budget: int, sources: Sequence[int], result: int) -> None: ...

    def add_dispatch(self, device: Device, kernel: object, args: tuple[object, ...], origins: tuple[object, ...], grid: object, counts_groups: bool, threadgroup_memory: object, work: float, /) -> None: ...

class OpPlans:
    def __init__(self, op: str, make_plan: object, quant_tensor: type) -> None: ...

    def record(self, cb: object, *args: object, **constants: object) -> None: ...

    def __len__(self) -> int: ...

def allows_tuned_kernels() -> bool: ...

def measure_scratch(cb: CommandBuffer, record: Callable[[], None]) -> int: ...

def lend_scratch(cb: CommandBuffer, memory: object | None) -> None: ...

def placeholder_memory(nbytes: int) -> View: ...

class TorchDevice:
    def __init__(self, device: object, torch: object, explain: object, type: int, index: int) -> None: ...

    def dispatch(self, kernel: object, args: tuple[object, ...], threads: object) -> None: ...

class TorchReplays:
    def __init__(self, device: TorchDevice, plan: object) -> None: ...

    def run(self, args: tuple[object, ...]) -> list[Any]: ...

class ArgumentTable:
    """
    An immutable set of slots, to which a `Binder` can switch in one call.

    `Device.argument_table` builds one, and `Binder.adopt_argument_table` uses it. It
    keeps its tensors alive.

    Example:
        >>> @fr.kernel
        ... def put(out: fr.Out[fr.i32], value: fr.i32):
        ...     out[fr.global_id()] = value
        >>> out = dev.zeros(2, fr.i32)
        >>> table = dev.argument_table([out, 7])
        >>> with dev.binder() as b:
        ...     b.set_pipeline(put)
        ...     changed = b.adopt_argument_table(table)
        ...     b.dispatch_1d(2)
        >>> out.numpy().tolist()
        [7, 7]
    """

    def __repr__(self) -> str: ...

class IndirectCommandBuffer:
    """
    A fixed-size list of dispatches, which are set by index and run by range.

    `Device.indirect_command_buffer` makes one, and `Binder.execute_icb` runs a range
    of it. Unlike a `Tape`'s, its commands can be replaced one at a time. It keeps their
    tensors alive, and `len(icb)` is its size.

    Example:
        >>> @fr.kernel
        ... def scale(x: fr.InOut[fr.f32], a: fr.f32):
        ...     x[fr.global_id()] *= a
        >>> x, icb = dev.tensor([1.0]), dev.indirect_command_buffer(3)
        >>> for index, a in enumerate([2.0, 3.0, 5.0]):
        ...     icb.set(index, scale, [x, a], groups=1, threads=1)
        >>> with dev.binder() as b:
        ...     b.execute_icb(icb, start=1, count=2)
        >>> x.numpy().tolist()
        [15.0]
    """

    def set(self, index: int, pipeline: ferrule.Kernel | ferrule.NativeKernel | ferrule.ir.Program | ferrule.Pipeline, args: Sequence[object] | None, groups: SupportsIndex | ferrule.Param | Sequence[SupportsIndex | ferrule.Param], threads: SupportsIndex | Sequence[SupportsIndex] | None = None, threadgroup_memory: Sequence[SupportsIndex] | None = None) -> None:
        """
        Sets or replaces one command. Work that is already recorded does not change.

        Args:
            index: The command's position, from 0.
            pipeline: A kernel, a `Program` or a `Pipeline`.
            args: The kernel's arguments, as for `CommandBuffer.dispatch`. With None, the
                command takes the Binder's slots each time that it is executed.
            groups: How many workgroups to run: one integer or `Param`, or up to three.
            threads: The size of a workgroup: one integer, or up to three. The default is
                the kernel's `workgroup_size`.
            threadgroup_memory: The size in bytes of each dynamic shared array.

        Raises:
            BindError: If `args` does not match the kernel's parameters.
            DispatchError: If `index` is out of range, or the grid is not valid.
            CompileError: If the backend's compiler refuses the kernel.
        """

    def __len__(self) -> int: ...

    def __repr__(self) -> str: ...

class Binder:
    """
    Records work as a Metal encoder does: set a kernel, bind slots, dispatch.

    `Device.binder` and `CommandBuffer.binder` make one, for use in a `with` block,
    which is called its scope. Slots are numbered 0 to 30, and slot n is the kernel's
    parameter n. The kernel and the slots keep their values from one dispatch to the
    next, and each dispatch checks the slots against the kernel.

    The first error is sticky: every later call and the end of the block raise it
    again, and none of the scope's work runs. Outside its scope, a Binder's methods
    raise `StateError`.

    Example:
        >>> @fr.kernel
        ... def scale(x: fr.InOut[fr.f32], a: fr.f32):
        ...     x[fr.global_id()] *= a
        >>> x = dev.tensor([1.0, 2.0])
        >>> with dev.binder() as b:
        ...     b.set_pipeline(scale)
        ...     b.bind_tensor(x, 0)
        ...     for a in 2.0, 5.0:
        ...         b.bind_f32(a, 1)
        ...         b.dispatch_1d(2)
        >>> x.numpy().tolist()
        [10.0, 20.0]
    """

    def __enter__(self) -> Self: ...

    def __exit__(self, *args: object) -> None: ...

    @property
    def needs_explicit_barriers(self) -> bool:
        """
        Whether the mode is "explicit", in which you must call `barrier` yourself.
        """

    @property
    def submitted(self) -> Submitted | None:
        """
        The work that `Device.binder` committed when the scope ended.

        It is None before then, after a failure, and for a `CommandBuffer.binder`.
        """

    def __repr__(self) -> str: ...

    def set_pipeline(self, p: ferrule.Kernel | ferrule.NativeKernel | ferrule.ir.Program | ferrule.Pipeline) -> None:
        """
        Sets the kernel for later dispatches. The slots keep their values.

        Args:
            p: A kernel, a `Program` or a `Pipeline`. It is compiled now if need be.

        Raises:
            DispatchError: If the `Pipeline` belongs to another device.
            CompileError: If the backend's compiler refuses the kernel.
        """

    def bind_tensor(self, t: View, slot: int) -> None:
        """
        Binds a tensor or a buffer to a slot.

        Args:
            t: The memory to bind.
            slot: 0 to 30.

        Raises:
            BindError: If `slot` is out of range, or `t` belongs to another device.
        """

    def bind_buffer(self, buf: View, slot: int, offset: int = 0) -> None:
        """
        Binds a buffer or a tensor to a slot, from a byte offset on.

        Args:
            buf: The memory to bind.
            slot: 0 to 30.
            offset: How many bytes of `buf` to skip.

        Raises:
            BindError: If `slot` is out of range, `offset` is outside `buf`, or `buf` belongs
                to another device.
        """

    def bind_u32(self, v: SupportsIndex | ferrule.Param, slot: int) -> None:
        """
        Binds an unsigned 32-bit integer to a slot.

        Args:
            v: The integer, or a `Param`.
            slot: 0 to 30.

        Raises:
            BindError: If `slot` is out of range, or `v` does not fit u32.
        """

    def bind_i32(self, v: SupportsIndex | ferrule.Param, slot: int) -> None:
        """
        Binds a signed 32-bit integer to a slot.

        Args:
            v: The integer, or a `Param`.
            slot: 0 to 30.

        Raises:
            BindError: If `slot` is out of range, or `v` does not fit i32.
        """

    def bind_f32(self, v: float | numpy.generic | ferrule.Param, slot: int) -> None:
        """
        Binds a 32-bit float to a slot.

        Args:
            v: The number, or a `Param`.
            slot: 0 to 30.

        Raises:
            BindError: If `slot` is out of range, or `v` does not fit f32.
        """

    def bind_bytes(self, data: bytes | bytearray | memoryview | numpy.typing.NDArray[Any], slot: int) -> int:
        """
        Binds a read-only copy of some bytes to a slot.

        Args:
            data: 1 byte to 1 MiB, as `bytes` or any contiguous object with the buffer protocol.
            slot: 0 to 30.

        Returns:
            The copy's address, which `bind_addr` accepts until the scope ends.

        Raises:
            BindError: If `slot` is out of range, or `data` is empty or too large.
        """

    def materialize_bytes(self, data: bytes | bytearray | memoryview | numpy.typing.NDArray[Any]) -> int:
        """
        Makes a read-only copy of some bytes for kernels, without binding it.

        Args:
            data: 1 byte to 1 MiB, as `bytes` or any contiguous object with the buffer protocol.

        Returns:
            The copy's address, which `bind_addr` accepts until the scope ends.

        Raises:
            BindError: If `data` is empty or too large.
        """

    def bind_addr(self, address: int, slot: int) -> None:
        """
        Binds memory to a slot by its address.

        The binding runs from `address` to the end of the buffer or the copied bytes that
        hold it. It is tracked for hazards and kept alive, like any other binding.

        Args:
            address: An address within a live buffer of this device, such as a tensor's
                `gpu_address`, or within what `bind_bytes` or `materialize_bytes` copied in
                this scope.
            slot: 0 to 30.

        Raises:
            BindError: If `slot` is out of range, or no such memory holds `address`.
        """

    def bind_resource_id(self, id: int, slot: int) -> None:
        """
        Binds a `NativeTensor` to a slot by its `resource_id`.

        Args:
            id: The `resource_id` of a live native tensor of this device.
            slot: 0 to 30.

        Raises:
            BindError: If `slot` is out of range, or no such tensor has that id.
        """

    def set_threadgroup_memory(self, index: int, nbytes: int) -> None:
        """
        Sets the size of a dynamic shared array, for later dispatches.

        Args:
            index: Which of the kernel's dynamic shared arrays, counting from 0.
            nbytes: Its size in bytes.

        Raises:
            BindError: If `index` is not 0 to 30.
            DispatchError: If `nbytes` is not 0 to `dev.limits.max_threadgroup_memory`.
        """

    def adopt_argument_table(self, table: ferrule.ArgumentTable) -> bool:
        """
        Replaces all the slots with those of an `ArgumentTable`.

        Binding a slot afterwards changes the Binder's own copy, and not the table.

        Args:
            table: A table of this device.

        Returns:
            False if `table` was in use already, and otherwise True.

        Raises:
            BindError: If the table belongs to another device.
        """

    def latch_argument_table(self) -> None:
        """
        Keeps the current slots in use, and so changes nothing.

        Every dispatch reads the current slots anyway. This is for code that was written
        for an encoder that needs the step.
        """

    def dispatch(self, groups: SupportsIndex | ferrule.Param | Sequence[SupportsIndex | ferrule.Param], threads: SupportsIndex | Sequence[SupportsIndex] | None = None) -> None:
        """
        Records the current kernel, on a grid of whole workgroups.

        Args:
            groups: How many workgroups to run: one integer or `Param`, or up to three.
            threads: The size of a workgroup: one integer, or up to three. The default is
                the kernel's `workgroup_size`.

        Raises:
            BindError: If a slot that the kernel uses is unbound, or does not match its parameter.
            DispatchError: If no kernel is set, an extent is 0, or the grid or the
                threadgroup memory is not valid for this kernel and device.
        """

    def dispatch_1d(self, n: SupportsIndex | ferrule.Param) -> None:
        """
        Records the current kernel, on exactly `n` threads.

        The threads are grouped as by `CommandBuffer.dispatch`. An empty grid runs nothing.

        Raises:
            BindError, DispatchError: As for `dispatch`, except that an extent may be 0.
        """

    def dispatch_2d(self, nx: SupportsIndex | ferrule.Param, ny: SupportsIndex | ferrule.Param) -> None:
        """
        Records the current kernel, on exactly `nx` by `ny` threads.

        Otherwise it is like `dispatch_1d`.
        """

    def dispatch_3d(self, nx: SupportsIndex | ferrule.Param, ny: SupportsIndex | ferrule.Param, nz: SupportsIndex | ferrule.Param) -> None:
        """
        Records the current kernel, on exactly `nx` by `ny` by `nz` threads.

        Otherwise it is like `dispatch_1d`.
        """

    def dispatch_2d_tg(self, gx: SupportsIndex | ferrule.Param, gy: SupportsIndex | ferrule.Param, threads: int) -> None:
        """
        Records the current kernel, on a two-dimensional grid of workgroups.

        Args:
            gx, gy: How many workgroups to run along each axis. An empty grid runs nothing.
            threads: How many threads a workgroup has.

        Raises:
            BindError, DispatchError: As for `dispatch`, except that an extent may be 0.
        """

    def barrier(self) -> None:
        """
        Makes the scope's later dispatches wait for its earlier ones.

        It is needed only in a scope with `barriers="explicit"`, but works in every mode.
        """

    def execute_icb(self, icb: ferrule.IndirectCommandBuffer, start: int, count: int, inherit_arg_table: bool = True) -> None:
        """
        Records a range of an indirect command buffer's commands.

        The result is that of running them in order. Setting a command afterwards does not
        change what was recorded.

        Args:
            icb: An indirect command buffer of this device.
            start: The index of the first command.
            count: How many commands to run.
            inherit_arg_table: Whether commands that were set with `args=None` may take this
                Binder's current slots.

        Raises:
            DispatchError: If the range is empty or passes the end, one of its commands was
                never set or may not inherit the slots that it needs, or `icb` belongs to
                another device.
            BindError: If an inherited slot does not match its parameter.
        """

    def optimize_icb(self, icb: ferrule.IndirectCommandBuffer, start: int, count: int) -> None:
        """
        Lets Metal optimize a range of an indirect command buffer.

        It is a hint for later calls of `execute_icb` with the same range, and changes no
        result. Other backends check the arguments, and ignore the hint.

        Args:
            icb: An indirect command buffer of this device.
            start: The index of the first command.
            count: How many commands the range has.

        Raises:
            DispatchError: If the range is empty or passes the end, one of its commands was
                never set, or `icb` belongs to another device.
        """

def _mock_cgroups(root: str) -> None: ...

def metal_system() -> tuple[str, list[str]]: ...
