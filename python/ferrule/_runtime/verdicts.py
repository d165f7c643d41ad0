"""Runs each trial once, remembers its verdict, and warns of a failure.

A trial tries on the GPU what only hardware can settle. Its verdict is why it failed, or "" if it
passed. A Mac has one GPU, so all `Device` objects share the verdicts. The compile cache keeps them
for later processes, until the GPU, the build of macOS or the installed ferrule changes.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

from blake3 import blake3

from ferrule import _core
from ferrule.errors import DeviceLostError


class Trial(NamedTuple):
    """What is tried. Equal trials share a verdict."""

    subject: str  # for people, such as "the lowering of tiles 'simdgroup'"
    target: str  # the path's language, as in `DeviceInfo.target`
    variant: bytes = b""  # tells apart the kernels of one subject


class Inconclusive(Exception):
    """A trial failed in a way that may not happen again, so no later process is told."""


known: dict[Trial, str] = {}
reads_cache = True  # the selftest runs every trial afresh
_locks: dict[Trial, threading.Lock] = {}


def verdict_of(trial: Trial, run: Callable[[], str], consequence: str) -> str:
    """The verdict, which `run` gives if it is not known yet. `consequence` ends the warning.

    `run` must use a device of its own. The user's may be profiled, or have work held behind an
    event, and a fault in a trial must not cost the user their device.
    """
    with _locks.setdefault(trial, threading.Lock()):
        if trial in known:
            return known[trial]
        verdict = _stored_or_run(trial, run)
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


def _stored_or_run(trial: Trial, run: Callable[[], str]) -> str:
    from ferrule._compile import cache  # here, to keep `import ferrule` quick
    from ferrule._compile.sources import generator_digest

    native = os.stat(_core.__file__)
    system = _core.metal_system()[0], generator_digest("metal"), native.st_size, native.st_mtime_ns
    key = blake3(ascii((*trial, *system)).encode()).digest()
    if reads_cache and (stored := cache.load(key, "verdict")) is not None:
        return stored.decode()
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    try:
        # A trial waits for its device, and so runs on another thread: this thread may be in a
        # completion callback, where waiting is refused.
        with ThreadPoolExecutor(1) as executor:
            verdict = executor.submit(run).result()
    except (Inconclusive, DeviceLostError) as error:  # another program may have hung the GPU
        return str(error)
    cache.store(key, verdict.encode(), "verdict")
    return verdict
