"""The one thread that drives an engine. It starts on demand, and ends soon after the work does.

Callers never touch the device, so a caller's Ctrl-C cannot leave a step half queued.
"""

import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue

import ferrule as fr
from ferrule.llm._engine import Engine
from ferrule.llm._request import Request

_PARKED_SECONDS = 0.5  # a thread that waits for the next request answers sooner than a new one
_CLOSED = "the model is closed; load it again"


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # so that the thread never ends with a request unseen
        self._bell: SimpleQueue[None] = SimpleQueue()

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise fr.StateError(_CLOSED)
        return engine

    def submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            engine = self.engine
            # The thread comes first, so that a failure to start it queues nothing.
            if self._thread is None or not self._thread.is_alive():  # as after a fork
                self._thread = threading.Thread(
                    target=self._run, args=[engine], name="ferrule.llm", daemon=True
                )
                self._thread.start()
            engine.waiting.extend(requests)
            if self._bell.empty():
                self._bell.put(None)

    def cancel(self, request: Request) -> None:
        if (engine := self._engine) is not None and not request.done.is_set():
            engine.cancel(request)

    def close(self, timeout: float | None = None) -> None:
        """Fails all requests. Takes no lock, since the garbage collector may call it anywhere."""
        self._engine, thread = None, self._thread
        self._bell.put(None)
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout)

    def _run(self, engine: Engine) -> None:
        while True:
            while engine.is_busy:
                try:
                    if self._engine is None:
                        engine.fail(fr.StateError(_CLOSED))
                    else:
                        engine.advance()
                except Exception as error:  # its callers raise it
                    engine.fail(error)
            if self._engine is not None and self._is_woken():
                continue
            with self._lock:
                if not engine.is_busy:
                    self._thread = None
                    return

    def _is_woken(self) -> bool:
        try:
            self._bell.get(timeout=_PARKED_SECONDS)
        except Empty:
            return False
        return True
