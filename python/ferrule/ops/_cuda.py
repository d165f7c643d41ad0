"""Plans the dispatches of the tuned CUDA kernels, which need sm_80 or later."""

from typing import NamedTuple

from ferrule._dtypes import BLOCK, bf16, f32, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._elementwise import cast_dispatch
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._rows import launch_rms_norm
from ferrule.ops._tuned import ALIGNMENT, FORMAT_MACROS, KernelBuilder, matvec_defines
from ferrule.ops._weights import Weights

_INCLUDES = '#include "ferrule/abi.h"', '#include "ferrule/prelude.h"'
_BUILDER = KernelBuilder("cuda", (*_INCLUDES, *FORMAT_MACROS), ("instructions.h",))
_MATVEC_HEADERS = "formats.h", "matvec.h"
_WARP = 32
_CHUNK = ALIGNMENT  # bytes in the widest load

# The tuning of matvec.cu.
_THREADS = 256
_X_PER_THREAD = 32  # elements of x that a thread keeps in registers, if the row is short enough
_MAX_X_PER_THREAD = 64  # a longer row goes to the portable kernel
_CHUNKS_PER_BATCH = 4  # loads of weights that a thread should have in flight
_GROUPS_PER_SM = 2  # the most workgroups that are planned for one multiprocessor
_LARGE_MATRIX = 4 << 20  # from this many weights on, it pays to run `_GROUPS_PER_SM` of them
# Weights that the whole grid prefetches into L2 while the previous kernel runs. More would slow
# that kernel down.
_PREFETCHED_WEIGHTS = 6 << 20
_QUADS_PER_LINE = 8  # kQuadsPerLine: after this many float4, x in shared memory has one of padding

# The tuning of matvec_batch.cu.
_MAX_BATCH_ROWS = 32
_STRIP = 16  # rows of the weights
_STEP_BYTES = 64  # kStepBytes


class _MatvecPlan(NamedTuple):
    """How matvec.cu divides its work. A row here is a row of the weights: one output element.

    The kernel relies on the following. It has a static_assert for each of the first three.

    - `warps_per_row` divides the warps of a workgroup.
    - `rows_per_batch` times the number of matrices is a power of two, and at most a warp.
    - A row is a whole number of chunks, and needs at most `_MAX_X_PER_THREAD` of x in a thread.
    - `rows_per_group` is at most `_THREADS`, since each row's result is finished by one thread.
    - `shared_bytes` holds a row of x as f32, with its padding.
    - x, the norm's weights and each row start on a multiple of `_CHUNK` bytes.
    """

    warps_per_row: int  # SPLIT: the warps of a team, which reads one row together
    rows_per_batch: int  # BATCH: the rows of each matrix that a team loads at once
    groups_per_sm: int  # RESIDENT: limits a thread's registers so that this many workgroups fit
    rows_per_group: int
    groups: int  # for each row of x
    prefetch_rows: int  # how many of its rows a workgroup prefetches before it may read x
    shared_bytes: int


