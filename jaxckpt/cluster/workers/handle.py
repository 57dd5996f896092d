"""A worker, as its parent sees it."""

import contextlib
import posix
import signal
import time
import weakref
from collections.abc import Callable, Set
from typing import Any

from jaxckpt.cluster.workers.shield import has_ended
from jaxckpt.cluster.workers.slot import DOORBELL, Slot, Status

_TERMINATE_SECS = 2.0
"""How long a terminated worker has to lower its shield, before it is killed."""


class Worker:
    """Raises and lowers one worker's shield, and ends the worker in spite of it.

    Args:
        popen: the object with which `multiprocessing` has just started the worker.
        slot: the memory that the worker's shield follows.
        is_ended_by_parent: whether `multiprocessing` terminates the worker at exit. It waits for
            the others.
    """

    def __init__(self, popen: Any, slot: Slot, is_ended_by_parent: bool) -> None:
        self.pid: int = popen.pid
        self.slot = slot
        self.is_ended_by_parent = is_ended_by_parent
        self._popen = weakref.ref(popen)
        self._is_exposed = False

    @property
    def is_running(self) -> bool:
        popen = self._popen()
        return popen is not None and popen.returncode is None and not has_ended(popen.sentinel)

    @property
    def is_raising(self) -> bool:
        """Whether the worker was told to raise its shield, and has yet to do so."""
        return self.slot.status is Status.LOWERED and bool(self.slot.signals)

    @property
    def is_lowering(self) -> bool:
        """Whether only a shield that the worker was told to lower keeps SIGTERM from ending it."""
        return self.slot.status is Status.RAISED and not self.slot.signals and self.is_running

    def shield_from(self, signals: Set[int]) -> None:
        """Sets the signals that the worker holds back. None at all lowers its shield."""
        if signals != self.slot.signals and not self._is_exposed:
            self.slot.signals = signals
            self.send(DOORBELL)

    def expose_to(self, number: int) -> None:
        """Lowers the shield permanently, if it would hold back this signal."""
        if number in self.slot.signals:
            self.shield_from(set())
            self._is_exposed = True

    def send(self, number: int) -> None:
        if self.is_running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                posix.kill(self.pid, number)  # `os.kill` may be our wrapper.

    def finish_terminating(self) -> None:
        """Follows a SIGTERM that was sent while the worker was lowering its shield."""
        self.kill_if_stuck(_TERMINATE_SECS)
        # Python drops a signal that comes just as its handler is reset to the default.
        self.send(signal.SIGTERM)

    def kill_if_stuck(self, secs: float) -> None:
        """Kills a worker that fails to lower its shield: native code runs no Python handler."""

        def has_lowered() -> bool:
            # Python handles a signal that comes just before a blocking call only after that call.
            if self.is_lowering:
                self.send(DOORBELL)
            return not self.is_lowering

        if not wait_until(has_lowered, secs):
            self.send(signal.SIGKILL)


def wait_until(condition: Callable[[], bool], secs: float) -> bool:
    """Returns whether the condition came true in that time."""
    deadline = time.monotonic() + secs
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
