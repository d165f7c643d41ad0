"""Tokens per second of ferrule.llm with its defaults, timed in turn with a peer.

On the CPU the model is SmolLM2-135M and the peer llama.cpp, built with GGML_NATIVE=ON; a bf16
prefill is also set against torch. On CUDA, or with --shapes, the weights are seeded. The peer on
CUDA is torch.compile in a CUDA graph. Without its peer, ferrule is timed alone.

Every token reaches the host. A prefill is a whole call of `generate`, on a new prompt each time.
Decode is the difference between a long and a short call of `generate_many` on the same prompts,
which leaves out their prefill. At the end, transformers checks the tokens of ferrule and of torch.
"""

import argparse
import importlib.util
import json
import math
import os
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import ferrule as fr
from _llama_cpp import GGUF_TYPES, HAS_LLAMA_CPP, LlamaCpp, write_gguf
from _models import (
    SHAPES,
    SHORTFALLS,
    Reference,
    download_smol,
    random_prompts,
    settings_of,
    weight_shapes,
    write_seeded,
)
from _timing import HAS_TORCH, attempt, bandwidth, compare, finish, forms_of_peer, prepare_together
from ferrule import llm

BATCH_CONTEXT = 512
# The steps of a batch's short call. Its requests join over several steps, which must not count.
BATCH_LEAD = 16
QUANTIZED = {"int8": fr.QuantDType.INT8, "int4": fr.QuantDType.INT4, "fp8": fr.QuantDType.FP8_E8M0}


@dataclass(frozen=True)
class Row:
    """A line of the table: a prefill of `context` if `batch` is 0, or else decode after it."""

    shape: str
    folder: Path
    weights: str
    batch: int
    context: int

    def __str__(self):
        work = {0: "prefill of", 1: "decode from"}.get(self.batch, f"batch {self.batch} from")
        return f"{self.shape} {self.weights} {work} {self.context}"

    def prompts(self, length):
        return random_prompts(settings_of(self.folder), length)


class Answers(dict):
    """The last prompt and ids of each party to a row. A file takes them to `check`."""

    def keeper(self, party):
        return lambda prompt, ids: self.update({party: (prompt, ids)})


def prefill_timer(model, row, keep):
    prompts = row.prompts(row.context)

    def run():
        prompt, began = next(prompts), time.perf_counter()
        done = model.generate(prompt, max_tokens=1)
        seconds = time.perf_counter() - began
        assert done.cached_tokens == 0
        keep(prompt, list(done.ids))
        return seconds

    return run


def decode_timer(model, row, count, keep):
    lead = BATCH_LEAD if row.batch > 1 else 0
    prompts = list(islice(row.prompts(row.context - lead), row.batch))

    def call(tokens):
        began = time.perf_counter()
        answers = model.generate_many(prompts, max_tokens=tokens, ignore_end=True)
        seconds = time.perf_counter() - began
        assert [len(done.ids) for done in answers] == [tokens] * row.batch
        keep(prompts[-1], list(answers[-1].ids))
        return seconds

    def run():
        short = call(1 + lead)
        return call(1 + lead + count) - short

    call(1 + lead)  # from now on both calls find the prompts in the cache, so little is subtracted
    return run


def torch_forms(row, count, device, answers):
    import _torch_llama as peer

    makers = {}
    if row.batch:
        capacity = (row.context + count + 63) // 64 * 64
        model = peer.TorchLlama(row.folder, row.batch, capacity, peer.torch.bfloat16, device)
        model.remember(list(islice(row.prompts(row.context), row.batch)))
        for form, attention in peer.STEP_ATTENTION[device].items():
            name = f"torch.compile, {form}"
            makers[name] = partial(model.decode, count, answers.keeper(name), attention)
        return forms_of_peer(makers)
    for dtype in peer.PROMPT_TYPES[device]:
        model = peer.TorchLlama(row.folder, 1, row.context, dtype, device)
        for form, options in peer.PROMPT_FORMS[device].items():
            name, prompts = f"{dtype}, {form}", row.prompts(row.context)
            makers[name] = partial(model.prefill, prompts, answers.keeper(name), *options)
    return forms_of_peer(makers)


def peers_of(args, row, dev, count, answers):
    """A list with the timers of each peer, by form."""
    peers, threads = [], dev.limits.compute_units
    with_torch = HAS_TORCH and row.weights == "bf16"
    if dev.backend == "cuda" and with_torch:
        peers.append(torch_forms(row, count, "cuda", answers))
    elif dev.backend == "cpu" and not args.shapes:
        if HAS_LLAMA_CPP and row.weights in GGUF_TYPES:
            if not (path := args.scratch / f"{row.weights}.gguf").exists():
                write_gguf(row.folder, row.weights, path)
            peer = LlamaCpp(path, threads)
            decode = partial(peer.decode, row.batch, row.context, count)
            peers.append(decode() if row.batch else peer.prefill(row.context))
        if with_torch and not row.batch:
            importlib.import_module("torch").set_num_threads(threads)
            peers.append(torch_forms(row, count, "cpu", answers))
    return peers


