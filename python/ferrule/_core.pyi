from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self

import ferrule._hints
import ferrule._runtime.device
import ferrule._runtime.explain


class Device:
    def __init__(self, backend: str, ordinal: int, barriers: object | None, shuffle_seed: int) -> None: ...

    def _install(self, name: object, description: object, origin: int, image: bytes) -> int: ...

    def command_buffer(self, barriers: ferrule._hints.Barriers = None) -> CommandBuffer: ...

    def event(self) -> Event: ...

    def synchronize(self, timeout: float | None = None) -> None:
        """
        Waits for all submitted work, and raises any error that nobody has seen.
        """

    def close(self) -> None:
        """Commits Deferreds, fails waits that are not met, and drains the queue."""

    def empty_cache(self) -> None:
        """
        Gives the freed memory that is kept for reuse back to the system. Live tensors and unfinished work keep theirs.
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

    def binder(self, barriers: ferrule._hints.ScopeBarriers = None) -> Binder:
        """A scope that is committed on a clean exit."""

    def argument_table(self, args: ferrule._hints.Arguments) -> ArgumentTable: ...

    def indirect_command_buffer(self, size: int) -> IndirectCommandBuffer: ...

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

    def all(self) -> list[tuple[str, int, int, int, int]]: ...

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
    def __init__(self, parent: View, offset: int, nbytes: int, dtype: int | None, shape: Sequence[int]) -> None: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def gpu_address(self) -> int:
        """The address of the first byte, as kernels see it."""

    @property
    def read_only(self) -> bool: ...

    def overlaps(self, other: View) -> bool:
        """Whether the two have a byte in common."""

def allocate(arg0: Device, arg1: int, arg2: bool, /) -> View: ...

def tensor_support(arg0: Device, arg1: int, arg2: int, arg3: Sequence[int], /) -> tuple[int, int]: ...

def native_tensor(arg0: Device, arg1: View, arg2: int, arg3: Sequence[int], /) -> tuple[View, int]: ...

def read(arg0: Device, arg1: View, arg2: object, arg3: bool, /) -> None: ...

def write(arg0: Device, arg1: View, arg2: object, arg3: bool, /) -> None: ...

def export_view(device: Device, view: View, code: int, bits: int, stream: int | None, as_host: bool, versioned: bool, copied: bool) -> object: ...

def export_host_copy(device: Device, view: View, code: int, bits: int, versioned: bool) -> object: ...

def share(device: Device, view: View, stream: int) -> None: ...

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
    def strides(self) -> list[int] | None: ...

    def attach(self, device: Device, nbytes: int, on_host: bool) -> View: ...

class Param:
    """
    A scalar argument or grid extent that each replay of a tape gives a value.
    """

    def __init__(self, name: str) -> None: ...

    def __repr__(self) -> str: ...

    __array_ufunc__: None = None

    def __add__(self, other: int | Param, /) -> Param: ...

    def __radd__(self, other: int | Param, /) -> Param: ...

    def __sub__(self, other: int | Param, /) -> Param: ...

    def __rsub__(self, other: int | Param, /) -> Param: ...

    def __mul__(self, other: int | Param, /) -> Param: ...

    def __rmul__(self, other: int | Param, /) -> Param: ...

    def __floordiv__(self, other: int | Param, /) -> Param: ...

    def __rfloordiv__(self, other: int | Param, /) -> Param: ...

class Qualified:
    pass

class Read(Qualified):
    """`x` from a byte offset on, for a parameter that is only read."""

    def __init__(self, x: View, offset: int = 0) -> None: ...

    def __repr__(self) -> str: ...

class Write(Qualified):
    """`x` from a byte offset on, tracked as written."""

    def __init__(self, x: View, offset: int = 0) -> None: ...

    def __repr__(self) -> str: ...

class Same(Qualified):
    """The written argument at `index` again, from a byte offset on."""

    def __init__(self, index: int, offset: int = 0) -> None: ...

    def __repr__(self) -> str: ...

class Submitted:
    """Work in the queue. Dropping this never blocks."""

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the work to end. Raises its error, or TimeoutError."""

    @property
    def done(self) -> bool: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *args: object) -> None: ...

    def __await__(self) -> Generator[Any, None, None]: ...

    def _watch(self, wake: object) -> int: ...

    def _unwatch(self, ticket: int) -> None: ...

    def __repr__(self) -> str: ...

