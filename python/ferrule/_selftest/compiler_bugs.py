"""Checks of code that Apple's compiler is reported to get wrong, or may by MSL's own rules.

The Metal emitter works around each case, and only hardware can tell whether that is enough.
"""

import numpy as np

import ferrule as fr
from ferrule._selftest.check import Check, expect, normal


@fr.kernel
def _shift(x: fr.In[fr.i32], y: fr.InOut[fr.i32]) -> None:
    y[0] = x[0] + 1
    y[1] = x[0]


@fr.kernel
def _count_up(x: fr.In[fr.i32], y: fr.Out[fr.i32], turns: fr.i32) -> None:
    for _ in range(turns):
        y[0] = x[0] + 1


def aliased_arguments(dev: fr.Device) -> None:
    t = dev.tensor([5, 0], fr.i32)
    _shift[1](t, t)
    expect(t, [6, 6])
    _count_up[1](t, t, 10)
    expect(t, [16, 6])


@fr.kernel
def _accumulate(x: fr.In[fr.f16], totals: fr.InOut[fr.f16], count: fr.InOut[fr.i32]) -> None:
    for k in range(len(x)):
        totals[k % 2] += x[k]
        count[0] += k


def stores_in_a_loop(dev: fr.Device) -> None:
    totals, count = dev.zeros(2, fr.f16), dev.zeros(1, fr.i32)
    _accumulate[1](dev.arange(60, dtype=fr.f16), totals, count)
    expect(totals, [870, 900])
    expect(count, 1770)


@fr.kernel
def _first_turn(flags: fr.In[fr.i32], out: fr.Out[fr.i32]) -> None:
    turns = 0
    while True:
        turns += 1
        if flags[0] != 0:  # the same in every turn
            break
    out[0] = turns


def loops_with_no_counter(dev: fr.Device) -> None:
    out = dev.zeros(1, fr.i32)
    _first_turn[1](dev.ones(1, fr.i32), out)
    expect(out, 1)


@fr.kernel
def _multiply_then_add(x: fr.In[fr.f32], out: fr.Out[fr.f32]) -> None:
    i = fr.global_id()
    out[i] = x[i] * x[i] - 1.0


@fr.kernel(fast_math=True)
def _times_zero(x: fr.InOut[fr.f32]) -> None:
    x[fr.global_id()] *= 0.0


def unfused_and_unfolded(dev: fr.Device) -> None:
    x, out = 1 + normal(256) / 1000, dev.empty(256)
    _multiply_then_add[len(x)](dev.tensor(x), out)
    expect(out, x * x - 1)
    special = dev.tensor([np.nan, np.inf, 1.0])
    _times_zero[3](special)
    expect(special, [np.nan, np.nan, 0])


CHECKS: list[Check] = [
    aliased_arguments,
    stores_in_a_loop,
    loops_with_no_counter,
    unfused_and_unfolded,
]