def share_of_bandwidth(dev, row, count):
    """A `remark` for `compare`: the weights and 16-bit KV that a step reads, over the bandwidth."""
    settings, (name, one_pass, gigabytes) = settings_of(row.folder), bandwidth(dev)
    sample = np.zeros((32, 1024), np.float32)
    sizes = {kind: dev.quantize(sample, q).nbytes / sample.size for kind, q in QUANTIZED.items()}
    per_weight = sizes.get(row.weights, 2)
    per_head_weight = sizes["int8"] if row.weights == "int4" else per_weight
    step = sum(
        math.prod(shape) * (per_weight if "layers" in weight else per_head_weight)
        for weight, shape in weight_shapes(settings).items()
    )
    heads = 2 * settings["num_hidden_layers"] * settings["num_key_value_heads"]
    step += row.batch * (row.context + count // 2) * heads * settings["head_dim"] * 2

    def remark(seconds):
        return {f"{{:.0%}} of a {name}": step * count / seconds / (1e9 * gigabytes / one_pass())}

    return remark


def job(args, row):
    """Prepares a row, yields as `prepare_together` asks, and then times the row."""
    with (
        fr.Device(args.device) as dev,
        llm.load(row.folder, device=dev, weights=row.weights) as model,
    ):
        answers, peers, count = Answers(), [], 64 if dev.backend == "cpu" else 128
        keep = answers.keeper("ferrule")
        ours = (
            decode_timer(model, row, count, keep) if row.batch else prefill_timer(model, row, keep)
        )
        ours()
        if not args.alone:
            with attempt(f"the peer of {row}"):
                peers = peers_of(args, row, dev, count, answers)
        yield
        remark = share_of_bandwidth(dev, row, count) if row.batch else None
        tokens = row.batch * count or row.context
        for forms in peers or [{}]:
            compare(str(row), "tokens/s", tokens, ours, forms, args.rounds, remark)
        (args.scratch / f"{row}.json").write_text(json.dumps(answers))


def check(args, rows, device):
    """Has transformers judge, teacher-forced, the last tokens that each timer made."""
    references = {}
    for row in rows:
        if not (path := args.scratch / f"{row}.json").exists():
            continue  # the job has reported its failure
        with attempt(f"the check of {row}"):
            if row.folder not in references:
                references[row.folder] = Reference(row.folder, device)
            found = {
                party: references[row.folder].shortfalls(*answer)
                for party, answer in json.loads(path.read_text()).items()
            }
            ours, worst = found["ferrule"], {party: max(found[party]) for party in found}
            print(
                f"{row!s:44} {ours.count(0)} of {len(ours)} tokens are transformers'; "
                f"the worst falls short by {worst['ferrule']:.3f}",
                flush=True,
            )
            assert max(worst.values()) <= SHORTFALLS[row.weights], worst


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Any of --contexts, --prefills and --batches leaves out the kinds not named.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, numbers = parser.add_argument, {"nargs": "*", "type": int, "metavar": "N"}
    add("--device")
    add("--rounds", type=int, default=5)
    add("--shapes", nargs="+", choices=SHAPES, help="seeded models (on CUDA, 135m and 1b)")
    add("--weights", nargs="+", choices=SHORTFALLS, help="(bf16; on the CPU, int8 and int4 too)")
    add("--contexts", **numbers, help="decode one sequence after N tokens (16 and 2048)")
    add("--prefills", **numbers, help="prefill N tokens (512; on CUDA, 4096 too)")
    add("--batches", **numbers, help=f"decode N after {BATCH_CONTEXT} (8; on CUDA, 32 and 64 too)")
    add("--alone", action="store_true", help="skip the peers and the check, which take minutes")
    add("--patience", type=float, default=600, metavar="S", help="seconds to wait for a slow job")
    return parser.parse_args()


def rows_of(args, on_cuda):
    contexts, prefills, batches = asked = args.contexts, args.prefills, args.batches
    if asked == (None, None, None):
        if on_cuda:
            contexts, prefills, batches = [16, 2048], [512, 4096], [8, 32, 64]
        else:
            contexts, prefills, batches = (
                ([16], [], []) if args.shapes else ([16, 2048], [512], [8])
            )
    work = [(1, context) for context in contexts or []]
    work += [(0, length) for length in prefills or []]
    work += [(batch, BATCH_CONTEXT) for batch in batches or []]
    if args.shapes:
        folders = {shape: write_seeded(shape, args.scratch / shape) for shape in args.shapes}
    else:
        folders = {"135m": Path(download_smol())}
    return [
        Row(shape, folder, weights, *sizes)
        for shape, folder in folders.items()
        for weights in args.weights or (["bf16"] if on_cuda else GGUF_TYPES)
        for sizes in work
    ]


def main():
    args = parse_arguments()
    with fr.Device(args.device) as dev:
        units, on_cuda = dev.limits.compute_units, dev.backend == "cuda"
        print(f"{dev.name}, {units} compute units; medians of {args.rounds} rounds", flush=True)
    args.shapes = args.shapes or (["135m", "1b"] if on_cuda else None)
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        rows = rows_of(args, on_cuda)
        if args.shapes:
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the jobs share the cores already
            prepare_together({str(row): partial(job, args, row) for row in rows}, args.patience)
        else:
            for row in rows:
                with attempt(str(row)):
                    list(job(args, row))
        if not args.alone and importlib.util.find_spec("transformers"):
            check(args, rows, "cuda" if on_cuda else "cpu")
    finish()


if __name__ == "__main__":
    main()
