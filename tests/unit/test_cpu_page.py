"""docs/cpu.md shows the C that the emitter prints, and names its limits and its files."""

import re
from pathlib import Path

import pytest

import ferrule as fr
from ferrule._compile.compiler import Compiler
from ferrule._compile.emit.cpu import pieces
from programs import python_source

PAGE = (Path(__file__).parents[2] / "docs/cpu.md").read_text()
PYTHON, C = (re.findall(rf"(?ms)^```{name}\n(.*?)^```", PAGE) for name in ("python", "c"))


def lines_of(c):
    """Without indentation and comments."""
    return "".join(f"{line.partition('//')[0].strip()}\n" for line in c.splitlines())


def test_the_excerpts(tmp_path):
    page = python_source.load(tmp_path / "page.py", "\n".join(PYTHON))
    page.dev.close()
    kernels = [value for value in vars(page).values() if isinstance(value, fr.Kernel)]
    assert kernels
    for kernel, excerpt in zip(kernels, C, strict=True):
        source = Compiler("cpu", "avx2").source(kernel.program)
        rest = lines_of(source.partition("FR_ENTRY {")[2])
        for passage in lines_of(excerpt).split("...\n"):
            _, found, after = rest.partition(f"\n{passage}")
            if not found:
                pytest.fail(f"{kernel.__name__} does not have, in this order:\n{passage}")
            rest = f"\n{after}"


@pytest.mark.parametrize("limit", ["MAX_WHOLE", "MAX_PIECE", "MAX_DOUBLED"])
def test_the_limits(limit):
    assert re.search(rf" {getattr(pieces, limit):,}[a-z\s]+\(`{limit}`\)", PAGE)


def test_the_files():
    files = {path.name for path in Path(pieces.__file__).parent.rglob("[!_]*.py")}
    assert set(re.findall(r"`(?:tiles/)?(\w+\.py)`", PAGE)) == files
