import os

import pytest

import ferrule as fr


def _backends():
    """FERRULE_DEVICE alone, which must then work; or else each backend, skipped with its reason."""
    if asked := os.environ.get("FERRULE_DEVICE"):
        return [asked]
    return [
        pytest.param(d.backend, marks=pytest.mark.skipif(not d.available, reason=str(d.reason)))
        for d in fr.devices()
        if d.available or d.backend != "metal"  # off a Mac, `make test-metal` runs the stand-in
    ]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ.setdefault("FERRULE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", params=_backends())
def backend(request):
    return request.param


@pytest.fixture
def dev(backend):
    """A fresh device. An error that the test left unseen fails it."""
    with fr.Device(backend) as device:
        yield device
        if not device._closed:
            device.synchronize(timeout=120)
