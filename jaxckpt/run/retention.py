"""Deletes the steps that a run no longer keeps, and what crashed saves left."""

import contextlib
import itertools
import logging
import shlex
import time
from collections.abc import Callable

from jaxckpt.errors import CorruptError, NotFoundError, StorageError, UnsupportedError
from jaxckpt.format import names, pins, removal
from jaxckpt.format.manifest import Manifest
from jaxckpt.health import StepSummary, healthiest
from jaxckpt.policy import Keep, Lasting, lasting_rules, steps_to_keep
from jaxckpt.run import listing
from jaxckpt.run.leftovers import may_hold_strays
from jaxckpt.storage import Entry, Location
from jaxckpt.text import size_text
from jaxckpt.threads import run_all

logger = logging.getLogger("jaxckpt")


class Retention:
    """Looks at each step once, and remembers it, so that a save costs the same in a long run."""

    def __init__(self, run: Location, keep: Keep, beat: Callable[[], None]) -> None:
        """`beat` is called for each step that is looked at or deleted."""
        self._beat = beat
        self._run = run
        self._keep = keep
        self._known: dict[int, StepSummary | None] = {}
        """None is a folder that counts for nothing and is left alone."""
        self._newest: tuple[str, tuple[Lasting, ...]] | None = None
        """The token and the rules of the step that was committed last."""
        self._needs_summaries = keep.last is not None
        self._has_said_none_is_healthy = False

    def remember(self, manifest: Manifest) -> None:
        """Of the step that is now the newest."""
        assert manifest.step is not None
        self._known[manifest.step] = manifest.summary(manifest.step)
        self._newest = manifest.token, manifest.lasting

    def leave_alone(self, step: int) -> None:
        self._known[step] = None

    def forget(self, step: int) -> None:
        self._known.pop(step, None)

    def rules_for(self, step: int, head: int, token: str | None) -> tuple[Lasting, ...]:
        """What a new step records: this job's rules, and those of `head` that it leaves unset."""
        if self._newest and self._newest[0] == token:
            return lasting_rules(self._keep, step, self._newest[1])
        earlier: int | None = head
        while earlier is not None and earlier >= 0:
            with contextlib.suppress(NotFoundError, CorruptError, UnsupportedError):
                rules = listing.manifest_of(self._run, earlier).lasting
                return lasting_rules(self._keep, step, rules)
            earlier = listing.newest_step(self._run, below=earlier)
        return lasting_rules(self._keep, step, ())

    def prune(self, newest: int, entries: dict[int, Entry], check: Callable[[], None]) -> None:
        """`newest` was just committed, and `entries` are the run's folders.

        `check` is called before anything is deleted, and raises if the run is no longer ours.
        A step that fails does not hold up the others. It is raised last, and tried again next time.
        """
        failures: list[StorageError] = []

        def update(step: int, look: Callable[[int, Entry], StepSummary | None]) -> None:
            try:
                self._beat()
                self._known[step] = look(step, entries[step])
            except StorageError as error:
                self.forget(step)
                failures.append(error)

        def is_loose(step: int) -> bool:
            with contextlib.suppress(StorageError):  # Deleting it looks again.
                return not pins.is_pinned(listing.step_location(self._run, step))
            return True

        self._known = {step: each for step, each in self._known.items() if step in entries}
        summary = self._known.get(newest)
        if summary and summary.ailment and not self._needs_summaries:
            self._needs_summaries, self._known = True, {newest: summary}
        unknown = [step for step in entries if step < newest and step not in self._known]
        if unknown:
            check()
        run_all(lambda step: update(step, self._inspect), unknown)
        saved = [each for step, each in self._known.items() if each and step <= newest]
        if summary and summary.ailment:
            self._warn_of_ailment(summary, saved)
        if self._keep.last is not None and self._newest:
            kept = steps_to_keep(self._keep, saved, self._newest[1])
            unwanted = sorted({each.step for each in saved} - kept)
            loose = run_all(is_loose, unwanted, self._run.requests_at_once)
            for step in itertools.compress(unwanted, loose):
                check()
                update(step, self._delete)
        if failures:
            raise failures[0]

    def _warn_of_ailment(self, newest: StepSummary, saved: list[StepSummary]) -> None:
        fallback = healthiest(saved) or newest
        new = [each for each in newest.symptoms if each not in fallback.symptoms]
        said = f"Step {newest.step} is unhealthy: {(new or newest.symptoms)[0]}."
        if fallback.step != newest.step:
            logger.warning(
                "%s Step %d is the last %s, and stays. To go back to it, stop the job and run: "
                "jaxckpt rewind %s %d",
                *(said, fallback.step, "one before that" if fallback.ailment else "healthy one"),
                *(shlex.quote(str(self._run)), fallback.step),
            )
        elif not self._has_said_none_is_healthy:
            self._has_said_none_is_healthy = True
            logger.info("%s No step of %s is healthy, so none stays for that.", said, self._run)

    def _inspect(self, step: int, entry: Entry) -> StepSummary | None:
        """Also clears away what crashes have left in the step's folder."""
        folder = listing.step_location(self._run, step)
        inside = [] if entry.is_link else folder.entries()
        may_clear = not (entry.is_link or removal.has_set_aside(inside) or pins.has_pin(inside))
        if may_clear and all(each.name != names.MANIFEST for each in inside):
            removal.delete_payload(folder, inside)
            folder.remove_folder()
            return None
        if not self._needs_summaries and not may_hold_strays(inside):
            return None
        try:
            manifest = listing.manifest_of(self._run, step)
        except (NotFoundError, CorruptError, UnsupportedError):
            return None
        payload = manifest.payload
        # With a file missing, the manifest may be the stray, and the other files the step.
        if may_clear and manifest.step == step and payload <= {each.name for each in inside}:
            removal.delete_payload(folder, [e for e in inside if e.name not in payload])
        return manifest.summary(step)

    def _delete(self, step: int, entry: Entry) -> StepSummary | None:
        """Returns the summary of a step that stays after all."""
        if entry.is_link:
            return None
        started = time.monotonic()
        with contextlib.suppress(NotFoundError, CorruptError, UnsupportedError):
            manifest = listing.manifest_of(self._run, step)
            if manifest.step != step:  # Someone moved it here.
                return None
            if not removal.delete_unless_pinned(listing.step_location(self._run, step), manifest):
                return manifest.summary(step)
            size, secs = size_text(manifest.payload_size or 0), time.monotonic() - started
            logger.info("Deleted step %d of %s: %s in %.2f s.", step, self._run, size, secs)
        return None
