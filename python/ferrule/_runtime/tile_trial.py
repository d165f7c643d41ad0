"""Tries a lowering of tiles on the GPU, once, before the lowering runs a user's work.

Apple does not document which lane holds which element of a matrix instruction. Whether TensorOps
compile, and for which types, depends on the chip and on macOS. The only way to know is to run them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ferrule._dtypes import bf16, f16, f32, i8, i32, u8
from ferrule._lang import tile_intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import Kernel, op_kernel
from ferrule._runtime import verdicts

Opener: TypeAlias = Callable[[], Any]  # of a `Device`, whose module imports this one

# The side is no multiple of 32, so that the SIMD groups have unequal shares of the rows, and a
# product ends with half an instruction's columns.
_SIDE, _DEPTH = 48, 32
# The largest magnitudes in each operand. The left's need the type's whole mantissa, or for f32 more
# of it than a relaxed product keeps. The sums need more bits than an f16 has, and stay below 2^24.
_RANGES = {f32: (2**16, 7), f16: (2**11, 15), bf16: (2**8, 255), i8: (127, 127)}
_SMALL = 7  # a mask that makes any sum an operand of any type
_Two: TypeAlias = Literal[2]
_Three: TypeAlias = Literal[3]


@op_kernel(workgroup_size=(8, 4, 2))
def _try_products(a: In[Any, _Two], b: In[Any, _Two], out: Out[i32, _Three]) -> None:
    left = fr.tile_load(a, (0, 0), (_SIDE, _DEPTH))
    product = fr.dot(left, fr.tile_load(b, (0, 0), (_DEPTH, _SIDE)))
    fr.tile_store(out, (0, 0, 0), product)
    both = fr.dot(left, fr.tile_load(b, (0, 0), (_SIDE, _DEPTH)).T, product)
    fr.tile_store(out, (1, 0, 0), both)
    small = a.dtype(i32(product) & _SMALL)
    fr.tile_store(out, (2, 0, 0), fr.dot(small.T, small))
    numbers = fr.tile_index((_SIDE, 1), 0) * _SIDE + fr.tile_index((1, _SIDE), 1)
    fr.tile_store(out, (3, 0, 0), numbers + fr.row_sum(i32(product)) - i32(fr.row_max(both)))


@op_kernel(workgroup_size=128)
def _try_quantized(codes: In[u8, _Two], scales: In[f16, _Two], out: Out[i32, _Two]) -> None:
    backwards = _SIDE - 1 - fr.tile_index((_SIDE, 1), 0)
    left = fr.tile_load_quantized(codes, scales, (backwards, 0), (_SIDE, _DEPTH), f16)
    right = fr.tile_load_quantized(codes, scales, (0, 0), (_SIDE, _DEPTH), f16)
    ragged = f16(fr.tile_load(codes, (0, 0), (_DEPTH, _SIDE), fill=1))
    fr.tile_store(out, (0, 0), fr.dot(left, right.T, fr.dot(left, ragged)))


def first_that_works(methods: Sequence[str], target: str, open_device: Opener) -> str:
    """The first method that passes its trial. The last needs no trial."""
    for method, slower in itertools.pairwise(methods):
        trial = verdicts.Trial(f"the lowering of tiles {method!r}", target)
        run = functools.partial(_verdict, method, open_device)
        if not verdicts.verdict_of_kernel(trial, run, f"the slower {slower!r} takes its place"):
            return method
    return methods[-1]


def _verdict(method: str, open_device: Opener) -> str:
    with open_device() as dev:
        dev._compiled.compiler.tile_method = method
        return next((f"{name} is wrong" for name, right in _checks(dev) if not right), "")


def _checks(dev: Any) -> Iterator[tuple[str, bool]]:
    """Runs the kernels in turn. Yields the name of each result, and whether it is exactly right."""
    random = np.random.default_rng(0)
    for dtype, (most_a, most_b) in _RANGES.items():
        a = random.integers(-most_a, most_a, (_SIDE, _DEPTH), endpoint=True)
        b = random.integers(-most_b, most_b, (_SIDE, _SIDE), endpoint=True)
        product = a @ b[:_DEPTH]
        both, small = a @ b[:, :_DEPTH].T + product, product & _SMALL
        numbers = np.arange(_SIDE * _SIDE).reshape(_SIDE, _SIDE)
        expected = {
            "a product": product,
            "a product with a transpose": both,
            "a product of a product": small.T @ small,
            "a row reduction": numbers + (product.sum(1) - both.max(1))[:, None],
        }
        inputs = dev.tensor(a, dtype), dev.tensor(b, dtype)
        results = _run(dev, _try_products, inputs, (len(expected), _SIDE, _SIDE))
        for (name, right), got in zip(expected.items(), results, strict=True):
            yield f"{name} in {dtype}", np.array_equal(got, right)

    codes = random.integers(-8, 8, (_SIDE, _DEPTH))
    scales = random.integers(1, 9, (_SIDE, 1))
    packed, values = codes[:, ::2] & 15 | (codes[:, 1::2] & 15) << 4, codes * scales
    ragged = np.pad(packed[:_DEPTH], ((0, 0), (0, _SIDE - packed.shape[1])), constant_values=1)
    inputs = dev.tensor(packed, u8), dev.tensor(scales, f16)
    got, right = (
        _run(dev, _try_quantized, inputs, (_SIDE, _SIDE)),
        values[::-1] @ (values.T + ragged),
    )
    yield "a product of gathered, quantized rows", np.array_equal(got, right)


def _run(dev: Any, kernel: Kernel, inputs: Sequence[Any], shape: tuple[int, ...]) -> Any:
    out = dev.tensor(np.zeros(shape, np.int32))
    cb = dev.command_buffer()
    cb.dispatch_groups(kernel, [*inputs, out], 1)
    cb.commit().wait()
    return out.numpy()
