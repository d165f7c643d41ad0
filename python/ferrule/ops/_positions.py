"""Rotary position embedding (RoPE), and stores to the KV cache.

In each kernel, one SIMD group takes one head of one row. The kernels keep their bounds checks,
because a position that is a Param cannot be checked when the op is recorded.
"""

from typing import Any, Literal

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._checks import Checker, Shape
from ferrule.ops._dispatches import GroupDispatch
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan, planned

CACHE_AXES = "kv_heads, capacity, head_dim"
HEAD_AXES = "rows, heads, head_dim"


def rope(
    cb: CommandBuffer, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, position: int | Param = 0
) -> None:
    """Rotary position embedding: rotates row `r` of `x` by the angles of `position + r`.

    Element `i` of a head is paired with element `i + head_dim / 2`, as in transformers' Llama.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (rows, heads, head_dim). `head_dim` is even.
        cos, sin: f32 tensors of shape (positions, head_dim / 2).
        out: Floats with the shape of `x`. It may not overlap an input.
        position: The position of the first row, from 0 to `positions - rows`.

    Raises:
        BindError: A tensor breaks these rules, or `position` is out of range. If a `Param` position
            is out of range, the submission fails with `KernelError`.
    """
    _record_rope(cb, x, cos, sin, out, position)


@planned("rope")
def _record_rope(
    plan: Plan, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, position: Scalar
) -> None:
    check = plan.check
    rows, heads, dim = check.input("x", x, HEAD_AXES)
    _check_angles(check, cos, sin, position, rows, dim)
    check.output("out", out, x.shape)
    plan.launch(GroupDispatch(_rope, [x, cos, sin, out, position], (rows, heads)))


def kv_store(
    cb: CommandBuffer,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: int | Param = 0,
) -> None:
    """Stores keys and values in a KV cache: `k_cache[:, position + r] = k[r]`, and so for `v`.

    Args:
        cb: The command buffer to record into.
        k, v: Floats, each of shape (rows, kv_heads, head_dim).
        k_cache, v_cache: Floats, each of shape (kv_heads, capacity, head_dim). They may not overlap
            each other or an input.
        position: The position of the first row, from 0 to `capacity - rows`.

    Raises:
        BindError: A tensor breaks these rules, or `position` is out of range. If a `Param` position
            is out of range, the submission fails with `KernelError`.
    """
    _record_kv_store(cb, k, v, k_cache, v_cache, position)


@planned("kv_store")
def _record_kv_store(
    plan: Plan, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, position: Scalar
) -> None:
    check = plan.check
    rows, kv_heads, dim = check.input("k", k, "rows, kv_heads, head_dim")
    check.input("v", v, k.shape)
    _, capacity, _ = _check_caches(check, k_cache, v_cache, position, rows)
    check.input("k_cache", k_cache, (kv_heads, capacity, dim))
    plan.launch(GroupDispatch(_kv_store, [k, v, k_cache, v_cache, position], (rows, kv_heads)))


def rope_kv_store(
    cb: CommandBuffer,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: int | Param = 0,
) -> None:
    """`rope` and `kv_store` in one dispatch, on the result of a joint QKV projection.

    The rotated queries go to `q`. The rotated keys and the unchanged values go to the caches.

    Args:
        cb: The command buffer to record into.
        qkv: Floats of shape (rows, heads + 2 * kv_heads, head_dim): the queries, then the keys,
            then the values. `head_dim` is even.
        cos, sin: f32 tensors of shape (positions, head_dim / 2).
        q: Floats of shape (rows, heads, head_dim).
        k_cache, v_cache: Floats, each of shape (kv_heads, capacity, head_dim). None of the three
            outputs may overlap another or an input.
        position: The position of the first row, from 0 to `min(positions, capacity) - rows`.

    Raises:
        BindError: A tensor breaks these rules, or `position` is out of range. If a `Param` position
            is out of range, the submission fails with `KernelError`.
    """
    _record_rope_kv_store(cb, qkv, cos, sin, q, k_cache, v_cache, position)


