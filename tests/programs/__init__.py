"""Random well-typed programs, and the plain interpreter that says what they must give."""

from programs.case import Case
from programs.generator import generate
from programs.interpreter import interpret

__all__ = ["Case", "generate", "interpret"]
