"""A pipe through which another thread learns of a signal at once.

Python runs a signal handler only on the main thread, and only between two bytecodes. So the handler
does not run while that thread waits inside XLA. The interpreter's own handler does, and it can
write the signal's number to a pipe.
"""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable

_HANDLERS_TURN_SECS = 0.1
"""The time that the main thread gets to handle a signal itself."""
_WAKE_UP = b"\0"


class WakeupPipe:
    """Calls `on_wakeup` in a thread after each signal, with those that no handler has yet seen."""

    def __init__(self, on_wakeup: Callable[[list[int]], None]) -> None:
        self._on_wakeup = on_wakeup
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        os.set_blocking(self._write_end, False)
        self._is_attached = False
        threading.Thread(target=self._listen, name="jaxckpt-signals", daemon=True).start()

    def attach(self) -> None:
        """Must run on the main thread. A process has one such pipe, so asyncio's has priority."""
        other = signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        self._is_attached = other in (-1, self._write_end)
        if not self._is_attached:
            signal.set_wakeup_fd(other)

    def detach(self) -> None:
        """Must run on the main thread."""
        if self._is_attached:
            self._is_attached = False
            other = signal.set_wakeup_fd(-1)
            if other != self._write_end:
                signal.set_wakeup_fd(other)

    def mark_handled(self) -> None:
        """For the handler: the thread then wakes up, but does not report the signal again."""
        self._drain()
        with contextlib.suppress(BlockingIOError):
            os.write(self._write_end, _WAKE_UP)

    def close_in_child(self) -> None:
        """After a fork. The parent would otherwise take the child's signals for its own."""
        self.detach()
        os.close(self._read_end)
        os.close(self._write_end)

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        while poller.poll():
            time.sleep(_HANDLERS_TURN_SECS)
            self._on_wakeup(list(self._drain().replace(_WAKE_UP, b"")))

    def _drain(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._read_end, 1 << 16)
        return b""
