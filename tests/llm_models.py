"""Small random checkpoints for the tests of ferrule.llm. They share shapes, and so kernels."""

import json
import time

import numpy as np
import pytest

VOCABULARY = 160
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 640,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def random_weights(shapes):
    """Weights with which activations and logits are about 1, and norms and biases matter."""
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32)
        is_norm = name.endswith("norm.weight")
        weights[name] = 1 + values / 4 if is_norm else values / np.float32(shape[-1] ** 0.5)
    return weights


def llama_weights():
    layer = {"self_attn.q_proj": (256, 128), "self_attn.o_proj": (128, 256)}
    layer |= {"self_attn.k_proj": (128, 128), "self_attn.v_proj": (128, 128)}
    layer |= {"mlp.gate_proj": (192, 128), "mlp.up_proj": (192, 128), "mlp.down_proj": (128, 192)}
    layer |= {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
    shapes = {f"model.layers.{n}.{name}": shape for n in (0, 1) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, 128))
    return random_weights({f"{k}.weight": v for k, v in (shapes | {"model.norm": (128,)}).items()})


def save(folder, weights=None, **settings):
    """Writes a checkpoint with no tokenizer, by default of a Llama."""
    safetensors = pytest.importorskip("safetensors.numpy")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | SHAPE | settings))
    safetensors.save_file(weights or llama_weights(), folder / "model.safetensors")
    return folder


def prompt(length, seed=0):
    """The last id is left out, so that a test can give it a meaning."""
    return np.random.default_rng([length, seed]).integers(VOCABULARY - 1, size=length).tolist()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
