"""examples/llama.py on seeded weights, against a float64 model with the same rounded weights."""

import zlib

import numpy as np
import pytest

import ferrule as fr
import llama
import ops_reference as ref

pytestmark = pytest.mark.slow

CONFIG = llama.Config(
    vocabulary=101,
    width=96,
    hidden=160,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=64,
    eps=1e-5,
    tied=False,
    frequencies=(100.0 ** -np.linspace(0, 1, 32)).astype(np.float32),
)


class Weights(dict):
    def __call__(self, name, shape):
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        values = values / np.sqrt(shape[1]) if len(shape) == 2 else 1 + values / 8
        return self.setdefault(name.removesuffix(".weight"), values.astype(fr.bf16.dtype))


@pytest.mark.parametrize("weights", [None, "int8", "int4", "fp8"])
def test_prefill_and_decode(dev, monkeypatch, weights):
    monkeypatch.setattr(llama, "BATCH", 6)
    read, prompt = Weights(), [5, 100, 0, 17, 17, 42, 8, 1, 64, 2, 3]
    model = llama.Llama(dev, CONFIG, read, 16, weights)
    tokens = list(model.generate(prompt, 5))

    def rounded(name):
        if weights is None or read[name].ndim == 1:
            return read[name].astype(np.float64)
        format = "int8" if weights == "int4" and "layers" not in name else weights
        return ref.exact(dev.quantize(read[name], ref.QUANTIZED[format]))

    want = ref.llama_logits(CONFIG, rounded, prompt + tokens[:-1])
    assert tokens == want[len(prompt) - 1 :].argmax(-1).tolist()
    ref.assert_close(ref.exact(model.logits), want[-1], tolerance=1e-5)


def test_a_model_can_be_left_early_and_used_again(dev):
    model = llama.Llama(dev, CONFIG, Weights(), 8, temperature=1.0, seed=3)
    first = list(model.generate([1, 2], 6))
    next(model.generate([9], 7))
    assert list(model.generate([1, 2], 6)) == first
    with pytest.raises(ValueError, match="capacity, 8"):
        model.generate([1, 2], 7)
