"""Writes the native module's type stubs to the given file. `make stubs` runs this."""

import subprocess
import sys
from pathlib import Path


def write(path):
    stubgen = [sys.executable, "-m", "nanobind.stubgen", "-q", "-P", "-m", "ferrule._core"]
    subprocess.run([*stubgen, "-o", path], check=True)
    # help() shows the two public classes. A type checker needs their base class, which is what it
    # infers for a list that holds both.
    path.write_text(path.read_text().replace("ferrule.Tensor | ferrule.Buffer", "View"))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
