"""Finds the tokens of a row that top-k, top-p and min-p keep, in one workgroup and with no sort.

Each filter keeps the largest logits, so together they are one *cutoff*: the least `rank` that is
kept, and the last index that is kept at exactly that rank.

Top-k and top-p are both a weighted radix select: they find the token at which the total weight,
from the largest logit down, reaches a target. For top-k each token weighs 1. For top-p a token
weighs its probability in fixed point, so the order of the atomic additions changes no sum. A round
makes a histogram of an interval of ranks, and narrows the interval to one bin. Top-p then narrows
the indices of equal logits likewise.

Few passes read the whole row. The first filter runs on a sample, the largest logit of each of
`_CLASSES` sets of tokens, and its cutoff there is a lower bound that excludes most of the row. Once
an interval's tokens fit a list in shared memory, the later rounds read only the list.
"""

import math
from typing import Any

from ferrule._dtypes import f32, i32, u32
from ferrule._lang import intrinsics as fr
from ferrule._lang.kernel import func
from ferrule.ops._helpers import RUN, carry, group_max, group_sum

I32_MAX = 2**31 - 1
_LOWEST_RANK = -0x7F7FFFFF  # of the lowest finite f32
_BINS = 32 * 32
_LIST = 2048
_CLASSES = 1024
_WHOLE = 2.0**31  # the weight of the probability 1
_BOUND, _TOP_K, _TOP_P = range(3)  # the searches, in order


@func
def rank_of(score: float) -> Any:
    """An i32 that sorts as the score does, with NaN as the largest, as in NumPy."""
    bits = fr.bitcast(i32, score)
    return I32_MAX if fr.isnan(score) else -(bits & I32_MAX) if bits < 0 else bits


@func
def score_of(rank: int) -> Any:
    """The inverse of `rank_of`."""
    return -fr.bitcast(f32, -rank) if rank < 0 else fr.bitcast(f32, rank)


@func
def relative(logit: f32, largest: f32, temperature: f32) -> Any:
    """The logit's distance from the largest, over the temperature.

    Noise is added to this, because noise added to a large logit would be lost to rounding. The test
    for equality avoids the NaN of `inf - inf` and of `0 / 0`.
    """
    return 0.0 if logit == largest else (logit - largest) / temperature


@func
def cutoff(
    logits: Any,
    width: Any,
    temperature: f32,
    top_k: i32,
    top_p: float,
    min_p: f32,
    size: int,
    batch: int,
) -> Any:
    """The (rank, index) of the cutoff of this workgroup's row. The largest logit is always kept.

    The workgroup has `size` threads, each of which loads `batch` logits at once.
    """
    has_k, has_p = 0 < top_k < width, top_p < 1.0
    if not (temperature > 0.0 and (has_k or has_p or min_p > 0.0)):
        return -I32_MAX, I32_MAX
    row = logits, fr.group_id() * width, width, size, batch
    ranks, indices = fr.shared(i32, _LIST), fr.shared(i32, _LIST)
    top = _list_maxima(row, ranks, indices)
    largest = score_of(top)
    if not abs(largest) < math.inf:  # the row has no distribution to truncate
        return -I32_MAX, I32_MAX

    # The list has `listed` tokens, and serves an interval within these ranks.
    listed, listed_low, listed_high = _CLASSES, _LOWEST_RANK, top
    low, last = _LOWEST_RANK, width - 1
    goal, scale = u32(top_k), 0.0
    for search in range(_TOP_P + 1 if has_p else _TOP_K + 1 if has_k else 0):
        if search == _TOP_K:
            listed_low = I32_MAX  # the list has only the sample
            if not has_k:
                continue
        if search == (_TOP_P if has_k else _BOUND):
            total = _total_weight(row, score_of(low), largest, temperature)
            goal, scale = max(u32(fr.ceil(top_p * _WHOLE)), u32(1)), _WHOLE / total
            # All the tokens below this share together have less than what top-p drops.
            share = 0.5 * (1.0 - max(top_p, 0.0)) * total / width
            low = max(low, _least_rank(share, top, temperature))
        scales = largest, temperature, scale
        target, high, first = goal, top, 0
        while low < high or (search == _TOP_P and first < last):
            span, shift = u32(high - low if low < high else last - first), u32(0)
            while span >> shift >= _BINS:
                shift += 1
            uses_list = listed_low <= low and high <= listed_high
            interval = low, high, first, last, shift
            chosen, before, weight, found = _round(
                row, ranks, indices, listed if uses_list else -1, interval, scales, target
            )
            if not uses_list:
                listed, listed_low, listed_high = found, low if found <= _LIST else I32_MAX, high
            if chosen == _BINS:  # the whole interval is short of the target
                break
            skipped = chosen << shift
            extent = i32(min((u32(1) << shift) - 1, span - skipped))
            if low < high:
                high -= i32(skipped)
                low = high - extent
            else:
                first += i32(skipped)
                last = first + extent
            target -= before
            if weight < target + _weight(score_of(low), scales):  # the bin's last token is kept too
                break
    least = _least_rank(min_p, top, temperature) if min_p > 0.0 else low
    return max(low, least), last if least <= low else I32_MAX


@func
def _least_rank(share: f32, top: Any, temperature: f32) -> Any:
    """The least rank, up to `top`, of a token that is `share` times as likely as the likeliest."""
    largest, distance = score_of(top), fr.log(share)
    logit = fr.fma(distance, temperature, largest)
    rounded_down = relative(logit, largest, temperature) < distance
    return min(rank_of(logit) + (1 if rounded_down else 0), top)


