"""A test case (a program with its arguments and grid), and the outcome of dispatching it."""

from dataclasses import dataclass

import numpy as np

from ferrule import NativeKernel, ir
from programs.functions import INEXACT, INEXACT_OUTPUT, assert_within_ulps
from programs.values import assert_same_bits


@dataclass(frozen=True)
class Case:
    program: ir.Program | NativeKernel
    args: list  # by slot: NumPy arrays and scalars
    grid: tuple  # threads along x, y and z
    group: tuple
    threadgroup_memory: tuple = ()

    @property
    def groups(self):
        return tuple(
            -(-threads // size) for threads, size in zip(self.grid, self.group, strict=True)
        )


@dataclass(frozen=True)
class Outcome:
    args: list
    faulted: bool
    printed: str = ""  # only the interpreter gives this

    def assert_equals(self, expected, program):
        """Compares bits, but all NaNs are equal, and inexact functions get their tolerance."""
        assert self.faulted == expected.faulted
        names = {b.binding: b.name for b in program.buffers if not b.has_static_element_count}
        for slot, (got, want) in enumerate(zip(self.args, expected.args, strict=True)):
            if names[slot] == INEXACT_OUTPUT:
                for row, (_, ulps) in enumerate(INEXACT.values()):
                    assert_within_ulps(got[row], want[row].astype(np.float64), ulps)
            elif isinstance(want, np.ndarray):
                assert_same_bits(got, want, names[slot])
