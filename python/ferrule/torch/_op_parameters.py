"""A kernel's parameters, as a `torch.library` schema has them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule import ir
from ferrule._dtypes import DType
from ferrule._lang.annotations import ArrayType
from ferrule._lang.kernel import Kernel
from ferrule._lang.native_kernel import NativeKernel
from ferrule._lang.templates import Choices
from ferrule.errors import ProgramError
from ferrule.ir import Access

_SCALAR_TYPES = {"f": "float", "i": "SymInt", "u": "SymInt", "b": "bool"}  # by `DType._kind`


class Parameter(NamedTuple):
    """One of a kernel's parameters."""

    name: str
    dtype: DType | None  # None for an array that takes any
    access: Access | None  # None for a scalar

    @property
    def is_output(self) -> bool:
        """Whether the op returns it, instead of taking it."""
        return self.access is Access.WRITE_ONLY


def parameters_of(kernel: Kernel | NativeKernel) -> list[Parameter]:
    """Returns the kernel's parameters. Raises `ProgramError` if no op can have them."""
    if isinstance(kernel, NativeKernel):
        if any(p.is_tensor for p in kernel._parameters):
            raise ProgramError(f"{kernel.__name__} takes an fr.TensorArg, which PyTorch lacks")
        return [Parameter(f"arg{n}", p.dtype, p.access) for n, p in enumerate(kernel._parameters)]
    if kernel._choices and not kernel._choices.are_complete:
        return _of_template(kernel.__name__, kernel._choices)
    lowered = ir.lower_for_emit(kernel.program).parameters
    return [Parameter(p.name, p.dtype, p.access) for p in lowered]


def _of_template(kernel_name: str, choices: Choices) -> list[Parameter]:
    scalars = [name for name in choices.open_types if name not in choices.open_arrays]
    if missing := choices.open_constants + scalars:
        raise ProgramError(choices._what_is_open(kernel_name, missing))
    return [
        Parameter(name, choices.dtypes.get(name, kind.element), kind.access)
        if isinstance(kind, ArrayType)
        else Parameter(name, choices.dtypes.get(name, kind), None)
        for name, kind in choices.definition.parameters.items()
    ]


def schema_of(parameters: Sequence[Parameter]) -> str:
    """The op's schema without its name, such as "(Tensor x, float a) -> Tensor"."""
    taken = []
    for slot, (name, dtype, access) in enumerate(parameters):
        if access is None:
            assert dtype
            kind = _SCALAR_TYPES[dtype._kind]
        elif access is Access.WRITE_ONLY:
            continue
        else:
            kind = "Tensor" if access is Access.READ_ONLY else f"Tensor(a{slot}!)"
        # torch passes an op's arguments by keyword to methods that have a `self` of their own.
        is_usable = name.isascii() and name.isidentifier() and name != "self"
        taken.append(f"{kind} {name if is_usable else f'arg{slot}_'}")
    returned = ", ".join("Tensor" for p in parameters if p.is_output)
    return f"({', '.join(taken)}) -> {returned if returned == 'Tensor' else f'({returned})'}"
