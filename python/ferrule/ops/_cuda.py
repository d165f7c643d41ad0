"""Plans the dispatches of the tuned CUDA matvecs, which need sm_80 or later."""

import itertools
from typing import NamedTuple

from ferrule._dtypes import BLOCK, DType, bf16, f32, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops._cuda_kernels import BUILDER, compute_capability, next_power_of_two, rows_aligned
from ferrule.ops._cuda_matmul import matmul
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._elementwise import cast_dispatch
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._rows import launch_rms_norm
from ferrule.ops._tuned import ALIGNMENT, matvec_defines
from ferrule.ops._weights import Weights

_MATVEC_HEADERS = "formats.h", "epilogue.h", "matvec.h"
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

# The tuning of matvec_held.cu.
_MAX_HELD_ROWS = 64
_MAX_HELD_BLOCKS = 16  # of a strip, in a warp: 128 registers
_MAX_HELD_TILES = 8  # of 16 by 8 sums, in a warp: under 48 KiB of shared memory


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
    rounds: int  # ROUNDS: the batches of a team, or 0 if there are more than two
    groups_per_sm: int  # RESIDENT: limits a thread's registers so that this many workgroups fit
    rows_per_group: int
    groups: int  # for each row of x
    prefetch_rows: int  # how many of its rows a workgroup prefetches before it may read x
    shared_bytes: int


