"""Small random models of transformers against eager PyTorch, with nothing left to PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 300}
SPECIAL = {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHISPER = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 128}.items()
}


def ids(batch, length):
    return {"input_ids": torch.randint(300, (batch, length))}


def padded(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return ids(batch, length) | {"attention_mask": mask}


def speech(batch, length):
    tokens = torch.randint(300, (batch, length))
    return {"input_features": torch.randn(batch, 80, 100), "decoder_input_ids": tokens}


MODELS = {
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), ids),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)), padded),
    "gemma3": (lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**DECODER, sliding_window=8)), ids),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, **SPECIAL)),
        ids,
    ),
    "bert": (lambda: hf.BertModel(hf.BertConfig(**ENCODER, vocab_size=300)), padded),
    "vit": (
        lambda: hf.ViTModel(hf.ViTConfig(**ENCODER, image_size=32, patch_size=8)),
        lambda batch, _: {"pixel_values": torch.randn(batch, 3, 32, 32)},
    ),
    "whisper": (
        lambda: hf.WhisperModel(
            hf.WhisperConfig(
                d_model=64, max_source_positions=50, decoder_start_token_id=1, **WHISPER, **SPECIAL
            )
        ),
        speech,
    ),
    "resnet": (
        lambda: hf.ResNetModel(
            hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2])
        ),
        lambda batch, length: {"pixel_values": torch.randn(batch, 3, length + 20, length + 24)},
    ),
}


def made(name):
    """With no weight left at the 0 or 1 that would hide its absence."""
    torch.manual_seed(0)
    model = MODELS[name][0]().eval()
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += torch.rand_like(tensor) * (0.5 if "var" in key else 0.2)
    return model


def converted(inputs, where, dtype):
    return {k: v.to(where, dtype if v.is_floating_point() else None) for k, v in inputs.items()}


def error(actual, expected):
    return float((actual.cpu().double() - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_eager_at_several_sizes(target, name):
    model = made(name)
    # Dynamo breaks the graph of Whisper's decoder in some versions of transformers.
    compiled = target.compile(copy.deepcopy(model).to(target.where), fullgraph=name != "whisper")
    for batch, length in (2, 9), (3, 11), (2, 40), (1, 5):
        inputs, before = MODELS[name][1](batch, length), target.device.stats().submissions
        actual = compiled(**converted(inputs, target.where, torch.float32))[0]
        torch.testing.assert_close(actual.cpu(), model(**inputs)[0], rtol=1e-4, atol=1e-5)
        assert target.device.stats().submissions > before


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", torch.bfloat16), ("bert", torch.float16), ("resnet", torch.bfloat16)],
    ids=str,
)
def test_a_16_bit_model_is_as_accurate_as_eager(target, name, dtype):
    model, inputs = made(name).to(dtype), converted(MODELS[name][1](2, 21), "cpu", dtype)
    exact = copy.deepcopy(model).double()(**converted(inputs, "cpu", torch.float64))[0]
    eagers = error(model(**inputs)[0], exact)
    actual = target.compile(model.to(target.where))(**converted(inputs, target.where, dtype))[0]
    assert actual.dtype is dtype
    assert error(actual, exact) < 1.5 * eagers


def test_a_static_cache_is_updated_in_place(target):
    model, prompt = made("llama").to(target.where), ids(2, 6)["input_ids"].to(target.where)
    caches = [hf.StaticCache(model.config, 16) for _ in range(2)]
    for cache in caches:
        model(prompt, past_key_values=cache)
    step, keys = target.compile(model), caches[0].layers[1].keys
    for position in range(6, 11):
        token, at = prompt[:, position - 6, None].clone(), prompt.new_full((2, 1), position)
        actual, expected = (
            function(token, position_ids=at, past_key_values=cache).logits
            for function, cache in zip((step, model), caches, strict=True)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert caches[0].layers[1].keys is keys
    torch.testing.assert_close(keys, caches[1].layers[1].keys, rtol=1e-4, atol=1e-5)
