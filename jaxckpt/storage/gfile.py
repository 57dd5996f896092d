"""Files through `tf.io.gfile`: `gs://`, `file://` and any other scheme that TensorFlow knows."""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Hashable, Iterator
from typing import Any, Self

import numpy as np

from jaxckpt.buffers import MIB, Bytes
from jaxckpt.errors import StorageError, UnsupportedError
from jaxckpt.redaction import redact_text
from jaxckpt.storage.base import Chunks, Entry, Location, Source, temporary_name
from jaxckpt.storage.buckets import BucketLocation, locate_in_bucket
from jaxckpt.storage.claims import rename_if_absent
from jaxckpt.storage.local import LocalLocation, sync_descriptor
from jaxckpt.threads import IO_THREADS

# gfile copies through `bytes` and writes with the GIL held: small pieces stay in the processor's
# cache and let the training loop run.
_PIECE = MIB // 2
_MOST_BUFFERS = 8


def locate_with_gfile(scheme: str, rest: str) -> "GfileLocation":
    known = _tensorflow().io.gfile.get_registered_schemes()
    if scheme not in known:
        listed = ", ".join(f"{each}://" for each in sorted(known) if each)
        raise UnsupportedError(
            f"Cannot open {scheme}://{rest}: this TensorFlow knows only {listed}, "
            "and obstore only s3://, gs:// and az://."
        )
    prefix = f"{scheme}://" if scheme else ""
    if scheme == "gs":
        return GcsLocation(prefix + rest)
    if scheme not in ("", "file"):
        return GfileLocation(prefix + rest)
    # TensorFlow drops "link/.." as text, where the system follows the link first.
    return MountedGfileLocation(prefix + (os.path.realpath(rest) if "/.." in rest else rest))


@functools.cache
def _tensorflow() -> Any:
    try:
        import tensorflow as tf
    except ImportError as error:
        raise UnsupportedError(
            f"This path needs TensorFlow, which the extra jaxckpt[gfile] installs. ({error})"
        ) from error
    for kind in ("GPU", "TPU"):
        # It refuses once the program has started TensorFlow's devices itself.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], kind)
    return tf


@contextlib.contextmanager
def _attempt(action: str, place: Location) -> Iterator[Any]:
    tf = _tensorflow()
    try:
        yield tf.io.gfile
    except (tf.errors.OpError, UnicodeError) as error:
        reason = " ".join(str(getattr(error, "message", error)).split())
        # Not chained: TensorFlow's own message can hold a proxy's password.
        raise StorageError(f"Cannot {action} {place}: {redact_text(reason)}") from None


def _if_absent() -> contextlib.suppress:
    return contextlib.suppress(_tensorflow().errors.NotFoundError)


