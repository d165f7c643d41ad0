"""Loads a checkpoint's weights onto a device, in the form that the decoder multiplies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ferrule as fr
from ferrule.errors import CheckpointError
from ferrule.llm._checkpoint import Checkpoint
from ferrule.llm._config import Config
from ferrule.llm._safetensors import BF16_BITS, widened

_QUANTIZED = {
    "int8": fr.QuantDType.INT8,
    "int4": fr.QuantDType.INT4,
    "fp8": fr.QuantDType.FP8_E8M0,
}
FORMATS = ("bf16", *_QUANTIZED)
_EMBEDDING, _NORM, _HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"

Matrix = fr.Tensor | fr.QuantTensor
Shapes = Mapping[str, tuple[int, ...]]


class Linear(NamedTuple):
    matrix: Matrix
    bias: fr.Tensor | None


class Layer(NamedTuple):
    attention_norm: fr.Tensor
    qkv: Linear
    q_norm: fr.Tensor | None
    k_norm: fr.Tensor | None
    out: Linear
    after_attention_norm: fr.Tensor | None
    mlp_norm: fr.Tensor
    gate: Linear
    up: Linear
    down: Linear
    after_mlp_norm: fr.Tensor | None


class Weights(NamedTuple):
    embedding: Matrix
    layers: list[Layer]
    norm: fr.Tensor
    head: Matrix
    nbytes: int


def load_weights(dev: fr.Device, checkpoint: Checkpoint, c: Config, format: str | None) -> Weights:
    """`format` is one of `FORMATS`, or None for the stored types. Vectors are always f32."""
    stored = set(checkpoint.weight_names())
    # As in transformers: tied weights may be stored under either name, and if both the embedding
    # and the head are stored, they are not tied, whatever config.json says.
    tables = [name for name in (_EMBEDDING, _HEAD) if name in stored or not c.tied] or [_EMBEDDING]
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(tables, (c.vocabulary, c.width))
    shapes[_NORM] = (c.width,)
    for name, shape in _layer_shapes(c).items():
        shapes |= {f"model.layers.{n}.{name}": shape for n in range(len(c.layers))}
    if unused := stored - shapes.keys():
        raise CheckpointError(
            f"{checkpoint.name} has {min(unused)}, which a {c.family} of {len(c.layers)} layers "
            "does not use; it is another architecture, or config.json is not its own"
        )
    if missing := shapes.keys() - stored:
        raise CheckpointError(
            f"{checkpoint.name} lacks {min(missing)}, which config.json implies; "
            "it is incomplete, or config.json is not its own"
        )

    loader = _Loader(dev, checkpoint, c, shapes)
    precise = "int8" if format == "int4" else format  # four bits are too few for the logits
    matrices = [loader.matrix(name, loader.read(name), precise) for name in tables]
    layers = [loader.layer(n, format) for n in range(len(c.layers))]
    return Weights(matrices[0], layers, loader.norm(_NORM), matrices[-1], loader.nbytes)


def _layer_shapes(c: Config) -> Shapes:
    """What a checkpoint stores for each layer."""
    queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
    qkv = {"qkv": queries + 2 * keys} if c.joined else {"q": queries, "k": keys, "v": keys}
    gated = {"gate_up": 2 * c.hidden} if c.joined else {"gate": c.hidden, "up": c.hidden}
    linears = [
        *((f"self_attn.{part}", rows, c.width, c.qkv_bias) for part, rows in qkv.items()),
        ("self_attn.o", c.width, queries, c.out_bias),
        *((f"mlp.{part}", rows, c.width, c.mlp_bias) for part, rows in gated.items()),
        ("mlp.down", c.width, c.hidden, c.mlp_bias),
    ]
    shapes: dict[str, tuple[int, ...]] = {}
    for name, rows, columns, has_bias in linears:
        shapes[f"{name}_proj.weight"] = rows, columns
        if has_bias:
            shapes[f"{name}_proj.bias"] = (rows,)
    norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * c.is_gemma]
    shapes |= {f"{name}_layernorm.weight": (c.width,) for name in norms}
    shapes |= {f"self_attn.{part}_norm.weight": (c.head_dim,) for part in "qk" * c.head_norms}
    return shapes


class _Loader:
    """Holds only one layer's arrays on the host at a time."""

    def __init__(self, dev: fr.Device, checkpoint: Checkpoint, c: Config, shapes: Shapes) -> None:
        self.dev, self.checkpoint, self.config, self.shapes = dev, checkpoint, c, shapes
        self.nbytes = 0

    def read(self, name: str) -> NDArray[Any]:
        return self.checkpoint.read(name, self.shapes[name])

    def matrix(self, name: str, array: NDArray[Any], format: str | None) -> Matrix:
        matrix: Matrix
        is_bf16 = array.dtype == BF16_BITS
        if format not in _QUANTIZED:
            matrix = (
                self.dev.tensor(array).view(fr.bf16) if is_bf16 else self.dev.tensor(array, format)
            )
        else:
            array = array.view(fr.bf16.dtype) if is_bf16 else array
            try:
                matrix = self.dev.quantize(array, _QUANTIZED[format])
            except fr.BindError as error:
                raise CheckpointError(
                    f"cannot store {name} of {self.checkpoint.name} as {format}: {error}"
                ) from None
        self.nbytes += matrix.nbytes
        return matrix

    def norm(self, name: str) -> fr.Tensor:
        return self.dev.tensor(widened(self.read(name)) + self.config.is_gemma)

    def layer(self, n: int, format: str | None) -> Layer:
        c, prefix = self.config, f"model.layers.{n}"

        def norm(name: str) -> fr.Tensor:
            return self.norm(f"{prefix}.{name}.weight")

        def stacked(block: str, *parts: str) -> list[NDArray[Any]]:
            """The parts' matrices one below another, and likewise their biases if they have any."""
            stems = [f"{prefix}.{block}.{p}_proj" for p in parts]
            kinds = [kind for kind in ("weight", "bias") if f"{stems[0]}.{kind}" in self.shapes]
            return [_stack([self.read(f"{stem}.{kind}") for stem in stems]) for kind in kinds]

        def linear(name: str, matrix: NDArray[Any], bias: NDArray[Any] | None = None) -> Linear:
            on_device = None if bias is None else self.dev.tensor(widened(bias))
            return Linear(self.matrix(f"{prefix}.{name}_proj", matrix, format), on_device)

        qkv = stacked("self_attn", *(["qkv"] if c.joined else "qkv"))
        gated = stacked("mlp", *(["gate_up"] if c.joined else ["gate", "up"]))
        rope = c.layers[n].rope
        if 0 < 2 * len(rope.frequencies) < c.head_dim:
            rows = np.arange(len(qkv[0])).reshape(-1, c.head_dim)
            rows[: -c.kv_heads] = rows[: -c.kv_heads, rope.element_order(c.head_dim)]
            qkv = [array[rows.reshape(-1)] for array in qkv]
        return Layer(
            attention_norm=norm("input_layernorm"),
            qkv=linear("self_attn.qkv", *qkv),
            q_norm=norm("self_attn.q_norm") if c.head_norms else None,
            k_norm=norm("self_attn.k_norm") if c.head_norms else None,
            out=linear("self_attn.o", *stacked("self_attn", "o")),
            after_attention_norm=norm("post_attention_layernorm") if c.is_gemma else None,
            mlp_norm=norm(
                "pre_feedforward_layernorm" if c.is_gemma else "post_attention_layernorm"
            ),
            gate=linear("mlp.gate", *(array[: c.hidden] for array in gated)),
            up=linear("mlp.up", *(array[c.hidden :] for array in gated)),
            down=linear("mlp.down", *stacked("mlp", "down")),
            after_mlp_norm=norm("post_feedforward_layernorm") if c.is_gemma else None,
        )


def _stack(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if len({array.dtype for array in arrays}) > 1:
        arrays = [widened(array) for array in arrays]
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
