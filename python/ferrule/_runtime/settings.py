"""Checks the arguments of `Device`, and reads their defaults from the environment."""

import os
import re

from ferrule._compile.traits import TRAITS
from ferrule.errors import DispatchError, UnavailableError


def parse_backend(backend: str) -> tuple[str, int]:
    """Splits "cuda:1" into the backend and the device's index, which is 0 by default."""
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a str such as 'cpu', not {type(backend).__name__}")
    match = re.fullmatch(rf"({'|'.join(TRAITS)})(?::([0-9]{{1,6}}))?", backend)
    if not match:
        raise UnavailableError(
            f"there is no backend {backend!r}; use 'metal', 'cuda', 'cuda:N' or 'cpu', "
            "as the argument or in FERRULE_DEVICE"
        )
    return match[1], int(match[2] or 0)


def barrier_mode(given: str | None) -> str:
    default = os.environ.get("FERRULE_BARRIERS") or "auto"
    if given is None and default not in ("auto", "always"):
        raise DispatchError(f"FERRULE_BARRIERS is {default!r}; it must be 'auto' or 'always'")
    return default if given is None else given


def debug_mode(given: bool | None, backend: str) -> bool:
    can_debug = TRAITS[backend].can_debug
    if given and not can_debug:
        raise UnavailableError(
            f"debug=True needs the CPU, and this device is {backend}; "
            "run the same program on fr.Device('cpu', debug=True)"
        )
    default = os.environ.get("FERRULE_DEBUG") or "0"
    if given is None and default not in ("0", "1"):
        raise DispatchError(f"FERRULE_DEBUG is {default!r}; it must be 0 or 1")
    return can_debug and default == "1" if given is None else bool(given)


def shuffle_seed() -> int:
    seed = os.environ.get("FERRULE_SHUFFLE") or "0"
    if not re.fullmatch("[0-9]{1,18}", seed):
        raise DispatchError(f"FERRULE_SHUFFLE is {seed!r}; it must be a seed of up to 18 digits")
    return int(seed)
