"""Compares a tuned Metal kernel with the portable one, once, before it runs a user's work.

Whether a kernel compiles, for which types, and whether it then computes the right result, can
depend on the chip and the macOS version. The only way to know is to run it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ferrule._dtypes import BLOCK, QuantDType, f32
from ferrule._lang.native_kernel import NativeKernel
from ferrule._runtime import verdicts
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.device import Device
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._weights import Weights

_Tuned: TypeAlias = Callable[[MatmulProblem], GroupDispatch | None]


def after_trial(
    portable: Callable[[MatmulProblem], GroupDispatch], rows: int, columns: int, depth: int
) -> Callable[[_Tuned], _Tuned]:
    """Decorates a tuned kernel's planner, so that it declines any kernel that fails its trial.

    The trial is a random problem of this size, on which the kernel must agree with `portable`.
    """

    def guard(tuned: _Tuned) -> _Tuned:
        def trial(problem: MatmulProblem) -> str:
            with problem.out.device._reopen() as dev:
                small = _ProblemMaker(dev, rows, columns, depth).like(problem)
                return _compare(dev, tuned, portable, small)

        @functools.wraps(tuned)
        def plan(problem: MatmulProblem) -> GroupDispatch | None:
            dispatch = tuned(problem)
            if dispatch is None:
                return None
            dev, kernel = problem.out.device, dispatch.kernel
            assert isinstance(kernel, NativeKernel)
            variant = dev._compiled.compiler.describe(kernel).key
            tried = verdicts.Trial(f"the tuned kernel {kernel.__name__!r}", dev._target, variant)
            run = functools.partial(trial, problem)
            failed = verdicts.verdict_of_kernel(
                tried, run, "the slower, portable kernel takes its place"
            )
            return None if failed else dispatch

        return plan

    return guard


def _compare(
    dev: Device,
    tuned: _Tuned,
    portable: Callable[[MatmulProblem], GroupDispatch],
    problem: MatmulProblem,
) -> str:
    """Runs both kernels, and returns the verdict."""
    results = []
    for dispatch in tuned(problem), portable(problem):
        assert dispatch is not None
        kernel, args, groups, shared, _ = dispatch
        with dev.command_buffer() as cb:
            cb.fill(problem.out, float("nan"))
            cb.dispatch_groups(kernel, args, groups, threadgroup_memory=shared)
        results.append(problem.out.numpy().astype(np.float32))
    got, expected = results
    # The kernels sum in different orders, so a 16-bit result may differ in its last bit.
    allowed = (1e-4 if problem.out.dtype is f32 else 1e-2) * np.abs(expected).max()
    error = np.abs(got - expected).max()
    return "" if error <= allowed else f"it is {error:.3g} away from the portable kernel"


class _ProblemMaker:
    """Makes a small random problem for which a planner picks the same kernel as for a user's."""

    def __init__(self, dev: Device, rows: int, columns: int, depth: int) -> None:
        self._dev, self._random = dev, np.random.default_rng(0)
        self._rows, self._columns, self._depth = rows, columns, depth

    def like(self, p: MatmulProblem) -> MatmulProblem:
        rows, columns, depth = self._rows, self._columns, self._depth
        out = self._tensor(p.out, rows, columns)
        if p.w.is_quantized:
            depth = ceil_div(depth, BLOCK) * BLOCK
        return MatmulProblem(
            self._tensor(p.x, rows, depth),
            self._weights(p.w, depth),
            out,
            None if p.residual is None else self._tensor(p.residual, rows, columns),
            None if p.norm is None else self._tensor(p.norm, depth),
            1e-5,
            None if p.up is None else self._weights(p.up, depth),
            p.activation,
            None if p.bias is None else self._tensor(p.bias, columns),
            p.precision,
            None if p.rows is None else rows,
        )

    def _tensor(self, like: Tensor, *shape: int, spread: float = 1.0) -> Tensor:
        return self._dev.tensor(self._random.normal(0, spread, shape), like.dtype)

    def _weights(self, like: Weights, depth: int) -> Weights:
        shape, spread = (self._columns, depth), depth**-0.5
        if not like.is_quantized:
            dense = self._tensor(like.data, *shape, spread=spread)
            return Weights(like.format, shape, dense, dense)
        q = self._dev.quantize(self._random.normal(0, spread, shape), QuantDType(like.format))
        return Weights(like.format, shape, q.data, q.scales)
