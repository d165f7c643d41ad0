"""Places the barriers around staged tiles, each as late as it can be.

One is needed before a read of a tile that was written since the last barrier, and before a write to
memory that was used since then, perhaps by another tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ferrule._compile.emit.cuda_tiles import steps as c
from ferrule.ir import _descriptor as d
from ferrule.ir._builder import Builder


def with_fences(body: d.Block, places: Mapping[c.Staged, range], builder: Builder) -> d.Block:
    """`places` has each staged tile's bytes."""
    return _Fences(places, builder, ()).block(body)


def _used_in(step: d.Step) -> set[c.Staged]:
    steps = (s for s in d.walk([step]) if isinstance(s, d.TileStep))
    return {tile for s in steps for tile in c.staged((*s.read, *s.written))}


class _Fences:
    """The walk over one block."""

    def __init__(
        self, places: Mapping[c.Staged, range], builder: Builder, used: Iterable[c.Staged]
    ) -> None:
        self._places, self._builder = places, builder
        self._steps: list[d.Step] = []
        # Since the last barrier: the tiles that were read or written, and the steps that wrote.
        self._used = set(used)
        self._writers: list[d.TileStep] = []

    def block(self, block: d.Block) -> d.Block:
        for step in block:
            if isinstance(step, c.Pipelined):
                # The loop has a fence at the start of each iteration, and one if it has none.
                self._make_room(step.rings)
                self._nested(step, set())
            elif d.blocks_of(step):
                if self._writers:
                    self._fence()
                repeated = set() if isinstance(step, d.Branch) else _used_in(step)
                self._nested(step, self._used | repeated)
            elif isinstance(step, d.Sync):  # a copy must end before its source is written
                self._fence()
            else:
                if isinstance(step, d.TileStep):
                    self._access(step)
                self._steps.append(step)
        return tuple(self._steps)

    def _nested(self, step: d.Step, used: set[c.Staged]) -> None:
        def rewrite(inner: d.Block) -> d.Block:
            return _Fences(self._places, self._builder, used).block(inner)

        self._steps.append(self._builder.rebuilt(step, rewrite))
        self._used, self._writers = used | _used_in(step), []

    def _access(self, step: d.TileStep) -> None:
        read, written = c.staged(step.read), c.staged(step.written)
        if any(tile in writer.written for writer in self._writers for tile in read):
            self._fence()
        self._make_room(written)
        self._used.update(read, written)
        if written:
            self._writers.append(step)

    def _make_room(self, tiles: Iterable[c.Staged]) -> None:
        pairs = ((self._places[new], self._places[old]) for new in tiles for old in self._used)
        if any(a.start < b.stop and b.start < a.stop for a, b in pairs):
            self._fence()

    def _fence(self) -> None:
        copies = any(isinstance(writer, c.CopyIn) for writer in self._writers)
        self._steps.append(c.Fence(copies, bool(self._writers)))
        self._used, self._writers = set(), []
