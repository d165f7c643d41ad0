"""Causal grouped-query attention over a KV cache: the op's checks, and its list of dispatches.

One row of queries is a decode step, and more rows are a prefill. Each has kernels of its own.
"""

from typing import Any

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In
from ferrule._lang.kernel import NativeKernel, op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._checks import Checker
from ferrule.ops._choice import DECODE, PREFILL
from ferrule.ops._dispatches import Dispatch, ThreadDispatch, record_together
from ferrule.ops._helpers import assert_in_bounds
from ferrule.ops._portable_decode import count_splits, merge_partials
from ferrule.ops._positions import CACHE_AXES, HEAD_AXES
from ferrule.ops._problems import AttentionProblem
from ferrule.ops._scratch import scratch

MAX_HEAD_DIM = 256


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
    check = Checker("attention", cb)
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
    scale = dim**-0.5 if scale is None else scale
    check.number("scale", scale)
    if not out.size:
        return

    is_prefill = rows > 1
    splits = 1 if is_prefill else count_splits(q, k_cache)
    written = out
    if splits > 1:
        (written,) = scratch(cb, [((heads, splits, dim + 2), f32)], source=q, result=out)
    problem = AttentionProblem(q, k_cache, v_cache, written, position, scale, splits)
    attend = (PREFILL if is_prefill else DECODE).plan(check.device.backend, problem)
    dispatches: list[Dispatch] = [attend]
    if splits > 1:
        dispatches.append(merge_partials(written, out))
    # Only the portable decode kernel has bounds checks. The others clamp the position to the cache,
    # so one more dispatch has to report a Param that is out of range.
    if isinstance(position, Param) and (is_prefill or isinstance(attend.kernel, NativeKernel)):
        args = [problem.cache_positions(), position]
        dispatches.append(ThreadDispatch(_attention_position, args, rows))
    record_together(cb, dispatches)


@op_kernel()
def _attention_position(cache: In[Any], position: i32) -> None:
    assert_in_bounds(cache[position + fr.global_id()])