def _plan_matvec(columns: int, depth: int, row_bytes: int, matrices: int, sms: int) -> _MatvecPlan:
    """`matrices` is 2 for a gated product, and `sms` counts the device's multiprocessors."""
    warps = _THREADS // _WARP
    warps_per_row = min(next_power_of_two(ceil_div(depth, _WARP * _X_PER_THREAD)), warps)

    # For a small matrix, one workgroup on each multiprocessor leaves room there for the next
    # kernel to start prefetching.
    groups_per_wave = sms * (_GROUPS_PER_SM if matrices * columns * depth >= _LARGE_MATRIX else 1)
    waves = ceil_div(columns, groups_per_wave * _THREADS)
    rows_per_group = ceil_div(columns, groups_per_wave * waves)
    groups = ceil_div(columns, rows_per_group)

    chunks_per_thread = ceil_div(row_bytes, _WARP * warps_per_row * _CHUNK)  # of one row
    rows_wanted = ceil_div(_CHUNKS_PER_BATCH, chunks_per_thread * matrices)
    rows_per_team = ceil_div(rows_per_group, warps // warps_per_row)
    rows_per_batch = next_power_of_two(min(rows_wanted, rows_per_team))
    rounds = ceil_div(rows_per_team, rows_per_batch)

    return _MatvecPlan(
        warps_per_row=warps_per_row,
        rows_per_batch=rows_per_batch,
        rounds=rounds if rounds <= 2 else 0,
        # A thread with more than `_X_PER_THREAD` elements of x needs the extra registers.
        groups_per_sm=_GROUPS_PER_SM if depth <= _X_PER_THREAD * _THREADS else 1,
        rows_per_group=rows_per_group,
        groups=groups,
        prefetch_rows=_PREFETCHED_WEIGHTS // (groups * matrices * depth),
        shared_bytes=ceil_div(depth, 4 * _QUADS_PER_LINE) * (_QUADS_PER_LINE + 1) * _CHUNK,
    )


def matvec(p: MatmulProblem) -> GroupDispatch | None:
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    x, data, scales, up_data, up_scales, norm, *_ = arrays = p.matvec_arrays()
    if (
        compute_capability(x) < 80
        or depth > _MAX_X_PER_THREAD * _THREADS
        or not rows_aligned(x, data, up_data, norm)
    ):
        return None
    matrices, sms = 1 if p.up is None else 2, x.device.limits.compute_units
    plan = _plan_matvec(columns, depth, data.nbytes // columns, matrices, sms)
    defines = matvec_defines(p) | {
        "DEPTH": depth,
        "THREADS": _THREADS,
        "SPLIT": plan.warps_per_row,
        "BATCH": plan.rows_per_batch,
        "ROUNDS": plan.rounds,
        "RESIDENT": plan.groups_per_sm,
    }
    kernel = BUILDER.build(
        "matvec_streamed",
        (*_MATVEC_HEADERS, "matvec.cu"),
        arrays,
        (i32, f32, i32, i32, i32),
        defines,
        aligned=(x, data, up_data, norm),
        early=(data, scales, up_data, up_scales, p.norm, p.bias),
        workgroup_size=_THREADS,
        dynamic_shared=1,
        cuda_awaits=True,
    )
    args = [*arrays, columns, p.eps, plan.rows_per_group, plan.prefetch_rows, p.live_rows]
    return GroupDispatch(kernel, args, (plan.groups, rows), [plan.shared_bytes])


def suits_batch_matvec(x: Tensor, weights: list[Weights], precision: str) -> bool:
    if precision != "fast" or x.size <= x.shape[-1] or compute_capability(x) < 80:
        return False
    if not rows_aligned(*(w.data for w in weights)):
        return False
    if weights[0].is_quantized:
        return _suits_codes(x, weights)
    is_narrow = weights[0].format in ("f16", "bf16")
    return is_narrow and (_plan_held(x, weights) is not None or _suits_matmul(x, weights))


def launch_batch_matvec(plan: Plan, p: MatmulProblem) -> None:
    if p.w.is_quantized:
        return _launch_codes(plan, p)
    (rows, depth), weights = p.x.shape, [p.w] if p.up is None else [p.w, p.up]
    held = _plan_held(p.x, weights)
    # With more of x in a workgroup, matmul.cu is the faster, even if a norm costs it a dispatch.
    if held and ((rows <= 32 and held.octets * depth <= 2048) or not _suits_matmul(p.x, weights)):
        _launch_held(plan, p, held)
    else:
        _launch_matmul(plan, p)


def _suits_matmul(x: Tensor, weights: list[Weights]) -> bool:
    return x.device._target == "sm_90a" and x.is_contiguous and weights[0].shape[0] % _STRIP == 0


def _launch_matmul(plan: Plan, p: MatmulProblem) -> None:
    if p.norm is not None or p.x.dtype is not p.w.data.dtype or not rows_aligned(p.x):
        p = _with_prepared_x(plan, p, p.w.data.dtype)
    # The kernel moves quads of the result, so a tensor that starts elsewhere goes through scratch.
    limit, out = RowLimit(p.live_rows, len(p.x)), p.out
    if p.residual is not None and not rows_aligned(p.residual):
        aligned = plan.scratch(out.shape, p.residual.dtype)
        plan.launch(cast_dispatch(p.residual, aligned, limit))
        p = p._replace(residual=aligned)
    if rows_aligned(out):
        return plan.launch(matmul(p))
    aligned = plan.scratch(out.shape, out.dtype)
    plan.launch(matmul(p._replace(out=aligned)), cast_dispatch(aligned, out, limit))


class _HeldPlan(NamedTuple):
    """How matvec_held.cu divides its work."""

    octets: int
    strips: int
    warps: int


def _plan_held(x: Tensor, weights: list[Weights]) -> _HeldPlan | None:
    """Of the plans with one wave of workgroups, the one in which each reads the least of x."""
    rows, (columns, depth) = x.size // x.shape[-1], weights[0].shape
    matrices, sms = len(weights), x.device.limits.compute_units
    if rows > _MAX_HELD_ROWS or depth % BLOCK:
        return None
    blocks_per_warp = ceil_div(depth // BLOCK, _THREADS // _WARP)
    for octets, strips in itertools.product((1, 2, 4, 8), repeat=2):
        groups = ceil_div(columns, _STRIP * strips) * ceil_div(rows, 8 * octets)
        fits_registers = matrices * strips * blocks_per_warp <= _MAX_HELD_BLOCKS
        if groups <= sms and fits_registers and matrices * strips * octets <= _MAX_HELD_TILES:
            return _HeldPlan(octets, strips, ceil_div(depth // BLOCK, blocks_per_warp))
    return None


def _launch_held(plan: Plan, p: MatmulProblem, held: _HeldPlan) -> None:
    has_range = p.norm is None or p.w.format == "bf16"
    if not (has_range and rows_aligned(p.x, p.x if p.norm is None else p.norm)):
        p = _with_prepared_x(plan, p, p.w.data.dtype)
    rows, (columns, depth) = len(p.x), p.w.shape
    x, data, _, up_data, _, norm, *epilogue = p.matvec_arrays()
    arrays, threads = [x, data, up_data, norm, *epilogue], held.warps * _WARP
    sizes = {"DEPTH": depth, "THREADS": threads, "STRIPS": held.strips, "OCTETS": held.octets}
    kernel = BUILDER.build(
        "matvec_held",
        (*_MATVEC_HEADERS, "matvec_held.cu"),
        arrays,
        (i32, f32, i32),
        matvec_defines(p) | sizes | {"LIMITED": True},
        aligned=(x, data, up_data, norm),
        early=(data, up_data, p.norm, p.bias),
        workgroup_size=threads,
        cuda_awaits=True,
    )
    grid = ceil_div(columns, _STRIP * held.strips), ceil_div(rows, 8 * held.octets)
    plan.launch(GroupDispatch(kernel, [*arrays, columns, p.eps, p.live_rows], grid))


def _suits_codes(x: Tensor, weights: list[Weights]) -> bool:
    (columns, depth), rows = weights[0].shape, x.size // x.shape[-1]
    # Only tiles share a long row among workgroups, which pays with few columns or with many rows.
    if rows <= 16:
        longest = 32768 if columns * len(weights) >= 2048 else 4096
    else:
        longest = 4096 if columns * len(weights) >= 4096 else 2048
    return rows <= _MAX_BATCH_ROWS and depth <= longest


def _plan_codes(p: MatmulProblem, matrices: int, sms: int) -> tuple[int, int]:
    """A workgroup's strips of each matrix, and its warps. Measured on sm_90."""
    rows, (columns, row_bytes) = len(p.x), p.w.data.shape
    # With a tall x, a step loads about as many bytes of x as of codes, even for four strips.
    is_tall = rows > (8 if p.w.format == "int4" else 16)
    # The strips of all the matrices, if each multiprocessor is to have one workgroup.
    strips = matrices * next_power_of_two(ceil_div(columns, _STRIP * sms))
    if strips > 4:  # small workgroups share a multiprocessor, and hide each other's start and end
        strips = 4 if is_tall else 2
        warps = 4
    else:  # with 16 warps a thread has 128 registers, which is too few for the larger steps
        warps = 8 if strips == 4 or rows > 16 or (is_tall and strips == 2) else 16
    steps = ceil_div(row_bytes, _STEP_BYTES)
    return strips // matrices, min(warps, next_power_of_two(max(steps, 2)))


def _launch_codes(plan: Plan, p: MatmulProblem) -> None:
    if p.norm is not None or p.x.dtype is f32 or not rows_aligned(p.x):
        p = _with_prepared_x(plan, p, bf16 if p.x.dtype is f32 else p.x.dtype)
    (rows, depth), columns = p.x.shape, p.w.shape[0]
    matrices, sms = 1 if p.up is None else 2, plan.device.limits.compute_units
    strips, warps = _plan_codes(p, matrices, sms)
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
    kernel = BUILDER.build(
        "matvec_codes",
        (*_MATVEC_HEADERS, "matvec_batch.cu"),
        arrays,
        (i32,) * 3,
        defines,
        aligned=(x, data, up_data),
        workgroup_size=warps * _WARP,
        dynamic_shared=1,
        cuda_awaits=True,
    )
    prefetch_rows = _PREFETCHED_WEIGHTS // (groups * matrices * depth)
    args = [*arrays, columns, prefetch_rows, p.live_rows]
    plan.launch(GroupDispatch(kernel, args, groups, [shared_bytes]))


def _with_prepared_x(plan: Plan, p: MatmulProblem, dtype: DType) -> MatmulProblem:
    """The problem that is left once a dispatch has normalised, rounded and aligned x."""
    x = plan.scratch(p.x.shape, dtype)
    limit = RowLimit(p.live_rows, len(x))
    if p.norm is None:
        plan.launch(cast_dispatch(p.x, x, limit))
    else:
        launch_rms_norm(plan, p.x, p.norm, x, p.eps, limit)
    return p._replace(x=x, norm=None)
