"""An op's arguments once they are checked. A planner turns such a problem into a dispatch."""

from typing import NamedTuple

from ferrule._runtime.arrays import Tensor
from ferrule.ops._operands import Scalar
from ferrule.ops._row_limit import RowLimit
from ferrule.ops._weights import Weights

MAX_DECODE_SHARING = 32  # query heads per KV head, for which attend.c has room on its stack


class MatmulProblem(NamedTuple):
    """A product: `out = activation(x @ w.T + bias) + residual`, with x (M, K) and w (N, K).

    Planners and kernels call M `rows`, N `columns` and K `depth`. M and N are never 0, and K is 0
    only for the portable matvec. Only that one is given strided weights, and all other tensors are
    contiguous.
    """

    x: Tensor
    w: Weights
    out: Tensor
    residual: Tensor | None = None
    norm: Tensor | None = None  # x is RMS-normalised with these weights first
    eps: Scalar | float = 0.0
    up: Weights | None = None  # then the activation's result is multiplied by x @ up.T
    activation: str | None = None
    bias: Tensor | None = None
    precision: str = "exact"
    rows: Scalar | int | None = None  # a row limit, from 0 to M

    @property
    def live_rows(self) -> Scalar | int:
        """A kernel's argument `rows`, which is M if there is no limit."""
        return self.x.shape[0] if self.rows is None else self.rows

    def is_contiguous(self) -> bool:
        return all(t.is_contiguous for t in self.matvec_arrays())

    # Every array parameter of a kernel must be bound. So in this list x stands in for an absent
    # norm, bias or residual, and w for an absent `up`. The kernel does not read a stand-in.

    def matvec_arrays(self) -> list[Tensor]:
        """The array arguments of every matvec kernel, portable or tuned."""
        w, up = self.w, self.w if self.up is None else self.up
        optional = (self.x if t is None else t for t in (self.norm, self.bias, self.residual))
        return [self.x, w.data, w.scales, up.data, up.scales, *optional, self.out]


class Rotation(NamedTuple):
    """What a decode kernel needs to do all of `ops.rope_attention`. `q` is a view of `qkv`."""

    qkv: Tensor
    cos: Tensor
    sin: Tensor
    norms: tuple[Tensor, Tensor, Scalar] | None  # the queries' weights, the keys', and eps


class AttentionProblem(NamedTuple):
    """The arguments of `ops.attention`, with the keys divided into `splits` parts.

    `q` is (batch, rows, heads, head_dim), and a cache (batch, kv_heads, slots, head_dim). A paged
    cache has one batch entry, and its pages lie end to end as its slots. Row r of batch entry b has
    the position `position + r * step`, or `positions[b, r] + r * step`. It sees that position and
    the `window - 1` before it. So without `causal` all rows have the last position.

    With one split, `out` is the result. With more (split-K, or flash-decoding) `out` takes the
    partials, as f32 (batch * rows * heads, splits, head_dim + 2): a split's unnormalised output,
    then its largest score, then its sum of weights.
    """

    q: Tensor
    keys: Tensor
    values: Tensor
    out: Tensor
    position: Scalar | int
    scale: Scalar | float
    precision: str
    step: int = 1
    window: int | None = None
    positions: Tensor | None = None
    mask: Tensor | None = None  # broadcasts to (batch, heads, rows, capacity)
    page_table: Tensor | None = None
    page_size: int = 0
    sequences: Tensor | None = None
    splits: int = 1
    rotation: Rotation | None = None

    @property
    def sharing(self) -> int:
        """The query heads for each KV head."""
        return self.q.shape[2] // self.keys.shape[1]

    @property
    def capacity(self) -> int:
        """The positions that a sequence can have."""
        table = self.page_table
        return self.keys.shape[2] if table is None else table.shape[1] * self.page_size

    def is_contiguous(self) -> bool:
        return all(t.is_contiguous for t in (self.q, self.keys, self.values, self.out))

    def is_plain(self) -> bool:
        """Whether the rows are of one sequence, and see a dense cache up to a number or a Param."""
        options = self.window, self.positions, self.mask, self.page_table
        return len(self.q) == 1 and all(option is None for option in options)

    def is_plain_decode(self, limit: RowLimit) -> bool:
        """Whether the problem is plain, and has exactly one row."""
        return self.is_plain() and not limit.limited and limit.count == 1

    def needs_device_check(self, limit: RowLimit) -> bool:
        """Whether a position or page is unknown to the planner, so that a kernel must check it."""
        is_param = isinstance(self.position, Scalar) and self.position.is_param
        has_tensors = self.positions is not None or self.page_table is not None
        return is_param or has_tensors or limit.limited

    def absent(self) -> Tensor:
        """Stands in for an array that a kernel does not read."""
        return self.q[0, 0, 0, :1]

    def sequences_or_absent(self) -> Tensor:
        return self.absent() if self.sequences is None else self.sequences

    def pages(self) -> Tensor:
        """As long as the cache has pages, so that an error quotes a bad page's number."""
        return self.keys[0, 0, :: self.page_size, 0] if self.page_size else self.absent()

    # The rest is for a plain problem.

    def has_sliced_caches(self) -> bool:
        """Whether the caches are like `cache[:, :n]`: strided, but contiguous in each head."""
        caches = self.keys, self.values
        heads_are_whole = all(t[0, 0].is_contiguous for t in caches)
        return heads_are_whole and not all(t.is_contiguous for t in caches)

    def of_kv_head(self, head: int) -> "AttentionProblem":
        """The part of a split decode for one KV head, and for the query heads that share it."""
        shared, one = slice(head * self.sharing, (head + 1) * self.sharing), slice(head, head + 1)
        q, keys, values = self.q[:, :, shared], self.keys[:, one], self.values[:, one]
        return self._replace(q=q, keys=keys, values=values, out=self.out[shared])

    def cache_positions(self) -> Tensor:
        """A 1-D view of the keys that is as long as the cache's capacity. Its values are unused.

        A kernel takes the capacity from the view's length. It also indexes the view with the
        position, so that a KernelError quotes the position and the capacity, not flat indices.
        """
        keys = self.keys
        return keys.reshape(-1)[: self.capacity] if keys.is_contiguous else keys[0, 0, :, 0]
