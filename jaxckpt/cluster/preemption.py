"""Notices the signals that ask a job to end."""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from jaxckpt.cluster import workers
from jaxckpt.cluster.wakeup import WakeupPipe

USUAL_SIGNALS = (signal.SIGTERM,)
"""The default, known by its identity. It adds SIGHUP, unless the program handles or ignores it."""


class SignalWatch:
    """Notes a signal, and no more: a handler runs between any two bytecodes.

    Args:
        signals: Those to catch.
        on_signal: Is called from a background thread soon after a signal.
    """

    def __init__(
        self, signals: Iterable[int], on_signal: Callable[[], None] = lambda: None
    ) -> None:
        self.signal = 0
        """The first that came."""
        self.repeated = 0
        """One that came twice."""
        self.first_at = self.last_at = 0.0
        """When the first signal and the latest one came, by `time.monotonic`."""
        self._on_signal = on_signal
        self._heard: set[int] = set()
        self._is_usual = signals is USUAL_SIGNALS
        self._given = {signal.Signals(number) for number in signals}
        self._watched: set[signal.Signals] = set()
        self._previous: dict[int, Any] = {}
        if self._given & {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError("SIGKILL and SIGSTOP cannot be caught, so they cannot be in signals.")

    @property
    def is_open(self) -> bool:
        return self in _process.watches

    def start(self, *, leaves_ignored_signals: bool = False) -> None:
        """Does nothing off the main thread, where Python cannot install a handler."""
        if not (self._given and _is_main_thread()):
            return
        watched = set(self._given)
        if self._is_usual and signal.getsignal(signal.SIGHUP) in (signal.SIG_DFL, _handle):
            watched.add(signal.SIGHUP)
        if leaves_ignored_signals:
            watched = {each for each in watched if signal.getsignal(each) != signal.SIG_IGN}
        self._watched |= watched
        if not self.is_open:
            _process.watches.append(self)
        for number in watched:
            # Also if Python takes it for set: JAX may have put a native handler in its place.
            handler = signal.signal(number, _handle)
            if handler is not _handle:
                self._previous[number] = handler
            elif number in _process.left_installed:
                self._previous[number] = _process.left_installed.pop(number)
        _process.pipe = _process.pipe or WakeupPipe(_on_wakeup)
        _process.pipe.attach()
        workers.shield_from(_all_watched())

    def stop(self) -> None:
        if not self.is_open:
            return
        if self.signal:
            # It may come again, or reach this host late. JAX aborts a job whose host dies at exit.
            atexit.register(_ignore, os.getpid(), self._watched)
        self._give_back()
        _process.watches.remove(self)
        self._watched = set()
        if not _is_main_thread():
            return
        if not _process.watches and _process.pipe:
            _process.pipe.detach()
        if not self.signal:
            workers.shield_from(_all_watched())
        elif not _process.watches:
            workers.release()

    def adopt(self, number: int) -> None:
        """Takes a signal that another host or another watch got as this one's own."""
        if number and not self.signal:
            self.first_at = self.last_at = monotonic()
            self.signal = number

    def clear(self) -> None:
        """Forgets the signals so far, as the program has dealt with them."""
        self.signal = self.repeated = 0
        self._heard = set()

    def _note(self, number: int, is_new: bool) -> None:
        if number in self._watched:
            self.adopt(number)
            if is_new:
                self.last_at = monotonic()
            if is_new and number in self._heard:
                self.repeated = number
            self._heard.add(number)

    def _give_back(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            others = (each for each in _process.watches if each is not self)
            heir = next((each for each in others if number in each._watched), None)
            if heir and number not in heir._previous:
                heir._previous[number] = handler
            elif _is_main_thread():
                _put_back(number, handler)
            else:
                _process.left_installed[number] = handler


class _ProcessSignals:
    """What all the watches of a process share."""

    def __init__(self) -> None:
        self.watches: list[SignalWatch] = []
        self.pipe: WakeupPipe | None = None
        self.left_installed: dict[int, Any] = {}
        """The earlier handlers that a watch could not put back, as it ended off the main thread."""
        self.noted_by_thread: set[int] = set()
        """Signals whose handler has yet to run, and must not count them again."""
        self.interruption: Callable[[], None] | None = None


_process = _ProcessSignals()


def programs_handler(number: int) -> Callable[[int, Any], object] | None:
    """The Python function that the program had installed for a signal that is now watched."""
    for watch in reversed(_process.watches):
        handler = watch._previous.get(number)
        if callable(handler) and handler is not signal.default_int_handler:
            return handler  # type: ignore[no-any-return]
    return None


def interrupt_main_thread(number: int, interruption: Callable[[], None]) -> None:
    """Has the main thread call that function, even from a `sleep` or a wait for a lock."""
    if signal.getsignal(number) is _handle:
        _process.interruption = interruption
        signal.pthread_kill(threading.main_thread().ident or 0, number)


def _handle(number: int, frame: Any) -> None:
    if _process.pipe:
        _process.pipe.mark_handled()
    is_new = number not in _process.noted_by_thread
    _process.noted_by_thread.discard(number)
    interruption, _process.interruption = _process.interruption, None
    if interruption:
        interruption()
    elif number in _all_watched():
        workers.note_signal()
        _silence_pytorch()
        for watch in list(_process.watches):
            watch._note(number, is_new)
    elif number in _process.left_installed:
        _put_back(number, _process.left_installed.pop(number))
        signal.raise_signal(number)


def _on_wakeup(unhandled: list[int]) -> None:
    for number in unhandled:
        if number in _all_watched():  # Also if the program has since set a handler of its own.
            workers.note_signal()
        if signal.getsignal(number) is _handle:
            _process.noted_by_thread.add(number)
            for watch in list(_process.watches):
                watch._note(number, is_new=True)
    for watch in list(_process.watches):
        if watch.signal:
            watch._on_signal()


def _silence_pytorch() -> None:
    """When a loader's worker dies, PyTorch's handler raises wherever the main thread is.

    That may be in the last save. The loader still raises when it is next asked for a batch.
    """
    module = getattr(signal.getsignal(signal.SIGCHLD), "__module__", None)
    if module == "torch.utils.data._utils.signal_handling":
        signal.signal(signal.SIGCHLD, lambda *_: None)


def _put_back(number: int, handler: Any) -> None:
    if signal.getsignal(number) is _handle:  # Otherwise the program has installed another since.
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _all_watched() -> set[int]:
    return {number for watch in list(_process.watches) for number in watch._watched}


def _ignore(process: int, signals: Iterable[int]) -> None:
    if os.getpid() == process:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)


def _stop_in_child() -> None:
    global _process
    while _process.watches:
        _process.watches.pop()._give_back()
    for number, handler in _process.left_installed.items():
        _put_back(number, handler)
    if _process.pipe:
        _process.pipe.close_in_child()
    _process = _ProcessSignals()


os.register_at_fork(after_in_child=_stop_in_child)
