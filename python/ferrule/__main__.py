"""The `ferrule` command, which is also `python -m ferrule`: its arguments, and how it exits."""

import argparse
import dataclasses
import io
import os
import sys
from collections.abc import Callable, Sequence
from math import inf

import ferrule as fr
from ferrule._compile import cache

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _info(_: argparse.Namespace) -> int:
    print(f"ferrule {fr.__version__}")
    for found in fr.devices():
        if not found.available:
            print(f"\n{found.backend}: unavailable\n  {found.reason}")
            continue
        with fr.Device(found.backend) as dev:
            print(f"\n{found.backend}: {dev.name}")
            for name, value in dataclasses.asdict(dev.limits).items():
                print(f"  {name:24} {value}")
    return 0


def _selftest(options: argparse.Namespace) -> int:
    from ferrule import _selftest

    return 0 if _selftest.run(options.device, options.probe_seconds) else 1


def _show_cache(options: argparse.Namespace) -> int:
    print(_cache_report(clear=options.clear))
    return 0


def _cache_report(*, clear: bool = False) -> str:
    """Returns the cache's location and size as text. With `clear`, it empties the cache first."""
    if (directory := cache.directory()) is None:
        return "there is no home folder, so no kernels are cached; set FERRULE_CACHE_DIR"
    before = cache.usage()
    if not clear:
        return f"{directory}: {before}, of at most {cache.MAX_BYTES >> 30} GiB"
    cache.trim(0)
    left = cache.usage()
    removed = cache.Usage(before.entries - left.entries, before.nbytes - left.nbytes)
    return f"{directory}: removed {removed}" + (f"; {left} remain" if left.entries else "")


def _generate(options: argparse.Namespace) -> int:
    from ferrule.llm import _command

    return _command.generate(options) if options.prompts is None else _command.answer_file(options)


def _chat(options: argparse.Namespace) -> int:
    from ferrule.llm import _command

    return _command.chat(options)


def _within(low: float, high: float, kind: type[int | float] = float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is outside {low} to {high}")
        return kind(text)

    parse.__name__ = kind.__name__  # for argparse's "invalid int value"
    return parse


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8") from None
    return text


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--model", default=_DEFAULT_MODEL, help="a folder or an id on the Hub (%(default)s)")
    add("--device", help="metal, cuda, cuda:N or cpu (the first that works)")
    add("--weights", choices=["bf16", "int8", "int4", "fp8"], help="convert to this (as stored)")
    add("--precision", choices=["fast", "exact"], default="fast", help="exact is all f32 (fast)")

    add = parser.add_argument_group("the answer").add_argument
    add("--max-tokens", type=_within(1, inf, int), default=256, metavar="N", help="at most (256)")
    add("--temperature", type=_within(0, 1e30), metavar="T", help="sample, if above 0 (greedy)")
    # As an abbreviation this would be ambiguous, and examples/generate.py must go on taking it.
    add("--t", type=_within(0, 1e30), dest="temperature", help=argparse.SUPPRESS)
    add("--top-k", type=_within(0, inf, int), metavar="K", help="sample from the K likeliest")
    add("--top-p", type=_within(0, 1), metavar="P", help="sample from the likeliest share P")
    add("--seed", type=int, metavar="S", help="for sampling (random)")


def _parser() -> argparse.ArgumentParser:
    summary = fr.__doc__.splitlines()[0] if fr.__doc__ else None  # `python -OO` drops docstrings
    parser = argparse.ArgumentParser(prog="ferrule", description=summary)
    commands = parser.add_subparsers(required=True, metavar="command")

    generate = commands.add_parser("generate", help="answer a prompt, or a file of prompts")
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", type=_text, help="the text to answer")
    source.add_argument(
        "--prompts",
        metavar="FILE",
        help='JSON Lines of {"prompt": ...} or {"messages": ...}, or - for standard input; '
        "prints one JSON object for each, in order",
    )
    generate.add_argument("--raw", action="store_true", help="skip the model's chat template")
    generate.add_argument("--json", action="store_true", help="print one JSON object at the end")
    _add_model_options(generate)
    generate.set_defaults(run=_generate)

    chat = commands.add_parser("chat", help="hold a conversation, with a line for each turn")
    chat.add_argument("--system", type=_text, metavar="TEXT", help="a system message")
    _add_model_options(chat)
    chat.set_defaults(run=_chat, raw=False)

    commands.add_parser("info", help="list the devices and their limits").set_defaults(run=_info)

    selftest = commands.add_parser("selftest", help="try every feature against NumPy")
    selftest.add_argument("--device", help="metal, cuda, cuda:1 or cpu; by default as fr.Device()")
    selftest.add_argument(
        "--probe-seconds",
        type=_within(0, 600),
        default=8,
        metavar="S",
        help="how long a Metal probe may hold the GPU, which can freeze the display; 0 runs none",
    )
    selftest.set_defaults(run=_selftest)

    show_cache = commands.add_parser("cache", help="show the compile cache")
    show_cache.add_argument("--clear", action="store_true", help="empty it")
    show_cache.set_defaults(run=_show_cache)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, by default the process's, and returns its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal cannot show
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit would fail too
        return 141
    except (fr.Error, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
