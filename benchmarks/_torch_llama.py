"""Llama in torch, as fast as we can make it, as the peer of ferrule.llm.

It has joint QKV and gate/up projections, a static KV cache and a position for each sequence, and
computes logits only for a sequence's last row. On CUDA, the parts of a layer on either side of
attention are compiled, once for all layers, so that several attention kernels can be tried. A
prefill or a decode step is one CUDA graph, the next token is chosen on the device, and the host
reads tokens a few steps behind. On the CPU, a prefill runs eagerly or is compiled whole, with its
weights frozen so that they are packed only once.

Each timer calls `keep(prompt, ids)` with what it made, for the caller to check.
"""

import time
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file
from torch._inductor import config as inductor_config
from torch.nn import functional as nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from _models import settings_of
from _torch_graphs import capture

AHEAD = 3  # decode steps queued beyond the one that the host waits for


def project(x, norm, w, eps):
    return nn.linear(nn.rms_norm(x, norm.shape, norm, eps), w)


def begin(table, turns, tokens, positions, kv_heads):
    """Gives the rows, a zero `pending`, RoPE's factors, and the length of each head's cache."""
    x, lengths = table[tokens], (positions + 1).int()[:, None].expand(-1, kv_heads).contiguous()
    return x, torch.zeros_like(x), turns[:, positions, None], lengths


def before_attention(x, pending, norm, qkv, keys, values, turns, sequences, positions, eps):
    """Stores the rows' keys and values, and gives their queries.

    `pending` is the last layer's output, whose addition is put off so that it fuses with the norm.
    With no `sequences`, each row is its own.
    """
    x, (_, kv_heads, _, dim) = x + pending, keys.shape
    heads = project(x, norm, qkv, eps).view(len(x), -1, dim)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if sequences is None:  # made here, the index is no load, and the stores fuse with the rest
        sequences = torch.arange(len(x), device=x.device)
    keys[sequences, :, positions] = rotated(k, turns)
    values[sequences, :, positions] = v
    return x, rotated(q, turns).contiguous()


def rotated(heads, turns):
    low, high = heads.chunk(2, -1)
    return heads * turns[0] + torch.cat([-high, low], -1) * turns[1]


def after_attention(x, mixed, out, norm, gate_up, down, eps):
    x = x + nn.linear(mixed, out)
    gate, up = project(x, norm, gate_up, eps).chunk(2, -1)
    return x, nn.linear(nn.silu(gate) * up, down)


def predict(x, pending, norm, head, eps):
    return project(x + pending, norm, head, eps).argmax(-1)


def advance(x, pending, norm, head, eps, tokens, positions):
    tokens.copy_(predict(x, pending, norm, head, eps))
    positions.add_(1)


def frozen(work, options):
    """`work` compiled whole, with the Parameters that it reads as constants."""
    compiled = torch.compile(work, fullgraph=True, dynamic=False, options=options)
    return torch.no_grad()(inductor_config.patch(freezing=True)(compiled))


