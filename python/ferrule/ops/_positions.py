"""Rotary position embedding and the KV cache. Their kernels are checked, since a position may be
a Param: one SIMD group takes one head of one row."""

from typing import Any, Literal

from ferrule._core import CommandBuffer
from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, template
from ferrule._runtime.arrays import Tensor
from ferrule.ops._call import Call, Position, Shape

CACHE_AXES = "kv_heads, capacity, head_dim"
HEAD_AXES = "rows, heads, head_dim"


def rope(
    cb: CommandBuffer, x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, position: Position = 0
) -> None:
    """Rotates row `r` of `x` by the angles of `position + r`.

    `x` is (rows, heads, head_dim), and `cos` and `sin` are (positions, head_dim / 2). Element `i`
    of a head turns with element `i + head_dim / 2`, as in transformers' Llama.
    """
    call = Call("rope", cb)
    rows, heads, dim = call.input("x", x, HEAD_AXES)
    _check_angles(call, cos, sin, position, rows, dim)
    call.output("out", out, x.shape)
    cb.dispatch_groups(_rope(x=x.dtype, out=out.dtype), [x, cos, sin, out, position], (rows, heads))


def kv_store(
    cb: CommandBuffer,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: Position = 0,
) -> None:
    """`k_cache[:, position + r] = k[r]`, and the same for `v`.

    `k` and `v` are (rows, kv_heads, head_dim). A cache is (kv_heads, capacity, head_dim).
    """
    call = Call("kv_store", cb)
    rows, kv_heads, dim = call.input("k", k, "rows, kv_heads, head_dim")
    call.input("v", v, k.shape)
    _, capacity, _ = _check_caches(call, k_cache, v_cache, position, rows)
    call.input("k_cache", k_cache, (kv_heads, capacity, dim))
    kernel = _kv_store(k=k.dtype, v=v.dtype, k_cache=k_cache.dtype, v_cache=v_cache.dtype)
    cb.dispatch_groups(kernel, [k, v, k_cache, v_cache, position], (rows, kv_heads))


def rope_kv_store(
    cb: CommandBuffer,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    position: Position = 0,
) -> None:
    """`rope` and `kv_store` in one dispatch, on the result of a joint projection.

    `qkv` is (rows, heads + 2 * kv_heads, head_dim): queries, then keys, then values. The rotated
    queries go to `q`, and the rotated keys and the values to the caches.
    """
    call = Call("rope_kv_store", cb)
    rows, all_heads, dim = call.input("qkv", qkv, "rows, heads + 2 * kv_heads, head_dim")
    _check_angles(call, cos, sin, position, rows, dim)
    kv_heads, capacity, _ = _check_caches(call, k_cache, v_cache, position, rows)
    call.input("k_cache", k_cache, (kv_heads, capacity, dim))
    if all_heads < 2 * kv_heads:
        raise call.error(f"qkv has {all_heads} heads; keys and values alone take {2 * kv_heads}")
    call.output("q", q, (rows, all_heads - 2 * kv_heads, dim))
    kernel = _rope_kv_store(qkv=qkv.dtype, q=q.dtype, k_cache=k_cache.dtype, v_cache=v_cache.dtype)
    cb.dispatch_groups(kernel, [qkv, cos, sin, q, k_cache, v_cache, position], (rows, all_heads))


def _check_angles(
    call: Call, cos: Tensor, sin: Tensor, position: Position, rows: int, dim: int
) -> None:
    if dim % 2:
        raise call.error(f"head_dim is {dim}; it must be even")
    positions, _ = call.input("cos", cos, "positions, head_dim / 2", [f32])
    call.input("cos", cos, (positions, dim // 2))
    call.input("sin", sin, cos.shape, [f32])
    call.span("position", position, rows, "cos and sin", positions)


def _check_caches(
    call: Call, k_cache: Tensor, v_cache: Tensor, position: Position, rows: int
) -> Shape:
    shape = call.output("k_cache", k_cache, CACHE_AXES)
    call.output("v_cache", v_cache, shape)
    call.span("position", position, rows, "the cache", shape[1])
    return shape


@func
def _rotated(x: Any, cos: Any, sin: Any, position: Any, i: Any) -> Any:
    row, head = fr.group_id(0), fr.group_id(1)
    a, b = f32(x[row, head, i]), f32(x[row, head, i + cos.shape[1]])
    c, s = cos[position + row, i], sin[position + row, i]
    return a * c - b * s, b * c + a * s


@template(workgroup_size=32)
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


@template(workgroup_size=32)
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


@template(workgroup_size=32)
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
    slot, key = position + row, head - q.shape[1]
    value = key - k_cache.shape[0]
    fr.prefetch(cos, (slot, fr.local_id()))
    fr.prefetch(sin, (slot, fr.local_id()))
    for i in range(fr.local_id(), half, 32):
        if value >= 0:
            v_cache[value, slot, i], v_cache[value, slot, i + half] = (
                qkv[row, head, i],
                qkv[row, head, i + half],
            )
        elif key >= 0:
            k_cache[key, slot, i], k_cache[key, slot, i + half] = _rotated(
                qkv, cos, sin, position, i
            )
        else:
            q[row, head, i], q[row, head, i + half] = _rotated(qkv, cos, sin, position, i)
