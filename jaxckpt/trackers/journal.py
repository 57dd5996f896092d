"""A growing file of records on any storage, which can be cut back to a step.

A cut erases nothing: what it takes out of the file is first stored in a new file beside it.
"""

import atexit
import contextlib
import io
import itertools
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxckpt.errors import CheckpointError, StorageError
from jaxckpt.storage import Location

UPLOAD_EVERY_SECS = 30.0
# A bucket has no append, so each upload repeats the whole part. Parts keep that cost bounded.
PART_BYTES = 8 << 20

_logger = logging.getLogger("jaxckpt")
_unwritten: "set[Journal]" = set()


class Layout(NamedTuple):
    """How one kind of file is named and framed."""

    part_name: Callable[[int], str]
    #: The name of the file that keeps what the n-th cut removed. No reader may take it for a part.
    cut_name: Callable[[int], str]
    #: The whole records in a file's content, without one that a crash has cut short.
    split: Callable[[bytes], Iterable[bytes]]
    #: If given, each part begins with it, and each start or cut begins a new part.
    header: Callable[[], bytes] | None = None
    #: With a header: the lowest number that a new part may have, given the names in the folder.
    lowest_new_part: Callable[[list[str]], int] = lambda names: 0


def find_parts(folder: Location, layout: Layout) -> dict[int, Location]:
    """The parts that exist, by their numbers, in order."""
    names = {entry.name for entry in folder.entries() if not entry.is_folder}
    numbers = {0} | {int(digits) for name in names for digits in re.findall("[0-9]+", name)}
    return {
        n: folder / layout.part_name(n) for n in sorted(numbers) if layout.part_name(n) in names
    }


class Journal:
    """A local file gets each record at once. Other storage gets them now and then, and at `flush`.

    A local file is closed as seldom as others are uploaded: a mounted bucket uploads at each close.
    What a failed call could not do, the next one tries again, so an outage loses nothing.
    """

    def __init__(self, folder: Location, layout: Layout) -> None:
        self._folder = folder
        self._layout = layout
        self._waiting: list[bytes] = []
        self._cut_unwritten: list[bytes] = []
        """Records that a cut removed before they had reached the storage."""
        self._filters: list[Callable[[bytes], bool]] = []
        self._part: int | None = None
        self._uploaded = b""
        self._upload_due = 0.0
        self._synced = True
        self._file: io.FileIO | None = None

    def append(self, record: bytes) -> None:
        self._waiting.append(record)
        _unwritten.add(self)
        if self._folder.local_path or time.monotonic() >= self._upload_due:
            self._write()

    def cut(self, keep: Callable[[bytes], bool], then: Iterable[bytes] = ()) -> None:
        """Moves the records that `keep` does not want to another file, and adds those of `then`."""
        kept, removed = _partition(self._waiting, [keep])
        self._waiting = [*kept, *then]
        self._cut_unwritten += removed
        self._filters.append(keep)
        self._close_file()
        self._part = None
        self._open()
        self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._write()
        if not self._synced:
            self._append_locally(self._open(), sync=True)
            self._folder.sync_folder()
            self._synced = True
        _unwritten.discard(self)

    def _place(self, part: int) -> Location:
        return self._folder / self._layout.part_name(part)

    def _open(self) -> int:
        """Makes the cuts that are due, and returns the number of the part to add to."""
        if self._part is None:
            self._folder.make_folder()
            parts = find_parts(self._folder, self._layout)
            last, content = max(parts, default=0), b""
            for number in parts if self._filters else list(parts)[-1:]:
                content = self._trim(parts[number])
            self._filters.clear()
            if self._cut_unwritten:
                self._set_aside(b"".join(self._cut_unwritten), self._place(last))
                self._cut_unwritten.clear()
            if self._layout.header:
                lowest = self._layout.lowest_new_part([e.name for e in self._folder.entries()])
                last, content = max(last + 1 if parts else 0, lowest), self._layout.header()
                self._place(last).publish_bytes(content, replace=True)
            self._part, self._uploaded = last, b"" if self._folder.local_path else content
        return self._part

    def _trim(self, part: Location) -> bytes:
        """Leaves in `part` the whole records that the filters want, and returns them."""
        content = part.read_bytes()
        records = list(self._layout.split(content))
        kept, removed = _partition(records, self._filters)
        readable = b"".join(records)
        if content.startswith(readable):
            # What follows the last whole record was torn by a crash, or lies behind damage.
            removed.append(content[len(readable) :])
        elif not readable.startswith(content):
            # The file has another encoding than the one that it is about to get.
            removed = [content]
        if any(removed):
            self._set_aside(b"".join(removed), part)
        trimmed = b"".join(kept)
        if trimmed != content:
            part.publish_bytes(trimmed, replace=True)
        return trimmed

    def _set_aside(self, removed: bytes, part: Location) -> None:
        """Stores what was removed from `part` in a new file, with the same permissions."""
        taken = {entry.name for entry in self._folder.entries()}
        names = map(self._layout.cut_name, itertools.count(1))
        file = self._folder / next(name for name in names if name not in taken)
        file.publish_bytes(removed, replace=False)
        if part.local_path and file.local_path:
            with contextlib.suppress(OSError):  # Mounted buckets have no permissions to set.
                shutil.copymode(part.local_path, file.local_path)

    def _write(self) -> None:
        if self._folder.local_path:
            self._synced = False
            self._append_locally(self._open(), sync=False)
            return
        try:
            self._upload(self._open())
        finally:
            # Counted from the end, or storage that takes long to fail would hold up every step.
            self._upload_due = time.monotonic() + UPLOAD_EVERY_SECS

    def _append_locally(self, part: int, *, sync: bool) -> None:
        path = self._place(part).local_path
        assert path is not None
        try:
            file = self._file = self._file or io.FileIO(path, "ab")
            while self._waiting:
                written = file.write(self._waiting[0])
                if written < len(self._waiting[0]):  # The disk is full.
                    file.truncate(file.tell() - written)
                    raise OSError("only a part of a record was written")
                del self._waiting[0]
            if sync:
                os.fsync(file.fileno())
        except OSError as error:
            self._close_file()
            raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error
        if sync or time.monotonic() >= self._upload_due:
            self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):  # The sync of a flush reports what failed.
                file.close()
            self._upload_due = time.monotonic() + UPLOAD_EVERY_SECS

    def _upload(self, part: int) -> None:
        if len(self._uploaded) >= PART_BYTES:
            self._part = part = part + 1
            self._uploaded = self._layout.header() if self._layout.header else b""
        content = b"".join([self._uploaded, *self._waiting])
        self._place(part).publish_bytes(content, replace=True)
        self._uploaded = content
        self._waiting.clear()


def _partition(
    records: Iterable[bytes], filters: list[Callable[[bytes], bool]]
) -> tuple[list[bytes], list[bytes]]:
    """Splits the records into those that all filters want, and the others."""
    kept, removed = [], []
    for record in records:
        if all(keep(record) for keep in filters):
            kept.append(record)
        else:
            removed.append(record)
    return kept, removed


@atexit.register
def _write_what_is_left() -> None:
    """Programs written for trackers that have no `close` end without one."""
    for journal in list(_unwritten):
        try:
            journal.flush()
        except CheckpointError as error:
            _logger.warning("The last logged values are lost: %s", error)


# Or a forked child would write the parent's records again as it ends.
os.register_at_fork(after_in_child=_unwritten.clear)
