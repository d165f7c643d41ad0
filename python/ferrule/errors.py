"""Every exception that ferrule raises, and the mapping from the native core's error codes."""

import contextlib as _contextlib
import typing as _typing


class Error(Exception):
    """The base of all ferrule errors."""


class BindError(Error, ValueError):
    """A bad slot, offset, scalar, dtype, shape or owner."""


class DispatchError(Error, ValueError):
    """A bad grid, pipeline or range."""


class ProgramError(Error, ValueError):
    """A bad kernel or IR."""


class CompileError(Error):
    """The backend's compiler refused a kernel. The device stays usable."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed. The device stays usable."""


class KernelError(Error):
    """A checked kernel indexed out of bounds. The device stays usable."""


class StateError(Error):
    """The object is closed, or belongs to the process that this one was forked from."""


class UnavailableError(Error):
    """The backend or feature is missing on this machine."""


class DeviceLostError(Error):
    """The device faulted. Every later call on it raises."""


@_contextlib.contextmanager
def _os_errors(doing: str, fix: str = "") -> _typing.Iterator[None]:
    """Turns the system's refusal of a file or a process into an error that says what failed."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # not the system's: a signal handler's TimeoutError, for one
            raise
        raise UnavailableError(f"could not {doing}: {error}{fix and f'; {fix}'}") from error


# In the order of `Errc` in csrc/core/base/error.h.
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
