"""A decode step's attention in Triton, for _torch_llama.py."""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def one_query(
    q,
    keys,
    values,
    lengths,
    out,
    SCALE: tl.constexpr,
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    CAPACITY: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A program takes one KV head of one sequence. Its query heads are the rows of a product."""
    cache, d = tl.program_id(0), tl.arange(0, DIM)[None, :]
    head = tl.arange(0, 16)[:, None]  # the fewest rows that `tl.dot` takes
    own = (cache * SHARING + head) * DIM + d
    queries, length = tl.load(q + own, head < SHARING, 0.0), tl.load(lengths + cache)
    peak = tl.full((16,), float("-inf"), tl.float32)
    mass, sums = tl.zeros((16,), tl.float32), tl.zeros((16, DIM), tl.float32)
    for first in range(0, length, KEYS):
        position = first + tl.arange(0, KEYS)
        seen, rows = position < length, (cache * CAPACITY + position[:, None]) * DIM + d
        some_keys = tl.load(keys + rows, seen[:, None], 0.0)
        some_values = tl.load(values + rows, seen[:, None], 0.0)
        scores = tl.dot(queries, tl.trans(some_keys)) * SCALE
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        sums = tl.dot(shares.to(some_values.dtype), some_values, sums * kept[:, None])
        mass = mass * kept + tl.sum(shares, 1)
        peak = higher
    tl.store(out + own, (sums / mass[:, None]).to(out.dtype.element_ty), head < SHARING)


def attend(q, keys, values, lengths, keys_at_once):
    batch, kv_heads, capacity, dim = keys.shape
    out, scale = torch.empty_like(q), math.log2(math.e) / math.sqrt(dim)
    constants = scale, q.shape[1] // kv_heads, dim, capacity, keys_at_once
    options = {"num_warps": 4, "num_stages": 3}
    one_query[(batch * kv_heads,)](q, keys, values, lengths, out, *constants, **options)
    return out
