"""The operations of a transformer, on every backend. docs/ops.md describes them.

Each records into the command buffer that it takes first, and writes to tensors that you provide.
"""

from ferrule.ops._attention import attention
from ferrule.ops._elementwise import add, cast, gelu_mul, mul, silu_mul
from ferrule.ops._matmul import gated_matmul, gemm_i8_dequant, matmul
from ferrule.ops._positions import kv_store, rope, rope_kv_store
from ferrule.ops._rows import embedding, rms_norm, softmax
from ferrule.ops._sampling import argmax, sample

__all__ = [
    "add",
    "argmax",
    "attention",
    "cast",
    "embedding",
    "gated_matmul",
    "gelu_mul",
    "gemm_i8_dequant",
    "kv_store",
    "matmul",
    "mul",
    "rms_norm",
    "rope",
    "rope_kv_store",
    "sample",
    "silu_mul",
    "softmax",
]
