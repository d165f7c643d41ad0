"""Plans a product on tiles: its tiling, the copies that pay, and the dispatches of its batch."""

import itertools
import math
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from ferrule._dtypes import DType, f32, i8, i32
from ferrule._runtime.arrays import Tensor
from ferrule._runtime.strides import Layout, merged
from ferrule.ops import _tile_matmul
from ferrule.ops._dispatches import GroupDispatch, ThreadDispatch, ceil_div
from ferrule.ops._elementwise import cast_dispatch
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import launch_copy, packed, packed_output
from ferrule.ops._plans import Plan
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._rows import launch_rms_norm
from ferrule.ops._tile_matmul import Epilogue
from ferrule.ops._tilings import TILINGS, Product, Tiling
from ferrule.ops._weights import Weights

_READS_THAT_REPAY_PACKING = 4

Scale: TypeAlias = Tensor | Scalar | float


class TileProblem(NamedTuple):
    """`out = activation(rms_norm(x) @ w.T * scales + bias) + residual`. `out` is not empty.

    `x` is (..., M, K), `w` is (..., N, K), and their leading axes broadcast to those of `out`.
    """

    x: Tensor
    weights: list[Weights]  # one matrix, or the gate's and then `up`
    out: Tensor
    limit: RowLimit
    precision: str = "exact"
    norm: tuple[Tensor, Scalar] | None = None  # the weights and `eps`
    scales: tuple[Scale, Scale] | None = None  # for the rows and for the columns
    bias: Tensor | None = None
    activation: str | None = None
    residual: Tensor | None = None

    @property
    def is_batched(self) -> bool:
        return len(self.weights[0].shape) > 2


def launch_tiles(plan: Plan, p: TileProblem) -> None:
    tiling = TILINGS[plan.device.backend](_product(plan, p))
    rows, columns = _batch_and_rows(p)[1], p.out.shape[-1]
    x = _prepared_x(plan, p, tiling, reads=ceil_div(columns, tiling.columns))
    weights = [_prepared_weights(plan, w, tiling, ceil_div(rows, tiling.rows)) for w in p.weights]
    # Rows that need several strides would each read the weights again, as a batch does.
    residual, packs_out = p.residual, not (p.is_batched or _is_matrix(p.out))
    if residual is not None and not (p.is_batched or _is_matrix(residual)):
        residual = packed(plan, residual, p.limit)
    with packed_output(plan, p.out, p.limit) if packs_out else nullcontext(p.out) as out:
        for part, rows_before in _parts(
            p._replace(x=x, weights=weights, residual=residual, out=out)
        ):
            _launch(plan, part, tiling, rows_before)


def _product(plan: Plan, p: TileProblem) -> Product:
    device = plan.device
    return Product(
        *_batch_and_rows(p),
        columns=p.out.shape[-1],
        depth=p.x.shape[-1],
        x=p.x.dtype,
        w=p.weights[0].format,
        out=p.out.dtype,
        normed=p.norm is not None,
        gated=len(p.weights) > 1,
        precision=p.precision,
        method=device._tile_method,
        compute_units=device.limits.compute_units,
    )


def _batch_and_rows(p: TileProblem) -> tuple[int, int]:
    *batch, rows = _merged_axes(p) if p.is_batched else (math.prod(p.out.shape[:-1]),)
    return math.prod(batch), rows


# Operands


def _prepared_x(plan: Plan, p: TileProblem, tiling: Tiling, reads: int) -> Tensor:
    """x, or what one more dispatch makes of it: normalised, rounded or packed."""
    x = p.x
    # The limit counts the rows of a whole batch, which may share those of x.
    limit = p.limit if x.shape[:-1] == p.out.shape[:-1] else None
    if not x.size:
        return x
    if p.norm is not None:
        normed = _aligned_scratch(plan, x.shape, tiling.operand, tiling)
        weight, eps = p.norm
        launch_rms_norm(plan, x, weight, normed, eps, limit)
        return normed
    if tiling.converts_x and tiling.operand not in (x.dtype, f32):
        rounded = _aligned_scratch(plan, x.shape, tiling.operand, tiling)
        plan.launch(cast_dispatch(x, rounded, limit))
        return rounded
    if _repays_packing(x, tiling, reads) or not (p.is_batched or _is_matrix(x)):
        return _packed_rows(plan, x, tiling, limit)
    return x


