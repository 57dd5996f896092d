"""Clears away what dead attempts left in a step's folder, where a live rival looks just the same.

The clearer writes a notice for each attempt, and only then decides that it is not committed. A
writer looks for that notice and for its files after its commit. So one of them sees the other.
"""

import contextlib

from jaxckpt.errors import CorruptError, NotFoundError, StorageError, UnsupportedError
from jaxckpt.format import names, pins, removal
from jaxckpt.format.manifest import loads
from jaxckpt.limits import MAX_MANIFEST_BYTES
from jaxckpt.storage import Entry, Location


def clear_dead_attempts(folder: Location, own_token: str) -> None:
    entries = folder.entries()
    if all(entry.name != names.MANIFEST for entry in entries) or may_hold_strays(entries):
        _clear(folder, {e for e in _strays(folder, entries) if own_token not in e.name})


def may_hold_strays(entries: list[Entry]) -> bool:
    """Whether the files are of more than one attempt. That takes no read of the manifest."""
    return len({names.token_in(e.name) for e in entries if names.is_payload(e.name)}) != 1


def _clear(folder: Location, strays: set[Entry]) -> None:
    if not strays:
        return
    notices = {names.clearing_notice(names.token_in(entry.name)) for entry in strays}
    for name in notices:
        with contextlib.suppress(StorageError):  # On a full disk, the room matters more.
            (folder / name).write([], 0)
    dead = strays.intersection(_strays(folder, folder.entries()))
    removal.delete_payload(folder, [entry for entry in dead if entry.name not in notices])
    for name in notices:
        (folder / name).delete()


def _strays(folder: Location, entries: list[Entry]) -> list[Entry]:
    """The files of attempts that no manifest names. Where that is in doubt, there are none."""
    present, needed = {entry.name for entry in entries}, set[str]()
    if pins.has_pin(entries):
        return []
    for name in present:
        if name == names.MANIFEST or names.SET_ASIDE.fullmatch(name):
            try:
                needed |= loads((folder / name).read_bytes(MAX_MANIFEST_BYTES), name).payload
            except (NotFoundError, CorruptError, UnsupportedError):
                return []
    if not needed <= present:  # The manifest may be the stray, and the other files the step.
        return []
    return [each for each in entries if names.is_payload(each.name) and each.name not in needed]
