"""benchmarks/against_mlx.py, at tiny sizes, against MLX's CPU build."""

import math
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not find_spec("mlx"), reason="MLX is not installed")

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TINY = """--rounds 1 --repeats 1 --cycled-mib 1 --pairs 4 --width 256 --rows 16 --few-rows 4
--kv-heads 1 --head-dims 64 --keys 1024 --shapes tiny --weights int4 --prefills 8 --contexts 8
--tokens 4"""


def run(*options, prelude=""):
    """The exit status, the report, and the cells of its table by the name of the row."""
    code = f"import mlx.core as mx\n{prelude}\nimport against_mlx\nagainst_mlx.main()"
    command = [sys.executable, "-c", code, *TINY.split(), *options]
    done = subprocess.run(command, cwd=BENCHMARKS, stdout=subprocess.PIPE, encoding="utf-8")
    print(done.stdout)
    table = [line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    return done.returncode, done.stdout, {name: cells for name, *cells in table[1:]}


def test_every_row_agrees_with_mlx_and_the_report_disowns_the_stand_in(dev):
    status, report, rows = run()
    assert status == 0
    assert "These figures mean nothing" in report
    assert f"- Device: {dev.name}\n- Cores: {dev.limits.compute_units}\n" in report
    kinds = ["Dispatch"] * 2 + ["GEMV"] * 3 + ["GEMM"] * 6 + ["Attention"] * 2 + ["Llama"] * 2
    assert [name.split()[0].rstrip(",") for name in rows] == kinds
    for unit, *figures, _ in rows.values():
        ours, theirs, ratio = map(float, figures)
        speedup = ours / theirs if unit == "tokens/s" else theirs / ours
        assert math.isclose(ratio, speedup, rel_tol=0.02, abs_tol=0.001)


def test_a_peer_that_does_other_work_fails_its_row_and_the_rest_go_on():
    prelude = """
mx.quantized_matmul = lambda *args, right=mx.quantized_matmul, **options: -right(*args, **options)
mx.fast.scaled_dot_product_attention = (
    lambda q, *args, right=mx.fast.scaled_dot_product_attention, **options:
    right(q, *args, **options) * (2 if q.shape[1] == 1 else 1)  # only with heads as rows
)
"""
    only = "GEMV int4|GEMM f32|Attention, decode|Llama.*prefill"
    status, report, rows = run("--device", "cpu", "--only", only, prelude=prelude)
    assert status == 1
    assert [cells[-1] for cells in rows.values()] == [
        "**FAILED**",
        "matmul",
        "SDPA; another **FAILED**",
        "**FAILED**",
    ]
    assert "differs from ferrule's" in report and "falls short of ferrule's" in report
    assert "mean nothing" not in report
