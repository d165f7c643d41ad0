"""Opens a device with each of its lowerings of tiles."""

import functools
import os
from unittest import mock

import ferrule as fr
from ferrule._compile.compiler import SCALAR


@functools.cache
def tile_methods(backend):
    """The best is first, and the scalar one last. FERRULE_TILES limits the tests to one."""
    if asked := os.environ.get("FERRULE_TILES"):
        return (asked,)
    with fr.Device(backend) as dev:
        methods = *dev._compiled.compiler._toolchain.tile_methods(), SCALAR
        return methods[methods.index(dev._tile_method) :]  # a Mac may refuse the best in its trial


def device_with(backend, method):
    with mock.patch.dict(os.environ, FERRULE_TILES=method):
        return fr.Device(backend)
