"""Picking a token. Sampling is an argmax too, of the logits plus Gumbel noise."""

from typing import Any

from ferrule._arrays import Tensor
from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import f32, i32, i64, u64
from ferrule._kernel import func, template
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule.ops._call import IDS, Call, Position, as_rows, ceil_div, scratch
from ferrule.ops._helpers import group_max

_MAX_PARTS = 256
_LAST = 2**31 - 1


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
    call.input("logits", logits, "..., vocabulary")
    rows, width = as_rows(logits).shape
    if not width:
        raise call.error(f"logits has shape {logits.shape}; a row needs at least one element")
    (length,) = call.output("out", out, "positions", IDS)
    call.span("start", start, rows, "out", length)

    size, share = (32, 8192) if call.on_cpu else (256, 1024)
    parts = min(ceil_div(width, share), _MAX_PARTS)
    leaders = scratch(cb, "leaders", (rows, parts), i64)
    noisy = temperature is not None
    noise = [start, temperature, seed] if noisy else [0, 0.0, 0]
    first = _lead(logits=logits.dtype, noisy=noisy, workgroup_size=size)
    cb.dispatch_groups(first, [logits, leaders, width, *noise], (rows, parts))
    cb.dispatch_groups(_win(out=out.dtype), [leaders, out, parts, start], rows)


@func
def _rank(score: f32) -> Any:
    """An integer that orders as the score does, with NaN on top as in NumPy."""
    bits = fr.bitcast(i32, score)
    return _LAST if fr.isnan(score) else -(bits & _LAST) if bits < 0 else bits


@template(checked=False)
def _lead(
    logits: In[Any],
    leaders: Out[i64],
    width: i32,
    start: i32,
    temperature: f32,
    seed: u64,
    *,
    noisy: bool,
    workgroup_size: int,
) -> None:
    """Finds the best element of one part of a row: its rank above, its negated index below."""
    row, part, parts = fr.group_id(0), fr.group_id(1), fr.group_count(1)
    share = (width + parts - 1) // parts
    best, index = -_LAST, _LAST
    for i in range(part * share + fr.local_id(), min(width, (part + 1) * share), workgroup_size):
        score = f32(logits[row * width + i])
        if noisy:
            uniform = max(fr.random(seed, i64(start + row) * width + i), 2.0**-25)
            score = score - temperature * fr.log(-fr.log(uniform))
        rank = _rank(score)
        index = i if rank > best else index
        best = max(rank, best)
    leader = group_max(i64(best) << 32 | (_LAST - index), workgroup_size)
    if fr.local_id() == 0:
        leaders[row * parts + part] = leader


@template(workgroup_size=32)
def _win(leaders: In[i64], out: Out[Any], parts: i32, start: i32) -> None:
    row = fr.group_id()
    best = leaders[row * parts]
    for part in range(fr.local_id(), parts, 32):
        best = max(best, leaders[row * parts + part])
    winner = fr.simd_max(best)
    if fr.local_id() == 0:
        out[start + row] = _LAST - i32(winner)