@func
def _weight(logit: f32, scales: Any) -> Any:
    """A scale of 0 counts tokens."""
    largest, temperature, scale = scales
    if scale == 0.0:
        return u32(1)
    return u32(fr.rint(fr.exp(relative(logit, largest, temperature)) * scale))


@func
def _load_batch(row: Any, first: Any, end: Any, held: Any) -> None:
    """Loads a thread's next logits, all before the first is used. Past `end` they are -inf."""
    logits, start, _, size, batch = row
    if batch == 1:
        held[0] = logits[start + first]
        return
    for j in range(batch):
        held[j] = logits[start + min(first + j * size, end - 1)]
    for j in range(batch):
        held[j] = held[j] if first + j * size < end else -math.inf


@func
def _from_first_thread(value: Any) -> Any:
    """Makes a value that all threads have uniform, so that it may decide about barriers."""
    cell = fr.shared(value.dtype, 1)
    if fr.local_id() == 0:
        cell[0] = value
    fr.barrier()
    return cell[0]


@func
def _list_maxima(row: Any, ranks: Any, indices: Any) -> Any:
    """Lists the largest rank of each class of tokens, and returns the row's largest."""
    _, _, width, size, batch = row
    held, top = fr.local(f32, batch), -I32_MAX
    length = (width + _CLASSES - 1) // _CLASSES * size
    for part in range(_CLASSES // size):
        end, largest = min((part + 1) * length, width), -math.inf
        for first in range(part * length + fr.local_id(), end, size * batch):
            _load_batch(row, first, end, held)
            for j in range(batch):
                largest = max(largest, held[j])
        slot = part * size + fr.local_id()
        ranks[slot], indices[slot], top = rank_of(largest), 0, max(top, rank_of(largest))
    return _from_first_thread(group_max(top, size))


@func
def _total_weight(row: Any, least: f32, largest: f32, temperature: f32) -> Any:
    """The softmax's denominator over the logits from `least` up, summed in a fixed order."""
    _, _, width, size, batch = row
    held, total, part = fr.local(f32, batch), 0.0, 0.0
    for run in range(0, width, RUN * size):
        end = run + min(RUN * size, width - run)
        for first in range(run + fr.local_id(), end, size * batch):
            _load_batch(row, first, end, held)
            for j in range(batch):
                if held[j] >= least:
                    part += fr.exp(relative(held[j], largest, temperature))
        total, part = carry(total, part)
    return _from_first_thread(group_sum(total, size))


@func
def _tally(bins: Any, rank: Any, index: Any, interval: Any, scales: Any) -> Any:
    """Adds a token to its bin, if it lies in the interval. Returns whether it does."""
    low, high, first, last, shift = interval
    inside = low <= rank <= high and first <= index <= last
    if inside:
        bin = i32(u32(high - rank if low < high else index - first) >> shift)
        fr.atomic_add(bins, bin + (bin >> 5), _weight(score_of(rank), scales))
    return inside


@func
def _round(
    row: Any, ranks: Any, indices: Any, listed: Any, interval: Any, scales: Any, target: Any
) -> Any:
    """Makes the interval's histogram, from the list or, if `listed` is negative, from the row.

    Returns the bin that reaches `target`, the weights before and in that bin, and the number of
    tokens that a pass over the row tried to list.
    """
    _, _, width, size, batch = row
    # Rows of 32 bins are padded, so that a GPU's lanes can read a column at once.
    bins, found, outcome = fr.shared(u32, 32 * 33), fr.shared(i32, 1), fr.shared(u32, 4)
    for i in range(fr.local_id(), len(bins), size):
        bins[i] = 0
    if fr.local_id() == 0:
        found[0] = 0
    fr.barrier()
    for i in range(fr.local_id(), listed, size):
        _tally(bins, ranks[i], indices[i], interval, scales)
    held, least, most, slot = fr.local(f32, batch), score_of(interval[0]), score_of(interval[1]), 0
    for first in range(fr.local_id(), width if listed < 0 else 0, size * batch):
        _load_batch(row, first, width, held)
        for j in range(batch):
            if least <= held[j] <= most:  # most tokens stop at this cheap test
                rank, index = rank_of(held[j]), first + j * size
                if _tally(bins, rank, index, interval, scales) and slot < _LIST:
                    slot = fr.atomic_add(found, 0, 1)
                    if slot < _LIST:
                        ranks[slot], indices[slot] = rank, index
    fr.barrier()
    chosen, before, weight = _bin_reaching(bins, target)
    if fr.local_id() == 0:
        outcome[0], outcome[1], outcome[2], outcome[3] = chosen, before, weight, found[0]
    fr.barrier()
    return outcome[0], outcome[1], outcome[2], i32(outcome[3])


@func
def _bin_reaching(bins: Any, target: Any) -> Any:
    """The first bin whose running total reaches `target`, or `_BINS`; as `_lane_reaching`."""
    total = u32(0)
    for column in range(32):
        total += bins[fr.lane_id() * 33 + column]
    line, before, _ = _lane_reaching(total, target)
    column, within, weight = _lane_reaching(
        bins[min(line, 31) * 33 + fr.lane_id()], target - before
    )
    return line * 32 + column if line < 32 else _BINS, before + within, weight


@func
def _lane_reaching(weight: Any, target: Any) -> Any:
    """The first lane whose running total reaches `target`, or 32; the total before; its weight."""
    total = fr.simd_prefix_sum(weight)
    lane = fr.simd_min(fr.lane_id() if total >= target else 32)
    return lane, fr.simd_shuffle(total - weight, lane & 31), fr.simd_shuffle(weight, lane & 31)
