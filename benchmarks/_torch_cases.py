"""Models of transformers in well-known shapes, with random weights, and a call of each."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf
from transformers.models.whisper.modeling_whisper import WhisperEncoder

CONTEXT, CAPACITY = 512, 640


class Case(NamedTuple):
    model: torch.nn.Module
    inputs: dict
    rewind: Callable = lambda: None  # undoes a few calls' effect on the inputs


def minilm(batch, length):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    model = hf.BertModel(hf.BertConfig(**sizes, num_hidden_layers=6))
    ids = torch.randint(30000, (batch, length))
    return Case(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def resnet(**sizes):
    model = hf.ResNetModel(hf.ResNetConfig(**sizes)).to(memory_format=torch.channels_last)
    image = torch.randn(1, 3, 224, 224).to(memory_format=torch.channels_last)
    return Case(model, {"pixel_values": image})


def whisper_encoder():
    sizes = {"d_model": 384, "encoder_ffn_dim": 1536, "encoder_attention_heads": 6}
    model = WhisperEncoder(hf.WhisperConfig(**sizes, encoder_layers=4))
    return Case(model, {"input_features": torch.randn(1, 80, 3000)})


def llama_step():
    """SmolLM2-135M's shape: one token, after CONTEXT of them in a static cache."""
    config = hf.LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
        tie_word_embeddings=True,
    )
    model, cache = hf.LlamaForCausalLM(config).eval(), hf.StaticCache(config, CAPACITY)
    model(torch.randint(49152, (1, CONTEXT)), past_key_values=cache, logits_to_keep=1)
    token, position = torch.tensor([[7]]), torch.tensor([[CONTEXT]])

    def rewind():
        for layer in cache.layers:
            layer.cumulative_length.fill_(CONTEXT)

    inputs = {"input_ids": token, "position_ids": position, "past_key_values": cache}
    return Case(model, inputs, rewind)


CASES = {
    "llama-step": llama_step,
    "minilm-1x16": lambda: minilm(1, 16),
    "minilm-8x128": lambda: minilm(8, 128),
    "minilm-32x128": lambda: minilm(32, 128),
    "whisper-encoder": whisper_encoder,
    "resnet-18": lambda: resnet(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "resnet-50": resnet,
}


def build(name, where):
    """In bf16 on a GPU, and f32 on the CPU."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32 if where == "cpu" else torch.bfloat16)
    with torch.device(where):
        case = CASES[name]()
    torch.set_default_dtype(torch.float32)
    case.model.eval()
    return case
