"""Orders a call's steps by level, and gives each temporary a place.

Memory is reused only by a later level, so reuse adds no barrier.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import NamedTuple

from ferrule.torch._graph.nodes import Argument, Node

_ALIGNMENT = 256
# Sharing fewer bytes than this is not worth a barrier, or rebinding kernels when a result moves.
_LARGE = 4 << 20
_MOST_HOSTS = 4  # the largest results, in which temporaries lie until the results are written


class Access(NamedTuple):
    """The memory that a step uses."""

    writes: Node
    reads: Sequence[Node]  # and an op's scratch, which is its own


class Place(NamedTuple):
    inside: Node | None  # a result that is written later, or None for the arena
    offset: int


class MemoryPlan(NamedTuple):
    levels: Sequence[int]
    places: Mapping[Node, Place]
    arena_bytes: int


def plan_memory(
    steps: Sequence[Access], results: Sequence[Node], *, aliased: bool, moves_are_free: bool
) -> MemoryPlan:
    """If the arguments are `aliased`, they are ordered as if they were one memory.

    A result moves at each call. Unless `moves_are_free`, only a large one holds temporaries.
    """
    hosts = [result for result in results if moves_are_free or _nbytes(result) >= _LARGE]
    place = functools.partial(_place, steps, set(results), hosts)
    predecessors = _predecessors(steps, aliased)
    earliest: list[int] = []
    for earlier in predecessors:
        earliest.append(1 + max((earliest[step] for step in earlier), default=-1))
    best = place(earliest)
    if best.arena_bytes < _LARGE:
        return best
    latest = [max(earliest)] * len(steps)
    for step in reversed(range(len(steps))):
        for earlier_step in predecessors[step]:
            latest[earlier_step] = min(latest[earlier_step], latest[step] - 1)
    best = min(best, place(latest), key=lambda plan: plan.arena_bytes)
    # Independent steps that run together hold more than PyTorch would, which runs them in turn.
    in_turn = place(range(len(steps)))
    return in_turn if in_turn.arena_bytes + _LARGE < best.arena_bytes else best


def _predecessors(steps: Sequence[Access], aliased: bool) -> list[set[int]]:
    def memory(node: Node) -> Hashable:
        return Argument if aliased and isinstance(node.work, Argument) else node

    writer: dict[Hashable, int] = {}
    readers: defaultdict[Hashable, list[int]] = defaultdict(list)
    found = []
    for step, access in enumerate(steps):
        written, read = memory(access.writes), [memory(node) for node in access.reads]
        writers = (writer[used] for used in (written, *read) if used in writer)
        found.append({*writers, *readers.pop(written, ())})
        writer[written] = step
        for used in read:
            readers[used].append(step)
    return found


def _nbytes(node: Node) -> int:
    return node.size * node.layout.dtype.itemsize


def _place(
    steps: Sequence[Access], results: Set[Node], hosts: Sequence[Node], levels: Sequence[int]
) -> MemoryPlan:
    lives: dict[Node, range] = {}
    for access, level in zip(steps, levels, strict=True):
        for node in access.writes, *access.reads:
            life = lives.get(node, range(level, level))
            lives[node] = range(min(life.start, level), max(life.stop, level + 1))
    hosts = sorted(filter(lives.__contains__, hosts), key=_nbytes, reverse=True)[:_MOST_HOSTS]
    temporaries = [n for n in lives if not isinstance(n.work, Argument) and n not in results]
    taken: defaultdict[tuple[Node | None, int], list[tuple[int, int]]] = defaultdict(list)
    places, arena_bytes = {}, 0
    for node in sorted(temporaries, key=_nbytes, reverse=True):
        size, life = -(-_nbytes(node) // _ALIGNMENT) * _ALIGNMENT, lives[node]
        for host in (*(host for host in hosts if lives[host].start >= life.stop), None):
            offset = 0
            for start, end in sorted({span for level in life for span in taken[host, level]}):
                if start >= offset + size:
                    break
                offset = max(offset, end)
            if host is None or offset + size <= _nbytes(host):
                break
        places[node] = Place(host, offset)
        arena_bytes = arena_bytes if host else max(arena_bytes, offset + size)
        for level in life:
            taken[host, level].append((offset, offset + size))
    return MemoryPlan(levels, places, arena_bytes)
