"""Reads a Llama checkpoint in Hugging Face's layout, from a folder or from the Hub."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

from llama import Config

# Settings for which llama.py implements only one value, and that value.
_PLAIN = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "partial_rotary_factor": 1,
}


_WEIGHT = re.compile(
    r"(lm_head|model\.(embed_tokens|norm|layers\.(?P<layer>\d+)\."
    r"(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj|(input|post_attention)_layernorm)))\.weight"
)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class CheckpointError(Exception):
    """The checkpoint is missing, damaged, or not a model that llama.py can run."""


@contextmanager
def _reading(what: object) -> Iterator[None]:
    """Turns any failure to read `what` into a `CheckpointError`.

    It catches `Exception`, because the libraries used here raise many types, including that one.
    """
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"cannot read {what}: {reason}") from error


def parse_config(settings: dict[str, Any]) -> Config:
    if (kind := settings.get("model_type")) != "llama":
        raise CheckpointError(f"the model's type is {kind!r}, and only 'llama' is supported")
    # transformers 5 has rope_parameters, where earlier versions have rope_theta and rope_scaling.
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    settings = {name: value for name, value in (settings | rope).items() if value is not None}
    for name, plain in _PLAIN.items():
        if settings.get(name, plain) != plain:
            raise CheckpointError(f"{name} is {settings[name]!r}, and only {plain!r} is supported")

    def whole(name: str, default: int | None = None) -> int:
        value = settings[name] if default is None else settings.get(name, default)
        if not isinstance(value, int | float) or value < 1 or value % 1:
            raise ValueError(f"{name} is {value!r}; it must be a whole number of at least 1")
        return int(value)

    if (tied := settings.get("tie_word_embeddings", False)) not in (True, False):
        raise ValueError(f"tie_word_embeddings is {tied!r}; it must be true or false, unquoted")
    width, heads = whole("hidden_size"), whole("num_attention_heads")
    head_dim = whole("head_dim", width // heads)
    return Config(
        vocabulary=whole("vocab_size"),
        width=width,
        hidden=whole("intermediate_size"),
        layers=whole("num_hidden_layers"),
        heads=heads,
        kv_heads=whole("num_key_value_heads", heads),
        head_dim=head_dim,
        eps=float(settings.get("rms_norm_eps", 1e-6)),
        tied=tied,
        frequencies=_frequencies(settings, head_dim).astype(np.float32),
    )


def _frequencies(rope: dict[str, Any], head_dim: int) -> NDArray[Any]:
    """RoPE's angle per position for each pair of a head's elements, after any RoPE scaling."""
    plain: NDArray[Any] = rope.get("rope_theta", 10_000.0) ** -(
        np.arange(0, head_dim, 2) / head_dim
    )
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind == "linear":
        return plain / float(rope["factor"])
    if kind != "llama3":
        raise CheckpointError(f"RoPE scaling is {kind!r}, and only linear and llama3 are supported")
    # Llama 3 keeps the high frequencies, divides the low ones by `factor`, and blends in between.
    # `turns` is the number of full rotations over the original context length.
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    band = rope["low_freq_factor"], rope["high_freq_factor"]
    scaled: NDArray[Any] = plain * np.interp(turns, band, (1 / rope["factor"], 1))
    return scaled


def _load_tokenizer(path: Path) -> Any:
    """Loads a tokenizer without its saved truncation or padding, which would change prompts."""
    tokenizer: Any = Tokenizer.from_str(path.read_text("utf-8-sig"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0; transformers still installs 0.x
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Checkpoint:
    """A model's configuration, tokenizer and weights. `model` is a folder or an id on the Hub."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._folder = self._fetch("*.json", "*.jinja")
        settings = self._json("config.json")
        with _reading(self._folder / "config.json"):
            self.config = parse_config(settings)
            self.max_positions = int(settings.get("max_position_embeddings", 2048))
        ends = self._json("generation_config.json", {}).get("eos_token_id")
        ends = settings.get("eos_token_id") if ends is None else ends
        self.end_tokens = set(ends if isinstance(ends, list) else [ends])

        with _reading(path := self._path("tokenizer.json")):
            self.tokenizer = _load_tokenizer(path)

        self._folder = self._fetch("*.json", "*.jinja", "model*.safetensors")
        self._stored = dict(self._weights())
        # As in transformers: tied weights may be stored under either name, and if both the
        # embedding and the output head are stored, they are not tied, whatever config.json says.
        if self.config.tied and _EMBEDDING not in self._stored and _HEAD in self._stored:
            self._stored[_EMBEDDING] = self._stored.pop(_HEAD)
        if _HEAD in self._stored:
            self.config = dataclasses.replace(self.config, tied=False)

    def _files(self) -> dict[str, str]:
        """Maps each stored weight to its file. As in transformers, one file overrides an index."""
        single, index = "model.safetensors", "model.safetensors.index.json"
        if (self._folder / index).exists() and not (self._folder / single).exists():
            with _reading(self._folder / index):
                return dict(self._json(index)["weight_map"])
        with _reading(path := self._path(single)), safe_open(path, "numpy") as file:
            return dict.fromkeys(file.keys(), single)

    def _weights(self) -> Iterator[tuple[str, tuple[str, str]]]:
        """Yields (name in llama.py, (file, name in that file)) for each weight."""
        for stored, file in self._files().items():
            name = stored if stored.startswith(("model.", "lm_head.")) else f"model.{stored}"
            known = _WEIGHT.fullmatch(name)
            if known and int(known["layer"] or 0) < self.config.layers:
                yield name, (file, stored)
            elif not name.endswith("rotary_emb.inv_freq"):  # unused: `_frequencies` computes it
                raise CheckpointError(
                    f"{self._model} has {stored}, which a Llama of {self.config.layers} layers "
                    "does not use; it is another architecture, or config.json is not its own"
                )

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """Loads one weight by its name in llama.py, and checks that it is floats of this shape."""
        if name not in self._stored:
            raise CheckpointError(f"{self._model} lacks {name}, which config.json implies")
        file_name, stored = self._stored[name]
        path = self._path(file_name)
        # The file is mapped for one weight at a time, so its pages never pile up in this process.
        with _reading(f"{name} from {path}"), safe_open(path, "numpy") as file:
            array: NDArray[Any] = file.get_tensor(stored)
        if array.shape != shape or array.dtype not in (np.float32, np.float16, ml_dtypes.bfloat16):
            raise CheckpointError(
                f"{name} is {array.dtype} {array.shape}; "
                f"config.json implies floats of shape {shape}"
            )
        return array

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        """Returns token ids. `chat` wraps the prompt in the model's chat template, if any."""
        turn = self._render(prompt) if chat else None
        text = prompt if turn is None else turn
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=turn is None).ids
        if max(ids, default=0) >= self.config.vocabulary:
            raise CheckpointError(
                f"the tokenizer gives id {max(ids)}, and vocab_size is {self.config.vocabulary}; "
                "they are not from one model"
            )
        return ids

    def _render(self, prompt: str) -> str | None:
        """The prompt as a user's turn in the chat template, or None if there is no template."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        with _reading(f"the chat template of {self._model} (--raw skips it)"):
            settings = self._json("tokenizer_config.json", {})
            path = self._folder / "chat_template.jinja"
            template = (
                path.read_text("utf-8-sig") if path.exists() else settings.get("chat_template")
            )
            if isinstance(template, list):
                template = {entry["name"]: entry["template"] for entry in template}["default"]
            if template is None:
                return None
            tokens = {
                name: token["content"] if isinstance(token, dict) else token
                for name, token in (self._json("special_tokens_map.json", {}) | settings).items()
                if name.endswith("_token") and token
            }
            jinja = ImmutableSandboxedEnvironment(
                trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
            )
            # Templates expect transformers' `tojson` filter and its `{% generation %}` block. The
            # block only marks text for training, so a plain `{% with %}` can replace it.
            jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
            template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
            return jinja.from_string(template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=refuse,
                strftime_now=datetime.now().strftime,
                **tokens,
            )

    def _fetch(self, *patterns: str) -> Path:
        """Returns the model's folder. For an id on the Hub, it downloads the files that match."""
        if Path(self._model).is_dir():
            return Path(self._model)
        if Path(self._model).exists() or self._model.startswith(("/", ".", "~")):
            raise CheckpointError(f"{self._model} is not a folder; give the one with config.json")
        from huggingface_hub import snapshot_download

        with _reading(f"{self._model}, which is not a folder, from the Hub"):
            return Path(snapshot_download(self._model, allow_patterns=list(patterns)))

    def _path(self, name: str) -> Path:
        if not (self._folder / name).is_file():
            raise CheckpointError(f"{self._model} has no {name}")
        return self._folder / name

    def _json(self, name: str, default: dict[str, Any] | None = None) -> dict[str, Any]:
        if default is not None and not (self._folder / name).exists():
            return default
        with _reading(self._folder / name):
            return dict(json.loads(self._path(name).read_bytes()))
