"""Decides at each call of `maybe_save` whether to save, alike on all hosts."""

import math
from time import monotonic
from typing import Any

from jaxckpt.cluster.agreement import Cluster
from jaxckpt.cluster.preemption import SignalWatch
from jaxckpt.policy import calls_until_next_verdict, next_multiple


class Schedule:
    """For a host that is alone."""

    def __init__(
        self, every_secs: float | None, every_steps: int | None, watch: SignalWatch
    ) -> None:
        self.stopping = False
        """All hosts know that one of them got a signal."""
        self.write_failed = False
        """A save is then due, so that the error is raised."""
        self._every_secs = math.inf if every_secs is None else every_secs
        self._every_steps = every_steps
        self._watch = watch
        self.count_from(0)
        self.restart_clock()

    def count_from(self, step: int) -> None:
        self._due_step = next_multiple(step, self._every_steps)

    def restart_clock(self) -> None:
        self._due_time = monotonic() + self._every_secs

    def on_failed_write(self) -> None:
        self.write_failed = True

    def all_have_met(self) -> None:
        """Called on every host after a round in which all took part."""

    def is_due(self, step: Any) -> bool:
        if self._watch.received or self.write_failed or monotonic() >= self._due_time:
            return True
        # Reading a step that is on a device waits for it, so only when the step matters.
        return self._every_steps is not None and int(step) >= self._due_step


class SharedSchedule(Schedule):
    """Host 0 publishes a verdict for a given call number, and the others wait for it there.

    A host that merely polled could already have dispatched a later step, whose collectives would
    then wait for the hosts that are saving.
    """

    _TOPIC = "say whether a save is due"

    def __init__(
        self,
        every_secs: float | None,
        every_steps: int | None,
        watch: SignalWatch,
        cluster: Cluster,
    ) -> None:
        super().__init__(every_secs, every_steps, watch)
        self._cluster = cluster
        self._era = 0
        self._verdicts = 0
        self._calls = 1
        self._calls_left = 1
        self._last_verdict_at = monotonic()
        self._told = False

    def all_have_met(self) -> None:
        if self._verdicts:
            if self._cluster.index == 0:
                self._cluster.messages.delete(self._cluster.key(f"verdicts/{self._era}/"))
            self._era, self._verdicts = self._era + 1, 0

    def restart_clock(self) -> None:
        super().restart_clock()
        self._last_verdict_at = monotonic()

    def is_due(self, step: Any) -> bool:
        if self._watch.received and not self._told:
            self._told = True
            self._cluster.messages.put(self._cluster.key("signal"), b"1")
        if self.stopping or (self._every_steps is not None and int(step) >= self._due_step):
            return True
        self._calls_left -= 1
        if self._calls_left > 0:
            return False
        self._verdicts += 1
        key = self._cluster.key(f"verdicts/{self._era}/{self._verdicts}")
        due, calls = (
            self._give_verdict(key) if self._cluster.index == 0 else self._hear_verdict(key)
        )
        self._calls = self._calls_left = calls
        return due

    def _give_verdict(self, key: str) -> tuple[bool, int]:
        now = monotonic()
        signalled = self._cluster.messages.get(self._cluster.key("signal"), 0) is not None
        due = signalled or self.write_failed or now >= self._due_time
        until_due = self._every_secs if due else self._due_time - now
        calls = calls_until_next_verdict(self._calls, now - self._last_verdict_at, until_due)
        self._last_verdict_at = now
        self._cluster.messages.put(key, b"%d %d" % (due, calls))
        return due, calls

    def _hear_verdict(self, key: str) -> tuple[bool, int]:
        due, calls = map(int, self._cluster.expect(key, 0, self._TOPIC).split())
        return bool(due), calls