class Pending(Submitted):
    """Work with a callback, which has returned by the time `wait` does."""

class Deferred:
    """Holds work in the queue until it is committed or dropped."""

    def commit(self) -> None:
        """Lets the work start."""

    def __repr__(self) -> str: ...

class Event:
    """A timeline that starts at 0 and only rises."""

    @property
    def value(self) -> int: ...

    def signal(self, value: int) -> None:
        """Raises the event to `value`, unless it is there already."""

    def wait(self, value: int, timeout: float | None = None) -> bool:
        """Waits for the event to reach `value`, and says whether it did in time."""

    def fail(self, error: BaseException) -> None:
        """
        Gives `error` to every wait for a value that was not reached, now and later.
        """

    def __repr__(self) -> str: ...

class Tape:
    """Captured work, which keeps alive all that it uses."""

    @property
    def device(self) -> ferrule._runtime.device.Device: ...

    def replay(self, /, **params: ferrule._hints.Number) -> Submitted:
        """
        Queues the work with these values, without waiting for earlier replays.
        """

    def rebind(self, old: View | Iterable[tuple[View, View]], new: View | None = None) -> None:
        """
        Moves every binding inside `old` to the same place in `new`, for later replays.
        """

    def barriers(self) -> int: ...

    def explain(self) -> ferrule._runtime.explain.Explanation:
        """Why each barrier is there."""

    def __len__(self) -> int: ...

    def __repr__(self) -> str: ...

