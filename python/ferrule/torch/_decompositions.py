"""Rewrites an op that has no lowering in terms of other ops, while it is traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, decomposition_table

aten, F = torch.ops.aten, torch.nn.functional
_PADDING_MASK = 1  # a `mask_type`, for a mask of (batch, keys)
# Each is a copy, and then the op of the same name that writes in place.
_SCATTERS = {"index_put", "index_copy", "index_add", "scatter", "scatter_add", "scatter_reduce"}


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        return NotImplemented
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    scores = q.float() @ k.float().mT * scale
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        scores = scores.where(attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    return (aten._safe_softmax(scores, -1) @ v.float()).to(q.dtype)


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`. Its mask is nonzero where a key is hidden."""
    qkv, projection, (uses_gelu, norm_first, eps) = rest[:2], rest[2:4], rest[4:7]
    norms, up, down = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0

    def attend(x: Tensor) -> Tensor:
        q, k, v = F.linear(x, *qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
        return F.linear(mixed.transpose(1, 2).flatten(2), *projection)

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), *norm, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), *norm, eps)
    return x


def _index_put_(x: Tensor, indices: list[Tensor | None], values: Tensor, add: bool = False) -> Any:
    """With a mask and one value. With more values, the mask's count would decide the shape."""
    *whole, mask = indices
    if (
        mask is None
        or mask.dtype is not torch.bool
        or values.ndim
        or any(i is not None for i in whole)
    ):
        return NotImplemented
    mask = mask[(..., *[None] * (x.ndim - len(whole) - mask.ndim))]
    return x.copy_(torch.where(mask, x + values if add else values, x))


def _scatter_reduce_(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if not include_self:
        # Any one of the sources is a neutral start for an extreme.
        start = source if reduce in ("amax", "amin") else int(reduce == "prod")
        x.scatter_(dim, index, start)
    if reduce != "mean":
        return x.scatter_reduce_(dim, index, source, reduce)
    counts = torch.full_like(x, int(include_self)).scatter_add_(dim, index, torch.ones_like(source))
    rounding = None if x.is_floating_point() else "floor"
    return x.scatter_add_(dim, index, source).div_(counts.clamp(min=1), rounding_mode=rounding)


def _transposed_convolution(x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """An ordinary convolution, by the mirrored kernel, of the input with zeros put between."""
    *per_axis, is_transposed, extra, groups = settings
    rank = w.ndim - 2
    if not is_transposed or rank > 2 or not x.is_floating_point() or not x.numel():
        return NotImplemented
    stride, padding, dilation, extra = (list(s) * (rank // len(s)) for s in (*per_axis, extra))
    spread = x.new_zeros(
        *x.shape[:2], *((n - 1) * step + 1 for n, step in zip(x.shape[2:], stride, strict=True))
    )
    spread[(..., *(slice(None, None, step) for step in stride))] = x
    margins: list[int] = []
    for axis in reversed(range(rank)):
        margin = dilation[axis] * (w.shape[2 + axis] - 1) - padding[axis]
        margins += margin, margin + extra[axis]
    mirrored = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip([2, 3][:rank])
    padded = aten.constant_pad_nd(spread, margins)
    return aten.convolution(padded, mirrored, bias, [1], [0], dilation, False, [0], groups)


def _into_view(view: Any) -> Callable[..., Tensor]:
    def scatter(x: Tensor, source: Tensor, *args: Any) -> Tensor:
        view(result := x.clone(), *args).copy_(source)
        return result

    return scatter


def _rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: None = None) -> Tensor:
    return aten.rms_norm(x, shape, weight, torch.finfo(torch.float32).eps)


_OWN: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten.convolution.default: _transposed_convolution,
    aten.__lshift__.Scalar: torch.bitwise_left_shift,
    aten.__lshift__.Tensor: torch.bitwise_left_shift,
    aten.__rshift__.Scalar: torch.bitwise_right_shift,
    aten.__rshift__.Tensor: torch.bitwise_right_shift,
    aten.take.default: lambda x, index: x.reshape(-1)[index.reshape(-1)].view(index.shape),
    aten.index_put_.default: _index_put_,
    aten.scatter_reduce_.two: _scatter_reduce_,
    aten.index_add_.default: lambda x, dim, index, source, *, alpha=1: x.index_add_(
        dim, index, source * alpha
    ),
    aten.slice_scatter.default: _into_view(aten.slice),
    aten.select_scatter.default: _into_view(aten.select),
    aten.diagonal_scatter.default: _into_view(aten.diagonal),
    aten.copy.default: lambda x, source, *_: torch.empty_like(x).copy_(source),
    aten._unsafe_index_put.default: aten.index_put,
    aten.rms_norm.default: _rms_norm,
}


@functools.cache
def _torchs() -> dict[Any, Callable[..., Any]]:
    return {**decomposition_table, **core_aten_decompositions()}


def decomposes_wrongly(op: Any, x: Any) -> bool:
    """Eager PyTorch interpolates integers in fixed point, and its decompositions in floats."""
    is_smooth = op.__name__.startswith(("upsample_bi", "upsample_linear", "upsample_tri"))
    return is_smooth and not x.is_floating_point()


def own_decomposition(op: Any) -> Callable[..., Any] | None:
    """A decomposition takes the op's arguments, and may decline them with `NotImplemented`."""
    name = op.overloadpacket.__name__
    if op.namespace == "aten" and name in _SCATTERS and not _outs(op):
        in_place = getattr(aten, f"{name}_")
        return lambda x, *args, **kwargs: in_place(x.clone(), *args, **kwargs)
    return _OWN.get(op)


def decomposition(op: Any) -> Callable[..., Any] | None:
    """For an op that is not composite, and has no `own_decomposition`."""
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op.namespace != "aten":
        return None
    name = op.overloadpacket.__name__
    if _outs(op):
        return functools.partial(_write_outs, op)
    functional = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if op._schema.is_mutable and functional != name and hasattr(aten, functional):
        return lambda x, *args, **kwargs: x.copy_(getattr(aten, functional)(x, *args, **kwargs))
    return _torchs().get(op)


def _outs(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _write_outs(op: Any, *args: Any, **kwargs: Any) -> Any:
    outs = [kwargs.pop(name) for name in _outs(op)]
    functional = op.overloadpacket(*args, **kwargs)
    results = functional if isinstance(functional, tuple | list) else [functional]
    # Whether `out` also chooses the type in which to compute differs from op to op.
    if any((o.shape, o.dtype) != (r.shape, r.dtype) for o, r in zip(outs, results, strict=True)):
        return NotImplemented
    written = tuple(out.copy_(result) for out, result in zip(outs, results, strict=True))
    return written if len(written) > 1 else written[0]
