"""A matrix product and a causal attention on tiles, for every backend.

docs/tiles.md explains both kernels, and benchmarks/tiles.py times them.
"""

import math
from typing import Any

import numpy as np

import ferrule as fr


@fr.kernel
def gemm(a: fr.In[Any, 2], b: fr.In[Any, 2], out: fr.Out[Any, 2], *, M, N, K):
    """out = a @ b. A workgroup computes M x N elements, K terms at a time."""
    top, left = fr.group_id(0) * M, fr.group_id(1) * N
    sums = fr.tile((M, N), 0.0)
    for k in range(0, a.shape[1], K):
        rows = fr.tile_load(a, (top, k), (M, K))
        columns = fr.tile_load(b, (k, left), (K, N))
        sums = fr.dot(rows, columns, sums)
    fr.tile_store(out, (top, left), sums)


@fr.kernel(fast_math=True)
def attention(
    q: fr.In[Any, 3], k: fr.In[Any, 3], v: fr.In[Any, 3], out: fr.Out[Any, 3], *, D, ROWS, KEYS
):
    """Causal attention over (heads, length, D). A workgroup takes ROWS queries of one head."""
    head = fr.group_id(0)
    top = (fr.group_count(1) - 1 - fr.group_id(1)) * ROWS  # the longest rows start first
    scale = math.log2(math.e) / math.sqrt(D)
    queries = fr.tile_load(q, (head, top, 0), (ROWS, D))
    positions = top + fr.tile_index((ROWS, 1), 0)
    peak, total = fr.tile((ROWS, 1), -math.inf), fr.tile((ROWS, 1), 0.0)
    sums = fr.tile((ROWS, D), 0.0)
    for first in range(0, min(top + ROWS, k.shape[1]), KEYS):
        keys = fr.tile_load(k, (head, first, 0), (KEYS, D))
        values = fr.tile_load(v, (head, first, 0), (KEYS, D))
        scores = fr.dot(queries, keys.T)
        if first + KEYS > top:  # only the tiles on the diagonal need the mask
            scores = scores if first + fr.tile_index((1, KEYS), 1) <= positions else -math.inf
        raised = max(peak, fr.row_max(scores) * scale)
        weights, decay = fr.exp2(scores * scale - raised), fr.exp2(peak - raised)
        peak, total = raised, total * decay + fr.row_sum(weights)
        sums = fr.dot(v.dtype(weights), values, sums * decay)
    fr.tile_store(out, (head, top, 0), sums / total)


# The tiles that suit each backend: a GPU's are bounded by its registers and shared memory, and the
# CPU's by its caches.
GEMM_TILES = {
    "cuda": {"M": 128, "N": 256, "K": 64, "workgroup_size": 256},
    "metal": {"M": 64, "N": 64, "K": 32, "workgroup_size": 128},
    "cpu": {"M": 256, "N": 256, "K": 128, "workgroup_size": 32},
}
ATTENTION_TILES = {
    "cuda": {"ROWS": 64, "KEYS": 64, "workgroup_size": 128},
    "metal": {"ROWS": 64, "KEYS": 32, "workgroup_size": 128},
    "cpu": {"ROWS": 192, "KEYS": 192, "workgroup_size": 32},
}


def record_gemm(cb: fr.CommandBuffer, a: fr.Tensor, b: fr.Tensor, out: fr.Tensor) -> None:
    tiles = GEMM_TILES[out.device.backend]
    groups = math.ceil(out.shape[0] / tiles["M"]), math.ceil(out.shape[1] / tiles["N"])
    cb.dispatch_groups(gemm.specialize(**tiles), [a, b, out], groups)


def record_attention(
    cb: fr.CommandBuffer, q: fr.Tensor, k: fr.Tensor, v: fr.Tensor, out: fr.Tensor
) -> None:
    tiles, (heads, length, dim) = ATTENTION_TILES[out.device.backend], q.shape
    groups = heads, math.ceil(length / tiles["ROWS"])
    cb.dispatch_groups(attention.specialize(D=dim, **tiles), [q, k, v, out], groups)


def main() -> None:
    dev, rng = fr.Device(), np.random.default_rng(0)
    a, b = rng.standard_normal((70, 100)), rng.standard_normal((100, 90))
    q, k, v = rng.standard_normal((3, 2, 100, 64))
    product, mixed = dev.empty((70, 90)), dev.empty(q.shape)
    with dev.command_buffer() as cb:
        record_gemm(cb, dev.tensor(a), dev.tensor(b), product)
        record_attention(cb, *map(dev.tensor, (q, k, v)), mixed)
    weights = np.exp(q @ k.swapaxes(1, 2) / 8) * np.tri(100)
    assert np.allclose(product, a @ b, atol=1e-4)
    assert np.allclose(mixed, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-4)
    print(f"gemm and attention match NumPy on {dev.name}")


if __name__ == "__main__":
    main()
