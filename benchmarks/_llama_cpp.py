"""llama.cpp as a peer, through llama-bench and llama-batched-bench, which must be on PATH."""

import json
import shutil
import subprocess
from functools import partial

import numpy as np
from safetensors import safe_open

from _models import settings_of

HAS_LLAMA_CPP = all(map(shutil.which, ["llama-bench", "llama-batched-bench"]))
GGUF_TYPES = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def write_gguf(folder, weights, path):
    """Converts a checkpoint. llama.cpp's benchmarks use random ids, so there is no vocabulary."""
    import gguf

    settings, file = settings_of(folder), gguf.GGUFWriter(path, "llama")
    file.add_context_length(settings["max_position_embeddings"])
    file.add_block_count(settings["num_hidden_layers"])
    file.add_embedding_length(settings["hidden_size"])
    file.add_feed_forward_length(settings["intermediate_size"])
    file.add_head_count(settings["num_attention_heads"])
    file.add_head_count_kv(settings["num_key_value_heads"])
    file.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    file.add_vocab_size(settings["vocab_size"])
    file.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings["num_hidden_layers"])
    with safe_open(folder / "model.safetensors", "numpy") as stored:
        for name in stored.offset_keys():
            array = stored.get_tensor(name)
            format = "int8" if weights == "int4" and "layers" not in name else weights
            kind = gguf.GGMLQuantizationType[GGUF_TYPES[format] if array.ndim == 2 else "F32"]
            blocks = gguf.quantize(array.astype(np.float32), kind)
            file.add_tensor(names.get_name(name, [".weight"]), blocks, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


class LlamaCpp:
    """Gives timers by name, with llama.cpp's flash attention on and off."""

    def __init__(self, path, threads):
        self._options = "-m", path, "-t", threads

    def prefill(self, length):
        return self._forms(self._single, length, "-p", length, "-n", 0)

    def decode(self, batch, context, count):
        if batch > 1:
            return self._forms(self._batched, batch, context, count)
        return self._forms(self._single, count, "-p", 0, "-n", count, "-d", context)

    def _forms(self, run, *arguments):
        return {
            f"llama.cpp, flash attention {flash}": partial(run, *arguments, "-fa", flash)
            for flash in ("on", "off")
        }

    def _run(self, program, *options):
        command = list(map(str, [program, *self._options, *options]))
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def _single(self, tokens, *options):
        (row,) = self._run("llama-bench", "-r", 1, "-o", "json", *options)
        assert row["n_prompt"] + row["n_gen"] == tokens
        return tokens / row["avg_ts"]

    def _batched(self, batch, context, count, *options):
        # -pps shortens the untimed prefill: it computes one prompt, and gives each sequence a copy.
        sizes = "-npl", batch, "-npp", context, "-ntg", count, "-c", batch * (context + count)
        row = self._run("llama-batched-bench", "--output-format", "jsonl", "-pps", *sizes, *options)
        assert row["pl"] * row["tg"] == batch * count
        return row["t_tg"]
