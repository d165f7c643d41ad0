"""Prompts get the ids that transformers gives them, however the tokenizer was saved."""

import json
import random
import sys
import time
from pathlib import Path

import pytest

import ferrule as fr
from ferrule.llm._checkpoint import Checkpoint
from llm.saved_models import CORPUS, KINDS, TEMPLATE, refusal, save_tokenizer, text_of, write

FAMILIES = "llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text", "phi3"
CLASSES = [
    None,
    "PreTrainedTokenizerFast",
    "TokenizersBackend",
    "LlamaTokenizer",
    "LlamaTokenizerFast",
    "Qwen2Tokenizer",
    "GemmaTokenizerFast",
    "GPT2Tokenizer",
]
NEW = ["<a>", "<b>", "<c>", "<d>", "fox"]
TEXTS = [
    *CORPUS,
    "",
    " Hello   123 cafe\u0301 海 🙂",
    "<s>Hello</s> world <|end|> the<think> dog <unk><|endoftext|><pad><bos><eos><mask>",
    "the <a> quick<b> brown <c>fox <d> foxes <e>",
]
CHAT = [
    {"role": "system", "content": "Hello"},
    {"role": "user", "content": " the fox <a>"},
    {"role": "assistant", "content": "山"},
    {"role": "user", "content": "1234"},
]


def assert_as_in(transformers, folder):
    theirs, checkpoint = transformers.AutoTokenizer.from_pretrained(folder), Checkpoint(folder)
    ours = checkpoint.tokenizer
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert ours.encode(text, raw=True) == ids, text
        assert text_of(ours, ids) == theirs.decode(ids, skip_special_tokens=True)
    if theirs.chat_template:
        for prompt, messages in (CHAT, CHAT), ("<é>", [{"role": "user", "content": "<é>"}]):
            want = theirs.apply_chat_template(messages, add_generation_prompt=True)
            assert ours.encode(prompt) == want["input_ids"]
    assert checkpoint.end_tokens == {theirs.eos_token_id} - {None}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_family_with_each_tokenizer_class(transformers, tmp_path, family, kind):
    for declared in CLASSES:
        folder = save_tokenizer(tmp_path / str(declared), kind, family, chat_template=TEMPLATE)
        write(folder, "tokenizer_config.json", {"tokenizer_class": declared})
        assert_as_in(transformers, folder)


@pytest.mark.slow
def test_code_llama(transformers, tmp_path):
    save_tokenizer(tmp_path, "byte fallback", tokenizer_class="CodeLlamaTokenizer", legacy=True)
    write(tmp_path, "chat_template.jinja", TEMPLATE)
    assert_as_in(transformers, tmp_path)


def save_at_random(folder, rng):
    """Tokenizer files that overlap and disagree, as several versions wrote them."""

    def some(**choices):
        return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.4}

    def flagged(text):
        flags = "lstrip", "rstrip", "single_word", "normalized"
        return {"content": text} | {flag: rng.random() < 0.3 for flag in flags}

    def roles(**marks):
        texts = [*NEW, "<s>", "</s>", "<|end|>", "<think>"]
        tokens = [*texts, *(flagged(text) | marks for text in texts)]
        return some(bos_token=tokens, eos_token=tokens, pad_token=[*tokens, None], eot_token=texts)

    lists = [[], ["<d>"], ["<b>", "<e>"], ["<think>", "<c>"]]
    config = roles(__type="AddedToken") | some(
        tokenizer_class=CLASSES,
        add_bos_token=[True, False],
        add_eos_token=[True, False],
        add_prefix_space=[True, False],
        legacy=[True, False, None],
        split_special_tokens=[True, False, False],
        clean_up_tokenization_spaces=[True, False],
        model_max_length=[4],
        additional_special_tokens=lists,
        extra_special_tokens=[*lists, {}, {"image_token": "<c>"}],
    )
    template = TEMPLATE + "{{ pad_token }}{{ eot_token }}{{ image_token }}"
    save_tokenizer(
        folder, rng.choice(KINDS), rng.choice(FAMILIES), chat_template=template, **config
    )

    saved = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    added = {text: saved[-1]["id"] + 1 + i for i, text in enumerate(rng.sample(NEW, 2))}
    if rng.random() < 0.5:
        listed = {token.pop("id"): token for token in saved if rng.random() < 0.9}
        listed |= {i: flagged(text) | {"special": rng.random() < 0.5} for text, i in added.items()}
        write(folder, "tokenizer_config.json", {"added_tokens_decoder": listed})
    if rng.random() < 0.5:
        write(folder, "added_tokens.json", added)
    if rng.random() < 0.5:
        write(folder, "special_tokens_map.json", roles() | some(additional_special_tokens=lists))
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    write(folder, "tokenizer.json", some(truncation=[truncation], padding=[padding]))


