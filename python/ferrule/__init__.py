"""A compute runtime for Python model code, on Metal 4, CUDA and the CPU."""

import importlib as _importlib
import typing as _typing

from ferrule import _hooks as _hooks  # registers the exit handler before any of the user's
from ferrule import ir
from ferrule._core import (
    ArgumentTable,
    Binder,
    CommandBuffer,
    Deferred,
    Event,
    IndirectCommandBuffer,
    Param,
    Pending,
    Read,
    Same,
    Submitted,
    Tape,
    Write,
)
from ferrule._dtypes import (
    DType,
    QuantDType,
    bf16,
    bool_,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from ferrule._lang.annotations import In, InOut, Out, TensorArg
from ferrule._lang.intrinsics import (
    atomic_add,
    atomic_cas,
    atomic_max,
    atomic_min,
    barrier,
    bitcast,
    cos,
    erf,
    exp,
    floor,
    fma,
    global_id,
    group_count,
    group_id,
    isnan,
    lane_id,
    load,
    local,
    local_id,
    log,
    prefetch,
    random,
    rsqrt,
    shared,
    simd_max,
    simd_min,
    simd_shuffle,
    simd_sum,
    sin,
    sqrt,
    store,
    tanh,
)
from ferrule._lang.kernel import Kernel, NativeKernel, func, kernel
from ferrule._runtime import dynamo as _dynamo  # noqa: F401
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.device import Availability, Device, Limits, Stats, devices
from ferrule._runtime.explain import Barrier, Explanation
from ferrule._runtime.native_tensor import NativeTensor, QuantReadiness, TensorSupport
from ferrule._runtime.pipelines import Pipeline
from ferrule._runtime.profile import Profile, Timing
from ferrule._runtime.quant import QuantTensor
from ferrule.errors import (
    BindError,
    CompileError,
    DeviceLostError,
    DispatchError,
    Error,
    KernelError,
    OutOfMemoryError,
    ProgramError,
    StateError,
    UnavailableError,
)

if _typing.TYPE_CHECKING:
    from ferrule import ops
else:

    def __getattr__(name: str) -> object:
        """The ops are loaded when they are first used."""
        if name != "ops":
            raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
        return _importlib.import_module("ferrule.ops")


__version__ = "0.1.0"

__all__ = [
    "ArgumentTable",
    "Availability",
    "Barrier",
    "BindError",
    "Binder",
    "Buffer",
    "CommandBuffer",
    "CompileError",
    "DType",
    "Deferred",
    "Device",
    "DeviceLostError",
    "DispatchError",
    "Error",
    "Event",
    "Explanation",
    "In",
    "InOut",
    "IndirectCommandBuffer",
    "Kernel",
    "KernelError",
    "Limits",
    "NativeKernel",
    "NativeTensor",
    "Out",
    "OutOfMemoryError",
    "Param",
    "Pending",
    "Pipeline",
    "Profile",
    "ProgramError",
    "QuantDType",
    "QuantReadiness",
    "QuantTensor",
    "Read",
    "Same",
    "StateError",
    "Stats",
    "Submitted",
    "Tape",
    "Tensor",
    "TensorArg",
    "TensorSupport",
    "Timing",
    "UnavailableError",
    "Write",
    "atomic_add",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "barrier",
    "bf16",
    "bitcast",
    "bool_",
    "cos",
    "devices",
    "erf",
    "exp",
    "f16",
    "f32",
    "floor",
    "fma",
    "func",
    "global_id",
    "group_count",
    "group_id",
    "i8",
    "i16",
    "i32",
    "i64",
    "ir",
    "isnan",
    "kernel",
    "lane_id",
    "load",
    "local",
    "local_id",
    "log",
    "ops",
    "prefetch",
    "random",
    "rsqrt",
    "shared",
    "simd_max",
    "simd_min",
    "simd_shuffle",
    "simd_sum",
    "sin",
    "sqrt",
    "store",
    "tanh",
    "u8",
    "u16",
    "u32",
    "u64",
]
