"""Grouped-query attention over a KV cache: the op and its checks."""

import math
import numbers

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import bool_, i32
from ferrule._runtime.arrays import Tensor
from ferrule.ops._attention_launches import launch_attention
from ferrule.ops._checks import FLOATS, Checker
from ferrule.ops._helpers import PRECISIONS
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import viewed_or_packed
from ferrule.ops._plans import Plan, planned
from ferrule.ops._positions import CACHE_AXES, HEAD_AXES, PAGED_CACHE_AXES, Places, check_page_table
from ferrule.ops._problems import AttentionProblem
from ferrule.ops._row_limit import RowLimit, row_limit

MAX_HEAD_DIM = 256


def attention(
    cb: CommandBuffer,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    position: int | Param | Tensor = 0,
    *,
    scale: float | Param | None = None,
    causal: bool = True,
    window: int | None = None,
    mask: Tensor | None = None,
    page_table: Tensor | None = None,
    sequence: Tensor | None = None,
    rows: int | Param | None = None,
    precision: str = "exact",
) -> None:
    """Grouped-query attention over a dense or a paged KV cache.

    Row `r` of `q` attends to the cache's positions 0 to `position + r`, so store the new keys and
    values first, with `kv_store` or `rope_kv_store`. Consecutive query heads share a KV head. What
    a row does not see has no effect on that row, even if it is NaN.

    Args:
        cb: The command buffer to record into.
        q: Floats of shape (rows, heads, head_dim). `heads` is a multiple of `kv_heads`, and
            `head_dim` is 1 to 256. With a dense cache, `q`, the caches and `out` may all have a
            leading batch axis.
        k_cache, v_cache: Floats of one type, each of shape (kv_heads, capacity, head_dim), or with
            a `page_table` (kv_heads, pages, page_size, head_dim).
        out: Floats with the shape of `q`. It may not overlap an input.
        position: The position of the first row of `q`, from 0 to `capacity - rows`. Or an i32
            tensor with each row's position, of shape (rows,) or (batch, rows). With a batch axis,
            a tensor of shape (batch,) has the position of each entry's first row.
        scale: The factor of the scores before the softmax. By default `1 / sqrt(head_dim)`.
        causal: If False, every row attends to all the keys of a dense cache, and a number or a
            `Param` as `position` has no effect.
        window: A row sees only its own position and the `window - 1` before it. Needs `causal`.
        mask: Floats that are added to the scaled scores, or bools that are True where a row may
            attend. It broadcasts to (heads, rows, capacity), after the batch axis if there is one,
            and applies on top of `causal` and `window`. A row that sees no key gets zeros.
        page_table: i32 page numbers, of shape (sequences, pages_per_sequence). Position `p` of
            sequence `s` lies in the page `page_table[s, p // page_size]`, at `p % page_size`. Only
            the entries that a row sees are read.
        sequence: With a `page_table`, an i32 tensor of shape (rows,), with each row's sequence. By
            default row `r` is sequence `r`, or all rows are of the table's only sequence.
            Consecutive rows of a sequence read its keys together.
        rows: Limits the op to its first rows, in each batch entry.
        precision: "exact", or "fast" to allow the queries, keys, values and softmax weights to be
            rounded to 16 bits. docs/ops.md gives the bound.

    Raises:
        BindError: A tensor breaks these rules, a number is out of range, `scale` is not finite, or
            the options do not go together. If a `Param`, or a position, sequence or page in a
            tensor, is out of range, the submission fails with `KernelError`.

    Example:
        All keys are equal here, so each row gets the mean of the values that it may see.

        >>> q, out = dev.zeros((3, 1, 2)), dev.empty((3, 1, 2))
        >>> k_cache = dev.zeros((1, 3, 2))
        >>> v_cache = dev.tensor([[[2.0, 0.0], [4.0, 2.0], [6.0, 10.0]]])
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.attention(cb, q, k_cache, v_cache, out)
        >>> out.numpy()[:, 0].round(3).tolist()
        [[2.0, 0.0], [3.0, 1.0], [4.0, 4.0]]
    """
    _record_attention(
        cb,
        q,
        k_cache,
        v_cache,
        out,
        position,
        scale,
        mask,
        page_table,
        sequence,
        rows,
        causal=bool(causal),
        window=window,
        precision=precision,
    )


@planned("attention")
def _record_attention(
    plan: Plan,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    position: Scalar | Tensor,
    scale: Scalar | None,
    mask: Tensor | None,
    page_table: Tensor | None,
    sequence: Tensor | None,
    rows: Scalar | None,
    *,
    causal: bool,
    window: int | None,
    precision: str,
) -> None:
    check, paged = plan.check, page_table is not None
    has_batch = isinstance(q, Tensor) and q.ndim == 4 and not paged
    *batch, count, heads, _ = check.input("q", q, "batch, " * has_batch + HEAD_AXES)
    _check_caches(check, q, k_cache, v_cache, paged)
    limit = row_limit(plan, rows, count)
    _check_positions(check, position, batch, count)
    check_page_table(check, page_table, sequence, limit)
    capacity = _capacity(k_cache, page_table)
    if mask is not None:
        _check_mask(check, mask, (*batch, heads, count, capacity))
    check.output("out", out, q.shape)
    check_options(check, scale, causal, window, precision)
    if not causal and (paged or isinstance(position, Tensor)):
        raise check.error("a page_table or a tensor of positions needs causal=True")
    if not isinstance(position, Tensor):
        _check_start(check, position, limit, capacity, causal, paged)
    launch_checked_attention(
        plan,
        q,
        k_cache,
        v_cache,
        out,
        Places(position, page_table, sequence, limit),
        scale=scale,
        window=window,
        precision=precision,
        causal=causal,
        mask=mask,
    )