@pytest.mark.slow
def test_files_that_disagree(transformers, tmp_path):
    for seed in range(300):
        save_at_random(folder := tmp_path / str(seed), random.Random(seed))
        assert_as_in(transformers, folder)


@pytest.mark.slow
def test_a_tokenizer_that_transformers_saved_again(transformers, tmp_path):
    for seed in range(30):
        save_at_random(folder := tmp_path / str(seed), random.Random(seed))
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        assert_as_in(transformers, folder)


@pytest.mark.slow
def test_smollm2(transformers):
    oracle = json.loads(
        (Path(__file__).parents[1] / "oracle/SmolLM2-135M-Instruct.json").read_bytes()
    )
    ours = Checkpoint(oracle["model"]).tokenizer
    for case in oracle["cases"]:
        assert ours.encode(case["user_text"], raw=not case["chat"]) == case["prompt_ids"]
        assert text_of(ours, case["generated_ids"]) == case["generated_text"]
    theirs = transformers.AutoTokenizer.from_pretrained(oracle["model"])
    for text in TEXTS:
        assert ours.encode(text, raw=True) == theirs(text).input_ids
    for token in range(len(theirs)):
        ids = [token, 30]  # a full stop after the token, so that no character is left unfinished
        assert text_of(ours, ids) == theirs.decode(ids, skip_special_tokens=True)


NAMED = [{"name": "tool_use", "template": "dog"}, {"name": "default", "template": "fox"}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": NAMED}},
        {"chat_template.jinja": "the\r\nfox\r\n"},
        {"chat_template.jinja": "fox", "additional_chat_templates/rag.jinja": "dog"},
        {"chat_template.jinja": "fox", "additional_chat_templates/default.jinja": "dog"},
        {"chat_template.json": {"chat_template": "dog"}},
        {"chat_template.jinja": "{{ messages | tojson }}{{ messages[0] | tojson(indent=2) }}"},
        {"chat_template.jinja": "{{ tools is none }}{{ documents is none }}{{ other is defined }}"},
        {"chat_template.jinja": "  {% for m in messages %}\n{{ m.role }}{% break %}{% endfor %}"},
        {"chat_template.jinja": "a {%- generation %}{{ messages[-1].content }}{% endgeneration %}"},
        {"chat_template.jinja": "{{ '{% generation %}' }}{{ strftime_now('%Y') }}"},
    ],
    ids=lambda files: " ".join(files),
)
def test_which_template_wins_and_what_it_may_use(transformers, tmp_path, files):
    save_tokenizer(tmp_path, chat_template=TEMPLATE)
    for file, contents in files.items():
        write(tmp_path, file, contents)
    assert_as_in(transformers, tmp_path)


@pytest.mark.slow
def test_messages_as_other_apis_write_them(transformers, tmp_path):
    save_tokenizer(tmp_path, chat_template="{{ messages | tojson }}")
    messages = [
        {"role": "user", "content": "fox", "name": None},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}], "reasoning": "dog"},
    ]
    want = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages)
    assert Checkpoint(tmp_path).tokenizer.encode(messages) == want["input_ids"]


def test_a_processors_template_serves_if_there_is_no_other(tmp_path):
    plain = Checkpoint(save_tokenizer(tmp_path)).tokenizer
    assert plain.encode("fox") == plain.encode("fox", raw=True)
    assert "has no chat template" in refusal(lambda: plain.encode(CHAT))
    write(tmp_path, "chat_template.json", {"chat_template": "dog"})
    assert Checkpoint(tmp_path).tokenizer.encode("fox") == plain.encode("dog")


