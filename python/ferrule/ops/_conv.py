"""The convolution op, with an optional batch norm, shortcut and activation after it."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ferrule._core import CommandBuffer, Param
from ferrule._runtime.arrays import Tensor
from ferrule.ops._checks import MAX_ELEMENTS, Checker, Shape
from ferrule.ops._conv_launches import ConvProblem, Window, launch_conv
from ferrule.ops._helpers import ACTIVATIONS, PRECISIONS
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan, planned

_PerAxis: TypeAlias = int | tuple[int, ...]


class _Settings(NamedTuple):
    """The op's integers, as the call gave them."""

    stride: _PerAxis
    padding: _PerAxis
    dilation: _PerAxis
    groups: int


def conv(
    cb: CommandBuffer,
    x: Tensor,
    w: Tensor,
    out: Tensor,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    bias: Tensor | None = None,
    batch_norm: tuple[Tensor, Tensor, Tensor | None, Tensor | None] | None = None,
    eps: float | Param = 1e-5,
    shortcut: Tensor | None = None,
    activation: str | None = None,
    precision: str = "exact",
) -> None:
    """Convolves along one axis or two, as PyTorch's `conv1d` and `conv2d` do.

    With every option, `out = activation(batch_norm(conv(x, w) + bias) + shortcut)`. The sums are
    f32. Any view will do, and the fastest have their channels last in memory, as
    `t.permute(0, 3, 1, 2)` of a contiguous (batch, height, width, channels) has.

    Args:
        cb: The command buffer to record into.
        x: Floats of shape (batch, channels, width) or (batch, channels, height, width).
        w: Floats of shape (out_channels, channels / groups, ...), where the rest is the window's
            size along each spatial axis.
        out: Floats of shape (batch, out_channels, ...). A spatial axis has the length
            `(length + 2 * padding - dilation * (size - 1) - 1) // stride + 1`. It may overlap no
            input but `shortcut`.
        stride: The distance between windows. This and the next two are each an int, or a tuple
            with one for each spatial axis.
        padding: The zeros that are added at both ends of an axis.
        dilation: The distance between the elements of a window.
        groups: Divides the channels and the output channels into this many separate convolutions.
        bias: Floats of shape (out_channels,).
        batch_norm: `(mean, variance, weight, bias)`, each floats of shape (out_channels,), which
            turn `y` into `(y - mean) / sqrt(variance + eps) * weight + bias`. The last two may be
            None.
        eps: The batch norm's `eps`, at least 0.
        shortcut: Floats with the shape of `out`. It may be `out` itself, but may not overlap `out`
            in any other way.
        activation: "silu", "gelu", "gelu_tanh" for GELU's tanh approximation, "relu" or None.
        precision: "exact", or "fast" to allow operands to be rounded to 16 bits, as in `matmul`.

    Raises:
        BindError: A tensor breaks these rules, the window is larger than the padded input, a number
            is out of range, or `activation` or `precision` is unknown.

    Example:
        >>> x, w = dev.tensor([[[1.0, 2.0, 3.0, 4.0]]]), dev.tensor([[[1.0, 0.0, -1.0]]])
        >>> out = dev.zeros((1, 1, 4))
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.conv(cb, x, w, out, padding=1)
        >>> out.numpy().tolist()
        [[[-2.0, -2.0, -2.0, 3.0]]]
    """
    settings = _settings(
        _per_axis("stride", stride),
        _per_axis("padding", padding),
        _per_axis("dilation", dilation),
        _integer("groups", groups, "an int"),
    )
    norm = (None,) * 4 if batch_norm is None else _norm_vectors(batch_norm)
    operands = x, w, out, bias, *norm, eps, shortcut
    _record_conv(cb, *operands, settings=settings, activation=activation, precision=precision)


# A plan's key holds a tuple by its identity, so equal settings must be one object.
_settings = functools.lru_cache(maxsize=1024)(_Settings)


def _integer(name: str, value: Any, rule: str = "an int or a tuple of ints") -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"ops.conv: {name} must be {rule}, not {value!r}") from None


def _per_axis(name: str, value: Any) -> _PerAxis:
    if isinstance(value, tuple | list):
        return tuple(_integer(f"each {name}", each, "an int") for each in value)
    return _integer(name, value)


def _norm_vectors(given: Any) -> Sequence[Any]:
    is_four = isinstance(given, tuple | list) and len(given) == 4
    if not is_four or given[0] is None or given[1] is None:
        raise TypeError(
            "ops.conv: batch_norm must be None or a tuple (mean, variance, weight, bias), in which "
            "only weight and bias may be None"
        )
    return tuple(given)


