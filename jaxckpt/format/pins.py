"""A pin is an empty file in a step's folder, which keeps retention and `prune` away from it.

Pinning writes the file and then looks for the manifest. Deleting removes the manifest and then
looks for the file. So when they meet, one of them sees the other.
"""

from collections.abc import Iterable

from jaxckpt.errors import NotFoundError, StorageError
from jaxckpt.format import names
from jaxckpt.storage import Entry, Location


def pin(folder: Location) -> None:
    def is_finished() -> bool:
        return (folder / names.MANIFEST).size() is not None

    if is_finished():
        try:
            (folder / names.PIN).publish_bytes(b"", replace=True)
        except StorageError:
            if is_finished():
                raise
        if is_finished():
            return
        (folder / names.PIN).delete()
        folder.remove_folder()
    raise NotFoundError(f"There is no finished step in {folder}, so nothing was pinned.")


def unpin(folder: Location) -> bool:
    """Says whether there was a pin."""
    found = [entry for entry in folder.entries() if entry.name in names.PINS]
    for entry in found:
        (folder / entry.name).delete()
    if found:
        folder.sync_folder()
    return bool(found)


def is_pinned(folder: Location) -> bool:
    return (folder / names.PIN).size() is not None


def has_pin(entries: Iterable[Entry]) -> bool:
    """Of the step, or of one that was set aside in its folder."""
    return any(entry.name in names.PINS for entry in entries)
