"""Brings all hosts to the same call of `maybe_save`, when any of them has a reason.

A thread on each host sleeps until some host rings. It then holds its host's loop, and reports how
many calls that has passed. All meet at the highest count plus one, which no host has yet passed. So
nothing is sent while nothing is due, and it does not matter how fast the steps are.

A host whose loop has stopped calling rings an alarm instead. The threads then act by themselves.
"""

import atexit
import collections
import contextlib
import json
import os
import threading
from collections.abc import Callable
from typing import Any

from jaxckpt.cluster.agreement import Cluster
from jaxckpt.errors import CheckpointError, HostError

_SLEEP_SECS = 3600.0
_LEAVING_SECS = 10.0
_POLL, _ALARM = "poll", "alarm"


class Polls:
    """One host's listening thread, and its count of calls.

    Args:
        cluster: The hosts, with rounds that are for these threads alone.
        wish: Gives this host's reason as JSON, or None. The thread calls it too.
        on_alarm: Every host's thread calls it with `cluster`, when any host sounds the alarm.
    """

    def __init__(
        self, cluster: Cluster, wish: Callable[[], Any], on_alarm: Callable[[Cluster], None]
    ) -> None:
        self._on_alarm = on_alarm
        self._cluster = cluster
        self._wish = wish
        self._passed = 0
        self._number = 0
        """Of the poll that is under way, or comes next."""
        self._is_holding = False
        self._meetings: collections.deque[tuple[int, list[Any]]] = collections.deque()
        self._changed = threading.Condition()
        self._is_leaving = False
        self._is_over = False
        self._failure: tuple[int, CheckpointError] | None = None
        """With the last call that may still pass."""
        self._thread = threading.Thread(target=self._listen, name="jaxckpt-polls", daemon=True)
        self._thread.start()
        _listening.add(self)

    def ring(self) -> None:
        """Before `pass_call`, so that the hosts can meet at this very call."""
        if not self._meetings:
            self._ring(_POLL)

    def sound_alarm(self) -> None:
        """Returns after `on_alarm`, or after the poll of a host that rang first."""
        self._ring(_ALARM)

    def _ring(self, reason: str) -> None:
        number = self._number
        if not self._is_over:
            self._cluster.messages.put(self._bell(number), json.dumps(reason).encode())
            self._wait_until(lambda: self._number > number)

    def pass_call(self) -> list[Any]:
        """The wishes that all hosts hear at this call."""
        self._passed += 1  # First: either the thread counts this call, or the call sees it hold.
        if self._is_holding:
            self._wait_until(lambda: not self._is_holding)
        if self._failure and self._passed > self._failure[0]:
            raise self._failure[1]
        wishes = []
        while self._meetings and self._meetings[0][0] <= self._passed:
            wishes += self._meetings.popleft()[1]
        return wishes

    def leave(self) -> None:
        """Ends the threads of all hosts. One that slept on would crash the process as it exits."""
        _listening.discard(self)
        self._is_leaving = True
        with contextlib.suppress(CheckpointError):
            if not self._is_over:
                self._say_goodbye()
        self._thread.join(_LEAVING_SECS)

    def _listen(self) -> None:
        try:
            while (ring := self._next_ring()) in (_POLL, _ALARM):
                if ring == _POLL:
                    self._poll()
                else:
                    self._answer_alarm()
            host, calls = ring
            self._failure = (
                calls,
                HostError(f"Host {host} has left its loop, and this one has not."),
            )
        except CheckpointError as error:
            self._failure = 0, error
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()

    def _next_ring(self) -> Any:
        if self._is_leaving:
            self._say_goodbye()
        while (text := self._cluster.messages.get(self._bell(self._number), _SLEEP_SECS)) is None:
            pass
        return json.loads(text)

    def _poll(self) -> None:
        def decide(reports: list[Any]) -> list[Any]:
            self._cluster.messages.delete(self._cluster.key(f"bells/{self._number - 1}/"))
            wishes = {json.dumps(wish): wish for _, wish in reports if wish}
            return [max(passed for passed, _ in reports) + 1, list(wishes.values())]

        self._is_holding = True
        call, wishes = self._cluster.together(
            "say whether a save is due", lambda: [self._passed, self._wish()], decide
        )
        with self._changed:
            self._meetings.append((call, wishes))
            self._number += 1
            self._is_holding = False
            self._changed.notify_all()

    def _answer_alarm(self) -> None:
        self._on_alarm(self._cluster)
        with self._changed:
            self._number += 1
            self._changed.notify_all()

    def _say_goodbye(self) -> None:
        goodbye = json.dumps([self._cluster.index, self._passed]).encode()
        self._cluster.messages.put(self._bell(self._number), goodbye)

    def _wait_until(self, is_true: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_over or is_true())

    def _bell(self, number: int) -> str:
        return self._cluster.key(f"bells/{number}/ring")


_listening: set[Polls] = set()


@atexit.register
def _leave_all() -> None:
    for polls in list(_listening):
        polls.leave()


os.register_at_fork(after_in_child=_listening.clear)
