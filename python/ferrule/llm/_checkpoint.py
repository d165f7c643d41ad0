"""A model in Hugging Face's layout, in a folder or on the Hub. See docs/checkpoints.md."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ferrule.errors import CheckpointError
from ferrule.llm._files import Files, reading
from ferrule.llm._generation_config import GenerationConfig
from ferrule.llm._hub import HubFiles
from ferrule.llm._safetensors import FLOATS, StoredTensor, stored_tensors
from ferrule.llm._tokenizer import Tokenizer

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_USE_THE_ORIGINAL = "load the unquantized safetensors model, with weights 'int8' or 'int4'"
# A model that was saved without its head has these names, without "model." before them.
_BODY = "embed_tokens.", "layers.", "norm."
# The names under which GPTQ and AWQ, and compressed-tensors, store a packed weight.
_PACKED = ".qweight", ".weight_packed"


class Checkpoint:
    """A model's settings, tokenizer and weights. `model` is a folder or an id on the Hub.

    The tokenizer and the weights are fetched at their first use, so that a model which cannot run
    is refused before the download.

    Attributes:
        name: The model as the user gave it, for messages.
        settings: The contents of config.json.
        repetition_penalty: The checkpoint's penalty, or 1.
        sampling: Those of temperature, top_k, top_p and min_p that the checkpoint gives.
    """

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self._files = files = _locate(model)
        self.name = files.name
        if not files.has("config.json"):
            raise _wrong_format(files) or _no_config(files)
        self.settings = files.json("config.json")
        _refuse_quantized(self.name, self.settings)
        self._generation = GenerationConfig(files, self.settings)
        self.repetition_penalty = self._generation.repetition_penalty
        self.sampling = self._generation.sampling

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer. Without tokenizer.json it refuses text, and decodes any ids to ""."""
        return Tokenizer(self._files, self.settings)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The end tokens of config.json, generation_config.json and the tokenizer together."""
        return self._generation.end_tokens | self.tokenizer.end_tokens

    def weight_names(self) -> list[str]:
        """The stored weights, named as in transformers' model with its head."""
        return list(self._weights)

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """One weight of this `shape`, as f32, f16 or `BF16_BITS`. Drop it to free its pages."""
        mismatch = "use the config.json that was saved with these weights"
        if (stored := self._weights.get(name)) is None:
            raise CheckpointError(
                f"{self.name} lacks {name}, which config.json implies; {mismatch}"
            )
        if stored.dtype not in FLOATS or stored.shape != shape:
            raise CheckpointError(
                f"{name} of {self.name} is {stored.dtype} of shape {stored.shape}, "
                f"and config.json implies floats of shape {shape}; {mismatch}"
            )
        return stored.read()

    @cached_property
    def _weights(self) -> dict[str, StoredTensor]:
        files, weights = self._weight_files(), {}
        # The small files come first: a fault in them then costs no long download, and a cache
        # that has the weights has everything.
        _ = self.tokenizer
        for file in files:
            for name, stored in stored_tensors(self._files.path(file)).items():
                quantized = name.endswith(".weight") and stored.dtype not in FLOATS
                if quantized or name.endswith(_PACKED):
                    raise CheckpointError(
                        f"{self.name} is quantized, with {name} in {stored.dtype}; "
                        f"{_USE_THE_ORIGINAL}"
                    )
                if not name.endswith("rotary_emb.inv_freq"):  # transformers recomputes these too
                    weights[f"model.{name}" if name.startswith(_BODY) else name] = stored
        return weights

    def _weight_files(self) -> list[str]:
        """As in transformers, a file that config.json names comes first, and an index last."""
        files = self._files
        file = str(self.settings.get("transformers_weights") or "")
        file = file or next(filter(files.has, (_SINGLE, _INDEX)), "")
        if not file:
            raise _wrong_format(files) or _no_weights(files)
        if not file.endswith(".json"):
            return [file]
        with reading(files.path(file)):
            return sorted({os.fspath(shard) for shard in files.json(file)["weight_map"].values()})


def _locate(model: str | os.PathLike[str]) -> Files:
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if not name:
        raise CheckpointError("the model's name is empty; give a folder or an id on the Hub")
    if os.path.isdir(path):
        return Files(name, path.absolute())
    if os.path.exists(path) and path.suffix.lower() == ".gguf":
        raise CheckpointError(f"{name} is a GGUF file, which is not supported; {_USE_THE_ORIGINAL}")
    # An id is "model" or "owner/model". Any other name is a path, and is not sent to the Hub.
    is_id = isinstance(model, str) and name.count("/") < 2 and not name.startswith(("/", ".", "~"))
    if os.path.exists(path) or not is_id:
        raise CheckpointError(
            f"{name} is not a folder; give the folder that has config.json, "
            "or an id on the Hub in the form owner/model"
        )
    return HubFiles(name)


def _refuse_quantized(name: str, settings: dict[str, Any]) -> None:
    for key in "quantization", "quantization_config":  # MLX writes the first, and lately both
        if scheme := settings.get(key):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
            method = method or ("MLX" if key == "quantization" else "an unnamed method")
            raise CheckpointError(
                f"{name} is quantized with {method} ({key} in config.json); {_USE_THE_ORIGINAL}"
            )


def _wrong_format(files: Files) -> CheckpointError | None:
    """The error for a model that lacks a needed file, if its other files show the cause."""
    if files.has("adapter_config.json"):
        return CheckpointError(
            f"{files.name} is a LoRA or other PEFT adapter, not a whole model; merge it into its "
            "base model with PEFT's merge_and_unload(), and load the saved result"
        )
    if files.matching("*.gguf"):
        return CheckpointError(
            f"{files.name} holds GGUF files, which are not supported; {_USE_THE_ORIGINAL}"
        )
    return None


def _no_config(files: Files) -> CheckpointError:
    if inner := files.matching("*/config.json") or files.matching("snapshots/*/config.json"):
        return files.lacks("config.json", f"give its folder {Path(inner[-1]).parent}")
    return files.lacks("config.json", "give a model in the layout of transformers' save_pretrained")


def _no_weights(files: Files) -> CheckpointError:
    if pickles := files.matching("pytorch_model*.bin"):
        return CheckpointError(
            f"{files.name} has its weights only as PyTorch's {pickles[0]}; "
            f"load it in transformers, whose save_pretrained writes {_SINGLE}"
        )
    if others := files.matching("*.safetensors"):
        return files.lacks(
            f"{_SINGLE} or {_INDEX}",
            f"add the index, or rename {others[0]} if that file holds all the weights",
        )
    return files.lacks(_SINGLE, "copy or download the whole model")
