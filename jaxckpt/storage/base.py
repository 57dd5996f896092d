"""The interface that every kind of storage implements.

A missing file is a `NotFoundError`, a file that ends too soon a `CorruptError`, and a name that is
taken a `ConflictError`. Every other failure is a `StorageError`, and never looks like absence.
"""

import io
import math
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias, cast

import numpy as np

from jaxckpt.buffers import Bytes
from jaxckpt.errors import (
    CheckpointError,
    ConflictError,
    CorruptError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from jaxckpt.threads import IO_THREADS, run_all

Chunks: TypeAlias = Iterable[bytes | Bytes]
"""A file's content, in order. A chunk is valid until the next is taken.

Unless it is an iterator, a storage may start it again after a failure.

Taking a chunk must not read from a bucket: obstore cannot be called from inside its own upload.
"""

TEMPORARY_NAME = re.compile(r"\.jaxckpt-[0-9a-f]{16}(?:\.claim-[0-9a-f]{8}-[0-9]+)?\.tmp")
"""What a crash inside `Location.publish` can leave behind: a temporary file, or a claim."""


def temporary_name() -> str:
    return f".jaxckpt-{secrets.token_hex(8)}.tmp"


class Entry(NamedTuple):
    """One name in a folder. `is_folder` follows a symbolic link."""

    name: str
    is_folder: bool
    is_link: bool = False


class Inode(NamedTuple):
    device: int
    number: int
    links: int


class NewFile(NamedTuple):
    name: str
    size: int
    chunks: Chunks


class Source(ABC):
    """An open file. Several threads may read it at once."""

    wants_alignment = False
    """Reads are faster into memory that lies in its page as the bytes do in the file."""

    def __init__(self, location: "Location", size: int) -> None:
        self.location = location
        self.size = size

    @abstractmethod
    def read_into(self, offset: int, buffer: Bytes) -> None:
        """Fills all of `buffer`, which may be empty, with the bytes from `offset` on."""

    @abstractmethod
    def close(self) -> None: ...

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.cut_short()
        buffer = np.empty(size, np.uint8)
        self.read_into(offset, buffer)
        return buffer.tobytes()

    def stream(self) -> BinaryIO:
        """A seekable file object, for libraries that want one. It leaves the source open."""
        return cast(BinaryIO, io.BufferedReader(_Stream(self), 1 << 18))

    def cut_short(self) -> CorruptError:
        return CorruptError(f"{self.location} is cut short.")

    def ended_early(self) -> CheckpointError:
        """Why a service gave less than the file held when it was opened."""
        if (size := self.location.size()) is None:
            return self.location.gone()
        if size < self.size:
            return self.cut_short()
        return StorageError(f"Cannot read {self.location}: the service sent less than it holds.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Location(ABC):
    """The place of a file or folder, which need not exist. `str` gives a path for `locate`."""

    requests_at_once = IO_THREADS
    """For small requests, such as looks and deletions."""
    reads_at_once = IO_THREADS
    read_ahead = 0
    """How much the back end fetches with any read that it has not buffered."""
    largest_copy = math.inf
    """For `copy_from`."""

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Location":
        """The place of a name or a relative path, taken literally, in this folder."""

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @property
    def name(self) -> str:
        return str(self).rstrip("/").rpartition("/")[2]

    @property
    def local_path(self) -> str | None:
        """The path for `os` functions, if this is on a mounted file system."""
        return None

    def is_link(self) -> bool:
        return self.local_path is not None and os.path.islink(self.local_path)

    def inode(self) -> Inode | None:
        """The same for all hard links to one file; None where there are none, or no file."""
        try:
            status = os.lstat(self.local_path or "")
        except OSError:
            return None
        return Inode(status.st_dev, status.st_ino, status.st_nlink) if status.st_ino else None

    def written_at(self) -> float | None:
        """Seconds since the epoch, by the storage's clock; None if the file is not there."""
        try:
            return None if self.local_path is None else os.lstat(self.local_path).st_mtime
        except OSError:
            return None

    def version(self) -> Hashable:
        """Changes when the file is written or replaced; None if it is not there."""
        size = self.size()
        return None if size is None else (size, self.written_at())

    @abstractmethod
    def entries(self) -> list[Entry]:
        """What this folder holds, in any order; nothing if it is not there or is a file."""

    @abstractmethod
    def size(self) -> int | None:
        """The size of this file; None if it is not there or is a folder."""

    @abstractmethod
    def open(self) -> Source: ...

    @abstractmethod
    def make_folder(self) -> None:
        """Makes this folder and its parents, durably, if they are not there."""

    @abstractmethod
    def write(self, chunks: Chunks, size: int) -> None:
        """Writes a file under a name that no one else uses. A crash may leave a part of it."""

    @abstractmethod
    def publish(self, chunks: Chunks, size: int, *, replace: bool) -> None:
        """Makes the whole file appear in one step, durably. Its folder must exist.

        With `replace`, the file keeps the mode of the one that was there. Without it, a name that
        is taken is a `ConflictError`, and of several writers at once at most one returns.
        """

    def copy_from(self, source: "Location", size: int) -> None:
        """Gives a file of this storage a second name, without sending its bytes.

        It is durable once its folder is synced. A storage that cannot do this, or may not, raises
        an `UnsupportedError`. After any error, the name must be deleted before it is written.
        """
        raise UnsupportedError(f"The storage of {self} cannot copy a file by itself.")

    @abstractmethod
    def delete(self) -> None:
        """Deletes this file, or this link and not its target, if it is there."""

    @abstractmethod
    def remove_folder(self) -> None:
        """Removes this folder if it is there and empty."""

    def sync_folder(self) -> None:  # noqa: B027
        """Makes the names that were added to or deleted from this folder durable."""

    def write_files(self, files: Sequence[NewFile], memory: int | None = None) -> None:
        """Writes files into this folder, in parallel. They are durable when it returns.

        `memory` is about as much as the back end may hold of them at a time.
        """
        run_all(lambda file: (self / file.name).write(file.chunks, file.size), files)
        self.sync_folder()

    def walk(self, entries: Iterable[Entry]) -> tuple[list["Location"], list[list["Location"]]]:
        """The files and links among and below these entries, and the folders, level by level."""
        files, folders, level = [], [], [(self, entry) for entry in entries]
        while level:
            files += [at / each.name for at, each in level if each.is_link or not each.is_folder]
            folders.append([at / e.name for at, e in level if e.is_folder and not e.is_link])
            listings = run_all(lambda each: each.entries(), folders[-1], self.requests_at_once)
            level = [
                (at, e) for at, found in zip(folders[-1], listings, strict=True) for e in found
            ]
        return files, folders

    def files_below(self) -> list["Location"]:
        """In this folder and those inside it, without the symbolic links."""
        return [file for file in self.walk(self.entries())[0] if not file.is_link()]

    def writes_directly(self) -> bool:
        """Whether the next files in this folder are likely to bypass the page cache."""
        return False

    def stored_size(self) -> int:
        """Of this file, or of all the files below this folder."""
        if (size := self.size()) is not None:
            return size
        files = self.files_below()
        return sum(run_all(lambda file: file.size() or 0, files, self.requests_at_once))

    def read_bytes(self, limit: int | None = None) -> bytes:
        """One whole version of the file, even if it is being replaced. At most `limit` bytes."""
        with self.open() as source:
            self._check_size(source.size, limit)
            return source.read(0, source.size)

    def read_start(self, size: int) -> bytes:
        """The first `size` bytes of one version of the file, or all of a shorter one."""
        with self.open() as source:
            return source.read(0, min(size, source.size))

    def publish_bytes(self, data: bytes, *, replace: bool) -> None:
        self.publish([data], len(data), replace=replace)

    def missing(self) -> NotFoundError:
        return NotFoundError(f"There is no file {self}.")

    def taken(self) -> ConflictError:
        return ConflictError(f"{self} already exists.")

    def gone(self) -> CheckpointError:
        """A service's "not found" would make a step look damaged, so a listing must agree."""
        if Entry(self.name, False) in self.parent.entries():
            return StorageError(f"Cannot read {self}: the service lists it, but does not find it.")
        return self.missing()

    def _check_size(self, size: int, limit: int | None) -> None:
        if limit is not None and size > limit:
            raise UnsupportedError(f"{self} is larger than the limit of {limit:,} bytes.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class _Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._source.size - self._position))
        self._source.read_into(self._position, np.frombuffer(buffer, np.uint8, count))
        self._position += count
        return count
