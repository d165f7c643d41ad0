"""Builds a tuned kernel from the hand-written files in kernels/BACKEND/ops.

The files have no #include of one another, and take their types and options as macros. A kernel's
source is a #define for each macro, followed by the text of the files.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

from ferrule._compile.sources import kernel_source
from ferrule._dtypes import DType
from ferrule._lang.annotations import In, InOut, Out
from ferrule._lang.native_kernel import NativeKernel, TunedKernel
from ferrule._runtime.arrays import Tensor
from ferrule.ir._descriptor import Parameter, Site
from ferrule.ops._problems import MatmulProblem

Defines: TypeAlias = dict[str, str | int]
ALIGNMENT = 16  # bytes in a GPU's widest load


@dataclass(frozen=True, eq=False)
class KernelBuilder:
    """What a family of tuned kernels has in common. The fields are in the order of the source."""

    backend: str
    first_lines: Sequence[str] = ()
    headers: Sequence[str] = ()  # files in kernels/BACKEND, pasted before a kernel's own macros
    constants: Mapping[str, int] = field(default_factory=dict)  # macros of the whole family
    line_directives: bool = True  # so that a compiler's message names the hand-written file

    def build(
        self,
        entry: str,
        files: tuple[str, ...],
        arrays: Sequence[Tensor],
        scalars: tuple[DType, ...],
        defines: Defines,
        aligned: Sequence[Tensor] = (),
        early: Sequence[Tensor | None] = (),
        updated: Sequence[Tensor] = (),
        box_rows: Sequence[int] = (),
        sites: tuple[Site, ...] = (),
        **options: int,
    ) -> NativeKernel:
        """The kernel that the macro ENTRY names in `files`. Equal calls return the same kernel.

        Args:
            arrays, scalars: Its parameters. It writes the last array, and those in `updated`.
            aligned: The arrays that must stay on a multiple of `ALIGNMENT`.
            early: The arrays that a CUDA kernel reads before `fr_await_predecessors`.
            box_rows: `Parameter.box_rows` for the leading arrays, which are matrices.
            sites: The checks that a CUDA kernel reports. It then takes an FrLaunch last.
            options: As for NativeKernel.
        """

        def among(t: Tensor, tensors: Sequence[Tensor | None]) -> bool:
            return any(t is other for other in tensors)

        slots = tuple(
            _Slot(t.dtype, among(t, aligned), among(t, early), among(t, updated), rows)
            for t, rows in zip(arrays, chain(box_rows, repeat(0)), strict=False)
        )
        return _kernel(self, entry, files, slots, scalars, tuple(defines.items()), sites, **options)


class _Slot(NamedTuple):
    dtype: DType
    is_aligned: bool
    is_read_early: bool
    is_updated: bool
    box_rows: int

    def applied_to(self, array: Parameter) -> Parameter:
        return replace(
            array,
            rank=2 if self.box_rows else 1,
            alignment=ALIGNMENT if self.is_aligned else 1,
            read_early=self.is_read_early,
            box_rows=self.box_rows,
        )


@cache
def _kernel(
    builder: KernelBuilder,
    entry: str,
    files: tuple[str, ...],
    slots: tuple[_Slot, ...],
    scalars: tuple[DType, ...],
    defines: tuple[tuple[str, str | int], ...],
    sites: tuple[Site, ...],
    **options: Any,
) -> NativeKernel:
    lines = list(builder.first_lines)
    lines += [kernel_source(f"{builder.backend}/{name}") for name in builder.headers]
    for name, value in *defines, ("ENTRY", entry), *builder.constants.items():
        lines.append(f"#define {name} {int(value) if isinstance(value, bool) else value}")
    for name in files:
        if builder.line_directives:
            lines.append(f'#line 1 "{name}"')
        lines.append(kernel_source(f"{builder.backend}/ops/{name}"))
    kinds: list[Any] = [*(InOut if slot.is_updated else In for slot in slots[:-1]), Out]
    signature = [*(kind[slot.dtype] for kind, slot in zip(kinds, slots, strict=True)), *scalars]
    source: dict[str, Any] = {builder.backend: "\n".join(lines)}
    kernel = TunedKernel(entry, signature, **source, **options)
    arrays = map(_Slot.applied_to, slots, kernel._parameters)
    kernel._parameters, kernel._sites = (*arrays, *kernel._parameters[len(slots) :]), sites
    return kernel


def fusion_defines(p: MatmulProblem) -> Defines:
    """What a matvec does beside the product, on every backend."""
    return {
        "NORMED": p.norm is not None,
        "BIASED": p.bias is not None,
        "ACTIVATION": p.activation or "identity",  # the name of a function
        "GATED": p.up is not None,
        "ADDS": p.residual is not None,
        "LIMITED": p.rows is not None,
    }


# The CPU's and CUDA's files share the macros below. They name an element format by a number, as in
# `W == INT4`, and test `W >= INT8` for a quantized one, so the order of this list matters.
FORMAT_MACROS = [
    f"#define {name} {number}"
    for number, name in enumerate(("F32", "F16", "BF16", "INT8", "INT4", "FP8"))
]


def matvec_defines(p: MatmulProblem) -> Defines:
    x, *_, norm, bias, residual, out = p.matvec_arrays()
    tensors = {"X": x, "NORM": norm, "BIAS": bias, "RESIDUAL": residual, "OUT": out}
    types = {name: t.dtype.name.upper() for name, t in tensors.items()}
    return {"W": p.w.format.upper(), **types, **fusion_defines(p)}
