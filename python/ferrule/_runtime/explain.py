"""Why each barrier is there, as text and as a drawing of the levels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# By whether the earlier command writes, and whether the later one does.
_HAZARDS = {
    (True, False): "read after write",
    (False, True): "write after read",
    (True, True): "write after write",
}
_ASKED_FOR = "asked for by the barrier mode or by barrier()"
_MAX_SEARCHED = 32  # commands of a level to search for a hazard, so the search is not quadratic
_MAX_ROWS, _MAX_COLUMNS, _MAX_LABEL = 100, 6, 20
_BOX_WIDTH, _BOX_HEIGHT, _GAP, _ROW_HEIGHT, _MARGIN = 160, 26, 8, 54, 64
_COLOURS = ("#dbeafe", "#dcfce7", "#fef3c7", "#fce7f3", "#ede9fe", "#cffafe")


class Command(NamedTuple):
    """One recorded command, as the core describes it for `explain()`."""

    name: str
    level: int
    uses: list[tuple[str, int, int, bool]]  # (parameter, start address, end address, is written)
    op: str | None = None
    shapes: str | None = None
    label: str | None = None


def context(op: str | None, shapes: str | None, label: str | None) -> str:
    """What a command is part of, on one line, as in "layer 0: ops.add(a f32[4], ...)"."""
    return _printable(": ".join(filter(None, [label, op and f"ops.{op}({shapes})"])))


@dataclass(frozen=True)
class Barrier:
    """One barrier of an `Explanation`, with a pair of commands whose hazard makes it necessary.

    If the barrier mode or `Binder.barrier` asked for the barrier, and no hazard is found, only
    `level` and `reason` are set.

    Attributes:
        level: The level that the barrier comes before, as an index into `Explanation.levels`.
        reason: Why the barrier is there, as a sentence.
        hazard: "read after write", "write after read" or "write after write".
        earlier: The command before the barrier. Commands are numbered from 0 in recorded order.
        later: The command after the barrier.
        parameter: The name of the later command's parameter that has the hazard.
        span: The bytes that both commands use, counted from the start of that parameter's memory.
    """

    __module__ = "ferrule"

    level: int
    reason: str
    hazard: str | None = None
    earlier: int | None = None
    later: int | None = None
    parameter: str | None = None
    span: range | None = None


class Explanation:
    """How recorded work is scheduled. `CommandBuffer.explain` and `Tape.explain` make one.

    A level is a set of commands with no barrier between them, which may run at the same time.
    Printing an explanation lists the barriers between the levels, with their reasons, and Jupyter
    draws it.

    Attributes:
        levels: For each level, its commands, numbered from 0 in recorded order. The commands of an
            indirect command buffer are placed one by one, as in a tape, which may need fewer
            barriers than `commit` does.
        ops: For each command, the name of the op that recorded it, or None.
        shapes: For each command, the types and shapes of that op's tensors as text, or None.
        labels: For each command, its label as in `Timing.label`, or None.
        barriers: A `Barrier` for each barrier. An event also separates two levels, with no
            `Barrier`.

    Example:
        >>> x, y, z = dev.empty(4), dev.empty(4), dev.empty(4)
        >>> with dev.command_buffer() as cb:
        ...     cb.fill(x, 1.0)
        ...     cb.copy(x, y)
        ...     cb.fill(z, 2.0)
        ...     explanation = cb.explain()
        >>> explanation.levels
        [[0, 2], [1]]
        >>> print(explanation)
        3 commands in 2 levels, with 1 barriers
        before level 1, read after write: #1 copy reads bytes 0 to 16 of source, which #0 fill ...
    """

    __module__ = "ferrule"

    def __init__(self, batches: list[list[Command]]) -> None:
        self._commands = list(itertools.chain.from_iterable(batches))
        self.ops = [command.op for command in self._commands]
        self.shapes = [command.shapes for command in self._commands]
        self.labels = [command.label for command in self._commands]
        self.levels: list[list[int]] = []
        self.barriers: list[Barrier] = []
        numbers = itertools.count()
        for batch in batches:  # an event separates two batches, not a barrier
            first = len(self.levels)
            self.levels += [[] for _ in range(1 + max((c.level for c in batch), default=-1))]
            for command in batch:
                self.levels[first + command.level].append(next(numbers))
            self.barriers += map(self._barrier, range(first + 1, len(self.levels)))

    def _barrier(self, level: int) -> Barrier:
        """Explains the barrier before `level` by the first hazard found across that barrier."""
        # If a hazard made this level, then the level's first command has that hazard.
        candidates = self.levels[level][:_MAX_SEARCHED], reversed(self.levels[level - 1])
        for later, earlier in itertools.product(*candidates):
            pairs = itertools.product(self._commands[earlier].uses, self._commands[later].uses)
            for (old, begin, end, wrote), (new, start, stop, writes) in pairs:
                span = range(max(begin, start) - start, min(end, stop) - start)
                if span and (wrote or writes):
                    hazard = _HAZARDS[wrote, writes]
                    reason = (
                        f"{hazard}: {self._label(later)} {'writes' if writes else 'reads'} bytes "
                        f"{span.start} to {span.stop} of {new}, which {self._label(earlier)} "
                        f"{'writes' if wrote else 'reads'} as {old}"
                    )
                    return Barrier(level, reason, hazard, earlier, later, new, span)
        return Barrier(level, _ASKED_FOR)

    def _label(self, index: int) -> str:
        command = self._commands[index]
        part_of = context(command.op, command.shapes, command.label)
        return f"#{index} {command.name}" + (f" [{part_of}]" if part_of else "")

    def __repr__(self) -> str:
        counts = len(self._commands), len(self.levels), len(self.barriers)
        lines = ["{} commands in {} levels, with {} barriers".format(*counts)]
        lines += [f"before level {barrier.level}, {barrier.reason}" for barrier in self.barriers]
        return "\n".join(lines)

    def svg(self) -> str:
        """Returns an SVG drawing: a row for each of the first 100 levels, with barriers between."""
        rows = self.levels[:_MAX_ROWS]
        width = 2 * _MARGIN + _MAX_COLUMNS * (_BOX_WIDTH + _GAP)
        height = _ROW_HEIGHT * max(len(rows) + (len(self.levels) > _MAX_ROWS), 1)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="12">\n'
            '<rect width="100%" height="100%" fill="white"/>\n'
            + "\n".join(self._shapes(rows, width))
            + "\n</svg>"
        )

    _repr_svg_ = svg

    def _shapes(self, rows: list[list[int]], width: int) -> Iterator[str]:
        reasons = {barrier.level: barrier.reason for barrier in self.barriers}
        colours: dict[str, str] = {}
        for level, members in enumerate(rows):
            top = level * _ROW_HEIGHT + _GAP
            if level:
                y = top - _GAP + 2
                yield f'<path d="M{_MARGIN} {y}H{width - _GAP}" stroke="#b91c1c"/>'
                yield _text(_MARGIN, y - 4, reasons.get(level, "an event"), "#b91c1c")
            yield _text(_GAP, top + 17, f"{level:>5}", "#6b7280")
            for column, index in enumerate(members[:_MAX_COLUMNS]):
                name, left = self._commands[index].name, _MARGIN + column * (_BOX_WIDTH + _GAP)
                fill = colours.setdefault(name, _COLOURS[len(colours) % len(_COLOURS)])
                label = self._label(index)
                yield (
                    f'<rect x="{left}" y="{top}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" '
                    f'rx="4" fill="{fill}" stroke="#6b7280"><title>{_escape(label)}</title></rect>'
                )
                short = f"#{index} {self._commands[index].op or name}"
                if len(short) > _MAX_LABEL:
                    short = short[: _MAX_LABEL - 1] + "…"
                yield _text(left + _GAP, top + 17, short)
            if len(members) > _MAX_COLUMNS:
                yield _text(width - _MARGIN, top + 17, f"+{len(members) - _MAX_COLUMNS}")
        if len(self.levels) > len(rows):
            more = f"and {len(self.levels) - len(rows)} more levels"
            yield _text(_MARGIN, len(rows) * _ROW_HEIGHT + 17, more)


def _text(x: int, y: int, text: str, colour: str = "#111827") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}">{_escape(text)}</text>'


def _escape(text: str) -> str:
    import html

    # XML cannot hold most control characters, even as entities.
    return html.escape(_printable(text))


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
