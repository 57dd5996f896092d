"""The shared memory through which a process tells a worker which signals to hold back."""

import enum
import os
import signal
from collections.abc import Set
from typing import Any

DOORBELL = signal.SIGURG
"""Makes a worker read its slot. A process that has no handler for this signal ignores it."""

_STATUS, _HELD_SIGNAL, _IS_LAUNCHED, _FLAGS = range(4)
_SLOT_BYTES = _FLAGS + signal.NSIG
_SLOTS_PER_ARENA = 512


class Status(enum.IntEnum):
    """What a worker reports about its shield."""

    STARTING = 0
    LOWERED = 1
    RAISED = 2
    RAISED_OVER_OWN_HANDLER = 3
    """Without the shield, SIGTERM would not end the worker either: its code handles that signal."""
    REMOVED = 4
    """The worker hears all signals from now on, for instance because it has a `Checkpointer`."""


class Slot:
    """One worker's bytes. Each byte has a single writer, so neither process needs a lock."""

    def __init__(self, arena: Any, offset: int) -> None:
        self._arena = arena
        self._offset = offset

    # The worker writes these.

    @property
    def status(self) -> Status:
        return Status(self._read(_STATUS))

    @status.setter
    def status(self, status: Status) -> None:
        self._write(_STATUS, status)

    @property
    def held_signal(self) -> int:
        """The latest signal that the shield held back, or 0."""
        return self._read(_HELD_SIGNAL)

    @held_signal.setter
    def held_signal(self, number: int) -> None:
        self._write(_HELD_SIGNAL, number)

    # The parent writes these.

    @property
    def is_launched(self) -> bool:
        """Whether the parent has finished sending the worker its arguments."""
        return bool(self._read(_IS_LAUNCHED))

    def mark_launched(self) -> None:
        self._write(_IS_LAUNCHED, True)

    @property
    def signals(self) -> Set[int]:
        """The signals to hold back."""
        return {number for number in range(signal.NSIG) if self._read(_FLAGS + number)}

    @signals.setter
    def signals(self, signals: Set[int]) -> None:
        for number in range(signal.NSIG):
            self._write(_FLAGS + number, number in signals)

    def _read(self, index: int) -> int:
        return int(self._arena.buffer[self._offset + index])

    def _write(self, index: int, value: int) -> None:
        self._arena.buffer[self._offset + index] = value


def new_slot() -> Slot:
    """Returns a slot that no worker has used. Raises `OSError` if there is no shared memory."""
    try:
        return _unused.pop()
    except IndexError:
        from multiprocessing.heap import Arena

        # Not a `RawArray`: its file is shared with the program's own values, and a file cannot be
        # sent to a spawned process twice.
        arena = Arena(_SLOT_BYTES * _SLOTS_PER_ARENA)
        _unused.extend([Slot(arena, index * _SLOT_BYTES) for index in range(1, _SLOTS_PER_ARENA)])
        return Slot(arena, 0)


_unused: list[Slot] = []
os.register_at_fork(after_in_child=_unused.clear)
