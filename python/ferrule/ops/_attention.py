"""Causal grouped-query attention over a KV cache, with an online softmax."""

import math
from typing import Any, Literal

from ferrule._core import CommandBuffer, Param
from ferrule._dtypes import DType, f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import NativeKernel, func, template
from ferrule._runtime.arrays import Tensor
from ferrule.ops._call import Call, FlatLaunch, Launch, Position, ceil_div, record_together
from ferrule.ops._choice import choose
from ferrule.ops._helpers import LOWEST, RUN, carry, load_f32
from ferrule.ops._positions import CACHE_AXES, HEAD_AXES
from ferrule.ops._product import Lookup
from ferrule.ops._scratch import scratch

MAX_HEAD_DIM = 256
_KEYS_AT_ONCE = 4  # by one team of lanes, so that their loads are in flight together
_UNSPLIT_CAPACITY = 512  # up to here, a second dispatch costs more than splitting gains
_MAX_SPLITS = 32


def attention(
    cb: CommandBuffer,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    position: Position = 0,
    *,
    scale: float | Param | None = None,
) -> None:
    """Row `r` of `q` attends to the cache's positions 0 to `position + r`.

    `q` and `out` are (rows, heads, head_dim), and a cache is (kv_heads, capacity, head_dim).
    Consecutive query heads share a KV head. `scale` defaults to `1 / sqrt(head_dim)`.
    """
    call = Call("attention", cb)
    rows, heads, dim = call.input("q", q, HEAD_AXES)
    kv_heads, capacity, _ = call.input("k_cache", k_cache, CACHE_AXES)
    call.input("k_cache", k_cache, (kv_heads, capacity, dim))
    call.input("v_cache", v_cache, k_cache.shape, [k_cache.dtype])
    call.output("out", out, q.shape)
    call.span("position", position, rows, "the cache", capacity)
    if not kv_heads or heads % kv_heads:
        raise call.error(f"q has {heads} heads; that must be a multiple of the cache's {kv_heads}")
    if not 1 <= dim <= MAX_HEAD_DIM:
        raise call.error(f"head_dim is {dim}; it must be 1 to {MAX_HEAD_DIM}")
    scale = dim**-0.5 if scale is None else scale
    call.number("scale", scale)
    if not out.size:
        return

    splits = 1 if rows > 1 else _splits(q, k_cache)
    result = out
    if splits > 1:
        (result,) = scratch(cb, [((heads, splits, dim + 2), f32)], source=q, result=out)
    problem = Lookup(q, k_cache, v_cache, result, position, scale, splits)
    launch = choose(call.device.backend, attend_rows if rows > 1 else attend, problem)
    launches: list[Launch | FlatLaunch] = [launch]
    if splits > 1:
        launches.append(Launch(_merge(out=out.dtype), [result, out], (heads, ceil_div(dim, 32))))
    # An unchecked kernel clamps the position to stay inside the cache, and this reports it.
    if isinstance(position, Param) and (rows > 1 or isinstance(launch.kernel, NativeKernel)):
        check = _attention_position(cache=k_cache.dtype)
        launches.append(FlatLaunch(check, [_slots(k_cache), position], rows))
    record_together(cb, launches)


