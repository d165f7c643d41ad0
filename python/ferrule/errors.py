"""Every exception that ferrule raises, and the mapping from the native core's error codes."""

import contextlib as _contextlib
import typing as _typing


class Error(Exception):
    """The base class of ferrule's errors.

    A call that is refused raises at once, changes nothing and leaves the device usable. Work that
    fails while it runs gives its error to its `wait`, its callback, and every waiter on the events
    that it would have signalled. Later work still runs, but every later wait and host read raises
    that error too, until the work's own `wait`, its callback or `Device.synchronize` has reported
    it.

    Python's own errors keep their usual roles: `TypeError` for a value of the wrong type,
    `TimeoutError` for a wait that ran out of time, and `BufferError` for memory that DLPack cannot
    share.
    """


class BindError(Error, ValueError):
    """An argument does not fit: a bad slot, offset, scalar, dtype or shape, or the wrong device.

    The call that was given the argument raises it, for example `dispatch` for a tensor of another
    dtype than the kernel declares. Nothing is recorded, and the device stays usable.
    """


class DispatchError(Error, ValueError):
    """Work cannot be launched as asked: a bad grid, group size, pipeline, range or barrier mode.

    The call that asked raises it, for example `dispatch` for a grid beyond the device's limits.
    Nothing is recorded, and the device stays usable.
    """


class ProgramError(Error, ValueError):
    """A kernel or an `ir.Program` is not valid.

    `@fr.kernel` raises it when the function is defined, with the file, the line and its text: for
    unsupported Python, a type error, or a barrier that only some threads would reach. So does a
    call of an intrinsic, such as `fr.global_id`, outside a kernel. No device is affected.
    """


class CompileError(Error):
    """The backend's compiler refused a kernel. The message has the compiler's log.

    `Device.pipeline` raises it, or else the first call that records the kernel on a device. Nothing
    is recorded, and the device stays usable.
    """


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed, or would exceed `Limits.max_buffer_bytes` or a container's limit.

    When memory runs short, ferrule first waits for running work, frees its pooled memory and tries
    again. The device stays usable, so you can drop tensors and repeat the call.
    """


class KernelError(Error):
    """A checked kernel indexed out of bounds, failed an `assert`, or had a negative integer power.

    On a debug device, a race between threads and a read of something unwritten are this error too.

    The submission fails, so the error comes from a later wait, host read or callback, not from
    `dispatch`. The message names the kernel, the array, the index and the Python line. The bad
    access touched no memory, and a bad load gave 0, so do not trust the kernel's results. The
    device stays usable.

    Example:
        >>> @fr.kernel
        ... def ones(out: fr.Out[fr.f32]):
        ...     out[fr.global_id()] = 1.0
        >>> cb = dev.command_buffer()
        >>> cb.dispatch(ones, [dev.empty(4)], threads=5)
        >>> try:
        ...     cb.commit().wait()
        ... except fr.KernelError as error:
        ...     print(error)
        kernel 'ones': index 4 is out of bounds for out, whose length is 4; ...
            out[fr.global_id()] = 1.0
    """


class StateError(Error):
    """The call is not allowed in the present state of the object, the thread or the process.

    The usual causes:
        - The device is closed, or the command buffer was already committed, captured or abandoned.
        - `Tensor.write` would overtake an open command buffer that binds the same bytes.
        - A wait could deadlock, because it is in a completion callback or a signal handler.
        - The process was forked after its parent had opened a device. Use `spawn` instead.

    The call changes nothing, and a device that was usable stays usable. Work that is still waiting
    for an event when its device is closed fails with this error too.
    """


class UnavailableError(Error):
    """A backend or a feature is missing here, or the system refused a file or a process.

    `Device` raises it for a backend that cannot be opened, and a kernel's first use raises it if
    there is no compiler or no temporary folder to compile in. The message gives the reason. A
    device that is open stays usable.
    """


class DeviceLostError(Error):
    """The device faulted, for example on a wild pointer in an unchecked or native kernel.

    The error reaches every waiter, event and callback once, and every later call on the device
    raises it. Open a new `Device`. On CUDA, only a new process recovers.
    """


class CheckpointError(Error):
    """A model's files are missing or damaged, or hold a model that `ferrule.llm` cannot run.

    The message is one line, with the cause and the fix. `llm.load` raises it. So does the first
    prompt that needs a missing tokenizer or a broken chat template, and the model stays usable.
    """


@_contextlib.contextmanager
def _os_errors(doing: str, fix: str = "") -> _typing.Iterator[None]:
    """Turns an `OSError` in the block into an `UnavailableError`: "could not {doing}; {fix}"."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not from a system call, such as a signal handler's TimeoutError
            raise
        raise UnavailableError(f"could not {doing}: {error}{fix and f'; {fix}'}") from error


# The exception for each native error code, in the order of `Errc` in csrc/core/base/error.h.
_BY_CODE: tuple[type[Exception], ...] = (
    TypeError,
    BindError,
    DispatchError,
    CompileError,
    OutOfMemoryError,
    KernelError,
    StateError,
    UnavailableError,
    DeviceLostError,
)
