"""Llama in torch, with every optimisation that examples/llama.py has.

It has fused QKV and gate/up projections and a static KV cache, and computes logits only for the
last row. On CUDA, everything but attention is compiled, a prefill or a decode step is one CUDA
graph, the next token is chosen on the device, and the host reads tokens with the same lag as in
ferrule. Attention stays outside the compiled parts, so that each of torch's attention kernels can
be tried. On the CPU, a prefill runs eagerly or is compiled whole, with its weights frozen so that
they are packed only once.
"""

import time
from collections import deque

import numpy as np
import torch
from torch._inductor import config as inductor_config
from torch.nn import functional as nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from _torch_graphs import capture, check_close
from llama import AHEAD

TOLERANCES = {torch.bfloat16: 0.1, torch.float32: 1e-3}  # of the logits, in relative L2 error


def project(x, norm, w, eps):
    return nn.linear(nn.rms_norm(x, norm.shape, norm, eps), w)


def before_attention(x, norm, qkv, keys, values, cosines, sines, positions, eps):
    """Stores the keys and values of the rows `x`, and gives their queries."""
    kv_heads, _, dim = keys.shape
    heads = project(x, norm, qkv, eps).view(len(x), -1, dim)
    qk, v = heads[:, :-kv_heads], heads[:, -kv_heads:]
    low, high = qk.chunk(2, -1)
    qk = qk * cosines[positions, None] + torch.cat([-high, low], -1) * sines[positions, None]
    keys.index_copy_(1, positions, qk[:, -kv_heads:].transpose(0, 1))
    values.index_copy_(1, positions, v.transpose(0, 1))
    return qk[:, :-kv_heads].contiguous()


def after_attention(x, mixed, out, norm, gate_up, down, eps):
    x = x + nn.linear(mixed.reshape(len(x), -1), out)
    gate, up = project(x, norm, gate_up, eps).chunk(2, -1)
    return x + nn.linear(nn.silu(gate) * up, down)


def predict(x, norm, head, eps):
    logits = project(x, norm, head, eps)
    return logits, logits.argmax(-1)


def begin_step(table, masks, token, position, kv_heads):
    return table[token], masks[position], (position + 1).int().repeat(kv_heads)


def frozen(work, options):
    """`work` compiled whole, with the Parameters that it reads as constants."""
    compiled = torch.compile(work, fullgraph=True, dynamic=False, options=options)
    return torch.no_grad()(inductor_config.patch(freezing=True)(compiled))


class TorchLlama:
    """The model that `config` and `read` describe, computed in `dtype`."""

    def __init__(self, config, read, capacity, dtype, device):
        def weight(name, *shape):
            return torch.from_numpy(read(f"{name}.weight", shape).astype(np.float32)).to(self.empty)

        def freezable(*weights):
            if device != "cpu":
                return weights
            return tuple(torch.nn.Parameter(w, requires_grad=False) for w in weights)

        def layer(n):
            def part(name, *shape):
                return weight(f"model.layers.{n}.{name}", *shape)

            heads = {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
            qkv = [part(f"self_attn.{p}_proj", h * c.head_dim, c.width) for p, h in heads.items()]
            gate_up = [part(f"mlp.{p}_proj", c.hidden, c.width) for p in ("gate", "up")]
            return (
                freezable(part("input_layernorm", c.width), torch.cat(qkv)),
                [self.empty.new_zeros(c.kv_heads, capacity, c.head_dim) for _ in "kv"],
                freezable(
                    part("self_attn.o_proj", c.width, c.heads * c.head_dim),
                    part("post_attention_layernorm", c.width),
                    torch.cat(gate_up),
                    part("mlp.down_proj", c.width, c.hidden),
                ),
            )

        c = self.config = config
        self.device, self.empty = device, torch.empty(0, dtype=dtype, device=device)
        self.layers = [layer(n) for n in range(c.layers)]
        self.table = weight("model.embed_tokens", c.vocabulary, c.width)
        self.head = self.table if c.tied else weight("lm_head", c.vocabulary, c.width)
        self.norm = weight("model.norm", c.width)
        angles = torch.outer(torch.arange(capacity).float(), torch.from_numpy(c.frequencies))
        self.turns = [t.repeat(1, 2).to(self.empty) for t in (angles.cos(), angles.sin())]
        self.slots = torch.arange(capacity, device=device)

    def _compiled(self, function, tuned=False):
        """Compiles on CUDA. With `tuned`, Inductor makes a one-row matmul a fused reduction."""
        if self.device != "cuda":
            return function
        options = {"coordinate_descent_tuning": tuned}
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def _forward(self, parts, x, positions, attend):
        (before, after, last), eps = parts, self.config.eps
        for attention_weights, caches, mlp_weights in self.layers:
            q = before(x, *attention_weights, *caches, *self.turns, positions, eps)
            x = after(x, attend(q, *caches), *mlp_weights, eps)
        return last(x[-1:], self.norm, self.head, eps)

    def _check(self, logits, want):
        check_close(logits[0].cpu(), torch.from_numpy(want), TOLERANCES[self.empty.dtype])

    def prefill(self, prompt, backend, want, frozen_options=None):
        """A timer from having `prompt` on the host to having the next token on the host.

        With `frozen_options`, which are options of torch.compile, the whole prefill is compiled.
        """
        ids, positions = torch.tensor(prompt, device=self.device), self.slots[: len(prompt)]
        parts = [self._compiled(f) for f in (before_attention, after_attention, predict)]

        def work():
            with sdpa_kernel(backend):
                attend = causal_ungrouped if backend == SDPBackend.EFFICIENT_ATTENTION else causal
                return self._forward(parts, self.table[ids], positions, attend)

        replay = frozen(work, frozen_options) if frozen_options else capture(work, self.device)
        self._check(replay()[0], want)

        def run():
            began = time.perf_counter()
            ids.copy_(torch.from_numpy(np.array(prompt)))
            replay()[1].item()
            return time.perf_counter() - began

        return run

    def decode(self, prompt, count, attention, want):
        """A timer for the `count` tokens after the first. Every token is read on the host."""
        plain, on_cuda = (before_attention, after_attention, predict), self.device == "cuda"
        ids = torch.tensor(prompt, device=self.device)
        token, position = ids[-1:].clone(), self.slots[len(prompt) - 1 : len(prompt)].clone()
        masks = torch.where(self.slots <= self.slots[:, None], 0.0, -torch.inf).to(self.empty)
        begin, *parts = (self._compiled(f, tuned=True) for f in (begin_step, *plain))
        attend = attention(self.config.kv_heads, len(self.slots), self.device)

        def work():
            x, mask, used = begin(self.table, masks, token, position, self.config.kv_heads)
            logits, best = self._forward(parts, x, position, lambda *t: attend(*t, mask, used))
            token.copy_(best)
            position.add_(1)
            return logits

        def rewind():
            token.copy_(ids[-1:])
            position.fill_(len(prompt) - 1)

        self._forward(plain, self.table[ids[:-1]], self.slots[: len(prompt) - 1], causal)
        step = capture(work, self.device)
        rewind()
        self._check(step(), want)
        landing = torch.zeros(1 + count, dtype=torch.int64, pin_memory=on_cuda)
        places, landed = landing.split(1), landing.numpy()
        events = [torch.cuda.Event() if on_cuda else torch.cpu.Event() for _ in places]

        def stream():
            queue = deque()
            for index in range(1 + count):
                while len(queue) <= AHEAD and (ahead := index + len(queue)) <= count:
                    step()
                    places[ahead].copy_(token, non_blocking=True)
                    events[ahead].record()
                    queue.append(events[ahead])
                queue.popleft().synchronize()
                yield int(landed[index])

        def run():
            rewind()
            tokens = stream()
            next(tokens)
            began = time.perf_counter()
            assert len(list(tokens)) == count
            return time.perf_counter() - began

        return run


def causal(q, keys, values):
    """Attention for a prompt that starts at position 0."""
    rows = len(q)
    operands = q.transpose(0, 1)[None], keys[None, :, :rows], values[None, :, :rows]
    grouped = len(keys) < q.shape[1]
    mixed = nn.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=grouped)
    return mixed[0].transpose(0, 1)


