"""The commands' progress, on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ferrule as fr

_ERASE = "\r\x1b[K"


def note(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextmanager
def progress(describe: Callable[[], str], *, live: bool = True) -> Iterator[None]:
    """Shows `describe()` when the block ends, and on a terminal while it runs too."""
    ended = threading.Event()

    def tick() -> None:
        while not ended.wait(0.1):
            if line := describe():
                # A line that wrapped could not be erased, so wrapping is off while it is written.
                print(f"{_ERASE}\x1b[?7l{line}\x1b[?7h", end="", file=sys.stderr, flush=True)
        print(_ERASE, end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    if live and sys.stderr.isatty():
        ticker.start()
    try:
        yield
    finally:
        ended.set()
        if ticker.is_alive():
            ticker.join()
    note(describe())


def loading(dev: fr.Device) -> Callable[[], str]:
    """Describes a model's loading and compiling. It is silent at first, while the Hub has a bar."""
    began = time.perf_counter()

    def describe() -> str:
        stats = dev.stats()
        if not stats.bytes_in_use:
            return ""
        return (
            f"{dev.name}: {stats.bytes_in_use / 1e6:.0f} MB loaded, {stats.compiles} kernels "
            f"compiled, {stats.cache_hits} from the cache, {time.perf_counter() - began:.1f} s"
        )

    return describe