class CommandBuffer:
    """Work being recorded. A refused call raises and changes nothing."""

    @property
    def device(self) -> ferrule._runtime.device.Device: ...

    def dispatch(self, pipeline: ferrule._hints.Runnable, args: ferrule._hints.Arguments, threads: ferrule._hints.Extent, threadgroup_memory: ferrule._hints.Sizes = None) -> None:
        """Runs exactly `threads` threads in one dimension."""

    def dispatch_groups(self, pipeline: ferrule._hints.Runnable, args: ferrule._hints.Arguments, groups: ferrule._hints.Grid, threads: ferrule._hints.Group = None, threadgroup_memory: ferrule._hints.Sizes = None) -> None:
        """
        Runs whole groups of `threads`, which is the kernel's workgroup size by default.
        """

    def dispatch_threads(self, pipeline: ferrule._hints.Runnable, args: ferrule._hints.Arguments, grid: ferrule._hints.Grid, group: ferrule._hints.Group = None, threadgroup_memory: ferrule._hints.Sizes = None) -> None:
        """Runs exactly `grid` threads. Groups at the edges are partial."""

    def copy(self, src: View, dst: View) -> None:
        """Copies bytes. Ranges that overlap copy as memmove does."""

    def fill(self, t: View, value: ferrule._hints.Number) -> None:
        """Sets every element of a tensor, or every byte of a buffer."""

    def execute(self, tape: Tape, /, **params: ferrule._hints.Number | Param) -> None:
        """
        Records a tape's work here, with a number or another Param for each of its Params.
        """

    def barriers(self) -> int:
        """How many barriers the work so far needs."""

    def explain(self) -> ferrule._runtime.explain.Explanation:
        """Why each barrier is there."""

    def signal_event(self, event: Event, value: int) -> None:
        """Raises the event to `value` once all work so far has ended."""

    def wait_event(self, event: Event, value: int) -> None:
        """
        Holds all later work, of later submissions too, until the event reaches `value`.
        """

    def commit(self) -> Submitted:
        """Queues the work and returns at once."""

    def commit_then(self, on_complete: ferrule._hints.Callback) -> Pending:
        """
        Commits, and calls `on_complete(error or None)` once, on ferrule's callback thread.
        """

    def enqueue_then(self, on_complete: ferrule._hints.Callback) -> tuple[Pending, Deferred]:
        """
        Takes a place in the queue now, and starts once the Deferred is committed or dropped.
        """

    def capture(self) -> Tape:
        """Turns the work into a Tape, and runs none of it."""

    def abandon(self) -> None:
        """Drops the work."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *args: object) -> None: ...

    def __repr__(self) -> str: ...

    def binder(self, barriers: ferrule._hints.ScopeBarriers = None) -> Binder:
        """A scope that joins this command buffer on a clean exit."""

class ArgumentTable:
    """A prebuilt set of slots. It never changes."""

    def __repr__(self) -> str: ...

class IndirectCommandBuffer:
    """Dispatches that are set by index and executed by range."""

    def set(self, index: int, pipeline: ferrule._hints.Runnable, args: ferrule._hints.Arguments | None, groups: ferrule._hints.Grid, threads: ferrule._hints.Group = None, threadgroup_memory: ferrule._hints.Sizes = None) -> None:
        """
        Sets one command. With `args=None` it takes the Binder's slots when it is executed.
        """

    def __len__(self) -> int: ...

    def __repr__(self) -> str: ...

class Binder:
    """A scope of binds and dispatches. Its first failure sticks."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *args: object) -> None: ...

    @property
    def needs_explicit_barriers(self) -> bool: ...

    @property
    def submitted(self) -> Submitted | None:
        """What `dev.binder()` committed on exit."""

    def __repr__(self) -> str: ...

    def set_pipeline(self, p: ferrule._hints.Runnable) -> None: ...

    def bind_tensor(self, t: View, slot: int) -> None: ...

    def bind_buffer(self, buf: View, slot: int, offset: int = 0) -> None: ...

    def bind_u32(self, v: ferrule._hints.Extent, slot: int) -> None: ...

    def bind_i32(self, v: ferrule._hints.Extent, slot: int) -> None: ...

    def bind_f32(self, v: ferrule._hints.Number | Param, slot: int) -> None: ...

    def bind_bytes(self, data: ferrule._hints.Data, slot: int) -> int:
        """
        Binds a copy of `data`, and returns its address, which lasts for the scope.
        """

    def materialize_bytes(self, data: ferrule._hints.Data) -> int:
        """Returns the address of a copy of `data`, which lasts for the scope."""

    def bind_addr(self, address: int, slot: int) -> None:
        """
        Binds from `address` to the end of the live buffer or constant that holds it.
        """

    def bind_resource_id(self, id: int, slot: int) -> None:
        """Binds the live native tensor that has this `resource_id`."""

    def set_threadgroup_memory(self, index: int, nbytes: int) -> None: ...

    def adopt_argument_table(self, table: ArgumentTable) -> bool:
        """Makes all slots those of `table`. False if they are already."""

    def latch_argument_table(self) -> None:
        """
        Keeps the table in use, adopted or the scope's own. Every dispatch latches it anyway.
        """

    def dispatch(self, groups: ferrule._hints.Grid, threads: ferrule._hints.Group = None) -> None: ...

    def dispatch_1d(self, n: ferrule._hints.Extent) -> None: ...

    def dispatch_2d(self, nx: ferrule._hints.Extent, ny: ferrule._hints.Extent) -> None: ...

    def dispatch_3d(self, nx: ferrule._hints.Extent, ny: ferrule._hints.Extent, nz: ferrule._hints.Extent) -> None: ...

    def dispatch_2d_tg(self, gx: ferrule._hints.Extent, gy: ferrule._hints.Extent, threads: int) -> None: ...

    def barrier(self) -> None: ...

    def execute_icb(self, icb: IndirectCommandBuffer, start: int, count: int, inherit_arg_table: bool = True) -> None: ...

    def optimize_icb(self, icb: IndirectCommandBuffer, start: int, count: int) -> None: ...

def _mock_cgroups(root: str) -> None: ...
