"""What turns a kernel into the image that one backend loads."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ferrule._lang.kernel import NativeKernel
from ferrule.ir._descriptor import KernelDescriptor


class Toolchain(ABC):
    """Emitters and compilers are imported only on a cache miss, which keeps a warm start quick."""

    @abstractmethod
    def identity(self) -> tuple[str, ...]:
        """The target, the compiler and its options. Raises `UnavailableError` if there is none."""

    def check_device(self) -> None:  # noqa: B027
        """Raises `UnavailableError` if the installed compiler is the wrong one for the device."""

    @abstractmethod
    def emit(self, kernel: KernelDescriptor) -> str: ...

    def wrap(self, kernel: NativeKernel, source: str) -> str:
        """The whole text to compile for a native kernel."""
        return source

    def native_entry(self, kernel: NativeKernel) -> str:
        """The symbol that the backend calls in the text that `wrap` gives."""
        return kernel.__name__

    @abstractmethod
    def compile(self, source: str, entry: str, *, fast_math: bool) -> bytes:
        """Raises `CompileError` with the compiler's log."""