@planned("conv")
def _record_conv(
    plan: Plan,
    x: Tensor,
    w: Tensor,
    out: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: Scalar,
    shortcut: Tensor | None,
    *,
    settings: _Settings,
    activation: str | None,
    precision: str,
) -> None:
    check = plan.check
    _check_operands(check, x, w, settings.groups)
    window = _window(check, x.shape[2:], w.shape[2:], settings)
    shape = len(x), len(w), *window.places[4 - x.ndim :]
    vectors = [bias, mean, variance, norm_weight, norm_bias]
    names = "bias", *(f"batch_norm's {name}" for name in ("mean", "variance", "weight", "bias"))
    for name, vector in zip(names, vectors, strict=True):
        if vector is not None:
            check.input(name, vector, (len(w),))
    check.number("eps", eps, least=0)
    if shortcut is not None:
        check.input("shortcut", shortcut, shape)
    check.choice("activation", activation, (*ACTIVATIONS, None))
    check.choice("precision", precision, PRECISIONS)
    check.output("out", out, shape, in_place=["shortcut"])
    if not out.size:
        return
    problem = ConvProblem(
        x=_with_height(x),
        w=_with_height(w),
        out=_with_height(out),
        window=window,
        groups=settings.groups,
        vectors=vectors,
        eps=0.0 if variance is None else eps,
        shortcut=None if shortcut is None else _with_height(shortcut),
        activation=activation,
        precision=precision,
    )
    launch_conv(plan, problem)


def _with_height(t: Tensor) -> Tensor:
    return t if t.ndim == 4 else t[:, :, None]


def _check_operands(check: Checker, x: Tensor, w: Tensor, groups: int) -> None:
    if len(check.input("x", x)) not in (3, 4):
        raise check.error(
            f"x has shape {x.shape}; it must be (batch, channels, width) or "
            "(batch, channels, height, width)"
        )
    window = "window_width" if x.ndim == 3 else "window_height, window_width"
    check.input("w", w, f"out_channels, channels / groups, {window}")
    if groups < 1:
        raise check.error(f"groups is {groups}; it must be at least 1")
    if len(w) % groups:
        raise check.error(f"groups is {groups}; it must divide the {len(w)} output channels of w")
    if x.shape[1] != w.shape[1] * groups:
        raise check.error(
            f"x has shape {x.shape} and w {w.shape}; with groups={groups}, x must have "
            f"{w.shape[1] * groups} channels, on its second axis"
        )
    if 0 in w.shape[2:]:
        raise check.error(f"w has shape {w.shape}; each side of its window must be at least 1")


def _window(check: Checker, lengths: Shape, sizes: Shape, settings: _Settings) -> Window:
    """Checks the settings for each spatial axis. A missing height is 1."""
    rank = len(lengths)
    strides = _for_each_axis(check, "stride", settings.stride, rank, least=1)
    paddings = _for_each_axis(check, "padding", settings.padding, rank, least=0)
    dilations = _for_each_axis(check, "dilation", settings.dilation, rank, least=1)
    axes = [(1, 1, 1, 0, 1)] * (2 - rank)
    for name, length, size, stride, padding, dilation in zip(
        ("height", "width")[-rank:], lengths, sizes, strides, paddings, dilations, strict=True
    ):
        padded, span = length + 2 * padding, dilation * (size - 1) + 1
        if padded > MAX_ELEMENTS:
            raise check.error(
                f"the {name} of x is {padded} with its padding, and the limit is {MAX_ELEMENTS}; "
                "use less padding"
            )
        if span > padded:
            raise check.error(
                f"the window's {name} is {span} with its dilation, and that of x only {padded} "
                "with its padding; use more padding or a smaller window"
            )
        axes.append(((padded - span) // stride + 1, size, stride, padding, dilation))
    return Window(*zip(*axes, strict=True))


def _for_each_axis(check: Checker, name: str, value: _PerAxis, rank: int, least: int) -> Shape:
    values = value if isinstance(value, tuple) else (value,) * rank
    if len(values) != rank:
        raise check.error(
            f"{name} is {value}; it must be an int, or have one for each of the {rank} spatial "
            "axes of x"
        )
    if not all(least <= each <= MAX_ELEMENTS for each in values):
        raise check.error(f"{name} is {value}; it must be from {least} to {MAX_ELEMENTS}")
    return values
