"""Tokens per second of examples/llama.py, timed in turn with a peer. Every token reaches the host.

On the CPU the model is SmolLM2-135M and the peer llama.cpp, whose llama-bench must be on PATH and
built with GGML_NATIVE=ON. On CUDA the weights are seeded, the logits are checked against
transformers in float32, and the peer is torch.compile. Without its peer, ferrule is timed alone.
"""

import argparse
import importlib.util
import json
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
from _models import GGUF_TYPES, SHAPES, LlamaCpp, TorchCompile, Transformers  # noqa: E402
from _timing import bandwidth  # noqa: E402
from checkpoint import Checkpoint, parse_config  # noqa: E402
from llama import Llama  # noqa: E402

PREFILL = 512


def prompt_of(length):
    return np.random.default_rng(0).integers(1000, 40_000, length).tolist()


def decode(model, prompt, count):
    tokens = model.generate(prompt, 1 + count)
    next(tokens)
    began = time.perf_counter()
    return len(list(tokens)) / (time.perf_counter() - began)


def prefill(model, prompt):
    began = time.perf_counter()
    next(model.generate(prompt, 1))
    return len(prompt) / (time.perf_counter() - began)


def report(limit, rounds, work, contestants, peer=None, traffic=None):
    """Times ferrule, its peer if there is one, and the memory's bandwidth in turn."""
    name, one_pass, gigabytes = limit
    table = np.array([[run() for run in (*contestants, one_pass)] for _ in range(1 + rounds)])
    ours, *others, seconds = table[1:].T
    line = f"{work:28} {np.median(ours):7.1f} tokens/s"
    if traffic:
        rate = ours * traffic / 1e9
        line += (
            f" {np.median(rate):7.1f} GB/s, {np.median(rate * seconds / gigabytes):.0%} of {name}"
        )
    for theirs in others:
        line += f"   {peer} {np.median(theirs):7.1f}   ratio {np.median(ours / theirs):.2f}"
    print(line, flush=True)


def traffic(model, context):
    """The bytes that one token must read."""
    layer = model.layers[0]
    weights = sum(w.nbytes for w in (layer.qkv, layer.out, layer.gate, layer.up, layer.down))
    return model.head.nbytes + len(model.layers) * (
        weights + 2 * context * layer.keys.nbytes // layer.keys.shape[1]
    )


def against_llama_cpp(dev, args, show, folder):
    oracle = json.loads((ROOT / "tests/oracle/SmolLM2-135M-Instruct.json").read_bytes())
    source, arrays, count = Checkpoint(oracle["model"]), {}, 64
    program, threads = shutil.which("llama-bench"), dev.limits.compute_units

    def read(name, shape):
        if name not in arrays:
            arrays[name] = source.read(name, shape)
        return arrays[name]

    for weights in args.weights:
        build, peers = partial(Llama, dev, source.config, read, weights=weights), []
        model, case = build(PREFILL + 1), oracle["cases"][0]
        checked = 48 if weights == "bf16" else 4  # rounded weights soon take another path
        assert list(model.generate(case["prompt_ids"], checked)) == case["generated_ids"][:checked]
        if program and dev.backend == "cpu" and weights in GGUF_TYPES:
            peers = [
                LlamaCpp(program, folder / "model.gguf", source.config, arrays, weights, threads)
            ]

        prompt = prompt_of(PREFILL)
        runs = [partial(prefill, model, prompt), *(partial(p.prefill, prompt) for p in peers)]
        show(f"135m {weights} prefill of {PREFILL}", runs, "llama.cpp")
        for context in args.contexts:
            model, prompt = build(context + count + 1), prompt_of(context)
            runs = [partial(decode, model, prompt, count)]
            runs += [partial(p.decode, prompt, count) for p in peers]
            work = f"135m {weights} decode from {context}"
            show(work, runs, "llama.cpp", traffic(model, context + count // 2))


def teacher_forced_error(model, source):
    """The largest relative L2 error of the logits, over 64 positions and over a batched prefill."""
    ids, got = prompt_of(64), []
    for position, token in enumerate(ids):
        model.tokens[position : position + 1].write(np.int32([token]))
        model.step.replay(position=position)
        got.append(model.logits.numpy())
    next(model.generate(ids, 1))
    want = source.logits(ids)[[*range(64), 63]]
    errors = np.linalg.norm([*got, model.logits.numpy()] - want, axis=1)
    return (errors / np.linalg.norm(want, axis=1)).max()


def against_torch(dev, args, show, shape):
    source, count = Transformers(shape), 128
    build = partial(Llama, dev, parse_config(source.settings), source.read)
    model = build(PREFILL + 1)
    error = teacher_forced_error(model, source)
    print(f"{shape} bf16 logits against transformers in float32: relative error {error:.1e}")
    assert error < 1e-3
    show(f"{shape} bf16 prefill of {PREFILL}", [partial(prefill, model, prompt_of(PREFILL))])

    for context in args.contexts:
        capacity, prompt = context + 240, prompt_of(context)
        model = build(capacity)
        dense = partial(decode, model, prompt, count)
        peers = (
            [] if args.alone else [partial(TorchCompile(source, capacity).decode, prompt, count)]
        )
        work, middle = f"decode from {context}", context + count // 2
        show(f"{shape} bf16 {work}", [dense, *peers], "torch.compile", traffic(model, middle))
        for weights in args.weights:
            if weights != "bf16":
                model = build(capacity, weights)
                runs = [partial(decode, model, prompt, count), dense]
                show(f"{shape} {weights} {work}", runs, "ferrule bf16", traffic(model, middle))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--weights", nargs="+", default=list(GGUF_TYPES), choices=[*GGUF_TYPES, "fp8"]
    )
    parser.add_argument(
        "--contexts", nargs="*", type=int, default=[16, 2048], help="prompt lengths"
    )
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES, help="on CUDA")
    parser.add_argument(
        "--alone", action="store_true", help="skip torch.compile, which takes minutes"
    )
    args = parser.parse_args()
    with fr.Device(args.device) as dev, tempfile.TemporaryDirectory() as folder:
        print(
            f"{dev.name}, {dev.limits.compute_units} compute units; medians of {args.rounds} rounds"
        )
        show = partial(report, bandwidth(dev), args.rounds)
        if dev.backend == "cuda" and importlib.util.find_spec("transformers"):
            for shape in args.shapes:
                against_torch(dev, args, show, shape)
        else:
            against_llama_cpp(dev, args, show, Path(folder))


if __name__ == "__main__":
    main()
