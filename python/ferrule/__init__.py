"""A compute runtime for Python model code, on Metal 4, CUDA and the CPU.

Write a kernel once, in Python, record dispatches of it in a command buffer, and commit them.
ferrule compiles the kernel for the device, and places the barriers between the dispatches. The
Metal backend is tested only against a stand-in, and has never run on Apple hardware.

Example:
    >>> import numpy as np
    >>> import ferrule as fr
    >>> dev = fr.Device()
    >>> @fr.kernel
    ... def scale(x: fr.In[fr.f32], out: fr.Out[fr.f32], a: fr.f32):
    ...     i = fr.global_id()
    ...     out[i] = a * x[i]
    >>> x, out = dev.tensor(np.arange(4.0)), dev.empty(4, fr.f32)
    >>> with dev.command_buffer() as cb:
    ...     cb.dispatch(scale, [x, out, 10.0], threads=4)
    >>> out.numpy().tolist()
    [0.0, 10.0, 20.0, 30.0]

The examples in all other docstrings assume `np`, `fr` and `dev`, as the first three lines above
define them.

Where to look next:
    Memory: `Device`, `Tensor`, `Buffer`, `DType`, `QuantTensor`.
    Writing kernels: `kernel`, `func`, `In`, `Out`, `InOut`, and the functions that work only
        inside a kernel, such as `global_id`, `shared` and `simd_sum`. `tile_load` and `dot` reach
        matrix hardware. `NativeKernel` takes hand-written MSL, CUDA C++ or C.
    Ready-made kernels: `ops` has matrix products, attention, norms and sampling.
    PyTorch: `torch.compile(model, backend="ferrule")`, and `ferrule.torch.op` for one kernel.
    Running work: `CommandBuffer` runs it once, a `Tape` replays it, and an `Event` orders it with
        other threads and devices. `Binder` encodes in Metal's style.
    Inspecting work: `CommandBuffer.explain`, `Device.profile`, `Device.stats`.
    Building kernels as data: `ir`.
    Failures: `Error` and its subclasses.
"""

import importlib as _importlib
import typing as _typing

from ferrule import _hooks as _hooks  # first, so that its atexit handler runs after the user's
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
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    global_id,
    group_count,
    group_id,
    isinf,
    isnan,
    lane_id,
    load,
    local,
    local_id,
    log,
    log2,
    prefetch,
    random,
    rint,
    rsqrt,
    shared,
    sigmoid,
    simd_max,
    simd_min,
    simd_prefix_sum,
    simd_shuffle,
    simd_sum,
    sin,
    sqrt,
    store,
    tanh,
)
from ferrule._lang.kernel import Kernel, func, kernel
from ferrule._lang.native_kernel import NativeKernel
from ferrule._lang.tile_intrinsics import (
    dot,
    row_max,
    row_min,
    row_sum,
    tile,
    tile_index,
    tile_load,
    tile_load_quantized,
    tile_stages,
    tile_store,
)
from ferrule._runtime import dynamo as _dynamo  # noqa: F401 (importing it installs a hook)
from ferrule._runtime.arrays import Buffer, Tensor
from ferrule._runtime.device import Device, devices
from ferrule._runtime.explain import Barrier, Explanation
from ferrule._runtime.native_tensor import NativeTensor, QuantReadiness, TensorSupport
from ferrule._runtime.pipelines import Pipeline
from ferrule._runtime.profile import Profile, Timing
from ferrule._runtime.quant import QuantTensor
from ferrule._runtime.records import Availability, Limits, Stats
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
        """Imports `fr.ops` at its first use, which keeps `import ferrule` quick."""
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
    "ceil",
    "cos",
    "devices",
    "dot",
    "erf",
    "exp",
    "exp2",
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
    "isinf",
    "isnan",
    "kernel",
    "lane_id",
    "load",
    "local",
    "local_id",
    "log",
    "log2",
    "ops",
    "prefetch",
    "random",
    "rint",
    "row_max",
    "row_min",
    "row_sum",
    "rsqrt",
    "shared",
    "sigmoid",
    "simd_max",
    "simd_min",
    "simd_prefix_sum",
    "simd_shuffle",
    "simd_sum",
    "sin",
    "sqrt",
    "store",
    "tanh",
    "tile",
    "tile_index",
    "tile_load",
    "tile_load_quantized",
    "tile_stages",
    "tile_store",
    "u8",
    "u16",
    "u32",
    "u64",
]
