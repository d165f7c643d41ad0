"""How each backend divides a matrix product into tiles. Every choice that is tuned is here.

Each function is pure, and any tiling that fits the device gives a right result. Each distinct
tiling is a kernel to compile, so the functions choose among a few.
"""

from collections.abc import Callable
from typing import NamedTuple

from ferrule._compile.compiler import SCALAR
from ferrule._dtypes import DType, bf16, f16, f32, i8
from ferrule.ops._dispatches import ceil_div
from ferrule.ops._helpers import RUN

_NARROW = {"f16": f16, "bf16": bf16}


class Product(NamedTuple):
    """What a tiling may depend on: `batch` products of x (rows, depth) and w (columns, depth)."""

    batch: int
    rows: int
    columns: int
    depth: int
    x: DType
    w: str  # a `Weights.format`
    out: DType
    normed: bool
    gated: bool
    precision: str
    method: str  # the compiler's `tile_method`
    compute_units: int

    @property
    def is_quantized(self) -> bool:
        return self.w not in ("f32", "f16", "bf16", "i8")

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)


class Tiling(NamedTuple):
    """A workgroup computes `rows` x `columns` of the result, in steps of `depth` terms."""

    rows: int
    columns: int
    depth: int
    threads: int
    operand: DType  # the type in which tiles are multiplied
    # The steps that are summed before the total takes them with compensation. With 0 the dot
    # takes the whole sum.
    run: int = 0
    stages: int | None = None  # for `fr.tile_stages`
    splits: int = 1  # the workgroups that share one tile's sum (split-K)
    weights_left: bool = False  # the kernel computes out.T = w @ x.T
    band: int = 8  # consecutive workgroups go down this many tiles, so their operands meet in cache
    converts_x: bool = True  # a dispatch of its own rounds x to a 16-bit `operand`
    # Loads are fast only from rows that start on a multiple of this many bytes, or from such
    # columns if `loads_columns`. Any other operand is packed first, if many workgroups read it.
    alignment: int = 1
    loads_columns: bool = True


def _operand(p: Product, gains_by_rounding: bool) -> DType:
    if p.x is i8:
        return i8
    if p.precision == "fast" and gains_by_rounding:
        return _NARROW.get(p.w) or _NARROW.get(p.x.name, bf16)
    return p.x if p.x.name == p.w and not p.normed else f32


def _is_compensated(p: Product, operand: DType) -> bool:
    """A 16-bit result of 16-bit operands is rounded by far more than its sum is."""
    return p.precision == "exact" and operand is not i8 and f32 in (operand, p.out)


