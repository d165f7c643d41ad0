"""Tokens per second of examples/llama.py, timed in turn with a peer. Every token reaches the host.

On the CPU the model is SmolLM2-135M and the peer llama.cpp, whose llama-bench must be on PATH and
built with GGML_NATIVE=ON. A prefill is also set against torch. On CUDA the weights are seeded, the
peer is torch.compile in a CUDA graph, and both sides' logits are checked against transformers in
float32. Without its peer, ferrule is timed alone.
"""

import argparse
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import ferrule as fr

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples"))
from _models import GGUF_TYPES, SHAPES, LlamaCpp, Transformers  # noqa: E402
from _timing import (  # noqa: E402
    HAS_TORCH,
    attempt,
    bandwidth,
    compare,
    finish,
    forms_of_peer,
    prepare_together,
)
from checkpoint import Checkpoint, parse_config  # noqa: E402
from llama import BATCH, Llama  # noqa: E402


def prompt_of(length):
    return np.random.default_rng(0).integers(1000, 40_000, length).tolist()


def decode(model, prompt, count):
    """The seconds for `count` tokens after the first."""
    tokens = model.generate(prompt, 1 + count)
    next(tokens)
    began = time.perf_counter()
    assert len(list(tokens)) == count
    return time.perf_counter() - began


def prefill(model, prompt):
    """The seconds to the first token, recording included."""
    began = time.perf_counter()
    next(model.generate(prompt, 1))
    return time.perf_counter() - began


def taped_prefill(model, prompt):
    """A timer like `prefill`, but replaying a tape. Like a graph, it fits one prompt length."""
    cb, length = model.dev.command_buffer(), len(prompt)
    for position in range(0, length, BATCH):
        x = model.forward(cb, position, rows=min(BATCH, length - position))
    model.predict(cb, x[-1], length)
    tape = cb.capture()

    def run():
        began = time.perf_counter()
        model.tokens[:length].write(np.array(prompt, np.int32))
        tape.replay()
        model.tokens[length].numpy()
        return time.perf_counter() - began

    return run