def launch_checked_attention(
    plan: Plan,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    places: Places,
    *,
    scale: Scalar | None,
    window: int | None,
    precision: str,
    causal: bool = True,
    mask: Tensor | None = None,
) -> None:
    position, page_table, sequence, limit = places
    (*batch, count, _, dim), capacity = q.shape, _capacity(k_cache, page_table)
    if not out.size:
        return
    if not capacity:
        raise plan.check.error("the cache has no positions, so the rows have nothing to attend to")
    positions, step = _positions_and_step(position, batch, count)
    kv_heads, *extents = k_cache.shape[len(batch) : -1]
    slots = (*(batch or [1]), kv_heads, math.prod(extents), dim)
    keys, values = (viewed_or_packed(plan, cache, slots) for cache in (k_cache, v_cache))
    problem = AttentionProblem(
        q=q if batch else q[None],
        keys=keys,
        values=values,
        out=out if batch else out[None],
        position=capacity - 1 if not causal else 0 if isinstance(position, Tensor) else position,
        scale=dim**-0.5 if scale is None else scale,
        precision=precision,
        step=step if causal else 0,
        window=int(window) if window and window < capacity else None,
        positions=positions,
        mask=mask,
        page_table=page_table,
        page_size=0 if page_table is None else k_cache.shape[2],
        sequences=sequence,
    )
    launch_attention(plan, problem, limit)


def _capacity(k_cache: Tensor, page_table: Tensor | None) -> int:
    return k_cache.shape[-2] * (1 if page_table is None else page_table.shape[1])


def _positions_and_step(
    position: Scalar | Tensor, batch: list[int], count: int
) -> tuple[Tensor | None, int]:
    """As in an `AttentionProblem`."""
    if not isinstance(position, Tensor):
        return None, 1
    if batch and position.ndim == 1:
        return position[:, None].broadcast_to((*batch, count)), 1
    return position if batch else position[None], 0


def _check_caches(check: Checker, q: Tensor, k_cache: Tensor, v_cache: Tensor, paged: bool) -> None:
    *batch, _, heads, dim = q.shape
    axes = PAGED_CACHE_AXES if paged else "batch, " * len(batch) + CACHE_AXES
    kv_heads, *slots = check.input("k_cache", k_cache, axes)[len(batch) : -1]
    check.input("k_cache", k_cache, (*batch, kv_heads, *slots, dim))
    check.input("v_cache", v_cache, k_cache.shape, [k_cache.dtype])
    check_heads(check, heads, kv_heads, dim)


def check_heads(check: Checker, heads: int, kv_heads: int, dim: int) -> None:
    if not kv_heads or heads % kv_heads:
        raise check.error(f"q has {heads} heads; that must be a multiple of the cache's {kv_heads}")
    if not 1 <= dim <= MAX_HEAD_DIM:
        raise check.error(f"head_dim is {dim}; it must be 1 to {MAX_HEAD_DIM}")


def _check_positions(
    check: Checker, position: Scalar | Tensor, batch: list[int], count: int
) -> None:
    if not isinstance(position, Tensor):
        check.not_on_host("position", position)
    elif batch and position.ndim == 1:
        check.input("position", position, (*batch,), [i32])
    else:
        check.input("position", position, (*batch, count), [i32])


def _check_start(
    check: Checker, position: Scalar, limit: RowLimit, capacity: int, causal: bool, paged: bool
) -> None:
    if causal:
        of = "a row of page_table" if paged else "the cache"
        check.span("position", position, limit.certain, of, capacity)
    else:
        check.integer("position", position, 0, 2**31 - 1, "at least 0")


def _check_mask(check: Checker, mask: Tensor, scores: tuple[int, ...]) -> None:
    shape = check.input("mask", mask, None, (*FLOATS, bool_))
    pairs = zip(reversed(shape), reversed(scores), strict=False)
    if len(shape) > len(scores) or any(own not in (1, wanted) for own, wanted in pairs):
        axes = "batch, " * (len(scores) - 3) + "heads, rows, capacity"
        raise check.error(f"mask has shape {shape}; it must broadcast to ({axes}), here {scores}")


def check_options(
    check: Checker, scale: Scalar | None, causal: bool, window: int | None, precision: str
) -> None:
    if scale is not None:
        check.number("scale", scale)
    check.choice("precision", precision, PRECISIONS)
    if window is None:
        return
    if not isinstance(window, numbers.Integral):
        raise TypeError(f"ops.{check.op}: window must be an int or None, not {window!r}")
    if window < 1:
        raise check.error(f"window is {window}; it must be at least 1, or None for no window")
    if not causal:
        raise check.error("a window needs causal=True; give other patterns as a mask")
