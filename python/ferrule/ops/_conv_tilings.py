"""How each backend divides a convolution into tiles. Every choice that is tuned is here.

Each function starts from the backend's tiling of the same matrix product, whose operand type and
compensation give `precision` its meaning. It has fewer choices than a product, since each is a
kernel to compile, and one model has convolutions of many sizes.
"""

from collections.abc import Callable

from ferrule._compile.compiler import SCALAR
from ferrule._dtypes import f32
from ferrule.ops import _tilings
from ferrule.ops._tilings import Product, Tiling, fitting, split_count


def cuda(p: Product, channels: int) -> Tiling:
    """Measured on sm_90."""
    tiling = _tilings.cuda(p)
    if p.method == SCALAR:
        return tiling
    is_plain = tiling.operand is not f32 and not tiling.run
    if is_plain and p.columns > 64 and p.tiles(128, 128) >= p.compute_units:
        return tiling._replace(rows=128, columns=128, depth=64, threads=256, stages=3, splits=1)
    splits = split_count(p, p.tiles(64, 64), p.compute_units, 512) if p.depth > 1024 else 1
    stages = 6 if is_plain else 3
    return tiling._replace(rows=64, columns=64, depth=64, threads=128, stages=stages, splits=splits)


def metal(p: Product, channels: int) -> Tiling:
    return _tilings.metal(p)


def cpu(p: Product, channels: int) -> Tiling:
    tiling = _tilings.cpu(p)
    if p.method == SCALAR:
        return tiling
    rows = fitting(p.rows, (64, 208))
    depth = 64 if channels % 128 else 128
    return tiling._replace(rows=rows, columns=64, depth=depth, splits=1)


# Each is given the product, and the channels of a group: the terms that lie side by side in x.
TILINGS: dict[str, Callable[[Product, int], Tiling]] = {"cpu": cpu, "cuda": cuda, "metal": metal}
