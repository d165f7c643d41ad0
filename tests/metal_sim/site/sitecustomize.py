"""Makes `ferrule._core` the build that links the stand-in, in this process and in its children."""

import importlib.util
import os
import sys
from pathlib import Path


class _StandInCore:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "ferrule._core":
            return None
        (module,) = Path(os.environ["METAL_SIM_BUILD"]).glob("_core.*so")
        return importlib.util.spec_from_file_location(name, module)


sys.meta_path.insert(0, _StandInCore)
