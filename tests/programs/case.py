"""A program with everything that one dispatch of it needs, and what comes of that dispatch."""

from dataclasses import dataclass

import numpy as np

from ferrule import NativeKernel, ir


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

    def assert_equals(self, expected, program):
        """Bit for bit, except that any NaN stands for any other."""
        assert self.faulted == expected.faulted
        names = {b.binding: b.name for b in program.buffers if not b.has_static_element_count}
        for slot, (got, want) in enumerate(zip(self.args, expected.args, strict=True)):
            if isinstance(want, np.ndarray):
                assert_same_bits(got, want, names[slot])


def assert_same_bits(got, want, what=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    bits = f"u{want.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = np.flatnonzero(
            (got.view(bits) != want.view(bits)) & ~((got != got) & (want != want))
        )[:8]
    assert not len(wrong), (
        f"{what} at {wrong}: got {got.ravel()[wrong]}, want {want.ravel()[wrong]}"
    )