class TorchLlama:
    """The checkpoint in `folder`, computed in `dtype`, for `batch` sequences of `capacity`."""

    def __init__(self, folder, batch, capacity, dtype, device):
        settings, stored = settings_of(folder), load_file(folder / "model.safetensors", device)
        self.device, self.eps = device, settings["rms_norm_eps"]
        self.kv_heads, dim = settings["num_key_value_heads"], settings["head_dim"]

        def joined(*names):
            weight = torch.cat([stored.pop(f"model.{name}.weight") for name in names]).to(dtype)
            return torch.nn.Parameter(weight, requires_grad=False) if device == "cpu" else weight

        def layer(n):
            def part(*names):
                return joined(*(f"layers.{n}.{name}" for name in names))

            shape = batch, self.kv_heads, capacity, dim
            return (
                (part("input_layernorm"), part(*(f"self_attn.{p}_proj" for p in "qkv"))),
                [torch.zeros(shape, dtype=dtype, device=device) for _ in "kv"],
                (
                    part("self_attn.o_proj"),
                    part("post_attention_layernorm"),
                    part("mlp.gate_proj", "mlp.up_proj"),
                    part("mlp.down_proj"),
                ),
            )

        self.layers = [layer(n) for n in range(settings["num_hidden_layers"])]
        self.table, self.norm = joined("embed_tokens").data, joined("norm").data
        frequencies = settings["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        angles = torch.outer(torch.arange(capacity).float(), frequencies).repeat(1, 2)
        self.turns = torch.stack([angles.cos(), angles.sin()]).to(device, dtype)

    def _compiled(self, *functions, tuned=False):
        """Compiles on CUDA. With `tuned`, Inductor makes a one-row matmul a fused reduction."""
        if self.device != "cuda":
            return functions
        options = {"coordinate_descent_tuning": tuned}
        return [torch.compile(f, fullgraph=True, dynamic=False, options=options) for f in functions]

    def _forward(self, parts, tokens, sequences, positions, attend):
        first, before, after = parts
        x, pending, turns, lengths = first(self.table, self.turns, tokens, positions, self.kv_heads)
        for attention_weights, caches, mlp_weights in self.layers:
            places = turns, sequences, positions
            x, q = before(x, pending, *attention_weights, *caches, *places, self.eps)
            mixed = attend(q, *caches, lengths).reshape(len(x), -1)
            x, pending = after(x, mixed, *mlp_weights, self.eps)
        return x, pending

    def _prompt(self, parts, ids, sequence):
        """Records a prompt's keys and values as `sequence`, and gives `_forward`'s result."""
        positions = torch.arange(len(ids), device=self.device)
        sequences = torch.full_like(positions, sequence)
        return self._forward(parts, ids, sequences, positions, partial(causal, sequence))

    def prefill(self, prompts, keep, backend, frozen_options=None):
        """A timer from having the next of `prompts` on the host to having its token there.

        With `frozen_options`, which are options of torch.compile, the whole prefill is compiled.
        """
        ids = torch.tensor(next(prompts), device=self.device)
        *parts, last = self._compiled(begin, before_attention, after_attention, predict)

        def work():
            with sdpa_kernel(backend):
                x, pending = self._prompt(parts, ids, 0)
            return last(x[-1:], pending[-1:], self.norm, self.table, self.eps)

        replay = frozen(work, frozen_options) if frozen_options else capture(work, self.device)

        def run():
            prompt, began = next(prompts), time.perf_counter()
            ids.copy_(torch.from_numpy(np.array(prompt)))
            token = replay().item()
            seconds = time.perf_counter() - began
            keep(prompt, [token])
            return seconds

        run()
        return run

    def remember(self, prompts):
        """Fills the cache with one prompt for each sequence, for `decode` to continue."""
        self._prompts = prompts
        for sequence, ids in enumerate(torch.tensor(prompts, device=self.device)):
            self._prompt((begin, before_attention, after_attention), ids, sequence)

    def decode(self, count, keep, attention):
        """A timer for the `count` steps after the first. Every token is read on the host."""
        prompts, on_cuda = self._prompts, self.device == "cuda"
        last_ids = torch.tensor([prompt[-1] for prompt in prompts], device=self.device)
        tokens, positions = last_ids.clone(), torch.full_like(last_ids, len(prompts[0]) - 1)
        functions = begin, before_attention, after_attention, advance
        *parts, last = self._compiled(*functions, tuned=True)
        attend = attention(self.layers[0][1][0])

        def work():
            x, pending = self._forward(parts, tokens, None, positions, attend)
            last(x, pending, self.norm, self.table, self.eps, tokens, positions)

        step = capture(work, self.device)
        landing = torch.zeros(1 + count, len(prompts), dtype=torch.int64, pin_memory=on_cuda)
        places, landed = landing.unbind(), landing.numpy()
        events = [torch.cuda.Event() if on_cuda else torch.cpu.Event() for _ in places]

        def stream():
            ahead = AHEAD if on_cuda else 0
            for index in range(-ahead, 1 + count):
                if index + ahead <= count:
                    step()
                    places[index + ahead].copy_(tokens, non_blocking=True)
                    events[index + ahead].record()
                if index >= 0:
                    events[index].synchronize()
                    yield landed[index].tolist()

        def run():
            tokens.copy_(last_ids)
            positions.fill_(len(prompts[0]) - 1)
            steps = stream()
            first, began = next(steps), time.perf_counter()
            rest = list(steps)
            seconds = time.perf_counter() - began
            keep(prompts[-1], [ids[-1] for ids in (first, *rest)])
            return seconds

        return run


def causal(sequence, q, keys, values, lengths):
    """Attention for a prompt that starts at position 0."""
    cached = (t[sequence, None, :, : len(q)] for t in (keys, values))
    queries = q.transpose(0, 1)[None]
    mixed = nn.scaled_dot_product_attention(queries, *cached, is_causal=True, enable_gqa=True)
    return mixed[0].transpose(0, 1)


# Each of the next three makes a decode step's attention, for caches that are shaped like `cache`.


def masked(cache):
    """Masked attention over the whole cache. Query heads that share a KV head become query rows."""
    batch, kv_heads, capacity, dim = cache.shape
    slots = torch.arange(capacity, device=cache.device)

    def attend(q, keys, values, lengths):
        rows, mask = q.view(batch, kv_heads, -1, dim), slots < lengths[..., None, None]
        return nn.scaled_dot_product_attention(rows, keys, values, mask)

    return attend


def split_flash(cache):
    """Split-KV flash attention over only the keys in use. Each KV head is passed as a sequence."""
    batch, kv_heads, capacity, dim = cache.shape
    starts = torch.arange(batch * kv_heads + 1, dtype=torch.int32, device=cache.device)
    extents = starts, starts * capacity, 1, capacity

    def attend(q, keys, values, lengths):
        rows = q.view(batch * kv_heads, -1, dim), keys.view(-1, 1, dim), values.view(-1, 1, dim)
        flash = torch.ops.aten._flash_attention_forward
        return flash(*rows, *extents, 0.0, False, False, seqused_k=lengths.view(-1))[0]

    return attend


def in_triton(keys_at_once, cache):
    import _triton_attention

    return partial(_triton_attention.attend, keys_at_once=keys_at_once)


# The attention kernels to try in a decode step, by device.
STEP_ATTENTION = {
    "cuda": {
        "flash": split_flash,
        "Triton by 64": partial(in_triton, 64),
        "Triton by 128": partial(in_triton, 128),
    },
    "cpu": {"masked": masked},
}
# The dtypes of a prefill to try, and for each the `backend` and `frozen_options`, by device.
PROMPT_TYPES = {"cuda": [torch.bfloat16], "cpu": [torch.bfloat16, torch.float32]}
PROMPT_FORMS = {
    "cuda": {
        "compiled, flash": (SDPBackend.FLASH_ATTENTION, None),
        "compiled, cuDNN": (SDPBackend.CUDNN_ATTENTION, None),
    },
    "cpu": {
        "eager": (SDPBackend.FLASH_ATTENTION, None),
        "frozen": (SDPBackend.FLASH_ATTENTION, {"max_autotune": False}),
        "frozen and tuned": (SDPBackend.FLASH_ATTENTION, {"max_autotune": True}),
    },
}
