"""What differs between backends, as one record each. No other module tests a backend's name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ferrule._compile.toolchain import Toolchain


@dataclass(frozen=True, kw_only=True)
class Traits:
    # From the device's target and its driver's version.
    make_toolchain: Callable[[str, int], Toolchain]
    # Kernels can address the host's own memory, so a NumPy array is shared without a copy.
    shares_host_memory: bool
    # The backend's code has never run on its hardware, so the selftest also probes the device.
    needs_probes: bool = False


# Each toolchain is imported when a device first needs it, which keeps `import ferrule` quick.


def _metal_toolchain(target: str, driver_version: int) -> Toolchain:
    from ferrule._compile.toolchain.metal import MetalToolchain

    return MetalToolchain()


def _cuda_toolchain(target: str, driver_version: int) -> Toolchain:
    from ferrule._compile.toolchain.cuda import CudaToolchain

    return CudaToolchain(target, driver_version)


def _cpu_toolchain(target: str, driver_version: int) -> Toolchain:
    from ferrule._compile.toolchain.cpu import CpuToolchain

    return CpuToolchain(target)


# In the order in which `fr.Device()` tries them.
TRAITS = {
    "metal": Traits(
        make_toolchain=_metal_toolchain,
        shares_host_memory=True,
        needs_probes=True,
    ),
    "cuda": Traits(
        make_toolchain=_cuda_toolchain,
        shares_host_memory=False,
    ),
    "cpu": Traits(
        make_toolchain=_cpu_toolchain,
        shares_host_memory=True,
    ),
}
