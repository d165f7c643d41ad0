"""The portable attention kernel for one row of queries on a GPU, and its planner.

It spreads the work over more threads than tiles would. `decodes_by_head` says where that wins.

A workgroup takes one query head. Its threads form teams, and the lanes of a team divide a head's
elements among them. Each team runs an online softmax over keys of its own: it keeps a running
maximum of the scores, and rescales its sums whenever that maximum rises. The workgroup combines its
teams' results at the end.

A long cache is also divided among several workgroups (split-K, or flash-decoding). Each writes a
partial, in the format that `AttentionProblem` gives, for `merge` to combine.
"""

import math
from typing import Any

from ferrule._dtypes import f32, i32
from ferrule._lang import intrinsics as fr
from ferrule._lang.annotations import In, Out
from ferrule._lang.kernel import func, op_kernel
from ferrule.ops._dispatches import GroupDispatch
from ferrule.ops._helpers import LOWEST, RUN, assert_in_bounds, carry, load_f32, team_sum
from ferrule.ops._problems import AttentionProblem

_KEYS_PER_STEP = 4  # of one team, so that the loads of several keys are in flight together
_PREFETCHED_STEPS = 4
_PREFETCH_STRIDE = 32  # elements, which is at most one 128-byte cache line


def decode(p: AttentionProblem) -> GroupDispatch:
    *_, heads, dim = p.q.shape
    width, team_size, workgroup_size = _layout(dim)
    kernel = _decode.specialize(
        dim=dim,
        width=width,
        team_size=team_size,
        writes_partials=p.splits > 1,
        workgroup_size=workgroup_size,
    )
    args = [p.q, p.keys, p.values, p.out, p.cache_positions(), p.position, p.scale, p.sharing]
    return GroupDispatch(kernel, args, (heads, p.splits), work=2 * heads * dim * p.capacity)


def keys_per_step(dim: int) -> int:
    """How many keys a workgroup takes at once."""
    _, team_size, workgroup_size = _layout(dim)
    return workgroup_size // team_size * _KEYS_PER_STEP