def split_count(p: Product, tiles: int, wanted: int, least_depth: int) -> int:
    """The most that give no more than `wanted` workgroups, each with `least_depth` terms."""
    return max(1, min(wanted // tiles, p.depth // least_depth))


def fitting(count: int, sides: tuple[int, ...]) -> int:
    """The first of `sides` that holds `count`, or else the last."""
    return next((side for side in sides if side >= count), sides[-1])


def _scalar(p: Product) -> Tiling:
    """For a device without matrix instructions, whose dot adds its terms one after another."""
    operand = _operand(p, gains_by_rounding=False)
    run = int(p.precision == "exact" and operand is not i8)
    splits = split_count(p, p.tiles(32, 32), p.compute_units, 1024)
    return Tiling(32, 32, RUN, 128, operand, run, splits=splits)


def cuda(p: Product) -> Tiling:
    """Measured on sm_90. Where shared memory is smaller, the compiler lowers the stages."""
    if p.method == SCALAR:
        return _scalar(p)
    operand = _operand(p, gains_by_rounding=True)
    is_small = p.rows <= 64 or p.tiles(128, 128) <= p.compute_units // 4
    tiling = (_cuda_small if is_small else _cuda_large)(p, operand)
    if _is_compensated(p, operand) and operand is not f32:
        # The tensor cores truncate as they add. 128 terms of f16 can lose more than the bound.
        tiling = tiling._replace(depth=64)
    return tiling._replace(
        run=8 if _is_compensated(p, operand) else 0,
        band=2048 // tiling.rows,
        alignment=16,
        loads_columns=operand is not i8,  # the tensor cores transpose only 16-bit elements
    )


def _cuda_small(p: Product, operand: DType) -> Tiling:
    """The weights' bytes or their decoding bound this, and long steps keep the loop's cost down."""
    # Weights are decoded, or cut into terms, in registers, where only the left operand can be.
    if p.is_quantized or operand is f32:
        rows = fitting(p.rows, (16, 32, 64))
        depth = _whole_steps(p, 256 if operand is not f32 else 128 if rows == 16 else 64)
        # A second workgroup on each multiprocessor decodes while the first one multiplies.
        wanted = p.compute_units * (2 if rows < 64 else 1)
        splits = split_count(p, p.tiles(rows, 64), wanted, 1024)
        return Tiling(rows, 64, depth, 128, operand, stages=4, splits=splits, weights_left=True)
    splits = split_count(p, p.tiles(64, 64), p.compute_units, 512)
    stages = 3 if p.tiles(64, 64) > p.compute_units else 7
    return Tiling(64, 64, 128, 128, operand, stages=stages, splits=splits)


def _cuda_large(p: Product, operand: DType) -> Tiling:
    """The tensor cores bound this, so a tile has as many sums as the registers hold."""
    accumulators = (1 + p.gated) * (1 + _is_compensated(p, operand))
    is_heavy = accumulators > 2 or (operand is f32 and p.w != "bf16")

    def oriented(width: int) -> tuple[int, int]:
        return (width, 128) if p.is_quantized else (128, width)

    def waves(width: int) -> int:
        return ceil_div(p.tiles(*oriented(width)), p.compute_units)

    width = 64 if is_heavy else 128
    if accumulators == 1 and 2 * waves(256) <= waves(128):
        width = 256
    depth, stages = 64, 4
    if operand is i8:
        depth = 128
    elif p.is_quantized and operand is not f32:
        depth, stages = _whole_steps(p, 128), 3
    elif width == 128 and operand is not f32 and not p.gated:
        # Two workgroups on a multiprocessor hide each other's waits. A lone one takes long steps.
        depth, stages = 64 if accumulators == 1 and waves(128) > 1 else 128, 3
    splits = split_count(p, p.tiles(*oriented(width)), p.compute_units, 4 * depth)
    tiling = Tiling(*oriented(width), depth, 256, operand, stages=stages, splits=splits)
    return tiling._replace(weights_left=p.is_quantized)


def _whole_steps(p: Product, most: int) -> int:
    """A depth that divides K if it can, since the rows of a step's scales are then aligned."""
    while p.is_quantized and most > 64 and p.depth % most:
        most //= 2
    return most


def metal(p: Product) -> Tiling:
    if p.method == SCALAR:
        return _scalar(p)
    operand = _operand(p, gains_by_rounding=True)
    compensated = _is_compensated(p, operand)
    # A thread has about 128 registers, so its sums take at most 64.
    rows, columns = fitting(p.rows, (16, 32, 64)), 32 if compensated and p.gated else 64
    return Tiling(
        rows,
        columns,
        32,
        max(2 * rows, 64),
        operand,
        run=int(compensated),
        splits=split_count(p, p.tiles(rows, columns), 4 * p.compute_units, 512),
        converts_x=p.rows > 64,
        alignment=4,
    )


def cpu(p: Product) -> Tiling:
    if p.method == SCALAR:
        return _scalar(p)
    operand = _operand(p, gains_by_rounding=p.method == "amx")
    rows = fitting(ceil_div(p.rows, ceil_div(p.rows, 256)), (64, 160, 256))
    columns = 128 if p.tiles(rows, 128) >= 3 * p.compute_units else 64
    # The dot takes short runs of its own, so the total needs compensation less often.
    run = 8 if p.precision == "exact" and operand is not i8 else 0
    # The splits ignore the number of workers, so that the result's bits do too.
    splits = split_count(p, p.tiles(rows, 64), 16, 2048)
    depth = 256 if operand is i8 else 128
    if operand is f32 and p.depth % 192 == 0 and not p.is_quantized:  # fewer passes over the sums
        depth, run = 192, min(run, 6)
    if p.method == "amx" and operand is not f32 and not run:
        # AMX outruns memory, so each element that is loaded must serve as many products as it can.
        columns = 256 if p.tiles(rows, 256) >= 3 * p.compute_units else columns
        depth = 256
    return Tiling(rows, columns, depth, 32, operand, run, splits=splits)


TILINGS: dict[str, Callable[[Product], Tiling]] = {"cpu": cpu, "cuda": cuda, "metal": metal}
