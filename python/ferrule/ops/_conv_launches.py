"""Plans a convolution: its kernel, the copies that pay, and their dispatches."""

import math
from typing import NamedTuple, TypeAlias

from ferrule._dtypes import f32
from ferrule._runtime.arrays import Tensor
from ferrule.ops import _conv_kernels as kernels
from ferrule.ops._checks import MAX_ELEMENTS
from ferrule.ops._conv_kernels import LANES, PIXELS_PER_THREAD
from ferrule.ops._conv_tilings import TILINGS
from ferrule.ops._dispatches import GroupDispatch, ThreadDispatch, ceil_div
from ferrule.ops._elementwise import cast_dispatch
from ferrule.ops._operands import Scalar
from ferrule.ops._packing import can_be_viewed, launch_copy, packed, viewed_or_packed
from ferrule.ops._plans import Plan
from ferrule.ops._tile_products import has_aligned_rows
from ferrule.ops._tilings import Product, Tiling

# Patches are unfolded and multiplied a part at a time. A part may have this many bytes if the
# operands are large too, and the lesser number in any case.
MAX_PATCH_BYTES, _MODEST_PATCH_BYTES = 32 << 20, 1 << 20
_MOST_DIRECT_CHANNELS = 8  # a group with so few output channels would leave most of a tile empty
_FEWEST_GATHERED_CHANNELS = 24  # with fewer, most of each tap's step would be padding

Pair: TypeAlias = tuple[int, int]


class Window(NamedTuple):
    """How a window goes over an image, down and across. Kernels take the numbers in this order."""

    places: Pair  # the output's height and width
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def numbers(self) -> list[int]:
        return [number for pair in self for number in pair]


class ConvProblem(NamedTuple):
    """The arguments of `ops.conv`, with two spatial axes. `out` is not empty."""

    x: Tensor
    w: Tensor
    out: Tensor
    window: Window
    groups: int
    vectors: list[Tensor | None]  # the bias, and then the batch norm's four
    eps: Scalar | float
    shortcut: Tensor | None
    activation: str | None
    precision: str

    @property
    def pixels(self) -> int:
        return len(self.out) * math.prod(self.window.places)

    @property
    def terms(self) -> int:
        return math.prod(self.w.shape[1:])

    @property
    def compiled_activation(self) -> str | None:
        """The kernels' constant. They apply ReLU by a run-time `floor`."""
        return None if self.activation == "relu" else self.activation

    def epilogue(self, shortcut: Tensor, out: Tensor) -> list[Tensor | Scalar | float]:
        """The kernels' arguments from `bias` to `floor`."""
        # An absent vector takes a present one's type, so that the two cases share a kernel.
        model = next((t for t in self.vectors if t is not None), self.out[0, :, 0, 0])
        vectors = (model[:0] if t is None else t for t in self.vectors)
        return [*vectors, shortcut, out, self.eps, 0.0 if self.activation == "relu" else -math.inf]


def launch_conv(plan: Plan, p: ConvProblem) -> None:
    has_small_groups = p.groups > 1 and len(p.w) // p.groups <= _MOST_DIRECT_CHANNELS
    if has_small_groups or not p.x.size:
        return _launch_direct(plan, p)
    out, shape = _channels_last(p.out), (p.pixels, len(p.w))
    written = out if can_be_viewed(out, shape) else plan.scratch(out.shape, out.dtype)
    shortcut = written.reshape(shape)[:0]
    if p.shortcut is not None:
        shortcut = viewed_or_packed(plan, _channels_last(p.shortcut), shape)
    _launch_tiles(plan, p, _by_group(shortcut, p), _by_group(written.reshape(shape), p))
    if written is not out:
        launch_copy(plan, written, out, None)


def _channels_last(t: Tensor) -> Tensor:
    return t.permute(0, 2, 3, 1)


