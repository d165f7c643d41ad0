"""A device that lets the ops choose their kernels for a GPU that this machine does not have."""

import dataclasses

import ferrule as fr


class Impostor(fr.Device):
    """Host memory under another backend's name and target. Its tensors work; its kernels cannot."""

    def __init__(self, backend, target, compute_units=132):
        super().__init__("cpu")
        self._backend, self._target = backend, target
        self._limits = dataclasses.replace(self._limits, compute_units=compute_units)
