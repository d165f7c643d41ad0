"""examples/llama.py gives the same logits on Metal as on the CPU."""

import zlib

import numpy as np
import pytest

import ferrule as fr
import llama

POSITIONS = 64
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


def read(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    values = values / np.sqrt(shape[1]) if len(shape) == 2 else 1 + values / 8
    return values.astype(fr.bf16.dtype)


def teacher_forced(dev, weights):
    """The logits at each position: decoded one by one from the tape, and then prefilled at once."""
    tokens = np.random.default_rng(0).integers(CONFIG.vocabulary, size=POSITIONS + 1)
    model, decoded = llama.Llama(dev, CONFIG, read, len(tokens), weights), []
    for position in range(POSITIONS):
        model.tokens.write(tokens)
        model.step.replay(position=position)
        decoded.append(model.logits.numpy())

    model.tokens.write(tokens)
    prefilled = dev.empty((POSITIONS, CONFIG.vocabulary))
    with dev.command_buffer() as cb:
        x = model.forward(cb, 0, rows=POSITIONS)
        fr.ops.matmul(cb, x, model.head, prefilled, norm=model.norm, eps=CONFIG.eps)
    return np.array([decoded, prefilled.numpy()])


@pytest.mark.parametrize("weights", ["bf16", "int4"])
def test_teacher_forced_logits(path, dev, weights):
    with fr.Device("cpu") as cpu:
        wanted = teacher_forced(cpu, weights)
    errors = np.linalg.norm(teacher_forced(dev, weights) - wanted, axis=-1)
    worst = (errors / np.linalg.norm(wanted, axis=-1)).max()
    print(f"{weights}: the worst position has a relative L2 error of {worst:.1e}")
    assert worst < 1e-3