class GfileLocation(Location):
    """A place that only gfile can reach."""

    # Each handle on GCS reads this far ahead, so several would fetch the same bytes.
    read_ahead = 64 * MIB
    reads_at_once = _MOST_BUFFERS
    requests_at_once = 64

    def __init__(self, path: str) -> None:
        self._path = path

    def __str__(self) -> str:
        return self._path

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self._path.removesuffix('/')}/{name}")

    @property
    def parent(self) -> Self:
        scheme, separator, rest = self._path.partition("://")
        if self._path.startswith("/"):
            return type(self)(os.path.dirname(self._path))
        return type(self)(scheme + separator + (os.path.dirname(rest) or rest))

    def entries(self) -> list[Entry]:
        # `listdir` reports every failure as "not found", so only `stat` may say that.
        for _ in range(2):
            if not self._is_folder():
                return []
            with _attempt("list", self) as gfile, _if_absent():
                return [self._entry(name) for name in gfile.listdir(self._path) if name.strip("/")]
        raise StorageError(f"Cannot list {self}, although it exists.")

    def size(self) -> int | None:
        status = self._status()
        return None if status is None or status.is_directory else int(status.length)

    def written_at(self) -> float | None:
        status = self._status()
        return None if status is None or not status.mtime_nsec else status.mtime_nsec / 1e9

    def open(self) -> Source:
        size = self.size()
        if size is None:
            raise self.missing()
        return _GfileSource(self, size)

    def read_bytes(self, limit: int | None = None) -> bytes:
        # To the end and not to the size, which TensorFlow remembers for 5 s.
        with self.open() as source:
            assert isinstance(source, _GfileSource)
            self._check_size(source.size, limit)
            pieces = []
            for piece in source.pieces():
                pieces.append(piece)
                self._check_size((len(pieces) - 1) * _PIECE + len(piece), limit)
        return b"".join(pieces)

    def read_start(self, size: int) -> bytes:
        with self.open() as source:
            assert isinstance(source, _GfileSource)
            return source.start(size)

    def make_folder(self) -> None:
        with _attempt("make the folder", self) as gfile:
            gfile.makedirs(self._path)

    def write(self, chunks: Chunks, size: int) -> None:
        with _attempt("write", self) as gfile, gfile.GFile(self._path, "wb") as file:
            file.write(b"")  # The first write is what creates the file.
            for chunk in chunks:
                for start in range(0, len(chunk), _PIECE):
                    file.write(bytes(memoryview(chunk[start : start + _PIECE])))  # type: ignore[arg-type]

    def publish(self, chunks: Chunks, size: int, *, replace: bool) -> None:
        # Not in place, even on GCS: the look for a rival must come after the slow part.
        temporary = self.parent / temporary_name()

        def rename() -> None:
            with _attempt("write", self) as gfile:
                gfile.rename(temporary._path, self._path, overwrite=True)

        try:
            temporary.write(chunks, size)
            if replace:
                rename()
            else:
                rename_if_absent(temporary, self, rename)
        except BaseException:
            with contextlib.suppress(StorageError):
                temporary.delete()
            raise
        self.parent.sync_folder()

    def delete(self) -> None:
        with _attempt("delete", self) as gfile, _if_absent():
            gfile.remove(self._path)

    def remove_folder(self) -> None:
        with contextlib.suppress(StorageError), _attempt("remove", self) as gfile:
            if self._is_folder() and not self.entries():
                gfile.rmtree(self._path)

    def _status(self) -> Any:
        """What `stat` says, or None if nothing is here."""
        with _attempt("look at", self) as gfile, _if_absent():
            return gfile.stat(self._path)
        return None

    def _is_folder(self) -> bool:
        status = self._status()
        return status is not None and bool(status.is_directory)

    def _entry(self, name: str) -> Entry:
        return Entry(name.rstrip("/"), name.endswith("/") or (self / name)._is_folder())


class GcsLocation(GfileLocation):
    """A place on `gs://`. It needs no rights on the bucket itself, which many jobs lack."""

    largest_copy = BucketLocation.largest_copy

    @property
    def _is_bucket(self) -> bool:
        return "/" not in self._path.removeprefix("gs://")

    def entries(self) -> list[Entry]:
        if not self._is_bucket:
            return super().entries()
        with _attempt("list", self) as gfile:
            with _if_absent():
                return [self._entry(name) for name in gfile.listdir(self._path) if name.strip("/")]
            # `listdir` looks at the bucket first. `glob` does not, but it lists every object.
            names, folders = (
                {path.split("/")[3] for path in gfile.glob(self._path + pattern)}
                for pattern in ("/*", "/*/*")
            )
        return [Entry(name, name in folders) for name in names | folders if name]

    def make_folder(self) -> None:
        # Not `makedirs`, which looks at the bucket. Here a folder needs no parents.
        if not self._is_bucket:
            with _attempt("make the folder", self) as gfile:
                gfile.mkdir(self._path)

    def write(self, chunks: Chunks, size: int) -> None:
        # A `GFile` cannot be given up: it uploads what it has, and after a failure tries again in
        # its destructor, for minutes, with the GIL held. `copy` does all that without the GIL.
        try:
            with tempfile.NamedTemporaryFile(prefix="jaxckpt-") as staged:
                for chunk in chunks:
                    staged.write(memoryview(chunk))  # type: ignore[arg-type]
                staged.flush()
                with _attempt("write", self) as gfile:
                    gfile.copy(staged.name, self._path, overwrite=True)
        except OSError as error:
            raise StorageError(
                f"Cannot write {self} by way of a temporary file: {error}"
            ) from error

    def copy_from(self, source: Location, size: int) -> None:
        # `gfile.copy` downloads and uploads. Only `rename` asks the service, and it deletes.
        try:
            theirs, ours = (
                locate_in_bucket("gs", str(each).removeprefix("gs://")) for each in (source, self)
            )
        except (StorageError, ValueError) as error:
            raise UnsupportedError(str(error)) from error
        ours.copy_from(theirs, size)
        if self.size() != size:  # The two clients have settings of their own.
            raise UnsupportedError(f"gfile does not see the copy that obstore made at {self}.")

    def remove_folder(self) -> None:
        with contextlib.suppress(StorageError), _attempt("remove", self) as gfile:
            if not self._is_bucket and not self.entries():
                gfile.remove(f"{self._path}/")  # Only the folder's marker, whatever came meanwhile.

    def _status(self) -> Any:
        if self._is_bucket:
            return None  # It is no file, and `entries` finds out whether it is there.
        with _attempt("look at", self) as gfile:
            try:
                return gfile.stat(self._path)
            except _tensorflow().errors.NotFoundError as error:
                # A missing bucket gives the same kind of error, in other words.
                if "The specified path" not in error.message:
                    raise
        return None

    def _entry(self, name: str) -> Entry:
        return Entry(name.rstrip("/"), name.endswith("/"))


