"""Tries a tuned kernel against the portable one, once, before it is trusted with a user's work.

Whether TensorOps compile, for which types, and whether they then compute the right thing, depends
on the chip and the macOS version. Only running them tells.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ferrule._dtypes import BLOCK, QuantDType, f32, i8
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.device import Device
from ferrule.errors import CompileError, DeviceLostError, DispatchError
from ferrule.ops._call import Launch, ceil_div
from ferrule.ops._product import IntProduct, Product
from ferrule.ops._weights import Weights

_Problem = TypeVar("_Problem", Product, IntProduct)
_Tuned = Callable[[_Problem], Launch | None]

# What went wrong with each kernel tried so far, or "". A Mac has one GPU, so devices share this.
verdicts: dict[object, str] = {}


def after_trial(
    portable: Callable[[_Problem], Launch], rows: int, columns: int, depth: int
) -> Callable[[_Tuned[_Problem]], _Tuned[_Problem]]:
    """Makes a chooser decline any kernel that fails on a product of this size."""

    def guard(tuned: _Tuned[_Problem]) -> _Tuned[_Problem]:
        def trial(problem: _Problem) -> str:
            # The user's device may be held behind an event, and must not be lost to a fault.
            with Device(problem.out.device.backend) as dev:
                return _compare(
                    dev, tuned, portable, _Sampler(dev, rows, columns, depth).like(problem)
                )

        @functools.wraps(tuned)
        def choose(problem: _Problem) -> Launch | None:
            launch = tuned(problem)
            if launch is None:
                return None
            if launch.kernel not in verdicts:
                # This thread may be running a completion callback, where waiting is refused.
                with ThreadPoolExecutor(1) as aside:
                    try:
                        verdicts[launch.kernel] = aside.submit(trial, problem).result()
                    except (CompileError, DispatchError, DeviceLostError) as error:
                        verdicts[launch.kernel] = str(error)
            return None if verdicts[launch.kernel] else launch

        return choose

    return guard


def _compare(
    dev: Device, tuned: _Tuned[_Problem], portable: Callable[[_Problem], Launch], problem: _Problem
) -> str:
    results = []
    for launch in tuned(problem), portable(problem):
        assert launch is not None
        with dev.command_buffer() as cb:
            cb.fill(problem.out, float("nan"))
            launch.record(cb)
        results.append(problem.out.numpy().astype(np.float32))
    got, expected = results
    # Sums in another order may round to the next 16-bit float.
    allowed = (1e-4 if problem.out.dtype is f32 else 1e-2) * np.abs(expected).max()
    error = np.abs(got - expected).max()
    return "" if error <= allowed else f"it is {error:.3g} away from the portable kernel"


class _Sampler:
    """Makes a small random problem that takes the same kernel as a user's."""

    def __init__(self, dev: Device, rows: int, columns: int, depth: int) -> None:
        self._dev, self._random = dev, np.random.default_rng(0)
        self._rows, self._columns, self._depth = rows, columns, depth

    def like(self, p: _Problem) -> _Problem:
        rows, columns, depth = self._rows, self._columns, self._depth
        out = self._tensor(p.out, rows, columns)
        if isinstance(p, IntProduct):
            a, b = self._tensor(p.a, rows, depth), self._tensor(p.b, columns, depth)
            a_scale = self._tensor(p.a_scale, rows if p.a_scale.size > 1 else 1, spread=0.1)
            b_scale = self._tensor(p.b_scale, columns if p.b_scale.size > 1 else 1, spread=0.1)
            return IntProduct(a, b, a_scale, b_scale, out)
        if p.w.scales is not p.w.data:
            depth = ceil_div(depth, BLOCK) * BLOCK
        return Product(
            self._tensor(p.x, rows, depth),
            self._weights(p.w, depth),
            out,
            None if p.residual is None else self._tensor(p.residual, rows, columns),
            None if p.norm is None else self._tensor(p.norm, depth),
            1e-5,
            None if p.up is None else self._weights(p.up, depth),
            p.activation,
        )

    def _tensor(self, like: Tensor, *shape: int, spread: float = 1.0) -> Tensor:
        if like.dtype is i8:
            return self._dev.tensor(self._random.integers(-128, 128, shape), i8)
        return self._dev.tensor(self._random.normal(0, spread, shape), like.dtype)

    def _weights(self, like: Weights, depth: int) -> Weights:
        shape, spread = (self._columns, depth), depth**-0.5
        if like.scales is like.data:
            dense = self._tensor(like.data, *shape, spread=spread)
            return Weights(like.format, shape, dense, dense)
        q = self._dev.quantize(self._random.normal(0, spread, shape), QuantDType(like.format))
        return Weights(like.format, shape, q.data, q.scales)
