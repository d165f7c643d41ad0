"""Picks a backend's hand-tuned kernel for a problem, or else the portable one."""

import importlib
import os
from collections.abc import Callable
from typing import TypeVar

from ferrule.ops._call import Launch

_Problem = TypeVar("_Problem")


def choose(backend: str, portable: Callable[[_Problem], Launch], problem: _Problem) -> Launch:
    """A backend's module may have a function named like `portable`, which gives None to decline."""
    if os.environ.get("FERRULE_TUNED") == "0":
        return portable(problem)
    tuned = getattr(importlib.import_module(f"ferrule.ops._{backend}"), portable.__name__, None)
    return (tuned and tuned(problem)) or portable(problem)
