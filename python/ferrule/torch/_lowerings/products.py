"""Matrix products, attention and convolution, which are calls of `ferrule.ops`."""

import math
from collections.abc import Sequence
from typing import Any

from ferrule import ops
from ferrule._dtypes import DType, bool_, f32, is_float
from ferrule.ir import Op
from ferrule.ops._attention import MAX_HEAD_DIM
from ferrule.torch._graph import layouts
from ferrule.torch._graph.expressions import Expr, Scalar, coordinates, number, reduce
from ferrule.torch._graph.layouts import Layout, dense
from ferrule.torch._graph.nodes import Call, Loop, Node, View, copy, loop
from ferrule.torch._lowerings.elementwise import add, zeros
from ferrule.torch._lowerings.table import lowers

_FEW_CHANNELS = 4  # an image's, which gain nothing by lying side by side


def _call(op: Any, out: Layout, **arguments: Any) -> View:
    return Node(out, Call(op, arguments, out)).whole


def _product(shape: Sequence[int], dtype: DType, x: View, w: View, bias: View | None) -> View:
    """`x @ w.T + bias`, where `w` is one matrix, or has the leading axes of `x`."""
    out, depth = dense(shape, dtype), x.shape[-1]
    if is_float(dtype) and depth and math.prod(shape):
        return _call(ops.matmul, out, x=x, w=w, bias=bias)

    def body(*at: Expr) -> Expr:
        (k,) = coordinates([depth])
        total = reduce(Op.ADD, [k], x(*at[:-1], k) * w(*at[:-2], at[-1], k))
        return total if bias is None else total + bias(*at)

    return loop(out, body)


def _transposed(view: View) -> View:
    *leading, rows, columns = range(len(view.shape))
    return view.permuted(*leading, columns, rows)


@lowers("linear", when=lambda x, w, bias: w.ndim == 2 and (bias is None or bias.ndim == 1))
def linear(out: Layout, x: View, w: View, bias: View | None) -> View:
    return _product(out.shape, out.dtype, x, w, bias and bias.broadcast(out.shape[-1:]))


@lowers("mm.default", "bmm.default")
def mm(out: Layout, x: View, y: View) -> View:
    return _product(out.shape, out.dtype, x, _transposed(y), None)


@lowers("addmm.default", "baddbmm.default")
def addmm(out: Layout, term: View, x: View, y: View, beta: Scalar, alpha: Scalar) -> View:
    if beta == 1 and alpha == 1:
        if term.shape == out.shape[-1:]:
            return _product(out.shape, out.dtype, x, _transposed(y), term)
        if out.dtype is f32:
            return add(out, mm(out, x, y), term)
    product = mm(out._replace(dtype=f32) if is_float(out.dtype) else out, x, y)

    def body(*at: Expr) -> Expr:
        scaled = product(*at) * number(alpha, product.dtype)
        return scaled + term(*at) * number(beta, product.dtype) if beta else scaled

    return loop(out, body)


def _suits_attention(q: Any, k: Any, v: Any, mask: Any, dropout: float, *_: Any, **__: Any) -> bool:
    if dropout or not q.ndim == k.ndim == v.ndim == 4:
        return False
    is_alike = all(a == b for a, b in zip(k.shape, v.shape, strict=True))
    is_grouped = q.shape[0] == k.shape[0] and k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0
    return bool(is_alike and is_grouped and 0 < q.shape[3] <= MAX_HEAD_DIM)


def _shared_heads(cache: View, sharing: int) -> View | None:
    """The distinct heads, if each is repeated `sharing` times, as by transformers' `repeat_kv`."""
    (batch, heads, *rest), (batch_step, head_step, *steps) = cache.shape, cache.strides
    shape = batch, heads // sharing, sharing, *rest
    strides = batch_step, head_step * sharing, head_step, *steps
    split = View(cache.node, shape, strides, cache.offset).resolved()
    return split.permuted(0, 1, 3, 4) if split.strides[2] == 0 else None


def _unscaled(q: View) -> tuple[View, float]:
    """The queries before a product with a number, as Whisper has it, and that number."""
    work, (shape, strides, _) = q.node.work, q.node.layout
    if isinstance(work, Loop) and work.function == "mul":
        source, factor = work.arguments
        is_number = isinstance(source, View) and isinstance(factor, float) and 2**-20 < factor <= 1
        is_current = is_number and source.dtype is q.dtype and source.node.expires == math.inf
        if is_current and layouts.same_strides(shape, strides, source.strides):
            return q._replace(node=source.node, offset=q.offset + source.offset), factor
    return q, 1.0


@lowers("scaled_dot_product_attention", when=_suits_attention)
def attention(
    out: Layout,
    q: View,
    k: View,
    v: View,
    mask: View | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    **_: Any,
) -> View:
    (batch, heads, rows, width), keys = q.shape, k.shape[2]
    if not keys or 0 in out.shape:
        return zeros(out)
    for sharing in (n for n in range(k.shape[1], 1, -1) if k.shape[1] % n == 0):
        if (fewer_k := _shared_heads(k, sharing)) and (fewer_v := _shared_heads(v, sharing)):
            k, v = fewer_k, fewer_v
            break
    q, factor = _unscaled(q)
    if causal and rows > keys:  # the op's rows are positions in the cache
        causal, mask = False, loop(dense((rows, keys), bool_), lambda row, key: key <= row)
    return _call(
        ops.attention,
        dense((batch, rows, heads, width), out.dtype),
        q=q.permuted(0, 2, 1, 3),
        k_cache=k,
        v_cache=v,
        mask=mask,
        causal=causal,
        scale=factor * (width**-0.5 if scale is None else scale),
    ).permuted(0, 2, 1, 3)


def _suits_conv(x: Any, w: Any, bias: Any, *settings: Any) -> bool:
    is_transposed = settings[3]
    return x.is_floating_point() and w.ndim in (3, 4) and not is_transposed


@lowers("convolution", when=_suits_conv)
def convolution(
    out: Layout,
    x: View,
    w: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> View:
    if 0 in out.shape:
        return zeros(out)
    if x.shape[1] > _FEW_CHANNELS and x.strides[1] != 1:
        x = copy(x, layouts.channels_last(x.shape, x.dtype))
    settings = {"stride": stride, "padding": padding, "dilation": dilation}
    rank = len(x.shape) - 2
    each = {name: tuple(sizes) * (rank // len(sizes)) for name, sizes in settings.items()}
    layout = layouts.channels_last(out.shape, out.dtype)
    return _call(ops.conv, layout, x=x, w=w, bias=bias, groups=groups, **each)
