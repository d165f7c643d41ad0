"""One row of attention.py: ferrule against each of torch's SDPA kernels."""

from functools import partial
from itertools import product
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import _torch_graphs
import ferrule as fr
from _timing import forms_of_peer, timed
from _torch_graphs import check_close, share

HEADS, KV_HEADS = 32, 8
BACKENDS = {
    "cuda": {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION},
    "cpu": {"flash": SDPBackend.FLASH_ATTENTION},
}
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
CYCLED_BYTES = 1 << 28  # several times any last-level cache
MAX_COPIES = 64  # which is more than a model's layers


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


def measure(dev, name, rows, length, dim, type_name, rounds):
    """Prints one row. Decode cycles through copies of the KV cache, as a model's layers do."""
    device, dtype = dev.backend, TYPES[type_name]
    normal = partial(torch.randn, dtype=dtype, device=device)
    q, cache = normal(rows, HEADS, dim), normal(2, KV_HEADS, length, dim)
    copies = min(max(CYCLED_BYTES // cache.nbytes, 4), MAX_COPIES) if rows == 1 else 1
    repeats = MAX_COPIES if rows == 1 else {"cuda": 8, "cpu": 1}[device]
    caches = [cache.clone() for _ in range(copies)]
    check = partial(check_close, want=exact(q, *cache), tolerance=1e-2)

    def ours(precision):
        out = torch.full_like(q, torch.nan)
        our_q, our_out, *our_caches = (share(dev, t) for t in (q, out, *caches))

        def record(cb, turn):
            keys, values = our_caches[turn % copies]
            fr.ops.attention(cb, our_q, keys, values, our_out, length - rows, precision=precision)

        timer = timed(dev, record, repeats)
        timer()
        check(out)
        return timer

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

    # A CPU without bf16 instructions is faster in f32, so torch may keep its operands that way.
    types = {dtype, torch.float32} if device == "cpu" else {dtype}
    fast, others = ours("fast"), {"exact": forms_of_peer({"exact": partial(ours, "exact")})}
    for kernel, backend in BACKENDS[device].items():
        forms = product(types, (False, True) if rows == 1 else (False,))
        makers = {f"SDPA {kernel}, {form}": partial(peer, backend, *form) for form in forms}
        others[f"SDPA {kernel}"] = forms_of_peer(makers)
    if rows == 1:
        unit, amount = "GB/s", cache.nbytes / 1e9
    else:
        unit, amount = "GFLOP/s", 2 * rows * length * HEADS * dim / 1e9  # the causal half
    report(name, unit, amount, fast, others, rounds)


def report(name, unit, amount, fast, others, rounds):
    """`others` has the timers of each rival's forms, of which the fastest counts."""
    timers = {"fast": fast}
    for rival, forms in others.items():
        if forms:
            timers[rival] = min(forms.values(), key=lambda timer: min(timer(), timer()))
    turns = [{who: timer() for who, timer in timers.items()} for _ in range(rounds)]
    seconds = {who: median(turn[who] for turn in turns) for who in timers}
    ours = seconds.pop("fast")
    line = f"{name:30} fast {1e6 * ours:8.1f} ({amount / ours:.0f} {unit})"
    for rival, taken in seconds.items():
        ratio = median(turn[rival] / turn["fast"] for turn in turns)
        line += f"   {rival} {1e6 * taken:.1f} ({ratio:.2f})"
    print(line, flush=True)