@planned("rope_kv_store")
def _record_rope_kv_store(
    plan: Plan,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: Scalar,
) -> None:
    check = plan.check
    rows, all_heads, dim = check.input("qkv", qkv, "rows, heads + 2 * kv_heads, head_dim")
    _check_angles(check, cos, sin, position, rows, dim)
    kv_heads, capacity, _ = _check_caches(check, k_cache, v_cache, position, rows)
    check.input("k_cache", k_cache, (kv_heads, capacity, dim))
    if all_heads < 2 * kv_heads:
        raise check.error(f"qkv has {all_heads} heads; keys and values alone take {2 * kv_heads}")
    check.output("q", q, (rows, all_heads - 2 * kv_heads, dim))
    args = [qkv, cos, sin, q, k_cache, v_cache, position]
    plan.launch(GroupDispatch(_rope_kv_store, args, (rows, all_heads)))


def _check_angles(
    check: Checker, cos: Tensor, sin: Tensor, position: Scalar, rows: int, dim: int
) -> None:
    if dim % 2:
        raise check.error(f"head_dim is {dim}; it must be even")
    positions, _ = check.input("cos", cos, "positions, head_dim / 2", [f32])
    check.input("cos", cos, (positions, dim // 2))
    check.input("sin", sin, cos.shape, [f32])
    check.span("position", position, rows, "cos and sin", positions)


def _check_caches(
    check: Checker, k_cache: Tensor, v_cache: Tensor, position: Scalar, rows: int
) -> Shape:
    shape = check.output("k_cache", k_cache, CACHE_AXES)
    check.output("v_cache", v_cache, shape)
    check.span("position", position, rows, "the cache", shape[1])
    return shape


@func
def _rotated(x: Any, cos: Any, sin: Any, position: Any, i: Any) -> Any:
    """Elements `i` and `i + head_dim / 2` of this workgroup's head, after the rotation."""
    row, head = fr.group_id(0), fr.group_id(1)
    a, b = f32(x[row, head, i]), f32(x[row, head, i + cos.shape[1]])
    c, s = cos[position + row, i], sin[position + row, i]
    return a * c - b * s, b * c + a * s


@op_kernel(workgroup_size=32)
def _rope(
    x: In[Any, Literal[3]],
    cos: In[f32, Literal[2]],
    sin: In[f32, Literal[2]],
    out: Out[Any, Literal[3]],
    position: i32,
) -> None:
    row, head, half = fr.group_id(0), fr.group_id(1), cos.shape[1]
    for i in range(fr.local_id(), half, 32):
        out[row, head, i], out[row, head, i + half] = _rotated(x, cos, sin, position, i)


@op_kernel(workgroup_size=32)
def _kv_store(
    k: In[Any, Literal[3]],
    v: In[Any, Literal[3]],
    k_cache: Out[Any, Literal[3]],
    v_cache: Out[Any, Literal[3]],
    position: i32,
) -> None:
    row, head = fr.group_id(0), fr.group_id(1)
    for i in range(fr.local_id(), k.shape[2], 32):
        k_cache[head, position + row, i] = k[row, head, i]
        v_cache[head, position + row, i] = v[row, head, i]


@op_kernel(workgroup_size=32)
def _rope_kv_store(
    qkv: In[Any, Literal[3]],
    cos: In[f32, Literal[2]],
    sin: In[f32, Literal[2]],
    q: Out[Any, Literal[3]],
    k_cache: Out[Any, Literal[3]],
    v_cache: Out[Any, Literal[3]],
    position: i32,
) -> None:
    row, head, half = fr.group_id(0), fr.group_id(1), cos.shape[1]
    slot = position + row
    # qkv has the Q heads, then the K heads, then the V heads. These are `head`'s index among the K
    # heads and among the V heads, negative if `head` comes before them.
    k_head = head - q.shape[1]
    v_head = k_head - k_cache.shape[0]
    fr.prefetch(cos, (slot, fr.local_id()))
    fr.prefetch(sin, (slot, fr.local_id()))
    for i in range(fr.local_id(), half, 32):
        if v_head >= 0:
            pair = qkv[row, head, i], qkv[row, head, i + half]
            v_cache[v_head, slot, i], v_cache[v_head, slot, i + half] = pair
        elif k_head >= 0:
            pair = _rotated(qkv, cos, sin, position, i)
            k_cache[k_head, slot, i], k_cache[k_head, slot, i + half] = pair
        else:
            q[row, head, i], q[row, head, i + half] = _rotated(qkv, cos, sin, position, i)
