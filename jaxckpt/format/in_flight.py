"""The mark that tells a crash's leftovers from weights whose manifest has been lost.

Both are files that no manifest names. So the empty file `in-flight-<token>` lies beside a save's
files for as long as they are being written or deleted: it is made before the first of them, and
deleted after the commit or after the last of them. Files without a mark are never cleared away.
"""

from collections.abc import Iterable, Sequence

from jaxckpt.format import names
from jaxckpt.storage import Entry, Location, NewFile


def mark(folder: Location, tokens: Iterable[str]) -> None:
    """Marks the files of these saves, durably."""
    folder.write_files([NewFile(names.in_flight_mark(token), 0, []) for token in tokens])


def unmark(folder: Location, tokens: Iterable[str]) -> None:
    for token in tokens:
        (folder / names.in_flight_mark(token)).delete()


def marked(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the files of the saves that are marked, the marks, and all scratch files."""
    without_a_mark = set(unmarked(entries))
    return [each for each in entries if names.is_payload(each.name) and each not in without_a_mark]


def unmarked(entries: Sequence[Entry]) -> list[Entry]:
    """Returns the files that hold a part of a checkpoint, and are not being written or deleted."""
    present = {entry.name for entry in entries}
    contents = (entry for entry in entries if names.is_content(entry.name))
    return [e for e in contents if names.in_flight_mark(names.token_in(e.name)) not in present]
