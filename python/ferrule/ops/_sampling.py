"""Picks a token from each row of logits: the largest, or one at random.

Sampling is an argmax too, of the logits plus Gumbel noise (the Gumbel-max trick). Both ops take two
dispatches. `lead` is a partial argmax: it finds the best element of each part of a row, called the
part's leader. `win` is the final argmax over those leaders.

A leader is one i64, so that a single maximum compares scores and breaks ties. Its high half is the
score's `rank_of`. Its low half is `I32_MAX - index`, so that the first of equal scores is largest.

With filters, a counter or settings for each row, `prepare` runs first. It writes each row's *draw*:
the row's temperature, seed and counter, and the cutoff of `_truncation`.
"""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import DType, f32, i32, i64, u32, u64
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule._runtime.arrays import Tensor
from ferrule.ops._checks import FLOATS, IDS, Checker, Shape
from ferrule.ops._dispatches import GroupDispatch, ceil_div
from ferrule.ops._helpers import LOWEST, group_max
from ferrule.ops._operands import Scalar
from ferrule.ops._plans import Plan, planned
from ferrule.ops._row_limit import RowLimit, is_past_limit, row_limit
from ferrule.ops._truncation import I32_MAX, cutoff, rank_of, relative, score_of

_MAX_PARTS = 256
_NEAR_ONE = 1 - 2.0**-10  # a uniform draw of at least this gets 24 more random bits
_TEMPERATURE, _SEED, _COUNTER, _LEAST_RANK, _LAST_INDEX, _DRAW_FIELDS = range(6)

_Setting: TypeAlias = Scalar | Tensor | None


class _Rule(NamedTuple):
    """A setting of `sample`, which is from 0 to `most`. `off` stands in if it is not a number."""

    name: str
    dtype: DType
    most: float
    off: float


_RULES = (
    _Rule("temperature", f32, -LOWEST, 1.0),
    _Rule("seed", u64, 2**64 - 1, 0),
    _Rule("counter", u32, 2**32 - 1, 0),
    _Rule("top_k", i32, I32_MAX, 0),
    _Rule("top_p", f32, 1, 1.0),
    _Rule("min_p", f32, 1, 0.0),
)


def argmax(
    cb: CommandBuffer,
    logits: Tensor,
    out: Tensor,
    start: int | Param = 0,
    *,
    rows: int | Param | None = None,
) -> None:
    """Writes the index of the largest element of row `r` to `out[start + r]`.

    As in NumPy, the first of equal elements wins, and NaN counts as the largest.

    Args:
        cb: The command buffer to record into.
        logits: Floats of shape (..., vocabulary). The leading axes together count the rows, and
            `vocabulary` is at least 1.
        out: A tensor of i32, u32, i64 or u64, of shape (positions,). It may not overlap `logits`.
        start: The index in `out` of the first result, from 0 to `positions - rows`.
        rows: Limits the op to its first rows.

    Raises:
        BindError: A tensor breaks these rules, or a number is out of range. If a `Param` is out of
            range, the submission fails with `KernelError`.
    """
    _record_argmax(cb, logits, out, start, rows)


