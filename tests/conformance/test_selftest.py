"""`python -m ferrule`."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import ferrule as fr
from ferrule import _selftest
from ferrule._selftest.check import Mismatch, expect

pytestmark = pytest.mark.slow


def ferrule(*arguments):
    command = [sys.executable, "-m", "ferrule", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_selftest_passes(backend):
    result = ferrule("selftest", "--device", backend, "--probe-seconds", "0")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"on {backend.split(':')[0]}: " in result.stdout and "GB/s" in result.stdout
    assert result.stdout.rstrip().endswith("checks passed")


def test_a_failed_check_is_reported_and_the_rest_still_run(backend, monkeypatch, capsys):
    def wrong(dev):
        expect(dev.zeros(3), [0, 5, 0])

    monkeypatch.setattr(_selftest, "CHECKS", [wrong, _selftest.runtime.tensors])
    monkeypatch.setattr(_selftest.figures, "CHECKS", [])
    assert not _selftest.run(backend, 0)
    report = capsys.readouterr().out
    assert "the one at (1,) is 0.0, not 5" in report and "1 of 2 checks FAILED" in report


@pytest.mark.parametrize(
    "got", [[1, np.nan, np.inf], [1.01, 2, np.inf], [1, 2, -np.inf], [1, 2, 9]]
)
def test_a_tolerance_hides_nothing(got):
    expect([1.0001, 2, np.inf], [1, 2, np.inf], 1e-3)
    with pytest.raises(Mismatch):
        expect(got, [1, 2, np.inf], 1e-3)


def test_the_version_in_a_report_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert fr.__version__ == project["version"]


def test_info_lists_limits_and_reasons(dev):
    report = ferrule("info").stdout
    assert f"{dev.backend}: {dev.name}" in report and str(dev.limits.max_buffer_bytes) in report
    assert all(found.reason in report for found in fr.devices() if not found.available)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["selftest", "--device", "abacus"], "there is no backend 'abacus'"),
        (["selftest", "--probe-seconds", "nan"], "outside 0 to 600"),
        ([], "usage"),
    ],
)
def test_bad_arguments_get_a_message_and_no_traceback(arguments, complaint):
    result = ferrule(*arguments)
    assert result.returncode and complaint in result.stderr and "Traceback" not in result.stderr
