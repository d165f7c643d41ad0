"""Each family of ferrule.llm, as a small random model, against transformers."""

import json

import numpy as np
import pytest

import ferrule as fr
from ferrule import llm
from llm_models import SHAPE, llama_weights, prompt, random_weights, save

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

ORIGINAL = {"original_max_position_embeddings": 24}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 160}
TUNED_YARN = {"beta_fast": 8, "beta_slow": 2, "mscale": 1.0, "mscale_all_dim": 0.5}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
PHI3 = {"model_type": "phi3", "head_dim": 32}
LONGROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 2, 12).tolist(),
    "long_factor": np.linspace(1.5, 20, 12).tolist(),
}
LONG_PHI3 = PHI3 | ORIGINAL | {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE}
GEMMA = {"model_type": "gemma3_text", "sliding_window": 7, "sliding_window_pattern": 2}

# As config.json had them before transformers 5. What is left out has the family's default.
MODELS = {
    "llama": {},
    "llama, tied": {"tie_word_embeddings": True, "hidden_act": "swish", "rms_norm_eps": 1e-3},
    "llama, biases": {"attention_bias": True, "mlp_bias": True},
    "llama, linear": {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 500.0},
    "llama, dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "llama, llama3": {"rope_scaling": LLAMA3 | ORIGINAL},
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "mistral, no window": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "sliding_window": 7, "max_window_layers": 1},
    "qwen2, window": {"model_type": "qwen2", "max_window_layers": 1} | WINDOW,
    "qwen2, yarn": {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen3": {"model_type": "qwen3"},
    "qwen3, yarn": {"model_type": "qwen3", "rope_scaling": YARN | TUNED_YARN | {"truncate": False}},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "smollm3, window": {"model_type": "smollm3", "no_rope_layers": [0, 1]} | WINDOW,
    "gemma3": GEMMA,
    "gemma3, scaled": GEMMA
    | {"query_pre_attn_scalar": 40, "rope_theta": 3000.0, "rope_local_base_freq": 200.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": PHI3 | {"sliding_window": 7},
    "phi3, longrope": LONG_PHI3,
}


@pytest.fixture(scope="module")
def dev(backend):
    """One for all tests, so that each kernel is loaded once."""
    with fr.Device(backend) as device:
        yield device


def build(folder, settings):
    """Saves a model, and returns transformers' own."""
    config = transformers.AutoConfig.from_pretrained(save(folder, **settings))
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    weights = random_weights({name: p.shape for name, p in reference.named_parameters()})
    for name, parameter in reference.named_parameters():
        if config.model_type == "gemma3_text" and name.endswith("norm.weight"):
            weights[name] -= 1
        parameter.data = torch.from_numpy(weights[name])
    save(folder, weights, **settings)
    return reference.eval()


def logits_of(reference, ids):
    with torch.no_grad():
        return reference(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def last_step_logits(model):
    return model._worker.engine.steps.logits.numpy()


def check_decoding(model, reference, prompts, count, tolerance):
    """Each row of the last decode step has the logits of its whole sequence."""
    answers = model.generate_many(prompts, max_tokens=count)
    for answer, logits in zip(answers, last_step_logits(model), strict=False):
        expected = logits_of(reference, answer.prompt_ids + answer.ids[:-1])[-1]
        assert np.abs(logits - expected).max() < tolerance
        assert answer.ids[-1] == logits.argmax()


@pytest.mark.parametrize("name", MODELS)
def test_exact_logits_are_transformers(name, dev, tmp_path):
    reference, ids = build(tmp_path, MODELS[name]), prompt(29)
    expected = logits_of(reference, ids)
    assert expected.std() > 0.5
    with llm.load(tmp_path, device=dev, precision="exact") as model:
        logits = model.logits(ids)
        assert (logits.dtype, logits.shape) == (np.float32, expected.shape)
        assert np.abs(logits - expected).max() < 1e-4
        check_decoding(model, reference, [prompt(14)], 5, 1e-4)
        check_decoding(model, reference, [prompt(13), prompt(2), prompt(15)], 4, 1e-4)

    reference.config.save_pretrained(tmp_path)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    with llm.load(tmp_path, device=dev, precision="exact") as model:
        assert np.abs(model.logits(ids) - expected).max() < 1e-4


def test_weights_norms_and_biases_that_are_stored_in_bf16(dev, tmp_path):
    reference, ids = build(tmp_path, MODELS["qwen2, window"]), prompt(29)
    for weight in reference.parameters():
        weight.data = weight.data.bfloat16()
    reference.save_pretrained(tmp_path)
    with llm.load(tmp_path, device=dev, precision="exact") as model:
        assert np.abs(model.logits(ids) - logits_of(reference.float(), ids)).max() < 1e-4


@pytest.mark.parametrize("name", ["qwen2, window", "gemma3"])
def test_fast_logits_are_near_transformers(name, dev, tmp_path):
    """Rounding the weights and activations to 8 bits of precision moves a logit by about 0.01."""
    reference, ids = build(tmp_path, MODELS[name]), prompt(29)
    with llm.load(tmp_path, device=dev, weights="bf16") as model:
        assert 1e-4 < np.abs(model.logits(ids) - logits_of(reference, ids)).max() < 0.1
        check_decoding(model, reference, [prompt(14)], 5, 0.1)
        check_decoding(model, reference, [prompt(13), prompt(2), prompt(15)], 4, 0.1)


@pytest.mark.parametrize("weights", ["int8", "int4", "fp8"])
def test_quantized_logits_are_those_of_the_rounded_weights(weights, dev, tmp_path):
    reference = build(tmp_path, {})
    formats = {"int8": "INT8", "int4": "INT4", "fp8": "FP8_E8M0"}
    for name, parameter in reference.named_parameters():
        if parameter.ndim == 2:
            own = "int8" if weights == "int4" and "layers" not in name else weights
            rounded = dev.quantize(parameter.data.numpy(), fr.QuantDType[formats[own]])
            parameter.data = torch.from_numpy(rounded.dequantize())
    with llm.load(tmp_path, device=dev, weights=weights, precision="exact") as model:
        check_decoding(model, reference, [prompt(14)], 5, 1e-4)


def test_f16_weights_have_an_f16_cache(dev, tmp_path):
    reference = build(tmp_path, {})
    halves = {name: p.data.numpy().astype(np.float16) for name, p in reference.named_parameters()}
    with llm.load(save(tmp_path, halves), device=dev) as model:
        check_decoding(model, reference, [prompt(14)], 5, 0.01)  # bf16 would be off by more


def test_longrope_changes_its_frequencies_when_an_answer_outgrows_the_original(dev, tmp_path):
    reference, prompts = build(tmp_path, LONG_PHI3), [prompt(n) for n in (21, 30, 5, 24, 21)]
    with llm.load(tmp_path, device=dev, precision="exact") as model:
        for answer in model.generate_many(prompts, max_tokens=7):
            ids = answer.prompt_ids + answer.ids
            ends = range(len(answer.prompt_ids), len(ids))
            assert answer.ids == [logits_of(reference, ids[:end])[-1].argmax() for end in ends]
            assert len(answer.ids) == 7
        check_decoding(model, reference, [prompt(21)], 4, 1e-4)  # the last step that is short
        check_decoding(model, reference, [prompt(21)], 5, 1e-4)
        check_decoding(model, reference, [prompt(21)], 7, 1e-4)


def test_the_repetition_penalty_is_transformers(dev, tmp_path):
    reference, prompts = build(tmp_path, {}), [prompt(20), prompt(3)]
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 1.6}')

    def expected(ids, penalty):
        options = {"max_new_tokens": 16, "do_sample": False, "repetition_penalty": penalty}
        return reference.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()

    assert all(expected(ids, 1.6) != expected(ids, 1.0) for ids in prompts)
    with llm.load(tmp_path, device=dev, precision="exact") as model:
        cases = [(ids, penalty) for ids in prompts for penalty in (None, 1.0, 0.7)]
        streams = [model.stream(ids, max_tokens=16, repetition_penalty=p) for ids, p in cases]
        assert [s.result().ids for s in streams] == [expected(i, p or 1.6) for i, p in cases]


def test_a_stored_head_wins_over_tying_and_a_tied_table_may_have_either_name(dev, tmp_path):
    def logits(weights, **settings):
        with llm.load(save(tmp_path, weights, **settings), device=dev, precision="exact") as model:
            return model.logits(prompt(5)).tolist()

    both = llama_weights()
    assert logits(both, tie_word_embeddings=True) == logits(both)
    head = both.pop("lm_head.weight")
    tied = logits(both, tie_word_embeddings=True)
    assert tied != logits(both | {"lm_head.weight": head})
    both["lm_head.weight"] = both.pop("model.embed_tokens.weight")
    assert logits(both, tie_word_embeddings=True) == tied


@pytest.mark.parametrize("family", sorted({m.get("model_type", "llama") for m in MODELS.values()}))
def test_a_family_has_the_defaults_of_transformers(family):
    from ferrule.llm._config import parse_config

    def described(settings):
        config = vars(parse_config("model", settings))
        return config | {
            "layers": [(a.rope.frequencies.tolist(), a.window) for a in config["layers"]]
        }

    explicit = transformers.AutoConfig.for_model(family).to_dict()
    assert SHAPE.keys() & explicit.keys() >= {"vocab_size", "max_position_embeddings"}
    assert described({"model_type": family}) == described(explicit)