def sample(
    cb: CommandBuffer,
    logits: Tensor,
    out: Tensor,
    start: int | Param = 0,
    *,
    temperature: float | Param | Tensor = 1.0,
    seed: int | Param | Tensor,
    counter: int | Param | Tensor | None = None,
    top_k: int | Param | Tensor = 0,
    top_p: float | Param | Tensor = 1.0,
    min_p: float | Param | Tensor = 0.0,
    rows: int | Param | None = None,
) -> None:
    """Draws an index from `softmax(logits[r] / temperature)`, and writes it to `out[start + r]`.

    The filters apply after the temperature, in transformers' order: `top_k`, `top_p`, `min_p`. The
    likeliest token always stays. The random numbers depend only on `seed` and `counter`.

    Each setting from `temperature` to `min_p` is one value for all rows, or a tensor with a value
    for each row: floats, or i32, u32, i64 or u64 for an integer. A row's token depends only on that
    row's logits and settings.

    Args:
        cb: The command buffer to record into.
        logits: Floats of shape (..., vocabulary). The leading axes together count the rows, and
            `vocabulary` is at least 1.
        out: A tensor of i32, u32, i64 or u64, of shape (positions,). It may not overlap an input.
        start: The index in `out` of the first result, from 0 to `positions - rows`.
        temperature: At least 0. With 0 the result is that of `argmax`.
        seed: From 0 to 2^64 - 1.
        counter: The number of the draw, from 0 to 2^32 - 1. The default is `start + r`, so that one
            seed serves a whole sequence.
        top_k: Keeps the `top_k` largest logits, and any that equal the last of them. 0 keeps all.
        top_p: From 0 to 1. Keeps the fewest likeliest tokens whose probabilities add up to `top_p`,
            among those that `top_k` kept. Of equal logits, the earlier token comes first.
        min_p: From 0 to 1. Keeps the tokens that are at least `min_p` times as likely as the
            likeliest.
        rows: Limits the op to its first rows.

    Raises:
        BindError: A tensor breaks these rules, or a number is out of range. If `start` is a `Param`
            and out of range, the submission fails with `KernelError`.

    Example:
        >>> logits = dev.tensor(np.tile([0.0, -1.0, 0.0], (100, 1)))
        >>> tokens = dev.empty(100, fr.i32)
        >>> with dev.command_buffer() as cb:
        ...     fr.ops.sample(cb, logits, tokens, temperature=0.8, top_k=2, seed=1)
        >>> np.unique(tokens.numpy()).tolist()
        [0, 2]
    """
    # A plan cannot depend on a number's value, so a filter that is off reaches it as None.
    _record_sample(
        cb,
        logits,
        out,
        start,
        rows,
        temperature,
        seed,
        counter,
        None if type(top_k) is int and top_k == 0 else top_k,
        None if type(top_p) in (float, int) and top_p == 1 else top_p,
        None if type(min_p) in (float, int) and min_p == 0 else min_p,
    )


@planned("argmax")
def _record_argmax(
    plan: Plan, logits: Tensor, out: Tensor, start: Scalar, rows: Scalar | None
) -> None:
    limit = _check_logits(plan, logits, rows)
    _check_out(plan, out, start, limit)
    _pick(plan, logits, out, start, limit, None)


@planned("sample")
def _record_sample(
    plan: Plan,
    logits: Tensor,
    out: Tensor,
    start: Scalar,
    rows: Scalar | None,
    temperature: Scalar | Tensor,
    seed: Scalar | Tensor,
    counter: _Setting,
    top_k: _Setting,
    top_p: _Setting,
    min_p: _Setting,
) -> None:
    limit = _check_logits(plan, logits, rows)
    given = temperature, seed, counter, top_k, top_p, min_p
    for rule, setting in zip(_RULES, given, strict=True):
        if setting is not None or rule.name in ("temperature", "seed"):
            _check_setting(plan.check, rule, setting, logits.shape[:-1])
    _check_out(plan, out, start, limit)
    if (
        isinstance(temperature, Tensor)
        or isinstance(seed, Tensor)
        or any(s is not None for s in given[2:])
    ):
        _pick(plan, logits, out, start, limit, _prepared(plan, logits, start, limit, given))
    else:
        _pick(plan, logits, out, start, limit, (temperature, seed))


def _check_logits(plan: Plan, logits: Tensor, rows: Scalar | None) -> RowLimit:
    *leading, width = plan.check.input("logits", logits, "..., vocabulary")
    if not width:
        raise plan.check.error(f"logits has shape {logits.shape}; a row needs at least one element")
    return row_limit(plan, rows, math.prod(leading))


def _check_out(plan: Plan, out: Tensor, start: Scalar, limit: RowLimit) -> None:
    (length,) = plan.check.output("out", out, "positions", IDS)
    plan.check.span("start", start, limit.certain, "out", length)


