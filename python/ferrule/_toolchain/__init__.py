"""What turns a kernel into the image that one backend loads."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ferrule._kernel import NativeKernel
from ferrule.ir._descriptor import KernelDescriptor


class Toolchain(ABC):
    """Emitters and compilers are imported only on a cache miss, which keeps a warm start quick."""

    @abstractmethod
    def identity(self) -> tuple[str, ...]:
        """The target, the compiler and its options. Raises `UnavailableError` if there is none."""

    @abstractmethod
    def emit(self, kernel: KernelDescriptor) -> str: ...

    def wrap(self, kernel: NativeKernel, source: str) -> str:
        """The whole text to compile for a native kernel."""
        return source

    @abstractmethod
    def compile(self, source: str, entry: str, *, fast_math: bool) -> bytes:
        """Raises `CompileError` with the compiler's log."""
