"""A pytest plugin for runs on the stand-in. Its `sim` fixture has the settings and counters.

It enforces two rules: no Objective-C object may outlive the run, and no Metal call may set state to
the value that it already has.
"""

import ctypes
import gc
import time

import pytest

import ferrule as fr
from ferrule import _core
from ferrule._runtime import verdicts

_library = ctypes.CDLL(_core.__file__)
_library.metal_sim_get.restype = ctypes.c_long


class StandIn:
    """The settings and counters of include/metal_sim.h. Counters start from 0 at `restart`."""

    def __init__(self):
        self._before, self._zeros = {}, {}

    def __getitem__(self, name):
        return _get(name) - self._zeros.get(name, 0)

    def set(self, **settings):
        for name, value in settings.items():
            self._before.setdefault(name, _get(name))
            _library.metal_sim_set(name.encode(), ctypes.c_long(value))

    def restart(self, *counters):
        self._zeros |= {name: _get(name) for name in counters}

    def restore(self):
        self.set(**self._before)

    def settle(self, live_objects):
        """Waits for the count of live objects to fall to `live_objects`, and returns the count.

        The wait is needed because a device's own thread may drop the last reference to the device.
        """
        deadline = time.monotonic() + 5
        while self["live_objects"] > live_objects and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.01)
        return self["live_objects"]


def _get(name):
    return _library.metal_sim_get(name.encode())


@pytest.fixture
def sim(monkeypatch, tmp_path):
    # No other test may inherit a verdict on the hardware that this test makes up.
    monkeypatch.setattr(verdicts, "known", dict(verdicts.known))
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    stand_in = StandIn()
    yield stand_in
    stand_in.restore()


def pytest_addoption(parser):
    parser.addoption("--metal-path", default="", help="fail unless dev.name ends with this")


@pytest.fixture(scope="session", autouse=True)
def _expected_path(request):
    if wanted := request.config.getoption("--metal-path"):
        request.getfixturevalue("_own_cache")
        with fr.Device() as dev:
            assert dev.name.endswith(wanted)


@pytest.fixture(autouse=True)
def _no_repeated_call():
    before = _get("repeated_calls")
    yield
    assert _get("repeated_calls") == before, "Metal was told what it already knew"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Checks for leaked objects after the last test, once pytest has released its fixtures."""
    result = yield
    if nextitem is None and (live := StandIn().settle(0)):
        failure = f"{live} Objective-C objects are alive after the last test"
        report = pytest.TestReport(item.nodeid, item.location, {}, "failed", failure, "teardown")
        item.ihook.pytest_runtest_logreport(report=report)
    return result
