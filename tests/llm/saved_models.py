"""Writes small checkpoints, with a tokenizer of each kind that the model families use."""

import functools
import json

import numpy as np
import pytest

import ferrule as fr
from ferrule.llm._text_stream import TextStream

tokenizers = pytest.importorskip("tokenizers", reason="the llm extra is not installed")
save_file = pytest.importorskip("safetensors.numpy").save_file

CORPUS = [
    "The quick brown fox doesn't jump over the lazy dog, and it's been 1234 days.\n\n",
    "    for x in range(100):  print(x)   # naïve café, 山 山 川 川",
    "user assistant system: Hello world! I'M here. 12 123 2024",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
KINDS = "byte level", "byte fallback", "metaspace"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@functools.cache
def definition(kind):
    """The text of a tokenizer.json: like SmolLM2's, like Llama 2's, or like Mistral's."""
    decoders, normalizers, pre = (
        tokenizers.decoders,
        tokenizers.normalizers,
        tokenizers.pre_tokenizers,
    )
    byte_level = kind == "byte level"
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Merges across words make the choice of pre-tokenizer show in the ids.
    trained.pre_tokenizer = (
        pre.ByteLevel(add_prefix_space=False, use_regex=False)
        if byte_level
        else pre.Metaspace(split=False)
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=SPECIAL + ([] if byte_level else [f"<0x{b:02X}>" for b in range(256)]),
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        show_progress=False,
    )
    trained.train_from_iterator(CORPUS, trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE(model["vocab"], merges, byte_fallback=not byte_level)
    )
    if byte_level:
        words = [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
        made.pre_tokenizer, made.decoder = pre.Sequence(words), decoders.ByteLevel()
    else:
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        if kind == "metaspace":
            made.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
        else:
            made.normalizer = normalizers.Sequence(spaces)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        made.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    made.add_special_tokens(SPECIAL)
    made.add_tokens(["<think>"])
    return made.to_str()


def write(folder, file, contents):
    """Writes text or bytes as they are, and adds the keys of a dict to a JSON file."""
    path = folder / file
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, dict):
        contents = json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | contents)
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())


def save_tokenizer(folder, kind="byte level", family="llama", **config):
    write(folder, "config.json", {"model_type": family})
    write(folder, "tokenizer.json", definition(kind))
    write(folder, "tokenizer_config.json", config)
    return folder


def save_model(folder, shards=(), dtype=fr.f32):
    """Writes a Llama of one layer with a tokenizer, and gives its weights."""
    width, vocabulary = 32, 416
    shapes = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width)}
    shapes["model.norm"] = (width,)
    for name in "input_layernorm", "post_attention_layernorm":
        shapes[f"model.layers.0.{name}"] = (width,)
    for name in *(f"self_attn.{p}" for p in "qkvo"), "mlp.gate", "mlp.up", "mlp.down":
        shapes[f"model.layers.0.{name}_proj"] = (width, width)
    rng = np.random.default_rng(0)
    weights = {
        f"{name}.weight": (rng.standard_normal(shape, np.float32) / 2).astype(dtype.dtype)
        for name, shape in shapes.items()
    }

    save_tokenizer(folder, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": width}
    write(folder, "config.json", sizes | {"num_hidden_layers": 1, "num_attention_heads": 2})
    files = shards or ["model.safetensors"]
    where = {name: files[number % len(files)] for number, name in enumerate(weights)}
    for file in files:
        part = {name: weight for name, weight in weights.items() if where[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    if shards:
        write(folder, "model.safetensors.index.json", {"metadata": {}, "weight_map": where})
    return weights


def refusal(call, kind=fr.errors.CheckpointError):
    """The message of the error that `call` raises, checked to be one line with a fix."""
    with pytest.raises(kind) as raised:
        call()
    message = str(raised.value)
    assert "\n" not in message
    assert "; " in message
    return message


def text_of(tokenizer, ids):
    stream = TextStream(tokenizer, ())
    return "".join(map(stream.add, ids)) + stream.finish()
