"""What turns a kernel into the image that one backend loads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from ferrule._lang.native_kernel import NativeKernel
from ferrule.ir._descriptor import KernelDescriptor

if TYPE_CHECKING:
    from ferrule._compile.emit.debug.plan import Plan


class Toolchain(ABC):
    """One backend's emitter and compiler.

    Subclasses import their emitter inside the methods, so that a process which finds all its
    kernels in the cache never loads an emitter.
    """

    @abstractmethod
    def identity(self) -> tuple[str, ...]:
        """The target, the compiler and its options, for the cache key.

        Raises `UnavailableError` if no compiler is installed, or if it does not run.
        """

    def check_device(self) -> None:  # noqa: B027
        """Raises `UnavailableError` if the installed compiler is the wrong one for the device."""

    def loads_from_cache(self) -> bool:
        """Whether the backend is better given the path of a lasting file than the image itself."""
        return False

    def tile_methods(self) -> tuple[str, ...]:
        """The names of the target's lowerings of tiles, best first, apart from the scalar one."""
        return ()

    def plan_tiles(self, kernel: KernelDescriptor, method: str) -> KernelDescriptor:
        """What `emit` takes in place of a kernel with tiles, for one of `tile_methods`.

        Its `arrays` include any shared memory that the tiles need. Raises `ProgramError`, with a
        size and a line, if the tiles do not fit the device.
        """
        raise NotImplementedError

    def expand_tiles(self, kernel: KernelDescriptor) -> KernelDescriptor:
        """The same for the scalar lowering."""
        from ferrule.ir._tiles.expansion import expand  # here, since few processes need it

        return expand(kernel)

    @abstractmethod
    def emit(self, kernel: KernelDescriptor) -> str:
        """The whole text to compile for a generated kernel."""

    def emit_debug(self, plan: Plan) -> str:
        """The same for a debug device. Only a backend with `Traits.can_debug` is asked."""
        raise NotImplementedError

    def wrap(self, kernel: NativeKernel, source: str) -> str:
        """The whole text to compile for a native kernel."""
        return source

    def native_entry(self, kernel: NativeKernel) -> str:
        """The symbol that the backend calls in the text that `wrap` gives."""
        return kernel.__name__

    @abstractmethod
    def compile(self, source: str, entry: str, *, fast_math: bool) -> bytes:
        """The image for the backend to load. Raises `CompileError` with the compiler's log."""
