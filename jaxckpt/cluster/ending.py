"""When a signal ends the loop: once every open `Checkpointer` in it has saved the same step."""

import os
from collections.abc import Callable
from time import monotonic
from typing import Any

from jaxckpt.cluster import workers
from jaxckpt.cluster.agreement import Cluster
from jaxckpt.cluster.preemption import SignalWatch
from jaxckpt.errors import Preempted


class Ending:
    """Agrees on the last save with the other hosts, and this process's other `Checkpointer`s."""

    def __init__(self, watch: SignalWatch, cluster: Cluster, has_interval: bool) -> None:
        self.watch = watch
        self.called_at = self._made_at = monotonic()
        """When the loop last called."""
        self._is_in_with = False
        self.is_in_loop = False
        """It has been asked whether a save is due."""
        self.has_passed: Callable[[Any], bool] = lambda step: False
        self.is_reported = False
        """The program knows of the signal."""
        self.forgotten_signals = 0
        self._cluster = cluster
        self._is_shared = cluster.count > 1
        self._has_interval = has_interval
        self._agreed = 0
        self._last_save: int | None = None
        self._hosts_wait_alike = False
        """After its last save, each host had as many others still to save."""

    def start(self, *, is_in_with: bool) -> None:
        self._is_in_with = is_in_with
        self.watch.start(leaves_ignored_signals=not is_in_with)
        if self.watch.is_open and self not in _open:
            _open.append(self)

    def stop(self) -> None:
        if self in _open:
            _open.remove(self)
        self.watch.stop()

    def is_left_over_beside(self, other: "Ending") -> bool:
        """Whether this one is outside `with`, and was last called before the other was made."""
        return not self._is_in_with and self.called_at < other._made_at

    def note_call(self) -> None:
        self.called_at = monotonic()

    def forget_signal(self) -> None:
        """The program's own handler has had the signal, and the loop may go on."""
        self._agreed, self._last_save, self.is_reported = 0, None, False
        self.watch.clear()
        self.forgotten_signals += 1  # Last: a report of the signal from before this is void.

    @property
    def signal(self) -> int:
        """The signal that calls for a last save, or 0."""
        if self._agreed or self._is_shared:
            return self._agreed
        # A host that left by itself would keep the others from saving.
        waits = any(
            each._is_shared and each.is_in_loop and each.watch.signal for each in self._others()
        )
        return 0 if waits else self.watch.signal

    def agree_on(self, number: int) -> None:
        """All hosts have learnt of this signal, at the same point of the program. 0 is none."""
        for each in (self, *self._others()) if number else ():
            if self._is_shared or not each._is_shared:
                each._agreed = each._agreed or number
            each.watch.adopt(number)

    def ask_all_hosts(self, topic: str) -> int:
        if not self._agreed:
            number = self._cluster.together(topic, lambda: self.watch.signal, max)
            if not self._is_shared:
                return int(number)
            self.agree_on(number)
        return self._agreed

    def applies_to(self, step: Any) -> bool:
        """Whether this step is to be the last. Not if another in the loop has let it pass."""
        if not self.signal:
            return False
        # If this one has seen the step before, the loop repeats it, and no later step may come.
        return self.has_passed(step) or not self._cluster.together(
            "choose the last step",
            lambda: any(e._last_save is None and e.has_passed(step) for e in self._others()),
            any,
        )

    def must_end_before(self, step: int) -> bool:
        """Whether this one has made its last save, and the loop went on without another's."""
        return self._is_overdue(step) and self._may_end()

    def note_last_save(self, step: int, is_first_step: bool) -> bool:
        """Returns whether the loop may now end."""
        self._last_save = step
        self.agree_on(self.signal)
        # In the loop's first step, it does not yet show who else is in it.
        others = [e for e in self._others() if e.is_in_loop or (is_first_step and e._has_interval)]
        waiting = sum(each._last_save is None for each in others)
        is_overdue = any(each._is_overdue(step) for each in others)
        counts = self._cluster.together(
            "end the loop", lambda: 0 if is_overdue else waiting, lambda each: sorted(set(each))
        )
        self._hosts_wait_alike = len(counts) == 1
        return counts == [0] and self._may_end()

    def hands_over(self, number: int) -> bool:
        """On leaving `with`: whether another is still in its loop, and will end it."""
        heirs = [each for each in self._others() if each.is_in_loop]
        for each in heirs:
            each.watch.adopt(number)
        return bool(heirs)

    def preempted(self, step: int | None) -> Preempted:
        number = self._agreed or self.watch.signal
        for each in (self, *self._others()):
            each.is_reported, each._last_save = True, None
        workers.release()
        return Preempted(step=step, signal=number)

    def _is_overdue(self, step: int) -> bool:
        return self._last_save is not None and step > self._last_save

    def _may_end(self) -> bool:
        """A host that left by itself would leave the others waiting in their next step."""
        return self._is_shared or all(
            each._hosts_wait_alike for each in self._others() if each._is_shared and each.is_in_loop
        )

    def _others(self) -> list["Ending"]:
        if self not in _open:
            return []
        others = [each for each in list(_open) if each is not self]
        return [each for each in others if not each.is_left_over_beside(self)]


_open: list[Ending] = []
os.register_at_fork(after_in_child=_open.clear)
