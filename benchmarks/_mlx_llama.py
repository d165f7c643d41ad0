"""A Llama in MLX, in several forms that each take the calls of decode.py's timers."""

from collections import deque
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from safetensors.numpy import load_file

from _mlx_peers import Dense, Quantized, matrix_like, to_mlx
from _models import settings_of, weight_shapes
from decode import QUANTIZED

HAS_MLX_LM = find_spec("mlx_lm") is not None
STEPS_AHEAD = 3  # as ferrule.llm keeps queued on a GPU
EMBEDDING = "model.embed_tokens"
# A layer's matrices, each made of these in the checkpoint. ferrule too has one product for each.
JOINED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


class Weights:
    """A checkpoint of `write_seeded`, with the values that `llm.load` gives it in `kind`."""

    def __init__(self, dev, folder, kind):
        self.folder, self.settings = folder, settings_of(folder)
        stored = load_file(folder / "model.safetensors")
        self.norms = {name: to_mlx(array) for name, array in stored.items() if array.ndim == 1}

        def matrix(names, kind):
            array = np.concatenate([stored.pop(f"{name}.weight") for name in names])
            if kind in QUANTIZED:
                return matrix_like(dev.quantize(array, QUANTIZED[kind]))
            return Dense(to_mlx(array))

        self.embedding = matrix([EMBEDDING], "int8" if kind == "int4" else kind)
        self.layers = [
            {
                joint: matrix([f"model.layers.{n}.{part}" for part in parts], kind)
                for joint, parts in JOINED.items()
            }
            for n in range(self.settings["num_hidden_layers"])
        ]
        mx.eval(self.norms, self.embedding, self.layers)

    def apart(self):
        """The matrices by their names in the checkpoint, as views that take no more memory."""
        matrices, shapes = {EMBEDDING: self.embedding}, weight_shapes(self.settings)
        for n, layer in enumerate(self.layers):
            for joint, parts in JOINED.items():
                whole, end = layer[joint], 0
                for name in (f"model.layers.{n}.{part}" for part in parts):
                    top, end = end, end + shapes[f"{name}.weight"][0]
                    matrices[name] = type(whole)(*(plane[top:end] for plane in whole))
        return matrices


class Answer(NamedTuple):
    ids: list
    cached_tokens: int


class Generator:
    """Greedy decoding, called as `llm.Model` is. A repeated prompt is not prefilled again."""

    _last_prompt = None

    def generate(self, prompt, max_tokens):
        cached = len(prompt) - 1 if prompt == self._last_prompt else 0
        self._last_prompt = prompt
        return Answer(self._continue(prompt[cached:], cached, max_tokens), cached)

    def generate_many(self, prompts, max_tokens, ignore_end):
        return [self.generate(prompt, max_tokens) for prompt in prompts]

    def _continue(self, ids, position, count):
        """Puts `ids` in the cache from `position` on, and returns the next `count` tokens."""
        raise NotImplementedError


@partial(mx.compile, shapeless=True)
def _silu_mul(gate, up):
    return gate * mx.sigmoid(gate) * up


