"""Ends a job whose loop does not answer a signal, after saving what can be saved.

Catching SIGTERM makes us responsible for ending the process. Usually the next `maybe_save` does
that. But the loop may hang, for instance on a data loader whose workers died of the same signal. So
a supervisor thread starts with the first signal:

1. Once the loop has been quiet for `QUIET_SECS`, it saves the last state that the loop offered.
2. If that state is gone, it waits for the next call: up to `timeout_secs`, or another signal.
3. It then interrupts the main thread, which raises `Preempted` or calls the program's handler.
4. If the program hangs on its way out, it ends the process.
"""

import atexit
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from jaxckpt.cluster.preemption import SignalWatch, interrupt_main_thread
from jaxckpt.loop.last_save import RescueResult
from jaxckpt.saving.watchdog import end_now

logger = logging.getLogger("jaxckpt")

QUIET_SECS = 10.0
HUNG_EXIT_SECS = 10.0
_GUARD_EXIT_FOR_SECS = 60.0
_LOOK_EVERY_SECS = 0.1
_RETRY_SECS = 1.0


class Loop(Protocol):
    """The part of a `SaveController` that the supervisor uses."""

    watch: SignalWatch
    timeout_secs: float
    has_stopped: bool
    """`Preempted` was raised for the signal."""
    failure_of_rescue: Exception | None

    @property
    def called_at(self) -> float: ...

    @property
    def is_rescued(self) -> bool: ...

    @property
    def is_writing(self) -> bool: ...

    @property
    def leaves_exit_to_handler(self) -> bool: ...

    def rescue(self) -> RescueResult: ...

    def save_before_leaving(self) -> bool: ...

    def stop(self) -> None: ...


loops: list[Loop] = []
"""Those that catch signals, in the order in which they began to."""
_supervising = threading.Lock()


def supervise() -> None:
    """Starts the supervisor, unless it is running. Not for a signal handler, as it takes locks."""
    if _supervising.acquire(blocking=False):
        _start(_supervise_while_signalled, "jaxckpt-supervisor")


def guard_against_hung_pool() -> None:
    """For a job that is ending. A `Pool` cannot be terminated if a dead worker holds its lock."""
    if "multiprocessing.pool" in sys.modules:
        _start(lambda: _end_if_hung(_is_terminating_a_pool, 143), "jaxckpt-exit")


def guard_against_waiting_for_hosts() -> None:
    """For a host that leaves after a signal, and without the others.

    They may wait for it inside a call or a step, while it waits for them at JAX's exit barrier.
    """
    if _has_left_main():  # In an exit handler, no thread can start.
        end_now(143)
    _start(lambda: _end_if_hung(_has_left_main, 143), "jaxckpt-exit")


