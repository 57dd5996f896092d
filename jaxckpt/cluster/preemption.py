"""Notices the signals that ask a job to end."""

import logging
import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

logger = logging.getLogger("jaxckpt")


class SignalWatch:
    """Sets a flag, and no more: a handler runs between any two bytecodes."""

    def __init__(self, signals: Iterable[int]) -> None:
        self.received = False
        self._process = os.getpid()
        self._signals = {signal.Signals(number) for number in signals}
        self._previous: dict[int, Any] = {}
        if self._signals & {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError("SIGKILL and SIGSTOP cannot be caught, so they cannot be in signals.")

    def start(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            if self._signals:
                logger.warning("Only the main thread can catch signals: none will lead to a save.")
            return
        self._process = os.getpid()
        for number in self._signals - self._previous.keys():
            self._previous[number] = signal.signal(number, self._handle)

    def stop(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._previous:
                number, handler = self._previous.popitem()
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # A forked data loader must still end when it is told to.
            self.stop()
            signal.raise_signal(number)
            return
        self.received = True
        # A `with` inside another, as for a warm start, must not hide the signal from the outer one.
        outer = self._previous.get(number)
        if isinstance(getattr(outer, "__self__", None), SignalWatch):
            outer(number, frame)  # type: ignore[misc]