def _prepared_weights(plan: Plan, w: Weights, tiling: Tiling, reads: int) -> Weights:
    if w.is_quantized or not _repays_packing(w.data, tiling, reads):
        return w
    data = _packed_rows(plan, w.data, tiling, None)
    return w._replace(data=data, scales=data)


def _repays_packing(t: Tensor, tiling: Tiling, reads: int) -> bool:
    layouts = [t, _transposed(t)] if tiling.loads_columns else [t]
    is_fast = any(has_aligned_rows(layout, tiling.alignment) for layout in layouts)
    return reads >= _READS_THAT_REPAY_PACKING and t.size > 0 and not is_fast


def has_aligned_rows(t: Tensor, alignment: int) -> bool:
    steps = (step for step, extent in zip(t.strides[:-1], t.shape, strict=False) if extent > 1)
    return _has_contiguous_rows(t) and not any(n % alignment for n in (t.gpu_address, *steps))


def _has_contiguous_rows(t: Tensor) -> bool:
    return t.shape[-1] <= 1 or t.strides[-1] == t.dtype.itemsize


def _packed_rows(plan: Plan, t: Tensor, tiling: Tiling, limit: RowLimit | None) -> Tensor:
    copy = _aligned_scratch(plan, t.shape, t.dtype, tiling)
    if t.is_contiguous and copy.is_contiguous:
        plan.launch(cast_dispatch(t, copy, limit))
    else:
        launch_copy(plan, t, copy, limit)
    return copy


def _aligned_scratch(plan: Plan, shape: tuple[int, ...], dtype: DType, tiling: Tiling) -> Tensor:
    multiple = ceil_div(tiling.alignment, dtype.itemsize)
    pitch = ceil_div(shape[-1], multiple) * multiple
    return plan.scratch((*shape[:-1], pitch), dtype)[..., : shape[-1]]


def _is_matrix(t: Tensor) -> bool:
    """Whether one stride reaches all the rows."""
    return len(merged(Layout(t.shape[:-1], t.strides[:-1]))[0].shape) <= 1


def _transposed(t: Tensor) -> Tensor:
    return t.permute(*range(t.ndim - 2), t.ndim - 1, t.ndim - 2)


# Batches


def _broadcast(t: Tensor, p: TileProblem) -> Tensor:
    return t.broadcast_to((*p.out.shape[:-2], *t.shape[-2:]))


def _merged_axes(p: TileProblem) -> tuple[int, ...]:
    """The fewest axes that count the rows of `out`. The last counts rows that share weights."""
    shape = p.out.shape[:-1]
    planes = [_broadcast(t, p) for w in p.weights for t in (w.data, w.scales)]
    others = [_broadcast(t, p) for t in (p.x, p.out, p.residual) if t is not None]
    layouts = merged(
        *(Layout(shape, (*t.strides[:-2], 0)) for t in planes),
        *(Layout(shape, t.strides[:-1]) for t in others),
    )
    axes = layouts[0].shape
    shares_weights = axes and not any(layout.strides[-1] for layout in layouts[: len(planes)])
    return axes if shares_weights else (*axes, 1)


def _parts(p: TileProblem) -> list[tuple[TileProblem, int]]:
    """Problems whose matrices have four axes, each with the number of rows before it.

    There is one, unless the batch needs more than two strides.
    """
    *batch, rows = _merged_axes(p)
    batch = [1] * (2 - len(batch)) + batch

    def matrices(t: Tensor) -> Tensor:
        return _broadcast(t, p).reshape(*batch, rows, t.shape[-1])

    def plane(t: Tensor) -> Tensor:
        sharing = rows // p.out.shape[-2]  # products of the batch that have become rows
        return _broadcast(t, p).reshape(*batch, sharing, *t.shape[-2:])[..., 0, :, :]

    def part(index: tuple[int, ...]) -> TileProblem:
        return p._replace(
            x=matrices(p.x)[index],
            weights=[w.viewed(lambda t: plane(t)[index]) for w in p.weights],
            residual=None if p.residual is None else matrices(p.residual)[index],
            out=matrices(p.out)[index],
        )

    indices = itertools.product(*map(range, batch[:-2]))
    return [(part(index), n * batch[-2] * batch[-1] * rows) for n, index in enumerate(indices)]


# Dispatches


