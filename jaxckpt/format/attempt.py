"""Commits or replaces one checkpoint's folder, in an order that survives a crash at any point."""

import contextlib
import time
from collections.abc import Callable

from jaxckpt.errors import CheckpointError, ConflictError, NotFoundError, StorageError
from jaxckpt.format import in_flight, names
from jaxckpt.format.manifest import Manifest, has_token, read_manifest, write_manifest
from jaxckpt.format.removal import delete_payload, files_of, has_set_aside, unfinish
from jaxckpt.storage import Entry, Location
from jaxckpt.storage.permissions import pass_on_permissions

LAG_SECS = 10.0
"""How long a network file system may take to show another host's file."""


class Attempt:
    """One try at saving into a folder. Its token keeps its files apart from any other's."""

    def __init__(
        self, folder: Location, token: str, make_room: Callable[["Attempt"], None]
    ) -> None:
        self.folder = folder
        self._make_room = make_room
        self.token = token
        self._earlier: list[Entry] | None = None
        self._replaced_tokens: set[str] = set()

    def begin(self) -> None:
        """Before host 0 first writes. It may be called again."""
        if self._earlier is None:
            self._make_room(self)
            self.folder.make_folder()
            in_flight.mark(self.folder, [self.token])
            self._earlier = [each for each in self.folder.entries() if self.token not in each.name]

    def commit(
        self, manifest: Manifest, previous: Manifest | None, *, replace: bool
    ) -> list[Entry]:
        """`previous` is the manifest to replace, if it is sound.

        Returns the files of other attempts that it leaves, as a racing overwrite may commit them.
        """
        present = self._entries_with(manifest, replace)
        if previous:
            pass_on_permissions(self.folder, previous.payload, manifest.payload)
            self._replaced_tokens = names.tokens_in(previous.payload)
            in_flight.mark(self.folder, self._replaced_tokens)
        write_manifest(self.folder, manifest, replace=replace)
        self._withdraw_if_cleared(manifest, previous)
        replaced = set(files_of(previous, present) if previous else ())
        # Beside a manifest that was set aside, the others are kept for `prune`.
        earlier = [] if has_set_aside(present) else self._earlier or []
        earlier = [each for each in earlier if each not in replaced]
        with contextlib.suppress(CheckpointError):  # The step is saved, whatever happens here.
            in_flight.unmark(self.folder, [self.token])
            if previous:
                delete_payload(self.folder, files_of(previous, self.folder.entries()))
            if not replace:
                delete_payload(self.folder, in_flight.marked(earlier))
        return earlier if replace else []

    def undo(self, *, others_may_write: bool = False) -> None:
        """Removes what any host wrote, unless it turns out to have been committed.

        If other hosts may still be writing, the mark stays, so that their files go later.
        """
        with contextlib.suppress(CheckpointError):
            with contextlib.suppress(NotFoundError):
                if read_manifest(self.folder).token == self.token:
                    in_flight.unmark(self.folder, [self.token])
                    return
            written = [each for each in self.folder.entries() if self.token in each.name]
            if others_may_write:
                written = [each for each in written if not names.IN_FLIGHT.fullmatch(each.name)]
            delete_payload(self.folder, written)
            in_flight.unmark(self.folder, self._replaced_tokens)
            self.folder.remove_folder()

    def _withdraw_if_cleared(self, manifest: Manifest, previous: Manifest | None) -> None:
        """Another job's first save may have taken this attempt for a dead one."""
        present = {entry.name for entry in self.folder.entries()}
        if manifest.payload <= present and names.clearing_notice(self.token) not in present:
            return
        with contextlib.suppress(NotFoundError):  # Else it has been replaced or pruned since.
            if has_token(self.folder, self.token):
                # The other job may have taken the mark too, and `undo` may never be reached.
                with contextlib.suppress(StorageError):
                    in_flight.mark(self.folder, [self.token])
                if previous:
                    write_manifest(self.folder, previous, replace=True)
                else:
                    unfinish(self.folder)
                raise ConflictError(
                    f"The files in {self.folder} were cleared away during the save, as another job "
                    "does when it starts. Two jobs must not write to one folder."
                )

    def _entries_with(self, manifest: Manifest, replace: bool) -> list[Entry]:
        """A manifest without its files would count as a step, and push a sound one out."""
        others_wrote = any(writer["bytes"] for writer in manifest.contents["writers"][1:])
        deadline = time.monotonic() + LAG_SECS * others_wrote
        while True:
            present = self.folder.entries()
            if not (lost := manifest.payload - {entry.name for entry in present}):
                return present
            if not replace and Entry(names.MANIFEST, False) in present:
                raise self.folder.taken()  # The writer that won has cleared our files away.
            if time.monotonic() >= deadline:
                raise StorageError(
                    f"{self.folder / min(lost)} was deleted during the save. Has another job "
                    "started in this run's folder?"
                )
            time.sleep(0.1)
