"""Checked problems, as they are handed to a backend's choice of kernels."""

from typing import NamedTuple

from ferrule._core import Param
from ferrule._runtime.arrays import Tensor
from ferrule.ops._weights import Weights


class Product(NamedTuple):
    """`out = x @ w.T`, with x (M, K), w (N, K) and out (M, N), none of them empty.

    Any kernel adds `residual`. Only a `matvec` is given `norm`, or `up` and `activation`.
    """

    x: Tensor
    w: Weights
    out: Tensor
    residual: Tensor | None = None
    norm: Tensor | None = None  # x is RMS-normalised with these weights first
    eps: float | Param = 0.0
    up: Weights | None = None  # then out = activation(x @ w.T) * (x @ up.T)
    activation: str | None = None

    def planes(self) -> list[Tensor]:
        """The arrays of a `matvec`: x, w's two, up's two, norm, residual and out."""
        w, up = self.w, self.w if self.up is None else self.up
        norm, residual = (self.x if t is None else t for t in (self.norm, self.residual))
        return [self.x, w.data, w.scales, up.data, up.scales, norm, residual, self.out]


class IntProduct(NamedTuple):
    """`out = (a @ b.T) * a_scale[:, None] * b_scale`, with i8 a (M, K) and b (N, K).

    A scale is f32, with one element for each row or one for all.
    """

    a: Tensor
    b: Tensor
    a_scale: Tensor
    b_scale: Tensor
    out: Tensor


class Lookup(NamedTuple):
    """Attention, as `ops.attention` takes it, over `splits` shares of the keys.

    With one share `out` is the result. Only one row of queries is given more, and then `out` is f32
    (heads, splits, head_dim + 2): a share's weighted values, largest score and sum of weights.
    """

    q: Tensor
    keys: Tensor
    values: Tensor
    out: Tensor
    position: int | Param
    scale: float | Param
    splits: int