class MountedGfileLocation(GfileLocation):
    """gfile moves the bytes. It cannot sync, link or set a mode, so the system does that."""

    read_ahead = 0
    reads_at_once = requests_at_once = IO_THREADS

    @property
    def local_path(self) -> str:
        return self._path.removeprefix("file://")

    @property
    def _local(self) -> LocalLocation:
        return LocalLocation(self.local_path)

    def entries(self) -> list[Entry]:
        return self._local.entries()

    def size(self) -> int | None:
        return self._local.size()

    def version(self) -> Hashable:
        return self._local.version()

    def make_folder(self) -> None:
        self._local.make_folder()

    def write(self, chunks: Chunks, size: int) -> None:
        super().write(chunks, size)
        try:
            with open(self.local_path, "rb") as file:
                sync_descriptor(file.fileno())
        except OSError as error:
            raise StorageError(f"Cannot write {self}: {error.strerror}.") from error

    def publish(self, chunks: Chunks, size: int, *, replace: bool) -> None:
        self._local.publish_with(
            lambda temporary: (self.parent / temporary.name).write(chunks, size), replace=replace
        )

    def copy_from(self, source: Location, size: int) -> None:
        self._local.copy_from(source, size)

    def delete(self) -> None:
        self._local.delete()

    def remove_folder(self) -> None:
        self._local.remove_folder()

    def sync_folder(self) -> None:
        self._local.sync_folder()


class _GfileSource(Source):
    """A gfile handle has a position, so each serves one thread at a time."""

    def __init__(self, location: GfileLocation, size: int) -> None:
        super().__init__(location, size)
        self._idle: list[Any] = []
        self._turns = threading.Semaphore(1 if location.read_ahead else IO_THREADS)

    def read_into(self, offset: int, buffer: Bytes) -> None:
        if not buffer.size:
            return
        if offset + buffer.size > self.size:
            raise self.cut_short()
        with self._handle_at(offset) as file:
            while buffer.size:
                piece = file.read(min(buffer.size, _PIECE))
                if not piece:
                    raise self.ended_early()
                buffer[: len(piece)] = np.frombuffer(piece, np.uint8)
                buffer = buffer[len(piece) :]

    def start(self, size: int) -> bytes:
        with self._handle_at(0) as file:
            return bytes(file.read(size))

    def pieces(self) -> Iterator[bytes]:
        with self._handle_at(0) as file:
            while piece := file.read(_PIECE):
                yield piece

    def close(self) -> None:
        self._idle.clear()  # A handle for reading closes when it is dropped.

    @contextlib.contextmanager
    def _handle_at(self, offset: int) -> Iterator[Any]:
        errors = _tensorflow().errors
        with self._turns, _attempt("read", self.location) as gfile:
            try:
                file = self._idle.pop()
            except IndexError:
                file = gfile.GFile(str(self.location), "rb")
            try:
                if file.tell() != offset:
                    file.seek(offset)
                yield file
            except (errors.NotFoundError, errors.OutOfRangeError):
                raise self.ended_early() from None
            self._idle.append(file)  # Not after a failure, which a handle remembers.
        if self.location.read_ahead:
            self._keep_few_buffers()

    def _keep_few_buffers(self) -> None:
        """A restore may have hundreds of files open, and each handle holds what it read ahead."""
        with _buffers_lock:
            _buffered[:] = [each for each in _buffered if each is not self and each._idle] + [self]
            if len(_buffered) > _MOST_BUFFERS:
                _buffered.pop(0).close()


_buffered: list[_GfileSource] = []
"""The files whose handles hold a buffer, with the last to be read at the end."""
_buffers_lock = threading.Lock()
