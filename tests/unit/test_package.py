"""What a user's tools see: the stubs, the types, and the cost of importing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import stubs
from common import passes

PACKAGE = Path(__file__).parents[2] / "python/ferrule"
PROGRAM = """
from typing import Literal
import numpy as np
import ferrule as fr

@fr.func
def squared(v: fr.f32) -> fr.f32:
    return v * v

@fr.kernel(workgroup_size=32)
def norms(x: fr.In[fr.f16, Literal[2]], out: fr.Out[fr.f32], eps: fr.f32, skip: fr.i32) -> None:
    total = 0.0
    for column in range(skip + fr.lane_id(), x.shape[1], 32):
        total += squared(fr.f32(x[fr.group_id(), column]))
    out[fr.group_id()] = fr.sqrt(fr.simd_sum(total) + eps)

with fr.Device() as dev:
    x, out = dev.tensor(np.ones((2, 64)), fr.f16), dev.empty(2, "float32")
    cb = dev.command_buffer()
    for memory in [out, out.buffer]:
        cb.fill(memory, 0)
    cb.dispatch_groups(norms, [x, out, 0.0, fr.Param("skip") + 1], groups=2)
    fr.ops.softmax(cb, x, dev.empty(x.shape))
    cb.capture().replay(skip=14).wait(timeout=60)
    assert out.numpy().tolist() == [7, 7]
"""


def test_the_stubs_are_current(tmp_path):
    pytest.importorskip("nanobind")
    stubs.write(tmp_path / "_core.pyi")
    assert (tmp_path / "_core.pyi").read_text() == (PACKAGE / "_core.pyi").read_text(), "make stubs"


def test_a_users_program_passes_mypy_and_a_wrong_one_does_not(tmp_path):
    (tmp_path / "right.py").write_text(PROGRAM)
    (tmp_path / "wrong.py").write_text(PROGRAM.replace("fr.Out", "fr.In"))
    subprocess.run([sys.executable, tmp_path / "right.py"], check=True)
    command = [sys.executable, "-m", "mypy", "--strict", "--no-warn-return-any"]
    command += ["right.py", "wrong.py"]
    environment = os.environ | {"MYPYPATH": str(PACKAGE.parent)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    errors = [line for line in result.stdout.splitlines() if ": error:" in line]
    assert [error.split(":")[0] for error in errors] == ["wrong.py"], result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_importing_loads_nothing_slow():
    passes(
        "cpu",
        """
        assert not [name for name in sys.modules if name.startswith("ferrule._compile.emit")]
        assert not {"ml_dtypes", "ferrule.ops"} & set(sys.modules)
        mapped = open("/proc/self/maps").read()
        assert "libcuda" not in mapped and "nvrtc" not in mapped
        """,
    )
