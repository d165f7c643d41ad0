import os
from pathlib import Path

import pytest

# These need the build that `make test-metal` makes.
collect_ignore_glob = [] if "METAL_SIM_BUILD" in os.environ else ["*"]


@pytest.fixture(scope="session")
def build():
    return Path(os.environ["METAL_SIM_BUILD"])
