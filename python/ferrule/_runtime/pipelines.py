"""Pipelines: kernels that are compiled and loaded on one device, where each has an integer id.

A dispatch finds a kernel's pipeline in C++. It looks in the command buffer's small cache, and then
`find_pipeline` in csrc/bindings/pipelines.cpp looks in `kernel._pipelines`. That has the pipeline's
id under the device's id or, for strided views and for `In[Any]`, under a key that also holds the
arguments' types and classes of layout. Only a first use misses both and comes to Python:

    find_pipeline                 C++
      Device._pipeline_id
        Pipelines.number          stores the id in `kernel._pipelines`
          variants.program_for    specialises the kernel on the arguments
          Compiler.describe       lowers the kernel, for its parameters and its bounds checks
          Compiler.build          takes the binary from memory or disk, or compiles it
          Device._install         C++: loads the binary, adds the pipeline and returns its id

`dev.pipeline(kernel)` takes the same path from `Pipelines.number` on. Kernels that differ only in
their names or source lines get a pipeline each, for their error messages, and share one binary.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ferrule import _core
from ferrule._compile.traits import TRAITS
from ferrule._lang.dispatchable import Origin
from ferrule._lang.kernel import Kernel
from ferrule._lang.native_kernel import NativeKernel
from ferrule._runtime.variants import Form, forms_in, program_for
from ferrule.errors import CompileError, _os_errors
from ferrule.ir import Program

if TYPE_CHECKING:
    from ferrule._compile.compiler import Compiler, Description, Subject
    from ferrule._runtime.tile_trial import Opener

Compilable = Kernel | NativeKernel | Program


class Pipeline(_core.Pipeline):
    """A kernel that is compiled and loaded on one device.

    `Device.pipeline` makes one, so that the first dispatch need not wait for the compiler. It can
    be used on that device wherever a kernel can. Pipelines of the same kernel and device are equal.

    It is compiled for contiguous tensors. A dispatch with a strided view still works, and compiles
    a variant the first time.

    Example:
        >>> @fr.kernel
        ... def double(x: fr.InOut[fr.f32]):
        ...     x[fr.global_id()] *= 2
        >>> pipeline = dev.pipeline(double)
        >>> pipeline.name
        'double'
        >>> x = dev.tensor([1.0, 2.0])
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch(pipeline, [x], threads=2)
        >>> x.numpy().tolist()
        [2.0, 4.0]
    """

    __module__ = "ferrule"

    def __init__(self, device: _core.Device, pipelines: Pipelines, kernel: Compilable) -> None:
        self._identity = device._id, pipelines.number(device, kernel)
        super().__init__(device, self._identity[1])
        self._compiler, self._subject = pipelines.compiler, _subject(kernel, [])
        # A dispatch with a strided view needs another of the kernel's pipelines.
        self._kernel, self._pipelines = kernel, kernel._pipelines

    @property
    def source(self) -> str:
        """The code that the backend's compiler was given: MSL, CUDA C++ or C."""
        return self._compiler.source(self._subject)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<ferrule.Pipeline {self.name}, up to {self.max_threads} threads a group>"


class Pipelines:
    """One device's pipelines. Thread-safe: different kernels compile and load in parallel."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.counts: Counter[str] = Counter()  # "compiles" and "cache_hits", for `Device.stats`
        self._counts_lock = threading.Lock()
        # Equal kernels share a pipeline. A device never frees one, so without this table a function
        # that defines the same kernel at each call would leak.
        self._ids: dict[tuple[str, Description, Origin], int] = {}

    def number(self, device: _core.Device, kernel: Compilable | Pipeline, key: bytes = b"") -> int:
        """The id of the kernel's pipeline, which is compiled and loaded if need be.

        `key` describes a dispatch's arguments. Without it, they are contiguous.
        """
        device._check()
        if isinstance(kernel, Pipeline):
            kernel = kernel._kernel
        if not isinstance(kernel, Compilable):
            raise TypeError(
                f"a kernel, a Program or a Pipeline is needed, not {type(kernel).__name__}; "
                "decorate a function with @fr.kernel"
            )
        forms = forms_in(key)
        takes_any_dtype = isinstance(kernel, Kernel) and kernel._takes_any_dtype
        is_variant = takes_any_dtype or any(form.merged_axes for form in forms)
        slot = key if is_variant else device._id
        if slot not in kernel._pipelines:
            with _os_errors("compile a kernel"):
                kernel._pipelines[slot] = self._add(device, kernel, _subject(kernel, forms))
        return kernel._pipelines[slot]

    def _add(self, device: _core.Device, kernel: Compilable, subject: Subject) -> int:
        if isinstance(kernel, Program):
            name, origin = kernel.entry_op_id or "program", Origin.USER
        else:
            name, origin = kernel.__name__, kernel._origin
        description = self.compiler.describe(subject)
        key, compiled = (name, description, origin), False
        pipeline_id = self._ids.get(key)
        if pipeline_id is None:
            binary = self.compiler.build(subject)
            compiled = binary.compiled
            # No lock is held, since loading is slow. Threads that race all use the first id stored.
            installed = self._install(device, name, description, origin, binary.image)
            pipeline_id = self._ids.setdefault(key, installed)
        with self._counts_lock:
            self.counts["compiles" if compiled else "cache_hits"] += 1
        return pipeline_id

    def _install(
        self,
        device: _core.Device,
        name: str,
        description: Description,
        origin: Origin,
        image: bytes,
    ) -> int:
        if path := self.compiler.library(description.key, image):
            # The file may be gone by now, in a noexec folder, or loaded by another device.
            with suppress(CompileError):
                return device._install(name, description, origin, os.fsencode(path))
        return device._install(name, description, origin, image)


@_os_errors("load the compiler")
def compiler_for(
    backend: str, info: _core.DeviceInfo, *, debug: bool = False, reopen: Opener | None = None
) -> Compiler:
    """The compiler for a device that is being opened. `reopen` opens another one like it.

    Raises `UnavailableError` for a GPU or driver that no installed NVRTC can serve. If no compiler
    is installed at all, the first kernel raises instead, since tensors and copies work without one.
    """
    from ferrule._compile.compiler import Compiler  # here, to keep `import ferrule` quick

    def choose_tiles(methods: Sequence[str]) -> str:
        if not (reopen and TRAITS[backend].needs_tile_trial):
            return methods[0]
        from ferrule._runtime import tile_trial  # here, since few processes need it

        return tile_trial.first_that_works(methods, info.target, reopen)

    compiler = Compiler(
        backend, info.target, info.driver_version, debug=debug, choose_tiles=choose_tiles
    )
    compiler.check_device()
    return compiler


def _subject(kernel: Compilable, forms: list[Form]) -> Subject:
    return kernel if isinstance(kernel, NativeKernel) else program_for(kernel, forms)
