"""When and how local files bypass the page cache (`O_DIRECT`)."""

import errno
import fcntl
import functools
import os

import numpy as np

from jaxckpt.buffers import MIB, PAGE, Bytes, address, allocate
from jaxckpt.storage.base import Chunks

O_DIRECT: int = getattr(os, "O_DIRECT", 0)
SMALLEST_DIRECT = MIB // 4
STAGING_SIZE = 4 * MIB
# These ignore the flag, or lose their read-ahead and write-behind with it.
_CACHED_FILE_SYSTEMS = ("tmpfs", "ramfs", "nfs", "fuse", "cifs", "smb", "9p", "virtiofs")


@functools.cache
def is_possible(device: int) -> bool:
    """Whether direct I/O is worth trying on the file system with this `st_dev`."""
    if not O_DIRECT:
        return False
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            kinds = [line.partition(" - ")[2] for line in mounts if line.split()[2] == number]
    except OSError:
        return False
    return not any(kind.startswith(_CACHED_FILE_SYSTEMS) for kind in kinds)


def write_chunks(descriptor: int, chunks: Chunks, size: int, *, direct: bool) -> None:
    """Writes the chunks in large pieces, copying only those that are small or badly aligned."""
    writer = _Writer(descriptor, size, direct and size >= SMALLEST_DIRECT)
    for chunk in chunks:
        writer.add(np.frombuffer(chunk, np.uint8) if isinstance(chunk, bytes) else chunk)
    writer.finish()


class _Writer:
    def __init__(self, descriptor: int, size: int, direct: bool) -> None:
        self._descriptor = descriptor
        self._direct = direct and self._set_direct(True)
        self._staging = allocate(min(STAGING_SIZE, size + PAGE))
        self._staging_view = self._staging.data
        self._staged = 0

    def add(self, chunk: Bytes) -> None:
        staged = self._staged + chunk.size
        if chunk.size < SMALLEST_DIRECT and staged < self._staging.size:
            # Unlike NumPy, a memoryview does not give up the GIL for each small copy.
            self._staging_view[self._staged : staged] = chunk.data
            self._staged = staged
            return
        if chunk.size >= SMALLEST_DIRECT:
            if not self._direct:
                self._flush()
                self._write(chunk)
                return
            if (address(chunk) - self._staged) % PAGE == 0:
                start = -self._staged % PAGE
                end = chunk.size - (chunk.size - start) % PAGE
                self._stage(chunk[:start])
                self._flush()
                self._write(chunk[start:end])
                chunk = chunk[end:]
        self._stage(chunk)

    def finish(self) -> None:
        whole_pages = self._staged - self._staged % PAGE if self._direct else 0
        self._write(self._staging[:whole_pages])
        if self._direct:
            self._direct = self._set_direct(False)
        self._write(self._staging[whole_pages : self._staged])

    def _stage(self, data: Bytes) -> None:
        while data.size:
            count = min(data.size, self._staging.size - self._staged)
            self._staging[self._staged : self._staged + count] = data[:count]
            self._staged += count
            data = data[count:]
            if self._staged == self._staging.size:
                self._flush()

    def _flush(self) -> None:
        self._write(self._staging[: self._staged])
        self._staged = 0

    def _write(self, data: Bytes) -> None:
        while data.size:
            try:
                data = data[os.write(self._descriptor, data.data) :]
            except OSError as error:
                if not self._direct or error.errno != errno.EINVAL:
                    raise
                self._direct = self._set_direct(False)

    def _set_direct(self, on: bool) -> bool:
        """Returns whether the file is now in direct mode."""
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~O_DIRECT
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | (O_DIRECT if on else 0))
        except OSError:
            if not on:
                raise
            return False
        return on
