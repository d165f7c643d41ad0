"""A request: its options, checked in the caller's thread, and what the engine makes of it."""

import math
import numbers
import threading
from collections.abc import Mapping, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.llm._pages import Tokens
from ferrule.llm._rows import Sampling
from ferrule.llm._text_stream import TextStream

_LARGEST = 1e30  # leaves an f32 room for a product with a logit


class Options(NamedTuple):
    """`Model.generate` describes these."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_end: bool = False
    raw: bool = False


_RANGES = {
    "max_tokens": (numbers.Integral, 1, math.inf),
    "temperature": (numbers.Real, 0, _LARGEST),
    "top_k": (numbers.Integral, 0, math.inf),
    "top_p": (numbers.Real, 0, 1),
    "min_p": (numbers.Real, 0, 1),
    "repetition_penalty": (numbers.Real, 1 / _LARGEST, _LARGEST),
    "seed": (numbers.Integral, 0, 2**64 - 1),
}


def check_options(given: Mapping[str, Any]) -> Options:
    """None stands for an option's default."""
    checked: dict[str, Any] = {}
    for name, value in given.items():
        if name not in Options._fields:
            raise TypeError(f"{name!r} is not an option; use {', '.join(Options._fields)}")
        if value is None:
            continue
        if name in _RANGES:
            checked[name] = check_number(name, value, *_RANGES[name])
        elif name == "stop":
            checked[name] = _check_stop(value)
        elif isinstance(value, bool | np.bool_):
            checked[name] = bool(value)
        else:
            raise TypeError(f"{name} is {value!r}; it must be True or False")
    return Options(**checked)


def check_number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    is_whole = kind is numbers.Integral
    is_of_kind = isinstance(value, kind) and not isinstance(value, bool)
    if is_of_kind and least <= value <= most:
        return int(value) if is_whole else float(value)
    span = f"of at least {least}" if most == math.inf else f"from {least:g} to {most}"
    raise (ValueError if is_of_kind else TypeError)(
        f"{name} is {value!r}; it must be a {'whole ' * is_whole}number {span}"
    )


def _check_stop(stop: Any) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(s, str) for s in strings):
        raise TypeError(f"stop is {stop!r}; it must be a string or a list of strings")
    if not all(strings):
        raise ValueError("stop has an empty string, which would end every answer; leave it out")
    return tuple(strings)


class Request:
    """The caller makes one and may set `cancelled`. All else is the engine's until `done`."""

    def __init__(
        self, prompt: Tokens, max_tokens: int, sampling: Sampling, heeds_end: bool
    ) -> None:
        self.prompt, self.max_tokens = prompt, max_tokens
        self.sampling, self.heeds_end = sampling, heeds_end
        self.stop_watcher: TextStream | None = None
        self.news: SimpleQueue[int | None] | None = None  # a stream's tokens of text, then None
        self.logits: NDArray[np.float32] | None = None  # to be filled, in place of any tokens
        self.cancelled = False

        self.slot: int | None = None  # while the request runs
        self.pages: list[int] = []
        self.known = prompt  # the tokens to prefill
        self.fed = 0  # the positions that are cached, or queued to be
        self.length = 0  # the positions that this run may feed

        self.ids: list[int] = []
        self.cached_tokens = 0
        self.has_end_token = False
        self.started = self.first_token = self.ended = 0.0  # times
        self.outcome: str | BaseException = ""  # a finish reason or an error
        self.done = threading.Event()

    def tokens(self) -> Tokens:
        return np.concatenate([self.prompt, np.array(self.ids, np.int32)])
