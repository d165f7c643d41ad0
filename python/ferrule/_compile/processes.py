"""The compiler processes that are running now, so that none outlives this process."""

import os
import signal
from contextlib import suppress

running: set[int] = set()  # the id of each compiler's process group
os.register_at_fork(after_in_child=running.clear)


def kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # the compiler has just ended
        os.killpg(group, signal.SIGKILL)


def kill_all() -> None:
    """For the exit handler: a daemon thread may still be compiling then."""
    for group in list(running):
        kill(group)
