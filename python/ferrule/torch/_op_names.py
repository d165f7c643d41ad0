"""Names the custom op of a kernel.

torch.compile keeps compiled graphs on disk, and knows an op there only by its name. Such a graph
has the shapes that `outputs` gave and the calls that `backward` made. So the name has a digest of
those functions, and is the same in each run of an unchanged program. The kernel's code is left out,
since no graph depends on it. If a function uses an object whose contents cannot be told, the name
is new in each process, which costs only a miss in that cache.
"""

from __future__ import annotations

import functools
import hashlib
import re
import sys
import types
import uuid
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import torch

_PLAIN = (
    *(int, float, str, bytes, types.NoneType, types.EllipsisType),
    *(torch.dtype, torch.device, torch.library.CustomOpDef),
)
_LIBRARIES = {"torch", "ferrule", "numpy", *sys.stdlib_module_names}
_THIS_PROCESS = uuid.uuid4().hex
_SUSPICIOUS_COUNT = 100

_counts: Counter[str] = Counter()  # of the ops with each stem


def new_name(kernel_name: str, *traced: object) -> str:
    """Returns a name that no other op of this process has. Calls must not overlap.

    `traced` has all that a compiled graph may depend on.
    """
    digest = hashlib.sha256("\0".join(_facts(traced, set())).encode()).hexdigest()[:8]
    stem = f"{re.sub(r'[^A-Za-z0-9]+', '_', kernel_name).strip('_')}_{digest}"
    stem = stem if stem[0].isalpha() else f"kernel{stem}"
    _counts[stem] += 1
    if _counts[stem] == _SUSPICIOUS_COUNT:
        warnings.warn(
            f"ferrule.torch.op has made {_SUSPICIOUS_COUNT} ops of {kernel_name}, and an op is "
            "never freed; make it once, outside the function that calls it",
            stacklevel=4,
        )
    return stem if _counts[stem] == 1 else f"{stem}_{_counts[stem]}"


def _facts(value: object, seen: set[int]) -> Iterator[str]:
    """Describes `value` in words that vary from run to run only if it may have changed."""
    if isinstance(value, _PLAIN):
        yield ascii(value)
    elif _is_from_a_library(value):
        yield str(getattr(value, "__qualname__", getattr(value, "__name__", "")))
    elif id(value) not in seen:
        seen.add(id(value))
        parts = _parts(value)
        yield _THIS_PROCESS if parts is None else type(value).__name__
        for part in parts or ():
            yield from _facts(part, seen)


def _is_from_a_library(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _LIBRARIES
    is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    return is_named and str(value.__module__).partition(".")[0] in _LIBRARIES


def _parts(value: object) -> list[object] | None:
    """All that `value` consists of, or None if that cannot be told."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if not isinstance(value, types.FunctionType):
        return None
    parts: list[object] = [value.__code__, value.__defaults__, value.__kwdefaults__]
    parts += map(value.__globals__.get, _names_in(value.__code__))
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            parts.append(cell.cell_contents)
    return parts


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
