"""What the device knows about each row of a step, and the kernels that turn logits into tokens.

The host uploads the rows only when they change. Between uploads `_advance` moves each row on by
itself, and leaves a report in a ring, which the host reads a few steps later.

The host runs ahead of the tokens, so it cannot say which token a row is to take next. But a request
keeps one *slot* while its row changes, and the device remembers the latest token of each slot.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

import ferrule as fr
from ferrule import ops
from ferrule.llm._pages import Tokens

LATEST = -1  # as a row's token: the latest of its slot
# A report is `token + stop * STOPPED`, where `stop` is 0 or one of these.
AT_END_TOKEN, AT_LENGTH, NOT_FINITE = 1, 2, 3
STOPPED = 1 << 28


class Sampling(NamedTuple):
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    penalty: float


class Row(NamedTuple):
    slot: int
    token: int
    position: int  # of `token`
    last_position: int  # the row stops once it has picked the token that follows this position
    heeds_end: bool
    source: int  # in a prefill pass, the index of `token` among the pass's tokens
    sampling: Sampling
    pages: list[int]


_TYPES = {"seed": fr.u64} | dict.fromkeys(("temperature", "top_p", "min_p", "penalty"), fr.f32)
# The u64 comes first, where it is aligned. `counter` is the position of the token to be picked,
# on which its noise depends, and `turn` is the row's next place in the ring.
_FIELDS = (*Sampling._fields, *Row._fields[:-2], "counter", "turn")


class Rows:
    """Holds up to `size` rows, each of up to `width` pages, and the reports of `unread` picks."""

    def __init__(
        self,
        dev: fr.Device,
        size: int,
        width: int,
        unread: int,
        vocabulary: int,
        end_tokens: frozenset[int],
    ) -> None:
        self._dev, self._size, self._vocabulary = dev, size, vocabulary
        pitch = size + -size % 4  # every field starts on 16 bytes
        layout = np.dtype([(name, _TYPES.get(name, fr.i32).dtype, (pitch,)) for name in _FIELDS])
        # An upload is the fields, and then the rows' pages with no room to spare.
        self._header = layout.itemsize // 4
        self._outbox = np.zeros(self._header + size * width, np.int32)
        self._inbox = dev.empty(len(self._outbox), fr.i32)
        self._packed_pages = self._inbox[self._header :]
        record = self._outbox[: self._header].view(layout)
        self._host = [record[name][0] for name in _FIELDS]
        self.fields: dict[str, fr.Tensor] = {}
        start = 0
        for name, values in zip(_FIELDS, self._host, strict=True):
            words = self._inbox[start : (start := start + values.nbytes // 4)]
            self.fields[name] = words.view(_TYPES.get(name, fr.i32))

        self.page_table = dev.zeros((size, width), fr.i32)
        self._latest = dev.zeros(size, fr.i32)
        self._seen: fr.Tensor | None = None  # for each slot and token; few models have a penalty
        self._end_tokens = dev.tensor([t for t in end_tokens if 0 <= t < vocabulary], fr.i32)
        self._ring = dev.zeros((unread, size), fr.i32)
        self._reports = list(self._ring)
        self._turn = 0

    def prepare(self, penalizes: bool) -> None:
        """Compiles what `upload` needs, and makes the memory for a penalty if there will be one."""
        self._dev.pipeline(_unpack)
        if penalizes:
            self.mark_seen(0, np.empty(0, np.int32))

    def upload(self, rows: Sequence[Row]) -> None:
        """Queues the replacement of all rows."""
        count = len(rows)
        *columns, sampling, pages = zip(*rows, strict=True)
        counters = [row.position + 1 for row in rows]
        fields = *zip(*sampling, strict=True), *columns, counters, self._turn
        for host, values in zip(self._host, fields, strict=True):
            host[:count] = values
        width = max(map(len, pages))
        for row, own in enumerate(pages):
            start = self._header + row * width
            self._outbox[start : start + len(own)] = own
        end = self._header + count * width
        self._inbox[:end].write(self._outbox[:end])
        token, slot = self.fields["token"], self.fields["slot"]
        _unpack[count * width](
            self._packed_pages, self.page_table, token, slot, self._latest, width
        )

    def mark_seen(self, slot: int, tokens: Tokens) -> None:
        """Queues the start of a slot's repetition penalty, which so far applies to `tokens`."""
        if self._seen is None:
            self._seen = self._dev.empty((self._size, self._vocabulary), fr.u8)
        seen = np.zeros(self._vocabulary, np.uint8)
        seen[tokens] = 1
        self._seen[slot].write(seen)

    def pick(
        self,
        cb: fr.CommandBuffer,
        logits: fr.Tensor,
        rows: int | fr.Param | None,
        penalizes: bool,
        samples: bool,
    ) -> None:
        """Records choosing the next token of the first `rows` rows, or of all, and reporting it."""
        f = {name: field[: len(logits)] for name, field in self.fields.items()}
        count = len(logits) if rows is None else rows
        if penalizes:
            args: list[Any] = [logits, self._seen, f["slot"], f["token"], f["penalty"]]
            cb.dispatch_threads(_penalize, args, (self._vocabulary, count))
        if samples:
            names = "temperature", "seed", "counter", "top_k", "top_p", "min_p"
            settings: dict[str, Any] = {name: f[name] for name in names}
            ops.sample(cb, logits, f["token"], rows=rows, **settings)
        else:
            ops.argmax(cb, logits, f["token"], rows=rows)
        moved = "token", "position", "counter", "last_position", "heeds_end", "slot", "turn"
        state = (f[name] for name in moved)
        cb.dispatch(_advance, [logits, *state, self._end_tokens, self._latest, self._ring], count)

    def next_report(self) -> fr.Tensor:
        """Where the pick that is queued next will leave its rows' reports."""
        turn, self._turn = self._turn, (self._turn + 1) % len(self._reports)
        return self._reports[turn]


