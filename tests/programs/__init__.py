"""Random kernels for differential tests, each with an independent reference.

`generator` builds IR programs from `expressions`, and `interpreter` says what they must give. The
`python_*` modules write kernels as Python text, and CPython says what those must give. `running`
runs a case on a device, and `targets` on each instruction set and C compiler. The `tile_*` modules
do the same for programs on tiles.
"""

import os

from programs.case import Case
from programs.generator import generate
from programs.interpreter import interpret
from programs.values import assert_same_bits

__all__ = ["Case", "assert_same_bits", "generate", "interpret", "seeds"]


def seeds(count, first=0):
    """The seeds of `count` programs. FERRULE_TEST_PROGRAMS overrides `count`, for a long run."""
    return range(first, first + int(os.environ.get("FERRULE_TEST_PROGRAMS", count)))