class Llama(Generator):
    """With `compiled`, a pass is one graph of fixed shapes, so a step masks the unused cache."""

    def __init__(self, weights, capacity, compiled):
        self._weights, self._compiled, c = weights, compiled, weights.settings
        shape = (1, c["num_key_value_heads"], capacity, c["head_dim"])
        self._cache = [[mx.zeros(shape, mx.bfloat16) for _ in "kv"] for _ in weights.layers]
        self._places = mx.arange(capacity)
        mx.eval(self._cache, self._places)
        self._pass = mx.compile(self._forward) if compiled else self._forward

    def _continue(self, ids, position, count):
        token, queued, answer = mx.array(ids, mx.uint32), deque(), []
        for _ in range(count):
            place = mx.array([position]) if self._compiled else position
            position += token.size
            # No other reference to the old cache remains, so MLX updates it in place.
            token, self._cache = self._pass(token, place, self._cache)
            mx.async_eval(token, self._cache)
            queued.append(token)
            if len(queued) > STEPS_AHEAD:
                answer.append(queued.popleft().item())
        return answer + [token.item() for token in queued]

    def _forward(self, ids, position, cache):
        w, c, rows = self._weights, self._weights.settings, ids.size
        heads, kv_heads, dim = c["num_attention_heads"], c["num_key_value_heads"], c["head_dim"]
        turn = {"traditional": False, "base": c["rope_theta"], "scale": 1.0, "offset": position}
        mask = "causal" if rows > 1 else self._places <= position if self._compiled else None

        def norm(x, name):
            return mx.fast.rms_norm(x, w.norms[f"model.{name}.weight"], c["rms_norm_eps"])

        def store(whole, new):
            if self._compiled:
                return mx.slice_update(whole, new, position, axes=[2])
            whole[:, :, position : position + rows] = new
            return whole

        x, updated = w.embedding.rows(ids), []
        for n, (layer, (keys, values)) in enumerate(zip(w.layers, cache, strict=True)):
            qkv = layer["qkv"].times(norm(x, f"layers.{n}.input_layernorm"))
            qk, v = mx.split(qkv.reshape(1, rows, -1, dim).swapaxes(1, 2), [heads + kv_heads], 1)
            q, k = mx.split(mx.fast.rope(qk, dim, **turn), [heads], 1)
            keys, values = store(keys, k), store(values, v)
            updated.append([keys, values])
            if rows == 1 and self._compiled:
                k, v = keys, values
            elif rows == 1:  # several rows are a whole prompt, and see only one another
                k, v = keys[:, :, : position + 1], values[:, :, : position + 1]
            mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=dim**-0.5, mask=mask)
            x = x + layer["out"].times(mixed.swapaxes(1, 2).reshape(rows, -1))
            gate_up = layer["gate_up"].times(norm(x, f"layers.{n}.post_attention_layernorm"))
            x = x + layer["down"].times(_silu_mul(*mx.split(gate_up, 2, -1)))
        return w.embedding.times(norm(x[-1:], "norm")).argmax(-1), updated


class MlxLm(Generator):
    """mlx_lm's model, cache and loop, on the same arrays as `Llama`."""

    def __init__(self, weights):
        from mlx import nn
        from mlx_lm.generate import generate_step
        from mlx_lm.models.cache import make_prompt_cache
        from mlx_lm.utils import load_model

        # The lazy weights are replaced before anything reads or quantizes them.
        model, _ = load_model(weights.folder, lazy=True)
        matrices, arrays = weights.apart(), dict(weights.norms)
        formats = {name: m.format for name, m in matrices.items() if isinstance(m, Quantized)}
        nn.quantize(model, class_predicate=lambda name, _: formats.get(name, False))
        for name, matrix in matrices.items():
            arrays |= {f"{name}.{plane}": array for plane, array in matrix._asdict().items()}
        model.load_weights(list(arrays.items()))
        mx.eval(model.parameters())
        self._cache = make_prompt_cache(model)
        self._steps = partial(generate_step, model=model, prompt_cache=self._cache)

    def _continue(self, ids, position, count):
        for layer in self._cache:
            layer.trim(layer.offset - position)
        # After each token that it yields, mlx_lm has queued another step, whose work must neither
        # count nor run on into the next timer's turn. So it is asked for one fewer, and the last
        # token is taken from its sampler.
        picked = []

        def pick(logprobs):
            picked.append(logprobs.argmax(-1))
            return picked[-1]

        steps = self._steps(mx.array(ids), max_tokens=count - 1, sampler=pick)
        return [*(token for token, _ in steps), picked[-1].item()]


def llama_forms(weights, capacity):
    """For each form, a function that makes its `Generator`."""
    forms = {
        "mx.fast": partial(Llama, weights, capacity, compiled=False),
        "mx.fast, compiled": partial(Llama, weights, capacity, compiled=True),
    }
    return forms | ({"mlx_lm": partial(MlxLm, weights)} if HAS_MLX_LM else {})
