"""Tries a lowering of tiles on the GPU, once, before the lowering runs a user's work.

Apple does not document which lane holds which element of a matrix instruction. Whether TensorOps
compile, and for which types, depends on the chip and on macOS. The only way to know is to run them.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias

import numpy as np

from ferrule._dtypes import DType, bf16, f16, f32, i8, i32
from ferrule._lang import tile_intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import op_kernel
from ferrule.errors import CompileError, DeviceLostError, DispatchError, KernelError

Opener: TypeAlias = Callable[[], Any]  # of a `Device`, whose module imports this one

# For each method tried so far, why it failed, or "" if it passed. A Mac has one GPU, so all Device
# objects share the verdicts.
verdicts: dict[str, str] = {}
_lock = threading.Lock()

# Neither side is a multiple of 32, so that the SIMD groups have unequal shares of the rows, and a
# product ends with half an instruction's columns.
_SIDE, _DEPTH = 48, 32
# The largest magnitudes in each operand. The left's need the type's whole mantissa, or for f32 more
# of it than a relaxed product keeps. The sums need more than 16 bits, and stay below 2^24.
_RANGES = {f32: (2**16, 7), f16: (2**11, 127), bf16: (2**8, 255), i8: (127, 127)}
_SMALL = 7  # a mask that makes any sum an operand of any type
_CHECKS = "a product", "a product with a transpose", "a product of a product", "a row reduction"


@op_kernel(workgroup_size=(8, 4, 2))
def _tile_trial(a: In[Any, Literal[2]], b: In[Any, Literal[2]], out: Out[i32, Literal[3]]) -> None:
    left = fr.tile_load(a, (0, 0), (_SIDE, _DEPTH))
    product = fr.dot(left, fr.tile_load(b, (0, 0), (_DEPTH, _SIDE)))
    fr.tile_store(out, (0, 0, 0), product)
    both = fr.dot(left, fr.tile_load(b, (0, 0), (_SIDE, _DEPTH)).T, product // 2)
    fr.tile_store(out, (1, 0, 0), both)
    small = a.dtype(i32(product) & _SMALL)
    fr.tile_store(out, (2, 0, 0), fr.dot(small.T, small))
    numbers = fr.tile_index((_SIDE, 1), 0) * _SIDE + fr.tile_index((1, _SIDE), 1)
    fr.tile_store(out, (3, 0, 0), numbers + fr.row_sum(i32(product)) - i32(fr.row_max(both)))


def first_that_works(methods: Sequence[str], open_device: Opener) -> str:
    """The first method that passes its trial. The last needs no trial."""
    *candidates, last = methods
    with _lock:
        for method in candidates:
            if method not in verdicts:
                # The trial waits for its device, and so runs on another thread: this thread may be
                # in a completion callback, where waiting is refused.
                with ThreadPoolExecutor(1) as executor:
                    verdicts[method] = executor.submit(_verdict, method, open_device).result()
            if not verdicts[method]:
                return method
    reasons = "; ".join(f"{method}: {verdicts[method]}" for method in candidates)
    warnings.warn(
        f"this GPU's matrix instructions failed their trial, so tiles will be slow ({reasons}); "
        "please report this, with the output of `python -m ferrule selftest`",
        RuntimeWarning,
        stacklevel=1,
    )
    return last


def _verdict(method: str, open_device: Opener) -> str:
    # A second Device, because the user's may have work held behind an event or be profiled, and
    # because a fault in the trial must not cost the user their Device.
    with open_device() as dev:
        dev._compiled.compiler.tile_method = method
        try:
            return next(filter(None, (_fault(dev, dtype) for dtype in _RANGES)), "")
        except (CompileError, DispatchError, DeviceLostError, KernelError) as error:
            return str(error)


def _fault(dev: Any, dtype: DType) -> str:
    """What the device gets wrong with operands of one type, or ""."""
    random = np.random.default_rng(0)
    most_a, most_b = _RANGES[dtype]
    a = random.integers(-most_a, most_a, (_SIDE, _DEPTH), endpoint=True)
    b = random.integers(-most_b, most_b, (_SIDE, _SIDE), endpoint=True)
    product = a @ b[:_DEPTH]
    both, small = a @ b[:, :_DEPTH].T + product // 2, product & _SMALL
    reduced = product.sum(1, keepdims=True) - both.max(1, keepdims=True)
    numbers = np.arange(_SIDE * _SIDE).reshape(_SIDE, _SIDE)
    expected = product, both, small.T @ small, numbers + reduced

    out = dev.zeros((len(expected), _SIDE, _SIDE), i32)
    with dev.command_buffer() as cb:
        cb.dispatch_groups(_tile_trial, [dev.tensor(a, dtype), dev.tensor(b, dtype), out], 1)
    for name, got, right in zip(_CHECKS, out.numpy(), expected, strict=True):
        if not np.array_equal(got, right):
            return f"{name} in {dtype} is wrong"
    return ""
