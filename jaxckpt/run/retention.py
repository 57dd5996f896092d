"""Deletes the steps that a run no longer keeps, and what crashed saves left."""

import contextlib
import logging
import shlex
import time
from collections.abc import Callable, Iterable

from jaxckpt.errors import UNREADABLE, StorageError
from jaxckpt.format import names, pins, removal
from jaxckpt.format.keep_rules import RunRules
from jaxckpt.format.manifest import Manifest
from jaxckpt.health import StepSummary
from jaxckpt.policy import Selection
from jaxckpt.run import leftovers, listing
from jaxckpt.run.folders import Listing
from jaxckpt.storage import Entry, Location
from jaxckpt.text import size_text
from jaxckpt.threads import run_all

logger = logging.getLogger("jaxckpt")


class Retention:
    """Looks at each step once, and remembers it, so that a save costs the same in a long run."""

    def __init__(self, run: Location, beat: Callable[[], None]) -> None:
        """`beat` is called for each step that is looked at or deleted."""
        self._beat = beat
        self._run = run
        self._known: dict[int, StepSummary | None] = {}
        """None is a folder that counts for nothing and is left alone."""
        self._converted: set[int] = set()
        self._damaged: set[int] = set()
        """These stay, and must not take the place of a sound step."""
        self.kept_only_by_pin: set[int] = set()
        self._needs_summaries = False
        """A run that keeps all its steps has no need to read them, until one is unhealthy."""
        self._selection: Selection | None = None
        """None if it must be made anew from all the steps."""
        self._selected_from: tuple[RunRules, int, StepSummary] | None = None
        """The rules, the listing's generation and the newest step that the selection has seen."""
        self._failures: list[StorageError] = []
        self._has_said_none_is_healthy = False

    def remember(self, manifest: Manifest) -> None:
        """Records the step that is now the newest."""
        assert manifest.step is not None
        self._known[manifest.step] = self._summary(manifest.step, manifest)
        self._damaged.discard(manifest.step)

    def leave_alone(self, step: int) -> None:
        self._damaged.add(step)
        self._selection = None

    def forget(self, step: int) -> None:
        self._known.pop(step, None)
        self._selection = None

    def prune(
        self,
        newest: int,
        rules: RunRules,
        folders: Listing,
        unpinned: set[int] | None,
        check: Callable[[], None],
    ) -> None:
        """Deletes what `rules` no longer keep, now that step `newest` is committed.

        `unpinned` are the steps that have lost their pins, or None if any may have. `check` is
        called before anything is deleted, and raises if the run is no longer ours. A step that
        fails does not hold up the others: its error is raised last, and it is tried again next
        time.
        """
        entries, summary = folders.entries, self._known[newest]
        assert summary is not None
        if not self._needs_summaries and (rules.keep.last is not None or summary.first_problem):
            self._needs_summaries = True
            self._known, self._selection = {newest: summary}, None
        # It is put back only at the end, as after an error some unwanted steps are still there.
        selection, self._selection, self._failures = self._selection, None, []
        unwanted = self._extend(selection, summary, rules, folders)
        if selection is None or unwanted is None:
            selection, unwanted = self._select_anew(newest, rules, entries, check)
            self.kept_only_by_pin.intersection_update(unwanted)
        if summary.first_problem:
            self._warn_of_problem(summary, selection.recovery.last_healthy or summary)
        if unpinned is None:
            unpinned = set(self.kept_only_by_pin)
        unpinned &= self.kept_only_by_pin
        self.kept_only_by_pin -= unpinned
        for step in self._not_protected({*unwanted, *unpinned}, rules):
            check()
            self._try_step(step, self._delete, entries[step])
        if self._failures:
            raise self._failures[0]
        self._selection, self._selected_from = selection, (rules, folders.generation, summary)

    def _extend(
        self,
        selection: Selection | None,
        newest: StepSummary,
        rules: RunRules,
        folders: Listing,
    ) -> list[int] | None:
        """Adds the newest step, and returns the unwanted ones. None if more than that is new."""
        if selection is None or self._selected_from is None:
            return None
        earlier_rules, earlier_generation, before = self._selected_from
        if rules != earlier_rules or folders.generation != earlier_generation:
            return None
        if listing.above(folders.entries, before.step)[:1] == [newest.step]:
            return selection.add(newest)
        is_same_save = (newest.step, newest.saved_at) == (before.step, before.saved_at)
        has_only_gained = before.metrics.items() <= newest.metrics.items()
        if is_same_save and has_only_gained and newest.problems == before.problems:
            return selection.add_metrics(newest)
        return None

    def _select_anew(
        self, newest: int, rules: RunRules, entries: dict[int, Entry], check: Callable[[], None]
    ) -> tuple[Selection, list[int]]:
        self._known = {step: each for step, each in self._known.items() if step in entries}
        unknown = [step for step in entries if step < newest and step not in self._known]
        if unknown:
            check()
        run_all(lambda step: self._try_step(step, self._inspect, entries[step]), unknown)
        selection, unwanted = Selection(rules.keep, rules.ended), []
        for step in entries:
            summary = self._known.get(step)
            if summary and rules.other_model_until < step <= newest and step not in self._damaged:
                unwanted += selection.add(summary)
        return selection, unwanted

    def _not_protected(self, steps: Iterable[int], rules: RunRules) -> list[int]:
        """Returns those of the steps that may go, in order, and records the pinned ones."""

        # Deleting a step looks at its pin again, but one step at a time and after reading its
        # manifest. That would be slow for the many pins that a new job may find.
        def is_pinned(step: int) -> bool:
            with contextlib.suppress(StorageError):
                return pins.is_pinned(listing.step_location(self._run, step))
            return False

        candidates = sorted(
            step
            for step in steps
            if step > rules.unruled_until
            and step not in self._converted
            and step not in self.kept_only_by_pin
        )
        states = run_all(is_pinned, candidates, self._run.requests_at_once)
        self.kept_only_by_pin.update(
            step for step, state in zip(candidates, states, strict=True) if state
        )
        return [step for step in candidates if step not in self.kept_only_by_pin]

    def _try_step(
        self, step: int, action: Callable[[int, Entry], StepSummary | None], entry: Entry
    ) -> None:
        """Inspects or deletes a step, and remembers what is left of it. It defers a failure."""
        try:
            self._beat()
            self._known[step] = action(step, entry)
        except StorageError as error:
            self.forget(step)
            self._failures.append(error)

    def _summary(self, step: int, manifest: Manifest) -> StepSummary:
        if manifest.rules.is_converted:
            self._converted.add(step)
        else:
            self._converted.discard(step)
        return manifest.summary(step)

    def _warn_of_problem(self, newest: StepSummary, fallback: StepSummary) -> None:
        new = [each for each in newest.problems if each not in fallback.problems]
        said = f"Step {newest.step} is unhealthy: {(new or newest.problems)[0]}."
        if fallback.step != newest.step:
            logger.warning(
                "%s Step %d is the last %s, and stays. To go back to it, stop the job and run: "
                "jaxckpt rewind %s %d",
                *(
                    said,
                    fallback.step,
                    "one before that" if fallback.first_problem else "healthy one",
                ),
                *(shlex.quote(str(self._run)), fallback.step),
            )
        elif not self._has_said_none_is_healthy:
            self._has_said_none_is_healthy = True
            logger.info("%s No step of %s is healthy, so none stays for that.", said, self._run)

    def _inspect(self, step: int, entry: Entry) -> StepSummary | None:
        """Also clears away what crashes have left in the step's folder."""
        folder = listing.step_location(self._run, step)
        if not entry.is_link:
            inside = folder.entries()
            removal.delete_payload(folder, leftovers.strays(folder, inside))
            if all(each.name != names.MANIFEST for each in inside):
                folder.remove_folder()
                return None
        if self._needs_summaries:
            with contextlib.suppress(*UNREADABLE):
                return self._summary(step, listing.manifest_of(self._run, step))
        return None

    def _delete(self, step: int, entry: Entry) -> StepSummary | None:
        """Returns the summary of a step that stays after all."""
        if entry.is_link:
            return None
        started = time.monotonic()
        with contextlib.suppress(*UNREADABLE):
            manifest = listing.manifest_of(self._run, step, with_contents=True)
            if manifest.step != step:  # Someone moved it here.
                return None
            if manifest.rules.is_converted:
                return self._summary(step, manifest)
            if not removal.delete_unless_pinned(listing.step_location(self._run, step), manifest):
                self.kept_only_by_pin.add(step)
                return manifest.summary(step)
            size, secs = size_text(manifest.payload_size or 0), time.monotonic() - started
            logger.info("Deleted step %d of %s: %s in %.2f s.", step, self._run, size, secs)
        return None
