"""Picks a token from each row of logits: the largest, or one at random.

Sampling is an argmax too, of the logits plus Gumbel noise (the Gumbel-max trick). Both ops take two
dispatches. `lead` is a partial argmax: it finds the best element of each part of a row, called the
part's leader. `win` is the final argmax over those leaders.

A leader is one i64, so that a single maximum compares scores and breaks ties. Its high half is the
score's `_rank`. Its low half is `_I32_MAX - index`, so that the first of equal scores is largest.
"""

import math
from typing import Any

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32, i64, u64
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._checks import IDS
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._helpers import group_max
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan, planned

_MAX_PARTS = 256
_I32_MAX = 2**31 - 1
_NEAR_ONE = 1 - 2.0**-10  # a uniform draw of at least this gets 24 more random bits


def argmax(cb: CommandBuffer, logits: Tensor, out: Tensor, start: int | Param = 0) -> None:
    """Writes the index of the largest element of row `r` to `out[start + r]`.

    As in NumPy, the first of equal elements wins, and NaN counts as the largest.

    Args:
        cb: The command buffer to record into.
        logits: Floats of shape (..., vocabulary). The leading axes together count the rows, and
            `vocabulary` is at least 1.
        out: A tensor of i32, u32, i64 or u64, of shape (positions,). It may not overlap `logits`.
        start: The index in `out` of the first result, from 0 to `positions - rows`.

    Raises:
        BindError: A tensor breaks these rules, or `start` is out of range. If a `Param` start is
            out of range, the submission fails with `KernelError`.
    """
    _record_argmax(cb, logits, out, start)


def sample(
    cb: CommandBuffer,
    logits: Tensor,
    out: Tensor,
    start: int | Param = 0,
    *,
    temperature: float | Param = 1.0,
    seed: int | Param,
) -> None:
    """Draws an index from `softmax(logits[r] / temperature)`, and writes it to `out[start + r]`.

    The random numbers depend only on `seed` and `start + r`, so one seed serves a whole sequence.

    Args:
        cb: The command buffer to record into.
        logits: Floats of shape (..., vocabulary). The leading axes together count the rows, and
            `vocabulary` is at least 1.
        out: A tensor of i32, u32, i64 or u64, of shape (positions,). It may not overlap `logits`.
        start: The index in `out` of the first result, from 0 to `positions - rows`.
        temperature: At least 0. With 0 the result is that of `argmax`.
        seed: From 0 to 2^64 - 1.

    Raises:
        BindError: A tensor breaks these rules, or `start`, `temperature` or `seed` is out of range.
            If a `Param` start is out of range, the submission fails with `KernelError`.

    Example:
        >>> logits = dev.tensor(np.tile([0.0, -np.inf, 0.0], (100, 1)))
        >>> tokens = dev.empty(100, fr.i32)
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.sample(cb, logits, tokens, temperature=0.8, seed=1)
        >>> np.unique(tokens.numpy()).tolist()
        [0, 2]
    """
    _record_sample(cb, logits, out, start, temperature, seed)


@planned("argmax")
def _record_argmax(plan: Plan, logits: Tensor, out: Tensor, start: Scalar) -> None:
    _pick(plan, logits, out, start, None)


@planned("sample")
def _record_sample(
    plan: Plan, logits: Tensor, out: Tensor, start: Scalar, temperature: Scalar, seed: Scalar
) -> None:
    plan.check.number("temperature", temperature, least=0)
    plan.check.integer("seed", seed, 0, 2**64 - 1, "0 to 2^64 - 1")
    _pick(plan, logits, out, start, (temperature, seed))


def _pick(
    plan: Plan, logits: Tensor, out: Tensor, start: Scalar, noise: tuple[Scalar, Scalar] | None
) -> None:
    """`noise` is the temperature and the seed."""
    check = plan.check
    *leading, width = check.input("logits", logits, "..., vocabulary")
    rows = math.prod(leading)
    if not width:
        raise check.error(f"logits has shape {logits.shape}; a row needs at least one element")
    (length,) = check.output("out", out, "positions", IDS)
    check.span("start", start, rows, "out", length)

    traits = plan.device._traits
    size = 32 if traits.serial_workgroups else 256
    parts = min(ceil_div(width, traits.logits_per_workgroup), _MAX_PARTS)
    noisy = noise is not None
    leaders = plan.scratch((rows, parts), i64)
    tops = plan.scratch((rows if noisy else 0, parts), f32)
    counter, temperature, seed = (start, *noise) if noise else (0, 0.0, 0)
    lead = _lead.specialize(noisy=noisy, workgroup_size=size)
    win = _win.specialize(noisy=noisy)
    plan.launch(
        GroupDispatch(
            lead, [logits, leaders, tops, width, counter, temperature, seed], (rows, parts)
        ),
        GroupDispatch(win, [leaders, tops, out, parts, start, temperature], rows),
    )