def _check_setting(check: Checker, rule: _Rule, setting: Any, leading: Shape) -> None:
    name, dtype, most, _ = rule
    if isinstance(setting, Tensor):
        shape = leading if setting.shape == leading else (math.prod(leading),)
        check.input(name, setting, shape, FLOATS if dtype is f32 else IDS)
        return
    check.not_on_host(name, setting)
    if dtype is f32:
        check.number(name, setting, 0, most)
    else:
        check.integer(name, setting, 0, int(most), f"0 to 2^{int(most).bit_length()} - 1")


def _prepared(
    plan: Plan, logits: Tensor, start: Scalar, limit: RowLimit, given: tuple[_Setting, ...]
) -> Tensor:
    """Launches `prepare`, and returns its draws."""
    _, _, counter, *filters = given
    draws = plan.scratch((limit.count, _DRAW_FIELDS), i64)
    args: list[Any] = [logits, draws, logits.shape[-1], limit.rows, start, int(counter is None)]
    for rule, setting in zip(_RULES, given, strict=True):
        if isinstance(setting, Tensor):
            args += rule.off, setting
        else:
            args += rule.off if setting is None else setting, draws[:0].reshape(0).view(rule.dtype)
    truncates = any(setting is not None for setting in filters)
    # One workgroup reads a whole row, so on a GPU it needs many loads in flight.
    is_wide = truncates and not plan.device._traits.serial_workgroups
    size, batch = (1024, 8) if is_wide else (32, 1)
    kernel = _prepare.specialize(truncates=truncates, workgroup_size=size, batch=batch)
    plan.launch(GroupDispatch(limit.applied_to(kernel), args, limit.count))
    return draws


def _pick(
    plan: Plan,
    logits: Tensor,
    out: Tensor,
    start: Scalar,
    limit: RowLimit,
    noise: tuple[Scalar, Scalar] | Tensor | None,
) -> None:
    """`noise` is the temperature and the seed, or the draws."""
    traits, count, width = plan.device._traits, limit.count, logits.shape[-1]
    size = 32 if traits.serial_workgroups else 256
    parts = min(ceil_div(width, traits.logits_per_workgroup), _MAX_PARTS)
    noisy, prepared = noise is not None, isinstance(noise, Tensor)
    leaders = plan.scratch((count, parts), i64)
    tops = plan.scratch((count if noisy else 0, parts), f32)
    draws = noise if isinstance(noise, Tensor) else leaders[:0]
    counter, temperature, seed = (start, *noise) if isinstance(noise, tuple) else (0, 0.0, 0)
    lead = _lead.specialize(noisy=noisy, prepared=prepared, workgroup_size=size)
    win = _win.specialize(noisy=noisy, prepared=prepared)
    scratch = leaders, tops, draws
    plan.launch(
        GroupDispatch(
            limit.applied_to(lead),
            [logits, *scratch, width, counter, temperature, seed, limit.rows],
            (count, parts),
        ),
        GroupDispatch(
            limit.applied_to(win), [*scratch, out, parts, start, temperature, limit.rows], count
        ),
    )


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


@func
def _own(value: Any, by_row: Any) -> Any:
    """This row's value of a setting. `by_row` is empty unless the setting is a tensor."""
    return value.dtype(by_row[fr.group_id()]) if len(by_row) else value


