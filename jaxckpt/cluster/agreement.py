"""Hosts do a piece of work each, and then succeed or fail together."""

import itertools
import json
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from jaxckpt import errors
from jaxckpt.cluster.client import LONGEST_DEAF_SECS, Messages, connect, job_size
from jaxckpt.errors import CheckpointError, HostError
from jaxckpt.text import listing

logger = logging.getLogger("jaxckpt")

_SLICE_SECS = LONGEST_DEAF_SECS
_REPORTS_PER_SEC = 2
"""Of progress, from all hosts together."""
_LOG_EVERY_SECS = 30.0
_serial_numbers = itertools.count()


class Cluster:
    """The hosts of a job, for one thread. Alone, it only calls what it is given.

    In each round every host sends host 0 one message and reads one answer, so the messages grow
    with the number of hosts and no faster.
    """

    def __init__(
        self,
        index: int = 0,
        count: int = 1,
        messages: Messages | None = None,
        name: str = "",
        timeout_secs: float = 600.0,
    ) -> None:
        self.index = index
        self.count = count
        self.timeout_secs = timeout_secs
        self._messages = messages
        self._name = name
        self._round = 0
        self._lost: HostError | None = None
        self._progress_key = self.key("progress")
        self._last_progress: bytes | None = None
        self._progress_at = -math.inf

    @classmethod
    def of_job(cls, timeout_secs: float = 600.0) -> "Cluster":
        """All hosts must make their clusters in the same order."""
        index, count = job_size()
        if count == 1:
            return cls(timeout_secs=timeout_secs)
        return cls(index, count, connect(), f"jaxckpt/{next(_serial_numbers)}", timeout_secs)

    def channel(self, name: str) -> "Cluster":
        """The same hosts, with rounds of their own, for another thread."""
        channel = Cluster(
            self.index, self.count, self._messages, f"{self._name}-{name}", self.timeout_secs
        )
        channel._progress_key = self._progress_key
        return channel

    @property
    def messages(self) -> Messages:
        assert self._messages is not None
        return self._messages

    def key(self, name: str) -> str:
        return f"{self._name}/{name}"

    def together(
        self,
        topic: str,
        work: Callable[[], Any] = lambda: None,
        decide: Callable[[list[Any]], Any] = lambda results: None,
    ) -> Any:
        """Runs `work` on each host, then `decide` on host 0, and returns its answer on all.

        Results travel as JSON. If anything raises, or a host does not come in time, every host
        raises. `work` may itself call `together`.
        """
        if self.count == 1:
            return decide([work()])
        if self._lost:
            raise self._lost
        own_error = None
        try:
            report = {"topic": topic, "value": work()}
        except Exception as error:
            if getattr(error, "known_to_all_hosts", False):
                raise
            own_error, report = error, self._failure(error)
        self._round += 1
        if self.index == 0:
            answer, decide_error = self._lead(topic, report, decide)
            own_error = own_error or decide_error
        else:
            answer = self._follow(topic, report)
        if "error" in answer:
            raise self._error(answer, own_error)
        return answer["value"]

    def from_host_0(self, topic: str, work: Callable[[], Any]) -> Any:
        return self.together(topic, decide=lambda _: work())

    def outlives(self, error: BaseException) -> bool:
        """Whether all hosts have this error and are still in step, so that they could go on."""
        if self.count == 1:
            return isinstance(error, Exception)
        return getattr(error, "known_to_all_hosts", False) and not hasattr(error, "ends_the_job")

    @property
    def report_every_secs(self) -> float:
        """How often one host may report progress, or ask for it, so as not to load host 0."""
        return min(self.count / _REPORTS_PER_SEC, self.timeout_secs / 4)

    def report_progress(self) -> None:
        """Tells the hosts that wait for this one that it is getting on, so that they wait on."""
        if self.count > 1:
            self.messages.replace(self._progress_key, b"%d %d" % (self.index, time.time_ns()))

    def secs_since_progress(self) -> float:
        """Since this method first saw the latest report of another host."""
        report = self.messages.get(self._progress_key, 0) if self.count > 1 else None
        if report not in (None, self._last_progress):
            self._last_progress = report
            if report and int(report.split()[0]) != self.index:
                self._progress_at = time.monotonic()
        return time.monotonic() - self._progress_at

    def wait_for(
        self, key: str, deadline: float, absent: Callable[[], Iterable[int]], topic: str
    ) -> bytes | None:
        """The deadline moves on while some host reports progress.

        Host 0 keeps the time for all. Each request costs it work, and memory until the key is set,
        so any other host waits twice as long after each one.
        """
        next_log, slice_secs = time.monotonic() + _LOG_EVERY_SECS, _SLICE_SECS
        while True:
            value = self.messages.get(key, min(slice_secs, deadline - time.monotonic()))
            if value is not None:
                return value
            quiet, now = self.secs_since_progress(), time.monotonic()
            if now >= (deadline := max(deadline, now - quiet + self.timeout_secs)):
                return None
            # Asking who is absent fetches every report. Host 1 speaks up for when host 0 is.
            if self.index <= 1 and now >= next_log and quiet > _SLICE_SECS:
                next_log = now + _LOG_EVERY_SECS
                logger.warning("Still waiting for %s to %s.", name_hosts(absent()), topic)
            if self.index > 0:
                slice_secs = min(2 * slice_secs, self.timeout_secs)

    def expect(self, key: str, host: int, topic: str) -> bytes:
        """Waits for one host's message, outside any round."""
        value = self.wait_for(key, time.monotonic() + self.timeout_secs, lambda: [host], topic)
        if value is None:
            raise self.give_up(self.stalled([host], topic))
        return value

    def give_up(self, message: str) -> HostError:
        """From now on every round fails at once: the hosts may no longer be in step."""
        self._lost = HostError(message)
        self._lost.known_to_all_hosts = self._lost.ends_the_job = True  # type: ignore[attr-defined]
        return self._lost

    def stalled(self, hosts: Iterable[int], topic: str) -> str:
        return (
            f"Gave up after {self.timeout_secs:g} s of waiting for {name_hosts(hosts)} to {topic}."
        )

    def _lead(
        self, topic: str, own: dict[str, Any], decide: Callable[[list[Any]], Any]
    ) -> tuple[dict[str, Any], Exception | None]:
        deadline = time.monotonic() + self.timeout_secs
        arrived = {"0": json.dumps(own).encode()}
        while absent := [host for host in range(self.count) if str(host) not in arrived]:
            key = self._key(f"reports/{absent[-1]}")
            if (text := self.wait_for(key, deadline, self._absent, topic)) is None:
                return self._answer(self._timed_out(topic, self._absent() or absent)), None
            arrived[str(absent[-1])] = text
            if len(absent) > 2:  # Most others have come meanwhile, and one call fetches them all.
                arrived |= self.messages.values_in(self._key("reports/"))
        reports = [json.loads(arrived[str(host)]) for host in range(self.count)]
        # Whoever has reported in this round has read the answer of the last.
        self.messages.delete(self.key(f"rounds/{self._round - 1}/"))
        if failures := [report for report in reports if "error" in report]:
            # Damage leads to an older step. Any other failure must not.
            recoverable = ("CorruptError", "StepChangedError")
            return self._answer(min(failures, key=lambda each: each["error"] in recoverable)), None
        try:
            for host, report in enumerate(reports):
                if report["topic"] != topic:
                    raise HostError(
                        f"Host 0 came to {topic}, but host {host} to {report['topic']}. "
                        "Every host must make the same calls in the same order."
                    )
            if (earlier := self.messages.get(self._key("answer"), 0)) is not None:
                return json.loads(earlier), None  # The others gave up on us: do nothing more.
            return self._answer({"value": decide([report["value"] for report in reports])}), None
        except Exception as error:
            return self._answer(self._failure(error)), error

    def _follow(self, topic: str, report: dict[str, Any]) -> dict[str, Any]:
        self.messages.put(self._key(f"reports/{self.index}"), json.dumps(report).encode())
        deadline = time.monotonic() + self.timeout_secs

        def absent() -> list[int]:
            return self._absent() or [0]

        answer = self.wait_for(self._key("answer"), deadline, absent, topic)
        if answer is None:
            return self._answer(self._timed_out(topic, absent()))
        return json.loads(answer)  # type: ignore[no-any-return]

    def _answer(self, answer: dict[str, Any]) -> dict[str, Any]:
        """The first answer to be published stands, so a late host learns that it was given up."""
        text: bytes | None = json.dumps(answer).encode()
        if text and not self.messages.put(self._key("answer"), text):
            text = self.messages.get(self._key("answer"), 0)
        return json.loads(text) if text else answer

    def _key(self, name: str) -> str:
        return self.key(f"rounds/{self._round}/{name}")

    def _absent(self) -> list[int]:
        present = self.messages.values_in(self._key("reports/"))
        return [host for host in range(1, self.count) if str(host) not in present]

    def _timed_out(self, topic: str, hosts: list[int]) -> dict[str, Any]:
        return {"error": "HostError", "message": self.stalled(hosts, topic), "host": None}

    def _failure(self, error: Exception) -> dict[str, Any]:
        kind = next(
            (each for each in type(error).__mro__ if each.__module__ == errors.__name__), None
        )
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        return {"error": (kind or HostError).__name__, "message": message, "host": self.index}

    def _error(self, answer: dict[str, Any], own: Exception | None) -> Exception:
        if answer["host"] is None:
            return self.give_up(answer["message"])
        kind: type[CheckpointError] = getattr(errors, answer["error"])
        is_own = own is not None and answer["host"] == self.index
        error = own if own and is_own else kind(f"On host {answer['host']}: {answer['message']}")
        error.known_to_all_hosts = True  # type: ignore[attr-defined]
        return error


def name_hosts(hosts: Iterable[int]) -> str:
    numbers = [str(host) for host in hosts]
    return ("host " if len(numbers) == 1 else "hosts ") + listing(numbers)
