"""A whole Llama model from ferrule's ops. `python llama.py TEXT` continues TEXT with SmolLM2.

The prompt is recorded and run in batches. After that, each replay of one tape makes a token: it
reads the last token from device memory and writes the next one there, so the device never waits
for the host between tokens. `ferrule.llm` adds batching, chat and other families to this scheme.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ferrule as fr
from ferrule import ops

BATCH = 512  # rows of the prompt that go through the layers together
AHEAD = 3  # decode steps kept queued beyond the token that the host is waiting for
QUANTIZED = {"int8": fr.QuantDType.INT8, "int4": fr.QuantDType.INT4, "fp8": fr.QuantDType.FP8_E8M0}

Matrix = fr.Tensor | fr.QuantTensor
Reader = Callable[[str, tuple[int, ...]], NDArray[Any]]  # loads a weight, given its name and shape


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    tied: bool  # whether the embedding table is also the output matrix
    frequencies: NDArray[np.float32]  # RoPE's frequency for each pair of a head's elements


def upload(dev: fr.Device, array: NDArray[Any], weights: str | None) -> Matrix:
    if weights in QUANTIZED:
        return dev.quantize(array, QUANTIZED[weights])
    return dev.tensor(array, weights)


class Layer:
    def __init__(
        self, dev: fr.Device, c: Config, read: Reader, n: int, capacity: int, weights: str | None
    ) -> None:
        def part(name: str, *shape: int) -> NDArray[Any]:
            return read(f"model.layers.{n}.{name}.weight", shape)

        heads = {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
        qkv = [part(f"self_attn.{p}_proj", h * c.head_dim, c.width) for p, h in heads.items()]
        self.qkv = upload(dev, np.concatenate(qkv), weights)
        self.out = upload(dev, part("self_attn.o_proj", c.width, c.heads * c.head_dim), weights)
        self.gate = upload(dev, part("mlp.gate_proj", c.hidden, c.width), weights)
        self.up = upload(dev, part("mlp.up_proj", c.hidden, c.width), weights)
        self.down = upload(dev, part("mlp.down_proj", c.width, c.hidden), weights)
        self.attention_norm = dev.tensor(part("input_layernorm", c.width))
        self.mlp_norm = dev.tensor(part("post_attention_layernorm", c.width))
        self.keys, self.values = (
            dev.empty((c.kv_heads, capacity, c.head_dim), fr.f32) for _ in "kv"
        )


class Llama:
    """Holds one sequence of up to `capacity` tokens. Activations and the KV cache are f32.

    `weights` is "bf16", "int8", "int4" or "fp8", or None to keep the type that `read` gives.
    """

    def __init__(
        self,
        dev: fr.Device,
        config: Config,
        read: Reader,
        capacity: int,
        weights: str | None = None,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.dev, self.config, self.temperature, self.seed = (dev, config, temperature, seed)
        c, table = config, (config.vocabulary, config.width)
        precise = "int8" if weights == "int4" else weights  # four bits are too few for the logits
        self.embedding = upload(dev, read("model.embed_tokens.weight", table), precise)
        self.head = (
            self.embedding if c.tied else upload(dev, read("lm_head.weight", table), precise)
        )
        self.norm = dev.tensor(read("model.norm.weight", (c.width,)))
        self.layers = [Layer(dev, c, read, n, capacity, weights) for n in range(c.layers)]

        angles = np.outer(np.arange(capacity, dtype=np.float32), c.frequencies)
        self.cos, self.sin = dev.tensor(np.cos(angles)), dev.tensor(np.sin(angles))
        self.tokens = dev.zeros(capacity, fr.i32)
        self.logits = dev.empty(c.vocabulary, fr.f32)

        cb, position = dev.command_buffer(), fr.Param("position")
        self.predict(cb, self.forward(cb, position, rows=1)[0], position + 1)
        self.step = cb.capture()

    def forward(self, cb: fr.CommandBuffer, position: int | fr.Param, rows: int) -> fr.Tensor:
        """Records the layers for `rows` tokens from `position` on, and returns the activations."""
        c, dev = self.config, self.dev
        x, hidden = (dev.empty((rows, c.width), fr.f32), dev.empty((rows, c.hidden), fr.f32))
        qkv = dev.empty((rows, c.heads + 2 * c.kv_heads, c.head_dim), fr.f32)
        mixed = dev.empty((rows, c.heads, c.head_dim), fr.f32)

        ops.embedding(cb, self.tokens, self.embedding, x, position)
        for w in self.layers:
            ops.matmul(cb, x, w.qkv, qkv.reshape((rows, -1)), norm=w.attention_norm, eps=c.eps)
            ops.rope_attention(cb, qkv, self.cos, self.sin, w.keys, w.values, mixed, position)
            ops.matmul(cb, mixed.reshape((rows, -1)), w.out, x, residual=x)
            ops.gated_matmul(cb, x, w.gate, w.up, hidden, norm=w.mlp_norm, eps=c.eps)
            ops.matmul(cb, hidden, w.down, x, residual=x)
        return x

    def predict(self, cb: fr.CommandBuffer, x: fr.Tensor, position: int | fr.Param) -> None:
        """Records choosing the token at `position` from `x`, the previous token's activations."""
        ops.matmul(cb, x, self.head, self.logits, norm=self.norm, eps=self.config.eps)
        if self.temperature:
            heat, seed = self.temperature, self.seed
            ops.sample(cb, self.logits, self.tokens, position, temperature=heat, seed=seed)
        else:
            ops.argmax(cb, self.logits, self.tokens, position)

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Records the prompt's work, and returns an iterator that makes the next `count` tokens."""
        start, capacity = len(prompt), self.tokens.shape[0]
        if not 0 < start < start + count <= capacity:
            raise ValueError(
                f"the prompt has {start} tokens and {count} more are wanted; "
                f"both must be at least 1, and together at most the capacity, {capacity}"
            )
        self.tokens[:start].write(np.array(prompt, np.int32))
        cb = self.dev.command_buffer()
        for position in range(0, start, BATCH):
            x = self.forward(cb, position, rows=min(BATCH, start - position))
        self.predict(cb, x[-1], start)
        return self._stream(cb, start, start + count)

    def _stream(self, prefill: fr.CommandBuffer, start: int, end: int) -> Iterator[int]:
        queue = deque([prefill.commit()])
        for position in range(start, end):
            while len(queue) <= AHEAD and position + len(queue) < end:
                queue.append(self.step.replay(position=position + len(queue) - 1))
            queue.popleft().wait()
            # An ordered read would wait for the rest of the queue, which writes `tokens` too.
            yield int(self.tokens[position].numpy(ordered=False))


SMOL = Config(
    vocabulary=49152,
    width=576,
    hidden=1536,
    layers=30,
    heads=9,
    kv_heads=3,
    head_dim=64,
    eps=1e-5,
    tied=True,
    frequencies=(100_000.0 ** -(np.arange(32) / 32)).astype(np.float32),
)


def main(text: str, count: int = 48) -> None:
    import ml_dtypes  # noqa: F401 (it gives NumPy the bfloat16 that safetensors asks for)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 needs this, and 0.x lacks it
        tokenizer = tokenizer.compile()
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    prompt = tokenizer.encode(text).ids
    with fr.Device() as dev:
        model = Llama(dev, SMOL, lambda name, shape: stored[name], len(prompt) + count)
        print(text + tokenizer.decode(list(model.generate(prompt, count))))


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "Once upon a time")
