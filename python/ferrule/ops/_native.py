"""Specialises the hand-written sources in kernels/cpu/ops and kernels/cuda/ops."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from ferrule._compile.sources import kernel_source
from ferrule._dtypes import DType
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import NativeKernel, TunedKernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._product import IntProduct, Product

_FORMATS = ("f32", "f16", "bf16", "int8", "int4", "fp8")


def specialise(
    entry: str,
    files: tuple[str, ...],
    arrays: Sequence[Tensor],
    scalars: tuple[DType, ...],
    defines: dict[str, str | int],
    **options: int,
) -> NativeKernel:
    """Joins `files` after a #define for each format and each of `defines`.

    The kernel takes `arrays`, of which it writes the last, and then `scalars`.
    """
    backend, types = arrays[0].device.backend, tuple(t.dtype for t in arrays)
    return _kernel(backend, entry, files, types, scalars, tuple(defines.items()), **options)


def product_defines(p: Product) -> dict[str, str | int]:
    return {
        "X": p.x.dtype.name,
        "W": p.w.format,
        "NORM": (p.x if p.norm is None else p.norm).dtype.name,
        "RESIDUAL": (p.x if p.residual is None else p.residual).dtype.name,
        "OUT": p.out.dtype.name,
        "NORMED": p.norm is not None,
        "GATED": p.up is not None,
        "ADDS": p.residual is not None,
    }


def int_product_defines(p: IntProduct) -> dict[str, str | int]:
    """A step is 1 where each row has its own scale, and 0 where one serves all."""
    steps = {"A_STEP": p.a_scale.size > 1, "B_STEP": p.b_scale.size > 1}
    return {"X": "int8", "W": "int8", "OUT": p.out.dtype.name, **steps}


@cache
def _kernel(
    backend: str,
    entry: str,
    files: tuple[str, ...],
    arrays: tuple[Any, ...],
    scalars: tuple[DType, ...],
    defines: tuple[tuple[str, str | int], ...],
    **options: Any,
) -> NativeKernel:
    lines = [f"#define {name.upper()} {code}" for code, name in enumerate(_FORMATS)]
    for name, value in defines:
        lines.append(f"#define {name} {value.upper() if isinstance(value, str) else int(value)}")
    lines.append(f"#define ENTRY {entry}")
    lines += [f'#line 1 "{name}"\n{kernel_source(f"{backend}/ops/{name}")}' for name in files]
    reads: Any = In
    writes: Any = Out
    signature = [*(reads[dtype] for dtype in arrays[:-1]), writes[arrays[-1]], *scalars]
    sources: dict[str, Any] = {backend: "\n".join(lines)}
    return TunedKernel(entry, signature, **sources, **options)
