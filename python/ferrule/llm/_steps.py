"""The device's work, as tapes: a prefill pass, the pick of prompts' first tokens, a decode step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import ferrule as fr
from ferrule import ops
from ferrule.llm._cache import Cache
from ferrule.llm._config import Config
from ferrule.llm._decoder import Decoder, Places
from ferrule.llm._pages import Tokens, pages_for
from ferrule.llm._rows import Row, Rows
from ferrule.llm._tuning import TUNINGS, bucket
from ferrule.llm._weights import Weights

_LOGIT_ROWS = 32  # `read_logits` computes this many at a time


class Pick(NamedTuple):
    """How many rows get a token, and what any of them needs beyond an argmax."""

    rows: int
    penalizes: bool = False
    samples: bool = False
    at_most: bool = False  # of a tape: `rows` is its bucket, and each replay gives the count

    @staticmethod
    def of(rows: Sequence[Row]) -> "Pick":
        penalizes = any(row.sampling.penalty != 1 for row in rows)
        return Pick(len(rows), penalizes, any(row.sampling.temperature for row in rows))


class Queued(NamedTuple):
    works: list[fr.Submitted]
    reports: fr.Tensor | None = None  # one for each row that gets a token

    def wait(self) -> list[int]:
        for work in self.works:
            work.wait()
        # An ordered read would wait for later steps, since every step binds the whole ring.
        return [] if self.reports is None else list(self.reports.numpy(ordered=False).tolist())


_Recorder = Callable[["Steps", fr.CommandBuffer, Any], None]


class Steps:
    """Owns all of a model's device memory. Only one thread at a time may use it."""

    def __init__(
        self,
        dev: fr.Device,
        c: Config,
        weights: Weights,
        end_tokens: frozenset[int],
        precision: str,
        cache_bytes: int | None,
        max_batch: int,
    ) -> None:
        self._dev, self.tuning = dev, TUNINGS[dev.backend]
        has_f16 = getattr(weights.layers[0].qkv.matrix, "dtype", None) is fr.f16
        stored = fr.f32 if precision == "exact" else fr.f16 if has_f16 else fr.bf16
        self.cache = Cache(dev, c, stored, weights.nbytes, cache_bytes)
        # A model with a short context never fills the larger buckets.
        chunks = self.tuning.chunks
        self.chunks = tuple(size for size in chunks if size <= bucket(self.cache.context, chunks))

        batch, chunk = bucket(max_batch, self.tuning.batches), self.chunks[-1]
        passed = stored if self.tuning.narrow else fr.f32
        self._decoder = Decoder(dev, c, weights, precision, passed, max(batch, chunk))
        # The engine queues a pick of first tokens and a decode step before it reads again.
        unread, width = self.tuning.ahead + 2, pages_for(self.cache.context)
        self.rows = Rows(dev, batch, width, unread, c.vocabulary, end_tokens)
        self._pass = dev.zeros(3 * chunk, fr.i32)  # ids, and if packed, positions and sequences
        self._ends = dev.empty((batch, c.width), fr.f32)  # the residuals of prompts' last tokens
        self.logits = dev.empty((max(batch, _LOGIT_ROWS), c.vocabulary), fr.f32)
        self._tapes: dict[tuple[Any, ...], fr.Tape] = {}

    def prepare(self, penalizes: bool) -> None:
        """Records, and so compiles, all that a lone greedy request of any length needs."""
        self.rows.prepare(penalizes)
        for size in self.chunks:
            self._tape(Steps._record_lone, size)
        self._tape(Steps._record_first, Pick(1, penalizes))
        self._tape(Steps._record_decode, Pick(1, penalizes))

    def make_room(self, pages: int) -> None:
        """Grows the cache if need be, so that `pages` can be taken."""
        if lacking := self.cache.lacks(pages):
            self._tapes.clear()
            self.cache.grow(lacking)

    def prefill(self, rows: Sequence[Row], pieces: Sequence[Tokens]) -> Queued:
        """Queues a piece of each row's prompt. A piece ends at its row's position."""
        lengths = [len(piece) for piece in pieces]
        count = sum(lengths)
        size = bucket(count, self.chunks)
        self.rows.upload(rows)
        if len(rows) == 1:
            self._pass[:count].write(pieces[0])
            tape = self._tape(Steps._record_lone, size)
            return Queued([tape.replay(rows=count, position=rows[0].position + 1 - count)])
        packed = np.zeros((3, size), np.int32)
        offsets = np.repeat([row.position - row.source for row in rows], lengths)
        sequences = np.repeat(np.arange(len(rows)), lengths)
        packed[:, :count] = np.concatenate(pieces), np.arange(count) + offsets, sequences
        self._pass[: 3 * size].write(packed.reshape(-1))
        return Queued([self._tape(Steps._record_packed, size).replay(rows=count)])

    def pick_first(self, pick: Pick) -> Queued:
        """Queues the first token of the leading rows of the last pass, whose prompts it ended."""
        return Queued([self._replay(Steps._record_first, pick)], self.rows.next_report())

    def decode(self, pick: Pick) -> Queued:
        """Queues a token for each row."""
        fixed = self.tuning.fixed_rows
        if 1 < pick.rows <= fixed and (pick.penalizes or pick.samples):
            # These share the layers' tape, or each count would have a long tape for each kind.
            layers = self._replay(Steps._record_layers, Pick(pick.rows), fixed)
            works = [layers, self._replay(Steps._record_pick, pick)]
        else:
            works = [self._replay(Steps._record_decode, pick, fixed)]
        return Queued(works, self.rows.next_report())

    def read_logits(self, out: NDArray[np.float32]) -> None:
        """Fills `out` with the logits of the last pass's tokens."""
        for start in range(0, len(out), _LOGIT_ROWS):
            part, cb = out[start : start + _LOGIT_ROWS], self._dev.command_buffer()
            x = self._decoder.residual[start : start + _LOGIT_ROWS]
            self._decoder.head(cb, x, self.logits[:_LOGIT_ROWS], len(part))
            cb.commit().wait()
            part[:] = self.logits[: len(part)].numpy()

    def _replay(self, record: _Recorder, pick: Pick, fixed_rows: int = 1) -> fr.Submitted:
        """Each count up to `fixed_rows` has a tape with no `Param`. Others share their bucket's."""
        if pick.rows <= fixed_rows:
            return self._tape(record, pick).replay()
        shared = pick._replace(rows=bucket(pick.rows, self.tuning.batches), at_most=True)
        return self._tape(record, shared).replay(rows=pick.rows)

    def _tape(self, record: _Recorder, form: Any) -> fr.Tape:
        tape = self._tapes.get((record, form))
        if tape is None:
            cb = self._dev.command_buffer()
            try:
                record(self, cb, form)
            except BaseException:
                cb.abandon()  # while a traceback keeps it open, it would refuse every upload
                raise
            tape = self._tapes[record, form] = cb.capture()
        return tape

    def _record_lone(self, cb: fr.CommandBuffer, size: int) -> None:
        places = Places(fr.Param("position"), self.rows.page_table[:1])
        self._decoder.layers(cb, self.cache, self._pass[:size], places, fr.Param("rows"))

    def _record_packed(self, cb: fr.CommandBuffer, size: int) -> None:
        ids, positions, sequences = self._pass[: 3 * size].reshape(3, size)
        places = Places(positions, self.rows.page_table, sequences)
        self._decoder.layers(cb, self.cache, ids, places, fr.Param("rows"))

    def _record_first(self, cb: fr.CommandBuffer, pick: Pick) -> None:
        size, limit = self._bucket(pick)
        x, sources = self._ends[:size], self.rows.fields["source"][:size]
        ops.embedding(cb, sources, self._decoder.residual, x, rows=limit)
        self._record_pick(cb, pick, x)

    def _record_decode(self, cb: fr.CommandBuffer, pick: Pick) -> None:
        self._record_layers(cb, pick)
        self._record_pick(cb, pick)

    def _record_layers(self, cb: fr.CommandBuffer, pick: Pick) -> None:
        size, limit = self._bucket(pick)
        ids, positions = self.rows.fields["token"][:size], self.rows.fields["position"][:size]
        places = Places(positions, self.rows.page_table[:size])
        self._decoder.layers(cb, self.cache, ids, places, limit)

    def _record_pick(self, cb: fr.CommandBuffer, pick: Pick, x: fr.Tensor | None = None) -> None:
        size, limit = self._bucket(pick)
        logits = self.logits[:size]
        self._decoder.head(cb, self._decoder.residual[:size] if x is None else x, logits, limit)
        self.rows.pick(cb, logits, limit, pick.penalizes, pick.samples)

    def _bucket(self, pick: Pick) -> tuple[int, int | fr.Param | None]:
        """The tensors' rows, and the ops' `rows`."""
        size = bucket(pick.rows, self.tuning.batches)
        return size, fr.Param("rows") if pick.at_most else pick.rows if size > 1 else None