def _launch(plan: Plan, p: TileProblem, tiling: Tiling, rows_before: int) -> None:
    *batch, rows, columns = p.out.shape
    depth, gated, limit = p.x.shape[-1], len(p.weights) > 1, p.limit
    steps = ceil_div(max(depth, 1), tiling.splits * tiling.depth)
    splits = ceil_div(max(depth, 1), steps * tiling.depth)
    # A dot of f32 rounds as it adds, so it may take a whole run. A narrower one may truncate.
    is_one_run = steps <= (tiling.run if tiling.operand is f32 else 1)
    counts = [limit.rows, limit.count, rows_before]

    def multiply(p: TileProblem, out: Tensor, limits_store: bool) -> None:
        x, x_storage = _stored(p.x)
        planes, storages = zip(*map(_stored_weights, (p.weights[0], p.weights[-1])), strict=True)
        epilogue, arrays, numbers = _epilogue(p, x, tiling.weights_left)
        kernel = _tile_matmul.matmul.specialize(
            tile=(tiling.rows, tiling.columns, tiling.depth),
            operand=tiling.operand,
            storage=(x_storage, *storages),
            run=0 if is_one_run else tiling.run,
            stages=tiling.stages,
            weights_left=tiling.weights_left,
            is_split=splits > 1,
            epilogue=epilogue,
            limited=limit.limited,
            workgroup_size=tiling.threads,
        )
        out = _transposed(out) if tiling.weights_left and not limits_store else out
        args = [x, *planes[0], *planes[1], *arrays, out, *numbers, *counts]
        tiles = math.prod(batch) * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
        band = min(tiling.band, ceil_div(rows, tiling.rows))
        work = tiles * splits * steps * tiling.rows * tiling.columns * tiling.depth * len(p.weights)
        args += batch[1], splits, steps, band
        plan.launch(GroupDispatch(kernel, args, tiles * splits, work=work))

    if splits == 1:
        return multiply(p, p.out, limit.limited)
    shape = splits * (1 + gated), math.prod(batch), rows, columns
    parts = plan.scratch(shape, i32 if tiling.operand is i8 else f32)
    multiply(TileProblem(p.x, p.weights, p.out, limit), parts, limits_store=False)
    epilogue, arrays, numbers = _epilogue(p, parts, transposes=False)
    kernel = _tile_matmul.add_splits.specialize(epilogue=epilogue, limited=limit.limited)
    plan.launch(ThreadDispatch(kernel, [parts, *arrays, p.out, *numbers, *counts], p.out.size))


def _unbroadcast(*planes: Tensor) -> list[Tensor]:
    """Shortens a batch's broadcast axes to 1, which keeps the operand's size within an i32."""
    key = tuple(slice(None if any(t.strides[axis] for t in planes) else 1) for axis in (0, 1))
    return [t[key] for t in planes]


def _stored(t: Tensor) -> tuple[Tensor, str]:
    """A dense operand as the kernel loads it, and the name of that storage."""
    (t,) = _unbroadcast(t)
    if _has_contiguous_rows(t) or not _has_contiguous_rows(_transposed(t)):
        return t, "rows"
    return _transposed(t), "columns"


def _stored_weights(w: Weights) -> tuple[tuple[Tensor, ...], str]:
    if w.is_quantized:
        return tuple(_unbroadcast(w.data, w.scales)), "quantized"
    data, storage = _stored(w.data)
    return (data, data), storage


def _epilogue(
    p: TileProblem, unused: Tensor, transposes: bool
) -> tuple[Epilogue, list[Tensor], list[Scalar | float]]:
    """The constant and the arguments of a kernel's epilogue. `unused` stands in for absent ones."""
    row_scale, column_scale = p.scales or (1.0, 1.0)
    epilogue = Epilogue(
        scaled=p.scales is not None,
        has_row_scales=isinstance(row_scale, Tensor),
        has_column_scales=isinstance(column_scale, Tensor),
        biased=p.bias is not None,
        activation=p.activation,
        gated=len(p.weights) > 1,
        adds=p.residual is not None,
    )
    *_, rows, columns = p.out.shape

    def vector(t: Scale | None, length: int, is_row: bool) -> Tensor:
        if not isinstance(t, Tensor):
            return unused[0, 0]
        whole = t.broadcast_to((length,))
        return whole[None] if is_row != transposes else whole[:, None]

    residual = p.residual
    if residual is not None and transposes:
        residual = _transposed(residual)
    arrays = [
        vector(row_scale, rows, is_row=False),
        vector(column_scale, columns, is_row=True),
        vector(p.bias, columns, is_row=True),
        unused if residual is None else residual,
    ]
    return (
        epilogue,
        arrays,
        [1.0 if isinstance(s, Tensor) else s for s in (row_scale, column_scale)],
    )
