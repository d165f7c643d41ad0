"""One row of attention.py: ferrule against each of torch's SDPA kernels."""

from functools import partial
from itertools import product

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import _torch_graphs
import ferrule as fr
from _timing import compare, forms_of_peer, microseconds, timed
from _torch_graphs import check_close, share

HEADS, KV_HEADS = 32, 8
BACKENDS = {
    "cuda": {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION},
    "cpu": {"flash": SDPBackend.FLASH_ATTENTION},
}
# A CPU without bf16 instructions is faster in f32, so torch may keep its operands that way.
TYPES = {"cuda": [torch.bfloat16], "cpu": [torch.bfloat16, torch.float32]}


def exact(q, keys, values):
    """Causal attention in float64. The rows of `q` are the last positions of the cache."""
    (rows, _, dim), length = q.shape, keys.shape[1]
    positions = torch.arange(length, device=q.device)
    unseen, heads = positions > positions[-rows:, None], []
    for head in range(HEADS):
        k, v = (t[head * KV_HEADS // HEADS].double() for t in (keys, values))
        scores = q[:, head].double() @ k.T / dim**0.5
        heads.append(scores.masked_fill(unseen, -torch.inf).softmax(-1) @ v)
    return torch.stack(heads, 1)


def measure(dev, name, rows, length, dim, rounds):
    """Prints one row. Decode cycles through copies of the KV cache, to read each from memory."""
    device, (copies, repeats) = dev.backend, (4, 40) if rows == 1 else (1, 4)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    q, cache = normal(rows, HEADS, dim), normal(2, KV_HEADS, length, dim)
    caches, out = [cache.clone() for _ in range(copies)], torch.full_like(q, torch.nan)
    check = partial(check_close, want=exact(q, *cache), tolerance=1e-2)

    our_q, our_out, *our_caches = (share(dev, t) for t in (q, out, *caches))

    def record(cb, turn):
        fr.ops.attention(cb, our_q, *our_caches[turn % copies], our_out, length - rows)

    ours = timed(dev, record, repeats)
    ours()
    check(out)

    def peer(backend, dtype, heads_as_rows):
        queries = q.view(1, KV_HEADS, -1, dim) if heads_as_rows else q.transpose(0, 1)[None]
        queries, *typed_caches = (t.to(dtype) for t in (queries, *caches))

        def work(turn):
            with sdpa_kernel(backend):
                mixed = scaled_dot_product_attention(
                    queries,
                    *typed_caches[turn % copies][:, None],
                    is_causal=rows > 1,
                    enable_gqa=not heads_as_rows,
                )
            return mixed.reshape(q.shape) if heads_as_rows else mixed[0].transpose(0, 1)

        return _torch_graphs.timed(work, repeats, device, check)

    makers = {}
    for (kernel, backend), dtype in product(BACKENDS[device].items(), TYPES[device]):
        makers[f"SDPA {kernel}, {dtype}"] = partial(peer, backend, dtype, False)
        if rows == 1:
            makers[f"SDPA {kernel}, {dtype}, heads as rows"] = partial(peer, backend, dtype, True)
    if rows == 1:
        unit, amount = "GB/s", cache.nbytes / 1e9
    else:
        unit, amount = "GFLOP/s", 2 * rows * length * HEADS * dim / 1e9  # the causal half
    compare(name, unit, amount, ours, forms_of_peer(makers), rounds, microseconds)
