"""MLX's side of the dispatch, product and attention rows of against_mlx.py.

Each `*_forms` function returns makers for `forms_of_peer`. A maker gives its result to `check`
before it returns its timer.
"""

import time
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

import ferrule as fr
from _dispatch_peers import scalars, start

GROUP = 32  # the values that share a scale in ferrule's formats
LINKS_PER_BATCH = 100  # between two calls of `async_eval`


def keep_resident():
    """Lets MLX wire its buffers, as ferrule's residency set does and as mlx_lm would."""
    mx.set_wired_limit(mx.device_info().get("max_recommended_working_set_size", 0))


def to_mlx(array):
    """A copy in memory of its own."""
    if array.dtype == fr.bf16.dtype:
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array)


def to_numpy(array):
    return np.array(array.astype(mx.float32))


class Dense(NamedTuple):
    weight: mx.array

    def times(self, x):
        return x @ self.weight.T

    def rows(self, ids):
        return self.weight[ids]


class Quantized(NamedTuple):
    weight: mx.array
    scales: mx.array
    biases: mx.array

    @property
    def format(self):
        bits = 32 * self.weight.shape[1] // (GROUP * self.scales.shape[1])
        return {"group_size": GROUP, "bits": bits}

    def times(self, x):
        return mx.quantized_matmul(x, *self, **self.format)

    def rows(self, ids):
        return mx.dequantize(*(plane[ids] for plane in self), **self.format)


def matrix_like(ours):
    """A copy of ferrule's matrix. Quantized values are the same but for their scales' rounding."""
    if isinstance(ours, fr.Tensor):
        matrix = Dense(to_mlx(ours.numpy()))
    else:
        # MLX's codes are unsigned. Flipping a sign bit adds half the range, which the bias undoes.
        signs, half = {fr.QuantDType.INT8: (0x80, 128), fr.QuantDType.INT4: (0x88, 8)}[ours.qdtype]
        codes = (ours.data.numpy().view(np.uint8) ^ signs).view(np.uint32)
        # With scales of another type than the activations', MLX would multiply in f32.
        scales = mx.array(ours.scales.numpy()).astype(mx.bfloat16)
        matrix = Quantized(mx.array(codes), scales, -half * scales)
    mx.eval(*matrix)
    return matrix


def timed(work, turns, check):
    """A timer for one `work(turn)`. As a tape is, the graph is built before the clock starts.

    `mx.compile` has nothing to fuse in one op, and would merge the turns that have the same inputs.
    """

    def run():
        results = [work(turn) for turn in range(turns)]
        began = time.perf_counter()
        mx.eval(results)
        return (time.perf_counter() - began) / turns

    check(to_numpy(work(turns - 1)))
    return run


def chain_forms(links, afresh, check):
    """Each link is one kernel. Compiled whole, the chain would be fused into far fewer."""
    first, _, b = map(mx.array, start())
    factors, axpy = [mx.array(s) for s in scalars(1)], mx.compile(lambda a, b, s: a + s * b)

    # Each has its own loop, since a Python call for each link would count against MLX.
    def compiled(x, count):
        for s in factors * (count // 2):
            x = axpy(x, b, s)
        return x

    def added(x, count):
        for _ in range(count):
            x = x + b
        return x

    def prebuilt(extend):
        whole = timed(lambda _: extend(first, links), 1, check)
        return lambda: whole() / links

    def recorded(extend, batch):
        def chain():
            x = first
            for done in range(0, links, batch):
                x = extend(x, min(batch, links - done))
                mx.async_eval(x)
            return x

        def run():
            began = time.perf_counter()
            mx.eval(chain())
            return (time.perf_counter() - began) / links

        check(to_numpy(chain()))
        return run

    makers = {}
    for name, extend in {"compiled links": compiled, "add": added}.items():
        if afresh:
            makers[name] = partial(recorded, extend, links)
            makers[f"{name}, async_eval"] = partial(recorded, extend, LINKS_PER_BATCH)
        else:
            makers[f"{name}, graph prebuilt"] = partial(prebuilt, extend)
    return makers


def product_forms(x, our_matrices, turns, check):
    x, matrices = to_mlx(x), [matrix_like(ours) for ours in our_matrices]
    name = "matmul" if isinstance(matrices[0], Dense) else "quantized_matmul"
    return {
        name: partial(timed, lambda turn: matrices[turn % len(matrices)].times(x), turns, check)
    }


def attention_forms(q, keys, values, copies, turns, check):
    """`q` is (rows, heads, dim), and its rows are the last positions of the cache."""
    rows, heads, dim = q.shape
    caches = [(to_mlx(keys[None]), to_mlx(values[None])) for _ in range(copies)]
    by_head = np.ascontiguousarray(q.swapaxes(0, 1))

    def form(query_heads):
        queries = to_mlx(by_head.reshape(1, query_heads, -1, dim))
        options = {"scale": dim**-0.5, "mask": "causal" if rows > 1 else None}

        def work(turn):
            return mx.fast.scaled_dot_product_attention(queries, *caches[turn % copies], **options)

        return timed(work, turns, lambda got: check(got.reshape(by_head.shape).swapaxes(0, 1)))

    makers = {"SDPA": partial(form, heads)}
    if rows == 1:
        makers["SDPA, heads as rows"] = partial(form, len(keys))
    return makers
