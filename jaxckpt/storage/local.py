"""Files on a mounted file system."""

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Callable, Hashable, Iterator, Sequence

from jaxckpt.buffers import PAGE, Bytes, address
from jaxckpt.errors import StorageError, UnsupportedError
from jaxckpt.storage import direct_io
from jaxckpt.storage.base import Chunks, Entry, Location, NewFile, Source, temporary_name
from jaxckpt.storage.claims import rename_if_absent
from jaxckpt.storage.permissions import give_permissions, permissions_of
from jaxckpt.storage.stale_handles import is_stale, retried_if_stale
from jaxckpt.storage.write_race import goes_direct, race_on
from jaxckpt.threads import run_all, threads_within

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextlib.contextmanager
def _attempt(action: str, place: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {action} {place}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _unless_absent(path: str) -> Iterator[None]:
    try:
        yield
    except _ABSENT:
        pass
    except OSError as error:
        # A stale handle is that of a deleted file only if its folder no longer lists the name.
        if error.errno != errno.ESTALE or _is_listed(path):
            raise


def _is_listed(path: str) -> bool:
    folder, name = os.path.split(path)
    with contextlib.suppress(*_ABSENT):
        return not name or name in os.listdir(folder)
    return False


def _forget_absence(path: str) -> None:
    """NFS remembers for up to a minute that a name was missing, unless its folder is read."""
    folder = os.path.dirname(path)
    if folder != path and not _start_reading(folder):
        _forget_absence(folder)
        _start_reading(folder)


def _start_reading(folder: str) -> bool:
    """Returns whether the folder is there."""
    try:
        with contextlib.suppress(PermissionError), os.scandir(folder) as found:
            next(found, None)
    except _ABSENT:
        return False
    return True


def sync_descriptor(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_tree(path: str) -> None:
    """Makes durable what another library wrote into a folder."""
    for folder, _, files in os.walk(path):
        place = LocalLocation(folder)
        for name in files:
            with _attempt("sync", place / name), open(f"{folder}/{name}", "rb") as file:
                sync_descriptor(file.fileno())
        place.sync_folder()


class LocalLocation(Location):
    def __init__(self, path: str) -> None:
        self._path = path

    def __str__(self) -> str:
        return self._path

    def __truediv__(self, name: str) -> "LocalLocation":
        return LocalLocation(f"{self._path.rstrip('/')}/{name}")

    @property
    def parent(self) -> "LocalLocation":
        return LocalLocation(os.path.dirname(self._path))

    @property
    def local_path(self) -> str:
        return self._path

    @retried_if_stale
    def entries(self) -> list[Entry]:
        with _attempt("list", self):
            with _unless_absent(self._path):
                return self._listed()
            # Another host may have made the folder since this one last looked.
            _forget_absence(self._path)
            with _unless_absent(self._path):
                return self._listed()
        return []

    def _listed(self) -> list[Entry]:
        with os.scandir(self._path) as found:
            return [
                Entry(
                    each.name,
                    os.path.isdir(each) if each.is_symlink() else each.is_dir(),
                    each.is_symlink(),
                )
                for each in found
            ]

    def size(self) -> int | None:
        status = self._file_status()
        return None if status is None else status.st_size

    def version(self) -> Hashable:
        status = self._file_status()
        return None if status is None else (status.st_ino, status.st_size, status.st_mtime_ns)

    @retried_if_stale
    def _file_status(self) -> os.stat_result | None:
        with _attempt("look at", self), _unless_absent(self._path):
            status = os.stat(self._path)
            return status if stat.S_ISREG(status.st_mode) else None
        return None

    @retried_if_stale
    def open(self) -> "_LocalSource":
        with _attempt("read", self), _unless_absent(self._path):
            # Without O_NONBLOCK, opening a named pipe would wait for ever.
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            with contextlib.ExitStack() as unless_returned:
                unless_returned.callback(os.close, descriptor)
                status = os.fstat(descriptor)
                if stat.S_ISREG(status.st_mode):
                    unless_returned.pop_all()
                    return _LocalSource(self, descriptor, status)
        raise self.missing()

    # A read fails with a stale handle if another host has replaced the file. These two start over.
    read_bytes = retried_if_stale(Location.read_bytes)
    read_start = retried_if_stale(Location.read_start)

    @retried_if_stale
    def make_folder(self) -> None:
        if not os.path.isdir(self._path):
            if not os.path.lexists(self.parent._path):
                self.parent.make_folder()
            with _attempt("make the folder", self):
                try:
                    os.mkdir(self._path)
                except FileExistsError:
                    if not os.path.isdir(self._path):
                        raise OSError("a file or a broken link has that name") from None
        # Also if it was there: whoever made it may have died before the sync.
        self.parent.sync_folder()

    def write(self, chunks: Chunks, size: int) -> None:
        self.parent._write_timed([NewFile(self.name, size, chunks)])

    def write_files(self, files: Sequence[NewFile], memory: int | None = None) -> None:
        self._write_timed(files, threads_within(memory, direct_io.STAGING_SIZE))
        self.sync_folder()

    def publish(self, chunks: Chunks, size: int, *, replace: bool) -> None:
        self.publish_with(lambda temporary: temporary.write(chunks, size), replace=replace)

    def publish_with(self, write: Callable[["LocalLocation"], None], *, replace: bool) -> None:
        """As `publish`, for a function that writes and syncs the temporary file."""
        temporary = self.parent / temporary_name()
        permissions = permissions_of(self) if replace else None

        @retried_if_stale
        def rename() -> None:
            with _attempt("write", self):
                os.replace(temporary._path, self._path)

        try:
            if permissions is not None and permissions.is_private:
                temporary._create_private()
            write(temporary)
            give_permissions(temporary, permissions)
            if replace:
                rename()
            elif not self._link_to(temporary):
                rename_if_absent(temporary, self, rename)
        finally:
            with contextlib.suppress(StorageError):
                temporary.delete()
        self.parent.sync_folder()

    @retried_if_stale
    def copy_from(self, source: Location, size: int) -> None:
        with _attempt("link to", source):
            try:
                # What a symbolic link leads to may go with another run.
                os.link(os.path.realpath(source.local_path or ""), self._path)
            except OSError as error:
                if error.errno in (*_NOT_OFFERED, errno.EPERM, errno.EXDEV):
                    raise UnsupportedError(f"Cannot link to {source}: {error.strerror}.") from error
                raise

    @retried_if_stale
    def delete(self) -> None:
        with _attempt("delete", self), _unless_absent(self._path):
            os.unlink(self._path)

    def remove_folder(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._path)

    @retried_if_stale
    def sync_folder(self) -> None:
        # A folder that we may enter but not read cannot be synced, and is none of ours.
        with _attempt("sync the folder", self), contextlib.suppress(PermissionError):
            descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                sync_descriptor(descriptor)
            except OSError as error:
                if error.errno not in _NOT_OFFERED:
                    raise
            finally:
                os.close(descriptor)

    @retried_if_stale
    def _create_private(self) -> None:
        """Whoever opens a file while it is written can still read it after its mode changes."""
        with _attempt("write", self):
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))

    @retried_if_stale
    def _link_to(self, source: "LocalLocation") -> bool:
        """Takes this name only if it is free. False if it is free but there are no hard links."""
        with _attempt("write", self):
            try:
                os.link(source._path, self._path)
            except OSError as error:
                if os.path.lexists(self._path):
                    # Over NFS, a repeated request reports its own success as "exists".
                    with contextlib.suppress(OSError):
                        if os.path.samefile(source._path, self._path):
                            return True
                    raise self.taken() from None
                if error.errno not in (*_NOT_OFFERED, errno.EPERM, errno.EMLINK):
                    raise
                return False
        return True

    def writes_directly(self) -> bool:
        return goes_direct(self._device())

    def _write_timed(self, files: Sequence[NewFile], threads: int = 1) -> None:
        device = self._device()
        direct = goes_direct(device)
        started = time.perf_counter()
        run_all(lambda file: (self / file.name)._write(file, direct), files, threads)
        size = sum(file.size for file in files)
        race_on(device).record(direct, size, time.perf_counter() - started)

    @retried_if_stale
    def _device(self) -> int:
        with _attempt("write into", self):
            return os.stat(self._path).st_dev

    def _write(self, file: NewFile, direct: bool) -> None:
        if isinstance(file.chunks, Iterator):  # Its content cannot be taken a second time.
            self._write_once(file, direct)
        else:
            retried_if_stale(self._write_once)(file, direct)

    def _write_once(self, file: NewFile, direct: bool) -> None:
        with _attempt("write", self):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            try:
                direct_io.write_chunks(descriptor, file.chunks, file.size, direct=direct)
                sync_descriptor(descriptor)
            finally:
                os.close(descriptor)


