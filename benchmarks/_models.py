"""The models of decode.py: llama.cpp's copy of a checkpoint, and seeded ones in transformers."""

import json
import subprocess
from functools import partial

import ml_dtypes
import numpy as np

SHAPES = {  # SmolLM2-135M and Llama-3.2-1B
    "135m": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
    },
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
}
GGUF_TYPES = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


class LlamaCpp:
    """Runs llama-bench on the same weights. It uses random ids, so the GGUF has no vocabulary."""

    def __init__(self, program, path, config, arrays, weights, threads):
        import gguf

        self._command = [program, "-m", path, "-t", threads, "-r", 1, "-o", "json"]
        file = gguf.GGUFWriter(path, "llama")
        file.add_context_length(8192)
        file.add_block_count(config.layers)
        file.add_embedding_length(config.width)
        file.add_feed_forward_length(config.hidden)
        file.add_head_count(config.heads)
        file.add_head_count_kv(config.kv_heads)
        file.add_layer_norm_rms_eps(config.eps)
        file.add_vocab_size(config.vocabulary)
        file.add_tokenizer_model("none")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
        for name, array in arrays.items():
            format = "int8" if weights == "int4" and "layers" not in name else weights
            kind = gguf.GGMLQuantizationType[GGUF_TYPES[format] if array.ndim == 2 else "F32"]
            blocks = gguf.quantize(array.astype(np.float32), kind)
            file.add_tensor(names.get_name(name, [".weight"]), blocks, raw_dtype=kind)
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_tensors_to_file()
        file.close()

    def _seconds(self, tokens, *options):
        command = list(map(str, [*self._command, *options]))
        (row,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert row["n_prompt"] + row["n_gen"] == tokens
        return tokens / row["avg_ts"]

    def _forms(self, tokens, *options):
        """Timers by name, with llama.cpp's flash attention on and off. Each returns seconds."""
        return {
            f"llama.cpp, flash attention {flash}": partial(
                self._seconds, tokens, *options, "-fa", flash
            )
            for flash in ("on", "off")
        }

    def prefill(self, prompt):
        return self._forms(len(prompt), "-p", len(prompt), "-n", 0)

    def decode(self, prompt, count):
        return self._forms(count, "-p", 0, "-n", count, "-d", len(prompt))


class Transformers:
    """A model of one of SHAPES, with seeded random weights that bf16 holds exactly."""

    def __init__(self, shape, device):
        import torch
        import transformers

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        config = transformers.LlamaConfig(
            **SHAPES[shape], tie_word_embeddings=True, max_position_embeddings=8192
        )
        with torch.device(device):
            self.model = transformers.LlamaForCausalLM(config).eval()
        for weight in self.model.parameters():
            weight.copy_(
                weight.uniform_(0.5, 1.5).bfloat16() if weight.ndim == 1 else weight.bfloat16()
            )
        self.settings = config.to_dict()

    def read(self, name, shape):
        import torch

        bits = self.model.get_parameter(name).bfloat16().view(torch.int16)
        return bits.cpu().numpy().view(ml_dtypes.bfloat16)

    def logits(self, ids, last=1):
        """The float32 logits at the `last` final positions of `ids`."""
        import torch

        ids = torch.tensor([ids], device=self.model.device)
        return self.model(ids, use_cache=False, logits_to_keep=last).logits[0].cpu().numpy()
