"""Deletes the steps that a run no longer keeps, and what crashed saves left."""

import contextlib
from collections.abc import Callable

from jaxckpt.errors import CorruptError, NotFoundError, StorageError, UnsupportedError
from jaxckpt.format import names, removal
from jaxckpt.policy import Keep, StepSummary, steps_to_keep
from jaxckpt.run import listing
from jaxckpt.storage import Entry, Location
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

    def prune(self, newest: int, entries: dict[int, Entry], check: Callable[[], None]) -> None:
        """`newest` was just committed, and `entries` are the run's folders.

        `check` is called before anything is deleted, and raises if the run is no longer ours.
        A step that fails does not hold up the others. It is raised last, and tried again next time.
        """
        failures: list[StorageError] = []

        def update(step: int, look: Callable[[int, Entry], StepSummary | None]) -> None:
            try:
                self._known[step] = look(step, entries[step])
            except StorageError as error:
                self.forget(step)
                failures.append(error)

        self._known = {step: each for step, each in self._known.items() if step in entries}
        unknown = [step for step in entries if step < newest and step not in self._known]
        if unknown:
            check()
        run_all(lambda step: update(step, self._inspect), unknown)
        if self._keep.last is not None:
            saved = [each for step, each in self._known.items() if each and step <= newest]
            for step in sorted({each.step for each in saved} - steps_to_keep(self._keep, saved)):
                check()
                update(step, self._delete)
        if failures:
            raise failures[0]

    def _inspect(self, step: int, entry: Entry) -> StepSummary | None:
        """Also clears away what crashes have left in the step's folder."""
        folder = listing.step_location(self._run, step)
        inside = [] if entry.is_link else folder.entries()
        may_clear = not entry.is_link and not removal.has_set_aside(inside)
        if may_clear and all(each.name != names.MANIFEST for each in inside):
            removal.delete_payload(folder, inside)
            folder.remove_folder()
            return None
        if self._keep.last is None and not _may_hold_strays(inside):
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

    def _delete(self, step: int, entry: Entry) -> None:
        if not entry.is_link:
            with contextlib.suppress(NotFoundError, CorruptError, UnsupportedError):
                manifest = listing.manifest_of(self._run, step)
                if manifest.step == step:  # Else someone moved it here.
                    removal.delete(listing.step_location(self._run, step), manifest)


def _may_hold_strays(entries: list[Entry]) -> bool:
    """Whether the files are of more than one attempt. That takes no read of the manifest."""
    ours = (each.name for each in entries if names.is_payload(each.name))
    return len({token for name in ours for token in names.TOKEN.findall(name)[:1]}) != 1
