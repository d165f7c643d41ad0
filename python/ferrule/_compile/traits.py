"""What differs between backends, as one record each. No other module tests a backend's name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ferrule._compile.toolchain import Toolchain


@dataclass(frozen=True, kw_only=True)
class Traits:
    # Makes the backend's compiler, from the device's target and its driver's version.
    make_toolchain: Callable[[str, int], Toolchain]
    # Kernels can address the host's own memory, so a NumPy array is shared without a copy.
    shares_host_memory: bool
    # The backend can drive its GPU in several ways, and _runtime/metal_paths.py chooses one.
    has_paths: bool = False
    # A watchdog ends long work, so the backend needs to know how long a dispatch's loops are.
    bounds_work: bool = False
    # The backend's code has never run on its hardware, so the selftest also probes the device.
    needs_probes: bool = False
    # The lowerings of tiles rely on what the vendor does not document, so each has a trial first.
    needs_tile_trial: bool = False
    # Kernels can be compiled to report races and unwritten reads, for `Device(debug=True)`.
    can_debug: bool = False

    # The rest tunes the ops' portable kernels. The defaults suit a GPU.

    # A lane can load several consecutive elements at once. The CPU's lanes are the elements of one
    # vector register, so there a load is fast only if consecutive lanes read consecutive elements.
    has_wide_lane_loads: bool = True
    # One core runs a workgroup's SIMD groups in turn, as on the CPU. A workgroup larger than one
    # SIMD group then adds barriers and no parallelism. A GPU runs the SIMD groups side by side.
    serial_workgroups: bool = False
    # The rows of weights that a SIMD group of an ungated matvec reads side by side. With two, a GPU
    # has more loads in flight for each load of x. The CPU reads one row as one sequential stream.
    matvec_rows_per_simd_group: int = 2
    # A product with up to this many rows of x goes to a matvec.
    max_matvec_rows: int = 1
    # The logits that one workgroup of argmax or sample scans. A GPU needs many small workgroups to
    # be busy, and the CPU's few cores are better served by large ones.
    logits_per_workgroup: int = 1024


# Each toolchain is imported when a device first needs it, which keeps `import ferrule` quick.


def _metal_toolchain(target: str, driver_version: int) -> Toolchain:
    from ferrule._compile.toolchain.metal import MetalToolchain

    return MetalToolchain(target)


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
        has_paths=True,
        bounds_work=True,
        needs_probes=True,
        needs_tile_trial=True,
    ),
    "cuda": Traits(
        make_toolchain=_cuda_toolchain,
        shares_host_memory=False,
    ),
    "cpu": Traits(
        make_toolchain=_cpu_toolchain,
        shares_host_memory=True,
        can_debug=True,
        has_wide_lane_loads=False,
        serial_workgroups=True,
        matvec_rows_per_simd_group=1,
        max_matvec_rows=4,
        logits_per_workgroup=8192,
    ),
}
