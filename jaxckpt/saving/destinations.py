"""Where a save goes. A run's folder is one kind, and the other is a checkpoint by itself."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from jaxckpt.errors import CheckpointError, ConflictError, CorruptError, NotFoundError
from jaxckpt.format import names, writer_claim
from jaxckpt.format.attempt import Attempt
from jaxckpt.format.keep_rules import NO_RULES
from jaxckpt.format.manifest import Manifest, read_manifest
from jaxckpt.format.removal import abandoned, delete_payload
from jaxckpt.storage import Location
from jaxckpt.wording import to_replace_it


class Admission(NamedTuple):
    follows: str | None = None
    """The token of the newest step."""
    existing: Manifest | None = None
    """If this very step is there, and may be saved again."""
    earlier: Sequence[int] = ()
    """The last few folders before this step's, newest first. Some may be unfinished."""
    may_reuse: bool = False
    """The run keeps the step before its newest, from which unchanged files are taken."""


class Destination(Protocol):
    """Only `location_of` is called on every host; the rest, on host 0."""

    def location_of(self, step: int | None) -> Location: ...

    def admit(self, step: int | None) -> Admission:
        """Raises if that step may not be saved now."""

    def make_room(self, attempt: Attempt) -> None:
        """Before the attempt first writes."""

    def other_model_until(self, attempt: Attempt, manifest: Manifest) -> int:
        """Returns the last step that is known to be another model's than this save's, or -1."""

    def commit(
        self, attempt: Attempt, manifest: Manifest, existing: Manifest | None
    ) -> Callable[[], None]:
        """Returns what is left to tidy, for which the other hosts need not wait.

        A manifest with the token of the existing one only changes its labels.
        """

    def explain_failure(self) -> None:
        """Raises if it knows a better reason for a failed write than the storage's."""


class Single(NamedTuple):
    """One checkpoint that belongs to no run."""

    location: Location
    overwrite: bool
    is_one_file: bool
    is_conversion: bool = False
    """If the checkpoint becomes a step of a run, that run's retention leaves it alone."""

    def location_of(self, step: int | None) -> Location:
        return self.location

    def admit(self, step: int | None) -> Admission:
        if self.is_taken() and not self.overwrite:
            raise ConflictError(f"{self.location} already exists. {to_replace_it()}")
        return Admission()

    def make_room(self, attempt: Attempt) -> None:
        pass

    def other_model_until(self, attempt: Attempt, manifest: Manifest) -> int:
        return -1

    def commit(
        self, attempt: Attempt, manifest: Manifest, existing: Manifest | None
    ) -> Callable[[], None]:
        previous = None
        with contextlib.suppress(NotFoundError, CorruptError):
            previous = read_manifest(self.location) if self.overwrite else None
        if names.step_of(self.location.name) is not None:
            # The step that this one replaces may be the only one that records the run's rules.
            rules = previous.rules if previous else NO_RULES
            rules = rules._replace(is_converted=self.is_conversion)
            manifest = dataclasses.replace(manifest, rules=rules)
            writer_claim.revoke(self.location.parent)
        strays = attempt.commit(manifest, previous, replace=self.overwrite)
        with contextlib.suppress(CheckpointError):
            delete_payload(self.location, abandoned(self.location, strays))
        return lambda: None

    def explain_failure(self) -> None:
        pass

    def is_taken(self) -> bool:
        """Whether a save would replace a checkpoint. It raises if none can be saved there."""
        location, entries = self.location, self.location.entries()
        if self.is_one_file and entries:
            raise ConflictError(f"{location} is a folder, so a file cannot be saved there.")
        if self.is_one_file:
            return location.size() is not None
        if location.size() is not None:
            raise ConflictError(f"{location} is a file, and a checkpoint of this name is a folder.")
        if any(names.step_of(entry.name) is not None for entry in entries):
            raise ConflictError(f"{location} is a run's folder. Save into a folder of its own.")
        return (location / names.MANIFEST).size() is not None
