"""`load` and `Model`. Every prompt and option is checked here, before anything is queued."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import reprlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ferrule as fr
from ferrule.llm._answers import Completion, Stream, completion_of, wait_for
from ferrule.llm._checkpoint import Checkpoint
from ferrule.llm._config import Config, parse_config
from ferrule.llm._engine import Engine
from ferrule.llm._pages import Tokens
from ferrule.llm._request import Options, Request, check_number, check_options
from ferrule.llm._rows import Sampling
from ferrule.llm._steps import Steps
from ferrule.llm._text_stream import TextStream
from ferrule.llm._weights import FORMATS, load_weights
from ferrule.llm._worker import Worker

_USUAL_MAX_TOKENS = 256
_MAX_BATCH = 1024
_EXIT_GRACE_SECONDS = 2.0
_GREEDY = Sampling(seed=0, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, penalty=1.0)


def load(
    model: str | os.PathLike[str],
    *,
    device: str | fr.Device | None = None,
    weights: str | None = None,
    precision: str = "fast",
    cache_bytes: int | None = None,
    max_batch: int = 64,
) -> Model:
    """Loads a checkpoint onto a device, and compiles what a lone prompt of any length needs.

    Args:
        model: A folder in Hugging Face's layout, or a model's id on the Hub.
        device: A `Device`, or a backend's name. By default, the first backend that works.
        weights: "bf16", "int8", "int4" or "fp8", or None to keep the stored types.
        precision: "fast" for a 16-bit cache and the ops' fast arithmetic, or "exact" for f32.
        cache_bytes: The most memory to which the KV cache may grow. By default, half of the
            device's memory that the weights leave.
        max_batch: The most requests that run together, from 1 to 1,024.

    Raises:
        CheckpointError: The checkpoint is missing, damaged, or not a model that ferrule can run.
        ValueError: An argument is out of range.
    """
    if weights not in (None, *FORMATS):
        raise ValueError(f"weights is {weights!r}; it must be {', '.join(FORMATS)} or None")
    if precision not in ("fast", "exact"):
        raise ValueError(f"precision is {precision!r}; it must be 'fast' or 'exact'")
    if cache_bytes is not None:
        cache_bytes = check_number("cache_bytes", cache_bytes, numbers.Integral, 1, math.inf)
    max_batch = check_number("max_batch", max_batch, numbers.Integral, 1, _MAX_BATCH)

    checkpoint = Checkpoint(model)
    config = parse_config(checkpoint.name, checkpoint.settings)
    with contextlib.ExitStack() as owned:
        dev = device if isinstance(device, fr.Device) else owned.enter_context(fr.Device(device))
        loaded = load_weights(dev, checkpoint, config, weights)
        steps = Steps(dev, config, loaded, checkpoint.end_tokens, precision, cache_bytes, max_batch)
        steps.prepare(penalizes=checkpoint.repetition_penalty != 1)
        short_length = max(layer.rope.short_length or 0 for layer in config.layers)
        engine = Engine(checkpoint.name, steps, max_batch, short_length)
        return Model(dev, checkpoint, config, engine, owned.pop_all())


@dataclass(frozen=True)
class Stats:
    """A model's requests and its KV cache at one moment.

    Attributes:
        running: The requests that hold a place in the batch.
        waiting: The requests that wait for a place, or for room in the cache.
        bytes_in_use: The pages that running requests hold.
        bytes_retained: The pages of ended requests, which are kept until the room is needed.
        bytes_allocated: The present size of the cache.
        bytes_budget: The size to which the cache may grow.
    """

    __module__ = "ferrule.llm"

    running: int
    waiting: int
    bytes_in_use: int
    bytes_retained: int
    bytes_allocated: int
    bytes_budget: int


class Model:
    """A language model on a device. `load` makes one, and `close` or a `with` block frees it.

    Any number of threads may use it at once, and their requests share its batch.
    """

    __module__ = "ferrule.llm"

    def __init__(
        self,
        dev: fr.Device,
        checkpoint: Checkpoint,
        config: Config,
        engine: Engine,
        owned: contextlib.ExitStack,
    ) -> None:
        self._device, self._checkpoint, self._config, self._owned = dev, checkpoint, config, owned
        self._context = engine.steps.cache.context
        self._worker = Worker(engine)
        weakref.finalize(self, self._worker.close, _EXIT_GRACE_SECONDS)  # at exit too

    @property
    def device(self) -> fr.Device:
        """The device that runs the model."""
        return self._device

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its answer together: the model's limit or the cache's."""
        return self._context

    @property
    def sampling(self) -> dict[str, Any]:
        """The checkpoint's sampling options, for `generate(prompt, **model.sampling)`."""
        return dict(self._checkpoint.sampling)

    def generate(
        self, prompt: str | Sequence[Mapping[str, Any]] | Sequence[int], **options: Any
    ) -> Completion:
        """Answers one prompt. Ctrl-C cancels the request, and no other.

        Args:
            prompt: Text, which becomes a user's turn in the chat template; a list of messages, each
                with a "role" and a "content"; or a list of token ids.
            **options: Any of the following. None stands for an option's default.
            max_tokens: The most tokens to generate. By default 256, or as many as fit.
            temperature: Divides the logits. The default, 0, takes the likeliest token.
            top_k, top_p, min_p: Filters for a temperature above 0, as in `ops.sample`.
            repetition_penalty: Makes the tokens of the prompt and of the answer so far less likely,
                as in transformers. 1 is none, and the default is the checkpoint's.
            seed: From 0 to 2^64 - 1. By default, each request draws its own.
            stop: A string or a list of strings, before the first of which the answer ends.
            ignore_end: If true, an end token does not end the answer.
            raw: If true, text is continued as it is, with no chat template.

        Raises:
            ValueError, TypeError: The prompt or an option is bad, or the prompt and `max_tokens`
                together are longer than `context`. Nothing has run.
            CheckpointError: The logits are NaN or infinite.
            StateError: The model is closed.
        """
        checked = check_options(options)
        request = self._request(prompt, checked)
        with self._running([request]):
            return completion_of(request, self._checkpoint.tokenizer, checked.stop)

    def generate_many(
        self,
        prompts: Iterable[str | Sequence[Mapping[str, Any]] | Sequence[int]],
        **options: Any,
    ) -> list[Completion]:
        """Answers `prompts` together, each as `generate` would with these `options`, in order.

        Every prompt is checked before any runs. An error names the prompt's index. If a request
        fails, the rest are cancelled; to keep their answers, use `stream` for each.
        """
        if isinstance(prompts, str | bytes | Mapping):
            raise TypeError(
                f"prompts is a {type(prompts).__name__}; give a list of prompts, or call generate"
            )
        checked, requests, answers = check_options(options), [], []
        for index, prompt in enumerate(prompts):
            with _naming(index):
                requests.append(self._request(prompt, checked))
        with self._running(requests):
            for index, request in enumerate(requests):
                with _naming(index):
                    answers.append(completion_of(request, self._checkpoint.tokenizer, checked.stop))
        return answers

    def stream(
        self, prompt: str | Sequence[Mapping[str, Any]] | Sequence[int], **options: Any
    ) -> Stream:
        """Starts to answer `prompt`, and returns at once. `options` are as for `generate`."""
        checked = check_options(options)
        request = self._request(prompt, checked)
        request.news = SimpleQueue()
        stream = Stream(request, self._checkpoint.tokenizer, checked.stop, self._cancel)
        self._worker.submit([request])
        return stream

    def encode(
        self, prompt: str | Sequence[Mapping[str, Any]] | Sequence[int], **options: Any
    ) -> list[int]:
        """Returns the ids of `prompt`, after every check that `generate` makes with `options`."""
        return list(self._request(prompt, check_options(options)).prompt.tolist())

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns the logits of the token after each of `ids`, with a row for each id.

        Raises:
            ValueError, TypeError: `ids` is not a list of 1 to `context` token ids.
            StateError: The model is closed.
        """
        tokens = self._check_ids(ids)
        self._check_length(len(tokens), 0)
        request = Request(tokens, 0, _GREEDY, heeds_end=False)
        request.logits = np.empty((len(tokens), self._config.vocabulary), np.float32)
        with self._running([request]):
            wait_for(request)
        return request.logits

    def stats(self) -> Stats:
        """Returns the present counts of requests and of the cache's memory."""
        engine = self._worker.engine
        cache = engine.steps.cache
        pages, size = cache.pages, cache.page_bytes
        return Stats(
            running=len(engine.running),
            waiting=len(engine.waiting),
            bytes_in_use=(pages.count - pages.available) * size,
            bytes_retained=pages.retained * size,
            bytes_allocated=pages.count * size,
            bytes_budget=cache.most_pages * size,
        )

    def close(self) -> None:
        """Fails unfinished requests, frees the memory, and closes a device that `load` opened."""
        self._worker.close()
        self._owned.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ferrule.llm.Model {self._checkpoint.name} on {self._device.backend}>"

    def _cancel(self, request: Request) -> None:
        """A stream holds this bound method, and so keeps the model alive."""
        self._worker.cancel(request)

    @contextlib.contextmanager
    def _running(self, requests: list[Request]) -> Iterator[None]:
        try:
            self._worker.submit(requests)
            yield
        except BaseException:
            for request in requests:
                self._cancel(request)
            raise

    def _request(self, prompt: Any, o: Options) -> Request:
        tokens, checkpoint = self._tokens(prompt, o.raw), self._checkpoint
        self._check_length(len(tokens), o.max_tokens or 1)
        seed = int.from_bytes(os.urandom(8)) if o.seed is None and o.temperature else o.seed or 0
        top_k = min(o.top_k, self._config.vocabulary)
        penalty = o.repetition_penalty or checkpoint.repetition_penalty
        request = Request(
            tokens,
            o.max_tokens or min(_USUAL_MAX_TOKENS, self._context - len(tokens)),
            Sampling(seed, o.temperature, top_k, o.top_p, o.min_p, penalty),
            heeds_end=not o.ignore_end,
        )
        if o.stop:
            request.stop_watcher = TextStream(checkpoint.tokenizer, o.stop)
        return request

    def _tokens(self, prompt: Any, raw: bool) -> Tokens:
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        if isinstance(prompt, str) or is_chat:
            prompt = self._checkpoint.tokenizer.encode(prompt, raw=raw, limit=self._context)
        return self._check_ids(prompt)

    def _check_ids(self, ids: Any) -> Tokens:
        try:
            array = np.asarray(ids)
        except ValueError:  # a ragged list
            array = np.asarray(None)
        if array.shape == (0,):
            raise fr.BindError("the prompt has no tokens; give at least one")
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise TypeError(
                f"the prompt is {reprlib.repr(ids)}; it must be text, a list of messages or a "
                "flat list of token ids, and only ids for logits"
            )
        least, most, vocabulary = array.min(), array.max(), self._config.vocabulary
        if least < 0 or most >= vocabulary:
            bad = least if least < 0 else most
            raise fr.BindError(f"the prompt has the id {bad}; ids must be 0 to {vocabulary - 1}")
        return array.astype(np.int32)

    def _check_length(self, prompt: int, answer: int) -> None:
        if prompt + answer <= self._context:
            return
        wanted = f" and max_tokens is {answer}" if answer > 1 else ", with 1 to come" * answer
        fix = "shorten the prompt" + " or lower max_tokens" * (prompt < self._context)
        if self._context < self._config.max_positions:
            limit = f"the cache holds {self._context}; raise cache_bytes, or {fix}"
        else:
            limit = f"the model's context is {self._context}; {fix}"
        raise fr.BindError(f"the prompt has {prompt} tokens{wanted}, but {limit}")


@contextlib.contextmanager
def _naming(index: int) -> Iterator[None]:
    """Starts an error's message with the index of its prompt."""
    try:
        yield
    except (ValueError, TypeError, fr.Error) as error:
        raise type(error)(f"prompts[{index}]: {error}") from None