@fr.kernel
def _unpack(
    packed_pages: fr.In[fr.i32],
    page_table: fr.Out[fr.i32, Literal[2]],
    token: fr.InOut[fr.i32],
    slot: fr.In[fr.i32],
    latest: fr.In[fr.i32],
    width: fr.i32,
) -> None:
    row, column = fr.global_id() // width, fr.global_id() % width
    page_table[row, column] = packed_pages[fr.global_id()]
    if column == 0 and token[row] == LATEST:
        token[row] = latest[slot[row]]


@fr.kernel
def _penalize(
    logits: fr.InOut[fr.f32, Literal[2]],
    seen: fr.InOut[fr.u8, Literal[2]],
    slot: fr.In[fr.i32],
    token: fr.In[fr.i32],
    penalty: fr.In[fr.f32],
) -> None:
    candidate, row = fr.global_id(0), fr.global_id(1)
    if penalty[row] == 1:
        return
    if candidate == token[row]:
        seen[slot[row], candidate] = 1
    if seen[slot[row], candidate]:
        logit = logits[row, candidate]
        logits[row, candidate] = logit * penalty[row] if logit < 0 else logit / penalty[row]


@fr.kernel(workgroup_size=64)
def _advance(
    logits: fr.In[fr.f32, Literal[2]],
    token: fr.In[fr.i32],
    position: fr.InOut[fr.i32],
    counter: fr.InOut[fr.i32],
    last_position: fr.In[fr.i32],
    heeds_end: fr.In[fr.i32],
    slot: fr.In[fr.i32],
    turn: fr.InOut[fr.i32],
    end_tokens: fr.In[fr.i32],
    latest: fr.Out[fr.i32],
    ring: fr.Out[fr.i32, Literal[2]],
) -> None:
    row = fr.global_id()
    chosen = token[row]
    stop = AT_LENGTH if position[row] == last_position[row] else 0
    if heeds_end[row]:
        for i in range(len(end_tokens)):
            if end_tokens[i] == chosen:
                stop = AT_END_TOKEN
    logit = logits[row, chosen]  # NaN counts as the largest, so any NaN in the row shows here
    if fr.isnan(logit) or fr.isinf(logit):
        stop = NOT_FINITE
    ring[turn[row], row] = chosen + stop * STOPPED
    turn[row] = (turn[row] + 1) % ring.shape[0]
    position[row] += 1
    counter[row] += 1
    latest[slot[row]] = chosen
