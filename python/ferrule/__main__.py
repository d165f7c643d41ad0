"""`python -m ferrule`: lists the devices, runs the selftest, or shows the compile cache."""

import argparse
import dataclasses
import sys

import ferrule as fr
from ferrule._compile import cache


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


def _seconds(text: str) -> float:
    if not 0 <= float(text) <= 600:
        raise argparse.ArgumentTypeError(f"{text} is outside 0 to 600")
    return float(text)


def main() -> int:
    summary = fr.__doc__.splitlines()[0] if fr.__doc__ else None  # `python -OO` drops docstrings
    parser = argparse.ArgumentParser(prog="python -m ferrule", description=summary)
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="list the devices and their limits").set_defaults(run=_info)

    selftest = commands.add_parser("selftest", help="try every feature against NumPy")
    selftest.add_argument("--device", help="metal, cuda, cuda:1 or cpu; by default as fr.Device()")
    selftest.add_argument(
        "--probe-seconds",
        type=_seconds,
        default=8,
        metavar="S",
        help="how long a Metal probe may hold the GPU, which can freeze the display; 0 runs none",
    )
    selftest.set_defaults(run=_selftest)

    show_cache = commands.add_parser("cache", help="show the compile cache")
    show_cache.add_argument("--clear", action="store_true", help="empty it")
    show_cache.set_defaults(run=_show_cache)

    options = parser.parse_args()
    try:
        return int(options.run(options))
    except fr.Error as error:
        print(f"ferrule: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