def _layout(dim: int) -> tuple[int, int, int]:
    """The elements in a lane's load, the lanes in a team, and the threads in a workgroup."""
    width = 4 if dim % 4 == 0 else 1
    # The smallest power of two that covers a head with one load in each lane, up to a SIMD group.
    team_size = min(32, 1 << (dim // width - 1).bit_length())
    return width, team_size, min(32 * team_size, 512)  # at most 32 teams


@op_kernel()
def _decode(
    q: In[Any],
    keys: In[Any],
    values: In[Any],
    out: Out[Any],  # the result, or the partials
    cache: In[Any],  # `AttentionProblem.cache_positions`
    position: i32,
    scale: f32,
    sharing: i32,  # query heads per KV head
    *,
    dim: int,
    width: int,
    team_size: int,
    writes_partials: bool,
    workgroup_size: int,
) -> None:
    """Attention for one query head (grid axis 0) over one split of the keys (grid axis 1)."""
    teams = workgroup_size // team_size
    loads = (dim + team_size * width - 1) // (team_size * width)  # by one lane, of one head
    head, thread = fr.group_id(0), fr.local_id()
    team, team_lane = thread // team_size, thread % team_size
    kv_start = head // sharing * len(cache) * dim
    last_key = min(max(i32(position), 0), len(cache) - 1)
    # A step of the workgroup takes consecutive keys, and steps go to the splits round-robin.
    begin = fr.group_id(1) * teams * _KEYS_PER_STEP
    stride = fr.group_count(1) * teams * _KEYS_PER_STEP
    _prefetch(keys, values, kv_start, begin, stride, last_key, thread, teams, dim, workgroup_size)
    assert_in_bounds(cache[position])

    # 1. Load this lane's elements of the query, and zero the same elements of the output.
    query = fr.local(f32, loads * width)
    sums = fr.local(f32, loads * width)  # weighted values, since the last `carry`
    offsets = fr.local(i32, loads)  # where in a head each of this lane's loads starts
    carried = fr.local(f32, loads * width)  # weighted values, up to the last `carry`
    for load in range(loads):
        start = (load * team_size + team_lane) * width
        # A load past the head's end repeats the last elements; the query is zero-padded there.
        offsets[load] = start if dim % (team_size * width) == 0 else min(start, dim - width)
        elements = load_f32(q, head * dim + offsets[load], width)
        for i in range(width):
            query[load * width + i] = elements[i] * scale if start < dim else 0.0
            sums[load * width + i], carried[load * width + i] = 0.0, 0.0

    # 2. The team's online softmax. Its sums are relative to `running_max`.
    running_max, weight_sum, carried_weight_sum, steps = LOWEST, 0.0, 0.0, 0
    scores = fr.local(f32, _KEYS_PER_STEP)
    held = fr.local(f32, _KEYS_PER_STEP * loads * width)  # the step's values, loaded with its keys
    for first_key in range(begin, last_key + 1, stride):
        for n in range(_KEYS_PER_STEP):
            key_start = kv_start + min(first_key + n * teams + team, last_key) * dim
            _load_key_and_value(scores, held, n, query, keys, values, key_start, offsets, width)
        previous_max = running_max
        for n in range(_KEYS_PER_STEP):
            score = team_sum(scores[n], team_size)
            scores[n] = score if first_key + n * teams + team <= last_key else -math.inf
            running_max = max(running_max, scores[n])
        rescale = fr.exp(previous_max - running_max)
        weight_sum, carried_weight_sum = weight_sum * rescale, carried_weight_sum * rescale
        for i in range(loads * width):
            sums[i], carried[i] = sums[i] * rescale, carried[i] * rescale
        for n in range(_KEYS_PER_STEP):
            weight = fr.exp(scores[n] - running_max)
            weight_sum += weight
            for i in range(loads * width):
                sums[i] = fr.fma(weight, held[n * loads * width + i], sums[i])
        steps += 1  # noqa: SIM113 (kernels have no enumerate)
        if steps % (RUN // _KEYS_PER_STEP) == 0:
            carried_weight_sum, weight_sum = carry(carried_weight_sum, weight_sum)
            for i in range(loads * width):
                carried[i], sums[i] = carry(carried[i], sums[i])
    weight_sum += carried_weight_sum
    for i in range(loads * width):
        sums[i] += carried[i]

    # 3. Rescale each team's sums to the workgroup's maximum, and put them in shared memory.
    tops = fr.shared(f32, teams)  # each team's running maximum
    totals = fr.shared(f32, teams)  # each team's sum of weights
    parts = fr.shared(f32, teams * dim)  # each team's weighted values
    if team_lane == 0:
        tops[team] = running_max
    fr.barrier()
    group_max = fr.simd_max(tops[fr.lane_id() % teams])
    rescale = fr.exp(running_max - group_max)
    if team_lane == 0:
        totals[team] = weight_sum * rescale
    for load in range(loads):
        if (load * team_size + team_lane) * width < dim:
            for i in range(width):
                parts[team * dim + offsets[load] + i] = sums[load * width + i] * rescale
    fr.barrier()

    # 4. Add up the teams.
    _write_output(out, parts, totals, group_max, head, thread, dim, writes_partials, workgroup_size)


@func
def _prefetch(
    keys: Any,
    values: Any,
    kv_start: Any,
    begin: Any,
    stride: Any,
    last_key: Any,
    thread: Any,
    teams: int,
    dim: int,
    workgroup_size: int,
) -> None:
    """Prefetches the keys and values of the workgroup's first steps, while the last kernel runs."""
    for first_key in range(begin, min(last_key + 1, begin + _PREFETCHED_STEPS * stride), stride):
        for i in range(
            thread * _PREFETCH_STRIDE,
            min(teams * _KEYS_PER_STEP, last_key + 1 - first_key) * dim,
            _PREFETCH_STRIDE * workgroup_size,
        ):
            fr.prefetch(keys, kv_start + first_key * dim + i)
            fr.prefetch(values, kv_start + first_key * dim + i)


@func
def _load_key_and_value(
    scores: Any,
    step_values: Any,
    n: Any,
    query: Any,
    keys: Any,
    values: Any,
    key_start: Any,
    offsets: Any,
    width: int,
) -> None:
    """Leaves this lane's part of `query . key` in `scores[n]`, and its part of the key's value in
    row `n` of `step_values`."""
    scores[n] = 0.0
    for load in range(len(offsets)):
        key = load_f32(keys, key_start + offsets[load], width)
        value = load_f32(values, key_start + offsets[load], width)
        for i in range(width):
            scores[n] = fr.fma(query[load * width + i], key[i], scores[n])
            step_values[(n * len(offsets) + load) * width + i] = value[i]


@func
def _write_output(
    out: Any,
    team_outputs: Any,
    team_weight_sums: Any,
    group_max: Any,
    head: Any,
    thread: Any,
    dim: int,
    writes_partials: bool,
    workgroup_size: int,
) -> None:
    """Writes the sum of the teams' outputs: normalised, or else as this split's partial."""
    teams = len(team_weight_sums)
    weight_sum = fr.simd_sum(team_weight_sums[fr.lane_id()] if fr.lane_id() < teams else 0.0)
    partial = (head * fr.group_count(1) + fr.group_id(1)) * (dim + 2)
    for d in range(thread, dim, workgroup_size):
        value = 0.0
        for team in range(teams):
            value += team_outputs[team * dim + d]
        if writes_partials:
            out[partial + d] = value
        else:
            out[head * dim + d] = value / weight_sum
    if writes_partials and thread == 0:
        out[partial + dim], out[partial + dim + 1] = group_max, weight_sum
