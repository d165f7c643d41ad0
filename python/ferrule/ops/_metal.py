"""Plans the dispatches of the tuned Metal kernels. A kernel is used only if it passes its trial."""

from ferrule._dtypes import f32, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops import _portable_matvec
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._trial import after_trial
from ferrule.ops._tuned import Defines, KernelBuilder

_ALIGNMENT = 16  # bytes, for the widest load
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
    x, data, _, up_data, _, norm, bias, _, _ = arrays = p.matvec_arrays()
    if depth % 8 or not _aligned(x, data, up_data, norm):
        return None
    columns_per_simd_group = 4 if p.up is None else 2
    defines: Defines = _matmul_defines(p) | {
        "NORM_FORMAT": _format(norm.dtype.name),
        "NORMED": p.norm is not None,
        "GATED": p.up is not None,
        "LIMITED": p.rows is not None,
        "BIAS_TYPE": _TYPES[bias.dtype.name],
        "BIASED": p.bias is not None,
        "ACTIVATION": p.activation or "identity",
        "EACH": columns_per_simd_group,
    }
    kernel = _MATVEC_BUILDER.build(
        "matvec_simd",
        ("formats.h", "matvec.metal"),
        arrays,
        (i32, i32, f32, i32),
        defines,
        workgroup_size=32 * _MATVEC_SIMD_GROUPS,
        cooperative=True,
    )
    groups = ceil_div(columns, columns_per_simd_group * _MATVEC_SIMD_GROUPS), rows
    return GroupDispatch(kernel, [*arrays, columns, depth, p.eps, p.live_rows], groups)


def _aligned(*arrays: Tensor) -> bool:
    return not any(t.gpu_address % _ALIGNMENT for t in arrays)


def _format(name: str) -> str:
    """The enumerator in formats.h, such as kBf16 for "bf16"."""
    return f"k{name.capitalize()}"


def _matmul_defines(p: MatmulProblem) -> Defines:
    return {
        "X_FORMAT": _format(p.x.dtype.name),
        "W_FORMAT": _format(p.w.format),
        "RESIDUAL_TYPE": _TYPES[(p.x if p.residual is None else p.residual).dtype.name],
        "ADDS": p.residual is not None,
        "OUT_TYPE": _TYPES[p.out.dtype.name],
    }
