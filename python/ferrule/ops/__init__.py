"""The operations of a transformer, and convolution, on every backend.

An op takes a command buffer first, records its dispatches there, and returns None. It writes to
tensors that you provide, once the command buffer runs. These rules hold for all ops:

- "Floats" means a tensor of f32, f16 or bf16. The types may be mixed unless an op says otherwise.
  Arithmetic is f32, and a result is rounded once, when it is stored.
- Every tensor belongs to the command buffer's device, and has at most 2^31 - 2^20 elements.
- Any tensor may be a strided view, whose gaps the op leaves alone.
- An output is writable and shares no byte with an input. The exceptions are `add`, `mul`, `cast`,
  `silu_mul` and `gelu_mul`, which can work in place, `matmul`'s `residual` and `conv`'s `shortcut`.
  In place means the same address, shape and strides.
- An op that breaks a rule raises `BindError`, and an argument of the wrong Python type raises
  `TypeError`. An op is recorded whole or not at all.
- A position or a number may be a `Param`, whose value is given when the work is submitted. If such
  a position, or a token id, is out of range, the submission fails with `KernelError`.
- `rows`, a number or a `Param`, limits an op to its first rows, and leaves the later ones alone. A
  replay that gives it more rows than the tensors have, or fewer than 0, raises `BindError`. `conv`
  has no `rows`.

docs/ops.md gives their accuracy, their scratch memory, the cost of views and the kernels they run.

Example:
    >>> x = dev.tensor([1.0, 2.0, 3.0])
    >>> with dev.command_buffer() as cb:
    ...     fr.ops.add(cb, x, x, x)
    ...     fr.ops.mul(cb, x, x, x)
    >>> x.numpy().tolist()
    [4.0, 16.0, 36.0]
"""

from ferrule.ops._attention import attention
from ferrule.ops._conv import conv
from ferrule.ops._elementwise import add, cast, gelu_mul, mul, silu_mul
from ferrule.ops._matmul import gated_matmul, gemm_i8_dequant, matmul
from ferrule.ops._positions import kv_store, rope, rope_kv_store
from ferrule.ops._rope_attention import rope_attention
from ferrule.ops._rows import embedding, layer_norm, rms_norm, softmax
from ferrule.ops._sampling import argmax, sample

__all__ = [
    "add",
    "argmax",
    "attention",
    "cast",
    "conv",
    "embedding",
    "gated_matmul",
    "gelu_mul",
    "gemm_i8_dequant",
    "kv_store",
    "layer_norm",
    "matmul",
    "mul",
    "rms_norm",
    "rope",
    "rope_attention",
    "rope_kv_store",
    "sample",
    "silu_mul",
    "softmax",
]