def share_of_bandwidth(limit, model, context, count):
    """A `remark` for `compare`: the bytes per second that decode must read, over the bandwidth.

    It gives two figures: with the KV cache counted as 16-bit, as the peers store it, and as f32, as
    ferrule stores it.
    """
    (name, one_pass, gigabytes), layer = limit, model.layers[0]
    matrices = layer.qkv, layer.out, layer.gate, layer.up, layer.down
    weights = model.head.nbytes + len(model.layers) * sum(w.nbytes for w in matrices)
    kv_heads, _, dim = layer.keys.shape
    cached = len(model.layers) * 2 * kv_heads * (context + count // 2) * dim

    def remark(seconds):
        available = 1e9 * gigabytes / one_pass() * seconds / count
        return {
            f"{{:.0%}} of a {name}": (weights + 2 * cached) / available,
            "({:.0%} with our f32 cache)": (weights + 4 * cached) / available,
        }

    return remark


def torch_prefills(config, read, prompt, want, device):
    """Timers for torch's prefill, as {dtype: {name of the form: timer}}."""
    from _torch_llama import PROMPT_ATTENTION, PROMPT_COMPILATION, TorchLlama

    peers = {}
    for dtype, backends in PROMPT_ATTENTION[device].items():
        with attempt(str(dtype)):
            model = TorchLlama(config, read, len(prompt), dtype, device)
            peers[dtype] = forms_of_peer(
                {
                    f"{dtype}, {name}, {how}": partial(
                        model.prefill, prompt, backend, want, options
                    )
                    for name, backend in backends.items()
                    for how, options in PROMPT_COMPILATION[device].items()
                }
            )
    return peers


def on_a_checkpoint(dev, args, folder):
    oracle = json.loads((ROOT / "tests/oracle/SmolLM2-135M-Instruct.json").read_bytes())
    source, arrays, count, limit = Checkpoint(oracle["model"]), {}, 64, bandwidth(dev)
    has_peers = dev.backend == "cpu" and not args.alone
    program, threads = has_peers and shutil.which("llama-bench"), dev.limits.compute_units

    def read(name, shape):
        if name not in arrays:
            arrays[name] = source.read(name, shape)
        return arrays[name]

    for weights in args.weights:
        build, case = partial(Llama, dev, source.config, read, weights=weights), oracle["cases"][0]
        checked = 48 if weights == "bf16" else 4  # quantised models soon pick other tokens
        made = build(len(case["prompt_ids"]) + checked).generate(case["prompt_ids"], checked)
        assert list(made) == case["generated_ids"][:checked]
        peer = None
        if program and weights in GGUF_TYPES:
            peer = LlamaCpp(program, folder / "model.gguf", source.config, arrays, weights, threads)

        for length in [512] if args.prefills is None else args.prefills:
            name, prompt = f"135m {weights} prefill of {length}", prompt_of(length)
            with attempt(name):
                model = build(length + 1)
                show = partial(compare, name, "tokens/s", length, partial(prefill, model, prompt))
                show(peer.prefill(prompt) if peer else {}, args.rounds)
                if has_peers and HAS_TORCH and weights == "bf16":
                    importlib.import_module("torch").set_num_threads(threads)
                    types = torch_prefills(source.config, read, prompt, model.logits.numpy(), "cpu")
                    show({k: v for forms in types.values() for k, v in forms.items()}, args.rounds)
        for context in args.contexts:
            name, prompt = f"135m {weights} decode from {context}", prompt_of(context)
            with attempt(name):
                model = build(context + count + 1)
                ours = partial(decode, model, prompt, count)
                peers = peer.decode(prompt, count) if peer else {}
                remark = share_of_bandwidth(limit, model, context, count)
                compare(name, "tokens/s", count, ours, peers, args.rounds, remark)


def relative_error(got, want):
    return (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()


def teacher_forced_error(model, source):
    """The largest relative L2 error of the logits, over 64 positions."""
    ids, got = prompt_of(64), []
    for position, token in enumerate(ids):
        model.tokens[position : position + 1].write(np.int32([token]))
        model.step.replay(position=position)
        got.append(model.logits.numpy())
    return relative_error(np.array(got), source.logits(ids, last=64))


def seeded_decode(args, shape, context):
    """A job for `prepare_together`."""
    from _torch_llama import STEP_ATTENTION, TorchLlama, torch

    dev, count, capacity, prompt = fr.Device(args.device), 128, context + 240, prompt_of(context)
    source, limit = Transformers(shape, dev.backend), bandwidth(dev)
    config, want = parse_config(source.settings), source.logits(prompt)[0]
    dense = Llama(dev, config, source.read, capacity)
    forced = teacher_forced_error(dense, source)
    prefill(dense, prompt)
    assert max(forced, relative_error(dense.logits.numpy(), want)) < 1e-3

    rows = [("bf16", dense, {})]
    if not args.alone:
        with attempt(f"torch.compile on {shape}"):
            peer = TorchLlama(config, source.read, capacity, torch.bfloat16, dev.backend)
            makers = {
                f"torch.compile, {name}": partial(peer.decode, prompt, count, attention, want)
                for name, attention in STEP_ATTENTION[dev.backend].items()
            }
            rows = [("bf16", dense, forms_of_peer(makers))]
    for weights in (weights for weights in args.weights if weights != "bf16"):
        with attempt(f"{shape} {weights}"):
            model = Llama(dev, config, source.read, capacity, weights)
            decode(model, prompt, 1)
            rows.append((weights, model, {"ferrule bf16": partial(decode, dense, prompt, count)}))
    yield
    print(f"{shape} bf16 logits over 64 positions: relative error {forced:.1e}", flush=True)
    for weights, model, peers in rows:
        with attempt(name := f"{shape} {weights} decode from {context}"):
            ours = partial(decode, model, prompt, count)
            remark = share_of_bandwidth(limit, model, context, count)
            compare(name, "tokens/s", count, ours, peers, args.rounds, remark)


def seeded_prefill(args, shape, length):
    """A job for `prepare_together`."""
    dev, prompt = fr.Device(args.device), prompt_of(length)
    source = Transformers(shape, dev.backend)
    config, want = parse_config(source.settings), source.logits(prompt)[0]
    model = Llama(dev, config, source.read, length + 1)
    forms = {"": partial(prefill, model, prompt), " as a tape": taped_prefill(model, prompt)}
    for run in forms.values():
        model.logits.write(0)
        run()
        assert relative_error(model.logits.numpy(), want) < 1e-3
    types = {} if args.alone else torch_prefills(config, source.read, prompt, want, dev.backend)
    yield
    for form, ours in forms.items():
        for peers in types.values() or [{}]:
            with attempt(name := f"{shape} bf16 prefill of {length}{form}"):
                compare(name, "tokens/s", length, ours, peers, args.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--weights", nargs="+", default=list(GGUF_TYPES), choices=[*GGUF_TYPES, "fp8"]
    )
    parser.add_argument(
        "--contexts", nargs="*", type=int, default=[16, 2048], help="prompt lengths for decode"
    )
    parser.add_argument(
        "--prefills", nargs="*", type=int, help="prompt lengths: 512, and on CUDA 4096 too"
    )
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES, help="on CUDA")
    parser.add_argument("--alone", action="store_true", help="skip the peers, which take minutes")
    args = parser.parse_args()
    with fr.Device(args.device) as dev, tempfile.TemporaryDirectory() as folder:
        units = dev.limits.compute_units
        print(f"{dev.name}, {units} compute units; medians of {args.rounds} rounds", flush=True)
        if dev.backend == "cuda" and importlib.util.find_spec("transformers"):
            prefills = [512, 4096] if args.prefills is None else args.prefills
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the jobs share the cores already
            prepare_together(
                {
                    f"{job.__name__} of {shape} at {length}": partial(job, args, shape, length)
                    for job, lengths in ((seeded_decode, args.contexts), (seeded_prefill, prefills))
                    for shape in args.shapes
                    for length in lengths
                }
            )
        else:
            on_a_checkpoint(dev, args, Path(folder))
    finish()


if __name__ == "__main__":
    main()
