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
from typing import TypeAlias

from jaxckpt.saving.watchdog import end_now

OnFailure: TypeAlias = Callable[[BaseException], None]


class _Write:
    def __init__(self, work: Callable[[], None], on_failure: OnFailure) -> None:
        self.failure: BaseException | None = None
        self.is_over = False
        self.thread: threading.Thread | None = None
        self._unclaimed = [work]
        self._on_failure = on_failure
        self._is_given_up = False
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
        while not self.is_over:
            self._news.get()
        self._news.put(None)  # For any other thread that waits.
        if self.thread and self.thread is not threading.main_thread() and not self._is_given_up:
            self.thread.join()

    def give_up(self, error: BaseException) -> None:
        """From another thread. Whatever the write does from now on is no news."""
        if not self.is_over:
            self._is_given_up = True
            self._end(error)

    def _run(self) -> None:
        try:
            work = self._unclaimed.pop()
        except IndexError:  # It was launched twice.
            return
        self.thread, failure = threading.current_thread(), None
        try:
            work()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the snapshot.
            failure = error
        del work
        if not self._is_given_up:
            self._end(failure)

    def _end(self, failure: BaseException | None) -> None:
        try:
            self.failure = failure
            if failure:
                self._on_failure(failure)
        finally:
            self.is_over = True
            self._news.put(None)


_unheard: dict["Background", _Write] = {}
"""The writes of whose end no caller has been told."""


class Background:
    @property
    def failure(self) -> BaseException | None:
        """Of a finished write, until it is raised or dropped."""
        return write.failure if (write := _unheard.get(self)) else None

    def start(self, work: Callable[[], None], on_failure: OnFailure) -> None:
        write = _unheard[self] = _Write(work, on_failure)
        if not write.launch():
            self.raise_failure()

    def is_busy(self) -> bool:
        return (write := _unheard.get(self)) is not None and not write.is_over

    def is_this_thread(self) -> bool:
        write = _unheard.get(self)
        return (
            write is not None and not write.is_over and write.thread is threading.current_thread()
        )

    def give_up(self, error: BaseException) -> None:
        if write := _unheard.get(self):
            write.give_up(error)

    def drop_failure(self) -> None:
        _unheard.pop(self, None)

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
        end_now(1)  # An `atexit` handler has no other way to set the exit status.


os.register_at_fork(after_in_child=_unheard.clear)