def _by_group(matrix: Tensor, p: ConvProblem) -> Tensor:
    """(pixels, channels) as (groups, pixels, channels of a group)."""
    pixels, channels = matrix.shape
    return matrix.reshape(pixels, p.groups, channels // p.groups).permute(1, 0, 2)


def _workgroup_size(plan: Plan) -> int:
    """For the kernels whose SIMD groups work each on its own."""
    return LANES if plan.device._traits.serial_workgroups else 4 * LANES


def _launch_direct(plan: Plan, p: ConvProblem) -> None:
    x, w, out = map(_channels_last, (p.x, p.w, p.out))
    shortcut = out[:0] if p.shortcut is None else _channels_last(p.shortcut)
    size, (batch, height, width, channels) = _workgroup_size(plan), out.shape
    kernel = kernels.conv_direct.specialize(
        is_depthwise=p.groups == channels == p.x.shape[1],
        activation=p.compiled_activation,
        workgroup_size=size,
    )
    window = p.window
    args = [x, w, *p.epilogue(shortcut, out), *window.stride, *window.padding, *window.dilation]
    threads = (
        batch * height * ceil_div(width, PIXELS_PER_THREAD) * ceil_div(channels, LANES) * LANES
    )
    if threads > MAX_ELEMENTS:
        raise plan.check.error(
            f"out has shape {p.out.shape}, for which groups so small need {threads} threads, and "
            f"the limit is {MAX_ELEMENTS}; work on slices of it"
        )
    work = threads * PIXELS_PER_THREAD * p.terms
    plan.launch(
        GroupDispatch(kernel, [*args, channels // p.groups], ceil_div(threads, size), work=work)
    )


# Tiles


def _tiling(plan: Plan, p: ConvProblem, pixels: int, channels: int) -> Tiling:
    device = plan.device
    product = Product(
        batch=p.groups,
        rows=pixels,
        columns=len(p.w) // p.groups,
        depth=p.terms,
        x=p.x.dtype,
        w=p.w.dtype.name,
        out=p.out.dtype,
        normed=False,
        gated=False,
        precision=p.precision,
        method=device._tile_method,
        compute_units=device.limits.compute_units,
    )
    return TILINGS[device.backend](product, channels)


def _launch_tiles(plan: Plan, p: ConvProblem, shortcut: Tensor, out: Tensor) -> None:
    """Gathers from x where that needs no more copying than to unfold x does.

    A gather needs the channels last in both operands. Patches can follow the weights' order.
    """
    channels, taps = p.w.shape[1], math.prod(p.window.size)
    tiling = _tiling(plan, p, p.pixels, channels)
    x, w = _channels_last(p.x), _channels_last(p.w)
    x_shape = math.prod(x.shape[:-1]), x.shape[-1]
    w_rows, plain_rows = (_rows(t, (len(w), p.terms), tiling) for t in (w, p.w))
    x_rows = _rows(x, x_shape, tiling)

    is_aligned = not any(channels * t.dtype.itemsize % tiling.alignment for t in (x, w))
    can_gather = is_aligned and (taps == 1 or channels >= _FEWEST_GATHERED_CHANNELS)
    copied_to_gather = x.size * (x_rows is None) + w.size * (w_rows is None)
    copied_to_unfold = p.groups * p.pixels * p.terms + w.size * (w_rows is plain_rows is None)
    if can_gather and copied_to_gather <= copied_to_unfold:
        if x_rows is None:
            x_rows = _copied(plan, x).reshape(x_shape)
        if w_rows is None:
            w_rows = _unfolded_weights(plan, p.w, p.terms)
        image = x.shape[1], x.shape[2]
        _multiply(plan, p, tiling, _by_group(x_rows, p), w_rows, shortcut, out, image, p.window)
        return

    is_plain = w_rows is None and plain_rows is not None
    columns = ceil_div(p.terms, LANES) * LANES
    w_rows = plain_rows if is_plain else w_rows
    if w_rows is None:
        w_rows = _unfolded_weights(plan, p.w, columns)
    room = min(max(2 * p.out.nbytes, p.w.nbytes, _MODEST_PATCH_BYTES), MAX_PATCH_BYTES)
    parts = ceil_div(p.groups * p.pixels * columns * x.dtype.itemsize, room)
    most = ceil_div(p.pixels, parts)
    tiling = _tiling(plan, p, most, columns)
    memory = plan.scratch((p.groups * most * columns,), x.dtype)
    for first in range(0, p.pixels, most):
        count, part = min(most, p.pixels - first), (slice(None), slice(first, first + most))
        patches = memory[: p.groups * count * columns].reshape(p.groups, count, columns)
        _launch_unfold(plan, p.x, patches, first, p.window, is_plain)
        image = 1, count
        _multiply(plan, p, tiling, patches, w_rows, shortcut[part], out[part], image, Window(image))


def _rows(t: Tensor, shape: Pair, tiling: Tiling) -> Tensor | None:
    """`t` as a matrix, if it can be viewed as one whose tiles load fast."""
    rows = t.reshape(shape) if can_be_viewed(t, shape) else None
    return rows if rows is not None and has_aligned_rows(rows, tiling.alignment) else None


def _copied(plan: Plan, t: Tensor) -> Tensor:
    if not t.is_contiguous:
        return packed(plan, t)
    copy = plan.scratch(t.shape, t.dtype)
    plan.launch(cast_dispatch(t, copy, None))
    return copy


def _unfolded_weights(plan: Plan, w: Tensor, columns: int) -> Tensor:
    """Rows of weights with the channels last. Each filter is an image with one window."""
    rows = plan.scratch((len(w), columns), w.dtype)
    window = Window(places=(1, 1), size=(w.shape[2], w.shape[3]))
    _launch_unfold(plan, w, rows[None], 0, window, is_plain=False)
    return rows


def _launch_unfold(
    plan: Plan, x: Tensor, patches: Tensor, first: int, window: Window, is_plain: bool
) -> None:
    """A patch has its channels last, or first if it `is_plain`."""
    groups, pixels, columns = patches.shape
    pitches = (math.prod(window.size), 1) if is_plain else (1, x.shape[1] // groups)
    size = _workgroup_size(plan)
    share, held = (64, 1) if plan.device._traits.serial_workgroups else (16, 8)
    kernel = kernels.unfold.specialize(share=share, held=held, workgroup_size=size)
    threads = groups * ceil_div(pixels, share) * ceil_div(columns, LANES) * LANES
    args = [x, patches, first, *window.numbers(), *pitches]
    plan.launch(GroupDispatch(kernel, args, ceil_div(threads, size), work=threads * share))


def _multiply(
    plan: Plan,
    p: ConvProblem,
    tiling: Tiling,
    x: Tensor,
    w_rows: Tensor,
    shortcut: Tensor,
    out: Tensor,
    image: Pair,
    window: Window,
) -> None:
    """`x`, `shortcut` and `out` are by group. `image` is the height and width of x."""
    (groups, pixels, columns), taps = out.shape, math.prod(window.size)
    by_tap = taps > 1 and x.shape[2] % tiling.depth > 0
    w = w_rows.reshape(groups, columns, taps if by_tap else 1, -1).permute(0, 2, 1, 3)
    all_steps = taps * ceil_div(x.shape[2], tiling.depth)
    steps = ceil_div(all_steps, tiling.splits)
    splits = ceil_div(all_steps, steps)
    kernel = kernels.conv.specialize(
        tile=(tiling.rows, tiling.columns, tiling.depth),
        operand=tiling.operand,
        run=tiling.run,
        stages=tiling.stages,
        prefetches=not plan.device._traits.serial_workgroups,
        gathers=window != Window(image),
        by_tap=by_tap,
        is_split=splits > 1,
        activation=None if splits > 1 else p.compiled_activation,
        workgroup_size=tiling.threads,
    )
    sums = plan.scratch((groups * splits, pixels, columns), f32) if splits > 1 else out
    args = [x, w, *p.epilogue(shortcut, sums), *image, *window.numbers(), splits, steps]
    tiles = groups * splits * ceil_div(pixels, tiling.rows) * ceil_div(columns, tiling.columns)
    work = tiles * steps * tiling.rows * tiling.columns * tiling.depth
    plan.launch(GroupDispatch(kernel, args, tiles, work=work))
    if splits > 1:
        parts = sums.reshape(groups, splits, pixels, columns).permute(1, 0, 2, 3)
        kernel = kernels.conv_add_splits.specialize(activation=p.compiled_activation)
        plan.launch(ThreadDispatch(kernel, [parts, *p.epilogue(shortcut, out)], out.size))
