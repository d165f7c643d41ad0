"""What transformers' tokenizer classes change on top of tokenizer.json.

Since version 5, a class such as LlamaTokenizer takes only the vocabulary, the merges and the
post-processor from the file, and builds the other steps itself. The ids can differ from the file's.
"""

import json
from typing import Any

Json = dict[str, Any]

# The special tokens that a class has unless a file names others. Other classes use the file as is.
DEFAULT_TOKENS: dict[str, Json] = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "CodeLlama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    | {"pad_token": None},
}

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def choose_class(settings: Json, config: Json, definition: Json) -> str | None:
    """The key in `DEFAULT_TOKENS` of the class that AutoTokenizer picks, if it has one.

    The arguments are the contents of config.json, tokenizer_config.json and tokenizer.json.
    """
    family = settings.get("model_type")
    declared = config.get("tokenizer_class") or settings.get("tokenizer_class")
    if family in ("mistral", "phi3"):
        return None
    if family == "qwen2" or (family == "qwen3" and not declared):
        return "Qwen2"
    if family == "gemma3_text" and not declared:
        return "Gemma"
    name = str(declared).removesuffix("Fast").removesuffix("Tokenizer")
    steps = [definition.get(step) for step in ("pre_tokenizer", "post_processor", "decoder")]
    if name == "Llama" and '"ByteLevel"' in json.dumps(steps):
        return None  # a wrong label, which DeepSeek's models carry
    return name if name in DEFAULT_TOKENS else None


def rebuild(name: str, definition: Json, config: Json, unknown: str | None) -> Json:
    """The tokenizer.json of the class `name`, without added tokens. `unknown` is the unk token."""
    model = {"type": "BPE"} | {key: definition["model"][key] for key in ("vocab", "merges")}
    prefix_space = config.get("add_prefix_space")
    normalizer = None
    if name in ("GPT2", "Qwen2"):
        decoder = pre_tokenizer = {
            "type": "ByteLevel",
            "add_prefix_space": bool(prefix_space),
            "trim_offsets": True,
            "use_regex": name == "GPT2",
        }
        if name == "Qwen2":
            normalizer = {"type": "NFC"}
            words = _split({"Regex": _QWEN2_WORDS}, "Isolated")
            pre_tokenizer = {"type": "Sequence", "pretokenizers": [words, pre_tokenizer]}
    else:
        model |= {"byte_fallback": True, "fuse_unk": True}
        steps: list[Json] = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if name == "Gemma":
            model |= {"unk_token": unknown}
            normalizer = _replace(" ", "▁")
            pre_tokenizer = _split({"String": " "}, "MergedWithPrevious")
        else:
            scheme = "never"
            if prefix_space is None or prefix_space:
                scheme = "always" if name == "Llama" and config.get("legacy") else "first"
                steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
            pre_tokenizer = {
                "type": "Metaspace",
                "replacement": "▁",
                "prepend_scheme": scheme,
                "split": False,
            }
        decoder = {"type": "Sequence", "decoders": steps}
    return definition | {
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": decoder,
        "model": model,
    }


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _split(pattern: Json, behavior: str) -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}
