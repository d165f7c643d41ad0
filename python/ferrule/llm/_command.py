"""`ferrule generate` and `ferrule chat`. ferrule/__main__.py parses their arguments.

Answers go to standard output, and all else to standard error. Each command returns its exit status.
"""

import importlib
import io
import json
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

import ferrule as fr
from ferrule import llm
from ferrule.llm._command_progress import loading, note, progress
from ferrule.llm._command_prompts import PromptsFile, open_prompts

# Requests of a file that are submitted and not yet printed. Several batches' worth keeps the batch
# full while the oldest request, which must be printed first, is still running.
_WINDOW = 512


def generate(options: Namespace) -> int:
    with ExitStack() as stack:
        dev = stack.enter_context(fr.Device(options.device))
        with progress(loading(dev)):
            model = stack.enter_context(_load(dev, options))
        stream = _submit(model, options.prompt, options)
        if options.json:
            _print_json(stream.result())
        else:
            _print_text(stream, [])
            done = stream.result()
            prefill = f"{len(done.prompt_ids)} tokens, {done.prefill_tokens_per_s:.0f} tokens/s"
            decode = f"{len(done.ids)} tokens, {done.decode_tokens_per_s:.0f} tokens/s"
            note(f"prefill: {prefill}; decode: {decode}")
    return 0


def answer_file(options: Namespace) -> int:
    with ExitStack() as stack:
        prompts = stack.enter_context(open_prompts(options.prompts))
        total = sum(1 for _ in prompts)  # finds a malformed line before the model is fetched
        dev = stack.enter_context(fr.Device(options.device))
        with progress(loading(dev)):
            model = stack.enter_context(_load(dev, options))
            for number, prompt in prompts:
                with prompts.naming_line(number):
                    model.encode(prompt, raw=options.raw)
        return _print_answers(model, prompts, total, options)


def _print_answers(model: llm.Model, prompts: PromptsFile, total: int, options: Namespace) -> int:
    began, answered, tokens, status = time.perf_counter(), 0, 0, 0

    def describe() -> str:
        rate = tokens / (time.perf_counter() - began)
        return f"{answered} of {total} prompts answered: {tokens} tokens, {rate:.0f} tokens/s"

    requests = ((number, _submit(model, prompt, options)) for number, prompt in prompts)
    with progress(describe, live=not sys.stdout.isatty()):
        window = deque(islice(requests, _WINDOW))
        while window:
            number, stream = window.popleft()
            try:
                done = stream.result()
            except fr.Error as error:  # the request keeps its line, so that later ones keep theirs
                print(json.dumps({"error": str(error)}), flush=True)
                note(f"error: {prompts.place(number)}: {error}")
                status = 1
            else:
                _print_json(done)
                answered, tokens = answered + 1, tokens + len(done.ids)
            window.extend(islice(requests, 1))
    return status


def chat(options: Namespace) -> int:
    messages = [] if options.system is None else [{"role": "system", "content": options.system}]
    interactive, status = sys.stdin.isatty(), 0
    with ExitStack() as stack:
        dev = stack.enter_context(fr.Device(options.device))
        with progress(loading(dev)):
            model = stack.enter_context(_load(dev, options))
            model.encode([{"role": "user", "content": "Hello"}])  # a base model has no template
        if interactive:
            note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
        for line in _turns():
            asked = [*messages, {"role": "user", "content": line}]
            pieces: list[str] = []
            try:
                with _submit(model, asked, options) as stream:
                    _print_text(stream, pieces)
                    if (done := stream.result()).finish_reason == "length":
                        full = len(done.ids) < options.max_tokens
                        note(f"(cut off by {'the end of the context' if full else '--max-tokens'})")
            except ValueError as error:
                note(f"error: {error} (this turn is left out)")
                status = 1
                continue
            except KeyboardInterrupt:
                if not interactive:
                    raise
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
    return status


def _turns() -> Iterator[str]:
    """The lines of standard input that are not blank. On a terminal they can be edited."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # then only the turn is refused
    if on_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")
    with suppress(EOFError):
        while True:
            line = input("> " if on_terminal else "").removeprefix("\ufeff").removesuffix("\r")
            if line.strip():
                yield line
    if on_terminal:
        print()


def _load(dev: fr.Device, options: Namespace) -> llm.Model:
    return llm.load(options.model, device=dev, weights=options.weights, precision=options.precision)


def _submit(model: llm.Model, prompt: Any, options: Namespace) -> llm.Stream:
    """Starts an answer, which ends at the model's last position if --max-tokens goes beyond it."""
    ids = model.encode(prompt, raw=options.raw)
    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "seed")}
    sampling = sampling if options.temperature else {}
    return model.stream(
        ids, max_tokens=min(options.max_tokens, model.context - len(ids)), **sampling
    )


def _print_text(pieces: Iterable[str], shown: list[str]) -> None:
    """Prints `pieces` as they come and adds them to `shown`. The line is ended whatever happens."""
    try:
        for piece in pieces:
            shown.append(piece)
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def _print_json(done: llm.Completion) -> None:
    names = "prompt_ids", "ids", "text", "decode_tokens_per_s", "prefill_tokens_per_s"
    print(json.dumps({name: getattr(done, name) for name in names}), flush=True)
