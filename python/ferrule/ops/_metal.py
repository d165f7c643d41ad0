"""Plans the dispatches of the tuned Metal kernels. A kernel is used only if it passes its trial."""

from ferrule._dtypes import f32, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops import _portable_matvec
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._trial import after_trial
from ferrule.ops._tuned import ALIGNMENT, Defines, KernelBuilder, fusion_defines

_MATVEC_SIMD_GROUPS = 2
_TYPES = {"f32": "float", "f16": "half", "bf16": "bfloat"}

_MATVEC_BUILDER = KernelBuilder(
    "metal",
    headers=("abi.h", "prelude.h"),
    constants={"SIMD_GROUPS": _MATVEC_SIMD_GROUPS},
    line_directives=False,
)


@after_trial(_portable_matvec.matvec, rows=2, columns=13, depth=1056)
def matvec(p: MatmulProblem) -> GroupDispatch | None:
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    x, data, _, up_data, _, norm, bias, residual, out = arrays = p.matvec_arrays()
    if depth % 8 or not _aligned(x, data, up_data, norm):
        return None
    columns_per_simd_group = 4 if p.up is None else 2
    defines: Defines = {
        "X_FORMAT": _format(x.dtype.name),
        "W_FORMAT": _format(p.w.format),
        "NORM_FORMAT": _format(norm.dtype.name),
        "BIAS_TYPE": _TYPES[bias.dtype.name],
        "RESIDUAL_TYPE": _TYPES[residual.dtype.name],
        "OUT_TYPE": _TYPES[out.dtype.name],
        "EACH": columns_per_simd_group,
        **fusion_defines(p),
    }
    kernel = _MATVEC_BUILDER.build(
        "matvec_simd",
        ("formats.h", "matvec.metal"),
        arrays,
        (i32, i32, f32, i32),
        defines,
        aligned=(x, data, up_data, norm),
        workgroup_size=32 * _MATVEC_SIMD_GROUPS,
        cooperative=True,
    )
    groups = ceil_div(columns, columns_per_simd_group * _MATVEC_SIMD_GROUPS), rows
    return GroupDispatch(kernel, [*arrays, columns, depth, p.eps, p.live_rows], groups)


def _aligned(*arrays: Tensor) -> bool:
    return not any(t.gpu_address % ALIGNMENT for t in arrays)


def _format(name: str) -> str:
    """The enumerator in formats.h, such as kBf16 for "bf16"."""
    return f"k{name.capitalize()}"
