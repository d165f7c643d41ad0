"""Builds a tuned kernel from the hand-written files in kernels/BACKEND/ops.

The files have no #include of one another, and take their types and options as macros. A kernel's
source is a #define for each macro, followed by the text of the files.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

from ferrule._compile.sources import kernel_source
from ferrule._dtypes import DType
from ferrule._lang.annotations import In, Out
from ferrule._lang.native_kernel import NativeKernel, TunedKernel
from ferrule._runtime.arrays import Tensor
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
        **options: int,
    ) -> NativeKernel:
        """The kernel that the macro ENTRY names in `files`, with `options` as for NativeKernel.

        Its parameters are `arrays`, of which it writes only the last, and then `scalars`. Those in
        `aligned` must stay on a multiple of `ALIGNMENT`. Equal calls return the same kernel.
        """
        dtypes = tuple(t.dtype for t in arrays)
        slots = tuple(n for n, t in enumerate(arrays) if any(t is other for other in aligned))
        return _kernel(
            self, entry, files, dtypes, slots, scalars, tuple(defines.items()), **options
        )


@cache
def _kernel(
    builder: KernelBuilder,
    entry: str,
    files: tuple[str, ...],
    dtypes: tuple[DType, ...],
    aligned_slots: tuple[int, ...],
    scalars: tuple[DType, ...],
    defines: tuple[tuple[str, str | int], ...],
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
    reads: Any = In
    writes: Any = Out
    signature = [*(reads[dtype] for dtype in dtypes[:-1]), writes[dtypes[-1]], *scalars]
    source: dict[str, Any] = {builder.backend: "\n".join(lines)}
    kernel = TunedKernel(entry, signature, **source, **options)
    kernel._parameters = tuple(
        replace(parameter, alignment=ALIGNMENT) if slot in aligned_slots else parameter
        for slot, parameter in enumerate(kernel._parameters)
    )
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
