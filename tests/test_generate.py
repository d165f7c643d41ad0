"""examples/generate.py: SmolLM2 against transformers' output, and checkpoints in many forms."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ferrule as fr
import ops_reference as ref

pytest.importorskip("huggingface_hub", reason="the examples extra is not installed")
from safetensors.numpy import save_file

import checkpoint
import generate
import llama

pytestmark = pytest.mark.slow

ORACLE = json.loads((Path(__file__).parent / "oracle/SmolLM2-135M-Instruct.json").read_bytes())


@pytest.fixture(scope="module")
def smol():
    return checkpoint.Checkpoint(ORACLE["model"])


@pytest.fixture
def cpu():
    with fr.Device("cpu") as dev:
        yield dev


def test_greedy_tokens_are_transformers(smol, cpu):
    model = llama.Llama(cpu, smol.config, smol.read, 128)
    for case in ORACLE["cases"]:
        prompt = smol.encode(case["user_text"], chat=case["chat"])
        assert prompt == case["prompt_ids"]
        assert list(model.generate(prompt, 48)) == case["generated_ids"]


def test_int8_flips_only_close_calls(smol, cpu):
    model, flipped = llama.Llama(cpu, smol.config, smol.read, 128, "int8"), []
    for case in ORACLE["cases"]:
        ids, start = case["prompt_ids"] + case["generated_ids"], len(case["prompt_ids"])
        for position, margin in enumerate(case["margins"], start):
            if position == start:
                next(model.generate(ids[:start], 1))
            else:
                model.tokens[position - 1 : position].write(np.int32([ids[position - 1]]))
                model.step.replay(position=position - 1)
            if model.tokens[position].numpy() != ids[position]:
                flipped.append(margin)
    print(f"{192 - len(flipped)} of 192 agree; flips at margins {flipped}")
    assert len(flipped) <= 6
    assert max(flipped, default=0) < 0.5


def test_the_command_streams_text_and_compiles_only_once(tmp_path):
    case = ORACLE["cases"][1]
    command = [sys.executable, generate.__file__, case["user_text"], "--device", "cpu"]
    env = os.environ | {"FERRULE_CACHE_DIR": str(tmp_path)}

    def run(*options):
        return subprocess.run(
            [*command, "--max-tokens", "48", *options],
            env=env,
            capture_output=True,
            check=True,
            encoding="utf-8",
        )

    first, second = run(), run("--json")
    assert first.stdout == case["generated_text"] + "\n"
    assert first.stderr.endswith("tokens/s\n")
    assert " 0 kernels compiled" not in first.stderr
    assert " 0 kernels compiled" in second.stderr
    answer = json.loads(second.stdout)
    assert [answer[key] for key in ("prompt_ids", "ids", "text")] == [
        case[key] for key in ("prompt_ids", "generated_ids", "generated_text")
    ]
    assert min(answer["decode_tokens_per_s"], answer["prefill_tokens_per_s"]) > 0


SETTINGS = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 24,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.fixture
def save(tmp_path, smol):
    """Writes a small checkpoint, and gives its weights."""

    def write(dtype=fr.f32, shards=1, **changes):
        shapes = {"model.embed_tokens": (49152, 32), "model.norm": (32,)}
        if not changes.get("tie_word_embeddings"):
            shapes["lm_head"] = (49152, 32)
        layer = {f"self_attn.{p}_proj": (32, 32) for p in "qkvo"}
        layer |= {"mlp.gate_proj": (64, 32), "mlp.up_proj": (64, 32), "mlp.down_proj": (32, 64)}
        layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
        shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
        rng = np.random.default_rng(0)
        weights = {
            f"{name}.weight": (rng.standard_normal(shape, np.float32) / 2).astype(dtype.dtype)
            for name, shape in shapes.items()
        }
        files = (
            [f"model-{i}.safetensors" for i in range(shards)]
            if shards > 1
            else ["model.safetensors"]
        )
        where = {name: files[i % shards] for i, name in enumerate(weights)}
        for file in files:
            save_file(
                {name: w for name, w in weights.items() if where[name] == file}, tmp_path / file
            )
        if shards > 1:
            (tmp_path / "model.safetensors.index.json").write_text(
                json.dumps({"weight_map": where})
            )
        (tmp_path / "config.json").write_text(json.dumps(SETTINGS | changes))
        (tmp_path / "tokenizer.json").write_bytes((smol._folder / "tokenizer.json").read_bytes())
        return weights

    return write


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def main(prompt, *options):
        argv = ["generate.py", prompt, "--model", str(tmp_path), "--device", "cpu", "--json"]
        monkeypatch.setattr(sys, "argv", [*argv, *options])
        generate.main()
        return json.loads(capsys.readouterr().out)

    return main


@pytest.mark.parametrize(
    ("dtype", "shards", "tied"), [(fr.f32, 3, False), (fr.f16, 1, True), (fr.bf16, 2, True)]
)
def test_checkpoint_forms(save, run, dtype, shards, tied):
    weights = save(dtype, shards, tie_word_embeddings=tied)
    answer = run("one two three")
    prompt, ids = answer["prompt_ids"], answer["ids"]
    assert len(prompt + ids) == 24
    config = checkpoint.parse_config(SETTINGS | {"tie_word_embeddings": tied})
    want = ref.llama_logits(config, lambda n: weights[f"{n}.weight"].astype(float), prompt + ids)
    assert ids == want[len(prompt) - 1 : -1].argmax(-1).tolist()


def test_resaved_and_edited_checkpoints_give_the_same_tokens(save, run, tmp_path):
    save(fr.bf16, shards=2)
    save()
    index, config = tmp_path / "model.safetensors.index.json", tmp_path / "config.json"
    index.rename(aside := tmp_path / "aside")
    clean = run("one two")["ids"]
    aside.rename(index)
    (tmp_path / "model-0.safetensors").unlink()
    edits = {"tie_word_embeddings": True, "hidden_size": 32.0, "rms_norm_eps": "1e-6"}
    config.write_text(json.dumps(SETTINGS | edits))
    for path in config, tmp_path / "tokenizer.json":
        path.write_text(path.read_text("utf-8"), "utf-8-sig")
    assert run("one two")["ids"] == clean


@pytest.mark.parametrize("form", ["head alone", "no prefix", "old RoPE buffer"])
def test_other_ways_to_save_a_tied_model(save, run, tmp_path, form):
    weights = save(tie_word_embeddings=True)
    clean = run("one two")["ids"]
    if form == "head alone":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    elif form == "no prefix":
        weights = {name.removeprefix("model."): w for name, w in weights.items()}
    else:
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    save_file(weights, tmp_path / "model.safetensors")
    assert run("one two")["ids"] == clean


@pytest.mark.parametrize(
    "extra",
    [
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.input_layernorm.weight",
        "score.weight",
    ],
)
def test_a_weight_that_would_go_unused_is_refused(save, run, tmp_path, extra):
    save_file(save() | {extra: np.ones(32, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit, match=f"has {extra}, which a Llama"):
        run("a")


def test_options_that_do_not_suit_the_model_get_one_line(save, run, tmp_path):
    save(intermediate_size=40)
    with pytest.raises(SystemExit, match=r"--weights int8 .*\(32, 40, 32\)"):
        run("a", "--weights", "int8")
    for path in tmp_path / "model.safetensors", tmp_path / "absent":
        with pytest.raises(SystemExit, match="is not a folder; give"):
            run("a", "--model", str(path))


def test_text_that_the_terminal_cannot_show_is_replaced():
    command = [sys.executable, generate.__file__, "你好 你好 你好", "--raw", "--device", "cpu"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"??" in subprocess.check_output([*command, "--max-tokens", "8"], env=env)


def test_templates_render_as_in_transformers(save, run, tmp_path):
    save()
    (tmp_path / "chat_template.jinja").write_text(
        "{% if documents is not none %}?{% endif %}"
        "{%- generation %}{{ messages[0].content | tojson }}{% endgeneration %}"
    )
    assert run("<é>")["prompt_ids"] == run('"<é>"', "--raw")["prompt_ids"]


def test_templates_and_end_tokens(save, run, tmp_path):
    save()
    plain = run("b")
    template = "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}!{% endif %}"
    settings = {
        "bos_token": {"content": "<|im_start|>"},
        "chat_template": [{"name": "default", "template": template}],
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert run("b")["prompt_ids"] == [1, *plain["prompt_ids"], 17]
    (tmp_path / "chat_template.jinja").write_text("!")
    assert run("b")["prompt_ids"] == [17]
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [0, plain["ids"][2]]})
    )
    assert run("b", "--raw")["ids"] == plain["ids"][:3]


def test_both_spellings_of_llama_3_rope():
    old = SETTINGS | {"rope_theta": 5e5, "rope_scaling": LLAMA3}
    new = SETTINGS | {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}
    # From transformers' LlamaRotaryEmbedding.
    want = [
        1,
        0.1939228,
        0.03760603,
        0.007292665,
        0.0004295567,
        8.570256e-06,
        1.661967e-06,
        3.222933e-07,
    ]
    for settings in old, new:
        np.testing.assert_allclose(checkpoint.parse_config(settings).frequencies, want, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "lost", "prompt", "message"),
    [
        ({"model_type": "qwen2"}, None, "a", "type is 'qwen2'"),
        ({"attention_bias": True}, None, "a", "attention_bias is True"),
        ({"rope_scaling": {"type": "yarn"}}, None, "a", "RoPE scaling is 'yarn'"),
        ({"hidden_size": None}, None, "a", "has no 'hidden_size'"),
        ({"intermediate_size": 96}, None, "a", "implies floats of shape (96, 32)"),
        ({"num_hidden_layers": 2}, None, "a", "model.layers.1"),
        ({"num_hidden_layers": 1.5}, None, "a", "num_hidden_layers is 1.5"),
        ({"tie_word_embeddings": "false"}, None, "a", "must be true or false"),
        ({"vocab_size": 32}, None, "a", "vocab_size is 32"),
        ({}, "config.json", "a", "has no config.json"),
        ({}, "tokenizer.json", "a", "has no tokenizer.json"),
        ({}, "model.safetensors", "a", "has no model.safetensors"),
        ({}, None, "a " * 30, "this model takes 1 to 23"),
        ({}, None, "", "the prompt has 0 tokens"),
    ],
)
def test_what_cannot_run_gets_one_line(save, run, tmp_path, changes, lost, prompt, message):
    save(**changes)
    if lost:
        (tmp_path / lost).unlink()
    with pytest.raises(SystemExit) as stopped:
        run(prompt)
    assert message in stopped.value.code
    assert "\n" not in stopped.value.code


def test_a_truncated_file_gets_one_line(save, run, tmp_path):
    save()
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(SystemExit, match=r"^error: cannot read .*model\.safetensors[^\n]*$"):
        run("a")