def attend(p: Lookup) -> Launch:
    _, heads, dim = p.q.shape
    width, team, size = _layout(p.q)
    kernel = _decode(
        **_types(p.q, p.keys, p.out),
        dim=dim,
        width=width,
        team=team,
        split=p.splits > 1,
        prefetch=p.q.device.backend != "cpu",
        workgroup_size=size,
    )
    arrays = [p.q, p.keys, p.values, p.out, _slots(p.keys)]
    args = [*arrays, p.position, p.scale, heads // p.keys.shape[0]]
    return Launch(kernel, args, (heads, p.splits))


def attend_rows(p: Lookup) -> Launch:
    rows, heads, dim = p.q.shape
    size, tile = (32, 8) if p.q.device.backend == "cpu" else (64, 16)
    width, _, _ = _layout(p.q)
    types = _types(p.q, p.keys, p.out)
    kernel = _prefill(**types, dim=dim, width=width, tile=tile, workgroup_size=size)
    arrays = [p.q, p.keys, p.values, p.out, _slots(p.keys)]
    args = [*arrays, p.position, p.scale, heads // p.keys.shape[0]]
    return Launch(kernel, args, (ceil_div(rows, size), heads))


def _slots(cache: Tensor) -> Tensor:
    """Kernels index this view with the position, so that a fault gives it and the capacity."""
    return Tensor(cache.buffer, cache.dtype, cache.shape[1:2], cache.offset)


def _types(q: Tensor, cache: Tensor, out: Tensor) -> dict[str, DType]:
    return dict.fromkeys(("keys", "values", "cache"), cache.dtype) | {
        "q": q.dtype,
        "out": out.dtype,
    }


def _layout(q: Tensor) -> tuple[int, int, int]:
    """The elements that a lane loads at once, the lanes that hold a head, and a group's size."""
    if q.device.backend == "cpu":
        return 1, 32, 32
    width = 1 if q.shape[2] % 4 else 4
    team = min(32, 1 << (q.shape[2] // width - 1).bit_length())
    return width, team, min(32 * team, 512)


def _splits(q: Tensor, cache: Tensor) -> int:
    """Into how many shares the keys are cut, so that one row of queries occupies the device."""
    (kv_heads, capacity, _), units = cache.shape, q.device.limits.compute_units
    if capacity <= _UNSPLIT_CAPACITY:
        return 1
    if q.device.backend == "cpu":
        return min(units // math.gcd(units, kv_heads), _MAX_SPLITS)
    _, team, size = _layout(q)
    enough = ceil_div(capacity, size // team * _KEYS_AT_ONCE)
    return max(1, min(enough, 2 * units // q.shape[1], _MAX_SPLITS))


@template()
def _attention_position(cache: In[Any], position: i32) -> None:
    cache[position + fr.global_id()]


@func
def _team_sum(value: f32, team: int) -> Any:
    if team == 32:
        return fr.simd_sum(value)
    total = value
    for step in range(round(math.log2(team))):
        total += fr.simd_shuffle(total, fr.lane_id() ^ (1 << step))
    return total


@template()
def _decode(
    q: In[Any],
    keys: In[Any],
    values: In[Any],
    out: Out[Any],
    cache: In[Any],
    position: i32,
    scale: f32,
    sharing: i32,
    *,
    dim: int,
    width: int,
    team: int,
    split: bool,
    prefetch: bool,
    workgroup_size: int,
) -> None:
    """One query head against one share of the keys. `team` lanes hold a head between them."""
    teams, pieces = workgroup_size // team, (dim + team * width - 1) // (team * width)
    head, thread = fr.group_id(0), fr.local_id()
    mine, member = thread // team, thread % team
    base = head // sharing * len(cache) * dim
    last = min(max(i32(position), 0), len(cache) - 1)
    begin, stride = (
        fr.group_id(1) * teams * _KEYS_AT_ONCE,
        fr.group_count(1) * teams * _KEYS_AT_ONCE,
    )
    if prefetch:
        for ahead in range(begin, min(last + 1, begin + 4 * stride), stride):
            for i in range(
                thread * 32, min(teams * _KEYS_AT_ONCE, last + 1 - ahead) * dim, 32 * workgroup_size
            ):
                fr.prefetch(keys, base + ahead * dim + i)
                fr.prefetch(values, base + ahead * dim + i)
    cache[position]

    query, sums = fr.local(f32, pieces * width), fr.local(f32, pieces * width)
    offsets, carried = fr.local(i32, pieces), fr.local(f32, pieces * width)
    for p in range(pieces):
        d = (p * team + member) * width
        offsets[p] = d if dim % (team * width) == 0 else min(d, dim - width)
        part = load_f32(q, head * dim + offsets[p], width)
        for e in range(width):
            query[p * width + e] = part[e] * scale if d < dim else 0.0
            sums[p * width + e], carried[p * width + e] = 0.0, 0.0

    top, total, carried_total, steps = LOWEST, 0.0, 0.0, 0
    scores, held = (fr.local(f32, _KEYS_AT_ONCE), fr.local(f32, _KEYS_AT_ONCE * pieces * width))
    for first in range(begin, last + 1, stride):
        for u in range(_KEYS_AT_ONCE):
            at = base + min(first + u * teams + mine, last) * dim
            scores[u] = 0.0
            for p in range(pieces):
                k = load_f32(keys, at + offsets[p], width)
                v = load_f32(values, at + offsets[p], width)
                for e in range(width):
                    scores[u] = fr.fma(query[p * width + e], k[e], scores[u])
                    held[(u * pieces + p) * width + e] = v[e]
        before = top
        for u in range(_KEYS_AT_ONCE):
            score = _team_sum(scores[u], team)
            scores[u] = score if first + u * teams + mine <= last else -math.inf
            top = max(top, scores[u])
        decay = fr.exp(before - top)
        total, carried_total = total * decay, carried_total * decay
        for i in range(pieces * width):
            sums[i], carried[i] = sums[i] * decay, carried[i] * decay
        for u in range(_KEYS_AT_ONCE):
            weight = fr.exp(scores[u] - top)
            total += weight
            for i in range(pieces * width):
                sums[i] = fr.fma(weight, held[u * pieces * width + i], sums[i])
        steps += 1  # noqa: SIM113 (kernels have no enumerate)
        if steps % (RUN // _KEYS_AT_ONCE) == 0:
            carried_total, total = carry(carried_total, total)
            for i in range(pieces * width):
                carried[i], sums[i] = carry(carried[i], sums[i])
    total += carried_total
    for i in range(pieces * width):
        sums[i] += carried[i]

    # Each team has a softmax of its own. Bring them to one maximum, and add them up.
    tops, totals, parts = (
        fr.shared(f32, teams),
        fr.shared(f32, teams),
        fr.shared(f32, teams * dim),
    )
    if member == 0:
        tops[mine] = top
    fr.barrier()
    highest = fr.simd_max(tops[fr.lane_id() % teams])
    correction = fr.exp(top - highest)
    if member == 0:
        totals[mine] = total * correction
    for p in range(pieces):
        if (p * team + member) * width < dim:
            for e in range(width):
                parts[mine * dim + offsets[p] + e] = sums[p * width + e] * correction
    fr.barrier()
    whole = fr.simd_sum(totals[fr.lane_id()] if fr.lane_id() < teams else 0.0)
    share = (head * fr.group_count(1) + fr.group_id(1)) * (dim + 2)
    for d in range(thread, dim, workgroup_size):
        value = 0.0
        for t in range(teams):
            value += parts[t * dim + d]
        if split:
            out[share + d] = value
        else:
            out[head * dim + d] = value / whole
    if split and thread == 0:
        out[share + dim], out[share + dim + 1] = highest, whole


@template(checked=False, workgroup_size=32)
def _merge(shares: In[f32, Literal[3]], out: Out[Any]) -> None:
    """Each share of a head holds its weighted values, then its maximum and its sum of weights."""
    head, lane, count, dim = (fr.group_id(0), fr.lane_id(), shares.shape[1], shares.shape[2] - 2)
    d = min(fr.group_id(1) * 32 + lane, dim - 1)
    values = fr.local(f32, _MAX_SPLITS)
    for s in range(_MAX_SPLITS):
        values[s] = shares[head, min(s, count - 1), d]
    top, total = (
        shares[head, min(lane, count - 1), dim],
        shares[head, min(lane, count - 1), dim + 1],
    )
    highest = fr.simd_max(top)
    weight = fr.exp(top - highest) if lane < count else 0.0
    value = 0.0
    for s in range(_MAX_SPLITS):
        value = fr.fma(fr.simd_shuffle(weight, s), values[s], value)
    whole = fr.simd_sum(weight * total)
    if fr.group_id(1) * 32 + lane < dim:
        out[head * dim + d] = value / whole


@func
def _mix(
    sums: Any, decay: f32, weights: Any, v_tile: Any, depth: Any, seen: Any, dim: int, width: int
) -> None:
    """`sums = sums * decay + weights @ v_tile`, over the tile's first `seen` positions.

    The weight of a later position is 0, but that would not cancel a value of NaN or infinity.
    """
    mixed = fr.local(f32, width)
    for d in range(0, depth, width):
        for e in range(width):
            mixed[e] = 0.0
        for j in range(len(weights)):
            if j < seen:
                v = load_f32(v_tile, j * dim + d, width)
                for e in range(width):
                    mixed[e] = fr.fma(weights[j], v[e], mixed[e])
        for e in range(width):
            sums[d + e] = fr.fma(sums[d + e], decay, mixed[e])


@template(checked=False)
def _prefill(
    q: In[Any, Literal[3]],
    keys: In[Any],
    values: In[Any],
    out: Out[Any, Literal[3]],
    cache: In[Any],
    position: i32,
    scale: f32,
    sharing: i32,
    *,
    dim: int,
    width: int,
    tile: int,
    workgroup_size: int,
) -> None:
    """Each thread takes one query, so a softmax needs no reduction, and a key serves all lanes."""
    rows, head, thread = q.shape[0], fr.group_id(1), fr.local_id()
    first_row = (fr.group_count(0) - 1 - fr.group_id(0)) * workgroup_size  # the longest go first
    row = min(first_row + thread, rows - 1)
    start = min(max(position, 0), len(cache) - rows)
    last = start + min(first_row + workgroup_size, rows) - 1
    base = head // sharing * len(cache) * dim
    depth = q.shape[2]  # `dim` again, but not a constant, so that loops over it stay loops

    query, sums, scores = fr.local(f32, dim), fr.local(f32, dim), fr.local(f32, tile)
    k_tile, v_tile = fr.shared(f32, tile * dim), fr.shared(f32, tile * dim)
    carried = fr.local(f32, dim)  # the sums of earlier runs of tiles, relative to `carried_top`
    for d in range(depth):
        query[d], sums[d], carried[d] = q[row, head, d] * scale, 0.0, 0.0
    top, total, carried_top, carried_total = LOWEST, 0.0, LOWEST, 0.0
    for first in range(0, last + 1, tile):
        fr.barrier()
        valid = (last + 1 - first) * dim
        for i in range(thread, tile * dim, workgroup_size):
            k_tile[i] = keys[base + first * dim + i] if i < valid else 0.0
            v_tile[i] = values[base + first * dim + i] if i < valid else 0.0
        fr.barrier()

        for j in range(tile):
            scores[j] = 0.0
        for d in range(0, depth, width):
            mine = load_f32(query, d, width)
            for j in range(tile):
                k = load_f32(k_tile, j * dim + d, width)
                for e in range(width):
                    scores[j] = fr.fma(mine[e], k[e], scores[j])
        before = top
        for j in range(tile):
            scores[j] = scores[j] if first + j <= start + row else -math.inf
            top = max(top, scores[j])
        decay, added = fr.exp(before - top), 0.0
        for j in range(tile):
            scores[j] = fr.exp(scores[j] - top)
            added += scores[j]
        total = fr.fma(total, decay, added)
        if first + tile <= start + first_row + 1:  # every row of the group sees the whole tile
            _mix(sums, decay, scores, v_tile, depth, tile, dim, width)
        else:
            _mix(sums, decay, scores, v_tile, depth, start + row + 1 - first, dim, width)

        if (first + tile) % (RUN * tile) == 0 or first + tile > last:
            decay, carried_top = fr.exp(carried_top - top), top
            carried_total, total = carry(carried_total * decay, total)
            for d in range(depth):
                carried[d], sums[d] = carry(carried[d] * decay, sums[d])
    if first_row + thread < rows:
        for d in range(depth):
            out[row, head, d] = carried[d] / carried_total
