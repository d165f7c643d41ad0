"""ferrule's own files: the hand-written sources in kernels/, and the code that makes binaries."""

from functools import cache
from pathlib import Path

from blake3 import blake3

from ferrule.errors import UnavailableError

PACKAGE = Path(__file__).parents[1]
# The wheel carries kernels/ in the package. An editable install runs from the checkout's own.
KERNELS = (
    PACKAGE / "kernels" if (PACKAGE / "kernels").is_dir() else PACKAGE.parent.parent / "kernels"
)
# The Python files that decide which binary a Program becomes. Their text is in every cache key.
GENERATOR = (
    *("ir/**/*.py", "_compile/*.py", "_compile/emit/**/*.py", "_compile/toolchain/**/*.py"),
    *("_dtypes.py", "_lang/native_kernel.py"),
)


@cache
def kernel_source(name: str) -> str:
    """The text of a file in kernels/."""
    try:
        return (KERNELS / name).read_text("utf-8")
    except FileNotFoundError:
        raise _missing(f"kernels/{name}") from None


@cache
def generator_digest(backend: str) -> bytes | None:
    """A hash of `GENERATOR` and the backend's preludes: any edit to them invalidates the cache.

    The result is None in a frozen app, which has bytecode and no sources to hash.
    """
    if not (PACKAGE / "__init__.py").exists():
        return None
    hasher = blake3()
    for root, pattern in (*((PACKAGE, part) for part in GENERATOR), (KERNELS, f"{backend}/*.h")):
        # Skips hidden files: an editor's lock file (.#name.py) is a dangling link.
        paths = sorted(path for path in root.glob(pattern) if not path.name.startswith("."))
        if not paths:
            raise _missing(pattern if root is PACKAGE else f"kernels/{pattern}")
        for path in paths:
            hasher.update(blake3(path.read_bytes()).digest())
    return hasher.digest()


def _missing(name: str) -> UnavailableError:
    return UnavailableError(
        f"ferrule compiles kernels from its own source files, and {PACKAGE / name} is missing; "
        "reinstall ferrule, or in a frozen app ship the package's kernels folder as data"
    )
