"""The variant of a program that takes strided views."""

import dataclasses
from collections.abc import Sequence

from ferrule.ir._nodes import DeclareStrides
from ferrule.ir._program import Program


def with_strides(program: Program, declarations: Sequence[DeclareStrides]) -> Program:
    """`program` with these declarations, in place of any that it has for the same arrays."""
    names = {declaration.buffer for declaration in declarations}
    rest = (s for s in program.entry if not (isinstance(s, DeclareStrides) and s.buffer in names))
    return dataclasses.replace(program, entry=(*declarations, *rest)) if names else program
