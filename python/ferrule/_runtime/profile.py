"""When each command ran on the device: as a table, and as a trace for Perfetto."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from ferrule import _core
from ferrule._runtime.explain import context

_TRACKS = {"submissions": 1, "barriers": 2, "commands": 3, "labels": 4}  # the trace's thread ids


@dataclass(frozen=True)
class Timing:
    """When one command ran on the device. `Profile.timings` has one for each command.

    Attributes:
        name: The kernel's name, or "copy" or "fill".
        submission: The submission that held the command, numbered from 0 within the profile. An
            event inside a command buffer starts a new one.
        level: The command's level in that submission. Barriers stand between levels.
        start: Microseconds from the start of the profile's first command.
        duration: How long the command ran, in microseconds.
        op: The op that recorded the command, such as "matmul", or None.
        shapes: The types and shapes of that op's tensors, as text, or None.
        label: The names of the `CommandBuffer.label` blocks around the command, outermost first
            and joined by "/", or None.
    """

    __module__ = "ferrule"

    name: str
    submission: int
    level: int
    start: float
    duration: float
    op: str | None = None
    shapes: str | None = None
    label: str | None = None


class Profile:
    """The timings of the commands submitted in a `Device.profile` block, which makes one.

    Printing it gives a table of calls and times, with the largest total first. It has a row for
    each kernel, and for each label, op and set of shapes that the kernel ran under.
    """

    __module__ = "ferrule"

    def __init__(self, samples: _core.Samples, device_name: str) -> None:
        self._samples, self._device_name = samples, device_name

    @property
    def timings(self) -> list[Timing]:
        """A `Timing` for each command that has ended, in the order in which the commands ran."""
        samples = self._samples.all()
        origin = min((begin for _, _, _, begin, *_ in samples), default=0)
        return [
            Timing(name, submission, level, (begin - origin) / 1e3, (end - begin) / 1e3, *part_of)
            for name, submission, level, begin, end, *part_of in samples
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the timings as a Chrome trace, a JSON file that Perfetto opens.

        The trace has a track each for submissions, barriers and commands. A command has its op,
        shapes and label as arguments, and if any has a label, labels have a track too.

        Args:
            path: The file to write. An existing file is replaced.
        """
        import json

        events = [_metadata("process_name", 0, self._device_name)]
        slices = []
        for number, group in itertools.groupby(self.timings, attrgetter("submission")):
            slices += _submission_events(number, list(group))
        has_labels = any(event["cat"] == "labels" for event in slices)
        tracks = [name for name in _TRACKS if name != "labels" or has_labels]
        events += [_metadata("thread_name", _TRACKS[name], name) for name in tracks] + slices
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"displayTimeUnit": "ns", "traceEvents": events}, file)

    def __repr__(self) -> str:
        durations = defaultdict(list)
        for timing in self.timings:
            durations[timing.name, context(timing.op, timing.shapes, timing.label)].append(
                timing.duration
            )
        total = sum(map(sum, durations.values()))
        width = max(map(len, ["kernel", *(name for name, _ in durations)]))
        lines = [f"{'kernel':<{width}}    calls    total µs    mean µs     max µs   share"]
        if any(part_of for _, part_of in durations):
            lines[0] += "  part of"
        for (name, part_of), times in sorted(durations.items(), key=lambda item: -sum(item[1])):
            spent = sum(times)
            lines.append(
                f"{name:<{width}} {len(times):>8} {spent:>11.1f} {spent / len(times):>10.2f} "
                f"{max(times):>10.2f} {spent / (total or 1):>7.1%}  {part_of}".rstrip()
            )
        lines.append(f"{'all':<{width}} {sum(map(len, durations.values())):>8} {total:>11.1f}")
        return "\n".join(lines)


def _metadata(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": {"name": name}}


def _slice(
    track: str, name: str, start: float, duration: float, **args: int | str
) -> dict[str, Any]:
    place = {"pid": 1, "tid": _TRACKS[track], "cat": track}
    return {"ph": "X", "name": name, "ts": start, "dur": duration, "args": args, **place}


def _slice_over(track: str, name: str, timings: list[Timing]) -> dict[str, Any]:
    start, end = min(t.start for t in timings), max(t.start + t.duration for t in timings)
    return _slice(track, name, start, end - start)


def _submission_events(number: int, timings: list[Timing]) -> list[dict[str, Any]]:
    events = [_slice_over("submissions", f"submission {number}", timings)]
    for t in timings:
        given = {"op": t.op, "shapes": t.shapes, "label": t.label}
        part_of = {field: text for field, text in given.items() if text is not None}
        events.append(_slice("commands", t.name, t.start, t.duration, level=t.level, **part_of))
    for label, group in itertools.groupby(timings, attrgetter("label")):
        if label is not None:
            events.append(_slice_over("labels", label, list(group)))
    for before, after in itertools.pairwise(timings):
        if after.level != before.level:
            ended = before.start + before.duration
            gap = max(after.start - ended, 0)
            events.append(_slice("barriers", "barrier", ended, gap, before_level=after.level))
    return events
