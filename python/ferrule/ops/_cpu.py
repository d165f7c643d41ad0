"""Plans the dispatches of the CPU's tuned products. Each workgroup is one call of a C function."""

from typing import NamedTuple

from ferrule._dtypes import BLOCK, bf16, f32, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._plans import Plan
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._tuned import FORMAT_MACROS, KernelBuilder, matvec_defines
from ferrule.ops._weights import Weights

BUILDER = KernelBuilder("cpu", FORMAT_MACROS)
PARALLEL_COST = 1 << 16  # a NativeKernel `cost` so high that workgroups go to the worker threads

_MAX_LANES = 16  # f32 elements in the widest vector, AVX-512's
_MAX_DEPTH = 32768  # the longest row of x that matvec.c has room for on its stack
# A workgroup's weights. Small workgroups balance well, but each of matvec.c converts x for itself.
_MATVEC_GROUP_BYTES, _BATCH_GROUP_BYTES = 512 << 10, 128 << 10
_MATVEC_HEADERS = "vector.h", "weights.h", "staging.h"
_STAGE_COST = PARALLEL_COST // 8  # so that eight rows, or pieces, go to the worker threads
_STAGE_PIECE = 512  # elements of a lone row in one workgroup of stage_batch.c
_AMX_SIDE = 16  # rows in a register
_MAX_ROWS_BESIDE_AMX = 12  # for f32 dots, where tiles would multiply on AMX


class _Dots(NamedTuple):
    """A way for matvec_batch.c to multiply. kernels/cpu/ops/batch.h describes its header."""

    kernel: str
    headers: tuple[str, ...]
    most_rows: int  # of x in a batch, for which the weights are read once
    widest_strip: int  # STRIP, with the widest vectors
    rows_together: int = 1  # a batch has room for a multiple of this many
    block_words: int = BLOCK  # the room for a block of x, in f32
    spare_blocks: int = 0  # more room in each batch, for the ring of byte_row.h


_FLOATS = _Dots("matvec_floats", ("float_dots.h",), 32, _MAX_LANES)
_BYTES = _Dots(
    "matvec_bytes",
    ("byte_codes.h", "byte_row.h", "byte_dots.h"),
    32,
    2 * _MAX_LANES,
    spare_blocks=2 * _MAX_LANES,
)
_AMX = _Dots(
    "matvec_amx", ("../amx_instructions.h", "amx_dots.h"), 128, 2 * _AMX_SIDE, _AMX_SIDE, BLOCK // 2
)


def matvec(p: MatmulProblem) -> GroupDispatch | None:
    if not _is_one_short_row(*p.x.shape):
        return None
    columns, depth = p.w.shape
    arrays, share = p.matvec_arrays(), _columns_per_group(p, _MATVEC_GROUP_BYTES, _MAX_LANES)
    kernel = BUILDER.build(
        "matvec_vectors",
        (*_MATVEC_HEADERS, "nibbles.h", "epilogue.h", "matvec.c"),
        arrays,
        (i32, i32, f32, i32, i32),
        matvec_defines(p) | {"MAX_DEPTH": _MAX_DEPTH},
        workgroup_size=1,
        cost=PARALLEL_COST,
    )
    args = [*arrays, columns, depth, p.eps, share, p.live_rows]
    return GroupDispatch(kernel, args, (ceil_div(columns, share), 1))


def suits_batch_matvec(x: Tensor, weights: list[Weights], precision: str) -> bool:
    w, depth = weights[0], x.shape[-1]
    rows, dots = x.size // depth, _dots_for(w, precision)
    if dots is _BYTES:  # these take half the instructions of floats or fewer
        return True
    most_rows = dots.most_rows  # past one batch, tiles are faster though they pack the weights
    if dots is _FLOATS and _has_amx_for(w) and (precision == "fast" or x.dtype is bf16):
        most_rows = _MAX_ROWS_BESIDE_AMX
    return rows <= most_rows and not _is_one_short_row(rows, depth)


def launch_batch_matvec(plan: Plan, p: MatmulProblem) -> None:
    """Two dispatches, of which the first converts x."""
    (rows, depth), columns, dots = p.x.shape, p.w.shape[0], _dots_for(p.w, p.precision)
    batches = ceil_div(rows, dots.most_rows)
    height = ceil_div(rows, batches * dots.rows_together) * dots.rows_together
    pitch = (height * ceil_div(depth, BLOCK) + dots.spare_blocks) * dots.block_words  # in f32
    staged, layout = plan.scratch((batches, pitch), f32), (height, pitch, p.live_rows)
    x, *weights, norm, bias, residual, out = p.matvec_arrays()
    headers = (*_MATVEC_HEADERS, "batch.h", *dots.headers)
    defines = matvec_defines(p) | {"MAX_ROWS": dots.most_rows}

    # Each kernel gets only the options that change it, so that fewer kernels are compiled.
    stage_defines = {name: defines[name] for name in ("X", "NORM", "NORMED", "MAX_ROWS")}
    stage = BUILDER.build(
        "stage_batch",
        (*headers, "stage_batch.c"),
        [x, norm, staged],
        (i32, i32, f32, i32, i32, i32),
        stage_defines | {"W": defines["W"] if dots is _BYTES or p.w.format == "int4" else "F32"},
        workgroup_size=1,
        cost=_STAGE_COST,
    )
    arrays = [staged, *weights, bias, residual, out]
    multiply = BUILDER.build(
        dots.kernel,
        (*headers, "epilogue.h", "matvec_batch.c"),
        arrays,
        (i32,) * 6,
        defines | {"X": "F32", "NORM": "F32", "NORMED": False, "LIMITED": True},
        workgroup_size=1,
        cost=PARALLEL_COST,
    )
    share = _columns_per_group(p, _BATCH_GROUP_BYTES, dots.widest_strip)
    args = [*arrays, columns, depth, share, *layout]
    piece = _STAGE_PIECE if rows == 1 else depth
    plan.launch(
        GroupDispatch(
            stage, [x, norm, staged, depth, piece, p.eps, *layout], (rows, ceil_div(depth, piece))
        ),
        GroupDispatch(multiply, args, (ceil_div(columns, share), batches)),
    )


def _dots_for(w: Weights, precision: str) -> _Dots:
    if precision == "fast" and w.format in ("int8", "int4"):
        return _BYTES
    fills_registers = w.shape[0] % _AMX_SIDE == 0 and w.shape[1] % BLOCK == 0
    return _AMX if precision == "fast" and fills_registers and _has_amx_for(w) else _FLOATS


def _has_amx_for(w: Weights) -> bool:
    return w.format == "bf16" and w.data.device._tile_method == "amx"


def _is_one_short_row(rows: int, depth: int) -> bool:
    return rows == 1 and depth <= _MAX_DEPTH


def _columns_per_group(p: MatmulProblem, most_bytes: int, multiple: int) -> int:
    """Gives each worker the same number of workgroups, with about `most_bytes` or fewer each."""
    columns, workers = p.w.shape[0], p.x.device.limits.compute_units
    nbytes = p.w.data.nbytes * (1 if p.up is None else 2)
    groups = workers * ceil_div(nbytes, most_bytes * workers)
    return ceil_div(columns, groups * multiple) * multiple
