"""Random well-typed programs, and the plain interpreter that says what they must give."""

import os

from programs.case import Case
from programs.generator import generate
from programs.interpreter import interpret
from programs.values import assert_same_bits

__all__ = ["Case", "assert_same_bits", "generate", "interpret", "seeds"]


def seeds(count, first=0):
    """FERRULE_TEST_PROGRAMS=N asks each test for N programs, for a long run."""
    return range(first, first + int(os.environ.get("FERRULE_TEST_PROGRAMS", count)))
