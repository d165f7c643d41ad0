"""Names the custom op of a kernel.

torch.compile keeps compiled graphs on disk, and knows an op there only by its name. Such a graph
has the shapes that `outputs` gave and the calls that `backward` made. So the name has a digest of
those functions, and is the same in each run of an unchanged program. The kernel's code is left out,
since no graph depends on it.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
import types
from collections.abc import Iterator
from contextlib import suppress

import torch

_PLAIN = int | float | str | bytes | torch.dtype | torch.library.CustomOpDef | None

_taken: set[str] = set()


def new_name(kernel_name: str, *traced: object) -> str:
    """Returns a name that no other op of this process has. Calls must not overlap.

    `traced` has all that a compiled graph may depend on.
    """
    digest = hashlib.sha256("\0".join(_facts(traced, set())).encode()).hexdigest()[:8]
    stem = f"{re.sub(r'[^A-Za-z0-9]+', '_', kernel_name).strip('_')}_{digest}"
    stem = stem if stem[0].isalpha() else f"kernel{stem}"
    names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    name = next(name for name in names if name not in _taken)
    _taken.add(name)
    return name


def _facts(value: object, seen: set[object]) -> Iterator[str]:
    """Describes `value` in words that do not vary from run to run, as an address would."""
    parts: list[object] = []
    if isinstance(value, _PLAIN):
        yield ascii(value)
    elif isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, tuple(value.keywords.items())]
    elif isinstance(value, types.FunctionType) and value not in seen:
        seen.add(value)
        parts = [value.__code__, value.__defaults__]
        parts += (value.__globals__.get(name) for name in value.__code__.co_names)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                parts.append(cell.cell_contents)
    else:
        yield str(getattr(value, "__qualname__", type(value).__qualname__))
    for part in parts:
        yield from _facts(part, seen)