def causal_ungrouped(q, keys, values):
    """`causal` with the KV heads repeated: the only CUDA kernel that takes f32 has no GQA."""
    sharing = q.shape[1] // len(keys)
    return causal(
        q, *(t[:, None].expand(-1, sharing, -1, -1).flatten(0, 1) for t in (keys, values))
    )


def masked(backend):
    """Masked attention over the whole cache. Query heads that share a KV head become query rows."""

    def attend(q, keys, values, mask, used):
        with sdpa_kernel(backend):
            rows = q.view(1, len(keys), -1, q.shape[-1])
            return nn.scaled_dot_product_attention(rows, keys[None], values[None], mask[None, None])

    return lambda kv_heads, capacity, device: attend


def split_flash(kv_heads, capacity, device):
    """Split-KV flash attention over only the keys in use. Each KV head is passed as a sequence."""
    starts = torch.arange(kv_heads + 1, dtype=torch.int32, device=device)
    cache_starts = starts * capacity

    def attend(q, keys, values, mask, used):
        dim = q.shape[-1]
        operands = q.view(kv_heads, -1, dim), keys.view(-1, 1, dim), values.view(-1, 1, dim)
        lengths = starts, cache_starts, 1, capacity
        flash = torch.ops.aten._flash_attention_forward
        return flash(*operands, *lengths, 0.0, False, False, seqused_k=used)[0]

    return attend


# The attention kernels to try, by device: for a decode step, and for a prefill in each dtype.
STEP_ATTENTION = {
    "cuda": {
        "flash": split_flash,
        "masked": masked(SDPBackend.EFFICIENT_ATTENTION),
        "masked cuDNN": masked(SDPBackend.CUDNN_ATTENTION),
    },
    "cpu": {"masked": masked(SDPBackend.FLASH_ATTENTION)},
}
_FLASH = {"flash": SDPBackend.FLASH_ATTENTION}
PROMPT_ATTENTION = {
    "cuda": {
        torch.bfloat16: _FLASH | {"cuDNN": SDPBackend.CUDNN_ATTENTION},
        torch.float32: {"efficient": SDPBackend.EFFICIENT_ATTENTION},
    },
    "cpu": {torch.bfloat16: _FLASH, torch.float32: _FLASH},
}
# The `frozen_options` to try for a prefill, by device.
PROMPT_COMPILATION = {
    "cuda": {"torch.compile": None},
    "cpu": {
        "eager": None,
        "frozen": {"max_autotune": False},
        "frozen and tuned": {"max_autotune": True},
    },
}
