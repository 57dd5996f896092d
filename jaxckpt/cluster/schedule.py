"""Decides for each step whether to save, alike on all hosts."""

import contextlib
import logging
import math
import numbers
from collections.abc import Callable
from time import monotonic
from typing import Any

import jax
import numpy as np

from jaxckpt.cluster.agreement import Cluster
from jaxckpt.cluster.ending import Ending
from jaxckpt.cluster.polls import Polls
from jaxckpt.policy import next_multiple

logger = logging.getLogger("jaxckpt")


class Schedule:
    """For a lone host. A reason to save lasts until a save, so a "yes" stands by itself."""

    def __init__(
        self,
        every_secs: float | None,
        every_steps: int | None,
        ending: Ending,
        is_writing: Callable[[], bool],
    ) -> None:
        self.is_requested = False
        self.write_failed = False
        self._every_secs = math.inf if every_secs is None else every_secs
        self._every_steps = every_steps
        self._ending = ending
        self._watch = ending.watch
        self._is_writing = is_writing
        self._is_unused = True
        self._first_step: Any = None
        self._has_logged_overlap = False
        self._due_time = monotonic() + self._every_secs
        self.count_from(0)
        ending.has_passed = self.has_passed

    def count_from(self, step: int) -> None:
        self._due_step = next_multiple(step, self._every_steps)
        self._passed_over: Any = None
        self._refused: Any = None
        self._resumed: int | None = None

    def go_on_from(self, step: int) -> None:
        """After a restore or a rewind. That step is stored, so only a signal makes it due."""
        self.count_from(step)
        self._resumed = step

    def is_resumed_step(self, step: Any) -> bool:
        return self._resumed is not None and _number_of(step) == self._resumed

    def begin_save(self) -> None:
        """A request that comes from now on is for a later step."""
        self.is_requested = False

    def end_save(self, step: int) -> None:
        self.count_from(step)
        self._due_time = monotonic() + self._every_secs

    def note_failure(self) -> None:
        self.write_failed = True

    def pass_over(self, step: Any) -> None:
        self._passed_over = step

    def refuse(self, step: Any) -> None:
        """The program was told that this step is not saved, and may not have its state at hand."""
        self._refused = step

    def listen(self) -> None:
        """Lets other hosts reach this one, before its first call."""

    def sound_alarm(self) -> None:
        """Has all hosts try a rescue."""

    def close(self) -> None:
        """Stops listening."""

    def needs_a_look(self, step: Any) -> bool:
        """Once for each call. This is all that runs while nothing is due."""
        if (
            self._watch.signal
            or self.is_requested
            or self.write_failed
            or self._is_unused
            or monotonic() >= self._due_time
            # Reading a step that is on a device waits for it, so only when the step matters.
            or (self._every_steps is not None and _number_of(step) >= self._due_step)
        ):
            return True
        self._passed_over = step
        return False

    def has_failure_to_hear(self) -> bool:
        return self.write_failed

    def is_due(self, step: Any) -> bool:
        if self._is_unused:
            self._begin_loop(step)
        is_wanted = self._ending.applies_to(step)
        if not is_wanted and (self._is_wanted(step) or self._is_at_multiple(step)):
            is_wanted = not self.is_resumed_step(step)
        if is_wanted and not _are_same(step, self._refused):
            return True
        self._passed_over = step
        return False

    def has_passed(self, step: Any) -> bool:
        return _are_same(step, self._passed_over)

    def is_first(self, step: Any) -> bool:
        return _are_same(step, self._first_step)

    def _begin_loop(self, step: Any) -> None:
        self._is_unused, self._first_step, self._ending.is_in_loop = False, step, True

    def _is_wanted(self, step: Any) -> bool:
        return (self.is_requested and not self.has_passed(step)) or self._is_time()

    def _is_at_multiple(self, step: Any) -> bool:
        return self._every_steps is not None and _number_of(step) >= self._due_step

    def _is_time(self) -> bool:
        if monotonic() < self._due_time:
            return False
        if not (self._every_secs and self._is_writing()):
            return True
        if not self._has_logged_overlap:
            self._has_logged_overlap = True
            logger.warning(
                "The interval of %g s is too short: a save is due while the last is still being "
                "written. Training goes on, and saves when a write has ended.",
                self._every_secs,
            )
        return False


