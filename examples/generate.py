"""Continues a prompt with a Llama-family model, on any of ferrule's backends."""

import argparse
import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ferrule as fr
from checkpoint import Checkpoint, CheckpointError
from llama import QUANTIZED, Llama

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt")
    add("--model", default=DEFAULT_MODEL, help="a folder or an id on the Hub (%(default)s)")
    add("--device", help="metal, cuda, cuda:N or cpu (the first that works)")
    add("--weights", choices=["bf16", *QUANTIZED], help="convert to this format (as stored)")
    add("--max-tokens", type=int, default=256, metavar="N", help="stop after N (%(default)s)")
    add("--temperature", type=float, default=0.0, metavar="T", help="sample, if above 0 (greedy)")
    add("--seed", type=int, default=secrets.randbits(63), help="for sampling (random)")
    add("--raw", action="store_true", help="skip the model's chat template")
    add("--json", action="store_true", help="print one JSON object instead of streaming")
    args = parser.parse_args()
    if args.max_tokens < 1:
        parser.error(f"--max-tokens is {args.max_tokens}; it must be at least 1")
    if not 0 <= args.temperature < 1e30:
        parser.error(f"--temperature is {args.temperature}; it must be a finite number, 0 or more")
    if any(0xD800 <= ord(character) < 0xE000 for character in args.prompt):
        parser.error("the prompt is not valid UTF-8")
    return args


@contextmanager
def progress(dev: fr.Device) -> Iterator[None]:
    """Shows loading and compiling on stderr: live on a terminal, otherwise once at the end."""
    began, done = time.perf_counter(), threading.Event()

    def show(end: str) -> None:
        stats = dev.stats()
        line = (
            f"{dev.name}: {stats.bytes_in_use / 1e6:.0f} MB loaded, {stats.compiles} kernels "
            f"compiled, {stats.cache_hits} from the cache, {time.perf_counter() - began:.1f} s"
        )
        print(line, end=end, file=sys.stderr, flush=True)

    def tick() -> None:
        while sys.stderr.isatty() and not done.wait(0.1):
            show("\r")

    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        if sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr)
    show("\n")


def run(args: argparse.Namespace) -> None:
    checkpoint = Checkpoint(args.model)
    prompt = checkpoint.encode(args.prompt, chat=not args.raw)
    if not 0 < len(prompt) < checkpoint.max_positions:
        sys.exit(
            f"error: the prompt has {len(prompt)} tokens; "
            f"this model takes 1 to {checkpoint.max_positions - 1}"
        )
    count = min(args.max_tokens, checkpoint.max_positions - len(prompt))
    c = checkpoint.config
    depths = c.width, c.hidden, c.heads * c.head_dim
    if args.weights in QUANTIZED and any(depth % 32 for depth in depths):
        sys.exit(
            f"error: --weights {args.weights} needs widths that are multiples of 32, "
            f"and this model's are {depths}; use bf16"
        )

    dev = fr.Device(args.device)
    with progress(dev):
        options = args.weights, args.temperature, args.seed
        model = Llama(dev, checkpoint.config, checkpoint.read, len(prompt) + count, *options)
        tokens = model.generate(prompt, count)

    ids: list[int] = []
    times, text, shown = [time.perf_counter()], "", 0
    for token in tokens:
        times.append(time.perf_counter())
        ids.append(token)
        if not args.json:
            # A character may take several tokens, and decodes as U+FFFD until all have arrived.
            text = checkpoint.tokenizer.decode(ids).rstrip("\ufffd")
            print(text[shown:], end="", flush=True)
            shown = max(shown, len(text))
        if token in checkpoint.end_tokens:
            break

    text = checkpoint.tokenizer.decode(ids)
    prefill = len(prompt) / (times[1] - times[0])
    decode = (len(ids) - 1) / (times[-1] - times[1]) if len(ids) > 1 else 0.0
    if args.json:
        speeds = {"decode_tokens_per_s": decode, "prefill_tokens_per_s": prefill}
        print(json.dumps({"prompt_ids": prompt, "ids": ids, "text": text, **speeds}))
    else:
        print(text[shown:], flush=True)
        print(
            f"prefill: {len(prompt)} tokens, {prefill:.0f} tokens/s; "
            f"decode: {len(ids)} tokens, {decode:.0f} tokens/s",
            file=sys.stderr,
        )


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # the model may write what the terminal cannot show
    try:
        run(parse_arguments())
    except (CheckpointError, fr.Error) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # stdout was closed, so skip the flush at exit, which would fail too
        os._exit(141)


if __name__ == "__main__":
    main()
