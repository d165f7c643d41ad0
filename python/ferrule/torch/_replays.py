"""Runs recorded work on torch tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import ferrule as fr


class Result(NamedTuple):
    """A tensor that each call allocates. Its strides are in elements, and leave no gaps."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class Recipe(NamedTuple):
    """The work for one signature."""

    results: Sequence[Result]
    writes: frozenset[int]
    arena_bytes: int
    record: Callable[
        [fr.CommandBuffer, Sequence[fr.Tensor | None], Sequence[fr.Tensor], fr.Tensor], None
    ]


class BadIndexError(fr.KernelError, IndexError, RuntimeError):
    """A kernel's check failed."""


def _span(t: torch.Tensor) -> int:
    return t.numel() and 1 + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True))


class Replays:
    """Runs the work that `plan` gives for each signature of the arguments."""

    def __init__(
        self,
        device: fr.Device,
        where: torch.device,
        plan: Callable[[Sequence[object], bool], Recipe],
    ) -> None:
        self._device, self._where, self._plan = device, where, plan
        self._recipes: dict[Any, Recipe] = {}

    def _flat(self, t: torch.Tensor) -> fr.Tensor:
        return self._device.from_dlpack(t.detach().as_strided((_span(t),), (1,)))

    def _recipe(self, args: Sequence[Any], aliased: bool) -> Recipe:
        key = (aliased,) + tuple(
            (a.dtype, a.shape, a.stride(), a.data_ptr() % 16)
            if isinstance(a, torch.Tensor)
            else (type(a), repr(a))
            for a in args
        )
        if key not in self._recipes:
            self._recipes[key] = self._plan(args, aliased)
        return self._recipes[key]

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        """Runs the work, and returns its results."""
        flat = [self._flat(a) if isinstance(a, torch.Tensor) else None for a in args]
        recipe = self._recipe(args, False)
        if any(
            n != w and a is not None and a.overlaps(flat[w])  # type: ignore[arg-type]
            for w in recipe.writes
            for n, a in enumerate(flat)
        ):
            recipe = self._recipe(args, True)
        results = [
            torch.empty_strided(r.shape, r.strides, dtype=r.dtype, device=self._where)
            for r in recipe.results
        ]
        cb = self._device.command_buffer()
        arena = self._device.empty(recipe.arena_bytes, fr.u8)
        recipe.record(cb, flat, [self._flat(r) for r in results], arena)
        with (
            self._device.ordered_with(torch.cuda.current_stream(self._where))
            if self._where.type == "cuda"
            else contextlib.nullcontext()
        ):
            try:
                cb.commit().wait()
            except fr.KernelError as error:
                raise BadIndexError(str(error)) from None
        return results