def _start(work: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def _signalled() -> list[Loop]:
    return [loop for loop in list(loops) if loop.watch.signal]


def _supervise_while_signalled() -> None:
    try:
        rescuer = _Rescuer()
        while signalled := _signalled():
            _look(signalled, rescuer)
            time.sleep(_LOOK_EVERY_SECS)
    finally:
        _supervising.release()
    if _signalled():  # It came just now, while no new supervisor could start.
        supervise()


def _look(signalled: list[Loop], rescuer: "_Rescuer") -> None:
    first_at = min(loop.watch.first_at for loop in signalled)
    quiet_since = max(first_at, *(loop.called_at for loop in signalled))
    quiet_secs = monotonic() - quiet_since
    waiting = [loop for loop in signalled if not loop.has_stopped]
    if waiting and all(loop.is_rescued for loop in waiting):
        _end(waiting)
        return
    # A scheduler and a launcher often both send the signal. A later one means that someone insists.
    is_insistent = any(loop.watch.last_at > first_at + QUIET_SECS for loop in signalled)
    # If one is rescued, another host's loop has been quiet for long enough.
    if quiet_secs < QUIET_SECS and not (is_insistent or any(loop.is_rescued for loop in waiting)):
        return
    rescuer.try_again(waiting, quiet_since)
    if any(loop.is_writing for loop in signalled):  # A write has a watchdog of its own.
        return
    timeout_secs = max(QUIET_SECS + _RETRY_SECS, *(loop.timeout_secs for loop in signalled))
    if (is_insistent and not rescuer.has_just_begun) or quiet_secs > timeout_secs:
        if waiting:
            logger.error(
                "The loop has not saved in the %.0f s since a signal, and its last state cannot "
                "be saved. Ending without it: the steps since the last save are lost.",
                monotonic() - first_at,
            )
        _end(signalled)


class _Rescuer:
    """Tries rescues in a thread of their own, as one can hang on a device or on another host."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._started_at = 0.0
        self._lost_since: float | None = None
        """The start of the quiet time in which the state was found to be gone."""

    @property
    def has_just_begun(self) -> bool:
        is_running = self._thread is not None and self._thread.is_alive()
        return is_running and monotonic() - self._started_at < QUIET_SECS

    def try_again(self, waiting: list[Loop], quiet_since: float) -> None:
        if not waiting or self._lost_since == quiet_since:
            return
        if self._thread and self._thread.is_alive():
            return
        if self._thread and monotonic() - self._started_at < _RETRY_SECS:
            return

        def rescue_all() -> None:
            if RescueResult.LOST in [loop.rescue() for loop in waiting]:
                self._lost_since = quiet_since

        self._started_at = monotonic()
        self._thread = _start(rescue_all, "jaxckpt-rescue")


def _end(signalled: list[Loop]) -> None:
    failed = [loop for loop in signalled if loop.failure_of_rescue]
    loop = (failed or signalled)[0]
    is_left_to_handler = loop.leaves_exit_to_handler and not failed
    number = loop.watch.signal

    def stop_unless_done() -> None:
        if loop.watch.signal and not loop.has_stopped:
            loop.stop()

    if not number:  # The main thread has just dealt with it.
        return
    interrupt_main_thread(number, stop_unless_done)
    if is_left_to_handler:
        while loop.watch.signal and loop in loops:
            time.sleep(_LOOK_EVERY_SECS)
        return

    def is_hung() -> bool:
        return loop in _signalled() or _has_left_main() or _is_terminating_a_pool()

    _start(lambda: _end_if_hung(is_hung, 1 if failed else 143), "jaxckpt-exit")
    while loop in _signalled():
        time.sleep(_LOOK_EVERY_SECS)


def _end_if_hung(is_hung: Callable[[], bool], status: int) -> None:
    """Ends the process if `is_hung` holds for `HUNG_EXIT_SECS` on end, within the next minute.

    So a program that catches `Preempted` and goes on is left alone.
    """
    started = moved_at = monotonic()
    while moved_at - started < _GUARD_EXIT_FOR_SECS:
        time.sleep(_LOOK_EVERY_SECS)
        if not is_hung():
            moved_at = monotonic()
        elif monotonic() - moved_at > HUNG_EXIT_SECS:
            logger.warning("The program hangs on its way out after a signal, so it is ended now.")
            end_now(status)


def _has_left_main() -> bool:
    return not threading.main_thread().is_alive()


def _is_terminating_a_pool() -> bool:
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    return innermost is not None and any(
        frame.f_code.co_qualname == "Pool._terminate_pool"
        for frame, _ in traceback.walk_stack(innermost)
    )


@atexit.register
def _rescue_at_exit() -> None:
    """Without `with`, the exception of a loader whose workers have died leads straight here."""
    for loop in _signalled():
        if not loop.has_stopped:
            loop.save_before_leaving()


def _start_anew_in_child() -> None:
    global _supervising
    loops.clear()
    _supervising = threading.Lock()


os.register_at_fork(after_in_child=_start_anew_in_child)
