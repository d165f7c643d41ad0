"""What the native module calls, by name, off its quick paths."""

from __future__ import annotations

import atexit
import contextlib
import copy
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
_PLAIN = str, bytes, int, float, os.PathLike, type(None)


def exception(code: int, message: bytes) -> Exception:
    return _BY_CODE[code](message.decode(errors="replace"))


def describe(error: BaseException) -> bytes:
    return ascii(error).encode()


def entrust(event: _core.Event, error: BaseException) -> Callable[[], BaseException | None]:
    """Gives `error` for as long as `event` lives, and copies of it after that.

    The core may hold no traceback and none of the user's objects. They can lead back to the event,
    in a cycle that the collector could not see.
    """
    traceback = error.__traceback__  # each raise adds to it, and would keep that caller's locals
    kept = vars(event).setdefault("_failure", lambda: error.with_traceback(traceback))
    held, spare = weakref.ref(kept), _bare_copy(error)
    return lambda: original() if (original := held()) else spare and _bare_copy(spare)


def _bare_copy(error: BaseException) -> BaseException | None:
    fields = {name: value for name, value in vars(error).items() if name != "__notes__"}
    if not all(isinstance(value, _PLAIN) for value in (*error.args, *fields.values())):
        return None
    try:
        bare = copy.copy(error)
    except Exception:  # its constructor does not take its own args
        return None
    bare.args = error.args
    return bare


def timeout(seconds: float, obstacle: str) -> TimeoutError:
    reason = f"; the queue is waiting for {obstacle}" if obstacle else ""
    return TimeoutError(f"the work had not ended after {seconds} seconds{reason}")


def plain_number(value: Any) -> int | float | None:
    if isinstance(value, np.generic | np.ndarray):
        if value.ndim or not np.can_cast(value.dtype, np.longdouble):
            return None
        value = value.item()
        return value if isinstance(value, int) else float(value)
    if isinstance(value, float):
        return float(value)
    return operator.index(value) if hasattr(value, "__index__") else None


def plain_arguments(args: object) -> tuple[object, ...]:
    if not isinstance(args, Sequence) or isinstance(args, str | bytes | bytearray | memoryview):
        raise TypeError(f"args must be a list or tuple, not {type(args).__name__}")
    return tuple(_plain_argument(slot, value) for slot, value in enumerate(args))


def _plain_argument(slot: int, value: object) -> object:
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


def pairs(old: Any, new: object) -> list[tuple[object, ...]]:
    if new is not None:
        return [(old, new)]
    if isinstance(old, Iterable) and not isinstance(old, _core.View):
        moves = list(old)
        if all(isinstance(move, tuple | list) and len(move) == 2 for move in moves):
            return [tuple(move) for move in moves]
    raise TypeError("rebind takes (old, new), or a list of such pairs")


def explain(batches: list[list[tuple[Any, ...]]]) -> Explanation:
    return Explanation([[Command(*command) for command in batch] for batch in batches])


def awaiting(work: _core.Submitted) -> Generator[Any, None, None]:
    import asyncio  # slow to import, and whoever awaits has it already

    if not work.done:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
                loop.call_soon_threadsafe(ended.set)

        ticket = work._notify(wake)
        try:
            yield from ended.wait().__await__()
        finally:
            work._cancel_notice(ticket)
    work.wait()


def start_thread(name: str, serve: Callable[[], None]) -> None:
    try:
        threading.Thread(target=serve, name=name, daemon=True).start()
    except RuntimeError as error:
        raise OutOfMemoryError(
            f"could not start thread {name}: {error}; raise the process's limits"
        ) from error


@atexit.register
def _shut_down() -> None:
    for error in _core.shut_down(_EXIT_GRACE_SECONDS):
        print(
            f"ferrule: work failed and nothing waited for it: {type(error).__name__}: {error}",
            file=sys.stderr,
        )
    processes.kill_all()  # only now, since a callback may have needed a kernel compiled
