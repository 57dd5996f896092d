"""Brings files that have not changed into a new step, by a hard link or the service's own copy."""

import collections
import contextlib
import logging
from collections.abc import Sequence

from jaxckpt.arrays.streaming import Progress
from jaxckpt.errors import CheckpointError, CorruptError, UnsupportedError
from jaxckpt.format import names
from jaxckpt.format.array_file import ArrayFile, FilledFile, check_file
from jaxckpt.format.checksums import LARGEST_BLOCK
from jaxckpt.format.index import WrittenFile
from jaxckpt.saving.agreeing import Agreement
from jaxckpt.saving.history import Outcome, PastFile, PastStep, Prospect, Trust
from jaxckpt.storage import Location

logger = logging.getLogger("jaxckpt")

_REUSES_BETWEEN_CHECKS = 8
"""A copy serves every other save, so it is checked once in 18."""


class Reuse:
    """One save's, on one host. Several threads may call `try_once`, each for another file."""

    def __init__(self, agreement: Agreement, host: int, prospect: Prospect) -> None:
        self._folder, self._token = agreement.attempt.folder, agreement.attempt.token
        self._host = host
        self._follows = agreement.follows
        self._is_overwrite = bool(agreement.repeats)
        self._offers = _by_header(prospect.source)
        self._twins = _by_header(prospect.before)
        self._taken: dict[int, Trust] = {}
        """By the file's number."""
        self._was_refused = False
        self.memory_for_a_file = self._folder.read_ahead + 4 * LARGEST_BLOCK

    def linkable_in_place(self, files: Sequence[FilledFile]) -> list[FilledFile]:
        """Steady files that can be hashed where they lie, and whose link is made in an instant."""
        is_mounted = self._folder.local_path is not None
        return [file for file in files if is_mounted and file.layout.is_steady and file.is_at_hand]

    def is_offered(self, layout: ArrayFile) -> bool:
        return layout.is_steady and layout.header_checksum in self._offers

    def needs_no_check(self, layout: ArrayFile) -> bool:
        offer = self._offers.get(layout.header_checksum)
        return offer is not None and self._trust_in(*offer) is not None

    def try_once(self, file: FilledFile, progress: Progress, batch_size: int) -> WrittenFile | None:
        """For a file that `is_offered`, which it then no longer is. None if it must be written."""
        layout, found = file.layout, list[list[str]]()
        source, past = self._offers.pop(layout.header_checksum)
        # Bytes that this job has scanned before need only be hashed, which is much faster.
        scan = layout.new_scan() if past.nonfinite is None else None
        collections.deque(file.checked_data(found, scan, progress, batch_size), 0)
        nonfinite = scan.finish() if scan else past.nonfinite
        assert nonfinite is not None
        written = WrittenFile.of(layout, found, nonfinite)
        if (
            found != list(past.checksums)
            or written.size > source.largest_copy
            or self._is_in_the_newest_step(source, written.checksum)
        ):
            return None
        target = self._place_of(layout)
        try:
            target.copy_from(source, written.size)
            version = target.version()  # First, so that no edit from here on goes unseen.
            if (trust := self._trust_in(source, past)) is None:
                check_file(target, layout, found, progress)
        except CheckpointError as error:
            target.delete()  # Else writing under this name would go through to the source.
            self._note_failure(source, past, error)
            return None
        self._taken[layout.number] = Trust(version, trust.reuses + 1 if trust else 0)
        return written._replace(is_reused=True)

    def finish(self, files: Sequence[WrittenFile]) -> Outcome:
        """Makes the links durable. `files` are all of this host's."""
        if self._taken:
            self._folder.sync_folder()
        past = [PastFile.of(self._place_of(f.layout).name, f, self._trust_for(f)) for f in files]
        was_fruitless = not self._taken and any(file.layout.is_steady for file in files)
        return Outcome(
            PastStep(self._folder, self._follows, past), was_fruitless, self._was_refused
        )

    def _place_of(self, layout: ArrayFile) -> Location:
        return self._folder / names.arrays_file(self._token, self._host, layout.number)

    def _trust_for(self, file: WrittenFile) -> Trust | None:
        if file.is_reused:
            return self._taken[file.layout.number]
        with contextlib.suppress(CheckpointError):
            return (
                Trust(self._place_of(file.layout).version(), 0) if file.layout.is_steady else None
            )
        return None

    def _trust_in(self, source: Location, past: PastFile) -> Trust | None:
        """None if it is due for a check. Damage can be the very reason for an overwrite."""
        trust = past.trust
        if (
            trust
            and trust.version
            and trust.reuses < _REUSES_BETWEEN_CHECKS
            and not self._is_overwrite
        ):
            with contextlib.suppress(CheckpointError):
                return trust if source.version() == trust.version else None
        return None

    def _is_in_the_newest_step(self, source: Location, header: str) -> bool:
        """A tool that saves room may have joined the two copies."""
        twin, inode = self._twins.get(header), source.inode()
        return twin is not None and inode is not None and twin[0].inode() == inode

    def _note_failure(self, source: Location, past: PastFile, error: CheckpointError) -> None:
        if isinstance(error, CorruptError):
            logger.warning(
                "%s is damaged, so it is written afresh. `jaxckpt verify` names the older steps "
                "that share it.",
                source,
            )
            return
        logger.info("%s cannot be reused, so it is written afresh. %s", source, error)
        # Another user's file may be refused where our own is not.
        if isinstance(error, UnsupportedError) and past.trust:
            self._was_refused = True


def _by_header(step: PastStep | None) -> dict[str, tuple[Location, PastFile]]:
    return {f.record.checksum: (step.folder / f.record.name, f) for f in step.files} if step else {}
