"""Runs each trial once, remembers its verdict, and warns of a failure.

A trial tries on the GPU what only hardware can settle. Its verdict is why it failed, or "" if it
passed. A Mac has one GPU, so all `Device` objects share the verdicts. The compile cache keeps them
for later processes, until the GPU, the build of macOS or the installed ferrule changes.

A trial that ends in an error may not do so again: another program may have hung the GPU, or a
sandbox hidden the compiler. So later processes believe an error only once it has come twice in a
row, and then only for a day.
"""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from blake3 import blake3

from ferrule import _core
from ferrule.errors import CompileError, DeviceLostError, DispatchError, Error, KernelError

Errors: TypeAlias = tuple[type[Error], ...]

_ERROR_SECONDS = 24 * 60 * 60


class Trial(NamedTuple):
    """What is tried. Equal trials share a verdict."""

    subject: str  # for people, such as "the lowering of tiles 'simdgroup'"
    target: str  # tells apart the paths on which the subject is tried
    variant: bytes = b""  # tells apart the kernels of one subject


known: dict[Trial, str] = {}
reads_cache = True  # the selftest runs every trial afresh
_locks: dict[Trial, threading.Lock] = {}


def verdict_of(trial: Trial, run: Callable[[], str], errors: Errors, consequence: str) -> str:
    """The verdict, which `run` gives if it is not known yet. `consequence` ends the warning.

    If `run` raises one of `errors`, that is the verdict. `run` must open a device of its own: the
    user's device may be profiled or have work held behind an event, and a GPU fault would lose it.
    """
    with _locks.setdefault(trial, threading.Lock()):
        if trial in known:
            return known[trial]
        verdict = _stored_or_run(trial, run, errors)
        has_warned = any(why and other[:2] == trial[:2] for other, why in list(known.items()))
        known[trial] = verdict
    if verdict and not has_warned:
        warnings.warn(
            f"{trial.subject} failed its trial on this GPU, so {consequence} ({verdict[:300]}); "
            "`ferrule selftest` tries it again, and prints a report to send us",
            RuntimeWarning,
            stacklevel=1,
        )
    return verdict


def verdict_of_kernel(trial: Trial, run: Callable[[], str], consequence: str) -> str:
    """The same, where `run` waits for a `Device`, which a completion callback's thread may not."""
    errors = CompileError, DeviceLostError, DispatchError, KernelError
    return verdict_of(trial, lambda: _on_another_thread(run), errors, consequence)


def _on_another_thread(run: Callable[[], str]) -> str:
    from concurrent.futures import Future  # slow to import

    outcome: Future[str] = Future()

    def work() -> None:
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would refuse the work once the main thread has ended.
    threading.Thread(target=work).start()
    return outcome.result()


def _stored_or_run(trial: Trial, run: Callable[[], str], errors: Errors) -> str:
    import json  # these are here to keep `import ferrule` quick

    from ferrule._compile import cache
    from ferrule._compile.sources import generator_digest

    native = os.stat(_core.__file__)
    system = _core.metal_system()[0], generator_digest("metal"), native.st_size, native.st_mtime_ns
    key = blake3(ascii((*trial, *system)).encode()).digest()
    errors_in_a_row = 0
    if reads_cache and (stored := cache.load(key, "verdict")):
        verdict, errors_in_a_row, when = json.loads(stored)
        if not errors_in_a_row or (errors_in_a_row > 1 and time.time() < when + _ERROR_SECONDS):
            return str(verdict)
    try:
        verdict, errors_in_a_row = run(), 0
    except errors as error:
        verdict, errors_in_a_row = str(error), errors_in_a_row + 1
    cache.store(key, json.dumps([verdict, errors_in_a_row, time.time()]).encode(), "verdict")
    return str(verdict)
