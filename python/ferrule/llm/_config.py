"""Turns config.json, of any supported family, into the one description that the decoder runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule.errors import CheckpointError
from ferrule.llm._rope import NO_ROPE, Rope, parse_rope
from ferrule.llm._settings import Settings

_MAX_HEAD_DIM = 256  # of `ops.attention`
_MAX_LAYERS = 1024
_FULL, _SLIDING = "full_attention", "sliding_attention"

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "sliding_window",
)


def _defaults(*sizes: int | None, **others: Any) -> dict[str, Any]:
    common = {"rms_norm_eps": 1e-6, "rope_theta": 10_000}
    return common | dict(zip(_SIZES, sizes, strict=True)) | others


# What transformers assumes for a key that config.json omits, by `model_type`.
_FAMILIES = {
    "llama": _defaults(32000, 4096, 11008, 32, 32, None, None, 2048, None),
    "mistral": _defaults(32000, 4096, 14336, 32, 32, 8, None, 131072, 4096),
    "qwen2": _defaults(151936, 4096, 22016, 32, 32, 32, None, 32768, 4096),
    "qwen3": _defaults(151936, 4096, 22016, 32, 32, 32, 128, 32768, 4096),
    "smollm3": _defaults(
        *(128256, 2048, 11008, 36, 16, 4, None, 32768, None),
        rope_theta=2_000_000,
        tie_word_embeddings=True,
    ),
    "gemma3_text": _defaults(
        *(262208, 2304, 9216, 26, 8, 4, 256, 131072, 4096),
        rope_theta=1_000_000,
        tie_word_embeddings=True,
    ),
    "phi3": _defaults(
        *(32064, 3072, 8192, 32, 32, None, None, 4096, None),
        rms_norm_eps=1e-5,
        original_max_position_embeddings=4096,
    ),
}

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
}

_CAPPED = "soft-capping is not implemented; use a model without it"
# Settings that change the output, and that the decoder does not implement.
_REFUSED = {
    "rope_traditional": "the weights are in MLX's interleaved order; load the original model",
    "attn_logit_softcapping": _CAPPED,
    "final_logit_softcapping": _CAPPED,
    "use_bidirectional_attention": "the model is an encoder; use one that generates text",
    "per_layer_config": "layers of different shapes are not implemented; use a uniform model",
}


class Attention(NamedTuple):
    """What may differ between layers."""

    rope: Rope
    window: int | None


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[Attention, ...]
    max_positions: int
    eps: float
    activation: str
    score_scale: float
    tied: bool  # whether the embedding table is also the head
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool  # an RMS norm of each head of the queries and keys
    joined: bool  # the checkpoint stores q, k and v as one matrix, and gate and up as another
    # Gemma stores a norm's weights less 1, norms each branch's result, and scales its embeddings.
    is_gemma: bool


def parse_config(name: str, settings: Mapping[str, Any]) -> Config:
    """Raises `CheckpointError`, with the model's `name`, for what the decoder cannot run."""
    try:
        return _parse(settings)
    except (ValueError, ArithmeticError) as error:
        raise CheckpointError(f"cannot run {name}: in config.json, {error}") from None


