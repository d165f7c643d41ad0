"""Chooses between Metal 4 and classic Metal. csrc/metal/system.h describes the two paths."""

import os

from ferrule import _core
from ferrule._runtime import verdicts
from ferrule.errors import (
    CompileError,
    DeviceLostError,
    DispatchError,
    OutOfMemoryError,
    UnavailableError,
)

NAMES = {"4": "Metal 4", "classic": "classic Metal"}


def choose() -> str:
    """The path that FERRULE_METAL names, or else the best that passes its trial."""
    _, paths = _core.metal_system()
    if wanted := os.environ.get("FERRULE_METAL"):
        if wanted not in NAMES:
            raise DispatchError(f"FERRULE_METAL is {wanted!r}; it must be 4 or classic, or unset")
        return wanted
    reasons = []
    for path in paths:
        consequence = "it is not used" if path == paths[-1] else "classic Metal takes its place"
        if not (why := _verdict(path, NAMES[path], consequence)):
            return path
        reasons.append(f"{NAMES[path]} failed its trial ({why})")
    raise UnavailableError(f"{', and '.join(reasons)}; use the cpu device")


def has_gpu() -> bool:
    """Whether this is a Mac that should be able to run some path."""
    try:
        _core.metal_system()
    except UnavailableError:
        return False
    return True


def try_icbs(path: str) -> None:
    """Lets Metal 4 build real indirect command buffers, if they pass their trial."""
    if path == "4":
        name = "Metal's indirect command buffer"
        consequence = "its commands are dispatched directly"
        _core._metal_trust_icbs(not _verdict("icbs", name, consequence))  # type: ignore[attr-defined]


def _verdict(subject: str, name: str, consequence: str) -> str:
    def run() -> str:
        return "" if _core._metal_trial(subject) else "a chain of kernels gave a wrong result"  # type: ignore[attr-defined]

    errors = CompileError, DeviceLostError, OutOfMemoryError, UnavailableError
    return verdicts.verdict_of(verdicts.Trial(name, subject), run, errors, consequence)
