import os
from pathlib import Path

import pytest

# These need the build that `make test-metal` makes.
collect_ignore_glob = [] if "METAL_SIM_BUILD" in os.environ else ["*"]


@pytest.fixture(scope="session")
def build():
    return Path(os.environ["METAL_SIM_BUILD"])


@pytest.fixture(params=["4", "classic"])
def path(request, monkeypatch):
    """Runs the test on each path. List it before `dev`."""
    monkeypatch.setenv("FERRULE_METAL", request.param)
    return request.param


@pytest.fixture
def known(sim, monkeypatch):
    """The verdicts so far, by subject. Only Metal 4 itself has had its trial."""
    from ferrule._runtime import verdicts

    monkeypatch.delenv("FERRULE_TILES", raising=False)
    passed = verdicts.Trial("Metal 4", "4")
    monkeypatch.setattr(verdicts, "known", {passed: ""})
    return lambda: {
        t.subject.split("'")[1]: why for t, why in verdicts.known.items() if t != passed
    }
