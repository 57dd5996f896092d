"""Writes one host's files and its index: into the folder, or by way of host 0."""

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxckpt.arrays.derived import DerivedArray
from jaxckpt.arrays.lazy import Request
from jaxckpt.arrays.streaming import BATCH_SIZE, Progress
from jaxckpt.buffers import MIB
from jaxckpt.cluster.pipe import Pipe
from jaxckpt.errors import CheckpointError, HostError, UnsupportedError
from jaxckpt.format import names, values
from jaxckpt.format.array_file import FileChunks, FilledFile
from jaxckpt.format.checksums import checksum
from jaxckpt.format.index import WrittenFile, encode_index
from jaxckpt.format.lending import LentArray
from jaxckpt.format.scanning import PIECE_SIZE
from jaxckpt.gc_pause import collection_paused
from jaxckpt.limits import MAX_FORWARDED_BYTES
from jaxckpt.saving.describe import Description
from jaxckpt.saving.reusing import Reuse
from jaxckpt.storage import Location, NewFile
from jaxckpt.threads import IO_THREADS, run_all, threads_within
from jaxckpt.wording import worded

_LARGEST_BATCH = 256 * MIB
_LONGEST_INLINE_INDEX = 512
_MESSAGE_SIZE = MIB
_FOR_FORWARDED_FILES = 64 * MIB

Sink: TypeAlias = Callable[[Sequence[NewFile], int | None], None]
"""Takes files as `Location.write_files` does."""


class HostWriter(NamedTuple):
    sink: Sink
    token: str
    host: int
    memory: int | None
    """Half is for reading values that are not at hand, and half for the storage."""
    progress: Progress
    folder: Location | None = None
    """Where `sink` writes, unless it sends the files to another host."""

    @property
    def batch_size(self) -> int:
        """Each thread holds two."""
        return _LARGEST_BATCH if self.memory is None else max(MIB, self.memory // 4 // IO_THREADS)

    def reuse_arrays(self, files: Sequence[FilledFile], reuse: Reuse) -> list[WrittenFile]:
        """Returns those that need not be written."""
        offered = [file for file in files if reuse.is_offered(file.layout)]
        batch_size, one_by_one = self._pace(offered)
        threads = 1 if one_by_one else threads_within(self.memory, reuse.memory_for_a_file)
        taken = run_all(
            lambda file: reuse.try_once(file, self.progress, batch_size), offered, threads
        )
        return list(filter(None, taken))

    def write_arrays(self, files: Sequence[FilledFile]) -> list[WrittenFile]:
        findings, new = [], []
        batch_size, one_by_one = self._pace(files)
        is_large = any(file.layout.data_size > PIECE_SIZE for file in files)
        # Direct I/O waits for the disk at each write, and gains nothing from the processor's cache.
        is_direct = is_large and self.folder is not None and self.folder.writes_directly()
        with contextlib.ExitStack() as cleanup:
            for file in files:
                layout = file.layout
                checksums, scan = list[list[str]](), layout.new_scan()
                findings.append((layout, checksums, scan))
                data = functools.partial(
                    file.checked_data,
                    checksums,
                    scan,
                    self.progress,
                    batch_size,
                    in_long_runs=is_direct,
                )
                name = names.arrays_file(self.token, self.host, layout.number)
                chunks = cleanup.enter_context(FileChunks(layout.header, data))
                new.append(NewFile(name, len(layout.header) + layout.data_size, chunks))
            for group in [[each] for each in new] if one_by_one else filter(None, [new]):
                self.sink(group, self.memory and self.memory // 2)
        return [WrittenFile.of(layout, sums, scan.finish()) for layout, sums, scan in findings]

    def write_index(
        self, files: Sequence[WrittenFile], own: Any, *, is_alone: bool
    ) -> dict[str, Any]:
        """Returns the host's entry in the manifest, which holds the index if that is short."""
        entry = manifest_entry(files, own)
        if is_alone or len(text := values.text_of(entry["index"])) <= _LONGEST_INLINE_INDEX:
            return entry
        name = names.index_file(self.token, self.host)
        record = self.write_bytes(
            name, values.within_limits(text, f"The index of host {self.host}")
        )
        return entry | {"bytes": entry["bytes"] + len(text), "index": record}

    def write_bytes(self, name: str, data: bytes) -> list[Any]:
        self.sink([NewFile(name, len(data), [data])], None)
        return [len(data), checksum(data)]

    def _pace(self, files: Sequence[FilledFile]) -> tuple[int, bool]:
        """The size of a batch, and whether the files go one by one."""
        unread = [each for file in files for each in file.contents if isinstance(each, Request)]
        is_lazy = any(isinstance(each.array, DerivedArray | LentArray) for each in unread)
        size = min(self.batch_size, BATCH_SIZE) if is_lazy else self.batch_size
        # Arrays that are computed, or only come whole, take too much for several files at once.
        return size, is_lazy or any(e.nbytes > size and not e.array.reads_parts for e in unread)


def manifest_entry(files: Sequence[WrittenFile], own: Any) -> dict[str, Any]:
    with collection_paused():
        index = encode_index(files, own)
    return {"files": len(files), "bytes": sum(file.size for file in files), "index": index}


def forwarded_size(description: Description, own: Any) -> int:
    """Of this host's `PerHost` values, whose JSON is `own`. It raises past the limit."""
    size = len(values.text_of(own)) + sum(
        each.array.nbytes for each in description.with_reach("own")
    )
    if size > MAX_FORWARDED_BYTES:
        raise UnsupportedError(
            f"The PerHost values take over {MAX_FORWARDED_BYTES >> 20} MiB on a host that does not "
            "write to the folder. Use a folder that all hosts share, without "
            f"{worded('gather=True', runner='--gather')}."
        )
    return size


def forwarding(pipe: Pipe) -> Sink:
    """For a host that cannot write to the folder."""

    def send(files: Sequence[NewFile], memory: int | None) -> None:
        for file in files:
            pipe.send(json.dumps([file.name, file.size]).encode())
            for chunk in file.chunks:
                for start in range(0, len(chunk), _MESSAGE_SIZE):
                    pipe.send(bytes(chunk[start : start + _MESSAGE_SIZE]))

    return send


def write_forwarded(pipes: Sequence[Pipe], folder: Location, largest: int) -> None:
    """On host 0. `largest` is the most that one host sends."""

    def write(pipe: Pipe) -> CheckpointError | None:
        messages = pipe.messages()
        try:
            for name, size in map(json.loads, messages):
                folder.write_files([NewFile(name, size, _taken(messages, size))], 0)
        except CheckpointError as error:
            collections.deque(messages, 0)  # Or its sender would wait for the time-out.
            return error
        return None

    threads = threads_within(
        _FOR_FORWARDED_FILES, min(largest, _FOR_FORWARDED_FILES // 2), folder.requests_at_once
    )
    if failure := next(filter(None, run_all(write, pipes, threads)), None):
        raise failure


def _taken(messages: Iterator[bytes], size: int) -> Iterator[bytes]:
    while size > 0:
        if (message := next(messages, None)) is None:
            raise HostError("A host stopped in the middle of its PerHost values.")
        size -= len(message)
        yield message
