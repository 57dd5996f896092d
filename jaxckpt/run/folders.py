"""The writer's view of its run's step folders, at a cost that does not grow with their number."""

import contextlib
from typing import NamedTuple

from jaxckpt.errors import StorageError
from jaxckpt.format import names, writer_claim
from jaxckpt.format.writer_claim import Claim
from jaxckpt.run import listing
from jaxckpt.storage import Entry, Location

MOST_FOLDERS_TO_LIST = 64
MOST_PINS_TO_CHECK = 4
"""Up to these numbers a save looks at each folder and pin. Beyond them, it relies on a claim."""
_LEAST_SAVES_FOR_A_LISTING = 256


class Listing(NamedTuple):
    """A run's folders that are named like steps, finished or not."""

    entries: dict[int, Entry]
    """In order. If they are remembered, some may since have been deleted."""
    generation: int
    """Counts how often the run was listed. While it stays, only this writer has added steps."""


class StepFolders:
    """Lists a short run each time, and remembers a long run's folders while its claim holds."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._claim: Claim | None = None
        self._entries: dict[int, Entry] = {}
        self._generation = 0
        self._saves_until_listing = 0
        """People change a run by hand too, and revoke no claim. So it is still listed at times."""
        self._unpinned: set[int] | None = None
        self._has_seen_a_claim = False

    def look(self) -> Listing:
        self._check_claim()
        if self._claim is None or self._saves_until_listing <= 0:
            self._list()
        return Listing(self._entries, self._generation)

    def look_before_commit(self, step: int, pins: int) -> Listing:
        """Also makes any other writer look again. The folder of `step` must have been made."""
        self._check_claim()
        is_long = len(self._entries) > MOST_FOLDERS_TO_LIST or pins > MOST_PINS_TO_CHECK
        if self._claim is None and is_long:
            with contextlib.suppress(StorageError):  # Without a claim, a save is only slower.
                self._claim = Claim.take(self._run)
        self._saves_until_listing -= 1
        if self._claim is None or self._saves_until_listing <= 0:
            self._list()
        if self._claim is None and self._has_seen_a_claim:
            writer_claim.revoke(self._run)
        if step not in self._entries:
            self._add(step)
        return Listing(self._entries, self._generation)

    def take_unpinned(self) -> set[int] | None:
        """Returns the steps that were unpinned since the last call, or None if any may be."""
        unpinned = self._unpinned
        self._unpinned = set() if self._claim else None
        return unpinned

    def forget(self) -> None:
        """Makes the next look list the run."""
        self._saves_until_listing = 0

    def release(self) -> None:
        """Leaves no claim in the run."""
        if self._claim is not None:
            self._drop_claim()
            with contextlib.suppress(StorageError):  # The next writer deletes it.
                writer_claim.revoke(self._run)

    def _check_claim(self) -> None:
        if self._claim is None:
            # Without a claim, nothing that was remembered can be trusted.
            self._drop_claim()
            return
        try:
            unpinned = self._claim.collect_unpinned()
        except StorageError:
            unpinned = None
        if unpinned is None:
            self._drop_claim()
        elif self._unpinned is not None:
            self._unpinned.update(unpinned)

    def _drop_claim(self) -> None:
        self._claim = None
        self._unpinned = None
        self.forget()

    def _list(self) -> None:
        found = self._run.entries()
        self._entries = listing.steps_among(found)
        self._generation += 1
        self._has_seen_a_claim = any(entry.name == writer_claim.FOLDER for entry in found)
        self._saves_until_listing = max(_LEAST_SAVES_FOR_A_LISTING, len(found))

    def _add(self, step: int) -> None:
        later = [(each, self._entries.pop(each)) for each in listing.above(self._entries, step)]
        self._entries[step] = Entry(names.step_folder(step), is_folder=True)
        self._entries.update(later)
