"""What a caller gets back from a request. Tokens become text here, in the caller's thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferrule.llm._request import Request
from ferrule.llm._text_stream import TextStream
from ferrule.llm._tokenizer import Tokenizer


@dataclass(frozen=True)
class Completion:
    """A model's answer to one prompt.

    Attributes:
        text: The answer, without an end token, and cut before a stop string.
        prompt_ids: The prompt's tokens, with those of the chat template.
        ids: The answer's tokens. They include the end token or the stop string, if one came.
        finish_reason: "stop" for an end token or a stop string, "length" for `max_tokens`, or
            "cancelled" for a `Stream` that was closed.
        cached_tokens: How many of the prompt's tokens an earlier request had left in the cache.
        prefill_tokens_per_s: The prompt's other tokens, over the time from the request's admission
            to its first token.
        decode_tokens_per_s: The tokens after the first, over their time. 0 if there are none.
    """

    __module__ = "ferrule.llm"

    text: str
    prompt_ids: list[int]
    ids: list[int]
    finish_reason: str
    cached_tokens: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float


def wait_for(request: Request) -> str:
    """Returns the finish reason, or raises the request's error."""
    request.done.wait()
    if isinstance(request.outcome, BaseException):
        raise request.outcome
    return request.outcome


def completion_of(request: Request, tokenizer: Tokenizer, stop: Sequence[str]) -> Completion:
    reason, ids = wait_for(request), request.ids
    stream = TextStream(tokenizer, stop)
    text = "".join(map(stream.add, ids[:-1] if request.has_end_token else ids)) + stream.finish()
    computed = len(request.prompt) - request.cached_tokens
    return Completion(
        text=text,
        prompt_ids=request.prompt.tolist(),
        ids=list(ids),
        finish_reason=reason,
        cached_tokens=request.cached_tokens,
        prefill_tokens_per_s=computed / (request.first_token - request.started) if ids else 0.0,
        decode_tokens_per_s=(
            (len(ids) - 1) / (request.ended - request.first_token) if len(ids) > 1 else 0.0
        ),
    )


class Stream:
    """An answer that is being generated. Iterating over it gives its text, in whole characters.

    `Model.stream` makes one. The request runs whether or not its text is read. Closing the stream
    cancels the request, and so does dropping it, leaving its `with` block, or Ctrl-C while it
    waits. If the request fails, the iteration raises its error.
    """

    __module__ = "ferrule.llm"

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        cancel: Callable[[Request], None],
    ) -> None:
        self._request, self._tokenizer, self._stop, self._cancel = request, tokenizer, stop, cancel
        self._has_ended = False
        self._text = TextStream(tokenizer, stop)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        news = self._request.news
        assert news is not None
        try:
            while not self._has_ended:
                if (token := news.get()) is None:
                    self._has_ended = True
                    news.put(None)  # for any other thread that is reading
                    wait_for(self._request)
                if piece := self._text.finish() if token is None else self._text.add(token):
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def result(self) -> Completion:
        """Waits for the request to end, and returns the whole answer, whatever has been read of it.

        After `close`, that is the answer so far. It raises the error of a request that failed.
        """
        try:
            return completion_of(self._request, self._tokenizer, self._stop)
        except BaseException:
            self._cancel(self._request)
            raise

    def close(self) -> None:
        """Cancels the request unless it has ended, and ends the iteration. It does not wait."""
        self._has_ended = True
        self._cancel(self._request)

    __del__ = close

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
