"""Plans the dispatch of matmul.cu, the tuned product of 16-bit operands on sm_90a."""

from typing import NamedTuple

from ferrule._dtypes import i32
from ferrule.ops._cuda_kernels import BUILDER
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._problems import MatmulProblem
from ferrule.ops._tuned import matvec_defines

_STEP = 64  # kStep
_STAGED_BYTES = 64 * 40 * 4  # a consumer's rows of kStagedPitch
_SHARED_BYTES = 227 << 10

# What an H100 takes, in microseconds.
_LEAST_STEP = 0.16
_PER_LOADED_ROW = 1.3e-3  # of a step, through one multiprocessor's port
_PER_FETCHED_ROW = 4e-5  # of a step of the weights, from memory
_PER_SUM_AND_STEP = 2.2e-5
_PER_RESULT = 1e-4
_CLUSTER_SUM, _PER_SHARED_SUM = 0.6, 2.5e-4


class _Tiling(NamedTuple):
    rows: int
    width: int  # the columns of all the matrices together
    splits: int = 1

    @property
    def consumers(self) -> int:
        return ceil_div(self.rows, 64)

    def tiles(self, rows: int, width: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(width, self.width)

    def shared_bytes(self, stages: int) -> int:
        stage = (self.rows + self.width) * 2 * _STEP + 16  # with its two barriers
        return stages * stage + self.consumers * _STAGED_BYTES


_TILINGS = (
    *(_Tiling(128, width) for width in (256, 192, 144, 128, 96, 64)),
    *(_Tiling(64, width) for width in (128, 64, 32)),
    *(_Tiling(64, 64, splits) for splits in (2, 4)),
)


def _choose(rows: int, width: int, steps: int, matrices: int, sms: int) -> _Tiling:
    def microseconds(t: _Tiling) -> float:
        tiles, sums = t.tiles(rows, width), t.rows * t.width
        step = max(_LEAST_STEP, _PER_LOADED_ROW * (t.rows + t.width), _PER_SUM_AND_STEP * sums)
        tile = ceil_div(steps, t.splits) * step + _PER_RESULT * sums
        work = max(ceil_div(tiles * t.splits, sms) * tile, _PER_FETCHED_ROW * width * steps)
        return work + (_CLUSTER_SUM + _PER_SHARED_SUM * sums / t.splits if t.splits > 1 else 0)

    def fitted(t: _Tiling) -> _Tiling:
        """Few rows need only their own bytes in a stage."""
        return t._replace(rows=min(t.rows, ceil_div(rows, 16) * 16)) if t.width >= 64 else t

    return min(
        (
            fitted(t)
            for t in _TILINGS
            if t.width % (16 * matrices) == 0 and t.splits <= steps and t.rows < rows + 64
        ),
        key=microseconds,
    )


def _count_stages(t: _Tiling, steps: int) -> int:
    """Half of the shared memory leaves room for a cluster of four, or for the next kernel."""
    is_brief = t.splits == 4 or (steps <= 16 and t.rows + t.width <= 192)
    room = _SHARED_BYTES // 2 - 1024 if is_brief else _SHARED_BYTES
    return max(stages for stages in range(2, 13) if t.shared_bytes(stages) <= room)


def matmul(p: MatmulProblem) -> GroupDispatch:
    """x has the type of the weights, and no norm."""
    from ferrule._compile.emit.cuda_tiles.wgmma import Instruction  # here, as it loads the emitter

    (rows, depth), columns, matrices = p.x.shape, p.w.shape[0], 1 if p.up is None else 2
    sms, steps = p.x.device.limits.compute_units, ceil_div(depth, _STEP)
    t = _choose(rows, columns * matrices, steps, matrices, sms)
    stages, tile_columns = _count_stages(t, steps), t.width // matrices
    # Many sums need the registers that only a whole producer warpgroup can hand over.
    threads = 384 if t.consumers == 2 and t.width > 128 else 128 * t.consumers + 32
    product = Instruction(p.x.dtype, t.width, False, a_k_major=True, b_k_major=True)
    x, w, _, up, _, _, bias, residual, out = p.matvec_arrays()
    kernel = BUILDER.build(
        "matmul_streamed",
        ("formats.h", "epilogue.h", "cluster.h", "matmul.cu"),
        arrays := [x, w, up, bias, residual, out],
        (i32, i32, i32),
        matvec_defines(p)
        | {"ROWS": t.rows, "COLUMNS": tile_columns, "CONSUMERS": t.consumers, "THREADS": threads}
        | {"STAGES": stages, "SPLITS": t.splits, "SHARED_BYTES": t.shared_bytes(stages)}
        | {"PRODUCT": product.name, "PRODUCT_DEFINITION": product.definition().replace("\n", " ")}
        | {"LIMITED": True},
        aligned=(x, w, up, residual, out),
        early=(w, up),
        box_rows=(t.rows, tile_columns, tile_columns),
        workgroup_size=threads,
        dynamic_shared=1,
        cuda_awaits=True,
    )
    tiles = t.tiles(rows, columns * matrices)
    grid = t.splits, tiles if t.splits > 1 else min(tiles, sms)
    args = [*arrays, columns, steps, p.live_rows]
    return GroupDispatch(kernel, args, grid, [t.shared_bytes(stages)])
