"""Weights and generation settings are read as transformers reads them, or refused in one line."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import ferrule as fr
from common import resident_bytes
from ferrule import llm
from ferrule.llm._checkpoint import Checkpoint
from ferrule.llm._safetensors import widened
from llm.saved_models import refusal, save_file, save_model, write

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = "first.safetensors", "second.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def assert_holds(model, weights):
    checkpoint = Checkpoint(model)
    assert sorted(checkpoint.weight_names()) == sorted(weights)
    for name, weight in weights.items():
        read = checkpoint.read(name, weight.shape)
        assert read.tobytes() == weight.tobytes()
        np.testing.assert_array_equal(widened(read), weight.astype(np.float32))
        assert read.flags.aligned


def load_all(model):
    checkpoint = Checkpoint(model)
    return checkpoint.end_tokens, checkpoint.weight_names()


@pytest.mark.parametrize("shards", [(), SHARDS])
@pytest.mark.parametrize("dtype", [fr.f32, fr.f16, fr.bf16])
def test_weights_are_read_as_stored(tmp_path, shards, dtype):
    assert_holds(tmp_path, save_model(tmp_path, shards, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("named", [None, INDEX])
def test_which_weights_win(transformers, tmp_path, named):
    save_model(tmp_path, SHARDS, fr.bf16)
    save_model(tmp_path)
    write(tmp_path, "config.json", {"transformers_weights": named})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).float()
    checkpoint = Checkpoint(tmp_path)
    for name, weight in theirs.state_dict().items():
        np.testing.assert_array_equal(widened(checkpoint.read(name, tuple(weight.shape))), weight)


def test_older_ways_to_save_the_same_weights(tmp_path):
    weights = save_model(tmp_path)
    older = {name.removeprefix("model."): weight for name, weight in weights.items()}
    older["layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    older["norm.weight"] = older["norm.weight"].astype(np.float64)
    save_file(older, tmp_path / SINGLE)
    data = (tmp_path / SINGLE).read_bytes()
    size = int.from_bytes(data[:8], "little")
    misaligned = (size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :]
    write(tmp_path, SINGLE, misaligned)
    assert_holds(tmp_path, weights)


def test_a_weight_that_was_read_leaves_no_pages_and_no_change(tmp_path):
    shape = (4096, 4096)
    write(tmp_path, "config.json", {})
    save_file({"lm_head.weight": np.ones(shape, np.float32)}, tmp_path / SINGLE)
    checkpoint, before = Checkpoint(tmp_path), resident_bytes()
    for _ in range(2):
        weight = checkpoint.read("lm_head.weight", shape)
        assert weight.max() == 1
        weight += 1
        del weight
    assert resident_bytes() - before < 16 << 20


def test_a_folder_imports_neither_the_hubs_client_nor_jinja_unasked(tmp_path):
    save_model(tmp_path)
    source = (
        "import sys; from ferrule.llm._checkpoint import Checkpoint\n"
        "model = Checkpoint(sys.argv[1]); model.weight_names()\n"
        "model.tokenizer.encode('a', raw=True)\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", source, tmp_path], text=True).split()
    assert {"tokenizers", "huggingface_hub", "jinja2", "transformers"} & {*modules} == {
        "tokenizers"
    }


def test_end_tokens_are_the_union_of_three_files(tmp_path):
    save_model(tmp_path)
    write(tmp_path, "config.json", {"eos_token_id": 7})
    write(tmp_path, "generation_config.json", {"eos_token_id": [8, 9]})
    write(tmp_path, "special_tokens_map.json", {"eos_token": "<|end|>"})
    assert Checkpoint(tmp_path).end_tokens == {3, 7, 8, 9}


@pytest.mark.slow
@pytest.mark.parametrize("generation", [None, {}, {"repetition_penalty": 1.1, "top_p": 0.5}])
def test_which_generation_settings_win(transformers, tmp_path, generation):
    save_model(tmp_path)
    write(tmp_path, "config.json", {"repetition_penalty": 1.5, "top_k": 7})
    if generation is not None:
        write(tmp_path, "generation_config.json", generation | {"do_sample": True})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    ours = Checkpoint(tmp_path)
    assert ours.repetition_penalty == (theirs.repetition_penalty or 1)
    assert ours.sampling == {k: v for k in ("top_k", "top_p") if (v := getattr(theirs, k))}


@pytest.mark.slow
def test_greedy_tokens_follow_the_penalty_and_not_the_sampling_settings(transformers, tmp_path):
    save_model(tmp_path)
    settings = {"repetition_penalty": 1.5, "do_sample": True, "temperature": 5.0, "eos_token_id": 2}
    write(tmp_path, "generation_config.json", settings)
    chat = [{"role": "user", "content": "the fox"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    generate = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate
    want, plain = (
        generate(**prompt, max_new_tokens=48, do_sample=False, **options)[0].tolist()
        for options in ({}, {"repetition_penalty": 1.0})
    )
    with llm.load(tmp_path, device="cpu", precision="exact") as model:
        done = model.generate(chat, max_tokens=48)
    assert done.prompt_ids + done.ids == want != plain


@pytest.mark.slow
def test_the_defaults_that_older_versions_wrote_out_are_accepted(transformers, tmp_path):
    save_model(tmp_path)
    defaults = transformers.GenerationConfig._get_default_generation_params()
    write(tmp_path, "generation_config.json", defaults)
    assert Checkpoint(tmp_path).repetition_penalty == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "bad_words_ids",
        "begin_suppress_tokens",
        "encoder_repetition_penalty",
        "forced_eos_token_id",
        "guidance_scale",
        "no_repeat_ngram_size",
        "num_beams",
        "sequence_bias",
        "suppress_tokens",
    ],
)
def test_a_setting_that_changes_transformers_greedy_tokens_is_refused(transformers, tmp_path, name):
    def greedy():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        prompt = pytest.importorskip("torch").tensor([[5, 6, 7]])
        return model.generate(prompt, max_new_tokens=48, do_sample=False)[0].tolist()

    save_model(tmp_path)
    plain = greedy()
    first = plain[3]
    values = {"bad_words_ids": [[first]], "sequence_bias": [[[first], -99.0]]}
    values |= {"suppress_tokens": [first], "begin_suppress_tokens": [first]}
    values |= {"encoder_repetition_penalty": 9.0, "no_repeat_ngram_size": 1}
    write(tmp_path, "generation_config.json", {name: values.get(name, 4)})
    assert greedy() != plain
    assert f"sets {name} to" in refusal(lambda: Checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("lost", "files", "cause"),
    [
        ("config.json", {}, "has no config.json"),
        ("config.json", {"checkpoint-500/config.json": {}}, "give its folder checkpoint-500"),
        ("config.json", {"snapshots/1a/config.json": {}}, "give its folder snapshots/1a"),
        ("config.json", {"adapter_config.json": {}}, "LoRA"),
        ("config.json", {"model-Q4_K_M.gguf": "GGUF"}, "holds GGUF files"),
        (SINGLE, {"adapter_config.json": {}, "adapter_model.safetensors": ""}, "LoRA"),
        (SINGLE, {"model-Q4_K_M.gguf": "GGUF"}, "holds GGUF files"),
        (SINGLE, {}, "has no model.safetensors"),
        (SINGLE, {"pytorch_model.bin": ""}, "only as PyTorch's pytorch_model.bin"),
        (SINGLE, {"consolidated.safetensors": ""}, "rename consolidated.safetensors"),
        (SINGLE, {INDEX: {"weight_map": {"a": SHARDS[0]}}}, "has no first.safetensors"),
        (SINGLE, {INDEX: {}}, "it has no 'weight_map'"),
        (None, {SINGLE: POINTER}, "model.safetensors is a Git LFS pointer"),
        (None, {"tokenizer.json": POINTER}, "tokenizer.json is a Git LFS pointer"),
        (None, {SINGLE: "GGUF\3\0\0\0"}, "a GGUF file under another name"),
        (None, {SINGLE: "<!DOCTYPE html>"}, "not a safetensors file"),
        (None, {"config.json": '{"a": 1,\n}'}, "line 2"),
        (None, {"config.json": "[]"}, "not a JSON object"),
        (None, {"tokenizer.json": '{"model": '}, "tokenizer.json: Expecting value"),
        (None, {"tokenizer.json": {"model": {}}}, "cannot read the tokenizer"),
        (None, {"tokenizer_config.json": {"eos_token": 2}}, "the token 2 is neither"),
        (None, {"chat_template.jinja": "é".encode("utf-16")}, "save it as UTF-8"),
        (None, {"config.json": {"quantization": {"bits": 4}}}, "quantized with MLX"),
        (None, {"config.json": {"quantization_config": {"quant_method": "awq"}}}, "with awq"),
        (None, {"config.json": {"eos_token_id": "</s>"}}, "eos_token_id is '</s>'"),
        (None, {"config.json": {"min_length": 9}}, "sets min_length to 9"),
        (None, {"generation_config.json": {"stop_strings": ["a"]}}, "sets stop_strings"),
        (None, {"generation_config.json": {"repetition_penalty": "1.1"}}, "a number, unquoted"),
        (None, {"generation_config.json": {"repetition_penalty": 0}}, "must be above 0"),
    ],
)
def test_what_cannot_be_read_gets_one_line(tmp_path, lost, files, cause):
    save_model(tmp_path)
    if lost:
        (tmp_path / lost).unlink()
    for file, contents in files.items():
        write(tmp_path, file, contents)
    assert cause in refusal(lambda: load_all(tmp_path))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qweight", np.int32), ("weight", np.uint8), ("weight", np.int8), ("weight", np.uint32)],
    ids=["GPTQ and AWQ", "bitsandbytes 4", "bitsandbytes 8", "MLX"],
)
def test_quantized_tensors_are_named_though_config_json_is_silent(tmp_path, name, dtype):
    packed = {f"model.layers.0.mlp.up_proj.{name}": np.zeros((32, 4), dtype)}
    save_file(save_model(tmp_path) | packed, tmp_path / SINGLE)
    assert "is quantized, with model.layers.0.mlp.up" in refusal(lambda: load_all(tmp_path))


@pytest.mark.parametrize("kept", [0, 4, 100, 5000, -1])
def test_a_truncated_file_is_named(tmp_path, kept):
    save_model(tmp_path, SHARDS)
    write(tmp_path, SHARDS[1], (tmp_path / SHARDS[1]).read_bytes()[:kept])
    assert "second.safetensors: it is truncated" in refusal(lambda: load_all(tmp_path))


def test_a_header_that_disagrees_with_itself_is_refused(tmp_path):
    save_model(tmp_path)
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}).encode()
    write(tmp_path, SINGLE, len(header).to_bytes(8, "little") + header + bytes(8))
    assert "w has 4 bytes for F32 of shape [2]" in refusal(lambda: load_all(tmp_path))


def test_a_snapshot_that_was_copied_without_its_blobs_is_told_so(tmp_path):
    save_model(tmp_path)
    (tmp_path / "generation_config.json").symlink_to("../../blobs/1a")
    assert "a link to ../../blobs/1a, which is missing" in refusal(lambda: load_all(tmp_path))


def test_weights_that_are_not_those_of_config_json(tmp_path):
    save_model(tmp_path)
    read = Checkpoint(tmp_path).read
    assert "lacks model.layers.1.w" in refusal(lambda: read("model.layers.1.w", (32,)))
    assert "implies floats of shape (64,)" in refusal(lambda: read("model.norm.weight", (64,)))


def test_names_that_are_not_folders(tmp_path):
    save_model(tmp_path)
    write(tmp_path, "a.gguf", "GGUF")
    assert "is a GGUF file" in refusal(lambda: Checkpoint(tmp_path / "a.gguf"))
    assert "is empty" in refusal(lambda: Checkpoint(""))
    for name in tmp_path / SINGLE, str(tmp_path / "absent"), "./absent", "models/a/b":
        assert "is not a folder; give" in refusal(lambda name=name: Checkpoint(name))


def test_a_folder_in_the_home_with_an_odd_name(tmp_path, monkeypatch):
    weights = save_model(tmp_path / "my [v2] modèle", SHARDS)
    monkeypatch.setitem(os.environ, "HOME", str(tmp_path))
    assert_holds("~/my [v2] modèle/", weights)


@pytest.mark.slow
def test_a_bf16_model_runs_without_the_slow_import_of_ml_dtypes(tmp_path):
    save_model(tmp_path, (), fr.bf16)
    script = (
        "import sys; from ferrule import llm; llm.load(sys.argv[1], device='cpu').generate([1])"
    )
    script += "; assert 'ml_dtypes' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