class _LocalSource(Source):
    location: LocalLocation

    def __init__(self, location: LocalLocation, descriptor: int, status: os.stat_result) -> None:
        super().__init__(location, status.st_size)
        self._modified_at = status.st_mtime_ns
        self._cached = descriptor
        self._direct: int | None = None
        if status.st_size >= direct_io.SMALLEST_DIRECT and direct_io.is_possible(status.st_dev):
            # Through /proc, as the name may already be another file's.
            with contextlib.suppress(OSError):
                self._direct = os.open(
                    f"/proc/self/fd/{descriptor}", os.O_RDONLY | direct_io.O_DIRECT
                )
        self.wants_alignment = self._direct is not None

    def read_into(self, offset: int, buffer: Bytes) -> None:
        try:
            self._read_once(offset, buffer)
        except StorageError as error:
            if not is_stale(error) or not self._read_by_name(offset, buffer):
                raise

    def close(self) -> None:
        for descriptor in (self._cached, self._direct):
            if descriptor is not None and descriptor >= 0:
                os.close(descriptor)
        self._cached, self._direct = -1, None

    def _read_once(self, offset: int, buffer: Bytes) -> None:
        with _attempt("read", self.location):
            start, end = self._read_whole_pages(offset, buffer)
            self._fill(self._cached, offset, buffer[:start])
            self._fill(self._cached, offset + end, buffer[end:])

    @retried_if_stale
    def _read_by_name(self, offset: int, buffer: Bytes) -> bool:
        """Reads through a new handle. Returns False if the name is another file's by now."""
        with self.location.open() as reopened:
            # Not the inode's number, which a failover can change.
            if (reopened.size, reopened._modified_at) != (self.size, self._modified_at):
                return False
            reopened._read_once(offset, buffer)
        return True

    def _read_whole_pages(self, offset: int, buffer: Bytes) -> tuple[int, int]:
        """Reads what it can past the page cache, and returns that part's start and end."""
        if (
            self._direct is None
            or buffer.size < direct_io.SMALLEST_DIRECT
            or (address(buffer) - offset) % PAGE
        ):
            return 0, 0
        start = -offset % PAGE
        end = buffer.size - (buffer.size - start) % PAGE
        try:
            self._fill(self._direct, offset + start, buffer[start:end])
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return 0, 0
        return start, end

    def _fill(self, descriptor: int, offset: int, buffer: Bytes) -> None:
        while buffer.size:
            count = os.preadv(descriptor, [buffer.data], offset)
            if not count:
                raise self.cut_short()
            offset, buffer = offset + count, buffer[count:]
