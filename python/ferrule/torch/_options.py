"""The `options` of `torch.compile`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ferrule.errors import BindError, UnavailableError


class Options(NamedTuple):
    device: str | None = None
    precision: str | None = None
    fallback: bool = True

    def report(self, causes: Iterable[str]) -> None:
        """Warns that PyTorch does some work, or raises if the user has forbidden that."""
        listed = "; ".join(dict.fromkeys(causes))
        if not self.fallback:
            raise UnavailableError(
                f'ferrule cannot compile {listed}. With "fallback": True, PyTorch runs that part'
            )
        warnings.warn(f"ferrule cannot compile {listed}. PyTorch runs that part", stacklevel=2)


def checked_options(given: Mapping[str, Any]) -> Options:
    for name in given:
        if name not in Options._fields:
            raise BindError(f"ferrule has no option {name!r}; it has {list(Options._fields)}")
    options = Options(**given)
    if options.precision not in (None, "exact", "fast"):
        raise BindError(f'precision is {options.precision!r}; it must be "exact", "fast" or None')
    if not isinstance(options.device, str | None):
        raise TypeError(f'device is {options.device!r}; it must be None or a name, such as "metal"')
    if not isinstance(options.fallback, bool):
        raise TypeError(f"fallback is {options.fallback!r}; it must be True or False")
    return options
