"""When each command ran on the device: as a table, and as a trace for Perfetto."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from ferrule import _core

_TRACKS = {"submissions": 1, "barriers": 2, "commands": 3}  # each is a thread id in the trace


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
    """

    __module__ = "ferrule"

    name: str
    submission: int
    level: int
    start: float
    duration: float


class Profile:
    """The timings of the commands submitted in a `Device.profile` block, which makes one.

    Printing it gives a table of calls and times by kernel, with the largest total first.
    """

    __module__ = "ferrule"

    def __init__(self, samples: _core.Samples, device_name: str) -> None:
        self._samples, self._device_name = samples, device_name

    @property
    def timings(self) -> list[Timing]:
        """A `Timing` for each command that has ended, in the order in which the commands ran."""
        samples = self._samples.all()
        origin = min((begin for *_, begin, _ in samples), default=0)
        return [
            Timing(name, submission, level, (begin - origin) / 1e3, (end - begin) / 1e3)
            for name, submission, level, begin, end in samples
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the timings as a Chrome trace, a JSON file that Perfetto opens.

        The trace has a track each for submissions, barriers and commands.

        Args:
            path: The file to write. An existing file is replaced.
        """
        import json

        events = [_metadata("process_name", 0, self._device_name)]
        events += [_metadata("thread_name", track, name) for name, track in _TRACKS.items()]
        for number, group in itertools.groupby(self.timings, attrgetter("submission")):
            events += _submission_events(number, list(group))
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"displayTimeUnit": "ns", "traceEvents": events}, file)

    def __repr__(self) -> str:
        durations = defaultdict(list)
        for timing in self.timings:
            durations[timing.name].append(timing.duration)
        total = sum(map(sum, durations.values()))
        width = max(map(len, ["kernel", *durations]))
        lines = [f"{'kernel':<{width}}    calls    total µs    mean µs     max µs   share"]
        for name, times in sorted(durations.items(), key=lambda item: -sum(item[1])):
            spent = sum(times)
            lines.append(
                f"{name:<{width}} {len(times):>8} {spent:>11.1f} {spent / len(times):>10.2f} "
                f"{max(times):>10.2f} {spent / (total or 1):>7.1%}"
            )
        lines.append(f"{'all':<{width}} {sum(map(len, durations.values())):>8} {total:>11.1f}")
        return "\n".join(lines)


def _metadata(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": {"name": name}}


def _slice(track: str, name: str, start: float, duration: float, **args: int) -> dict[str, Any]:
    place = {"pid": 1, "tid": _TRACKS[track], "cat": track}
    return {"ph": "X", "name": name, "ts": start, "dur": duration, "args": args, **place}


def _submission_events(number: int, timings: list[Timing]) -> list[dict[str, Any]]:
    start, end = min(t.start for t in timings), max(t.start + t.duration for t in timings)
    events = [_slice("submissions", f"submission {number}", start, end - start)]
    events += [_slice("commands", t.name, t.start, t.duration, level=t.level) for t in timings]
    for before, after in itertools.pairwise(timings):
        if after.level != before.level:
            ended = before.start + before.duration
            gap = max(after.start - ended, 0)
            events.append(_slice("barriers", "barrier", ended, gap, before_level=after.level))
    return events