@op_kernel(checked=False)
def _prepare(
    logits: In[Any],
    draws: Out[i64, Literal[2]],
    width: i32,
    rows: i32,
    start: i32,
    counts_rows: i32,
    temperature: f32,
    temperatures: In[Any],
    seed: u64,
    seeds: In[Any],
    counter: u32,
    counters: In[Any],
    top_k: i32,
    top_ks: In[Any],
    top_p: f32,
    top_ps: In[Any],
    min_p: f32,
    min_ps: In[Any],
    *,
    truncates: bool,
    limited: bool,
    workgroup_size: int,
    batch: int,
) -> None:
    if is_past_limit(rows, limited):
        return
    row, heat, least, last = fr.group_id(), _own(temperature, temperatures), -I32_MAX, I32_MAX
    if truncates:
        kept = i32(min(_own(u64(top_k), top_ks), u64(width)))
        filters = kept, _own(top_p, top_ps), _own(min_p, min_ps)
        least, last = cutoff(logits, width, heat, *filters, workgroup_size, batch)
    if fr.local_id() == 0:
        draws[row, _TEMPERATURE] = fr.bitcast(i32, heat)
        draws[row, _SEED] = _own(seed, seeds)
        draws[row, _COUNTER] = u32(start + row) if counts_rows else _own(counter, counters)
        draws[row, _LEAST_RANK], draws[row, _LAST_INDEX] = least, last


@func
def _drawn_temperature(draws: Any) -> Any:
    return fr.bitcast(f32, i32(draws[fr.group_id(), _TEMPERATURE]))


@op_kernel(checked=False)
def _lead(
    logits: In[Any],
    leaders: Out[i64],
    tops: Out[f32],
    draws: In[i64, Literal[2]],
    width: i32,
    start: i32,
    temperature: f32,
    seed: u64,
    rows: i32,
    *,
    noisy: bool,
    prepared: bool,
    limited: bool,
    workgroup_size: int,
) -> None:
    """Finds the leader of one part (grid axis 1) of one row (grid axis 0).

    With noise, scores are relative to the part's largest logit, which is written to `tops`.
    """
    if is_past_limit(rows, limited):
        return
    row, part, parts = fr.group_id(0), fr.group_id(1), fr.group_count(1)
    counter = i64(start + row)
    if prepared:
        temperature, seed = _drawn_temperature(draws), u64(draws[row, _SEED])
        counter = draws[row, _COUNTER]
        least, last = i32(draws[row, _LEAST_RANK]), i32(draws[row, _LAST_INDEX])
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
    best, index = -I32_MAX, I32_MAX
    for i in range(begin, end, workgroup_size):
        score = f32(logits[row * width + i])
        if prepared and rank_of(score) < (least if i <= last else least + 1):
            score = -math.inf
        elif noisy:
            score = relative(score, part_max, temperature)
            if temperature > 0:
                score += _gumbel(seed, counter * width + i)
        rank = rank_of(score)
        index = i if rank > best else index
        best = max(rank, best)
    leader = group_max(i64(best) << 32 | (I32_MAX - index), workgroup_size)
    if fr.local_id() == 0:
        leaders[row * parts + part] = leader


@op_kernel(workgroup_size=32)
def _win(
    leaders: In[i64],
    tops: In[f32],
    draws: In[i64, Literal[2]],
    out: Out[Any],
    parts: i32,
    start: i32,
    temperature: f32,
    rows: i32,
    *,
    noisy: bool,
    prepared: bool,
    limited: bool,
) -> None:
    """Picks a row's best leader. Noisy scores are made relative to the row's largest logit."""
    if is_past_limit(rows, limited):
        return
    row = fr.group_id()
    if prepared:
        temperature = _drawn_temperature(draws)
    if noisy:
        thread_max = -math.inf
        for part in range(fr.local_id(), parts, 32):
            thread_max = max(thread_max, tops[row * parts + part])
        row_max = fr.simd_max(thread_max)
    best = i64(-I32_MAX) << 32
    for part in range(fr.local_id(), parts, 32):
        leader = leaders[row * parts + part]
        if noisy:
            score = score_of(i32(leader >> 32)) + relative(
                tops[row * parts + part], row_max, temperature
            )
            leader = i64(rank_of(score)) << 32 | (leader & I32_MAX)
        best = max(best, leader)
    winner = fr.simd_max(best)
    if fr.local_id() == 0:
        out[start + row] = I32_MAX - i32(winner)
