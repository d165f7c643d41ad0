"""What a device reports about itself: its limits, its counters and whether it is there."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Limits:
    """What a device can take, from `Device.limits`. A call that exceeds a limit is refused.

    Attributes:
        max_buffer_bytes: The size of the largest buffer or tensor.
        max_threads_per_group: The most threads in one workgroup. A kernel's own limit,
            `Pipeline.max_threads`, may be lower.
        max_group_size: The largest extent of a workgroup along x, y and z.
        max_groups: The most workgroups in a grid along x, y and z.
        max_threadgroup_memory: The bytes of shared memory that one workgroup may use.
        compute_units: The number of worker threads on the CPU, and of multiprocessors on CUDA.
            A virtual Mac does not report its GPU's cores, so there it is 7.
        max_slots: The most arguments that one dispatch can bind.
        max_constant_bytes: The most bytes for one `Binder.bind_bytes` or `materialize_bytes`.
        max_inline_bytes: The most bytes in a `bytes` argument of a dispatch.
        max_commands: The most commands in a command buffer, tape or indirect command buffer.
    """

    __module__ = "ferrule"

    max_buffer_bytes: int
    max_threads_per_group: int
    max_group_size: tuple[int, int, int]
    max_groups: tuple[int, int, int]
    max_threadgroup_memory: int
    compute_units: int
    max_slots: int
    max_constant_bytes: int
    max_inline_bytes: int
    max_commands: int


@dataclass(frozen=True)
class Stats:
    """A snapshot of a device's counters, from `Device.stats`. Counts start when the device opens.

    Attributes:
        dispatches: The kernel dispatches submitted. Copies and fills are not counted.
        barriers: The barriers in the submitted work.
        submissions: The commits and replays.
        compiles: The kernels for which the backend's compiler was run.
        cache_hits: The kernels whose binary was found in a cache instead.
        bytes_in_use: The memory that tensors, buffers and unfinished work hold now.
        bytes_pooled: The freed memory that is kept for reuse now. `==` ignores this field, because
            the pool shrinks by itself while the device is idle.
    """

    __module__ = "ferrule"

    dispatches: int
    barriers: int
    submissions: int
    compiles: int
    cache_hits: int
    bytes_in_use: int
    bytes_pooled: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Availability:
    """Whether one backend works on this machine. `fr.devices` returns one for each backend.

    Attributes:
        backend: "metal", "cuda" or "cpu".
        name: The name of the backend's first device, or None if the backend is unavailable.
        reason: Why the backend is unavailable, or None if it works.
    """

    __module__ = "ferrule"

    backend: str
    name: str | None
    reason: str | None

    @property
    def available(self) -> bool:
        """Whether the backend can open a device and has a compiler for kernels."""
        return self.reason is None