def test_files_that_windows_saved(tmp_path):
    save_tokenizer(tmp_path, bos_token="<s>", eos_token="</s>")
    write(tmp_path, "chat_template.jinja", TEMPLATE)
    clean = Checkpoint(tmp_path).tokenizer.encode(CHAT)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert Checkpoint(tmp_path).tokenizer.encode(CHAT) == clean


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "the conversation is empty"),
        (["Hello"], "message 1 has no role"),
        ([CHAT[0], {"from": "human", "value": "a"}], "message 2 has no role"),
        ([{"role": "user", "content": None}], "message 1 has no content"),
        ([{"role": "user", "content": [{"type": "text"}]}], "content of type list"),
        (CHAT, "refuses these messages: No system role"),
        ("caf\udce9", r"lone surrogate '\udce9'"),
        ([{"role": "user", "content": "\ud83d"}], r"lone surrogate '\ud83d'"),
        ("a <|end|>", "the control token '<|end|>'"),
    ],
)
def test_a_bad_prompt_gets_one_line(tmp_path, prompt, cause):
    guard = "{{ raise_exception('No system\nrole') if messages[0].role == 'system' }}"
    save_tokenizer(tmp_path, chat_template=guard + TEMPLATE, sanitize_control_tokens=True)
    tokenizer = Checkpoint(tmp_path).tokenizer
    assert cause in refusal(lambda: tokenizer.encode(prompt), fr.BindError)
    assert "user: fox" in text_of(tokenizer, tokenizer.encode("fox"))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("a\n{% if %}", "line 2"),
        ("", "it is empty"),
        (NAMED[:1], "['tool_use'] is named 'default'"),
    ],
)
def test_a_broken_template_leaves_raw_prompts_usable(tmp_path, template, cause):
    tokenizer = Checkpoint(save_tokenizer(tmp_path, chat_template=template)).tokenizer
    assert cause in refusal(lambda: tokenizer.encode("fox"))
    assert text_of(tokenizer, tokenizer.encode("fox", raw=True)) == "fox"


def test_a_template_cannot_change_the_callers_messages(tmp_path):
    template = "{{ messages[0].tool_calls.append(1) }}"
    tokenizer = Checkpoint(save_tokenizer(tmp_path, chat_template=template)).tokenizer
    messages = [{"role": "assistant", "tool_calls": []}]
    assert "unsafe" in refusal(lambda: tokenizer.encode(messages), fr.BindError)
    assert messages[0]["tool_calls"] == []


def test_a_prompt_is_never_run_as_a_template(tmp_path):
    tokenizer = Checkpoint(save_tokenizer(tmp_path, chat_template=TEMPLATE)).tokenizer
    text = "{{ 1 + 1 }} {% if %} <b>&\0"
    assert text in text_of(tokenizer, tokenizer.encode(text))


@pytest.mark.parametrize("kind", KINDS)
def test_a_huge_prompt_is_refused_quickly(tmp_path, kind):
    tokenizer = Checkpoint(save_tokenizer(tmp_path, kind, chat_template=TEMPLATE)).tokenizer
    for prompt in "the fox " * 4_000_000, "x" * 32_000_000, CHAT * 1_000_000:
        start = time.process_time()
        with pytest.raises(fr.BindError, match="more than the limit of 8,192 tokens"):
            tokenizer.encode(prompt, limit=8192)
        assert time.process_time() - start < 1
    ids = tokenizer.encode(long := CORPUS[0] * 2000)
    assert tokenizer.encode(long, limit=len(ids)) == ids


def test_another_models_tokenizer_is_named(tmp_path):
    write(save_tokenizer(tmp_path), "config.json", {"vocab_size": 32})
    assert "vocab_size is 32" in refusal(lambda: Checkpoint(tmp_path).tokenizer.encode("fox"))


@pytest.mark.parametrize(
    ("other", "fix"), [("README.md", "prompt as ids"), ("tokenizer.model", "its tokenizer.model")]
)
def test_without_tokenizer_json_only_ids_serve(tmp_path, other, fix):
    write(tmp_path, "config.json", {"eos_token_id": 2})
    write(tmp_path, other, "")
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.end_tokens == {2}
    assert text_of(checkpoint.tokenizer, [5, 6]) == ""
    assert fix in refusal(lambda: checkpoint.tokenizer.encode("fox"))


@pytest.mark.parametrize("module", ["tokenizers", "jinja2", "huggingface_hub"])
def test_a_missing_extra_gets_the_pip_command(tmp_path, monkeypatch, module):
    save_tokenizer(tmp_path, chat_template=TEMPLATE)
    model = "owner/model" if module == "huggingface_hub" else tmp_path
    monkeypatch.setitem(sys.modules, module, None)
    message = refusal(lambda: Checkpoint(model).tokenizer.encode("fox"), fr.UnavailableError)
    assert module in message
    assert "pip install 'ferrule[llm]'" in message
