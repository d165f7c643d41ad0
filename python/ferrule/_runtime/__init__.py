"""Devices, their tensors and pipelines, DLPack and profiles: the Python half of the runtime."""
