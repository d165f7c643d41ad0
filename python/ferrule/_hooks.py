"""The Python functions that csrc/bindings calls by name, through `call_hook`, and the exit handler.

None of them runs in a dispatch, a bind or a replay that succeeds with plain arguments: tensors,
`Param`s, bytes, and Python's own numbers.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import numpy as np

from ferrule import _core
from ferrule._compile import processes
from ferrule._runtime.explain import Command, Explanation
from ferrule.errors import _BY_CODE, OutOfMemoryError

_EXIT_GRACE_SECONDS = 2.0
# Values of these types are taken to refer to none of the user's objects.
_LEAF_TYPES = str, bytes, int, float, os.PathLike, type(None)


def make_exception(code: int, message: bytes) -> Exception:
    """Called by `to_exception` in interpreter.cpp, whenever a C++ `Error` reaches Python."""
    return _BY_CODE[code](message.decode(errors="replace"))


def describe_exception(error: BaseException) -> bytes:
    """Called by `Event.fail`, for the message of the C++ `Error` that stands for `error`."""
    return ascii(error).encode()


def weak_exception(event: _core.Event, error: BaseException) -> Callable[[], BaseException | None]:
    """Called by `Event.fail`, for a getter of `error` that the C++ `Error` can safely hold.

    The garbage collector cannot see a reference that the core holds. An exception's traceback and
    attributes may refer to the event, so a strong reference from the core could close a cycle that
    is never freed. So the event's `__dict__` owns `error`, and the getter has only a weak reference
    and a copy to fall back on.
    """
    # Each `raise` extends an exception's traceback, which would keep every waiter's frame alive.
    # So the traceback is reset each time that the exception is handed out.
    get_original = functools.partial(error.with_traceback, error.__traceback__)
    get_original = vars(event).setdefault("_failure", get_original)  # only the first failure counts
    return functools.partial(_original_or_copy, weakref.ref(get_original), _detached_copy(error))


def _original_or_copy(
    reference: weakref.ref[Callable[[], BaseException]], fallback: BaseException | None
) -> BaseException | None:
    """The getter from `weak_exception`, which `to_exception` calls for each waiter that fails.

    If it returns None, the waiter gets a `StateError` with the text from `describe_exception`.
    """
    get_original = reference()
    if get_original is not None:
        return get_original()
    # Raising `fallback` itself would attach a traceback to an object that the core holds.
    return None if fallback is None else _detached_copy(fallback)


def _detached_copy(error: BaseException) -> BaseException | None:
    """A copy with no traceback, or None if `error` holds arbitrary objects or cannot be copied."""
    fields = {name: value for name, value in vars(error).items() if name != "__notes__"}
    if not all(isinstance(value, _LEAF_TYPES) for value in (*error.args, *fields.values())):
        return None
    try:
        detached = copy.copy(error)
    except Exception:  # copying calls type(error)(*error.args), which not every class accepts
        return None
    detached.args = error.args
    return detached


def timeout_error(seconds: float, obstacle: str) -> TimeoutError:
    """Called when `Submitted.wait` or `Device.synchronize` times out.

    `obstacle` names the event or `Deferred` that holds the queue, and is empty if none does.
    """
    reason = f"; the queue is waiting for {obstacle}" if obstacle else ""
    return TimeoutError(f"the work had not ended after {seconds} seconds{reason}")


def plain_number(value: Any) -> int | float | None:
    """Converts a NumPy scalar or the like to Python's own number, and anything else to None.

    Called by `to_number` and `to_integer` in arguments.cpp, for a value of any other type than the
    int or float that they read natively.
    """
    if isinstance(value, np.generic | np.ndarray):
        if value.ndim or not np.can_cast(value.dtype, np.longdouble):
            return None
        value = value.item()
        return value if isinstance(value, int) else float(value)
    if isinstance(value, float):
        return float(value)
    return operator.index(value) if hasattr(value, "__index__") else None


def plain_arguments(args: object) -> tuple[object, ...]:
    """Converts a dispatch's arguments to a tuple of the types that C++ reads natively.

    Called by `Arguments` in arguments.cpp, when `args` is no list or tuple, or one of its items
    needs converting.
    """
    if not isinstance(args, Sequence) or isinstance(args, str | bytes | bytearray | memoryview):
        raise TypeError(f"args must be a list or tuple, not {type(args).__name__}")
    return tuple(_plain_argument(slot, value) for slot, value in enumerate(args))


def _plain_argument(slot: int, value: object) -> object:
    """Converts one item for `plain_arguments`, or raises `TypeError`."""
    if isinstance(value, _core.View | _core.Param | _core.Qualified):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return memoryview(value).tobytes()
    is_array = hasattr(value, "__dlpack__") and getattr(value, "ndim", 1) > 0
    if not is_array and (number := plain_number(value)) is not None:
        return number
    fix = "; use dev.tensor() to copy it, or dev.from_dlpack() to share it" if is_array else ""
    raise TypeError(
        f"the argument for slot {slot} must be a Tensor, Buffer, number, bytes or Param, "
        f"not {type(value).__name__}{fix}"
    )


def rebind_pairs(old: Any, new: object) -> list[tuple[object, ...]]:
    """Called by every `Tape.rebind`, to turn either form of its arguments into (old, new) pairs."""
    if new is not None:
        return [(old, new)]
    if isinstance(old, Iterable) and not isinstance(old, _core.View):
        moves = list(old)
        if all(isinstance(move, tuple | list) and len(move) == 2 for move in moves):
            return [tuple(move) for move in moves]
    raise TypeError("rebind takes (old, new), or a list of such pairs")


def explain(batches: list[list[tuple[Any, ...]]]) -> Explanation:
    """Called by `CommandBuffer.explain` and `Tape.explain`, with a tuple for each command."""
    return Explanation([[Command(*command) for command in batch] for batch in batches])


def write_printout(fields: tuple[Any, ...]) -> None:
    """Called by `write_printout` in printing.cpp, with what one submission's kernels printed."""
    from ferrule._runtime import printing  # few programs need it

    printing.write(printing.Printout(*fields).text())


def await_work(work: _core.Submitted) -> Generator[Any, None, None]:
    """Called by `Submitted.__await__`, for the generator that `await work` runs."""
    import asyncio  # slow to import, and a caller that awaits has imported it already

    if not work.done:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
                loop.call_soon_threadsafe(ended.set)

        ticket = work._watch(wake)
        try:
            yield from ended.wait().__await__()
        finally:
            work._unwatch(ticket)
    work.wait()  # the work has ended, so this only raises its error


def start_thread(name: str, run_tasks: Callable[[], None]) -> None:
    """Called by `ensure_started` in interpreter.cpp, when a task thread is first needed."""
    try:
        threading.Thread(target=run_tasks, name=name, daemon=True).start()
    except RuntimeError as error:
        raise OutOfMemoryError(
            f"could not start thread {name}: {error}; raise the process's limits"
        ) from error


@atexit.register
def _shut_down() -> None:
    """Called by Python at exit. Closes every device, and prints the errors that nobody has seen."""
    for error in _core.shut_down(_EXIT_GRACE_SECONDS):
        print(
            f"ferrule: work failed and nothing waited for it: {type(error).__name__}: {error}",
            file=sys.stderr,
        )
    processes.kill_all()  # last, since a callback that ran above may have needed the C compiler
