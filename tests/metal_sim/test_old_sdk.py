"""The package builds with an SDK that has no Metal 4, and then runs classic Metal."""

import subprocess
import sys
from pathlib import Path

from common import passes

ROOT = Path(__file__).parents[2]


def test_a_build_without_metal_4s_headers(tmp_path):
    options = ["-DFERRULE_METAL_SIM=ON", "-DMETAL_SIM_WITHOUT_METAL4=ON", "-DFERRULE_WERROR=ON"]
    options += ["-DCMAKE_CXX_COMPILER=clang++-19", "-DCMAKE_CXX_FLAGS_RELEASE=-O0"]
    options += ["-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path, "--target", "_core"], check=True)
    source = """
        from ferrule import _selftest
        assert fr._core.__file__.startswith(os.environ["METAL_SIM_BUILD"])
        _selftest.figures.CHECKS.clear()
        assert _selftest.run(None, 1) and _selftest.run("cpu", 0)
        os.environ["FERRULE_METAL"] = "4"
        with pytest.raises(fr.UnavailableError, match="SDK older than macOS 26"):
            fr.Device()
    """
    report = passes("metal", source, METAL_SIM_BUILD=str(tmp_path), timeout=300)
    assert report.splitlines()[0].endswith("classic Metal")
