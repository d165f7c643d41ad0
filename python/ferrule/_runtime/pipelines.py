"""The kernels that one device has compiled."""

from __future__ import annotations

import threading
from collections import Counter
from typing import TYPE_CHECKING

from ferrule import _core
from ferrule._lang.kernel import Kernel, NativeKernel, Origin
from ferrule.errors import _os_errors
from ferrule.ir import Program

if TYPE_CHECKING:
    from ferrule._compile.compiler import Compiler, Description, Subject

Compilable = Kernel | NativeKernel | Program


class Pipeline(_core.Pipeline):
    """A kernel, compiled for one device. `dev.pipeline` makes one."""

    __module__ = "ferrule"

    def __init__(self, device: _core.Device, pipelines: Pipelines, kernel: Compilable) -> None:
        self._identity = device._id, pipelines.number(device, kernel)
        super().__init__(device, self._identity[1])
        self._compiler, self._subject = pipelines.compiler, _subject(kernel)

    @property
    def source(self) -> str:
        """The code that the backend's compiler was given."""
        return self._compiler.source(self._subject)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<ferrule.Pipeline {self.name}, up to {self.max_threads} threads a group>"


class Pipelines:
    """Thread-safe. Different kernels compile at the same time, and each only once."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.counts: Counter[str] = Counter()
        self._numbers: dict[tuple[str, Description, Origin], int] = {}
        self._lock = threading.Lock()

    def number(self, device: _core.Device, kernel: Compilable) -> int:
        device._check()
        if not isinstance(kernel, Compilable):
            raise TypeError(
                f"a kernel, a Program or a Pipeline is needed, not {type(kernel).__name__}; "
                "decorate a function with @fr.kernel"
            )
        if device._id not in kernel._pipelines:
            with _os_errors("compile a kernel"):
                kernel._pipelines[device._id] = self._add(device, kernel)
        return kernel._pipelines[device._id]

    def _add(self, device: _core.Device, kernel: Compilable) -> int:
        subject, compiled = _subject(kernel), False
        name = (kernel.entry_op_id or "program") if isinstance(kernel, Program) else kernel.__name__
        name = name.encode(errors="backslashreplace").decode()
        description = self.compiler.describe(subject)
        key = name, description, Origin.USER if isinstance(kernel, Program) else kernel._origin
        if not device._is_loaded(description):
            binary = self.compiler.build(subject)
            device._load(description, binary.image)
            compiled = binary.compiled
        with self._lock:
            self.counts["compiles" if compiled else "cache_hits"] += 1
            # A factory that defines one kernel again and again adds nothing to the device.
            if key not in self._numbers:
                self._numbers[key] = device._add_pipeline(*key)
            return self._numbers[key]


@_os_errors("load the compiler")
def compiler_for(backend: str, info: _core.DeviceInfo) -> Compiler:
    """Raises `UnavailableError` for a GPU or driver that no installed NVRTC can serve.

    A compiler that is missing altogether is reported by the first kernel, since copies need none.
    """
    from ferrule._compile.compiler import Compiler  # with the cache, slow to import

    compiler = Compiler(backend, info.target, info.driver_version)
    compiler.check_device()
    return compiler


def _subject(kernel: Compilable) -> Subject:
    return kernel.program if isinstance(kernel, Kernel) else kernel
