"""Picking a token. Sampling is an argmax too, of the logits plus Gumbel noise."""

import math
from typing import Any

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32, i64, u64
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, template
from ferrule._runtime.arrays import Tensor
from ferrule.ops._call import IDS, Call, Launch, Position, ceil_div, record_together
from ferrule.ops._helpers import group_max
from ferrule.ops._scratch import scratch

_MAX_PARTS = 256
_LAST = 2**31 - 1
_NEAR_ONE = 1 - 2.0**-10  # from here up, a uniform draw gets 24 more bits


def argmax(cb: CommandBuffer, logits: Tensor, out: Tensor, start: Position = 0) -> None:
    """`out[start + r]` is the index of the largest element of row `r`; the first, in a tie."""
    _pick(Call("argmax", cb), cb, logits, out, start, None, 0)


def sample(
    cb: CommandBuffer,
    logits: Tensor,
    out: Tensor,
    start: Position = 0,
    *,
    temperature: float | Param = 1.0,
    seed: int | Param,
) -> None:
    """`out[start + r]` is drawn from `softmax(logits[r] / temperature)`.

    The draw depends only on `seed` and `start + r`, so one seed serves a whole sequence.
    """
    call = Call("sample", cb)
    call.number("temperature", temperature, least=0)
    if not isinstance(seed, Param) and not 0 <= call.integer("seed", seed) < 2**64:
        raise call.error(f"seed is {seed}; it must be 0 to 2^64 - 1")
    _pick(call, cb, logits, out, start, temperature, seed)


def _pick(
    call: Call,
    cb: CommandBuffer,
    logits: Tensor,
    out: Tensor,
    start: Position,
    temperature: float | Param | None,
    seed: int | Param,
) -> None:
    *leading, width = call.input("logits", logits, "..., vocabulary")
    rows = math.prod(leading)
    if not width:
        raise call.error(f"logits has shape {logits.shape}; a row needs at least one element")
    (length,) = call.output("out", out, "positions", IDS)
    call.span("start", start, rows, "out", length)

    size, share = (32, 8192) if call.on_cpu else (256, 1024)
    parts = min(ceil_div(width, share), _MAX_PARTS)
    noisy = temperature is not None
    layouts = [((rows, parts), i64), ((rows * noisy, parts), f32)]
    leaders, tops = scratch(cb, layouts, source=logits, result=out)
    noise = [start, temperature, seed] if noisy else [0, 0.0, 0]
    lead = _lead(logits=logits.dtype, noisy=noisy, workgroup_size=size)
    win = _win(out=out.dtype, noisy=noisy)
    launches = [
        Launch(lead, [logits, leaders, tops, width, *noise], (rows, parts)),
        Launch(win, [leaders, tops, out, parts, start, noise[1]], rows),
    ]
    record_together(cb, launches)


@func
def _rank(score: f32) -> Any:
    """An integer that orders as the score does, with NaN on top as in NumPy."""
    bits = fr.bitcast(i32, score)
    return _LAST if fr.isnan(score) else -(bits & _LAST) if bits < 0 else bits


@func
def _score(rank: i32) -> Any:
    """The inverse of `_rank`."""
    return -fr.bitcast(f32, -rank) if rank < 0 else fr.bitcast(f32, rank)


@func
def _relative(logit: f32, top: f32, temperature: f32) -> Any:
    """`(logit - top) / temperature`. Noise added to a large logit would be rounded away."""
    return 0.0 if logit == top else (logit - top) / temperature


@func
def _gumbel(seed: u64, counter: i64) -> Any:
    """Standard Gumbel noise.

    An unlikely token wins only by a uniform draw very near 1, where an f32 is too coarse. There the
    draw's distance from 1 is refined to 48 bits, and the logarithm is taken by its series.
    """
    uniform = max(fr.random(seed, counter), 2.0**-25)
    exponential = -fr.log(uniform)
    if uniform >= _NEAR_ONE:
        gap = (1.0 - uniform) - fr.random(seed, -1 - counter) * 2.0**-24
        exponential = gap * (1.0 + gap * (0.5 + gap * (1 / 3)))
    return -fr.log(exponential)


@template(checked=False)
def _lead(
    logits: In[Any],
    leaders: Out[i64],
    tops: Out[f32],
    width: i32,
    start: i32,
    temperature: f32,
    seed: u64,
    *,
    noisy: bool,
    workgroup_size: int,
) -> None:
    """Finds the best element of one part of a row: its rank above, its negated index below.

    With noise, scores are relative to the part's largest logit, which goes to `tops`.
    """
    row, part, parts = fr.group_id(0), fr.group_id(1), fr.group_count(1)
    share = (width + parts - 1) // parts
    begin, end = part * share + fr.local_id(), min(width, (part + 1) * share)
    if noisy:
        mine = -math.inf
        for i in range(begin, end, workgroup_size):
            logit = f32(logits[row * width + i])
            mine = logit if logit > mine else mine  # never NaN
        top = group_max(mine, workgroup_size)
        if fr.local_id() == 0:
            tops[row * parts + part] = top
    best, index = -_LAST, _LAST
    for i in range(begin, end, workgroup_size):
        score = f32(logits[row * width + i])
        if noisy:
            noise = _gumbel(seed, i64(start + row) * width + i)
            score = _relative(score, top, temperature) + (noise if temperature > 0 else 0.0)
        rank = _rank(score)
        index = i if rank > best else index
        best = max(rank, best)
    leader = group_max(i64(best) << 32 | (_LAST - index), workgroup_size)
    if fr.local_id() == 0:
        leaders[row * parts + part] = leader


@template(workgroup_size=32)
def _win(
    leaders: In[i64],
    tops: In[f32],
    out: Out[Any],
    parts: i32,
    start: i32,
    temperature: f32,
    *,
    noisy: bool,
) -> None:
    """Picks the best of a row's leaders, with noisy scores made relative to the row's top."""
    row = fr.group_id()
    if noisy:
        mine = -math.inf
        for part in range(fr.local_id(), parts, 32):
            mine = max(mine, tops[row * parts + part])
        top = fr.simd_max(mine)
    best = i64(-_LAST) << 32
    for part in range(fr.local_id(), parts, 32):
        leader = leaders[row * parts + part]
        if noisy:
            score = _score(i32(leader >> 32)) + _relative(
                tops[row * parts + part], top, temperature
            )
            leader = i64(_rank(score)) << 32 | (leader & _LAST)
        best = max(best, leader)
    winner = fr.simd_max(best)
    if fr.local_id() == 0:
        out[start + row] = _LAST - i32(winner)
