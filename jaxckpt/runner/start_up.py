"""Holds the signals that come before the job's `Checkpointer` can take them."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from jaxckpt.checkpointer import Checkpointer
from jaxckpt.cluster.preemption import USUAL_SIGNALS, SignalWatch
from jaxckpt.saving.watchdog import STALLED_AFTER_SECS, end_now


class StartUp:
    def __init__(self) -> None:
        self._watch = SignalWatch(USUAL_SIGNALS)
        self._checkpointer: Checkpointer | None = None
        self._is_save_requested = False

    def __enter__(self) -> "StartUp":
        self._watch.start()
        if self._watch.is_open and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
            signal.signal(signal.SIGUSR1, self._request_save)
        return self

    def __exit__(self, *exception: object) -> None:
        self._watch.stop()

    def wait_for_hosts(self, join: Callable[[], None]) -> None:
        """After a signal, not for long: the others may have died of it, and nothing is unsaved."""
        joined: Future[None] = Future()

        def run() -> None:
            try:
                join()
                joined.set_result(None)
            except BaseException as error:
                joined.set_exception(error)

        # In a thread, as a handler cannot run while the main one is inside JAX.
        threading.Thread(target=run, name="jaxckpt-join", daemon=True).start()
        unsignalled_at = time.monotonic()
        while not wait([joined], timeout=0.1).done:
            if not self._watch.signal:
                unsignalled_at = time.monotonic()
            elif time.monotonic() - unsignalled_at > STALLED_AFTER_SECS:
                end_now(143)
        joined.result()

    @contextlib.contextmanager
    def handing_over_to(self, checkpointer: Checkpointer) -> Iterator[None]:
        """In place of `with checkpointer`."""
        self._checkpointer = checkpointer
        if self._is_save_requested:
            checkpointer.request_save()
        with checkpointer:
            self._watch.stop()
            if self._watch.signal:
                signal.raise_signal(self._watch.signal)
            yield

    def _request_save(self, number: int, frame: Any) -> None:
        self._is_save_requested = True
        if self._checkpointer:
            self._checkpointer.request_save()
