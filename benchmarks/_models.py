"""The peers of decode.py: llama.cpp on the CPU, and torch.compile on CUDA."""

import json
import subprocess
import time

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
    """llama-bench on the same weights. It feeds random ids, so the file needs no vocabulary."""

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

    def _run(self, *options):
        command = list(map(str, [*self._command, *options]))
        (row,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return row["avg_ts"]

    def prefill(self, prompt):
        return self._run("-p", len(prompt), "-n", 0)

    def decode(self, prompt, count):
        return self._run("-p", 0, "-n", count, "-d", len(prompt))


class Transformers:
    """A model of one of SHAPES on the GPU, with seeded random weights that bf16 holds exactly."""

    def __init__(self, shape):
        import torch
        import transformers

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        config = transformers.LlamaConfig(
            **SHAPES[shape], tie_word_embeddings=True, max_position_embeddings=4096
        )
        with torch.device("cuda"):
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

    def logits(self, ids):
        """In float32, after each of `ids`."""
        import torch

        return self.model(torch.tensor([ids], device="cuda")).logits[0].cpu().numpy()


class TorchCompile:
    """bf16 decode as torch runs it best: a static cache, joint projections, one CUDA graph."""

    def __init__(self, source, capacity):
        import torch
        from torch._inductor import config as inductor
        from torch.nn import functional as nn

        def fixed(*parts, dtype=torch.bfloat16):
            tensor = torch.cat(parts).to("cuda", dtype).detach()
            torch._dynamo.mark_static_address(tensor)
            return tensor

        body, c = source.model.model, source.model.config
        heads, kv_heads, dim = c.num_attention_heads, c.num_key_value_heads, c.head_dim
        layers = [
            (
                fixed(layer.input_layernorm.weight),
                fixed(*(getattr(layer.self_attn, f"{p}_proj").weight for p in "qkv")),
                *(fixed(torch.zeros(1, kv_heads, capacity, dim)) for _ in "kv"),
                fixed(layer.self_attn.o_proj.weight),
                fixed(layer.post_attention_layernorm.weight),
                fixed(layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight),
                fixed(layer.mlp.down_proj.weight),
            )
            for layer in body.layers
        ]
        table, last_norm = fixed(body.embed_tokens.weight), fixed(body.norm.weight)
        slots = torch.arange(capacity, device="cuda")
        cosines, sines = (fixed(t[0]) for t in body.rotary_emb(table, slots[None]))
        masks = fixed(torch.where(slots <= slots[:, None], 0.0, -torch.inf))
        token, position = (fixed(torch.zeros(1), dtype=torch.int64) for _ in range(2))

        def project(x, norm, w):
            return nn.linear(nn.rms_norm(x, norm.shape, norm, c.rms_norm_eps), w)

        def step():
            x, cos, sin, mask = (table[token], cosines[position], sines[position], masks[position])
            for norm, qkv, keys, values, out, mlp_norm, gate_up, down in layers:
                qk, v = project(x, norm, qkv).view(-1, dim).split([heads + kv_heads, kv_heads])
                low, high = qk.chunk(2, -1)
                q, k = (qk * cos + torch.cat([-high, low], -1) * sin).split([heads, kv_heads])
                keys.index_copy_(2, position, k[None, :, None])
                values.index_copy_(2, position, v[None, :, None])
                grouped = q.view(1, kv_heads, -1, dim)
                mixed = nn.scaled_dot_product_attention(grouped, keys, values, mask[None, None])
                x = x + nn.linear(mixed.reshape(1, -1), out)
                gate, up = project(x, mlp_norm, gate_up).chunk(2, -1)
                x = x + nn.linear(nn.silu(gate) * up, down)
            logits = project(x, last_norm, table)
            token.copy_(logits.argmax(-1))
            position.add_(1)
            return logits

        inductor.coordinate_descent_tuning = True
        torch._dynamo.reset()
        self._step = torch.compile(step, mode="reduce-overhead", fullgraph=True, dynamic=False)
        self._token, self._position = token, position

        ids = list(range(8))
        for id_ in ids:
            token.fill_(id_)
            got = self._step()[0].float().cpu().numpy()
        want = source.logits(ids)[-1]
        assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want), "the peer is wrong"
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"], "it has no graph"

    def decode(self, prompt, count):
        """A step's work does not depend on what the cache holds, so the prompt is not run."""
        self._position.fill_(len(prompt))
        self._token.item()
        began = time.perf_counter()
        for _ in range(count):
            self._step()
            self._token.item()
        return count / (time.perf_counter() - began)
