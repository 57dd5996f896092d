"""Deletes the steps that a run no longer keeps, and what crashed saves left."""

import contextlib

from jaxckpt.errors import CorruptError, NotFoundError, UnsupportedError
from jaxckpt.format import names, step_writer
from jaxckpt.policy import Keep, StepSummary, steps_to_keep
from jaxckpt.storage import Entry, Location
from jaxckpt.store import listing
from jaxckpt.threads import run_all


class Retention:
    """Looks at each step once, and remembers it, so that a save costs the same in a long run."""

    def __init__(self, run: Location, keep: Keep) -> None:
        self._run = run
        self._keep = keep
        self._known: dict[int, StepSummary | None] = {}
        """None is a folder that counts for nothing and is left alone."""

    def remember(self, step: int, summary: StepSummary | None) -> None:
        self._known[step] = summary

    def forget(self, step: int) -> None:
        self._known.pop(step, None)

    def prune(self, newest: int, entries: dict[int, Entry]) -> None:
        """`newest` was just committed, and `entries` are the run's folders."""
        self._known = {step: each for step, each in self._known.items() if step in entries}
        unknown = [step for step in entries if step < newest and step not in self._known]
        found = run_all(lambda step: self._inspect(step, entries[step]), unknown)
        self._known.update(zip(unknown, found, strict=True))
        if self._keep.last is None:
            return
        saved = [each for step, each in self._known.items() if each and step <= newest]
        kept = steps_to_keep(self._keep, saved)
        for step in sorted(each.step for each in saved if each.step not in kept):
            if not entries[step].is_link:
                with contextlib.suppress(NotFoundError, CorruptError):
                    manifest = listing.manifest_of(self._run, step)
                    if manifest.step == step:  # Else someone moved it here.
                        step_writer.delete(listing.step_location(self._run, step), manifest)
            self._known[step] = None

    def _inspect(self, step: int, entry: Entry) -> StepSummary | None:
        folder = listing.step_location(self._run, step)
        if self._keep.last is None and listing.is_committed(self._run, step):
            return None
        try:
            manifest = listing.manifest_of(self._run, step)
        except (CorruptError, UnsupportedError):
            return None
        except NotFoundError:
            if not entry.is_link:
                _clear_unfinished(folder)
            return None
        return StepSummary(step, manifest.saved_at, manifest.metrics)


def _clear_unfinished(folder: Location) -> None:
    entries = folder.entries()
    if not step_writer.has_set_aside(entries) and all(e.name != names.MANIFEST for e in entries):
        step_writer.delete_payload(folder, entries)
        folder.remove_folder()
