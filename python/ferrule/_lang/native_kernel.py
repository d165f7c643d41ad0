"""Kernels from hand-written source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ferrule._dtypes import DType
from ferrule._lang.annotations import TensorType
from ferrule._lang.dispatchable import Dispatchable, Origin
from ferrule._lang.options import three_axes
from ferrule._lang.translate import parameter_type
from ferrule.errors import ProgramError
from ferrule.ir import Access
from ferrule.ir._descriptor import Parameter, Site
from ferrule.ir._layout import MAX_PARAMETERS


class NativeKernel(Dispatchable):
    """A kernel from hand-written MSL, CUDA C++ or C, which is dispatched like any other.

    It has no bounds checks and always runs whole workgroups, so the source must test its own
    bounds. ferrule trusts `signature` when it places barriers. The source is compiled at its first
    use on a device, which raises `CompileError` with the compiler's log, or `UnavailableError` if
    there is no source for that backend. docs/kernels.md gives each backend's calling convention in
    full.

    Args:
        entry: The name of the entry function in each source.
        signature: The types of up to 31 parameters, as in
            `[fr.In[fr.f32], fr.Out[fr.f32], fr.u32]`. `fr.TensorArg[T]` declares a native tensor.
        metal: MSL 4.0, or 3.1 on classic Metal. The entry runs once for each thread, with parameter
            n at `[[buffer(n)]]`. MSL assumes that no two arrays overlap.
        cuda: CUDA C++17. The entry is `extern "C" __global__` and runs once for each thread. Arrays
            are pointers, and scalars are passed by value.
        cpu: GNU C11. The entry runs once for each workgroup, and loops over the threads itself. Its
            last parameter is a `const FrGroup*`, with `id[3]`, `count[3]` and `size[3]`.
        workgroup_size: The default threads in a workgroup: a number, or a tuple for up to three
            axes.
        fast_math: Whether the compiler may fuse and approximate floating-point operations.
        dynamic_shared: How many shared arrays a dispatch must size with `threadgroup_memory`.
        cost: A rough count of operations per thread. The CPU backend uses it to decide whether a
            dispatch is worth waking its worker threads, and Metal to cut long submissions.
        cooperative: Whether to refuse any workgroup size but `workgroup_size`. Metal's `matmul2d`
            needs that.
        cuda_awaits: A promise that every CUDA thread calls `fr_await_predecessors()`, from
            "ferrule/abi.h", before it touches global memory or exits. The kernel may then start
            while the kernel before it still runs (programmatic dependent launch).

    Raises:
        ProgramError: There is no source, `entry` is not a C identifier, or `signature`,
            `workgroup_size` or `dynamic_shared` is not valid.

    Example:
        >>> halve = fr.NativeKernel(
        ...     "halve",
        ...     [fr.InOut[fr.f32], fr.u32],
        ...     metal='''
        ...         #include <metal_stdlib>
        ...         kernel void halve(device float* x [[buffer(0)]], constant uint& n [[buffer(1)]],
        ...                           uint i [[thread_position_in_grid]]) {
        ...           if (i < n) x[i] /= 2;
        ...         }''',
        ...     cuda='''
        ...         extern "C" __global__ void halve(float* x, unsigned n) {
        ...           const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
        ...           if (i < n) x[i] /= 2;
        ...         }''',
        ...     cpu='''
        ...         void halve(float* x, unsigned n, const FrGroup* group) {
        ...           const unsigned first = group->id[0] * group->size[0];
        ...           for (unsigned i = first; i < first + group->size[0] && i < n; ++i) x[i] /= 2;
        ...         }''',
        ... )
        >>> x = dev.tensor([2.0, 4.0, 6.0])
        >>> with dev.command_buffer() as cb:
        ...     cb.dispatch(halve, [x, 3], threads=3)
        >>> x.numpy().tolist()
        [1.0, 2.0, 3.0]
    """

    __module__ = "ferrule"
    _sites: tuple[Site, ...] = ()  # the checks whose failure a tuned CUDA kernel reports

    def __init__(
        self,
        entry: str,
        signature: Sequence[Any],
        metal: str | None = None,
        cuda: str | None = None,
        cpu: str | None = None,
        *,
        workgroup_size: int | Sequence[int] = 256,
        fast_math: bool = False,
        dynamic_shared: int = 0,
        cost: int = 64,
        cooperative: bool = False,
        cuda_awaits: bool = False,
    ) -> None:
        super().__init__(entry)
        given = {"metal": metal, "cuda": cuda, "cpu": cpu}
        self._sources = {backend: text for backend, text in given.items() if text is not None}
        for what, text in {"entry": entry, **self._sources}.items():
            if not isinstance(text, str):
                raise TypeError(f"{what} must be a str, not {type(text).__name__}")
        if not (entry.isascii() and entry.isidentifier()):
            raise ProgramError(f"entry is {entry!r}; it must be the name of a C function")
        if not self._sources:
            raise ProgramError(f"{entry} has no source; pass metal=, cuda= or cpu=")
        if len(signature) > MAX_PARAMETERS + 1:
            raise ProgramError(
                f"{entry} has {len(signature)} parameters, and the limit is {MAX_PARAMETERS + 1}; "
                "pack some into one array"
            )
        if not 0 <= dynamic_shared <= MAX_PARAMETERS + 1:
            raise ProgramError(
                f"dynamic_shared is {dynamic_shared}; it must be 0 to {MAX_PARAMETERS + 1}"
            )
        self._parameters = tuple(itertools.starmap(_native_parameter, enumerate(signature)))
        self._workgroup_size = three_axes(workgroup_size)
        self._fast_math, self._cuda_awaits = bool(fast_math), bool(cuda_awaits)
        self._cooperative = bool(cooperative)
        self._dynamic_shared, self._cost = int(dynamic_shared), max(math.ceil(cost), 1)


class TunedKernel(NativeKernel):
    """An op's hand-written kernel."""

    _origin = Origin.OP


def _native_parameter(slot: int, annotation: object) -> Parameter:
    name = f"argument {slot}"
    if isinstance(annotation, TensorType):
        return Parameter(
            name, annotation.element, Access.READ_WRITE, is_tensor=True, packing=annotation.packing
        )
    kind = parameter_type(annotation)
    if isinstance(kind, DType):
        return Parameter(name, kind, None)
    if kind.element is None:
        raise ProgramError(f"{name} needs an element type, as in fr.In[fr.f32]")
    return Parameter(name, kind.element, kind.access, kind.rank)
