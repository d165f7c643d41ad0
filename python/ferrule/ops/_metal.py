"""Shares work among the tuned Metal kernels. Each is used only once it has passed its trial."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from ferrule._compile.sources import kernel_source
from ferrule._dtypes import DType, f32, i32
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import NativeKernel, TunedKernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops import _portable
from ferrule.ops._call import Launch, ceil_div
from ferrule.ops._product import IntProduct, Product
from ferrule.ops._trial import after_trial

_CHUNK = 16  # bytes in the widest load, and the alignment that matmul2d wants
_TILE, _TILE_SIMD_GROUPS = 64, 4
_MATVEC_SIMD_GROUPS = 2
_TYPES = {"f32": "float", "f16": "half", "bf16": "bfloat"}
_TENSOR_OPS = (
    "#include <metal_tensor>",
    "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>",
)


@after_trial(_portable.matvec, rows=2, columns=13, depth=1056)
def matvec(p: Product) -> Launch | None:
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    x, data, _, up_data, _, norm, _, _ = planes = p.planes()
    if depth % 8 or not _aligned(x, data, up_data, norm):
        return None
    each = 4 if p.up is None else 2
    defines: dict[str, str | int] = _product_defines(p) | {
        "NORM_FORMAT": _format(norm.dtype.name),
        "NORMED": int(p.norm is not None),
        "GATED": int(p.up is not None),
        "ACTIVATION": p.activation or "silu",
        "EACH": each,
    }
    kernel = _specialise("matvec_simd", "matvec", planes, (i32, i32, f32), defines)
    groups = ceil_div(columns, each * _MATVEC_SIMD_GROUPS), rows
    return Launch(kernel, [*planes, columns, depth, p.eps], groups)


@after_trial(_portable.matmul, rows=67, columns=69, depth=83)
def matmul(p: Product) -> Launch | None:
    residual = p.x if p.residual is None else p.residual
    defines = _product_defines(p) | {"SHORT_SUMS": int(p.out.dtype is f32)}
    return _tiled("matmul", [p.x, p.w.data, p.w.scales, residual, p.out], defines)


@after_trial(_portable.gemm_i8, rows=67, columns=69, depth=83)
def gemm_i8(p: IntProduct) -> Launch | None:
    steps = {"A_STEP": int(p.a_scale.size > 1), "B_STEP": int(p.b_scale.size > 1)}
    return _tiled("gemm_i8", list(p), {"OUT_TYPE": _TYPES[p.out.dtype.name], **steps})


def _tiled(op: str, arrays: list[Tensor], defines: dict[str, str | int]) -> Launch | None:
    x, w, *_, out = arrays
    (rows, columns), depth = out.shape, x.shape[1]
    if not (depth and _aligned(x, w)):
        return None
    kernel = _specialise(f"{op}_tensor_ops", op, arrays, (i32, i32, i32), defines)
    groups = ceil_div(rows, _TILE), ceil_div(columns, _TILE)
    return Launch(kernel, [*arrays, rows, columns, depth], groups)


def _aligned(*arrays: Tensor) -> bool:
    return not any(t.gpu_address % _CHUNK for t in arrays)


def _format(name: str) -> str:
    return f"k{name.capitalize()}"


def _product_defines(p: Product) -> dict[str, str | int]:
    return {
        "X_FORMAT": _format(p.x.dtype.name),
        "X_TYPE": _TYPES[p.x.dtype.name],
        "W_FORMAT": _format(p.w.format),
        "W_TYPE": _TYPES.get(p.w.format, "uchar"),
        "SCALED": int(p.w.format not in _TYPES),
        "RESIDUAL_TYPE": _TYPES[(p.x if p.residual is None else p.residual).dtype.name],
        "ADDS": int(p.residual is not None),
        "OUT_TYPE": _TYPES[p.out.dtype.name],
    }


def _specialise(
    entry: str,
    file: str,
    arrays: Sequence[Tensor],
    scalars: tuple[DType, ...],
    defines: dict[str, str | int],
) -> NativeKernel:
    """The kernel takes `arrays`, of which it writes the last, and then `scalars`."""
    return _kernel(entry, file, tuple(t.dtype for t in arrays), scalars, tuple(defines.items()))


@cache
def _kernel(
    entry: str,
    file: str,
    arrays: tuple[Any, ...],
    scalars: tuple[DType, ...],
    defines: tuple[tuple[str, str | int], ...],
) -> NativeKernel:
    tiled = file != "matvec"
    simd_groups = _TILE_SIMD_GROUPS if tiled else _MATVEC_SIMD_GROUPS
    defines += ("ENTRY", entry), ("SIMD_GROUPS", simd_groups), ("TILE", _TILE)
    files = ("formats.h", "tiles.h") if tiled else ("formats.h",)
    # Apple's headers come first, where none of our macros can reach them.
    lines = [
        *(_TENSOR_OPS if tiled else ()),
        kernel_source("metal/abi.h"),
        kernel_source("metal/prelude.h"),
        *(f"#define {name} {value}" for name, value in defines),
        *(kernel_source(f"metal/ops/{name}") for name in (*files, f"{file}.metal")),
    ]
    reads: Any = In
    writes: Any = Out
    signature = [*(reads[dtype] for dtype in arrays[:-1]), writes[arrays[-1]], *scalars]
    return TunedKernel(
        entry, signature, metal="\n".join(lines), workgroup_size=32 * simd_groups, cooperative=True
    )
