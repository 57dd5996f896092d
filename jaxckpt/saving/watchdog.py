"""Tells a write that is long from one that has stalled, and acts on the latter."""

import contextlib
import logging
import math
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import NoReturn

from jaxckpt.arrays.streaming import Progress, unwatched
from jaxckpt.cluster import Cluster, workers
from jaxckpt.cluster.preemption import SignalWatch
from jaxckpt.errors import HostError, StorageError

logger = logging.getLogger("jaxckpt")

STALLED_AFTER_SECS = 10.0
LOG_EVERY_SECS = 30.0
_LOOK_EVERY_SECS = 1.0
_SLOWEST_FLUSH = 50e6
"""Bytes a second. Nothing shows while a storage syncs or uploads what it has been given."""
_LONGEST_FLUSH_SECS = 60.0


class Pulse:
    """What this host's write is doing, and when it last got on."""

    def __init__(self, progress: Progress = unwatched) -> None:
        self.task: str | None = None
        """None while it waits for other hosts."""
        self.is_ours = True
        """The user's own code shows no progress, so it never counts as stalled."""
        self.given_up: StorageError | None = None
        self._progress = progress
        self._beat_at = monotonic()
        self._unflushed = 0

    def beat(self, size: int = 0) -> None:
        if self.given_up:
            raise self.given_up
        self._beat_at = monotonic()
        self._unflushed += size
        if size:
            self._progress(size)

    @contextlib.contextmanager
    def during(self, task: str, *, is_ours: bool = True) -> Iterator[None]:
        self.beat()
        self.task, self.is_ours = task, is_ours
        try:
            yield
        finally:
            self.task, self._beat_at, self._unflushed = None, monotonic(), 0
            self.is_ours = True

    @property
    def quiet_secs(self) -> float:
        flush_secs = min(self._unflushed / _SLOWEST_FLUSH, _LONGEST_FLUSH_SECS)
        return monotonic() - self._beat_at - flush_secs


class Watchdog:
    """`give_up` frees whoever waits for the write. Its thread cannot be ended, only left."""

    def __init__(
        self, cluster: Cluster, signals: SignalWatch, give_up: Callable[[StorageError], None]
    ) -> None:
        self.pulse = Pulse()
        self._cluster = cluster
        self._signals = signals
        self._give_up = give_up

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        thread = threading.Thread(
            target=self._watch, args=[ended], name="jaxckpt-watchdog", daemon=True
        )
        try:
            self.pulse.beat()
            with contextlib.suppress(RuntimeError):  # Some Pythons start none as they end.
                thread.start()
            yield
        finally:
            ended.put(None)
            if thread.is_alive():
                thread.join()
            self.pulse.given_up = None

    def _watch(self, ended: queue.SimpleQueue[None]) -> None:
        pause, logged = min(_LOOK_EVERY_SECS, self._cluster.timeout_secs / 4), 0.0
        others = _OtherHosts(self._cluster, pause)
        while True:
            with contextlib.suppress(queue.Empty):
                return ended.get(timeout=pause)
            is_ours, task, quiet = self.pulse.is_ours, self.pulse.task, self.pulse.quiet_secs
            logged = min(logged, quiet)
            if task and quiet - max(logged, 0) >= LOG_EVERY_SECS:
                logged = quiet
                logger.warning("No progress for %.0f s: still waiting to %s.", quiet, task)
            with contextlib.suppress(HostError):  # The write's own rounds report that.
                if quiet >= STALLED_AFTER_SECS and is_ours:
                    self._on_stall(task, min(quiet, others.quiet_secs()))
                elif task:
                    others.tell_of_progress()

    def _on_stall(self, task: str | None, quiet_on_all_hosts: float) -> None:
        if self._signals.repeated and quiet_on_all_hosts >= STALLED_AFTER_SECS:
            logger.error(
                "The signal came again, and the save is still waiting to %s. Ending without it; "
                "the older steps are intact.",
                task or "finish",
            )
            end_now(143)
        if self.pulse.given_up and not threading.main_thread().is_alive():
            end_now(1)  # Python would wait for the write for ever.
        limit = STALLED_AFTER_SECS + self._cluster.timeout_secs
        if task and quiet_on_all_hosts >= limit and not self.pulse.given_up:
            self.pulse.given_up = error = StorageError(
                f"Gave up after {limit:g} s without progress, in waiting to {task}."
            )
            self._give_up(error)


class _OtherHosts:
    """Tells them of one write's progress, and hears of theirs. The hosts take turns to do so."""

    def __init__(self, cluster: Cluster, pause_secs: float) -> None:
        self._cluster = cluster
        every_secs = cluster.report_every_secs
        self._began_at = monotonic()
        self._tell_at = self._began_at + every_secs * cluster.index / cluster.count
        self._ask_at = -math.inf
        self._quiet_secs = 0.0
        self._unseen_secs = max(0.0, every_secs - pause_secs)
        """How long a host can work without a report."""

    def tell_of_progress(self) -> None:
        if monotonic() >= self._tell_at:
            self._tell_at = monotonic() + self._unseen_secs
            self._cluster.report_progress()

    def quiet_secs(self) -> float:
        """Returns for how long, at least, none of them has made progress."""
        if monotonic() >= self._ask_at:
            self._ask_at = monotonic() + self._unseen_secs
            silence = min(self._cluster.secs_since_progress(), monotonic() - self._began_at)
            self._quiet_secs = silence - self._unseen_secs
        return self._quiet_secs


def end_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    workers.end_all()
    os._exit(status)