class SharedSchedule(Schedule):
    """Any host can ask for a save, and host 0 alone judges the clock.

    A host that merely polled could already have dispatched a later step, whose collectives would
    then wait for the hosts that are saving. So all act on a wish at one call, which `Polls` finds.
    """

    def __init__(
        self,
        every_secs: float | None,
        every_steps: int | None,
        ending: Ending,
        is_writing: Callable[[], bool],
        cluster: Cluster,
        on_alarm: Callable[[Cluster], None],
    ) -> None:
        own_secs = every_secs if cluster.index == 0 else None
        super().__init__(own_secs, every_steps, ending, is_writing)
        self._on_alarm = on_alarm
        self._cluster = cluster
        self._is_always_due = every_secs == 0
        self._polls: Polls | None = None
        self._closings = 0
        self._saves = 0
        self._all_want_save = False
        self._all_know_failure = False

    def end_save(self, step: int) -> None:
        super().end_save(step)
        self._all_want_save = False
        self._saves += 1  # Last: a wish that was read before this is void.

    def listen(self) -> None:
        if self._polls is None:
            channel = self._cluster.channel(f"polls-{self._closings}")
            self._polls = Polls(channel, self._wish, self._on_alarm)

    def sound_alarm(self) -> None:
        if polls := self._polls:
            polls.sound_alarm()

    def close(self) -> None:
        self._closings += 1
        polls, self._polls = self._polls, None
        if polls:
            polls.leave()

    def needs_a_look(self, step: Any) -> bool:
        if self._is_always_due:
            return True
        if self._polls is None:
            self.listen()
        assert self._polls is not None
        is_settled = self._all_want_save or self._ending.signal or self._is_at_multiple(step)
        if not is_settled and self._wish():
            self._polls.ring()
        for saves, forgotten, number, wants_save, has_failed in self._polls.pass_call():
            if forgotten == self._ending.forgotten_signals:
                self._ending.agree_on(number)
            self._all_want_save |= wants_save and saves == self._saves
            self._all_know_failure |= has_failed and saves == self._saves
            is_settled = True
        if is_settled or self._is_unused:
            return True
        self._passed_over = step
        return False

    def has_failure_to_hear(self) -> bool:
        known, self._all_know_failure = self._all_know_failure, False
        return known

    def _is_wanted(self, step: Any) -> bool:
        return (self._all_want_save and not self.has_passed(step)) or self._is_always_due

    def _wish(self) -> list[Any] | None:
        counts = [self._saves, self._ending.forgotten_signals]
        reasons = [self._watch.signal, self.is_requested or self._is_time(), self.write_failed]
        return [*counts, *reasons] if any(reasons) else None


def _number_of(step: Any) -> int:
    """Under `pmap`, a step has a device axis. A save checks that its copies are equal."""
    if type(step) is int:
        return step
    with jax.transfer_guard_device_to_host("allow"):  # `device_get` would take twice as long.
        if not getattr(step, "shape", ()):
            return int(step)
        if isinstance(step, jax.Array):
            step = step.addressable_data(0)  # Indexing the array itself would compile a program.
        return int(np.asarray(step).flat[0])


def is_mutable(step: Any) -> bool:
    return not isinstance(step, numbers.Integral | jax.Array)


def _are_same(step: Any, earlier: Any) -> bool:
    """A step that can change in place, or that was donated since, says nothing of what it was."""
    if type(step) is int and (earlier is None or type(earlier) is int):
        return step == earlier
    if earlier is not None and not is_mutable(earlier):
        with contextlib.suppress(RuntimeError, TypeError):
            return _number_of(step) == _number_of(earlier)
    return False
