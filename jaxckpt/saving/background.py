"""Runs one write at a time in a thread, and makes sure that its failure is heard."""

import atexit
import functools
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable

logger = logging.getLogger("jaxckpt")

CAN_START_THREADS_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)

_unheard: dict["Background", BaseException] = {}
_running: set[threading.Thread] = set()


class Background:
    def __init__(self, on_failure: Callable[[], None]) -> None:
        self._on_failure = on_failure
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They hold the snapshot.
                _unheard[self] = error
                logger.error("A checkpoint could not be saved: %s", error)
                self._on_failure()
            finally:
                _running.discard(thread)

        # Not a daemon: Python then waits for it, also in a program that never calls `close`.
        thread = threading.Thread(target=run, name="jaxckpt-save", daemon=False)
        _running.add(thread)
        try:
            thread.start()
            self._thread = thread
        except RuntimeError:  # Some Pythons start no thread in an `atexit` handler.
            run()
            self.wait()

    def wait(self) -> None:
        """Raises the write's error, once."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        if (error := _unheard.pop(self, None)) is not None:
            raise error


@functools.cache
def finish_before_thread_pools_close() -> None:
    """Orbax writes through `concurrent.futures`, which Python stops before it waits for threads."""
    threading._register_atexit(_join_all)  # type: ignore[attr-defined]


def _join_all() -> None:
    for thread in list(_running):
        thread.join()


@atexit.register
def _fail_the_program() -> None:
    _join_all()
    if _unheard:
        for error in _unheard.values():
            print(
                f"jaxckpt: the last save failed. {type(error).__name__}: {error}", file=sys.stderr
            )
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An `atexit` handler has no other way to set the exit status.


os.register_at_fork(after_in_child=_unheard.clear)
os.register_at_fork(after_in_child=_running.clear)
