"""The kernels of `conv`. A convolution along one axis has a height of 1.

`conv` is a matrix product on tiles whose left operand is never stored (implicit GEMM). Its rows are
the output's pixels, and for each *tap* of the window it gathers the pixels of x that the tap meets.

A model has many kinds of convolution, and each distinct kernel must be compiled. So the window and
most of the epilogue are run-time values, and an absent vector or shortcut is an empty array.

The kernels have no bounds checks: tiles are clipped, and every other index is tested or follows
from shapes that the op has checked. Division is unsigned, which is several times shorter.
"""

from typing import Any, Literal, TypeAlias

from ferrule._dtypes import DType, f32, i32, u32, u64
from ferrule._lang import intrinsics as fr
from ferrule._lang import tile_intrinsics as tiles
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._helpers import RUN, activate, carry
from ferrule.ops._tile_matmul import multiply_add, sum_of_splits

_Vector: TypeAlias = In[Any]  # with an element for each output channel, or empty
_Matrices: TypeAlias = In[Any, Literal[3]]  # (groups, pixels, channels of a group)
_Images: TypeAlias = In[Any, Literal[4]]

LANES = 32
PIXELS_PER_THREAD = 4  # of `conv_direct`
_LINE = 128  # the bytes that one prefetch brings


@func
def _divided(a: Any, b: Any) -> Any:
    """`divmod` of numbers, or of a tile and a number, that are not negative."""
    quotient = i32(u32(a) // u32(b))
    return quotient, a - quotient * b


@func
def _divisor(b: Any) -> Any:
    """For `_divided_by`: a number and its reciprocal in fixed point, rounded down."""
    return b, u32(2**32 - 1) // u32(b)


@func
def _divided_by(a: Any, divisor: Any) -> Any:
    """`_divided` for a loop. A GPU has no divider, and would find the reciprocal at each step."""
    b, reciprocal = divisor
    quotient = i32(u64(u32(a)) * u64(reciprocal) >> 32)  # at most 1 too small
    quotient += a - quotient * b >= b
    return quotient, a - quotient * b


@func
def _parts(length: Any, each: int) -> Any:
    return i32(u32(length + each - 1) // each)


@func
def _is_within(index: Any, length: Any) -> Any:
    return u32(index) < u32(length)


@func
def _element(vector: Any, channel: Any, absent: float) -> Any:
    return f32(vector[channel]) if len(vector) else absent


@func
def _scale_and_shift(vectors: Any, eps: Any, channel: Any) -> Any:
    """The bias and the batch norm of a channel, as `sum * scale + shift`."""
    bias, mean, variance, norm_weight, norm_bias = vectors
    offset = _element(bias, channel, 0.0) - _element(mean, channel, 0.0)
    spread = _element(variance, channel, 1.0) + eps
    weight, shift = _element(norm_weight, channel, 1.0), _element(norm_bias, channel, 0.0)
    scale = weight / fr.sqrt(spread)
    return scale, offset * scale + shift


@func
def _activated(value: Any, floor: Any, activation: str | None) -> Any:
    """`floor` is 0 for ReLU, which so needs no kernel of its own, and otherwise -inf."""
    if activation is None:
        return floor if value < floor else value
    return activate(value, activation)


@op_kernel(checked=False)
def conv(
    x: _Matrices,
    w: In[Any, Literal[4]],
    bias: _Vector,
    mean: _Vector,
    variance: _Vector,
    norm_weight: _Vector,
    norm_bias: _Vector,
    shortcut: _Matrices,
    out: Out[Any, Literal[3]],
    eps: f32,
    floor: f32,
    height: i32,
    width: i32,
    out_height: i32,
    out_width: i32,
    window_height: i32,
    window_width: i32,
    stride_y: i32,
    stride_x: i32,
    padding_y: i32,
    padding_x: i32,
    dilation_y: i32,
    dilation_x: i32,
    splits: i32,
    steps: i32,
    *,
    tile: tuple[int, int, int],
    operand: DType,
    run: int,
    stages: int | None,
    prefetches: bool,
    gathers: bool,
    by_tap: bool,
    is_split: bool,
    activation: str | None,
    workgroup_size: int,
) -> None:
    """A workgroup computes one tile of one group's output, from `steps` steps of each sum.

    `w` is (groups, 1, out channels, taps * channels), along which a window then moves evenly. If a
    tap's channels are not whole steps, it is `by_tap`: (groups, taps, out channels, channels).
    Unless it `gathers`, each output pixel meets only the same pixel of x. If `is_split`, `out`
    takes the partial sums, as (groups * splits, pixels, out channels).
    """
    tile_rows, tile_columns, depth = tile
    _, pixels, columns = out.shape
    rest, left = _divided(fr.group_id(), _parts(columns, tile_columns))
    part, top = _divided(rest, _parts(pixels, tile_rows))
    top, left = top * tile_rows, left * tile_columns
    group, split = _divided(part, splits) if is_split else (part, 0)
    steps_per_tap = _parts(x.shape[2], depth)
    first = split * steps
    end = min(first + steps, window_height * window_width * steps_per_tap)

    pixel = top + tiles.tile_index((tile_rows, 1), 0)
    line, out_x = _divided(pixel, out_width)
    image, out_y = _divided(line, out_height)
    corner_y = out_y * stride_y - padding_y if pixel < pixels else height
    corner_x = out_x * stride_x - padding_x
    corner = (image * height + corner_y) * width + corner_x
    tap_divisor, line_divisor = _divisor(steps_per_tap), _divisor(window_width)

    vectors = bias, mean, variance, norm_weight, norm_bias
    if prefetches and not by_tap and top == 0:
        _prefetch_rows(w, group, left, tile_columns, first * depth, end * depth, workgroup_size)
    if prefetches and fr.local_id() < tile_columns:
        for n in range(len(vectors)):
            fr.prefetch(vectors[n], group * columns + left + fr.local_id())
    if not is_split:
        factors = fr.shared(f32, (2, tile_columns))
        for done in range(0, tile_columns, workgroup_size):
            own = done + fr.local_id()
            if own < tile_columns:
                channel = group * columns + min(left + own, columns - 1)
                factors[0, own], factors[1, own] = _scale_and_shift(vectors, eps, channel)

    tiles.tile_stages(stages)
    shape = tile_rows, tile_columns
    sums, totals = tiles.tile(shape, 0.0), tiles.tile(shape, 0.0)
    for step in range(first, end):
        tap, within = _divided_by(step, tap_divisor)
        tap_y, tap_x = _divided_by(tap, line_divisor)
        down, right = tap_y * dilation_y, tap_x * dilation_x
        is_inside = _is_within(corner_y + down, height) and _is_within(corner_x + right, width)
        met = corner + (down * width + right) if is_inside else -1
        at = (group, met, within * depth) if gathers else (group, top, step * depth)
        xs = operand(tiles.tile_load(x, at, (tile_rows, depth)))
        place = (group, tap, left, within * depth) if by_tap else (group, 0, left, step * depth)
        ws = operand(tiles.tile_load(w, place, (tile_columns, depth)))
        sums = multiply_add(xs, ws, sums, False, run)
        if run == 1 or (run > 1 and step % run == run - 1):
            totals, sums = carry(totals, sums)
    result = totals + sums if run else sums

    if not is_split:
        scale = tiles.tile_load(factors, (0, 0), (1, tile_columns))
        shift = tiles.tile_load(factors, (1, 0), (1, tile_columns))
        result = result * scale + shift
        if shortcut.shape[1]:
            result += f32(tiles.tile_load(shortcut, (group, top, left), shape))
        result = _activated(result, floor, activation)
    tiles.tile_store(out, (part, top, left), result)


@func
def _prefetch_rows(
    w: Any, group: Any, top: Any, count: int, first: Any, end: Any, threads: int
) -> None:
    """Starts the weights on their way while an earlier kernel still computes x."""
    per_line, sharing = _LINE // w.dtype.itemsize, max(threads // count, 1)
    for own in range(fr.local_id(), count * sharing, threads):
        for k in range(first + own % sharing * per_line, end, sharing * per_line):
            fr.prefetch(w, (group, 0, top + own // sharing, k))


@op_kernel(checked=False)
def conv_add_splits(
    parts: In[f32, Literal[4]],
    bias: _Vector,
    mean: _Vector,
    variance: _Vector,
    norm_weight: _Vector,
    norm_bias: _Vector,
    shortcut: _Matrices,
    out: Out[Any, Literal[3]],
    eps: f32,
    floor: f32,
    *,
    activation: str | None,
) -> None:
    """A thread adds one element's partial sums, in order, and applies the epilogue."""
    _, pixels, columns = out.shape
    line, column = _divided(fr.global_id(), columns)
    group, pixel = _divided(line, pixels)
    vectors = bias, mean, variance, norm_weight, norm_bias
    added = f32(shortcut[group, pixel, column]) if shortcut.shape[1] else 0.0
    scale, shift = _scale_and_shift(vectors, eps, group * columns + column)
    total = sum_of_splits(parts, 0, parts.shape[0], group, pixel, column)
    out[group, pixel, column] = _activated(total * scale + shift + added, floor, activation)


@op_kernel(checked=False)
def unfold(
    x: _Images,
    patches: Out[Any, Literal[3]],
    first_pixel: i32,
    out_height: i32,
    out_width: i32,
    window_height: i32,
    window_width: i32,
    stride_y: i32,
    stride_x: i32,
    padding_y: i32,
    padding_x: i32,
    dilation_y: i32,
    dilation_x: i32,
    channel_pitch: i32,
    tap_pitch: i32,
    *,
    share: int,
    held: int,
    workgroup_size: int,
) -> None:
    """Writes the window of each output pixel from `first_pixel` on as a row (im2col).

    `x` is (batch, channels, height, width), and `patches` is (groups, pixels, terms). The pitches
    give the order of a row's terms, after which come zeros. A thread fills one column of `share`
    rows, with `held` loads in flight.
    """
    groups, pixels, columns = patches.shape
    _, all_channels, height, width = x.shape
    channels, taps = _divided(all_channels, groups)[0], window_height * window_width
    rest, column = _own_place(columns, workgroup_size)
    group, top = _divided(rest, _parts(pixels, share))
    top *= share
    if group >= groups or column >= columns:
        return
    channel = group * channels + _divided(_divided(column, channel_pitch)[0], channels)[1]
    tap_y, tap_x = _divided(_divided(_divided(column, tap_pitch)[0], taps)[1], window_width)
    down, right = tap_y * dilation_y - padding_y, tap_x * dilation_x - padding_x
    is_term = column < channels * taps

    line, out_x = _divided(first_pixel + top, out_width)
    image, out_y = _divided(line, out_height)
    values = fr.local(x.dtype, held)
    for first in range(top, min(top + share, pixels), held):
        for n in range(held):
            at_y, at_x = out_y * stride_y + down, out_x * stride_x + right
            is_inside = is_term & _is_within(at_y, height) & _is_within(at_x, width)
            # Clamped, so that no branch comes between the loads.
            at = min(image, x.shape[0] - 1), channel, at_y * is_inside, at_x * is_inside
            value = x[at]
            values[n] = value if is_inside else x.dtype(0)
            out_x += 1
            out_y += out_x == out_width
            image += out_y == out_height
            out_x, out_y = out_x * (out_x < out_width), out_y * (out_y < out_height)
        for n in range(held):
            if first + n < pixels:
                patches[group, first + n, column] = values[n]


@func
def _own_place(width: Any, workgroup_size: int) -> Any:
    """This thread's row and column, in a grid whose rows have whole SIMD groups for `width`."""
    # The CPU loads whole vectors only by an index that visibly counts the threads.
    is_alone = workgroup_size == LANES
    within, lane = (0, fr.local_id()) if is_alone else (fr.local_id() // LANES, fr.lane_id())
    row, block = _divided(fr.group_id() * (workgroup_size // LANES) + within, _parts(width, LANES))
    return row, block * LANES + lane


@op_kernel(checked=False)
def conv_direct(
    x: _Images,
    w: _Images,
    bias: _Vector,
    mean: _Vector,
    variance: _Vector,
    norm_weight: _Vector,
    norm_bias: _Vector,
    shortcut: _Images,
    out: Out[Any, Literal[4]],
    eps: f32,
    floor: f32,
    stride_y: i32,
    stride_x: i32,
    padding_y: i32,
    padding_x: i32,
    dilation_y: i32,
    dilation_x: i32,
    out_channels_per_group: i32,
    *,
    is_depthwise: bool,
    activation: str | None,
    workgroup_size: int,
) -> None:
    """For groups too small for tiles. A thread computes one channel of a few adjacent pixels.

    The channels are the last axis of each tensor. If `is_depthwise`, each is a group.
    """
    batch, out_height, out_width, out_channels = out.shape
    _, height, width, _ = x.shape
    _, window_height, window_width, channels = w.shape
    rest, own = _own_place(out_channels, workgroup_size)
    line, left = _divided(rest, _parts(out_width, PIXELS_PER_THREAD))
    image, out_y = _divided(line, out_height)
    left *= PIXELS_PER_THREAD
    if image >= batch or own >= out_channels:
        return
    first_channel = own if is_depthwise else _divided(own, out_channels_per_group)[0] * channels

    sums, totals = fr.local(f32, PIXELS_PER_THREAD), fr.local(f32, PIXELS_PER_THREAD)
    for n in range(PIXELS_PER_THREAD):
        sums[n], totals[n] = 0.0, 0.0
    terms = 0
    for tap_y in range(window_height):
        at_y = out_y * stride_y - padding_y + tap_y * dilation_y
        for tap_x in range(window_width):
            for channel in range(1 if is_depthwise else channels):
                weight = f32(w[own, tap_y, tap_x, channel])
                for n in range(PIXELS_PER_THREAD):
                    at_x = (left + n) * stride_x - padding_x + tap_x * dilation_x
                    value = x.dtype(0)
                    if _is_within(at_y, height) & _is_within(at_x, width):
                        value = x[image, at_y, at_x, first_channel + channel]
                    sums[n] = fr.fma(f32(value), weight, sums[n])
                terms += 1
                if terms % RUN == 0:
                    for n in range(PIXELS_PER_THREAD):
                        totals[n], sums[n] = carry(totals[n], sums[n])

    scale, shift = _scale_and_shift((bias, mean, variance, norm_weight, norm_bias), eps, own)
    for n in range(PIXELS_PER_THREAD):
        if left + n < out_width:
            at = image, out_y, left + n, own
            added = f32(shortcut[at]) if shortcut.shape[0] else 0.0
            out[at] = _activated((totals[n] + sums[n]) * scale + shift + added, floor, activation)
