"""Continuous batching: decides which requests run, queues their steps, and reads their tokens."""

import contextlib
import time
from collections import deque

import ferrule as fr
from ferrule.errors import CheckpointError
from ferrule.llm._pages import PAGE, Tokens, pages_for
from ferrule.llm._request import Request
from ferrule.llm._rows import AT_END_TOKEN, LATEST, NOT_FINITE, STOPPED, Row
from ferrule.llm._steps import Pick, Queued, Steps

_PAGES_AHEAD = 4  # taken beyond a request's position, so that most steps upload nothing


class Engine:
    """Any thread may append to `waiting` and call `cancel`. One thread does all else.

    A request is admitted once the budget has room for all that it may generate, so none is ever
    preempted. Pages and slots are reused while steps of their last owner are still queued. That is
    safe, because the device runs the new owner's work after those steps.

    `short_length` is that of `Rope`.
    """

    def __init__(self, name: str, steps: Steps, max_batch: int, short_length: int | None) -> None:
        self._name, self.steps, self._cache = name, steps, steps.cache
        self._short_length = short_length or self._cache.context
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # in the order of admission
        self._prefilling: deque[Request] = deque()  # those of `running` with some prompt to feed
        self._slots = list(reversed(range(max_batch)))  # the free ones
        self._reserved = 0  # pages
        self._has_cancellations = False
        # The rows that the device holds, and for how many more decode steps they are right.
        self._batch: list[Request] = []
        self._pick, self._steady = Pick(0), 0
        self._unread: deque[tuple[Queued, list[Request]]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._unread or self.running or self.waiting)

    def cancel(self, request: Request) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        request.cancelled = self._has_cancellations = True

    def advance(self) -> None:
        """Queues a prefill pass and a decode step, and reads the steps that are far enough back."""
        if self._has_cancellations:
            self._drop_cancelled()
        if self.waiting:
            self._admit()
        unread = len(self._unread)
        if self._prefilling:
            self._prefill()
        if self._steady or self._regroup():
            self._decode()
        if self._unread and len(self._unread) == unread:  # nothing could be queued
            self._read()
        while len(self._unread) > self.steps.tuning.ahead:
            self._read()

    def fail(self, error: BaseException) -> None:
        """Ends all running requests, or the first waiting one, after an error in shared work."""
        while self._unread:
            for work in self._unread.popleft()[0].works:
                with contextlib.suppress(fr.Error):  # every later wait raises an unreported error
                    work.wait()
        for request in self.running[:] or list(self.waiting)[:1]:
            self._finish(request, error)

    def _drop_cancelled(self) -> None:
        self._has_cancellations = False
        for request in self.running + list(self.waiting):
            if request.cancelled:
                self._finish(request, "cancelled")

    def _admit(self) -> None:
        while self.waiting and self._slots:
            request = self.waiting[0]
            known = request.tokens() if request.ids else request.prompt
            # The last token is never fed.
            length = len(request.prompt) + max(request.max_tokens - 1, 0)
            is_long = len(known) > self._short_length
            length = length if is_long else min(length, self._short_length)
            if self._reserved + pages_for(length) > self._cache.most_pages:
                return
            if is_long != self._cache.is_long:
                if self.running:
                    return
                self._cache.switch_frequencies()
            request.slot, request.known, request.length = self._slots.pop(), known, length
            self._reserved += pages_for(length)
            self.running.append(request)
            self._prefilling.append(self.waiting.popleft())
            if request.logits is None:  # the last token is always fed, for its logits
                request.pages = self._cache.pages.share(known[:-1])
            request.fed = len(request.pages) * PAGE
            if not request.ids:
                request.started, request.cached_tokens = time.perf_counter(), request.fed
            if request.sampling.penalty != 1:
                self.steps.rows.mark_seen(request.slot, known)

    def _take_pages(self, requests: list[Request]) -> list[Request]:
        """Gives pages for the prompts and some steps more. Returns the requests that got them."""
        lacking = [
            min(pages_for(max(r.fed, len(r.known))) + _PAGES_AHEAD, pages_for(r.length))
            - len(r.pages)
            for r in requests
        ]
        with contextlib.suppress(fr.OutOfMemoryError):  # then find out which requests do not fit
            self.steps.make_room(sum(lacking))
        for request, count in zip(requests, lacking, strict=True):
            try:
                self.steps.make_room(count)
            except fr.OutOfMemoryError as error:
                fix = "with a lower cache_bytes, requests wait for room"
                self._finish(
                    request, fr.OutOfMemoryError(f"the cache cannot grow ({fix}): {error}")
                )
            else:
                request.pages += self._cache.pages.take(count)
        return [request for request in requests if request.slot is not None]

    def _prefill(self) -> None:
        """Queues one pass over the next tokens of as many prompts as fit."""
        self._take_pages(list(self._prefilling))
        requests: list[Request] = []
        rows: list[Row] = []
        pieces: list[Tokens] = []
        count, most = 0, self.steps.chunks[-1]
        for request in self._prefilling:
            # A request for logits has a pass to itself.
            is_apart = requests and (request.logits is not None or requests[0].logits is not None)
            if count == most or is_apart:
                break
            piece = request.known[request.fed : request.fed + most - count]
            request.fed += len(piece)
            count += len(piece)
            requests.append(request)
            pieces.append(piece)
            rows.append(_row(request, int(piece[-1]), request.fed - 1, count - 1))
        if not requests:
            return
        self._steady = 0
        queued = self.steps.prefill(rows, pieces)
        self._unread.append((queued, []))
        ended = [request for request in requests if request.fed == len(request.known)]
        for _ in ended:
            self._prefilling.popleft()
        if (logits := requests[0].logits) is not None:
            self.steps.read_logits(logits[requests[0].fed - count : requests[0].fed])
            if ended:
                self._finish(requests[0], "length")
        elif ended:
            self._unread.append((self.steps.pick_first(Pick.of(rows[: len(ended)])), ended))

    def _regroup(self) -> bool:
        """Uploads the rows of the requests that need a decode step, if there are any."""
        batch = [r for r in self.running if len(r.known) <= r.fed < r.length]
        self._batch = batch = self._take_pages(batch) if batch else []
        if batch:
            rows = [_row(request, LATEST, request.fed) for request in batch]
            self.steps.rows.upload(rows)
            self._pick = Pick.of(rows)
            self._steady = min(min(r.length, len(r.pages) * PAGE) - r.fed for r in batch)
        return bool(batch)

    def _decode(self) -> None:
        self._unread.append((self.steps.decode(self._pick), self._batch))
        self._steady -= 1
        for request in self._batch:
            request.fed += 1

    def _read(self) -> None:
        """Waits for the oldest step, and hands out its tokens."""
        reports = self._unread[0][0].wait()
        for request, report in zip(self._unread.popleft()[1], reports, strict=False):
            if request.slot is None:  # it ended while this step was queued
                continue
            if not request.ids:
                request.first_token = time.perf_counter()
            if report < STOPPED:
                self._deliver(request, report)
            else:
                self._stop(request, *divmod(report, STOPPED))

    def _deliver(self, request: Request, token: int) -> None:
        request.ids.append(token)
        if request.news is not None:
            request.news.put(token)
        if request.stop_watcher is not None:
            request.stop_watcher.add(token)
            if request.stop_watcher.stopped:
                self._finish(request, "stop")

    def _stop(self, request: Request, cause: int, token: int) -> None:
        if cause == NOT_FINITE:
            error = CheckpointError(
                f"{self._name} gave NaN or infinite logits after {len(request.tokens())} tokens; "
                "if precision='exact' does so too, its weights are damaged, so get another copy"
            )
            self._finish(request, error)
        elif cause == AT_END_TOKEN:
            request.ids.append(token)
            request.has_end_token = True
            self._finish(request, "stop")
        else:
            self._deliver(request, token)
            if request.slot is None:
                return
            if len(request.ids) == request.max_tokens:
                self._finish(request, "length")
            else:  # the sequence has outgrown LongRoPE's short frequencies, and is fed anew
                self._release(request, is_sound=False)
                self.waiting.appendleft(request)

    def _release(self, request: Request, is_sound: bool) -> None:
        """Frees a running request's slot and pages. Sound pages are retained."""
        assert request.slot is not None
        self._slots.append(request.slot)
        self._reserved -= pages_for(request.length)
        self.running.remove(request)
        if request in self._prefilling:
            self._prefilling.remove(request)
        if request in self._batch:
            self._batch, self._steady = [], 0
        # Only a token that has come back shows that the positions before it are finite.
        tokens = request.tokens()
        has_answered = is_sound and len(tokens) > len(request.known)
        self._cache.pages.release(request.pages, tokens[: -1 if has_answered else 0])
        request.slot, request.pages = None, []

    def _finish(self, request: Request, outcome: str | BaseException) -> None:
        request.outcome, request.ended = outcome, time.perf_counter()
        if request.slot is None:
            self.waiting.remove(request)
        else:
            self._release(request, is_sound=isinstance(outcome, str))
        request.done.set()
        if request.news is not None:
            request.news.put(None)


def _row(request: Request, token: int, position: int, source: int = 0) -> Row:
    assert request.slot is not None
    last, heeds_end = request.length - 1, request.heeds_end
    return Row(
        request.slot, token, position, last, heeds_end, source, request.sampling, request.pages
    )
