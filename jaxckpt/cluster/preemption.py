"""Notices the signals that ask a job to end."""

import atexit
import logging
import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

from jaxckpt.cluster import workers

logger = logging.getLogger("jaxckpt")

USUAL_SIGNALS = (signal.SIGTERM,)
"""This very tuple also stands for SIGHUP, unless the program handles or ignores that."""


class SignalWatch:
    """Notes a signal, and no more: a handler runs between any two bytecodes."""

    def __init__(self, signals: Iterable[int]) -> None:
        self.signal = 0
        """The first that came."""
        self.repeated = 0
        """One that came twice."""
        self._heard: set[int] = set()
        self._is_usual = signals is USUAL_SIGNALS
        self._given = {signal.Signals(number) for number in signals}
        self._watched: set[signal.Signals] = set()
        self._previous: dict[signal.Signals, Any] = {}
        if self._given & {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError("SIGKILL and SIGSTOP cannot be caught, so they cannot be in signals.")

    @property
    def is_open(self) -> bool:
        return self in _open

    def start(self) -> None:
        if self.is_open or not self._given:
            return
        if threading.current_thread() is not threading.main_thread():
            logger.warning("Only the main thread can catch signals: none will lead to a save.")
            return
        takes_hangup = self._is_usual and signal.getsignal(signal.SIGHUP) in (signal.SIG_DFL, _note)
        self._watched = self._given | {signal.SIGHUP} if takes_hangup else self._given
        _open.append(self)
        for number in self._watched:
            # Also if Python takes it for set: JAX may have put a native handler in its place.
            if (handler := signal.signal(number, _note)) is not _note:
                self._previous[number] = handler
        workers.shield_from(_all_watched())

    def stop(self) -> None:
        if not self.is_open or threading.current_thread() is not threading.main_thread():
            return
        if self.signal:
            # It may come again, or reach this host late. JAX aborts a job whose host dies at exit.
            atexit.register(_ignore, os.getpid(), self._watched)
        self._give_back()
        _open.remove(self)
        if not self.signal:
            workers.shield_from(_all_watched())
        elif not _open:
            workers.release()

    def _give_back(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            heirs = [each for each in _open if each is not self and number in each._watched]
            if heirs and number not in heirs[0]._previous:
                heirs[0]._previous[number] = handler
            else:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


_open: list[SignalWatch] = []


def _note(number: int, frame: Any) -> None:
    for watch in _open:
        if number in watch._watched:
            watch.repeated = number if number in watch._heard else watch.repeated
            watch._heard.add(number)
            watch.signal = watch.signal or number


def _all_watched() -> set[int]:
    return {number for watch in _open for number in watch._watched}


def _ignore(process: int, signals: Iterable[int]) -> None:
    for number in signals if os.getpid() == process else ():
        signal.signal(number, signal.SIG_IGN)


def _stop_in_child() -> None:
    while _open:
        _open.pop()._give_back()


os.register_at_fork(after_in_child=_stop_in_child)
