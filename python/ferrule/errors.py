"""Every exception that ferrule raises, and the mapping from the native core's error codes."""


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


# In the order of `Errc` in csrc/core/error.h.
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
