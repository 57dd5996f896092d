"""Deletes a checkpoint or sets it aside, and touches no file that is not ours."""

import contextlib
import logging
import time
from collections.abc import Iterable

from jaxckpt.errors import NotFoundError, StorageError
from jaxckpt.format import in_flight, names, pins
from jaxckpt.format.manifest import Manifest, write_manifest
from jaxckpt.storage import Entry, Location
from jaxckpt.storage.permissions import give_permissions, permissions_of
from jaxckpt.threads import run_all

logger = logging.getLogger("jaxckpt")

ABANDONED_AFTER_SECS = 3600
"""Where a rival may still be writing, its files are a crash's leftovers once they are this old."""


def unfinish(folder: Location) -> None:
    """Before any other file goes: a crash then leaves an unfinished step, not a damaged one."""
    (folder / names.MANIFEST).delete()
    sync_unless_gone(folder)


def delete_unless_pinned(folder: Location, manifest: Manifest) -> bool:
    """Returns False if the step stays. See `pins` for the order.

    `manifest` must have its contents, as a pin that comes at the last moment has it put back.
    """
    if pins.is_pinned(folder):
        return False
    permissions = permissions_of(folder / names.MANIFEST)
    entries = _begin_deletion(folder, manifest)
    if any(entry.name == names.PIN for entry in entries):
        write_manifest(folder, manifest, replace=True)
        give_permissions(folder / names.MANIFEST, permissions)
        in_flight.unmark(folder, names.tokens_in(manifest.payload))
        return False
    _finish_deletion(folder, manifest, entries)
    return True


def delete(folder: Location, manifest: Manifest) -> None:
    _finish_deletion(folder, manifest, _begin_deletion(folder, manifest))


def files_of(manifest: Manifest, entries: Iterable[Entry]) -> list[Entry]:
    """Returns those of the entries that the manifest names, and their marks."""
    marks = {names.in_flight_mark(token) for token in names.tokens_in(manifest.payload)}
    return [entry for entry in entries if entry.name in manifest.payload or entry.name in marks]


def _begin_deletion(folder: Location, manifest: Manifest) -> list[Entry]:
    """Returns what is left in the folder once the manifest is gone."""
    with contextlib.suppress(StorageError):  # On a full disk, the space matters more.
        in_flight.mark(folder, names.tokens_in(manifest.payload))
    unfinish(folder)
    return folder.entries()


def _finish_deletion(folder: Location, manifest: Manifest, entries: list[Entry]) -> None:
    doomed = set(files_of(manifest, entries))
    if not has_set_aside(entries):
        doomed.update(in_flight.marked(entries))
    delete_payload(folder, sorted(doomed))
    folder.remove_folder()


def sync_unless_gone(folder: Location) -> None:
    """Makes the deletions so far durable, before any later one."""
    try:
        folder.sync_folder()
    except StorageError:
        if folder.entries():  # Else another process has deleted the step meanwhile.
            raise


def set_aside(folder: Location, reason: str) -> None:
    """Makes the step unfinished, and keeps all that is needed to bring it back by hand."""
    if folder.is_link():
        logger.warning("Removing the link %s. The step that it leads to stays as it is.", folder)
        folder.delete()
        folder.parent.sync_folder()
        return
    with contextlib.suppress(NotFoundError):
        manifest, copy = folder / names.MANIFEST, folder / names.set_aside_manifest(reason)
        copy.publish_bytes(manifest.read_bytes(), replace=False)
        give_permissions(copy, permissions_of(manifest))
    unfinish(folder)
    if pins.is_pinned(folder):  # The pin stays with these files, not with the number.
        (folder / names.PIN_OF_SET_ASIDE).publish_bytes(b"", replace=True)
        (folder / names.PIN).delete()


def has_set_aside(entries: Iterable[Entry]) -> bool:
    return any(names.SET_ASIDE.fullmatch(entry.name) for entry in entries)


def delete_payload(folder: Location, entries: Iterable[Entry]) -> None:
    """Deletes those of the entries whose names are ours, and the marks among them last."""
    ours = [
        entry
        for entry in entries
        if names.is_payload(entry.name)
        and (not entry.is_folder or names.SHARDED.fullmatch(entry.name))
    ]
    marks = [entry for entry in ours if names.IN_FLIGHT.fullmatch(entry.name)]
    files, folders = folder.walk(entry for entry in ours if entry not in marks)
    run_all(lambda each: each.delete(), files, folder.requests_at_once)
    for level in reversed(folders):
        run_all(lambda each: each.remove_folder(), level, folder.requests_at_once)
    if marks:
        sync_unless_gone(folder)  # Or a power cut could bring files back without their mark.
    for entry in marks:
        (folder / entry.name).delete()


def abandoned(folder: Location, entries: Iterable[Entry]) -> list[Entry]:
    """Not for a run's steps: a file that is reused keeps its old time."""
    cutoff = time.time() - ABANDONED_AFTER_SECS
    ours = [entry for entry in entries if names.is_payload(entry.name)]
    times = run_all(lambda each: (folder / each.name).written_at(), ours, folder.requests_at_once)
    return [entry for entry, at in zip(ours, times, strict=True) if (at or cutoff) < cutoff]
