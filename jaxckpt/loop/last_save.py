"""Saves the state of the latest `maybe_save`, after that call has returned."""

import enum
import logging
from typing import Any, NamedTuple

from jaxckpt.cluster import Cluster
from jaxckpt.errors import ConflictError, StorageError
from jaxckpt.loop.capture import CaptureLost
from jaxckpt.loop.last_call import LastCall
from jaxckpt.run.saves import SaveArguments, Saves
from jaxckpt.storage import Location

logger = logging.getLogger("jaxckpt")


class RescueResult(enum.Enum):
    """The result of one try at a rescue, which is the same on all hosts."""

    DONE = "done"
    """There is nothing more to save, so the job can end."""
    BUSY = "busy"
    """Some host is inside a call, or at another step. Another try may succeed."""
    LOST = "lost"
    """The state is gone, so only a new call can save the latest steps."""


class _Offer(NamedTuple):
    """What one host could save. It travels as JSON."""

    step: int | None = None
    is_unsaved: bool = False
    why_lost: str | None = None
    was_asked: bool = False
    """The loop has called `due` or `preempted` since, and so will save by itself."""


class LastSave:
    """Makes the last save of a run, on all hosts or on none."""

    def __init__(self, run: Location, last_call: LastCall, saves: Saves, cluster: Cluster) -> None:
        self._run = run
        self._last_call = last_call
        self._saves = saves
        self._cluster = cluster

    @property
    def may_be_needed(self) -> bool:
        """False if the latest call's step is known to be saved, without waiting for anything."""
        step = self._last_call.known_step
        return self._last_call.has_capture and (step is None or not self._saves.has_saved(step))

    def save_at_close(self) -> None:
        """Saves on the thread that closes. No write may be in flight."""
        if self._last_call.has_capture:
            offer, arguments = self._offer()
            offer = _Offer(*self._cluster.together("close", lambda: offer, _joined))
            if offer.why_lost:
                self._warn_of_lost_steps(offer.step, offer.why_lost)
                return
            if arguments:
                self._start(arguments)
                self._saves.finish()
        asked = self._last_call.step_asked_about
        if asked is not None and not self._saves.has_saved(asked):
            self._warn_of_lost_steps(asked, "the loop asked due(), and never called maybe_save")

    def rescue(self, channel: Cluster, is_idle: bool) -> RescueResult:
        """Saves and waits, from a thread that may run beside the loop's next step.

        Args:
            channel: The hosts, with rounds that no main thread uses.
            is_idle: This host's main thread is outside the `Checkpointer`, and is kept out.
        """
        offer, arguments = None, None
        if is_idle:
            self._saves.finish()
            offer, arguments = self._offer()
            offer = offer._replace(was_asked=self._last_call.was_asked)

        def agree(reports: list[Any]) -> _Offer | None:
            if None in reports or len({_Offer(*each).step for each in reports}) > 1:
                return None
            return _joined(reports)

        report = channel.together("rescue the last step", lambda: offer, agree)
        if report is None:
            return RescueResult.BUSY
        joined = _Offer(*report)
        if joined.why_lost:
            return RescueResult.LOST
        if arguments is None:
            return RescueResult.LOST if joined.was_asked else RescueResult.DONE
        if self._saves.runs_collectives:  # The hosts could pair them with those of a step.
            return RescueResult.LOST
        try:
            self._start(arguments)
        except (StorageError, ConflictError):
            raise
        except Exception as error:  # The loop may have donated an array since `_offer`.
            logger.warning("The last state could not be saved. %s", error)
            return RescueResult.LOST
        self._saves.finish()
        self._saves.hear()
        return RescueResult.DONE

    def warn_of_unsaved_steps(self, reason: str) -> None:
        if self.may_be_needed and not self._saves.is_writing:
            self._warn_of_lost_steps(self._last_call.known_step, reason)

    def _offer(self) -> tuple[_Offer, SaveArguments | None]:
        if not self._last_call.has_capture:
            return _Offer(), None
        step = self._last_call.step()
        if step is not None and self._saves.has_saved(step):
            return _Offer(step), None
        if step is None:
            return _Offer(None, True, "its step has been donated since, or is no number"), None
        try:
            return _Offer(step, True), self._last_call.recall()
        except CaptureLost as reason:
            return _Offer(step, True, str(reason)), None

    def _start(self, arguments: SaveArguments) -> None:
        try:
            self._saves.hear(before_a_save=True)
        except StorageError as error:
            # An earlier save's failure is still raised, but must not cost this one.
            if self._cluster.outlives(error):
                self._saves.start(arguments, is_last_chance=True)
                self._saves.finish()
                self._saves.hear()
            raise
        self._saves.start(arguments, is_last_chance=True)

    def _warn_of_lost_steps(self, step: int | None, reason: str) -> None:
        if self._cluster.index != 0:
            return
        saved = self._saves.last_saved_or_resumed
        logger.warning(
            "%s lost: the last state is not saved in %s, because %s. To keep it, call "
            "save(step, state) after the loop.",
            *(_steps_between(saved, step), self._run, reason),
        )


def _steps_between(saved: int | None, last: int | None) -> str:
    """Names the steps that are not saved, as the subject and verb of a sentence."""
    if last is None:
        return "All steps are" if saved is None else f"The steps after {saved} are"
    if saved is None or saved >= last:
        return f"The steps up to {last} are"
    if last == saved + 1:
        return f"Step {last} is"
    return f"Steps {saved + 1} to {last} are"


def _joined(reports: list[Any]) -> _Offer:
    """Returns the first offer that rules a save out, or else host 0's."""
    offers = [_Offer(*each) for each in reports]
    for host, offer in enumerate(offers):
        if offer.why_lost:
            return offer
        if (offer.step, offer.is_unsaved) != (offers[0].step, offers[0].is_unsaved):
            return offers[0]._replace(why_lost=f"host {host} last offered step {offer.step}")
    return offers[0]._replace(was_asked=any(offer.was_asked for offer in offers))
