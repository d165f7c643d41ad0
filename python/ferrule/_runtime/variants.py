"""Specialises a kernel on a dispatch's arguments: on their types, and their classes of layout.

A view's strides are run-time values. Its class is only how many strides it has, whether its rows
are contiguous, and whether it needs 64-bit offsets. So a program compiles few variants.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ferrule import ir
from ferrule._dtypes import ALL, DType
from ferrule._lang.kernel import Kernel
from ferrule.ir._strides import with_strides

# `variant_key` in csrc/bindings/pipelines.cpp makes the keys.
_DEVICE_BYTES, _BYTES_PER_SLOT = 8, 3
_CONTIGUOUS_ROWS, _CONTIGUOUS_MERGED_ROWS, _WIDE = 1, 2, 4


class Form(NamedTuple):
    """What a kernel may be specialised on, for one argument."""

    dtype: DType | None  # None for anything but a tensor
    merged_axes: int  # the fewest axes that give the same elements in C order; 0 if contiguous
    flags: int


def forms_in(key: bytes) -> list[Form]:
    fields = iter(key[_DEVICE_BYTES:])
    slots = zip(*itertools.repeat(fields, _BYTES_PER_SLOT), strict=True)
    return [Form(ALL[tag] if tag < len(ALL) else None, axes, flags) for tag, axes, flags in slots]


def program_for(kernel: Kernel | ir.Program, forms: list[Form]) -> ir.Program:
    """The program that serves arguments of these forms. The core checks the arguments later."""
    if isinstance(kernel, Kernel):
        program = kernel._for_dtypes([form.dtype for form in forms]).program
    else:
        program = kernel
    if not any(form.merged_axes for form in forms):
        return program
    declarations = []
    for parameter, form in zip(ir.lower_for_emit(program).parameters, forms, strict=False):
        if not form.merged_axes or parameter.access is None:
            continue
        if parameter.rank > 1:
            axes, rows = parameter.rank, form.flags & _CONTIGUOUS_ROWS
        else:
            axes, rows = form.merged_axes, form.flags & _CONTIGUOUS_MERGED_ROWS
        wide = bool(form.flags & _WIDE)
        declarations.append(ir.DeclareStrides(parameter.name, axes, bool(rows), wide))
    return with_strides(program, declarations)
