"""Checkpoints for the benchmarks of ferrule.llm, and a check of their tokens by transformers."""

import itertools
import json
import math

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "tiny": dict(zip(_SIZES, (128, 256, 2, 2, 1, 1024), strict=True)),
    "135m": dict(zip(_SIZES, (576, 1536, 30, 9, 3, 49152), strict=True)),  # SmolLM2-135M
    "1b": dict(zip(_SIZES, (2048, 8192, 16, 32, 8, 128256), strict=True)),  # Llama-3.2-1B
}
# How far below the best logit a token's may be, where 1 is the distance to the mean logit.
SHORTFALLS = {"bf16": 0.1, "int8": 0.1, "int4": 0.6, "fp8": 0.6}


def download_smol():
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOL, allow_patterns=["*.json", "model*.safetensors"])


def settings_of(folder):
    settings = json.loads((folder / "config.json").read_bytes())
    return {"head_dim": settings["hidden_size"] // settings["num_attention_heads"]} | settings


def weight_shapes(settings):
    """The shape of each weight of a Llama with tied embeddings, by name."""
    width, hidden = settings["hidden_size"], settings["intermediate_size"]
    kv_width = settings["num_key_value_heads"] * width // settings["num_attention_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"embed_tokens": (settings["vocab_size"], width), "norm": (width,)}
    for n in range(settings["num_hidden_layers"]):
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def write_seeded(shape, folder):
    """Writes a bf16 checkpoint of one of SHAPES, with no tokenizer, and returns `folder`.

    Drawing a billion numbers would take longer than the benchmark. So each matrix is a window on
    one repeating sequence, whose period is a prime so that no two of its rows are alike.
    """
    settings = SHAPES[shape] | {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000.0,
    }
    rng, shapes, period = np.random.default_rng(0), weight_shapes(settings), 4_194_301
    cycle = rng.standard_normal(period, np.float32) / math.sqrt(settings["hidden_size"])
    longest = max(map(math.prod, shapes.values()))
    sequence = np.resize(cycle.astype(ml_dtypes.bfloat16), period + longest)

    def draw(shape):
        if len(shape) == 1:
            return rng.uniform(0.5, 1.5, shape).astype(ml_dtypes.bfloat16)
        return sequence[rng.integers(period) :][: math.prod(shape)].reshape(shape)

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    weights = {name: draw(shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def random_prompts(settings, length):
    """Yields lists of ids without end. No two begin alike, so a prefix cache saves nothing."""
    rng = np.random.default_rng(length)
    for first in itertools.count(100):
        yield [first, *rng.integers(100, settings["vocab_size"], length - 1).tolist()]


def shortfalls(logits, ids):
    """For each of `ids`, by its row of `logits`: 0 if it is the greedy token, about 1 if random."""
    chosen, best = logits[np.arange(len(ids)), ids], logits.max(1)
    return ((best - chosen) / (best - logits.mean(1))).tolist()


class Reference:
    """A checkpoint in transformers, in float32."""

    def __init__(self, folder, device):
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        self._torch = torch
        self._model = transformers.LlamaForCausalLM.from_pretrained(folder).to(device).float()

    def shortfalls(self, prompt, ids):
        """The shortfall of each of `ids`, teacher-forced."""
        tokens = self._torch.tensor([prompt + ids], device=self._model.device)
        logits = self._model(tokens[:, :-1], use_cache=False, logits_to_keep=len(ids)).logits[0]
        return shortfalls(logits.cpu().numpy(), ids)
