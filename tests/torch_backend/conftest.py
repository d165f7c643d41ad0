import sys

import pytest


@pytest.fixture
def target(backend):
    """Where to compile, with nothing compiled yet and no gradients."""
    import torch

    from torch_cases import Target

    torch.compiler.reset()
    with torch.no_grad():
        yield Target(backend)


@pytest.fixture(scope="module", autouse=True)
def _forgets_metal():
    """The stand-in lets no Metal object outlive the tests."""
    yield
    if devices := sys.modules.get("ferrule.torch._devices"):
        sys.modules["torch"].compiler.reset()
        devices._opened.pop("metal", None)
