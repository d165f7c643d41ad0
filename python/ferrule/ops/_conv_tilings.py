"""How each backend divides a convolution into tiles. Every choice that is tuned is here.

Each function starts from the backend's tiling of the same matrix product, whose operand type and
compensation give `precision` its meaning. It has fewer choices than a product, since each is a
kernel to compile, and one model has convolutions of many sizes.
"""

from collections.abc import Callable

from ferrule._compile.compiler import SCALAR
from ferrule._dtypes import f32
from ferrule.ops import _tilings
from ferrule.ops._tilings import Product, Tiling, split_count


def cuda(p: Product, channels: int) -> Tiling:
    """Measured on sm_90."""
    tiling = _tilings.cuda(p)
    if p.method == SCALAR:
        return tiling
    tiling = tiling._replace(rows=64, columns=64, depth=64, threads=128, stages=3)
    tiles = p.tiles(64, 64)
    if tiling.run or tiling.operand is f32 or not p.x.name == p.w == tiling.operand.name:
        # Each step also converts its operands or adds up its product, so even short sums are split.
        splits = split_count(p, tiles, p.compute_units, 128) if p.depth > 256 else 1
        return tiling._replace(splits=splits)
    if p.columns > 64 and p.tiles(128, 128) >= p.compute_units * 2 // 3:
        return tiling._replace(rows=128, columns=128, threads=256, splits=1)
    if tiles <= p.compute_units and channels % 128 == 0:
        # No other workgroup hides the latency of a step, so there should be few steps.
        tiling = tiling._replace(depth=128, stages=4)
    splits = split_count(p, tiles, p.compute_units, 256) if p.depth > 1024 else 1
    return tiling._replace(splits=splits)


def metal(p: Product, channels: int) -> Tiling:
    return _tilings.metal(p)


def cpu(p: Product, channels: int) -> Tiling:
    tiling = _tilings.cpu(p)
    if p.method == SCALAR:
        return tiling
    # A 14 x 14 image is one tall tile, and one of twice that side is four.
    rows = 208 if p.rows > 64 and p.tiles(208, 64) >= 2 * p.compute_units else 64
    # A dot reads whole steps where they lie, and must copy a clipped one.
    depth = 64 if channels % 128 else 128
    return tiling._replace(rows=rows, columns=64, depth=depth, splits=1)


# Each is given the product, and the channels of a group: the terms that lie side by side in x.
TILINGS: dict[str, Callable[[Product, int], Tiling]] = {"cpu": cpu, "cuda": cuda, "metal": metal}
