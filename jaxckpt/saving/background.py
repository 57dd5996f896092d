"""Runs one write at a time in a thread, and makes sure that its failure is heard.

Ctrl-C can end the main thread's call at any line. So that thread changes what is known of a write
only by single statements, and any call here can be made again.
"""

import atexit
import logging
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable

logger = logging.getLogger("jaxckpt")


class _Write:
    def __init__(self, work: Callable[[], None], on_failure: Callable[[], None]) -> None:
        self.failure: BaseException | None = None
        self._unclaimed = [work]
        self._on_failure = on_failure
        self._done_by: threading.Thread | None = None
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()

    def launch(self) -> bool:
        """False if the write had to be done in this thread."""
        try:
            # Not a daemon: Python then waits for it, also in a program that never calls `close`.
            threading.Thread(target=self._run, name="jaxckpt-save", daemon=False).start()
        except RuntimeError:  # Some Pythons start no thread in an `atexit` handler.
            self._run()
            return False
        return True

    def finish(self) -> None:
        if self._unclaimed:
            self.launch()
        # Not `join` alone: once interrupted, it takes a running thread for finished.
        while self._done_by is None:
            self._news.get()
        self._news.put(None)  # For any other thread that waits.
        if self._done_by not in (threading.current_thread(), threading.main_thread()):
            self._done_by.join()

    def _run(self) -> None:
        try:
            work = self._unclaimed.pop()
        except IndexError:  # It was launched twice.
            return
        try:
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the snapshot.
            self.failure = error
            logger.error("A checkpoint could not be saved: %s", error)
            self._on_failure()
        finally:
            del work
            self._done_by = threading.current_thread()
            self._news.put(None)


_unheard: dict["Background", _Write] = {}
"""The writes of whose end no caller has been told."""


class Background:
    def __init__(self, on_failure: Callable[[], None]) -> None:
        self._on_failure = on_failure

    def start(self, work: Callable[[], None]) -> None:
        write = _unheard[self] = _Write(work, self._on_failure)
        if not write.launch():
            self.raise_failure()

    def finish(self) -> None:
        """Waits for the write in flight."""
        if write := _unheard.get(self):
            write.finish()
            if write.failure is None:
                _unheard.pop(self, None)

    def raise_failure(self) -> None:
        """Raises a finished write's error, once."""
        if (write := _unheard.get(self)) and write.failure:
            raise _unheard.pop(self).failure or write.failure


@atexit.register
def _fail_the_program() -> None:
    for background in list(_unheard):
        background.finish()
    if _unheard:
        for error in (write.failure for write in _unheard.values()):
            print(
                f"jaxckpt: the last save failed. {type(error).__name__}: {error}", file=sys.stderr
            )
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An `atexit` handler has no other way to set the exit status.


os.register_at_fork(after_in_child=_unheard.clear)