def _parse(given: Mapping[str, Any]) -> Config:
    family = given.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ValueError(f"model_type is {family!r}; use a model of type {', '.join(_FAMILIES)}")
    for key, reason in _REFUSED.items():
        if given.get(key):
            raise ValueError(f"{key} is set: {reason}")
    s, is_gemma = Settings(_FAMILIES[family] | dict(given)), family == "gemma3_text"

    width, heads = s.whole("hidden_size"), s.whole("num_attention_heads")
    kv_heads, head_dim = s.whole("num_key_value_heads", heads), s.whole("head_dim", width // heads)
    if heads % kv_heads:
        raise ValueError(
            f"num_attention_heads is {heads}; "
            f"it must be a multiple of num_key_value_heads, {kv_heads}"
        )
    if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {head_dim}; it must be even, and at most {_MAX_HEAD_DIM}")
    if (count := s.whole("num_hidden_layers")) > _MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is {count}; it must be at most {_MAX_LAYERS}")

    key, usual = ("hidden_activation", "gelu_pytorch_tanh") if is_gemma else ("hidden_act", "silu")
    if (activation := str(s.get(key, usual))) not in _ACTIVATIONS:
        raise ValueError(f"{key} is {activation!r}; use a model with {', '.join(_ACTIVATIONS)}")

    layers = _layers(s, family, count, head_dim)
    has_bias = family in ("llama", "qwen3", "smollm3", "gemma3_text") and s.flag("attention_bias")
    return Config(
        family=family,
        vocabulary=s.whole("vocab_size"),
        width=width,
        hidden=s.whole("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=layers,
        max_positions=max(s.whole("max_position_embeddings"), *(a.rope.reach for a in layers)),
        eps=s.positive("rms_norm_eps"),
        activation=_ACTIVATIONS[activation],
        score_scale=(s.positive("query_pre_attn_scalar", 256) if is_gemma else head_dim) ** -0.5,
        tied=s.flag("tie_word_embeddings"),
        qkv_bias=has_bias or family == "qwen2",
        out_bias=has_bias,
        mlp_bias=family in ("llama", "smollm3") and s.flag("mlp_bias"),
        head_norms=family in ("qwen3", "gemma3_text"),
        joined=family == "phi3",
        is_gemma=is_gemma,
    )


def _layers(s: Settings, family: str, count: int, head_dim: int) -> tuple[Attention, ...]:
    turns = [True] * count
    if family == "smollm3" and "no_rope_layers" in s:  # despite its name, 1 is a layer with RoPE
        turns = s.each_layer("no_rope_layers", count, (0, 1))
    elif family == "smollm3":
        turns = [(n + 1) % s.whole("no_rope_layer_interval", 4) != 0 for n in range(count)]
    kinds = _layer_kinds(s, family, turns)
    parameters = {kind: _rope_parameters(s, family, kind) for kind in dict.fromkeys(kinds)}
    max_positions = s.whole("max_position_embeddings")
    ropes = {kind: parse_rope(p, head_dim, max_positions) for kind, p in parameters.items()}
    if len({rope.short_length for rope in ropes.values()}) > 1:
        raise ValueError("only some layers have longrope; use a model in which all or none do")
    return tuple(
        Attention(
            ropes[kind] if has_rope else NO_ROPE,
            s.whole("sliding_window") if kind == _SLIDING else None,
        )
        for kind, has_rope in zip(kinds, turns, strict=True)
    )


def _layer_kinds(s: Settings, family: str, turns: list[bool]) -> list[str]:
    numbers = range(len(turns))
    if "layer_types" in s and family not in ("llama", "phi3"):
        return s.each_layer("layer_types", len(turns), (_FULL, _SLIDING))
    if family == "gemma3_text":
        slides = [(n + 1) % s.whole("sliding_window_pattern", 6) != 0 for n in numbers]
    elif family == "llama" or "sliding_window" not in s:
        slides = [False for _ in numbers]
    elif family in ("mistral", "phi3"):
        slides = [True for _ in numbers]
    elif family == "smollm3":
        slides = [s.flag("use_sliding_window") and not has_rope for has_rope in turns]
    else:
        first = s.whole("max_window_layers", 28, least=0)
        slides = [s.flag("use_sliding_window") and n >= first for n in numbers]
    return [_SLIDING if layer_slides else _FULL for layer_slides in slides]


def _rope_parameters(s: Settings, family: str, kind: str) -> Settings:
    """transformers 5 has `rope_parameters`. Before, `rope_scaling` and outer keys held the same."""
    old, new = s.section("rope_scaling"), s.section("rope_parameters")
    outer = {key: s.get(key) for key in ("rope_theta", "partial_rotary_factor") if key in s}
    if family == "gemma3_text" and kind == _SLIDING:
        outer["rope_theta"], old = s.get("rope_local_base_freq", 10_000), {}
    if family == "gemma3_text" or kind in new:
        merged = outer | Settings(new).section(kind) | old
    else:
        merged = outer | (old or new)
    if "original_max_position_embeddings" in s:
        merged["original_max_position_embeddings"] = s.get("original_max_position_embeddings")
    if family == "phi3" and merged.get("rope_type", merged.get("type")) in ("su", "yarn"):
        merged["rope_type"] = "longrope"  # its earlier names
    if family != "phi3" and (share := merged.get("partial_rotary_factor", 1)) != 1:
        raise ValueError(f"partial_rotary_factor is {share!r}; a {family} model must have 1")
    return Settings(merged)