def _plan_matvec(columns: int, depth: int, row_bytes: int, matrices: int, sms: int) -> _MatvecPlan:
    """`matrices` is 2 for a gated product, and `sms` counts the device's multiprocessors."""
    warps = _THREADS // _WARP
    warps_per_row = min(_next_power_of_two(ceil_div(depth, _WARP * _X_PER_THREAD)), warps)

    # For a small matrix, one workgroup on each multiprocessor leaves room there for the next
    # kernel to start prefetching.
    groups_per_wave = sms * (_GROUPS_PER_SM if matrices * columns * depth >= _LARGE_MATRIX else 1)
    waves = ceil_div(columns, groups_per_wave * _THREADS)
    rows_per_group = ceil_div(columns, groups_per_wave * waves)
    groups = ceil_div(columns, rows_per_group)

    chunks_per_thread = ceil_div(row_bytes, _WARP * warps_per_row * _CHUNK)  # of one row
    rows_wanted = ceil_div(_CHUNKS_PER_BATCH, chunks_per_thread * matrices)
    rows_per_team = ceil_div(rows_per_group, warps // warps_per_row)

    return _MatvecPlan(
        warps_per_row=warps_per_row,
        rows_per_batch=_next_power_of_two(min(rows_wanted, rows_per_team)),
        # A thread with more than `_X_PER_THREAD` elements of x needs the extra registers.
        groups_per_sm=_GROUPS_PER_SM if depth <= _X_PER_THREAD * _THREADS else 1,
        rows_per_group=rows_per_group,
        groups=groups,
        prefetch_rows=_PREFETCHED_WEIGHTS // (groups * matrices * depth),
        shared_bytes=ceil_div(depth, 4 * _QUADS_PER_LINE) * (_QUADS_PER_LINE + 1) * _CHUNK,
    )


def matvec(p: MatmulProblem) -> GroupDispatch | None:
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    x, data, _, up_data, _, norm, *_ = arrays = p.matvec_arrays()
    if (
        _compute_capability(x) < 80
        or depth > _MAX_X_PER_THREAD * _THREADS
        or not _rows_aligned(x, data, up_data, norm)
    ):
        return None
    matrices, sms = 1 if p.up is None else 2, x.device.limits.compute_units
    plan = _plan_matvec(columns, depth, data.nbytes // columns, matrices, sms)
    defines = matvec_defines(p) | {
        "DEPTH": depth,
        "THREADS": _THREADS,
        "SPLIT": plan.warps_per_row,
        "BATCH": plan.rows_per_batch,
        "RESIDENT": plan.groups_per_sm,
    }
    kernel = _BUILDER.build(
        "matvec_streamed",
        (*_MATVEC_HEADERS, "matvec.cu"),
        arrays,
        (i32, f32, i32, i32, i32),
        defines,
        aligned=(x, data, up_data, norm),
        workgroup_size=_THREADS,
        dynamic_shared=1,
        cuda_awaits=True,
    )
    args = [*arrays, columns, p.eps, plan.rows_per_group, plan.prefetch_rows, p.live_rows]
    return GroupDispatch(kernel, args, (plan.groups, rows), [plan.shared_bytes])


def suits_batch_matvec(x: Tensor, weights: list[Weights], precision: str) -> bool:
    (columns, depth), rows = weights[0].shape, x.size // x.shape[-1]
    # Only tiles share a long row among workgroups, which pays with few columns or with many rows.
    if rows <= 16:
        longest = 32768 if columns * len(weights) >= 2048 else 4096
    else:
        longest = 4096 if columns * len(weights) >= 4096 else 2048
    return (
        precision == "fast"
        and weights[0].is_quantized
        and 1 < rows <= _MAX_BATCH_ROWS
        and depth <= longest
        and _compute_capability(x) >= 80
        and _rows_aligned(*(w.data for w in weights))
    )


def _plan_batch_matvec(p: MatmulProblem, matrices: int, sms: int) -> tuple[int, int]:
    """A workgroup's strips of each matrix, and its warps. Measured on sm_90."""
    rows, (columns, row_bytes) = len(p.x), p.w.data.shape
    # With a tall x, a step loads about as many bytes of x as of codes, even for four strips.
    is_tall = rows > (8 if p.w.format == "int4" else 16)
    # The strips of all the matrices, if each multiprocessor is to have one workgroup.
    strips = matrices * _next_power_of_two(ceil_div(columns, _STRIP * sms))
    if strips > 4:  # small workgroups share a multiprocessor, and hide each other's start and end
        strips = 4 if is_tall else 2
        warps = 4
    else:  # with 16 warps a thread has 128 registers, which is too few for the larger steps
        warps = 8 if strips == 4 or rows > 16 or (is_tall and strips == 2) else 16
    steps = ceil_div(row_bytes, _STEP_BYTES)
    return strips // matrices, min(warps, _next_power_of_two(max(steps, 2)))


def launch_batch_matvec(plan: Plan, p: MatmulProblem) -> None:
    p = p._replace(x=_in_16_bits(plan, p), norm=None)
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    matrices, sms = 1 if p.up is None else 2, plan.device.limits.compute_units
    strips, warps = _plan_batch_matvec(p, matrices, sms)
    groups = ceil_div(columns, _STRIP * strips)
    pitch = _STEP_BYTES + p.w.data.shape[1] * BLOCK // depth  # kPitch
    shared_bytes = warps * 2 * _STRIP * strips * matrices * pitch
    x, data, scales, up_data, up_scales, _, *epilogue = p.matvec_arrays()
    arrays = [x, data, scales, up_data, up_scales, *epilogue]
    defines = matvec_defines(p) | {
        "LIMITED": True,
        "DEPTH": depth,
        "THREADS": warps * _WARP,
        "STRIPS": strips,
        "OCTETS": ceil_div(rows, 8),
        "SHARED_BYTES": shared_bytes,
    }
    kernel = _BUILDER.build(
        "matvec_codes",
        (*_MATVEC_HEADERS, "matvec_batch.cu"),
        arrays,
        (i32,) * 4,
        defines,
        aligned=(x, data, up_data),
        workgroup_size=warps * _WARP,
        dynamic_shared=1,
        cuda_awaits=True,
    )
    prefetch_rows = _PREFETCHED_WEIGHTS // (groups * matrices * depth)
    args = [*arrays, rows, columns, prefetch_rows, p.live_rows]
    plan.launch(GroupDispatch(kernel, args, groups, [shared_bytes]))


def _in_16_bits(plan: Plan, p: MatmulProblem) -> Tensor:
    """x, or what one more dispatch makes of it: normalised, rounded or aligned."""
    if p.norm is None and p.x.dtype is not f32 and _rows_aligned(p.x):
        return p.x
    x = plan.scratch(p.x.shape, bf16 if p.x.dtype is f32 else p.x.dtype)
    limit = RowLimit(p.live_rows, len(x))
    if p.norm is None:
        plan.launch(cast_dispatch(p.x, x, limit))
    else:
        launch_rms_norm(plan, p.x, p.norm, x, p.eps, limit)
    return x


def _compute_capability(t: Tensor) -> int:
    """Of the tensor's device: 90 for the target "sm_90a"."""
    return int(t.device._target.strip("sm_af"))


def _rows_aligned(*arrays: Tensor) -> bool:
    """Whether every row of each array starts on a multiple of `_CHUNK` bytes."""
    return not any((t.gpu_address | t.shape[-1] * t.dtype.itemsize) % _CHUNK for t in arrays)


def _next_power_of_two(n: int) -> int:
    """The smallest that is at least `n`."""
    return 1 << (n - 1).bit_length()
