"""Causal grouped-query attention over a KV cache: the op's checks, and its launches.

One row of queries is a decode step, and more rows are a prefill. Each has kernels of its own.
"""

from typing import Any, Literal

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import op_kernel
from ferrule._lang.native_kernel import NativeKernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._choice import DECODE, PREFILL
from ferrule.ops._dispatches import GroupDispatch, ThreadDispatch, ceil_div
from ferrule.ops._helpers import assert_in_bounds
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import packed, packed_output
from ferrule.ops._plans import Plan, planned
from ferrule.ops._portable_decode import count_splits, merge_partials
from ferrule.ops._positions import CACHE_AXES, HEAD_AXES
from ferrule.ops._problems import AttentionProblem

MAX_HEAD_DIM = 256
_PACKED_POSITIONS = 64  # of one head, that a workgroup of `_pack_cache` copies


def attention(
    cb: CommandBuffer,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    position: int | Param = 0,
    *,
    scale: float | Param | None = None,
) -> None:
    """Causal grouped-query attention over a KV cache.

    Row `r` of `q` attends to the cache's positions 0 to `position + r`, so store the new keys and
    values first, with `kv_store` or `rope_kv_store`. Consecutive query heads share a KV head.

    Args:
        cb: The command buffer to record into.
        q: Floats of shape (rows, heads, head_dim). `heads` is a multiple of `kv_heads`, and
            `head_dim` is 1 to 256.
        k_cache, v_cache: Floats of one type, each of shape (kv_heads, capacity, head_dim).
        out: Floats with the shape of `q`. It may not overlap an input.
        position: The position of the first row of `q`, from 0 to `capacity - rows`.
        scale: The factor of the scores before the softmax. By default `1 / sqrt(head_dim)`.

    Raises:
        BindError: A tensor breaks these rules, `position` is out of range, or `scale` is not
            finite. If a `Param` position is out of range, the submission fails with `KernelError`.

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
    _record_attention(cb, q, k_cache, v_cache, out, position, scale)


@planned("attention")
def _record_attention(
    plan: Plan,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    position: Scalar,
    scale: Scalar | None,
) -> None:
    check = plan.check
    rows, heads, dim = check.input("q", q, HEAD_AXES)
    kv_heads, capacity, _ = check.input("k_cache", k_cache, CACHE_AXES)
    check.input("k_cache", k_cache, (kv_heads, capacity, dim))
    check.input("v_cache", v_cache, k_cache.shape, [k_cache.dtype])
    check.output("out", out, q.shape)
    check.span("position", position, rows, "the cache", capacity)
    if not kv_heads or heads % kv_heads:
        raise check.error(f"q has {heads} heads; that must be a multiple of the cache's {kv_heads}")
    if not 1 <= dim <= MAX_HEAD_DIM:
        raise check.error(f"head_dim is {dim}; it must be 1 to {MAX_HEAD_DIM}")
    if scale is not None:
        check.number("scale", scale)
    if not out.size:
        return

    factor = dim**-0.5 if scale is None else scale
    problem = AttentionProblem(q, k_cache, v_cache, out, position, factor, splits=1)
    splits = 1 if rows > 1 else count_splits(q, k_cache)
    if rows == 1 and DECODE.tuned_on(plan) and problem.is_window():
        # A window takes one dispatch for each KV head. If those wrote `out`, a `rebind` could lay
        # one head's output over another's query, since it checks overlaps only within a dispatch.
        splits = max(splits, 2)
    if splits == 1:
        _launch_attention(plan, problem)
    else:
        partials = plan.scratch((heads, splits, dim + 2), f32)
        _launch_attention(plan, problem._replace(out=partials, splits=splits))
        plan.launch(merge_partials(partials, out))
    # Only the portable decode kernel has bounds checks. The others clamp the position to the cache,
    # so one more dispatch has to report a Param that is out of range.
    has_tuned = any(isinstance(dispatch.kernel, NativeKernel) for dispatch in plan.dispatches)
    if position.is_param and (rows > 1 or has_tuned):
        args = [problem.cache_positions(), position]
        plan.launch(ThreadDispatch(_attention_position, args, rows))


def _launch_attention(plan: Plan, p: AttentionProblem) -> None:
    """A portable kernel takes any view. A tuned one is so much faster that it repays packing."""
    is_decode = len(p.q) == 1
    planners = DECODE if is_decode else PREFILL
    if not planners.tuned_on(plan):
        plan.launch(planners.portable(p))
        return
    with packed_output(plan, p.out) as out:
        p = p._replace(q=packed(plan, p.q), out=out)
        if is_decode and p.is_window():
            parts = [p.of_kv_head(head) for head in range(len(p.keys))]
        else:
            keys, values = (_packed_cache(plan, cache, p) for cache in (p.keys, p.values))
            parts = [p._replace(keys=keys, values=values)]
        plan.launch(*(planners.choose(plan, part) for part in parts))


def _packed_cache(plan: Plan, cache: Tensor, p: AttentionProblem) -> Tensor:
    """Like `packed`, but copies only the positions that the queries see."""
    if cache.is_contiguous:
        return cache
    copy, (kv_heads, capacity, dim) = plan.scratch(cache.shape, cache.dtype), cache.shape
    args, groups = [cache, copy, p.position, len(p.q)], ceil_div(capacity, _PACKED_POSITIONS)
    plan.launch(GroupDispatch(_pack_cache.specialize(dim=dim), args, (groups, kv_heads)))
    return copy


@op_kernel(checked=False, workgroup_size=32)
def _pack_cache(
    cache: In[Any, Literal[3]], copy: Out[Any, Literal[3]], position: i32, rows: i32, *, dim: int
) -> None:
    """Clamps the position as the attention kernels do, and so copies all that they read."""
    first, head = fr.group_id(0) * _PACKED_POSITIONS, fr.group_id(1)
    end = min(max(i32(position), 0), cache.shape[1] - rows) + rows
    for at in range(first, min(first + _PACKED_POSITIONS, end)):
        for left in range(0, dim, 32):
            d = left + fr.local_id()
            if dim % 32 == 0 or d < dim:
                copy[head, at, d] = cache[head, at, d]


@op_kernel()
def _attention_position(cache: In[Any], position: i32) -> None:
    assert_in_bounds(cache[position + fr.global_id()])
