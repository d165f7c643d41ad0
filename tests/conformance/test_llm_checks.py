"""What ferrule.llm refuses, and in which words."""

import math

import numpy as np
import pytest

import ferrule as fr
from ferrule import llm
from llm_models import llama_weights, prompt, save


@pytest.fixture(scope="module")
def model(backend, tmp_path_factory):
    with llm.load(save(tmp_path_factory.mktemp("llama")), device=backend, precision="exact") as m:
        yield m
        assert m.device.stats().dispatches == 0


def refusal(kind, call, *args, **options):
    with pytest.raises(kind) as caught:
        call(*args, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'; use a model of type llama, mistral"),
        ({"model_type": None}, "model_type is None"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"quantization": {"bits": 4}}, "quantized"),
        ({"rope_traditional": True}, "rope_traditional is set"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping is set"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is set"),
        ({"use_bidirectional_attention": True}, "the model is an encoder"),
        ({"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": {"type": "mrope"}}, "the RoPE type is 'mrope'"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "a list of 32 numbers"),
        ({"rope_theta": "1e4"}, "rope_theta is '1e4'; it must be a number above 0"),
        ({"hidden_size": 128.5}, "hidden_size is 128.5; it must be a whole number"),
        ({"num_hidden_layers": 10**9}, "it must be at most 1024"),
        ({"num_key_value_heads": 3}, "a multiple of num_key_value_heads, 3"),
        ({"head_dim": 512}, "head_dim is 512; it must be even, and at most 256"),
        ({"tie_word_embeddings": "false"}, "true or false, unquoted"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types must list"),
        ({"num_hidden_layers": 1}, "has model.layers.1.input_layernorm.weight, which a llama of 1"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight"),
        ({"model_type": "qwen2"}, "lacks model.layers.0.self_attn.k_proj.bias"),
        ({"intermediate_size": 64}, "implies floats of shape (64, 128)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_that_cannot_be_run_as_it_is(settings, words, tmp_path, model):
    folder = save(tmp_path, **settings)
    message = refusal(llm.CheckpointError, llm.load, folder, device=model.device)
    assert words in message
    assert str(folder) in message


def test_weights_that_cannot_be_quantized(tmp_path, model):
    weights = llama_weights()
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = np.nan
    message = refusal(fr.Error, llm.load, save(tmp_path, weights), weights="int8")
    assert message.startswith("cannot store model.layers.1.mlp.up_proj")


@pytest.mark.parametrize(
    "option",
    [{"weights": "q4"}, {"precision": "high"}, {"max_batch": 0}, {"cache_bytes": 1000}],
    ids=str,
)
def test_a_bad_argument_of_load(option, tmp_path, model):
    [(name, value)] = option.items()
    message = refusal(ValueError, llm.load, save(tmp_path), device=model.device, **option)
    assert message.startswith(f"{name} is {value!r}")


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("max_tokens", 0, ValueError),
        ("max_tokens", 2.5, TypeError),
        ("max_tokens", True, TypeError),
        ("temperature", -1, ValueError),
        ("temperature", math.nan, ValueError),
        ("temperature", math.inf, ValueError),
        ("temperature", "1", TypeError),
        ("top_k", -1, ValueError),
        ("top_p", 1.5, ValueError),
        ("min_p", -0.1, ValueError),
        ("repetition_penalty", 0, ValueError),
        ("seed", 2**64, ValueError),
        ("stop", [1], TypeError),
        ("stop", ["a", ""], ValueError),
        ("raw", "no", TypeError),
        ("max_new_tokens", 1, TypeError),
    ],
)
def test_a_bad_option(name, value, kind, model):
    for call in model.generate, model.stream, model.encode:
        assert name in refusal(kind, call, [1], **{name: value})
    assert name in refusal(kind, model.generate_many, [[1]], **{name: value})


@pytest.mark.parametrize(
    ("ids", "kind", "words"),
    [
        ([], ValueError, "the prompt has no tokens"),
        ([1, 160], ValueError, "the id 160; ids must be 0 to 159"),
        ([-1, 2], ValueError, "the id -1"),
        ([2**32 + 1], ValueError, "the id 4294967297"),
        ([1.0], TypeError, "[1.0]"),
        ([[1], [2, 3]], TypeError, "a flat list of token ids"),
        (["one", "two"], TypeError, "['one', 'two']"),
        (None, TypeError, "is None"),
        ([1] * 641, ValueError, "the model's context is 640; shorten the prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt(ids, kind, words, model):
    for call in model.generate, model.stream, model.encode, model.logits:
        assert words in refusal(kind, call, ids)
    message = refusal(kind, model.generate_many, [[1], [2], ids])
    assert message.startswith("prompts[2]: ")


def test_the_prompt_and_the_answer_must_fit_the_context(model):
    assert model.encode(prompt(600), max_tokens=40) == prompt(600)
    message = refusal(ValueError, model.encode, prompt(600), max_tokens=41)
    assert message.endswith("is 640; shorten the prompt or lower max_tokens")
    assert "640 tokens, with 1 to come" in refusal(ValueError, model.encode, prompt(640))


def test_generate_many_takes_a_list_of_any_length(model):
    assert "give a list of prompts" in refusal(TypeError, model.generate_many, "text")
    assert model.generate_many([]) == []