@func
def _rank(score: f32) -> Any:
    """An i32 that sorts as the score does, with NaN as the largest, as in NumPy."""
    bits = fr.bitcast(i32, score)
    return _I32_MAX if fr.isnan(score) else -(bits & _I32_MAX) if bits < 0 else bits


@func
def _score(rank: i32) -> Any:
    """The inverse of `_rank`."""
    return -fr.bitcast(f32, -rank) if rank < 0 else fr.bitcast(f32, rank)


@func
def _relative(logit: f32, largest: f32, temperature: f32) -> Any:
    """The logit's distance from the largest, over the temperature.

    Noise is added to this, because noise added to a large logit would be lost to rounding. The test
    for equality avoids the NaN of `inf - inf` and of `0 / 0`.
    """
    return 0.0 if logit == largest else (logit - largest) / temperature


@func
def _gumbel(seed: u64, counter: i64) -> Any:
    """Standard Gumbel noise: `-log(-log(u))` for a uniform draw `u`.

    An unlikely token wins only if `u` is very near 1, where an f32 is too coarse. For such a draw,
    a second draw extends `gap = 1 - u` to 48 bits, and `-log(1 - gap)` is a Taylor series.
    """
    uniform = max(fr.random(seed, counter), 2.0**-25)
    exponential = -fr.log(uniform)
    if uniform >= _NEAR_ONE:
        gap = (1.0 - uniform) - fr.random(seed, -1 - counter) * 2.0**-24
        exponential = gap * (1.0 + gap * (0.5 + gap * (1 / 3)))
    return -fr.log(exponential)


@op_kernel(checked=False)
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
    """Finds the leader of one part (grid axis 1) of one row (grid axis 0).

    With noise, scores are relative to the part's largest logit, which is written to `tops`.
    """
    row, part, parts = fr.group_id(0), fr.group_id(1), fr.group_count(1)
    part_width = (width + parts - 1) // parts
    begin, end = part * part_width + fr.local_id(), min(width, (part + 1) * part_width)
    if noisy:
        thread_max = -math.inf
        for i in range(begin, end, workgroup_size):
            logit = f32(logits[row * width + i])
            thread_max = logit if logit > thread_max else thread_max  # a NaN logit is skipped
        part_max = group_max(thread_max, workgroup_size)
        if fr.local_id() == 0:
            tops[row * parts + part] = part_max
    best, index = -_I32_MAX, _I32_MAX
    for i in range(begin, end, workgroup_size):
        score = f32(logits[row * width + i])
        if noisy:
            noise = _gumbel(seed, i64(start + row) * width + i)
            score = _relative(score, part_max, temperature) + (noise if temperature > 0 else 0.0)
        rank = _rank(score)
        index = i if rank > best else index
        best = max(rank, best)
    leader = group_max(i64(best) << 32 | (_I32_MAX - index), workgroup_size)
    if fr.local_id() == 0:
        leaders[row * parts + part] = leader


@op_kernel(workgroup_size=32)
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
    """Picks a row's best leader. Noisy scores are made relative to the row's largest logit."""
    row = fr.group_id()
    if noisy:
        thread_max = -math.inf
        for part in range(fr.local_id(), parts, 32):
            thread_max = max(thread_max, tops[row * parts + part])
        row_max = fr.simd_max(thread_max)
    best = i64(-_I32_MAX) << 32
    for part in range(fr.local_id(), parts, 32):
        leader = leaders[row * parts + part]
        if noisy:
            score = _score(i32(leader >> 32)) + _relative(
                tops[row * parts + part], row_max, temperature
            )
            leader = i64(_rank(score)) << 32 | (leader & _I32_MAX)
        best = max(best, leader)
    winner = fr.simd_max(best)
    if fr.local_id() == 0:
        out[start + row] = _I32_MAX - i32(winner)
